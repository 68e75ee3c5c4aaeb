/*
 * Stream-ordered writes of headers, guards and fill patterns. Each is copied from a slot of pinned memory that stays
 * reserved until the copy completes, because a driver may synchronize the stream to copy from pageable memory.
 */
#include "transfer/transfer.h"

static constexpr size_t MIN_SLOT_BATCH_SIZE = 64 * KIB;
static constexpr size_t MAX_SLOT_BATCH_SIZE = 4 * MIB;

/* One fence is inserted per this many slots. */
static constexpr size_t SLOTS_PER_FENCE = 32;

/* Without fences only a wait frees slots, so a queue that has this many slots is waited for. */
static constexpr size_t MAX_UNFENCED_SLOTS = 65536;

struct staging_slot {
    struct staging_slot *prev, *next;
    uint64_t sequence_number;
    alignas(uint64_t) char bytes[DEVICE_PREFIX_SIZE];
};

struct slot_batch {
    struct slot_batch *next;
    size_t size;
    bool is_pinned;
    struct staging_slot slots[];
};

/* The slots of one backend. Their memory is freed only by a trim, because unpinning waits for the device. */
struct slot_pool {
    const struct backend *backend;
    struct slot_batch *batches;
    struct staging_slot *free_slots;
    size_t total_bytes, used_count;
    struct slot_pool *next;
};

static struct slot_pool *slot_pools; /* Protected by LOCK_QUEUES. */

static struct slot_pool *get_slot_pool(const stow_queue *queue)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    struct slot_pool *slot_pool;
    LL_SEARCH_SCALAR(slot_pools, slot_pool, backend, queue->timeline.backend);
    if (!slot_pool && (slot_pool = allocate_metadata(sizeof *slot_pool))) {
        slot_pool->backend = queue->timeline.backend;
        LL_PREPEND(slot_pools, slot_pool);
    }
    return slot_pool;
}

void free_completed_staging_slots(stow_queue *queue)
{
    LOCK_QUEUES_FOR_SCOPE();
    for (struct staging_slot *slot; (slot = queue->slots) && slot->sequence_number <= queue->timeline.last_completed;) {
        struct slot_pool *slot_pool = get_slot_pool(queue);
        DL_DELETE(queue->slots, slot);
        LL_PREPEND(slot_pool->free_slots, slot);
        slot_pool->used_count--;
        queue->slot_count--;
    }
}

static struct staging_slot *take_free_slot(const stow_queue *queue, struct slot_pool **slot_pool)
{
    LOCK_QUEUES_FOR_SCOPE();
    *slot_pool = get_slot_pool(queue);
    struct staging_slot *slot = *slot_pool ? (*slot_pool)->free_slots : NULL;
    if (slot) {
        (*slot_pool)->free_slots = slot->next;
        (*slot_pool)->used_count++;
    }
    return slot;
}

/* Doubles `slot_pool`, and returns one of the new slots. The slots are usable even if pinning fails. */
static struct staging_slot *grow_slot_pool(struct slot_pool *slot_pool)
{
    const struct backend *backend = slot_pool->backend;
    acquire_lock(LOCK_QUEUES);
    size_t size = min_size(max_size(slot_pool->total_bytes, MIN_SLOT_BATCH_SIZE), MAX_SLOT_BATCH_SIZE);
    release_lock(LOCK_QUEUES);
    struct slot_batch *batch = allocate_metadata(size);
    if (!batch)
        return NULL;
    batch->size = size;
    batch->is_pinned = backend->ops.pin && backend->ops.pin(backend->self, batch, size) == STOW_OK;
    LOCK_QUEUES_FOR_SCOPE();
    LL_PREPEND(slot_pool->batches, batch);
    slot_pool->total_bytes += size;
    slot_pool->used_count++;
    for (size_t i = 1; i < (size - sizeof *batch) / sizeof(struct staging_slot); i++)
        LL_PREPEND(slot_pool->free_slots, &batch->slots[i]);
    return batch->slots;
}

void trim_staging_slots(const struct backend *backend)
{
    struct slot_pool *slot_pool;
    struct slot_batch *batches = NULL, *batch, *next;
    acquire_lock(LOCK_QUEUES);
    LL_SEARCH_SCALAR(slot_pools, slot_pool, backend, backend);
    if (slot_pool && slot_pool->used_count == 0) {
        batches = slot_pool->batches;
        *slot_pool = (struct slot_pool){.backend = backend, .next = slot_pool->next};
    }
    release_lock(LOCK_QUEUES);
    /* A batch that cannot be unpinned is leaked, so that pinned memory is never reused for other data. */
    LL_FOREACH_SAFE (batches, batch, next)
        if (!batch->is_pinned ||
            (backend_is_available(backend, NULL) && backend->ops.unpin(backend->self, batch, batch->size) == STOW_OK))
            free_metadata(batch, batch->size);
}

static struct staging_slot *take_slot(stow_queue *queue, struct failure *failure)
{
    struct slot_pool *slot_pool;
    struct staging_slot *slot = take_free_slot(queue, &slot_pool);
    if (slot)
        return slot;
    acquire_lock(LOCK_QUEUES);
    bool must_wait = !queue->timeline.backend->ops.fence_create && queue->slot_count >= MAX_UNFENCED_SLOTS;
    release_lock(LOCK_QUEUES);
    if (must_wait && !wait_for_timeline(&queue->timeline, failure))
        return NULL;
    poll_timeline(&queue->timeline);
    free_completed_staging_slots(queue);
    slot = take_free_slot(queue, &slot_pool);
    if (!slot && !(slot_pool && (slot = grow_slot_pool(slot_pool))))
        set_metadata_failure(failure);
    return slot;
}

/* Enqueues the `count` copies in `pieces`, which read from `slot`. `queue` owns `slot` until they complete. */
static bool enqueue_slot_copies(stow_queue *queue, struct staging_slot *slot, const stow_piece *pieces, size_t count,
                                bool in_graph, struct failure *failure)
{
    bool is_submitted = true;
    for (size_t i = 0; is_submitted && i < count; i++)
        is_submitted = enqueue_stream_copy(&queue->timeline, pieces[i], STOW_TO_SPACE, failure);
    /* A graph reads `slot` at every launch, so it is never freed. */
    if (in_graph)
        return is_submitted;
    acquire_lock(LOCK_QUEUES);
    slot->sequence_number = assign_sequence_number(&queue->timeline);
    DL_APPEND(queue->slots, slot);
    bool needs_fence = ++queue->slot_count % SLOTS_PER_FENCE == 0;
    release_lock(LOCK_QUEUES);
    if (needs_fence)
        insert_timeline_fence(&queue->timeline);
    return is_submitted;
}

bool enqueue_guard_write(stow_queue *queue, block_t block, const char *label, size_t size, struct failure *failure)
{
    struct staging_slot *slot = take_slot(queue, failure);
    stow_piece pieces[2];
    if (!slot)
        return false;
    prepare_guard_copies(block, label, size, slot->bytes, pieces);
    return enqueue_slot_copies(queue, slot, pieces, COUNT_OF(pieces), false, failure);
}

/* Copies one slot of `byte` values to `dst`, then repeatedly doubles the filled prefix with device copies. */
bool enqueue_fill_by_copies(stow_queue *queue, char *dst, int byte, size_t size, struct failure *failure)
{
    struct staging_slot *slot = take_slot(queue, failure);
    if (!slot)
        return false;
    size_t filled_size = min_size(size, sizeof slot->bytes);
    const stow_piece piece = {dst, memset(slot->bytes, byte, filled_size), filled_size};
    bool is_submitted = enqueue_slot_copies(queue, slot, &piece, 1, get_capture_id(&queue->timeline) != 0, failure);
    for (size_t copy_size; is_submitted && filled_size < size; filled_size += copy_size) {
        copy_size = min_size(filled_size, size - filled_size);
        is_submitted = enqueue_stream_copy(&queue->timeline, (stow_piece){dst + filled_size, dst, copy_size},
                                           STOW_WITHIN_SPACE, failure);
    }
    return is_submitted;
}
