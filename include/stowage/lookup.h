/** Pointer lookup, usage counters and iteration over live blocks. None of these calls accesses a device. */
#ifndef STOWAGE_LOOKUP_H
#define STOWAGE_LOOKUP_H

#include <stdio.h>
#include <stowage/space.h>

STOW_BEGIN_DECLS

/** Bits of stow_record.flags. */
enum {
    STOW_RECORD_KEPT = 1,   /**< stow_keep() was called on the block. */
    STOW_RECORD_ADOPTED = 2 /**< From stow_adopt(): no header and no guard. */
};

/** A description of a block. The library owns the strings, which are valid until the block is freed or relabelled. */
typedef struct stow_record {
    void *data;
    size_t size;
    const char *label;
    stow_space *space;
    uint32_t refs;
    uint32_t flags;
    const char *site;         /**< "file:line", or "module+0xoffset". */
    uint64_t step;            /**< The step of the allocation. Correct while the block is younger than 2^32 steps. */
    uint64_t id;              /**< Never 0, and never reused. */
    void *base;               /**< The backend allocation that contains the block, as CUDA IPC requires. */
    size_t base_size;         /**< That allocation's size. */
    const char *region;       /**< The regions open at allocation, as "outer/inner", or "". */
    const void *private_site; /**< For Stowage's own use. */
} stow_record;

/** Live values are exact while no other thread is in a call. Sizes are the requested sizes. */
typedef struct stow_usage {
    size_t live_bytes;
    size_t live_count;
    /** For a space only. Exact with one thread; otherwise within 2 MiB or 1%, whichever is larger. */
    size_t peak_bytes;
    /** For a space only. The total size of its pool, which a child space shares with its parent. */
    size_t reserved_bytes;
} stow_usage;

/**
 * Finds the innermost block whose range [data, data + size) contains `ptr`. An empty block is found by its own address.
 * `ptr` may have any value, and is never dereferenced. No reference is added.
 *
 * @param out Receives the block's description. May be NULL.
 * @return 1 if a block was found, otherwise 0, which is not an error.
 */
STOW_API int stow_lookup(const void *ptr, stow_record *out);

/**
 * Like stow_lookup(), and adds a reference that the caller drops with `stow_release(out->data)`. It is safe against a
 * concurrent stow_release(), and against a concurrent free() of a block from malloc.
 */
STOW_API int stow_lookup_retain(const void *ptr, stow_record *out);
STOW_API int stow_lookup_retain_at(const void *ptr, stow_record *out, const char *file, int line);
#define stow_lookup_retain(...) stow_lookup_retain_at(__VA_ARGS__, __FILE__, __LINE__)

/**
 * Writes the usage of `space`, including its children, to `out`. A NULL `space` sums all spaces, including their peaks.
 * Fails with STOW_ERR_INVALID if `out` is NULL.
 */
STOW_API stow_status stow_space_usage(const stow_space *space, stow_usage *out);

/** Like stow_space_usage(), for the live bytes and block count of `label`, which must not be NULL. */
STOW_API stow_status stow_label_usage(const stow_space *space, const char *label, stow_usage *out);

/**
 * Calls `visit` for each live block in `space` and its children, or in all spaces if `space` is NULL, until `visit`
 * returns nonzero. `visit` may call Stowage and release the block; `record` is valid only during the call.
 *
 * It is safe while other threads run, but is not a snapshot. Blocks allocated after it starts are not visited. A
 * block that is live throughout is visited exactly once.
 *
 * @return STOW_OK, or STOW_ERR_INVALID if `visit` is NULL.
 */
STOW_API stow_status stow_foreach(const stow_space *space, int (*visit)(const stow_record *record, void *context),
                                  void *context);

/**
 * Prints the live blocks in `space` and its children, or in all spaces if `space` is NULL: totals by space and label
 * or, if `detail` is nonzero, one line per block with its address, size, reference count, label and site.
 *
 * @param out NULL, or a negative `fd`, only counts. A write failure sets the last error to STOW_ERR_IO.
 * @return The number of live blocks.
 */
STOW_API size_t stow_print_records(FILE *out, const stow_space *space, int detail);
STOW_API size_t stow_print_records_fd(int fd, const stow_space *space, int detail);

STOW_END_DECLS

#endif
