/* The public queries and controls of a space's memory: usage, headroom, limit and trim. */
#include "accounting/accounting.h"

#include <stowage/run.h>

#include "base/interceptor.h"

static void add_space_usage(const stow_space *space, stow_usage *usage)
{
    add_counter_usage((struct space_counter *)&space->counter, usage);
    usage->reserved_bytes += load_relaxed(&space->pool->reserved_bytes);
}

stow_status stow_space_usage(const stow_space *space, stow_usage *out)
{
    if (!out)
        return set_last_error(STOW_ERR_INVALID, "cannot get the usage of a space: out is NULL");
    *out = (stow_usage){};
    if (space)
        add_space_usage(space, out);
    for (const stow_space *root = NULL; !space && (root = get_next_space(root));)
        if (!root->parent && !is_space_hidden(root))
            add_space_usage(root, out);
    return STOW_OK;
}

static stow_usage sum_label_usage(const struct shared_string *label, const stow_space *space)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    stow_usage usage = {};
    const struct allocation_group *group;
    DL_FOREACH (label ? label->groups : NULL, group)
        if (is_within_space(load_relaxed(&group->space), space))
            add_group_usage(group, &usage);
    return usage;
}

stow_status stow_label_usage(const stow_space *space, const char *label, stow_usage *out)
{
    char buffer[LABEL_CAPACITY];
    if (!label || !out)
        return set_last_error(STOW_ERR_INVALID, "cannot get the usage of a label: label or out is NULL");
    label = truncate_with_ellipsis(label, buffer, sizeof buffer);
    acquire_lock(LOCK_GROUPS);
    stow_usage usage = sum_label_usage(find_shared_string(label), space);
    release_lock(LOCK_GROUPS);
    *out = usage;
    return STOW_OK;
}

static void insert_ranked_holder(struct holder *holders, size_t ranked_count, size_t max_count,
                                 const struct shared_string *entry, const stow_usage *usage)
{
    size_t index = ranked_count;
    for (; index > 0 && holders[index - 1].bytes < usage->live_bytes; index--)
        if (index < max_count)
            holders[index] = holders[index - 1];
    if (index == max_count)
        return;
    struct holder *holder = &holders[index];
    const char *label = entry->chars;
    holder->site = load_relaxed(&entry->groups->site);
    if (truncate_with_ellipsis(label, holder->label, sizeof holder->label) == label)
        memcpy(holder->label, label, strlen(label) + 1);
    holder->bytes = usage->live_bytes;
    holder->count = usage->live_count;
}

size_t find_largest_holders(const stow_space *space, struct holder *holders, size_t max_count)
{
    size_t count = 0;
    acquire_lock(LOCK_GROUPS);
    for (const struct shared_string *entry = NULL; (entry = get_next_shared_string(entry));) {
        stow_usage usage = sum_label_usage(entry, space);
        if (usage.live_count > 0)
            insert_ranked_holder(holders, min_size(count++, max_count), max_count, entry, &usage);
    }
    release_lock(LOCK_GROUPS);
    return count;
}

size_t get_space_limit(const stow_space *space)
{
    return load_relaxed(&space->counter.limit);
}

stow_status stow_space_set_limit(stow_space *space, size_t bytes)
{
    if (!space)
        return set_last_error(STOW_ERR_INVALID, "cannot set a limit: the space is NULL");
    init_spaces();
    set_counter_limit(&space->counter, bytes);
    return STOW_OK;
}

static void sweep_dead_heap(void *heap)
{
    sweep_unused_groups(heap);
}

stow_status stow_space_trim(stow_space *space)
{
    if (!space)
        return set_last_error(STOW_ERR_INVALID, "cannot trim: the space is NULL");
    struct thread_heap *heap = get_thread_heap();
    struct failure failure;
    if (heap)
        sweep_unused_groups(heap);
    for_each_dead_thread_heap(sweep_dead_heap);
    if (backend_is_available(&space->pool->backend, &failure) &&
        trim_pool(space->pool, get_thread_cache(heap, space), &failure))
        return STOW_OK;
    return set_last_error(failure.status, "cannot trim %s: %s", space->name, failure.cause);
}

static size_t get_budget_headroom(const stow_space *space)
{
    size_t headroom = SIZE_MAX;
    for (; space; space = space->parent) {
        stow_usage usage;
        size_t limit = get_space_limit(space);
        if (limit != SIZE_MAX && stow_space_usage(space, &usage) == STOW_OK)
            headroom = min_size(headroom, limit - min_size(usage.live_bytes, limit));
    }
    return headroom;
}

/* Managed memory that does not fit on its device stays on the host, so it is limited by the node's memory. */
static size_t get_free_memory(const stow_space *space)
{
    size_t free_bytes = SIZE_MAX, total_bytes;
    if (backend_get_memory_info(&space->pool->backend, &free_bytes, &total_bytes) || space->type == STOW_MEMORY_DEVICE)
        return free_bytes;
    struct node_memory node;
    read_node_memory(&node);
    return node.headroom;
}

size_t stow_space_headroom(const stow_space *space)
{
    if (!space)
        return SIZE_MAX;
    init_spaces();
    size_t headroom = get_free_memory(space);
    /* The driver does not count the pool's idle memory as free, but it is available for allocation. */
    if (headroom != SIZE_MAX && space->type == STOW_MEMORY_DEVICE)
        headroom += min_size(load_relaxed(&space->pool->idle_bytes), SIZE_MAX - 1 - headroom);
    return min_size(headroom, get_budget_headroom(space));
}
