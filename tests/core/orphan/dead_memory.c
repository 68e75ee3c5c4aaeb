/* Which parts of thread stacks and of malloc's heaps are live, and therefore roots. */
#include <pthread.h>
#include <stdatomic.h>
#include <ucontext.h>
#include <unistd.h>

#include "fixture.h"

static atomic_bool has_started;

/* Leaves the only pointer to a block 16 KiB below the caller's frame. */
NOINLINE static void lose_block_in_dead_frame(void)
{
    void *volatile slots[2048];
    store_pointer(&slots[0], allocate_hidden_block(stow_host(), "lost", 8), 0);
}

static void *lose_block_in_thread(void *should_block)
{
    lose_block_in_dead_frame();
    /* Overwrites the stale values near the stack pointer, where pause() has its frames. */
    explicit_bzero((char[4 *KIB]){}, 4 * KIB);
    for (has_started = true; should_block;)
        pause();
    return NULL;
}

static const struct {
    size_t guard_size;
    enum {
        BLOCKED,
        JOINED,
        EXITED_BUT_NOT_JOINED
    } state;
} threads[] = {{0, BLOCKED}, {0, JOINED}, {0, EXITED_BUT_NOT_JOINED}, {4096, BLOCKED}, {4096, JOINED}};

/* A stack without a guard looks like any other mapping, as every stack does since glibc 2.42. */
TEST_EACH(scan_ignores_dead_frames_of_thread, threads)
{
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setguardsize(&attributes, threads[row].guard_size);
    void *should_block = threads[row].state == BLOCKED ? &thread : NULL;
    REQUIRE(pthread_create(&thread, &attributes, lose_block_in_thread, should_block) == 0);
    if (threads[row].state == JOINED)
        pthread_join(thread, NULL);
    while (!has_started)
        usleep(1000);

    /* The thread may need some time to block or to exit. */
    for (int attempt = 0; attempt < 100 && count_orphans() == 0; attempt++)
        usleep(10000);
    ck_assert_uint_eq(count_orphans(), 1);
    release_all_blocks();
}

static ucontext_t scheduler, fiber;

static bool should_park;

/* Ends the process from the nested stack, or lets the main thread do so. */
static void exit_or_park(void)
{
    for (has_started = true; should_park;)
        pause();
    exit(0);
}

static void handle_signal(int)
{
    exit_or_park();
}

/* A signal frame would otherwise contain the block's address, saved from a register. */
[[gnu::zero_call_used_regs("all")]] NOINLINE static void clear_registers(void)
{
    __asm__ volatile("");
}

NOINLINE static void hold_block_and_switch_stack(hidden_pointer block, bool uses_signal)
{
    void *volatile held;
    store_pointer(&held, block, 0);
    clear_registers();
    if (uses_signal)
        raise(SIGUSR1);
    swapcontext(&scheduler, &fiber);
}

/* The frame that holds the block is below `stack`, and so below the stack pointer at exit. */
static void *run_on_local_stack(void *argument)
{
    char stack[256 * KIB];
    explicit_bzero(stack, sizeof stack);
    bool uses_signal = strstr(argument, "signal");
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    if (uses_signal) {
        sigaltstack(&fiber.uc_stack, NULL);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle_signal, .sa_flags = SA_ONSTACK}, NULL);
    } else {
        makecontext(&fiber, exit_or_park, 0);
    }
    hidden_pointer block = allocate_hidden_block(stow_host(), "held", 8);
    if (strstr(argument, "lose"))
        allocate_hidden_block(stow_host(), "lost", 8);
    clear_dead_stack();
    hold_block_and_switch_stack(block, uses_signal);
    return NULL;
}

SCENARIO(exit_on_local_stack)
{
    pthread_t thread;
    should_park = strstr(argument, "parked");
    if (!strstr(argument, "thread"))
        run_on_local_stack((void *)argument);
    REQUIRE(pthread_create(&thread, NULL, run_on_local_stack, (void *)argument) == 0);
    while (!should_park || !has_started)
        usleep(1000);
}

static const char *const stack_switches[] = {"fiber",         "fiber thread",        "signal",
                                             "signal thread", "fiber parked thread", "signal parked thread"};

TEST_EACH(exit_on_nested_stack_keeps_frames_below_it_live, stack_switches)
{
    struct process_result run = RUN(exit_on_local_stack, stack_switches[row]);

    assert_exit(run, 0);
    assert_matches(run.err, "* all still reachable:\n*\"held\"*");
}

TEST(exit_in_fiber_still_finds_orphan)
{
    assert_matches(RUN(exit_on_local_stack, "fiber lose").err, "* orphaned: *\"lost\"* still reachable: *\"held\"*");
}

/* Freeing more than 16 tables of one size fills the thread cache, so that the others go to the arena's bins. */
static const struct freed_tables {
    size_t size, count;
    bool is_in_thread;
} freed_tables[] = {{96, 1, false},   {96, 40, false}, {600, 40, false}, {5000, 1, false},
                    {5000, 9, false}, {96, 1, true},   {96, 40, true},   {5000, 9, true}};

static void *volatile *volatile tables[41];

/* The last table stays allocated. Returns the number of orphans before and after the others are freed, in `counts`. */
static void *free_tables(void *argument)
{
    static size_t counts[2];
    const struct freed_tables *plan = argument;
    for (size_t i = plan->count + 1; i-- > 0;) {
        tables[i] = calloc(1, plan->size);
        store_pointer(&tables[i][8], allocate_hidden_block(stow_host(), "field", 8), 0);
    }
    counts[0] = count_orphans();
    for (size_t i = 0; i < plan->count; i++)
        free((void *)tables[i]);
    counts[1] = count_orphans();
    return counts;
}

TEST_EACH(scan_ignores_pointers_in_freed_malloc_chunk, freed_tables)
{
    pthread_t thread;
    void *plan = (void *)&freed_tables[row], *counts;
    if (freed_tables[row].is_in_thread)
        REQUIRE(pthread_create(&thread, NULL, free_tables, plan) == 0 && pthread_join(thread, &counts) == 0);
    else
        counts = free_tables(plan);

    ck_assert_uint_eq(((size_t *)counts)[0], 0);
    ck_assert_uint_eq(((size_t *)counts)[1], freed_tables[row].count);
    release_all_blocks();
}
