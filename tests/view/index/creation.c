/* Validation during view creation and derivation, and the resulting reports. */
#include "support.h"

#include <stowage/view.h>

/* Asserts that creating `view` reported `status` with `expected_message`, and that the invalid view is safe to use. */
static void assert_creation_failed(stow_view view, stow_status status, const char *expected_message)
{
    assert_contains(take_report(status), expected_message);
    ck_assert_int_eq(stow_view_rank(view), 0);
    ck_assert_int_eq(stow_view_extent(view, 0), 0);
    ck_assert_ptr_null(stow_view_data(view));

    view = STOW_SLICE(STOW_SUBVIEW(STOW_REBASE(view, 0, 0, 0), 0, 0, 1, 1), 0, 0);
    ck_assert_uint_eq(get_report_count(), 0);
    STOW_AT(double, view, 0, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "the view was never made, or failed to be");
}

static double *allocate_grid(void)
{
    double *u = stow_calloc(stow_host(), "grid", 12, sizeof(double));

    stow_keep(u);
    capture_reports();
    return u;
}

SPACE_TEST(view_creation_rejects_range_past_block_end)
{
    double *u = STOW_NEW(space, "grid", double, 12);

    capture_reports();
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u, 3, 4)), 2);
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u + 4, 2, 4)), 2);
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u + 12, 0, 4)), 2);
    assert_creation_failed(STOW_VIEW(double, u, 13), STOW_ERR_BOUNDS, "\"grid\"");
    assert_creation_failed(STOW_VIEW(double, u + 5, 2, 4), STOW_ERR_BOUNDS, "needs 64 bytes from byte 40");
    assert_creation_failed(STOW_VIEW(double, u + 12, 1), STOW_ERR_BOUNDS, "\"grid\"");
    stow_release(u);
}

SPACE_TEST(empty_block_allows_only_empty_views)
{
    double *u = STOW_NEW(space, "no cells", double, 0);
    const stow_view v = STOW_VIEW(double, u, 0, 4);

    capture_reports();
    ck_assert_int_eq(stow_view_extent(STOW_SLICE(v, 1, 3), 0), 0);
    ck_assert_int_eq(stow_view_rank(STOW_SUBVIEW(v, 0, 0, 0, 1)), 2);
    STOW_AT(double, v, 0, 0) = 1;
    assert_matches(take_report(STOW_ERR_BOUNDS), "*\"no cells\"*dimension 0 is empty*");
    assert_creation_failed(STOW_VIEW(double, u, 1), STOW_ERR_BOUNDS, "\"no cells\"");
    stow_release(u);
}

SPACE_TEST(view_creation_rejects_released_block)
{
    double *u = STOW_NEW(space, "gone", double, 12);

    stow_release(u);
    capture_reports();
    assert_creation_failed(STOW_VIEW(double, u, 3, 4), STOW_ERR_RELEASED, "released");
}

TEST(view_creation_reports_negative_extent)
{
    double *u = allocate_grid();

    assert_creation_failed(STOW_VIEW(double, u, -3, -4), STOW_ERR_BOUNDS, "extent -3 is negative");
    assert_creation_failed(STOW_VIEW(double, u, 0, -1), STOW_ERR_BOUNDS, "extent -1 is negative");
}

TEST(view_creation_reports_size_overflow)
{
    double *u = allocate_grid();
    const int64_t large_extent = INT64_C(1) << 32;
    double stack_array[4];

    assert_creation_failed(STOW_VIEW(double, u, large_extent, large_extent), STOW_ERR_BOUNDS, "overflows");
    assert_creation_failed(STOW_VIEW(double, u, large_extent << 29), STOW_ERR_BOUNDS, "overflows");
    assert_creation_failed(STOW_VIEW(double, stack_array, large_extent << 28), STOW_ERR_BOUNDS, "overflows");
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u, large_extent, large_extent, large_extent, 0)), 4);
}

TEST(null_pointer_allows_only_empty_views)
{
    capture_reports();
    ck_assert_int_eq(stow_view_rank(STOW_SLICE(STOW_VIEW(double, NULL, 0, 4), 1, 2)), 1);
    assert_creation_failed(STOW_VIEW(double, NULL, 3, 4), STOW_ERR_BOUNDS, "null pointer");
}

TEST(view_of_untracked_memory_checks_indices)
{
    double stack_array[12] = {0};
    const stow_view v = STOW_VIEW(double, stack_array, 3, 4);

    capture_reports();
    STOW_AT(double, v, 2, 3) = 5;
    ck_assert(stack_array[11] == 5);
    STOW_AT(double, v, 0, 4) = 5;
    assert_contains(take_report(STOW_ERR_BOUNDS), "untracked memory");
    ck_assert(stack_array[4] == 0);
}

SPACE_TEST(view_creation_accepts_raw_memory)
{
    double *raw = stow_space_allocate(space, 96);

    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, raw, 3, 4)), 2);
    stow_space_deallocate(space, raw, 96);
}

TEST(view_creation_rejects_range_past_adopted_block)
{
    double *u = allocate_grid();

    assert_ok(stow_adopt(stow_host(), "inner", u + 2, 32, NULL, NULL));
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u + 2, 4)), 1);
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u, 12)), 1);
    assert_creation_failed(STOW_VIEW(double, u + 2, 5), STOW_ERR_BOUNDS, "\"inner\"");
    stow_release(u + 2);
}

TEST(rebase_reports_invalid_lower_bounds)
{
    const stow_view v = STOW_VIEW(double, allocate_grid(), 3, 4);

    assert_creation_failed(STOW_REBASE(v, -1), STOW_ERR_BOUNDS, "1 given for a view of rank 2");
    assert_creation_failed(STOW_REBASE(v, 0, INT64_MAX - 3), STOW_ERR_BOUNDS, "overflow");
}

TEST(subview_reports_invalid_arguments)
{
    const stow_view v = STOW_VIEW(double, allocate_grid(), 3, 4);

    assert_creation_failed(STOW_SUBVIEW(v, 2, 0, 1, 1), STOW_ERR_BOUNDS, "there is no dimension 2");
    assert_creation_failed(STOW_SUBVIEW(v, -1, 0, 1, 1), STOW_ERR_BOUNDS, "there is no dimension -1");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 0, -1, 1), STOW_ERR_BOUNDS, "the count is negative");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 0, 2, 0), STOW_ERR_BOUNDS, "the step is 0");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 0, 3, 2), STOW_ERR_BOUNDS, "dimension 1 runs from 0 to 3");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 1, 3, -1), STOW_ERR_BOUNDS, "first 1, count 3, step -1");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 0, 3, INT64_MIN), STOW_ERR_BOUNDS, "\"grid\"");
    assert_creation_failed(STOW_SUBVIEW(v, 1, 0, 5, INT64_C(1) << 62), STOW_ERR_BOUNDS, "\"grid\"");
    ck_assert_int_eq(stow_view_extent(STOW_SUBVIEW(v, 1, 3, 4, -1), 1), 4);
    ck_assert_int_eq(stow_view_extent(STOW_SUBVIEW(v, 1, 1, 2, 2), 1), 2);
}

TEST(slice_reports_invalid_arguments)
{
    const stow_view v = STOW_VIEW(double, allocate_grid(), 3, 4);

    assert_creation_failed(STOW_SLICE(v, 0, 3), STOW_ERR_BOUNDS, "dimension 0 runs from 0 to 2");
    assert_creation_failed(STOW_SLICE(v, 8, 0), STOW_ERR_BOUNDS, "there is no dimension 8");
    assert_creation_failed(STOW_SLICE(STOW_SLICE(v, 0, 0), 0, 0), STOW_ERR_BOUNDS, "needs rank 2 or more");
}
