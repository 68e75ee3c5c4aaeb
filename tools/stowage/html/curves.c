/* Selects the samples of a chart, and builds its curves: the total of each space, and the largest labels. */
#include <inttypes.h>

#include "html/html.h"

constexpr size_t MAX_SPACE_BANDS = 64;
constexpr size_t MAX_LABELS_PER_SPACE = 10;

/* The same number again is reserved for labels that are large in a later profile. */
constexpr size_t MAX_LABEL_BANDS = 256;

/* A label is large only if its maximum is at least that of the largest label divided by this. */
constexpr uint64_t LARGE_LABEL_DIVISOR = 100;

/* ---- Selections ---- */

struct selection create_selection(const struct profile *profile, size_t *samples, size_t column_count)
{
    size_t *first_columns = allocate_zeroed(profile->sample_count, sizeof *first_columns);
    for (size_t sample = 0, column = 0; sample < profile->sample_count; sample++) {
        while (column < column_count && samples[column] < sample)
            column++;
        first_columns[sample] = column;
    }
    return (struct selection){profile, samples, column_count, first_columns};
}

/* Divides one axis into `interval_count` intervals. Selects its first and last samples, and the largest of each. */
static void select_on_axis(const struct profile *profile, const uint64_t *totals, bool by_time, size_t interval_count,
                           bool *is_selected)
{
    const struct sample *samples = profile->samples, *end = &samples[profile->sample_count - 1];
    uint64_t width = (by_time ? end->ms - samples->ms : end->step - samples->step) / interval_count + 1;
    uint64_t previous_interval = UINT64_MAX;
    size_t largest = SIZE_MAX, last = SIZE_MAX;
    for (size_t i = 0; i < profile->sample_count; i++) {
        if (!by_time && samples[i].trigger != AT_STEP)
            continue;
        uint64_t interval = (by_time ? samples[i].ms : samples[i].step) / width;
        if (interval != previous_interval)
            is_selected[largest == SIZE_MAX ? i : largest] = true;
        if (interval != previous_interval || totals[i] >= totals[largest])
            largest = i;
        previous_interval = interval;
        last = samples[i].trigger == AT_EXIT && last != SIZE_MAX ? last : i;
    }
    if (last != SIZE_MAX)
        is_selected[largest] = is_selected[last] = true;
}

struct selection select_samples(const struct profile *profile, size_t max_count)
{
    bool *is_selected = allocate_zeroed(profile->sample_count, sizeof *is_selected);
    if (profile->sample_count > max_count) {
        uint64_t *totals = compute_sample_totals(profile);
        select_on_axis(profile, totals, false, max_count / 2, is_selected);
        select_on_axis(profile, totals, true, max_count / 2, is_selected);
        free(totals);
    }
    size_t *samples = NULL, count = 0;
    for (size_t i = 0; i < profile->sample_count; i++)
        if (is_selected[i] || i + 1 == profile->sample_count || profile->sample_count <= max_count)
            APPEND(samples, count, i);
    free(is_selected);
    return create_selection(profile, samples, count);
}

void free_selection(struct selection *selection)
{
    free(selection->samples);
    free(selection->first_columns);
}

/* ---- Curves ---- */

uint64_t get_resident_bytes(const struct sample *sample)
{
    return sample->resident_bytes;
}

uint64_t get_untracked_bytes(const struct sample *sample)
{
    return sample->resident_bytes - min_u64(sample->tracked_bytes, sample->resident_bytes);
}

static uint64_t get_step(const struct sample *sample)
{
    return sample->step;
}

static uint64_t get_ms(const struct sample *sample)
{
    return sample->ms;
}

static uint64_t is_end_of_step(const struct sample *sample)
{
    return sample->trigger == AT_STEP;
}

void add_to_curve(uint64_t *deltas, const struct selection *selection, const struct series *series, bool by_count)
{
    uint64_t previous = 0;
    for (size_t i = 0; i < series->point_count; i++) {
        const struct point *point = &series->points[i];
        uint64_t value = by_count ? point->count : point->bytes;
        deltas[selection->first_columns[point->sample]] += value - previous;
        previous = value;
    }
    deltas[selection->column_count] -= previous;
}

json_t *encode_curve(const uint64_t *deltas, size_t column_count)
{
    char *string = allocate_zeroed(column_count + 1, sizeof "-9223372036854775808,"), *end = string;
    for (size_t i = 0, run_length; i < column_count; i += run_length) {
        for (run_length = 1; i + run_length < column_count && deltas[i + run_length] == deltas[i];)
            run_length++;
        end += sprintf(end, "%s%" PRId64, i ? "," : "", (int64_t)deltas[i]);
        if (run_length > 1)
            end += sprintf(end, "*%zu", run_length);
    }
    json_t *curve = json_string_nocheck(string);
    free(string);
    return curve;
}

json_t *encode_metric(const struct selection *selection, sample_metric *get_metric)
{
    uint64_t *deltas = allocate_zeroed(selection->column_count, sizeof *deltas), previous = 0;
    for (size_t i = 0; i < selection->column_count; i++) {
        deltas[i] = get_metric(&selection->profile->samples[selection->samples[i]]) - previous;
        previous += deltas[i];
    }
    json_t *curve = encode_curve(deltas, selection->column_count);
    free(deltas);
    return curve;
}

json_t *encode_axes(const struct selection *selection)
{
    return json_pack("{s:o, s:o, s:o}", "steps", encode_metric(selection, get_step), "ms",
                     encode_metric(selection, get_ms), "ends_step", encode_metric(selection, is_end_of_step));
}

/* ---- Bands ---- */

static struct band *get_band(struct bands *bands, struct band **table, struct name name)
{
    struct band *band = GET_BY_NAME(&bands->arena, *table, name);
    if (!band->deltas)
        band->deltas = allocate_in_arena(&bands->arena, bands->column_count + 1, sizeof *band->deltas);
    return band;
}

static struct band *get_space_band(struct bands *bands, const char *space)
{
    struct name name = {.space = space};
    bool is_within_limit = count_items(bands->spaces) < MAX_SPACE_BANDS || FIND_BY_NAME(bands->spaces, name);
    return get_band(bands, &bands->spaces, is_within_limit ? name : (struct name){});
}

/* Returns NULL if the label has no band and the table is full. */
static struct band *get_label_band(struct bands *bands, const struct series *series, bool is_large)
{
    struct name name = {.space = series->name.space, .label = series->name.label};
    struct band *band = FIND_BY_NAME(bands->labels, name);
    size_t band_count = count_items(bands->labels);
    if (band || band_count >= (is_large ? 2 * MAX_LABEL_BANDS : MAX_LABEL_BANDS))
        return band;
    band = get_band(bands, &bands->labels, name);
    band->is_partial = band_count >= MAX_LABEL_BANDS;
    return band;
}

static uint64_t get_max_sampled_bytes(const struct series *series)
{
    uint64_t max_bytes = 0;
    for (size_t i = 0; i < series->point_count; i++)
        max_bytes = max_u64(max_bytes, series->points[i].bytes);
    return max_bytes;
}

void add_to_bands(struct bands *bands, const struct selection *selection, size_t first_column)
{
    const struct series *groups = selection->profile->series;
    struct ranked_series *ranking = rank_series(groups, get_max_sampled_bytes);
    for (size_t i = 0; i < count_items(groups) && ranking[i].value > 0; i++) {
        const struct series *series = ranking[i].series;
        struct band *space = get_space_band(bands, series->name.space);
        add_to_curve(space->deltas + first_column, selection, series, false);
        bool is_large = i < MAX_LABELS_PER_SPACE && ranking[i].value >= ranking[0].value / LARGE_LABEL_DIVISOR;
        struct band *label = space->name.space ? get_label_band(bands, series, is_large) : NULL;
        if (label)
            add_to_curve(label->deltas + first_column, selection, series, false);
    }
    free(ranking);
}

static double get_band_max(const void *band)
{
    return (double)((const struct band *)band)->max_bytes;
}

static void sort_bands(struct band **table, size_t column_count)
{
    FOR_EACH (struct band, band, *table) {
        uint64_t bytes = 0;
        for (size_t i = 0; i < column_count; i++) {
            bytes += band->deltas[i];
            band->max_bytes = max_u64(band->max_bytes, bytes);
        }
    }
    sort_by_weight(table, get_band_max);
}

void add_json_bands(json_t *object, struct bands *bands, size_t column_count, size_t max_labels,
                    struct string_table *strings)
{
    json_t *spaces = json_array(), *labels = json_array();
    sort_bands(&bands->spaces, column_count);
    sort_bands(&bands->labels, column_count);
    FOR_EACH (const struct band, band, bands->spaces)
        json_array_append_new(spaces, json_pack("[o, o]", encode_string_index(strings, band->name.space),
                                                encode_curve(band->deltas, column_count)));
    struct named_amount *label_counts = NULL;
    FOR_EACH (const struct band, band, bands->labels) {
        if (band->max_bytes == 0 || json_array_size(labels) == max_labels)
            break;
        struct name space = {.space = band->name.space};
        if (GET_BY_NAME(&bands->arena, label_counts, space)->amount.count++ < MAX_LABELS_PER_SPACE)
            json_array_append_new(labels, json_pack("[o, o, o, i]", encode_string_index(strings, space.space),
                                                    encode_string_index(strings, band->name.label),
                                                    encode_curve(band->deltas, column_count), band->is_partial));
    }
    add_json_keys(object, "{s:o, s:o}", "spaces", spaces, "labels", labels);
}
