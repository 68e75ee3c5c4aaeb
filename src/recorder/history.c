/* Encodes samples, and downsamples a recording by decoding its samples and encoding them again. */
#include "recorder/recorder.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define ELAPSED_KEY ",\"elapsed\":"
constexpr uint64_t NO_LOW = UINT64_MAX;
constexpr size_t MAX_SAMPLE_ENTRY_SIZE = (6 * (JSON_MAX_DIGITS + 1) + 2);

static const char *const sample_prefixes[] = {
    [SAMPLE_AT_TIME] = "{\"type\":\"sample\",\"at\":\"time\",\"step\":",
    [SAMPLE_AT_STEP] = "{\"type\":\"sample\",\"at\":\"step\",\"step\":",
    [SAMPLE_AT_EXIT] = "{\"type\":\"sample\",\"at\":\"exit\",\"step\":",
};

static void free_sample_history(struct sample_history *history)
{
    destroy_array(&history->states);
    destroy_array(&history->active);
}

bool reserve_series_state(struct sample_history *history, size_t id)
{
    return get_or_extend_array(&history->active, id, sizeof(uint32_t)) &&
           get_or_extend_array(&history->states, id, sizeof(struct series_state));
}

static uint32_t *get_active_ids(const struct sample_history *history)
{
    return history->active.items;
}

/* Adds series `id` to the list of series that the next sample examines, and returns its state. */
static struct series_state *activate_series(struct sample_history *history, uint32_t id)
{
    struct series_state *state = get_series_state(history, id);
    if (!state->active) {
        state->active = true;
        state->low = history->has_lows ? state->bytes : NO_LOW;
        state->high = 0;
        get_active_ids(history)[history->active_count++] = id;
    }
    return state;
}

void set_series_usage(struct sample_history *history, uint32_t id, uint64_t bytes, uint64_t count)
{
    struct series_state *state = get_series_state(history, id);
    if (state->bytes == bytes && state->count == count)
        return;
    activate_series(history, id);
    if (state->bytes != state->written_bytes)
        state->high = max_size(state->high, state->bytes);
    state->bytes = bytes;
    state->count = count;
}

/*
 * Returns true if an observation at `time` updates the series' minimums. After the first step, only the end of a step
 * does, because usage within a step includes temporaries.
 */
static bool is_baseline_observation(const struct sample_time *time)
{
    return time->trigger == SAMPLE_AT_STEP || (time->trigger == SAMPLE_AT_TIME && time->elapsed_steps == 0);
}

void finish_observation(struct sample_history *history, const struct sample_time *time)
{
    if (!is_baseline_observation(time))
        return;
    bool first_step = time->trigger == SAMPLE_AT_STEP && time->elapsed_steps == 0;
    for (size_t i = 0; i < history->active_count; i++) {
        struct series_state *state = get_series_state(history, get_active_ids(history)[i]);
        state->low = first_step ? state->bytes : min_size(state->low, state->bytes);
    }
    history->has_lows = true;
}

static char *format_next_value(char *cursor, uint64_t value)
{
    *cursor++ = ',';
    return format_json_digits(cursor, value);
}

/* Writes the entry of series `id`. Returns false, and writes nothing, if it is unchanged since the last sample. */
static bool write_sample_entry(struct series_state *state, uint32_t id, bool with_low, bool first,
                               struct output_file *output)
{
    uint64_t low = with_low ? min_size(state->low, state->bytes) : state->bytes;
    uint64_t high = max_size(state->high, state->bytes);
    bool varied = low != high;
    state->high = 0;
    if (!varied && state->bytes == state->written_bytes && state->count == state->written_count)
        return false;
    state->written_bytes = state->bytes;
    state->written_count = state->count;

    char *start = reserve_output(output, MAX_SAMPLE_ENTRY_SIZE), *cursor = start;
    *cursor = ',';
    cursor += !first;
    *cursor++ = '[';
    cursor = format_next_value(format_next_value(format_json_digits(cursor, id), state->bytes), state->count);
    if (varied)
        cursor = format_next_value(format_next_value(cursor, low), high);
    *cursor++ = ']';
    output->length += (size_t)(cursor - start);
    return true;
}

void write_sample_line(struct sample_history *history, const struct sample_time *time, struct output_file *output)
{
    bool with_lows = is_baseline_observation(time), first = true;
    write_json_number(output, sample_prefixes[time->trigger], time->step);
    write_json_number(output, ",\"ms\":", time->ms);
    write_json_number(output, ",\"resident_bytes\":", time->resident);
    write_json_number(output, ",\"reserved_bytes\":", time->reserved);
    if (time->step_was_set)
        write_json_number(output, ELAPSED_KEY, time->elapsed_steps);
    write_output(output, ",\"live\":[");
    for (size_t i = 0; i < history->active_count; i++) {
        uint32_t id = get_active_ids(history)[i];
        first &= !write_sample_entry(get_series_state(history, id), id, with_lows, first, output);
        get_series_state(history, id)->active = !with_lows;
    }
    write_output(output, "]}\n");
    if (with_lows) {
        history->active_count = 0;
        history->has_lows = false;
    }
}

/* Reads back a recording that this process wrote, and therefore does little validation. */
struct recording_reader {
    int fd;
    off_t offset;
    size_t next, length;
    char buffer[OUTPUT_BUFFER_SIZE + 1];
};

/* Returns the unread input as a null-terminated string of at least 1 KiB, unless the file ends sooner. */
static const char *peek_input(struct recording_reader *reader)
{
    if (reader->length - reader->next < KIB) {
        reader->offset += (off_t)reader->next;
        ssize_t length = pread(reader->fd, reader->buffer, OUTPUT_BUFFER_SIZE, reader->offset);
        reader->length = length > 0 ? (size_t)length : 0;
        reader->next = 0;
        reader->buffer[reader->length] = '\0';
    }
    return reader->buffer + reader->next;
}

static bool has_line_prefix(const char *input, const char *prefix)
{
    return strncmp(input, prefix, strlen(prefix)) == 0;
}

static uint64_t parse_next_number(const char **input)
{
    uint64_t number = 0;
    while (**input && (**input < '0' || **input > '9'))
        ++*input;
    for (; **input >= '0' && **input <= '9'; ++*input)
        number = number * 10 + (uint64_t)(**input - '0');
    return number;
}

/* Skips the rest of the current line, and appends it to `copy` unless that is NULL. */
static void consume_line(struct recording_reader *reader, struct output_file *copy)
{
    for (const char *input; *(input = peek_input(reader));) {
        size_t length = strcspn(input, "\n");
        bool ended = input[length] == '\n';
        if (copy)
            write_output_bytes(copy, input, length + ended);
        reader->next += length + ended;
        if (ended)
            return;
    }
}

static bool read_sample_entries(struct recording_reader *reader, struct sample_history *history,
                                const struct sample_time *time)
{
    for (const char *input; *(input = peek_input(reader)) == '[' || *input == ',';) {
        uint64_t id = parse_next_number(&input), bytes = parse_next_number(&input), count = parse_next_number(&input);
        if (id > UINT32_MAX || !reserve_series_state(history, id))
            return false;
        struct series_state *state = activate_series(history, (uint32_t)id);
        set_series_usage(history, (uint32_t)id, bytes, count);
        if (*input == ',') {
            uint64_t low = parse_next_number(&input);
            state->low = is_baseline_observation(time) ? min_size(state->low, low) : state->low;
            state->high = max_size(state->high, parse_next_number(&input));
        }
        reader->next = (size_t)(input - reader->buffer) + (*input == ']');
    }
    return true;
}

static bool read_sample_line(struct recording_reader *reader, struct sample_history *history, struct sample_time *time)
{
    const char *input = peek_input(reader);
    time->trigger = has_line_prefix(input, sample_prefixes[SAMPLE_AT_STEP]) ? SAMPLE_AT_STEP : SAMPLE_AT_TIME;
    time->step = parse_next_number(&input);
    time->ms = parse_next_number(&input);
    time->resident = parse_next_number(&input);
    time->reserved = parse_next_number(&input);
    time->step_was_set = has_line_prefix(input, ELAPSED_KEY);
    time->elapsed_steps = time->step_was_set ? parse_next_number(&input) : time->step;
    if (!(input = strchr(input, '[')))
        return false;
    reader->next = (size_t)(input + 1 - reader->buffer);
    if (!read_sample_entries(reader, history, time))
        return false;
    finish_observation(history, time);
    consume_line(reader, NULL);
    return true;
}

static bool is_copied_verbatim(const char *line)
{
    return has_line_prefix(line, "{\"type\":\"stowage\"") || has_line_prefix(line, "{\"type\":\"frame\"") ||
           has_line_prefix(line, "{\"type\":\"stack\"") || has_line_prefix(line, "{\"type\":\"series\"") ||
           has_line_prefix(line, "{\"type\":\"job\"") || has_line_prefix(line, "{\"type\":\"node\"") ||
           has_line_prefix(line, "{\"type\":\"stop\"") || has_line_prefix(line, "{\"type\":\"device\"");
}

/* Copies the `search` line at `offset` and its result lines. Each scan supersedes the earlier ones. */
static void copy_scan_lines(struct recording_reader *reader, off_t offset, struct output_file *to)
{
    off_t end = reader->offset;
    reader->offset = offset;
    reader->next = reader->length = 0;
    do
        consume_line(reader, to);
    while (has_line_prefix(peek_input(reader), "{\"type\":\"orphans\"") ||
           has_line_prefix(peek_input(reader), "{\"type\":\"held\""));
    reader->offset = end;
}

static void copy_downsampled_lines(struct recording_reader *reader, struct sample_history *history,
                                   struct output_file *to, uint64_t steps, uint64_t ms)
{
    uint64_t next_step = 0, next_ms = 0;
    struct sample_time time;
    bool unwritten = false;
    off_t last_scan_offset = 0;
    for (const char *line; !to->error && *(line = peek_input(reader));) {
        if (has_line_prefix(line, "{\"type\":\"search\""))
            last_scan_offset = reader->offset + (off_t)reader->next;
        if (!has_line_prefix(line, "{\"type\":\"sample\"")) {
            consume_line(reader, is_copied_verbatim(line) ? to : NULL);
        } else if (!read_sample_line(reader, history, &time)) {
            to->error = EIO;
        } else {
            unwritten = time.trigger == SAMPLE_AT_STEP ? time.elapsed_steps < next_step : time.ms < next_ms;
            if (unwritten)
                continue;
            write_sample_line(history, &time, to);
            next_step = time.trigger == SAMPLE_AT_STEP ? (time.elapsed_steps / steps + 1) * steps : next_step;
            next_ms = time.ms + ms;
        }
    }
    if (unwritten && !to->error)
        write_sample_line(history, &time, to);
    if (last_scan_offset)
        copy_scan_lines(reader, last_scan_offset, to);
}

void downsample_history(const struct output_file *from, struct output_file *to, uint64_t steps, uint64_t ms)
{
    struct sample_history history = {0};
    struct recording_reader *reader = allocate_metadata(sizeof *reader);
    if (!reader) {
        to->error = ENOMEM;
        return;
    }
    reader->fd = from->file.fd;
    copy_downsampled_lines(reader, &history, to, steps, ms);
    if (!to->error && (uint64_t)reader->offset != from->written)
        to->error = EIO;
    free_sample_history(&history);
    free_metadata(reader, sizeof *reader);
}
