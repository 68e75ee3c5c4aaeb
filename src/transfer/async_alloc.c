/* Stream-ordered allocation and release. */
#include <stowage/align.h>
#include <stowage/alloc.h>

#include "debug/debug.h"
#include "transfer/transfer.h"

/*
 * Tests whether `queue` can write the headers of blocks in `pool`. It cannot if the host writes them, which would
 * bypass stream order; if a checker forbids writes outside live blocks; during a capture, because the graph would
 * repeat the write at every launch; or if later kernels could overtake the write.
 */
static bool can_write_headers(const stow_queue *queue, const struct pool *pool, uint64_t capture_id)
{
    return pool->is_keyed && !pool->backend.ops.annotate && !capture_id && !queue->is_out_of_order &&
           backend_can_access(queue->timeline.backend, &pool->backend);
}

static bool enqueue_header_write(stow_queue *queue, struct pending_allocation *pending, block_t block,
                                 const struct reuse_request *request)
{
    bool is_written =
        enqueue_guard_write(queue, block, load_relaxed(&pending->group->label), request->size, &pending->failure);
    record_queued_header_write(queue, block, request, is_written);
    pending->record_flags = RECORD_QUEUED;
    return is_written;
}

/* Rounds `size` up to the next of four steps per power of two, so a label whose size varies soon fits one block. */
static size_t round_up_for_growth(size_t size)
{
    size_t step = (size_t)1 << (63 - __builtin_clzll(size | 4) - 2);
    return min_size(stow_align_up(size + 1, step), MAX_BLOCK_SIZE);
}

/* Allocates `pending->memory` from the pool without waiting. Returns its capacity, or SIZE_MAX on failure. */
static size_t take_pool_block(struct pending_allocation *pending, bool should_overallocate)
{
    struct thread_cache *cache = get_thread_cache(pending->heap, pending->request->space);
    struct pool_request request = pending->pool_request;
    request.never_wait = true;
    if (!cache) {
        set_metadata_failure(&pending->failure);
        return SIZE_MAX;
    }
    struct pool_request padded_request = request;
    padded_request.size = round_up_for_growth(request.size);
    /* Use a key that no block has, so that the pool does not pick a smaller block for its matching header. */
    padded_request.key = mix_hash(request.key, padded_request.size) | 1;
    if (should_overallocate && allocate_from_pool(cache, &padded_request, &pending->memory, &pending->failure))
        return padded_request.size;
    return allocate_from_pool(cache, &request, &pending->memory, &pending->failure) ? request.size : SIZE_MAX;
}

/* Returns a block whose header is written or enqueued in `queue`, or 0 on failure. */
static block_t take_stream_ordered_block(stow_queue *queue, struct pending_allocation *pending)
{
    struct pool *pool = pending->request->space->pool;
    uint64_t capture_id = get_capture_id(&queue->timeline);
    const struct reuse_request request = {.pool = pool,
                                          .size = pending->pool_request.size,
                                          .key = pending->pool_request.key,
                                          .label_hash = pending->group->label_hash,
                                          .capture_id = capture_id,
                                          .can_rewrite_header = can_write_headers(queue, pool, capture_id),
                                          .is_size_varying = pending->pool_request.is_size_varying};
    struct reuse_result reuse = reuse_released_block(queue, &request);
    if (reuse.block) {
        pending->record_flags = RECORD_QUEUED;
        return reuse.has_same_key || enqueue_header_write(queue, pending, reuse.block, &request) ? reuse.block : 0;
    }

    attach_queues_to_pool(pool);
    poll_queue(queue);
    size_t capacity = take_pool_block(pending, reuse.is_outgrown);
    if (capacity == SIZE_MAX)
        return 0;
    block_t block = pending->memory.block;
    if (pending->memory.has_valid_header && capacity == request.size)
        return block;
    if (!request.can_rewrite_header || !begin_queue_use(queue, block, capacity))
        return write_guards(block, load_relaxed(&pending->group->label), request.size, &pending->failure) ? block : 0;
    /* `queue` now owns the memory, even if the allocation fails. */
    pending->memory.block = 0;
    return enqueue_header_write(queue, pending, block, &request) ? block : 0;
}

static void *allocate_in_queue(stow_queue *queue, stow_space *space, const char *label, size_t size,
                               struct location site)
{
    const struct allocation_request request = {
        .action = "allocation", .space = space, .label = label, .site = site, .size = size};
    struct pending_allocation pending;
    if (!queue) {
        set_last_error(STOW_ERR_INVALID, "allocation of %zu bytes for \"%.200s\" in a NULL queue", size,
                       label ? label : "");
        return NULL;
    }
    if (!space || !is_queue_asynchronous(queue) || !space->pool->backend.ops.queue_copy || space->pool->is_debug)
        return site.line >= 0 ? stow_alloc_at(space, label, size, site.pointer, site.line)
                              : allocate_block(&request, false);
    block_t block = begin_pending_allocation(&pending, &request) &&
                            backend_is_available(queue->timeline.backend, &pending.failure) &&
                            backend_is_available(&space->pool->backend, &pending.failure)
                        ? take_stream_ordered_block(queue, &pending)
                        : 0;
    if (block)
        return publish_pending_allocation(&pending, block);
    cancel_pending_allocation(&pending);
    report_pending_allocation_failure(&pending);
    return NULL;
}

void *stow_alloc_async_at(stow_queue *queue, stow_space *space, const char *label, size_t size, const char *file,
                          int line)
{
    return allocate_in_queue(queue, space, label, size, LOCATION(file, line));
}

void *(stow_alloc_async)(stow_queue * queue, stow_space *space, const char *label, size_t size)
{
    return allocate_in_queue(queue, space, label, size, CALLER_LOCATION);
}

/* If the wait for `queue` fails, as during a capture, a pending copy retains the block instead. */
static stow_status wait_and_release_block(stow_queue *queue, const struct found_block *found, uint64_t capture_id,
                                          struct location site)
{
    struct failure failure;
    if (!wait_for_queue(queue, &failure) && !retain_until_complete(queue, found->data, capture_id != 0))
        return set_last_error(failure.status, "release of %p in a queue of %s failed: %s", (void *)found->data,
                              queue->space->name, failure.cause);
    record_release_site(found->block, site);
    return drop_block_reference(found, site);
}

/*
 * Drops the references that copies up to `sequence_number` hold to `found`, since the recorded use now protects the
 * memory. Otherwise a copied temporary would stay live until the stream drained.
 */
static void drop_pending_copy_references(stow_queue *queue, const struct found_block *found, uint64_t sequence_number,
                                         struct location site)
{
    for (size_t count =
             take_pending_copy_references(queue, found->data, sequence_number, get_ref_count(found->state) - 1);
         count > 0; count--)
        drop_block_reference(found, site);
}

static stow_status release_in_queue(stow_queue *queue, const void *ptr, struct location site)
{
    struct found_block found;
    struct recorded_use use;
    if (!ptr)
        return STOW_OK;
    if (!queue)
        return set_last_error(STOW_ERR_INVALID, "release of %p in a NULL queue", ptr);
    if (!is_queue_asynchronous(queue) || !backend_is_available(queue->timeline.backend, NULL))
        return release_block(ptr, site);
    stow_status status = find_block_by_start(ptr, "release", site, &found);
    if (status != STOW_OK)
        return status;

    struct pool *pool = get_block_pool(found.block);
    uint64_t capture_id = get_capture_id(&queue->timeline);
    attach_queues_to_pool(pool);
    /* Debug mode poisons a block on release, so the queued work must complete first. */
    if (pool->is_debug || !record_queue_use(queue, found.block, capture_id, &use))
        return wait_and_release_block(queue, &found, capture_id, site);
    if (get_ref_count(found.state) > 1)
        drop_pending_copy_references(queue, &found, use.sequence_number, site);
    status = drop_block_reference(&found, site);
    /* A fence costs more than the rest of this function, and a block that one queue recycles does not need one. */
    if (!use.is_recycling) {
        poll_queue(queue);
        insert_timeline_fence(&queue->timeline);
    }
    return status;
}

stow_status stow_release_async_at(stow_queue *queue, const void *ptr, const char *file, int line)
{
    return release_in_queue(queue, ptr, LOCATION(file, line));
}

stow_status(stow_release_async)(stow_queue *queue, const void *ptr)
{
    return release_in_queue(queue, ptr, CALLER_LOCATION);
}
