/* Splitting, coalescing and best-fit search of the ranges in a chunk. */
#include "pool/internal.h"

/* A smaller remainder stays part of the used range, because it is not worth its own descriptor. */
#define MIN_REMAINDER_SIZE (4 * KIB)

/* Bounds the search of each free list, regardless of its length. */
#define MAX_RANGES_SEARCHED 8

/* A block does not reuse an idle chunk that is more than this many times its length. */
#define MAX_CHUNK_RATIO 16

static size_t compute_chunk_idle_bytes(const struct chunk *chunk)
{
    const struct pool *pool = chunk->arena->pool;
    if (!pool->is_host && chunk->busy_blocks == 0)
        return get_span_length(chunk->span);
    return pool->page_size ? chunk->discardable_bytes : 0;
}

static void set_chunk_idle_bytes(struct chunk *chunk, size_t idle)
{
    struct pool *pool = chunk->arena->pool;
    size_t delta = idle - chunk->idle_bytes;
    if (delta == 0)
        return;
    chunk->idle_bytes = idle;
    add_single_writer(&chunk->arena->idle_bytes, delta);
    size_t total = add_relaxed(&pool->idle_bytes, delta) + delta;
    if (total < load_relaxed(&pool->min_idle_bytes))
        store_relaxed(&pool->min_idle_bytes, total);
}

void update_chunk_counts(struct chunk *chunk, size_t busy_delta, size_t discardable_delta)
{
    ASSERT_LOCKED(chunk->arena->lock);
    chunk->busy_blocks += busy_delta;
    chunk->discardable_bytes += discardable_delta;
    ASSERT(chunk->discardable_bytes <= get_span_length(chunk->span));
    set_chunk_idle_bytes(chunk, compute_chunk_idle_bytes(chunk));
}

static size_t get_free_list_index(size_t length)
{
    unsigned shift = 60 - (unsigned)__builtin_clzll(length);
    return min_size(8 * (size_t)(shift + 3 - GRANULE_BITS) + (length >> shift) % 8, FREE_LIST_COUNT - 1);
}

struct extent get_range_extent(const struct range *range, enum range_metric metric)
{
    size_t page_size = range->chunk->arena->pool->page_size;
    struct extent part = range->dirty;
    if (metric == METRIC_TOTAL)
        return (struct extent){range->start, range->end};
    if (get_extent_length(part) == 0)
        return part;
    return (struct extent){part.start - range->start < page_size ? range->start : part.start,
                           range->end - part.end < page_size ? range->end : part.end};
}

static void set_in_free_list(struct range *range, enum range_metric metric, bool is_listed)
{
    struct free_lists *lists = &range->chunk->arena->free_lists[metric];
    size_t length = get_extent_length(get_range_extent(range, metric));
    if (length < GRANULE)
        return;
    size_t index = get_free_list_index(length);
    if (is_listed)
        DL_PREPEND2(lists->heads[index], range, free_links[metric].prev, free_links[metric].next);
    else
        DL_DELETE2(lists->heads[index], range, free_links[metric].prev, free_links[metric].next);
    lists->occupied[index / 64] &= ~((uint64_t)1 << index % 64);
    lists->occupied[index / 64] |= (uint64_t)(lists->heads[index] != NULL) << index % 64;
}

/* Returns the part of `extent` that consists of complete pages of `range`. It is empty if the pool cannot discard. */
static struct extent clip_to_complete_pages(const struct range *range, struct extent extent)
{
    size_t page_size = range->chunk->arena->pool->page_size;
    return page_size
               ? clip_extent(extent, stow_align_up(range->start, page_size), stow_align_down(range->end, page_size))
               : (struct extent){};
}

/*
 * Marks `range` free and indexes it. The caller must call update_chunk_counts() last, so that other threads never see
 * an intermediate idle total.
 */
static void insert_free_range(struct range *range, struct extent dirty)
{
    struct chunk *chunk = range->chunk;
    range->is_free = true;
    range->span = NULL;
    range->dirty = clip_to_complete_pages(range, dirty);
    chunk->discardable_bytes += get_extent_length(range->dirty);
    if (is_range_returnable(range))
        DL_APPEND2(chunk->arena->returnable_ranges, range, older, newer);
    set_in_free_list(range, METRIC_TOTAL, true);
    set_in_free_list(range, METRIC_DIRTY, true);
}

static void remove_free_range(struct range *range)
{
    struct chunk *chunk = range->chunk;
    ASSERT_LOCKED(chunk->arena->lock);
    ASSERT(range->is_free);
    range->is_free = false;
    chunk->discardable_bytes -= get_extent_length(range->dirty);
    if (is_range_returnable(range))
        DL_DELETE2(chunk->arena->returnable_ranges, range, older, newer);
    set_in_free_list(range, METRIC_TOTAL, false);
    set_in_free_list(range, METRIC_DIRTY, false);
}

struct range *add_chunk_to_arena(struct arena *arena, struct span *span, size_t color_offset)
{
    struct chunk *chunk = allocate_metadata(sizeof *chunk);
    struct range *range = chunk ? allocate_metadata(sizeof *range) : NULL;
    if (!range) {
        free_metadata(chunk, sizeof *chunk);
        return NULL;
    }
    chunk->arena = arena;
    chunk->span = span;
    chunk->first_range = range;
    DL_APPEND(arena->chunks, chunk);
    add_single_writer(&arena->chunk_count, 1);
    add_single_writer(&arena->chunk_bytes, get_span_length(span));
    range->start = load_relaxed(&span->start) + color_offset;
    range->end = load_relaxed(&span->end);
    range->chunk = chunk;
    insert_free_range(range, (struct extent){});
    update_chunk_counts(chunk, 0, 0);
    return range;
}

struct span *remove_chunk_from_arena(struct range *range)
{
    struct chunk *chunk = range->chunk;
    struct arena *arena = chunk->arena;
    struct span *span = chunk->span;
    remove_free_range(range);
    ASSERT(is_entire_chunk(range) && chunk->busy_blocks == 0 && chunk->discardable_bytes == 0);
    set_chunk_idle_bytes(chunk, 0);
    DL_DELETE(arena->chunks, chunk);
    add_single_writer(&arena->chunk_count, SIZE_MAX);
    add_single_writer(&arena->chunk_bytes, 0 - get_span_length(span));
    free_metadata(range, sizeof *range);
    free_metadata(chunk, sizeof *chunk);
    return span;
}

uintptr_t find_start_in_range(const struct range *range, enum range_metric metric, const struct placement *placement)
{
    size_t prefix_size = placement->arena->pool->prefix_size;
    struct extent part = get_range_extent(range, metric);
    uintptr_t start = stow_align_up(part.start + prefix_size, placement->alignment) - prefix_size;
    return start + placement->length <= part.end ? start : 0;
}

static bool is_oversized_chunk(const struct range *range, const struct placement *placement)
{
    return placement->arena == get_large_arena(placement->arena->pool) && !placement->is_last_resort &&
           is_entire_chunk(range) && get_range_length(range) / MAX_CHUNK_RATIO > placement->length;
}

static struct range *find_best_fit(struct range *range, enum range_metric metric, const struct placement *placement)
{
    struct range *best = NULL;
    size_t best_length = SIZE_MAX;
    for (int searched = 0; range && (searched < MAX_RANGES_SEARCHED || (placement->is_last_resort && !best));
         searched++, range = range->free_links[metric].next) {
        size_t length = get_extent_length(get_range_extent(range, metric));
        if (length < best_length && find_start_in_range(range, metric, placement) &&
            !is_oversized_chunk(range, placement)) {
            best = range;
            best_length = length;
        }
    }
    return best;
}

struct range *find_free_range(enum range_metric metric, const struct placement *placement)
{
    ASSERT_LOCKED(placement->arena->lock);
    const struct free_lists *lists = &placement->arena->free_lists[metric];
    for (size_t index = get_free_list_index(max_size(placement->length, GRANULE)); index < FREE_LIST_COUNT; index++) {
        uint64_t rest = lists->occupied[index / 64] >> index % 64;
        if (rest == 0) {
            index |= 63;
            continue;
        }
        index += (size_t)__builtin_ctzll(rest);
        struct range *best = find_best_fit(lists->heads[index], metric, placement);
        if (best)
            return best;
    }
    return NULL;
}

/* Moves the part of `range` before `address` into `part`. split_range_tail() moves the part after it. */
static void split_range_head(struct range *range, struct range *part, uintptr_t address)
{
    *part = (struct range){
        .start = range->start, .end = address, .chunk = range->chunk, .before = range->before, .after = range};
    *(part->before ? &part->before->after : &range->chunk->first_range) = part;
    range->before = part;
    range->start = address;
}

static void split_range_tail(struct range *range, struct range *part, uintptr_t address)
{
    *part = (struct range){
        .start = address, .end = range->end, .chunk = range->chunk, .before = range, .after = range->after};
    if (part->after)
        part->after->before = part;
    range->after = part;
    range->end = address;
}

bool allocate_range(struct range *range, struct extent extent)
{
    ASSERT(range->start <= extent.start && extent.end <= range->end);
    bool leaves_head = extent.start - range->start >= MIN_REMAINDER_SIZE;
    bool leaves_tail = range->end - extent.end >= MIN_REMAINDER_SIZE;
    struct range *head = leaves_head ? allocate_metadata(sizeof *head) : NULL;
    struct range *tail = leaves_tail ? allocate_metadata(sizeof *tail) : NULL;
    if ((leaves_head && !head) || (leaves_tail && !tail)) {
        free_metadata(head, sizeof *head);
        free_metadata(tail, sizeof *tail);
        return false;
    }
    remove_free_range(range);
    if (head) {
        split_range_head(range, head, extent.start);
        insert_free_range(head, range->dirty);
    }
    if (tail) {
        split_range_tail(range, tail, extent.end);
        insert_free_range(tail, range->dirty);
    }
    range->dirty = clip_extent(range->dirty, range->start, range->end);
    update_chunk_counts(range->chunk, 0, 0);
    return true;
}

/*
 * Returns one extent that covers the dirty extents `a` and `b`. A wide clean gap between them would be counted as
 * resident, so the host discards the smaller extent instead. That is one system call and runs no user code.
 */
static struct extent merge_dirty_extents(const struct range *range, struct extent a, struct extent b)
{
    const struct pool *pool = range->chunk->arena->pool;
    a = clip_to_complete_pages(range, a);
    b = clip_to_complete_pages(range, b);
    struct extent larger = get_extent_length(a) > get_extent_length(b) ? a : b;
    struct extent smaller = get_extent_length(a) > get_extent_length(b) ? b : a;
    struct extent merged = {min_size(a.start, b.start), max_size(a.end, b.end)};
    size_t dirty = get_extent_length(a) + get_extent_length(b);
    if (get_extent_length(smaller) == 0 || (pool->is_host && get_extent_length(merged) > dirty + dirty / 8 &&
                                            host_discard((void *)smaller.start, get_extent_length(smaller))))
        return larger;
    return merged;
}

/* Extends `range` over `neighbor`, which must not be in the free lists, and frees the descriptor of `neighbor`. */
static void extend_over_neighbor(struct range *range, struct range *neighbor)
{
    if (neighbor == range->before) {
        range->start = neighbor->start;
        range->before = neighbor->before;
        *(range->before ? &range->before->after : &range->chunk->first_range) = range;
    } else {
        range->end = neighbor->end;
        range->after = neighbor->after;
        if (range->after)
            range->after->before = range;
    }
    free_metadata(neighbor, sizeof *neighbor);
}

/* Merges the free `neighbor` into `range`, which must not be in the free lists. Returns their combined dirty extent. */
static struct extent coalesce_free_neighbor(struct range *range, struct range *neighbor, struct extent dirty)
{
    size_t page_size = max_size(range->chunk->arena->pool->page_size, 1);
    uintptr_t boundary = neighbor == range->before ? range->start : range->end;
    dirty = clip_to_complete_pages(range, dirty);
    struct extent neighbor_dirty = neighbor->dirty;
    remove_free_range(neighbor);
    extend_over_neighbor(range, neighbor);
    /* A page that straddles `boundary` was complete in neither range, so it was never discarded. */
    struct extent shared = {stow_align_down(boundary, page_size), stow_align_up(boundary, page_size)};
    return merge_dirty_extents(range, merge_dirty_extents(range, dirty, shared), neighbor_dirty);
}

void deallocate_range(struct range *range, struct extent dirty)
{
    ASSERT(!range->is_free);
    if (range->before && range->before->is_free)
        dirty = coalesce_free_neighbor(range, range->before, dirty);
    if (range->after && range->after->is_free)
        dirty = coalesce_free_neighbor(range, range->after, dirty);
    insert_free_range(range, dirty);
    update_chunk_counts(range->chunk, 0, 0);
}

static bool truncate_range(struct range *range, uintptr_t end)
{
    struct range *tail = allocate_metadata(sizeof *tail);
    if (!tail)
        return false;
    split_range_tail(range, tail, end);
    deallocate_range(tail, (struct extent){tail->start, tail->end});
    return true;
}

bool resize_range(struct range *range, uintptr_t end, size_t *fresh_bytes)
{
    ASSERT(!range->is_free && end > range->start);
    struct range *next = range->after;
    *fresh_bytes = 0;
    if (end <= range->end)
        return end == range->end || truncate_range(range, end);
    if (!next || !next->is_free || next->end < end)
        return false;
    *fresh_bytes = end - range->end - get_extent_length(clip_extent(next->dirty, range->end, end));
    remove_free_range(next);
    if (next->end - end < MIN_REMAINDER_SIZE) {
        extend_over_neighbor(range, next);
    } else {
        next->start = range->end = end;
        insert_free_range(next, next->dirty);
    }
    update_chunk_counts(range->chunk, 0, 0);
    return true;
}
