/* The text report, except for its sections on growth, and the elements that other text output shares with it. */
#include <inttypes.h>
#include <stdarg.h>
#include <unistd.h>

#include "report/job_report.h"

constexpr int MAX_PROGRAM_NAME_LENGTH = 60;
constexpr size_t MIN_MINOR_ROWS = 5;

/* The callers of a holder are shown if it holds at least this fraction of the peak. */
constexpr double LARGE_HOLDER_FRACTION = 0.05;

/* A runtime with a smaller fraction of its section is summarized, since the user cannot act on it. */
constexpr double MIN_RUNTIME_FRACTION = 0.01;

/* ---- Common elements ---- */

const char *get_style_code(FILE *out, enum style style)
{
    static const char *const codes[] = {[STYLE_PLAIN] = "\033[0m",
                                        [STYLE_BOLD] = "\033[1m",
                                        [STYLE_ERROR] = "\033[1;31m",
                                        [STYLE_SUCCESS] = "\033[32m",
                                        [STYLE_WARNING] = "\033[33m"};
    const char *no_color = getenv("NO_COLOR"), *terminal = getenv("TERM");
    bool is_disabled = (no_color && no_color[0]) || (terminal && strcmp(terminal, "dumb") == 0);
    return !is_disabled && isatty(fileno(out)) ? codes[style] : "";
}

void print_styled(FILE *out, enum style style, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs(get_style_code(out, style), out);
    vfprintf(out, format, arguments);
    fputs(get_style_code(out, STYLE_PLAIN), out);
    va_end(arguments);
}

void print_title(FILE *out, enum style style, const char *title)
{
    fputc('\n', out);
    print_styled(out, style, "%s", title);
}

void print_verdict(FILE *out, struct verdict verdict)
{
    print_title(out, verdict.style, verdict.title);
    fputs(verdict.qualifier, out);
}

void print_name(FILE *out, const struct name *name)
{
    const char *quote = name->label && !name->library ? "\"" : "";
    fputs(quote, out);
    print_escaped(out, get_label(name), "");
    fprintf(out, "%s (", quote);
    print_escaped(out, name->space, "");
    fputs(name->library ? "), the runtime's own" : ")", out);
    /* The site is the default label of a block, and is then not repeated. */
    bool is_site_redundant = name->label && (!name->site || name->label == name->site);
    if (!is_site_redundant && !name->library) {
        fputs(" at ", out);
        print_escaped(out, get_site(name), "");
    }
}

static void print_amount(FILE *out, struct amount amount)
{
    fprintf(out, "  %10s in %-14s ", format_size((double)amount.bytes).text, format_count(amount.count, "block").text);
}

void print_held_by(FILE *out, const struct retention_path *held_by)
{
    for (size_t i = 0; held_by && i < held_by->length; i++) {
        const char *quote = i == 0 || strcmp(held_by->names[i], PATH_ELLIPSIS) == 0 ? "" : "\"";
        fprintf(out, "%s%s", i == 0 ? ", held by " : " > ", quote);
        print_escaped(out, held_by->names[i], "");
        fputs(quote, out);
    }
}

static const char *find_command(const struct report *report, struct process_id process)
{
    for (size_t i = 0; i < report->process_count; i++)
        if (report->processes[i].id.rank == process.rank && report->processes[i].id.pid == process.pid)
            return report->processes[i].command;
    return "";
}

struct process_name format_process(const struct report *report, struct process_id process)
{
    struct process_name name;
    snprintf(name.text, sizeof name.text, "rank %" PRIu64, process.rank);
    if (!report->has_duplicate_ranks)
        return name;
    struct substring program = get_program_name(find_command(report, process));
    char rank[32] = "";
    if (process.rank > 0)
        snprintf(rank, sizeof rank, ", rank %" PRIu64, process.rank);
    snprintf(name.text, sizeof name.text, "%.*s%s(pid %" PRIu64 "%s)",
             program.length < MAX_PROGRAM_NAME_LENGTH ? program.length : MAX_PROGRAM_NAME_LENGTH, program.start,
             program.length ? " " : "", process.pid, rank);
    return name;
}

void print_process(FILE *out, const char *prefix, const struct report *report, struct process_id process)
{
    fputs(prefix, out);
    print_escaped(out, format_process(report, process).text, "");
}

const char *get_process_noun(const struct report *report)
{
    return report->has_duplicate_ranks ? "processes" : "ranks";
}

/* ---- The heading ---- */

static void print_command(FILE *out, const char *command)
{
    fputs(get_style_code(out, STYLE_BOLD), out);
    print_escaped(out, command, "");
    fprintf(out, "%s\n", get_style_code(out, STYLE_PLAIN));
}

static void print_process_commands(FILE *out, const struct report *report)
{
    size_t listed_count = min_u64(report->process_count, MAX_LISTED_PROCESSES);
    for (size_t i = 0; i < listed_count; i++) {
        fprintf(out, "pid %" PRIu64 ": ", report->processes[i].id.pid);
        print_command(out, report->processes[i].command);
    }
    if (report->process_count > listed_count)
        fprintf(out, "and %zu more\n", report->process_count - listed_count);
}

void print_heading(FILE *out, const struct report *report)
{
    if (report->has_duplicate_ranks)
        print_process_commands(out, report);
    else
        print_command(out, report->command);
    if (report->process_count == 1)
        fprintf(out, "rank %" PRIu64 ", ", report->processes[0].id.rank);
    else
        fprintf(out, "%zu %s, ", report->process_count, get_process_noun(report));
    uint64_t restart_count = 0;
    for (size_t i = 0; i < report->process_count; i++)
        restart_count = max_u64(restart_count, report->processes[i].restart_count);
    if (restart_count > 0)
        fprintf(out, "%s, ", format_count(restart_count, "restart").text);
    if (report->has_recording)
        fprintf(out, "%s, %.1f s\n", format_count(report->steps, "step").text, (double)report->ms / 1000);
    else
        fprintf(out, "dumped in step %" PRIu64 "\n", report->steps);
    print_coverage_caveats(out, report);
}

/* ---- Allocation failures ---- */

/* Prints ", ranks 0-3, 7". */
static void print_failed_ranks(FILE *out, const struct failure_list *list)
{
    const struct allocation_failure *items = list->items;
    fputs(items[list->count - 1].process.rank != items[0].process.rank ? ", ranks " : ", rank ", out);
    for (size_t first = 0, last = 0; first < list->count; first = ++last) {
        while (last + 1 < list->count && items[last + 1].process.rank <= items[last].process.rank + 1)
            last++;
        uint64_t low = items[first].process.rank, high = items[last].process.rank;
        fprintf(out, "%s%" PRIu64, first ? ", " : "", low);
        if (high > low)
            fprintf(out, "%s%" PRIu64, high > low + 1 ? "-" : ", ", high);
    }
}

static void print_failures(FILE *out, const struct report *report)
{
    if (!report->failures)
        return;
    print_title(out, STYLE_ERROR, "Out of memory");
    fputc('\n', out);
    FOR_EACH (const struct failure_list, list, report->failures) {
        fprintf(out, "  %10s refused for ", format_size((double)list->first.size).text);
        print_name(out, &list->name);
        fprintf(out, ", step %" PRIu64 "%s", list->first.step, list->first.is_over_limit ? ", over a limit" : "");
        for (size_t i = 0; report->has_duplicate_ranks && i < list->count; i++)
            print_process(out, ", ", report, list->items[i].process);
        if (!report->has_duplicate_ranks && report->process_count > 1)
            print_failed_ranks(out, list);
        if (list->first.process.rank != list->items[0].process.rank)
            print_process(out, ", first on ", report, list->first.process);
        fputc('\n', out);
    }
}

/* ---- Blocks that are live at the end of the files ---- */

static bool has_common_region(const struct provenance *provenance)
{
    return provenance->region && provenance->region[0];
}

static void print_provenance(FILE *out, const struct provenance *provenance)
{
    if (!provenance->region)
        return;
    if (provenance->first_step == provenance->last_step)
        fprintf(out, ", step %" PRIu64, provenance->first_step);
    else
        fprintf(out, ", steps %" PRIu64 " to %" PRIu64, provenance->first_step, provenance->last_step);
    if (has_common_region(provenance)) {
        fputs(", in region \"", out);
        print_escaped(out, provenance->region, "");
        fputc('"', out);
    }
}

static void print_extremes(FILE *out, const struct report *report, const struct row *row)
{
    if (row->min.bytes == row->max.bytes) {
        fputs(report->has_duplicate_ranks ? "; alike in every process" : "; alike on every rank", out);
    } else if (report->has_duplicate_ranks && row->max.bytes == row->live.bytes) {
        print_process(out, "; all in ", report, row->max.process);
    } else if (report->has_duplicate_ranks) {
        fprintf(out, "; most %s", format_size((double)row->max.bytes).text);
        print_process(out, " in ", report, row->max.process);
    } else {
        fprintf(out, "; least %s", format_size((double)row->min.bytes).text);
        print_process(out, " on ", report, row->min.process);
        fprintf(out, ", most %s", format_size((double)row->max.bytes).text);
        print_process(out, " on ", report, row->max.process);
    }
}

static void print_row_part(FILE *out, const struct report *report, enum section_kind kind, const struct row_part *part,
                           double fraction, bool show_all)
{
    const struct row *row = part->row;
    bool is_entire_row = part->amount.count == row->live.count;
    bool is_in_one_process = report->has_duplicate_ranks && row->max.bytes == row->live.bytes;
    print_amount(out, part->amount);
    print_name(out, &row->name);
    if (is_entire_row)
        print_provenance(out, &row->provenance);
    if (kind == SECTION_LEAKED || kind == SECTION_NOT_ORPHANED)
        print_held_by(out, row->reachability.held_by);
    if (part->may_be_held_by_main)
        fputs(", perhaps held by main until it returned", out);
    if (kind == SECTION_RUNTIMES && row->reachability.orphaned.count > 0)
        fprintf(out, ", %s orphaned", format_size((double)row->reachability.orphaned.bytes).text);
    if ((is_entire_row || is_in_one_process) && report->process_count > 1)
        print_extremes(out, report, row);
    else if (kind == SECTION_ORPHANED && report->process_count > 1 &&
             row->part_max[MEASURE_ORPHANED].bytes == part->amount.bytes)
        print_process(out, "; all on ", report, row->part_max[MEASURE_ORPHANED].process);
    fputc('\n', out);

    if (!is_entire_row || !has_common_region(&row->provenance))
        print_regions(out, part->callers, show_all);
    if (show_all || (kind != SECTION_KEPT && !row->name.library))
        print_callers(out, part->callers, &row->name, part->amount, fraction, show_all);
}

static void print_section_rows(FILE *out, const struct report *report, enum section_kind kind, size_t max_rows)
{
    const struct section *section = &report->sections[kind];
    struct amount omitted = {};
    for (size_t i = 0; i < section->part_count; i++) {
        double fraction = (double)section->parts[i].amount.bytes / (double)max_u64(section->total.bytes, 1);
        bool is_negligible =
            kind == SECTION_RUNTIMES && max_rows != ALL_ROWS && i > 0 && fraction < MIN_RUNTIME_FRACTION;
        if (i < max_rows && !is_negligible)
            print_row_part(out, report, kind, &section->parts[i], fraction, max_rows == ALL_ROWS);
        else
            add_amount(&omitted, section->parts[i].amount);
    }
    if (omitted.count > 0) {
        print_amount(out, omitted);
        fputs(kind == SECTION_RUNTIMES ? "in other libraries\n" : "under other labels or sites\n", out);
    }
}

static void print_total(FILE *out, struct amount total)
{
    fprintf(out, ": %s in %s\n", format_count(total.bytes, "byte").text, format_count(total.count, "block").text);
}

static void print_section(FILE *out, const struct report *report, enum section_kind kind, const char *title,
                          size_t max_rows)
{
    if (report->sections[kind].total.count == 0)
        return;
    bool is_subsection = kind == SECTION_ORPHANED || kind == SECTION_NOT_ORPHANED;
    fputc(is_subsection ? ' ' : '\n', out);
    print_styled(out, kind == SECTION_ORPHANED ? STYLE_ERROR : STYLE_BOLD, "%s", title);
    print_total(out, report->sections[kind].total);
    print_section_rows(out, report, kind, max_rows);
}

static void print_leaks(FILE *out, const struct report *report, size_t max_rows, size_t max_minor_rows)
{
    /* A block that was allocated or lost after the last search is not known to be reachable. */
    bool is_reachability_known = are_orphans_judged(report) && !report->search.is_outdated;
    struct amount leaked = report->sections[SECTION_LEAKED].total;
    uint64_t orphan_count = report->sections[SECTION_ORPHANED].total.count;
    print_verdict(out, get_leak_verdict(report));
    if (leaked.count == 0) {
        fputc('\n', out);
        return;
    }
    print_total(out, leaked);
    if (orphan_count > 0 && orphan_count < leaked.count) {
        print_section(out, report, SECTION_ORPHANED, "orphaned", max_rows);
        print_section(out, report, SECTION_NOT_ORPHANED, is_reachability_known ? "still reachable" : "others",
                      max_minor_rows);
    } else {
        if (orphan_count > 0 || is_reachability_known) {
            fputc(' ', out);
            print_styled(out, orphan_count > 0 ? STYLE_ERROR : STYLE_SUCCESS,
                         orphan_count > 0 ? "all orphaned" : "all still reachable");
            fputs(":\n", out);
        }
        print_section_rows(out, report, orphan_count > 0 ? SECTION_ORPHANED : SECTION_LEAKED, max_rows);
    }
    print_search_caveats(out, report);
}

static void print_live_blocks(FILE *out, const struct report *report, size_t max_rows, size_t max_minor_rows)
{
    print_leaks(out, report, max_rows, max_minor_rows);
    print_section(out, report, SECTION_RUNTIMES, "Held by runtimes", max_rows);
    print_section(out, report, SECTION_MAPPED, "Still mapped", max_minor_rows);
    print_section(out, report, SECTION_KEPT, "Kept or suppressed", max_minor_rows);
}

/* ---- Peaks ---- */

void print_resident_peak(FILE *out, const struct report *report)
{
    const struct resident_peak *resident = &report->resident;
    if (resident->peak_bytes == 0)
        return;
    print_title(out, STYLE_BOLD, "Peak of resident memory");
    fprintf(out, ": %s", format_size((double)resident->peak_bytes).text);
    if (report->process_count > 1)
        print_process(out, " on ", report, report->resident_process);
    if (resident->has_components)
        fprintf(out, "; about %s blocks, %s Stowage's own, %s other", format_size((double)resident->blocks_bytes).text,
                format_size((double)resident->stowage_bytes).text, format_size((double)resident->other_bytes).text);
    fputc('\n', out);

    const struct node *largest = report->nodes;
    if (largest->rank_count == 1)
        return;
    fprintf(out, "  %10s in the peaks of the %" PRIu64 " %s on ", format_size((double)largest->resident_bytes).text,
            largest->rank_count, get_process_noun(report));
    print_escaped(out, largest->name.label[0] ? largest->name.label : "one node", "");
    if (count_items(report->nodes) > 1)
        fprintf(out, ", the fullest of %zu nodes", count_items(report->nodes));
    fputc('\n', out);
}

static void print_row(FILE *out, struct amount amount, const struct name *name)
{
    print_amount(out, amount);
    print_name(out, name);
    fputc('\n', out);
}

static void print_holders(FILE *out, const struct peak *peak, size_t max_rows)
{
    size_t row_count = 0;
    uint64_t unattributed_bytes = peak->snapshot.bytes, omitted_bytes = 0;
    FOR_EACH (const struct row, holder, peak->holders) {
        unattributed_bytes -= min_u64(unattributed_bytes, holder->live.bytes);
        if (row_count++ >= max_rows) {
            omitted_bytes += holder->live.bytes;
            continue;
        }
        print_row(out, holder->live, &holder->name);
        double fraction = (double)holder->live.bytes / (double)max_u64(peak->snapshot.bytes, 1);
        if (fraction >= LARGE_HOLDER_FRACTION || max_rows == ALL_ROWS) {
            const struct callers *callers = &holder->callers[MEASURE_LIVE];
            print_regions(out, callers, max_rows == ALL_ROWS);
            print_callers(out, callers, &holder->name, holder->live, fraction, max_rows == ALL_ROWS);
        }
    }
    if (unattributed_bytes + omitted_bytes > 0)
        fprintf(out, "  %10s %17s under other labels or sites\n",
                format_size((double)(unattributed_bytes + omitted_bytes)).text, "");
}

static void print_peak(FILE *out, const struct report *report, const struct peak *peak, size_t max_rows)
{
    print_title(out, STYLE_BOLD, "Peak of ");
    print_escaped(out, peak->name.space, "");
    fprintf(out, ": %s", format_size((double)peak->bytes).text);
    if (peak->limit != NO_LIMIT)
        fprintf(out, " of a limit of %s", format_size((double)peak->limit).text);
    if (report->process_count > 1)
        print_process(out, " on ", report, peak->process);
    if (peak->holders) {
        if (report->steps > 0)
            fprintf(out, "; in step %" PRIu64, peak->snapshot.step);
        else
            fprintf(out, "; at %.1f s", (double)peak->snapshot.ms / 1000);
        fprintf(out, " it held %s", format_size((double)peak->snapshot.bytes).text);
    }
    fputc('\n', out);
    print_holders(out, peak, max_rows);
}

/* ---- Churn ---- */

static bool contains_row(const struct row *const rows[], size_t count, const struct row *row)
{
    for (size_t i = 0; i < count; i++)
        if (rows[i] == row)
            return true;
    return false;
}

/* Lists the rows that allocated the most blocks, followed by any others among those that allocated the most bytes. */
static void print_churn(FILE *out, const struct report *report, size_t max_rows)
{
    const struct row *const *by_count = report->churn_by_count.rows, *const *by_bytes = report->churn_by_bytes.rows;
    size_t count = min_u64(report->churn_by_count.count, max_rows), extra_count = 0;
    if (count == 0)
        return;
    print_title(out, STYLE_BOLD, "Churn");
    fputs(": allocated over the run\n", out);
    for (size_t i = 0; i < count; i++)
        print_row(out, by_count[i]->allocated, &by_count[i]->name);
    for (size_t i = 0; i < count; i++) {
        if (contains_row(by_count, count, by_bytes[i]))
            continue;
        fputs(extra_count++ ? "" : "  and the largest by bytes:\n", out);
        print_row(out, by_bytes[i]->allocated, &by_bytes[i]->name);
    }
}

void print_report(FILE *out, const struct report *report, size_t max_rows)
{
    size_t max_minor_rows = max_rows == ALL_ROWS ? ALL_ROWS : max_u64(max_rows / 2, min_u64(max_rows, MIN_MINOR_ROWS));
    print_heading(out, report);
    print_site_caveats(out, report);
    print_failures(out, report);
    print_growth(out, report, max_rows);
    print_live_blocks(out, report, max_rows, max_minor_rows);
    print_resident_peak(out, report);
    print_devices(out, report, max_minor_rows);
    size_t peak_count = 0;
    FOR_EACH (const struct peak, peak, report->peaks)
        if (peak_count++ < max_rows)
            print_peak(out, report, peak, max_minor_rows);
    print_churn(out, report, max_minor_rows);
}
