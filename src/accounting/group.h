/* Shared strings, counters, spaces, thread heaps and allocation groups. Include accounting.h, which has the glossary.
 */
#ifndef STOWAGE_ACCOUNTING_GROUP_H
#define STOWAGE_ACCOUNTING_GROUP_H

#include <stowage/header.h>
#include <stowage/lookup.h>

#include "pool/pool.h"
#include "spaces/spaces.h"
#include "stack/stack.h"

/*
 * Shared strings: one reference-counted copy of each label and region path in use. These functions require LOCK_GROUPS
 * unless they say otherwise.
 */

#define LABEL_CAPACITY 1025

struct allocation_group;

struct shared_string {
    UT_hash_handle hh;
    struct allocation_group *groups; /* The groups whose label is this string. */
    size_t ref_count;
    bool is_interned; /* The string holds a reference that is never released. */
    char chars[];
};

static inline struct shared_string *get_shared_string_entry(const char *string)
{
    return (struct shared_string *)(string - offsetof(struct shared_string, chars));
}

/* Returns the shared copy of `string` with a new reference, or NULL if metadata allocation fails. */
const char *acquire_shared_string(const char *string);

/* Adds a reference to `string`, which must be a shared copy or NULL, and returns it. */
static inline const char *retain_shared_string(const char *string)
{
    if (string)
        get_shared_string_entry(string)->ref_count++;
    return string;
}

/* Drops a reference to `string`, which may be NULL. */
void release_shared_string(const char *string);

/* Returns true if `string` is a pointer that stow_intern() returned. Acquires LOCK_GROUPS itself. */
bool is_interned_string(const char *string);

struct shared_string *find_shared_string(const char *string);

/* Iterates over all shared strings. Pass NULL to get the first. */
struct shared_string *get_next_shared_string(const struct shared_string *entry);

/*
 * Returns `string` if it fits in `capacity` bytes. Otherwise writes its prefix and "..." to `buffer` and returns
 * `buffer`. Needs no lock.
 */
const char *truncate_with_ellipsis(const char *string, char *buffer, size_t capacity);

/*
 * Counters: the live bytes, peak and limit of a space.
 *
 * Each thread updates a private counter, and flushes it to the space's counter when the unflushed change exceeds the
 * slack in either direction. The total slack of all threads is kept small enough for two guarantees: it fits under the
 * limit, so the limit is exact, and the peak is accurate to within 2 MiB or 1%. When either would fail, the slack is
 * revoked from every thread and a smaller one is granted.
 */

struct thread_counter {
    _Atomic int64_t bytes, count;  /* The thread's allocations minus its releases. */
    _Atomic int64_t flushed_bytes; /* The part of `bytes` that the space's counter includes. */
    _Atomic int64_t high_water;    /* Maximum of `bytes` since the last flush. */
    _Atomic int64_t slack;         /* A copy of the space's slack, to avoid reading its cache line. */
    struct thread_counter *parent; /* This thread's counter for the parent space, or NULL. */
    struct thread_counter *next;   /* Another thread's counter for the same space. */
    _Atomic unsigned flush_marker; /* See try_begin_flush(). */
};

struct space_counter {
    alignas(CACHE_LINE) _Atomic int64_t bytes; /* Sum of all flushed bytes. */
    _Atomic int64_t peak;
    _Atomic int64_t count; /* Blocks of threads that failed to allocate a counter. */
    _Atomic size_t limit;
    _Atomic int64_t peak_event_threshold; /* EVENT_PEAK is raised when `bytes` exceeds this value. */
    _Atomic int64_t rebalance_threshold;  /* A peak above this value may allow a larger slack. */

    /* Protected by LOCK_COUNTERS. */
    int64_t reserved_bytes; /* Reserved by calls in progress. */
    int64_t slack;
    int64_t thread_count;
    struct thread_counter *threads;
};

ALWAYS_INLINE bool is_within_slack(const struct thread_counter *local, int64_t total)
{
    int64_t slack = load_acquire(&local->slack);
    return total - load_relaxed(&local->flushed_bytes) <= slack;
}

ALWAYS_INLINE bool can_decrease_counter(const struct thread_counter *local, int64_t bytes)
{
    return load_relaxed(&local->flushed_bytes) - load_relaxed(&local->bytes) + bytes <= load_relaxed(&local->slack);
}

/* can_decrease_counter() must have returned true for `bytes`. */
ALWAYS_INLINE void decrease_counter(struct thread_counter *local, int64_t bytes, int64_t count)
{
    add_single_writer(&local->bytes, -bytes);
    add_single_writer(&local->count, -count);
}

/* Adds `bytes` and `count` to `local`. Returns false, with nothing changed, if that would exceed the slack. */
ALWAYS_INLINE bool try_increase_counter(struct thread_counter *local, int64_t bytes, int64_t count)
{
    int64_t total = load_relaxed(&local->bytes) + bytes;
    if (unlikely(!is_within_slack(local, total)))
        return false;
    store_relaxed(&local->bytes, total);
    /* Pairs with the barrier in revoke_slack(): either that thread sees the store, or the check below sees NO_SLACK. */
    atomic_signal_fence(memory_order_seq_cst);
    if (unlikely(!is_within_slack(local, total))) {
        store_relaxed(&local->bytes, total - bytes);
        return false;
    }
    add_single_writer(&local->count, count);
    if (unlikely(total > load_relaxed(&local->high_water)))
        store_relaxed(&local->high_water, total);
    return true;
}

/* Like try_increase_counter(), for `first` and the counters of all its ancestor spaces. */
ALWAYS_INLINE bool try_increase_counters(struct thread_counter *first, int64_t bytes, int64_t count)
{
    /* Check the ancestors first, so that a space's peak never includes a block that an ancestor rejects. */
    for (const struct thread_counter *local = first; (local = local->parent);)
        if (!is_within_slack(local, load_relaxed(&local->bytes) + bytes))
            return false;
    struct thread_counter *local = first;
    while (likely(try_increase_counter(local, bytes, count)))
        if (!(local = local->parent))
            return true;
    for (; first != local; first = first->parent)
        decrease_counter(first, bytes, count);
    return false;
}

ALWAYS_INLINE bool can_decrease_counters(const struct thread_counter *local, int64_t bytes)
{
    while (likely(can_decrease_counter(local, bytes)))
        if (!(local = local->parent))
            return true;
    return false;
}

ALWAYS_INLINE void decrease_counters(struct thread_counter *local, int64_t bytes, int64_t count)
{
    do
        decrease_counter(local, bytes, count);
    while ((local = local->parent));
}

/* Adds `local`, which must be zeroed except for `parent`, to the thread counters of `counter`. */
void attach_thread_counter(struct space_counter *counter, struct thread_counter *local);

/* Flushes `local`, the calling thread's counter or NULL, to `counter`. */
void flush_thread_counter(struct space_counter *counter, struct thread_counter *local);

void set_counter_limit(struct space_counter *counter, size_t limit);

/* Adds the live bytes, live count and peak of `counter` to `*usage`. */
void add_counter_usage(struct space_counter *counter, stow_usage *usage);

/* Spaces. */

#define HOST_ALIGNMENT ((size_t)64)
#define DEVICE_ALIGNMENT ((size_t)256)

/* Bytes reserved before a block's data. Outside the host space they also hold a copy of the label. */
#define HOST_PREFIX_SIZE sizeof(stow_header)
#define DEVICE_PREFIX_SIZE (DEVICE_ALIGNMENT - GUARD_SIZE)

#define MAX_SPACE_DEPTH 15

struct stow_space {
    struct space_counter counter;
    const char *name;
    stow_space *parent, *root;
    struct pool *pool;
    size_t alignment;
    stow_memory_type type;
    unsigned index;            /* Creation order, from 0. */
    _Atomic bool is_unopened;  /* Only counts intercepted blocks; `pool` has no operations yet. */
    bool is_interceptor_space; /* The hash key is `name` with INTERCEPTED_SPACE_PREFIX prepended. */
    UT_hash_handle hh;
};

INTERNAL stow_space host_space;
INTERNAL struct pool host_pool;

/* Initializes the host's pool and limit on the first call. Call it before using either. */
void init_spaces(void);

/* Returns true if `space` is `ancestor` or a descendant of it, or if `ancestor` is NULL. */
static inline bool is_within_space(const stow_space *space, const stow_space *ancestor)
{
    while (space && space != ancestor)
        space = space->parent;
    return space == ancestor;
}

/* Iterates over all spaces in creation order. Pass NULL to get the first. */
stow_space *get_next_space(const stow_space *space);

/* Returns the space of `device`, creating it on first use, or NULL. */
stow_space *get_device_space(struct device device, struct failure *failure);

/* Opens the backend of `space` if it is unopened. Call it before using the pool of an intercepted block. */
bool ensure_space_open(const stow_space *space, struct failure *failure);

/* Returns true if `name` is a device name or the name of an existing space. */
bool is_valid_space_name(struct string_slice name);

/* Thread heaps. When a thread dies, a later thread reuses its heap. */

#define GROUP_CACHE_BITS 13 /* Under `stowage run`, a real program has thousands of distinct stacks. */
#define SHORT_LABEL_CAPACITY 48
#define MAX_REGION_DEPTH 64

/* A thread's state for one space. A child space has no `cache`, and uses that of its root. */
struct thread_space_state {
    struct thread_counter *counter;
    struct thread_cache *cache;
};

struct thread_heap {
    /* The current batch of block ids. Another thread can end the batch early by zeroing `id_limit`. */
    uint64_t next_id;
    _Atomic uint64_t id_limit;
    uint64_t region_hash; /* 0 outside any region. */
    struct thread_counter host_counter;

    /* A direct-mapped cache of groups, indexed by the addresses of a call's arguments, and the table of all groups. */
    struct allocation_group *group_cache[1 << GROUP_CACHE_BITS];
    struct allocation_group *groups;
    size_t creations_until_sweep;

    struct array spaces; /* Of struct thread_space_state, indexed by `space->index`. */
    unsigned number;
    struct thread_heap *next;

    size_t region_depth;
    uint16_t region_ends[MAX_REGION_DEPTH + 1];
    char region[LABEL_CAPACITY];

    struct thread_cache host_cache;

    /* Buffers for stow_labelf(). A short label is hashed to a slot, so equal labels get the same address. */
    char long_label[LABEL_CAPACITY];
    char short_labels[256][SHORT_LABEL_CAPACITY];
};

/* NULL until the thread has called get_thread_heap(). */
INTERNAL THREAD_LOCAL struct thread_heap *current_heap;

struct thread_heap *attach_thread_heap(void);

/* Returns the calling thread's heap, creating it on first use, or NULL if metadata allocation fails. */
static inline struct thread_heap *get_thread_heap(void)
{
    return likely(current_heap) ? current_heap : attach_thread_heap();
}

/* Returns a zeroed state if the thread has not used `space`, which must not be the host space. */
static inline struct thread_space_state find_thread_space_state(const struct thread_heap *heap, const stow_space *space)
{
    const struct thread_space_state *spaces = heap->spaces.items;
    return space->index < heap->spaces.count ? spaces[space->index] : (struct thread_space_state){};
}

/* Returns NULL if get_thread_counter() has not yet created the counter. */
static inline struct thread_counter *find_thread_counter(struct thread_heap *heap, const stow_space *space)
{
    if (space == &host_space)
        return &heap->host_counter;
    return find_thread_space_state(heap, space).counter;
}

/* Both create their result on first use. They return NULL if `heap` is NULL or metadata allocation fails. */
struct thread_counter *get_thread_counter(struct thread_heap *heap, stow_space *space);
struct thread_cache *get_thread_cache(struct thread_heap *heap, const stow_space *space);

static inline bool has_available_id(const struct thread_heap *heap)
{
    return heap->next_id < load_relaxed(&heap->id_limit);
}

uint64_t allocate_block_id(struct thread_heap *heap);

/* Discards the unused ids of `heap`. Returns a bound that is above every id issued so far, and at most its next id. */
uint64_t end_id_batch(struct thread_heap *heap);

/* Returns the minimum id of blocks allocated by this process. Blocks with lower ids were inherited through fork(). */
uint64_t get_first_id_after_fork(void);

void reset_heaps_in_child(void);

/*
 * Allocation groups. Each group is owned by the thread that created it, which updates its totals with plain stores, and
 * which closes it some time after its last block is released.
 *
 * Groups are in type-stable memory, so a lookup that races with a release never reads invalid memory.
 */

struct atomic_totals {
    _Atomic uint64_t count, bytes;
};

struct usage_totals {
    uint64_t bytes, count;                     /* Live blocks. */
    uint64_t allocated_bytes, allocated_count; /* Cumulative since the process started. */
};

/* The recorder's state for one group. Protected by LOCK_GROUPS. */
struct group_poll_state {
    uint64_t event_count; /* Number of allocations and releases that `counted` includes. */
    struct series *series;
    struct usage_totals counted;
    unsigned active_polls; /* While the group shares a series: polls that found new blocks. */
    bool needs_stack_part; /* The series has no separate part for the group's stack yet. */
};

/* Flags for `mutable_strings`. */
enum {
    MUTABLE_LABEL = 1,
    MUTABLE_FILE = 2
};

struct allocation_group {
    /* The arguments of the last call that resolved to this group. Mutable strings are also compared by content. */
    const char *cached_label;
    const void *cached_location;
    int line;
    uint8_t mutable_strings;
    bool is_unlabeled;
    _Atomic bool kept;
    uint64_t region_hash;

    _Atomic(stow_space *) space;
    struct thread_heap *fast_owner; /* `owner` if the fast path may be used, otherwise NULL. */
    struct thread_counter *counter; /* The owner's counter for `space`, or NULL if out of memory. */
    _Atomic(const char *) label;

    alignas(CACHE_LINE) struct atomic_totals allocated;
    struct atomic_totals released; /* Releases by the owner. */
    unsigned pending_uses;         /* Calls on the owner's stack that are about to use the group. */
    unsigned cache_slot;           /* Index in `owner->group_cache`. */
    uint32_t tag_index;            /* The index stored in tags, or 0. It survives reuse of this memory. */
    uint64_t hash;

    alignas(CACHE_LINE) struct atomic_totals released_remotely;
    struct thread_heap *owner;
    _Atomic(const struct site *) site;
    _Atomic(const char *) region;
    uint64_t label_hash;
    bool captures_stacks; /* The label matches STOWAGE_STACKS. */

    /* Protected by LOCK_GROUPS. */
    unsigned retain_count;
    /* A released record with a lower id refers to an earlier group in this memory. */
    uint64_t min_block_id;
    struct allocation_group *next, *prev; /* Groups with the same label. */
    struct allocation_group *next_open, *prev_open;
    struct group_poll_state poll_state;

    UT_hash_handle hh;
};

struct group_key {
    stow_space *space;
    const char *label; /* NULL uses the text of `site` as the label. */
    const struct site *site;
    const char *region;
    uint64_t region_hash;
    bool kept;
};

/* The strings in the result stay valid while `group` has a live block. */
static inline struct group_key get_group_key(const struct allocation_group *group)
{
    return (struct group_key){.space = load_relaxed(&group->space),
                              .label = group->is_unlabeled ? NULL : load_relaxed(&group->label),
                              .site = load_relaxed(&group->site),
                              .region = load_relaxed(&group->region),
                              .region_hash = group->region_hash,
                              .kept = load_relaxed(&group->kept)};
}

/*
 * Returns the label that a block keeps when it is reallocated. The name of a site with code addresses depends on that
 * site, so an unlabelled block from one stays unlabelled.
 */
static inline const char *get_inherited_label(const char *label, const struct site *site)
{
    return unlikely(site->kind != SITE_SOURCE_LINE) && strcmp(label, site->text) == 0 ? NULL : label;
}

static inline unsigned get_group_cache_slot(const struct thread_heap *heap, const stow_space *space, const char *label,
                                            struct location site)
{
    uint64_t hash = ((uintptr_t)label + heap->region_hash) ^ (uintptr_t)space;
    hash += ((uintptr_t)site.pointer + (unsigned)site.line) << 20;
    return (unsigned)hash_to_index(hash, GROUP_CACHE_BITS);
}

/*
 * Returns the group cached for these argument addresses, or NULL. The caller must also check
 * are_cached_strings_unchanged().
 */
static inline struct allocation_group *find_cached_group(const struct thread_heap *heap, const stow_space *space,
                                                         const char *label, struct location site)
{
    struct allocation_group *group = heap->group_cache[get_group_cache_slot(heap, space, label, site)];
    bool is_match = group && group->cached_label == label && group->cached_location == site.pointer &&
                    group->line == site.line && load_relaxed(&group->space) == space &&
                    group->region_hash == heap->region_hash;
    return likely(is_match) ? group : NULL;
}

static inline bool has_group_label(const struct allocation_group *group, const char *label)
{
    if (!label || group->is_unlabeled)
        return !label && group->is_unlabeled;
    const char *stored = load_relaxed(&group->label);
    return stored == label || strcmp(stored, label) == 0;
}

/* Returns true if the cached label and file addresses of `group` still contain the same strings. */
static inline bool are_cached_strings_unchanged(const struct allocation_group *group)
{
    return (!(group->mutable_strings & MUTABLE_LABEL) ||
            strcmp(load_relaxed(&group->label), group->cached_label) == 0) &&
           (!(group->mutable_strings & MUTABLE_FILE) ||
            has_site_file(load_relaxed(&group->site), group->cached_location));
}

/* Finds or creates the group by the contents of its arguments, and caches it under their addresses. */
struct allocation_group *find_and_cache_group(struct thread_heap *heap, stow_space *space, const char *label,
                                              struct location site);

/* Returns the group for an allocation in the current region of `heap`, or NULL if metadata allocation fails. */
static inline struct allocation_group *get_allocation_group(struct thread_heap *heap, stow_space *space,
                                                            const char *label, struct location site)
{
    struct allocation_group *group = find_cached_group(heap, space, label, site);
    return group && are_cached_strings_unchanged(group) ? group : find_and_cache_group(heap, space, label, site);
}

/* Like get_group_by_key(), but adds the caller's stack to the site if the label matches STOWAGE_STACKS. */
struct allocation_group *get_group_with_stack(struct thread_heap *heap, struct group_key key);

/* Returns the group of `heap` with exactly `key`, creating it if needed, or NULL if metadata allocation fails. */
struct allocation_group *get_group_by_key(struct thread_heap *heap, struct group_key key);

static inline void add_to_totals(struct atomic_totals *totals, size_t bytes)
{
    add_single_writer(&totals->bytes, bytes);
    store_release(&totals->count, load_relaxed(&totals->count) + 1);
}

/* Returns true if the mean size of the allocations in `group` differs from `size`. */
static inline bool has_other_sizes(const struct allocation_group *group, size_t size)
{
    return load_relaxed(&group->allocated.bytes) != load_relaxed(&group->allocated.count) * size;
}

/* Counts a release of `bytes` by the thread that owns `heap`. `group` may be closed as soon as this returns. */
static inline void record_group_release(struct allocation_group *group, const struct thread_heap *heap, size_t bytes)
{
    if (group->owner == heap) {
        add_to_totals(&group->released, bytes);
        return;
    }
    add_relaxed(&group->released_remotely.bytes, bytes);
    add_release(&group->released_remotely.count, 1);
}

/* Adds the live bytes and live count of `group` to `*usage`. */
void add_group_usage(const struct allocation_group *group, stow_usage *usage);

/* Closes the groups of `heap` that have no live block. `heap` must belong to the calling thread or a dead thread. */
void sweep_unused_groups(struct thread_heap *heap);

/* Sets the callback that runs, under LOCK_GROUPS, just before a group is closed. Requires LOCK_GROUPS. */
void set_group_close_callback(void (*callback)(struct allocation_group *group));

/* Iterates over all open groups, oldest first. Pass NULL to get the first. Requires LOCK_GROUPS. */
struct allocation_group *get_next_group(const struct allocation_group *group);

#endif
