/* The sections of the text report on growth and forecasts. */
#include <inttypes.h>
#include <math.h>

#include "report/job_report.h"

/* A gain is summarized, not listed, if the largest gain is this many times greater. */
constexpr uint64_t NEGLIGIBLE_GAIN_FACTOR = 100;

/* A later forecast is not printed, because no job runs for that long. */
constexpr double MAX_FORECAST_SECONDS = 365 * 86400;

static void print_rate(FILE *out, const struct growth *growth)
{
    double rate = get_primary_rate(growth);
    if (growth->by_count)
        fprintf(out, "  %.*f blocks", rate < 10 ? 2 : 0, rate);
    else
        fprintf(out, "  %10s", format_size(rate).text);
    if (growth->by_time)
        fprintf(out, " per second since %.1f s: ", (double)growth->since_ms / 1000);
    else
        fprintf(out, " per step since step %" PRIu64 ": ", growth->since_step);
}

static void print_gain(FILE *out, const struct growing_series *series)
{
    const struct growth *growth = &series->growth;
    double percent = 100 * compute_gain_fraction(series);
    fprintf(out, "%13s%s %s", "", growth->kind == TREND_ROSE ? "rose by" : "gained",
            format_size((double)growth->gained.bytes).text);
    if (growth->gained.count > 0)
        fprintf(out, " in %s", format_count(growth->gained.count, "block").text);
    fprintf(out, ", %s%.*f%% of %s", percent < 0.1 ? "under " : "", percent < 10, fmax(percent, 0.1),
            series->process_count > 1 ? "those processes" : "the process");
    struct amount orphaned = series->reachability.orphaned;
    if (orphaned.bytes > 0)
        fprintf(out, "; %s orphaned", format_size((double)orphaned.bytes).text);
    else if (orphaned.count > 0)
        fprintf(out, "; %s orphaned", format_count(orphaned.count, "block").text);
    if (orphaned.count == 0 || series->reachability.held_bytes > orphaned.bytes)
        print_held_by(out, series->reachability.held_by);
    fputc('\n', out);
}

/* `description`, unless it is NULL, is printed in place of the name of `series`. */
static void print_growing_series(FILE *out, const struct report *report, const struct growing_series *series,
                                 const char *description, bool show_all)
{
    print_rate(out, &series->growth);
    if (description)
        print_escaped(out, description, "");
    else
        print_name(out, &series->name);
    if (series->runtime) {
        fputs(", held by ", out);
        print_escaped(out, series->runtime, "");
    }
    if (series->process_count > 1)
        fprintf(out, ", on %zu %s, fastest", series->process_count, get_process_noun(report));
    if (report->process_count > 1)
        print_process(out, series->process_count > 1 ? " on " : ", on ", report, series->fastest_process);
    fputc('\n', out);
    print_gain(out, series);
    print_regions(out, &series->callers, show_all);
    print_callers(out, &series->callers, &series->name, series->growth.gained, series->growth.kind == TREND_GROWING,
                  show_all);
}

/* Ignores runtimes, so that the largest gain of the program, which can fail a gate, is always listed. */
static uint64_t compute_min_listed_gain(const struct growing_series *table)
{
    uint64_t max_gain = 0;
    FOR_EACH (const struct growing_series, series, table)
        if (!series->name.library)
            max_gain = max_u64(max_gain, get_growth_weight(&series->growth));
    return max_gain / NEGLIGIBLE_GAIN_FACTOR;
}

static void print_growth_table(FILE *out, const struct report *report, const struct growing_series *table,
                               size_t max_rows)
{
    bool show_all = max_rows == ALL_ROWS;
    uint64_t min_gain = show_all ? 0 : compute_min_listed_gain(table);
    const struct growing_series *last_omitted = NULL;
    struct amount omitted = {};
    size_t row_count = 0, omitted_count = 0;
    FOR_EACH (const struct growing_series, series, table) {
        if (row_count < max_rows && get_growth_weight(&series->growth) >= min_gain) {
            print_growing_series(out, report, series, NULL, show_all);
            row_count++;
        } else {
            add_amount(&omitted, series->growth.gained);
            last_omitted = series;
            omitted_count++;
        }
    }
    if (omitted_count == 1)
        print_growing_series(out, report, last_omitted, NULL, show_all);
    else if (omitted_count > 1)
        fprintf(out, "  and %zu more, which gained %s together\n", omitted_count,
                format_size((double)omitted.bytes).text);
}

static void print_trend_section(FILE *out, const struct report *report, enum trend_kind kind, size_t max_rows)
{
    bool has_untracked = report->untracked_growth.growth.kind == kind;
    bool has_resident = report->resident_growth.growth.kind == kind;
    if (!report->trends[kind] && !has_untracked && !has_resident &&
        !(kind == TREND_GROWING && report->has_device_growth))
        return;
    print_verdict(out, get_trend_verdict(kind));
    fputc('\n', out);
    print_growth_table(out, report, report->trends[kind], max_rows);
    if (has_untracked)
        print_growing_series(out, report, &report->untracked_growth, "resident memory that Stowage does not track",
                             false);
    if (has_resident)
        print_growing_series(out, report, &report->resident_growth, "resident memory as a whole", false);
    for (size_t i = 0; i < report->device_count; i++) {
        const struct device_row *device = &report->devices[i];
        char description[128];
        snprintf(description, sizeof description, "memory on %.32s that Stowage does not track%s", device->space,
                 device->peak.is_per_process ? "" : ", possibly of another process");
        if (device->untracked.growth.kind == kind)
            print_growing_series(out, report, &device->untracked, description, false);
    }
}

static void print_duration(FILE *out, double seconds)
{
    if (seconds < 1)
        fputs("in under a second", out);
    else if (seconds < 100)
        fprintf(out, "in about %.0f s", seconds);
    else if (seconds < 100 * 60)
        fprintf(out, "in about %.0f min", seconds / 60);
    else if (seconds < 72 * 3600)
        fprintf(out, "in about %.*f h", seconds < 10 * 3600, seconds / 3600);
    else
        fprintf(out, "in about %.0f days", seconds / 86400);
}

static void print_with_thousands_separators(FILE *out, uint64_t number)
{
    if (number >= 1000)
        print_with_thousands_separators(out, number / 1000);
    fprintf(out, number >= 1000 ? ",%03" PRIu64 : "%" PRIu64, number % 1000);
}

static void print_forecast(FILE *out, const struct report *report, const struct forecast *forecast)
{
    static const char *const limit_phrases[] = {[LIMIT_BUDGET] = "its budget is",
                                                [LIMIT_DEVICE] = "the device has",
                                                [LIMIT_CGROUP] = "the job's cgroup allows",
                                                [LIMIT_NODE] = "it has"};
    const struct demand *demand = &forecast->demand;
    const char *space = forecast->name.space;
    fputs(space ? "  at this rate " : demand->host[0] ? "  at this rate node " : "  at this rate the node", out);
    print_escaped(out, space ? space : demand->host, "");
    if (space && report->process_count > 1)
        print_process(out, " on ", report, demand->process);
    fputs(" is full ", out);
    if (!demand->by_time) {
        fputs("at step ", out);
        print_with_thousands_separators(out, forecast->step);
        fputs(", ", out);
    }
    print_duration(out, forecast->seconds);
    fprintf(out, ": %s %s", limit_phrases[demand->kind], format_size((double)demand->limit).text);
    if (!space && report->missing_rank_count > 0)
        fputs("; sooner if ranks that are not counted here share it", out);
    fputc('\n', out);
}

void print_forecasts(FILE *out, const struct report *report, size_t max_rows)
{
    size_t row_count = 0;
    FOR_EACH (const struct forecast, forecast, report->forecasts.table) {
        if (row_count == max_rows || forecast->seconds > MAX_FORECAST_SECONDS)
            return;
        if (row_count++ == 0) {
            print_title(out, STYLE_ERROR, "Forecast");
            fputc('\n', out);
        }
        print_forecast(out, report, forecast);
    }
}

void print_growth(FILE *out, const struct report *report, size_t max_rows)
{
    if (!report->has_recording)
        return;
    size_t max_minor_rows = max_rows == ALL_ROWS ? ALL_ROWS : (max_rows + 1) / 2;
    print_trend_section(out, report, TREND_GROWING, max_rows);
    print_forecasts(out, report, max_minor_rows);
    print_trend_section(out, report, TREND_RISING, max_minor_rows);
    print_trend_section(out, report, TREND_ROSE, max_minor_rows);
    if (find_worst_trend(report) == TREND_FLAT) {
        print_verdict(out, get_growth_verdict(report));
        fputc('\n', out);
    }
}
