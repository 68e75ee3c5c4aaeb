/* Applies the growth test to the memory that a driver reports for its device. */
#include "growth/growth.h"

/* Drivers allocate in units of 2 MiB, and load code lazily. */
constexpr uint64_t MIN_DEVICE_GAIN = 8 << 20;

static struct growth classify_history(struct scan *scan, const struct series *history)
{
    clear_scan(scan);
    add_to_scan(scan, history, false);
    struct trend trend = detect_signal_trend(scan, &scan->bytes);
    return trend.kind == TREND_GROWING && trend.gain >= MIN_DEVICE_GAIN ? convert_trend_to_growth(scan, trend, false)
                                                                        : (struct growth){};
}

struct device_search {
    const struct device *device;
    struct device_growth growth;
};

/* The step axis comes first, and takes precedence. */
static void scan_device(struct scan *scan, void *context)
{
    struct device_search *search = context;
    if (search->growth.used.kind == TREND_FLAT)
        search->growth.used = classify_history(scan, &search->device->used_history);
    struct growth untracked = classify_history(scan, &search->device->untracked_history);
    /* The driver rounds sizes up, so tracked growth causes some untracked growth. */
    if (search->growth.untracked.kind == TREND_FLAT && untracked.kind != TREND_FLAT &&
        2 * untracked.gained.bytes > compute_series_gain(&search->device->used_history, &untracked).bytes)
        search->growth.untracked = untracked;
}

struct device_growth analyze_device_growth(const struct profile *profile, const struct device *device)
{
    struct device_search search = {.device = device};
    for_each_scan(profile, scan_device, &search);
    return search.growth;
}
