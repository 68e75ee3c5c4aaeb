/* The slow paths of record lookup and update, and the dispatch of events to the higher layers. */
#include "accounting/accounting.h"

#include <sched.h>

_Atomic(const struct queue_callbacks *) queue_callbacks;

bool find_nested_live_block(const void *ptr, struct found_block *found)
{
    struct span_position position = make_position_after(ptr);
    for (const struct span *span; (span = find_next_enclosing_span(ptr, &position));)
        if (find_live_block_in_span(span, ptr, found))
            return true;
    return false;
}

/*
 * Returns the next span after `*position` that starts within `size` bytes of `data`, skipping the adopted span of
 * `data` itself, or NULL.
 */
static const struct span *find_next_inner_span(struct span_position *position, const char *data, size_t size)
{
    const struct span *span;
    do
        span = find_next_span(position);
    while (span && span->size_class == CLASS_ADOPTED && position->start == (uintptr_t)data);
    return span && position->start - (uintptr_t)data < size ? span : NULL;
}

bool is_used_as_chunk(const char *data, size_t size)
{
    struct span_position position = make_position_after(data - 1);
    const struct span *span =
        has_single_span(load_map_entry(data)) ? NULL : find_next_inner_span(&position, data, size);
    return span && span->size_class == CLASS_CHUNK && position.end - position.start > size / 2;
}

bool has_adopted_subrange(block_t block)
{
    const struct record *record = get_block_record(block);
    struct span_position position = make_position_after(get_block_data(block));
    for (const struct span *span;
         has_enclose_flag(record) &&
         (span = find_next_inner_span(&position, get_block_data(block), get_record_size(record)));)
        if (span->size_class == CLASS_ADOPTED)
            return true;
    return false;
}

static struct allocation_group *retain_group_and_unlock(struct allocation_group *group)
{
    if (group)
        group->retain_count++;
    release_lock(LOCK_GROUPS);
    return group;
}

struct allocation_group *describe_and_retain_live(block_t block, uint64_t state, stow_record *out)
{
    acquire_lock(LOCK_GROUPS);
    return retain_group_and_unlock(describe_live_block(block, state, out));
}

struct allocation_group *describe_and_retain_claimed(block_t block, stow_record *out)
{
    const struct record *record = get_block_record(block);
    struct allocation_group *group = load_acquire(&record->group);
    acquire_lock(LOCK_GROUPS);
    read_record(block, load_acquire(&record->state), group, out);
    return retain_group_and_unlock(group);
}

struct allocation_group *describe_and_retain_released(block_t block, stow_record *out)
{
    const struct record *record = get_block_record(block);
    acquire_lock(LOCK_GROUPS);
    struct allocation_group *group = load_acquire(&record->group);
    if (group)
        read_record(block, load_acquire(&record->state), group, out);
    return retain_group_and_unlock(group && group->owner && out->id >= group->min_block_id ? group : NULL);
}

void release_allocation_group(struct allocation_group *group)
{
    if (!group)
        return;
    acquire_lock(LOCK_GROUPS);
    ASSERT(group->retain_count > 0);
    group->retain_count--;
    release_lock(LOCK_GROUPS);
}

/* Returns a nonzero marker that differs from those of this process's 62 nearest ancestors. */
static uint64_t get_updater_marker(void)
{
    return (uint64_t)(1 + get_fork_depth() % 63) << 10;
}

static bool try_set_updater(struct record *record, bool overrides_ancestor)
{
    uint64_t size_and_flags = load_relaxed(&record->size_and_flags), current_marker = get_updater_marker();
    for (;;) {
        uint64_t marker = size_and_flags & RECORD_UPDATER_MASK;
        if (marker == current_marker || (marker != 0 && !overrides_ancestor))
            return false;
        if (compare_exchange_acq_rel(&record->size_and_flags, &size_and_flags,
                                     size_and_flags - marker + current_marker))
            return true;
    }
}

bool try_begin_record_update(struct record *record)
{
    return try_set_updater(record, false);
}

/* Overrides an ancestor's marker: a thread that was updating `record` at a fork does not exist in the child. */
void begin_record_update(struct record *record)
{
    while (!try_set_updater(record, true))
        sched_yield();
}

void end_record_update(struct record *record)
{
    ASSERT(load_relaxed(&record->size_and_flags) & RECORD_UPDATER_MASK);
    atomic_fetch_and_explicit(&record->size_and_flags, ~(uint64_t)RECORD_UPDATER_MASK, memory_order_release);
}

static stow_status (*_Atomic event_callback)(const struct event *event);

void set_event_callback(stow_status (*callback)(const struct event *event))
{
    store_release(&event_callback, callback);
}

stow_status raise_event(const struct event *event)
{
    stow_status (*callback)(const struct event *) = load_acquire(&event_callback);
    ASSERT_UNLOCKED();
    if (callback)
        return callback(event);
    if (event->kind < FIRST_FAULT)
        return STOW_OK;
    /* Warn now, because a library whose constructor fails to allocate may exit without reporting the cause. */
    static _Atomic bool has_warned;
    if (event->kind == FAULT_LIMIT && !atomic_exchange_explicit(&has_warned, true, memory_order_relaxed))
        print_warning("the limit of %s rejected an allocation of %zu bytes during library initialization",
                      event->limited_space->name, event->size);
    bool is_out_of_memory = event->kind == FAULT_OUT_OF_MEMORY || event->kind == FAULT_LIMIT;
    return set_last_error(is_out_of_memory ? STOW_ERR_NOMEM : STOW_ERR_INVALID,
                          "%s failed before the library's constructors had run", event->action);
}
