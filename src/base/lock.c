/* The lock table, its fork handlers, and the process-wide memory barrier. */
#include "base/base.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_FORK_DELAY_US 100000

/* PTHREAD_MUTEX_INITIALIZER is all zeros in glibc and musl, so these mutexes work before constructors run. */
static struct {
    alignas(CACHE_LINE) pthread_mutex_t mutex;
} locks[LOCK_COUNT];

/* Disables locking on this thread: fork handlers of other libraries may allocate while it holds every lock. */
static THREAD_LOCAL bool holds_all_locks;

static _Atomic unsigned current_fork_depth;
static _Atomic bool is_forking;

/* One bit per lock. A bit is set before waiting for the lock, so that a signal handler sees it. */
static THREAD_LOCAL volatile uint64_t held_lock_mask;
static_assert(LOCK_COUNT <= 64, "each lock has a bit");

/* Threads inside block_forks(), and forks that are waiting or in progress. A pending fork delays new blockers. */
static _Atomic unsigned fork_blocker_count, pending_fork_count;

void acquire_lock(enum lock_id lock)
{
    if (unlikely(holds_all_locks))
        return;
    ASSERT(held_lock_mask >> lock == 0);
    held_lock_mask |= (uint64_t)1 << lock;
    pthread_mutex_lock(&locks[lock].mutex);
}

void release_lock(enum lock_id lock)
{
    if (unlikely(holds_all_locks))
        return;
    ASSERT_LOCKED(lock);
    pthread_mutex_unlock(&locks[lock].mutex);
    held_lock_mask &= ~((uint64_t)1 << lock);
}

bool is_lock_held(enum lock_id lock)
{
    return held_lock_mask >> lock & 1;
}

bool is_lock_or_later_held(enum lock_id lock)
{
    return held_lock_mask >> lock != 0;
}

void run_once(_Atomic bool *is_done, enum lock_id lock, void (*initialize)(void))
{
    if (likely(load_acquire(is_done)))
        return;
    acquire_lock(lock);
    if (!load_relaxed(is_done))
        initialize();
    store_release(is_done, true);
    release_lock(lock);
}

bool is_any_lock_held(void)
{
    return held_lock_mask > 0;
}

unsigned get_fork_depth(void)
{
    return load_relaxed(&current_fork_depth);
}

bool is_fork_in_progress(void)
{
    return load_relaxed(&is_forking);
}

void block_forks(void)
{
    while (!holds_all_locks) {
        atomic_fetch_add_explicit(&fork_blocker_count, 1, memory_order_seq_cst);
        if (atomic_load_explicit(&pending_fork_count, memory_order_seq_cst) == 0)
            return;
        unblock_forks();
        while (load_relaxed(&pending_fork_count) > 0)
            sched_yield();
    }
}

void unblock_forks(void)
{
    if (!holds_all_locks)
        atomic_fetch_sub_explicit(&fork_blocker_count, 1, memory_order_release);
}

/* The wait has a timeout: a blocker may be waiting for a libc lock whose holder is waiting for this fork. */
static void wait_for_fork_blockers(void)
{
    uint64_t deadline_us = get_monotonic_time_us() + MAX_FORK_DELAY_US;
    atomic_fetch_add_explicit(&pending_fork_count, 1, memory_order_seq_cst);
    while (atomic_load_explicit(&fork_blocker_count, memory_order_seq_cst) > 0 && get_monotonic_time_us() < deadline_us)
        sched_yield();
}

void acquire_allocator_locks(void)
{
    for (enum lock_id lock = LOCK_RECORDER + 1; lock < LOCK_COUNT; lock++)
        acquire_lock(lock);
    holds_all_locks = true;
}

void release_allocator_locks(void)
{
    holds_all_locks = false;
    for (enum lock_id lock = LOCK_RECORDER + 1; lock < LOCK_COUNT; lock++)
        release_lock(lock);
}

void acquire_locks_before_fork(void)
{
    wait_for_fork_blockers();
    for (enum lock_id lock = 0; lock < LOCK_COUNT; lock++)
        acquire_lock(lock);
    holds_all_locks = true;
    store_relaxed(&is_forking, true);
}

static void release_fork_locks(void)
{
    store_relaxed(&is_forking, false);
    holds_all_locks = false;
    for (enum lock_id lock = 0; lock < LOCK_COUNT; lock++)
        release_lock(lock);
}

void release_locks_in_parent(void)
{
    sub_relaxed(&pending_fork_count, 1);
    release_fork_locks();
}

void release_locks_in_child(void)
{
    add_relaxed(&current_fork_depth, 1);
    /* Both counters refer to threads that do not exist in the child. */
    store_relaxed(&fork_blocker_count, 0);
    store_relaxed(&pending_fork_count, 0);
    release_fork_locks();
}

static bool call_membarrier(int command)
{
    PRESERVE_ERRNO();
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

/* Registration is needed once per process, and a forked child inherits it. */
bool is_process_barrier_available(void)
{
    static _Atomic bool is_initialized, is_available;
    if (!load_acquire(&is_initialized)) {
        store_relaxed(&is_available, call_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
        store_release(&is_initialized, true);
    }
    return load_relaxed(&is_available);
}

void run_process_barrier(void)
{
    if (is_process_barrier_available())
        call_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}
