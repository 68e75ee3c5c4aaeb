/* Writes the profiles of a job in the formats of other tools. None of the formats can mark an amount as an estimate. */
#include <inttypes.h>

#include "report/job_report.h"

constexpr size_t MAX_SNAPSHOTS = 100;
constexpr size_t MAX_JOB_SAMPLES = 10000;
constexpr size_t MAX_SNAPSHOT_ROWS = 50;
constexpr uint64_t PID_LIMIT = 1 << 22;
constexpr double MIN_NODE_FRACTION = 0.001; /* Of a snapshot. */

/* An export shows every frame, so a frame stands for the site only if it has the same location. */
static size_t find_exact_site_frame(const struct call_stack *stack, const struct name *name)
{
    return find_site_frame(stack, &(struct name){.site = name->site});
}

/* Returns the time from the start of the job to that of `profile`. */
static uint64_t get_start_offset_ms(const struct exporter *exporter, const struct profile *profile)
{
    return exporter->start_ms > 0 && profile->start_ms > exporter->start_ms ? profile->start_ms - exporter->start_ms
                                                                            : 0;
}

/* ---- Perfetto: Chrome's JSON trace format, with a process for each profile and a counter for each name ---- */

/* A table item. */
struct used_pid {
    UT_hash_handle hh;
    uint64_t pid;
};

struct trace_writer {
    FILE *out;
    uint64_t pid;
    uint64_t *sample_times_us;
};

/* Returns `string` as a JSON literal, which the caller frees. Releases the reference to `string`. */
static char *quote_json_string(json_t *string)
{
    char *literal = check_allocation(json_dumps(string, JSON_ENCODE_ANY | JSON_ENSURE_ASCII));
    json_decref(string);
    return literal;
}

static void write_counter_event(const struct trace_writer *writer, const char *quoted_name, const char *unit,
                                size_t sample, uint64_t value)
{
    fprintf(writer->out,
            ",\n{\"ph\":\"C\",\"name\":%s,\"pid\":%" PRIu64 ",\"ts\":%" PRIu64 ",\"args\":{\"%s\":%" PRIu64 "}}",
            quoted_name, writer->pid, writer->sample_times_us[sample], unit, value);
}

static void write_series_counter(const struct trace_writer *writer, const struct series *series, size_t last_sample)
{
    const struct name *name = &series->name;
    char *title = quote_json_string(
        json_sprintf("%s (%s) at %s%s", get_label(name), name->space, get_site(name), name->is_kept ? ", kept" : ""));
    for (size_t i = 0; i < series->point_count; i++)
        if (series->points[i].sample < last_sample)
            write_counter_event(writer, title, "bytes", series->points[i].sample, series->points[i].bytes);
    if (series->point_count > 0 || series->live.count > 0)
        write_counter_event(writer, title, "bytes", last_sample, series->live.bytes);
    free(title);
}

/* Ranks on different nodes can have the same pid, so a duplicate is replaced by a number above the kernel's range. */
static uint64_t choose_trace_pid(struct exporter *exporter, uint64_t pid)
{
    struct used_pid *used_pids = exporter->state;
    if (FIND_BY_KEY(used_pids, pid))
        pid = PID_LIMIT + exporter->profile_count;
    GET_BY_KEY(&exporter->arena, used_pids, pid);
    exporter->state = used_pids;
    return pid;
}

static void add_perfetto_profile(struct exporter *exporter, const struct profile *profile)
{
    uint64_t *times_us = allocate_zeroed(profile->sample_count + 1, sizeof *times_us);
    uint64_t offset_ms = get_start_offset_ms(exporter, profile);
    struct trace_writer writer = {exporter->out, choose_trace_pid(exporter, profile->process.pid), times_us};
    char *title = quote_json_string(json_sprintf("rank %" PRIu64 ": %s", profile->process.rank, profile->command));
    fprintf(writer.out, "%s\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%" PRIu64 ",\"args\":{\"name\":%s}}",
            exporter->profile_count == 0 ? "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[" : ",", writer.pid, title);
    times_us[0] = offset_ms * 1000; /* For a dump, which has no samples. */
    for (size_t i = 0; i < profile->sample_count; i++) {
        /* Samples within one millisecond get increasing times, to keep their order. */
        times_us[i] = max_u64((offset_ms + profile->samples[i].ms) * 1000, i > 0 ? times_us[i - 1] + 1 : 0);
        write_counter_event(&writer, "\"step\"", "number", i, profile->samples[i].step);
        write_counter_event(&writer, "\"resident\"", "bytes", i, profile->samples[i].resident_bytes);
    }
    FOR_EACH (const struct series, series, profile->series)
        write_series_counter(&writer, series, max_u64(profile->sample_count, 1) - 1);
    free(title);
    free(times_us);
}

static void finish_perfetto(struct exporter *exporter)
{
    fputs("\n]}\n", exporter->out);
}

const struct export_format perfetto_format = {"perfetto", add_perfetto_profile, finish_perfetto};

/* ---- Massif, for ms_print and massif-visualizer ---- */

/* In place of a sample index: use the `live` amount of each series. */
constexpr size_t NO_SAMPLE = SIZE_MAX;

struct snapshot_row {
    const struct series *series;
    uint64_t bytes;
};

struct massif_writer {
    FILE *out;
    size_t snapshot_count;
    struct snapshot_row *rows; /* Of the next snapshot. */
    size_t row_count;
    size_t sample; /* The sample that `rows` comes from, or NO_SAMPLE. */
};

/* A table item: a node in a tree of callers. */
struct call_node {
    UT_hash_handle hh;
    const struct stack_frame *frame;
    uint64_t bytes;
    struct call_node *children;
};

/* The root of the tree is the site. If the site calls library frames, they are kept, and the site is repeated. */
static size_t find_first_tree_frame(const struct call_stack *stack, const struct name *name)
{
    size_t site_index = find_exact_site_frame(stack, name);
    for (size_t i = 0; i < site_index; i++)
        if (!stack->frames[i]->is_internal && !stack->frames[i]->is_in_executable)
            return 0;
    return site_index < stack->length ? site_index + 1 : 0;
}

static int compare_call_nodes(const void *first, const void *second)
{
    return compare_u64(((const struct call_node *)second)->bytes, ((const struct call_node *)first)->bytes);
}

/* `name` is NULL except at the root. "#" is escaped because ms_print treats it as the start of a comment. */
static void write_call_tree(FILE *out, struct call_node *node, const struct name *name, int depth, uint64_t min_bytes)
{
    uint64_t remainder = node->bytes;
    size_t child_count = 0;
    sort_items(&node->children, compare_call_nodes);
    for (struct call_node *child = node->children; child && child->bytes >= min_bytes; child = child->hh.next) {
        remainder -= min_u64(remainder, child->bytes);
        child_count++;
    }
    bool has_remainder = child_count > 0 && remainder > 0;
    fprintf(out, "%*sn%zu: %" PRIu64 " 0x0: ", depth, "", child_count + has_remainder, node->bytes);
    print_escaped(out, name ? get_label(name) : node->frame->function, "#");
    if (name) {
        fputs(" [", out);
        print_escaped(out, name->space, "#");
        fputc(']', out);
    }
    fputs(" (", out);
    print_escaped(out, name ? get_site(name) : node->frame->site, "#");
    fputs(")\n", out);
    for (struct call_node *child = node->children; child_count-- > 0; child = child->hh.next)
        write_call_tree(out, child, NULL, depth + 1, min_bytes);
    if (has_remainder)
        fprintf(out, "%*sn0: %" PRIu64 " from other callers\n", depth + 1, "", remainder);
}

static void write_snapshot_row(const struct massif_writer *writer, const struct snapshot_row *row, uint64_t total_bytes)
{
    const struct name *name = &row->series->name;
    struct arena arena = {};
    struct callers callers = {};
    if (writer->sample == NO_SAMPLE)
        add_callers(&arena, &callers, row->series->members, MEASURE_LIVE);
    else
        add_callers_at(&arena, &callers, row->series->members, writer->sample);
    struct call_node root = {.bytes = row->bytes};
    FOR_EACH (const struct caller, caller, callers.stacks) {
        struct call_node *node = &root;
        for (size_t i = find_first_tree_frame(caller->stack, name); i < caller->stack->length; i++) {
            const struct stack_frame *frame = caller->stack->frames[i];
            node = GET_BY_KEY(&arena, node->children, frame);
            node->bytes += caller->amount.bytes;
        }
    }
    double min_bytes = (double)min_u64(total_bytes, 10 * row->bytes) * MIN_NODE_FRACTION;
    write_call_tree(writer->out, &root, name, 1, (uint64_t)min_bytes + 1);
    free_arena(&arena);
}

static int compare_snapshot_rows(const void *first, const void *second)
{
    const struct snapshot_row *a = first, *b = second;
    if (a->bytes != b->bytes)
        return compare_u64(b->bytes, a->bytes);
    return strcmp(get_label(&a->series->name), get_label(&b->series->name));
}

static void write_snapshot(struct massif_writer *writer, uint64_t ms, uint64_t total_bytes, bool is_peak)
{
    size_t row_count = min_u64(writer->row_count, MAX_SNAPSHOT_ROWS);
    uint64_t listed_bytes = 0;
    qsort(writer->rows, writer->row_count, sizeof *writer->rows, compare_snapshot_rows);
    for (size_t i = 0; i < row_count; i++)
        listed_bytes += writer->rows[i].bytes;
    total_bytes = max_u64(total_bytes, listed_bytes);
    fprintf(writer->out,
            "#-----------\nsnapshot=%zu\n#-----------\ntime=%" PRIu64 "\nmem_heap_B=%" PRIu64
            "\nmem_heap_extra_B=0\nmem_stacks_B=0\nheap_tree=%s\nn%zu: %" PRIu64
            " (heap allocation functions) malloc/new/new[], --alloc-fns, etc.\n",
            writer->snapshot_count++, ms, total_bytes, is_peak ? "peak" : "detailed",
            row_count + (total_bytes > listed_bytes), total_bytes);
    for (size_t i = 0; i < row_count; i++)
        write_snapshot_row(writer, &writer->rows[i], total_bytes);
    if (total_bytes > listed_bytes)
        fprintf(writer->out, " n0: %" PRIu64 " under other labels or sites\n", total_bytes - listed_bytes);
}

/* Sets the rows of `writer` to those of `sample`, or to the final state if there are no samples. Returns their sum. */
static uint64_t collect_sample_rows(struct massif_writer *writer, const struct profile *profile, size_t sample)
{
    uint64_t total_bytes = 0;
    writer->row_count = 0;
    writer->sample = profile->sample_count ? sample : NO_SAMPLE;
    FOR_EACH (const struct series, series, profile->series) {
        uint64_t bytes = profile->sample_count ? get_amount_at(series, sample).bytes : series->live.bytes;
        total_bytes += bytes;
        if (bytes > 0)
            writer->rows[writer->row_count++] = (struct snapshot_row){series, bytes};
    }
    return total_bytes;
}

static void write_peak_snapshot(struct massif_writer *writer, const struct space *space)
{
    writer->row_count = 0;
    writer->sample = NO_SAMPLE;
    FOR_EACH (const struct series, holder, space->holders)
        writer->rows[writer->row_count++] = (struct snapshot_row){holder, holder->live.bytes};
    write_snapshot(writer, space->snapshot.ms, space->snapshot.bytes, true);
}

static size_t find_largest_sample(const struct profile *profile)
{
    uint64_t *totals = compute_sample_totals(profile);
    size_t largest = 0;
    for (size_t i = 1; i < profile->sample_count; i++)
        largest = totals[i] > totals[largest] ? i : largest;
    free(totals);
    return largest;
}

/* Returns the space with the highest peak snapshot above `bytes`, or NULL. Such a peak lies between two samples. */
static const struct space *find_peak_above(const struct profile *profile, uint64_t bytes)
{
    const struct space *highest = NULL;
    FOR_EACH (const struct space, space, profile->spaces)
        if (space->snapshot.bytes > (highest ? highest->snapshot.bytes : bytes))
            highest = space;
    return highest;
}

static void write_massif_profile(FILE *out, const struct profile *profile)
{
    struct massif_writer writer = {out, .rows = allocate_zeroed(count_items(profile->series), sizeof *writer.rows)};
    size_t last = max_u64(profile->sample_count, 1) - 1, largest = find_largest_sample(profile);
    const struct space *pending_peak = find_peak_above(profile, collect_sample_rows(&writer, profile, largest));
    bool is_peak_sampled = !pending_peak;
    fputs("desc: stowage export\ncmd: ", out);
    print_escaped(out, profile->command, "#");
    fputs("\ntime_unit: ms\n", out);
    for (size_t i = 0; i <= last; i++) {
        uint64_t ms = profile->sample_count ? profile->samples[i].ms : 0;
        if (pending_peak && (pending_peak->snapshot.ms < ms || i == last)) {
            write_peak_snapshot(&writer, pending_peak);
            pending_peak = NULL;
        }
        if (i % (last / MAX_SNAPSHOTS + 1) == 0 || i == largest || i == last)
            write_snapshot(&writer, ms, collect_sample_rows(&writer, profile, i), is_peak_sampled && i == largest);
    }
    free(writer.rows);
}

/* Adds a point to `sum`. Until finish_massif(), its `sample` is a time in milliseconds. */
static void append_timed_point(struct arena *arena, struct series *sum, uint64_t ms, struct amount amount)
{
    struct point last = sum->point_count > 0 ? sum->points[sum->point_count - 1] : (struct point){};
    if (amount.bytes != last.bytes || amount.count != last.count)
        APPEND_IN(arena, sum->points, sum->point_count,
                  ((struct point){.sample = ms, .bytes = amount.bytes, .count = amount.count}));
}

/* The format describes one process, so the series of a job are downsampled into one profile, in `exporter->state`. */
static void add_massif_profile(struct exporter *exporter, const struct profile *profile)
{
    struct arena *arena = &exporter->arena;
    if (exporter->input_count == 1) {
        write_massif_profile(exporter->out, profile);
        return;
    }
    struct profile *job = exporter->state =
        exporter->state ? exporter->state : allocate_in_arena(arena, 1, sizeof *job);
    uint64_t offset_ms = get_start_offset_ms(exporter, profile);
    size_t stride = profile->sample_count / MAX_SNAPSHOTS + 1, largest = find_largest_sample(profile);
    job->command = job->command ? job->command : intern_string(arena, profile->command);
    job->ms = max_u64(job->ms, offset_ms + profile->ms);
    FOR_EACH (const struct series, series, profile->series_by_stack) {
        struct series_key key = {intern_name(arena, series->name), series->key.stack,
                                 .line_id = count_items(job->series_by_stack)};
        struct series *copy = GET_BY_KEY(arena, job->series_by_stack, key);
        for (size_t i = 0; i < profile->sample_count; i++)
            if (i % stride == 0 || i == largest)
                append_timed_point(arena, copy, offset_ms + profile->samples[i].ms, get_amount_at(series, i));
        append_timed_point(arena, copy, offset_ms + profile->ms,
                           profile->is_earlier_segment ? (struct amount){} : series->live);
    }
}

/* Samples the job at equal intervals. Each point moves to the first sample that is not earlier. */
static void finish_massif(struct exporter *exporter)
{
    struct profile *job = exporter->state;
    if (!job)
        return;
    uint64_t interval_ms = job->ms / MAX_JOB_SAMPLES + 1;
    for (uint64_t ms = 0; ms < job->ms + interval_ms; ms += interval_ms)
        APPEND_IN(&exporter->arena, job->samples, job->sample_count, ((struct sample){.ms = ms}));
    FOR_EACH (struct series, series, job->series_by_stack)
        for (size_t i = 0; i < series->point_count; i++)
            series->points[i].sample = (series->points[i].sample + interval_ms - 1) / interval_ms;
    job->series = group_by_name(&exporter->arena, job->series_by_stack, job->sample_count);
    write_massif_profile(exporter->out, job);
}

const struct export_format massif_format = {"massif", add_massif_profile, finish_massif};

/* ---- Folded stacks: lines of the form "space;region;callers;label;site bytes", for flame graphs ---- */

/* ";" is escaped because it separates frames. */
static void write_folded_frame(FILE *out, const char *frame)
{
    if (frame && frame[0]) {
        fputc(';', out);
        print_escaped(out, frame, ";");
    }
}

/* Writes the space, the region, the callers from the outermost inwards, the label, the site, and any callees. */
static void write_folded_stack(const struct stack_sample *sample, void *out)
{
    const struct name *name = sample->name;
    const struct call_stack *stack = sample->stack;
    if (sample->amount.bytes == 0)
        return;
    size_t length = stack ? stack->length : 0, site_index = stack ? find_exact_site_frame(stack, name) : 0;
    size_t callee_count = site_index < length ? site_index : 0;
    print_escaped(out, name->space, ";");
    write_folded_frame(out, sample->region);
    for (size_t i = length; i-- > callee_count;)
        if (i != site_index || strcmp(stack->frames[i]->function, get_label(name)) != 0)
            write_folded_frame(out, stack->frames[i]->function);
    write_folded_frame(out, get_label(name));
    write_folded_frame(out, name->site);
    for (size_t i = callee_count; i-- > 0;)
        write_folded_frame(out, stack->frames[i]->function);
    fprintf(out, " %" PRIu64 "\n", sample->amount.bytes);
}

/* Flame graph tools sum the lines that have the same stack, so the ranks need no merging. */
static void add_folded_profile(struct exporter *exporter, const struct profile *profile)
{
    for_each_stack_sample(profile, exporter->weight, (struct stack_visitor){write_folded_stack, exporter->out});
}

const struct export_format folded_format = {"folded", add_folded_profile, NULL};

/* ---- Stack samples, which folded stacks and pprof share ---- */

/* All of `members` have the same region. Returns their total. */
static struct amount visit_region(struct stack_visitor visitor, const struct name *name, struct series_list members,
                                  enum measure measure)
{
    const char *region = members.items[0]->key.region;
    struct amount total = {};
    for (size_t i = 0; i < members.count; i++)
        add_amount(&total, measure_series(members.items[i], measure));
    struct arena arena = {};
    struct callers callers = {};
    add_callers(&arena, &callers, members, measure);
    struct amount remainder = total;
    FOR_EACH (const struct caller, caller, callers.stacks) {
        visitor.visit(&(struct stack_sample){name, region, caller->stack, caller->amount}, visitor.context);
        remainder = subtract_amount(remainder, caller->amount);
    }
    visitor.visit(&(struct stack_sample){name, region, .amount = remainder}, visitor.context);
    free_arena(&arena);
    return total;
}

static int compare_regions(const void *first, const void *second)
{
    const char *a = (*(const struct series *const *)first)->key.region;
    const char *b = (*(const struct series *const *)second)->key.region;
    return strcmp(a ? a : "", b ? b : "");
}

static void visit_group(struct stack_visitor visitor, const struct series *group, enum measure measure)
{
    const struct series **sorted = NULL;
    size_t count = 0;
    for (size_t i = 0; i < group->members.count; i++)
        if (group->members.items[i]->key.stack || group->members.items[i]->key.region)
            APPEND(sorted, count, group->members.items[i]);
    if (sorted)
        qsort(sorted, count, sizeof(struct series *), compare_regions);
    struct amount remainder = measure_series(group, measure);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && sorted[end]->key.region == sorted[first]->key.region)
            end++;
        struct series_list members = {sorted + first, end - first};
        remainder = subtract_amount(remainder, visit_region(visitor, &group->name, members, measure));
    }
    visitor.visit(&(struct stack_sample){&group->name, .amount = remainder}, visitor.context);
    free(sorted);
}

static void visit_peak(struct stack_visitor visitor, const struct space *space)
{
    uint64_t remainder = space->snapshot.bytes;
    FOR_EACH (const struct series, holder, space->holders) {
        visit_group(visitor, holder, MEASURE_LIVE);
        remainder -= min_u64(remainder, holder->live.bytes);
    }
    struct name name = {.space = space->name.space, .label = "(other labels or sites)"};
    visitor.visit(&(struct stack_sample){&name, .amount.bytes = remainder}, visitor.context);
}

void for_each_stack_sample(const struct profile *profile, enum export_weight weight, struct stack_visitor visitor)
{
    static const enum measure measures[] = {
        [WEIGHT_LIVE] = MEASURE_LIVE, [WEIGHT_ALLOCATED] = MEASURE_ALLOCATED, [WEIGHT_ORPHANED] = MEASURE_ORPHANED};
    /* The blocks of an earlier segment no longer existed when its restart began. */
    if (profile->is_earlier_segment && weight != WEIGHT_ALLOCATED)
        return;
    FOR_EACH (const struct series, series, weight != WEIGHT_PEAK ? profile->series : NULL)
        visit_group(visitor, series, measures[weight]);
    /* The holders of a space include the blocks of its child spaces. */
    FOR_EACH (const struct space, space, weight == WEIGHT_PEAK ? profile->spaces : NULL)
        if (!strchr(space->name.space, '/'))
            visit_peak(visitor, space);
}
