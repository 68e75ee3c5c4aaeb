/* STOW_FOR: argument evaluation, report locations, and faults with valid indices, such as stale views. */
#include "support.h"

#include <stdio.h>
#include <stowage/view.h>

static int64_t count_call(int *call_count, int64_t value)
{
    ++*call_count;
    return value;
}

static double read_first_element(stow_view view)
{
    return STOW_AT(double, view, 0, 0);
}

TEST(loop_evaluates_bounds_once_and_keeps_listed_views_usable)
{
    double cells[2][3] = {{1, 2, 3}, {4, 5, 6}}, sum = 0;
    const stow_view v = STOW_VIEW(double, cells, 2, 3);
    int call_count = 0;

    STOW_FOR((i, count_call(&call_count, 0), count_call(&call_count, 2)), STOW_REACH(double, v, i, (0, 2)), {
        const stow_view row = STOW_SLICE(v, 0, i);
        const double pair[] = {STOW_AT(double, v, i, 0), STOW_AT(double, row, 2)};
        sum += pair[0] * pair[1] + read_first_element(STOW_WHOLE(v)) * (double)stow_view_extent(v, 1);
    });
    ck_assert_int_eq(call_count, 2);
    ck_assert_double_eq(sum, 3 + 24 + 2 * 3);
}

TEST(loop_fault_reports_line_of_access)
{
    double cells[2];
    const stow_view v = STOW_VIEW(double, cells, 2);
    char expected[32];

    capture_reports();
    (void)snprintf(expected, sizeof expected, "behaviour.c:%d", __LINE__ + 3);
    STOW_FOR((i, 0, 2), STOW_USE(double, v), {
        STOW_AT(double, v, i) = 0;
        STOW_AT(double, v, i + 1) = 1;
        STOW_AT(double, v, i) = 2;
    });
    assert_contains(take_report(STOW_ERR_BOUNDS), expected);
}

static void write_first_element(stow_view v)
{
    STOW_FOR((i, 0, 1), STOW_USE(double, v), { STOW_AT(double, v, i) = 7; });
}

TEST(stale_view_does_not_write_to_reused_address)
{
    double *old = STOW_NEW(stow_host(), "old", double, 8);
    const stow_view v = STOW_VIEW(double, old, 8);
    const uintptr_t address = (uintptr_t)old;
    stow_release(old);
    double *next = stow_calloc(stow_host(), "next", 8, sizeof *next);
    ck_assert((uintptr_t)next == address || UNDER_SANITIZER);

    capture_reports();
    write_first_element(v);
    assert_matches(take_report(STOW_ERR_RELEASED),
                   "*stale view of \"old\"*since released*index (0) is in range*behaviour.c:*");
    STOW_AT(double, stow_view_verified(v), 0) = 7;
    take_report(STOW_ERR_RELEASED);
    ck_assert_double_eq(next[0], 0);
    stow_release(next);
}

static const size_t new_sizes[] = {8, 64, 72, MIB};

TEST_EACH(loop_detects_reallocation_in_place_or_moved, new_sizes)
{
    double *u = stow_calloc(stow_host(), "u", 8, sizeof *u);
    const stow_view v = STOW_VIEW(double, u, 8);
    u = stow_realloc(u, new_sizes[row]);

    capture_reports();
    STOW_FOR((i, 0, 1), STOW_SPAN(double, v), { STOW_AT(double, v, i) = 7; });
    take_report(STOW_ERR_RELEASED);
    ck_assert_double_eq(u[0], 0);
    stow_release(u);
}

TEST(view_stays_valid_while_block_has_references)
{
    double *u = stow_calloc(stow_host(), "u", 8, sizeof *u);
    const stow_view v = STOW_VIEW(double, u + 2, 4);
    stow_relabel(stow_retain(u), "renamed");
    stow_release(stow_realloc(u, 4096));

    write_first_element(v);
    ck_assert_double_eq(u[2], 7);
    stow_release(u);
}

SCENARIO(index_view_after_release)
{
    double *u = stow_calloc(stow_host(), "u", 8, sizeof *u);
    const stow_view v = STOW_SUBVIEW(STOW_VIEW(double, u, 8), 0, 1, 3, 2);

    capture_reports();
    STOW_FOR((i, 0, 2), STOW_USE(double, v), {
        if (i == 1)
            stow_release(u);
        STOW_AT(double, v, i) = 1;
    });
    assert_contains(take_report(STOW_ERR_RELEASED), "index (1) is in range");
    STOW_AT(double, v, 2) = 1;
    assert_contains(take_report(STOW_ERR_RELEASED), "stale view of \"u\" (host, 64 bytes)");
    STOW_AT(double, v, 3) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "bad index (3)");
    assert_ok(stow_check_all());
}

TEST(debug_mode_detects_release_at_every_access)
{
    assert_clean(RUN(index_view_after_release, "", "STOWAGE_DEBUG=1"));
}

SCENARIO(index_device_view_on_host)
{
    double *u = STOW_NEW(get_test_space(argument), "u", double, 8);
    const stow_view v = STOW_VIEW(double, u, 8);

    STOW_AT(double, v, 3) = 1;
    write_first_element(v);
    stow_release(u);
}

TEST(debug_mode_reports_host_access_to_device_view)
{
    const struct process_result result =
        RUN(index_device_view_on_host, "test-device", "STOWAGE_DEBUG=1", "STOWAGE_ON_ERROR=continue");
    assert_exit(result, 0);
    assert_matches(result.err, "*host access to a device's view of \"u\"*index (3)*index (0)*");
    assert_clean(RUN(index_device_view_on_host, "test-pinned", "STOWAGE_DEBUG=1"));
}

TEST(halo_check_does_not_wrap_at_minimum_lower_bound)
{
    double cell = 0;
    const stow_view v = STOW_REBASE(STOW_VIEW(double, &cell, 1), INT64_MIN);

    capture_reports();
    STOW_FOR((i, 5, 6), STOW_HALO(double, v, 2), { STOW_AT(double, v, i) = 1; });
    take_report(STOW_ERR_BOUNDS);
}
