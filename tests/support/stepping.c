#include "stepping.h"
#include "test.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <ucontext.h>

#define TRAP_FLAG 0x100
#define WORK_TIMEOUT_NANOSECONDS 1000000

static void (*other_work)(void);
static sem_t work_requested, work_done;
static atomic_bool is_busy; /* True until `work_done` has been consumed. */

static bool (*volatile should_run_work)(unsigned instruction);
static atomic_bool is_stepping;
static atomic_uint instruction_count, interruption_count, target_instruction;

static void *run_worker_loop(void *unused)
{
    while (sem_wait(&work_requested) == 0) {
        other_work();
        sem_post(&work_done);
    }
    return unused;
}

/* NOLINTBEGIN(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): this code takes no lock. */
static void request_work(void)
{
    struct timespec deadline;
    atomic_fetch_add(&interruption_count, 1);
    sem_post(&work_requested);
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_nsec += WORK_TIMEOUT_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    atomic_store(&is_busy, sem_clockwait(&work_done, CLOCK_MONOTONIC, &deadline) != 0);
}

static void handle_trap(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    int saved = errno;
    unsigned instruction = atomic_fetch_add(&instruction_count, 1);
    if (atomic_load(&is_busy) && sem_trywait(&work_done) == 0)
        atomic_store(&is_busy, false);
    if (atomic_load(&is_stepping) && !atomic_load(&is_busy) && should_run_work(instruction))
        request_work();
    greg_t *flags = &((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL];
    *flags = atomic_load(&is_stepping) ? *flags | TRAP_FLAG : *flags & ~TRAP_FLAG;
    errno = saved;
}
/* NOLINTEND(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c) */

static void start_other_thread(void)
{
    pthread_t thread;
    struct sigaction action = {.sa_sigaction = handle_trap, .sa_flags = SA_SIGINFO};
    REQUIRE(sigaction(SIGTRAP, &action, NULL) == 0);
    REQUIRE(sem_init(&work_requested, 0, 0) == 0 && sem_init(&work_done, 0, 0) == 0);
    REQUIRE(pthread_create(&thread, NULL, run_worker_loop, NULL) == 0 && pthread_detach(thread) == 0);
}

static void set_work(void (*work)(void))
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_other_thread);
    other_work = work;
}

void run_on_other_thread(void (*work)(void))
{
    set_work(work);
    sem_post(&work_requested);
    REQUIRE(sem_wait(&work_done) == 0);
}

void begin_single_stepping(bool (*should_interrupt)(unsigned instruction), void (*work)(void))
{
    set_work(work);
    should_run_work = should_interrupt;
    atomic_store(&instruction_count, 0);
    atomic_store(&interruption_count, 0);
    atomic_store(&is_stepping, true);
    (void)raise(SIGTRAP);
}

unsigned end_single_stepping(void)
{
    atomic_store(&is_stepping, false);
    if (atomic_exchange(&is_busy, false))
        REQUIRE(sem_wait(&work_done) == 0);
    return atomic_load(&interruption_count);
}

/* Stops single-stepping at the target, so that the rest of the call runs at full speed. */
static bool is_target_instruction(unsigned instruction)
{
    if (instruction != atomic_load(&target_instruction))
        return false;
    atomic_store(&is_stepping, false);
    return true;
}

bool interrupt_once(void (*call)(void), unsigned instruction, void (*work)(void))
{
    atomic_store(&target_instruction, instruction);
    begin_single_stepping(is_target_instruction, work);
    call();
    if (end_single_stepping() > 0)
        return true;
    run_on_other_thread(work);
    return false;
}
