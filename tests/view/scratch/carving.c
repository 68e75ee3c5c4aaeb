/* STOW_CARVE() and scratch plans on the host. */
#include "support.h"

#include <stowage/scratch.h>

struct line {
    alignas(64) char bytes[64];
};

static alignas(64) char memory[8192];

static stow_scratch create_scratch(size_t offset, size_t size)
{
    return stow_scratch_in(stow_scratch_plan(NULL), memory + offset, size);
}

TEST(carve_packs_and_aligns_arrays)
{
    stow_scratch scratch = create_scratch(1, 1000);
    const stow_view flags = STOW_CARVE(char, &scratch, "flags", 3);
    const stow_view tile = STOW_CARVE(double, &scratch, "tile", 2, 3);
    const stow_view lines = STOW_CARVE(struct line, &scratch, "lines", 1);

    ck_assert_ptr_eq(stow_view_data(flags), memory + 1);
    ck_assert_ptr_eq(&STOW_AT(double, tile, 1, 0), memory + 8 + 24);
    ck_assert_ptr_eq(stow_view_data(lines), memory + 64);
    ck_assert_uint_eq(stow_scratch_used(scratch), 127);
}

TEST(carve_accepts_exact_fit_and_rejects_overflow)
{
    stow_scratch scratch = create_scratch(0, 100);

    capture_reports();
    STOW_CARVE(char, &scratch, "flags", 1);
    const int line = __LINE__ + 1;
    const stow_view tile = STOW_CARVE(int, &scratch, "tile", 5, 5);
    const char *report = take_report(STOW_ERR_BOUNDS);

    assert_matches(report, "*no room in team scratch memory for \"tile\"*extents (5, 5)*"
                           "needs 100 bytes from byte 4 of 100*");
    assert_contains(report, stow_labelf("%s:%d", __FILE__, line));
    ck_assert_int_eq(stow_view_rank(tile), 0);
    STOW_AT(int, tile, 0, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"tile\"");
    assert_all_bytes(memory, sizeof memory, 0);

    ck_assert_int_eq(stow_view_rank(STOW_CARVE(int, &scratch, "rest", 24)), 1);
    ck_assert_int_eq(stow_view_rank(STOW_CARVE(int, &scratch, "empty", 0, INT64_MAX)), 2);
    ck_assert_uint_eq(stow_scratch_used(scratch), 100);
    ck_assert_uint_eq(get_report_count(), 0);
}

static const struct {
    int64_t rows, columns;
    const char *expected_message;
} invalid_extents[] = {
    {-1, 4, "extent -1 is negative"},   {-1, -1, "extent -1 is negative"},
    {0, -2, "extent -2 is negative"},   {INT64_C(1) << 32, INT64_C(1) << 32, "overflows"},
    {INT64_C(1) << 61, 1, "overflows"}, {INT64_C(1) << 28, 1, "needs 2*147*483*648 bytes"},
};

TEST_EACH(carve_rejects_invalid_extents_in_scratch_and_plan, invalid_extents)
{
    stow_scratch allocators[] = {create_scratch(0, SIZE_MAX), stow_scratch_plan(stow_host())};

    capture_reports();
    for (size_t i = 0; i < COUNT(allocators); i++) {
        STOW_CARVE(double, &allocators[i], "tile", invalid_extents[row].rows, invalid_extents[row].columns);
        assert_matches(take_report(STOW_ERR_BOUNDS),
                       stow_labelf("*\"tile\"*%s*", invalid_extents[row].expected_message));
        ck_assert_uint_eq(stow_scratch_used(allocators[i]), 0);
    }
}

TEST(invalid_index_reports_scratch_label)
{
    stow_scratch scratch = create_scratch(0, 1000);
    const stow_view tile = STOW_CARVE(int, &scratch, "%n\033tile", 4, 4);

    capture_reports();
    STOW_AT(int, STOW_SLICE(tile, 0, 3), 4) = 1;
    assert_matches(take_report(STOW_ERR_BOUNDS), "*bad index (4) into a view of \"%n?*tile\"*");
    assert_all_bytes(memory, sizeof memory, 0);
}

TEST(carve_reports_null_memory_with_default_label)
{
    stow_scratch scratch = stow_scratch_in(stow_scratch_plan(NULL), NULL, 100);

    capture_reports();
    STOW_CARVE(char, &scratch, NULL, 1);
    assert_matches(take_report(STOW_ERR_BOUNDS), "*\"unlabelled\"*from byte 0 of 0*");
}

TEST(plan_counts_bytes_and_returns_invalid_views)
{
    stow_scratch plan = stow_scratch_plan(NULL);

    capture_reports();
    STOW_CARVE(char, &plan, "flags", 3);
    STOW_AT(double, STOW_CARVE(double, &plan, "tile", 2), 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"tile\"");
    ck_assert_uint_eq(stow_scratch_used(plan), 24);
}

static void carve_random_arrays(stow_scratch *scratch, uint64_t seed)
{
    for (int i = 0; i < 6; i++) {
        const uint64_t kind = generate_random(&seed) % 4, count = generate_random(&seed) % 9;

        if (kind == 0)
            STOW_CARVE(char, scratch, "chars", count);
        else if (kind == 1)
            STOW_CARVE(short, scratch, "shorts", count, 3);
        else if (kind == 2)
            STOW_CARVE(double, scratch, "doubles", count);
        else
            STOW_CARVE(struct line, scratch, "lines", count);
    }
}

TEST(planned_size_suffices_at_any_16_byte_alignment)
{
    capture_reports();
    for (uint64_t seed = 1; seed <= 2000; seed++) {
        stow_scratch plan = stow_scratch_plan(NULL);

        carve_random_arrays(&plan, seed);
        stow_scratch scratch = stow_scratch_in(plan, memory + seed % 4 * 16, stow_scratch_used(plan));

        carve_random_arrays(&scratch, seed);
        REQUIRE(get_report_count() == 0);
    }
}

TEST(serial_code_has_team_size_one)
{
    stow_team_barrier();
    ck_assert_int_eq(stow_team_size(), 1);
    ck_assert_int_eq(stow_team_thread(), 0);
    ck_assert_int_eq(stow_warp_size(), 1);
}
