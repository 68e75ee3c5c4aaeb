/* Placement of slabs and single blocks in the ranges of an arena. */
#include "pool/internal.h"

/* Number of most recently emptied single-block spans to search for one of a suitable length. */
#define MAX_SINGLES_SEARCHED 8

#define APPEND_BY_AGE(list, span) DL_APPEND2(list, span, pooled.older, pooled.newer)
#define DELETE_BY_AGE(list, span) DL_DELETE2(list, span, pooled.older, pooled.newer)

static struct arena *get_span_arena(const struct span *span)
{
    return span->pooled.range->chunk->arena;
}

static void add_busy_blocks(const struct span *span, size_t delta)
{
    if (!load_relaxed(&span->pool)->is_host)
        update_chunk_counts(span->pooled.range->chunk, delta, 0);
}

static void mark_span_empty(struct span *span)
{
    struct arena *arena = get_span_arena(span);
    size_t length = get_range_length(span->pooled.range);
    if (span->size_class == CLASS_SINGLE) {
        APPEND_BY_AGE(arena->empty_singles, span);
    } else {
        DL_PREPEND(arena->empty_by_class[span->size_class], span);
        APPEND_BY_AGE(arena->empty_slabs, span);
        arena->empty_slab_bytes += length;
    }
    sub_relaxed(&arena->pool->used_bytes, length);
    update_chunk_counts(span->pooled.range->chunk, 0, length);
}

/* The caller must call update_chunk_counts() afterwards. */
static void unlink_empty_span(struct span *span)
{
    struct arena *arena = get_span_arena(span);
    size_t length = get_range_length(span->pooled.range);
    ASSERT(span->pooled.free_count == span->block_count && !span->pooled.is_sparse);
    if (span->size_class == CLASS_SINGLE) {
        DELETE_BY_AGE(arena->empty_singles, span);
    } else {
        DL_DELETE(arena->empty_by_class[span->size_class], span);
        DELETE_BY_AGE(arena->empty_slabs, span);
        arena->empty_slab_bytes -= length;
    }
    span->pooled.range->chunk->discardable_bytes -= length;
}

static void activate_span(struct span *span)
{
    struct arena *arena = get_span_arena(span);
    if (span->size_class != CLASS_SINGLE)
        DL_PREPEND(arena->partial_slabs[span->size_class], span);
    add_relaxed(&arena->pool->used_bytes, get_range_length(span->pooled.range));
    update_chunk_counts(span->pooled.range->chunk, 0, 0);
}

static void destroy_pooled_span(struct span *span)
{
    free_metadata(span->released_nodes, span->block_count * sizeof(struct released_node));
    span->released_nodes = NULL;
    destroy_span(span);
}

/* Unlike a backend's `discard`, this may run under the arena lock: it makes one system call and runs no user code. */
static bool discard_pages(const struct pool *pool, struct extent extent)
{
    if (!pool->is_host)
        return false;
    uintptr_t start = stow_align_up(extent.start, pool->page_size);
    uintptr_t end = stow_align_down(extent.end, pool->page_size);
    return start >= end || host_discard((void *)start, end - start);
}

static size_t free_empty_span(struct span *span)
{
    struct range *range = span->pooled.range;
    size_t length = get_range_length(range);
    struct extent dirty = {range->start, range->end};
    /* Discard a mostly clean slab entirely, or its clean pages would be counted as resident. */
    if (2 * span->pooled.discarded_count > span->block_count && discard_pages(get_span_arena(span)->pool, dirty))
        dirty = (struct extent){};
    unlink_empty_span(span);
    unregister_nested_span(span, range->chunk->span);
    destroy_pooled_span(span);
    deallocate_range(range, dirty);
    return length;
}

void free_empty_singles(struct arena *arena)
{
    while (arena->empty_singles)
        free_empty_span(arena->empty_singles);
}

bool free_empty_spans(struct arena *arena, size_t bytes)
{
    size_t freed_bytes = 0;
    while (freed_bytes < bytes && (arena->empty_singles || arena->empty_slabs))
        freed_bytes += free_empty_span(arena->empty_singles ? arena->empty_singles : arena->empty_slabs);
    return freed_bytes > 0;
}

static void set_slab_sparse(struct span *slab, bool is_sparse)
{
    struct arena *arena = get_span_arena(slab);
    size_t estimate = get_span_length(slab) / 4 * 3;
    slab->pooled.is_sparse = is_sparse;
    if (is_sparse)
        APPEND_BY_AGE(arena->sparse_slabs, slab);
    else
        DELETE_BY_AGE(arena->sparse_slabs, slab);
    add_single_writer(&arena->sparse_bytes, is_sparse ? estimate : 0 - estimate);
    add_relaxed(&arena->pool->sparse_bytes, is_sparse ? estimate : 0 - estimate);
}

static void update_slab_sparseness(struct span *slab)
{
    unsigned free_count = slab->pooled.free_count;
    bool is_sparse = free_count < slab->block_count &&
                     2 * (free_count - slab->pooled.discarded_count) >= slab->block_count &&
                     load_relaxed(&slab->pool)->is_host;
    if (unlikely(is_sparse != slab->pooled.is_sparse))
        set_slab_sparse(slab, is_sparse);
}

static bool is_block_free(const struct span *slab, size_t index)
{
    return slab->free_blocks[index / 64] >> index % 64 & 1;
}

bool discard_oldest_sparse_slab(struct arena *arena)
{
    struct span *slab = arena->sparse_slabs;
    if (!slab)
        return false;
    uintptr_t start = load_relaxed(&slab->start);
    for (size_t first = 0, end; first < slab->block_count; first = end + 1) {
        for (end = first; end < slab->block_count && is_block_free(slab, end);)
            end++;
        discard_pages(arena->pool, (struct extent){start + first * slab->stride, start + end * slab->stride});
    }
    slab->pooled.discarded_count = slab->pooled.free_count;
    slab->pooled.was_discarded = true;
    update_slab_sparseness(slab);
    return true;
}

static size_t take_from_span(struct span *span, block_t *blocks, size_t max_count)
{
    size_t taken = 0;
    max_count = min_size(max_count, span->pooled.free_count);
    for (size_t word = 0; taken < max_count; word++) {
        uint64_t bits = span->free_blocks[word];
        for (; bits && taken < max_count; bits &= bits - 1)
            blocks[taken++] = make_block(span, word * 64 + (size_t)__builtin_ctzll(bits));
        span->free_blocks[word] = bits;
    }
    span->pooled.free_count = (uint16_t)(span->pooled.free_count - taken);
    size_t discarded = min_size(span->pooled.discarded_count, span->pooled.free_count);
    if (span->pooled.was_discarded)
        add_relaxed(&get_span_arena(span)->refilled_bytes, (span->pooled.discarded_count - discarded) * span->stride);
    span->pooled.discarded_count = (uint16_t)discarded;
    if (span->pooled.free_count == 0 && span->size_class != CLASS_SINGLE)
        DL_DELETE(get_span_arena(span)->partial_slabs[span->size_class], span);
    update_slab_sparseness(span);
    add_busy_blocks(span, taken);
    return taken;
}

size_t take_from_slabs(struct arena *arena, unsigned size_class, block_t *blocks, size_t max_count)
{
    ASSERT_LOCKED(arena->lock);
    size_t taken = 0;
    while (taken < max_count) {
        struct span *empty = arena->empty_by_class[size_class];
        /* After the first block, activate an empty slab only if the batch will use all of its blocks. */
        if (!arena->partial_slabs[size_class] && empty && (taken == 0 || empty->block_count <= max_count - taken)) {
            unlink_empty_span(empty);
            activate_span(empty);
        }
        if (!arena->partial_slabs[size_class])
            break;
        taken += take_from_span(arena->partial_slabs[size_class], blocks + taken, max_count - taken);
    }
    return taken;
}

void return_to_arena_locked(block_t block)
{
    struct span *span = get_block_span(block);
    struct arena *arena = get_span_arena(span);
    bool is_slab = span->size_class != CLASS_SINGLE;
    ASSERT_LOCKED(arena->lock);
    ASSERT(!is_block_free(span, get_block_index(block)));
    span->free_blocks[get_block_index(block) / 64] |= (uint64_t)1 << get_block_index(block) % 64;
    /* Append, so that nearly empty slabs can drain before they are allocated from again. */
    if (span->pooled.free_count++ == 0 && is_slab)
        DL_APPEND(arena->partial_slabs[span->size_class], span);
    update_slab_sparseness(span);
    add_busy_blocks(span, SIZE_MAX);
    if (span->pooled.free_count < span->block_count)
        return;
    if (is_slab)
        DL_DELETE(arena->partial_slabs[span->size_class], span);
    mark_span_empty(span);
}

void return_to_arenas(const block_t *blocks, size_t count)
{
    for (size_t next = 0; next < count;) {
        struct arena *arena = get_span_arena(get_block_span(blocks[next]));
        acquire_lock(arena->lock);
        do
            return_to_arena_locked(blocks[next++]);
        while (next < count && get_span_arena(get_block_span(blocks[next])) == arena);
        release_lock(arena->lock);
    }
}

void place_span(struct span *span, struct extent extent)
{
    const struct range *range = span->pooled.range;
    const struct span *chunk = range->chunk->span;
    ASSERT(range->start <= extent.start && extent.end <= range->end);
    set_span_range(span, (char *)extent.start, get_extent_length(extent), load_relaxed(&chunk->base),
                   load_relaxed(&chunk->base_size));
    set_span_first_block(span, (char *)extent.start + load_relaxed(&span->pool)->prefix_size);
    register_nested_span(span, chunk);
}

static struct span *create_pooled_span(struct pool *pool, unsigned size_class)
{
    struct span *span = create_span(size_class, pool);
    if (!span)
        return NULL;
    if ((pool->is_keyed || pool->needs_sync) &&
        !(span->released_nodes = allocate_metadata(span->block_count * sizeof(struct released_node)))) {
        destroy_span(span);
        return NULL;
    }
    span->pooled.free_count = span->block_count;
    for (size_t index = 0; index < span->block_count; index += 64)
        span->free_blocks[index / 64] = UINT64_MAX >> (64 - min_size(64, span->block_count - index));
    return span;
}

bool allocate_from_range(struct range *range, const struct placement *placement, struct pool_allocation *allocation,
                         size_t *fresh_bytes)
{
    struct pool *pool = placement->arena->pool;
    uintptr_t start = find_start_in_range(range, METRIC_DIRTY, placement);
    if (start == 0)
        start = find_start_in_range(range, METRIC_TOTAL, placement);
    struct extent extent = {start, start + placement->length};
    ASSERT(start != 0);
    struct span *span = create_pooled_span(pool, placement->size_class);
    if (!span)
        return false;
    if (!allocate_range(range, extent)) {
        destroy_pooled_span(span);
        return false;
    }
    bool is_clean = get_extent_length(range->dirty) == 0;
    range->span = span;
    span->pooled.range = range;
    span->pooled.discarded_count = is_clean ? span->block_count : 0;
    span->pooled.was_discarded = false;
    place_span(span, extent);
    activate_span(span);
    *allocation = (struct pool_allocation){.is_partly_clean = pool->is_host, .dirty = range->dirty};
    take_from_span(span, &allocation->block, 1);
    /* A free range never counts its partial end pages as dirty, so ignore up to two apparently clean pages. */
    size_t clean = get_range_length(range) - get_extent_length(range->dirty);
    *fresh_bytes += is_clean || clean > 2 * pool->page_size ? clean : 0;
    return true;
}

static bool take_empty_single(const struct placement *placement, block_t *block)
{
    struct span *oldest = placement->arena->empty_singles, *span = oldest;
    for (int searched = 0; span && searched < MAX_SINGLES_SEARCHED; searched++) {
        span = span->pooled.older;
        if (get_span_length(span) >= placement->length &&
            get_span_length(span) - placement->length <= placement->length / 16 &&
            stow_is_aligned(get_span_block_data(span, 0), placement->alignment)) {
            unlink_empty_span(span);
            activate_span(span);
            return take_from_span(span, block, 1) > 0;
        }
        if (span == oldest)
            break;
    }
    return false;
}

/*
 * Prefers resident memory, and frees empty spans to find some. The host retains a few empty slabs even if that costs
 * fresh pages; otherwise, with random sizes, classes would constantly take slabs from each other.
 */
static struct range *find_range_for_placement(const struct placement *placement)
{
    struct arena *arena = placement->arena;
    const struct pool *pool = arena->pool;
    enum range_metric resident = pool->page_size ? METRIC_DIRTY : METRIC_TOTAL;
    size_t retained_bytes = pool->is_host && !placement->is_last_resort ? MIB + get_pool_live_bytes(pool) / 32 : 0;
    struct range *range;
    free_empty_singles(arena);
    while (!(range = find_free_range(resident, placement)) && arena->empty_slab_bytes > retained_bytes)
        free_empty_spans(arena, 1);
    return range || !pool->page_size ? range : find_free_range(METRIC_TOTAL, placement);
}

bool allocate_from_arena(const struct placement *placement, struct pool_allocation *allocation, size_t *fresh_bytes)
{
    struct arena *arena = placement->arena;
    acquire_lock(arena->lock);
    bool taken = placement->size_class == CLASS_SINGLE
                     ? take_empty_single(placement, &allocation->block)
                     : take_from_slabs(arena, placement->size_class, &allocation->block, 1) > 0;
    if (!taken) {
        struct range *range = find_range_for_placement(placement);
        taken = range && allocate_from_range(range, placement, allocation, fresh_bytes);
    }
    release_lock(arena->lock);
    return taken;
}
