/* An invariant checker for all pools, which the stress test calls. */
#include "pool/internal.h"

#ifdef STOWAGE_ASSERTS

/* Totals from a traversal of an arena's chunks, for comparison with the arena's lists and counters. */
struct arena_totals {
    size_t in_use, idle, chunk_bytes, chunks;
    size_t listed, returnable;
    size_t partial, empty_slabs, empty_singles, sparse, empty_slab_bytes;
    size_t released_bytes;
};

static void validate_free_range(const struct range *range, struct arena_totals *totals)
{
    size_t page_size = range->chunk->arena->pool->page_size;
    struct extent dirty = range->dirty;
    ASSERT(!range->span && !(range->after && range->after->is_free));
    ASSERT(get_extent_length(dirty) == 0 || (page_size > 0 && (dirty.start | dirty.end) % page_size == 0 &&
                                             range->start <= dirty.start && dirty.end <= range->end));
    for (enum range_metric metric = 0; metric < METRIC_COUNT; metric++)
        totals->listed += get_extent_length(get_range_extent(range, metric)) >= GRANULE;
    totals->returnable += is_range_returnable(range);
}

/* Checks that the lock-free lookup finds sample blocks of `span`, unless it defers to the interval tree. */
static void validate_map_entries(const struct span *span)
{
    for (size_t index = 0; index < span->block_count; index += span->block_count / 2U + 1) {
        size_t found_index;
        bool needs_tree_lookup = false;
        const struct span *found = guess_block_span(get_span_block_data(span, index), &found_index, &needs_tree_lookup);
        ASSERT(needs_tree_lookup || (found == span && found_index == index));
    }
}

static void validate_span(const struct range *range, struct arena_totals *totals)
{
    const struct span *span = range->span;
    size_t free_count = 0;
    ASSERT(span && span->pooled.range == range && span->size_class <= CLASS_SINGLE);
    ASSERT(load_relaxed(&span->pool) == range->chunk->arena->pool);
    ASSERT(range->start <= load_relaxed(&span->start) && load_relaxed(&span->end) <= range->end);
    ASSERT(load_relaxed(&span->base) == load_relaxed(&range->chunk->span->base));
    ASSERT((size_t)span->block_count * span->stride <= get_span_length(span));
    for (size_t word = 0; word * 64 < span->block_count; word++)
        free_count += (size_t)__builtin_popcountll(span->free_blocks[word]);
    ASSERT(free_count == span->pooled.free_count && span->pooled.discarded_count <= free_count);
    validate_map_entries(span);

    totals->sparse += span->pooled.is_sparse;
    if (free_count < span->block_count) {
        totals->in_use += get_range_length(range);
        totals->partial += free_count > 0;
    } else if (span->size_class == CLASS_SINGLE) {
        totals->empty_singles++;
    } else {
        totals->empty_slabs++;
        totals->empty_slab_bytes += get_range_length(range);
    }
}

static void validate_chunk(const struct chunk *chunk, struct arena_totals *totals)
{
    size_t discardable = 0, allocated_blocks = 0;
    const struct released_node *node;
    ASSERT(!chunk->first_range->before && chunk->first_range->start >= load_relaxed(&chunk->span->start));
    for (const struct range *range = chunk->first_range; range; range = range->after) {
        const struct range *next = range->after;
        ASSERT(range->chunk == chunk && range->start < range->end);
        ASSERT(next ? next->before == range && next->start == range->end
                    : range->end == load_relaxed(&chunk->span->end));
        if (range->is_free) {
            validate_free_range(range, totals);
            discardable += get_extent_length(range->dirty);
            continue;
        }
        validate_span(range, totals);
        size_t allocated = (size_t)(range->span->block_count - range->span->pooled.free_count);
        allocated_blocks += allocated;
        discardable += allocated == 0 ? get_range_length(range) : 0;
    }
    DL_FOREACH2 (chunk->arena->ready_blocks, node, newer) {
        allocated_blocks -= get_block_chunk(node->block) == chunk;
        discardable += get_block_chunk(node->block) == chunk ? get_block_footprint(node->block) : 0;
    }
    ASSERT(chunk->discardable_bytes == discardable);
    ASSERT(chunk->busy_blocks == (chunk->arena->pool->is_host ? 0 : allocated_blocks));
    totals->idle += chunk->idle_bytes;
    totals->chunk_bytes += get_span_length(chunk->span);
    totals->chunks++;
}

static size_t count_free_list_entries(const struct arena *arena, enum range_metric metric)
{
    const struct free_lists *lists = &arena->free_lists[metric];
    size_t count = 0;
    const struct range *range;
    for (size_t index = 0; index < FREE_LIST_COUNT; index++) {
        ASSERT((lists->occupied[index / 64] >> index % 64 & 1) == (lists->heads[index] != NULL));
        DL_FOREACH2 (lists->heads[index], range, free_links[metric].next) {
            ASSERT(range->is_free && get_extent_length(get_range_extent(range, metric)) >= GRANULE);
            count++;
        }
    }
    return count;
}

static size_t count_slabs_by_class(struct span *const lists[SLAB_CLASS_COUNT])
{
    size_t count = 0;
    const struct span *slab;
    for (unsigned size_class = 0; size_class < SLAB_CLASS_COUNT; size_class++) {
        DL_FOREACH (lists[size_class], slab) {
            ASSERT(slab->size_class == size_class && slab->pooled.free_count > 0);
            count++;
        }
    }
    return count;
}

static size_t count_spans_by_age(const struct span *span)
{
    size_t count = 0;
    for (; span; span = span->pooled.newer)
        count++;
    return count;
}

static size_t sum_released_bytes(const struct released_node *node, bool pending)
{
    size_t bytes = 0;
    for (; node; node = node->newer) {
        ASSERT(pending ? node->sync_epoch > 0 : node->sync_epoch == 0 && node->bucket);
        ASSERT(!node->newer || node->sync_epoch <= node->newer->sync_epoch);
        bytes += get_block_footprint(node->block);
    }
    return bytes;
}

static struct arena_totals validate_arena(const struct arena *arena)
{
    struct arena_totals totals = {};
    const struct chunk *chunk;
    size_t returnable = 0;
    acquire_lock(arena->lock);
    DL_FOREACH (arena->chunks, chunk)
        validate_chunk(chunk, &totals);
    for (const struct range *range = arena->returnable_ranges; range; range = range->newer)
        returnable++;
    ASSERT(totals.returnable == returnable);
    ASSERT(totals.listed ==
           count_free_list_entries(arena, METRIC_TOTAL) + count_free_list_entries(arena, METRIC_DIRTY));
    ASSERT(totals.partial == count_slabs_by_class(arena->partial_slabs));
    ASSERT(totals.empty_slabs == count_slabs_by_class(arena->empty_by_class));
    ASSERT(totals.empty_slabs == count_spans_by_age(arena->empty_slabs));
    ASSERT(totals.empty_singles == count_spans_by_age(arena->empty_singles));
    ASSERT(totals.sparse == count_spans_by_age(arena->sparse_slabs));
    ASSERT(totals.empty_slab_bytes == arena->empty_slab_bytes);
    ASSERT(totals.idle == load_relaxed(&arena->idle_bytes));
    ASSERT(totals.chunks == load_relaxed(&arena->chunk_count));
    ASSERT(totals.chunk_bytes == load_relaxed(&arena->chunk_bytes));
    totals.released_bytes = sum_released_bytes(arena->ready_blocks, false);
    ASSERT(totals.released_bytes == arena->ready_bytes);
    release_lock(arena->lock);
    return totals;
}

static void validate_pool(const struct pool *pool)
{
    size_t in_use = 0, idle = 0, budget_bytes = 0, released_bytes = sum_released_bytes(pool->pending.blocks, true);
    const struct thread_cache *cache;
    ASSERT(released_bytes == pool->pending.bytes);
    for (const struct arena *arena = pool->arenas; arena <= get_large_arena(pool); arena++) {
        struct arena_totals totals = validate_arena(arena);
        in_use += totals.in_use;
        idle += totals.idle;
        released_bytes += totals.released_bytes;
    }
    /* Guarded blocks count in `used_bytes` but belong to no arena. */
    ASSERT(in_use == load_relaxed(&pool->used_bytes) || (pool->is_host && pool->is_debug));
    ASSERT(idle == load_relaxed(&pool->idle_bytes));
    ASSERT(released_bytes == load_relaxed(&pool->released_bytes));
    LL_FOREACH (pool->caches, cache)
        budget_bytes += cache->budget_bytes;
    ASSERT(budget_bytes == load_relaxed(&pool->bin_bytes));
}

void stowage_private_pool_validate(void)
{
    for (const struct pool *pool = NULL; (pool = get_next_pool(pool));)
        validate_pool(pool);
}

#endif
