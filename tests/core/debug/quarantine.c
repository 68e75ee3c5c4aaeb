/* Detection of writes after release by the quarantine. */
#include "support.h"

#include <math.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEBUG "STOWAGE_DEBUG=on"

static const char *const spaces[] = {"host",      "test-child",  "test-device", "test-async-device",
                                     "test-host", "test-pinned", "test-managed"};

static char *make_released_block(stow_space *space, size_t size)
{
    char *block = stow_alloc_at(space, stow_labelf("flux %d", 1), size, "make.c", 10);
    stow_step();
    assert_ok(stow_release_at(block, "drop.c", 20));
    return block;
}

static void write_zero_byte(char *ptr)
{
    *(char *)get_host_address(ptr) = 0;
}

SCENARIO(write_then_check)
{
    const size_t sizes[] = {1, 13, 4099, 5 * MIB};
    capture_reports();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *block = make_released_block(get_test_space(argument), sizes[i]);
        assert_ok(stow_check_all());
        write_zero_byte(block + sizes[i] - 1);
        assert_status(stow_check_all(), STOW_ERR_CORRUPT);
        char expected[256];
        snprintf(expected, sizeof expected,
                 "stowage: write after release of \"flux 1\" (*)\n"
                 "  allocated at make.c:10, step %zu, id *\n  released at drop.c:20, step %zu\n"
                 "  byte %zu was overwritten, found on check at *",
                 i, i + 1, sizes[i] - 1);
        assert_matches(take_report(STOW_ERR_CORRUPT), expected);
        assert_ok(stow_check_all());
    }
}

TEST_EACH(check_all_reports_write_after_release_once, spaces)
{
    assert_clean(RUN(write_then_check, spaces[row], DEBUG));
}

SCENARIO(write_then_allocate_many)
{
    stow_space *space = get_test_space(argument);
    capture_reports();
    char *stale = make_released_block(space, 100);
    write_zero_byte(stale + 7);
    int release_count = 0;
    for (int i = 0; i < 500; i++) {
        char *block = stow_alloc(space, "later", 100);
        REQUIRE(block != stale);
        release_count = stow_release(block) == STOW_ERR_CORRUPT ? i + 1 : release_count;
    }
    ck_assert_int_eq(release_count, 64);
    assert_contains(take_report(STOW_ERR_CORRUPT), "byte 7 was overwritten, found on a later release");
}

TEST_EACH(eviction_reports_corrupted_block_and_prevents_reuse, spaces)
{
    assert_clean(RUN(write_then_allocate_many, spaces[row], DEBUG, "STOWAGE_QUARANTINE=1MiB"));
}

SCENARIO(write_then_exit)
{
    write_zero_byte(make_released_block(stow_host(), 100));
    printf("results");
}

TEST(exit_reports_write_after_release_and_flushes_output)
{
    struct process_result result = RUN(write_then_exit, "", DEBUG);
    assert_exit(result, ABORTED);
    ck_assert_str_eq(result.out, "results");
    ck_assert_str_eq(result.err, "stowage: write after release of \"flux 1\" (host, 100 bytes)\n"
                                 "  allocated at make.c:10, step 0, id 1\n"
                                 "  released at drop.c:20, step 1\n"
                                 "  byte 0 was overwritten, found on exit\n");
}

TEST(release_skips_disabled_or_zero_size_quarantine)
{
    assert_clean(RUN(write_then_exit, ""));
    assert_clean(RUN(write_then_exit, "", DEBUG, "STOWAGE_QUARANTINE=0"));
}

SCENARIO(write_then_fork)
{
    write_zero_byte(make_released_block(stow_host(), 100));
    pid_t child = fork();
    if (child == 0)
        _exit((int)stow_check_all());
    ck_assert_int_eq(wait_for_child(child), 0);
}

TEST(forked_child_ignores_parent_write_after_release)
{
    ck_assert_uint_eq(count_occurrences(RUN(write_then_fork, "", DEBUG).err, "write after release"), 1);
}

SCENARIO(accumulate_after_release)
{
    volatile double *u = (double *)make_released_block(stow_host(), 80);
    capture_reports();
    ck_assert(isnan(u[3]) && isnan(((volatile float *)u)[0]) && isnan(((volatile float *)u)[1]));
    u[3] += 1.0;
    assert_status(stow_check_all(), STOW_ERR_CORRUPT);
    take_report(STOW_ERR_CORRUPT);
}

TEST(released_block_reads_as_nan_and_detects_addition)
{
    assert_clean(RUN(accumulate_after_release, "", DEBUG));
}

SCENARIO(write_through_old_pointer)
{
    char *old = stow_alloc(stow_host(), "grid", 100);
    char *grown = stow_realloc_at(old, 101, "grow.c", 5);
    write_zero_byte(old);
    stow_release(grown);
}

TEST(realloc_quarantines_old_block)
{
    assert_matches(RUN(write_through_old_pointer, "", DEBUG).err,
                   "stowage: write after release of \"grid\"*released at grow.c:5*");
}

SCENARIO(release_twice_after_group_reuse)
{
    char *block = make_released_block(stow_host(), 100);
    /* Use enough labels that the allocation group of `block` is closed and reused. */
    for (int i = 0; i < 6000; i++)
        stow_release(stow_alloc(stow_host(), stow_labelf("other %d", i), 100));
    stow_release_at(block, "again.c", 30);
}

TEST(double_free_report_names_first_release)
{
    ck_assert_str_eq(RUN(release_twice_after_group_reuse, "", DEBUG).err,
                     "stowage: release of the already released block \"flux 1\" (host, 100 bytes)\n"
                     "  allocated at make.c:10, step 0, id 1\n"
                     "  released at drop.c:20, step 1\n"
                     "  release called at again.c:30\n");
}

SCENARIO(release_many_large_blocks)
{
    for (int i = 0; i < 100; i++)
        stow_release(stow_alloc(stow_host(), "large", MIB));
    stow_release(stow_alloc(stow_host(), "too large", 9 * MIB));
    ck_assert_uint_gt(get_usage(stow_host()).reserved_bytes, 6 * MIB);
    ck_assert_uint_le(get_usage(stow_host()).reserved_bytes, 8 * MIB);
    assert_live(stow_host(), 0, 0);
    assert_ok(stow_space_trim(stow_host()));
    ck_assert_uint_eq(get_usage(stow_host()).reserved_bytes, 0);
}

TEST(quarantine_respects_size_limit_and_trim_empties_it)
{
    assert_clean(RUN(release_many_large_blocks, "", DEBUG, "STOWAGE_QUARANTINE=8M", "STOWAGE_CACHE=0"));
}

SCENARIO(fill_small_device)
{
    struct mock_options options = {.type = STOW_MEMORY_DEVICE, .capacity = 10 * MIB, .has_synchronize = 1};
    stow_space *space = get_mock_space(create_mock("small", options));
    for (size_t i = 0; i < 6; i++) {
        void *block = stow_alloc(space, "most of it", (6 + i % 3) * MIB);
        REQUIRE(block != NULL);
        assert_ok(stow_release(block));
    }
}

TEST(alloc_drains_quarantine_when_space_is_full)
{
    assert_clean(RUN(fill_small_device, "", DEBUG));
}

static char *kernel_target;

static void finish_kernel(enum mock_op op, const void *, size_t, void *)
{
    REQUIRE(!kernel_target || op == MOCK_SYNCHRONIZE);
    if (kernel_target)
        write_zero_byte(kernel_target);
    kernel_target = NULL;
}

SCENARIO(release_during_kernel)
{
    struct mock *mock = create_mock("busy", (struct mock_options){.type = STOW_MEMORY_DEVICE, .has_synchronize = 1});
    char *block = stow_alloc(get_mock_space(mock), "field", 100);
    kernel_target = block + 50;
    set_mock_hook(mock, finish_kernel, NULL);
    assert_ok(stow_release(block));
    ck_assert_ptr_null(kernel_target);
    assert_ok(stow_check_all());
}

TEST(release_waits_for_kernel_before_poisoning)
{
    assert_clean(RUN(release_during_kernel, "", DEBUG));
}

SCENARIO(release_on_failing_device)
{
    struct mock *mock = create_mock("flaky", (struct mock_options){.type = STOW_MEMORY_DEVICE, .has_synchronize = 1});
    for (size_t after = 0; after < 24; after++) {
        inject_mock_failures(mock, MOCK_ANY, after, 1);
        assert_ok(stow_release(stow_alloc(get_mock_space(mock), "field", 20000)));
        assert_ok(stow_check_all());
        inject_mock_failures(mock, MOCK_ANY, 0, 0);
        assert_ok(stow_space_trim(get_mock_space(mock)));
        ck_assert_uint_eq(get_mock_allocated_bytes(mock), 0);
    }
}

TEST(device_failure_is_not_reported_as_corruption)
{
    assert_exit(RUN(release_on_failing_device, "", DEBUG), 0);
}
