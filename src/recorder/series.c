/*
 * Sums the allocation groups of all threads into series. The number of series is bounded, and totals stay exact.
 *
 * When a site has too many labels, the excess labels share its overflow series, which has no label. When the table is
 * full, excess sites share one series that has no site. A label in an overflow series is promoted to its own series if
 * it is large or is used repeatedly.
 *
 * Blocks with a stack or a region are counted in a subseries, which has its own id. Subseries have separate limits,
 * beyond which the blocks are counted in the parent series.
 */
#include "recorder/recorder.h"

/* Once either limit is half used, a site gets few labels, which reserves the remaining capacity for new sites. */
constexpr size_t MAX_SERIES = 65536;
constexpr size_t MAX_SERIES_NAME_BYTES = 24 * MIB;
constexpr size_t MAX_LABELS_PER_SITE = 2048;
constexpr size_t MAX_LABELS_PER_SITE_WHEN_HALF_FULL = 4;

constexpr size_t MAX_SUBSERIES_BYTES = 12 * MIB;
constexpr unsigned MAX_REGIONS_PER_SERIES = 256;
constexpr size_t SUBSERIES_BASE_BYTES = 200; /* The size of a subseries' lines, excluding its names and frames. */
constexpr size_t BYTES_PER_FRAME_ID = 6;

/* Beyond this size, a stack gets a subseries only if it has live blocks or MIN_SUBSERIES_CHURN. Most have neither. */
constexpr size_t UNCONDITIONAL_SUBSERIES_BYTES = 128 * KIB;
constexpr size_t MIN_SUBSERIES_CHURN = 16 * MIB;

/* A label beyond its site's limit is promoted once it has allocated in this many polls, or has this many live bytes. */
constexpr unsigned PROMOTION_USE_COUNT = 3;
constexpr size_t MIN_PROMOTION_BYTES = MIB;

/* Protected by LOCK_GROUPS. */
static struct series *series_table, *changed_series;
static uint32_t next_id;
static size_t used_count, name_bytes, subseries_bytes;

/* Returns an upper bound on the size of `string` in JSON. `string` may be NULL. */
static size_t get_max_escaped_size(const char *string)
{
    size_t size = 0;
    for (; string && *string; string++)
        size += *string >= ' ' && *string <= '~' && *string != '"' && *string != '\\' ? 1 : 6;
    return size;
}

static size_t get_max_site_size(const struct site *site)
{
    return site ? get_max_escaped_size(site->text) : 0;
}

static struct series *find_series(const struct series_key *key)
{
    struct series *series;
    HASH_FIND(hh, series_table, key, sizeof *key, series);
    return series;
}

static struct series *add_series(const struct series_key *key)
{
    struct series *series = allocate_metadata(sizeof *series);
    if (!series)
        return NULL;
    series->key = *key;
    HASH_ADD(hh, series_table, key, sizeof *key, series);
    if (!IS_IN_HASH_TABLE(series)) {
        free_metadata(series, sizeof *series);
        return NULL;
    }
    retain_shared_string(key->label);
    retain_shared_string(key->region);
    series->parent = series;
    return series;
}

/* Counts only series with blocks. Each unused series is the overflow series of a site that has a used one. */
static bool is_table_fuller_than(size_t percent)
{
    return used_count >= MAX_SERIES * percent / 100 || name_bytes >= MAX_SERIES_NAME_BYTES * percent / 100;
}

/* Returns the series for the excess labels of `key.site`, or, if the table is full, the series for excess sites. */
static struct series *get_overflow_series(struct series_key key)
{
    key.label = NULL;
    struct series *overflow = find_series(&key);
    /* Runtime sites get an extra 1%, because in the shared series their blocks would count as the program's leaks. */
    if (!overflow && is_table_fuller_than(is_runtime_site(key.site) ? 101 : 100)) {
        key.site = NULL;
        overflow = find_series(&key);
    }
    return overflow ? overflow : add_series(&key);
}

static bool has_label_capacity(const struct series *overflow)
{
    size_t max_labels = is_table_fuller_than(50) ? MAX_LABELS_PER_SITE_WHEN_HALF_FULL : MAX_LABELS_PER_SITE;
    return overflow->label_count < max_labels && !is_table_fuller_than(100);
}

/* Each promotion by size raises `overflow->promotion_threshold`, which keeps the number of such promotions small. */
static bool is_label_promotable(const struct series *overflow, unsigned uses, uint64_t bytes)
{
    if (!overflow->key.site || is_table_fuller_than(75))
        return false;
    return (uses == PROMOTION_USE_COUNT && overflow->label_count < 2 * MAX_LABELS_PER_SITE) ||
           (bytes >= MIN_PROMOTION_BYTES && bytes > overflow->promotion_threshold);
}

static struct series *get_parent_series(const struct allocation_group *group, uint64_t bytes)
{
    struct series_key key = {.space = load_relaxed(&group->space),
                             .label = load_relaxed(&group->label),
                             .site = load_relaxed(&group->site)->without_stack,
                             .kept = load_relaxed(&group->kept)};
    /* An intercepted site is not symbolized yet, so its suppression is checked when its series is defined. */
    struct resolver resolver = get_resolver(is_intercepted_site(key.site));
    key.suppressed = resolve_site(key.site, key.label, &resolver).is_suppressed;
    struct series *series = find_series(&key), *overflow = series ? NULL : get_overflow_series(key);
    if (overflow &&
        (has_label_capacity(overflow) || is_label_promotable(overflow, group->poll_state.active_polls, bytes)) &&
        (series = add_series(&key))) {
        overflow->label_count++;
        if (bytes > overflow->promotion_threshold)
            overflow->promotion_threshold =
                max_size(bytes / 2, overflow->promotion_threshold + overflow->promotion_threshold / 64);
    }
    series = series ? series : overflow;
    if (series && !series->used) {
        series->used = true;
        used_count++;
        name_bytes += get_max_escaped_size(series->key.label) + get_max_site_size(series->key.site);
    }
    return series;
}

/* Regions may use only half of MAX_SUBSERIES_BYTES, so that names such as "step 12" leave capacity for stacks. */
static struct series *get_subseries(struct series *parent, const struct site *site, const char *region)
{
    struct series_key key = parent->key;
    key.site = key.site ? site : NULL;
    key.region = region[0] ? region : NULL;
    struct series *subseries = find_series(&key);
    if (!subseries && key.region &&
        (parent->region_count >= MAX_REGIONS_PER_SERIES || subseries_bytes >= MAX_SUBSERIES_BYTES / 2)) {
        key.region = NULL;
        subseries = find_series(&key);
    }
    if (subseries || subseries_bytes >= MAX_SUBSERIES_BYTES || !(subseries = add_series(&key)))
        return subseries ? subseries : parent;
    subseries->parent = parent;
    parent->region_count += key.region != NULL;
    subseries_bytes += SUBSERIES_BASE_BYTES + get_max_escaped_size(key.label) + get_max_site_size(key.site) +
                       get_max_escaped_size(key.region) + (site->stack ? BYTES_PER_FRAME_ID * site->stack->depth : 0);
    return subseries;
}

static bool is_subseries_needed(const struct usage_totals *now)
{
    return now->count > 0 || now->allocated_bytes >= MIN_SUBSERIES_CHURN;
}

COLD static struct series *assign_series(struct allocation_group *group, const struct usage_totals *now)
{
    struct series *series = get_parent_series(group, now->bytes);
    const struct site *site = load_relaxed(&group->site);
    group->poll_state.needs_stack_part =
        site->stack && subseries_bytes > UNCONDITIONAL_SUBSERIES_BYTES && !is_subseries_needed(now);
    if (series)
        series = get_subseries(series, group->poll_state.needs_stack_part ? site->without_stack : site,
                               load_relaxed(&group->region));
    if (series && !series->has_id) {
        series->has_id = true;
        series->id = next_id++;
    }
    return series;
}

/*
 * Writers update bytes before counts, so byte totals that are read after this call include every event that it counts.
 */
static uint64_t count_group_events(const struct allocation_group *group)
{
    return load_acquire(&group->allocated.count) + load_acquire(&group->released.count) +
           load_acquire(&group->released_remotely.count);
}

static void mark_series_changed(struct series *series)
{
    if (!series->changed) {
        series->changed = true;
        LL_PREPEND2(changed_series, series, next_changed);
    }
}

/*
 * Moves the live totals to the new series. The allocated totals stay in the overflow series, so churn never decreases.
 */
COLD static void promote_label_if_eligible(struct allocation_group *group, const struct usage_totals *now)
{
    struct group_poll_state *poll = &group->poll_state;
    struct series *overflow = poll->series, *promoted;
    if (now->allocated_count == poll->counted.allocated_count)
        return;
    poll->active_polls++;
    if (poll->active_polls != PROMOTION_USE_COUNT &&
        !is_label_promotable(overflow->parent, poll->active_polls, now->bytes))
        return;
    if (!(promoted = assign_series(group, now)) || promoted == overflow)
        return;
    overflow->totals.bytes -= poll->counted.bytes;
    overflow->totals.count -= poll->counted.count;
    mark_series_changed(overflow);
    poll->counted.bytes = poll->counted.count = 0;
    poll->series = promoted;
}

static void apply_group_changes(struct allocation_group *group, uint64_t events)
{
    struct group_poll_state *poll = &group->poll_state;
    stow_usage live = {0};
    add_group_usage(group, &live);
    struct usage_totals now = {live.live_bytes, live.live_count, load_relaxed(&group->allocated.bytes),
                               load_relaxed(&group->allocated.count)};
    /* The group can change series without moving its totals, because it had no live blocks in the old one. */
    if (poll->needs_stack_part && is_subseries_needed(&now))
        poll->series = NULL;
    if (!poll->series && !(poll->series = assign_series(group, &now)))
        return;
    if (unlikely(!poll->series->key.label))
        promote_label_if_eligible(group, &now);
    struct series *series = poll->series;
    series->totals.bytes += now.bytes - poll->counted.bytes;
    series->totals.count += now.count - poll->counted.count;
    series->totals.allocated_bytes += now.allocated_bytes - poll->counted.allocated_bytes;
    series->totals.allocated_count += now.allocated_count - poll->counted.allocated_count;
    poll->counted = now;
    poll->event_count = events;
    mark_series_changed(series);
}

static void poll_group(struct allocation_group *group)
{
    uint64_t events = count_group_events(group);
    if (events != group->poll_state.event_count)
        apply_group_changes(group, events);
}

void set_series_tracking(bool is_enabled)
{
    acquire_lock(LOCK_GROUPS);
    set_group_close_callback(is_enabled ? poll_group : nullptr);
    release_lock(LOCK_GROUPS);
}

size_t poll_series(void (*visit)(const struct series *series))
{
    size_t count = 0;
    acquire_lock(LOCK_GROUPS);
    for (struct allocation_group *group = NULL; (group = get_next_group(group)); count++)
        poll_group(group);
    for (; changed_series; changed_series = changed_series->next_changed) {
        changed_series->changed = false;
        visit(changed_series);
    }
    release_lock(LOCK_GROUPS);
    return count;
}

uint64_t get_recorded_series_id(const struct group_snapshot *group)
{
    acquire_lock(LOCK_GROUPS);
    const struct series *series = group->allocation_group->poll_state.series;
    release_lock(LOCK_GROUPS);
    return series ? series->id : NO_SERIES;
}
