/* Allocation: the steps of the slow path, then the fast path for small host blocks, then the public functions. */
#include <stdckdint.h>
#include <stowage/alloc.h>

#include "block/fast_path.h"
#include "debug/debug.h"

static constexpr size_t MAX_BLOCK_ALIGNMENT = 2 * MIB;

static bool validate_allocation_request(const struct allocation_request *request, struct failure *failure)
{
    if (!request->space)
        return set_failure(failure, STOW_ERR_INVALID, "the space is NULL");
    if (request->size > SIZE_MAX - 2 * MAX_BLOCK_ALIGNMENT)
        return set_failure(failure, STOW_ERR_OVERFLOW, "the size plus its header overflows size_t; it may be negative");
    if (request->size > MAX_BLOCK_SIZE)
        return set_failure(failure, STOW_ERR_NOMEM, "the size exceeds the maximum of 128 TiB");
    return true;
}

static bool find_group_for_request(struct pending_allocation *pending)
{
    const struct allocation_request *request = pending->request;
    struct thread_heap *heap = pending->heap = get_thread_heap();
    if (!heap)
        return false;
    if (likely(!request->is_kept))
        pending->group = get_allocation_group(heap, request->space, request->label, request->site);
    else
        pending->group =
            get_group_with_stack(heap, (struct group_key){request->space, request->label, intern_site(request->site),
                                                          heap->region, heap->region_hash, true});
    return pending->group != NULL;
}

/* Called after a metadata allocation fails, because freeing the host pool's idle memory may let a retry succeed. */
COLD static bool trim_host_pool(struct pending_allocation *pending)
{
    return trim_pool(&host_pool, get_thread_cache(pending->heap, &host_space), &pending->failure);
}

void init_pending_allocation(struct pending_allocation *pending, const struct allocation_request *request)
{
    pending->request = request;
    pending->group = NULL;
    pending->limiting_space = NULL;
    pending->record_flags = 0;
    pending->memory.block = 0;
    pending->charge = (struct charge){request->replaced_block, {request->space, request->size, NULL}, 0};
}

bool find_pending_allocation_group(struct pending_allocation *pending)
{
    const struct allocation_request *request = pending->request;
    if (!validate_allocation_request(request, &pending->failure))
        return false;
    if (!find_group_for_request(pending) && !(trim_host_pool(pending) && find_group_for_request(pending)))
        return set_metadata_failure(&pending->failure);
    /* A space operation may allocate recursively, and must not sweep this group, which has no block yet. */
    pending->group->pending_uses++;

    size_t alignment = max_size(request->alignment, request->space->alignment);
    pending->pool_request = (struct pool_request){.size = request->size,
                                                  .alignment = alignment,
                                                  .key = compute_header_key(pending->group, request->size, alignment),
                                                  .is_reallocation = request->replaced_block.space != NULL,
                                                  .is_size_varying = has_other_sizes(pending->group, request->size)};
    return true;
}

bool charge_pending_allocation(struct pending_allocation *pending, const stow_space *enclosing)
{
    pending->charge.after.enclosing = enclosing;
    pending->limiting_space = reserve_charge(pending->heap, &pending->charge);
    if (!pending->limiting_space)
        return true;
    pending->charge.reserved_mask = 0;
    return set_failure(&pending->failure, STOW_ERR_NOMEM, "over the limit");
}

bool take_pending_allocation_block(struct pending_allocation *pending)
{
    const stow_space *space = pending->request->space;
    if (!ensure_space_open(space, &pending->failure))
        return false;
    struct thread_cache *cache = get_thread_cache(pending->heap, space);
    if (!cache && !(trim_host_pool(pending) && (cache = get_thread_cache(pending->heap, space))))
        return set_metadata_failure(&pending->failure);
    if (!backend_is_available(&space->pool->backend, &pending->failure))
        return false;
    if (unlikely(space->pool->is_debug))
        return allocate_debug_block(&(struct debug_request){space->pool, &pending->pool_request,
                                                            load_relaxed(&pending->group->label),
                                                            pending->pool_request.needs_zeroing},
                                    cache, &pending->memory, &pending->failure);
    if (!allocate_from_pool(cache, &pending->pool_request, &pending->memory, &pending->failure))
        return false;
    return pending->memory.has_valid_header || write_guards(pending->memory.block, load_relaxed(&pending->group->label),
                                                            pending->pool_request.size, &pending->failure);
}

void *publish_pending_allocation(struct pending_allocation *pending, block_t block)
{
    void *data = get_block_data(block);
    if (!is_block_adopted(block))
        backend_annotate(&get_block_pool(block)->backend, data, pending->pool_request.size,
                         load_relaxed(&pending->group->label));
    commit_charge(pending->heap, &pending->charge);
    add_to_totals(&pending->group->allocated, pending->pool_request.size);
    pending->group->pending_uses--;
    publish_record(get_block_record(block), pending->group, allocate_block_id(pending->heap),
                   pack_size_and_alignment(pending->pool_request.size, pending->pool_request.alignment) |
                       pending->record_flags);
    if (unlikely(get_block_pool(block)->is_debug))
        check_break_id(block);
    return data;
}

void cancel_pending_allocation(struct pending_allocation *pending)
{
    cancel_charge(&pending->charge);
    if (pending->memory.block && get_block_pool(pending->memory.block)->is_debug)
        abandon_debug_block(pending->memory.block, pending->pool_request.size);
    else if (pending->memory.block)
        return_to_pool(NULL, pending->memory.block, 0);
    if (pending->group)
        pending->group->pending_uses--;
}

COLD stow_status report_pending_allocation_failure(const struct pending_allocation *pending)
{
    const struct allocation_request *request = pending->request;
    char buffer[LABEL_CAPACITY], site[SITE_CAPACITY];
    format_location(request->site, site);
    const char *label = request->label ? truncate_with_ellipsis(request->label, buffer, sizeof buffer) : site;
    if (pending->failure.status != STOW_ERR_NOMEM)
        return set_last_error(pending->failure.status, "%s of %zu bytes for \"%.200s\" in %s at %.200s failed: %s",
                              request->action, request->size, label, request->space ? request->space->name : "no space",
                              site, pending->failure.cause);
    return raise_event(&(struct event){.kind = pending->limiting_space ? FAULT_LIMIT : FAULT_OUT_OF_MEMORY,
                                       .action = request->action,
                                       .site = request->site,
                                       .size = request->size,
                                       .label = label,
                                       .cause = pending->failure.cause,
                                       .space = request->space,
                                       .limited_space = pending->limiting_space});
}

void *allocate_block(const struct allocation_request *request, bool needs_zeroing)
{
    struct pending_allocation pending;
    bool has_begun = begin_pending_allocation(&pending, request);
    pending.pool_request.needs_zeroing = needs_zeroing;
    if (likely(has_begun && take_pending_allocation_block(&pending) &&
               (!needs_zeroing || zero_pool_block(&pending.memory, request->size, &pending.failure))))
        return publish_pending_allocation(&pending, pending.memory.block);
    cancel_pending_allocation(&pending);
    report_pending_allocation_failure(&pending);
    return NULL;
}

NOINLINE static void *allocate_slow_path(stow_space *space, const char *label, size_t alignment, size_t size,
                                         struct location site, bool needs_zeroing)
{
    return allocate_block(
        &(struct allocation_request){
            .action = "allocation", .space = space, .label = label, .site = site, .size = size, .alignment = alignment},
        needs_zeroing);
}

/* Allocates from the cache when the thread counter's slack is exhausted, by charging the space's shared counter. */
NOINLINE static void *charge_and_take_cached_block(struct thread_heap *heap, struct allocation_group *group,
                                                   size_t size)
{
    unsigned size_class;
    struct cached_block block;
    struct charge charge = {.after = {load_relaxed(&group->space), size, NULL}};
    if (reserve_charge(heap, &charge))
        return NULL;
    if (!take_cached_host_block(heap, size, &size_class, &block)) {
        cancel_charge(&charge);
        return NULL;
    }
    void *data = publish_cached_host_block(heap, group, block, size);
    commit_charge(heap, &charge);
    return data;
}

/*
 * Returns a cached block for `group`, which must be in the host space or a child of it; else NULL. `group` may be NULL.
 */
ALWAYS_INLINE void *try_allocate_from_cache(struct thread_heap *heap, struct allocation_group *group, size_t size)
{
    unsigned size_class;
    struct cached_block block;
    if (!group || !group->fast_owner || !take_cached_host_block(heap, size, &size_class, &block))
        return NULL;
    bool is_counted = likely(group->counter == &heap->host_counter)
                          ? try_increase_counter(&heap->host_counter, (int64_t)size, 1)
                          : try_increase_counters(group->counter, (int64_t)size, 1);
    if (likely(is_counted))
        return publish_cached_host_block(heap, group, block, size);
    undo_cache_pop(&heap->host_cache, size_class);
    return charge_and_take_cached_block(heap, group, size);
}

NOINLINE static void *allocate_by_label_string(stow_space *space, const char *label, size_t size, struct location site)
{
    struct thread_heap *heap = current_heap;
    void *data =
        heap && space ? try_allocate_from_cache(heap, find_and_cache_group(heap, space, label, site), size) : NULL;
    return data ? data : allocate_slow_path(space, label, 1, size, site, false);
}

/* Continues an allocation whose label and file have the addresses cached in `group`. Their contents may differ. */
NOINLINE static void *retry_allocation_in_group(struct thread_heap *heap, struct allocation_group *group, size_t size)
{
    bool is_unchanged = are_cached_strings_unchanged(group);
    void *data = is_unchanged ? try_allocate_from_cache(heap, group, size) : NULL;
    if (likely(data))
        return data;
    stow_space *space = load_relaxed(&group->space);
    struct location site = {group->cached_location, group->line};
    return is_unchanged ? allocate_slow_path(space, group->cached_label, 1, size, site, false)
                        : allocate_by_label_string(space, group->cached_label, size, site);
}

/* The fast path for a child of the host space. It also updates the counters of every ancestor. */
NOINLINE static void *allocate_in_child_space(struct thread_heap *heap, struct allocation_group *group, size_t size)
{
    unsigned size_class;
    struct cached_block block;
    if (likely(group->fast_owner && take_cached_host_block(heap, size, &size_class, &block))) {
        if (likely(try_increase_counters(group->counter, (int64_t)size, 1)))
            return publish_cached_host_block(heap, group, block, size);
        undo_cache_pop(&heap->host_cache, size_class);
    }
    return retry_allocation_in_group(heap, group, size);
}

/* The fast path: the label and file are immutable, and the block comes from the thread's cache of the host space. */
ALWAYS_INLINE void *allocate_in_cached_group(struct thread_heap *heap, struct allocation_group *group, size_t size)
{
    unsigned size_class;
    struct cached_block block;
    if (unlikely(group->mutable_strings))
        return retry_allocation_in_group(heap, group, size);
    if (unlikely(group->counter != &heap->host_counter))
        return allocate_in_child_space(heap, group, size);
    if (likely(take_cached_host_block(heap, size, &size_class, &block))) {
        if (likely(try_increase_counter(&heap->host_counter, (int64_t)size, 1)))
            return publish_cached_host_block(heap, group, block, size);
        undo_cache_pop(&heap->host_cache, size_class);
    }
    return retry_allocation_in_group(heap, group, size);
}

NOINLINE static void *allocate_at_site(stow_space *space, const char *label, size_t size, struct location site)
{
    struct thread_heap *heap = current_heap;
    struct allocation_group *group = likely(heap) ? find_cached_group(heap, space, label, site) : NULL;
    return likely(group) ? allocate_in_cached_group(heap, group, size)
                         : allocate_by_label_string(space, label, size, site);
}

void *stow_alloc_at(stow_space *space, const char *label, size_t size, const char *file, int line)
{
    /* A NULL `file` or negative `line` never matches a cached group, so LOCATION() is needed only after a miss. */
    struct thread_heap *heap = current_heap;
    struct allocation_group *group =
        likely(heap) ? find_cached_group(heap, space, label, (struct location){file, line}) : NULL;
    return likely(group) ? allocate_in_cached_group(heap, group, size)
                         : allocate_at_site(space, label, size, LOCATION(file, line));
}

void *(stow_alloc)(stow_space * space, const char *label, size_t size)
{
    return allocate_at_site(space, label, size, CALLER_LOCATION);
}

static bool compute_array_size(const char *label, size_t count, size_t size, size_t *product)
{
    if (likely(!ckd_mul(product, count, size)))
        return true;
    set_last_error(STOW_ERR_OVERFLOW, "allocation of %zu elements of %zu bytes for \"%.200s\" overflows", count, size,
                   label ? label : "");
    return false;
}

static void *allocate_zeroed_array(stow_space *space, const char *label, size_t count, size_t size,
                                   struct location site)
{
    if (!compute_array_size(label, count, size, &size))
        return NULL;
    struct thread_heap *heap = current_heap;
    void *data =
        heap && space ? try_allocate_from_cache(heap, get_allocation_group(heap, space, label, site), size) : NULL;
    return data ? memset(data, 0, size) : allocate_slow_path(space, label, 1, size, site, true);
}

void *stow_calloc_at(stow_space *space, const char *label, size_t count, size_t size, const char *file, int line)
{
    return allocate_zeroed_array(space, label, count, size, LOCATION(file, line));
}

void *(stow_calloc)(stow_space * space, const char *label, size_t count, size_t size)
{
    return allocate_zeroed_array(space, label, count, size, CALLER_LOCATION);
}

static void *allocate_array(stow_space *space, const char *label, size_t alignment, size_t count, size_t size,
                            struct location site)
{
    if (unlikely(alignment - 1 >= MAX_BLOCK_ALIGNMENT || (alignment & (alignment - 1)) != 0)) {
        set_last_error(STOW_ERR_INVALID, "alignment %zu for \"%.200s\" is not a power of two up to 2 MiB", alignment,
                       label ? label : "");
        return NULL;
    }
    if (!compute_array_size(label, count, size, &size))
        return NULL;
    if (likely(alignment <= HOST_ALIGNMENT))
        return allocate_at_site(space, label, size, site);
    return allocate_slow_path(space, label, alignment, size, site, false);
}

void *stow_array_alloc_at(stow_space *space, const char *label, size_t alignment, size_t count, size_t size,
                          const char *file, int line)
{
    return allocate_array(space, label, alignment, count, size, LOCATION(file, line));
}

void *(stow_array_alloc)(stow_space * space, const char *label, size_t alignment, size_t count, size_t size)
{
    return allocate_array(space, label, alignment, count, size, CALLER_LOCATION);
}

void *stow_aligned_alloc_at(stow_space *space, const char *label, size_t alignment, size_t size, const char *file,
                            int line)
{
    return allocate_array(space, label, alignment, 1, size, LOCATION(file, line));
}

void *(stow_aligned_alloc)(stow_space * space, const char *label, size_t alignment, size_t size)
{
    return allocate_array(space, label, alignment, 1, size, CALLER_LOCATION);
}
