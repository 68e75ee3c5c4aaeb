/*
 * The growth test. scan.c resamples a series onto a grid, and trend.c classifies the result. analysis.c applies the
 * test to the series of a profile, attribution.c finds the callers responsible, and forecast.c extrapolates to a limit.
 */
#ifndef STOWAGE_GROWTH_H
#define STOWAGE_GROWTH_H

#include "model/model.h"

/* ---- Trends (trend.c) ---- */

/* In order of severity. */
enum trend_kind {
    TREND_FLAT,
    TREND_ROSE,   /* It rose for much of the run, and was freed at the end. */
    TREND_RISING, /* It is still rising, but could be a cache or a buffer. */
    TREND_GROWING,
    TREND_KIND_COUNT
};

/* If `kind` is TREND_FLAT, the other fields are zero. */
struct trend {
    enum trend_kind kind;
    size_t onset, end; /* The first cell that rose, and the cell after the last one that was examined. */
    double rate;       /* The recent gain per cell. */
    double base, gain; /* The floor before `onset`, and the amount that the rise added. */
};

/* Never returns TREND_ROSE. A rise must last for `min_length` cells, and for 1/25 of `count`. */
struct trend detect_trend(const double *values, size_t count, size_t min_length);

/* Returns the gain of the floor of `values` from cell `onset` on, ignoring outliers in up to two of four segments. */
double compute_typical_gain(const double *values, size_t count, size_t onset);

/* ---- Scans (scan.c) ---- */

struct rate {
    double per_step, per_second;
};

static inline void add_rate(struct rate *sum, struct rate addend)
{
    *sum = (struct rate){sum->per_step + addend.per_step, sum->per_second + addend.per_second};
}

struct growth {
    enum trend_kind kind;
    bool by_time;  /* There were too few steps, or they stopped. Rates per step are then undefined. */
    bool by_count; /* The number of blocks grows, although their total size does not. */
    uint64_t since_step, since_ms;
    size_t first_sample, last_sample; /* The start of the rise, and the last sample before any cleanup. */
    struct rate bytes, blocks;
    struct amount gained;
};

/* Returns the gain in bytes, by which results are ranked. Growth in count adds BLOCK_OVERHEAD for each block. */
static inline uint64_t get_growth_weight(const struct growth *growth)
{
    return growth->gained.bytes + (growth->by_count ? BLOCK_OVERHEAD * min_u64(growth->gained.count, 1ULL << 56) : 0);
}

/* Returns the rate of the quantity that grows, per unit of the axis on which it was judged. */
static inline double get_primary_rate(const struct growth *growth)
{
    const struct rate *rate = growth->by_count ? &growth->blocks : &growth->bytes;
    return growth->by_time ? rate->per_second : rate->per_step;
}

struct grid {
    const struct profile *profile;
    bool by_time;
    uint64_t cell_width, origin; /* In steps or milliseconds. */
    size_t cell_count;
    size_t *used_before;  /* For each sample, and for the end: the number of earlier samples that are on the grid. */
    size_t *cell_indices; /* The cell of each sample that is on the grid. */
    double *minima;       /* Scratch space, with one element for each cell. */
};

/* One value for each cell of a grid, and the value at the end of the file. */
struct signal {
    double *values;
    double at_exit;
};

struct scan {
    struct grid grid;
    size_t cell_count; /* The number of leading cells in which to look for a trend. */
    size_t min_length; /* The minimum length of a rise, in cells. */
    struct signal bytes, blocks;
};

/* Returns whether `profile` has too few steps, or a long period after its last step. */
bool is_judged_by_time(const struct profile *profile);

/* Calls `visit` for the step axis and the time axis, where each applies. Returns false if the run is too short. */
typedef void scan_visitor(struct scan *scan, void *context);
bool for_each_scan(const struct profile *profile, scan_visitor *visit, void *context);

/* The signals of `scan` are the sums of the series that were added since clear_scan(). */
void clear_scan(struct scan *scan);
void add_to_scan(struct scan *scan, const struct series *series, bool with_blocks);

/* Sets `scan->bytes` to `get_metric` of each sample. */
void load_metric(struct scan *scan, double (*get_metric)(const struct sample *sample));

/* Returns the growth of the bytes in `scan`, or else of the block count. It combines the next two functions. */
struct growth classify_scan(const struct scan *scan);
struct trend detect_signal_trend(const struct scan *scan, const struct signal *signal);
struct growth convert_trend_to_growth(const struct scan *scan, struct trend trend, bool by_count);

/* ---- The analysis of one profile (analysis.c, attribution.c) ---- */

/* A table item: the growth of one name, of a site with many labels (`name.label` is NULL), or of a label's sites. */
struct finding {
    UT_hash_handle hh;
    struct name name;
    struct growth growth; /* Never TREND_FLAT. */
    const char *runtime;  /* If `name` is a call into a runtime that holds the blocks, that runtime. Otherwise NULL. */
};

struct analysis {
    struct arena arena;
    const struct profile *profile;
    bool is_judgeable; /* If false, the run is too short, and the absence of findings means nothing. */
    struct finding *findings;
    struct series *runtime_calls; /* The blocks of runtimes, grouped by the call of the program that allocated them. */
    struct growth resident;
    struct growth untracked; /* Of the resident memory that tracked blocks do not explain. */

    /* The final resident size minus the maximum in the first half, whatever the shape of the rise. 0 if it is small. */
    uint64_t late_rise_bytes;
};

/* Free the `arena` of the result before `profile`. */
struct analysis analyze_growth(const struct profile *profile);

/* Returns a table of findings for `groups`, which are series of `analysis->profile` grouped by name. */
struct finding *find_growth(struct analysis *analysis, const struct series *groups);

/* Sets `runtime_calls`, and adds the calls that grow to `findings`, in place of the runtimes that they explain. */
void attribute_runtime_growth(struct analysis *analysis);

/* Returns what `series` gained during `growth`, which may belong to another series of the same profile. */
struct amount compute_series_gain(const struct series *series, const struct growth *growth);

/* Returns the groups that `finding` covers. The caller frees `items`. */
struct series_list find_growing_series(const struct analysis *analysis, const struct finding *finding);

/* Adds the gains of the stacks and regions that grow under `finding` to `callers`. */
void add_growing_callers(struct arena *arena, struct callers *callers, const struct analysis *analysis,
                         const struct finding *finding);

/* Adds the reachability of all blocks that match the name of `finding` to `sum`. */
void add_finding_reachability(struct reachability *sum, const struct analysis *analysis, const struct finding *finding);

/* ---- Devices (devices.c) ---- */

/* Each is TREND_GROWING or TREND_FLAT. */
struct device_growth {
    struct growth used, untracked;
};

struct device_growth analyze_device_growth(const struct profile *profile, const struct device *device);

/* ---- Forecasts (forecast.c) ---- */

enum limit_kind {
    LIMIT_BUDGET,
    LIMIT_DEVICE,
    LIMIT_CGROUP,
    LIMIT_NODE
};

/* A table item: the memory that counts towards one limit, and its growth rate. */
struct demand {
    UT_hash_handle hh;
    struct name name; /* A space, a host as the label, and a cgroup or bus id as the site. Any may be NULL. */
    enum limit_kind kind;
    uint64_t limit, level_bytes;
    uint64_t step; /* The step in which `level_bytes` was sampled. */
    struct rate rate;
    bool by_time;
    const char *host;
    struct process_id process; /* For a space: the process that owns it. */
    uint64_t rank_count;       /* For a node: the number of ranks in the sum. */
};

/* A table item: the demand that reaches its limit first, among those of one space or among all nodes. */
struct forecast {
    UT_hash_handle hh;
    struct name name; /* `name.space` is NULL for the nodes. */
    struct demand demand;
    uint64_t step;  /* The step in which the limit is reached. Undefined if `demand.by_time` is true. */
    double seconds; /* From the end of the files. */
};

struct forecasts {
    struct forecast *table;
    struct demand *node_demands; /* For each node, cgroup or device, summed over its ranks. */
};

/* Only TREND_GROWING contributes to a forecast. */
void add_to_forecasts(struct arena *arena, struct forecasts *forecasts, const struct analysis *analysis);

/* Adds the forecast for the nodes, and sorts `forecasts->table` by ascending time. */
void finish_forecasts(struct arena *arena, struct forecasts *forecasts);

#endif
