/* Decides when the recorder polls and samples, within fixed limits on its CPU time and file size. */
#include "recorder/recorder.h"

#include <errno.h>
#include <pthread.h>

/* A step is sampled every `stride` steps. `stride` doubles whenever the run is this many strides long. */
constexpr uint64_t STRIDES_PER_RUN = 2048;
constexpr uint64_t MAX_HISTORY_SIZE = 24 * MIB;

/*
 * A poll costs one unit of credit for each allocation group, live or not. Steps and elapsed time earn credit. A program
 * with very many groups therefore has steps without samples, instead of slow steps.
 */
constexpr int64_t MAX_CREDIT = (int64_t)1 << 24;
constexpr int64_t CREDIT_PER_STEP = 400;
constexpr int64_t CREDIT_PER_MICROSECOND = 1;

/* Even without credit, a step is polled whenever the run has grown by 1/128, or less often beyond 65,536 groups. */
constexpr uint64_t FREE_POLLS_PER_RUN = 128;
constexpr uint64_t GROUPS_PER_FREE_POLL = 65536;

/*
 * How far a space's usage must exceed its last captured peak for the holders to be captured again, in units of 1/1024.
 * The holders are thus from a time within 2% of the peak, or 25% without credit, plus the slack of the threads'
 * counters (about 160 KiB each).
 */
constexpr unsigned PEAK_MARGIN = 16;
constexpr unsigned PEAK_MARGIN_WITHOUT_CREDIT = 256;

/* Without credit, a child space's peak waits for the next sample unless the child has 1/64 of its root's bytes. */
constexpr uint64_t SMALL_CHILD_DIVISOR = 64;

/* These first steps are flushed as they end, in case the program soon aborts. Later steps wait for a tick. */
constexpr uint64_t EAGERLY_FLUSHED_STEPS = 2048;

constexpr uint64_t MIN_TICK_MS = 2;
constexpr uint64_t DEFAULT_TICK_MS = 200;
constexpr uint64_t MAX_TICK_MS = 750;
constexpr uint64_t RESIDENT_INTERVAL_US = 1000;
constexpr uint64_t FAULT_INTERVAL_US = 100000;

/* Bounds poll_and_symbolize(), because other threads may keep creating series while it symbolizes earlier ones. */
constexpr int MAX_SYMBOLIZE_ROUNDS = 64;

enum recorder_state {
    RECORDER_NOT_STARTED,
    RECORDER_RUNNING,
    RECORDER_STOPPED
};

/* Modified only under LOCK_RECORDER. */
static _Atomic enum recorder_state recorder_state;

/* Protected by LOCK_RECORDER. Times are in microseconds since `start_time`. */
static struct {
    uint64_t start_time, credit_time, resident_read_time, next_fault_time;
    uint64_t resident;
    int64_t credit;
    uint64_t stride, next_step; /* The interval between step samples, and the next one, in elapsed steps. */
    uint64_t next_free_poll;    /* The elapsed step of the next poll that needs no credit. */
    uint64_t strides_per_run;   /* STRIDES_PER_RUN, or less after shrink_history(). */
} schedule;

static THREAD_LOCAL bool is_inside_recorder;

/* Accessed only by the exiting thread. */
static struct scan_lines exit_scan_lines;

/* Requests the next EVENT_PEAK for when the usage of `space` has risen by `margin` / 1024. */
static void set_peak_threshold(const stow_space *space, unsigned margin)
{
    stow_usage usage;
    stow_space_usage(space, &usage);
    struct space_counter *counter = (struct space_counter *)&space->counter;
    int64_t baseline = (int64_t)max_size(usage.live_bytes, (size_t)load_relaxed(&counter->peak_event_threshold));
    store_relaxed(&counter->peak_event_threshold, baseline + baseline / 1024 * margin + 1);
}

static void start_recorder(void)
{
    /* Open both /proc files now. On the watcher thread, open() could take a descriptor that the program expects. */
    schedule.resident = read_resident_bytes();
    read_resident_sizes();
    schedule.credit = MAX_CREDIT;
    schedule.stride = 1;
    schedule.strides_per_run = STRIDES_PER_RUN;
    if (get_fork_depth() == 0)
        open_dump_queue();
    bool opened = get_fork_depth() == 0 && open_recording(get_settings()->record);
    /*
     * Read the clock after the header's `time`, so that this recording never appears to overlap a restart of the job.
     */
    schedule.start_time = get_monotonic_time_us();
    store_relaxed(&recorder_state, opened ? RECORDER_RUNNING : RECORDER_STOPPED);
    if (opened) {
        set_series_tracking(true);
        enable_peak_events(true);
    }
}

static void stop_recorder(void)
{
    if (load_relaxed(&recorder_state) == RECORDER_STOPPED)
        return;
    store_relaxed(&recorder_state, RECORDER_STOPPED);
    enable_peak_events(false);
    set_series_tracking(false);
    close_recording();
}

static uint64_t get_elapsed_us(void)
{
    return get_monotonic_time_us() - schedule.start_time;
}

static void add_credit(int64_t credit)
{
    schedule.credit = schedule.credit + credit < MAX_CREDIT ? schedule.credit + credit : MAX_CREDIT;
}

/* Safe inside any call to malloc. New series may be left undefined, so no sample may be written afterwards. */
static struct sample_time poll_without_symbolizing(enum sample_trigger trigger)
{
    struct sample_time time = {.trigger = trigger,
                               .step = load_relaxed(&current_step),
                               .elapsed_steps = load_relaxed(&elapsed_steps),
                               .step_was_set = load_relaxed(&step_was_set)};
    schedule.credit -= (int64_t)poll_recording(&time);
    return time;
}

/*
 * Releases LOCK_RECORDER for each site, because symbolizing takes the dynamic loader's lock, whose holder may be in
 * malloc. Returns false if the recorder has stopped.
 */
static bool symbolize_new_series(void)
{
    const struct series *series = NULL;
    while (load_relaxed(&recorder_state) == RECORDER_RUNNING && (series = get_next_unsymbolized_series(series))) {
        release_lock(LOCK_RECORDER);
        symbolize_site(series->key.site);
        acquire_lock(LOCK_RECORDER);
    }
    return load_relaxed(&recorder_state) == RECORDER_RUNNING;
}

/* Releases LOCK_RECORDER temporarily, so the recorder may have stopped by the time this returns. */
static struct sample_time poll_and_symbolize(enum sample_trigger trigger)
{
    struct sample_time time = poll_without_symbolizing(trigger);
    for (int round = 0; unlikely(get_next_unsymbolized_series(NULL)); round++) {
        if (round == MAX_SYMBOLIZE_ROUNDS)
            define_all_series();
        else if (symbolize_new_series())
            time = poll_without_symbolizing(trigger);
        else
            break;
    }
    return time;
}

static void complete_sample_time(struct sample_time *time)
{
    uint64_t now = get_elapsed_us();
    if (now - schedule.resident_read_time >= RESIDENT_INTERVAL_US) {
        schedule.resident = read_resident_bytes();
        schedule.resident_read_time = now;
    }
    time->ms = now / 1000;
    time->resident = schedule.resident;
    time->reserved = get_pool_touched_bytes(&host_pool);
}

/*
 * Halves the resolution until the history fits in half of MAX_HISTORY_SIZE. A run with many steps keeps fewer timed
 * samples, because the step samples describe it.
 */
static void shrink_history(const struct sample_time *time)
{
    for (bool first = true; get_history_size() > MAX_HISTORY_SIZE / 2; first = false) {
        if (get_recording_output()->error || (!first && (schedule.strides_per_run /= 2) == 0))
            break;
        while (time->elapsed_steps / schedule.stride >= schedule.strides_per_run)
            schedule.stride *= 2;
        uint64_t timed_sample_count = time->elapsed_steps < schedule.strides_per_run / 8
                                          ? schedule.strides_per_run
                                          : schedule.strides_per_run / 8 + 1;
        downsample_recording(schedule.stride, time->ms / timed_sample_count + 1);
    }
    schedule.strides_per_run = max_size(schedule.strides_per_run, 1);
}

static void take_sample(struct sample_time *time, unsigned margin)
{
    if (load_relaxed(&recorder_state) != RECORDER_RUNNING)
        return;
    complete_sample_time(time);
    write_recording_sample(time);
    schedule.credit -= (int64_t)capture_peak_holders(NULL, time, margin);
    if (get_history_size() > MAX_HISTORY_SIZE && time->trigger != SAMPLE_AT_EXIT)
        shrink_history(time);
}

/* Writes a sample and the totals, at no cost in credit. */
static struct sample_time take_full_sample(enum sample_trigger trigger)
{
    int64_t credit = schedule.credit;
    struct sample_time time = poll_and_symbolize(trigger);
    take_sample(&time, 0);
    write_recording_totals();
    schedule.credit = credit;
    return time;
}

static bool has_credit(void)
{
    if (likely(schedule.credit > 0))
        return true;
    uint64_t now = get_elapsed_us();
    add_credit((int64_t)(now - schedule.credit_time) * CREDIT_PER_MICROSECOND);
    schedule.credit_time = now;
    return schedule.credit > 0;
}

/* Set-up code leaves many empty groups, which slow each poll. Sweep only at powers of two, because some are reused. */
static void sweep_groups_periodically(void)
{
    uint64_t step = load_relaxed(&elapsed_steps);
    if ((step & (step - 1)) == 0 && current_heap && HASH_COUNT(current_heap->groups) > CREDIT_PER_STEP)
        sweep_unused_groups(current_heap);
}

static void poll_at_step(void)
{
    int64_t credit = schedule.credit;
    struct sample_time time = poll_and_symbolize(SAMPLE_AT_STEP);
    uint64_t weight = (uint64_t)(credit - schedule.credit) / GROUPS_PER_FREE_POLL + 1;
    schedule.next_free_poll = time.elapsed_steps + (time.elapsed_steps / FREE_POLLS_PER_RUN + 1) * weight;
    if (time.elapsed_steps < schedule.next_step || has_recording_backlog())
        return;
    while (time.elapsed_steps / schedule.stride >= schedule.strides_per_run)
        schedule.stride *= 2;
    schedule.next_step = (time.elapsed_steps / schedule.stride + 1) * schedule.stride;
    take_sample(&time, PEAK_MARGIN);
    if (time.elapsed_steps >= EAGERLY_FLUSHED_STEPS)
        return;
    if ((time.elapsed_steps & (time.elapsed_steps - 1)) == 0)
        write_recording_totals();
    else
        write_spaces_with_new_peaks();
    flush_output_nonblocking(get_recording_output());
}

static void record_step(void)
{
    sweep_groups_periodically();
    add_credit(CREDIT_PER_STEP);
    if (has_credit()) {
        poll_at_step();
    } else if (load_relaxed(&elapsed_steps) >= schedule.next_free_poll) {
        int64_t credit = schedule.credit;
        poll_at_step();
        schedule.credit = credit;
    }
}

static bool is_small_child(const stow_space *space)
{
    stow_usage child_usage, root_usage;
    stow_space_usage(space, &child_usage);
    stow_space_usage(space->root, &root_usage);
    return child_usage.live_bytes < root_usage.live_bytes / SMALL_CHILD_DIVISOR;
}

static void record_peak(const stow_space *space)
{
    bool is_within_budget = has_credit();
    set_peak_threshold(space, is_within_budget ? PEAK_MARGIN : PEAK_MARGIN_WITHOUT_CREDIT);
    if (!is_within_budget && space->parent && is_small_child(space))
        return;
    struct sample_time time = poll_without_symbolizing(SAMPLE_AT_TIME);
    complete_sample_time(&time);
    schedule.credit -= (int64_t)capture_peak_holders(space, &time, 0);
}

/*
 * Flushes now, because the program may be about to terminate. Repeated faults are rate-limited, and the next tick
 * writes the latest. `site` is NULL unless `event` is an allocation failure.
 */
static void record_fault(const struct event *event, const struct site *site)
{
    uint64_t now = get_elapsed_us();
    if (site)
        record_allocation_failure(event, site, load_relaxed(&current_step), now / 1000);
    if (now < schedule.next_fault_time)
        return;
    take_full_sample(SAMPLE_AT_TIME);
    flush_output(get_recording_output());
    schedule.next_fault_time = schedule.credit > MAX_CREDIT / 2 ? 0 : get_elapsed_us() + FAULT_INTERVAL_US;
    schedule.credit -= MAX_CREDIT / 64;
}

static void record_exit(void)
{
    struct sample_time time = take_full_sample(SAMPLE_AT_EXIT);
    if (exit_scan_lines.scan)
        write_scan_lines(&exit_scan_lines, get_recording_output(), false);
    write_recording_end(&time);
    stop_recorder();
}

struct saved_thread_state {
    int error, cancel_state;
};

/* Disables cancellation, because a thread that is cancelled during a write would leave LOCK_RECORDER held. */
static struct saved_thread_state enter_recorder(void)
{
    struct saved_thread_state saved = {.error = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved.cancel_state);
    is_inside_recorder = true;
    acquire_lock(LOCK_RECORDER);
    return saved;
}

static void leave_recorder(struct saved_thread_state saved)
{
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING && get_recording_output()->error)
        stop_recorder();
    release_lock(LOCK_RECORDER);
    is_inside_recorder = false;
    pthread_setcancelstate(saved.cancel_state, NULL);
    errno = saved.error;
}

static void dispatch_recorder_event(const struct event *event, const struct site *failure_site)
{
    if (event->kind == EVENT_STEP)
        record_step();
    else if (event->kind == EVENT_PEAK)
        record_peak(event->space);
    else if (event->kind == EVENT_EXIT)
        record_exit();
    else if (event->kind >= FIRST_FAULT)
        record_fault(event, failure_site);
}

void (*_Atomic device_sampler)(bool is_program_thread);

static void sample_devices(bool is_program_thread)
{
    auto sampler = load_relaxed(&device_sampler);
    if (sampler)
        sampler(is_program_thread);
}

void record_device_usage(const struct device_usage *usage)
{
    struct saved_thread_state saved = enter_recorder();
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING && !has_recording_backlog()) {
        struct output_file *output = get_recording_output();
        write_json_string(output, "{\"type\":\"device\",\"space\":", usage->space);
        write_json_string(output, ",\"bus_id\":", usage->bus_id);
        write_json_number(output, ",\"capacity_bytes\":", usage->capacity_bytes);
        write_json_number(output, ",\"used_bytes\":", usage->used_bytes);
        write_json_number(output, ",\"tracked_bytes\":", usage->tracked_bytes);
        write_json_string(output, ",\"used_scope\":", usage->is_per_process ? "process" : "device");
        write_output(output, "}\n");
    }
    leave_recorder(saved);
}

bool notify_recorder(const struct event *event)
{
    enum recorder_state initial_state = load_relaxed(&recorder_state);
    if (initial_state == RECORDER_STOPPED || is_inside_recorder || !get_settings()->record ||
        (initial_state == RECORDER_RUNNING && event->kind == EVENT_START))
        return false;

    /* Symbolize before taking LOCK_RECORDER, because symbolizing takes the dynamic loader's lock. */
    bool is_allocation_failure = event->kind == FAULT_OUT_OF_MEMORY || event->kind == FAULT_LIMIT;
    const struct site *failure_site = is_allocation_failure ? intern_site_or_other(event->site)->without_stack : NULL;
    if (!is_intercepted_site(failure_site) || is_intercepting_without_command())
        symbolize_site(failure_site);
    /* A program that links the library but never uses it, such as the command, must not overwrite the recording. */
    bool is_library_used = event->kind != EVENT_EXIT || current_heap;
    if (initial_state == RECORDER_NOT_STARTED && is_library_used)
        init_spaces();

    struct saved_thread_state saved = enter_recorder();
    bool starting = load_relaxed(&recorder_state) == RECORDER_NOT_STARTED && is_library_used;
    if (starting)
        start_recorder();
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING)
        dispatch_recorder_event(event, failure_site);
    leave_recorder(saved);
    if (event->kind == EVENT_STEP)
        sample_devices(true);
    return starting;
}

unsigned run_recorder_tick(void)
{
    uint64_t delay_ms = DEFAULT_TICK_MS;
    struct saved_thread_state saved = enter_recorder();
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING && !has_recording_backlog()) {
        uint64_t start_ms = get_elapsed_us() / 1000, ms = take_full_sample(SAMPLE_AT_TIME).ms;
        flush_output_nonblocking(get_recording_output());
        /* Tick frequently at first, so that a short run has enough samples and an early crash leaves a recording. */
        delay_ms = min_size(max_size(ms / 32, MIN_TICK_MS), DEFAULT_TICK_MS);
        /* A poll blocks the creation of groups, so limit polling to about 1/16 of the time. */
        delay_ms = min_size(max_size(delay_ms, (ms - start_ms) * 16), MAX_TICK_MS);
    }
    leave_recorder(saved);
    sample_devices(false);
    return (unsigned)delay_ms;
}

bool is_recorder_running(void)
{
    return load_relaxed(&recorder_state) == RECORDER_RUNNING && !is_inside_recorder;
}

void record_scan(const struct scan_result *scan)
{
    struct scan_lines lines;
    prepare_scan_lines(&lines, scan);
    struct saved_thread_state saved = enter_recorder();
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING) {
        take_full_sample(SAMPLE_AT_TIME);
        write_scan_lines(&lines, get_recording_output(), false);
        flush_output(get_recording_output());
    }
    leave_recorder(saved);
    free_scan_lines(&lines);
}

void record_exit_scan(const struct scan_result *scan)
{
    if (is_recorder_running())
        prepare_scan_lines(&exit_scan_lines, scan);
}

void reset_recorder_after_fork(void)
{
    close_dump_queue();
    if (load_relaxed(&recorder_state) == RECORDER_RUNNING) {
        enable_peak_events(false);
        set_series_tracking(false);
        close_atomic_file(&get_recording_output()->file);
    }
    store_relaxed(&recorder_state, RECORDER_STOPPED);
}
