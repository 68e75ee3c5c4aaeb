/*
 * Resamples the unevenly spaced samples of a profile onto a uniform grid of steps or milliseconds, and converts the
 * trend of the result into rates and gains.
 */
#include <math.h>

#include "growth/growth.h"

constexpr size_t MAX_CELL_COUNT = 2048;

/* The minimum length of a run that can be judged, and of a rise. */
constexpr uint64_t MIN_STEP_COUNT = 10;
constexpr size_t MIN_SAMPLE_COUNT = 10;
constexpr uint64_t MIN_DURATION_MS = 500;
constexpr uint64_t MIN_COMPLETE_RUN_MS = 2000;

/* The longest time after the last step that counts as final output, in a run that did not finish. */
constexpr uint64_t MAX_OUTPUT_MS = 600'000;

/* The longest rise on the time axis that counts as the construction of a data structure if it is freed. */
constexpr uint64_t MAX_CONSTRUCTION_MS = 60'000;

/* ---- Choosing the axes ---- */

static bool is_on_axis(const struct sample *sample, bool by_time)
{
    return by_time ? sample->trigger != AT_EXIT : sample->trigger == AT_STEP;
}

static uint64_t get_position(const struct sample *sample, bool by_time)
{
    return by_time ? sample->ms : sample->elapsed_steps;
}

/* Returns the step or millisecond that follows the last sample on the axis. */
static uint64_t get_extent(const struct profile *profile, bool by_time)
{
    for (size_t i = profile->sample_count; i-- > 0;)
        if (is_on_axis(&profile->samples[i], by_time))
            return get_position(&profile->samples[i], by_time) + 1;
    return 0;
}

static bool has_enough_steps(const struct profile *profile)
{
    return get_extent(profile, false) >= MIN_STEP_COUNT;
}

/* Returns whether `length_ms` after the last step is too long to be final output or an interrupted normal step. */
static bool is_stall(const struct profile *profile, uint64_t length_ms, uint64_t max_step_ms)
{
    uint64_t output_ms = profile->has_ended ? profile->ms / 2 : min_u64(profile->ms / 4, MAX_OUTPUT_MS);
    return length_ms >= MIN_DURATION_MS && length_ms > output_ms && length_ms > 2 * max_step_ms;
}

/* Returns where the time axis starts: 0 if there are too few steps, the start of a stall, or else UINT64_MAX. */
static uint64_t find_time_axis_origin(const struct profile *profile)
{
    if (!has_enough_steps(profile))
        return 0;
    uint64_t step = 0, step_start_ms = 0, max_step_ms = 0;
    for (size_t i = 0; i < profile->sample_count; i++) {
        const struct sample *sample = &profile->samples[i];
        uint64_t next_step = sample->elapsed_steps + (sample->trigger == AT_STEP);
        if (next_step == step || sample->trigger == AT_EXIT)
            continue;
        /* Step 0 is excluded because it includes initialization. */
        max_step_ms = step > 0 ? max_u64(max_step_ms, sample->ms - step_start_ms) : 0;
        step_start_ms = sample->ms;
        step = next_step;
    }
    uint64_t end_ms = get_extent(profile, true);
    return end_ms > step_start_ms && is_stall(profile, end_ms - step_start_ms, max_step_ms) ? step_start_ms
                                                                                            : UINT64_MAX;
}

bool is_judged_by_time(const struct profile *profile)
{
    return find_time_axis_origin(profile) != UINT64_MAX;
}

/* A finished run needs a longer duration, because a short program consists mostly of initialization. */
static bool has_enough_time(const struct profile *profile)
{
    return is_judged_by_time(profile) && profile->ms >= (profile->has_ended ? MIN_COMPLETE_RUN_MS : MIN_DURATION_MS) &&
           profile->sample_count >= MIN_SAMPLE_COUNT;
}

/* ---- Resampling ---- */

/* Omits the samples before `origin`, which must not exceed the extent of the axis. */
static struct grid create_grid(const struct profile *profile, bool by_time, uint64_t cell_width, uint64_t origin)
{
    struct grid grid = {profile, by_time, cell_width, origin,
                        .cell_count = (get_extent(profile, by_time) - origin + cell_width - 1) / cell_width};
    grid.used_before = allocate_zeroed(profile->sample_count + 1, sizeof(size_t));
    grid.cell_indices = allocate_zeroed(profile->sample_count, sizeof(size_t));
    grid.minima = allocate_zeroed(grid.cell_count, sizeof(double));
    size_t used_count = 0;
    for (size_t i = 0; i < profile->sample_count; i++) {
        uint64_t position = get_position(&profile->samples[i], by_time);
        if (is_on_axis(&profile->samples[i], by_time) && position >= origin)
            grid.cell_indices[used_count++] = (position - origin) / cell_width;
        grid.used_before[i + 1] = used_count;
    }
    return grid;
}

static void reset_cells(const struct grid *grid)
{
    for (size_t cell = 0; cell < grid->cell_count; cell++)
        grid->minima[cell] = NAN;
}

/* Lowers the minimum of each cell that the samples `first` up to `end` span to `value`. */
static void update_cells(const struct grid *grid, size_t first, size_t end, double value)
{
    size_t from = grid->used_before[first], to = grid->used_before[end];
    if (from >= to)
        return;
    for (size_t cell = grid->cell_indices[from]; cell <= grid->cell_indices[to - 1]; cell++)
        if (isnan(grid->minima[cell]) || value < grid->minima[cell])
            grid->minima[cell] = value;
}

/* Adds `grid->minima` to `sums`. A cell without a sample is interpolated linearly between its neighbours. */
static void add_interpolated_cells(const struct grid *grid, double *sums)
{
    size_t next = 0;
    for (size_t cell = 0; cell < grid->cell_count; cell++) {
        double value = grid->minima[cell];
        if (isnan(value))
            continue;
        double previous = next > 0 ? grid->minima[next - 1] : value;
        for (size_t gap = next; gap < cell; gap++)
            sums[gap] += previous + (value - previous) * (double)(gap - next + 1) / (double)(cell - next + 1);
        sums[cell] += value;
        next = cell + 1;
    }
}

/* Adds the minimum size or block count of `series` in each cell to `sums`. */
static void resample_series(const struct grid *grid, const struct series *series, bool by_count, double *sums)
{
    size_t next = 0;
    uint64_t level = 0;
    reset_cells(grid);
    for (size_t i = 0; i < series->point_count; i++) {
        const struct point *point = &series->points[i];
        update_cells(grid, next, point->sample, (double)level);
        next = point->sample + 1;
        level = by_count ? point->count : point->bytes;
        update_cells(grid, point->sample, next, (double)(by_count ? level : point->low));
    }
    update_cells(grid, next, grid->profile->sample_count, (double)level);
    add_interpolated_cells(grid, sums);
}

/* Returns the number of trailing cells that contain the last `sample_count` samples, or SIZE_MAX if there are fewer. */
static size_t count_cells_of_last_samples(const struct grid *grid, size_t sample_count)
{
    size_t used_count = grid->used_before[grid->profile->sample_count];
    return used_count >= sample_count ? grid->cell_count - grid->cell_indices[used_count - sample_count] : SIZE_MAX;
}

static size_t count_samples_before_cell(const struct grid *grid, size_t cell)
{
    size_t count = 0;
    while (count < grid->used_before[grid->profile->sample_count] && grid->cell_indices[count] < cell)
        count++;
    return count;
}

/* Converts `used_index`, which counts only the samples on the grid, to an index into the samples of the profile. */
static size_t find_nth_used_sample(const struct grid *grid, size_t used_index)
{
    size_t sample = 0;
    while (sample + 1 < grid->profile->sample_count && grid->used_before[sample + 1] <= used_index)
        sample++;
    return sample;
}

static size_t find_first_sample_from(const struct grid *grid, size_t cell)
{
    return find_nth_used_sample(grid, count_samples_before_cell(grid, cell));
}

static size_t find_last_sample_before(const struct grid *grid, size_t cell)
{
    return find_nth_used_sample(grid, max_u64(count_samples_before_cell(grid, cell), 1) - 1);
}

/* Returns the smallest power of two for which MAX_CELL_COUNT cells cover all steps. */
static uint64_t choose_cell_width_steps(const struct profile *profile)
{
    uint64_t extent = get_extent(profile, false), width = 1;
    while ((extent + width - 1) / width > MAX_CELL_COUNT)
        width *= 2;
    return width;
}

/* Chooses a cell width close to the sampling interval in the second half of the time axis. */
static uint64_t choose_cell_width_ms(const struct profile *profile, uint64_t origin)
{
    uint64_t length = get_extent(profile, true) - origin, late_sample_count = 0;
    for (size_t i = 0; i < profile->sample_count; i++)
        late_sample_count += profile->samples[i].ms >= origin + length / 2;
    return length / min_u64(2 * late_sample_count + 1, MAX_CELL_COUNT) + 1;
}

static struct scan create_scan(const struct profile *profile, bool by_time)
{
    uint64_t origin = by_time ? find_time_axis_origin(profile) : 0;
    uint64_t width = by_time ? choose_cell_width_ms(profile, origin) : choose_cell_width_steps(profile);
    struct scan scan = {.grid = create_grid(profile, by_time, width, origin)};
    scan.cell_count = scan.grid.cell_count;
    scan.bytes.values = allocate_zeroed(scan.cell_count, sizeof(double));
    scan.blocks.values = allocate_zeroed(scan.cell_count, sizeof(double));
    scan.min_length = count_cells_of_last_samples(&scan.grid, MIN_SAMPLE_COUNT);
    if (by_time) {
        scan.min_length = max_u64(scan.min_length, MIN_DURATION_MS / width);
        /* Cleanup before the exit lowers the floor, so omit the last cells. `at_exit` shows whether the gain was freed.
         */
        scan.cell_count -= profile->has_ended ? (scan.cell_count + 31) / 32 : 0;
    }
    return scan;
}

static void free_scan(struct scan *scan)
{
    free(scan->grid.used_before);
    free(scan->grid.cell_indices);
    free(scan->grid.minima);
    free(scan->bytes.values);
    free(scan->blocks.values);
}

bool for_each_scan(const struct profile *profile, scan_visitor *visit, void *context)
{
    bool is_judgeable = false;
    for (int by_time = 0; by_time <= 1; by_time++) {
        if (!(by_time ? has_enough_time(profile) : has_enough_steps(profile)))
            continue;
        struct scan scan = create_scan(profile, by_time);
        visit(&scan, context);
        free_scan(&scan);
        is_judgeable = true;
    }
    return is_judgeable;
}

void clear_scan(struct scan *scan)
{
    memset(scan->bytes.values, 0, scan->grid.cell_count * sizeof(double));
    memset(scan->blocks.values, 0, scan->grid.cell_count * sizeof(double));
    scan->bytes.at_exit = scan->blocks.at_exit = 0;
}

void add_to_scan(struct scan *scan, const struct series *series, bool with_blocks)
{
    resample_series(&scan->grid, series, false, scan->bytes.values);
    scan->bytes.at_exit += (double)series->live.bytes;
    if (!with_blocks)
        return;
    resample_series(&scan->grid, series, true, scan->blocks.values);
    scan->blocks.at_exit += (double)series->live.count;
}

void load_metric(struct scan *scan, double (*get_metric)(const struct sample *sample))
{
    const struct profile *profile = scan->grid.profile;
    clear_scan(scan);
    reset_cells(&scan->grid);
    for (size_t i = 0; i < profile->sample_count; i++)
        update_cells(&scan->grid, i, i + 1, get_metric(&profile->samples[i]));
    add_interpolated_cells(&scan->grid, scan->bytes.values);
    scan->bytes.at_exit = get_metric(&profile->samples[profile->sample_count - 1]);
}

/* ---- From trends to growth ---- */

/* After a leak, `signal->at_exit` is the base plus the gain, or the gain alone if the base was freed. */
static bool is_gain_freed(const struct signal *signal, const struct trend *trend)
{
    double over_base = signal->at_exit - trend->base, distance_from_gain = fabs(signal->at_exit - trend->gain);
    return over_base < trend->gain / 2 && distance_from_gain >= fmin(trend->gain / 4, fabs(over_base));
}

/* A rise that was freed is reported only if it lasted for over a third of the run. */
static struct trend classify_freed_trend(const struct scan *scan, struct trend trend)
{
    uint64_t length = (trend.end - trend.onset) * scan->grid.cell_width;
    trend.kind = TREND_ROSE;
    return 3 * length > get_extent(scan->grid.profile, scan->grid.by_time) ? trend : (struct trend){};
}

/*
 * Cleanup lowers the floor of all earlier cells, so this examines only the cells up to the maximum. It also applies to
 * an unfinished run, which may have been killed during cleanup or may hang there.
 */
static struct trend detect_rise_before_cleanup(const struct scan *scan, const struct signal *signal)
{
    size_t peak = 0;
    for (size_t cell = 0; cell < scan->cell_count; cell++)
        peak = signal->values[cell] > signal->values[peak] ? cell : peak;
    if (2 * peak <= scan->cell_count || signal->at_exit >= signal->values[peak])
        return (struct trend){};
    struct trend trend = detect_trend(signal->values, peak + 1, scan->min_length);
    return trend.kind != TREND_FLAT && is_gain_freed(signal, &trend) ? classify_freed_trend(scan, trend)
                                                                     : (struct trend){};
}

/* Extends `trend` into the cells that create_scan() omitted, for as long as their values do not fall. */
static struct trend extend_trend_to_peak(const struct scan *scan, const struct signal *signal, struct trend trend)
{
    const double *values = signal->values;
    size_t first = trend.end;
    while (trend.end < scan->grid.cell_count && values[trend.end] >= values[trend.end - 1])
        trend.end++;
    trend.gain += fmin(values[trend.end - 1] - values[first - 1], 2 * trend.rate * (double)(trend.end - first));
    return trend;
}

/* On the time axis, only the size at the exit distinguishes a brief leak from the construction of a data structure. */
struct trend detect_signal_trend(const struct scan *scan, const struct signal *signal)
{
    struct trend trend = detect_trend(signal->values, scan->cell_count, scan->min_length);
    if (trend.kind == TREND_FLAT)
        return detect_rise_before_cleanup(scan, signal);
    if (!scan->grid.profile->has_ended)
        return trend;
    trend = extend_trend_to_peak(scan, signal, trend);
    bool is_brief = (trend.end - trend.onset) * scan->grid.cell_width < MAX_CONSTRUCTION_MS;
    return scan->grid.by_time && is_brief && is_gain_freed(signal, &trend) ? classify_freed_trend(scan, trend) : trend;
}

static uint64_t round_to_count(double value)
{
    return (uint64_t)fmin(fmax(round(value), 0), 0x1p62);
}

/* Returns how much the floor of `signal` rose during `trend`, which was detected in another signal. */
static double compute_gain_during(const struct signal *signal, const struct trend *trend)
{
    double last = signal->values[trend->end - 1], min = last;
    for (size_t cell = trend->onset; cell < trend->end; cell++)
        min = fmin(min, signal->values[cell]);
    return last - fmin(min, trend->onset > 0 ? signal->values[trend->onset - 1] : 0);
}

static struct rate convert_to_rate(const struct scan *scan, const struct growth *growth, double per_cell)
{
    const struct sample *samples = scan->grid.profile->samples;
    double rate = per_cell / (double)scan->grid.cell_width;
    if (scan->grid.by_time)
        return (struct rate){0, rate * 1000};
    /* Use the second half of the rise: the first step includes initialization, and later steps predict better. */
    uint64_t halfway = (samples[growth->first_sample].elapsed_steps + samples[growth->last_sample].elapsed_steps) / 2;
    size_t middle = find_first_sample_from(&scan->grid, halfway / scan->grid.cell_width);
    const struct sample *first = &samples[min_u64(middle, growth->last_sample)], *last = &samples[growth->last_sample];
    return (struct rate){rate, rate * (double)max_u64(last->elapsed_steps - first->elapsed_steps, 1) * 1000 /
                                   (double)max_u64(last->ms - first->ms, 1)};
}

struct growth convert_trend_to_growth(const struct scan *scan, struct trend trend, bool by_count)
{
    const struct grid *grid = &scan->grid;
    struct growth growth = {trend.kind, grid->by_time, by_count,
                            .first_sample = find_first_sample_from(grid, trend.onset),
                            .last_sample = find_last_sample_before(grid, trend.end)};
    /* The minimum of a cell reflects the allocations of the previous cell. */
    uint64_t cell_start = trend.onset * grid->cell_width;
    uint64_t since = grid->origin + cell_start - min_u64(cell_start, (grid->cell_width - 1) / 2);
    const struct sample *first = &grid->profile->samples[growth.first_sample];
    growth.since_step = grid->by_time ? first->step : since + (first->step - first->elapsed_steps);
    growth.since_ms = grid->by_time ? since : first->ms;
    /* The gain is measured from the end of the previous step, not from a sample within the first step. */
    if (!grid->by_time)
        growth.first_sample = trend.onset > 0 ? find_last_sample_before(grid, trend.onset) + 1 : 0;

    double secondary_gain = compute_gain_during(by_count ? &scan->bytes : &scan->blocks, &trend);
    struct rate primary_rate = convert_to_rate(scan, &growth, trend.rate);
    struct rate secondary_rate = convert_to_rate(scan, &growth, secondary_gain / (double)(trend.end - trend.onset));
    growth.bytes = by_count ? secondary_rate : primary_rate;
    growth.blocks = by_count ? primary_rate : secondary_rate;
    growth.gained = by_count ? (struct amount){round_to_count(secondary_gain), round_to_count(trend.gain)}
                             : (struct amount){round_to_count(trend.gain), round_to_count(secondary_gain)};
    return growth;
}

/* Also tests the block count: blocks of size 0 can leak, and excursions of large blocks can hide small blocks. */
struct growth classify_scan(const struct scan *scan)
{
    struct trend bytes = detect_signal_trend(scan, &scan->bytes);
    struct trend blocks = bytes.kind == TREND_FLAT ? detect_signal_trend(scan, &scan->blocks) : (struct trend){};
    if (bytes.kind != TREND_FLAT)
        return convert_trend_to_growth(scan, bytes, false);
    return blocks.kind == TREND_GROWING ? convert_trend_to_growth(scan, blocks, true) : (struct growth){};
}
