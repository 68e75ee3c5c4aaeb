/* Reads the lines of one file into a profile. The manual's reference to the file format describes each line type. */
#include <math.h>

#include "format/format.h"
#include "model/model.h"

constexpr size_t MAX_STRING_LENGTH = 65536;
constexpr size_t MAX_RETENTION_LINKS = 64;

/* A table item for a `series` line. */
struct series_definition {
    UT_hash_handle hh;
    uint64_t id;
    struct series *series;
    uint64_t search_number; /* The search that `series->reachability.orphaned` comes from. */
    bool is_on_host;
};

/* An entry of the form [id, bytes, count] or [id, bytes, count, low, high]. */
struct list_entry {
    const struct series_definition *definition;
    struct amount amount;
    uint64_t low, high;
};

/* A table item: the holders in the last `peak` line of a space. */
struct holder_list {
    UT_hash_handle hh;
    struct space *space;
    struct list_entry *entries;
    size_t count;
};

struct recount {
    const struct series *series;
    struct amount listed, actual;
};

/* Only the first error is kept, so a line's keys can be read without a check after each. */
struct parser {
    struct profile *profile;
    struct arena *arena;
    struct read_error *error;
    json_t *line;
    bool has_failed, has_kind, has_adopted_block;
    struct stack_definitions stacks;
    struct series_definition *definitions;
    struct series *series; /* One for each `series` line, and one for each distinct key of an `allocation` line. */
    struct holder_list *holder_lists;
    struct recount *recounts;
    size_t recount_count;
    uint64_t search_count;   /* The number of successful searches. */
    struct amount host_live; /* At the latest sample. */
};

/* ---- Keys ---- */

static void reject_key(struct parser *parser, const char *key, const char *expected)
{
    if (!parser->has_failed)
        set_read_error(parser->error, "damaged line: \"%s\" must be %s", key, expected);
    parser->has_failed = true;
}

static bool has_key(const struct parser *parser, const char *key)
{
    json_t *value = json_object_get(parser->line, key);
    return value && !json_is_null(value);
}

static bool read_flag(const struct parser *parser, const char *key)
{
    return json_is_true(json_object_get(parser->line, key));
}

/* `key` is used only in the error message. */
static uint64_t convert_integer(struct parser *parser, json_t *value, const char *key)
{
    double real = json_number_value(value);
    if (json_is_number(value) && real >= 0 && real <= (double)MAX_FILE_VALUE && real == floor(real))
        return json_is_integer(value) ? (uint64_t)json_integer_value(value) : (uint64_t)real;
    reject_key(parser, key, "an integer from 0 to 2^60");
    return 0;
}

static uint64_t read_integer(struct parser *parser, const char *key)
{
    return convert_integer(parser, json_object_get(parser->line, key), key);
}

static uint64_t read_optional_integer(struct parser *parser, const char *key, uint64_t default_value)
{
    return has_key(parser, key) ? read_integer(parser, key) : default_value;
}

static struct amount read_amount(struct parser *parser, const char *bytes_key, const char *count_key)
{
    uint64_t bytes = read_integer(parser, bytes_key);
    return (struct amount){bytes, read_integer(parser, count_key)};
}

/* Returns an interned string. */
static const char *read_string(struct parser *parser, const char *key)
{
    json_t *value = json_object_get(parser->line, key);
    const char *string = json_string_value(value);
    if (!string || json_string_length(value) != strnlen(string, MAX_STRING_LENGTH)) {
        reject_key(parser, key, "a string, no longer than 64 KiB and with no NUL");
        string = "";
    }
    return intern_string(parser->arena, string);
}

static const char *read_optional_string(struct parser *parser, const char *key, const char *default_value)
{
    return has_key(parser, key) ? read_string(parser, key) : intern_string(parser->arena, default_value);
}

/* Accepts a value of any type and length. Returns "" unless the value is a string. */
static const char *read_unchecked_string(struct parser *parser, const char *key)
{
    const char *string = json_string_value(json_object_get(parser->line, key));
    return intern_string(parser->arena, string ? string : "");
}

/* Returns NULL if the line has no stack. Files that predate call stacks may use `stack` for a value of another type. */
static const struct captured_stack *read_stack_reference(struct parser *parser)
{
    if (!json_is_integer(json_object_get(parser->line, "stack")))
        return NULL;
    const struct captured_stack *stack = find_stack(&parser->stacks, read_integer(parser, "stack"));
    if (!stack)
        reject_key(parser, "stack", "one that an earlier line defines");
    return stack && stack->calls->length > 0 ? stack : NULL;
}

static struct series_key read_series_key(struct parser *parser)
{
    struct series_key key = {.stack = read_stack_reference(parser)};
    struct name *name = &key.name;
    name->space = read_string(parser, "space");
    name->label = read_optional_string(parser, "label", NULL);
    name->site = read_optional_string(parser, "site", NULL);
    name->is_kept = read_flag(parser, "kept");
    name->is_suppressed = read_flag(parser, "suppressed");
    if (has_key(parser, "origin") && strcmp(read_string(parser, "origin"), "runtime") == 0)
        name->label = name->site = name->library = read_optional_string(parser, "library", "runtime");

    const char *region = read_unchecked_string(parser, "region");
    key.region = region[0] ? region : NULL;
    if (!key.stack)
        return key;
    const json_t *site_frame = json_object_get(parser->line, "site_frame");
    if (json_is_integer(site_frame) && !name->library)
        set_site_frame(&parser->stacks, read_integer(parser, "stack"), name->site,
                       (size_t)json_integer_value(site_frame));
    key.name = move_site_past_wrappers(key.name, key.stack->calls);
    return key;
}

static struct series_definition *find_definition(const struct parser *parser, uint64_t id)
{
    return FIND_BY_KEY(parser->definitions, id);
}

/* Reads element `index` of the list under `key`. Returns false after the last element, or on error. */
static bool read_list_entry(struct parser *parser, const char *key, size_t index, struct list_entry *entry)
{
    json_t *list = json_object_get(parser->line, key), *item = json_array_get(list, index);
    if (!json_is_array(list) || (item && json_array_size(item) < 3))
        reject_key(parser, key, "a list of [id, bytes, count]");
    if (!item || parser->has_failed)
        return false;
    entry->definition = find_definition(parser, convert_integer(parser, json_array_get(item, 0), key));
    entry->amount.bytes = entry->low = entry->high = convert_integer(parser, json_array_get(item, 1), key);
    entry->amount.count = convert_integer(parser, json_array_get(item, 2), key);
    if (json_array_size(item) >= 5) {
        entry->low = min_u64(entry->low, convert_integer(parser, json_array_get(item, 3), key));
        entry->high = max_u64(entry->high, convert_integer(parser, json_array_get(item, 4), key));
    }
    if (!entry->definition)
        reject_key(parser, key, "a list of series that earlier lines define");
    return !parser->has_failed;
}

/* ---- Lines about the process ---- */

static void read_header_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    parser->has_kind = has_key(parser, "kind");
    profile->is_dump = strcmp(read_optional_string(parser, "kind", ""), "dump") == 0;
    profile->command = read_unchecked_string(parser, "command");
    profile->host = read_optional_string(parser, "host", "");
    profile->process.rank = read_optional_integer(parser, "rank", 0);
    profile->process.pid = read_optional_integer(parser, "pid", 0);
    profile->start_ms = read_optional_integer(parser, "time", 0) * 1000;
    profile->start_ms += read_optional_integer(parser, "time_ms", 0);
    profile->job_size = read_optional_integer(parser, "ranks", 0);
    if (profile->job_size > MAX_JOB_SIZE)
        reject_key(parser, "ranks", "no more than 4194304");
}

static void read_job_line(struct parser *parser)
{
    if (!parser->profile->job)
        parser->profile->job = read_string(parser, "name");
}

static void read_node_line(struct parser *parser)
{
    parser->profile->node_limit = read_integer(parser, "limit");
    parser->profile->cgroup = read_optional_string(parser, "cgroup", NULL);
}

static void read_resident_line(struct parser *parser)
{
    struct resident_peak *resident = &parser->profile->resident;
    resident->peak_bytes = read_integer(parser, "peak_bytes");
    resident->blocks_bytes = min_u64(read_integer(parser, "blocks_bytes"), resident->peak_bytes);
    resident->stowage_bytes =
        min_u64(read_integer(parser, "stowage_bytes"), resident->peak_bytes - resident->blocks_bytes);
    resident->has_components = true;
}

static void read_refusal_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    if (!profile->failure)
        profile->failure = allocate_in_arena(parser->arena, 1, sizeof *profile->failure);
    struct allocation_failure *failure = profile->failure;
    failure->name = read_series_key(parser).name;
    failure->process = profile->process;
    failure->size = read_integer(parser, "size");
    failure->step = read_integer(parser, "step");
    failure->ms = read_optional_integer(parser, "ms", profile->ms);
    failure->time_ms = profile->start_ms + failure->ms;
    failure->is_over_limit = has_key(parser, "limited");
}

static void read_end_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    profile->has_ended = true;
    profile->steps = max_u64(profile->steps, read_optional_integer(parser, "step", 0));
    profile->ms = max_u64(profile->ms, read_optional_integer(parser, "ms", 0));
}

static void read_termination_line(struct parser *parser)
{
    parser->profile->termination = (struct termination){.is_recorded = true,
                                                        .has_exit_status = has_key(parser, "exit_status"),
                                                        .has_oom_kill = read_flag(parser, "oom_kill"),
                                                        .exit_status = read_optional_integer(parser, "exit_status", 0),
                                                        .signal_number = read_optional_integer(parser, "signal", 0)};
}

static void read_stop_line(struct parser *parser)
{
    if (!parser->profile->stop_cause)
        parser->profile->stop_cause = read_optional_string(parser, "cause", "no cause is given");
}

/* ---- Lines about blocks ---- */

static void read_frame_line(struct parser *parser)
{
    define_frame(&parser->stacks, parser->line);
}

static void read_stack_line(struct parser *parser)
{
    define_stack(&parser->stacks, parser->line);
}

static void read_series_line(struct parser *parser)
{
    uint64_t id = read_integer(parser, "id");
    if (find_definition(parser, id)) {
        reject_key(parser, "id", "one that no earlier series has");
        return;
    }
    struct series_key key = read_series_key(parser);
    key.line_id = id + 1;
    struct series_definition *definition = GET_BY_KEY(parser->arena, parser->definitions, id);
    definition->series = GET_BY_KEY(parser->arena, parser->series, key);
    definition->is_on_host = is_host_space(key.name.space);
}

static void read_allocation_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    struct series_key key = read_series_key(parser);
    struct series *series = GET_BY_KEY(parser->arena, parser->series, key);
    const char *region = read_optional_string(parser, "region", "");
    uint64_t step = read_optional_integer(parser, "step", 0);
    struct amount block = {read_integer(parser, "size"), 1};
    add_provenance(&series->provenance, &(struct provenance){region, step, step});
    add_amount(&series->live, block);
    if (read_flag(parser, "orphan")) {
        add_amount(&series->reachability.orphaned, block);
        profile->search.has_succeeded = true;
    }
    parser->has_adopted_block |= read_flag(parser, "adopted");
    profile->steps = max_u64(profile->steps, step);
    profile->is_dump = true;
}

static void read_recount_line(struct parser *parser)
{
    const struct series_definition *definition = find_definition(parser, read_integer(parser, "id"));
    struct recount recount = {.series = definition ? definition->series : NULL};
    recount.listed = read_amount(parser, "listed_bytes", "listed_count");
    recount.actual = read_amount(parser, "bytes", "count");
    if (definition)
        APPEND_IN(parser->arena, parser->recounts, parser->recount_count, recount);
}

static void add_point(struct parser *parser, const struct list_entry *entry)
{
    struct series *series = entry->definition->series;
    size_t sample = parser->profile->sample_count;
    uint64_t previous = series->live.bytes;
    if (entry->definition->is_on_host) {
        parser->host_live = subtract_amount(parser->host_live, series->live);
        add_amount(&parser->host_live, entry->amount);
    }
    /* One sample may list a series more than once. */
    if (series->point_count == 0 || series->points[series->point_count - 1].sample != sample)
        APPEND_IN(parser->arena, series->points, series->point_count,
                  ((struct point){sample, .low = previous, .high = previous}));
    struct point *point = &series->points[series->point_count - 1];
    *point = (struct point){sample, entry->amount.bytes, entry->amount.count, point->low + entry->low - previous,
                            point->high + entry->high - previous};
    series->live = entry->amount;
}

static void read_sample_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    const char *trigger = read_string(parser, "at");
    struct sample sample = {.trigger = strcmp(trigger, "step") == 0   ? AT_STEP
                                       : strcmp(trigger, "exit") == 0 ? AT_EXIT
                                                                      : AT_TIME};
    sample.step = read_integer(parser, "step");
    sample.ms = read_integer(parser, "ms");
    sample.resident_bytes = read_optional_integer(parser, "resident_bytes", 0);
    sample.elapsed_steps = min_u64(read_optional_integer(parser, "elapsed", sample.step), sample.step);
    profile->has_set_step |= has_key(parser, "elapsed");
    if (profile->sample_count > 0) {
        const struct sample *previous = &profile->samples[profile->sample_count - 1];
        sample.elapsed_steps = max_u64(sample.elapsed_steps, previous->elapsed_steps);
        if (sample.step < previous->step || sample.ms < previous->ms)
            reject_key(parser, sample.ms < previous->ms ? "ms" : "step", "no less than the last sample's");
    }
    struct list_entry entry;
    for (size_t i = 0; read_list_entry(parser, "live", i, &entry); i++)
        add_point(parser, &entry);
    sample.tracked_bytes = max_u64(read_optional_integer(parser, "reserved_bytes", 0),
                                   parser->host_live.bytes + BLOCK_OVERHEAD * parser->host_live.count);
    APPEND_IN(parser->arena, profile->samples, profile->sample_count, sample);
    profile->steps = max_u64(profile->steps, sample.step + (sample.trigger == AT_STEP));
    profile->ms = max_u64(profile->ms, sample.ms);
}

static void read_churn_line(struct parser *parser)
{
    struct list_entry entry;
    for (size_t i = 0; read_list_entry(parser, "allocated", i, &entry); i++)
        entry.definition->series->allocated = entry.amount;
}

/* ---- Lines about spaces ---- */

static struct space *get_space(struct profile *profile, const char *name)
{
    struct space *space = FIND_BY_NAME(profile->spaces, {.space = name});
    if (!space) {
        space = GET_BY_NAME(&profile->arena, profile->spaces, (struct name){.space = name});
        space->limit = space->capacity = NO_LIMIT;
    }
    return space;
}

static void read_space_line(struct parser *parser)
{
    struct space *space = get_space(parser->profile, read_string(parser, "space"));
    space->peak_bytes = max_u64(space->peak_bytes, read_integer(parser, "peak_bytes"));
    space->has_live_bytes = has_key(parser, "bytes");
    space->live_bytes = read_optional_integer(parser, "bytes", 0);
    space->limit = read_optional_integer(parser, "limit", NO_LIMIT);
    space->capacity = read_optional_integer(parser, "capacity_bytes", NO_LIMIT);
}

static void read_device_line(struct parser *parser)
{
    struct profile *profile = parser->profile;
    struct name name = {.space = read_string(parser, "space")};
    struct device *device = GET_BY_NAME(&profile->arena, profile->devices, name);
    struct device_usage usage = {read_integer(parser, "capacity_bytes"), read_integer(parser, "used_bytes"),
                                 read_integer(parser, "tracked_bytes"),
                                 strcmp(read_string(parser, "used_scope"), "process") == 0};
    device->first_tracked_bytes = device->bus_id ? device->first_tracked_bytes : usage.tracked_bytes;
    device->bus_id = read_optional_string(parser, "bus_id", "");
    device->peak = usage.used_bytes >= device->peak.used_bytes ? usage : device->peak;
    size_t sample = max_u64(profile->sample_count, 1) - 1;
    append_point(parser->arena, &device->used_history, sample, usage.used_bytes);
    append_point(parser->arena, &device->untracked_history, sample,
                 usage.used_bytes - min_u64(usage.tracked_bytes, usage.used_bytes));
}

static void read_peak_line(struct parser *parser)
{
    struct space *space = get_space(parser->profile, read_string(parser, "space"));
    space->snapshot.bytes = read_integer(parser, "bytes");
    space->snapshot.step = read_integer(parser, "step");
    space->snapshot.ms = read_integer(parser, "ms");
    space->peak_bytes = max_u64(space->peak_bytes, space->snapshot.bytes);
    struct holder_list *holders = GET_BY_KEY(parser->arena, parser->holder_lists, space);
    holders->count = 0;
    struct list_entry entry;
    for (size_t i = 0; read_list_entry(parser, "holders", i, &entry); i++)
        APPEND_IN(parser->arena, holders->entries, holders->count, entry);
}

/* ---- Lines about searches for orphans ---- */

/* A failed search leaves the results of an earlier search in place. */
static void read_search_line(struct parser *parser)
{
    struct orphan_search *search = &parser->profile->search;
    search->failure = read_optional_string(parser, "failure", NULL);
    search->has_succeeded = !search->failure;
    if (search->failure)
        return;
    search->step = read_integer(parser, "step");
    search->unsearched_bytes = read_optional_integer(parser, "unsearched_bytes", 0);
    parser->search_count++;
}

static struct series_definition *read_series_reference(struct parser *parser)
{
    struct series_definition *definition = find_definition(parser, read_integer(parser, "id"));
    if (!definition)
        reject_key(parser, "id", "a series that an earlier line defines");
    return definition;
}

static void read_orphans_line(struct parser *parser)
{
    struct series_definition *definition = read_series_reference(parser);
    if (!definition)
        return;
    /* One search lists a series once for each thread that allocated its orphans. */
    struct amount *orphaned = &definition->series->reachability.orphaned;
    if (definition->search_number != parser->search_count)
        *orphaned = (struct amount){};
    add_amount(orphaned, read_amount(parser, "bytes", "count"));
    definition->search_number = parser->search_count;
}

/* The path remains after later searches, so that it can explain a cache that grew and was freed before the exit. */
static void read_held_line(struct parser *parser)
{
    const struct series_definition *definition = read_series_reference(parser);
    json_t *link_ids = json_object_get(parser->line, "through");
    if (json_array_size(link_ids) > MAX_RETENTION_LINKS)
        reject_key(parser, "through", "a list of no more than 64 series");
    if (!definition || parser->has_failed)
        return;
    struct retention_path *path = allocate_zeroed(1, sizeof *path + (MAX_RETENTION_LINKS + 2) * sizeof(char *));
    path->names[path->length++] = intern_string(&shared_arena, read_string(parser, "root"));
    if (read_flag(parser, "gap"))
        path->names[path->length++] = PATH_ELLIPSIS;
    for (size_t i = 0; i < json_array_size(link_ids); i++) {
        const struct series_definition *link =
            find_definition(parser, convert_integer(parser, json_array_get(link_ids, i), "through"));
        if (link)
            path->names[path->length++] = intern_string(&shared_arena, get_label(&link->series->name));
        else
            reject_key(parser, "through", "a list of series that earlier lines define");
    }
    struct reachability *reachability = &definition->series->reachability;
    reachability->held_by = intern_bytes(&shared_arena, path, sizeof *path + path->length * sizeof(char *));
    reachability->held_bytes = read_optional_integer(parser, "bytes", 0);
    free(path);
}

/* Ignores unknown line types, as the format requires. */
static bool read_line(const char *type, json_t *line, void *context)
{
    static const struct {
        const char *type;
        void (*read)(struct parser *parser);
    } line_readers[] = {
        {"sample", read_sample_line},   {"allocation", read_allocation_line},
        {"series", read_series_line},   {"frame", read_frame_line},
        {"stack", read_stack_line},     {"churn", read_churn_line},
        {"space", read_space_line},     {"peak", read_peak_line},
        {"search", read_search_line},   {"orphans", read_orphans_line},
        {"held", read_held_line},       {"recount", read_recount_line},
        {"stowage", read_header_line},  {"job", read_job_line},
        {"node", read_node_line},       {"resident", read_resident_line},
        {"refusal", read_refusal_line}, {"stop", read_stop_line},
        {"end", read_end_line},         {"termination", read_termination_line},
        {"device", read_device_line},
    };
    struct parser *parser = context;
    parser->line = line;
    for (size_t i = 0; i < sizeof line_readers / sizeof *line_readers; i++) {
        if (strcmp(type, line_readers[i].type) == 0) {
            line_readers[i].read(parser);
            break;
        }
    }
    return !parser->has_failed;
}

/* ---- After the last line ---- */

/* Keeps only the orphans of the last successful search, limited to what is still live. */
static void discard_stale_orphans(const struct parser *parser)
{
    FOR_EACH (const struct series_definition, definition, parser->definitions) {
        struct series *series = definition->series;
        struct amount *orphaned = &series->reachability.orphaned;
        if (definition->search_number != parser->search_count)
            *orphaned = (struct amount){};
        *orphaned = subtract_amount(series->live, subtract_amount(series->live, *orphaned));
    }
}

static bool get_stack_key(const struct series *series, struct series_key *key)
{
    *key = series->key;
    key->line_id = 0;
    return true;
}

static struct series *find_stack_group(const struct profile *profile, const struct series *series)
{
    struct series_key key;
    get_stack_key(series, &key);
    return FIND_BY_KEY(profile->series_by_stack, key);
}

static void apply_recount(struct series *group, const struct recount *recount)
{
    group->live = subtract_amount(group->live, recount->listed);
    add_amount(&group->live, recount->actual);
}

/* Kept and suppressed blocks contribute to a peak like any others. */
static bool get_holder_key(const struct series *series, struct series_key *key)
{
    key->name = series->name;
    key->name.is_kept = key->name.is_suppressed = false;
    return true;
}

static struct series *group_holders(struct profile *profile, const struct holder_list *list)
{
    struct series *holders = NULL;
    for (size_t i = 0; i < list->count; i++) {
        const struct series *series = list->entries[i].definition->series;
        struct series *holder = GET_BY_KEY(&profile->arena, holders, series->key);
        add_amount(&holder->live, list->entries[i].amount);
        holder->divergence = find_stack_group(profile, series)->divergence;
    }
    return group_by(&profile->arena, holders, get_holder_key);
}

static void group_series(const struct parser *parser)
{
    struct profile *profile = parser->profile;
    profile->series_by_stack = group_by(parser->arena, parser->series, get_stack_key);
    sum_points(parser->arena, profile->series_by_stack, profile->sample_count);
    profile->series = group_by_name(parser->arena, profile->series_by_stack, profile->sample_count);
    for (size_t i = 0; i < parser->recount_count; i++) {
        const struct recount *recount = &parser->recounts[i];
        apply_recount(find_stack_group(profile, recount->series), recount);
        apply_recount(find_group(profile->series, recount->series->name), recount);
    }
    FOR_EACH (const struct holder_list, list, parser->holder_lists)
        list->space->holders = group_holders(profile, list);
}

static bool get_space_key(const struct series *series, struct series_key *key)
{
    key->name.space = series->name.space;
    return true;
}

/*
 * A truncated file may lack the peak of a space. A recorded peak is never raised, because the sum of the series counts
 * an adopted block inside another block twice.
 */
static void infer_missing_peaks(struct profile *profile)
{
    FOR_EACH (const struct series, total, group_by(&profile->arena, profile->series, get_space_key)) {
        struct space *space = get_space(profile, total->name.space);
        if (space->peak_bytes == 0)
            space->peak_bytes = total->live.bytes;
    }
}

/* The total of a space includes its child spaces, and excludes adopted blocks that lie inside other blocks. */
static int64_t compute_unlisted_bytes(const struct profile *profile, bool has_adopted_block)
{
    uint64_t total = 0, listed = 0;
    FOR_EACH (const struct space, space, profile->spaces) {
        if (!space->has_live_bytes)
            return 0;
        if (!strchr(space->name.space, '/'))
            total = add_saturating(total, space->live_bytes);
    }
    FOR_EACH (const struct series, series, profile->series)
        listed = add_saturating(listed, series->live.bytes);
    return has_adopted_block && listed > total ? 0 : (int64_t)(total - listed);
}

/* Samples may be later than the last `resident` line, and that line is optional. */
static void complete_resident_peak(struct profile *profile)
{
    struct resident_peak *resident = &profile->resident;
    for (size_t i = 0; i < profile->sample_count; i++)
        resident->peak_bytes = max_u64(resident->peak_bytes, profile->samples[i].resident_bytes);
    resident->other_bytes = resident->peak_bytes - resident->blocks_bytes - resident->stowage_bytes;
}

bool read_profile(struct profile *profile, FILE *in, struct read_error *error)
{
    struct parser parser = {profile, &profile->arena, error, .stacks.arena = &profile->arena};
    if (!read_lines(in, read_line, &parser, error))
        return false;
    /* A dump that a script wrote may have no `kind`, and then needs no `end` line. */
    profile->has_ended |= profile->is_dump && !parser.has_kind && !error->is_truncated;
    discard_stale_orphans(&parser);
    group_series(&parser);
    infer_missing_peaks(profile);
    if (profile->is_dump && profile->has_ended)
        profile->unlisted_bytes = compute_unlisted_bytes(profile, parser.has_adopted_block);
    complete_resident_peak(profile);
    return true;
}

static bool read_line_and_stop(const char *type, json_t *line, void *context)
{
    read_line(type, line, context);
    return false;
}

bool read_profile_header(struct profile *profile, FILE *in, struct read_error *error)
{
    struct parser parser = {profile, &profile->arena, .error = error};
    read_lines(in, read_line_and_stop, &parser, error);
    return profile->command && !parser.has_failed;
}

void free_profile(struct profile *profile)
{
    free_arena(&profile->arena);
    *profile = (struct profile){};
}

uint64_t *compute_sample_totals(const struct profile *profile)
{
    uint64_t *totals = allocate_zeroed(profile->sample_count, sizeof *totals);
    FOR_EACH (const struct series, series, profile->series)
        for (size_t i = 0; i < series->point_count; i++)
            totals[series->points[i].sample] += series->points[i].bytes - (i > 0 ? series->points[i - 1].bytes : 0);
    for (size_t i = 1; i < profile->sample_count; i++)
        totals[i] += totals[i - 1];
    return totals;
}

bool is_host_space(const char *name)
{
    static const char *const host_roots[] = {"host", "malloc", "mmap"};
    size_t root_length = strcspn(name, "/");
    for (size_t i = 0; i < sizeof host_roots / sizeof *host_roots; i++)
        if (strlen(host_roots[i]) == root_length && strncmp(name, host_roots[i], root_length) == 0)
            return true;
    const char *pinned = strstr(name, "-pinned");
    return pinned && pinned < name + root_length;
}
