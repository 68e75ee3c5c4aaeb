/* Pending and ready blocks of non-host pools, and the policy for synchronizing the device. */
#include "pool/internal.h"

#define MAX_EMPTY_BUCKETS 16384

static _Atomic uint64_t pool_step;

/* The freed blocks with one key, ready blocks first. An empty bucket is kept as the history of its key. */
struct key_bucket {
    uint64_t key;
    uint64_t first_step;
    struct released_node *blocks;
    struct key_bucket *next, *prev; /* Links in `pool->empty_buckets`. */
    UT_hash_handle hh;
};

static enum lock_id get_pool_lock(const struct pool *pool)
{
    return pool->arenas->lock;
}

static struct key_bucket *find_bucket(const struct pool *pool, uint64_t key)
{
    struct key_bucket *bucket;
    HASH_FIND(hh, pool->buckets, &key, sizeof key, bucket);
    return bucket;
}

static void evict_empty_buckets(struct pool *pool, size_t max_count)
{
    for (; pool->empty_bucket_count > max_count; pool->empty_bucket_count--) {
        struct key_bucket *bucket = pool->empty_buckets;
        ASSERT(pool->buckets && !bucket->blocks);
        DL_DELETE(pool->empty_buckets, bucket);
        HASH_DELETE(hh, pool->buckets, bucket);
        free_metadata(bucket, sizeof *bucket);
    }
}

/* Returns the bucket for `key`, to which the caller must add a block, or NULL if metadata allocation fails. */
static struct key_bucket *get_or_create_bucket(struct pool *pool, uint64_t key)
{
    struct key_bucket *bucket = find_bucket(pool, key);
    if (bucket && !bucket->blocks) {
        DL_DELETE(pool->empty_buckets, bucket);
        pool->empty_bucket_count--;
    }
    if (bucket || !(bucket = allocate_metadata(sizeof *bucket)))
        return bucket;
    bucket->key = key;
    bucket->first_step = load_relaxed(&pool_step);
    HASH_ADD(hh, pool->buckets, key, sizeof key, bucket);
    if (IS_IN_HASH_TABLE(bucket))
        return bucket;
    free_metadata(bucket, sizeof *bucket);
    return NULL;
}

/* No kernel may be using the block. If `node->bucket` is not NULL, `node` must already be in that bucket's list. */
static void mark_block_ready(struct pool *pool, struct released_node *node)
{
    struct chunk *chunk = get_block_chunk(node->block);
    size_t footprint = get_block_footprint(node->block);
    node->sync_epoch = 0;
    if (!node->bucket) {
        sub_relaxed(&pool->released_bytes, footprint);
        return_to_arena_locked(node->block);
        return;
    }
    DL_APPEND2(chunk->arena->ready_blocks, node, older, newer);
    chunk->arena->ready_bytes += footprint;
    update_chunk_counts(chunk, SIZE_MAX, footprint);
}

static block_t take_ready_block(struct pool *pool, struct released_node *node)
{
    struct chunk *chunk = get_block_chunk(node->block);
    size_t footprint = get_block_footprint(node->block);
    struct key_bucket *bucket = node->bucket;
    ASSERT(node->sync_epoch == 0);
    DL_DELETE2(chunk->arena->ready_blocks, node, older, newer);
    chunk->arena->ready_bytes -= footprint;
    update_chunk_counts(chunk, 1, 0 - footprint);
    sub_relaxed(&pool->released_bytes, footprint);
    DL_DELETE(bucket->blocks, node);
    if (!bucket->blocks) {
        DL_APPEND(pool->empty_buckets, bucket);
        pool->empty_bucket_count++;
        evict_empty_buckets(pool, MAX_EMPTY_BUCKETS);
    }
    return node->block;
}

bool take_block_with_header(struct device_search *search)
{
    struct pool *pool = search->placement.arena->pool;
    if (!pool->is_keyed)
        return false;
    acquire_lock(get_pool_lock(pool));
    const struct key_bucket *bucket = find_bucket(pool, search->request->key);
    struct released_node *node = bucket ? bucket->blocks : NULL;
    search->is_recurring = bucket != NULL;
    search->has_pending = node && node->sync_epoch > 0;
    search->is_key_old = bucket && bucket->first_step < load_relaxed(&pool_step);
    if (node && !search->has_pending)
        *search->allocation = (struct pool_allocation){.block = take_ready_block(pool, node), .has_valid_header = true};
    release_lock(get_pool_lock(pool));
    return search->allocation->has_valid_header;
}

static void mark_block_pending(struct pool *pool, struct released_node *node)
{
    struct pending_blocks *pending = &pool->pending;
    node->sync_epoch = pool->started_sync_epoch + 1;
    if (!pending->blocks)
        pending->since_step = load_relaxed(&pool_step);
    DL_APPEND2(pending->blocks, node, older, newer);
    pending->count++;
    pending->bytes += get_block_footprint(node->block);
}

void add_released_block(block_t block, uint64_t key, bool needs_sync)
{
    struct pool *pool = get_block_pool(block);
    if (!get_block_span(block)->released_nodes) {
        return_to_arenas(&block, 1);
        return;
    }
    struct released_node *node = &get_block_span(block)->released_nodes[get_block_index(block)];
    acquire_lock(get_pool_lock(pool));
    struct key_bucket *bucket = key && pool->is_keyed && pool->is_enabled ? get_or_create_bucket(pool, key) : NULL;
    *node = (struct released_node){.block = block, .bucket = bucket};
    if (bucket && needs_sync)
        DL_APPEND(bucket->blocks, node);
    else if (bucket)
        DL_PREPEND(bucket->blocks, node);
    add_relaxed(&pool->released_bytes, get_block_footprint(block));
    if (needs_sync)
        mark_block_pending(pool, node);
    else
        mark_block_ready(pool, node);
    release_lock(get_pool_lock(pool));
}

/* Makes the pending blocks with an epoch up to `sync_epoch` reusable. Requires the pool's lock. */
static void complete_pending_blocks(struct pool *pool, uint64_t sync_epoch)
{
    struct pending_blocks *pending = &pool->pending;
    for (struct released_node *node; (node = pending->blocks) && node->sync_epoch <= sync_epoch;) {
        DL_DELETE2(pending->blocks, node, older, newer);
        pending->count--;
        pending->bytes -= get_block_footprint(node->block);
        mark_block_ready(pool, node);
    }
}

bool evict_ready_block(struct arena *arena, size_t retained_bytes)
{
    acquire_lock(arena->lock);
    bool evicted = arena->ready_bytes > retained_bytes;
    if (evicted)
        return_to_arena_locked(take_ready_block(arena->pool, arena->ready_blocks));
    release_lock(arena->lock);
    return evicted;
}

void clear_pool_history(struct pool *pool)
{
    store_relaxed(&pool->peak_live_bytes, 0);
    acquire_lock(get_pool_lock(pool));
    evict_empty_buckets(pool, 0);
    release_lock(get_pool_lock(pool));
}

/* A synchronization is worth its stall if it frees this many bytes plus 1/16 of the live bytes. */
#define SYNC_BATCH_BYTES (128 * MIB)
#define RECURRING_SYNC_BATCH_BYTES (256 * MIB)

/* It is also worthwhile for this many blocks, if they total 1 MiB plus 1/8 of the live bytes. */
#define SYNC_BATCH_COUNT 32

/* It is always worthwhile for this many blocks, because each new block costs a header write. */
#define MAX_PENDING_BLOCKS 1024

/* Maximum synchronizations per step whose only purpose is to reuse the previous step's blocks. */
#define MAX_REUSE_SYNCS_PER_STEP 2

/* A stream-ordered request synchronizes only for this many blocks, which exceed the live bytes by OVERDUE_BYTES. */
#define OVERDUE_COUNT 8
#define OVERDUE_BYTES (1024 * MIB)

/* Any device may use pinned memory, so synchronizing stalls all devices. Small blocks wait for a batch of this size. */
#define SMALL_PINNED_BATCH_BYTES (16 * MIB)

/*
 * For varying sizes, a pool grows freely up to this many bytes plus 3 times its peak live bytes. Even with one more
 * chunk, that is within 64 MiB plus 4 times the peak. Beyond it, a smaller batch is worth a synchronization.
 */
#define BASE_GROWTH_BUDGET (40 * MIB)
#define OVER_BUDGET_BATCH_BYTES (16 * MIB)

uint64_t advance_pool_step(void)
{
    return add_relaxed(&pool_step, 1) + 1;
}

/* A recurring request of fixed size is exempt, because more memory lets its loop reuse blocks with their headers. */
bool check_growth_budget(const struct device_search *search)
{
    struct pool *pool = search->placement.arena->pool;
    size_t live = get_pool_live_bytes(pool);
    live -= min_size(live, load_relaxed(&pool->queued_bytes));
    update_atomic_max(&pool->peak_live_bytes, (int64_t)(live + search->placement.length));
    bool is_varying = search->request->is_size_varying || (pool->is_keyed && !search->is_recurring);
    return is_varying && pool->settings->cache.automatic &&
           load_relaxed(&pool->reserved_bytes) > BASE_GROWTH_BUDGET + 3 * (size_t)load_relaxed(&pool->peak_live_bytes);
}

/* Tests whether the pending blocks justify a device synchronization. Requires the pool's lock. */
static bool is_sync_worthwhile(const struct device_search *search, unsigned sync_count, uint64_t step)
{
    const struct pool *pool = search->placement.arena->pool;
    const struct pending_blocks *pending = &pool->pending;
    size_t live = get_pool_live_bytes(pool);
    size_t batch = search->is_recurring ? RECURRING_SYNC_BATCH_BYTES : SYNC_BATCH_BYTES;
    if (pool->backend.ops.type == STOW_MEMORY_PINNED && search->placement.size_class != CLASS_SINGLE)
        return pending->bytes >= SMALL_PINNED_BATCH_BYTES;
    bool is_repeated_step = pending->since_step < step || (search->has_pending && search->is_key_old);
    return (is_repeated_step && sync_count < MAX_REUSE_SYNCS_PER_STEP) || pending->bytes >= batch + live / 16 ||
           pending->count >= MAX_PENDING_BLOCKS ||
           (pending->count >= SYNC_BATCH_COUNT && pending->bytes >= MIB + live / 8);
}

static bool is_wait_due_locked(const struct device_search *search, enum wait_target target)
{
    const struct pool *pool = search->placement.arena->pool;
    uint64_t step = load_relaxed(&pool_step);
    unsigned sync_count = pool->last_sync_step == step ? pool->syncs_in_step : 0;
    bool includes_queues = target == WAIT_FOR_QUEUES || search->request->never_wait;
    size_t live = get_pool_live_bytes(pool), queued = includes_queues ? load_relaxed(&pool->queued_bytes) : 0;
    size_t bytes = pool->pending.bytes + queued;
    /* After a failed synchronization, retry when `bytes` has doubled. Unless `includes_queues`, also retry each step.
     */
    if ((includes_queues || sync_count > 0) && bytes < 2 * load_relaxed(&pool->bytes_at_sync_failure))
        return false;
    if (search->request->never_wait)
        return pool->pending.count + load_relaxed(&pool->queued_count) >= OVERDUE_COUNT &&
               bytes + queued >= OVERDUE_BYTES + live;
    if (target == WAIT_FOR_QUEUES ? queued == 0 : bytes == 0)
        return false;
    if (bytes >= get_idle_limit(pool) || (search->is_over_budget && bytes >= OVER_BUDGET_BATCH_BYTES))
        return true;
    /* Queues use the larger batch, so that a device synchronization is due too and the two stalls coincide. */
    return target == WAIT_FOR_QUEUES ? bytes >= RECURRING_SYNC_BATCH_BYTES + live / 16
                                     : is_sync_worthwhile(search, sync_count, step);
}

bool is_wait_due(const struct device_search *search, enum wait_target target)
{
    const struct arena *arena = search->placement.arena;
    acquire_lock(arena->lock);
    bool is_due = arena->pool->needs_sync && is_wait_due_locked(search, target);
    release_lock(arena->lock);
    return is_due;
}

bool synchronize_pool(struct pool *pool, struct failure *failure)
{
    ASSERT(pool->needs_sync);
    acquire_lock(get_pool_lock(pool));
    uint64_t sync_epoch = ++pool->started_sync_epoch;
    release_lock(get_pool_lock(pool));
    bool succeeded = backend_synchronize(&pool->backend, failure);
    acquire_lock(get_pool_lock(pool));
    uint64_t step = load_relaxed(&pool_step);
    pool->syncs_in_step = pool->last_sync_step == step ? pool->syncs_in_step + 1 : 1;
    pool->last_sync_step = step;
    store_relaxed(&pool->bytes_at_sync_failure, succeeded ? 0 : 1 + pool->pending.bytes);
    if (succeeded)
        complete_pending_blocks(pool, sync_epoch);
    release_lock(get_pool_lock(pool));
    return succeeded;
}

bool has_pending_blocks(struct pool *pool)
{
    acquire_lock(get_pool_lock(pool));
    bool has_pending = pool->pending.count > 0;
    release_lock(get_pool_lock(pool));
    return has_pending;
}
