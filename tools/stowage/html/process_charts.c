/* The page's data on single processes: the chart, peaks and largest names of each, and the curves of what grows. */
#include "html/html.h"

/* The profiles divide TOTAL_SAMPLE_BUDGET equally, within these limits for each. */
constexpr size_t TOTAL_SAMPLE_BUDGET = 131072;
constexpr size_t MIN_CHART_SAMPLES = 32;
constexpr size_t MAX_CHART_SAMPLES = 16384;

/* A chart with fewer than COARSE_CHART_SAMPLES samples has only COARSE_CHART_LABELS labels. */
constexpr size_t COARSE_CHART_SAMPLES = 256;
constexpr size_t COARSE_CHART_LABELS = 6;

/* Keeps the list of live names of a process in proportion to its chart. */
constexpr size_t SAMPLES_PER_LIVE_NAME = 8;

/* In a large job, the processes that the report mentions get more samples. */
constexpr size_t MAX_DETAILED_CHARTS = 16;
constexpr size_t DETAILED_CHART_SAMPLES = 2048;

/* A trace has fewer samples once more than MAX_GROWTH_TRACES names are growing. */
constexpr size_t TRACE_SAMPLES = 1024;
constexpr size_t COARSE_TRACE_SAMPLES = 64;

/* Replaces the chart of a segment, unless the report stops mentioning `process` before the last file is read. */
struct detailed_chart {
    size_t segment_index;
    struct process_id process;
    json_t *chart;
};

/* A table item. */
struct growth_trace {
    UT_hash_handle hh;
    const struct growing_series *series;
    json_t *json;
};

/* The data that all traces of one profile share. `selection` and `axes` are computed on first use. */
struct trace_source {
    const struct analysis *analysis;
    size_t max_samples;
    struct selection selection;
    json_t *axes;
};

/* ---- Segments ---- */

static json_t *encode_chart(const struct profile *profile, size_t max_samples, struct string_table *strings)
{
    struct selection selection = select_samples(profile, max_samples);
    struct bands bands = {.column_count = selection.column_count};
    json_t *chart = encode_axes(&selection);
    add_to_bands(&bands, &selection, 0);
    add_json_bands(chart, &bands, selection.column_count,
                   max_samples < COARSE_CHART_SAMPLES ? COARSE_CHART_LABELS : MAX_CHART_LABELS, strings);
    add_json_keys(chart, "{s:o, s:o, s:I}", "resident", encode_metric(&selection, get_resident_bytes), "untracked",
                  encode_metric(&selection, get_untracked_bytes), "samples", clamp_json_int(profile->sample_count));
    free_arena(&bands.arena);
    free_selection(&selection);
    return chart;
}

static bool is_same_process(struct process_id a, struct process_id b)
{
    return a.rank == b.rank && a.pid == b.pid;
}

static bool is_mentioned(const struct report *report, struct process_id process)
{
    const struct growing_series *untracked = &report->untracked_growth;
    bool result = is_same_process(process, report->resident_process) ||
                  (untracked->process_count > 0 && is_same_process(process, untracked->fastest_process));
    FOR_EACH (const struct peak, peak, report->peaks)
        result |= is_same_process(process, peak->process);
    FOR_EACH (const struct failure_list, failures, report->failures)
        result |= is_same_process(process, failures->first.process);
    FOR_EACH (const struct growing_series, series, report->trends[TREND_GROWING])
        result |= is_same_process(process, series->fastest_process);
    return result;
}

static void add_detailed_chart(struct process_charts *charts, const struct report *report,
                               const struct profile *profile, struct string_table *strings)
{
    if (!charts->detailed_charts)
        charts->detailed_charts = allocate_in_arena(&charts->arena, MAX_DETAILED_CHARTS, sizeof(struct detailed_chart));
    size_t count = 0;
    for (size_t i = 0; i < charts->detailed_chart_count; i++) {
        if (is_mentioned(report, charts->detailed_charts[i].process))
            charts->detailed_charts[count++] = charts->detailed_charts[i];
        else
            json_decref(charts->detailed_charts[i].chart);
    }
    if (count < MAX_DETAILED_CHARTS)
        charts->detailed_charts[count++] =
            (struct detailed_chart){json_array_size(charts->segments), profile->process,
                                    encode_chart(profile, DETAILED_CHART_SAMPLES, strings)};
    charts->detailed_chart_count = count;
}

/* For each space, `bytes` is its peak and includes its child spaces, whereas `live` excludes them. */
static json_t *encode_spaces(const struct profile *profile, struct string_table *strings)
{
    json_t *list = json_array();
    FOR_EACH (const struct space, space, profile->spaces) {
        if (space->peak_bytes == 0 && space->limit == NO_LIMIT)
            continue;
        uint64_t limit = min_u64(space->limit, space->capacity), live_bytes = 0;
        FOR_EACH (const struct series, series, profile->series)
            live_bytes += series->name.space == space->name.space ? series->live.bytes : 0;
        bool has_snapshot = space->snapshot.bytes > 0;
        // clang-format off
        json_array_append_new(list, json_pack("{s:o, s:I, s:I, s:o*, s:o*, s:o*}",
            "space", encode_string_index(strings, space->name.space),
            "bytes", clamp_json_int(space->peak_bytes),
            "live", clamp_json_int(live_bytes),
            "limit", encode_optional_int(limit != NO_LIMIT, limit),
            "step", encode_optional_int(has_snapshot, space->snapshot.step),
            "ms", encode_optional_int(has_snapshot, space->snapshot.ms)));
        // clang-format on
    }
    return list;
}

static uint64_t get_live_bytes(const struct series *series)
{
    return series->live.bytes;
}

/* Returns at most `max_count` items of the form [space, label, site, library, bytes, count]. */
static json_t *encode_largest_names(const struct profile *profile, size_t max_count, struct string_table *strings)
{
    struct ranked_series *ranking = rank_series(profile->series, get_live_bytes);
    json_t *list = json_array();
    for (size_t i = 0; i < count_items(profile->series) && json_array_size(list) < max_count; i++) {
        const struct series *series = ranking[i].series;
        if (series->live.count > 0)
            json_array_append_new(list,
                                  json_pack("[o, o, o, o, I, I]", encode_string_index(strings, series->name.space),
                                            encode_string_index(strings, series->name.label),
                                            encode_string_index(strings, series->name.site),
                                            encode_string_index(strings, series->name.library),
                                            clamp_json_int(series->live.bytes), clamp_json_int(series->live.count)));
    }
    free(ranking);
    return list;
}

/* Returns NULL if `failure` is NULL. */
static json_t *encode_failure(const struct allocation_failure *failure)
{
    if (!failure)
        return NULL;
    return add_json_keys(encode_name(&failure->name), "{s:I, s:I, s:I}", "bytes", clamp_json_int(failure->size), "step",
                         clamp_json_int(failure->step), "ms", clamp_json_int(failure->ms));
}

static void add_segment(struct process_charts *charts, const struct report *report, const struct profile *profile,
                        struct string_table *strings)
{
    size_t max_samples =
        min_u64(max_u64(TOTAL_SAMPLE_BUDGET / report->expected_profile_count, MIN_CHART_SAMPLES), MAX_CHART_SAMPLES);
    if (max_samples < DETAILED_CHART_SAMPLES && is_mentioned(report, profile->process))
        add_detailed_chart(charts, report, profile, strings);
    bool is_job = report->expected_profile_count > 1;
    // clang-format off
    json_array_append_new(charts->segments, json_pack("{s:o, s:I, s:I, s:o*, s:o*, s:o, s:o*, s:o, s:o*}",
        "host", encode_string_index(strings, profile->host),
        "rank", clamp_json_int(profile->process.rank),
        "pid", clamp_json_int(profile->process.pid),
        "is_earlier", profile->is_earlier_segment ? json_true() : NULL,
        "by_time", !profile->is_dump && is_judged_by_time(profile) ? json_true() : NULL,
        "peaks", encode_spaces(profile, strings),
        "failure", encode_failure(profile->failure),
        "chart", encode_chart(profile, max_samples, strings),
        "live", is_job ? encode_largest_names(profile, max_samples / SAMPLES_PER_LIVE_NAME, strings) : NULL));
    // clang-format on
}

/* ---- Growth traces ---- */

/* Sums the series that make up `series` in this profile, except for other names that gained nothing. */
static json_t *encode_growing_blocks(const struct trace_source *source, const struct growing_series *series)
{
    const struct growth *growth = &series->fastest_growth;
    struct finding finding = {.name = series->name, .growth = *growth, .runtime = series->runtime};
    struct series_list groups = find_growing_series(source->analysis, &finding);
    uint64_t *deltas = allocate_zeroed(source->selection.column_count + 1, sizeof *deltas);
    for (size_t i = 0; i < groups.count; i++) {
        struct amount gain = compute_series_gain(groups.items[i], growth);
        if (gain.bytes > 0 || gain.count > 0 || compare_names(&groups.items[i]->name, &series->name) == 0)
            add_to_curve(deltas, &source->selection, groups.items[i], growth->by_count);
    }
    json_t *curve = encode_curve(deltas, source->selection.column_count);
    free(deltas);
    free(groups.items);
    return curve;
}

/* Replaces the trace of `series` if it grows fastest in the current profile. `get_metric` is NULL for blocks. */
static void update_trace(struct process_charts *charts, const struct report *report, struct trace_source *source,
                         const struct growing_series *series, sample_metric *get_metric)
{
    if (series->fastest_profile_number != report->profile_count)
        return;
    if (!source->axes) {
        source->selection = select_samples(source->analysis->profile, source->max_samples);
        source->axes = encode_axes(&source->selection);
    }
    const struct growth *growth = &series->fastest_growth;
    struct growth_trace *trace = GET_BY_KEY(&charts->arena, charts->traces, series);
    json_decref(trace->json);
    // clang-format off
    trace->json = add_json_keys(json_copy(source->axes), "{s:b, s:b, s:f, s:I, s:o}",
        "by_time", growth->by_time,
        "by_count", growth->by_count,
        "rate", get_primary_rate(growth),
        "since", clamp_json_int(growth->by_time ? growth->since_ms : growth->since_step),
        "values", get_metric ? encode_metric(&source->selection, get_metric) : encode_growing_blocks(source, series));
    // clang-format on
}

void add_to_process_charts(struct process_charts *charts, const struct report *report, const struct analysis *analysis,
                           struct string_table *strings)
{
    add_segment(charts, report, analysis->profile, strings);
    bool has_many_traces = count_items(report->trends[TREND_GROWING]) > MAX_GROWTH_TRACES;
    struct trace_source source = {analysis, .max_samples = has_many_traces ? COARSE_TRACE_SAMPLES : TRACE_SAMPLES};
    for (enum trend_kind kind = TREND_ROSE; kind < TREND_KIND_COUNT; kind++)
        FOR_EACH (const struct growing_series, series, report->trends[kind])
            update_trace(charts, report, &source, series, NULL);
    update_trace(charts, report, &source, &report->untracked_growth, get_untracked_bytes);
    update_trace(charts, report, &source, &report->resident_growth, get_resident_bytes);
    free_selection(&source.selection);
    json_decref(source.axes);
}

json_t *find_growth_trace(const struct process_charts *charts, const struct growing_series *series)
{
    const struct growth_trace *trace = FIND_BY_KEY(charts->traces, series);
    return trace ? trace->json : NULL;
}

json_t *finish_process_charts(struct process_charts *charts)
{
    for (size_t i = 0; i < charts->detailed_chart_count; i++) {
        const struct detailed_chart *detailed = &charts->detailed_charts[i];
        json_object_set_new(json_array_get(charts->segments, detailed->segment_index), "chart", detailed->chart);
    }
    FOR_EACH (const struct growth_trace, trace, charts->traces)
        json_decref(trace->json);
    free_arena(&charts->arena);
    return charts->segments;
}
