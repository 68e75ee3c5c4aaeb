/* Assembles the data of the page from the report and the charts, and writes the page. */
#include "html/html.h"

constexpr size_t MAX_FORECASTS = 5;

/* The search of the page covers this many sites and callers. The site table is pruned when it has twice as many. */
constexpr size_t MAX_SITES = 20000;
constexpr size_t MAX_SITE_CALLERS = 30000;

static const unsigned char page_template[] = {
#embed "page.html"
    , 0};

static const unsigned char style_sheet[] = {
#embed "page.css"
    , 0};

/* Each script uses only the scripts before it. */
static const unsigned char scripts[] = {
#embed "dom.js"
    ,
#embed "model.js"
    ,
#embed "chart.js"
    ,
#embed "tables.js"
    ,
#embed "sections.js"
    ,
#embed "page.js"
    , 0};

/* Every name that ever had a block, including blocks that were freed long before the peak. */
struct site_index {
    struct arena arena;
    struct row *rows; /* Each has `allocated`, its callers in `callers[0]`, and the maximum of one rank in `max`. */
    bool is_pruned;
};

struct page_builder {
    struct report report;
    struct string_table strings;
    struct process_charts process_charts;
    struct job_chart by_step, by_time;
    struct site_index sites;
    struct json_extension extension;
};

json_t *encode_string_index(struct string_table *strings, const char *string)
{
    if (!string)
        return json_null();
    json_t *index = json_object_get(strings->indices, string);
    if (!index) {
        index = json_integer(clamp_json_int(json_array_size(strings->list)));
        json_object_set_new_nocheck(strings->indices, string, index);
        json_array_append_new(strings->list, json_string(string));
    }
    return json_incref(index);
}

/* ---- The site index ---- */

static struct row *get_site_row(struct site_index *sites, struct name name)
{
    name.is_kept = name.is_suppressed = false;
    return GET_BY_NAME(&sites->arena, sites->rows, name);
}

static double get_allocated_bytes(const void *row)
{
    return (double)((const struct row *)row)->allocated.bytes;
}

/* Keeps the MAX_SITES largest rows, and their callers of at least `min_caller_bytes`, by copying them to a new arena.
 */
static void prune_sites(struct site_index *sites, uint64_t min_caller_bytes)
{
    struct site_index pruned = {.is_pruned =
                                    sites->is_pruned || count_items(sites->rows) > MAX_SITES || min_caller_bytes > 0};
    sort_by_weight(&sites->rows, get_allocated_bytes);
    FOR_EACH (const struct row, row, sites->rows) {
        if (count_items(pruned.rows) == MAX_SITES)
            break;
        struct row *copy = get_site_row(&pruned, row->name);
        copy->allocated = row->allocated;
        copy->max = row->max;
        FOR_EACH (const struct caller, caller, row->callers[0].stacks)
            if (caller->amount.bytes >= min_caller_bytes)
                add_caller(&pruned.arena, &copy->callers[0], caller);
        FOR_EACH (const struct named_amount, region, row->callers[0].regions)
            add_region(&pruned.arena, &copy->callers[0], region->name.label, region->amount);
    }
    free_arena(&sites->arena);
    *sites = pruned;
}

static void add_to_sites(struct site_index *sites, const struct profile *profile)
{
    FOR_EACH (const struct series, series, profile->series) {
        struct row *row = get_site_row(sites, series->name);
        add_amount(&row->allocated, measure_series(series, MEASURE_ALLOCATED_OR_SEEN));
        row->max.bytes = max_u64(row->max.bytes, get_max_bytes(series));
        add_callers(&sites->arena, &row->callers[0], series->members, MEASURE_ALLOCATED_OR_SEEN);
    }
    FOR_EACH (const struct space, space, profile->spaces) {
        FOR_EACH (const struct series, holder, space->holders) {
            struct row *row = get_site_row(sites, holder->name);
            row->max.bytes = max_u64(row->max.bytes, holder->live.bytes);
            row->allocated.bytes = max_u64(row->allocated.bytes, holder->live.bytes);
            row->allocated.count = max_u64(row->allocated.count, holder->live.count);
        }
    }
    if (count_items(sites->rows) > 2 * MAX_SITES)
        prune_sites(sites, 0);
}

/* Counts the callers of at least `min_bytes` in the first MAX_SITES rows. */
static size_t count_site_callers(const struct site_index *sites, uint64_t min_bytes)
{
    size_t caller_count = 0, row_count = 0;
    FOR_EACH (const struct row, row, sites->rows) {
        if (row_count++ == MAX_SITES)
            break;
        FOR_EACH (const struct caller, caller, row->callers[0].stacks)
            caller_count += caller->amount.bytes >= min_bytes;
    }
    return caller_count;
}

static json_t *encode_sites(struct site_index *sites, const struct json_extension *extension)
{
    uint64_t min_caller_bytes = 0;
    sort_by_weight(&sites->rows, get_allocated_bytes);
    while (min_caller_bytes <= INT64_MAX && count_site_callers(sites, min_caller_bytes) > MAX_SITE_CALLERS)
        min_caller_bytes = max_u64(2 * min_caller_bytes, 1);
    prune_sites(sites, min_caller_bytes);
    json_t *list = json_array();
    FOR_EACH (struct row, row, sites->rows) {
        if (row->allocated.count == 0)
            continue;
        json_t *object =
            add_json_keys(encode_name(&row->name), "{s:I, s:I, s:I}", "bytes", clamp_json_int(row->allocated.bytes),
                          "count", clamp_json_int(row->allocated.count), "max_bytes", clamp_json_int(row->max.bytes));
        sort_callers(&row->callers[0]);
        add_json_callers(object, &row->callers[0], &row->name, NULL, extension);
        json_array_append_new(list, object);
    }
    return list;
}

/* ---- Additions to the JSON of the report ---- */

/* Returns the indices of the callers of the site that the text report shows, or of the last frame if there are none. */
static json_t *encode_outline(const struct caller *caller, const struct name *name)
{
    json_t *list = json_array();
    size_t site_index = find_site_frame(caller->stack, name);
    for (enum stack_part part = STACK_INNER; part <= STACK_OUTER; part++) {
        struct outline outline = compute_outline(caller, name, part);
        for (size_t i = 0; i < outline.length; i++)
            if (outline.frame_indices[i] > site_index || site_index == caller->stack->length)
                json_array_append_new(list, json_integer(clamp_json_int(outline.frame_indices[i])));
    }
    if (json_array_size(list) == 0)
        json_array_append_new(list, json_integer(clamp_json_int(caller->stack->length - 1)));
    return list;
}

/* Sets `stack` to a flat list of string indices, with a function and a site for each frame, and sets `outline`. */
static void add_compact_stack(void *context, json_t *object, const struct caller *caller, const struct name *name)
{
    struct page_builder *builder = context;
    json_t *indices = json_array();
    for (size_t i = 0; i < caller->stack->length; i++) {
        json_array_append_new(indices, encode_string_index(&builder->strings, caller->stack->frames[i]->function));
        json_array_append_new(indices, encode_string_index(&builder->strings, caller->stack->frames[i]->site));
    }
    json_object_set_new(object, "stack", indices);
    json_object_set_new(object, "outline", encode_outline(caller, name));
}

/* Returns NULL if `row` has no blocks of `measure`. */
static json_t *encode_row_part(const struct page_builder *builder, const struct row *row, enum measure measure)
{
    struct row_part part = get_row_part(&builder->report, row, measure);
    if (part.amount.count == 0)
        return NULL;
    json_t *object = json_pack("{s:I, s:I, s:b, s:o}", "bytes", clamp_json_int(part.amount.bytes), "count",
                               clamp_json_int(part.amount.count), "may_be_held_by_main", part.may_be_held_by_main,
                               "most", encode_extreme(&builder->report, row->part_max[measure]));
    add_json_callers(object, part.callers, &row->name, &part.amount, &builder->extension);
    return object;
}

/* If `row` has orphans, adds `orphans` and `not_orphaned`. Their callers replace those of a row of the program. */
static void split_by_reachability(void *context, json_t *object, const struct row *row)
{
    add_json_keys(object, "{s:I}", "path_bytes", clamp_json_int(row->reachability.held_bytes));
    if (row->reachability.orphaned.count == 0)
        return;
    if (!row->name.library)
        json_object_del(object, "callers");
    add_json_keys(object, "{s:o*, s:o*}", "orphans", encode_row_part(context, row, MEASURE_ORPHANED), "not_orphaned",
                  encode_row_part(context, row, MEASURE_NOT_ORPHANED));
}

static void extend_growing_series(void *context, json_t *object, const struct growing_series *series, size_t index)
{
    const struct page_builder *builder = context;
    add_json_keys(object, "{s:I}", "path_bytes", clamp_json_int(series->reachability.held_bytes));
    if (index < MAX_GROWTH_TRACES)
        add_json_keys(object, "{s:O*}", "trace", find_growth_trace(&builder->process_charts, series));
}

/* ---- Messages. The scripts judge nothing, so these come from the text report. ---- */

static json_t *capture_text(void (*print)(FILE *out, const struct report *report), const struct report *report)
{
    char *text = NULL;
    size_t length = 0;
    FILE *out = check_allocation(open_memstream(&text, &length));
    print(out, report);
    if (fclose(out) != 0)
        exit_out_of_memory();
    /* A truncated program name may not be valid UTF-8. */
    json_t *string = json_string(text);
    free(text);
    return string ? string : json_string("");
}

static void print_all_caveats(FILE *out, const struct report *report)
{
    print_coverage_caveats(out, report);
    print_site_caveats(out, report);
    print_search_caveats(out, report);
}

static void print_earliest_forecasts(FILE *out, const struct report *report)
{
    print_forecasts(out, report, MAX_FORECASTS);
}

/* `severity` is a class in page.css. */
static json_t *encode_verdict(struct verdict verdict)
{
    static const char *const severities[] = {[STYLE_PLAIN] = "",
                                             [STYLE_BOLD] = "",
                                             [STYLE_ERROR] = "error",
                                             [STYLE_SUCCESS] = "success",
                                             [STYLE_WARNING] = "warning"};
    return json_pack("{s:s, s:s, s:s}", "severity", severities[verdict.style], "title", verdict.title, "qualifier",
                     verdict.qualifier);
}

static json_t *encode_messages(const struct report *report)
{
    // clang-format off
    return json_pack("{s:o, s:o, s:o*, s:o, s:o, s:o, s:o, s:o, s:o}",
        "run", encode_verdict(get_run_verdict(report)),
        "leaks", encode_verdict(get_leak_verdict(report)),
        "growth", report->has_recording ? encode_verdict(get_growth_verdict(report)) : NULL,
        "growing", encode_verdict(get_trend_verdict(TREND_GROWING)),
        "rising", encode_verdict(get_trend_verdict(TREND_RISING)),
        "rose", encode_verdict(get_trend_verdict(TREND_ROSE)),
        "caveats", capture_text(print_all_caveats, report),
        "forecasts", capture_text(print_earliest_forecasts, report),
        "resident", capture_text(print_resident_peak, report));
    // clang-format on
}

/* ---- The page ---- */

static void add_to_page(const struct analysis *analysis, void *context)
{
    struct page_builder *builder = context;
    add_to_process_charts(&builder->process_charts, &builder->report, analysis, &builder->strings);
    add_to_sites(&builder->sites, analysis->profile);
    if (builder->report.expected_profile_count > 1) {
        add_to_job_chart(&builder->by_step, analysis->profile);
        add_to_job_chart(&builder->by_time, analysis->profile);
    }
}

/* Returns 0 if no file has a start time. */
static uint64_t find_job_start_ms(const struct report *report)
{
    uint64_t earliest_ms = 0;
    for (size_t i = 0; i < report->process_count; i++) {
        uint64_t start_ms = report->processes[i].start_ms;
        if (start_ms > 0 && (earliest_ms == 0 || start_ms < earliest_ms))
            earliest_ms = start_ms;
    }
    return earliest_ms;
}

json_t *build_page_data(char *const paths[], size_t path_count)
{
    struct page_builder builder = {
        .strings = {json_array(), json_object()},
        .process_charts.segments = json_array(),
        .by_time.by_time = true,
        .extension = {&builder, add_compact_stack, split_by_reachability, extend_growing_series}};
    const struct report *report = &builder.report;
    json_t *data = json_pack("{s:o}", "strings", builder.strings.list);
    bool is_loaded = load_report(&builder.report, paths, path_count, add_to_page, &builder);
    if (is_loaded) {
        add_json_keys(data, "{s:o, s:o, s:o}", "report", encode_report(report, &builder.extension), "messages",
                      encode_messages(report), "sites", encode_sites(&builder.sites, &builder.extension));
        add_json_keys(data, "{s:b, s:b, s:I}", "are_sites_pruned", builder.sites.is_pruned, "has_duplicate_ranks",
                      report->has_duplicate_ranks, "start_ms", clamp_json_int(find_job_start_ms(report)));
    }
    add_json_keys(data, "{s:o, s:o, s:o}", "segments", finish_process_charts(&builder.process_charts), "by_step",
                  finish_job_chart(&builder.by_step, &builder.strings), "by_time",
                  finish_job_chart(&builder.by_time, &builder.strings));
    json_decref(builder.strings.indices);
    free_arena(&builder.sites.arena);
    free_report(&builder.report);
    if (!is_loaded)
        json_decref(data);
    return is_loaded ? data : NULL;
}

/* Prints `template` up to `placeholder`. Returns the text after `placeholder`. */
static const char *print_until(FILE *out, const char *template, const char *placeholder)
{
    const char *end = strstr(template, placeholder);
    fwrite(template, 1, (size_t)(end - template), out);
    return end + strlen(placeholder);
}

void print_page(FILE *out, const json_t *data)
{
    const char *rest = print_until(out, (const char *)page_template, "%STYLE%");
    fputs((const char *)style_sheet, out);
    rest = print_until(out, rest, "%DATA%");
    /* In JSON, "<" occurs only inside strings. Escaping it prevents the data from closing its script element. */
    char *json = check_allocation(json_dumps(data, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(10)));
    for (const char *next = json; *next; next++) {
        if (*next == '<')
            fputs("\\u003c", out);
        else
            fputc(*next, out);
    }
    free(json);
    rest = print_until(out, rest, "%SCRIPT%");
    fputs((const char *)scripts, out);
    fputs(rest, out);
}
