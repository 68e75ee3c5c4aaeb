/* One thread's activity must not affect the results of another thread's valid calls. */
#include <limits.h>
#include <unistd.h>

#include "support.h"
#include "team.h"

static char *adjacent_ranges[2];

static void adopt_and_release_adjacent(uint64_t *state)
{
    char *buffer = adjacent_ranges[generate_random(state) % 2];
    REQUIRE(stow_adopt(stow_host(), "neighbour", buffer, 100, NULL, NULL) == STOW_OK);
    REQUIRE(stow_release(buffer) == STOW_OK);
}

TEST(untracked_memory_is_unaffected_by_adjacent_adoption)
{
    static _Alignas(1024) char memory[300];
    adjacent_ranges[0] = memory;
    adjacent_ranges[1] = memory + 200;
    struct thread_group *group = start_looping_threads(1, adopt_and_release_adjacent);
    for (int i = 0; i < (UNDER_SANITIZER ? 100000 : 3000000); i++) {
        REQUIRE(stow_memset(memory + 100, 0, 8) == STOW_OK);
        REQUIRE(stow_memory_type_of(memory + 100) == STOW_MEMORY_UNREGISTERED);
    }
    join_threads(group);
}

static void check_all_blocks(uint64_t *state)
{
    (void)state;
    REQUIRE(stow_check_all() == STOW_OK);
}

TEST(concurrent_check_does_not_double_charge_realloc)
{
    stow_space_set_limit(stow_host(), 1500);
    void *block = stow_alloc(stow_host(), "mesh", 1000);
    struct thread_group *group = start_looping_threads(1, check_all_blocks);
    for (size_t i = 0; i < (UNDER_SANITIZER ? 20000 : 500000); i++)
        REQUIRE((block = stow_realloc(block, 1000 + i % 2)) != NULL);
    join_threads(group);
    stow_release(block);
}

static struct mock *small_space;
static pthread_barrier_t barrier;

static void fill_cache_or_allocate(int thread)
{
    static void *blocks[20000];
    for (size_t i = 0; thread == 0 && i < COUNT(blocks); i++)
        REQUIRE((blocks[i] = stow_alloc(get_mock_space(small_space), "small", 200)) != NULL);
    for (size_t i = 0; thread == 0 && i < COUNT(blocks); i++)
        stow_release(blocks[i * 7919 % COUNT(blocks)]);
    pthread_barrier_wait(&barrier);
    if (thread == 1) {
        void *large = stow_alloc(get_mock_space(small_space), "large", 15 * MIB);
        REQUIRE(large != NULL);
        stow_release(large);
    }
    pthread_barrier_wait(&barrier);
}

static const stow_memory_type types[] = {STOW_MEMORY_HOST, STOW_MEMORY_PINNED, STOW_MEMORY_DEVICE};

TEST_EACH(full_space_reclaims_idle_thread_cache_of_each_type, types)
{
    small_space = create_mock("small", (struct mock_options){.type = types[row], .capacity = 16 * MIB});
    pthread_barrier_init(&barrier, NULL, 2);
    run_threads(2, fill_cache_or_allocate);
}

#if !UNDER_SANITIZER
static void *fail_and_misuse(void *unused)
{
    char *block = stow_alloc(stow_host(), "grid", 8);
    REQUIRE(stow_alloc(stow_host(), "huge", (size_t)1 << 50) == NULL);
    REQUIRE(stow_release(block + 1) == STOW_ERR_INTERIOR);
    stow_release(block);
    return unused;
}

SCENARIO(report_on_small_stack)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    pthread_attr_setguardsize(&attributes, MIB);
    REQUIRE(pthread_create(&thread, &attributes, fail_and_misuse, NULL) == 0);
    pthread_join(thread, NULL);
}

TEST(reports_fit_minimum_stack_size)
{
    struct process_result run = RUN(report_on_small_stack, "", "STOWAGE_ON_ERROR=continue");
    assert_exit(run, 0);
    assert_contains(run.err, "out of memory for \"huge\"");
    assert_contains(run.err, "1 byte into \"grid\"");
}

static void exit_on_signal(int signal)
{
    (void)signal;
    exit(0); /* NOLINT(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): batch jobs do this. */
}

SCENARIO(exit_from_signal_handler)
{
    stow_alloc(stow_host(), "mesh", 8);
    (void)signal(SIGALRM, exit_on_signal);
    ualarm(2000, 0);
    for (size_t i = 0;; i++)
        stow_release(stow_alloc(stow_host(), stow_labelf("%zu", i), 8));
}

TEST(exit_from_signal_handler_does_not_deadlock)
{
    for (int i = 0; i < 30; i++) {
        struct process_result run = RUN(exit_from_signal_handler, "");
        assert_exit(run, 0);
        ck_assert(strstr(run.err, "\"mesh\"") || strstr(run.err, "no report at exit"));
    }
}
#endif
