/** Queues: stream-ordered copies, fills and allocations, and pinning of host memory. Threads may share a queue. */
#ifndef STOWAGE_QUEUE_H
#define STOWAGE_QUEUE_H

#include <stowage/space.h>

STOW_BEGIN_DECLS

typedef struct stow_queue stow_queue;

/**
 * Creates a queue on the device of `space`. The caller frees it with stow_queue_destroy(). On a GPU it is a new stream
 * that synchronizes with the default stream. In a space without asynchronous copies, every call is synchronous.
 *
 * @return The queue, or NULL: STOW_ERR_INVALID if `space` is NULL, STOW_ERR_NOMEM, or the space's error.
 */
STOW_API stow_queue *stow_queue_create(stow_space *space);

/**
 * Like stow_queue_create(), for the program's stream `native`, such as a cudaStream_t. The program still owns the
 * stream, which must outlive the queue. A queue on cudaStreamPerThread belongs to one thread. A space without
 * asynchronous copies ignores `native`.
 */
STOW_API stow_queue *stow_queue_wrap(stow_space *space, void *native);

/** Returns the stream of `queue`, for launching kernels, or NULL if it has none. */
STOW_API void *stow_queue_native(const stow_queue *queue);

/**
 * Like stow_copy(), but ordered after the earlier work in `queue`, and possibly incomplete on return.
 *
 * The copy retains each tracked block until a later call on `queue` finds it complete, so the caller may release the
 * blocks immediately. A block that only a queue retains at exit is not a leak. Untracked memory must stay valid until
 * stow_queue_wait() returns.
 *
 * With 1,024 copies pending, it first waits for them. It also waits, and then copies synchronously, if the ranges
 * overlap, one belongs to another runtime, or both are pageable host memory.
 */
STOW_API stow_status stow_copy_async(stow_queue *queue, void *dst, const void *src, size_t size);

/**
 * Like stow_memset(), but ordered after the earlier work in `queue`, and possibly incomplete on return. The caller may
 * release a tracked block immediately.
 */
STOW_API stow_status stow_memset_async(stow_queue *queue, void *dst, int byte, size_t size);
STOW_API stow_status stow_memset_async_at(stow_queue *queue, void *dst, int byte, size_t size, const char *file,
                                          int line);

/**
 * Like stow_alloc(), but the block and its header are valid only for work submitted to `queue` after the call. Earlier
 * work in `queue` may still be using the memory. The header and guard are written by queued copies, unless the memory's
 * previous block had the same label and size. If `space` or the queue's space has no asynchronous copies, it is
 * equivalent to stow_alloc().
 *
 * It waits only in debug mode; if the space is full; if 8 or more blocks from stow_release() await the device and total
 * 1 GiB more than is live; or, in a space without fences, after about 65,536 queued header writes or fills.
 *
 * @return The block, or NULL: a failure of stow_alloc(), or STOW_ERR_INVALID if `queue` is NULL.
 */
STOW_API void *stow_alloc_async(stow_queue *queue, stow_space *space, const char *label, size_t size);
STOW_API void *stow_alloc_async_at(stow_queue *queue, stow_space *space, const char *label, size_t size,
                                   const char *file, int line);

/**
 * Like stow_release(), for any block that earlier work in `queue` may still be using. It waits only in debug mode.
 *
 * The last release takes effect immediately for counters, limits and lookups. A CPU kernel that starts later finds its
 * views stale; a GPU kernel does not. Reuse of the memory depends on how the references were dropped:
 *   - In one queue: that queue reuses it immediately, and others after that queue's earlier work completes.
 *   - In several queues: the last queue reuses it after the other queues' earlier work, and others after all of it.
 *   - Any by stow_release(): reuse also requires a wait for the device.
 *   - During graph capture: only that capture reuses it, until the queue is destroyed.
 * The deleter of an adopted range also runs after that work. A queue caches up to 256 MiB, or STOWAGE_CACHE, of
 * released blocks across a wait. A trim or a full device reclaims them.
 *
 * @return As stow_release(), or STOW_ERR_INVALID with the block unchanged if `queue` is NULL.
 */
STOW_API stow_status stow_release_async(stow_queue *queue, const void *ptr);
STOW_API stow_status stow_release_async_at(stow_queue *queue, const void *ptr, const char *file, int line);

/**
 * Waits for all work in `queue`. Returns STOW_OK, STOW_ERR_INVALID if `queue` is NULL or is being captured, or the
 * space's error. After a failure, pending copies keep their references.
 */
STOW_API stow_status stow_queue_wait(stow_queue *queue);

/**
 * Waits for `queue` and frees it. NULL is a no-op. If the wait fails, it returns the error and `queue` stays valid,
 * unless the space is unavailable, as in a forked child or at exit.
 */
STOW_API stow_status stow_queue_destroy(stow_queue *queue);

/**
 * Page-locks `size` bytes of host memory at `ptr`, for fast asynchronous copies to and from all devices of the runtime
 * of `device`. A space that needs no pinning only records the range. A tracked block is retained until stow_unpin(). A
 * `size` of 0 locks nothing, but can be unpinned.
 *
 * Pinned ranges may share a page. CUDA rejects a copy that is only partly inside one. A stow_copy() between a pinned
 * range and other host memory need not wait for kernels.
 *
 * @return STOW_OK; STOW_ERR_INVALID for a NULL argument, for memory that is not ordinary host memory, or for overlap
 *         with a pinned range; STOW_ERR_BOUNDS; or the space's error.
 */
STOW_API stow_status stow_pin(stow_space *device, void *ptr, size_t size);

/** Waits for `device` and unpins the range at `ptr`. STOW_ERR_INVALID unless stow_pin() had the same arguments. */
STOW_API stow_status stow_unpin(stow_space *device, void *ptr);

#define stow_memset_async(...) stow_memset_async_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_alloc_async(...) stow_alloc_async_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_release_async(...) stow_release_async_at(__VA_ARGS__, __FILE__, __LINE__)

STOW_END_DECLS

#endif
