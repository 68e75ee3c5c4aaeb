/*
 * Detects a leak in a sequence of values. This file works on the floor (the lower envelope): for each cell, the minimum
 * value from that cell to the end. Temporaries and buffers that empty leave the floor flat. Initialization and mesh
 * refinement raise it once, and a cache raises it at a decaying rate. A leak raises it with a similar slope in all four
 * segments of some window that extends to the end.
 *
 * Segments begin and end at rises of the floor. A container that doubles therefore has the same slope in each segment,
 * like any other leak.
 *
 * An excursion is a run of cells above the floor: memory that was freed later. Noise is judged by the length of its
 * excursions and not by their height, which needs no model of the noise.
 *
 * The rate of a trend is that of its last two segments. Outliers are excluded from the rate and from the gain.
 */
#include <math.h>

#include "growth/growth.h"

constexpr size_t SEGMENT_COUNT = 4;
constexpr size_t MIN_CELL_COUNT = 10;

/* The minimum slope of a segment, and the slope at which a rise has ended, as fractions of the typical slope. */
constexpr double MIN_RELATIVE_SLOPE = 0.3;
constexpr double NEGLIGIBLE_RELATIVE_SLOPE = 0.02;

/* The minimum length of a window for TREND_GROWING and TREND_RISING, as multiples of its longest excursion. */
constexpr size_t GROWING_WINDOW_FACTOR = 8;
constexpr size_t RISING_WINDOW_FACTOR = 5;

/* A slope decays if that of each segment is below this fraction of the previous one. */
constexpr double DECAY_RATIO = 0.8;

/* A rise of this many times the typical rise is an outlier, such as initialization or a mesh refinement. */
constexpr double OUTLIER_FACTOR = 25;

/* Two fillings of a buffer are similar if they differ by less than this factor. */
constexpr unsigned SIMILARITY_FACTOR = 3;

struct envelope {
    const double *values;
    size_t count;
    double *floor;
    size_t *rises, rise_count; /* The cells in which `floor` is higher than in the previous cell. */
    size_t *max_excursion;     /* For each cell, the length of the longest excursion at or after that cell. */
};

struct window {
    size_t boundaries[SEGMENT_COUNT + 1]; /* The cells at which the segments begin and end. Each is a rise. */
    size_t length, excursion, last_rise;
    double slopes[SEGMENT_COUNT], typical_slope;
};

static struct envelope create_envelope(const double *values, size_t count)
{
    struct envelope envelope = {values,
                                count,
                                allocate_zeroed(count, sizeof(double)),
                                allocate_zeroed(count, sizeof(size_t)),
                                0,
                                allocate_zeroed(count + 1, sizeof(size_t))};
    for (size_t cell = count, excursion = 0; cell-- > 0;) {
        envelope.floor[cell] = cell + 1 < count ? fmin(values[cell], envelope.floor[cell + 1]) : values[cell];
        excursion = values[cell] > envelope.floor[cell] ? excursion + 1 : 0;
        envelope.max_excursion[cell] = max_u64(excursion, envelope.max_excursion[cell + 1]);
    }
    for (size_t cell = 1; cell < count; cell++)
        if (envelope.floor[cell] > envelope.floor[cell - 1])
            envelope.rises[envelope.rise_count++] = cell;
    return envelope;
}

static void free_envelope(struct envelope *envelope)
{
    free(envelope->floor);
    free(envelope->rises);
    free(envelope->max_excursion);
}

/* Returns the floor of the cell before `cell`. `cell` may be past the end. */
static double get_floor_before(const struct envelope *envelope, size_t cell)
{
    return cell > 0 ? envelope->floor[min_u64(cell, envelope->count) - 1] : 0;
}

static double get_rise(const struct envelope *envelope, size_t cell)
{
    return get_floor_before(envelope, cell + 1) - get_floor_before(envelope, cell);
}

static double compute_slope(const struct envelope *envelope, size_t from, size_t to)
{
    return (get_floor_before(envelope, to) - get_floor_before(envelope, from)) / (double)(to - from);
}

static size_t count_rises_up_to(const struct envelope *envelope, size_t cell)
{
    size_t low = 0, high = envelope->rise_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (envelope->rises[middle] <= cell)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Returns the second smallest of `values`, which outliers in up to two segments do not affect. */
static double compute_lower_median(const double values[SEGMENT_COUNT])
{
    double sorted[SEGMENT_COUNT] = {values[0], values[1], values[2], values[3]};
    qsort(sorted, SEGMENT_COUNT, sizeof *sorted, compare_doubles);
    return sorted[1];
}

/*
 * Divides the rises `first` to `last` into segments. Working backwards, each boundary is the rise that comes
 * closest to dividing the remaining cells equally. Returns false if a segment would be empty.
 */
static bool choose_boundaries(const struct envelope *envelope, size_t first, size_t last,
                              size_t boundaries[SEGMENT_COUNT + 1])
{
    size_t start = boundaries[0] = envelope->rises[first];
    boundaries[SEGMENT_COUNT] = envelope->rises[last];
    for (size_t i = SEGMENT_COUNT - 1; i > 0; i--) {
        size_t segment_length = (boundaries[i + 1] - start) / (i + 1),
               target = boundaries[i + 1] - max_u64(segment_length, 1);
        size_t next = count_rises_up_to(envelope, target), before = next > 0 ? envelope->rises[next - 1] : 0;
        size_t overshoot = envelope->rises[next] - target;
        boundaries[i] = 2 * overshoot < segment_length && overshoot < target - before ? envelope->rises[next] : before;
        if (boundaries[i] <= start)
            return false;
    }
    return true;
}

/* For a window with only SEGMENT_COUNT rises. The last segment extends to the cell where the next rise is expected. */
static void use_rises_as_boundaries(const struct envelope *envelope, size_t first, size_t boundaries[SEGMENT_COUNT + 1])
{
    for (size_t i = 0; i < SEGMENT_COUNT; i++)
        boundaries[i] = envelope->rises[first + i];
    boundaries[SEGMENT_COUNT] =
        max_u64(envelope->count, 2 * boundaries[SEGMENT_COUNT - 1] - boundaries[SEGMENT_COUNT - 2]);
}

/*
 * Fills `window`, starting at rise number `first`. Ignores the last cells, where an excursion may be in progress.
 * Returns false if too few rises remain, or if the window is too short for its longest excursion.
 */
static bool create_window(const struct envelope *envelope, size_t first, struct window *window)
{
    size_t start = envelope->rises[first];
    window->length = envelope->count - start + 1;
    window->excursion = envelope->max_excursion[start];
    size_t confirmed_rise_count = count_rises_up_to(envelope, envelope->count - 1 - window->excursion);
    if (confirmed_rise_count < first + SEGMENT_COUNT || window->length < RISING_WINDOW_FACTOR * window->excursion)
        return false;
    if (confirmed_rise_count == first + SEGMENT_COUNT)
        use_rises_as_boundaries(envelope, first, window->boundaries);
    else if (!choose_boundaries(envelope, first, confirmed_rise_count - 1, window->boundaries))
        return false;
    window->last_rise = envelope->rises[confirmed_rise_count - 1];
    for (size_t i = 0; i < SEGMENT_COUNT; i++)
        window->slopes[i] = compute_slope(envelope, window->boundaries[i], window->boundaries[i + 1]);
    window->typical_slope = compute_lower_median(window->slopes);
    return true;
}

/* One segment may be much steeper, since it may contain an outlier, provided that the segment is not very short. */
static bool is_steady(const struct window *window)
{
    size_t steeper_count = 0;
    for (size_t i = 0; i < SEGMENT_COUNT; i++) {
        double relative_slope = window->slopes[i] / window->typical_slope;
        size_t cell_count = window->boundaries[i + 1] - window->boundaries[i];
        bool is_steeper = relative_slope > 1 / MIN_RELATIVE_SLOPE;
        if (relative_slope < MIN_RELATIVE_SLOPE || (is_steeper && cell_count * 2 * SEGMENT_COUNT < window->length))
            return false;
        steeper_count += is_steeper;
    }
    return steeper_count <= 1;
}

struct gap_range {
    size_t min, max;
};

static struct gap_range measure_gaps(const struct envelope *envelope, size_t from, size_t to)
{
    struct gap_range gaps = {.min = SIZE_MAX};
    for (size_t i = count_rises_up_to(envelope, from); i < envelope->rise_count && envelope->rises[i] <= to; i++) {
        gaps.min = min_u64(gaps.min, envelope->rises[i] - envelope->rises[i - 1]);
        gaps.max = max_u64(gaps.max, envelope->rises[i] - envelope->rises[i - 1]);
    }
    return gaps;
}

/* A container that doubles rises again after twice its last gap. The last 1/32 of the cells may be atypical. */
static bool has_stopped(const struct envelope *envelope, const struct window *window)
{
    size_t max_gap = measure_gaps(envelope, window->boundaries[1], window->last_rise).max;
    return envelope->count - window->last_rise > 2 * max_gap + window->excursion + envelope->count / 32;
}

/* Returns the slope over the last third of a segment, divided by `window->typical_slope`. */
static double compute_recent_slope(const struct envelope *envelope, const struct window *window)
{
    size_t from =
        envelope->rises[count_rises_up_to(envelope, envelope->count - 1 - window->length / SEGMENT_COUNT / 3) - 1];
    return compute_slope(envelope, from, envelope->count) / window->typical_slope;
}

static bool is_decaying(const double slopes[SEGMENT_COUNT])
{
    for (size_t i = 1; i < SEGMENT_COUNT; i++)
        if (slopes[i] >= DECAY_RATIO * slopes[i - 1])
            return false;
    return true;
}

/* Returns whether the last segment has a constant slope, as for a leak that slowed down but did not stop. */
static bool has_linear_tail(const struct envelope *envelope, const struct window *window)
{
    size_t first = window->boundaries[SEGMENT_COUNT - 1];
    for (size_t cell = first; cell < envelope->count; cell++)
        if (get_rise(envelope, cell) != get_rise(envelope, first))
            return false;
    return envelope->count - first >= MIN_CELL_COUNT;
}

/* A short section of any curve looks linear, so this also tests the slopes from the first rise onwards. */
static enum trend_kind classify_by_slope(const struct envelope *envelope, const struct window *window)
{
    size_t start = envelope->rises[0], length = window->boundaries[SEGMENT_COUNT] - start;
    double overall_slopes[SEGMENT_COUNT];
    for (size_t i = 0; i < SEGMENT_COUNT; i++)
        overall_slopes[i] =
            compute_slope(envelope, start + length * i / SEGMENT_COUNT, start + length * (i + 1) / SEGMENT_COUNT);
    if (has_linear_tail(envelope, window))
        return TREND_GROWING;
    if (is_decaying(overall_slopes))
        return overall_slopes[SEGMENT_COUNT - 1] < NEGLIGIBLE_RELATIVE_SLOPE * overall_slopes[1] ? TREND_FLAT
                                                                                                 : TREND_RISING;
    return is_decaying(window->slopes) ? TREND_RISING : TREND_GROWING;
}

/*
 * Distinguishes a leak from the last filling of a buffer, by comparing `window` with earlier excursions. The window is
 * a refill if one excursion had a similar ramp length and height, or two had a similar ramp length. A refill that gains
 * over twice their height is TREND_RISING. So is a window that is shorter and lower than two excursions of any shape.
 */
static enum trend_kind classify_by_history(const struct envelope *envelope, const struct window *window)
{
    const double *values = envelope->values;
    double gain = envelope->floor[envelope->count - 1] - get_floor_before(envelope, window->boundaries[0]),
           max_height = 0;
    size_t similarity_score = 0, larger_count = 0;
    for (size_t start = 0, end; start < window->boundaries[0]; start = end + 1) {
        double height = 0;
        for (end = start; values[end] > envelope->floor[end]; end++)
            height = fmax(height, values[end] - envelope->floor[end]);
        larger_count += end - start >= window->length && height > gain;
        size_t ramp_length = 0;
        while (values[start + ramp_length] - envelope->floor[start] < 0.75 * height)
            ramp_length++;
        if (SIMILARITY_FACTOR * ramp_length < window->length)
            continue;
        similarity_score += height < SIMILARITY_FACTOR * gain && gain < SIMILARITY_FACTOR * height ? 2 : 1;
        max_height = fmax(max_height, height);
    }
    if (similarity_score >= 2)
        return gain > 2 * max_height ? TREND_RISING : TREND_FLAT;
    return larger_count >= 2 ? TREND_RISING : TREND_GROWING;
}

/* Sets `*found` to the longest window whose slope lasts until the end, or else to the longest that is TREND_RISING. */
static enum trend_kind find_window(const struct envelope *envelope, size_t min_length, struct window *found)
{
    enum trend_kind best = TREND_FLAT;
    struct window window;
    for (size_t first = 0; first < envelope->rise_count && envelope->count - envelope->rises[first] + 1 >= min_length;
         first =
             count_rises_up_to(envelope, envelope->rises[first] + (envelope->count - envelope->rises[first]) / 20)) {
        if (!create_window(envelope, first, &window) || !is_steady(&window) || has_stopped(envelope, &window))
            continue;
        double recent_slope = compute_recent_slope(envelope, &window);
        bool is_conclusive =
            recent_slope >= MIN_RELATIVE_SLOPE && window.length >= GROWING_WINDOW_FACTOR * window.excursion;
        enum trend_kind kind = is_conclusive                               ? TREND_GROWING
                               : recent_slope >= NEGLIGIBLE_RELATIVE_SLOPE ? TREND_RISING
                                                                           : TREND_FLAT;
        kind = (enum trend_kind)min_u64(kind, classify_by_slope(envelope, &window));
        kind = (enum trend_kind)min_u64(kind, classify_by_history(envelope, &window));
        if (kind > best) {
            best = kind;
            *found = window;
        }
        if (is_conclusive)
            break;
    }
    return best;
}

/* Returns the size above which a rise is an outlier, or INFINITY if such rises occur in over a tenth of the cells. */
static double compute_outlier_threshold(const struct envelope *envelope, const struct window *window)
{
    double max_rises[SEGMENT_COUNT] = {};
    for (size_t i = 0; i < SEGMENT_COUNT; i++)
        for (size_t cell = window->boundaries[i]; cell < window->boundaries[i + 1]; cell++)
            max_rises[i] = fmax(max_rises[i], get_rise(envelope, cell));
    double threshold = OUTLIER_FACTOR * compute_lower_median(max_rises);
    size_t outlier_count = 0;
    for (size_t i = 0; i < envelope->rise_count; i++)
        outlier_count += get_rise(envelope, envelope->rises[i]) > threshold;
    return outlier_count > 1 + envelope->count / 10 ? INFINITY : threshold;
}

/* Returns the sum of the rises up to `threshold` in cells `from` to `to`, and sets `*cell_count` to their number. */
static double sum_inlier_rises(const struct envelope *envelope, size_t from, size_t to, double threshold,
                               double *cell_count)
{
    double gain = 0;
    *cell_count = 0;
    for (size_t cell = from; cell < to; cell++) {
        bool is_inlier = get_rise(envelope, cell) <= threshold;
        gain += is_inlier ? get_rise(envelope, cell) : 0;
        *cell_count += is_inlier;
    }
    return gain;
}

/*
 * Follows the inlier rises backwards until a gap is too long. Noise raises the floor slightly before a leak begins,
 * so if `window` has excursions, the rises must average at least a quarter of `rate`.
 */
static size_t find_onset(const struct envelope *envelope, const struct window *window, double threshold, double rate)
{
    struct gap_range gaps = measure_gaps(envelope, window->boundaries[SEGMENT_COUNT / 2], window->last_rise);
    size_t max_gap = 3 * gaps.max - 2 * gaps.min + gaps.max / 8 + 1;
    size_t onset = window->boundaries[SEGMENT_COUNT / 2];
    double min_slope = window->excursion > 0 ? rate / 4 : 0, surplus = 0;
    for (size_t next = onset; next > 0 && onset - next < max_gap; next--) {
        size_t cell = next - 1;
        double rise = get_rise(envelope, cell);
        /* Cell 0 includes the initialization of the program. */
        bool is_inlier = rise <= (cell > 0 ? threshold : 2 * get_rise(envelope, onset));
        surplus += (is_inlier ? rise : 0) - min_slope;
        if (surplus > 0) {
            onset = cell;
            surplus = 0;
        }
    }
    /* An excursion hides the time of the rise under it, so extrapolate backwards from its end at `rate`. */
    size_t excursion_end = onset;
    while (envelope->values[excursion_end] > envelope->floor[excursion_end])
        excursion_end++;
    return (size_t)fmax((double)onset, (double)excursion_end + 1 - get_rise(envelope, onset) / rate);
}

static struct trend measure_trend(const struct envelope *envelope, const struct window *window)
{
    size_t last = window->boundaries[SEGMENT_COUNT], after = min_u64(last + 1, envelope->count);
    double threshold = compute_outlier_threshold(envelope, window), cell_count;
    double recent_gain =
        sum_inlier_rises(envelope, window->boundaries[SEGMENT_COUNT / 2], last, threshold, &cell_count);
    struct trend trend = {.end = envelope->count,
                          .rate = recent_gain > 0 ? recent_gain / cell_count : window->typical_slope};
    trend.onset = find_onset(envelope, window, threshold, trend.rate);
    size_t first = trend.onset;
    while (first > 0 && envelope->values[first - 1] > envelope->floor[first - 1])
        first--;
    trend.base = get_floor_before(envelope, first);
    trend.gain = sum_inlier_rises(envelope, first, after, threshold, &cell_count) +
                 fmin(get_floor_before(envelope, envelope->count) - get_floor_before(envelope, after),
                      trend.rate * (double)(envelope->count - after));
    return trend;
}

struct trend detect_trend(const double *values, size_t count, size_t min_length)
{
    struct envelope envelope = create_envelope(values, count);
    struct window window = {};
    enum trend_kind kind = find_window(&envelope, max_u64(max_u64(min_length, MIN_CELL_COUNT), count / 25), &window);
    struct trend trend = kind == TREND_FLAT ? (struct trend){} : measure_trend(&envelope, &window);
    trend.kind = kind;
    free_envelope(&envelope);
    return trend;
}

double compute_typical_gain(const double *values, size_t count, size_t onset)
{
    struct envelope envelope = create_envelope(values, count);
    double gains[SEGMENT_COUNT];
    for (size_t i = 0; i < SEGMENT_COUNT; i++)
        gains[i] = get_floor_before(&envelope, onset + (count - onset) * (i + 1) / SEGMENT_COUNT) -
                   get_floor_before(&envelope, onset + (count - onset) * i / SEGMENT_COUNT);
    free_envelope(&envelope);
    return SEGMENT_COUNT * compute_lower_median(gains);
}
