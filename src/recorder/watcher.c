/* The background thread that serves STOWAGE_RECORD, STOWAGE_DUMP_SIGNAL and `stowage dump`. */
#include "recorder/recorder.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

constexpr int EXIT_DUMP_TIMEOUT_MS = 30000;

static _Atomic uint32_t wakeup_count; /* A futex, whose timeouts use the monotonic clock. */
static _Atomic bool is_start_allowed, is_watcher_running, is_dump_requested;
static _Atomic unsigned active_dump_count;

void wake_watcher(void)
{
    PRESERVE_ERRNO();
    add_release(&wakeup_count, 1);
    syscall(SYS_futex, &wakeup_count, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Only wakes the watcher, because the interrupted thread may hold any lock. */
static void on_dump_signal(int)
{
    store_relaxed(&is_dump_requested, true);
    wake_watcher();
}

/* Keeps the recording current during a large dump, because a scheduler may kill the job before the dump ends. */
static void tick_recorder_if_due(void)
{
    static _Atomic uint64_t next_tick;
    if (get_monotonic_time_us() >= load_relaxed(&next_tick)) {
        uint64_t delay_ms = run_recorder_tick();
        store_relaxed(&next_tick, get_monotonic_time_us() + delay_ms * 1000);
    }
}

static void dump_if_requested(void)
{
    bool expected = true;
    if (likely(!load_acquire(&is_dump_requested)))
        return;
    add_relaxed(&active_dump_count, 1);
    if (compare_exchange_acq_rel(&is_dump_requested, &expected, false))
        write_signal_dump(tick_recorder_if_due);
    sub_release(&active_dump_count, 1);
}

/* After open_dump_queue() has set `is_open`, only the watcher uses the other fields. */
static struct {
    _Atomic bool is_open;
    int fd;
    struct stat identity; /* Detects that the program has closed `fd`. */
    off_t next_offset;
} dump_queue;

void open_dump_queue(void)
{
    dump_queue.fd = move_to_high_descriptor(memfd_create(DUMP_QUEUE_NAME, MFD_CLOEXEC));
    dump_queue.next_offset = 0;
    store_release(&dump_queue.is_open,
                  fchmod(dump_queue.fd, 0600) == 0 && fstat(dump_queue.fd, &dump_queue.identity) == 0);
}

/* Returns -1 if `dump_queue.fd` no longer refers to the queue. */
static off_t get_dump_queue_size(void)
{
    struct stat status;
    bool is_valid = fstat(dump_queue.fd, &status) == 0 && status.st_dev == dump_queue.identity.st_dev &&
                    status.st_ino == dump_queue.identity.st_ino;
    return is_valid ? status.st_size : -1;
}

void close_dump_queue(void)
{
    if (load_acquire(&dump_queue.is_open) && get_dump_queue_size() >= 0)
        close(dump_queue.fd);
    store_relaxed(&dump_queue.is_open, false);
}

/* Writes `state` last, because the command reads `text` as soon as `state` changes. */
static void update_dump_request(const struct dump_request *request, off_t offset)
{
    if (get_dump_queue_size() >= 0 && pwrite(dump_queue.fd, request->text, sizeof request->text,
                                             offset + (off_t)offsetof(struct dump_request, text)) > 0)
        (void)!pwrite(dump_queue.fd, &request->state, sizeof request->state, offset);
}

static void serve_dump_queue(void)
{
    static struct dump_request request;
    if (!load_acquire(&dump_queue.is_open))
        return;
    off_t size = get_dump_queue_size(), offset = dump_queue.next_offset;
    if (size < 0)
        open_dump_queue();
    if (size <= offset || pread(dump_queue.fd, &request, sizeof request, offset) != sizeof request)
        return;
    dump_queue.next_offset += (off_t)sizeof request;
    if (request.state != DUMP_REQUESTED)
        return;
    add_relaxed(&active_dump_count, 1);
    request.state = DUMP_STARTED;
    request.text[sizeof request.text - 1] = '\0';
    update_dump_request(&request, offset);
    write_requested_dump(&request, tick_recorder_if_due);
    update_dump_request(&request, offset);
    sub_release(&active_dump_count, 1);
}

void finish_pending_dumps(void)
{
    dump_if_requested();
    /*
     * The wait is bounded, because a signal handler may call exit() while its thread holds a lock that the dump needs.
     */
    for (int ms = 0; ms < EXIT_DUMP_TIMEOUT_MS && get_fork_depth() == 0 && load_acquire(&active_dump_count) > 0; ms++)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

void dump_if_no_watcher(void)
{
    if (!load_relaxed(&is_watcher_running) || get_fork_depth() > 0)
        dump_if_requested();
}

/* Returns when no other thread is left, so that the watcher does not keep the process alive. */
static void *run_watcher(void *unused)
{
    pthread_setname_np(pthread_self(), "stowage");
    exempt_thread_from_scan();
    do {
        uint32_t expected_count = load_acquire(&wakeup_count);
        dump_if_requested();
        serve_dump_queue();
        struct timespec timeout = {.tv_nsec = (long)run_recorder_tick() * 1000000};
        syscall(SYS_futex, &wakeup_count, FUTEX_WAIT_PRIVATE, expected_count, &timeout, NULL, 0);
    } while (!is_last_running_thread());
    return unused;
}

void start_watcher(void)
{
    bool expected = true;
    if (!compare_exchange_acq_rel(&is_start_allowed, &expected, false))
        return;
    PRESERVE_ERRNO();
    const struct settings *options = get_settings();
    if (options->dump_signal) {
        struct sigaction action = {.sa_handler = on_dump_signal, .sa_flags = SA_RESTART};
        sigemptyset(&action.sa_mask);
        sigaction(options->dump_signal, &action, NULL);
    }
    if (options->dump_signal || options->record) {
        int error = start_background_thread(run_watcher);
        if (error != 0)
            print_warning("samples and dumps will wait for stow_step: cannot create a thread: %s", strerror(error));
        store_relaxed(&is_watcher_running, error == 0);
    }
}

/*
 * Starts the watcher now if the environment requires it, because pthread_create() calls malloc and the library's first
 * use may be inside malloc. Otherwise the settings are not read yet, so that the program can still call setenv().
 */
void enable_watcher(void)
{
    store_release(&is_start_allowed, true);
    if (has_recorder_settings())
        start_watcher();
}
