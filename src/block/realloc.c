/* Reallocation: in place if the block has one reference and the pool allows it, otherwise by copying. */
#include <sched.h>
#include <stowage/alloc.h>

#include "block/fast_path.h"
#include "debug/debug.h"

static constexpr char REALLOCATION_ACTION[] = "reallocation";
static constexpr uint64_t CHECK_TIMEOUT_MICROSECONDS = 1000000;
static constexpr size_t MAX_STAGING_BUFFER_SIZE = 4 * MIB;

/* Copies through a host buffer of bounded size, from the last byte if `dst` overlaps the end of `src`. */
static bool copy_through_host_buffer(const struct backend *to, char *dst, const struct backend *from, const char *src,
                                     size_t size, struct failure *failure)
{
    size_t capacity = min_size(size, MAX_STAGING_BUFFER_SIZE);
    char *buffer = allocate_metadata(capacity);
    bool is_backward = (uintptr_t)dst - (uintptr_t)src < size;
    bool succeeded = buffer || set_failure(failure, STOW_ERR_NOMEM, "cannot allocate a host staging buffer");
    for (size_t copied_size = 0, batch_size; succeeded && copied_size < size; copied_size += batch_size) {
        batch_size = min_size(capacity, size - copied_size);
        size_t offset = is_backward ? size - copied_size - batch_size : copied_size;
        succeeded = backend_copy(from, buffer, src + offset, batch_size, STOW_FROM_SPACE, failure) &&
                    backend_copy(to, dst + offset, buffer, batch_size, STOW_TO_SPACE, failure);
    }
    free_metadata(buffer, capacity);
    return succeeded;
}

bool copy_between_pools(const struct pool *to, void *dst, const struct pool *from, const void *src, size_t size,
                        struct failure *failure)
{
    const struct backend *target = &to->backend, *source = &from->backend;
    if (size == 0)
        return true;
    if (!backend_is_available(target, failure) || !backend_is_available(source, failure))
        return false;
    bool is_overlapping = is_range_overlapping(dst, size, src, size);
    if (to == from && !(target->ops.copy && is_overlapping))
        return backend_copy(target, dst, src, size, STOW_WITHIN_SPACE, failure);
    if (!is_overlapping && backend_can_access(target, source))
        return backend_check_status(target, target->ops.copy_from_peer(target->self, dst, source->self, src, size),
                                    "copy_from_peer", failure);
    /* Use a backend's `copy` even if its memory is host-accessible, because only that is ordered after device work. */
    if (target->ops.copy && source->ops.copy)
        return copy_through_host_buffer(target, dst, source, src, size, failure);
    if (target->ops.copy)
        return backend_copy(target, dst, src, size, STOW_TO_SPACE, failure);
    return backend_copy(source, dst, src, size, STOW_FROM_SPACE, failure);
}

static stow_status verify_old_block(const struct found_block *old, struct location site)
{
    struct record *record = get_block_record(old->block);
    if (!should_check_guards(old->block))
        return STOW_OK;
    begin_record_update(record);
    stow_status status = verify_block_during_update(old, REALLOCATION_ACTION, site);
    if (status == STOW_OK)
        end_record_update(record);
    return status;
}

/* Claims `old` if the caller holds its only reference, so that no lookup can retain it during the reallocation. */
static bool claim_block_if_sole_owner(struct found_block *old)
{
    struct record *record = get_block_record(old->block);
    const struct check_reference_counters *counters = get_check_reference_counters(old->block);
    uint64_t sole_owner_state = old->state - get_ref_count(old->state) + 1;
    /* Wait for check_pool_blocks() to drop its reference. Time out, because this call may be nested in that check. */
    for (uint64_t deadline = 0;; sched_yield()) {
        uint64_t state = sole_owner_state, released_count = load_acquire(&counters->released_count);
        if (compare_exchange_acq_rel(&record->state, &state, sole_owner_state - 1)) {
            old->state = sole_owner_state;
            return true;
        }
        if (load_acquire(&counters->acquired_count) == released_count)
            return false;
        if (deadline == 0)
            deadline = get_monotonic_time_us() + CHECK_TIMEOUT_MICROSECONDS;
        else if (get_monotonic_time_us() > deadline)
            return false;
    }
}

/* Never resizes a device block, because a kernel may still be using the bytes that the new guard would overwrite. */
static bool resize_in_place(struct pending_allocation *pending, block_t block)
{
    const struct pool *pool = get_block_pool(block);
    return pool == pending->request->space->pool && are_guards_host_accessible(block) && !pool->needs_sync &&
           !is_block_queued(block) && !pool->backend.ops.annotate && resize_pool_block(block, &pending->pool_request);
}

static void *publish_resized_block(struct pending_allocation *pending, block_t block)
{
    const struct record *record = get_block_record(block);
    write_guards(block, load_relaxed(&pending->group->label), pending->pool_request.size, &pending->failure);
    record_group_release(load_relaxed(&record->group), pending->heap, get_record_size(record));
    return publish_pending_allocation(pending, block);
}

static bool copy_to_new_block(struct pending_allocation *pending, const struct found_block *old)
{
    return take_pending_allocation_block(pending) &&
           copy_between_pools(pending->request->space->pool, get_block_data(pending->memory.block),
                              get_block_pool(old->block), old->data, min_size(old->size, pending->pool_request.size),
                              &pending->failure);
}

static void *replace_block(const struct allocation_request *request, const struct found_block *old, bool is_sole_owner)
{
    struct pending_allocation pending;
    bool has_begun = begin_pending_allocation(&pending, request);
    if (has_begun && is_sole_owner && resize_in_place(&pending, old->block))
        return publish_resized_block(&pending, old->block);
    if (!has_begun || !copy_to_new_block(&pending, old)) {
        cancel_pending_allocation(&pending);
        if (is_sole_owner)
            store_release(&get_block_record(old->block)->state, old->state);
        report_pending_allocation_failure(&pending);
        return NULL;
    }
    void *data = publish_pending_allocation(&pending, pending.memory.block);
    mark_unordered_release(old->block);
    if (is_sole_owner) {
        dispose_block(old->block, request->site);
    } else {
        record_release_site(old->block, request->site);
        drop_block_reference(old, request->site);
    }
    return data;
}

/* A NULL `space` or `label` keeps that of the old block. */
NOINLINE static void *reallocate_slow_path(stow_space *space, const char *label, void *ptr, size_t size,
                                           struct location site)
{
    struct found_block old;
    if (find_block_by_start(ptr, REALLOCATION_ACTION, site, &old) != STOW_OK || verify_old_block(&old, site) != STOW_OK)
        return NULL;
    const struct record *record = get_block_record(old.block);
    if (get_ref_count(old.state) == 1 && has_adopted_subrange(old.block)) {
        report_released_enclosing_block(&old, REALLOCATION_ACTION, site);
        return NULL;
    }
    bool is_sole_owner = claim_block_if_sole_owner(&old);

    /* Retain the group of a shared block, because another owner could relabel it and so free its label. */
    stow_record old_record;
    struct allocation_group *retained_group =
        is_sole_owner ? NULL : describe_and_retain_live(old.block, old.state, &old_record);
    if (is_sole_owner) {
        read_record(old.block, old.state, load_relaxed(&record->group), &old_record);
    } else if (!retained_group) {
        report_invalid_pointer(ptr, REALLOCATION_ACTION, site);
        return NULL;
    }
    void *data = replace_block(
        &(struct allocation_request){
            .action = REALLOCATION_ACTION,
            .space = space ? space : old_record.space,
            .label = label ? label : get_inherited_label(old_record.label, get_record_site(&old_record)),
            .site = site,
            .size = size,
            .alignment = get_record_alignment(record),
            .is_kept = old_record.flags & STOW_RECORD_KEPT,
            .replaced_block = is_sole_owner ? describe_counted_block(old.block) : (struct counted_block){}},
        &old, is_sole_owner);
    release_allocation_group(retained_group);
    return data;
}

/* Returns the group for the resized block, or NULL. A repeated call from one `site` keeps `old_group`. */
ALWAYS_INLINE struct allocation_group *find_reallocation_group(struct thread_heap *heap,
                                                               struct allocation_group *old_group, const char *label,
                                                               struct location site)
{
    bool is_same_group = !label && old_group->cached_location == site.pointer && old_group->line == site.line &&
                         old_group->region_hash == heap->region_hash && !(old_group->mutable_strings & MUTABLE_FILE);
    if (likely(is_same_group))
        return old_group;
    if (load_relaxed(&old_group->kept))
        return NULL;
    if (!label)
        label = get_inherited_label(load_relaxed(&old_group->label), load_relaxed(&old_group->site));
    return get_allocation_group(heap, load_relaxed(&old_group->space), label, site);
}

/* The fast path: resizes in place within a size class, or moves to a cached block. Returns NULL otherwise. */
ALWAYS_INLINE void *reallocate_from_cache(const stow_space *space, const char *label, void *ptr, size_t size,
                                          struct location site)
{
    struct thread_heap *heap = current_heap;
    struct thread_owned_block old;
    if (!find_thread_owned_block(heap, ptr, &old) || size > SLAB_MAX_FOOTPRINT - HOST_BLOCK_OVERHEAD ||
        (size_t)1 << (old.size_and_flags & RECORD_ALIGNMENT_MASK) != HOST_ALIGNMENT ||
        (space && space != load_relaxed(&old.group->space)))
        return NULL;
    struct allocation_group *group = find_reallocation_group(heap, old.group, label, site);
    unsigned size_class = get_size_class(size + HOST_BLOCK_OVERHEAD);
    bool in_place = size_class == old.size_class;
    struct cached_block block = {};
    if (!group || !group->fast_owner ||
        !(in_place ? has_available_id(heap) : take_cached_host_block(heap, size, &size_class, &block)))
        return NULL;
    size_t old_size = unpack_size(old.size_and_flags);
    bool is_claimed = claim_block_if_intact(&old, ptr);
    if (!is_claimed || !try_charge_thread(group->counter, (int64_t)size - (int64_t)old_size, 0)) {
        if (is_claimed)
            store_release(&old.record->state, old.state);
        if (!in_place)
            undo_cache_pop(&heap->host_cache, size_class);
        return NULL;
    }
    add_to_totals(&old.group->released, old_size);
    if (in_place) {
        publish_host_block(heap, group, old.record, ptr, size);
        return ptr;
    }
    void *data = memcpy(publish_cached_host_block(heap, group, block, size), ptr, min_size(size, old_size));
    push_cached_block(&heap->host_cache, old.size_class, (struct cached_block){ptr, old.record});
    return data;
}

void *reallocate_block(stow_space *space, const char *label, void *ptr, size_t size, struct location site)
{
    begin_block_move();
    void *data = reallocate_from_cache(space, label, ptr, size, site);
    if (unlikely(!data))
        data = reallocate_slow_path(space, label, ptr, size, site);
    end_block_move();
    return data;
}

void *stow_realloc_at(void *ptr, size_t size, const char *file, int line)
{
    return reallocate_block(NULL, NULL, ptr, size, LOCATION(file, line));
}

void *(stow_realloc)(void *ptr, size_t size)
{
    return reallocate_block(NULL, NULL, ptr, size, CALLER_LOCATION);
}

static void *reallocate_in_space(stow_space *space, const char *label, void *ptr, size_t size, struct location site)
{
    if (space && ptr)
        return reallocate_block(space, label, ptr, size, site);
    return allocate_block(
        &(struct allocation_request){
            .action = REALLOCATION_ACTION, .space = space, .label = label, .site = site, .size = size},
        false);
}

void *stow_realloc_in_at(stow_space *space, const char *label, void *ptr, size_t size, const char *file, int line)
{
    return reallocate_in_space(space, label, ptr, size, LOCATION(file, line));
}

void *(stow_realloc_in)(stow_space * space, const char *label, void *ptr, size_t size)
{
    return reallocate_in_space(space, label, ptr, size, CALLER_LOCATION);
}
