/*
 * The page of `stowage html`: one file that contains its style sheet, its scripts, and the data that they display.
 * The C files of this directory collect that data while the report is loaded.
 */
#ifndef STOWAGE_HTML_H
#define STOWAGE_HTML_H

#include "report/job_report.h"

/* ---- The page (page.c) ---- */

/* Reads the files in `paths`, and returns the data of their page. On failure, prints the reason and returns NULL. */
json_t *build_page_data(char *const paths[], size_t path_count);

void print_page(FILE *out, const json_t *data);

/* Labels and frames recur in every rank and stack, so the data has each string once and refers to it by index. */
struct string_table {
    json_t *list;
    json_t *indices; /* Maps each string to its index in `list`. */
};

/* Returns the index of `string`, after adding it if necessary. Returns JSON null if `string` is NULL. */
json_t *encode_string_index(struct string_table *strings, const char *string);

/* ---- Curves (curves.c) ---- */

/*
 * A curve has one value for each column of a chart. A column shows one real sample, so its values coexisted and can be
 * stacked. A curve is stored as `deltas`: the change from each column to the next, plus one element for the return to
 * zero after the last column. A negative delta wraps, but the running sum does not.
 */

constexpr size_t MAX_CHART_LABELS = 40;

/* The sample of a profile that each column shows. */
struct selection {
    const struct profile *profile;
    size_t *samples; /* In ascending order. A sample may repeat. */
    size_t column_count;
    size_t *first_columns; /* For each sample: the first column that shows that sample or a later one. */
};

/* Takes ownership of `samples`. */
struct selection create_selection(const struct profile *profile, size_t *samples, size_t column_count);

/* Selects at most about `max_count` samples, spread over both steps and time, preferring the largest of neighbours. */
struct selection select_samples(const struct profile *profile, size_t max_count);

void free_selection(struct selection *selection);

typedef uint64_t sample_metric(const struct sample *sample);

sample_metric get_resident_bytes, get_untracked_bytes;

/* Adds the size of `series`, or its block count if `by_count` is true, to `deltas`. */
void add_to_curve(uint64_t *deltas, const struct selection *selection, const struct series *series, bool by_count);

/* Return a string of deltas with run-length encoding, such as "800,0*40,32*3". */
json_t *encode_curve(const uint64_t *deltas, size_t column_count);
json_t *encode_metric(const struct selection *selection, sample_metric *get_metric);

/* Returns an object with the curves `steps`, `ms` and `ends_step`. The last is 1 for a sample at the end of a step. */
json_t *encode_axes(const struct selection *selection);

/* A table item: one curve of a stacked chart. */
struct band {
    UT_hash_handle hh;
    struct name name;
    bool is_partial; /* The band was created late, and may lack bytes of earlier profiles. */
    uint64_t max_bytes;
    uint64_t *deltas;
};

/* Initialize to zero, except for `column_count`. */
struct bands {
    struct arena arena;
    size_t column_count;
    struct band *spaces; /* The total of each space. A band with an empty name sums those beyond the limit. */
    struct band *labels;
};

/* Adds the series of `selection->profile`, with its first selected sample in `first_column`. */
void add_to_bands(struct bands *bands, const struct selection *selection, size_t first_column);

/*
 * Sets `spaces`, a list of [space, curve], and `labels`, a list of at most `max_labels` items of the form
 * [space, label, curve, is_partial]. Each curve has the first `column_count` columns.
 */
void add_json_bands(json_t *object, struct bands *bands, size_t column_count, size_t max_labels,
                    struct string_table *strings);

/* ---- The chart of a job (job_chart.c) ---- */

/*
 * The sum over all ranks, whose size does not depend on their number. Each column covers `column_width` steps or
 * milliseconds, and shows the first position in that range at which a rank was sampled. A rank with no sample at that
 * position contributes its previous sample. A restarted rank contributes all its segments by step, and its last by
 * time.
 *
 * Initialize to zero, except for `by_time`.
 */
struct job_chart {
    bool by_time;
    uint64_t origin, column_width, last_position;
    uint64_t restart_step; /* The first step of the later segments of the current rank. */
    struct job_column *columns;
    struct bands bands;
};

void add_to_job_chart(struct job_chart *chart, const struct profile *profile);

/*
 * Frees `chart`. Returns null if it is empty. Otherwise returns its bands and the curves `positions`, `ranks` (how many
 * were running) and `exact` (how many of those were sampled at exactly that position).
 */
json_t *finish_job_chart(struct job_chart *chart, struct string_table *strings);

/* ---- The charts of single processes (process_charts.c) ---- */

/* For each kind of trend. */
constexpr size_t MAX_GROWTH_TRACES = 256;

/* Initialize to zero, except for `segments`, which is an empty array. */
struct process_charts {
    struct arena arena;
    json_t *segments; /* For each profile: its chart, peaks and largest names. */
    struct detailed_chart *detailed_charts;
    size_t detailed_chart_count;
    struct growth_trace *traces;
};

/* `analysis` must be the latest one that was added to `report`. */
void add_to_process_charts(struct process_charts *charts, const struct report *report, const struct analysis *analysis,
                           struct string_table *strings);

/* Returns a borrowed reference to the curve of `series` in the process where it grows fastest, or NULL. */
json_t *find_growth_trace(const struct process_charts *charts, const struct growing_series *series);

/* Frees `charts`, and returns `charts->segments`. */
json_t *finish_process_charts(struct process_charts *charts);

#endif
