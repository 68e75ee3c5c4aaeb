/* The report as JSON. The keys are documented, and users' scripts depend on them. */
#include <stdarg.h>

#include "report/job_report.h"

struct report_encoder {
    const struct report *report;
    const struct json_extension *extension;
};

json_t *add_json_keys(json_t *object, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *keys = json_vpack_ex(NULL, 0, format, arguments);
    va_end(arguments);
    json_object_update(object, keys);
    json_decref(keys);
    return object;
}

void print_json(FILE *out, json_t *value)
{
    if (json_dumpf(value, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(10)) != 0 && !ferror(out))
        exit_out_of_memory();
    fputc('\n', out);
    json_decref(value);
}

json_t *encode_name(const struct name *name)
{
    return json_pack("{s:s?, s:s?, s:s?, s:s, s:s*}", "label", name->label, "space", name->space, "site", name->site,
                     "origin", name->library ? "runtime" : "program", "library", name->library);
}

json_t *encode_retention_path(const struct retention_path *path)
{
    json_t *list = path ? json_array() : NULL;
    for (size_t i = 0; path && i < path->length; i++)
        json_array_append_new(list, json_string(path->names[i]));
    return list;
}

static json_t *encode_named_amount(const struct name *name, struct amount amount)
{
    return add_json_keys(encode_name(name), "{s:I, s:I}", "count", clamp_json_int(amount.count), "bytes",
                         clamp_json_int(amount.bytes));
}

static json_t *add_process_id(json_t *object, const struct report *report, struct process_id process)
{
    return add_json_keys(object, "{s:I, s:o*}", "rank", clamp_json_int(process.rank), "pid",
                         encode_optional_int(report->has_duplicate_ranks, process.pid));
}

static void add_orphans(json_t *object, struct amount orphaned, const struct retention_path *held_by)
{
    add_json_keys(object, "{s:I, s:I, s:o*}", "orphaned_bytes", clamp_json_int(orphaned.bytes), "orphaned_count",
                  clamp_json_int(orphaned.count), "held_by", encode_retention_path(held_by));
}

/* ---- Callers ---- */

json_t *encode_stack(const struct call_stack *stack)
{
    json_t *frames = json_array();
    for (size_t i = 0; i < stack->length; i++)
        json_array_append_new(
            frames, json_pack("{s:s, s:s}", "function", stack->frames[i]->function, "site", stack->frames[i]->site));
    return frames;
}

static json_t *encode_caller(const struct caller *caller, const struct name *name,
                             const struct json_extension *extension)
{
    json_t *object = json_pack("{s:I, s:I, s:b}", "bytes", clamp_json_int(caller->amount.bytes), "count",
                               clamp_json_int(caller->amount.count), "exact", !caller->is_estimate);
    if (extension)
        extension->add_stack(extension->context, object, caller, name);
    else
        json_object_set_new(object, "stack", encode_stack(caller->stack));
    return object;
}

/* Blocks that have no stack, because the stack table was full, form one caller whose only frame is the site. */
static json_t *encode_unknown_caller(struct amount amount, const struct name *name,
                                     const struct json_extension *extension)
{
    struct stack_frame frame = {.function = get_label(name), .site = get_site(name)};
    struct call_stack *stack = allocate_zeroed(1, sizeof *stack + sizeof(struct stack_frame *));
    stack->frames[stack->length++] = &frame;
    json_t *object = encode_caller(&(struct caller){.stack = stack, .amount = amount}, name, extension);
    free(stack);
    return object;
}

void add_json_callers(json_t *object, const struct callers *callers, const struct name *name,
                      const struct amount *total, const struct json_extension *extension)
{
    struct amount unknown = total && callers->stacks ? *total : (struct amount){};
    FOR_EACH (const struct caller, caller, callers->stacks)
        unknown = subtract_amount(unknown, caller->amount);
    json_t *list = json_array();
    size_t unknown_index = 0;
    FOR_EACH (const struct caller, caller, callers->stacks) {
        json_array_append_new(list, encode_caller(caller, name, extension));
        unknown_index += caller->amount.bytes >= unknown.bytes;
    }
    if (unknown.count > 0)
        json_array_insert_new(list, unknown_index, encode_unknown_caller(unknown, name, extension));
    json_object_set_new(object, "callers", list);
    if (!callers->regions)
        return;

    json_t *regions = json_array();
    FOR_EACH (const struct named_amount, region, callers->regions) {
        json_array_append_new(regions,
                              json_pack("{s:I, s:I, s:s}", "bytes", clamp_json_int(region->amount.bytes), "count",
                                        clamp_json_int(region->amount.count), "region", region->name.label));
        if (total && region->amount.count == total->count)
            add_json_keys(object, "{s:s}", "region", region->name.label);
    }
    json_object_set_new(object, "regions", regions);
}

/* ---- Live blocks and peaks ---- */

json_t *encode_extreme(const struct report *report, struct process_bytes extreme)
{
    return add_process_id(json_pack("{s:I}", "bytes", clamp_json_int(extreme.bytes)), report, extreme.process);
}

/* Lists the rows with live blocks for which is_leak() equals `list_leaks`. */
static json_t *encode_live_rows(const struct report_encoder *encoder, bool list_leaks)
{
    const struct report *report = encoder->report;
    json_t *list = json_array();
    FOR_EACH (const struct row, row, report->rows) {
        if (row->live.count == 0 || is_leak(&row->name) != list_leaks)
            continue;
        const char *region = row->provenance.region;
        struct amount orphaned = row->reachability.orphaned;
        json_t *object = add_json_keys(encode_named_amount(&row->name, row->live), "{s:o, s:o, s:s*}", "least",
                                       encode_extreme(report, row->min), "most", encode_extreme(report, row->max),
                                       "region", region && region[0] ? region : NULL);
        add_orphans(object, orphaned, orphaned.count < row->live.count ? row->reachability.held_by : NULL);
        add_json_callers(object, &row->callers[MEASURE_LIVE], &row->name, &row->live, encoder->extension);
        if (encoder->extension && list_leaks)
            encoder->extension->extend_leak(encoder->extension->context, object, row);
        json_array_append_new(list, object);
    }
    return list;
}

static json_t *encode_peaks(const struct report_encoder *encoder)
{
    json_t *list = json_array();
    FOR_EACH (const struct peak, peak, encoder->report->peaks) {
        json_t *holders = json_array();
        FOR_EACH (const struct row, holder, peak->holders) {
            json_t *item = encode_named_amount(&holder->name, holder->live);
            add_json_callers(item, &holder->callers[MEASURE_LIVE], &holder->name, &holder->live, encoder->extension);
            json_array_append_new(holders, item);
        }
        json_t *object = json_pack("{s:s, s:I}", "space", peak->name.space, "bytes", clamp_json_int(peak->bytes));
        add_process_id(object, encoder->report, peak->process);
        add_json_keys(object, "{s:o*, s:o*, s:o*, s:o}", "limit",
                      encode_optional_int(peak->limit != NO_LIMIT, peak->limit), "step",
                      encode_optional_int(peak->holders, peak->snapshot.step), "held_bytes",
                      encode_optional_int(peak->holders, peak->snapshot.bytes), "holders", holders);
        json_array_append_new(list, object);
    }
    return list;
}

static json_t *encode_churn(const struct churn_ranking *ranking)
{
    json_t *list = json_array();
    for (size_t i = 0; i < ranking->count; i++)
        json_array_append_new(list, encode_named_amount(&ranking->rows[i]->name, ranking->rows[i]->allocated));
    return list;
}

static json_t *encode_failures(const struct report *report)
{
    struct allocation_failure *failures = NULL;
    size_t count = 0;
    FOR_EACH (const struct failure_list, named, report->failures)
        for (size_t i = 0; i < named->count; i++)
            APPEND(failures, count, named->items[i]);
    if (failures)
        qsort(failures, count, sizeof *failures, compare_failure_times);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        json_t *object = add_json_keys(encode_name(&failures[i].name), "{s:I, s:I}", "bytes",
                                       clamp_json_int(failures[i].size), "step", clamp_json_int(failures[i].step));
        add_process_id(object, report, failures[i].process);
        json_array_append_new(list, add_json_keys(object, "{s:b}", "over_limit", failures[i].is_over_limit));
    }
    free(failures);
    return list;
}

/* ---- Growth ---- */

/* Encodes an integral rate as an integer, so that it is printed without ".0". */
static json_t *encode_rate(double rate)
{
    bool is_integral = rate >= 0 && rate < 0x1p53 && rate == (double)(json_int_t)rate;
    return is_integral ? json_integer((json_int_t)rate) : json_real(rate);
}

static void add_rates(json_t *object, const char *step_key, const char *second_key, struct rate rate, bool by_time)
{
    add_json_keys(object, "{s:o?, s:o}", step_key, by_time ? NULL : encode_rate(rate.per_step), second_key,
                  encode_rate(rate.per_second));
}

static json_t *add_growth_keys(json_t *object, const struct report_encoder *encoder,
                               const struct growing_series *series, size_t index)
{
    const struct growth *growth = &series->growth;
    add_json_keys(object, "{s:I, s:f}", "since_step", clamp_json_int(growth->since_step), "since_seconds",
                  (double)growth->since_ms / 1000);
    add_rates(object, "bytes_per_step", "bytes_per_second", growth->bytes, growth->by_time);
    if (growth->by_count)
        add_rates(object, "blocks_per_step", "blocks_per_second", growth->blocks, growth->by_time);
    add_json_keys(object, "{s:I, s:I, s:f, s:I}", "gained_bytes", clamp_json_int(growth->gained.bytes), "gained_count",
                  clamp_json_int(growth->gained.count), "share", compute_gain_fraction(series), "ranks",
                  clamp_json_int(series->process_count));
    add_process_id(object, encoder->report, series->fastest_process);
    if (encoder->extension)
        encoder->extension->extend_growth(encoder->extension->context, object, series, index);
    return object;
}

static json_t *encode_trends(const struct report_encoder *encoder, enum trend_kind kind)
{
    json_t *list = json_array();
    FOR_EACH (const struct growing_series, series, encoder->report->trends[kind]) {
        json_t *object = add_growth_keys(encode_name(&series->name), encoder, series, json_array_size(list));
        add_json_keys(object, "{s:s*}", "runtime", series->runtime);
        add_orphans(object, series->reachability.orphaned, series->reachability.held_by);
        add_json_callers(object, &series->callers, &series->name, NULL, encoder->extension);
        json_array_append_new(list, object);
    }
    return list;
}

/* Returns null unless the trend of `series` is `kind`. */
static json_t *encode_unnamed_trend(const struct report_encoder *encoder, const struct growing_series *series,
                                    enum trend_kind kind)
{
    return series->growth.kind == kind ? add_growth_keys(json_object(), encoder, series, 0) : json_null();
}

static json_t *encode_resident_memory(const struct report_encoder *encoder)
{
    const struct report *report = encoder->report;
    const struct resident_peak *peak = &report->resident;
    json_t *object = json_pack("{s:o?}", "peak_bytes", encode_optional_int(peak->peak_bytes > 0, peak->peak_bytes));
    add_process_id(object, report, report->resident_process);
    // clang-format off
    return add_json_keys(object, "{s:o?, s:o?, s:o?, s:o, s:o, s:o, s:I}",
        "blocks_bytes", encode_optional_int(peak->has_components, peak->blocks_bytes),
        "stowage_bytes", encode_optional_int(peak->has_components, peak->stowage_bytes),
        "other_bytes", encode_optional_int(peak->has_components, peak->other_bytes),
        "growing", encode_unnamed_trend(encoder, &report->resident_growth, TREND_GROWING),
        "rising", encode_unnamed_trend(encoder, &report->resident_growth, TREND_RISING),
        "rose", encode_unnamed_trend(encoder, &report->resident_growth, TREND_ROSE),
        "late_rise_bytes", clamp_json_int(report->late_rise.bytes));
    // clang-format on
}

static json_t *encode_devices(const struct report_encoder *encoder)
{
    /* An extension has no data on devices. */
    const struct report_encoder plain_encoder = {.report = encoder->report};
    json_t *list = json_array();
    for (size_t i = 0; i < encoder->report->device_count; i++) {
        const struct device_row *row = &encoder->report->devices[i];
        json_t *object = json_pack("{s:s}", "space", row->space);
        add_process_id(object, encoder->report, row->process);
        // clang-format off
        json_array_append_new(list, add_json_keys(object, "{s:I, s:I, s:s, s:I, s:o}",
            "capacity_bytes", clamp_json_int(row->peak.capacity_bytes),
            "used_bytes", clamp_json_int(row->peak.used_bytes),
            "used_scope", row->peak.is_per_process ? "process" : "device",
            "tracked_bytes", clamp_json_int(row->peak.tracked_bytes),
            "untracked", encode_unnamed_trend(&plain_encoder, &row->untracked, TREND_GROWING)));
        // clang-format on
    }
    return list;
}

static json_t *encode_forecasts(const struct report *report)
{
    static const char *const kinds[] = {
        [LIMIT_BUDGET] = "budget", [LIMIT_DEVICE] = "device", [LIMIT_CGROUP] = "cgroup", [LIMIT_NODE] = "memory"};
    json_t *list = json_array();
    FOR_EACH (const struct forecast, forecast, report->forecasts.table) {
        const struct demand *demand = &forecast->demand;
        const char *space = forecast->name.space;
        // clang-format off
        json_array_append_new(list, json_pack("{s:s, s:s, s:s, s:I, s:I, s:o?, s:f, s:I}",
            "what", space ? space : "node",
            "kind", kinds[demand->kind],
            "host", demand->host,
            "limit", clamp_json_int(demand->limit),
            "level_bytes", clamp_json_int(demand->level_bytes),
            "step", encode_optional_int(!demand->by_time, forecast->step),
            "seconds", forecast->seconds,
            space ? "rank" : "ranks", clamp_json_int(space ? demand->process.rank : demand->rank_count)));
        // clang-format on
    }
    return list;
}

/* ---- The job ---- */

static json_t *encode_nodes(const struct report *report)
{
    json_t *list = json_array();
    FOR_EACH (const struct node, node, report->nodes)
        json_array_append_new(list, json_pack("{s:s, s:I, s:I}", "host", node->name.label, "ranks",
                                              clamp_json_int(node->rank_count), "resident_bytes",
                                              clamp_json_int(node->resident_bytes)));
    return list;
}

static json_t *encode_missing_ranks(const struct report *report)
{
    json_t *list = json_array();
    for (size_t i = 0; i < report->missing_rank_count; i++)
        json_array_append_new(list, json_integer(clamp_json_int(report->missing_ranks[i])));
    return list;
}

/* Returns NULL unless `process` has a recording. */
static json_t *encode_termination(const struct process *process)
{
    if (!process || process->is_dump)
        return NULL;
    const struct termination *termination = &process->termination;
    // clang-format off
    return json_pack("{s:I, s:o*, s:o*, s:o*, s:o?}",
        "rank", clamp_json_int(process->id.rank),
        "signal", encode_optional_int(termination->signal_number > 0, termination->signal_number),
        "exit_status", encode_optional_int(termination->has_exit_status, termination->exit_status),
        "oom_kill", termination->has_oom_kill ? json_true() : NULL,
        "time", encode_optional_int(process->start_ms > 0, (process->start_ms + process->ms) / 1000));
    // clang-format on
}

static json_t *encode_processes(const struct report *report)
{
    json_t *list = json_array();
    for (size_t i = 0; i < report->process_count; i++) {
        const struct process *process = &report->processes[i];
        // clang-format off
        json_array_append_new(list, json_pack("{s:s, s:s, s:b, s:b, s:s, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:o*}",
            "kind", process->is_dump ? "dump" : "recording",
            "host", process->host,
            "ended", process->has_ended,
            "stopped", process->has_stopped_early,
            "command", process->command,
            "rank", clamp_json_int(process->id.rank),
            "pid", clamp_json_int(process->id.pid),
            "steps", clamp_json_int(process->steps),
            "restarts", clamp_json_int(process->restart_count),
            "live_bytes", clamp_json_int(process->live_bytes),
            "peak_bytes", clamp_json_int(process->peak_bytes),
            "resident_bytes", clamp_json_int(process->resident_bytes),
            "growing", clamp_json_int(process->growing_count),
            "termination", process->termination.is_recorded ? encode_termination(process) : NULL));
        // clang-format on
    }
    return list;
}

json_t *encode_report(const struct report *report, const struct json_extension *extension)
{
    const struct report_encoder *encoder = &(struct report_encoder){report, extension};
    // clang-format off
    json_t *object = json_pack("{s:b, s:I, s:I, s:f, s:s}",
        "complete", report->is_complete,
        "ranks", clamp_json_int(report->process_count),
        "steps", clamp_json_int(report->steps),
        "seconds", (double)report->ms / 1000,
        "command", report->command);
    add_json_keys(object, "{s:o, s:o, s:b, s:o?, s:I, s:I, s:o}",
        "live", encode_live_rows(encoder, true),
        "kept", encode_live_rows(encoder, false),
        "orphans_judged", are_orphans_judged(report),
        "last_search_step", encode_optional_int(report->search.is_outdated, report->search.step),
        "unsearched_bytes", clamp_json_int(report->search.unsearched_bytes),
        "unlisted_bytes", (json_int_t)report->unlisted_bytes,
        "peak", encode_peaks(encoder));
    add_json_keys(object, "{s:b, s:o, s:o, s:o, s:o, s:o, s:o, s:o}",
        "growth_judged", report->is_growth_judged,
        "growing", encode_trends(encoder, TREND_GROWING),
        "rising", encode_trends(encoder, TREND_RISING),
        "rose", encode_trends(encoder, TREND_ROSE),
        "untracked", encode_unnamed_trend(encoder, &report->untracked_growth, TREND_GROWING),
        "resident", encode_resident_memory(encoder),
        "devices", encode_devices(encoder),
        "forecast", encode_forecasts(report));
    return add_json_keys(object, "{s:o, s:o, s:o, s:o?, s:o, s:o, s:o?, s:o}",
        "churn", encode_churn(&report->churn_by_count),
        "churn_by_bytes", encode_churn(&report->churn_by_bytes),
        "nodes", encode_nodes(report),
        "job_size", encode_optional_int(report->job_size > 0, report->job_size),
        "missing_ranks", encode_missing_ranks(report),
        "refused", encode_failures(report),
        "termination", encode_termination(report->decisive_process),
        "files", encode_processes(report));
    // clang-format on
}
