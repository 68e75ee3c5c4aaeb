/* Steps, regions and marks. */
#include "support.h"
#include "team.h"

static void assert_region(const char *expected)
{
    void *block = stow_alloc(stow_host(), "probe", 8);
    ck_assert_str_eq(get_record(block).region, expected);
    stow_release(block);
}

static void end_step(int thread)
{
    (void)thread;
    stow_step();
}

TEST(steps_count_from_0_across_all_threads)
{
    void *first = stow_alloc(stow_host(), "grid", 8);
    run_threads(3, end_step);
    void *later = stow_alloc(stow_host(), "grid", 8);

    ck_assert_uint_eq(get_record(first).step, 0);
    ck_assert_uint_eq(get_record(later).step, 3);
    stow_release(first);
    stow_release(later);
}

TEST(regions_nest_and_copy_names)
{
    char name[] = "solve";
    assert_region("");
    stow_region_push(name);
    strcpy(name, "halo");
    assert_region("solve");
    stow_region_push(name);
    void *inside = stow_alloc(stow_host(), "buffer", 8);
    stow_region_pop();
    assert_region("solve");
    stow_region_pop();
    assert_region("");

    stow_relabel(inside, "renamed");
    ck_assert_str_eq(get_record(inside).region, "solve/halo");
    stow_release(inside);
    assert_ok(stow_last_error());
}

static void push_region_and_exit(int thread)
{
    (void)thread;
    assert_region("");
    stow_region_push("worker");
    assert_region("worker");
}

TEST(regions_are_thread_local)
{
    stow_region_push("main");
    run_threads(1, push_region_and_exit);
    run_threads(1, push_region_and_exit);
    assert_region("main");
}

TEST(pop_without_region_is_invalid_and_harmless)
{
    stow_region_pop();
    assert_status(stow_last_error(), STOW_ERR_INVALID);
    stow_region_push("solve");
    assert_region("solve");
}

TEST(regions_beyond_64_levels_are_omitted_but_balanced)
{
    char expected[128] = "r";
    for (size_t level = 1; level < 64; level++)
        memcpy(expected + 2 * level - 1, "/r", 3);
    for (int level = 0; level < 1000; level++)
        stow_region_push("r");
    assert_region(expected);

    for (int level = 1; level < 1000; level++)
        stow_region_pop();
    assert_region("r");
}

TEST(overlong_or_null_region_is_omitted_but_balanced)
{
    static char name[5000];
    stow_region_push("outer");
    stow_region_push(memset(name, 'x', sizeof name - 1));
    assert_region("outer");
    stow_region_pop();
    stow_region_push(NULL);
    stow_region_pop();
    assert_region("outer");
}

static void *other_thread_block;

static void allocate_on_other_thread(int thread)
{
    (void)thread;
    other_thread_block = stow_alloc(stow_host(), "theirs", 8);
}

TEST(mark_partitions_blocks_of_all_threads)
{
    void *before = stow_alloc(stow_host(), "before", 8);
    stow_mark mark = stow_mark_now();
    ck_assert_uint_eq(stow_leaks_since(mark, NULL), 0);
    ck_assert_str_eq(capture_leak_report(mark), "");

    run_threads(1, allocate_on_other_thread);
    stow_mark later = stow_mark_now();
    void *main_thread_block = stow_alloc(stow_host(), "mine", 8);
    stow_release(stow_alloc(stow_host(), "gone", 8));
    stow_relabel(before, "renamed");

    ck_assert_uint_eq(stow_leaks_since(0, NULL), 3);
    ck_assert_uint_eq(stow_leaks_since_fd(mark, -1), 2);
    ck_assert_uint_eq(stow_leaks_since(later, NULL), 1);
    assert_contains(capture_leak_report(mark), "\"theirs\"");
    assert_not_contains(capture_leak_report(mark), "renamed");
    stow_release(before);
    stow_release(other_thread_block);
    stow_release(main_thread_block);
}

static pthread_barrier_t barrier;
static stow_mark shared_mark;

static void allocate_before_and_after_mark(int thread)
{
    void *before = stow_alloc(stow_host(), "before", 8);
    pthread_barrier_wait(&barrier);
    if (thread == 0)
        shared_mark = stow_mark_now();
    pthread_barrier_wait(&barrier);
    void *since = stow_alloc(stow_host(), "since", 8);
    pthread_barrier_wait(&barrier);
    ck_assert_uint_eq(stow_leaks_since(shared_mark, NULL), 3);
    assert_not_contains(thread == 0 ? capture_leak_report(shared_mark) : "", "before");
    pthread_barrier_wait(&barrier);
    stow_release(before);
    stow_release(since);
}

TEST(mark_applies_to_threads_already_allocating)
{
    pthread_barrier_init(&barrier, NULL, 3);
    run_threads(3, allocate_before_and_after_mark);
}
