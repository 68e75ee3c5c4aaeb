/** The interface for implementing a space. The built-in spaces use only this table. */
#ifndef STOWAGE_SPACE_OPS_H
#define STOWAGE_SPACE_OPS_H

#include <stowage/managed.h>

STOW_BEGIN_DECLS

typedef enum stow_direction {
    STOW_TO_SPACE = 0,    /**< The source is host-addressable. */
    STOW_FROM_SPACE = 1,  /**< The destination is host-addressable. */
    STOW_WITHIN_SPACE = 2 /**< Both ranges are in the space, and do not overlap. */
} stow_direction;

/** One range of a batched copy. */
typedef struct stow_piece {
    void *dst;
    const void *src;
    size_t size;
} stow_piece;

/**
 * The operations of a space. An implementation can rely on these guarantees:
 *   - Operations run with no Stowage lock held and never with a size of 0. They may call Stowage, and may allocate
 *     their chunks from it; such a block is not a leak.
 *   - Chunks for small blocks are at most 4 MiB, and a block above about 512 KiB gets its own chunk. If `allocate`
 *     fails, Stowage frees its cache and retries with smaller sizes, down to one block and its padding.
 *   - The host never accesses STOW_MEMORY_DEVICE memory, or STOW_MEMORY_MANAGED memory that has `copy`. Lookups,
 *     retains and reports never call the space.
 *   - With `synchronize`, a released block is not written or reused until a call that began after the release has
 *     returned. Outside debug mode, a release calls only `annotate`.
 *   - No operation is called at exit. Cached chunks are left to the operating system.
 *
 * Operations must be safe to call concurrently from any thread, and in a forked child. A child inherits the pool's free
 * lists, so if the memory is shared, as with MAP_SHARED, only one process may allocate, retain or release in it.
 */
typedef struct stow_space_ops {
    size_t struct_size;    /**< Must equal sizeof(stow_space_ops). */
    stow_memory_type type; /**< STOW_MEMORY_HOST, _PINNED, _MANAGED or _DEVICE. */

    /** Allocates a chunk of `size` bytes with any alignment. Returns NULL if the space is full. */
    void *(*allocate)(void *self, size_t size);

    /** Frees the chunk at `ptr`. `size` is the size that was requested for it. */
    void (*deallocate)(void *self, void *ptr, size_t size);

    /** Copies synchronously. Required for STOW_MEMORY_DEVICE, otherwise optional. */
    stow_status (*copy)(void *self, void *dst, const void *src, size_t size, stow_direction direction);

    /** Waits for all work on the device. Optional: without it, released blocks are reused immediately. */
    stow_status (*synchronize)(void *self);

    /** Sets `size` bytes at `dst` synchronously. Optional: without it, fills use `copy`. */
    stow_status (*fill)(void *self, void *dst, int byte, size_t size);

    /**
     * Writes the cause of this thread's last failed operation to `cause`, and returns the status for the user.
     * Optional: without it, NULL from `allocate` is STOW_ERR_NOMEM.
     */
    stow_status (*explain)(void *self, char *cause, size_t capacity);

    /**
     * Resizes the chunk at `ptr` without copying, possibly moving it by a multiple of 4,096 bytes. On failure, returns
     * NULL with the chunk unchanged. Optional; used only for host or pinned memory without `synchronize` or `annotate`.
     */
    void *(*resize)(void *self, void *ptr, size_t old_size, size_t new_size);

    /**
     * Declares that the 64 KiB-aligned range at `ptr` is unused, so its physical memory may be freed until the next
     * write. Optional: without it, only entire chunks are freed.
     */
    void (*discard)(void *self, void *ptr, size_t size);

    /**
     * Notifies profilers and checkers that the block at `data` was allocated or relabelled or, if `label` is NULL,
     * released. Must not wait for the device. Optional.
     */
    void (*annotate)(void *self, const void *data, size_t size, const char *label);

    /**
     * Copies headers and guards to or from the space synchronously. A write need not wait for the program's work on the
     * device. Optional: without it, `copy` is used.
     */
    stow_status (*copy_pieces)(void *self, const stow_piece *pieces, size_t count, stow_direction direction);

    /* Peer copies: set both or neither. Without them, copies between devices are staged through the host. */

    /**
     * Tests whether this space's operations accept memory of the space whose `self` is `other`. Called only if both
     * spaces have the same `is_peer` function.
     */
    int (*is_peer)(void *self, void *other);

    /** Copies synchronously from `src` in the peer `other` to `dst` in this space. */
    stow_status (*copy_from_peer)(void *self, void *dst, void *other, const void *src, size_t size);

    /*
     * Queues: set all four or none. Without them, queue operations are synchronous. `queue` is the handle from
     * `queue_create`, or the one that the program passed to stow_queue_wrap().
     */

    stow_status (*queue_create)(void *self, void **queue);

    /** Called only for a handle from `queue_create`, after `queue_wait`. */
    void (*queue_destroy)(void *self, void *queue);

    /** Enqueues a copy after the earlier work in `queue`. For `direction`, a peer's memory counts as this space's. */
    stow_status (*queue_copy)(void *self, void *queue, void *dst, const void *src, size_t size,
                              stow_direction direction);

    /** Waits for all work in `queue`. */
    stow_status (*queue_wait)(void *self, void *queue);

    /*
     * Fences: set all three or none. With them a queue releases blocks as its copies complete; without them, only at
     * the next wait.
     */

    /** Records a fence after the current work in `queue`. Returns NULL on failure. */
    void *(*fence_create)(void *self, void *queue);

    /** Tests whether the work before `fence` is known to be complete. Must not block. */
    int (*fence_is_passed)(void *self, void *fence);

    void (*fence_destroy)(void *self, void *fence);

    /* Pinning: set both or neither. Pinned ranges never overlap. */

    /** Page-locks `size` bytes of host memory at `ptr`, for fast copies to and from the device. */
    stow_status (*pin)(void *self, void *ptr, size_t size);

    /** Reverses the `pin` that had the same arguments, after the device has finished using the memory. */
    stow_status (*unpin)(void *self, void *ptr, size_t size);

    /*
     * Hints: each is optional. `ptr` is managed memory of this space or a peer. The target location is the host if
     * `to_host` is nonzero, otherwise this space's device.
     */

    /** Starts migrating the pages to the target location, in `queue` unless that is NULL. */
    stow_status (*prefetch)(void *self, void *queue, const void *ptr, size_t size, int to_host);

    stow_status (*advise)(void *self, const void *ptr, size_t size, stow_advice advice, int to_host);

    /* Stream ordering: each is optional, and applies to a space that has queues. */

    /** Enqueues a fill after the earlier work in `queue`. Without it, fills use `queue_copy`. */
    stow_status (*queue_fill)(void *self, void *queue, void *dst, int byte, size_t size);

    /** Returns a unique nonzero capture id if `queue` is being captured into a graph, otherwise 0. Must not block. */
    uint64_t (*queue_capture)(void *self, void *queue);

    /**
     * Reports the free and total memory of the device. Optional: without it, stow_space_headroom() and the forecast
     * ignore the device's capacity.
     */
    stow_status (*memory_info)(void *self, size_t *free_bytes, size_t *total_bytes);

    /**
     * Tests whether work in the wrapped `queue` may run out of submission order. Such a queue reuses its own released
     * blocks only after a fence or a wait, like any other queue.
     */
    int (*queue_is_out_of_order)(void *self, void *queue);
} stow_space_ops;

/**
 * Registers a user-defined space. `name` and `ops` are copied. `self` is passed to every operation, and must stay valid
 * until exit.
 *
 * @param name 1 to 63 bytes, without control characters or any of "/,=", and not already in use.
 * @return The space, or NULL: STOW_ERR_INVALID or STOW_ERR_NOMEM.
 */
STOW_API stow_space *stow_space_create(const char *name, const stow_space_ops *ops, void *self);

STOW_END_DECLS

#endif
