/* Writes the lines of a recording, and remembers what the file already contains. */
#include "recorder/recorder.h"

#include <errno.h>

constexpr unsigned RECORDING_WRITE_TIMEOUT_MS = 3000;

/* A `peak` line can be long, so before exit it is rewritten only when the peak has risen by 1/256. */
constexpr uint64_t PEAK_RISE_DIVISOR = 256;

struct recorded_series {
    const struct series *series;
    uint64_t allocated_bytes, allocated_count;
    bool has_new_churn; /* The totals have changed since the last `churn` line. */
};

struct peak_holder {
    uint64_t id, bytes, count;
};

struct recorded_space {
    const stow_space *space;
    stow_usage written;
    uint64_t peak_bytes, step, ms; /* The values when `holders` was captured. */
    uint64_t written_peak_bytes;
    /* During a capture, the space's usage according to its counter and according to its series. Otherwise 0. */
    uint64_t counter_bytes, series_bytes;
    struct array holders; /* Not only the largest, because many small series may resolve to the same name. */
};

struct recorded_allocation_failure {
    const stow_space *space, *limited;
    uint64_t size, step, ms;
    char label[LABEL_CAPACITY];
    const struct site *site;
    bool written;
};

static struct output_file *output;
static struct sample_history history;
static struct array all_series, all_spaces; /* Indexed by series id and by space index. */
static size_t defined_count;                /* The number of series that have a `series` line. */
static size_t symbolized_count;             /* The number of series that are ready to be defined. */
static bool has_stop_line;
static struct defined_stacks defined_stacks;
static uint64_t definitions_size;
static uint64_t totals_size; /* The size of the totals after the last downsampling, which cannot shrink. */
static struct recorded_allocation_failure last_failure;

/* Like get_or_extend_array(), but a failure also stops the recording. */
static void *get_or_add_item(struct array *array, size_t index, size_t size)
{
    void *item = get_or_extend_array(array, index, size);
    if (!item)
        output->error = ENOMEM;
    return item;
}

static void write_preamble(void)
{
    write_header_line(output, "recording");
    if (get_settings()->job) {
        write_json_string(output, "{\"type\":\"job\",\"name\":", get_settings()->job);
        write_output(output, "}\n");
    }
    write_node_line(output);
}

bool open_recording(const char *pattern)
{
    if (!(output = allocate_metadata(sizeof *output))) {
        print_warning("not recording to %s: out of memory", pattern);
        return false;
    }
    output->file.is_recording = true;
    if (open_output(output, pattern))
        write_preamble();
    output->write_timeout_ms = RECORDING_WRITE_TIMEOUT_MS;
    if (publish_output(output))
        return true;
    print_warning("not recording to %s: %s", output->file.path, describe_output_error(output));
    close_atomic_file(&output->file);
    return false;
}

void close_recording(void)
{
    if (!flush_output(output)) {
        mark_output_stopped(output);
        print_warning("stopped recording to %s: %s", output->file.path, describe_output_error(output));
    }
    close_atomic_file(&output->file);
    /* A thread that released the lock to symbolize may still write, which would otherwise reopen the file. */
    output->error = EBADF;
}

struct output_file *get_recording_output(void)
{
    return output;
}

static void update_recorded_series(const struct series *series)
{
    if (unlikely(series->id >= all_series.count) &&
        !(reserve_series_state(&history, series->id) &&
          get_or_add_item(&all_series, series->id, sizeof(struct recorded_series)))) {
        output->error = ENOMEM;
        return;
    }
    struct recorded_series *recorded = (struct recorded_series *)all_series.items + series->id;
    *recorded = (struct recorded_series){series, series->totals.allocated_bytes, series->totals.allocated_count,
                                         recorded->has_new_churn ||
                                             recorded->allocated_count != series->totals.allocated_count};
    set_series_usage(&history, series->id, series->totals.bytes, series->totals.count);
}

/* Under `stowage run`, the command symbolizes the recording, outside the process. */
static struct resolver get_recording_resolver(void)
{
    return get_resolver(is_under_run_command());
}

static void define_new_series(void)
{
    const struct recorded_series *recorded = all_series.items;
    struct resolver resolver = get_recording_resolver();
    uint64_t before = get_output_size(output);
    for (; !output->error && defined_count < symbolized_count; defined_count++) {
        const struct series_key *key = &recorded[defined_count].series->key;
        write_stack_definition(output, &defined_stacks, key->site, &resolver);
        write_json_number(output, "{\"type\":\"series\",\"id\":", defined_count);
        write_name_keys(output, key, &resolver);
        write_output(output, "}\n");
    }
    definitions_size += get_output_size(output) - before;
}

size_t poll_recording(const struct sample_time *time)
{
    size_t group_count = poll_series(update_recorded_series);
    finish_observation(&history, time);
    if (!is_intercepting_without_command())
        symbolized_count = all_series.count;
    define_new_series();
    return group_count + history.active_count / 4;
}

const struct series *get_next_unsymbolized_series(const struct series *previous)
{
    symbolized_count += previous && previous->id == symbolized_count;
    const struct recorded_series *recorded = all_series.items;
    return !output->error && symbolized_count < all_series.count ? recorded[symbolized_count].series : NULL;
}

void define_all_series(void)
{
    symbolized_count = all_series.count;
    define_new_series();
}

void write_recording_sample(const struct sample_time *time)
{
    write_sample_line(&history, time, output);
}

static void write_series_triple(bool first, uint64_t id, uint64_t bytes, uint64_t count)
{
    write_json_number(output, first ? "[" : ",[", id);
    write_json_number(output, ",", bytes);
    write_json_number(output, ",", count);
    write_output(output, "]");
}

static void write_peak_line(struct recorded_space *recorded)
{
    const struct peak_holder *holders = recorded->holders.items;
    write_json_string(output, "{\"type\":\"peak\",\"space\":", recorded->space->name);
    write_json_number(output, ",\"bytes\":", recorded->peak_bytes);
    write_json_number(output, ",\"step\":", recorded->step);
    write_json_number(output, ",\"ms\":", recorded->ms);
    write_output(output, ",\"holders\":[");
    for (size_t i = 0; i < recorded->holders.count; i++)
        write_series_triple(i == 0, holders[i].id, holders[i].bytes, holders[i].count);
    write_output(output, "]}\n");
    recorded->written_peak_bytes = recorded->peak_bytes;
}

static struct recorded_space *get_recorded_space(const stow_space *space)
{
    struct recorded_space *recorded = get_or_add_item(&all_spaces, space->index, sizeof *recorded);
    if (recorded)
        recorded->space = space;
    return recorded;
}

static void add_series_bytes(struct recorded_space *recorded, size_t id)
{
    recorded->series_bytes += get_series_state(&history, id)->bytes;
}

static void add_peak_holder(struct recorded_space *recorded, size_t id)
{
    struct peak_holder *holder = get_or_add_item(&recorded->holders, recorded->holders.count, sizeof *holder);
    if (holder)
        *holder =
            (struct peak_holder){id, get_series_state(&history, id)->bytes, get_series_state(&history, id)->count};
}

/* Calls `visit` for each non-empty series, once for each space being captured that is its space or an ancestor. */
static void for_each_peak_holder(void (*visit)(struct recorded_space *recorded, size_t id))
{
    const struct recorded_series *series = all_series.items;
    struct recorded_space *recorded = all_spaces.items;
    for (size_t id = 0; id < all_series.count; id++)
        for (const stow_space *space = get_series_state(&history, id)->bytes ? series[id].series->key.space : NULL;
             space; space = space->parent)
            if (space->index < all_spaces.count && recorded[space->index].counter_bytes > 0)
                visit(&recorded[space->index], id);
}

/* Selects `space` for capture, and returns true, if its usage exceeds its last peak by over `margin` / 1024. */
static bool begin_peak_capture(const stow_space *space, unsigned margin)
{
    stow_usage usage;
    stow_space_usage(space, &usage);
    track_host_space_usage(space);
    struct recorded_space *recorded = get_recorded_space(space);
    if (output->error || usage.live_bytes <= recorded->peak_bytes + recorded->peak_bytes / 1024 * margin)
        return false;
    recorded->counter_bytes = usage.live_bytes;
    return true;
}

/* Uses the smaller total, because a block allocated since the poll has no holder yet. The next poll includes it. */
static void update_space_peak(struct recorded_space *recorded, const struct sample_time *time)
{
    uint64_t bytes = min_size(recorded->series_bytes, recorded->counter_bytes);
    if (bytes <= recorded->peak_bytes) {
        recorded->counter_bytes = 0;
        return;
    }
    recorded->peak_bytes = bytes;
    recorded->step = time->step;
    recorded->ms = time->ms;
    recorded->holders.count = 0;
}

/* All spaces share two passes over the series, so the cost is the sum of the two counts and not their product. */
size_t capture_peak_holders(const stow_space *only_space, const struct sample_time *time, unsigned margin)
{
    bool has_new_peak = only_space && begin_peak_capture(only_space, margin);
    for (const stow_space *space = NULL; !only_space && (space = get_next_space(space));)
        has_new_peak |= begin_peak_capture(space, margin);
    size_t first = only_space ? only_space->index : 0, end = only_space ? first + 1 : all_spaces.count;
    if (!has_new_peak || output->error)
        return end - first;
    struct recorded_space *recorded = all_spaces.items;
    for_each_peak_holder(add_series_bytes);
    for (size_t i = first; i < end; i++)
        update_space_peak(&recorded[i], time);
    for_each_peak_holder(add_peak_holder);
    for (size_t i = first; i < end; i++)
        recorded[i].counter_bytes = recorded[i].series_bytes = 0;
    return end - first + all_series.count;
}

static void write_churn_line(bool include_unchanged)
{
    struct recorded_series *recorded = all_series.items;
    bool first = true;
    for (size_t id = 0; id < all_series.count; id++) {
        if (!include_unchanged && !recorded[id].has_new_churn)
            continue;
        write_output(output, first ? "{\"type\":\"churn\",\"allocated\":[" : "");
        write_series_triple(first, id, recorded[id].allocated_bytes, recorded[id].allocated_count);
        recorded[id].has_new_churn = first = false;
    }
    write_output(output, first ? "" : "]}\n");
}

static void write_space_lines(bool include_unchanged)
{
    for (const stow_space *space = NULL; (space = get_next_space(space));) {
        stow_usage usage;
        stow_space_usage(space, &usage);
        struct recorded_space *recorded = get_recorded_space(space);
        if (!recorded)
            continue;
        if (include_unchanged || memcmp(&recorded->written, &usage, sizeof usage) != 0)
            write_space_line(output, space, &usage);
        recorded->written = usage;
        uint64_t before = include_unchanged ? 0 : recorded->written_peak_bytes;
        if (recorded->peak_bytes > before + before / PEAK_RISE_DIVISOR)
            write_peak_line(recorded);
    }
    write_resident_line(output, include_unchanged);
}

static void write_allocation_failure_line(void)
{
    struct resolver resolver = get_recording_resolver();
    write_json_number(output, "{\"type\":\"refusal\",\"size\":", min_size(last_failure.size, MAX_FILE_VALUE));
    write_name_keys(
        output,
        &(struct series_key){.space = last_failure.space, .label = last_failure.label, .site = last_failure.site},
        &resolver);
    write_json_number(output, ",\"step\":", last_failure.step);
    write_json_number(output, ",\"ms\":", last_failure.ms);
    if (last_failure.limited)
        write_json_string(output, ",\"limited\":", last_failure.limited->name);
    write_output(output, "}\n");
    last_failure.written = true;
}

static void write_stop_line_once(void)
{
    const char *cause = has_stop_line ? nullptr : get_coverage_gap();
    if (!cause)
        return;
    write_json_string(output, "{\"type\":\"stop\",\"cause\":", cause);
    write_output(output, "}\n");
    has_stop_line = true;
}

void write_recording_totals(void)
{
    write_stop_line_once();
    write_space_lines(false);
    write_churn_line(false);
    if (last_failure.space && !last_failure.written)
        write_allocation_failure_line();
}

void write_spaces_with_new_peaks(void)
{
    for (const stow_space *space = NULL; (space = get_next_space(space));) {
        stow_usage usage;
        stow_space_usage(space, &usage);
        struct recorded_space *recorded = get_recorded_space(space);
        if (!recorded)
            continue;
        size_t before = recorded->written.peak_bytes;
        if (usage.peak_bytes > before + before / PEAK_RISE_DIVISOR) {
            write_space_line(output, space, &usage);
            recorded->written = usage;
        }
    }
}

void record_allocation_failure(const struct event *event, const struct site *site, uint64_t step, uint64_t ms)
{
    last_failure = (struct recorded_allocation_failure){.space = event->space,
                                                        .limited = event->limited_space,
                                                        .size = event->size,
                                                        .step = step,
                                                        .ms = ms,
                                                        .site = site};
    (void)snprintf(last_failure.label, sizeof last_failure.label, "%s", event->label);
}

void write_recording_end(const struct sample_time *time)
{
    struct recorded_space *recorded = all_spaces.items;
    for (size_t i = 0; i < all_spaces.count; i++)
        if (recorded[i].peak_bytes > recorded[i].written_peak_bytes)
            write_peak_line(&recorded[i]);
    write_json_number(output, "{\"type\":\"end\",\"step\":", time->step);
    write_json_number(output, ",\"ms\":", time->ms);
    write_output(output, "}\n");
}

bool has_recording_backlog(void)
{
    if (likely(!output->is_stream) || output->length < OUTPUT_BUFFER_SIZE / 4)
        return false;
    flush_output_nonblocking(output);
    return output->length >= OUTPUT_BUFFER_SIZE / 4;
}

uint64_t get_history_size(void)
{
    return output->is_stream ? 0 : get_output_size(output) - definitions_size - totals_size;
}

void downsample_recording(uint64_t steps, uint64_t ms)
{
    struct output_file *original = output, *replacement = allocate_metadata(sizeof *replacement);
    if (!replacement) {
        output->error = ENOMEM;
        return;
    }
    replacement->file.fd = -1;
    if (flush_output(original) && open_replacement_output(replacement, original)) {
        downsample_history(original, replacement, steps, ms);
        output = replacement;
        uint64_t downsampled_size = get_output_size(replacement);
        write_space_lines(true);
        write_churn_line(true);
        if (last_failure.space)
            write_allocation_failure_line();
        output = publish_replacement_output(replacement) ? replacement : original;
        if (output == replacement)
            totals_size = get_output_size(replacement) - downsampled_size;
    }
    if (!original->error)
        original->error = replacement->error;
    struct output_file *unused = output == replacement ? original : replacement;
    close_atomic_file(&unused->file);
    free_metadata(unused, sizeof *unused);
}
