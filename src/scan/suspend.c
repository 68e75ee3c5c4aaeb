/*
 * Suspends the other threads and reads their registers. A signal would interrupt sleeps and miss the threads that block
 * it, so this uses ptrace. A thread cannot trace its own process, so the tracing is done by a short-lived child that
 * shares the address space: the tracer. Unlike fork(), creating it copies no memory, runs no fork handler, and sends
 * the program no SIGCHLD.
 */
#include "scan/scan.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* A thread cannot stop while it is in uninterruptible disk I/O or waiting for a vfork() child. */
constexpr uint64_t SUSPEND_TIMEOUT_NS = 5000000000;
constexpr long SIGCHLD_TIMEOUT_NS = 5000000;

constexpr size_t TRACER_STACK_SIZE = 64 * KIB;

enum tracer_phase : uint32_t {
    TRACER_EXITED, /* The kernel stores this 0 when the tracer exits for any reason. */
    TRACER_SUSPENDING,
    TRACER_SUSPENDED, /* `thread_suspension.result` is set. */
    TRACER_RESUMING
};

TRACER_CODE static void set_tracer_phase(struct thread_suspension *suspension, enum tracer_phase phase)
{
    store_release(&suspension->phase, phase);
    invoke_syscall(SYS_futex, (long)&suspension->phase, FUTEX_WAKE, 1, 0);
}

/* Uses a shared futex, because the kernel's CLONE_CHILD_CLEARTID wakeup is not private. */
TRACER_CODE static void wait_for_phase_change(struct thread_suspension *suspension, enum tracer_phase phase)
{
    while (load_acquire(&suspension->phase) == phase)
        invoke_syscall(SYS_futex, (long)&suspension->phase, FUTEX_WAIT, phase, 0);
}

TRACER_CODE static struct suspended_thread *get_suspended_thread(const struct thread_suspension *suspension,
                                                                 size_t index)
{
    return (struct suspended_thread *)suspension->threads.items + index;
}

TRACER_CODE static long open_task_directory(const struct thread_suspension *suspension, pid_t tid)
{
    char name[16], *first = name + sizeof name;
    for (*--first = '\0'; tid > 0; tid /= 10)
        *--first = (char)('0' + tid % 10);
    return invoke_syscall(SYS_openat, suspension->task_directory_fd, (long)first, O_RDONLY | O_CLOEXEC, 0);
}

/* A main thread that has called pthread_exit() stays in /proc/self/task as a zombie. */
TRACER_CODE static bool has_thread_exited(const struct thread_suspension *suspension, pid_t tid)
{
    char stat_line[64];
    long directory_fd = open_task_directory(suspension, tid);
    long fd = invoke_syscall(SYS_openat, directory_fd, (long)"stat", O_RDONLY | O_CLOEXEC, 0);
    long length = invoke_syscall(SYS_read, fd, (long)stat_line, sizeof stat_line, 0), name_end = length - 3;
    invoke_syscall(SYS_close, fd, 0, 0, 0);
    invoke_syscall(SYS_close, directory_fd, 0, 0, 0);
    while (name_end > 0 && stat_line[name_end] != ')')
        name_end--;
    if (name_end <= 0)
        return invoke_syscall(SYS_tgkill, suspension->pid, tid, 0, 0) == -ESRCH;
    return stat_line[name_end + 2] == 'Z' || stat_line[name_end + 2] == 'X';
}

TRACER_CODE static pid_t parse_tid(const char *name)
{
    pid_t tid = 0;
    for (; *name >= '0' && *name <= '9'; name++)
        tid = tid * 10 + (*name - '0');
    return tid;
}

/* Updates `other_thread_count` and `is_caller_listed`. `visit` may be NULL. Returns false if the listing fails. */
TRACER_CODE static bool for_each_other_thread(struct thread_suspension *suspension,
                                              void (*visit)(struct thread_suspension *, pid_t))
{
    alignas(struct dirent64) char entries[KIB];
    long length;
    suspension->other_thread_count = 0;
    invoke_syscall(SYS_lseek, suspension->task_directory_fd, 0, SEEK_SET, 0);
    while ((length = invoke_syscall(SYS_getdents64, suspension->task_directory_fd, (long)entries, sizeof entries, 0)) >
           0) {
        for (long next = 0; next < length;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + next);
            pid_t tid = parse_tid(entry->d_name);
            next += entry->d_reclen;
            suspension->is_caller_listed |= tid == suspension->caller_tid;
            if (tid == 0 || tid == suspension->caller_tid || tid == suspension->exempt_tid)
                continue;
            suspension->other_thread_count++;
            if (visit)
                visit(suspension, tid);
        }
    }
    return length == 0;
}

/*
 * Starts at the position of `tid` in the directory listing, whose order is stable, so the first probe usually matches.
 */
TRACER_CODE static bool is_thread_registered(const struct thread_suspension *suspension, pid_t tid)
{
    for (size_t i = 0, count = suspension->threads.count; i < count; i++)
        if (get_suspended_thread(suspension, (i + suspension->other_thread_count - 1) % count)->tid == tid)
            return true;
    return false;
}

/* Tracing pid 0 fails with ESRCH if ptrace is available, and with another error under a seccomp filter. */
TRACER_CODE static bool is_ptrace_available(void)
{
    return invoke_syscall(SYS_ptrace, PTRACE_SEIZE, 0, 0, 0) == -ESRCH;
}

TRACER_CODE static void interrupt_new_thread(struct thread_suspension *suspension, pid_t tid)
{
    if (suspension->result != SUSPEND_OK || is_thread_registered(suspension, tid))
        return;
    if (suspension->threads.count == suspension->threads.capacity) {
        suspension->result = SUSPEND_RETRY;
        return;
    }
    struct suspended_thread *thread = get_suspended_thread(suspension, suspension->threads.count++);
    thread->tid = tid;
    /* The thread may have exited since it was listed, and another process may have reused `tid`. */
    if (invoke_syscall(SYS_tgkill, suspension->pid, tid, 0, 0) == -ESRCH)
        return;
    if (invoke_syscall(SYS_ptrace, PTRACE_SEIZE, tid, 0, 0) == 0) {
        invoke_syscall(SYS_ptrace, PTRACE_INTERRUPT, tid, 0, 0);
        thread->state = THREAD_STOPPING;
    } else if (!has_thread_exited(suspension, tid)) {
        suspension->result = is_ptrace_available() ? SUSPEND_DENIED : SUSPEND_FAILED;
    }
}

TRACER_CODE static bool is_moving_block(const struct thread_suspension *suspension,
                                        const struct suspended_thread *thread)
{
    uint64_t word = 0;
    uintptr_t address = thread->registers.thread_pointer + suspension->move_depth_offset;
    invoke_syscall(SYS_ptrace, PTRACE_PEEKDATA, thread->tid, (long)address, (long)&word);
    return (uint32_t)word != 0;
}

TRACER_CODE static void on_thread_stopped(struct thread_suspension *suspension, struct suspended_thread *thread,
                                          int status)
{
    /* A stop without a ptrace event is a signal-delivery stop, whose signal must be delivered on detach. */
    thread->signal = status >> 16 == 0 ? WSTOPSIG(status) : 0;
    thread->state = THREAD_STOPPED;
    long directory_fd = open_task_directory(suspension, thread->tid);
    if (!read_stopped_thread_registers(thread->tid, (int)directory_fd, &thread->registers))
        suspension->result = SUSPEND_FAILED;
    else if (suspension->result == SUSPEND_OK && is_moving_block(suspension, thread))
        suspension->result = SUSPEND_RETRY;
    invoke_syscall(SYS_close, directory_fd, 0, 0, 0);
}

TRACER_CODE uint64_t read_monotonic_clock_ns(void)
{
    struct timespec now = {0, 0};
    invoke_syscall(SYS_clock_gettime, CLOCK_MONOTONIC, (long)&now, 0, 0);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Returns false if no thread changes state within SIGCHLD_TIMEOUT_NS. */
TRACER_CODE static bool wait_for_sigchld(void)
{
    uint64_t signals = (uint64_t)1 << (SIGCHLD - 1);
    struct timespec timeout = {0, SIGCHLD_TIMEOUT_NS};
    return invoke_syscall(SYS_rt_sigtimedwait, (long)&signals, 0, (long)&timeout, sizeof signals) > 0;
}

TRACER_CODE static void wait_for_thread_stop(struct thread_suspension *suspension, struct suspended_thread *thread,
                                             uint64_t deadline_ns)
{
    while (thread->state == THREAD_STOPPING) {
        int status = 0;
        long found = invoke_syscall(SYS_wait4, thread->tid, (long)&status, __WALL | WNOHANG, 0);
        if (found > 0 && WIFSTOPPED(status)) {
            on_thread_stopped(suspension, thread, status);
        } else if (found == 0 && read_monotonic_clock_ns() > deadline_ns) {
            suspension->result = SUSPEND_TIMED_OUT;
            return;
        } else if (found != 0 || (!wait_for_sigchld() && has_thread_exited(suspension, thread->tid))) {
            thread->state = THREAD_EXITED;
        }
    }
}

/* Repeats until a listing has no new thread, because a thread can create another before it stops. */
TRACER_CODE static void interrupt_all_threads(struct thread_suspension *suspension)
{
    uint64_t deadline_ns = read_monotonic_clock_ns() + SUSPEND_TIMEOUT_NS;
    size_t registered_count;
    do {
        registered_count = suspension->threads.count;
        if (!for_each_other_thread(suspension, interrupt_new_thread))
            suspension->result = SUSPEND_FAILED;
        for (size_t i = registered_count; i < suspension->threads.count; i++)
            wait_for_thread_stop(suspension, get_suspended_thread(suspension, i), deadline_ns);
    } while (suspension->result == SUSPEND_OK && suspension->threads.count > registered_count);
}

/* The tracer's entry point. `argument` is the struct thread_suspension. */
TRACER_CODE static int run_tracer(void *argument)
{
    struct thread_suspension *suspension = argument;
    /* The tracer inherits the program's signal dispositions, which may ignore SIGCHLD or set SA_NOCLDSTOP. */
    static const uint64_t default_action[4];
    invoke_syscall(SYS_rt_sigaction, SIGCHLD, (long)default_action, 0, sizeof(uint64_t));
    invoke_syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL, 0, 0);
    if (invoke_syscall(SYS_getppid, 0, 0, 0, 0) != suspension->pid)
        return 0;
    interrupt_all_threads(suspension);
    set_tracer_phase(suspension, TRACER_SUSPENDED);
    wait_for_phase_change(suspension, TRACER_SUSPENDED);
    for (size_t i = 0; i < suspension->threads.count; i++) {
        const struct suspended_thread *thread = get_suspended_thread(suspension, i);
        if (thread->state == THREAD_STOPPED) {
            restart_interrupted_syscall(thread->tid);
            invoke_syscall(SYS_ptrace, PTRACE_DETACH, thread->tid, 0, thread->signal);
        }
    }
    return 0;
}

/* The remaining functions run in the scanning thread. */

static bool has_substring_in_file(const char *path, const char *substring)
{
    char contents[512];
    return strstr(read_file_prefix(path, contents, sizeof contents), substring) != NULL;
}

static bool is_being_traced(void)
{
    return !has_substring_in_file("/proc/thread-self/status", "TracerPid:\t0\n");
}

/*
 * With ptrace_scope 1, Ubuntu's default, Yama lets a process be traced only by its ancestors and by the one process
 * that it names with PR_SET_PTRACER. That setting cannot be read back, and MPI libraries use it. So it is changed only
 * after ptrace is denied, which proves that the program has not set it to PR_SET_PTRACER_ANY or to an ancestor.
 */
static bool permit_tracer(struct thread_suspension *suspension)
{
    suspension->has_set_ptracer = !is_being_traced() && prctl(PR_GET_DUMPABLE) == 1 &&
                                  has_substring_in_file("/proc/sys/kernel/yama/ptrace_scope", "1") &&
                                  prctl(PR_SET_PTRACER, (unsigned long)suspension->pid) == 0;
    return suspension->has_set_ptracer;
}

static enum suspend_result start_tracer(struct thread_suspension *suspension)
{
    const int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_UNTRACED | CLONE_CHILD_CLEARTID;
    if (!reserve_array(&suspension->threads, 2 * suspension->other_thread_count + 16))
        return SUSPEND_FAILED;
    suspension->result = SUSPEND_OK;
    store_release(&suspension->phase, TRACER_SUSPENDING);
    suspension->tracer_pid = clone(run_tracer, suspension->tracer_stack + TRACER_STACK_SIZE, flags, suspension, NULL,
                                   NULL, &suspension->phase);
    if (suspension->tracer_pid < 0)
        return SUSPEND_FAILED;
    wait_for_phase_change(suspension, TRACER_SUSPENDING);
    return load_acquire(&suspension->phase) == TRACER_SUSPENDED ? suspension->result : SUSPEND_FAILED;
}

static void join_tracer(struct thread_suspension *suspension)
{
    if (suspension->tracer_pid > 0) {
        set_tracer_phase(suspension, TRACER_RESUMING);
        /* waitpid() fails only if one of the program's threads has already reaped the tracer. */
        waitpid(suspension->tracer_pid, NULL, __WALL);
    }
    suspension->tracer_pid = 0;
    destroy_array(&suspension->threads);
}

static enum suspend_result suspend_with_tracer(struct thread_suspension *suspension)
{
    if (!(suspension->tracer_stack = allocate_metadata(TRACER_STACK_SIZE)))
        return SUSPEND_FAILED;
    enum suspend_result result = start_tracer(suspension);
    if (result != SUSPEND_DENIED || !permit_tracer(suspension))
        return result;
    join_tracer(suspension);
    return start_tracer(suspension);
}

static const char *describe_suspend_failure(enum suspend_result result)
{
    if (result == SUSPEND_RETRY)
        return "timed out waiting for another thread to finish realloc";
    if (result == SUSPEND_TIMED_OUT)
        return "timed out suspending another thread";
    if (result == SUSPEND_DENIED && is_being_traced())
        return "other threads cannot be stopped under a debugger";
    return "other threads cannot be stopped, since ptrace is not allowed";
}

enum suspend_result suspend_other_threads(struct thread_suspension *suspension)
{
    *suspension = (struct thread_suspension){.threads = ARRAY_OF(struct suspended_thread),
                                             .pid = getpid(),
                                             .caller_tid = (pid_t)syscall(SYS_gettid),
                                             .exempt_tid = get_scan_exempt_thread(),
                                             .task_directory_fd = open("/proc/self/task", O_RDONLY | O_CLOEXEC),
                                             .move_depth_offset = (uintptr_t)&block_move_depth - read_thread_pointer()};
    /* If the caller is not listed, /proc belongs to another pid namespace and its ids name other processes. */
    if (!for_each_other_thread(suspension, NULL) || !suspension->is_caller_listed) {
        suspension->cause = "the threads cannot be listed in /proc";
        return SUSPEND_FAILED;
    }
    enum suspend_result result = suspension->other_thread_count > 0 ? suspend_with_tracer(suspension) : SUSPEND_OK;
    suspension->cause = result == SUSPEND_OK ? NULL : describe_suspend_failure(result);
    return result;
}

void resume_other_threads(struct thread_suspension *suspension)
{
    join_tracer(suspension);
    if (suspension->has_set_ptracer)
        prctl(PR_SET_PTRACER, 0UL);
    if (suspension->task_directory_fd >= 0)
        close(suspension->task_directory_fd);
    free_metadata(suspension->tracer_stack, TRACER_STACK_SIZE);
}
