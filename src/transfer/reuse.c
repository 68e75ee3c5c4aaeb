/*
 * Stream-ordered reuse of released blocks.
 *
 * A use does not retain its block, so the block can be released while uses remain. Its memory then passes from queue
 * to queue as their work completes. The last queue may reuse it immediately, because stream order protects it. Any
 * other allocation gets it from the pool, after the last queue's work completes.
 */
#include <wchar.h>

#include "transfer/transfer.h"

/* The maximum number of blocks that an allocation examines in one list, starting from the newest. */
static constexpr int MAX_EXAMINED_BLOCKS = 32;

/* The maximum ratio of a reused block's capacity to the requested size. */
static constexpr size_t MAX_OVERSIZE_FACTOR = 2;
static constexpr size_t MAX_OVERSIZE_FACTOR_SAME_LABEL = 8;
static constexpr size_t MIN_BLOCK_CAPACITY = DEVICE_ALIGNMENT;

/* While a queue caches less than this, each recurring key gets its own block, which avoids header writes. */
static constexpr size_t MAX_DEDICATED_BLOCK_BYTES = 64 * MIB;
static constexpr size_t MAX_DEDICATED_BLOCK_BYTES_VARYING = 32 * MIB;

struct queue_use {
    struct queue_use *next;
    stow_queue *queue; /* Owns a reference to the queue. */
    uint64_t sequence_number;
    uint64_t capture_id; /* The capture that contains all of the work, or 0. */
};

/* A block that has at least one use. Protected by LOCK_QUEUES. */
struct queued_block {
    block_t block;
    UT_hash_handle hh;
    struct queue_use *uses; /* One per queue, with the most recent last. Never empty. */

    size_t size, capacity;
    uint64_t key; /* The key of the current or queued header. 0 if unknown. */
    uint64_t label_hash;
    stow_queue *writer; /* The queue to which that header write was submitted, or NULL. It has an entry in `uses`. */
    uint64_t header_sequence_number;
    bool is_recycled;  /* The block has been reused without returning to the pool. */
    bool is_unordered; /* stow_release() dropped one of the block's references. */

    /* After the release: links in the `released` lists of the first use's queue. */
    struct queued_block *prev, *next, *key_prev, *key_next;
};

static struct queued_block *queued_blocks;

static struct queued_block *find_queued_block(block_t block)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    struct queued_block *entry;
    HASH_FIND(hh, queued_blocks, &block, sizeof block, entry);
    return entry;
}

static bool is_use_complete(const struct queue_use *use)
{
    return use->sequence_number <= use->queue->timeline.last_completed;
}

static void drop_first_use(struct queued_block *entry)
{
    struct queue_use *use = entry->uses;
    entry->uses = use->next;
    if (entry->writer == use->queue)
        entry->writer = NULL;
    drop_queue_reference(use->queue);
    free_metadata(use, sizeof *use);
}

static struct queue_use *get_last_use(const struct queued_block *entry)
{
    struct queue_use *use = entry->uses;
    while (use->next)
        use = use->next;
    return use;
}

/* Moves the use by `queue` to the end of `entry->uses`, creating it if needed, and extends it to all current work. */
static bool renew_use(struct queued_block *entry, stow_queue *queue, uint64_t capture_id)
{
    /* Drop completed uses, or a long-lived block would accumulate one for every short-lived queue. */
    while (entry->uses && entry->uses->next && entry->uses->queue != queue && is_use_complete(entry->uses))
        drop_first_use(entry);
    struct queue_use *use;
    LL_SEARCH_SCALAR(entry->uses, use, queue, queue);
    if (use) {
        LL_DELETE(entry->uses, use);
    } else if ((use = allocate_metadata(sizeof *use))) {
        use->queue = queue;
        queue->ref_count++;
    } else {
        return false;
    }
    LL_APPEND(entry->uses, use);
    queue->last_thread = pthread_self();
    if (use->sequence_number == GRAPH_SEQUENCE_NUMBER) {
        use->capture_id = use->capture_id == capture_id ? capture_id : 0;
    } else {
        use->capture_id = capture_id;
        use->sequence_number = capture_id ? GRAPH_SEQUENCE_NUMBER : assign_sequence_number(&queue->timeline);
    }
    return true;
}

static struct queued_block *add_queued_block(stow_queue *queue, block_t block, size_t capacity, uint64_t capture_id)
{
    struct queued_block *entry = allocate_metadata(sizeof *entry);
    if (!entry)
        return NULL;
    entry->block = block;
    entry->capacity = capacity;
    HASH_ADD(hh, queued_blocks, block, sizeof block, entry);
    if (IS_IN_HASH_TABLE(entry) && renew_use(entry, queue, capture_id))
        return entry;
    if (IS_IN_HASH_TABLE(entry))
        HASH_DELETE(hh, queued_blocks, entry);
    free_metadata(entry, sizeof *entry);
    return NULL;
}

static struct queued_block *add_live_queued_block(stow_queue *queue, block_t block, uint64_t capture_id)
{
    struct record *record = get_block_record(block);
    const struct allocation_group *group = load_acquire(&record->group);
    struct queued_block *entry = add_queued_block(queue, block, get_record_size(record), capture_id);
    if (!entry)
        return NULL;
    entry->size = entry->capacity;
    entry->key = compute_header_key(group, entry->size, get_record_alignment(record));
    entry->label_hash = group->label_hash;
    atomic_fetch_or_explicit(&record->size_and_flags, RECORD_QUEUED, memory_order_release);
    return entry;
}

bool record_queue_use(stow_queue *queue, block_t block, uint64_t capture_id, struct recorded_use *use)
{
    LOCK_QUEUES_FOR_SCOPE();
    struct queued_block *entry = find_queued_block(block);
    if (!entry)
        entry = add_live_queued_block(queue, block, capture_id);
    else if (!renew_use(entry, queue, capture_id))
        entry = NULL;
    if (entry)
        *use = (struct recorded_use){get_last_use(entry)->sequence_number, entry->is_recycled && !entry->uses->next};
    return entry != NULL;
}

bool begin_queue_use(stow_queue *queue, block_t block, size_t capacity)
{
    LOCK_QUEUES_FOR_SCOPE();
    return add_queued_block(queue, block, capacity, 0) != NULL;
}

stow_queue *find_header_writer_queue(block_t block)
{
    const struct queued_block *entry = find_queued_block(block);
    stow_queue *writer = entry ? entry->writer : NULL;
    return writer && entry->header_sequence_number > writer->timeline.last_completed ? writer : NULL;
}

static unsigned get_size_bin(size_t capacity)
{
    return 63 - (unsigned)__builtin_clzll(max_size(capacity, MIN_BLOCK_CAPACITY));
}

static struct queued_block **get_key_bucket(struct released_blocks *released, uint64_t key)
{
    return &released->by_key[(key >> 1) % KEY_BUCKET_COUNT];
}

/* Tests whether the queue of the first use may reuse the released `entry` immediately. */
static bool is_reusable(const struct queued_block *entry)
{
    const struct pool *pool = get_block_pool(entry->block);
    return !entry->uses->next && !entry->uses->queue->is_out_of_order && !entry->is_unordered &&
           !is_block_adopted(entry->block) && pool->backend.ops.queue_copy && pool->is_enabled;
}

static struct queued_block **get_released_list(const struct queued_block *entry)
{
    struct released_blocks *released = &entry->uses->queue->released;
    if (entry->uses->sequence_number == GRAPH_SEQUENCE_NUMBER)
        return &released->in_graph;
    return is_reusable(entry) ? &released->by_size[get_size_bin(entry->capacity)] : &released->deferred;
}

/* `delta` is 1 to add `entry` to the pool's counters, or SIZE_MAX to subtract it. */
static void update_unordered_counters(const struct queued_block *entry, size_t delta)
{
    if (!entry->is_unordered || is_block_adopted(entry->block) || entry->uses->sequence_number == GRAPH_SEQUENCE_NUMBER)
        return;
    add_relaxed(&get_block_pool(entry->block)->queued_count, delta);
    add_relaxed(&get_block_pool(entry->block)->queued_bytes, delta * get_block_footprint(entry->block));
}

static void link_released_block(struct queued_block *entry)
{
    struct released_blocks *released = &entry->uses->queue->released;
    struct queued_block **list = get_released_list(entry), **bucket = get_key_bucket(released, entry->key);
    DL_APPEND(*list, entry);
    released->count += list != &released->in_graph;
    update_unordered_counters(entry, 1);
    if (is_reusable(entry)) {
        DL_APPEND2(*bucket, entry, key_prev, key_next);
        released->reusable_bytes += entry->capacity;
    }
}

static void unlink_released_block(struct queued_block *entry)
{
    struct released_blocks *released = &entry->uses->queue->released;
    struct queued_block **list = get_released_list(entry), **bucket = get_key_bucket(released, entry->key);
    DL_DELETE(*list, entry);
    released->count -= list != &released->in_graph;
    update_unordered_counters(entry, SIZE_MAX);
    if (is_reusable(entry)) {
        DL_DELETE2(*bucket, entry, key_prev, key_next);
        released->reusable_bytes -= entry->capacity;
    }
}

/*
 * Links the released `entry` into the first queue whose use is incomplete. If there is none, removes `entry` from
 * `queued_blocks` and returns false.
 */
static bool pass_to_next_queue(struct queued_block *entry)
{
    while (entry->uses && is_use_complete(entry->uses))
        drop_first_use(entry);
    if (entry->uses)
        link_released_block(entry);
    else
        HASH_DELETE(hh, queued_blocks, entry);
    return entry->uses != NULL;
}

static void dispose_queued_block(struct queued_block *entry)
{
    block_t block = entry->block;
    if (is_block_adopted(block))
        delete_adopted_block(block, LOCATION("a queue", 0));
    else if (entry->is_unordered || !get_block_pool(block)->needs_sync)
        return_to_pool(NULL, block, entry->key);
    else
        add_released_block(block, entry->key, false);
    free_metadata(entry, sizeof *entry);
}

bool defer_queued_block_release(block_t block)
{
    uint64_t flags = load_acquire(&get_block_record(block)->size_and_flags);
    acquire_lock(LOCK_QUEUES);
    struct queued_block *entry = find_queued_block(block);
    ASSERT(entry);
    entry->is_unordered = flags & RECORD_UNORDERED;
    if (flags & RECORD_STALE_HEADER)
        entry->key = 0;
    bool is_deferred = pass_to_next_queue(entry);
    release_lock(LOCK_QUEUES);
    if (!is_deferred)
        free_metadata(entry, sizeof *entry);
    return is_deferred;
}

void record_queued_header_write(stow_queue *queue, block_t block, const struct reuse_request *request, bool is_written)
{
    LOCK_QUEUES_FOR_SCOPE();
    struct queued_block *entry = find_queued_block(block);
    entry->writer = queue;
    entry->header_sequence_number = entry->uses->sequence_number = assign_sequence_number(&queue->timeline);
    entry->size = request->size;
    entry->key = is_written ? request->key : 0;
    entry->label_hash = request->label_hash;
    if (!is_written)
        link_released_block(entry);
}

/* A block released during a capture is reused only by that capture, and a capture reuses only such blocks. */
static struct queued_block *find_block_with_same_key(struct released_blocks *released,
                                                     const struct reuse_request *request)
{
    struct queued_block *oldest = *get_key_bucket(released, request->key), *entry = oldest;
    for (int i = 0; oldest && i < MAX_EXAMINED_BLOCKS && (i == 0 || entry != oldest); i++) {
        entry = entry->key_prev;
        const struct queue_use *use = entry->uses;
        if (entry->key == request->key && entry->size == request->size &&
            get_block_pool(entry->block) == request->pool &&
            (request->capture_id ? use->capture_id == request->capture_id
                                 : use->sequence_number != GRAPH_SEQUENCE_NUMBER))
            return entry;
    }
    return NULL;
}

static bool is_capacity_suitable(const struct queued_block *entry, const struct reuse_request *request)
{
    size_t max_factor = entry->label_hash == request->label_hash ? MAX_OVERSIZE_FACTOR_SAME_LABEL : MAX_OVERSIZE_FACTOR;
    return entry->capacity >= request->size &&
           entry->capacity <= max_factor * max_size(request->size, MIN_BLOCK_CAPACITY);
}

static struct queued_block *find_best_fit(const struct released_blocks *released, const struct reuse_request *request,
                                          bool *is_outgrown)
{
    unsigned request_bin = get_size_bin(request->size);
    unsigned last_bin = get_size_bin(MAX_OVERSIZE_FACTOR_SAME_LABEL * max_size(request->size, MIN_BLOCK_CAPACITY));
    struct queued_block *best = NULL;
    for (unsigned bin = request_bin - 1; !best && bin <= last_bin && bin < SIZE_BIN_COUNT; bin++) {
        struct queued_block *oldest = released->by_size[bin], *entry = oldest;
        for (int i = 0; oldest && i < MAX_EXAMINED_BLOCKS && (i == 0 || entry != oldest); i++) {
            entry = entry->prev;
            if (get_block_pool(entry->block) != request->pool)
                continue;
            if (is_capacity_suitable(entry, request) && (!best || entry->capacity < best->capacity))
                best = entry;
            *is_outgrown |= entry->label_hash == request->label_hash && entry->capacity < request->size;
        }
    }
    return best;
}

/* Two keys that alternate in one block would rewrite its header in every step, so an evicted key gets a new block. */
static bool needs_dedicated_block(const struct released_blocks *released, const struct reuse_request *request)
{
    size_t max_bytes = request->is_size_varying ? MAX_DEDICATED_BLOCK_BYTES_VARYING : MAX_DEDICATED_BLOCK_BYTES;
    return released->reusable_bytes + request->size <= max_bytes &&
           wmemchr(released->evicted_keys, (wchar_t)request->key, EVICTED_KEY_COUNT);
}

static struct queued_block *find_block_with_other_key(struct released_blocks *released,
                                                      const struct reuse_request *request, bool *is_outgrown)
{
    if (needs_dedicated_block(released, request))
        return NULL;
    struct queued_block *entry = find_best_fit(released, request, is_outgrown);
    if (entry)
        released->evicted_keys[released->next_evicted_index++ % EVICTED_KEY_COUNT] = (wchar_t)entry->key;
    return entry;
}

struct reuse_result reuse_released_block(stow_queue *queue, const struct reuse_request *request)
{
    struct reuse_result reuse = {};
    LOCK_QUEUES_FOR_SCOPE();
    struct queued_block *entry = find_block_with_same_key(&queue->released, request);
    reuse.has_same_key = entry != NULL;
    if (!entry && request->can_rewrite_header)
        entry = find_block_with_other_key(&queue->released, request, &reuse.is_outgrown);
    if (entry) {
        unlink_released_block(entry);
        entry->is_recycled = true;
        reuse.block = entry->block;
    }
    return reuse;
}

/* Passes on the completed blocks in the list that starts at `entry`. Those with no use left join `*freed_entries`. */
static void release_completed_in_list(struct queued_block *entry, size_t cache_limit, bool can_run_deleters,
                                      struct queued_block **freed_entries)
{
    for (struct queued_block *next; entry && is_use_complete(entry->uses); entry = next) {
        next = entry->next;
        if (is_reusable(entry) && cache_limit > 0 && entry->uses->queue->released.reusable_bytes <= cache_limit)
            return;
        if (is_block_adopted(entry->block) && !can_run_deleters)
            continue;
        unlink_released_block(entry);
        if (!pass_to_next_queue(entry))
            DL_APPEND(*freed_entries, entry);
    }
}

void release_completed_uses(stow_queue *queue, size_t cache_limit, bool can_run_deleters)
{
    const struct released_blocks *released = &queue->released;
    struct queued_block *freed_entries = NULL, *entry, *next;
    acquire_lock(LOCK_QUEUES);
    release_completed_in_list(released->deferred, 0, can_run_deleters, &freed_entries);
    release_completed_in_list(released->in_graph, 0, can_run_deleters, &freed_entries);
    for (unsigned bin = SIZE_BIN_COUNT; cache_limit != SIZE_MAX && bin-- > 0;)
        release_completed_in_list(released->by_size[bin], cache_limit, can_run_deleters, &freed_entries);
    release_lock(LOCK_QUEUES);
    DL_FOREACH_SAFE (freed_entries, entry, next)
        dispose_queued_block(entry);
}

static bool has_block_in_pool(const struct queued_block *entry, const struct pool *pool)
{
    while (entry && (get_block_pool(entry->block) != pool || is_block_adopted(entry->block)))
        entry = entry->next;
    return entry != NULL;
}

bool has_released_blocks_in_pool(const stow_queue *queue, const struct pool *pool)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    bool found = has_block_in_pool(queue->released.deferred, pool);
    for (unsigned bin = 0; !found && bin < SIZE_BIN_COUNT; bin++)
        found = has_block_in_pool(queue->released.by_size[bin], pool);
    return found;
}
