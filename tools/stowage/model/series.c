/* Sums series into groups, and divides groups among their callers. */
#include <math.h>

#include "model/model.h"

/* The library does not sample the stacks of blocks of at least this size: MIN_LARGE_BLOCK_SIZE in src/stack/stack.c. */
constexpr uint64_t MIN_UNSAMPLED_BLOCK_SIZE = 16384;

/* A table item: the blocks that share a stack prefix, of which only a random sample has complete stacks. */
struct population {
    UT_hash_handle hh;
    const struct call_stack *prefix;
    struct amount unsampled, sampled;
    struct amount visited;     /* The part of `sampled` that extrapolate_sample() has processed. */
    struct amount distributed; /* The part of `unsampled` that was assigned to `visited`. */
};

static bool is_better_path(const struct reachability *candidate, const struct reachability *current)
{
    if (!candidate->held_by || !current->held_by)
        return candidate->held_by != NULL;
    if (candidate->held_bytes != current->held_bytes)
        return candidate->held_bytes > current->held_bytes;
    return candidate->held_by->length < current->held_by->length;
}

void add_reachability(struct reachability *sum, const struct reachability *addend)
{
    add_amount(&sum->orphaned, addend->orphaned);
    if (is_better_path(addend, sum)) {
        sum->held_by = addend->held_by;
        sum->held_bytes = addend->held_bytes;
    }
}

void add_provenance(struct provenance *sum, const struct provenance *addend)
{
    if (!addend->region)
        return;
    if (!sum->region)
        *sum = *addend;
    if (sum->region != addend->region)
        sum->region = "";
    sum->first_step = min_u64(sum->first_step, addend->first_step);
    sum->last_step = max_u64(sum->last_step, addend->last_step);
}

struct series *group_by(struct arena *arena, const struct series *table, key_function *get_key)
{
    struct series *groups = NULL;
    FOR_EACH (const struct series, series, table) {
        struct series_key key = {};
        if (!get_key(series, &key))
            continue;
        struct series *group = GET_BY_KEY(arena, groups, key);
        if (group->members.count == 0)
            group->index = count_items(groups) - 1;
        APPEND_IN(arena, group->members.items, group->members.count, series);
        add_amount(&group->live, series->live);
        add_amount(&group->allocated, series->allocated);
        add_reachability(&group->reachability, &series->reachability);
        add_provenance(&group->provenance, &series->provenance);
    }
    return groups;
}

static int compare_indices(const void *first, const void *second)
{
    return compare_u64(*(const size_t *)first, *(const size_t *)second);
}

/*
 * Adds the change at each point of each of `members` to `deltas`, which is indexed by sample. A negative change wraps,
 * but the running sum of the changes does not. Lists the changed samples in `samples`, and returns their number.
 */
static size_t collect_deltas(struct series_list members, struct point *deltas, size_t *samples)
{
    size_t count = 0;
    for (size_t i = 0; i < members.count; i++) {
        const struct series *member = members.items[i];
        struct point previous = {};
        for (size_t j = 0; j < member->point_count; previous = member->points[j++]) {
            const struct point *point = &member->points[j];
            struct point *delta = &deltas[point->sample];
            if (delta->sample++ == 0) /* In a delta, this field counts the contributing points. */
                samples[count++] = point->sample;
            delta->bytes += point->bytes - previous.bytes;
            delta->count += point->count - previous.count;
            delta->low += point->low - previous.bytes;
            delta->high += point->high - previous.bytes;
        }
    }
    qsort(samples, count, sizeof *samples, compare_indices);
    return count;
}

void sum_points(struct arena *arena, struct series *groups, size_t sample_count)
{
    struct point *deltas = allocate_zeroed(sample_count, sizeof *deltas);
    size_t *samples = allocate_zeroed(sample_count, sizeof *samples);
    FOR_EACH (struct series, group, groups) {
        if (group->members.count == 1) {
            group->points = group->members.items[0]->points;
            group->point_count = group->members.items[0]->point_count;
            continue;
        }
        group->point_count = collect_deltas(group->members, deltas, samples);
        group->points = allocate_in_arena(arena, group->point_count, sizeof *group->points);
        struct point sum = {};
        for (size_t i = 0; i < group->point_count; i++) {
            struct point *delta = &deltas[samples[i]];
            sum = (struct point){samples[i], sum.bytes + delta->bytes, sum.count + delta->count, sum.bytes + delta->low,
                                 sum.bytes + delta->high};
            group->points[i] = sum;
            *delta = (struct point){};
        }
    }
    free(deltas);
    free(samples);
}

/* Returns NULL for a stack that is only a prefix of other stacks, since it differs from none of them. */
static const struct call_stack *get_complete_stack(const struct series *series)
{
    const struct captured_stack *stack = series->key.stack;
    return stack && stack->mode != CAPTURE_PREFIX_ONLY ? stack->calls : NULL;
}

static const struct call_stack *find_most_frequent_stack(struct series_list members, const struct call_stack *excluded)
{
    const struct series *result = NULL;
    for (size_t i = 0; i < members.count; i++) {
        const struct call_stack *stack = get_complete_stack(members.items[i]);
        if (stack && stack != excluded && (!result || members.items[i]->allocated.count > result->allocated.count))
            result = members.items[i];
    }
    return result ? get_complete_stack(result) : NULL;
}

/* The series in `members` must be writable. */
static void set_divergences(struct series_list members)
{
    const struct call_stack *most_frequent = find_most_frequent_stack(members, NULL);
    const struct call_stack *second = find_most_frequent_stack(members, most_frequent);
    if (!second)
        return;
    size_t first = SIZE_MAX;
    for (size_t i = 0; i < members.count; i++) {
        struct series *member = (struct series *)members.items[i];
        const struct call_stack *stack = get_complete_stack(member);
        if (!stack)
            continue;
        member->divergence.from_most_frequent =
            count_common_frames(stack, stack == most_frequent ? second : most_frequent);
        first = min_u64(first, member->divergence.from_most_frequent);
    }
    for (size_t i = 0; i < members.count; i++)
        ((struct series *)members.items[i])->divergence.first = first;
}

static bool get_name_key(const struct series *series, struct series_key *key)
{
    key->name = series->name;
    return true;
}

struct series *group_by_name(struct arena *arena, struct series *table, size_t sample_count)
{
    struct series *groups = group_by(arena, table, get_name_key);
    sum_points(arena, groups, sample_count);
    FOR_EACH (const struct series, group, groups)
        set_divergences(group->members);
    return groups;
}

struct series *find_group(const struct series *groups, struct name name)
{
    return find_item(groups, &(struct series_key){.name = name}, sizeof(struct series_key));
}

static int compare_ranked_series(const void *first, const void *second)
{
    const struct ranked_series *a = first, *b = second;
    return a->value != b->value ? compare_u64(b->value, a->value) : compare_u64(a->series->index, b->series->index);
}

struct ranked_series *rank_series(const struct series *groups, uint64_t (*get_value)(const struct series *series))
{
    struct ranked_series *ranking = allocate_zeroed(count_items(groups), sizeof *ranking);
    FOR_EACH (const struct series, group, groups)
        ranking[group->index] = (struct ranked_series){group, get_value(group)};
    qsort(ranking, count_items(groups), sizeof *ranking, compare_ranked_series);
    return ranking;
}

void append_point(struct arena *arena, struct series *series, size_t sample, uint64_t bytes)
{
    if (series->point_count == 0 || series->points[series->point_count - 1].sample < sample)
        APPEND_IN(arena, series->points, series->point_count, ((struct point){sample, bytes, 0, bytes, bytes}));
    series->live.bytes = bytes;
}

struct amount get_amount_at(const struct series *series, size_t sample)
{
    size_t low = 0, high = series->point_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (series->points[middle].sample <= sample)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 ? (struct amount){series->points[low - 1].bytes, series->points[low - 1].count} : (struct amount){};
}

uint64_t get_max_bytes(const struct series *series)
{
    uint64_t max_bytes = series->live.bytes;
    for (size_t i = 0; i < series->point_count; i++)
        max_bytes = max_u64(max_bytes, series->points[i].high);
    return max_bytes;
}

static uint64_t get_max_count(const struct series *series)
{
    uint64_t max_count = series->live.count;
    for (size_t i = 0; i < series->point_count; i++)
        max_count = max_u64(max_count, series->points[i].count);
    return max_count;
}

struct amount measure_series(const struct series *series, enum measure measure)
{
    switch (measure) {
    case MEASURE_LIVE:
        return series->live;
    case MEASURE_ORPHANED:
        return series->reachability.orphaned;
    case MEASURE_NOT_ORPHANED:
        return subtract_amount(series->live, series->reachability.orphaned);
    case MEASURE_ALLOCATED:
        return series->allocated;
    case MEASURE_ALLOCATED_OR_SEEN:
        return (struct amount){max_u64(series->allocated.bytes, get_max_bytes(series)),
                               max_u64(series->allocated.count, get_max_count(series))};
    }
    unreachable();
}

void add_caller(struct arena *arena, struct callers *callers, const struct caller *addend)
{
    struct caller *sum = GET_BY_KEY(arena, callers->stacks, addend->stack);
    add_amount(&sum->amount, addend->amount);
    if (addend->is_estimate)
        sum->exact_length = sum->is_estimate ? min_u64(sum->exact_length, addend->exact_length) : addend->exact_length;
    sum->is_estimate |= addend->is_estimate;
    sum->divergence.first = max_u64(sum->divergence.first, addend->divergence.first);
    sum->divergence.from_most_frequent =
        max_u64(sum->divergence.from_most_frequent, addend->divergence.from_most_frequent);
}

void add_region(struct arena *arena, struct callers *callers, const char *region, struct amount amount)
{
    add_amount(&GET_BY_NAME(arena, callers->regions, (struct name){.label = region})->amount, amount);
}

/*
 * Advances `*distributed` to `total * numerator / denominator`, and returns the increase. Rounding the running sum
 * makes the shares add up to exactly `total`.
 */
static uint64_t take_next_share(uint64_t total, uint64_t numerator, uint64_t denominator, uint64_t *distributed)
{
    uint64_t previous = *distributed;
    uint64_t target = numerator >= denominator ? total : (uint64_t)roundl((long double)total * numerator / denominator);
    *distributed = max_u64(min_u64(target, total), previous);
    return *distributed - previous;
}

/* Returns `sample` plus its proportional share of the unsampled blocks of `population`. */
static struct amount extrapolate_sample(struct population *population, struct amount sample)
{
    add_amount(&population->visited, sample);
    struct amount share = {take_next_share(population->unsampled.bytes, population->visited.bytes,
                                           population->sampled.bytes, &population->distributed.bytes),
                           take_next_share(population->unsampled.count, population->visited.count,
                                           population->sampled.count, &population->distributed.count)};
    add_amount(&sample, share);
    return sample;
}

/* Any stack with a sampled prefix may account for some of the unsampled blocks, unless its blocks are large. */
static void add_stack(struct arena *arena, struct callers *callers, struct population *populations,
                      const struct series *series, struct amount amount)
{
    const struct captured_stack *stack = series->key.stack;
    struct caller caller = {.stack = stack->calls, .amount = amount, .divergence = series->divergence};
    struct population *population = FIND_BY_KEY(populations, stack->prefix);
    if (population && population->unsampled.count > 0) {
        if (stack->mode == CAPTURE_PREFIX_ONLY && population->sampled.count > 0)
            return;
        if (stack->mode == CAPTURE_SAMPLED)
            caller.amount = extrapolate_sample(population, amount);
        caller.exact_length = stack->prefix->length;
        caller.is_estimate = stack->mode != CAPTURE_ALWAYS || amount.bytes / amount.count < MIN_UNSAMPLED_BLOCK_SIZE;
    }
    add_caller(arena, callers, &caller);
}

/* `amounts` has one element for each of `members`. */
static void add_member_amounts(struct arena *arena, struct callers *callers, struct series_list members,
                               const struct amount *amounts)
{
    struct arena scratch = {};
    struct population *populations = NULL;
    for (size_t i = 0; i < members.count; i++) {
        const struct captured_stack *stack = members.items[i]->key.stack;
        if (amounts[i].count == 0 || !stack || stack->mode == CAPTURE_ALWAYS)
            continue;
        struct population *population = GET_BY_KEY(&scratch, populations, stack->prefix);
        add_amount(stack->mode == CAPTURE_SAMPLED ? &population->sampled : &population->unsampled, amounts[i]);
    }
    for (size_t i = 0; i < members.count; i++) {
        const struct series *member = members.items[i];
        if (amounts[i].count > 0 && member->key.stack)
            add_stack(arena, callers, populations, member, amounts[i]);
        if (amounts[i].count > 0 && member->key.region)
            add_region(arena, callers, member->key.region, amounts[i]);
    }
    free_arena(&scratch);
}

void add_callers(struct arena *arena, struct callers *callers, struct series_list members, enum measure measure)
{
    struct amount *amounts = allocate_zeroed(members.count, sizeof *amounts);
    for (size_t i = 0; i < members.count; i++)
        amounts[i] = measure_series(members.items[i], measure);
    add_member_amounts(arena, callers, members, amounts);
    free(amounts);
}

void add_callers_at(struct arena *arena, struct callers *callers, struct series_list members, size_t sample)
{
    struct amount *amounts = allocate_zeroed(members.count, sizeof *amounts);
    for (size_t i = 0; i < members.count; i++)
        amounts[i] = get_amount_at(members.items[i], sample);
    add_member_amounts(arena, callers, members, amounts);
    free(amounts);
}

/* Ties are broken by site, so that the result does not depend on the order of the files. */
static int compare_callers(const void *first, const void *second)
{
    const struct caller *a = first, *b = second;
    if (a->amount.bytes != b->amount.bytes)
        return compare_u64(b->amount.bytes, a->amount.bytes);
    if (a->amount.count != b->amount.count)
        return compare_u64(b->amount.count, a->amount.count);
    size_t common_count = count_common_frames(a->stack, b->stack);
    if (common_count == a->stack->length || common_count == b->stack->length)
        return compare_u64(a->stack->length, b->stack->length);
    return strcmp(a->stack->frames[common_count]->site, b->stack->frames[common_count]->site);
}

void sort_callers(struct callers *callers)
{
    sort_items(&callers->stacks, compare_callers);
    sort_by_weight(&callers->regions, get_named_bytes);
}
