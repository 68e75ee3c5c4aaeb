/* The verdicts of a report, and the caveats that qualify them. The text and the page both show these. */
#include <inttypes.h>
#include <math.h>
#include <time.h>

#include "report/job_report.h"

#define PARTIAL_QUALIFIER " in the part that was written"

/* The qualifier gives the cause, if it is known. */
static struct verdict get_termination_verdict(const struct termination *termination)
{
    struct verdict verdict = {termination->has_oom_kill ? STYLE_ERROR : STYLE_WARNING, "Terminated", ""};
    int signal_number = (int)min_u64(termination->signal_number, INT32_MAX);
    if (termination->has_exit_status) {
        verdict.title = "Exited";
        snprintf(verdict.qualifier, sizeof verdict.qualifier, " with status %" PRIu64 " before the final sample",
                 termination->exit_status);
    } else if (signal_number) {
        snprintf(verdict.qualifier, sizeof verdict.qualifier, " by signal %d (%.30s)", signal_number,
                 strsignal(signal_number));
    }
    if (termination->has_oom_kill)
        strcat(verdict.qualifier, "; the cgroup counted an out-of-memory kill");
    return verdict;
}

struct verdict get_run_verdict(const struct report *report)
{
    if (report->failures)
        return (struct verdict){STYLE_ERROR, "Ran out of memory", ""};
    if (report->stop_cause)
        return (struct verdict){STYLE_WARNING, "Partly recorded", ""};
    if (report->has_truncated_dump)
        return (struct verdict){STYLE_WARNING, "Dump cut short", ""};
    if (report->decisive_process && has_terminated_early(report->decisive_process))
        return get_termination_verdict(&report->decisive_process->termination);
    for (size_t i = 0; i < report->process_count; i++)
        if (!report->processes[i].has_ended)
            return (struct verdict){STYLE_WARNING, "Did not finish", " or is still going"};
    if (report->missing_rank_count > 0)
        return (struct verdict){STYLE_WARNING, "Ranks are missing", ""};
    return (struct verdict){STYLE_BOLD, report->is_complete ? "Finished" : "Dump", ""};
}

static bool has_orphans(const struct report *report)
{
    return report->sections[SECTION_ORPHANED].total.count > 0;
}

struct verdict get_leak_verdict(const struct report *report)
{
    bool is_error = has_orphans(report) || (report->is_complete && !are_orphans_judged(report));
    if (report->sections[SECTION_LEAKED].total.count > 0)
        return (struct verdict){is_error ? STYLE_ERROR : STYLE_BOLD, report->is_complete ? "Leaked" : "Live", ""};
    if (report->stop_cause || report->has_truncated_dump || report->unlisted_bytes > 0)
        return (struct verdict){STYLE_WARNING, "Nothing live", PARTIAL_QUALIFIER};
    return (struct verdict){STYLE_SUCCESS, report->is_complete ? "No leaks" : "Nothing live", ""};
}

enum trend_kind find_worst_trend(const struct report *report)
{
    enum trend_kind kind = TREND_GROWING;
    while (kind > TREND_FLAT && !report->has_device_growth && !report->trends[kind] &&
           report->untracked_growth.growth.kind != kind && report->resident_growth.growth.kind != kind)
        kind--;
    return kind;
}

struct verdict get_trend_verdict(enum trend_kind kind)
{
    static const char *const titles[] = {[TREND_GROWING] = "Growing",
                                         [TREND_RISING] = "Still rising, though it may level off",
                                         [TREND_ROSE] = "Rose until clean-up freed it"};
    return (struct verdict){kind == TREND_GROWING ? STYLE_ERROR : STYLE_WARNING, titles[kind], ""};
}

static struct verdict get_late_rise_verdict(const struct report *report)
{
    struct verdict verdict = {STYLE_WARNING, "No steady growth", ""};
    struct process_id process = report->late_rise.process;
    char location[32] = "";
    if (report->process_count > 1)
        snprintf(location, sizeof location, " on %s %" PRIu64, report->has_duplicate_ranks ? "pid" : "rank",
                 report->has_duplicate_ranks ? process.pid : process.rank);
    snprintf(verdict.qualifier, sizeof verdict.qualifier,
             " found, but resident memory%s rose by %.20s in the second half", location,
             format_size((double)report->late_rise.bytes).text);
    return verdict;
}

struct verdict get_growth_verdict(const struct report *report)
{
    if (find_worst_trend(report) != TREND_FLAT)
        return get_trend_verdict(find_worst_trend(report));
    if (!report->is_growth_judged)
        return (struct verdict){STYLE_WARNING, "Too short to judge growth", ""};
    if (report->late_rise.bytes > 0)
        return get_late_rise_verdict(report);
    struct verdict verdict = {report->stop_cause ? STYLE_WARNING : STYLE_SUCCESS, "No growth found", ""};
    if (report->min_growth > 0)
        snprintf(verdict.qualifier, sizeof verdict.qualifier, " of %s or more",
                 format_size((double)report->min_growth).text);
    if (report->stop_cause)
        strcat(verdict.qualifier, PARTIAL_QUALIFIER);
    return verdict;
}

/* Lists the dumps or the recordings, according to `is_dump`, that have no `end`, `stop` or `termination` line. */
static void print_unfinished_files(FILE *out, const struct report *report, bool is_dump)
{
    size_t count = 0;
    for (size_t i = 0; i < report->process_count; i++) {
        const struct process *process = &report->processes[i];
        if (process->has_ended || process->has_stopped_early || process->termination.is_recorded ||
            process->is_dump != is_dump)
            continue;
        if (count == 0)
            print_styled(out, STYLE_WARNING,
                         is_dump ? "The dump was cut short" : "The run did not finish, or is still going");
        if (report->has_duplicate_ranks && count < MAX_LISTED_PROCESSES)
            print_process(out, count ? ", " : ": ", report, process->id);
        else if (report->process_count > 1 && count < MAX_LISTED_PROCESSES)
            fprintf(out, "%s%" PRIu64, count ? ", " : ": rank ", process->id.rank);
        count++;
    }
    if (count > MAX_LISTED_PROCESSES)
        fprintf(out, " and %zu more", count - MAX_LISTED_PROCESSES);
    fputs(count ? ".\n" : "", out);
}

/* Prints the cause of the most decisive early termination, and the time of the last sample of an unfinished run. */
static void print_termination(FILE *out, const struct report *report)
{
    const struct process *process = report->decisive_process;
    bool has_exited = process && process->termination.has_exit_status;
    size_t count = 0;
    for (size_t i = 0; i < report->process_count; i++)
        count += has_terminated_early(&report->processes[i]) && &report->processes[i] != process;
    if (process && has_terminated_early(process)) {
        struct verdict verdict = get_termination_verdict(&process->termination);
        print_styled(out, verdict.style, has_exited ? "The recording has no end" : "The run did not finish");
        print_process(out, ": ", report, process->id);
        fprintf(out, " %s%s.\n", has_exited ? "exited" : "was terminated", verdict.qualifier);
    }
    if (count > 0)
        fprintf(out, "%zu more of the %s terminated early.\n", count, get_process_noun(report));
    char time_string[64];
    struct tm fields;
    if (process && !process->has_ended && !has_exited && process->start_ms > 0 &&
        localtime_r(&(time_t){(time_t)((process->start_ms + process->ms) / 1000)}, &fields) &&
        strftime(time_string, sizeof time_string, "%F %T %Z", &fields))
        fprintf(out, "The last sample is from %s.\n", time_string);
}

static void print_missing_ranks(FILE *out, const struct report *report)
{
    size_t missing_count = report->missing_rank_count;
    uint64_t present_count = report->job_size - missing_count;
    print_styled(out, STYLE_WARNING, "This covers %" PRIu64 " of the job's %" PRIu64 " ranks", present_count,
                 report->job_size);
    size_t listed_count = present_count > 1 ? min_u64(missing_count, MAX_LISTED_PROCESSES) : 0;
    for (size_t i = 0; i < listed_count; i++)
        fprintf(out, "%s%" PRIu64, i ? ", " : "; missing: rank ", report->missing_ranks[i]);
    if (listed_count > 0 && missing_count > listed_count)
        fprintf(out, " and %zu more", missing_count - listed_count);
    fputs(".\n", out);
}

void print_coverage_caveats(FILE *out, const struct report *report)
{
    print_unfinished_files(out, report, false);
    print_termination(out, report);
    print_unfinished_files(out, report, true);
    if (report->stop_cause) {
        print_styled(out, STYLE_WARNING, "%s recording stops early", report->process_count > 1 ? "A" : "The");
        fputs(": ", out);
        print_escaped(out, report->stop_cause, "");
        fputs(".\n", out);
    }
    if (report->missing_rank_count > 0)
        print_missing_ranks(out, report);
    if (report->unlisted_bytes != 0) {
        print_styled(out, STYLE_WARNING, "The blocks listed come to %s %s than the spaces' own figures",
                     format_size(fabs((double)report->unlisted_bytes)).text,
                     report->unlisted_bytes > 0 ? "less" : "more");
        fputs(".\n", out);
    }
}

void print_site_caveats(FILE *out, const struct report *report)
{
    FOR_EACH (const struct row, row, report->rows) {
        if (!row->name.label && !row->name.site && row->allocated.count > 0) {
            print_styled(out, STYLE_WARNING, "There were too many sites to name: the last to appear are merged");
            fputs(".\n", out);
            return;
        }
    }
}

static bool has_device_orphans(const struct report *report)
{
    FOR_EACH (const struct row, row, report->rows)
        if (row->reachability.orphaned.count > 0 && !is_host_space(row->name.space))
            return true;
    return false;
}

static void print_search_failure(FILE *out, const struct report *report)
{
    const struct search_summary *search = &report->search;
    fputc(' ', out);
    print_styled(out, STYLE_WARNING, "orphans not judged");
    if (search->searched_count > 0)
        print_process(out, " on ", report, search->failed_process);
    if (search->searched_count > 0 && search->unsearched_count > 1)
        fprintf(out, " and %zu more", search->unsearched_count - 1);
    fputs(": ", out);
    print_escaped(out, search->failure, "");
    fputc('\n', out);
}

void print_search_caveats(FILE *out, const struct report *report)
{
    const struct search_summary *search = &report->search;
    if (report->sections[SECTION_LEAKED].total.count == 0)
        return;
    if (search->failure)
        print_search_failure(out, report);
    if (search->is_outdated) {
        fputc(' ', out);
        print_styled(out, STYLE_WARNING, "last searched in step %" PRIu64, search->step);
        fprintf(out, ": %s may have been lost since\n", has_orphans(report) ? "more" : "no orphans then, but some");
    }
    /* Unsearched memory can only hide pointers, so it matters only if there are orphans. */
    if (has_orphans(report) && search->unsearched_bytes > 0) {
        fputc(' ', out);
        print_styled(out, STYLE_WARNING, "not searched");
        fprintf(out, ": %s of device or protected memory%s\n", format_size((double)search->unsearched_bytes).text,
                has_device_orphans(report) ? ", so orphans outside the host are only possible" : "");
    }
}
