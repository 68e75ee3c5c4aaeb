/* Stream-ordered copies and fills, and the references that they hold until completion. */
#include <stowage/leaks.h>
#include <stowage/lookup.h>

#include "debug/debug.h"
#include "transfer/transfer.h"

static constexpr char PENDING_COPY_SITE[] = "a queue's copy";

/* A queue with this many pending copies is waited for before it accepts another. */
static constexpr size_t MAX_PENDING_COPIES = 1024;

/* Retains the blocks that contain `first` and `second`, if any. Returns NULL if metadata allocation fails. */
static struct pending_copy *create_pending_copy(const void *first, const void *second)
{
    struct pending_copy *copy = allocate_metadata(sizeof *copy);
    if (copy) {
        copy->blocks[0] = retain_block_containing(first, PENDING_COPY_SITE);
        copy->blocks[1] = retain_block_containing(second, PENDING_COPY_SITE);
    }
    return copy;
}

/* Drops a completed copy's reference to `data`. Unlike stow_release(), it does not make reuse wait for the device. */
static void drop_copy_reference(const void *data)
{
    struct location site = LOCATION(PENDING_COPY_SITE, 0);
    struct found_block found;
    if (!data || find_block_by_start(data, "release", site, &found) != STOW_OK)
        return;
    record_release_site(found.block, site);
    drop_block_reference(&found, site);
}

static void finish_pending_copy(struct pending_copy *copy)
{
    for (size_t i = 0; i < COUNT_OF(copy->blocks); i++)
        drop_copy_reference(copy->blocks[i]);
    free_metadata(copy, sizeof *copy);
}

static struct pending_copy **get_pending_copy_list(stow_queue *queue, const struct pending_copy *copy)
{
    return copy->sequence_number == GRAPH_SEQUENCE_NUMBER ? &queue->graph_copies : &queue->pending_copies;
}

static void unlink_pending_copy(stow_queue *queue, struct pending_copy *copy)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    struct pending_copy **list = get_pending_copy_list(queue, copy);
    DL_DELETE(*list, copy);
    queue->pending_copy_count -= copy->sequence_number != GRAPH_SEQUENCE_NUMBER;
}

/* Takes ownership of `copy`, whose work has been submitted to the stream of `queue`. */
static void start_pending_copy(stow_queue *queue, struct pending_copy *copy, bool in_graph)
{
    if (!copy->blocks[0] && !copy->blocks[1]) {
        finish_pending_copy(copy);
        return;
    }
    acquire_lock(LOCK_QUEUES);
    copy->sequence_number = in_graph ? GRAPH_SEQUENCE_NUMBER : assign_sequence_number(&queue->timeline);
    struct pending_copy **list = get_pending_copy_list(queue, copy);
    DL_APPEND(*list, copy);
    queue->pending_copy_count += !in_graph;
    release_lock(LOCK_QUEUES);
    insert_timeline_fence(&queue->timeline);
}

bool retain_until_complete(stow_queue *queue, const void *ptr, bool in_graph)
{
    struct pending_copy *copy = create_pending_copy(ptr, NULL);
    if (copy)
        start_pending_copy(queue, copy, in_graph);
    return copy != NULL;
}

struct pending_copy *take_oldest_pending_copy(stow_queue *queue, uint64_t max_sequence_number)
{
    struct pending_copy *copy = queue->pending_copies ? queue->pending_copies : queue->graph_copies;
    if (!copy || copy->sequence_number > max_sequence_number)
        return NULL;
    unlink_pending_copy(queue, copy);
    return copy;
}

static struct pending_copy *take_completed_copy(stow_queue *queue)
{
    LOCK_QUEUES_FOR_SCOPE();
    return take_oldest_pending_copy(queue, queue->timeline.last_completed);
}

void finish_completed_copies(stow_queue *queue)
{
    for (struct pending_copy *copy; (copy = take_completed_copy(queue));)
        finish_pending_copy(copy);
}

/* Searches `*list` from newest to oldest, because a temporary is usually copied just before its release. */
static size_t take_references_from_list(stow_queue *queue, struct pending_copy *const *list, const void *data,
                                        uint64_t sequence_number, size_t max_count)
{
    size_t taken_count = 0;
    for (struct pending_copy *copy = *list ? (*list)->prev : NULL, *previous; copy && taken_count < max_count;
         copy = previous) {
        previous = copy == *list ? NULL : copy->prev;
        for (size_t i = 0; copy->sequence_number <= sequence_number && i < COUNT_OF(copy->blocks); i++) {
            if (copy->blocks[i] == data && taken_count < max_count) {
                copy->blocks[i] = NULL;
                taken_count++;
            }
        }
        if (!copy->blocks[0] && !copy->blocks[1]) {
            unlink_pending_copy(queue, copy);
            free_metadata(copy, sizeof *copy);
        }
    }
    return taken_count;
}

size_t take_pending_copy_references(stow_queue *queue, const void *data, uint64_t sequence_number, size_t max_count)
{
    LOCK_QUEUES_FOR_SCOPE();
    size_t count = take_references_from_list(queue, &queue->graph_copies, data, sequence_number, max_count);
    return count + take_references_from_list(queue, &queue->pending_copies, data, sequence_number, max_count - count);
}

void abandon_pending_copy(struct pending_copy *copy)
{
    for (size_t i = 0; i < COUNT_OF(copy->blocks); i++) {
        stow_record record;
        if (!stow_lookup(copy->blocks[i], &record))
            continue;
        if (record.refs > 1)
            drop_copy_reference(record.data);
        else
            stow_keep(record.data);
    }
}

static bool limit_pending_copies(stow_queue *queue, struct failure *failure)
{
    poll_queue(queue);
    acquire_lock(LOCK_QUEUES);
    bool is_full = queue->pending_copy_count >= MAX_PENDING_COPIES;
    release_lock(LOCK_QUEUES);
    return !is_full || wait_for_queue(queue, failure);
}

/* Sets `*direction` for a copy by `queue_backend`. Returns false if that backend cannot perform the copy. */
static bool find_copy_direction(const struct backend *queue_backend, const struct backend *to,
                                const struct backend *from, stow_direction *direction)
{
    bool can_access_dst = backend_can_access(queue_backend, to),
         can_access_src = backend_can_access(queue_backend, from);
    *direction = !can_access_dst ? STOW_FROM_SPACE : can_access_src ? STOW_WITHIN_SPACE : STOW_TO_SPACE;
    return (can_access_dst || can_access_src) && (can_access_dst || backend_is_host_accessible(to)) &&
           (can_access_src || backend_is_host_accessible(from));
}

static bool submit_copy(stow_queue *queue, const struct pool *to, const struct pool *from, stow_piece piece,
                        struct failure *failure)
{
    const struct backend *backend = queue->timeline.backend;
    if (!backend_is_available(backend, failure))
        return false;
    if (!is_queue_asynchronous(queue))
        return copy_between_pools(to, piece.dst, from, piece.src, piece.size, failure);

    struct pending_copy *copy = create_pending_copy(piece.dst, piece.src);
    if (!copy)
        return set_metadata_failure(failure);
    stow_direction direction;
    if (is_range_overlapping(piece.dst, piece.size, piece.src, piece.size) ||
        !find_copy_direction(backend, &to->backend, &from->backend, &direction)) {
        bool is_copied =
            wait_for_queue(queue, failure) && copy_between_pools(to, piece.dst, from, piece.src, piece.size, failure);
        finish_pending_copy(copy);
        return is_copied;
    }
    bool in_graph = get_capture_id(&queue->timeline) != 0;
    bool is_submitted = (in_graph || limit_pending_copies(queue, failure)) &&
                        enqueue_stream_copy(&queue->timeline, piece, direction, failure);
    if (is_submitted)
        start_pending_copy(queue, copy, in_graph);
    else
        finish_pending_copy(copy);
    return is_submitted;
}

stow_status stow_copy_async(stow_queue *queue, void *dst, const void *src, size_t size)
{
    const struct pool *to, *from;
    struct failure failure;
    if (!queue)
        return set_last_error(STOW_ERR_INVALID, "copy of %zu bytes in a NULL queue", size);
    if (size == 0)
        return STOW_OK;
    stow_status status = find_pool_of_range(dst, size, "copy", CALLER_LOCATION, &to);
    if (status == STOW_OK)
        status = find_pool_of_range(src, size, "copy", CALLER_LOCATION, &from);
    if (status != STOW_OK || submit_copy(queue, to, from, (stow_piece){dst, src, size}, &failure))
        return status;
    return set_last_error(failure.status, "copy of %zu bytes from %p to %p in a queue of %s failed: %s", size, src, dst,
                          queue->space->name, failure.cause);
}

/* `queue_fill` cannot write another device's memory, but `queue_copy` can. */
static bool start_fill(stow_queue *queue, const struct backend *target, void *dst, int byte, size_t size,
                       struct failure *failure)
{
    const struct backend *queue_backend = queue->timeline.backend;
    attach_queues_to_pool(queue->space->pool);
    if (!queue_backend->ops.queue_fill || (target != queue_backend && target->ops.type == STOW_MEMORY_DEVICE))
        return enqueue_fill_by_copies(queue, dst, byte, size, failure);
    stow_status status = queue_backend->ops.queue_fill(queue_backend->self, queue->timeline.native, dst, byte, size);
    return backend_check_status(queue_backend, status, "queue_fill", failure);
}

/* Prevents reuse of the block that contains `dst`, if any, until the current work in `queue` completes. */
static bool defer_block_reuse(stow_queue *queue, const void *dst)
{
    struct found_block found;
    struct recorded_use use;
    if (!find_live_block(dst, &found))
        return true;
    uint64_t capture_id = get_capture_id(&queue->timeline);
    if (!get_block_pool(found.block)->is_debug) {
        attach_queues_to_pool(get_block_pool(found.block));
        return record_queue_use(queue, found.block, capture_id, &use);
    }
    /* Debug mode writes to a block on release, so the block must stay live. */
    poll_queue(queue);
    return retain_until_complete(queue, dst, capture_id != 0);
}

static bool submit_fill(stow_queue *queue, const struct backend *target, void *dst, int byte, size_t size,
                        struct failure *failure)
{
    if (!backend_is_available(queue->timeline.backend, failure))
        return false;
    if (!is_queue_asynchronous(queue) || !backend_can_access(queue->timeline.backend, target))
        return wait_for_queue(queue, failure) && backend_fill(target, dst, byte, size, failure);
    if (start_fill(queue, target, dst, byte, size, failure))
        return defer_block_reuse(queue, dst) || wait_for_queue(queue, failure);
    /* Part of the failed fill may have been enqueued. */
    struct failure ignored;
    if (!wait_for_queue(queue, &ignored))
        defer_block_reuse(queue, dst);
    return false;
}

static stow_status fill_in_queue(stow_queue *queue, void *dst, int byte, size_t size, struct location site)
{
    const struct pool *pool;
    struct failure failure;
    if (!queue)
        return set_last_error(STOW_ERR_INVALID, "fill of %zu bytes in a NULL queue", size);
    if (size == 0)
        return STOW_OK;
    stow_status status = find_pool_of_range(dst, size, "fill", site, &pool);
    if (status != STOW_OK || submit_fill(queue, &pool->backend, dst, byte, size, &failure))
        return status;
    return set_last_error(failure.status, "fill of %zu bytes at %p in a queue of %s failed: %s", size, dst,
                          queue->space->name, failure.cause);
}

stow_status stow_memset_async_at(stow_queue *queue, void *dst, int byte, size_t size, const char *file, int line)
{
    return fill_in_queue(queue, dst, byte, size, LOCATION(file, line));
}

stow_status(stow_memset_async)(stow_queue *queue, void *dst, int byte, size_t size)
{
    return fill_in_queue(queue, dst, byte, size, CALLER_LOCATION);
}
