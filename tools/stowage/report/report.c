/* Merges profiles into a report, one at a time, and then derives everything that the renderers and gates need. */
#include "report/job_report.h"

#include <inttypes.h>

/* Beyond this many rows, a new name without live blocks gets no row, since each rank may have many unique labels. */
constexpr size_t MAX_ROWS_FOR_CHURN = 20000;

/* The maximum difference between the clocks of two hosts. */
constexpr uint64_t MAX_CLOCK_SKEW_MS = 300'000;

/* ---- Processes and blocks ---- */

static struct process *get_current_process(const struct report *report)
{
    return &report->processes[report->process_count - 1];
}

static void add_process(struct report *report, const struct profile *profile)
{
    struct arena *arena = &report->arena;
    struct process process = {.id = profile->process,
                              .command = intern_string(arena, profile->command),
                              .host = intern_string(arena, profile->host),
                              .job = intern_string(arena, profile->job),
                              .start_ms = profile->start_ms,
                              .steps = profile->steps,
                              .ms = profile->ms,
                              .is_dump = profile->is_dump,
                              .has_ended = profile->has_ended,
                              .termination = profile->termination,
                              .has_stopped_early = profile->stop_cause != NULL};
    FOR_EACH (const struct series, series, profile->series)
        process.live_bytes += series->live.bytes;
    APPEND_IN(arena, report->processes, report->process_count, process);
    report->command = report->processes[0].command;
    report->job_size = max_u64(report->job_size, profile->job_size);

    struct node *node = GET_BY_NAME(arena, report->nodes, (struct name){.label = profile->host});
    node->rank_count++;
    node->resident_bytes = add_saturating(node->resident_bytes, profile->resident.peak_bytes);
}

static void add_segment(struct report *report, const struct profile *profile)
{
    if (!profile->is_earlier_segment) {
        add_process(report, profile);
        free_arena(&report->segment_arena);
        report->later_segments = NULL;
    }
    struct process *process = get_current_process(report);
    if (profile->is_earlier_segment) {
        process->restart_count++;
        process->earlier_ms += profile->ms;
    }
    process->resident_bytes = max_u64(process->resident_bytes, profile->resident.peak_bytes);
    FOR_EACH (const struct space, space, profile->spaces)
        process->peak_bytes = max_u64(process->peak_bytes, space->peak_bytes);
    report->steps = max_u64(report->steps, profile->steps);
    report->ms = max_u64(report->ms, process->ms + process->earlier_ms);
    report->unlisted_bytes = (int64_t)((uint64_t)report->unlisted_bytes + (uint64_t)profile->unlisted_bytes);
    if (!report->stop_cause)
        report->stop_cause = intern_string(&report->arena, profile->stop_cause);
}

static void update_extremes(struct row *row, struct process_bytes value)
{
    if (row->process_count == 0 || value.bytes < row->min.bytes)
        row->min = value;
    if (row->process_count == 0 || value.bytes > row->max.bytes)
        row->max = value;
}

/* Counts 0 bytes for any of the first `process_count` processes that `row` does not cover yet. */
static void add_absent_processes(const struct report *report, struct row *row, size_t process_count)
{
    if (row->process_count < process_count)
        update_extremes(row, (struct process_bytes){0, report->processes[row->process_count].id});
    row->process_count = process_count;
}

/*
 * Each segment of a restarted rank repeats the same leaks, so a name counts only in the latest segment where it is
 * live. Records that `name` is live in `profile`, and returns whether no later segment has it.
 */
static bool claim_for_segment(struct report *report, const struct profile *profile, struct name name)
{
    if (!profile->is_earlier_segment && !profile->has_set_step)
        return true;
    return GET_BY_NAME(&report->segment_arena, report->later_segments, name)->amount.count++ == 0;
}

static void add_series(struct report *report, const struct profile *profile, const struct series *series)
{
    struct row *row = series->live.count > 0 || count_items(report->rows) < MAX_ROWS_FOR_CHURN
                          ? GET_BY_NAME(&report->arena, report->rows, series->name)
                          : FIND_BY_NAME(report->rows, series->name);
    if (!row)
        return;
    add_amount(&row->allocated, series->allocated);
    bool is_latest = series->live.count > 0 && claim_for_segment(report, profile, series->name);
    /* The blocks that were live when an earlier segment was killed are not leaks. */
    if (profile->is_earlier_segment && !(is_latest && profile->has_ended))
        return;
    add_amount(&row->live, series->live);
    add_reachability(&row->reachability, &series->reachability);
    add_provenance(&row->provenance, &series->provenance);
    row->provenance.region = intern_string(&report->arena, row->provenance.region);
    for (enum measure measure = MEASURE_LIVE; measure <= MEASURE_NOT_ORPHANED; measure++) {
        add_callers(&report->arena, &row->callers[measure], series->members, measure);
        struct amount amount = measure_series(series, measure);
        if (amount.count > 0 && amount.bytes >= row->part_max[measure].bytes)
            row->part_max[measure] = (struct process_bytes){amount.bytes, profile->process};
    }
    add_absent_processes(report, row, report->process_count - 1);
    update_extremes(row, (struct process_bytes){series->live.bytes, profile->process});
    row->process_count = report->process_count;
}

static void add_peak(struct report *report, const struct space *space, struct process_id process)
{
    struct peak *peak = GET_BY_NAME(&report->arena, report->peaks, space->name);
    if (peak->bytes >= space->peak_bytes)
        return;
    free_arena(&peak->arena);
    *peak = (struct peak){peak->hh, peak->name, space->peak_bytes, space->limit, process, .snapshot = space->snapshot};
    FOR_EACH (const struct series, series, space->holders) {
        struct row *holder = GET_BY_NAME(&peak->arena, peak->holders, series->name);
        holder->live = series->live;
        add_callers(&peak->arena, &holder->callers[MEASURE_LIVE], series->members, MEASURE_LIVE);
    }
}

int compare_failure_times(const void *first, const void *second)
{
    const struct allocation_failure *a = first, *b = second;
    if (a->time_ms != b->time_ms)
        return compare_u64(a->time_ms, b->time_ms);
    return a->step != b->step ? compare_u64(a->step, b->step) : compare_u64(a->process.rank, b->process.rank);
}

static void add_failure(struct report *report, const struct allocation_failure *failure)
{
    struct failure_list *list = GET_BY_NAME(&report->arena, report->failures, failure->name);
    if (list->count == 0 || compare_failure_times(failure, &list->first) < 0)
        list->first = *failure;
    APPEND_IN(&report->arena, list->items, list->count, *failure);
}

static const char *explain_missing_search(const struct profile *profile)
{
    if (profile->search.failure)
        return profile->search.failure;
    if (profile->is_dump)
        return "no search was made; with STOWAGE_ORPHANS=dumps each dump has one";
    if (!profile->has_ended)
        return "no search was made; with STOWAGE_ORPHANS=N every Nth step has one";
    return "no search was made";
}

static void add_search(struct report *report, const struct profile *profile)
{
    struct search_summary *summary = &report->search;
    summary->unsearched_bytes = add_saturating(summary->unsearched_bytes, profile->search.unsearched_bytes);
    if (!profile->search.has_succeeded) {
        if (summary->unsearched_count++ == 0) {
            summary->failure = intern_string(&report->arena, explain_missing_search(profile));
            summary->failed_process = profile->process;
        }
        return;
    }
    summary->searched_count++;
    if (!profile->is_dump && !profile->has_ended) {
        summary->step = summary->is_outdated ? min_u64(summary->step, profile->search.step) : profile->search.step;
        summary->is_outdated = true;
    }
}

/* ---- Growth ---- */

/* Adds `growth`, which was found in the current process, to `series`. */
static void add_growth(struct report *report, struct growing_series *series, const struct growth *growth)
{
    const struct process *process = get_current_process(report);
    struct growth *sum = &series->growth;
    if (series->process_count == 0) {
        *sum = *growth;
    } else {
        sum->by_time &= growth->by_time;
        sum->by_count &= growth->by_count;
        sum->since_step = min_u64(sum->since_step, growth->since_step);
        sum->since_ms = min_u64(sum->since_ms, growth->since_ms);
        add_rate(&sum->bytes, growth->bytes);
        add_rate(&sum->blocks, growth->blocks);
        add_amount(&sum->gained, growth->gained);
    }
    APPEND_IN(&report->arena, series->process_indices, series->process_count, report->process_count - 1);
    /* Blocks need not be resident, so the peak of a space can exceed the resident peak. */
    series->process_bytes += (double)max_u64(process->resident_bytes, series->name.space ? process->peak_bytes : 0);
    if (series->process_count == 1 || get_primary_rate(growth) > get_primary_rate(&series->fastest_growth)) {
        series->fastest_process = process->id;
        series->fastest_growth = *growth;
        series->fastest_profile_number = report->profile_count;
    }
}

static bool includes_current_process(const struct report *report, const struct growing_series *series)
{
    return series->process_count > 0 && series->process_indices[series->process_count - 1] == report->process_count - 1;
}

static void add_finding(struct report *report, const struct analysis *analysis, const struct finding *finding)
{
    struct name name = finding->name;
    name.is_kept = false;
    struct growing_series *series = GET_BY_NAME(&report->arena, report->trends[finding->growth.kind], name);
    if (analysis->profile->is_earlier_segment && includes_current_process(report, series)) {
        series->growth.since_step = min_u64(series->growth.since_step, finding->growth.since_step);
        return;
    }
    add_growth(report, series, &finding->growth);
    if (!series->runtime)
        series->runtime = intern_string(&report->arena, finding->runtime);
    add_growing_callers(&report->arena, &series->callers, analysis, finding);
    add_finding_reachability(&series->reachability, analysis, finding);
}

static void add_resident_memory(struct report *report, const struct analysis *analysis)
{
    const struct profile *profile = analysis->profile;
    bool is_highest = profile->resident.peak_bytes > report->resident.peak_bytes;
    if (is_highest) {
        report->resident = profile->resident;
        report->resident_process = profile->process;
    }
    enum trend_kind kind = analysis->resident.kind, previous_kind = report->resident_growth.growth.kind;
    if (kind > previous_kind || (is_highest && kind == previous_kind && kind != TREND_FLAT)) {
        report->resident_growth = (struct growing_series){};
        add_growth(report, &report->resident_growth, &analysis->resident);
    }
    if (analysis->untracked.kind != TREND_FLAT && !includes_current_process(report, &report->untracked_growth))
        add_growth(report, &report->untracked_growth, &analysis->untracked);
    if (analysis->late_rise_bytes > report->late_rise.bytes && analysis->late_rise_bytes >= report->min_growth)
        report->late_rise = (struct process_bytes){analysis->late_rise_bytes, profile->process};
}

static void add_device(struct report *report, const struct profile *profile, const struct device *device)
{
    struct growing_series *untracked = &add_device_row(report, profile, device)->untracked;
    struct growth growth = analyze_device_growth(profile, device).untracked;
    if (growth.kind != TREND_FLAT)
        add_growth(report, untracked, &growth);
    untracked->process_bytes = (double)device->peak.used_bytes;
}

void add_to_report(struct report *report, const struct analysis *analysis)
{
    const struct profile *profile = analysis->profile;
    report->profile_count++;
    add_segment(report, profile);
    FOR_EACH (const struct series, series, profile->series)
        add_series(report, profile, series);
    FOR_EACH (const struct space, space, profile->spaces)
        if (space->peak_bytes > 0)
            add_peak(report, space, profile->process);
    if (profile->failure)
        add_failure(report, profile->failure);
    if (!profile->is_earlier_segment || profile->has_ended)
        add_search(report, profile);

    report->is_growth_judged |= analysis->is_judgeable;
    FOR_EACH (const struct finding, finding, analysis->findings)
        add_finding(report, analysis, finding);
    add_resident_memory(report, analysis);
    FOR_EACH (const struct device, device, profile->is_earlier_segment ? NULL : profile->devices)
        add_device(report, profile, device);
    if (!profile->is_earlier_segment)
        add_to_forecasts(&report->arena, &report->forecasts, analysis);
}

/* ---- After the last profile ---- */

static bool is_below_min_growth(const void *series, const void *report)
{
    return get_growth_weight(&((const struct growing_series *)series)->growth) <
           ((const struct report *)report)->min_growth;
}

/* The fractional part orders equal sizes by their block count. */
static double get_gain_weight(const void *series)
{
    struct amount gained = ((const struct growing_series *)series)->growth.gained;
    return (double)gained.bytes + (double)gained.count / ((double)gained.count + 1);
}

/* Must run before `report->processes` is sorted, which invalidates `process_indices`. */
static void finish_growth(struct report *report)
{
    for (enum trend_kind kind = TREND_ROSE; kind < TREND_KIND_COUNT; kind++) {
        remove_items(&report->arena, &report->trends[kind], is_below_min_growth, report);
        sort_by_weight(&report->trends[kind], get_gain_weight);
        FOR_EACH (struct growing_series, series, report->trends[kind])
            sort_callers(&series->callers);
    }
    if (is_below_min_growth(&report->untracked_growth, report))
        report->untracked_growth = (struct growing_series){};
    if (is_below_min_growth(&report->resident_growth, report))
        report->resident_growth = (struct growing_series){};
    FOR_EACH (const struct growing_series, series, report->trends[TREND_GROWING])
        for (size_t i = 0; !series->name.library && i < series->process_count; i++)
            report->processes[series->process_indices[i]].growing_count++;
    finish_devices(report);
    finish_forecasts(&report->arena, &report->forecasts);
}

static double get_live_bytes(const void *row)
{
    return (double)((const struct row *)row)->live.bytes;
}

static void sort_rows(struct row **rows)
{
    sort_by_weight(rows, get_live_bytes);
    FOR_EACH (struct row, row, *rows)
        for (enum measure measure = MEASURE_LIVE; measure <= MEASURE_NOT_ORPHANED; measure++)
            sort_callers(&row->callers[measure]);
}

static double get_peak_bytes(const void *peak)
{
    return (double)((const struct peak *)peak)->bytes;
}

static int compare_failure_ranks(const void *first, const void *second)
{
    const struct allocation_failure *a = first, *b = second;
    return compare_u64(a->process.rank, b->process.rank);
}

static int compare_failure_lists(const void *first, const void *second)
{
    return compare_failure_times(&((const struct failure_list *)first)->first,
                                 &((const struct failure_list *)second)->first);
}

/* Must run before `report->processes` is sorted, because add_absent_processes() relies on the order of reading. */
static void finish_blocks(struct report *report)
{
    FOR_EACH (struct row, row, report->rows)
        add_absent_processes(report, row, report->process_count);
    sort_rows(&report->rows);
    sort_by_weight(&report->peaks, get_peak_bytes);
    FOR_EACH (struct peak, peak, report->peaks)
        sort_rows(&peak->holders);
    FOR_EACH (struct failure_list, list, report->failures)
        qsort(list->items, list->count, sizeof *list->items, compare_failure_ranks);
    sort_items(&report->failures, compare_failure_lists);
}

static int compare_processes(const void *first, const void *second)
{
    const struct process *a = first, *b = second;
    if (a->id.rank != b->id.rank)
        return compare_u64(a->id.rank, b->id.rank);
    return a->id.pid != b->id.pid ? compare_u64(a->id.pid, b->id.pid) : strcmp(a->host, b->host);
}

static double get_node_bytes(const void *node)
{
    return (double)((const struct node *)node)->resident_bytes;
}

static void find_missing_ranks(struct report *report)
{
    size_t next = 0;
    for (uint64_t rank = 0; rank < report->job_size; rank++) {
        while (next < report->process_count && report->processes[next].id.rank < rank)
            next++;
        if (next == report->process_count || report->processes[next].id.rank != rank)
            APPEND_IN(&report->arena, report->missing_ranks, report->missing_rank_count, rank);
    }
}

/* The first process to be killed usually causes the termination of the others. Lower values are more decisive. */
static int get_termination_priority(const struct process *process)
{
    const struct termination *termination = &process->termination;
    if (termination->has_oom_kill || termination->signal_number)
        return termination->has_oom_kill ? 0 : 1;
    if (!process->has_ended)
        return termination->is_recorded ? 2 : 3;
    return termination->exit_status ? 4 : 5;
}

static void find_decisive_process(struct report *report)
{
    const struct process *best = NULL;
    for (const struct process *process = report->processes; process < report->processes + report->process_count;
         process++) {
        int order = best ? get_termination_priority(process) - get_termination_priority(best) : -1;
        if (!process->is_dump &&
            (order < 0 || (order == 0 && process->start_ms + process->ms < best->start_ms + best->ms)))
            best = process;
    }
    report->decisive_process = best;
    /* A job that was killed has no remaining time to forecast. */
    if (best && best->termination.is_recorded && !best->termination.has_exit_status)
        report->forecasts.table = NULL;
}

static void finish_processes(struct report *report)
{
    if (report->processes)
        qsort(report->processes, report->process_count, sizeof *report->processes, compare_processes);
    report->is_complete = !report->stop_cause;
    for (size_t i = 0; i < report->process_count; i++) {
        const struct process *process = &report->processes[i];
        report->is_complete &= !process->is_dump && process->has_ended;
        report->has_recording |= !process->is_dump;
        report->has_truncated_dump |= process->is_dump && !process->has_ended;
        report->has_duplicate_ranks |=
            i > 0 && process[-1].id.rank == process->id.rank && process[-1].id.pid != process->id.pid;
    }
    find_missing_ranks(report);
    find_decisive_process(report);
    sort_by_weight(&report->nodes, get_node_bytes);
}

/* gfortran calls a main program, whatever its name, from a generated main() in the same source file. */
static bool is_fortran_main_program(const struct caller *caller)
{
    if (!caller || caller->stack->length < 2)
        return false;
    const struct stack_frame *inner = caller->stack->frames[0], *outer = caller->stack->frames[1];
    const char *extension = strrchr(inner->site, '.'), *colon = strrchr(inner->site, ':');
    return extension && colon && (extension[1] == 'f' || extension[1] == 'F') && strcmp(outer->function, "main") == 0 &&
           strncmp(inner->site, outer->site, (size_t)(colon + 1 - inner->site)) == 0;
}

/* The frame of main() no longer exists at the exit, so the evidence is one orphan per process allocated in main(). */
static bool may_be_held_by_main(const struct report *report, const struct row *row)
{
    const char *label = get_label(&row->name);
    return (strcmp(label, "main") == 0 || strcmp(label, "MAIN__") == 0 ||
            is_fortran_main_program(row->callers[MEASURE_ORPHANED].stacks)) &&
           row->reachability.orphaned.count <= report->process_count && report->is_complete;
}

struct row_part get_row_part(const struct report *report, const struct row *row, enum measure measure)
{
    struct amount amount =
        measure_series(&(struct series){.live = row->live, .reachability = row->reachability}, measure);
    return (struct row_part){row, amount, &row->callers[measure],
                             measure == MEASURE_ORPHANED && may_be_held_by_main(report, row)};
}

static enum section_kind classify_name(const struct name *name)
{
    if (name->is_kept && strcmp(name->space, "mmap") == 0)
        return SECTION_MAPPED;
    return !is_leak(name) ? SECTION_KEPT : name->library ? SECTION_RUNTIMES : SECTION_LEAKED;
}

static void add_to_section(struct report *report, enum section_kind kind, const struct row *row, enum measure measure)
{
    struct section *section = &report->sections[kind];
    struct row_part part = get_row_part(report, row, measure);
    add_amount(&section->total, part.amount);
    if (part.amount.count > 0)
        APPEND_IN(&report->arena, section->parts, section->part_count, part);
}

static int compare_row_parts(const void *first, const void *second)
{
    const struct row_part *a = first, *b = second;
    if (a->may_be_held_by_main != b->may_be_held_by_main)
        return a->may_be_held_by_main ? 1 : -1;
    if (a->amount.bytes != b->amount.bytes)
        return compare_u64(b->amount.bytes, a->amount.bytes);
    if (a->row->live.bytes != b->row->live.bytes)
        return compare_u64(b->row->live.bytes, a->row->live.bytes);
    return compare_names(&a->row->name, &b->row->name);
}

static void build_sections(struct report *report)
{
    FOR_EACH (const struct row, row, report->rows) {
        enum section_kind kind = classify_name(&row->name);
        add_to_section(report, kind, row, MEASURE_LIVE);
        if (kind == SECTION_LEAKED) {
            add_to_section(report, SECTION_ORPHANED, row, MEASURE_ORPHANED);
            add_to_section(report, SECTION_NOT_ORPHANED, row, MEASURE_NOT_ORPHANED);
        }
    }
    for (struct section *section = report->sections; section < report->sections + SECTION_COUNT; section++)
        if (section->parts)
            qsort(section->parts, section->part_count, sizeof *section->parts, compare_row_parts);
}

static uint64_t get_churn(const struct row *row, bool by_bytes)
{
    return by_bytes ? row->allocated.bytes : row->allocated.count;
}

/* Ranks the rows that freed at least one block, by insertion sort. */
static struct churn_ranking rank_by_churn(const struct report *report, bool by_bytes)
{
    struct churn_ranking ranking = {};
    FOR_EACH (const struct row, row, report->rows) {
        if (row->allocated.count <= row->live.count)
            continue;
        size_t index = ranking.count;
        for (; index > 0 && get_churn(ranking.rows[index - 1], by_bytes) < get_churn(row, by_bytes); index--)
            if (index < MAX_CHURN_ROWS)
                ranking.rows[index] = ranking.rows[index - 1];
        if (index < MAX_CHURN_ROWS)
            ranking.rows[index] = row;
        ranking.count += ranking.count < MAX_CHURN_ROWS;
    }
    return ranking;
}

void finish_report(struct report *report)
{
    finish_growth(report);
    finish_blocks(report);
    finish_processes(report);
    build_sections(report);
    report->churn_by_count = rank_by_churn(report, false);
    report->churn_by_bytes = rank_by_churn(report, true);
}

void free_report(struct report *report)
{
    FOR_EACH (struct peak, peak, report->peaks)
        free_arena(&peak->arena);
    free_arena(&report->segment_arena);
    free_arena(&report->arena);
    *report = (struct report){};
}

/* ---- Loading ---- */

static void warn_of_duplicate_process(const struct report *report)
{
    for (size_t i = 1; i < report->process_count; i++) {
        const struct process *process = &report->processes[i];
        if (compare_processes(process - 1, process) == 0) {
            print_error("several files are of rank %" PRIu64 ", pid %" PRIu64 ", and were added up", process->id.rank,
                        process->id.pid);
            return;
        }
    }
}

/* The ranks of one job overlap in time, however staggered their starts. They may run different commands. */
static bool are_different_jobs(const struct process *earlier, const struct process *later)
{
    if (earlier->job && later->job)
        return earlier->job != later->job;
    return earlier->id.rank != later->id.rank && !earlier->has_stopped_early &&
           later->start_ms > earlier->start_ms + earlier->ms + MAX_CLOCK_SKEW_MS;
}

/* An earlier job with more ranks leaves files that match the same pattern. */
static void warn_of_different_jobs(const struct report *report)
{
    const struct process *end = report->processes + report->process_count, *latest = NULL;
    for (const struct process *process = report->processes; process < end; process++)
        if (!process->is_dump && (!latest || process->start_ms > latest->start_ms))
            latest = process;
    for (const struct process *process = report->processes; latest && process < end; process++) {
        if (!process->is_dump && process->start_ms > 0 && are_different_jobs(process, latest)) {
            print_error("the files of rank %" PRIu64 " and rank %" PRIu64
                        " seem to be of different jobs, and were added up",
                        process->id.rank, latest->id.rank);
            return;
        }
    }
}

struct report_loader {
    struct report *report;
    analysis_visitor *visit;
    void *context;
};

static void analyze_and_add(const struct profile *profile, void *context)
{
    const struct report_loader *loader = context;
    struct analysis analysis = analyze_growth(profile);
    add_to_report(loader->report, &analysis);
    if (loader->visit)
        loader->visit(&analysis, loader->context);
    free_arena(&analysis.arena);
}

bool load_report(struct report *report, char *const paths[], size_t path_count, analysis_visitor *visit, void *context)
{
    struct inputs inputs;
    bool succeeded = find_inputs(&inputs, paths, path_count);
    report->expected_profile_count = inputs.count;
    succeeded = succeeded && for_each_profile(&inputs, !report->is_single_launch, analyze_and_add,
                                              &(struct report_loader){report, visit, context});
    free_arena(&inputs.arena);
    if (!succeeded)
        return false;
    finish_report(report);
    warn_of_duplicate_process(report);
    warn_of_different_jobs(report);
    return true;
}
