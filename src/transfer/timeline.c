/* Tracks how much of a stream's work is complete, using sequence numbers and fences. */
#include "transfer/transfer.h"

/* No fence is created while this many are outstanding. A later fence covers the work. */
static constexpr size_t MAX_FENCE_COUNT = 1024;

struct fence {
    struct fence *prev, *next;
    uint64_t sequence_number;
    void *native;
};

uint64_t get_capture_id(const struct timeline *timeline)
{
    const struct backend *backend = timeline->backend;
    return backend->ops.queue_capture && backend_is_available(backend, NULL)
               ? backend->ops.queue_capture(backend->self, timeline->native)
               : 0;
}

static void destroy_fence(const struct backend *backend, struct fence *fence)
{
    if (fence->native && backend_is_available(backend, NULL))
        backend->ops.fence_destroy(backend->self, fence->native);
    free_metadata(fence, sizeof *fence);
}

/* Returns the sequence number that a new fence would cover, or 0 if no fence should be created. */
static uint64_t get_unfenced_sequence_number(const struct timeline *timeline)
{
    LOCK_QUEUES_FOR_SCOPE();
    bool is_unfenced = timeline->last_submitted > max_size(timeline->last_fenced, timeline->last_completed);
    return is_unfenced && timeline->fence_count < MAX_FENCE_COUNT ? timeline->last_submitted : 0;
}

bool enqueue_stream_copy(const struct timeline *timeline, stow_piece copy, stow_direction direction,
                         struct failure *failure)
{
    const struct backend *backend = timeline->backend;
    stow_status status =
        backend->ops.queue_copy(backend->self, timeline->native, copy.dst, copy.src, copy.size, direction);
    return backend_check_status(backend, status, "queue_copy", failure);
}

void insert_timeline_fence(struct timeline *timeline)
{
    const struct backend *backend = timeline->backend;
    uint64_t sequence_number = backend->ops.fence_create ? get_unfenced_sequence_number(timeline) : 0;
    if (!sequence_number || !backend_is_available(backend, NULL) || get_capture_id(timeline))
        return;
    struct fence *fence = allocate_metadata(sizeof *fence);
    if (!fence)
        return;
    fence->sequence_number = sequence_number;
    fence->native = backend->ops.fence_create(backend->self, timeline->native);
    /* Another thread may have started a capture, and querying a captured fence would invalidate it. */
    if (!fence->native || get_capture_id(timeline)) {
        destroy_fence(backend, fence);
        return;
    }
    LOCK_QUEUES_FOR_SCOPE();
    DL_APPEND(timeline->fences, fence);
    timeline->fence_count++;
    timeline->last_fenced = max_size(timeline->last_fenced, sequence_number);
}

/* Unlinks and returns the oldest fence if `should_poll` is set or its work is known to be complete (`*is_complete`). */
static struct fence *take_oldest_fence(struct timeline *timeline, bool should_poll, bool *is_complete)
{
    LOCK_QUEUES_FOR_SCOPE();
    struct fence *fence = timeline->fences;
    *is_complete = fence && fence->sequence_number <= timeline->last_completed;
    if (!fence || !(*is_complete || should_poll))
        return NULL;
    DL_DELETE(timeline->fences, fence);
    timeline->fence_count--;
    return fence;
}

static void restore_oldest_fence(struct timeline *timeline, struct fence *fence)
{
    LOCK_QUEUES_FOR_SCOPE();
    DL_PREPEND(timeline->fences, fence);
    timeline->fence_count++;
}

static void mark_completed(struct timeline *timeline, uint64_t sequence_number)
{
    LOCK_QUEUES_FOR_SCOPE();
    timeline->last_completed = max_size(timeline->last_completed, sequence_number);
}

/* Each fence is unlinked while it is queried, because the backend is called without the lock. */
static void drop_passed_fences(struct timeline *timeline, bool should_poll)
{
    const struct backend *backend = timeline->backend;
    bool is_complete;
    for (struct fence *fence; (fence = take_oldest_fence(timeline, should_poll, &is_complete));) {
        if (!is_complete && !backend->ops.fence_is_passed(backend->self, fence->native)) {
            restore_oldest_fence(timeline, fence);
            return;
        }
        if (!is_complete)
            mark_completed(timeline, fence->sequence_number);
        destroy_fence(backend, fence);
    }
}

void poll_timeline(struct timeline *timeline)
{
    drop_passed_fences(timeline, backend_is_available(timeline->backend, NULL));
}

bool wait_for_timeline(struct timeline *timeline, struct failure *failure)
{
    const struct backend *backend = timeline->backend;
    if (!backend_is_available(backend, failure))
        return false;
    if (!backend->ops.queue_wait)
        return true;
    /* The driver would also reject the wait, but would invalidate the capture. */
    if (get_capture_id(timeline))
        return set_failure(failure, STOW_ERR_INVALID, "its stream is being captured into a graph");
    acquire_lock(LOCK_QUEUES);
    uint64_t last_submitted = timeline->last_submitted;
    release_lock(LOCK_QUEUES);
    if (!backend_check_status(backend, backend->ops.queue_wait(backend->self, timeline->native), "queue_wait", failure))
        return false;
    mark_completed(timeline, last_submitted);
    drop_passed_fences(timeline, false);
    return true;
}

void close_timeline(struct timeline *timeline)
{
    mark_completed(timeline, GRAPH_SEQUENCE_NUMBER);
    drop_passed_fences(timeline, false);
}
