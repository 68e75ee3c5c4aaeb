/*
 * Recordings (STOWAGE_RECORD) and dumps (stow_dump, STOWAGE_DUMP_SIGNAL). docs/reference/format.md describes the files.
 *
 *   dump         A file that lists every live block at one time.
 *   recording    A file of usage over time, appended to while the program runs.
 *   series       The sum of the allocation groups that have the same space, label and site.
 *   poll         One pass that updates the series from the groups' counters. Allocation itself does no recording work.
 *   sample       A line of a recording that lists the series that changed since the previous sample.
 *   tick         A sample that the watcher thread takes on a timer.
 *   watcher      The background thread that runs ticks and writes the dumps that are requested from outside.
 *
 * recorder.c decides when to poll, series.c polls, history.c encodes samples, and recording.c writes the other lines.
 * Higher layers use only the first section of this header, and read_resident_bytes().
 */
#ifndef STOWAGE_RECORDER_H
#define STOWAGE_RECORDER_H

#include <string.h>

#include "accounting/accounting.h"
#include "base/base.h"
#include "base/interceptor.h"
#include "scan/scan.h"
#include "stack/stack.h"

/* ---- Entry points (recorder.c, watcher.c) ---- */

/* Call for every event, and for a fault before reporting it. Returns true if `event` started the recording. */
bool notify_recorder(const struct event *event);

/* Returns false on a thread that is inside the recorder. */
bool is_recorder_running(void);

/* Writes the results of `scan` to the recording. Hold no lock. */
void record_scan(const struct scan_result *scan);

/* Like record_scan(), but the lines are written by the next EVENT_EXIT. `scan` must stay valid until then. */
void record_exit_scan(const struct scan_result *scan);

/* Stops recording in a forked child, without modifying the parent's file. */
void reset_recorder_after_fork(void);

/* Call at load time. Allows the watcher to start, and starts it if the environment has a setting that needs it. */
void enable_watcher(void);

/* Starts the watcher if the settings need it. Does nothing before enable_watcher(), or if it was called before. */
void start_watcher(void);

/* Makes the watcher run a tick immediately. Async-signal-safe. */
void wake_watcher(void);

/* Writes a dump that a signal has requested, if there is no watcher to write it, as in a forked child. */
void dump_if_no_watcher(void);

/* Call at exit. Writes a requested dump, and waits for one that is in progress. */
void finish_pending_dumps(void);

/* ---- The watcher's work (recorder.c, dump.c, watcher.c) ---- */

struct device_usage {
    char space[16], bus_id[16];
    uint64_t capacity_bytes, used_bytes, tracked_bytes;
    bool is_per_process; /* `used_bytes` excludes other processes. */
};

/* Set by the interceptor, and called without a lock after each step and tick. It may call record_device_usage(). */
INTERNAL void (*_Atomic device_sampler)(bool is_program_thread);

/* Writes a `device` line, which belongs to the previous sample. */
void record_device_usage(const struct device_usage *usage);

/* Takes a sample and flushes it. Returns the delay until the next tick, in milliseconds. */
unsigned run_recorder_tick(void);

/* Writes a numbered dump at STOWAGE_DUMP_PATH, and prints its path. Calls `on_progress` often, with no lock held. */
void write_signal_dump(void (*on_progress)(void));

/* Like write_signal_dump(), for `stowage dump`. Prints nothing, and stores the result in `request`. */
void write_requested_dump(struct dump_request *request, void (*on_progress)(void));

/* Creates the memfd for the requests of `stowage dump`. A failure only makes that command fail. */
void open_dump_queue(void);
void close_dump_queue(void);

/* ---- Buffered output to a dump or a recording (output.c) ---- */

static constexpr size_t OUTPUT_BUFFER_SIZE = 64 * KIB;

/* Too large for the stack: get it from allocate_metadata(). Once `error` is set, all output is discarded. */
struct output_file {
    size_t length;             /* Bytes in `buffer`. */
    uint64_t written;          /* Bytes flushed so far. */
    int error;                 /* errno of the first failure. */
    bool is_stream;            /* A pipe, device or descriptor, which is written directly and never replaced. */
    bool has_rank, has_pid;    /* The path pattern contained %r or %p. */
    unsigned write_timeout_ms; /* Maximum time to block on a full pipe. 0 disables the timeout. */
    struct atomic_file file;
    char buffer[OUTPUT_BUFFER_SIZE];
};

/*
 * Opens `output` for the path that `pattern` expands to. `output` must be zeroed, except for `file.is_recording`. Call
 * close_atomic_file() on `output->file` even on failure.
 */
bool open_output(struct output_file *output, const char *pattern);

/* Publishes `output`. Adds ".rankN" if another rank's file has the path, and ".pidN" if an active recording has it. */
bool publish_output(struct output_file *output);

/* Publishes `output` with the first free number above `*last_number` in its name, and updates `*last_number`. */
bool publish_numbered_output(struct output_file *output, unsigned *last_number);

/* Opens the zeroed `output` as a file that publish_replacement_output() will move over `original`. */
bool open_replacement_output(struct output_file *output, const struct output_file *original);
bool publish_replacement_output(struct output_file *output);

/* Returns false if this or an earlier write failed. */
bool flush_output(struct output_file *output);

/* Like flush_output(), but leaves in the buffer whatever a pipe cannot accept immediately. */
void flush_output_nonblocking(struct output_file *output);

/* Ends the file with a `stop` line that describes `output->error`. */
void mark_output_stopped(struct output_file *output);

/* Describes `output->error`. Unlike strerror(), never allocates. */
const char *describe_output_error(const struct output_file *output);

/* Returns buffer space for `max_length` bytes. The caller adds the number that it writes to `output->length`. */
static inline char *reserve_output(struct output_file *output, size_t max_length)
{
    if (unlikely(output->length + max_length > sizeof output->buffer))
        flush_output(output);
    return output->buffer + output->length;
}

/* `length` must not exceed OUTPUT_BUFFER_SIZE. */
static inline void write_output_bytes(struct output_file *output, const char *bytes, size_t length)
{
    memcpy(reserve_output(output, length), bytes, length);
    output->length += length;
}

static inline void write_output(struct output_file *output, const char *string)
{
    write_output_bytes(output, string, strlen(string));
}

static inline uint64_t get_output_size(const struct output_file *output)
{
    return output->written + output->length;
}

/* ---- Series (series.c) ---- */

/* Hashed as raw bytes, so it must have no padding. */
struct series_key {
    const stow_space *space;
    const char *label;       /* A shared string, or NULL in an overflow series. */
    const struct site *site; /* NULL in the series for excess sites. It has a stack only in a subseries. */
    uint32_t kept, suppressed;
    const char *region; /* NULL except in a subseries. */
};

/* Never freed. `key` and `id` never change. */
struct series {
    struct usage_totals totals;
    struct series *next_changed;
    bool changed;
    uint32_t id; /* Consecutive from 0. */
    struct series_key key;
    size_t label_count; /* In an overflow series: the number of the site's labels that have their own series. */
    uint64_t promotion_threshold; /* In an overflow series: the live bytes that a label needs for promotion. */
    bool used;                    /* False for an overflow series that exists only for its `label_count`. */
    bool has_id;                  /* False while all of the series' blocks are in its subseries. */
    unsigned region_count;        /* The number of subseries that have a region. */
    struct series *parent;        /* The series itself, unless it is a subseries. */
    UT_hash_handle hh;
};

/* While tracking is enabled, a group is polled as it closes, so that its totals are not lost. */
void set_series_tracking(bool is_enabled);

/* Calls `visit`, under LOCK_GROUPS, for each series that changed since the last poll. Returns the number of groups. */
size_t poll_series(void (*visit)(const struct series *series));

/* Returns the id of the series of `group`, or NO_SERIES. Call it just after a poll. */
uint64_t get_recorded_series_id(const struct group_snapshot *group);

static constexpr uint64_t NO_SERIES = UINT64_MAX;

/* ---- JSON that dumps and recordings share (json.c) ---- */

static constexpr size_t JSON_MAX_DIGITS = 20;

/* Writes `number` in decimal at `cursor`, and returns the end. Inline because it is most of the cost of a sample. */
static inline char *format_json_digits(char *cursor, uint64_t number)
{
    static const char pairs[] = "00010203040506070809101112131415161718192021222324"
                                "25262728293031323334353637383940414243444546474849"
                                "50515253545556575859606162636465666768697071727374"
                                "75767778798081828384858687888990919293949596979899";
    char *end = cursor + 1;
    for (uint64_t power = 1, tens = number / 10; power <= tens; power *= 10)
        end++;
    char *next = end;
    for (; number >= 100; number /= 100)
        memcpy(next -= 2, pairs + number % 100 * 2, 2);
    if (number >= 10)
        memcpy(cursor, pairs + number * 2, 2);
    else
        *cursor = (char)('0' + number);
    return end;
}

/* These write `prefix`, which must be valid JSON text, and then the value. A NULL `string` is written as null. */
void write_json_number(struct output_file *output, const char *prefix, uint64_t number);
void write_json_string(struct output_file *output, const char *prefix, const char *string);

/* `kind` is "dump" or "recording". */
void write_header_line(struct output_file *output, const char *kind);

void write_space_line(struct output_file *output, const stow_space *space, const stow_usage *usage);

/* Bitmaps of the frames and stacks that one file has defined. Start with all zeros. */
struct defined_stacks {
    uint8_t frames[MAX_FRAME_COUNT / 8], stacks[MAX_STACK_COUNT / 8];
    size_t frame_line_bytes;
};

/* Writes the lines for the stack of `site` and its frames, unless `defined` has them. `site` may be NULL. */
void write_stack_definition(struct output_file *output, struct defined_stacks *defined, const struct site *site,
                            const struct resolver *resolver);

/* Writes the keys that name blocks in `allocation`, `series` and `refusal` lines. Each begins with a comma. */
void write_name_keys(struct output_file *output, const struct series_key *key, const struct resolver *resolver);

/* The result of a scan with its roots symbolized, so that it can be written under a lock. */
struct scan_lines {
    const struct scan_result *scan;
    struct array root_name_offsets; /* For each group of the snapshot, the offset of its root's name in `root_names`. */
    struct array root_names;
};

/* May call malloc, so hold no lock. Call free_scan_lines() afterwards. */
void prepare_scan_lines(struct scan_lines *lines, const struct scan_result *scan);
void free_scan_lines(struct scan_lines *lines);

/* Writes the `search`, `orphans` and `held` lines. A dump has no `orphans` lines, because it flags each block. */
void write_scan_lines(const struct scan_lines *lines, struct output_file *output, bool is_dump);

/* ---- Samples (history.c) ---- */

enum sample_trigger {
    SAMPLE_AT_TIME,
    SAMPLE_AT_STEP, /* At the end of a step. */
    SAMPLE_AT_EXIT
};

struct sample_time {
    enum sample_trigger trigger;
    uint64_t step, ms;
    uint64_t elapsed_steps; /* Less than `step` only after stow_set_step(). */
    bool step_was_set;
    uint64_t resident, reserved; /* The process's RSS, and the bytes that the host pool has touched. */
};

struct series_state {
    uint64_t bytes, count;
    uint64_t low, high;                    /* The minimum and maximum of `bytes` between samples. */
    uint64_t written_bytes, written_count; /* The values in the last sample. */
    bool active;                           /* The id is in `sample_history.active`. */
};

/* The state of the sample encoder, for both recording and downsampling. Start with all zeros. */
struct sample_history {
    struct array states; /* Indexed by series id. */
    struct array active; /* The first `active_count` items are the ids that changed since the last step. */
    size_t active_count;
    bool has_lows; /* An observation since the last step has updated the minimums. */
};

/* Returns false if metadata allocation fails. */
bool reserve_series_state(struct sample_history *history, size_t id);

/* `id` must have been passed to reserve_series_state(). */
static inline struct series_state *get_series_state(const struct sample_history *history, size_t id)
{
    return (struct series_state *)history->states.items + id;
}

/* An observation is any number of calls to set_series_usage(), followed by finish_observation(). */
void set_series_usage(struct sample_history *history, uint32_t id, uint64_t bytes, uint64_t count);
void finish_observation(struct sample_history *history, const struct sample_time *time);

/* Call it just after finish_observation(). */
void write_sample_line(struct sample_history *history, const struct sample_time *time, struct output_file *output);

/*
 * Copies the header, definitions, last scan and samples of the recording `from` to `to`, merging samples so that there
 * is at most one every `steps` steps and one every `ms` milliseconds. Sets `to->error` on failure.
 */
void downsample_history(const struct output_file *from, struct output_file *to, uint64_t steps, uint64_t ms);

/* ---- The recording's file (recording.c). Every function requires LOCK_RECORDER. ---- */

/* Prints a warning and returns false on failure. */
bool open_recording(const char *pattern);

/* Prints a warning if any write has failed. */
void close_recording(void);

/* The result is valid until the next call to downsample_recording(). */
struct output_file *get_recording_output(void);

/* Updates the series, and defines the new ones that are ready. Returns the cost, in allocation groups. */
size_t poll_recording(const struct sample_time *time);

/*
 * With stowage::all, a series is defined only after its site is symbolized, which must happen with no lock held.
 * Returns the next series to symbolize, or NULL. `previous` is the last result, which is now symbolized, or NULL.
 */
const struct series *get_next_unsymbolized_series(const struct series *previous);

/* Defines the remaining series without waiting for them to be symbolized. */
void define_all_series(void);

/* Writes the values from the last poll. */
void write_recording_sample(const struct sample_time *time);

/*
 * Captures the holders of `only_space`, or of every space if that is NULL, where usage exceeds the last captured peak
 * by over `margin` / 1024. write_recording_totals() writes them. Returns the cost, in allocation groups.
 */
size_t capture_peak_holders(const stow_space *only_space, const struct sample_time *time, unsigned margin);

/* Writes the `space`, `peak`, `resident`, `churn` and `refusal` lines that have changed. */
void write_recording_totals(void);

/* A cheap subset of write_recording_totals(): only the `space` line of each space whose peak has risen. */
void write_spaces_with_new_peaks(void);

/* Stores the allocation failure `event` for write_recording_totals(), replacing any earlier one. */
void record_allocation_failure(const struct event *event, const struct site *site, uint64_t step, uint64_t ms);

void write_recording_end(const struct sample_time *time);

/* Returns true if the recording is a pipe whose reader is so far behind that another sample could block. */
bool has_recording_backlog(void);

/* Returns the number of bytes that downsampling could reduce. */
uint64_t get_history_size(void);

/* Atomically replaces the file with the result of downsample_history(). Call it just after writing a sample. */
void downsample_recording(uint64_t steps, uint64_t ms);

/* ---- Resident memory (resident.c) ---- */

/* Returns true if the main thread has called pthread_exit(), and the calling thread is the only one left. */
bool is_last_running_thread(void);

/* The remaining functions require LOCK_RECORDER. */

/* Returns the process's RSS, or 0 if it is unknown. */
uint64_t read_resident_bytes(void);

struct resident_sizes {
    uint64_t peak;        /* The kernel's high-water mark, which includes transient peaks. */
    uint64_t file_backed; /* The current RSS of code, mapped files and shared memory. */
};

/* Slower than read_resident_bytes(). Unknown values are 0. */
struct resident_sizes read_resident_sizes(void);

/* Remembers the maximum usage of `space`, because an RSS peak is detected only after it has passed. */
void track_host_space_usage(const stow_space *space);

/* Writes a `resident` line if the peak RSS has risen or `always` is true. */
void write_resident_line(struct output_file *output, bool always);

/* Writes a `node` line if the memory limit of the cgroup or the node is known. */
void write_node_line(struct output_file *output);

#endif
