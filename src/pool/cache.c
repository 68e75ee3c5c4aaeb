/* The slow paths of the thread caches. */
#include "pool/internal.h"

#include <string.h>

#define MAX_BIN_BLOCKS 64
#define MAX_BIN_BYTES (512 * KIB)

/* Total bin capacity for all threads. The bins of one thread can reach 18 MiB. */
#define MAX_BIN_BUDGET (24 * MIB)

/* A bin up to this size is not charged to the budget, so small blocks are fast on every thread. */
#define UNBUDGETED_BIN_BYTES (2 * KIB)

/* Bin capacity that a thread may keep while it allocates fresh memory, in addition to 1/16 of the live bytes. */
#define MAX_BIN_BYTES_DURING_GROWTH (4 * MIB)
#define GROWTH_CHECK_INTERVAL MIB

/* Rate limits on the sweep for idle caches, which runs when the budget is exhausted. */
#define BUDGET_FAILURES_PER_SWEEP 256
#define MIN_SWEEP_INTERVAL_US 100000

/* A `floor` value that makes every pop fail. */
#define CLOSED_FLOOR INT16_MAX

static size_t get_bin_budget(const struct pool *pool)
{
    const struct settings *settings = pool->settings;
    return settings->cache.automatic ? MAX_BIN_BUDGET : min_size(MAX_BIN_BUDGET, settings->cache.bytes / 2);
}

void init_thread_cache(struct thread_cache *cache, struct pool *pool, unsigned thread_number)
{
    cache->arena = &pool->arenas[thread_number % (pool->arena_count - 1)];
    if (!pool->is_host || !pool->is_enabled || get_bin_budget(pool) == 0)
        return;
    if (pool->is_debug) {
        cache->debug_cache = allocate_metadata(sizeof *cache);
        if (!cache->debug_cache)
            return;
        cache->debug_cache->arena = cache->arena;
        cache = cache->debug_cache;
    }
    cache->has_bins = true;
    acquire_lock(LOCK_POOLS);
    LL_PREPEND(pool->caches, cache);
    release_lock(LOCK_POOLS);
}

static struct cached_block make_cached_block(block_t block)
{
    return (struct cached_block){get_block_data(block),
                                 get_block_span(block)->records + get_block_index(block) * RECORD_SIZE};
}

static block_t resolve_cached_block(struct cached_block cached)
{
    size_t index;
    bool needs_tree_lookup;
    const struct span *span = guess_block_span(cached.data, &index, &needs_tree_lookup);
    if (unlikely(!span || get_span_block_data(span, index) != cached.data))
        span = find_innermost_span(cached.data);
    index = (size_t)((char *)cached.record - span->records) / RECORD_SIZE;
    ASSERT(index < span->block_count && get_span_block_data(span, index) == cached.data);
    return make_block(span, index);
}

static void return_cached_blocks(const struct cached_block *cached, size_t count)
{
    block_t blocks[MAX_BIN_BLOCKS];
    for (size_t i = 0; i < count; i++)
        blocks[i] = resolve_cached_block(cached[i]);
    return_to_arenas(blocks, count);
}

static size_t get_budget_cost(size_t limit, size_t stride)
{
    return limit * stride > UNBUDGETED_BIN_BYTES ? limit * stride : 0;
}

static bool reserve_bin_budget(struct thread_cache *cache, size_t bytes)
{
    struct pool *pool = cache->arena->pool;
    size_t used_bytes = load_relaxed(&pool->bin_bytes);
    do {
        if (bytes > 0 && used_bytes + bytes > get_bin_budget(pool)) {
            cache->budget_failures++;
            return false;
        }
    } while (!compare_exchange_acq_rel(&pool->bin_bytes, &used_bytes, used_bytes + bytes));
    cache->budget_bytes += bytes;
    return true;
}

static bool grow_bin_slots(struct bin *bin, size_t capacity)
{
    const size_t size = sizeof *bin->slots;
    struct cached_block *slots =
        grow_metadata(bin->slots, bin->capacity * size, (size_t)load_relaxed(&bin->count) * size, capacity * size);
    if (!slots)
        return false;
    bin->slots = slots;
    bin->capacity = (uint8_t)capacity;
    return true;
}

static void double_bin_limit(struct thread_cache *cache, unsigned size_class)
{
    struct bin *bin = &cache->bins[size_class];
    size_t stride = get_class_stride(size_class), limit = (size_t)load_relaxed(&bin->limit);
    size_t new_limit = max_size(max_size(2 * limit, 1), UNBUDGETED_BIN_BYTES / stride);
    if (new_limit > MAX_BIN_BLOCKS || new_limit * stride > MAX_BIN_BYTES)
        new_limit = min_size(MAX_BIN_BLOCKS, MAX_BIN_BYTES / stride);
    if (new_limit > limit && (new_limit <= bin->capacity || grow_bin_slots(bin, new_limit)) &&
        reserve_bin_budget(cache, get_budget_cost(new_limit, stride) - get_budget_cost(limit, stride)))
        store_relaxed(&bin->limit, (int16_t)new_limit);
}

static void drop_oldest_blocks(struct bin *bin, size_t dropped)
{
    size_t remaining = (size_t)load_relaxed(&bin->count) - dropped;
    if (dropped > 0)
        memmove(bin->slots, bin->slots + dropped, remaining * sizeof *bin->slots);
    store_release(&bin->count, (int16_t)remaining);
}

/*
 * Acquires the arena lock, reopens the bin and doubles its limit. The owner calls this when the bin is empty or full.
 */
static struct bin *begin_bin_update(struct thread_cache *cache, unsigned size_class)
{
    struct bin *bin = &cache->bins[size_class];
    ASSERT(cache->has_bins && size_class < BIN_COUNT);
    acquire_lock(cache->arena->lock);
    cache->was_active = true;
    drop_oldest_blocks(bin, bin->oldest);
    bin->oldest = 0;
    store_relaxed(&bin->floor, 0);
    double_bin_limit(cache, size_class);
    return bin;
}

/* Makes the owner's pops and pushes fail, and returns the cache's share of the budget. */
static void close_bins(struct thread_cache *cache)
{
    ASSERT_LOCKED(cache->arena->lock);
    for (struct bin *bin = cache->bins; bin < cache->bins + BIN_COUNT; bin++) {
        if (bin->capacity > 0) {
            store_relaxed(&bin->floor, CLOSED_FLOOR);
            store_relaxed(&bin->limit, 0);
        }
    }
    sub_relaxed(&cache->arena->pool->bin_bytes, cache->budget_bytes);
    cache->budget_bytes = 0;
}

/*
 * Does nothing if the owner has reopened `bin`. A concurrent pop may have decremented `count`, but that pop will fail.
 */
static void drain_bin_if_closed(struct thread_cache *cache, struct bin *bin)
{
    struct cached_block taken[MAX_BIN_BLOCKS];
    size_t count = 0;
    if (load_relaxed(&bin->floor) != CLOSED_FLOOR)
        return;
    acquire_lock(cache->arena->lock);
    if (load_relaxed(&bin->floor) == CLOSED_FLOOR) {
        for (int top = load_acquire(&bin->count); bin->oldest < top;)
            taken[count++] = bin->slots[bin->oldest++];
        store_relaxed(&bin->floor, (int16_t)bin->oldest);
    }
    release_lock(cache->arena->lock);
    return_cached_blocks(taken, count);
}

static void drain_closed_bins(struct thread_cache *cache)
{
    for (struct bin *bin = cache->bins; bin < cache->bins + BIN_COUNT; bin++)
        drain_bin_if_closed(cache, bin);
}

void flush_thread_cache(struct thread_cache *current)
{
    current = get_slow_path_cache(current);
    if (!current->has_bins)
        return;
    acquire_lock(current->arena->lock);
    close_bins(current);
    release_lock(current->arena->lock);
    drain_closed_bins(current);
}

void record_cache_growth(struct thread_cache *current, size_t bytes)
{
    current->growth_bytes += bytes;
    if (current->growth_bytes < GROWTH_CHECK_INTERVAL)
        return;
    current->growth_bytes = 0;
    acquire_lock(current->arena->lock);
    bool is_large =
        current->budget_bytes > MAX_BIN_BYTES_DURING_GROWTH + get_pool_live_bytes(current->arena->pool) / 16;
    release_lock(current->arena->lock);
    if (is_large)
        flush_thread_cache(current);
}

/*
 * LOCK_POOLS prevents a second thread from closing a bin that this thread would then drain without a barrier in
 * between. If no process barrier is available, the bins stay closed until each owner next takes the slow path.
 */
static void flush_other_caches(struct pool *pool, const struct thread_cache *current, bool only_idle)
{
    struct thread_cache *cache;
    bool has_closed_bins = false;
    acquire_lock(LOCK_POOLS);
    LL_FOREACH (pool->caches, cache) {
        acquire_lock(cache->arena->lock);
        if (cache != current && (!only_idle || (!cache->was_active && cache->budget_bytes > 0))) {
            close_bins(cache);
            has_closed_bins = true;
        }
        cache->was_active = false;
        release_lock(cache->arena->lock);
    }
    if (has_closed_bins && is_process_barrier_available()) {
        run_process_barrier();
        LL_FOREACH (pool->caches, cache)
            drain_closed_bins(cache);
    }
    release_lock(LOCK_POOLS);
}

void flush_all_thread_caches(struct pool *pool, struct thread_cache *current)
{
    if (current)
        flush_thread_cache(current);
    flush_other_caches(pool, get_slow_path_cache(current), false);
}

static void end_bin_update(struct thread_cache *cache)
{
    struct pool *pool = cache->arena->pool;
    bool should_sweep = cache->budget_failures >= BUDGET_FAILURES_PER_SWEEP;
    if (should_sweep)
        cache->budget_failures = 0;
    release_lock(cache->arena->lock);
    if (likely(!should_sweep))
        return;
    uint64_t now = get_monotonic_time_us(), last = load_relaxed(&pool->last_sweep_us);
    if (now > last + MIN_SWEEP_INTERVAL_US && compare_exchange_acq_rel(&pool->last_sweep_us, &last, now))
        flush_other_caches(pool, cache, true);
}

block_t take_from_thread_cache(struct thread_cache *cache, unsigned size_class)
{
    struct cached_block cached;
    if (pop_cached_block(cache, size_class, &cached))
        return resolve_cached_block(cached);

    block_t batch[MAX_BIN_BLOCKS];
    batch[0] = 0;
    const struct bin *bin = begin_bin_update(cache, size_class);
    if (pop_cached_block(cache, size_class, &cached)) {
        batch[0] = resolve_cached_block(cached);
    } else {
        size_t max_count = (size_t)load_relaxed(&bin->limit) / 2 + 1;
        /* Push in reverse, so that pops return blocks in ascending address order. */
        for (size_t count = take_from_slabs(cache->arena, size_class, batch, max_count); count > 1;)
            push_cached_block(cache, size_class, make_cached_block(batch[--count]));
    }
    end_bin_update(cache);
    return batch[0];
}

void return_to_thread_cache(struct thread_cache *cache, block_t block)
{
    unsigned size_class = get_block_span(block)->size_class;
    if (has_bin_capacity(cache, size_class)) {
        push_cached_block(cache, size_class, make_cached_block(block));
        return;
    }
    struct cached_block evicted[MAX_BIN_BLOCKS];
    struct bin *bin = begin_bin_update(cache, size_class);
    int count = load_relaxed(&bin->count), limit = load_relaxed(&bin->limit);
    size_t dropped = count < limit ? 0 : (size_t)(count - limit / 2);
    for (size_t i = 0; i < dropped; i++)
        evicted[i] = bin->slots[i];
    drop_oldest_blocks(bin, dropped);
    if (limit > 0)
        push_cached_block(cache, size_class, make_cached_block(block));
    end_bin_update(cache);
    return_cached_blocks(evicted, dropped);
    if (limit == 0)
        return_to_arenas(&block, 1);
}
