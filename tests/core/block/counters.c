/* Peaks and limits with per-thread counters. */
#include "support.h"
#include "team.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    THREAD_COUNT = UNDER_SANITIZER ? 64 : 256
};

static pthread_barrier_t barrier;
static stow_space *space;
static const size_t block_sizes[] = {3000, 70000, 700000};
static size_t block_size;

static void allocate_until_barrier(int thread)
{
    (void)thread;
    void *block = stow_alloc(space, "held", block_size);
    pthread_barrier_wait(&barrier);
    REQUIRE(stow_release(block) == STOW_OK);
}

TEST_EACH(peak_is_within_2_mib_or_one_percent_with_many_threads, block_sizes)
{
    space = stow_space_child(stow_host(), "child");
    block_size = block_sizes[row];
    pthread_barrier_init(&barrier, NULL, THREAD_COUNT);
    run_threads(THREAD_COUNT, allocate_until_barrier);

    size_t expected_peak = THREAD_COUNT * block_size,
           tolerance = expected_peak / 100 > 2 * MIB ? expected_peak / 100 : 2 * MIB;
    ck_assert_uint_ge(get_usage(space).peak_bytes + tolerance, expected_peak);
    ck_assert_uint_ge(get_usage(stow_host()).peak_bytes + tolerance, expected_peak);
    ck_assert_uint_le(get_usage(stow_host()).peak_bytes, expected_peak + tolerance);
    assert_live(stow_host(), 0, 0);
}

static void ignore_report(stow_status status, const char *message, void *context)
{
    (void)status, (void)message, (void)context;
}

static _Atomic size_t success_count;

/* Links each block to the previous one. */
static void fill_limit_and_release(int thread)
{
    void **last = NULL;
    for (void **block; (block = (void **)stow_alloc(space, "filler", 100)); last = block) {
        *block = (void *)last;
        success_count++;
        if (thread == 0)
            stow_release(stow_alloc(space, "passing", 0));
    }
    pthread_barrier_wait(&barrier);
    for (void **previous; last; last = previous) {
        previous = (void **)*last;
        stow_release((void *)last);
    }
}

TEST(limit_is_exact_with_per_thread_slack)
{
    enum {
        BLOCKS = 8000,
        THREADS = 4
    };
    stow_set_error_handler(ignore_report, NULL);
    space = stow_space_child(stow_host(), "child");
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (int round = 0; round < 10; round++) {
        assert_ok(stow_space_set_limit(round % 2 ? space : stow_host(), BLOCKS * 100 + 99));
        assert_ok(stow_space_set_limit(round % 2 ? stow_host() : space, SIZE_MAX));
        success_count = 0;
        run_threads(THREADS, fill_limit_and_release);
        ck_assert_uint_eq(success_count, BLOCKS);
        assert_live(stow_host(), 0, 0);
    }
}

static void allocate_or_probe_limit(int thread)
{
    void *block = thread > 0 ? stow_alloc(stow_host(), "idle", 1000) : NULL;
    pthread_barrier_wait(&barrier);
    if (thread == 0) {
        REQUIRE(!stow_alloc(stow_host(), "too much", 8 * MIB - 3000 + 1));
        REQUIRE((block = stow_alloc(stow_host(), "the rest", 8 * MIB - 3000)));
    }
    pthread_barrier_wait(&barrier);
    stow_release(block);
}

TEST(limit_counts_blocks_of_idle_threads)
{
    stow_set_error_handler(ignore_report, NULL);
    assert_ok(stow_space_set_limit(stow_host(), 8 * MIB));
    pthread_barrier_init(&barrier, NULL, 4);
    run_threads(4, allocate_or_probe_limit);
    ck_assert_uint_eq(get_usage(stow_host()).peak_bytes, 8 * MIB);
}
