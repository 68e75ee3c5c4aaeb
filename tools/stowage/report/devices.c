/* The devices of a report: the memory in use according to their drivers, beside the tracked memory. */
#include "report/job_report.h"

struct device_row *add_device_row(struct report *report, const struct profile *profile, const struct device *device)
{
    struct device_row row = {.space = intern_string(&report->arena, device->name.space),
                             .host = intern_string(&report->arena, profile->host),
                             .bus_id = intern_string(&report->arena, device->bus_id),
                             .process = profile->process,
                             .peak = device->peak,
                             .tracked_gain = device->peak.tracked_bytes -
                                             min_u64(device->first_tracked_bytes, device->peak.tracked_bytes)};
    APPEND_IN(&report->arena, report->devices, report->device_count, row);
    return &report->devices[report->device_count - 1];
}

static int compare_device_rows(const void *first, const void *second)
{
    const struct device_row *a = first, *b = second;
    return a->process.rank != b->process.rank ? compare_u64(a->process.rank, b->process.rank)
                                              : strcmp(a->space, b->space);
}

/* Returns the tracked gain of the other processes whose memory is included in the driver's value for `row`. */
static uint64_t sum_foreign_gains(const struct report *report, const struct device_row *row)
{
    uint64_t gain = 0;
    for (size_t i = 0; !row->peak.is_per_process && i < report->device_count; i++) {
        const struct device_row *other = &report->devices[i];
        if (other != row && other->host == row->host && other->bus_id == row->bus_id)
            gain = add_saturating(gain, other->tracked_gain);
    }
    return gain;
}

void finish_devices(struct report *report)
{
    if (report->devices)
        qsort(report->devices, report->device_count, sizeof *report->devices, compare_device_rows);
    for (size_t i = 0; i < report->device_count; i++) {
        struct device_row *row = &report->devices[i];
        uint64_t gain = row->untracked.growth.gained.bytes;
        if (gain > 0 && (gain < report->min_growth || gain / 2 < sum_foreign_gains(report, row)))
            row->untracked = (struct growing_series){};
        report->has_device_growth |= row->untracked.growth.kind == TREND_GROWING;
    }
}

void print_devices(FILE *out, const struct report *report, size_t max_rows)
{
    for (size_t i = 0; i < report->device_count && i < max_rows; i++) {
        const struct device_row *row = &report->devices[i];
        if (i == 0) {
            print_title(out, STYLE_BOLD, "Peak of device memory");
            fputs(", according to the driver\n", out);
        }
        fprintf(out, "  %10s of %s on ", format_size((double)row->peak.used_bytes).text,
                format_size((double)row->peak.capacity_bytes).text);
        print_escaped(out, row->space, "");
        if (report->process_count > 1)
            print_process(out, " of ", report, row->process);
        fprintf(out, ", used by %s; %s tracked\n", row->peak.is_per_process ? "this process" : "all its processes",
                format_size((double)row->peak.tracked_bytes).text);
    }
    if (max_rows > 0 && report->device_count > max_rows)
        fprintf(out, "  and %zu more\n", report->device_count - max_rows);
}
