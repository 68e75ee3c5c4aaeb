/* Allocation, deallocation, reallocation and relabelling of tagged blocks. */
#include "tag/tag.h"

struct program_allocator program_allocator;

/* Returns NULL if `site` is NULL or metadata allocation fails. */
static struct allocation_group *get_call_group(stow_space *space, const char *label, const struct site *site)
{
    struct thread_heap *heap = site ? get_thread_heap() : NULL;
    return heap ? get_allocation_group(heap, space, label, make_site_location(site)) : NULL;
}

static struct counted_block make_counted_block(const struct allocation_group *group, size_t size)
{
    return (struct counted_block){.space = group ? load_relaxed(&group->space) : NULL, .bytes = size};
}

/* Subtracts a removed block of `size` bytes from `group` and its space. */
NOINLINE static void subtract_tagged_usage(struct allocation_group *group, size_t size)
{
    struct thread_heap *heap = get_thread_heap();
    commit_charge(heap, &(struct charge){.before = make_counted_block(group, size)});
    record_group_release(group, heap, size);
}

/* The fast path of subtract_tagged_usage. Returns false unless this thread owns `group` and its counter has slack. */
ALWAYS_INLINE bool try_subtract_local_usage(struct allocation_group *group, size_t size)
{
    const struct thread_heap *heap = current_heap;
    struct thread_counter *counter = group->counter;
    /* For host blocks, `fast_owner` matches, which avoids loading the cache line of `owner`. */
    if (unlikely((group->fast_owner != heap && group->owner != heap) || !heap || !counter ||
                 !can_decrease_counter(counter, (int64_t)size)))
        return false;
    decrease_counter(counter, (int64_t)size, 1);
    add_to_totals(&group->released, size);
    return true;
}

NOINLINE static void publish_uncounted(char *data, size_t size)
{
    struct tagged_block block = {data, size, make_tag(data, size, GROUP_INDEX_UNCOUNTED, 0, 0)};
    write_tagged_guards(data, size);
    if (!insert_tagged_block(&block))
        record_unindexed_block();
}

COLD static void demote_to_uncounted(struct allocation_group *group, char *data, size_t size)
{
    subtract_tagged_usage(group, size);
    publish_uncounted(data, size);
}

NOINLINE static void insert_block_slow(struct allocation_group *group, char *data, size_t size, struct tag tag)
{
    struct tagged_block block = {data, size, tag};
    if (get_tag_group_index(tag) == GROUP_INDEX_INVALID || !insert_tagged_block(&block))
        demote_to_uncounted(group, data, size);
    else if (size < MIN_LARGE_TAGGED_SIZE)
        record_tag_history(&block, true);
}

ALWAYS_INLINE void publish_tagged_block(struct allocation_group *group, char *data, size_t size, uint64_t id)
{
    struct tagged_block block = count_and_tag_block(group, data, size, id);
    write_tagged_guards(data, size);
    struct tag_cache *cache = thread_tag_cache;
    if (likely(size < MIN_LARGE_TAGGED_SIZE && group->tag_index != GROUP_INDEX_INVALID && cache &&
               try_insert_small_block(&block)))
        write_tag_history(cache, &block, true);
    else
        insert_block_slow(group, data, size, block.tag);
}

static void publish_block_slow(struct allocation_group *group, char *data, size_t size)
{
    if (!group) {
        publish_uncounted(data, size);
        return;
    }
    if (group->tag_index == GROUP_INDEX_INVALID)
        assign_group_index(group);
    uint64_t id = allocate_block_id(current_heap);
    raise_latest_tag_id(id);
    publish_tagged_block(group, data, size, id);
}

/* `limiting_space` is the space whose limit was exceeded, or NULL if the allocator failed. */
COLD static void report_malloc_failure(const struct allocation_group *group, size_t size,
                                       const stow_space *limiting_space)
{
    /*
     * A `size` above PTRDIFF_MAX is a negative or overflowed value, so a report of memory usage would not explain it.
     */
    if (!group || size > PTRDIFF_MAX)
        return;
    raise_event(&(struct event){.kind = limiting_space ? FAULT_LIMIT : FAULT_OUT_OF_MEMORY,
                                .action = "allocation",
                                .site = make_site_location(load_relaxed(&group->site)),
                                .size = size,
                                .label = load_relaxed(&group->label),
                                .cause = "the program's allocator refused",
                                .space = load_relaxed(&group->space),
                                .limited_space = limiting_space});
}

NOINLINE static bool track_block_slow(char *data, size_t size, stow_space *space, const struct site *site)
{
    struct allocation_group *group = get_call_group(space, NULL, site);
    struct charge charge = {.after = make_counted_block(group, size)};
    const stow_space *limiting_space = data && group ? reserve_charge(current_heap, &charge) : NULL;
    if (!data || limiting_space) {
        report_malloc_failure(group, size, limiting_space);
        return false;
    }
    if (group)
        commit_charge(current_heap, &charge);
    publish_block_slow(group, data, size);
    return true;
}

bool track_tagged_block(void *data, size_t size, stow_space *space, const struct site *site)
{
    struct thread_heap *heap = current_heap;
    struct allocation_group *group = find_cached_call_group(heap, space, site);
    if (unlikely(!group || !data || !try_increase_counter(group->counter, (int64_t)size, 1)))
        return track_block_slow(data, size, space, site);
    publish_tagged_block(group, data, size, heap->next_id++);
    return true;
}

/* Reports the corruption of the removed `block`, and subtracts it from its group if the tag identifies one. */
COLD static void report_corrupt_block(const struct tagged_block *block, struct tag_corruption corruption,
                                      const char *action, const char *function)
{
    stow_record record;
    struct allocation_group *retained_group = retain_removed_block_group(block, &record);
    /* A tag from the history may be stale, and its group closed. */
    if (retained_group || (get_tagged_group(block) && !corruption.may_reach_allocator))
        subtract_tagged_usage(get_tagged_group(block), block->size);
    if (!retained_group && get_tag_group_index(block->tag) != GROUP_INDEX_UNCOUNTED)
        retained_group = infer_corrupt_block_group(block, &record, &corruption.offset);
    if (get_tag_group_index(block->tag) != GROUP_INDEX_UNCOUNTED)
        raise_guard_corruption(&(struct guard_inspection){.is_corrupt = true, .offset = corruption.offset}, &record,
                               action, (struct location){function, 0});
    release_allocation_group(retained_group);
}

/* A block that has been removed from the index. It is still counted, unless it was corrupt. */
struct removed_block {
    struct tagged_block block;
    struct allocation_group *group; /* NULL if the block is not counted. */
    bool may_reach_allocator;
    bool was_cached; /* A double free was reported, and the block was reinserted. */
};

/* `tag_address` is 0 for a large block, which the caller has already stored in `removed->block`. */
NOINLINE static void check_removed_block_slow(struct removed_block *removed, const void *data, uintptr_t tag_address,
                                              const char *action, const char *function)
{
    if (tag_address)
        removed->block = recover_small_block(data, tag_address);
    struct tagged_block *block = &removed->block;
    if ((removed->was_cached = get_tag_group_index(block->tag) == GROUP_INDEX_CACHED)) {
        reinsert_tagged_block(block);
        report_cached_block_double_free(block, function);
        return;
    }
    struct tag_corruption corruption = inspect_tagged_block(block);
    if (tag_address && get_tagged_group(block))
        record_tag_history(block, false);
    if (corruption.is_corrupt) {
        report_corrupt_block(block, corruption, action, function);
        block->tag = make_tag(block->data, block->size, GROUP_INDEX_UNCOUNTED, 0, 0);
    }
    removed->group = get_tagged_group(block);
    removed->may_reach_allocator = corruption.may_reach_allocator;
}

/* Removes the block that starts at `data` and reports any corruption. Returns false if there is no such block. */
ALWAYS_INLINE bool remove_and_check_block(const void *data, struct removed_block *removed, const char *action,
                                          const char *function)
{
    uintptr_t tag_address = remove_small_block(data);
    if (tag_address)
        removed->block = read_small_block(data, tag_address);
    else if (!remove_large_block(data, &removed->block))
        return false;
    removed->group = get_tagged_group(&removed->block);
    removed->may_reach_allocator = removed->was_cached = false;
    if (unlikely(!removed->group ||
                 !(tag_address ? is_small_block_intact(&removed->block) : is_large_block_intact(&removed->block))))
        check_removed_block_slow(removed, data, tag_address, action, function);
    else if (tag_address)
        record_tag_history(&removed->block, false);
    return true;
}

static _Atomic bool is_clearing_enabled;

void enable_freed_block_clearing(void)
{
    store_relaxed(&is_clearing_enabled, true);
    for (size_t i = 0; i < COUNT_OF(tag_reader_counts); i++)
        atomic_fetch_or_explicit(&tag_reader_counts[i], TAG_ALWAYS_CONTENDED, memory_order_seq_cst);
    run_process_barrier();
}

/* Writes only to pages that hold data, so that RSS does not rise. glibc unmaps a larger block instead of reusing it. */
NOINLINE static void clear_freed_block(char *data, size_t size)
{
    const size_t max_reused_size = 32 * MIB, page_size = 4 * KIB;
    if (!load_relaxed(&is_clearing_enabled) || size > max_reused_size)
        return;
    for (size_t offset = 0, length; offset < size; offset += length) {
        length = min_size(size - offset, page_size - (uintptr_t)(data + offset) % page_size);
        if (data[offset] != 0 || memcmp(data + offset, data + offset + 1, length - 1) != 0)
            memset(data + offset, 0, length);
    }
}

NOINLINE static enum untrack_result untrack_block_slow(void *ptr, const char *function)
{
    struct removed_block removed;
    if (!remove_and_check_block(ptr, &removed, "release", function))
        return UNTRACK_NOT_FOUND;
    if (removed.group && !try_subtract_local_usage(removed.group, removed.block.size))
        subtract_tagged_usage(removed.group, removed.block.size);
    if (removed.may_reach_allocator || removed.was_cached)
        return UNTRACK_MUST_NOT_FREE;
    clear_freed_block(ptr, removed.block.size);
    return UNTRACK_MUST_FREE;
}

/* Completes caching a block whose tag, formerly `tag`, has been overwritten. */
ALWAYS_INLINE void store_cached_block(char **cache_slot, char *data, struct tag tag)
{
    /* Saved in the data, to identify the block in a double-free report. */
    memcpy(data, &tag.group_word, sizeof tag.group_word);
    *cache_slot = data;
}

NOINLINE static enum untrack_result finish_contended_removal(char *data, size_t size, struct tag tag,
                                                             enum untrack_result result)
{
    struct tagged_block block = {data, size, tag};
    wait_for_tag_readers(data);
    clear_freed_block(data, size);
    if (result == UNTRACK_MUST_NOT_FREE)
        store_cached_block(get_cached_block_slot(thread_tag_cache, get_tag_offset(size)), data, tag);
    write_tag_history(thread_tag_cache, &block, false);
    struct allocation_group *group = get_tagged_group(&block);
    if (!try_subtract_local_usage(group, size))
        subtract_tagged_usage(group, size);
    return result;
}

/* Completes caching a block, unless another thread has removed it from the index in order to retain it. */
NOINLINE static enum untrack_result cache_contended_block(char *data, size_t size, struct tag tag, const char *function)
{
    /* A read-modify-write orders the earlier write of the tag before the load from the bitmap. */
    atomic_fetch_add_explicit(get_tag_reader_count(data), 0, memory_order_seq_cst);
    if (!is_small_block_start((uintptr_t)data)) {
        write_tag((uintptr_t)data + get_tag_offset(size), tag);
        return untrack_block_slow(data, function);
    }
    return finish_contended_removal(data, size, tag, UNTRACK_MUST_NOT_FREE);
}

enum untrack_result untrack_tagged_block(void *ptr, const char *function)
{
    /* Overlaps the cache miss on the block's memory with the one on the bitmap. */
    __builtin_prefetch((const void *)((uintptr_t)ptr - sizeof(uint64_t)));
    struct tag_cache *cache = thread_tag_cache;
    struct bitmap_position position;
    if (unlikely(!cache || !find_bitmap_position(ptr, &position)))
        return untrack_block_slow(ptr, function);
    struct tagged_block block = read_small_block(ptr, position.tag_address);
    struct allocation_group *group = get_tagged_group(&block);
    if (unlikely(!group || !is_small_block_intact(&block)))
        return untrack_block_slow(ptr, function);

    char **cache_slot = get_cached_block_slot(cache, position.tag_address - (uintptr_t)ptr);
    enum untrack_result result = *cache_slot ? UNTRACK_MUST_FREE : UNTRACK_MUST_NOT_FREE;
    if (result == UNTRACK_MUST_NOT_FREE) {
        uint64_t group_word = add_tag_checksum((uint64_t)GROUP_INDEX_CACHED << 32, TAG_GROUP_WORD_BITS, ptr);
        write_tag(position.tag_address, (struct tag){block.tag.id_word, group_word});
        atomic_signal_fence(memory_order_seq_cst);
        if (unlikely(is_tag_contended(ptr)))
            return cache_contended_block(ptr, block.size, block.tag, function);
        store_cached_block(cache_slot, ptr, block.tag);
    } else if (unlikely(!try_remove_small_block(ptr, position))) {
        return untrack_block_slow(ptr, function);
    } else if (unlikely(is_tag_contended(ptr))) {
        return finish_contended_removal(ptr, block.size, block.tag, UNTRACK_MUST_FREE);
    }
    write_tag_history(cache, &block, false);
    if (!try_subtract_local_usage(group, block.size))
        subtract_tagged_usage(group, block.size);
    return result;
}

/* If the allocator's metadata for `old` may be corrupt, allocates a new block and abandons the old one. */
ALWAYS_INLINE char *call_next_realloc(const struct removed_block *old, size_t size, realloc_function *next)
{
    char *data = next(old->may_reach_allocator ? NULL : old->block.data, get_tagged_allocation_size(size));
    if (data && old->may_reach_allocator)
        memcpy(data, old->block.data, min_size(old->block.size, size));
    return data;
}

/* On failure, reinserts `old` and returns NULL. */
NOINLINE static void *resize_block_slow(const struct removed_block *old, size_t size,
                                        struct allocation_group *new_group, realloc_function *next)
{
    struct thread_heap *heap = old->group ? get_thread_heap() : current_heap;
    struct charge charge = {.before = make_counted_block(old->group, old->block.size),
                            .after = make_counted_block(new_group, size)};
    const stow_space *limiting_space = size <= PTRDIFF_MAX ? reserve_charge(heap, &charge) : NULL;
    char *data = limiting_space ? NULL : call_next_realloc(old, size, next);
    if (!data) {
        if (!limiting_space)
            cancel_charge(&charge);
        reinsert_tagged_block(&old->block);
        report_malloc_failure(new_group, size, limiting_space);
        return NULL;
    }
    if (old->group || new_group)
        commit_charge(heap, &charge);
    if (old->group)
        record_group_release(old->group, heap, old->block.size);
    publish_block_slow(new_group, data, size);
    return data;
}

ALWAYS_INLINE void *resize_removed_block(const struct removed_block *old, size_t size, stow_space *space,
                                         const struct site *site, realloc_function *next)
{
    struct thread_heap *heap = current_heap;
    if (unlikely(old->group && !old->group->is_unlabeled))
        return resize_block_slow(old, size, get_call_group(space, load_relaxed(&old->group->label), site), next);
    struct allocation_group *new_group = find_cached_call_group(heap, space, site);
    if (unlikely(!new_group || !old->group || old->group->counter != new_group->counter || size > PTRDIFF_MAX ||
                 !try_charge_thread(new_group->counter, (int64_t)size - (int64_t)old->block.size, 0)))
        return resize_block_slow(old, size, new_group ? new_group : get_call_group(space, NULL, site), next);
    char *data = call_next_realloc(old, size, next);
    if (unlikely(!data)) {
        commit_charge(heap, &(struct charge){.before = make_counted_block(new_group, size),
                                             .after = make_counted_block(new_group, old->block.size)});
        reinsert_tagged_block(&old->block);
        report_malloc_failure(new_group, size, NULL);
        return NULL;
    }
    add_to_totals(&old->group->released, old->block.size);
    publish_tagged_block(new_group, data, size, heap->next_id++);
    return data;
}

bool reallocate_tagged_block(void **ptr, size_t size, stow_space *space, const struct site *site,
                             realloc_function *next)
{
    struct removed_block old;
    begin_block_move();
    bool found = remove_and_check_block(*ptr, &old, "reallocation", "realloc()");
    if (found)
        *ptr = old.was_cached ? NULL : resize_removed_block(&old, size, space, site, next);
    end_block_move();
    return found;
}

static bool search_block_at(const void *ptr, void *block)
{
    return find_tagged_block_at(ptr, block, NULL);
}

size_t get_tagged_block_size(const void *ptr)
{
    struct tagged_block block;
    return search_tags_with_retry(search_block_at, ptr, &block) ? block.size : SIZE_MAX;
}

bool stop_counting_tagged_block(const void *ptr)
{
    struct tagged_block block;
    if (!find_containing_tagged_block(ptr, &block, NULL) || !get_tagged_group(&block))
        return false;
    begin_tag_change();
    struct allocation_group *group = NULL;
    if (remove_tagged_block(block.data, &block)) {
        group = get_tagged_group(&block);
        block.tag = make_tag(block.data, block.size, GROUP_INDEX_UNCOUNTED, 0, 0);
        reinsert_tagged_block(&block);
    }
    end_tag_change();
    if (group)
        subtract_tagged_usage(group, block.size);
    return group != NULL;
}

/* Returns the group that differs from `old_group` only in its label. Returns NULL if metadata allocation fails. */
static struct allocation_group *get_relabelled_group(const struct allocation_group *old_group, const char *label)
{
    struct thread_heap *heap = get_thread_heap();
    struct group_key key = get_group_key(old_group);
    key.label = label;
    struct allocation_group *group = heap ? get_group_by_key(heap, key) : NULL;
    if (group && group->tag_index == GROUP_INDEX_INVALID)
        assign_group_index(group);
    return group && group->tag_index != GROUP_INDEX_INVALID ? group : NULL;
}

static void move_tag_to_group(struct tagged_block *block, struct allocation_group *new_group)
{
    struct allocation_group *old_group = get_tagged_group(block);
    add_to_totals(&new_group->allocated, block->size);
    block->tag =
        make_tag(block->data, block->size, new_group->tag_index, get_tag_id(block->tag), get_tag_step(block->tag));
    record_group_release(old_group, current_heap, block->size);
}

bool relabel_tagged_block(const void *data, const char *label)
{
    struct tagged_block block;
    stow_record record;
    struct allocation_group *old_group = retain_tagged_group(data, &record);
    struct allocation_group *new_group = old_group ? get_relabelled_group(old_group, label) : NULL;
    release_allocation_group(old_group);
    /* Writing a new tag would hide corruption of the old one, which free must still report. */
    if (!new_group || !find_tagged_block_at(data, &block, NULL) || inspect_tagged_block(&block).is_corrupt)
        return false;
    begin_tag_change();
    bool is_removed = remove_tagged_block(data, &block), is_moved = is_removed && get_tagged_group(&block);
    if (is_moved)
        move_tag_to_group(&block, new_group);
    if (is_removed)
        reinsert_tagged_block(&block);
    end_tag_change();
    return is_moved;
}
