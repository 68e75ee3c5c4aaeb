/* Per-thread state, and its interaction with reachability scans. */
#include "base/base.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_DEAD_THREAD_PROBES 8

static THREAD_LOCAL struct thread_local_state *current_thread;

/* All thread states. Those with `is_exiting` set are moved to the front. */
static struct thread_local_state *threads;
static unsigned created_count;

static pthread_key_t exit_key;
static bool has_exit_key;

static _Atomic pid_t scan_exempt_tid;

/*
 * The TLS destructor. The state stays attached until the thread is dead, because other destructors and libc itself may
 * still free memory afterwards.
 */
static void on_thread_exit(void *state)
{
    struct thread_local_state *thread = state;
    /* Re-register once, so that the program's own destructors run first. */
    if (thread->destructor_calls++ == 0 && pthread_setspecific(exit_key, thread) == 0)
        return;
    /* Do not wait for a lock: another library's fork handler may be joining this thread. */
    if (is_fork_in_progress())
        return;
    if (thread->at_exit)
        thread->at_exit(thread->heap);
    acquire_lock(LOCK_THREADS);
    thread->is_exiting = true;
    DL_DELETE(threads, thread);
    DL_PREPEND(threads, thread);
    release_lock(LOCK_THREADS);
}

static bool is_thread_dead(const struct thread_local_state *thread)
{
    return syscall(SYS_tgkill, getpid(), thread->tid, 0) != 0 && errno == ESRCH;
}

/* Rotates the list, so that a thread whose destructor never ran is eventually found too. */
static struct thread_local_state *reuse_dead_thread_state(void)
{
    for (int probe = 0; probe < MAX_DEAD_THREAD_PROBES && threads; probe++) {
        struct thread_local_state *thread = threads;
        DL_DELETE(threads, thread);
        DL_APPEND(threads, thread);
        if (is_thread_dead(thread))
            return thread;
    }
    return NULL;
}

static struct thread_local_state *create_thread_state(void)
{
    struct thread_local_state *thread = allocate_metadata(sizeof *thread);
    if (!thread)
        return NULL;
    thread->number = created_count++;
    DL_APPEND(threads, thread);
    return thread;
}

COLD static struct thread_local_state *attach_thread_state(void)
{
    PRESERVE_ERRNO();
    acquire_lock(LOCK_THREADS);
    if (!has_exit_key)
        has_exit_key = pthread_key_create(&exit_key, on_thread_exit) == 0;
    bool has_destructor = has_exit_key;
    struct thread_local_state *thread = reuse_dead_thread_state();
    if (!thread)
        thread = create_thread_state();
    if (thread) {
        thread->tid = (pid_t)syscall(SYS_gettid);
        thread->destructor_calls = 0;
        thread->is_exiting = false;
        thread->handler_frame = 0;
        thread->message[0] = '\0';
    }
    release_lock(LOCK_THREADS);

    /* Set `current_thread` first, because pthread_setspecific() may call malloc(), which Stowage may intercept. */
    current_thread = thread;
    if (thread && has_destructor)
        pthread_setspecific(exit_key, thread);
    return thread;
}

struct thread_local_state *get_thread_state(void)
{
    return likely(current_thread) ? current_thread : attach_thread_state();
}

void for_each_dead_thread_heap(void (*visit)(void *heap))
{
    PRESERVE_ERRNO();
    struct thread_local_state *thread;
    acquire_lock(LOCK_THREADS);
    DL_FOREACH (threads, thread)
        if (thread->is_exiting && is_thread_dead(thread) && thread->heap)
            visit(thread->heap);
    release_lock(LOCK_THREADS);
}

int start_background_thread(void *(*start_routine)(void *unused))
{
    pthread_t thread;
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    int error = pthread_create(&thread, NULL, start_routine, NULL);
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    if (error == 0)
        pthread_detach(thread);
    return error;
}

void exempt_thread_from_scan(void)
{
    store_relaxed(&scan_exempt_tid, (pid_t)syscall(SYS_gettid));
}

pid_t get_scan_exempt_thread(void)
{
    return load_relaxed(&scan_exempt_tid);
}

/* Other threads were interrupted at an arbitrary instruction by fork(), so their states must never be reused. */
void reset_threads_in_child(void)
{
    threads = NULL;
    store_relaxed(&scan_exempt_tid, 0);
    if (current_thread) {
        current_thread->tid = (pid_t)syscall(SYS_gettid);
        DL_APPEND(threads, current_thread);
    }
}

#define MOVE_POLL_INTERVAL_NS 200000

THREAD_LOCAL volatile unsigned block_move_depth;
_Atomic unsigned waiting_scan_count;

COLD void wait_for_pending_scans(void)
{
    PRESERVE_ERRNO();
    /* If this thread is already in a move or holds a lock, the scan is waiting for it, so blocking would deadlock. */
    bool may_wait = block_move_depth == 0 && !is_any_lock_held();
    while (may_wait && load_relaxed(&waiting_scan_count))
        /* Use the raw system call, because nanosleep() is a cancellation point. */
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = MOVE_POLL_INTERVAL_NS}, NULL);
}
