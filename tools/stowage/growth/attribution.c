/*
 * Attributes growth to calls and callers. Memory of a runtime that keeps growing under one call of the program is
 * reported for that call, as when each step creates an MPI datatype and never frees it.
 */
#include <math.h>

#include "growth/growth.h"

/* The library samples the stack of one in this many small blocks: see SAMPLE_RATE_BITS in src/stack/stack.c. */
constexpr double STACK_SAMPLING_PERIOD = 32;

constexpr size_t INTERVAL_COUNT = 4;

/* The callers of a finding before its rise, and at the end of each of INTERVAL_COUNT equal intervals of the rise. */
struct caller_history {
    struct callers at[INTERVAL_COUNT + 1];
};

/* ---- Calls into runtimes ---- */

/* The stack of a runtime's block starts with one address in the runtime. Returns NULL if no call is responsible. */
static const struct stack_frame *find_program_call(const struct captured_stack *stack)
{
    const struct call_stack *calls = stack->calls;
    size_t index = stack->first_address_length;
    if (index == 0 || index >= calls->length)
        return NULL;
    while (index + 1 < calls->length && (calls->frames[index]->is_internal || calls->frames[index]->is_wrapper))
        index++;
    const struct stack_frame *call = calls->frames[skip_wrappers(calls, index)];
    return call->is_suppressed ? NULL : call;
}

static bool get_call_key(const struct series *series, struct series_key *key)
{
    bool is_runtime = series->name.library && !series->name.is_suppressed;
    const struct stack_frame *call = is_runtime && series->key.stack ? find_program_call(series->key.stack) : NULL;
    if (!call)
        return false;
    *key = series->key;
    key->name = (struct name){.space = series->name.space, .label = call->function, .site = call->site};
    return true;
}

/* Returns the runtime that owns the first series in `call`, an item of `runtime_calls`. */
static const char *get_runtime(const struct series *call)
{
    return call->members.items[0]->members.items[0]->name.library;
}

/* A runtime frees all its memory when it is finalized, so a rise that lasted until the last quarter still counts. */
static bool is_growing_until_finalization(const struct profile *profile, const struct growth *growth)
{
    return growth->kind == TREND_GROWING || (growth->kind == TREND_ROSE && growth->by_time &&
                                             profile->samples[growth->last_sample].ms >= profile->ms / 4 * 3);
}

/* Returns whether calls account for at least half of the gain of `item`, a finding for a runtime. */
static bool is_explained_by_calls(const void *item, const void *call_gains)
{
    const struct finding *finding = item;
    const struct named_amount *gains = call_gains;
    const struct named_amount *gain =
        FIND_BY_NAME(gains, {.space = finding->name.space, .library = finding->name.library});
    return gain && gain->amount.bytes >= finding->growth.gained.bytes / 2;
}

void attribute_runtime_growth(struct analysis *analysis)
{
    const struct profile *profile = analysis->profile;
    struct arena *arena = &analysis->arena;
    if (profile->is_dump)
        return;
    struct series *calls_by_stack = group_by(arena, profile->series_by_stack, get_call_key);
    sum_points(arena, calls_by_stack, profile->sample_count);
    analysis->runtime_calls = group_by_name(arena, calls_by_stack, profile->sample_count);

    struct named_amount *call_gains = NULL;
    FOR_EACH (const struct finding, candidate, find_growth(analysis, analysis->runtime_calls)) {
        const struct series *call = find_group(analysis->runtime_calls, candidate->name);
        const struct finding *existing = FIND_BY_NAME(analysis->findings, candidate->name);
        if (!call || !is_growing_until_finalization(profile, &candidate->growth) ||
            (existing && existing->growth.kind == TREND_GROWING))
            continue;
        struct finding *finding = GET_BY_NAME(arena, analysis->findings, candidate->name);
        finding->growth = candidate->growth;
        finding->growth.kind = TREND_GROWING;
        finding->runtime = get_runtime(call);
        struct name runtime = {.space = finding->name.space, .library = finding->runtime};
        add_amount(&GET_BY_NAME(arena, call_gains, runtime)->amount, finding->growth.gained);
    }
    remove_items(arena, &analysis->findings, is_explained_by_calls, call_gains);
}

/* ---- The series of a finding ---- */

static double get_magnitude(struct amount amount, bool by_count)
{
    return (double)(by_count ? amount.count : amount.bytes);
}

static const struct series *get_source_groups(const struct analysis *analysis, const struct finding *finding)
{
    return finding->runtime ? analysis->runtime_calls : analysis->profile->series;
}

struct series_list find_growing_series(const struct analysis *analysis, const struct finding *finding)
{
    const struct name *name = &finding->name;
    const struct series *groups = get_source_groups(analysis, finding), *exact = find_group(groups, *name);
    struct series_list list = {};
    /* The finding of a label at many sites has the name of its largest site, so compare the gains. */
    if (exact && name->label &&
        compute_series_gain(exact, &finding->growth).bytes >= finding->growth.gained.bytes / 10 * 9) {
        APPEND(list.items, list.count, exact);
        return list;
    }
    FOR_EACH (const struct series, series, groups)
        if (!series->name.is_suppressed && series->name.space == name->space &&
            (name->label ? series->name.label == name->label : series->name.site == name->site))
            APPEND(list.items, list.count, series);
    return list;
}

/* Adds the orphans of `group` to `sum`. Takes the path from the member with the largest gain, which is `*max_gain`. */
static void add_group_reachability(struct reachability *sum, double *max_gain, const struct series *group,
                                   const struct growth *growth)
{
    struct amount orphaned = sum->orphaned;
    for (size_t i = 0; i < group->members.count; i++) {
        const struct series *member = group->members.items[i];
        struct amount gain = compute_series_gain(member, growth);
        if (get_magnitude(gain, growth->by_count) <= *max_gain)
            continue;
        *max_gain = get_magnitude(gain, growth->by_count);
        /* Without a stack, `member` merges all callers of a wrapper, and its path may lead to an older block. */
        struct amount total = get_amount_at(member, growth->last_sample);
        bool is_ambiguous = !member->key.stack && total.count > 1 && gain.bytes < total.bytes / 2;
        *sum = is_ambiguous ? (struct reachability){} : member->reachability;
    }
    sum->orphaned = orphaned;
    add_amount(&sum->orphaned, group->reachability.orphaned);
}

void add_finding_reachability(struct reachability *sum, const struct analysis *analysis, const struct finding *finding)
{
    /* The search reports the blocks of a runtime under the name of the runtime, not of the call. */
    if (finding->runtime)
        return;
    const struct name *name = &finding->name;
    const struct series *exact = name->label && name->site ? find_group(analysis->profile->series, *name) : NULL;
    struct reachability reachability = {};
    double max_gain = 0;
    if (exact)
        add_group_reachability(&reachability, &max_gain, exact, &finding->growth);
    FOR_EACH (const struct series, series, exact ? NULL : analysis->profile->series)
        if (series->name.space == name->space && (!name->label || series->name.label == name->label) &&
            (!name->site || series->name.site == name->site))
            add_group_reachability(&reachability, &max_gain, series, &finding->growth);
    add_reachability(sum, &reachability);
}

/* ---- The callers of a finding ---- */

static void add_to_history(struct arena *arena, struct caller_history *history, const struct series *group,
                           const struct growth *growth)
{
    size_t first = growth->first_sample, length = max_u64(growth->last_sample, first) - first;
    if (first > 0)
        add_callers_at(arena, &history->at[0], group->members, first - 1);
    for (size_t i = 1; i <= INTERVAL_COUNT; i++)
        add_callers_at(arena, &history->at[i], group->members, first + length * i / INTERVAL_COUNT);
}

static struct amount get_stack_amount(const struct callers *callers, const struct call_stack *stack)
{
    const struct caller *caller = FIND_BY_KEY(callers->stacks, stack);
    return caller ? caller->amount : (struct amount){};
}

/* False for a caller that allocated only once, that oscillates, or whose estimated gain is within 3 standard errors. */
static bool is_caller_growing(const struct caller_history *history, const struct caller *caller, bool by_count)
{
    double values[INTERVAL_COUNT + 1], max_fall = 0;
    unsigned rise_count = 0;
    for (size_t i = 0; i <= INTERVAL_COUNT; i++) {
        values[i] = get_magnitude(get_stack_amount(&history->at[i], caller->stack), by_count);
        rise_count += i > 0 && values[i] > values[i - 1];
        max_fall = i > 0 ? fmax(max_fall, values[i - 1] - values[i]) : 0;
    }
    double gain = values[INTERVAL_COUNT] - values[0];
    double relative_error = sqrt(2 * STACK_SAMPLING_PERIOD / (double)max_u64(caller->amount.count, 1));
    return rise_count >= 2 && gain > 2 * max_fall &&
           (!caller->is_estimate || gain >= values[INTERVAL_COUNT] * fmin(0.5, 3 * relative_error));
}

static struct amount compute_caller_gain(const struct caller_history *history, const struct caller *caller)
{
    return subtract_amount(caller->amount, get_stack_amount(&history->at[0], caller->stack));
}

static void add_stack_gains(struct arena *arena, struct callers *callers, const struct caller_history *history,
                            const struct growth *growth)
{
    const struct caller *final_stacks = history->at[INTERVAL_COUNT].stacks;
    double steady_gain = 0;
    FOR_EACH (const struct caller, caller, final_stacks)
        if (is_caller_growing(history, caller, growth->by_count))
            steady_gain += get_magnitude(compute_caller_gain(history, caller), growth->by_count);
    /* If many stacks each gain occasionally, as in a recursion, every stack with a gain is listed. */
    bool is_diffuse = steady_gain < get_magnitude(growth->gained, growth->by_count) / 4;
    FOR_EACH (const struct caller, caller, final_stacks) {
        struct caller gain = {.stack = caller->stack,
                              .amount = compute_caller_gain(history, caller),
                              .divergence = caller->divergence,
                              .is_estimate = caller->is_estimate};
        /* `growth->gained` excludes an outlier at the onset, such as the first slab of a pool. */
        gain.amount.bytes = min_u64(gain.amount.bytes, growth->gained.bytes);
        if (is_diffuse ? get_magnitude(gain.amount, growth->by_count) > 0
                       : is_caller_growing(history, caller, growth->by_count))
            add_caller(arena, callers, &gain);
    }
}

void add_growing_callers(struct arena *arena, struct callers *callers, const struct analysis *analysis,
                         const struct finding *finding)
{
    struct arena scratch = {};
    struct caller_history history = {};
    struct series_list groups = find_growing_series(analysis, finding);
    for (size_t i = 0; i < groups.count; i++)
        add_to_history(&scratch, &history, groups.items[i], &finding->growth);
    add_stack_gains(arena, callers, &history, &finding->growth);
    FOR_EACH (const struct named_amount, region, history.at[INTERVAL_COUNT].regions) {
        const struct named_amount *initial = FIND_BY_NAME(history.at[0].regions, region->name);
        struct amount gain = initial ? subtract_amount(region->amount, initial->amount) : region->amount;
        if (get_magnitude(gain, finding->growth.by_count) > 0)
            add_region(arena, callers, region->name.label, gain);
    }
    free(groups.items);
    free_arena(&scratch);
}
