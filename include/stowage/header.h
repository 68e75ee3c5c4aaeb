/** The header that precedes each block, and the checks on the header and the trailing guard. */
#ifndef STOWAGE_HEADER_H
#define STOWAGE_HEADER_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

/** For kernels, debuggers and core files. The library relies on the block's record, never on these fields. */
typedef struct stow_header {
    /** Readable wherever the data is. Outside the host space it is truncated to 215 bytes. */
    const char *label;
    uint64_t size;
    /**
     * In host and pinned memory, retain and release update this count, but a race may leave it stale. In other memory
     * it is the count at the last header write.
     */
    uint32_t refs;
    uint32_t check; /**< Opaque. */
    uint64_t guard; /**< Opaque. */
} stow_header;

/**
 * Returns the header of the block that starts at `ptr`, which must not be an interior, adopted or mapped pointer. The
 * header is in the block's space, so only a kernel can read that of a device block. In an OpenMP target region, clang
 * may need the result stored in a variable before a member is read.
 */
STOW_INLINE const stow_header *stow_header_of(const void *ptr)
{
    return STOW_CAST(const stow_header *, ptr) - 1;
}

/**
 * Verifies the header and guard of the block that starts at `ptr`, in any space, and updates the header's `refs`.
 *
 * On a GPU it is ordered after earlier work in the default and blocking streams; pinned memory is read immediately.
 * Outside debug mode, a release does not verify device or managed blocks, so undetected corruption can be reported for
 * the next block with the same label and size.
 *
 * @return STOW_OK, a misuse (STOW_ERR_CORRUPT for corruption), or the space's error.
 */
STOW_API stow_status stow_check(const void *ptr);
STOW_API stow_status stow_check_at(const void *ptr, const char *file, int line);

/** Calls stow_check() on every live block in the available spaces. Returns STOW_OK or the first error. */
STOW_API stow_status stow_check_all(void);
STOW_API stow_status stow_check_all_at(const char *file, int line);

/* As in <stowage/alloc.h>, the macros record the caller's file and line. */
#define stow_check(...) stow_check_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_check_all() stow_check_all_at(__FILE__, __LINE__)

STOW_END_DECLS

#endif
