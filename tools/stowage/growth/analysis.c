/*
 * Applies the growth test to a profile: to each name, to the sum of each site's labels (which finds a leak under
 * unique labels), to the sum of each label's sites, and to the resident size.
 */
#include <math.h>

#include "growth/growth.h"

constexpr size_t MIN_STABLE_PER_RECURRING = 4;
constexpr size_t MIN_POINT_COUNT = 4;
constexpr double MIN_RESIDENT_GAIN = 8 << 20;
constexpr double PAGE_BYTES = 4096;

/* The final resident size is the minimum over the last 1/TAIL_DIVISOR of the cells. */
constexpr size_t TAIL_DIVISOR = 16;

/* The state of one series during a scan. */
struct candidate {
    struct growth growth; /* Of the series alone. */
    bool is_explained;    /* The growth of a group includes the series. */
};

struct growth_search {
    struct arena *arena;
    const struct series *groups;
    struct scan *scan;
    struct candidate *candidates; /* Indexed by the `index` of each series in `groups`. */
    struct finding *findings;
};

static struct candidate *get_candidate(const struct growth_search *search, const struct series *series)
{
    return &search->candidates[series->index];
}

static bool is_flat(const struct growth_search *search, const struct series *series)
{
    return get_candidate(search, series)->growth.kind == TREND_FLAT;
}

/* Returns whether `series` has a label, and grew again after it had shrunk. */
static bool is_recurring(const struct series *series)
{
    bool has_fallen = false;
    for (size_t i = 1; series->name.label && i < series->point_count; i++) {
        if (has_fallen && series->points[i].bytes > series->points[i - 1].bytes)
            return true;
        has_fallen |= series->points[i].bytes < series->points[i - 1].bytes;
    }
    return false;
}

/* Blocks that were resized to 0 bytes have released their memory, so their rising count is not a leak. */
static bool has_emptied_blocks(struct series_list members)
{
    for (size_t i = 0; i < members.count; i++) {
        const struct series *series = members.items[i];
        if (series->name.label && series->points[0].bytes > 0 && series->live.bytes == 0 && series->live.count > 0)
            return true;
    }
    return false;
}

/* Classifies the sum of the unexplained `members`: the flat ones, or all of them if `with_rising` is true. */
static struct growth classify_sum(const struct growth_search *search, struct series_list members, bool with_rising)
{
    bool with_blocks = !has_emptied_blocks(members);
    clear_scan(search->scan);
    for (size_t i = 0; i < members.count; i++)
        if (!get_candidate(search, members.items[i])->is_explained &&
            (with_rising || is_flat(search, members.items[i])))
            add_to_scan(search->scan, members.items[i], with_blocks);
    return classify_scan(search->scan);
}

/*
 * A group grows if the sum of its flat members grows. It also grows if its rising members account for only the latest
 * part of the total gain, as when each phase of a run leaks under a different label.
 */
static struct growth classify_group(const struct growth_search *search, struct series_list members)
{
    double member_gain = 0;
    bool has_rising_member = false, covers_all_members = false;
    for (size_t i = 0; i < members.count; i++) {
        const struct growth *member_growth = &get_candidate(search, members.items[i])->growth;
        member_gain += member_growth->kind == TREND_GROWING ? (double)get_growth_weight(member_growth) : 0;
        has_rising_member |= member_growth->kind >= TREND_RISING;
    }
    struct growth growth = classify_sum(search, members, false);
    if (growth.kind != TREND_GROWING && has_rising_member) {
        struct growth total = classify_sum(search, members, true);
        covers_all_members = total.kind == TREND_GROWING && member_gain < 0.6 * (double)get_growth_weight(&total);
        growth = covers_all_members ? total : growth;
    }
    for (size_t i = 0; growth.kind == TREND_GROWING && i < members.count; i++)
        get_candidate(search, members.items[i])->is_explained |=
            covers_all_members || is_flat(search, members.items[i]);
    return growth;
}

/* Omits a small number of recurring members, such as temporaries, whose excursions would hide a leak in the others. */
static struct growth classify_stable_members(const struct growth_search *search, struct series_list members)
{
    struct series_list stable = {};
    for (size_t i = 0; i < members.count; i++)
        if (!is_recurring(members.items[i]))
            APPEND(stable.items, stable.count, members.items[i]);
    size_t recurring_count = members.count - stable.count;
    struct growth growth = {};
    if (recurring_count > 0 && stable.count >= MIN_STABLE_PER_RECURRING * recurring_count)
        growth = classify_group(search, stable);
    free(stable.items);
    return growth;
}

struct amount compute_series_gain(const struct series *series, const struct growth *growth)
{
    struct amount first = growth->first_sample ? get_amount_at(series, growth->first_sample - 1) : (struct amount){};
    return subtract_amount(get_amount_at(series, growth->last_sample), first);
}

/* Returns the site of the member that contributed most to `growth`, or NULL. */
static const char *find_largest_site(const struct growth_search *search, struct series_list members,
                                     const struct growth *growth)
{
    const struct series *largest = NULL;
    for (size_t i = 0; i < members.count; i++) {
        const struct series *series = members.items[i];
        if ((get_candidate(search, series)->is_explained || is_flat(search, series)) &&
            (!largest || compute_series_gain(series, growth).bytes > compute_series_gain(largest, growth).bytes))
            largest = series;
    }
    return largest ? largest->name.site : NULL;
}

/* Returns NULL if the labels differ. Members of one site can share a label if only some of them are kept. */
static const char *find_common_label(struct series_list members)
{
    for (size_t i = 1; i < members.count; i++)
        if (members.items[i]->name.label != members.items[0]->name.label)
            return NULL;
    return members.items[0]->name.label;
}

/* Replaces `*result` with `candidate` if its trend is more severe, or equally severe with at least the same gain. */
static void merge_growth_results(struct growth *result, struct growth candidate)
{
    if (candidate.kind > result->kind ||
        (candidate.kind == result->kind && get_growth_weight(&candidate) >= get_growth_weight(result)))
        *result = candidate;
}

static void record_finding(struct growth_search *search, struct name name, struct growth growth)
{
    if (growth.kind != TREND_FLAT)
        merge_growth_results(&GET_BY_NAME(search->arena, search->findings, name)->growth, growth);
}

static void scan_group(struct growth_search *search, const struct series *group)
{
    /* A single labelled member was already tested alone. */
    if (group->members.count == 1 && group->members.items[0]->name.label)
        return;
    struct growth growth = classify_stable_members(search, group->members);
    if (growth.kind != TREND_GROWING)
        merge_growth_results(&growth, classify_group(search, group->members));
    if (growth.kind == TREND_FLAT)
        return;
    struct name name = group->name;
    if (name.label)
        name.site = find_largest_site(search, group->members, &growth);
    name.label = find_common_label(group->members);
    record_finding(search, name, growth);
}

static bool is_testable(const struct series *series)
{
    return !series->name.is_suppressed && series->point_count > 0;
}

static bool get_site_key(const struct series *series, struct series_key *key)
{
    key->name = (struct name){.space = series->name.space, .site = series->name.site, .library = series->name.library};
    return is_testable(series);
}

static bool get_label_key(const struct series *series, struct series_key *key)
{
    key->name =
        (struct name){.space = series->name.space, .label = series->name.label, .library = series->name.library};
    return is_testable(series) && series->name.label;
}

static void scan_series(struct scan *scan, void *context)
{
    struct growth_search *search = context;
    struct arena scratch = {};
    search->scan = scan;
    search->candidates = allocate_in_arena(&scratch, count_items(search->groups), sizeof *search->candidates);
    FOR_EACH (const struct series, series, search->groups) {
        if (is_testable(series) && series->point_count >= MIN_POINT_COUNT && series->name.label) {
            clear_scan(scan);
            add_to_scan(scan, series, true);
            get_candidate(search, series)->growth = classify_scan(scan);
        }
    }
    FOR_EACH (const struct series, group, group_by(&scratch, search->groups, get_site_key))
        scan_group(search, group);
    FOR_EACH (const struct series, group, group_by(&scratch, search->groups, get_label_key))
        scan_group(search, group);
    FOR_EACH (const struct series, series, search->groups)
        if (!get_candidate(search, series)->is_explained)
            record_finding(search, series->name, get_candidate(search, series)->growth);
    free_arena(&scratch);
}

struct finding *find_growth(struct analysis *analysis, const struct series *groups)
{
    struct growth_search search = {.arena = &analysis->arena, .groups = groups};
    if (groups)
        for_each_scan(analysis->profile, scan_series, &search);
    return search.findings;
}

static double get_resident_value(const struct sample *sample)
{
    return (double)sample->resident_bytes;
}

static double get_tracked_value(const struct sample *sample)
{
    return (double)sample->tracked_bytes;
}

/* Rounds to pages, so that freeing a few tracked bytes does not count as the onset of untracked growth. */
static double get_untracked_value(const struct sample *sample)
{
    return round(fmax(get_resident_value(sample) - get_tracked_value(sample), 0) / PAGE_BYTES) * PAGE_BYTES;
}

/* `scan->bytes` must contain the resident size. */
static double measure_late_rise(const struct scan *scan)
{
    double early_max = 0, final_min = INFINITY;
    for (size_t cell = 0; cell < scan->cell_count; cell++) {
        if (cell < scan->cell_count / 2)
            early_max = fmax(early_max, scan->bytes.values[cell]);
        else if (cell >= scan->cell_count - scan->cell_count / TAIL_DIVISOR - 1)
            final_min = fmin(final_min, scan->bytes.values[cell]);
    }
    return early_max > 0 ? final_min - early_max : 0;
}

static void scan_untracked_memory(struct scan *scan, struct analysis *analysis)
{
    load_metric(scan, get_untracked_value);
    struct trend trend = detect_signal_trend(scan, &scan->bytes);
    if (trend.kind != TREND_GROWING || trend.gain < MIN_RESIDENT_GAIN)
        return;
    /* Stowage's records are outside the pool, so tracked growth causes some untracked growth. */
    load_metric(scan, get_tracked_value);
    if (trend.gain > compute_typical_gain(scan->bytes.values, scan->cell_count, trend.onset))
        merge_growth_results(&analysis->untracked, convert_trend_to_growth(scan, trend, false));
}

static void scan_resident_memory(struct scan *scan, void *context)
{
    struct analysis *analysis = context;
    load_metric(scan, get_resident_value);
    struct trend trend = detect_signal_trend(scan, &scan->bytes);
    if (trend.gain >= MIN_RESIDENT_GAIN)
        merge_growth_results(&analysis->resident, convert_trend_to_growth(scan, trend, false));
    double late_rise = measure_late_rise(scan);
    if (late_rise >= MIN_RESIDENT_GAIN)
        analysis->late_rise_bytes = max_u64(analysis->late_rise_bytes, (uint64_t)late_rise);
    scan_untracked_memory(scan, analysis);
}

struct analysis analyze_growth(const struct profile *profile)
{
    struct analysis analysis = {.profile = profile};
    analysis.findings = find_growth(&analysis, profile->series);
    attribute_runtime_growth(&analysis);
    analysis.is_judgeable = for_each_scan(profile, scan_resident_memory, &analysis);
    return analysis;
}
