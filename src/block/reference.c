/* Reference counting: retaining and releasing blocks, and freeing a block after its last release. */
#include <stdlib.h>
#include <stowage/alloc.h>

#include "base/interceptor.h"
#include "block/fast_path.h"
#include "debug/debug.h"

/* Returns false with `found->state` 0 if the block was released, or nonzero if its reference count would overflow. */
ALWAYS_INLINE bool add_reference(struct found_block *found, struct location site)
{
    if (likely(try_retain_record(get_block_record(found->block), &found->state))) {
        if (are_guards_host_accessible(found->block))
            set_header_refs(found->data, get_ref_count(found->state));
        record_retain_site(found->block, site);
        return true;
    }
    if (found->state != 0)
        set_last_error(STOW_ERR_OVERFLOW, "the block at %p already has the maximum reference count",
                       (void *)found->data);
    return false;
}

static void *retain_block(const void *ptr, struct location site)
{
    struct found_block found;
    if (!ptr || find_block_by_start(ptr, "retain", site, &found) != STOW_OK)
        return NULL;
    if (add_reference(&found, site))
        return found.data;
    if (found.state == 0)
        report_invalid_pointer(ptr, "retain", site);
    return NULL;
}

void *stow_retain_at(const void *ptr, const char *file, int line)
{
    return retain_block(ptr, LOCATION(file, line));
}

void *(stow_retain)(const void *ptr)
{
    return retain_block(ptr, CALLER_LOCATION);
}

static int lookup_and_retain_block(const void *ptr, stow_record *out, struct location site)
{
    struct found_block found;
    while (find_live_block(ptr, &found) || (promote_tagged_block(ptr) && find_live_block(ptr, &found))) {
        if (add_reference(&found, site)) {
            if (out)
                describe_live_block(found.block, found.state, out);
            return 1;
        }
        if (found.state != 0)
            break;
    }
    return 0;
}

int stow_lookup_retain_at(const void *ptr, stow_record *out, const char *file, int line)
{
    return lookup_and_retain_block(ptr, out, LOCATION(file, line));
}

int(stow_lookup_retain)(const void *ptr, stow_record *out)
{
    return lookup_and_retain_block(ptr, out, CALLER_LOCATION);
}

/* Reuses RECORD_MAY_ENCLOSE, which the fast paths already reject, so unwatched blocks need no extra test. */
void watch_block_release(const void *data)
{
    struct found_block found;
    if (find_live_block(data, &found) && found.data == data)
        atomic_fetch_or_explicit(&get_block_record(found.block)->size_and_flags, RECORD_MAY_ENCLOSE,
                                 memory_order_release);
}

/* Call it with no lock held, after `block` has lost its last reference. */
COLD static void report_watched_block_release(block_t block, struct location site)
{
    if (!get_interceptor())
        return;
    stow_record description;
    struct allocation_group *retained_group = describe_and_retain_claimed(block, &description);
    get_interceptor()->on_release(&description, &site);
    release_allocation_group(retained_group);
}

enum drop_result {
    DROP_STILL_REFERENCED,
    DROP_WAS_LAST,
    DROP_ALREADY_RELEASED,
    DROP_OWNED_BY_NESTED_RANGE /* The only remaining reference belongs to a nested adopted range. */
};

ALWAYS_INLINE enum drop_result decrement_reference_count(const struct found_block *found)
{
    struct record *record = get_block_record(found->block);
    for (uint64_t state = found->state; is_same_live_block(state, found->state);) {
        if (unlikely(get_ref_count(state) == 1 && has_enclose_flag(record) && has_adopted_subrange(found->block)))
            return DROP_OWNED_BY_NESTED_RANGE;
        /* Update the header first: after the decrement, another thread may free and reuse the memory. */
        if (get_ref_count(state) > 1 && are_guards_host_accessible(found->block))
            set_header_refs(found->data, get_ref_count(state) - 1);
        if (compare_exchange_acq_rel(&record->state, &state, state - 1))
            return get_ref_count(state) == 1 ? DROP_WAS_LAST : DROP_STILL_REFERENCED;
    }
    return DROP_ALREADY_RELEASED;
}

static void uncharge_block(block_t block)
{
    commit_charge(get_thread_heap(), &(struct charge){.before = describe_counted_block(block)});
}

static void remove_block_from_group(block_t block)
{
    const struct record *record = get_block_record(block);
    record_group_release(load_relaxed(&record->group), get_thread_heap(), get_record_size(record));
}

/* Destroys `block`, then runs its deleter. Returns its enclosing block or 0; the caller must drop that reference. */
static block_t run_adopted_block_deleter(block_t block)
{
    struct span *span = get_block_span(block);
    void (*deleter)(void *, void *) = span->adopted.deleter;
    void *data = get_block_data(block), *context = span->adopted.context;
    block_t enclosing_block = span->adopted.enclosing_block;
    destroy_span(span);
    if (deleter)
        deleter(data, context);
    if (enclosing_block)
        mark_unordered_release(enclosing_block);
    return enclosing_block;
}

/* Returns the result of run_adopted_block_deleter(), or 0 if a queue defers that call. */
static block_t dispose_adopted_block(block_t block)
{
    delete_ref_sites(block);
    remove_block_from_group(block);
    /* Unregister before the deleter runs, because the allocator may immediately give the address to another thread. */
    unregister_span(get_block_span(block));
    return try_defer_to_queue(block) ? 0 : run_adopted_block_deleter(block);
}

static stow_status dispose_pooled_block(block_t block, struct location site)
{
    if (unlikely(get_block_pool(block)->is_debug))
        return free_debug_block(block, site);
    const struct record *record = get_block_record(block);
    const struct allocation_group *group = load_relaxed(&record->group);
    struct thread_cache *cache = get_thread_cache(get_thread_heap(), get_record_space(record));
    uint64_t key = 0;
    if (get_block_pool(block)->is_keyed && !(load_relaxed(&record->size_and_flags) & RECORD_STALE_HEADER))
        key = compute_header_key(group, get_record_size(record), get_record_alignment(record));
    backend_annotate(&get_block_pool(block)->backend, get_block_data(block), get_record_size(record), NULL);
    remove_block_from_group(block);
    if (!try_defer_to_queue(block))
        return_to_pool(cache, block, key);
    return STOW_OK;
}

/* The memory of `block` is never reused, because the code that overflowed it may write to it again. */
COLD static stow_status free_corrupt_block(block_t block, const struct guard_inspection *inspection,
                                           struct location site)
{
    stow_record description;
    struct allocation_group *retained_group = describe_and_retain_claimed(block, &description);
    notify_checker_of_release(block);
    delete_ref_sites(block);
    uncharge_block(block);
    remove_block_from_group(block);
    stow_status status = raise_guard_corruption(inspection, &description, "release", site);
    release_allocation_group(retained_group);
    return status;
}

static stow_status free_pooled_block(block_t block, struct location site)
{
    struct guard_inspection inspection;
    struct failure failure;
    if (should_check_guards(block) && inspect_guards(block, &inspection, &failure) && inspection.is_corrupt)
        return free_corrupt_block(block, &inspection, site);
    uncharge_block(block);
    return dispose_pooled_block(block, site);
}

static bool drop_enclosing_reference(block_t enclosing_block, struct location site)
{
    if (enclosing_block)
        record_release_site(enclosing_block, site);
    return enclosing_block && decrement_reference_count(&(struct found_block){
                                  .block = enclosing_block,
                                  .state = load_acquire(&get_block_record(enclosing_block)->state),
                                  .data = get_block_data(enclosing_block)}) == DROP_WAS_LAST;
}

/* Frees the claimed `block`. It loops instead of recursing, because adopted ranges can nest to any depth. */
NOINLINE static stow_status free_block(block_t block, struct location site)
{
    if (unlikely(has_enclose_flag(get_block_record(block))))
        report_watched_block_release(block, site);
    while (is_block_adopted(block)) {
        uncharge_block(block);
        block = dispose_adopted_block(block);
        if (!drop_enclosing_reference(block, site))
            return STOW_OK;
    }
    return free_pooled_block(block, site);
}

void dispose_block(block_t block, struct location site)
{
    if (unlikely(has_enclose_flag(get_block_record(block))))
        report_watched_block_release(block, site);
    if (!is_block_adopted(block)) {
        dispose_pooled_block(block, site);
        return;
    }
    block_t enclosing_block = dispose_adopted_block(block);
    if (drop_enclosing_reference(enclosing_block, site))
        free_block(enclosing_block, site);
}

void delete_adopted_block(block_t block, struct location site)
{
    block_t enclosing_block = run_adopted_block_deleter(block);
    if (drop_enclosing_reference(enclosing_block, site))
        free_block(enclosing_block, site);
}

stow_status drop_block_reference(const struct found_block *found, struct location site)
{
    enum drop_result result = decrement_reference_count(found);
    if (result == DROP_ALREADY_RELEASED)
        return report_invalid_pointer(found->data, "release", site);
    if (result == DROP_OWNED_BY_NESTED_RANGE)
        return report_released_enclosing_block(found, "release", site);
    return result == DROP_WAS_LAST ? free_block(found->block, site) : STOW_OK;
}

/*
 * Releases the last reference to an intact host block that the fast path rejected: another thread allocated it, its bin
 * is full, or the thread counter's slack is exhausted. Returns false, with no effect, for any other block.
 */
ALWAYS_INLINE bool try_release_to_host_pool(const struct found_block *found)
{
    struct thread_heap *heap = current_heap;
    struct record *record = get_block_record(found->block);
    unsigned bin = get_block_span(found->block)->bin;
    uint64_t state = found->state;
    if (get_ref_count(state) != 1 || has_enclose_flag(record) || !heap || get_block_pool(found->block) != &host_pool ||
        !heap->host_cache.has_bins || is_block_adopted(found->block) || is_block_queued(found->block))
        return false;
    struct allocation_group *group = load_relaxed(&record->group);
    if (!are_host_guards_intact(found->data, load_relaxed(&group->label), found->size) ||
        !compare_exchange_acq_rel(&record->state, &state, state - 1))
        return false;

    struct thread_counter *thread_counter = find_thread_counter(heap, load_relaxed(&group->space));
    if (!thread_counter || !try_charge_thread(thread_counter, -(int64_t)found->size, -1))
        uncharge_block(found->block);
    record_group_release(group, heap, found->size);
    if (has_bin_capacity(&heap->host_cache, bin))
        push_cached_block(&heap->host_cache, bin, (struct cached_block){found->data, record});
    else
        return_to_pool(&heap->host_cache, found->block, 0);
    return true;
}

NOINLINE static stow_status release_slow_path(const void *ptr, struct location site)
{
    struct found_block found;
    if (!ptr)
        return STOW_OK;
    stow_status status = find_block_by_start(ptr, "release", site, &found);
    if (status != STOW_OK || try_release_to_host_pool(&found))
        return status;
    record_release_site(found.block, site);
    mark_unordered_release(found.block);
    return drop_block_reference(&found, site);
}

/* The fast path: releases the last reference to an intact small host block that this thread allocated. */
ALWAYS_INLINE bool try_release_to_cache(const void *ptr)
{
    /* Overlap the cache miss on the header with the lookup of the record. */
    __builtin_prefetch((const void *)((uintptr_t)ptr - sizeof(stow_header)));
    struct thread_heap *heap = current_heap;
    struct thread_owned_block owned;
    if (!find_thread_owned_block(heap, ptr, &owned))
        return false;
    size_t size = unpack_size(owned.size_and_flags);
    /* The host space has no ancestors, so skip the loops over their counters. */
    if (likely(owned.group->counter == &heap->host_counter)) {
        if (!can_decrease_counter(&heap->host_counter, (int64_t)size) || !claim_block_if_intact(&owned, ptr))
            return false;
        decrease_counter(&heap->host_counter, (int64_t)size, 1);
    } else {
        if (!can_decrease_counters(owned.group->counter, (int64_t)size) || !claim_block_if_intact(&owned, ptr))
            return false;
        decrease_counters(owned.group->counter, (int64_t)size, 1);
    }
    add_to_totals(&owned.group->released, size);
    push_cached_block(&heap->host_cache, owned.size_class, (struct cached_block){(char *)ptr, owned.record});
    return true;
}

stow_status release_block(const void *ptr, struct location site)
{
    return likely(try_release_to_cache(ptr)) ? STOW_OK : release_slow_path(ptr, site);
}

stow_status stow_release_at(const void *ptr, const char *file, int line)
{
    return likely(try_release_to_cache(ptr)) ? STOW_OK : release_slow_path(ptr, LOCATION(file, line));
}

stow_status(stow_release)(const void *ptr)
{
    return likely(try_release_to_cache(ptr)) ? STOW_OK : release_slow_path(ptr, CALLER_LOCATION);
}

static void release_or_free_pointer(void *ptr, struct location site)
{
    if (likely(try_release_to_cache(ptr)))
        return;
    struct found_block found;
    if (find_live_block(ptr, &found) || find_innermost_span(ptr))
        release_slow_path(ptr, site);
    else
        free(ptr);
}

void stow_free_at(void *ptr, const char *file, int line)
{
    release_or_free_pointer(ptr, LOCATION(file, line));
}

void(stow_free)(void *ptr)
{
    release_or_free_pointer(ptr, CALLER_LOCATION);
}
