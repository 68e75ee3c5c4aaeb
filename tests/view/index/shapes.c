/* Index arithmetic of dense, rebased, strided and sliced views. */
#include "support.h"

#include <stowage/view.h>

static int *allocate_sequence(size_t count)
{
    int *data = STOW_NEW(stow_host(), "numbers", int, count);

    for (size_t i = 0; i < count; i++) {
        data[i] = (int)i;
    }
    stow_keep(data);
    return data;
}

TEST(view_is_row_major_at_every_rank)
{
    int *u = allocate_sequence(6561);

    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 10), 7), 7);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 4, 10), 3, 7), 37);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 2, 4, 10), 1, 3, 7), 77);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 3, 2, 4, 10), 2, 1, 3, 7), 237);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 2, 3, 2, 4, 10), 1, 2, 1, 3, 7), 477);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 3, 2, 3, 2, 4, 10), 2, 1, 2, 1, 3, 7), 1437);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 2, 3, 2, 3, 2, 4, 10), 1, 2, 1, 2, 1, 3, 7), 2877);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW(int, u, 2, 2, 3, 2, 3, 2, 4, 10), 1, 0, 2, 1, 2, 1, 3, 7), 4317);
}

TEST(column_major_view_reverses_dimension_order)
{
    int *u = allocate_sequence(6561);

    ck_assert_int_eq(STOW_AT(int, STOW_VIEW_COLUMN_MAJOR(int, u, 10, 4), 7, 3), 37);
    ck_assert_int_eq(STOW_AT(int, STOW_VIEW_COLUMN_MAJOR(int, u, 10, 4, 2, 3, 2, 3, 2, 2), 7, 3, 1, 2, 1, 2, 0, 1),
                     4317);
}

TEST(rebase_shifts_indices)
{
    int *u = allocate_sequence(48);
    const stow_view v = STOW_REBASE(STOW_VIEW(int, u, 6, 8), -2, 1);
    const size_t zero = 0;

    ck_assert_int_eq(STOW_AT(int, v, -2, 1), 0);
    ck_assert_int_eq(STOW_AT(int, v, 3, 8), 47);
    ck_assert_int_eq(STOW_AT(int, v, zero - 1, 1), 8);
    ck_assert_int_eq(STOW_AT(int, STOW_REBASE(v, INT64_MIN, INT64_MAX - 8), INT64_MIN + 5, INT64_MAX - 1), 47);
}

TEST(accessors_return_view_shape)
{
    int *u = allocate_sequence(48);
    const stow_view v = STOW_SUBVIEW(STOW_REBASE(STOW_VIEW(int, u, 6, 8), -2, 1), 1, 8, 3, -2);

    ck_assert_int_eq(stow_view_rank(v), 2);
    ck_assert_ptr_eq(stow_view_data(v), u + 7);
    ck_assert_int_eq(stow_view_lower(v, 0), -2);
    ck_assert_int_eq(stow_view_lower(v, 1), 0);
    ck_assert_int_eq(stow_view_extent(v, 0), 6);
    ck_assert_int_eq(stow_view_extent(v, 1), 3);
    ck_assert_int_eq(stow_view_extent(v, 2), 0);
    ck_assert_int_eq(stow_view_extent(v, -1), 0);
    ck_assert_int_eq(stow_view_stride(v, 0), 8);
    ck_assert_int_eq(stow_view_stride(v, 1), -2);
}

TEST(slice_removes_one_dimension)
{
    const stow_view v = STOW_REBASE(STOW_VIEW(int, allocate_sequence(1000), 10, 10, 10), 0, 1, -1);

    ck_assert_int_eq(STOW_AT(int, STOW_SLICE(v, 0, 4), 6, 5), 456);
    ck_assert_int_eq(STOW_AT(int, STOW_SLICE(v, 1, 6), 4, 5), 456);
    ck_assert_int_eq(STOW_AT(int, STOW_SLICE(STOW_SLICE(v, 2, 5), 0, 4), 6), 456);
}

TEST(indexing_supports_any_element_size)
{
    typedef char three_bytes[3];
    char *u = stow_alloc(stow_host(), "bytes", 1000);

    ck_assert_ptr_eq(&STOW_AT(char, STOW_VIEW(char, u, 3, 5), 2, 1), u + 11);
    ck_assert_ptr_eq(&STOW_AT(short, STOW_VIEW(short, u, 3, 5), 2, 1), u + 22);
    ck_assert_ptr_eq(&STOW_AT(three_bytes, STOW_VIEW(three_bytes, u, 3, 5), 2, 1), u + 33);
    ck_assert_ptr_eq(&STOW_AT(const double, STOW_VIEW(double, u, 3, 5), 2, 1), u + 88);
    ck_assert_ptr_eq(&STOW_AT(double[2], STOW_VIEW(double[2], u, 3, 5), 2, 1), u + 176);
    stow_release(u);
}

TEST(macros_evaluate_each_argument_once)
{
    int *u = allocate_sequence(100);
    int evaluation_counts[12] = {0};
    stow_view v[1];

    v[0] = STOW_VIEW(int, u + evaluation_counts[0]++, 10 + evaluation_counts[1]++, 10);
    ck_assert_int_eq(STOW_AT(int, v[evaluation_counts[2]++], evaluation_counts[3]++, 5), 5);
    v[0] = STOW_REBASE(v[evaluation_counts[4]++], evaluation_counts[5]++, 0);
    v[0] = STOW_SUBVIEW(v[evaluation_counts[6]++], evaluation_counts[7]++, evaluation_counts[8]++,
                        2 + evaluation_counts[9]++, 1 + evaluation_counts[10]++);
    v[0] = STOW_SLICE(v[0], 0, evaluation_counts[11]++);
    for (size_t i = 0; i < COUNT(evaluation_counts); i++) {
        ck_assert_int_eq(evaluation_counts[i], 1);
    }
}

/* The reference model of one dimension. `offsets[i]` is the element offset of index `lower + i`. */
struct axis {
    int64_t lower, extent;
    int offsets[9];
};

static int64_t generate_in_range(uint64_t *seed, int64_t min, int64_t max)
{
    return min + (int64_t)(generate_random(seed) % (uint64_t)(max - min + 1));
}

static int has_index(const struct axis *axis, int64_t index)
{
    return index >= axis->lower && index < axis->lower + axis->extent;
}

static stow_view derive_random_subview(stow_view view, struct axis axes[3], uint64_t *seed)
{
    const int64_t dim = generate_in_range(seed, 0, 2);
    const int64_t first = generate_in_range(seed, -3, 9);
    const int64_t step = generate_in_range(seed, -3, 3);
    const stow_view subview = STOW_SUBVIEW(view, dim, first, generate_in_range(seed, 1, 6), step);
    struct axis axis = {0, subview.dims[dim].extent, {0}};

    if (get_report_count()) {
        take_report(STOW_ERR_BOUNDS);
        return view;
    }
    for (int64_t i = 0; i < axis.extent; i++) {
        REQUIRE(step != 0 && has_index(&axes[dim], first + i * step));
        axis.offsets[i] = axes[dim].offsets[first + i * step - axes[dim].lower];
    }
    axes[dim] = axis;
    return subview;
}

static void check_random_index(stow_view view, const struct axis axes[3], uint64_t *seed)
{
    int64_t indices[3];
    int is_in_bounds = 1;
    int expected = 0;

    for (int d = 0; d < 3; d++) {
        indices[d] = generate_in_range(seed, axes[d].lower - 1, axes[d].lower + axes[d].extent);
        is_in_bounds = is_in_bounds && has_index(&axes[d], indices[d]);
        expected = is_in_bounds ? expected + axes[d].offsets[indices[d] - axes[d].lower] : 0;
    }
    REQUIRE(STOW_AT(int, view, indices[0], indices[1], indices[2]) == expected);
    REQUIRE(get_report_count() == (size_t)!is_in_bounds);
    if (!is_in_bounds) {
        take_report(STOW_ERR_BOUNDS);
    }
}

TEST(random_nested_subviews_match_model)
{
    int *u = allocate_sequence(729);
    uint64_t seed = 5;

    capture_reports();
    for (int iteration = 0; iteration < 300; iteration++) {
        struct axis axes[3];

        for (int d = 0, stride = 81; d < 3; d++, stride /= 9) {
            axes[d] = (struct axis){generate_in_range(&seed, -2, 2), 9, {0}};
            for (int i = 0; i < 9; i++) {
                axes[d].offsets[i] = i * stride;
            }
        }
        stow_view view = STOW_REBASE(STOW_VIEW(int, u, 9, 9, 9), axes[0].lower, axes[1].lower, axes[2].lower);

        for (int i = 0; i < 8; i++) {
            view = derive_random_subview(view, axes, &seed);
            check_random_index(view, axes, &seed);
        }
    }
}
