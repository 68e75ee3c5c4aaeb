/*
 * The data model of the command, and the code that reads files into it.
 *
 *   profile  One input file in memory: the recording of a process, or a dump.
 *   name     The space, label and site by which blocks are reported.
 *   series   The blocks that share a name, a call stack and a region, with their size at each sample.
 *   group    A series that is the sum of other series, its members. group_by() creates groups.
 *   caller   One call stack, with the part of a group that was allocated under it.
 *
 * Strings in the model are interned, so equal strings have equal addresses. Every object belongs to an arena and is
 * freed with that arena. Allocation never fails: the command exits with status 2 when memory runs out.
 */
#ifndef STOWAGE_MODEL_H
#define STOWAGE_MODEL_H

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uthash.h>

enum {
    EXIT_FINDING = 1,
    EXIT_ERROR = 2
};

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* Returns -1, 0 or 1, for a comparator that sorts in ascending order. */
static inline int compare_u64(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

/* ---- Error messages and formatting (output.c) ---- */

struct read_error {
    size_t line; /* 0 if the error concerns the entire file. */
    char message[320];
    bool is_truncated; /* An incomplete last line was ignored. This is not a failure. */
};

/* Formats `error->message`. Returns false, so that a caller can write `return set_read_error(...)`. */
[[gnu::format(printf, 2, 3)]] bool set_read_error(struct read_error *error, const char *format, ...);

/* Prints "stowage: " and one line to stderr, with control characters escaped. Returns EXIT_ERROR. */
[[gnu::format(printf, 1, 2)]] int print_error(const char *format, ...);

/* Prints `string` with each control character, and each byte that occurs in `special`, written as \xNN. */
void print_escaped(FILE *out, const char *string, const char *special);

/* A string that is returned by value, so that several can be arguments of one printf call. */
struct short_string {
    char text[48];
};

struct short_string format_size(double bytes);                      /* "800 B", "1.5 MiB" */
struct short_string format_count(uint64_t count, const char *noun); /* "1 block", "2 blocks" */

/* ---- Heap memory, arenas and interned strings (memory.c) ---- */

[[noreturn]] void exit_out_of_memory(void);

/* Returns `ptr`, or exits if `ptr` is NULL. */
void *check_allocation(void *ptr);

/* The caller passes the result of each of these to free(). */
void *allocate_zeroed(size_t count, size_t size);
char *copy_string(const char *string);
[[gnu::format(printf, 1, 2)]] char *format_string(const char *format, ...);

/* Owns a set of allocations and references to interned values. A zeroed arena is empty, and an arena may be moved. */
struct arena {
    struct arena_block *blocks;
    struct interned_value **references;
    size_t reference_count;
    uint64_t id; /* Assigned when the first reference is added. */
};

/* Returns `count` zeroed items of `size` bytes. */
void *allocate_in_arena(struct arena *arena, size_t count, size_t size);

/* Frees everything that `arena` owns, and leaves `arena` empty. */
void free_arena(struct arena *arena);

/*
 * Returns `items` with capacity for `item_count + 1` items. `items` must be NULL or an earlier result for the same
 * `arena`. If `arena` is NULL, the array is on the heap.
 */
void *grow_array(struct arena *arena, void *items, size_t item_count, size_t item_size);

#define APPEND_IN(arena, items, count, item) \
    ((items) = grow_array(arena, items, count, sizeof *(items)), (items)[(count)++] = (item))
#define APPEND(items, count, item) APPEND_IN(NULL, items, count, item)

/* Return the unique copy of a value, which stays valid until every arena that interned it is freed. */
const void *intern_bytes(struct arena *arena, const void *bytes, size_t size);
const char *intern_string(struct arena *arena, const char *string); /* NULL if `string` is NULL. */

/* ---- Names and tables (memory.c) ---- */

/* Each string is interned or NULL. A NULL `label` or `site` stands for many labels or sites. */
struct name {
    const char *space, *label, *site;
    const char *library; /* The runtime that owns the blocks, or NULL if the program owns them. */
    bool is_kept, is_suppressed;
    char padding[sizeof(void *) - 2]; /* Explicit, and therefore zero: names are hashed as bytes. */
};

static inline bool is_leak(const struct name *name)
{
    return !name->is_kept && !name->is_suppressed;
}

static inline const char *get_label(const struct name *name)
{
    return name->label ? name->label : "(many labels)";
}

static inline const char *get_site(const struct name *name)
{
    return name->site ? name->site : "(many sites)";
}

/* Returns `name` with its strings interned in `arena`. */
struct name intern_name(struct arena *arena, struct name name);

/* A total order that does not depend on addresses. */
int compare_names(const struct name *a, const struct name *b);

/*
 * A table is a pointer to its first item, or NULL. Each item begins with a UT_hash_handle, followed by a key that
 * has no implicit padding. Items stay in insertion order until the table is sorted. `table_address` points to a table.
 */
#define FOR_EACH(type, item, table) \
    for (type *item = (table); item; (item) = ((const UT_hash_handle *)(item))->next) /* NOLINT */

/* Return the item that has the key, or NULL. */
void *find_item(const void *table, const void *key, size_t key_size);
#define FIND_BY_KEY(table, key) ((typeof(table))find_item(table, &(key), sizeof(typeof(key))))
#define FIND_BY_NAME(table, ...) ((typeof(table))find_item(table, (struct name[]){__VA_ARGS__}, sizeof(struct name)))

/* Return the item that has the key, after inserting a zeroed item if there is none. `arena` retains a new name. */
void *get_item(struct arena *arena, void *table_address, const void *key, size_t key_size, size_t item_size);
void *get_named_item(struct arena *arena, void *table_address, struct name name, size_t item_size);
#define GET_BY_KEY(arena, table, key) \
    ((typeof(table))get_item(arena, &(table), &(key), sizeof(typeof(key)), sizeof *(table)))
#define GET_BY_NAME(arena, table, ...) ((typeof(table))get_named_item(arena, &(table), __VA_ARGS__, sizeof *(table)))

size_t count_items(const void *table);

/* Removes each item for which `is_removed` returns true. The items stay allocated until `arena` is freed. */
void remove_items(struct arena *arena, void *table_address, bool (*is_removed)(const void *item, const void *context),
                  const void *context);

/* A stable sort. */
void sort_items(void *table_address, int (*compare)(const void *first, const void *second));

/* Sorts items whose key begins with a name: by descending weight, then by name. */
void sort_by_weight(void *table_address, double (*get_weight)(const void *item));

/* ---- Amounts ---- */

struct amount {
    uint64_t bytes, count;
};

/* Saturates at INT64_MAX, the largest integer that JSON readers accept, so a sum never wraps to a small value. */
static inline uint64_t add_saturating(uint64_t a, uint64_t b)
{
    return min_u64(a + b, INT64_MAX);
}

static inline void add_amount(struct amount *sum, struct amount addend)
{
    *sum = (struct amount){add_saturating(sum->bytes, addend.bytes), add_saturating(sum->count, addend.count)};
}

/* Saturates at zero. */
static inline struct amount subtract_amount(struct amount total, struct amount part)
{
    return (struct amount){total.bytes - min_u64(total.bytes, part.bytes),
                           total.count - min_u64(total.count, part.count)};
}

/* A table item. */
struct named_amount {
    UT_hash_handle hh;
    struct name name;
    struct amount amount;
};

/* The weight of a `struct named_amount`, for sort_by_weight(). */
static inline double get_named_bytes(const void *item)
{
    return (double)((const struct named_amount *)item)->amount.bytes;
}

/* ---- Call stacks (stacks.c) ---- */

/* Owns frames, call stacks and retention paths. They are interned for all files and outlive every profile. */
extern struct arena shared_arena;

/* Empties `shared_arena`. No profile or report may still exist. */
void free_call_stacks(void);

/* A function at a source line. An inlined function has a separate frame. */
struct stack_frame {
    const char *module;
    const char *function, *site; /* "module+0xoffset" if unknown. */
    bool is_internal;            /* The function belongs to libc or to the language runtime. */
    bool is_in_executable;
    bool is_suppressed;    /* STOWAGE_SUPPRESS matched the frame when the file was written. */
    bool is_wrapper;       /* A --wrapper option of `stowage run` matched the frame. */
    uint64_t wrapper_mask; /* One bit for each --wrapper option of the current command that matches. */
};

struct call_stack {
    size_t length;
    const struct stack_frame *frames[]; /* Innermost first. */
};

enum capture_mode {
    CAPTURE_ALWAYS,
    CAPTURE_SAMPLED,    /* The blocks are a random sample of the blocks that share `prefix`. */
    CAPTURE_PREFIX_ONLY /* The blocks were not sampled, so only `prefix` is known. */
};

/* The contents of a `stack` line. */
struct captured_stack {
    const struct call_stack *calls;
    const struct call_stack *prefix; /* The innermost frames, which were captured for every block. May be NULL. */
    enum capture_mode mode;
    unsigned first_address_length; /* The number of frames in `calls` that belong to the first return address. */
};

/* The `frame` and `stack` lines of one file, by id. */
struct stack_definitions {
    struct arena *arena;
    struct stack_definition *frames, *stacks;
};

/* A malformed `line` is ignored, so a later reference to its id is an error. */
void define_frame(struct stack_definitions *definitions, const json_t *line);
void define_stack(struct stack_definitions *definitions, const json_t *line);

/* Returns NULL if no line has defined `id`. */
const struct captured_stack *find_stack(const struct stack_definitions *definitions, uint64_t id);

/* Records that `site` is at element `address_index` of the `frames` list of the defined stack `id`. */
void set_site_frame(const struct stack_definitions *definitions, uint64_t id, const char *site, size_t address_index);

/* Returns the index in `stack` of the frame of `name->site`, or `stack->length` if there is none. */
size_t find_site_frame(const struct call_stack *stack, const struct name *name);

/* Returns the length of the common prefix of `first` and `second`. */
size_t count_common_frames(const struct call_stack *first, const struct call_stack *second);

/* Adds a --wrapper pattern, which applies to the files that are read afterwards. `pattern` must stay valid. */
void add_wrapper_pattern(const char *pattern);

/* Returns the first frame at or after `index` that is neither a wrapper nor an internal frame that calls one. */
size_t skip_wrappers(const struct call_stack *stack, size_t index);

/* Moves `name.site` to the caller of any wrappers, and `name.label` too if it was derived from the site. */
struct name move_site_past_wrappers(struct name name, const struct call_stack *stack);

/* Prints a warning to stderr for each pattern that matched no allocation site. Later calls print nothing. */
void warn_of_unused_wrappers(void);

/* ---- Series (series.c) ---- */

/* The size of a series at one sample. `bytes` and `count` stay unchanged until the next point. */
struct point {
    size_t sample;
    uint64_t bytes, count;
    uint64_t low, high; /* The minimum and maximum of `bytes` since the previous sample. */
};

/* Stands in a retention path for omitted links. */
#define PATH_ELLIPSIS "..."

/* A chain of pointers that keeps blocks reachable: the name of a root, followed by labels. */
struct retention_path {
    size_t length;
    const char *names[];
};

/* The result of a search for orphans, for one series. */
struct reachability {
    struct amount orphaned;
    const struct retention_path *held_by; /* May be NULL. */
    uint64_t held_bytes;                  /* The bytes that are reachable through `held_by`. */
};

/* Sums the orphans, and keeps the retention path that holds the most bytes. */
void add_reachability(struct reachability *sum, const struct reachability *addend);

/* When and where the blocks of a dump were allocated. */
struct provenance {
    const char *region; /* The region common to all blocks, "" if there is none, or NULL if no dump lists a block. */
    uint64_t first_step, last_step;
};

void add_provenance(struct provenance *sum, const struct provenance *addend);

/* The frame indices at which a call stack differs from the other stacks of the same name. */
struct divergence {
    size_t first;              /* The first index at which any two of the stacks differ. */
    size_t from_most_frequent; /* The first index at which it differs from the stack with the most allocations. */
};

struct series_key {
    struct name name;
    const struct captured_stack *stack; /* May be NULL. */
    const char *region;                 /* NULL outside every region. */
    uint64_t line_id;                   /* The `id` of the `series` line plus 1, or 0 for any other series. */
};

struct series_list {
    const struct series **items;
    size_t count;
};

/* A table item. */
struct series {
    UT_hash_handle hh;
    union {
        struct series_key key;
        struct name name; /* The same as `key.name`. */
    };
    struct amount live, allocated; /* At the end of the file, and cumulative. */
    struct reachability reachability;
    struct provenance provenance;
    struct divergence divergence;
    struct point *points;
    size_t point_count;
    struct series_list members; /* Empty unless the series is a group. */
    size_t index;               /* The position of a group in the result of group_by(). */
};

/* Sets the fields of `*key`, which is zeroed, that identify the group of `series`. Returns false to omit `series`. */
typedef bool key_function(const struct series *series, struct series_key *key);

/* Returns a table of groups, in order of first appearance, which have no points. `table` must outlive the result. */
struct series *group_by(struct arena *arena, const struct series *table, key_function *get_key);

/* Gives each group in `groups` the sum of the points of its members. */
void sum_points(struct arena *arena, struct series *groups, size_t sample_count);

/* Groups `table` by name, with points. Also sets the `divergence` of each series in `table`. */
struct series *group_by_name(struct arena *arena, struct series *table, size_t sample_count);

/* Returns the group in `groups` whose key is `name` alone, or NULL. */
struct series *find_group(const struct series *groups, struct name name);

struct ranked_series {
    const struct series *series;
    uint64_t value;
};

/* Returns all of `groups`, stably sorted by descending `get_value`. The caller frees the array. */
struct ranked_series *rank_series(const struct series *groups, uint64_t (*get_value)(const struct series *series));

enum measure {
    MEASURE_LIVE,
    MEASURE_ORPHANED,
    MEASURE_NOT_ORPHANED,
    MEASURE_ALLOCATED,
    MEASURE_ALLOCATED_OR_SEEN /* At least the maximum size, since a truncated file may lack the last `churn` line. */
};

struct amount measure_series(const struct series *series, enum measure measure);
struct amount get_amount_at(const struct series *series, size_t sample);

/* Sets the size of `series` from `sample` on, unless it already has a point there. */
void append_point(struct arena *arena, struct series *series, size_t sample, uint64_t bytes);

/* Returns the maximum size of `series`, including the maxima between samples. */
uint64_t get_max_bytes(const struct series *series);

/* ---- Callers (series.c) ---- */

/* A table item. */
struct caller {
    UT_hash_handle hh;
    const struct call_stack *stack;
    struct amount amount;
    struct divergence divergence;
    bool is_estimate;
    size_t exact_length; /* For an estimate: the sum over the callers that share this many frames is exact. */
};

/* How some blocks divide among call stacks, and among regions. Blocks with no stack or region are not included. */
struct callers {
    struct caller *stacks;
    struct named_amount *regions; /* The label of each name is the region. */
};

/* Add the stacks and regions of `members` to `callers`. The amounts of sampled stacks are estimates. */
void add_callers(struct arena *arena, struct callers *callers, struct series_list members, enum measure measure);
void add_callers_at(struct arena *arena, struct callers *callers, struct series_list members, size_t sample);

void add_caller(struct arena *arena, struct callers *callers, const struct caller *addend);
void add_region(struct arena *arena, struct callers *callers, const char *region, struct amount amount);

/* Sorts the stacks and the regions by descending size. */
void sort_callers(struct callers *callers);

/* ---- Profiles (profile.c) ---- */

/* The approximate number of bytes that an allocator uses for a block, in addition to the requested size. */
constexpr uint64_t BLOCK_OVERHEAD = 32;

constexpr uint64_t NO_LIMIT = UINT64_MAX;

struct process_id {
    uint64_t rank, pid;
};

enum sample_trigger {
    AT_TIME,
    AT_STEP,
    AT_EXIT
};

struct sample {
    enum sample_trigger trigger;
    uint64_t step, ms;
    uint64_t elapsed_steps; /* The steps executed by this process. Differs from `step` after a restart. */
    uint64_t resident_bytes;
    uint64_t tracked_bytes; /* An upper bound on the part of `resident_bytes` that tracked blocks explain. */
};

/* The peak resident size of a process. The three components are estimates that sum to `peak_bytes`. */
struct resident_peak {
    uint64_t peak_bytes;
    bool has_components;
    uint64_t blocks_bytes, stowage_bytes, other_bytes;
};

/* The time at which the holders of a space were recorded, and the size of the space at that time. */
struct peak_snapshot {
    uint64_t bytes, step, ms;
};

/* A table item, whose name has only a space. */
struct space {
    UT_hash_handle hh;
    struct name name;
    uint64_t peak_bytes;
    uint64_t limit, capacity; /* The budget and the size of the device. Either may be NO_LIMIT. */
    bool has_live_bytes;
    uint64_t live_bytes; /* According to the last `space` line. */
    struct peak_snapshot snapshot;
    struct series *holders; /* Groups by name. `live` is the amount at the time of `snapshot`. */
};

/* The contents of a `device` line. */
struct device_usage {
    uint64_t capacity_bytes, used_bytes, tracked_bytes;
    bool is_per_process; /* `used_bytes` excludes other processes. */
};

/* A table item, whose name has only a space. */
struct device {
    UT_hash_handle hh;
    struct name name;
    const char *bus_id;
    struct device_usage peak; /* The last line with the highest `used_bytes`. */
    uint64_t first_tracked_bytes;
    struct series used_history, untracked_history;
};

/* An allocation that failed because memory ran out. */
struct allocation_failure {
    struct name name;
    struct process_id process;
    uint64_t size, step, ms;
    uint64_t time_ms; /* Since 1970. */
    bool is_over_limit;
};

/* The last search for orphans in a process. */
struct orphan_search {
    bool has_succeeded;
    const char *failure; /* The reason why the last search failed, or NULL. */
    uint64_t step, unsearched_bytes;
};

/* How a process ended, according to `stowage run`. */
struct termination {
    bool is_recorded; /* The process no longer exists, even if the cause is unknown. */
    bool has_exit_status;
    bool has_oom_kill;                   /* The `oom_kill` counter of the cgroup rose during the run. */
    uint64_t exit_status, signal_number; /* `signal_number` is 0 unless a signal terminated the process. */
};

struct profile {
    struct arena arena;
    struct process_id process;
    const char *command, *host;
    const char *job;   /* The launcher's name for the job, or NULL. */
    uint64_t job_size; /* The number of ranks in the job, or 0 if unknown. */
    uint64_t start_ms; /* Since 1970, or 0 if unknown. */
    uint64_t steps, ms;
    bool is_dump;
    bool has_ended;          /* The process of a recording reached its exit, or a dump is complete. */
    bool has_set_step;       /* The program called stow_set_step(), as it does after a restart. */
    bool is_earlier_segment; /* The profile that was read before this one is the restart of this one. */
    const char *stop_cause;  /* The reason why some activity of the process is missing, or NULL. */
    struct termination termination;

    uint64_t node_limit; /* The memory that the process shares with others on `host`, or 0 if unknown. */
    const char *cgroup;  /* The cgroup that sets `node_limit`, or NULL if the limit is the memory of the node. */
    struct resident_peak resident;
    struct orphan_search search;
    int64_t unlisted_bytes; /* For a dump: the totals of the spaces minus the sizes of the listed blocks. */

    struct sample *samples;
    size_t sample_count;
    struct series *series_by_stack; /* One for each combination of name, stack and region. */
    struct series *series;          /* The groups of `series_by_stack` by name. */
    struct space *spaces;
    struct device *devices;
    struct allocation_failure *failure; /* The last one, or NULL. */
};

/* Fill `profile`, which must be zeroed. Call free_profile() even if they return false. */
bool read_profile(struct profile *profile, FILE *in, struct read_error *error);
bool read_profile_header(struct profile *profile, FILE *in, struct read_error *error);

void free_profile(struct profile *profile);

/* Returns the total size of all series at each sample. The caller frees the array. */
uint64_t *compute_sample_totals(const struct profile *profile);

/* Returns whether blocks of the space called `name` count towards the resident size of the process. */
bool is_host_space(const char *name);

/* ---- JSON Lines (lines.c) ---- */

/* The start of the error message for a file that Stowage did not write. */
#define FOREIGN_FILE_MESSAGE "not a Stowage dump or recording"

/* `line` is valid only during the call. Returning false stops the reading. */
typedef bool line_visitor(const char *type, json_t *line, void *context);

/* Checks the format version, and calls `visit` for each line. Skips blank lines and a truncated last line. */
bool read_lines(FILE *in, line_visitor *visit, void *context, struct read_error *error);

/* If stderr is a terminal, a slow read_lines() shows its progress towards `total_bytes` until stop_progress(). */
void start_progress(uint64_t total_bytes);
void clear_progress(void);
void stop_progress(void);

/* ---- Input files (inputs.c) ---- */

struct input {
    const char *path;         /* "-" is stdin. */
    bool is_same_as_previous; /* The previous input is a recording of the same rank and program. */
};

/* The recordings of one rank and program are adjacent, latest first. Other files keep their given order. */
struct inputs {
    struct arena arena;
    struct input *items;
    size_t count;
    uint64_t start_ms; /* The earliest start time in the headers, or 0 if unknown. */
};

/*
 * Expands `paths`. A directory stands for the recordings under it or, if it has none, for the latest dump of each
 * process. Prints the reason for a failure. Free `inputs->arena` even if this returns false.
 */
bool find_inputs(struct inputs *inputs, char *const paths[], size_t path_count);

typedef void profile_visitor(const struct profile *profile, void *context);

/*
 * Reads one input at a time, calls `visit`, and frees the profile. If `may_warn` is true, warns of recordings of one
 * rank that are not restarts of each other. Prints the reason for a failure.
 */
bool for_each_profile(const struct inputs *inputs, bool may_warn, profile_visitor *visit, void *context);

/* Returns whether `path` is a regular file that begins like a dump or recording. */
bool is_profile_file(const char *path);

struct substring {
    const char *start;
    int length;
};

/* Returns the base name of the first word of `command`. */
struct substring get_program_name(const char *command);

#endif
