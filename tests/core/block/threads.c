/* Threads that start, exit and race on the library's internal state. See also every_space/threads.c. */
#include "support.h"
#include "team.h"

#include <limits.h>

enum {
    THREADS = 4
};

static pthread_barrier_t barrier;
static stow_space *found[THREADS][3];

static void make_first_calls(int thread)
{
    stow_release(allocate_filled_block(stow_host(), "first", 100, 1));
    found[thread][0] = stow_space_get("host");
    found[thread][1] = stow_space_child(stow_host(), "mesh");
    found[thread][2] = stow_space_child(found[thread][1], "edges");
}

TEST(concurrent_first_calls_are_safe)
{
    run_threads(THREADS, make_first_calls);
    for (int thread = 1; thread < THREADS; thread++)
        for (size_t i = 0; i < COUNT(found[0]); i++)
            ck_assert(found[0][i] && found[thread][i] == found[0][i]);
}

static pthread_key_t key;
static _Thread_local int destructor_rounds;

/* Sets the key again, so that it also runs in the rounds after Stowage's destructor. */
static void destroy_workspace(void *block)
{
    assert_filled(block, 100, 1);
    assert_ok(stow_release(block));
    stow_region_push("farewell");
    ck_assert_ptr_null(stow_space_get("nowhere"));
    /* Only the kernel orders a later round before the next thread, and sanitizers cannot see that. */
    if (++destructor_rounds < (UNDER_SANITIZER ? 1 : PTHREAD_DESTRUCTOR_ITERATIONS))
        pthread_setspecific(key, allocate_filled_block(stow_host(), stow_labelf("late"), 100, 1));
}

static void allocate_workspace(int thread)
{
    (void)thread;
    pthread_setspecific(key, allocate_filled_block(stow_host(), "workspace", 100, 1));
}

static const int key_order_options[] = {1, 0};

TEST_EACH(thread_specific_destructor_can_release_and_allocate, key_order_options)
{
    if (!key_order_options[row])
        stow_release(stow_alloc(stow_host(), "first", 8));
    pthread_key_create(&key, destroy_workspace);

    for (int round = 0; round < 10; round++)
        run_threads(THREADS, allocate_workspace);
    assert_live(stow_host(), 0, 0);
}

static void *shared;

static void retain_and_release(int thread)
{
    (void)thread;
    for (int round = 0; round < 20000; round++)
        assert_ok(stow_release(stow_retain(shared)));
    stow_retain(shared);
}

TEST(reference_count_is_exact_with_threads)
{
    shared = stow_alloc(stow_host(), "shared", 8);
    run_threads(THREADS, retain_and_release);

    ck_assert_uint_eq(get_record(shared).refs, THREADS + 1);
    assert_ok(stow_check(shared));
    ck_assert_uint_eq(stow_header_of(shared)->refs, THREADS + 1);
    for (int i = 0; i <= THREADS; i++)
        stow_release(shared);
}

static void *contested[3000];
static atomic_size_t successes;

static void release_contested_blocks(int thread)
{
    (void)thread;
    for (size_t i = 0; i < COUNT(contested); i++) {
        if (i % 10 == 0)
            pthread_barrier_wait(&barrier);
        successes += stow_release(contested[i]) == STOW_OK;
    }
}

TEST(concurrent_double_release_is_reported_once)
{
    void *neighbours[COUNT(contested)];
    for (size_t i = 0; i < COUNT(contested); i++) {
        contested[i] = stow_alloc(stow_host(), "contested", 8);
        neighbours[i] = stow_alloc(stow_host(), "neighbour", 8);
    }
    capture_reports();
    pthread_barrier_init(&barrier, NULL, 2);

    run_threads(2, release_contested_blocks);
    ck_assert_uint_eq(successes, COUNT(contested));
    ck_assert_uint_eq(get_report_count(), COUNT(contested));
    assert_live(stow_host(), 8 * COUNT(contested), COUNT(contested));
    for (size_t i = 0; i < COUNT(contested); i++)
        stow_release(neighbours[i]);
}

static atomic_size_t deletions;

static void count_deletion(void *ptr, void *context)
{
    (void)ptr;
    (void)context;
    deletions++;
}

static void adopt_contested_ranges(int thread)
{
    uint64_t state = (uint64_t)thread;
    stow_record record;
    for (int round = 0; round < 3000; round++) {
        char *piece = (char *)shared + 8 + generate_random(&state) % 4 * 8;
        if (stow_adopt(stow_host(), "piece", piece, 8, count_deletion, NULL) == STOW_OK) {
            successes++;
            assert_ok(stow_release(piece));
        }
        REQUIRE(stow_lookup_retain(piece + 1, &record));
        assert_ok(stow_release(record.data));
    }
}

TEST(concurrent_adopt_lookup_and_release_are_safe)
{
    shared = stow_alloc(stow_host(), "pool", 100);
    run_threads(THREADS, adopt_contested_ranges);

    ck_assert_uint_gt(successes, 0);
    ck_assert_uint_eq(deletions, successes);
    ck_assert_uint_eq(get_record(shared).refs, 1);
    assert_live(stow_host(), 100, 1);
    stow_release(shared);
}

static void relabel_shared_block(int thread)
{
    for (int round = 0; round < 2000; round++) {
        assert_ok(stow_relabel(shared, stow_labelf("name %d", round % 2 ? thread : round)));
        assert_ok(stow_check(shared));
    }
}

static const char *const relabel_spaces[] = {"host", "test-device"};

TEST_EACH(concurrent_relabel_and_check_are_safe, relabel_spaces)
{
    shared = stow_alloc(get_test_space(relabel_spaces[row]), "name", 8);
    run_threads(2, relabel_shared_block);

    ck_assert_uint_eq(get_label_usage(NULL, get_record(shared).label).live_count, 1);
    assert_live(NULL, 8, 1);
    assert_ok(stow_release(shared));
}

static void allocate_thread_share(int thread)
{
    void *blocks[1000];
    for (int round = 0; round <= THREADS; round++) {
        int is_allocating = round == thread || round == THREADS;
        for (size_t i = 0; is_allocating && i < COUNT(blocks); i++)
            blocks[i] = stow_alloc(stow_host(), "share", 1000);
        pthread_barrier_wait(&barrier);
        for (size_t i = 0; is_allocating && i < COUNT(blocks); i++)
            stow_release(blocks[i]);
        pthread_barrier_wait(&barrier);
        if (thread == 0) {
            size_t truth = round == THREADS ? THREADS * 1000000 : 1000000;
            size_t peak = get_usage(stow_host()).peak_bytes;
            ck_assert_uint_le(peak > truth ? peak - truth : truth - peak, 256 * KIB * (THREADS - 1));
        }
        pthread_barrier_wait(&barrier);
    }
}

TEST(peak_error_is_within_256_kib_per_extra_thread)
{
    pthread_barrier_init(&barrier, NULL, THREADS);
    run_threads(THREADS, allocate_thread_share);
}

static uint64_t ids[THREADS * 3000];

static void record_ids(int thread)
{
    for (size_t i = (size_t)thread; i < COUNT(ids); i += THREADS) {
        void *block = stow_alloc(stow_host(), "cell", 8);
        ids[i] = get_record(block).id;
        stow_release(block);
    }
}

static int compare_ids(const void *a, const void *b)
{
    return memcmp(a, b, sizeof ids[0]);
}

TEST(ids_are_unique_across_threads)
{
    run_threads(THREADS, record_ids);
    qsort(ids, COUNT(ids), sizeof ids[0], compare_ids);
    for (size_t i = 1; i < COUNT(ids); i++)
        REQUIRE(ids[i] != ids[i - 1]);
}

static void allocate_and_release(uint64_t *state)
{
    stow_release(stow_alloc(stow_host(), "churn", generate_random(state) % 2000));
}

TEST(limit_can_be_set_and_removed_with_running_threads)
{
    capture_reports();
    struct thread_group *group = start_looping_threads(2, allocate_and_release);
    for (int round = 0; round < 500; round++)
        assert_ok(stow_space_set_limit(stow_host(), round % 2 ? MIB : SIZE_MAX));
    join_threads(group);

    ck_assert_uint_eq(get_report_count(), 0);
    void *all = stow_alloc(stow_host(), "all", MIB);
    ck_assert_ptr_nonnull(all);
    assert_returns_null(stow_alloc(stow_host(), "more", 1), STOW_ERR_NOMEM);
    stow_release(all);
}
