/* Completes the recording when the process crashes, signals itself, or calls _exit or quick_exit. */
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

#include "intercept/intercept.h"

/* Exceeds twice the recorder's maximum interval between samples. */
static constexpr int RECORDER_TIMEOUT_MS = 2000;

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
static _Atomic bool is_handling_crashes;

/* Allocated in advance, because _exit may be called from a signal handler. */
static const char *exiting_marker_path, *flushed_marker_path;

/*
 * Waits for the recorder's thread to write two samples, since the first may have been taken before this call. Returns
 * false on timeout. The calling thread may hold any lock, so it cannot take a sample itself.
 */
static bool wait_for_recorder_flush(void)
{
    const char *path = intercepted_process.recording_path;
    struct stat previous, current;
    if (!path || getpid() != intercepted_process.pid || stat(path, &previous) != 0)
        return false;
    int sample_count = 0;
    for (int elapsed_ms = 0; sample_count < 2 && elapsed_ms < RECORDER_TIMEOUT_MS; elapsed_ms++) {
        /* libc's nanosleep is a cancellation point. */
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = 1'000'000}, NULL);
        if (stat(path, &current) != 0)
            return false;
        sample_count += current.st_size != previous.st_size;
        previous = current;
    }
    return sample_count == 2;
}

void create_exiting_marker(void)
{
    if (exiting_marker_path && getpid() == intercepted_process.pid)
        (void)!symlink(".", exiting_marker_path);
}

static void on_quick_exit(void)
{
    create_exiting_marker();
    if (flushed_marker_path && wait_for_recorder_flush())
        (void)!symlink(".", flushed_marker_path);
}

void intercept_exit(int status)
{
    on_quick_exit();
    for (;;)
        syscall(SYS_exit_group, status);
}

static void on_crash(int signal_number)
{
    wait_for_recorder_flush();
    NEXT(sigaction)(signal_number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    /* The signal is blocked until this handler returns, so a core file shows the program's own frame. */
    (void)NEXT(raise)(signal_number);
}

static bool is_handled_crash_signal(int signal_number)
{
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++)
        if (crash_signals[i] == signal_number)
            return load_relaxed(&is_handling_crashes);
    return false;
}

/* Substitutes on_crash for SIG_DFL in both directions, so that the program neither sees nor removes that handler. */
int intercept_sigaction(int signal_number, const struct sigaction *action, struct sigaction *previous)
{
    const struct sigaction crash_action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK};
    if (action && action->sa_handler == SIG_DFL && is_handled_crash_signal(signal_number))
        action = &crash_action;
    int result = NEXT(sigaction)(signal_number, action, previous);
    if (result == 0 && previous && previous->sa_handler == on_crash)
        *previous = (struct sigaction){.sa_handler = SIG_DFL};
    return result;
}

sighandler_t intercept_signal(int signal_number, sighandler_t handler)
{
    if (handler == SIG_DFL && is_handled_crash_signal(signal_number))
        handler = on_crash;
    sighandler_t previous = NEXT(signal)(signal_number, handler);
    return previous == on_crash ? SIG_DFL : previous;
}

/* A blocked signal is not fatal: the program may be about to accept it with sigwait. */
static bool is_signal_fatal(int signal_number)
{
    static const int nonfatal_signals[] = {SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    for (size_t i = 0; i < COUNT_OF(nonfatal_signals); i++)
        if (nonfatal_signals[i] == signal_number)
            return false;
    struct sigaction action;
    sigset_t blocked;
    return signal_number > 0 && NEXT(sigaction)(signal_number, NULL, &action) == 0 && action.sa_handler == SIG_DFL &&
           pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, signal_number);
}

int intercept_raise(int signal_number)
{
    if (is_tracking_enabled() && is_signal_fatal(signal_number))
        wait_for_recorder_flush();
    return NEXT(raise)(signal_number);
}

int intercept_kill(pid_t pid, int signal_number)
{
    if (is_tracking_enabled() && (pid == 0 || pid == intercepted_process.pid) && is_signal_fatal(signal_number))
        wait_for_recorder_flush();
    return NEXT(kill)(pid, signal_number);
}

void install_termination_handlers(void)
{
    remove_process_file(FILE_EXITING);
    remove_process_file(FILE_FLUSHED);
    exiting_marker_path = make_run_path(intercepted_process.pid_string, FILE_EXITING);
    flushed_marker_path = make_run_path(intercepted_process.pid_string, FILE_FLUSHED);
    (void)at_quick_exit(on_quick_exit);
    store_relaxed(&is_handling_crashes, true);
    for (size_t i = 0; i < COUNT_OF(crash_signals); i++) {
        /* Setting SIG_DFL again passes through intercept_sigaction, which installs on_crash. */
        struct sigaction action;
        if (sigaction(crash_signals[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL)
            sigaction(crash_signals[i], &action, NULL);
    }
}
