/*
 * The steps shared by the fast paths of allocation, release and reallocation. They handle a small host block in the
 * calling thread's cache without a lock, and leave every other case to the slow paths.
 */
#ifndef STOWAGE_BLOCK_FAST_PATH_H
#define STOWAGE_BLOCK_FAST_PATH_H

#include "block/block.h"

static constexpr size_t HOST_BLOCK_OVERHEAD = HOST_PREFIX_SIZE + GUARD_SIZE;

/* Pops a block for `size` bytes from the cache of `heap`. Fails if the bin is empty or `heap` has no unused id. */
ALWAYS_INLINE bool take_cached_host_block(struct thread_heap *heap, size_t size, unsigned *size_class,
                                          struct cached_block *block)
{
    if (unlikely(size > SLAB_MAX_FOOTPRINT - HOST_BLOCK_OVERHEAD))
        return false;
    *size_class = get_size_class(size + HOST_BLOCK_OVERHEAD);
    return likely(has_available_id(heap) && pop_cached_block(&heap->host_cache, *size_class, block));
}

/* Makes the block at `data` live. The caller must have counted `size`, and `heap` must have an unused id. */
ALWAYS_INLINE void publish_host_block(struct thread_heap *heap, struct allocation_group *group, struct record *record,
                                      char *data, size_t size)
{
    add_to_totals(&group->allocated, size);
    write_host_guards(data, load_relaxed(&group->label), size);
    publish_record(record, group, heap->next_id++, pack_size_and_alignment(size, HOST_ALIGNMENT));
}

/* Publishes a `block` from take_cached_host_block(). Returns its data, which the compiler may assume is not NULL. */
ALWAYS_INLINE void *publish_cached_host_block(struct thread_heap *heap, struct allocation_group *group,
                                              struct cached_block block, size_t size)
{
    publish_host_block(heap, group, block.record, block.data, size);
    if (!block.data)
        __builtin_unreachable();
    return block.data;
}

/* A host block that the calling thread allocated, with one reference and no nested adopted range. */
struct thread_owned_block {
    unsigned size_class;
    struct record *record;
    struct allocation_group *group;
    uint64_t state, size_and_flags;
};

/* Fills in `*owned` if a thread-owned block starts at `ptr` and its bin in `heap` is not full. */
ALWAYS_INLINE bool find_thread_owned_block(const struct thread_heap *heap, const void *ptr,
                                           struct thread_owned_block *owned)
{
    size_t index;
    bool needs_tree_lookup;
    const struct span *span = guess_block_span(ptr, &index, &needs_tree_lookup);
    if (unlikely(!heap || !span))
        return false;
    owned->size_class = span->bin;
    owned->record = get_span_record(span, index);
    owned->state = load_acquire(&owned->record->state);
    if (unlikely(get_ref_count(owned->state) != 1 || get_span_block_data(span, index) != ptr))
        return false;
    owned->group = load_relaxed(&owned->record->group);
    owned->size_and_flags = load_acquire(&owned->record->size_and_flags);
    return likely(owned->group->fast_owner == heap && !(owned->size_and_flags & (RECORD_MAY_ENCLOSE | RECORD_QUEUED)) &&
                  has_bin_capacity(&heap->host_cache, owned->size_class));
}

/* Claims `owned`. Fails if its header or guard is corrupt, or if another thread changed its reference count. */
ALWAYS_INLINE bool claim_block_if_intact(const struct thread_owned_block *owned, const void *ptr)
{
    uint64_t state = owned->state;
    return likely(
        are_host_guards_intact((char *)ptr, load_relaxed(&owned->group->label), unpack_size(owned->size_and_flags)) &&
        compare_exchange_acq_rel(&owned->record->state, &state, state - 1));
}

#endif
