/* Predicts when growth will reach a limit: the budget of a space, the size of a device, or the memory of a node. */
#include <math.h>

#include "growth/growth.h"

static void add_to_rate(struct demand *demand, const struct growth *growth)
{
    if (growth->kind != TREND_GROWING)
        return;
    add_rate(&demand->rate, growth->bytes);
    demand->by_time |= growth->by_time;
}

/* Replaces the forecast for `demand->name.space` if `demand` reaches its limit earlier. */
static void update_forecast(struct arena *arena, struct forecasts *forecasts, const struct demand *demand)
{
    if (demand->rate.per_second <= 0)
        return;
    double free_bytes = (double)(demand->limit - min_u64(demand->level_bytes, demand->limit));
    double seconds = free_bytes / demand->rate.per_second;
    struct forecast *forecast = GET_BY_NAME(arena, forecasts->table, (struct name){.space = demand->name.space});
    if (forecast->demand.host && forecast->seconds <= seconds)
        return;
    forecast->demand = *demand;
    forecast->demand.host = intern_string(arena, demand->host);
    forecast->seconds = seconds;
    if (!demand->by_time)
        forecast->step = demand->step + 1 + (uint64_t)fmin(free_bytes / demand->rate.per_step, 0x1p62);
}

/* Returns the sample from which a forecast extrapolates: the last one before any cleanup. */
static size_t find_base_sample(const struct analysis *analysis)
{
    const struct profile *profile = analysis->profile;
    size_t sample = analysis->untracked.last_sample;
    if (analysis->resident.kind == TREND_GROWING)
        sample = max_u64(sample, analysis->resident.last_sample);
    FOR_EACH (const struct finding, finding, analysis->findings)
        if (finding->growth.kind == TREND_GROWING)
            sample = max_u64(sample, finding->growth.last_sample);
    if (sample > 0)
        return sample;
    enum sample_trigger trigger = is_judged_by_time(profile) ? AT_TIME : AT_STEP;
    sample = profile->sample_count - 1;
    while (sample > 0 && profile->samples[sample].trigger != trigger)
        sample--;
    return sample;
}

/* Adds `bytes` and `growth` to the demand of `space`, and to that of each of its ancestors. */
static void add_to_space_demands(struct arena *arena, struct demand *demands, const char *space, uint64_t bytes,
                                 const struct growth *growth)
{
    char *ancestor = copy_string(space);
    for (char *end = strchr(ancestor, '\0'); end; end = strrchr(ancestor, '/')) {
        *end = '\0';
        struct demand *demand = FIND_BY_NAME(demands, {.space = intern_string(arena, ancestor)});
        if (demand) {
            demand->level_bytes = add_saturating(demand->level_bytes, bytes);
            add_to_rate(demand, growth);
        }
    }
    free(ancestor);
}

static void forecast_spaces(struct arena *arena, struct forecasts *forecasts, const struct analysis *analysis,
                            size_t sample)
{
    const struct profile *profile = analysis->profile;
    struct arena scratch = {};
    struct demand *demands = NULL;
    FOR_EACH (const struct space, space, profile->spaces) {
        if (min_u64(space->limit, space->capacity) == NO_LIMIT)
            continue;
        struct demand *demand = GET_BY_NAME(&scratch, demands, space->name);
        demand->kind = space->limit <= space->capacity ? LIMIT_BUDGET : LIMIT_DEVICE;
        demand->limit = min_u64(space->limit, space->capacity);
        demand->step = profile->samples[sample].step;
        demand->host = profile->host;
        demand->process = profile->process;
    }
    FOR_EACH (const struct series, series, demands ? profile->series : NULL)
        add_to_space_demands(&scratch, demands, series->name.space, get_amount_at(series, sample).bytes,
                             &(struct growth){});
    FOR_EACH (const struct finding, finding, analysis->findings)
        add_to_space_demands(&scratch, demands, finding->name.space, 0, &finding->growth);
    FOR_EACH (const struct demand, demand, demands)
        update_forecast(arena, forecasts, demand);
    free_arena(&scratch);
}

/*
 * Returns the faster of two rates: the sum of the findings, and that of the resident size. A small leak is invisible in
 * the resident size, while pages that are touched for the first time are visible only there.
 */
static struct demand estimate_node_rate(const struct analysis *analysis)
{
    struct demand from_findings = {}, from_resident = {};
    FOR_EACH (const struct finding, finding, analysis->findings)
        if (is_host_space(finding->name.space))
            add_to_rate(&from_findings, &finding->growth);
    add_to_rate(&from_findings, &analysis->untracked);
    add_to_rate(&from_resident, &analysis->resident);
    return from_resident.rate.per_second > from_findings.rate.per_second ? from_resident : from_findings;
}

/* Ranks may share a device. Their values add up only if the driver reports each process separately. */
static void add_device_demand(struct arena *arena, struct forecasts *forecasts, const struct profile *profile,
                              const struct device *device)
{
    struct growth growth = analyze_device_growth(profile, device).used;
    struct demand *demand =
        GET_BY_NAME(arena, forecasts->node_demands,
                    (struct name){.space = device->name.space, .label = profile->host, .site = device->bus_id});
    if (demand->rate.per_second > 0 && !device->peak.is_per_process)
        return;
    size_t sample = growth.kind == TREND_FLAT ? profile->sample_count - 1 : growth.last_sample;
    uint64_t bytes =
        growth.kind == TREND_FLAT ? device->peak.used_bytes : get_amount_at(&device->used_history, sample).bytes;
    demand->kind = LIMIT_DEVICE;
    demand->host = demand->name.label;
    demand->limit = device->peak.capacity_bytes;
    demand->level_bytes = add_saturating(device->peak.is_per_process ? demand->level_bytes : 0, bytes);
    if (growth.kind != TREND_FLAT) {
        demand->step = profile->samples[sample].step;
        demand->process = profile->process;
        add_to_rate(demand, &growth);
    }
}

void add_to_forecasts(struct arena *arena, struct forecasts *forecasts, const struct analysis *analysis)
{
    const struct profile *profile = analysis->profile;
    if (profile->sample_count == 0)
        return;
    size_t sample = find_base_sample(analysis);
    if (analysis->findings)
        forecast_spaces(arena, forecasts, analysis, sample);
    FOR_EACH (const struct device, device, profile->devices)
        add_device_demand(arena, forecasts, profile, device);
    if (profile->node_limit == 0)
        return;
    struct demand process = estimate_node_rate(analysis);
    struct demand *node =
        GET_BY_NAME(arena, forecasts->node_demands, (struct name){.label = profile->host, .site = profile->cgroup});
    node->kind = profile->cgroup ? LIMIT_CGROUP : LIMIT_NODE;
    node->host = node->name.label;
    node->limit = node->rank_count++ ? min_u64(node->limit, profile->node_limit) : profile->node_limit;
    node->level_bytes = add_saturating(node->level_bytes, profile->samples[sample].resident_bytes);
    node->step = max_u64(node->step, profile->samples[sample].step);
    node->by_time |= process.by_time;
    add_rate(&node->rate, process.rate);
}

static double get_urgency(const void *forecast)
{
    return -((const struct forecast *)forecast)->seconds;
}

void finish_forecasts(struct arena *arena, struct forecasts *forecasts)
{
    FOR_EACH (const struct demand, demand, forecasts->node_demands)
        update_forecast(arena, forecasts, demand);
    sort_by_weight(&forecasts->table, get_urgency);
}
