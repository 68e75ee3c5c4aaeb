/* Sums the memory of all ranks into a fixed number of columns, which widen as the range of the job grows. */
#include "html/html.h"

constexpr size_t COLUMN_COUNT = 4096;
constexpr size_t NO_COLUMN = SIZE_MAX;

struct job_column {
    bool has_position;
    uint64_t position;
    uint64_t rank_count;  /* The number of ranks that were running. */
    uint64_t exact_count; /* The number of those that have a sample at `position`. */
};

/* Returns an array that maps each new column to an old column, initially NO_COLUMN. */
static size_t *create_column_map(void)
{
    size_t *sources = allocate_zeroed(COLUMN_COUNT, sizeof *sources);
    for (size_t i = 0; i < COLUMN_COUNT; i++)
        sources[i] = NO_COLUMN;
    return sources;
}

static void remap_bands(struct band *table, const size_t *sources)
{
    uint64_t *values = allocate_zeroed(COLUMN_COUNT, sizeof *values);
    FOR_EACH (struct band, band, table) {
        for (size_t i = 0; i < COLUMN_COUNT; i++)
            values[i] = band->deltas[i] + (i ? values[i - 1] : 0);
        uint64_t previous = 0;
        for (size_t i = 0; i <= COLUMN_COUNT; i++) {
            uint64_t value = i < COLUMN_COUNT && sources[i] != NO_COLUMN ? values[sources[i]] : 0;
            band->deltas[i] = value - previous;
            previous = value;
        }
    }
    free(values);
}

/* Moves old column `sources[i]` to column `i`, and frees `sources`. */
static void remap_columns(struct job_chart *chart, size_t *sources)
{
    struct job_column *columns = allocate_zeroed(COLUMN_COUNT, sizeof *columns);
    for (size_t i = 0; i < COLUMN_COUNT; i++)
        if (sources[i] != NO_COLUMN)
            columns[i] = chart->columns[sources[i]];
    free(chart->columns);
    chart->columns = columns;
    remap_bands(chart->bands.spaces, sources);
    remap_bands(chart->bands.labels, sources);
    free(sources);
}

/* Where several columns merge, keeps the first one that has a position. */
static void merge_columns(struct job_chart *chart, uint64_t origin, uint64_t column_width)
{
    size_t *sources = create_column_map();
    for (size_t i = 0; i <= (chart->last_position - chart->origin) / chart->column_width; i++) {
        size_t *source = &sources[(chart->origin + i * chart->column_width - origin) / column_width];
        if (*source == NO_COLUMN || (!chart->columns[*source].has_position && chart->columns[i].has_position))
            *source = i;
    }
    remap_columns(chart, sources);
}

/* Extends the range of `chart` to include the positions `first` to `last`. */
static void extend_range(struct job_chart *chart, uint64_t first, uint64_t last)
{
    uint64_t width = 1;
    if (chart->columns) {
        first = min_u64(first, chart->origin);
        last = max_u64(last, chart->last_position);
        width = chart->column_width;
    }
    while (last / width - first / width >= COLUMN_COUNT)
        width *= 2;
    first -= first % width;
    if (!chart->columns) {
        chart->columns = allocate_zeroed(COLUMN_COUNT, sizeof *chart->columns);
        chart->bands.column_count = COLUMN_COUNT;
    } else if (first != chart->origin || width != chart->column_width) {
        merge_columns(chart, first, width);
    }
    chart->origin = first;
    chart->column_width = width;
    chart->last_position = last;
}

static uint64_t get_position(const struct job_chart *chart, const struct profile *profile, size_t sample)
{
    return chart->by_time ? profile->samples[sample].ms : profile->samples[sample].step;
}

static size_t get_column_index(const struct job_chart *chart, uint64_t position)
{
    return (position - chart->origin) / chart->column_width;
}

/* `samples` lists the `count` samples of `profile` that are on the axis of `chart`. */
static void add_samples(struct job_chart *chart, const struct profile *profile, const size_t *samples, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t position = get_position(chart, profile, samples[i]);
        struct job_column *column = &chart->columns[get_column_index(chart, position)];
        column->position = column->has_position ? column->position : position;
        column->has_position = true;
    }
    size_t first = get_column_index(chart, get_position(chart, profile, samples[0]));
    size_t last = get_column_index(chart, get_position(chart, profile, samples[count - 1]));
    /* A column that two segments share belongs to the later segment. */
    size_t column_count = last - first + (last != get_column_index(chart, chart->restart_step));
    size_t *selected = allocate_zeroed(column_count, sizeof *selected);
    for (size_t i = 0, current = 0; i < column_count; i++) {
        struct job_column *column = &chart->columns[first + i];
        uint64_t position = column->has_position ? column->position : chart->origin + (first + i) * chart->column_width;
        while (current + 1 < count && get_position(chart, profile, samples[current + 1]) <= position)
            current++;
        selected[i] = samples[current];
        column->rank_count++;
        column->exact_count += get_position(chart, profile, samples[current]) == position;
    }
    struct selection selection = create_selection(profile, selected, column_count);
    add_to_bands(&chart->bands, &selection, first);
    free_selection(&selection);
}

void add_to_job_chart(struct job_chart *chart, const struct profile *profile)
{
    size_t *samples = NULL, count = 0;
    if (!profile->is_earlier_segment)
        chart->restart_step = UINT64_MAX;
    for (size_t i = 0; i < profile->sample_count; i++) {
        const struct sample *sample = &profile->samples[i];
        if (chart->by_time ? !profile->is_earlier_segment
                           : sample->trigger == AT_STEP && sample->step < chart->restart_step)
            APPEND(samples, count, i);
    }
    if (count == 0)
        return;
    extend_range(chart, get_position(chart, profile, samples[0]), get_position(chart, profile, samples[count - 1]));
    add_samples(chart, profile, samples, count);
    chart->restart_step = profile->samples[samples[0]].step;
    free(samples);
}

/* Returns the number of remaining columns. */
static size_t remove_columns_without_position(struct job_chart *chart)
{
    size_t *sources = create_column_map(), count = 0;
    for (size_t i = 0; i < COLUMN_COUNT; i++)
        if (chart->columns[i].has_position)
            sources[count++] = i;
    remap_columns(chart, sources);
    return count;
}

static json_t *encode_columns(const struct job_column *columns, size_t count)
{
    uint64_t *positions = allocate_zeroed(3 * count, sizeof *positions);
    uint64_t *rank_counts = positions + count, *exact_counts = rank_counts + count;
    struct job_column previous = {};
    for (size_t i = 0; i < count; previous = columns[i++]) {
        positions[i] = columns[i].position - previous.position;
        rank_counts[i] = columns[i].rank_count - previous.rank_count;
        exact_counts[i] = columns[i].exact_count - previous.exact_count;
    }
    json_t *object = json_pack("{s:o, s:o, s:o}", "positions", encode_curve(positions, count), "ranks",
                               encode_curve(rank_counts, count), "exact", encode_curve(exact_counts, count));
    free(positions);
    return object;
}

json_t *finish_job_chart(struct job_chart *chart, struct string_table *strings)
{
    if (!chart->columns)
        return json_null();
    size_t column_count = remove_columns_without_position(chart);
    json_t *object = encode_columns(chart->columns, column_count);
    add_json_bands(object, &chart->bands, column_count, MAX_CHART_LABELS, strings);
    free_arena(&chart->bands.arena);
    free(chart->columns);
    return object;
}
