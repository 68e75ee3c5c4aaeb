/* Allocation, sizing and resizing of chunks. */
#include "pool/internal.h"

/* cudaMalloc() rounds any size above half of this value up to a multiple of it, and the padding is unusable. */
#define DEVICE_PAGE_SIZE (2 * MIB)

static void register_with_checkers(const struct pool *pool, const char *base, size_t size)
{
    if (pool->backend.ops.type != STOW_MEMORY_DEVICE)
        register_leak_checker_roots(base, size);
    if (pool->has_checker)
        mark_memory_inaccessible(base, size);
}

static void unregister_from_checkers(const struct pool *pool, const char *base, size_t size)
{
    if (pool->backend.ops.type != STOW_MEMORY_DEVICE)
        unregister_leak_checker_roots(base, size);
    if (pool->has_checker)
        mark_memory_defined(base, size);
}

/* Returns the number of bytes that the backend actually reserves for a chunk of `size` bytes. */
static size_t get_reserved_size(const struct pool *pool, size_t size)
{
    const struct runtime *runtime = pool->backend.runtime;
    bool is_rounded = runtime && runtime->rounds_to_pages && size > DEVICE_PAGE_SIZE / 2 &&
                      pool->backend.ops.type == STOW_MEMORY_DEVICE;
    return is_rounded ? stow_align_up(size, DEVICE_PAGE_SIZE) : size;
}

struct span *allocate_chunk(struct pool *pool, unsigned size_class, size_t size, bool huge_pages,
                            struct failure *failure)
{
    struct span *span = create_span(size_class, pool);
    if (!span) {
        set_metadata_failure(failure);
        return NULL;
    }
    char *base = backend_allocate(&pool->backend, size, failure);
    if (!base) {
        destroy_span(span);
        return NULL;
    }
    if (huge_pages)
        host_init_huge_pages(base, size);
    register_with_checkers(pool, base, size);
    set_span_range(span, base, size, base, size);
    set_span_first_block(span, base + size); /* The block region is empty. */
    register_span(span);
    size = get_reserved_size(pool, size);
    update_atomic_max(&pool->peak_reserved_bytes, (int64_t)(add_relaxed(&pool->reserved_bytes, size) + size));
    return span;
}

void deallocate_chunk(struct span *span)
{
    struct pool *pool = load_relaxed(&span->pool);
    char *base = load_relaxed(&span->base);
    size_t size = load_relaxed(&span->base_size);
    unregister_span(span);
    destroy_span(span);
    sub_relaxed(&pool->reserved_bytes, get_reserved_size(pool, size));
    unregister_from_checkers(pool, base, size);
    backend_deallocate(&pool->backend, base, size);
}

/* Resizes a chunk through the backend's `resize`. Returns false if nothing changed. */
static bool resize_chunk(struct span *span, size_t size)
{
    struct pool *pool = load_relaxed(&span->pool);
    char *old_base = load_relaxed(&span->base);
    size_t old_size = load_relaxed(&span->base_size);

    unregister_span(span);
    char *base = backend_resize(&pool->backend, old_base, old_size, size);
    if (base) {
        unregister_from_checkers(pool, old_base, old_size);
        register_with_checkers(pool, base, size);
        set_span_range(span, base, size, base, size);
        set_span_first_block(span, base + size);
        add_relaxed(&pool->reserved_bytes, size - old_size);
    }
    register_span(span);
    return base != NULL;
}

/* Host chunks cost only address space. Each new one adds a quarter to the arena, which keeps the mapping count low. */
#define MIN_HOST_CHUNK_SIZE (4 * MIB)
#define MAX_HOST_CHUNK_SIZE (256 * MIB)

/* A shared non-host chunk holds up to 16 ranges. It exceeds these sizes only when the live bytes are far larger. */
#define SLAB_CHUNK_SIZE MIB
#define SHARED_CHUNK_SIZE (16 * MIB)

/*
 * Cache coloring: the first block of each chunk starts this many units after that of the previous chunk, modulo the
 * color window. That spreads arrays in different chunks over 64 L1 cache sets, and large arrays, which may use huge
 * pages, over 1,024 L2 sets. The value is odd, and close to the golden section of both set counts.
 */
#define CACHE_COLOR_STEP 409

static size_t get_color_window(const struct placement *placement)
{
    const struct pool *pool = placement->arena->pool;
    if (pool->is_keyed)
        return 0;
    return placement->arena == get_large_arena(pool) ? 64 * KIB : 4 * KIB;
}

/* Returns a size that fits `placement` regardless of the chunk's alignment. */
static size_t get_min_chunk_size(const struct placement *placement)
{
    return placement->length + placement->alignment - 1;
}

static size_t choose_host_chunk_size(const struct placement *placement)
{
    const struct arena *arena = placement->arena;
    size_t min_bytes = get_min_chunk_size(placement) + get_color_window(placement);
    if (arena == get_large_arena(arena->pool))
        return stow_align_up(min_bytes, GRANULE);
    size_t preferred = max_size(max_size(load_relaxed(&arena->chunk_bytes) / 4, MIN_HOST_CHUNK_SIZE),
                                2 * placement->length + get_color_window(placement) + placement->alignment);
    return stow_align_up(max_size(min_size(preferred, MAX_HOST_CHUNK_SIZE), min_bytes), GRANULE);
}

/* Returns how many bytes of ranges like `placement` a shared non-host chunk should hold. */
static size_t get_shared_chunk_bytes(const struct placement *placement, const struct pool_request *request)
{
    const struct pool *pool = placement->arena->pool;
    size_t range_count = request->is_reallocation ? 4 : 16;
    size_t bytes = placement->size_class == CLASS_SINGLE ? min_size(range_count * placement->length, SHARED_CHUNK_SIZE)
                                                         : SLAB_CHUNK_SIZE;
    /* Keep the first chunk small, so that a few small blocks do not fill a small space. */
    if (load_relaxed(&placement->arena->chunk_count) == 0)
        bytes = SLAB_CHUNK_SIZE / 2;
    bytes = max_size(bytes, min_size(get_pool_live_bytes(pool) / 16, 8 * SHARED_CHUNK_SIZE));
    return min_size(bytes, get_idle_limit(pool) / 4);
}

static size_t choose_device_chunk_size(const struct placement *placement, const struct pool_request *request)
{
    const struct arena *arena = placement->arena;
    size_t size = get_min_chunk_size(placement) + get_color_window(placement),
           shared = get_shared_chunk_bytes(placement, request);
    if (arena == get_large_arena(arena->pool)) {
        /* Idle or evicted memory shows that sizes vary, so allow for a slightly larger block next time. */
        if (load_relaxed(&arena->idle_bytes) > 0 || load_relaxed(&arena->pool->evicted_bytes) > 0)
            size += size / 8;
    } else if (shared > DEVICE_PAGE_SIZE / 2) {
        size += (shared - 1) / placement->length * placement->length;
    } else {
        size = max_size(size, shared);
    }
    return stow_align_up(size, size > DEVICE_PAGE_SIZE / 2 ? DEVICE_PAGE_SIZE : GRANULE);
}

/*
 * Huge pages greatly speed up filling an array, but multiply the RSS of a sparsely written one. Zeroed arrays are often
 * sparse, so they get huge pages only if an earlier chunk for the same length was filled.
 */
static bool should_use_huge_pages(const struct placement *placement, const struct pool_request *request, size_t size)
{
    const struct pool *pool = placement->arena->pool;
    if (!pool->is_host || placement->arena != get_large_arena(pool) || !host_allows_huge_pages(size))
        return false;
    const struct returned_chunk *last = find_returned_chunk(pool, placement->length);
    return !request->needs_zeroing || (last && load_relaxed(&last->was_filled));
}

static size_t get_next_color_offset(const struct placement *placement, size_t size)
{
    struct pool *pool = placement->arena->pool;
    size_t window = get_color_window(placement), unit = stow_align_up(pool->prefix_size + 1, CACHE_LINE);
    if (window == 0 || size < get_min_chunk_size(placement) + window)
        return 0;
    return add_relaxed(&pool->created_chunk_count, 1) * unit * CACHE_COLOR_STEP % window;
}

static bool allocate_from_chunk_of_size(size_t size, const struct placement *placement,
                                        const struct pool_request *request, struct pool_allocation *allocation,
                                        struct failure *failure)
{
    struct arena *arena = placement->arena;
    bool huge_pages = should_use_huge_pages(placement, request, size);
    struct span *span = allocate_chunk(arena->pool, CLASS_CHUNK, size, huge_pages, failure);
    if (!span)
        return false;
    size_t fresh_bytes = 0;
    acquire_lock(arena->lock);
    struct range *range = add_chunk_to_arena(arena, span, get_next_color_offset(placement, size));
    bool taken = range && allocate_from_range(range, placement, allocation, &fresh_bytes);
    if (taken) {
        range->chunk->initial_length = placement->length;
        store_relaxed(&range->chunk->has_huge_pages, huge_pages);
    } else if (range) {
        remove_chunk_from_arena(range);
    }
    release_lock(arena->lock);
    if (!taken) {
        deallocate_chunk(span);
        return set_metadata_failure(failure);
    }
    record_pool_growth(arena->pool, arena->pool->is_host ? fresh_bytes : size);
    return true;
}

bool allocate_from_new_chunk(const struct placement *placement, const struct pool_request *request,
                             struct pool_allocation *allocation, struct failure *failure)
{
    const struct pool *pool = placement->arena->pool;
    size_t min_bytes = get_min_chunk_size(placement);
    if (placement->is_last_resort || !pool->is_enabled)
        return allocate_from_chunk_of_size(min_bytes, placement, request, allocation, failure);
    /* On failure, retry with smaller sizes, which a nearly full space may still provide. */
    for (size_t size = pool->is_host ? choose_host_chunk_size(placement) : choose_device_chunk_size(placement, request);
         ;) {
        if (allocate_from_chunk_of_size(size, placement, request, allocation, failure))
            return true;
        size = stow_align_down(size / 4, size / 4 > DEVICE_PAGE_SIZE ? DEVICE_PAGE_SIZE : GRANULE);
        if (failure->status != STOW_ERR_NOMEM || size < min_bytes)
            return false;
    }
}

void promote_filled_chunks(struct pool *pool)
{
    struct arena *arena = get_large_arena(pool);
    struct chunk *chunk;
    acquire_lock(arena->lock);
    DL_FOREACH (arena->chunks, chunk) {
        if (chunk->is_resizing || load_relaxed(&chunk->has_huge_pages))
            continue;
        char *base = load_relaxed(&chunk->span->base);
        size_t size = get_span_length(chunk->span);
        if (host_allows_huge_pages(size) && host_is_resident(base, size)) {
            host_set_huge_pages(base, size, HUGE_PAGES_INTERIOR);
            store_relaxed(&chunk->has_huge_pages, true);
        }
    }
    release_lock(arena->lock);
}

/* A backend's `resize` may move a chunk by any multiple of this value. */
#define RESIZE_ALIGNMENT (4 * KIB)

static bool set_range_end(struct range *range, uintptr_t end, size_t *fresh_bytes)
{
    size_t old_length = get_range_length(range);
    if (!resize_range(range, end, fresh_bytes))
        return false;
    add_relaxed(&range->chunk->arena->pool->used_bytes, get_range_length(range) - old_length);
    return true;
}

static bool resize_in_chunk(struct span *span, size_t length, size_t *fresh_bytes)
{
    struct range *range = span->pooled.range;
    uintptr_t start = load_relaxed(&span->start);
    if (!set_range_end(range, start + length, fresh_bytes))
        return false;
    unregister_nested_span(span, range->chunk->span);
    place_span(span, (struct extent){start, start + length});
    return true;
}

/* Shared host chunks are never resized, because small blocks could later keep a huge chunk allocated. */
static bool can_resize_chunk(const struct range *range, size_t alignment)
{
    const struct arena *arena = range->chunk->arena;
    const struct pool *pool = arena->pool;
    const struct range *next = range->after;
    return pool->backend.ops.resize && alignment <= RESIZE_ALIGNMENT &&
           (!pool->is_host || arena == get_large_arena(pool)) && !range->before &&
           (!next || (next->is_free && !next->after));
}

/* Makes the huge page advice uniform first: differing advice splits a mapping, and mremap() fails across mappings. */
static bool remap_chunk(struct chunk *chunk, size_t size)
{
    struct span *span = chunk->span;
    if (!chunk->arena->pool->is_host)
        return resize_chunk(span, size);
    bool had_huge_pages = load_relaxed(&chunk->has_huge_pages);
    bool was_too_small = !host_allows_huge_pages(get_span_length(span));
    if (had_huge_pages)
        host_set_huge_pages(load_relaxed(&span->base), get_span_length(span), HUGE_PAGES_ALL);
    bool resized = resize_chunk(span, size);
    if (had_huge_pages || (was_too_small && host_allows_huge_pages(get_span_length(span)))) {
        host_set_huge_pages(load_relaxed(&span->base), get_span_length(span), HUGE_PAGES_INTERIOR);
        store_relaxed(&chunk->has_huge_pages, true);
    }
    return resized;
}

/* Temporarily releases the arena lock. The block covers the entire chunk meanwhile, so no other thread can use it. */
static bool resize_with_chunk(struct span *span, size_t length, size_t *fresh_bytes)
{
    struct range *range = span->pooled.range;
    struct chunk *chunk = range->chunk;
    struct arena *arena = chunk->arena;
    uintptr_t base = load_relaxed(&chunk->span->start);
    size_t old_size = get_span_length(chunk->span), old_length = get_span_length(span);
    size_t offset = load_relaxed(&span->start) - base, ignored;
    set_range_end(range, base + old_size, &ignored);
    unregister_nested_span(span, chunk->span);
    chunk->is_resizing = true;
    release_lock(arena->lock);
    bool resized = remap_chunk(chunk, stow_align_up(offset + length, GRANULE));
    acquire_lock(arena->lock);
    chunk->is_resizing = false;

    size_t size = get_span_length(chunk->span);
    uintptr_t start = load_relaxed(&chunk->span->start) + offset;
    range->start += load_relaxed(&chunk->span->start) - base;
    range->end = load_relaxed(&chunk->span->end);
    add_relaxed(&arena->pool->used_bytes, size - old_size);
    add_single_writer(&arena->chunk_bytes, size - old_size);
    place_span(span, (struct extent){start, resized ? range->end : start + old_length});
    *fresh_bytes = size - min_size(size, old_size);
    return resized;
}

static bool resize_span(struct span *span, size_t length, size_t alignment, size_t *fresh_bytes)
{
    bool is_movable = can_resize_chunk(span->pooled.range, alignment);
    /* If the pool cannot discard free ranges, make the caller copy, so that the entire chunk can be freed. */
    if (!is_movable && !load_relaxed(&span->pool)->page_size && length < get_span_length(span) / 2)
        return false;
    if (is_movable && length < get_span_length(span))
        return resize_with_chunk(span, length, fresh_bytes) || resize_in_chunk(span, length, fresh_bytes);
    return resize_in_chunk(span, length, fresh_bytes) || (is_movable && resize_with_chunk(span, length, fresh_bytes));
}

bool resize_single_block(block_t block, size_t min_length, size_t alignment)
{
    struct span *span = get_block_span(block);
    struct arena *arena = get_block_chunk(block)->arena;
    size_t length = get_span_length(span), fresh_bytes = 0;
    if (min_length <= length && length <= min_length + min_length / 4 + GRANULE)
        return true;
    /* Grow by at least 1/8, so that many small increases do not take quadratic time. */
    size_t amortized_length = length + length / 8;
    acquire_lock(arena->lock);
    free_empty_singles(arena);
    bool resized = (length < min_length && min_length < amortized_length &&
                    resize_span(span, amortized_length, alignment, &fresh_bytes)) ||
                   resize_span(span, min_length, alignment, &fresh_bytes);
    release_lock(arena->lock);
    if (fresh_bytes > 0)
        shrink_for_growth(arena, fresh_bytes);
    shrink_to_idle_limit(arena->pool);
    return resized;
}
