/* The policy for keeping idle memory and returning it to the backend. */
#include "pool/internal.h"

/* The automatic idle limit of host memory starts at this size plus 1/8 of the live bytes. */
#define HOST_BASE_CACHE_SIZE (16 * MIB)

/* Caps both that 1/8 and the amount by which `adaptive_bytes` may exceed the live bytes. */
#define HOST_MAX_EXTRA_CACHE (256 * MIB)

/* One temporary block up to this size stays cached from its first free. glibc does the same up to 64 MiB. */
#define MAX_IMMEDIATELY_CACHED_SIZE (80 * MIB)

/* Memory that stays idle for this period is subtracted from the host's idle limit. */
#define DECAY_PERIOD_US 2000000

/* Idle bytes that a growing pool may keep, in addition to 1/16 of the live bytes. */
#define HOST_IDLE_DURING_GROWTH (8 * MIB)
#define DEVICE_IDLE_DURING_GROWTH (64 * MIB)

/* Minimum size of a partial discard, which limits the number of system calls. */
#define MIN_DISCARD_SIZE MIB

static bool is_host_memory(const struct pool *pool)
{
    return pool->backend.ops.type == STOW_MEMORY_HOST;
}

size_t get_idle_limit(const struct pool *pool)
{
    if (!pool->is_enabled || !pool->settings->cache.automatic)
        return pool->is_enabled ? pool->settings->cache.bytes : 0;
    size_t adaptive_bytes = load_relaxed(&pool->adaptive_bytes), live = get_pool_live_bytes(pool);
    if (!is_host_memory(pool))
        return DEVICE_BASE_CACHE_SIZE + adaptive_bytes;
    return HOST_BASE_CACHE_SIZE + min_size(live / 8, HOST_MAX_EXTRA_CACHE) +
           min_size(adaptive_bytes, HOST_MAX_EXTRA_CACHE + live);
}

/* Races on `evicted_bytes` and `adaptive_bytes` are benign, because both are estimates. */
void record_pool_growth(struct pool *pool, size_t bytes)
{
    size_t evicted_bytes = load_relaxed(&pool->evicted_bytes), needed = min_size(bytes, evicted_bytes);
    if (needed == 0)
        return;
    store_relaxed(&pool->evicted_bytes, evicted_bytes - needed);
    store_relaxed(&pool->adaptive_bytes, min_size(load_relaxed(&pool->adaptive_bytes) + needed,
                                                  (size_t)load_relaxed(&pool->peak_reserved_bytes)));
}

void record_single_release(struct pool *pool, size_t length)
{
    if (is_host_memory(pool) && length <= MAX_IMMEDIATELY_CACHED_SIZE && length > load_relaxed(&pool->adaptive_bytes))
        store_relaxed(&pool->adaptive_bytes, length);
}

/* Lowers the idle limit by the number of bytes that stayed idle for the entire last period. */
static void decay_idle_limit(struct pool *pool)
{
    uint64_t now = get_monotonic_time_us(), period_start = load_relaxed(&pool->period_start_us);
    if (now < period_start + DECAY_PERIOD_US || !compare_exchange_acq_rel(&pool->period_start_us, &period_start, now))
        return;
    size_t idle = load_relaxed(&pool->idle_bytes), unused = load_relaxed(&pool->min_idle_bytes);
    if (unused > HOST_BASE_CACHE_SIZE)
        store_relaxed(&pool->adaptive_bytes,
                      min_size(load_relaxed(&pool->adaptive_bytes), idle - min_size(idle, unused)));
    store_relaxed(&pool->min_idle_bytes, idle);
}

const struct returned_chunk *find_returned_chunk(const struct pool *pool, size_t length)
{
    unsigned count = load_relaxed(&pool->returned_chunk_count);
    for (unsigned age = 1; age <= RETURNED_CHUNK_HISTORY; age++) {
        const struct returned_chunk *entry = &pool->returned_chunks[(count - age) % RETURNED_CHUNK_HISTORY];
        if (load_relaxed(&entry->initial_length) == length)
            return entry;
    }
    return NULL;
}

static void record_returned_chunk(struct pool *pool, const struct span *span, size_t initial_length)
{
    struct returned_chunk *entry =
        &pool->returned_chunks[add_relaxed(&pool->returned_chunk_count, 1) % RETURNED_CHUNK_HISTORY];
    store_relaxed(&entry->initial_length, initial_length);
    store_relaxed(&entry->was_filled, host_is_resident(load_relaxed(&span->base), get_span_length(span)));
}

/* Frees the chunk that `range` covers. Releases the arena lock. Returns the number of idle bytes freed. */
static size_t return_chunk(struct range *range)
{
    struct arena *arena = range->chunk->arena;
    size_t idle = range->chunk->idle_bytes, initial_length = range->chunk->initial_length;
    struct span *span = remove_chunk_from_arena(range);
    release_lock(arena->lock);
    if (arena->pool->is_host && arena->pool->is_enabled && arena == get_large_arena(arena->pool))
        record_returned_chunk(arena->pool, span, initial_length);
    deallocate_chunk(span);
    return idle;
}

/*
 * Discards about `excess` dirty bytes from the end of `range`, which is reused last, and returns the number discarded.
 * Releases the arena lock. `range` is marked used during the backend call, so that no other thread allocates it.
 */
static size_t discard_range(struct range *range, size_t excess)
{
    struct arena *arena = range->chunk->arena;
    const struct backend *backend = &arena->pool->backend;
    struct extent dirty = range->dirty;
    size_t length = get_extent_length(dirty);
    if (excess < length)
        length = min_size(length, stow_align_up(excess, MIN_DISCARD_SIZE));
    dirty.end -= length;
    /* Allocating an entire range cannot fail. */
    allocate_range(range, (struct extent){range->start, range->end});
    release_lock(arena->lock);
    if (backend_is_available(backend, NULL))
        backend->ops.discard(backend->self, (void *)dirty.end, length);
    acquire_lock(arena->lock);
    deallocate_range(range, dirty);
    release_lock(arena->lock);
    return length;
}

/*
 * Makes one step towards returning `excess` bytes, and adds to `*returned`. Returns false if no progress is possible.
 */
static bool shrink_arena(struct arena *arena, size_t excess, size_t *returned)
{
    acquire_lock(arena->lock);
    /* A trim frees all empty spans first: coalesced ranges need fewer calls, and may cover entire chunks. */
    bool freed_spans = (!arena->returnable_ranges || excess == SIZE_MAX) &&
                       free_empty_spans(arena, arena->pool->page_size ? max_size(excess, MIN_DISCARD_SIZE) : 1);
    struct range *range = arena->returnable_ranges;
    if (range) {
        *returned += is_entire_chunk(range) ? return_chunk(range) : discard_range(range, excess);
        return true;
    }
    release_lock(arena->lock);
    return freed_spans || evict_ready_block(arena, 0);
}

/*
 * Shrinks the arenas in `arena_mask`, largest idle size first, until they have at most `retained_bytes` idle in total.
 * Returns the number of bytes returned to the backend.
 */
static size_t shrink_idle_memory(struct pool *pool, size_t retained_bytes, uint64_t arena_mask)
{
    size_t returned = 0;
    for (;;) {
        size_t idle = 0, max_idle = 0;
        unsigned chosen = 0;
        for (unsigned i = 0; i < pool->arena_count; i++) {
            size_t arena_idle = arena_mask >> i & 1 ? load_relaxed(&pool->arenas[i].idle_bytes) : 0;
            idle += arena_idle;
            chosen = arena_idle > max_idle ? i : chosen;
            max_idle = max_size(max_idle, arena_idle);
        }
        if (idle <= retained_bytes)
            break;
        if (!shrink_arena(&pool->arenas[chosen], idle - retained_bytes, &returned))
            arena_mask &= ~((uint64_t)1 << chosen);
    }
    if (returned > 0)
        discard_free_span_records();
    return returned;
}

void shrink_to_idle_limit(struct pool *pool)
{
    if (pool->is_host && load_relaxed(&pool->idle_bytes) > HOST_BASE_CACHE_SIZE &&
        load_relaxed(&pool->adaptive_bytes) > 0)
        decay_idle_limit(pool);
    size_t size = get_idle_limit(pool);
    if (load_relaxed(&pool->idle_bytes) > size)
        add_relaxed(&pool->evicted_bytes, shrink_idle_memory(pool, size, UINT64_MAX));
}

/* Returns an estimate of the number of bytes discarded. */
static size_t discard_sparse_slabs(struct arena *arena, size_t bytes)
{
    size_t discarded_bytes = 0;
    for (; discarded_bytes < bytes && load_relaxed(&arena->sparse_bytes) > 0; discarded_bytes += GRANULE / 4 * 3) {
        acquire_lock(arena->lock);
        discard_oldest_sparse_slab(arena);
        release_lock(arena->lock);
    }
    return discarded_bytes;
}

/*
 * Growth for small blocks does not shrink other threads' arenas, or threads would keep discarding each other's pages.
 */
static uint64_t get_affected_arena_mask(const struct arena *arena)
{
    const struct pool *pool = arena->pool;
    if (arena == get_large_arena(pool))
        return UINT64_MAX;
    return (uint64_t)1 << (arena - pool->arenas) | (uint64_t)1 << (pool->arena_count - 1);
}

/* Discards the free pages of sparse slabs first, because only blocks of the same class could reuse them. */
void shrink_for_growth(struct arena *arena, size_t bytes)
{
    struct pool *pool = arena->pool;
    size_t retained_bytes = is_host_memory(pool) ? HOST_IDLE_DURING_GROWTH : DEVICE_IDLE_DURING_GROWTH;
    retained_bytes = min_size(retained_bytes + get_pool_live_bytes(pool) / 16, get_idle_limit(pool));
    if (load_relaxed(&pool->idle_bytes) + load_relaxed(&pool->sparse_bytes) <= retained_bytes)
        return;
    if (bytes < MIN_DISCARD_SIZE) {
        if (add_relaxed(&pool->growth_bytes, bytes) + bytes < MIN_DISCARD_SIZE)
            return;
        bytes = atomic_exchange_explicit(&pool->growth_bytes, 0, memory_order_relaxed);
    }
    bytes += min_size(bytes, SIZE_MAX - bytes);
    uint64_t arena_mask = get_affected_arena_mask(arena);
    size_t idle = 0;
    for (unsigned i = 0; i < pool->arena_count; i++) {
        if (arena_mask >> i & 1) {
            bytes -= min_size(bytes, discard_sparse_slabs(&pool->arenas[i], bytes));
            idle += load_relaxed(&pool->arenas[i].idle_bytes);
        }
    }
    shrink_idle_memory(pool, max_size(retained_bytes, idle - min_size(idle, bytes)), arena_mask);
}

/* Halves the amount so that one byte is returned per byte refilled: the next phase may need these sizes again. */
void shrink_for_refills(struct arena *arena)
{
    if (load_relaxed(&arena->refilled_bytes) >= MIN_DISCARD_SIZE)
        shrink_for_growth(arena, atomic_exchange_explicit(&arena->refilled_bytes, 0, memory_order_relaxed) / 2);
}

void return_all_idle_memory(struct pool *pool)
{
    size_t returned = 0;
    for (struct arena *arena = pool->arenas; arena <= get_large_arena(pool); arena++) {
        while (evict_ready_block(arena, 0))
            continue;
        discard_sparse_slabs(arena, load_relaxed(&arena->chunk_bytes));
        /* Bound the loop, because other threads may free blocks as fast as this one returns them. */
        size_t max_returned = returned + load_relaxed(&arena->chunk_bytes);
        while (returned <= max_returned && shrink_arena(arena, SIZE_MAX, &returned))
            continue;
    }
    discard_free_span_records();
    store_relaxed(&pool->evicted_bytes, 0);
}
