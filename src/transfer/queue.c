/* The life cycle of queues, waits, and the callbacks through which pools and records access them. */
#include <sched.h>

#include "transfer/transfer.h"

/* The bytes of released blocks that a queue caches across a wait, unless STOWAGE_CACHE is set. */
static constexpr size_t DEFAULT_QUEUE_CACHE_SIZE = 256 * MIB;

/* The value of cudaStreamPerThread and hipStreamPerThread, which refer to a different stream on each thread. */
#define STREAM_PER_THREAD ((void *)2)

static stow_queue *queues; /* All open queues. Protected by LOCK_QUEUES. */

static bool is_any_queue_capturing(const struct backend *backend);

static bool init_queue(stow_queue *queue, const stow_space *space, bool is_wrapper, void *native,
                       struct failure *failure)
{
    const struct backend *backend = &space->pool->backend;
    const stow_space_ops *ops = &backend->ops;
    queue->space = space;
    queue->timeline = (struct timeline){.backend = backend, .native = native};
    queue->owns_native = !is_wrapper && ops->queue_create;
    queue->is_out_of_order =
        is_wrapper && ops->queue_is_out_of_order && ops->queue_is_out_of_order(backend->self, native);
    queue->ref_count = 1;
    queue->last_thread = pthread_self();
    return !queue->owns_native ||
           backend_check_status(backend, ops->queue_create(backend->self, &queue->timeline.native), "queue_create",
                                failure);
}

static stow_queue *allocate_queue(const stow_space *space, bool is_wrapper, void *native, struct failure *failure)
{
    init_spaces();
    if (!backend_is_available(&space->pool->backend, failure))
        return NULL;
    stow_queue *queue = allocate_metadata(sizeof *queue);
    if (queue ? init_queue(queue, space, is_wrapper, native, failure) : set_metadata_failure(failure))
        return queue;
    free_metadata(queue, sizeof *queue);
    return NULL;
}

static stow_queue *create_queue(const stow_space *space, bool is_wrapper, void *native)
{
    if (!space) {
        set_last_error(STOW_ERR_INVALID, "cannot create a queue: the space is NULL");
        return NULL;
    }
    struct failure failure;
    stow_queue *queue = allocate_queue(space, is_wrapper, native, &failure);
    if (!queue) {
        set_last_error(failure.status, "cannot create a queue in %s: %s", space->name, failure.cause);
        return NULL;
    }
    if (queue->timeline.backend->ops.queue_capture)
        store_release(&backend_is_capturing, is_any_queue_capturing);
    LOCK_QUEUES_FOR_SCOPE();
    DL_APPEND(queues, queue);
    return queue;
}

stow_queue *stow_queue_create(stow_space *space)
{
    return create_queue(space, false, NULL);
}

stow_queue *stow_queue_wrap(stow_space *space, void *native)
{
    return create_queue(space, true, native);
}

void *stow_queue_native(const stow_queue *queue)
{
    return queue ? queue->timeline.native : NULL;
}

static void finish_completed_work(stow_queue *queue, size_t cache_limit)
{
    finish_completed_copies(queue);
    free_completed_staging_slots(queue);
    release_completed_uses(queue, cache_limit, true);
}

void poll_queue(stow_queue *queue)
{
    poll_timeline(&queue->timeline);
    finish_completed_work(queue, SIZE_MAX);
}

bool wait_for_queue(stow_queue *queue, struct failure *failure)
{
    if (!wait_for_timeline(&queue->timeline, failure))
        return false;
    if (is_queue_asynchronous(queue))
        finish_completed_work(queue,
                              get_settings()->cache.automatic ? DEFAULT_QUEUE_CACHE_SIZE : get_settings()->cache.bytes);
    return true;
}

static stow_status report_wait_failure(const stow_queue *queue, const struct failure *failure)
{
    return set_last_error(failure->status, "waiting for a queue of %s failed: %s", queue->space->name, failure->cause);
}

stow_status stow_queue_wait(stow_queue *queue)
{
    struct failure failure;
    if (!queue)
        return set_last_error(STOW_ERR_INVALID, "cannot wait for a NULL queue");
    return wait_for_queue(queue, &failure) ? STOW_OK : report_wait_failure(queue, &failure);
}

/* Resets the count after a fork, because the borrowing threads do not exist in the child. */
static unsigned *get_borrower_count(stow_queue *queue)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    if (queue->borrower_fork_depth != get_fork_depth())
        queue->borrower_count = 0;
    queue->borrower_fork_depth = get_fork_depth();
    return &queue->borrower_count;
}

/* Returns false if `queue` wraps the per-thread stream of another thread. */
static bool is_stream_reachable(const stow_queue *queue)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    return !queue->timeline.backend->runtime || queue->timeline.native != STREAM_PER_THREAD ||
           pthread_equal(queue->last_thread, pthread_self());
}

/* Releases LOCK_QUEUES, and prevents the destruction of `queue` and its stream until return_queue(). */
static void borrow_queue(stow_queue *queue)
{
    ++*get_borrower_count(queue);
    release_lock(LOCK_QUEUES);
}

/* Reacquires LOCK_QUEUES. */
static void return_queue(stow_queue *queue)
{
    acquire_lock(LOCK_QUEUES);
    unsigned *borrower_count = get_borrower_count(queue);
    *borrower_count -= *borrower_count > 0;
}

/* Tests whether synchronizing `backend` may wait for `queue`. Only device memory is limited to one device's streams. */
static bool is_covered_by_device_wait(const stow_queue *queue, const struct backend *backend)
{
    const struct backend *queue_backend = queue->timeline.backend;
    bool both_device = queue_backend->ops.type == STOW_MEMORY_DEVICE && backend->ops.type == STOW_MEMORY_DEVICE;
    return both_device ? queue_backend == backend : backend_can_access(queue_backend, backend);
}

/*
 * Tests whether any queue that a wait for `backend` covers is being captured. A NULL `backend` tests all queues. Each
 * stream is queried directly, which is the only test that cannot invalidate the capture of a non-blocking stream.
 */
static bool is_any_queue_capturing(const struct backend *backend)
{
    bool is_capturing = false;
    LOCK_QUEUES_FOR_SCOPE();
    for (stow_queue *queue = queues; queue && !is_capturing; queue = queue->next) {
        if (queue->is_closed || !is_stream_reachable(queue))
            continue;
        borrow_queue(queue);
        is_capturing = (!backend || is_covered_by_device_wait(queue, backend)) && get_capture_id(&queue->timeline);
        return_queue(queue);
    }
    return is_capturing;
}

static void close_queue(stow_queue *queue)
{
    acquire_lock(LOCK_QUEUES);
    queue->is_closed = true;
    while (*get_borrower_count(queue) > 0) {
        release_lock(LOCK_QUEUES);
        sched_yield();
        acquire_lock(LOCK_QUEUES);
    }
    DL_DELETE(queues, queue);
    release_lock(LOCK_QUEUES);
}

stow_status stow_queue_destroy(stow_queue *queue)
{
    struct failure failure;
    if (!queue)
        return STOW_OK;
    const struct backend *backend = queue->timeline.backend;
    bool has_waited = wait_for_timeline(&queue->timeline, &failure);
    /* After runtime shutdown, or in a forked child, no copy can still be running. */
    if (!has_waited && failure.status != STOW_ERR_UNAVAILABLE)
        return report_wait_failure(queue, &failure);
    close_queue(queue);
    close_timeline(&queue->timeline);
    finish_completed_work(queue, 0);
    if (has_waited && queue->owns_native)
        backend->ops.queue_destroy(backend->self, queue->timeline.native);
    LOCK_QUEUES_FOR_SCOPE();
    drop_queue_reference(queue);
    return STOW_OK;
}

/* Returns true if it waited for `queue`, which may have passed blocks to a queue that was already visited. */
static bool reclaim_from_queue(stow_queue *queue, const struct pool *pool, bool should_wait)
{
    struct failure ignored;
    bool is_reachable = is_stream_reachable(queue);
    should_wait = should_wait && is_reachable && has_released_blocks_in_pool(queue, pool);
    borrow_queue(queue);
    bool has_waited = should_wait && wait_for_timeline(&queue->timeline, &ignored);
    if (!has_waited && is_reachable)
        insert_timeline_fence(&queue->timeline);
    poll_timeline(&queue->timeline);
    free_completed_staging_slots(queue);
    release_completed_uses(queue, 0, false);
    return_queue(queue);
    return has_waited;
}

/* Returns every released block whose uses are complete to its pool. With `should_wait`, waits for blocks of `pool`. */
static void reclaim_from_queues(struct pool *pool, bool should_wait)
{
    stow_queue *queue;
    size_t remaining_passes;
    acquire_lock(LOCK_QUEUES);
    /* A block passes through each queue at most once. Bound the passes, since other threads may keep releasing. */
    DL_COUNT(queues, queue, remaining_passes);
    for (bool should_repeat = true; should_repeat && remaining_passes-- > 0;) {
        should_repeat = false;
        DL_FOREACH (queues, queue)
            if (!queue->is_closed && queue->released.count > 0)
                should_repeat |= reclaim_from_queue(queue, pool, should_wait);
    }
    release_lock(LOCK_QUEUES);
    /* Unpinning synchronizes every device, which would invalidate a capture. */
    if (should_wait && !is_any_queue_capturing(NULL))
        trim_staging_slots(&pool->backend);
}

/* Waits until a queued write of the header of `block`, if any, has completed. */
static bool wait_for_header(block_t block, struct failure *failure)
{
    LOCK_QUEUES_FOR_SCOPE();
    stow_queue *queue = find_header_writer_queue(block);
    if (!queue || queue->is_closed)
        return true;
    if (!is_stream_reachable(queue))
        return set_failure(failure, STOW_ERR_INVALID,
                           "its header write is pending in another thread's per-thread stream");
    borrow_queue(queue);
    bool is_written = wait_for_timeline(&queue->timeline, failure);
    return_queue(queue);
    return is_written;
}

void attach_queues_to_pool(struct pool *pool)
{
    static const struct queue_callbacks callbacks = {wait_for_header, defer_queued_block_release};
    if (!load_acquire(&queue_callbacks))
        store_release(&queue_callbacks, &callbacks);
    /* The host pool may be growing inside a driver's call to malloc, so it must not call the driver. */
    if (pool != &host_pool && !load_acquire(&pool->reclaim))
        store_release(&pool->reclaim, reclaim_from_queues);
}

static struct pending_copy *take_any_pending_copy(void)
{
    struct pending_copy *copy = NULL;
    LOCK_QUEUES_FOR_SCOPE();
    for (stow_queue *queue = queues; queue && !copy; queue = queue->next)
        copy = take_oldest_pending_copy(queue, GRAPH_SEQUENCE_NUMBER);
    return copy;
}

void abandon_pending_copies_at_exit(void)
{
    for (struct pending_copy *copy; (copy = take_any_pending_copy());)
        abandon_pending_copy(copy);
}

void for_each_queue_retained_block(void (*visit)(const void *block, void *context), void *context)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    for (const stow_queue *queue = queues; queue; queue = queue->next) {
        const struct pending_copy *lists[] = {queue->pending_copies, queue->graph_copies};
        for (size_t list = 0; list < COUNT_OF(lists); list++)
            for (const struct pending_copy *copy = lists[list]; copy; copy = copy->next)
                for (size_t i = 0; i < COUNT_OF(copy->blocks); i++)
                    visit(copy->blocks[i], context);
    }
}
