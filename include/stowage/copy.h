/**
 * Synchronous copies and fills in any space. Each call finds the space from the pointer, which may be an interior
 * pointer, untracked host memory, or memory that the program allocated from a GPU runtime. A `size` of 0 is a no-op.
 *
 * On a GPU they are ordered after earlier work as cudaMemcpy is. A copy between two GPUs is one driver call, staged
 * through the host unless the program enabled peer access; Stowage never enables it. SYCL copies between devices or
 * contexts go through the host.
 *
 * Classifying a pointer never loads or initializes a driver. Untracked HIP memory is recognized only after HIP has been
 * initialized, and untracked SYCL memory only once a space exists in its context. In a forked child, and after driver
 * shutdown, untracked memory is assumed to be host memory.
 *
 * They return STOW_OK, STOW_ERR_BOUNDS if a range exceeds its block, STOW_ERR_RELEASED, STOW_ERR_INVALID for a NULL
 * pointer, or the space's error.
 */
#ifndef STOWAGE_COPY_H
#define STOWAGE_COPY_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

/** Copies `size` bytes from `src` to `dst`. The ranges may overlap. */
STOW_API stow_status stow_copy(void *dst, const void *src, size_t size);
STOW_API stow_status stow_copy_at(void *dst, const void *src, size_t size, const char *file, int line);

/** Sets `size` bytes at `dst` to `byte`. */
STOW_API stow_status stow_memset(void *dst, int byte, size_t size);
STOW_API stow_status stow_memset_at(void *dst, int byte, size_t size, const char *file, int line);

/* As in <stowage/alloc.h>, the macros record the caller's file and line. */
#define stow_copy(...) stow_copy_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_memset(...) stow_memset_at(__VA_ARGS__, __FILE__, __LINE__)

STOW_END_DECLS

#endif
