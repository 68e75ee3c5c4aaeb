/*
 * The report: any number of profiles, merged and judged. report.c builds it, and the other files of this directory
 * render it. Its size depends on the number of names and processes, not on the number of samples.
 *
 * This header is not called report.h because "report/report.h" names the library's header in src/.
 */
#ifndef STOWAGE_JOB_REPORT_H
#define STOWAGE_JOB_REPORT_H

#include "growth/growth.h"

/* ---- The report structure (report.c) ---- */

constexpr size_t MAX_CHURN_ROWS = 20;

struct process_bytes {
    uint64_t bytes;
    struct process_id process;
};

/* A table item: the blocks of one name, summed over processes. A holder at a peak has only `live` and its callers. */
struct row {
    UT_hash_handle hh;
    struct name name;
    struct amount live, allocated;
    struct reachability reachability;
    struct provenance provenance;
    struct callers callers[MEASURE_NOT_ORPHANED + 1]; /* Indexed by `enum measure`. */
    struct process_bytes min, max;                    /* Of `live.bytes`. A process without the name counts as 0. */
    size_t process_count;                             /* The number of processes that `min` and `max` cover. */
    struct process_bytes part_max[MEASURE_NOT_ORPHANED + 1]; /* The process with the most bytes of each measure. */
};

/* All live blocks of a row, its orphans, or its other blocks. */
struct row_part {
    const struct row *row;
    struct amount amount;
    const struct callers *callers;
    bool may_be_held_by_main; /* A local variable of main() may have pointed to these orphans until main() returned. */
};

enum section_kind {
    SECTION_LEAKED,       /* The blocks of the program that are neither kept nor suppressed. */
    SECTION_ORPHANED,     /* The orphans in SECTION_LEAKED. */
    SECTION_NOT_ORPHANED, /* The rest of SECTION_LEAKED. */
    SECTION_RUNTIMES,
    SECTION_MAPPED,
    SECTION_KEPT,
    SECTION_COUNT
};

/* One category of the blocks that are live at the end of the files. */
struct section {
    struct amount total;
    struct row_part *parts; /* Largest first, but those that main() may have held come last. */
    size_t part_count;
};

/* A table item: a name or the resident size, in the processes where it has a trend. */
struct growing_series {
    UT_hash_handle hh;
    struct name name;                 /* All NULL for resident memory. */
    struct growth growth;             /* Rates and gains are sums, and the onset is the earliest. */
    struct callers callers;           /* The callers that grow, with their gains. */
    struct reachability reachability; /* Of all live blocks of `name`. */
    const char *runtime;              /* As in `struct finding`. */
    size_t *process_indices;          /* Valid until the report is finished. */
    size_t process_count;
    double process_bytes; /* The sum of the peaks of those processes. */

    struct process_id fastest_process;
    struct growth fastest_growth;  /* In `fastest_process` alone. */
    size_t fastest_profile_number; /* The report's `profile_count` after the profile of that process was added. */
};

/* Returns the gain as a fraction of the memory of the processes in which `series` grows. */
static inline double compute_gain_fraction(const struct growing_series *series)
{
    double gain = (double)get_growth_weight(&series->growth);
    return gain < series->process_bytes ? gain / series->process_bytes : 1;
}

/* A table item: a space, in the process where its peak was highest. */
struct peak {
    UT_hash_handle hh;
    struct name name;
    uint64_t bytes, limit;
    struct process_id process;
    struct peak_snapshot snapshot;
    struct row *holders;
    struct arena arena; /* Owns `holders`, which a higher peak replaces. */
};

/* A table item: the last failed allocation of each process, for one name. */
struct failure_list {
    UT_hash_handle hh;
    struct name name;
    struct allocation_failure first;  /* The earliest. */
    struct allocation_failure *items; /* In order of rank. */
    size_t count;
};

/* A table item: the processes on one host. */
struct node {
    UT_hash_handle hh;
    struct name name; /* The label is the host. */
    uint64_t rank_count;
    uint64_t resident_bytes; /* The sum of the resident peaks of the ranks. */
};

/* The fields that a profile has too are those of the last segment. */
struct process {
    struct process_id id;
    const char *command, *host, *job;
    uint64_t start_ms, steps, ms;
    uint64_t restart_count, earlier_ms; /* The number of earlier segments, and their total duration. */
    bool is_dump, has_ended, has_stopped_early;
    struct termination termination;
    uint64_t live_bytes, resident_bytes;
    uint64_t peak_bytes;  /* Of the largest space. */
    size_t growing_count; /* The number of the program's names that grow in this process. */
};

/* One device of one process. */
struct device_row {
    const char *space, *host, *bus_id;
    struct process_id process;
    struct device_usage peak;
    uint64_t tracked_gain; /* From the first use of the device until `peak`. */
    struct growing_series untracked;
};

/* The searches for orphans in all processes. */
struct search_summary {
    size_t searched_count, unsearched_count; /* Of processes. */
    const char *failure;                     /* Why `failed_process` has no result, or NULL. */
    struct process_id failed_process;        /* The first process without a result. */
    uint64_t unsearched_bytes;
    bool is_outdated; /* Some recording continues after its last search. */
    uint64_t step;    /* If `is_outdated`: the earliest step of such a search. */
};

struct churn_ranking {
    const struct row *rows[MAX_CHURN_ROWS];
    size_t count;
};

/* Initialize to zero, except for the options. Tables and lists are sorted by descending size unless noted. */
struct report {
    /* Options. */
    uint64_t min_growth;   /* A smaller gain is omitted. */
    bool is_single_launch; /* The files are known to belong together, as under `stowage run`. */

    struct arena arena;
    size_t profile_count;          /* The number of profiles added so far. */
    size_t expected_profile_count; /* Set by load_report(). */

    /* While loading: the names that are live in the later segments of the current rank. */
    struct arena segment_arena;
    struct named_amount *later_segments;

    /* The job. */
    const char *command; /* Of the first file. */
    uint64_t steps, ms;
    struct process *processes; /* In order of rank. */
    size_t process_count;
    bool has_duplicate_ranks; /* As for the programs of a job script. A rank then does not identify a process. */
    struct node *nodes;
    const struct process *decisive_process; /* The one whose termination stands for the job's. NULL for dumps. */

    /* What the files lack. */
    bool is_complete; /* Every process was recorded up to its exit. */
    bool has_recording, has_truncated_dump;
    const char *stop_cause; /* Of the first file that has one, or NULL. */
    uint64_t job_size;      /* 0 if no file has it. */
    uint64_t *missing_ranks;
    size_t missing_rank_count;
    int64_t unlisted_bytes; /* The sum over the profiles. */
    struct search_summary search;

    /* Blocks. */
    struct row *rows;
    struct section sections[SECTION_COUNT];
    struct churn_ranking churn_by_count, churn_by_bytes;
    struct peak *peaks;
    struct failure_list *failures; /* Earliest first. */

    /* Growth. */
    bool is_growth_judged; /* At least one run was long enough. */
    struct growing_series *trends[TREND_KIND_COUNT];
    struct growing_series untracked_growth;
    struct growing_series resident_growth; /* In `resident_process`, unless another has a more severe trend. */
    struct process_bytes late_rise;        /* The largest `late_rise_bytes`. */
    struct forecasts forecasts;

    struct resident_peak resident; /* The highest. */
    struct process_id resident_process;

    struct device_row *devices; /* In order of rank and space. */
    size_t device_count;
    bool has_device_growth; /* Untracked memory grows on some device. */
};

typedef void analysis_visitor(const struct analysis *analysis, void *context);

/*
 * Reads the files and directories in `paths`, and finishes `report`. Calls `visit`, unless it is NULL, after adding
 * each profile. Prints the reason for a failure. Call free_report() even if this returns false.
 */
bool load_report(struct report *report, char *const paths[], size_t path_count, analysis_visitor *visit, void *context);

/* The two steps of load_report(), for profiles that do not come from paths. */
void add_to_report(struct report *report, const struct analysis *analysis);
void finish_report(struct report *report);

void free_report(struct report *report);

/* Orders two `struct allocation_failure` by time, then by step and rank. */
int compare_failure_times(const void *first, const void *second);

/* `measure` is MEASURE_LIVE, MEASURE_ORPHANED or MEASURE_NOT_ORPHANED. */
struct row_part get_row_part(const struct report *report, const struct row *row, enum measure measure);

static inline bool are_orphans_judged(const struct report *report)
{
    return report->search.searched_count > 0 && report->search.unsearched_count == 0;
}

/* Returns true if `process` is known to have terminated without reaching its exit handlers, and no `stop` line explains
 * it. */
static inline bool has_terminated_early(const struct process *process)
{
    const struct termination *termination = &process->termination;
    return termination->is_recorded && !process->has_ended &&
           !(termination->has_exit_status && process->has_stopped_early);
}

/* ---- Verdicts and caveats, which the text and the page share (verdict.c) ---- */

enum style {
    STYLE_PLAIN,
    STYLE_BOLD,
    STYLE_ERROR,
    STYLE_SUCCESS,
    STYLE_WARNING
};

struct verdict {
    enum style style;
    const char *title;
    char qualifier[128]; /* Follows `title`. Empty, or starts with a space. */
};

struct verdict get_run_verdict(const struct report *report);
struct verdict get_leak_verdict(const struct report *report);
struct verdict get_growth_verdict(const struct report *report);
struct verdict get_trend_verdict(enum trend_kind kind); /* `kind` must not be TREND_FLAT. */
enum trend_kind find_worst_trend(const struct report *report);

/* Each prints zero or more lines: on missing data, on sites that were merged, and on the search for orphans. */
void print_coverage_caveats(FILE *out, const struct report *report);
void print_site_caveats(FILE *out, const struct report *report);
void print_search_caveats(FILE *out, const struct report *report);

/* ---- Text (text.c, text_growth.c) ---- */

/* A value for `max_rows` that also lists small rows and more callers. */
constexpr size_t ALL_ROWS = SIZE_MAX;

constexpr size_t MAX_LISTED_PROCESSES = 8;

/* `max_rows` limits the length of each list. */
void print_report(FILE *out, const struct report *report, size_t max_rows);

/* Sections of print_report(). */
void print_heading(FILE *out, const struct report *report);
void print_growth(FILE *out, const struct report *report, size_t max_rows);
void print_forecasts(FILE *out, const struct report *report, size_t max_rows);
void print_resident_peak(FILE *out, const struct report *report);

/* Returns the escape sequence for `style`, or "" unless `out` is a terminal and NO_COLOR is unset. */
const char *get_style_code(FILE *out, enum style style);

[[gnu::format(printf, 3, 4)]] void print_styled(FILE *out, enum style style, const char *format, ...);

/* None of these ends its line. print_title() and print_verdict() first print an empty line. */
void print_title(FILE *out, enum style style, const char *title);
void print_verdict(FILE *out, struct verdict verdict);
void print_name(FILE *out, const struct name *name);                 /* "halo" (host) at halo.c:41 */
void print_held_by(FILE *out, const struct retention_path *held_by); /* , held by solver_state > "mesh" */

struct process_name {
    char text[128];
};

/* Returns "rank 3", or "python3 (pid 12)" if ranks are not unique. The result is not escaped. */
struct process_name format_process(const struct report *report, struct process_id process);
void print_process(FILE *out, const char *prefix, const struct report *report, struct process_id process);

/* Returns "ranks", or "processes" if ranks are not unique. */
const char *get_process_noun(const struct report *report);

/* ---- Devices (devices.c) ---- */

/* The result is valid until the next call. */
struct device_row *add_device_row(struct report *report, const struct profile *profile, const struct device *device);

/* Drops untracked growth that is below `report->min_growth`, or that the blocks of other ranks explain. */
void finish_devices(struct report *report);

void print_devices(FILE *out, const struct report *report, size_t max_rows);

/* ---- Outlines of callers (outline.c) ---- */

constexpr size_t MAX_OUTLINE_LENGTH = 9;

/* The frames that summarize one part of a call stack. */
struct outline {
    size_t length;
    size_t frame_indices[MAX_OUTLINE_LENGTH];
    bool is_after_gap[MAX_OUTLINE_LENGTH + 1]; /* Frames were omitted before this element, or at the end. */
    const struct call_stack *stack;
};

enum stack_part {
    STACK_INNER, /* The frames in libraries, up to the function that the executable called. */
    STACK_OUTER  /* The frames from that function outwards. */
};

/* Never includes the frame of the site of `name`. */
struct outline compute_outline(const struct caller *caller, const struct name *name, enum stack_part part);

/* Print the lines under a row. `fraction` is the ratio of `amount` to the total of its section. */
void print_callers(FILE *out, const struct callers *callers, const struct name *name, struct amount amount,
                   double fraction, bool show_all);
void print_regions(FILE *out, const struct callers *callers, bool show_all);

/* ---- JSON (json.c) ---- */

/* Lets the page add its own data while the JSON is built. Each function adds keys to `object`. */
struct json_extension {
    void *context;
    /* Sets `stack`, in place of the default encoding. */
    void (*add_stack)(void *context, json_t *object, const struct caller *caller, const struct name *name);
    void (*extend_leak)(void *context, json_t *object, const struct row *row);
    /* `index` is the position of `series` in its list. */
    void (*extend_growth)(void *context, json_t *object, const struct growing_series *series, size_t index);
};

/* Returns what `stowage report --json` prints. `extension` may be NULL. */
json_t *encode_report(const struct report *report, const struct json_extension *extension);

/* Returns an object with the label, space, site and origin of `name`. */
json_t *encode_name(const struct name *name);

json_t *encode_extreme(const struct report *report, struct process_bytes extreme);
json_t *encode_stack(const struct call_stack *stack);

/* Returns NULL if `path` is NULL. */
json_t *encode_retention_path(const struct retention_path *path);

/* Sets `callers` and `regions` in `object`. If `total` is not NULL, the callers are padded to sum to `*total`. */
void add_json_callers(json_t *object, const struct callers *callers, const struct name *name,
                      const struct amount *total, const struct json_extension *extension);

/* Adds the keys of json_pack(`format`, ...) to `object`. Returns `object`. */
json_t *add_json_keys(json_t *object, const char *format, ...);

/* Returns the argument for an "I" in json_pack(). */
static inline json_int_t clamp_json_int(uint64_t value)
{
    return (json_int_t)min_u64(value, INT64_MAX);
}

/* Returns NULL unless `is_present` is true, for an "o*" (omit) or "o?" (null) in json_pack(). */
static inline json_t *encode_optional_int(bool is_present, uint64_t value)
{
    return is_present ? json_integer(clamp_json_int(value)) : NULL;
}

/* Prints `value` on one line, in ASCII, and releases the caller's reference. */
void print_json(FILE *out, json_t *value);

/* ---- Formats of other tools (export.c, pprof.c) ---- */

enum export_weight {
    WEIGHT_LIVE,
    WEIGHT_PEAK,
    WEIGHT_ALLOCATED,
    WEIGHT_ORPHANED
};

/* The state of an export of one job. Initialize to zero, except for the options. */
struct exporter {
    /* Options. */
    FILE *out;
    enum export_weight weight; /* For folded stacks. */
    uint64_t start_ms;         /* The earliest start among the inputs, or 0 if unknown. */
    size_t input_count;

    struct arena arena;
    size_t profile_count; /* The number of profiles added so far. */
    void *state;          /* Private to the format, and allocated in `arena`. */
};

struct export_format {
    const char *name;
    void (*add_profile)(struct exporter *exporter, const struct profile *profile);
    void (*finish)(struct exporter *exporter); /* May be NULL. */
};

extern const struct export_format perfetto_format, massif_format, folded_format, pprof_format;

/* The blocks of one name, region and call stack. */
struct stack_sample {
    const struct name *name;
    const char *region;             /* May be NULL. */
    const struct call_stack *stack; /* May be NULL. */
    struct amount amount;
};

struct stack_visitor {
    void (*visit)(const struct stack_sample *sample, void *context);
    void *context;
};

/* Divides the `weight` of `profile` among stacks. A sample may be empty. */
void for_each_stack_sample(const struct profile *profile, enum export_weight weight, struct stack_visitor visitor);

#endif
