/* Creation, lookup and reclamation of allocation groups. */
#include "accounting/accounting.h"

/* A thread can cycle through this many labels without any of their groups being closed. */
#define GROUPS_CREATED_PER_SWEEP 2048

/* add_group_usage() reads a busy group up to this many times, and uses the read that missed the fewest releases. */
#define MAX_READ_ATTEMPTS 4

/* Protected by LOCK_GROUPS. */
static struct metadata_heap group_heap = {.object_size = sizeof(struct allocation_group)};
static uint64_t closed_id_bound; /* Exceeds the id of every block whose group has been closed. */
static struct allocation_group *open_groups;
static void (*close_callback)(struct allocation_group *group);

void set_group_close_callback(void (*callback)(struct allocation_group *group))
{
    ASSERT_LOCKED(LOCK_GROUPS);
    close_callback = callback;
}

struct allocation_group *get_next_group(const struct allocation_group *group)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    return group ? group->next_open : open_groups;
}

static uint64_t get_released_count(const struct allocation_group *group)
{
    return load_acquire(&group->released_remotely.count) + load_acquire(&group->released.count);
}

/*
 * Loads the releases first, so that no release is seen without its allocation. Blocks that are released during the read
 * then appear live, which is a large error if this thread is preempted, so the read is retried.
 */
void add_group_usage(const struct allocation_group *group, stow_usage *usage)
{
    uint64_t live_count = 0, live_bytes = 0, min_missed = UINT64_MAX;
    for (int i = 0; i < MAX_READ_ATTEMPTS && min_missed > 0; i++) {
        uint64_t count = get_released_count(group);
        uint64_t bytes = load_acquire(&group->released_remotely.bytes) + load_acquire(&group->released.bytes);
        uint64_t allocated_count = load_acquire(&group->allocated.count);
        uint64_t allocated_bytes = load_acquire(&group->allocated.bytes);
        uint64_t missed = get_released_count(group) - count;
        if (missed < min_missed) {
            min_missed = missed;
            live_count = max_size(allocated_count, count) - count;
            live_bytes = max_size(allocated_bytes, bytes) - bytes;
        }
    }
    usage->live_count += live_count;
    usage->live_bytes += live_bytes;
}

static bool is_group_unused(const struct allocation_group *group)
{
    stow_usage usage = {};
    add_group_usage(group, &usage);
    return usage.live_count == 0 && group->pending_uses == 0;
}

static void remove_from_group_cache(struct thread_heap *heap, const struct allocation_group *group)
{
    if (heap->group_cache[group->cache_slot] == group)
        heap->group_cache[group->cache_slot] = NULL;
}

/* Requires LOCK_GROUPS, as do close_group() and create_group_locked(). */
static void free_group(struct allocation_group *group, const char *label, const char *region)
{
    release_shared_string(label);
    release_shared_string(region);
    group->owner = NULL;
    group->cached_location = NULL;
    free_typed_metadata(&group_heap, group);
}

static void close_group(struct allocation_group *group, uint64_t id_bound)
{
    const char *label = load_relaxed(&group->label);
    if (close_callback)
        close_callback(group);
    DL_DELETE2(open_groups, group, prev_open, next_open);
    DL_DELETE(get_shared_string_entry(label)->groups, group);
    closed_id_bound = max_size(closed_id_bound, id_bound);
    free_group(group, label, load_relaxed(&group->region));
}

static void reset_totals(struct atomic_totals *totals)
{
    store_relaxed(&totals->count, 0);
    store_relaxed(&totals->bytes, 0);
}

static struct allocation_group *create_group_locked(struct thread_heap *heap, const struct group_key *key,
                                                    uint64_t hash)
{
    struct allocation_group *group = allocate_typed_metadata(&group_heap);
    if (!group)
        return NULL;
    group->min_block_id = closed_id_bound;
    if (heap->next_id < closed_id_bound)
        end_id_batch(heap);
    const char *label = acquire_shared_string(key->label ? key->label : key->site->text);
    const char *region = acquire_shared_string(key->region);
    group->hash = hash;
    bool has_strings = label && region;
    if (has_strings)
        HASH_ADD_BYHASHVALUE(hh, heap->groups, hash, sizeof hash, (unsigned)hash, group);
    if (!has_strings || !IS_IN_HASH_TABLE(group)) {
        free_group(group, label, region);
        return NULL;
    }
    group->owner = heap;
    store_release(&group->space, key->space);
    store_release(&group->label, label);
    store_release(&group->site, key->site);
    store_release(&group->region, region);
    store_release(&group->kept, key->kept);
    reset_totals(&group->allocated);
    reset_totals(&group->released);
    reset_totals(&group->released_remotely);
    DL_PREPEND(get_shared_string_entry(label)->groups, group);
    group->poll_state = (struct group_poll_state){};
    DL_APPEND2(open_groups, group, prev_open, next_open);
    return group;
}

void sweep_unused_groups(struct thread_heap *heap)
{
    uint64_t id_bound = end_id_batch(heap);
    struct allocation_group *group, *next;
    HASH_ITER (hh, heap->groups, group, next) {
        if (!is_group_unused(group))
            continue;
        acquire_lock(LOCK_GROUPS);
        if (group->retain_count == 0) {
            remove_from_group_cache(heap, group);
            HASH_DELETE(hh, heap->groups, group);
            close_group(group, id_bound);
        }
        release_lock(LOCK_GROUPS);
    }
    /* Scale the interval with the remaining groups, so that sweeping has a constant amortized cost per creation. */
    heap->creations_until_sweep = GROUPS_CREATED_PER_SWEEP + HASH_COUNT(heap->groups);
}

COLD static struct allocation_group *create_group(struct thread_heap *heap, const struct group_key *key, uint64_t hash)
{
    /* The recorder writes names under its lock. It symbolizes intercepted sites itself, outside malloc. */
    bool is_intercepted = is_intercepted_site(key->site);
    if (get_settings()->record && !is_intercepted)
        symbolize_site(key->site);
    bool captures_stacks =
        !is_intercepted && matches_any_pattern(get_settings()->stacks, key->label ? key->label : key->site->text);
    acquire_lock(LOCK_GROUPS);
    struct allocation_group *group = create_group_locked(heap, key, hash);
    release_lock(LOCK_GROUPS);
    if (!group)
        return NULL;

    const char *label = load_relaxed(&group->label);
    group->label_hash = hash_bytes(label, strlen(label));
    group->captures_stacks = captures_stacks;
    group->is_unlabeled = !key->label;
    group->region_hash = key->region_hash;
    group->counter = get_thread_counter(heap, key->space);
    group->fast_owner = group->counter && key->space->root == &host_space ? heap : NULL;

    /* Sweep last, because the strings in `key` may belong to a group that the sweep closes. */
    if (!heap->groups->hh.next)
        heap->creations_until_sweep = GROUPS_CREATED_PER_SWEEP;
    if (--heap->creations_until_sweep == 0) {
        group->pending_uses++;
        sweep_unused_groups(heap);
        group->pending_uses--;
    }
    return group;
}

static bool matches_group_key(const struct allocation_group *group, const struct group_key *key)
{
    return load_relaxed(&group->space) == key->space && load_relaxed(&group->site) == key->site &&
           load_relaxed(&group->kept) == key->kept && group->region_hash == key->region_hash &&
           has_group_label(group, key->label);
}

static uint64_t hash_group_key(const struct group_key *key)
{
    uint64_t label_hash = key->label ? hash_bytes(key->label, strlen(key->label)) : 0;
    return mix_hash(mix_hash(label_hash + key->region_hash, (uintptr_t)key->space + key->kept), (uintptr_t)key->site);
}

struct allocation_group *get_group_by_key(struct thread_heap *heap, struct group_key key)
{
    char buffer[LABEL_CAPACITY];
    if (!key.site)
        return NULL;
    if (key.label)
        key.label = truncate_with_ellipsis(key.label, buffer, sizeof buffer);

    /* If two keys have the same hash, the later one uses the next hash value. */
    for (uint64_t hash = hash_group_key(&key);; hash++) {
        struct allocation_group *group;
        HASH_FIND_BYHASHVALUE(hh, heap->groups, &hash, sizeof hash, (unsigned)hash, group);
        if (!group)
            return create_group(heap, &key, hash);
        if (matches_group_key(group, &key))
            return group;
    }
}

struct allocation_group *get_group_with_stack(struct thread_heap *heap, struct group_key key)
{
    struct allocation_group *group = get_group_by_key(heap, key);
    if (likely(!group || !group->captures_stacks))
        return group;
    key.site = capture_caller_stack(key.site);
    return get_group_by_key(heap, key);
}

static bool is_mutable_string(const char *string)
{
    return !is_constant_address(string) && !is_interned_string(string);
}

static void cache_argument_addresses(struct allocation_group *group, const char *label, struct location site)
{
    group->cached_label = label;
    group->cached_location = site.pointer;
    group->line = site.line;
    group->mutable_strings = (uint8_t)((label && is_mutable_string(label) ? MUTABLE_LABEL : 0) |
                                       (site.line >= 0 && is_mutable_string(site.pointer) ? MUTABLE_FILE : 0));
}

struct allocation_group *find_and_cache_group(struct thread_heap *heap, stow_space *space, const char *label,
                                              struct location site)
{
    struct allocation_group *group = get_group_with_stack(
        heap, (struct group_key){space, label, intern_site(site), heap->region, heap->region_hash, false});
    /* Do not cache a group that captures stacks, because the same arguments may come from another call stack. */
    if (!group || group->captures_stacks)
        return group;
    remove_from_group_cache(heap, group);
    group->cache_slot = get_group_cache_slot(heap, space, label, site);
    if (group->cached_label != label || group->cached_location != site.pointer || group->line != site.line)
        cache_argument_addresses(group, label, site);
    return heap->group_cache[group->cache_slot] = group;
}
