/* The pool reuses and returns memory, and its metadata stays bounded. */
#include "support.h"
#include "team.h"

#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

static struct mock *create_counting_space(void)
{
    return create_mock("counted", (struct mock_options){.type = STOW_MEMORY_DEVICE});
}

static const size_t lengths[] = {0, 64, 60 * KIB, 70 * KIB, 500 * KIB, 600 * KIB, 40 * MIB};

TEST_EACH(steady_loop_allocates_from_space_once, lengths)
{
    struct mock *mock = create_counting_space();
    for (int round = 0; round < 200; round++)
        assert_ok(stow_release(stow_alloc(get_mock_space(mock), "scratch", lengths[row])));

    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_ALLOCATE), 1);
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_DEALLOCATE), 0);
}

TEST(small_blocks_share_chunks)
{
    static void *blocks[10000];
    struct mock *mock = create_counting_space();
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(get_mock_space(mock), "cell", 64);

    ck_assert_uint_lt(get_mock_call_count(mock, MOCK_ALLOCATE), COUNT(blocks) / 50);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
}

TEST(small_request_does_not_use_huge_cached_chunk)
{
    stow_space *space = get_mock_space(create_counting_space());
    stow_release(stow_alloc(space, "vast", 40 * MIB));
    stow_record record = get_record(stow_alloc(space, "modest", MIB));

    ck_assert_uint_le(record.base_size, 2 * MIB);
    stow_release(record.data);
}

/* Each round allocates 1 MB, so the total would be 100 MB without reuse. */
static void *batch[1000];

static void release_batch(int thread)
{
    (void)thread;
    for (size_t i = 0; i < COUNT(batch); i++)
        assert_ok(stow_release(batch[i]));
}

static void allocate_batch(int thread)
{
    (void)thread;
    for (size_t i = 0; i < COUNT(batch); i++)
        batch[i] = stow_alloc(stow_host(), "parcel", 1000);
}

TEST(producer_reuses_blocks_released_by_consumers)
{
    for (int round = 0; round < 100; round++) {
        allocate_batch(0);
        run_threads(1, release_batch);
    }
    ck_assert_uint_lt(get_usage(stow_host()).reserved_bytes, 25 * MIB);
}

TEST(memory_of_exited_threads_is_reused)
{
    for (int round = 0; round < 100; round++) {
        run_threads(1, allocate_batch);
        release_batch(0);
    }
    ck_assert_uint_lt(get_usage(stow_host()).reserved_bytes, 25 * MIB);
}

static pthread_barrier_t barrier;
static stow_space *small_space;

static void fill_cache_and_wait(int thread)
{
    for (size_t size = 1000; thread == 0 && size < 300 * KIB; size *= 2)
        stow_release(stow_alloc(small_space, "scratch", size));
    pthread_barrier_wait(&barrier);
    if (thread == 1)
        stow_release(allocate_filled_block(small_space, "whole", 8 * MIB - 4096, 1));
    pthread_barrier_wait(&barrier);
}

TEST(full_space_reclaims_idle_thread_cache)
{
    small_space =
        get_mock_space(create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE, .capacity = 8 * MIB}));
    pthread_barrier_init(&barrier, NULL, 2);
    run_threads(2, fill_cache_and_wait);
}

/* Under a sanitizer, these tests would measure the sanitizer's memory. */
#if !UNDER_SANITIZER
TEST(incremental_growth_does_not_cache_every_old_copy)
{
    struct mock *mock = create_counting_space();
    for (size_t size = MIB; size < 100 * MIB; size += MIB / 4)
        assert_ok(stow_release(stow_alloc(get_mock_space(mock), "history", size)));
    ck_assert_uint_lt(get_mock_allocated_bytes(mock), 1500 * MIB);
}

static size_t get_rss_bytes(void)
{
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    REQUIRE(file && fgets(line, sizeof line, file));
    fclose(file);
    return strtoull(strchr(line, ' '), NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

static void use_new_labels(int first, int count)
{
    for (int i = first; i < first + count; i++) {
        stow_region_push(stow_labelf("step %d", i));
        void *block = stow_alloc(stow_host(), stow_labelf("%0100d", i), 8);
        assert_ok(stow_relabel(block, stow_labelf("%0101d", i)));
        assert_ok(stow_release(block));
        stow_region_pop();
    }
}

static void run_short_thread(int thread)
{
    use_new_labels(thread, 3);
}

TEST(unused_labels_do_not_accumulate_memory)
{
    use_new_labels(0, 50000);
    size_t before = get_rss_bytes();
    use_new_labels(50000, 500000);
    ck_assert_uint_lt(get_rss_bytes(), before + 8 * MIB);
}

TEST(exited_threads_do_not_accumulate_memory)
{
    run_threads(2, run_short_thread);
    size_t before = get_rss_bytes();
    for (int round = 0; round < 1000; round++)
        run_threads(2, run_short_thread);
    ck_assert_uint_lt(get_rss_bytes(), before + 4 * MIB);
}

TEST(trim_returns_block_and_record_memory_to_system)
{
    static void *blocks[400000];
    memset((void *)blocks, 1, sizeof blocks);
    size_t before = get_rss_bytes();
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_host(), "cell", 64);
    ck_assert_uint_gt(get_rss_bytes(), before + 40 * MIB);

    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    assert_ok(stow_space_trim(stow_host()));
    ck_assert_uint_lt(get_rss_bytes(), before + 8 * MIB);
}

TEST(new_block_is_not_touched)
{
    size_t before = get_rss_bytes();
    double *untouched = STOW_NEW(stow_host(), "field", double, 32 * MIB);
    ck_assert_uint_lt(get_rss_bytes(), before + 16 * MIB);
    stow_release(untouched);
}

/* Sets a limit as `ulimit -v` does. Stowage's metadata and reports also run out of memory. */
SCENARIO(exhaust_address_space)
{
    static void *blocks[2000000];
    size_t size = strtoull(argument, NULL, 10);
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){96 * MIB, 96 * MIB}) == 0);

    size_t count = 0;
    while ((blocks[count] = stow_alloc(stow_host(), stow_labelf("patch %zu", count / 8), size)))
        count++;
    REQUIRE(stow_last_error() == STOW_ERR_NOMEM && count * (size + 256) > 32 * MIB);
    assert_live(stow_host(), count * size, count);
    while (count > 0)
        assert_ok(stow_release(blocks[--count]));
    stow_release(allocate_filled_block(stow_host(), "afterwards", 16 * MIB, 1));
}

static const char *const exhausting_sizes[] = {"8", "30000", "3000000"};

TEST_EACH(address_space_exhaustion_is_reported_and_recoverable, exhausting_sizes)
{
    struct process_result run = RUN(exhaust_address_space, exhausting_sizes[row]);
    assert_exit(run, 0);
    assert_contains(run.err, "out of memory");
}

SCENARIO(grow_under_address_space_limit)
{
    size_t limit = strtoull(argument, NULL, 10) * MIB;
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}) == 0);
    void *block = stow_realloc(stow_alloc(stow_host(), "grid", 400 * MIB), 600 * MIB);
    REQUIRE(block != NULL);
    stow_release(block);
    assert_ok(stow_space_trim(stow_host()));
    REQUIRE(stow_keep(stow_alloc(stow_host(), "all", limit - 100 * MIB)) == STOW_OK);
}

static const char *const limits_in_mib[] = {"700", "900", "1100", "1300"};

TEST_EACH(realloc_succeeds_if_address_space_limit_fits_new_size, limits_in_mib)
{
    assert_clean(RUN(grow_under_address_space_limit, limits_in_mib[row]));
}
#endif
