/* The entry points of a pool, and the order in which an allocation tries each source of memory. */
#include "pool/internal.h"

#include <string.h>
#include <unistd.h>

/* A block of at least this length gets a dedicated chunk if no free range fits it. */
#define MIN_LARGE_HOST_LENGTH HOST_MIN_HUGE_PAGE_CHUNK_SIZE
#define MIN_LARGE_REALLOC_LENGTH MIB /* Host only, where a dedicated chunk can grow without a copy. */
#define MIN_LARGE_DEVICE_LENGTH (16 * MIB)

/* Bounds on the ready bytes that keep their headers while a request with a new key allocates more memory. */
#define BASE_READY_DURING_GROWTH (4 * MIB)
#define MAX_READY_DURING_GROWTH (64 * MIB)

/* Each large chunk can use three of the 65,530 mappings that Linux allows a process by default. */
#define MAX_LARGE_HOST_CHUNKS 1024

static _Atomic(struct pool *) pools, system_pool;

static void init_pool_common(struct pool *pool, size_t prefix_size, struct arena *arenas, unsigned arena_count)
{
    static _Atomic unsigned next_lock_index;
    const struct backend *backend = &pool->backend;
    pool->prefix_size = prefix_size;
    pool->settings = get_settings();
    pool->is_enabled = pool->settings->pool;
    pool->is_keyed = !backend_is_host_accessible(backend);
    pool->needs_sync = backend->ops.synchronize && pool->settings->device_wait;
    /* Excludes pools in which a kernel may legitimately keep using a freed block. */
    pool->has_checker = is_memory_checker_active() && !pool->is_keyed && !backend->ops.synchronize;
    pool->is_debug = pool->has_checker || has_debug_settings();
    register_leak_checker_roots(backend, sizeof *backend);
    pool->arenas = arenas;
    pool->arena_count = arena_count;
    unsigned first_lock = add_relaxed(&next_lock_index, 1);
    for (unsigned i = 0; i < arena_count; i++) {
        arenas[i].pool = pool;
        arenas[i].lock = (enum lock_id)(LOCK_ARENA + (first_lock + (pool->is_host ? i : 0)) % ARENA_LOCK_COUNT);
    }
    if (!backend->ops.allocate)
        return;
    pool->next = load_acquire(&pools);
    while (!compare_exchange_acq_rel(&pools, &pool->next, pool))
        continue;
}

void init_pool(struct pool *pool, const struct backend *backend, size_t prefix_size,
               struct arena arenas[DEVICE_ARENA_COUNT])
{
    pool->backend = *backend;
    pool->page_size = backend->ops.discard ? GRANULE : 0;
    init_pool_common(pool, prefix_size, arenas, DEVICE_ARENA_COUNT);
}

void init_host_pool(struct pool *pool, size_t prefix_size)
{
    static struct arena arenas[ARENA_LOCK_COUNT];
    host_init_ops(&pool->backend.ops);
    pool->page_size = (size_t)getpagesize();
    pool->is_host = true;
    init_pool_common(pool, prefix_size, arenas, ARENA_LOCK_COUNT);
    store_release(&system_pool, pool);
}

struct pool *get_next_pool(const struct pool *pool)
{
    return pool ? pool->next : load_acquire(&pools);
}

bool trim_pool(struct pool *pool, struct thread_cache *cache, struct failure *failure)
{
    void (*reclaim)(struct pool *, bool) = load_acquire(&pool->reclaim);
    void (*drain)(struct pool *) = load_acquire(&pool->drain);
    if (drain)
        drain(pool);
    if (reclaim)
        reclaim(pool, true);
    flush_all_thread_caches(pool, cache);
    bool synchronized = !has_pending_blocks(pool) || synchronize_pool(pool, failure);
    return_all_idle_memory(pool);
    clear_pool_history(pool);
    return synchronized;
}

static size_t get_request_footprint(const struct pool *pool, const struct pool_request *request)
{
    return pool->prefix_size + request->size + GUARD_SIZE;
}

static unsigned get_request_class(const struct pool *pool, const struct pool_request *request)
{
    return pool->is_enabled ? get_aligned_size_class(get_request_footprint(pool, request), request->alignment)
                            : CLASS_SINGLE;
}

static size_t get_single_length(const struct pool *pool, const struct pool_request *request)
{
    size_t length = get_request_footprint(pool, request);
    size_t unit = min_size(request->alignment, SLAB_MAX_ALIGNMENT);
    if (!pool->is_enabled)
        return length;
    /* Leave spare capacity for growth in place, which on the host costs only address space. */
    if (request->is_reallocation && pool->is_host)
        length += length / 8;
    length = stow_align_up(max_size(length, GRANULE), unit);
    /* Use an odd number of units, so that adjacent equal arrays start in different cache sets. */
    return pool->is_keyed ? length : length | unit;
}

static size_t get_min_large_length(const struct pool *pool, const struct pool_request *request)
{
    if (!pool->is_host)
        return MIN_LARGE_DEVICE_LENGTH;
    size_t length = request->is_reallocation ? MIN_LARGE_REALLOC_LENGTH : MIN_LARGE_HOST_LENGTH;
    /* A block above the idle limit gets a dedicated chunk, so that freeing it also returns its address space. */
    return min_size(length, max_size(get_idle_limit(pool), MIN_LARGE_REALLOC_LENGTH / 2));
}

static struct placement choose_placement(const struct thread_cache *cache, const struct pool_request *request,
                                         unsigned size_class)
{
    const struct pool *pool = cache->arena->pool;
    if (size_class != CLASS_SINGLE)
        return (struct placement){cache->arena, size_class, get_slab_length(size_class),
                                  is_granule_class(size_class) ? GRANULE : get_class_alignment(size_class), false};
    size_t length = get_single_length(pool, request);
    bool is_large = length >= get_min_large_length(pool, request);
    return (struct placement){is_large ? get_large_arena(pool) : cache->arena, CLASS_SINGLE, length, request->alignment,
                              false};
}

/* Trims the other pools of the same runtime, because its device, managed and pinned spaces share physical memory. */
static void trim_sibling_pools(const struct pool *pool)
{
    struct failure ignored;
    for (struct pool *other = NULL; pool->backend.runtime && (other = get_next_pool(other));)
        if (other != pool && other->backend.runtime == pool->backend.runtime)
            trim_pool(other, NULL, &ignored);
}

static bool allocate_from_any_arena(struct placement placement, struct pool_allocation *allocation)
{
    const struct pool *pool = placement.arena->pool;
    size_t fresh_bytes = 0;
    placement.is_last_resort = true;
    for (placement.arena = pool->arenas; pool->is_enabled && placement.arena <= get_large_arena(pool);
         placement.arena++)
        if (allocate_from_arena(&placement, allocation, &fresh_bytes))
            return true;
    return false;
}

COLD static bool allocate_after_trim(struct thread_cache *cache, const struct placement *placement,
                                     const struct pool_request *request, struct pool_allocation *allocation,
                                     struct failure *failure)
{
    struct pool *pool = cache->arena->pool;
    struct failure trim_failure;
    bool trimmed = trim_pool(pool, cache, &trim_failure);
    trim_sibling_pools(pool);
    struct placement exact = {placement->arena, CLASS_SINGLE, get_request_footprint(pool, request), request->alignment,
                              true};
    if (allocate_from_any_arena(*placement, allocation) ||
        (pool->is_enabled && allocate_from_new_chunk(placement, request, allocation, failure)) ||
        allocate_from_any_arena(exact, allocation) || allocate_from_new_chunk(&exact, request, allocation, failure))
        return true;
    /* Report the failed synchronization as the cause: it might have made enough memory reusable. */
    if (!trimmed)
        *failure = trim_failure;
    return false;
}

static bool grow_or_trim_pool(struct thread_cache *cache, const struct placement *placement,
                              const struct pool_request *request, struct pool_allocation *allocation,
                              struct failure *failure)
{
    return allocate_from_new_chunk(placement, request, allocation, failure) ||
           (failure->status == STOW_ERR_NOMEM && allocate_after_trim(cache, placement, request, allocation, failure));
}

static bool allocate_on_host(struct thread_cache *cache, const struct pool_request *request,
                             struct pool_allocation *allocation, struct failure *failure)
{
    struct pool *pool = cache->arena->pool;
    unsigned size_class = get_request_class(pool, request);
    shrink_for_refills(cache->arena);
    if (size_class < BIN_COUNT && cache->has_bins && (allocation->block = take_from_thread_cache(cache, size_class)))
        return true;

    struct placement placement = choose_placement(cache, request, size_class);
    size_t fresh_bytes = 0;
    bool taken = pool->is_enabled && allocate_from_arena(&placement, allocation, &fresh_bytes);
    if (!taken && placement.arena == get_large_arena(pool) &&
        load_relaxed(&placement.arena->chunk_count) >= MAX_LARGE_HOST_CHUNKS) {
        placement.arena = cache->arena;
        taken = pool->is_enabled && allocate_from_arena(&placement, allocation, &fresh_bytes);
    }
    if (taken && fresh_bytes == 0)
        return true;
    size_t growth = taken ? fresh_bytes : placement.length;
    if (cache->has_bins)
        record_cache_growth(cache, growth);
    /* A recurring large size alternates with the memory that is idle now, so keep both. */
    if (placement.arena != get_large_arena(pool) || !find_returned_chunk(pool, placement.length))
        shrink_for_growth(placement.arena, growth);
    record_pool_growth(pool, fresh_bytes);
    return taken || grow_or_trim_pool(cache, &placement, request, allocation, failure);
}

/* A recurring key gets new memory, because otherwise recurring keys would keep overwriting each other's headers. */
static size_t get_retained_ready_bytes(const struct device_search *search)
{
    const struct pool *pool = search->placement.arena->pool;
    size_t cache_size = min_size(get_idle_limit(pool), DEVICE_BASE_CACHE_SIZE);
    if (search->is_recurring && !search->is_over_budget)
        return cache_size - min_size(cache_size, search->placement.length);
    if (search->request->is_reallocation || search->is_over_budget)
        return 0;
    return min_size(BASE_READY_DURING_GROWTH + get_pool_live_bytes(pool) / 16, MAX_READY_DURING_GROWTH);
}

static bool allocate_without_header(const struct device_search *search)
{
    size_t retained_bytes = get_retained_ready_bytes(search), fresh_bytes = 0;
    if (!search->placement.arena->pool->is_enabled)
        return false;
    while (!allocate_from_arena(&search->placement, search->allocation, &fresh_bytes))
        if (!evict_ready_block(search->placement.arena, retained_bytes))
            return false;
    return true;
}

/* A failed synchronization is not an error here, because a new chunk may still be available. */
static bool allocate_from_existing_memory(struct device_search *search)
{
    struct pool *pool = search->placement.arena->pool;
    void (*reclaim)(struct pool *, bool) = load_acquire(&pool->reclaim);
    struct failure ignored;
    bool awaits_header = search->has_pending && !search->is_over_budget && is_wait_due(search, WAIT_FOR_DEVICE);
    if (!awaits_header && allocate_without_header(search))
        return true;
    if (reclaim) {
        reclaim(pool, is_wait_due(search, WAIT_FOR_QUEUES));
        if (take_block_with_header(search))
            return true;
    }
    if (is_wait_due(search, WAIT_FOR_DEVICE) && synchronize_pool(pool, &ignored) && take_block_with_header(search))
        return true;
    return allocate_without_header(search);
}

/* Freeing device memory synchronizes implicitly, so it is allowed only where a synchronization is allowed. */
static bool can_free_to_device(const struct pool *pool, const struct pool_request *request)
{
    bool has_sync_failed = load_relaxed(&pool->bytes_at_sync_failure) > 0;
    return !pool->backend.ops.synchronize || (pool->needs_sync && !request->never_wait && !has_sync_failed);
}

static bool allocate_on_device(struct thread_cache *cache, const struct pool_request *request,
                               struct pool_allocation *allocation, struct failure *failure)
{
    struct pool *pool = cache->arena->pool;
    struct device_search search = {.placement.arena = cache->arena, .request = request, .allocation = allocation};
    if (take_block_with_header(&search))
        return true;
    search.placement = choose_placement(cache, request, get_request_class(pool, request));
    bool taken = allocate_from_existing_memory(&search);
    if (!taken && (search.is_over_budget = check_growth_budget(&search)))
        taken = allocate_from_existing_memory(&search);
    /* With pooling and synchronization both disabled, no other code path would return memory to the backend. */
    if (!allocation->has_valid_header &&
        (can_free_to_device(pool, request) || (!pool->is_enabled && !pool->needs_sync)))
        shrink_to_idle_limit(pool);
    if (taken)
        return true;
    if (can_free_to_device(pool, request) && !search.is_recurring)
        shrink_for_growth(search.placement.arena, SIZE_MAX);
    return grow_or_trim_pool(cache, &search.placement, request, allocation, failure);
}

bool allocate_from_pool(struct thread_cache *cache, const struct pool_request *request,
                        struct pool_allocation *allocation, struct failure *failure)
{
    *allocation = (struct pool_allocation){};
    return cache->arena->pool->is_host ? allocate_on_host(cache, request, allocation, failure)
                                       : allocate_on_device(cache, request, allocation, failure);
}

/* Discards mostly non-resident `pages` instead of writing them, and disables huge pages for their chunk. */
static void zero_dirty_pages(block_t block, struct extent pages)
{
    char *start = (char *)pages.start;
    if (get_block_pool(block)->is_debug || host_should_zero_by_memset(start, get_extent_length(pages))) {
        memset(start, 0, get_extent_length(pages));
        return;
    }
    struct chunk *chunk = get_block_chunk(block);
    if (atomic_exchange_explicit(&chunk->has_huge_pages, false, memory_order_relaxed))
        host_set_huge_pages(load_relaxed(&chunk->span->base), get_span_length(chunk->span), HUGE_PAGES_NONE);
    if (!host_discard(start, get_extent_length(pages)))
        memset(start, 0, get_extent_length(pages));
}

/* Skips clean pages, which are already zero. That leaves their first-touch NUMA placement to the program. */
bool zero_pool_block(const struct pool_allocation *allocation, size_t size, struct failure *failure)
{
    const struct pool *pool = get_block_pool(allocation->block);
    char *data = get_block_data(allocation->block);
    if (!pool->is_host)
        return size == 0 || backend_fill(&pool->backend, data, 0, size, failure);
    uintptr_t start = (uintptr_t)data, end = start + size;
    struct extent pages = {stow_align_up(start, pool->page_size), stow_align_down(end, pool->page_size)};
    if (pages.start >= pages.end) {
        memset(data, 0, size);
        return true;
    }
    memset(data, 0, pages.start - start);
    memset((char *)pages.end, 0, end - pages.end);
    if (allocation->is_partly_clean)
        pages = clip_extent(allocation->dirty, pages.start, pages.end);
    if (get_extent_length(pages) > 0)
        zero_dirty_pages(allocation->block, pages);
    return true;
}

void return_to_pool(struct thread_cache *cache, block_t block, uint64_t key)
{
    struct pool *pool = get_block_pool(block);
    const struct span *span = get_block_span(block);
    if (span->size_class == CLASS_SINGLE)
        record_single_release(pool, get_span_length(span));
    if (cache && cache->has_bins && span->bin < BIN_COUNT)
        return_to_thread_cache(cache, block);
    else
        add_released_block(block, key, pool->needs_sync);
    /* If freeing memory would synchronize the device, leave the shrinking to a later allocation. */
    if (!pool->backend.ops.synchronize)
        shrink_to_idle_limit(pool);
}

bool resize_pool_block(block_t block, const struct pool_request *request)
{
    const struct pool *pool = get_block_pool(block);
    unsigned size_class = get_request_class(pool, request);
    if (!pool->is_enabled || pool->is_debug || size_class != get_block_span(block)->size_class)
        return false;
    return size_class != CLASS_SINGLE ||
           (!pool->backend.ops.synchronize &&
            resize_single_block(block, get_request_footprint(pool, request), request->alignment));
}

void flush_exiting_thread_cache(struct thread_cache *cache)
{
    struct pool *pool = cache->arena->pool;
    if (!pool->is_host)
        return;
    flush_thread_cache(cache);
    shrink_to_idle_limit(pool);
}

void notify_pools_of_step(void)
{
    uint64_t step = advance_pool_step();
    struct pool *host = load_acquire(&system_pool);
    if (!host)
        return;
    shrink_to_idle_limit(host);
    /* Check only at steps that are powers of two: arrays are filled early, and each check costs system calls. */
    if ((step & (step - 1)) == 0)
        promote_filled_chunks(host);
}
