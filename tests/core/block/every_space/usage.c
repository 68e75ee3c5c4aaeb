#include "sizes.h"

SPACE_TEST(usage_counts_requested_bytes_and_exact_peak)
{
    void *blocks[COUNT(sizes)];
    size_t total = 0;
    for (size_t i = 0; i < COUNT(sizes); i++) {
        blocks[i] = stow_alloc(space, "field", sizes[i]);
        total += sizes[i];
        assert_live(space, total, i + 1);
        ck_assert_uint_gt(get_usage(space).reserved_bytes, total);
    }
    for (size_t i = 0; i < COUNT(sizes); i++)
        stow_release(blocks[i]);
    assert_live(space, 0, 0);
    ck_assert_uint_eq(get_usage(space).peak_bytes, total);
}

SPACE_TEST(peak_includes_small_spike_between_reads)
{
    void *base = stow_alloc(space, "base", 100);
    stow_release(stow_alloc(space, "spike", 33));
    stow_release(stow_alloc(space, "spike", 20));
    stow_release(base);
    ck_assert_uint_eq(get_usage(space).peak_bytes, 133);
}

SPACE_TEST(label_usage_sums_all_sites)
{
    char label_copy[] = "halo";
    void *blocks[] = {
        stow_alloc(space, "halo", 10),
        stow_alloc(space, label_copy, MIB),
        stow_alloc(stow_space_child(space, "part"), "halo", 5),
        stow_alloc(space, "Halo", 7),
        stow_alloc(get_mock_space(create_mock("far", (struct mock_options){.type = STOW_MEMORY_HOST})), "halo", 1),
    };

    ck_assert_uint_eq(get_label_usage(space, "halo").live_bytes, MIB + 15);
    ck_assert_uint_eq(get_label_usage(space, "halo").live_count, 3);
    ck_assert_uint_eq(get_label_usage(NULL, "halo").live_bytes, MIB + 16);
    ck_assert_uint_eq(get_label_usage(space, "never used").live_count, 0);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    ck_assert_uint_eq(get_label_usage(NULL, "halo").live_count, 0);
}

SPACE_TEST(child_usage_is_separate_and_included_in_ancestors)
{
    stow_space *child = stow_space_child(space, "mesh");
    stow_space *grandchild = stow_space_child(child, "edges");
    void *blocks[] = {stow_alloc(space, "a", 100), stow_alloc(child, "b", 20), stow_alloc(grandchild, "c", 3)};

    assert_live(grandchild, 3, 1);
    assert_live(child, 23, 2);
    assert_live(space, 123, 3);
    assert_live(NULL, 123, 3);
    ck_assert_int_eq(stow_space_type(grandchild), stow_space_type(space));
    ck_assert_uint_eq(get_usage(child).reserved_bytes, get_usage(space).reserved_bytes);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    ck_assert_uint_eq(get_usage(child).peak_bytes, 23);
    ck_assert_uint_eq(get_usage(space).peak_bytes, 123);
}

SPACE_TEST(limit_is_exact_to_one_byte)
{
    static const size_t limits[] = {1, 1000, 300 * KIB, 5 * MIB + 1};
    capture_reports();
    for (size_t i = 0; i < COUNT(limits); i++) {
        assert_ok(stow_space_set_limit(space, limits[i]));
        void *largest_block = stow_alloc(space, "most", limits[i] - 1);
        assert_returns_null(stow_alloc(space, "two more", 2), STOW_ERR_NOMEM);
        assert_contains(take_report(STOW_ERR_NOMEM), "two more");
        void *last = stow_alloc(space, "last", 1);
        void *empty = stow_alloc(space, "empty", 0);

        assert_live(space, limits[i], 3);
        ck_assert_uint_eq(get_usage(space).peak_bytes, limits[i]);
        stow_release(largest_block);
        stow_release(last);
        stow_release(empty);
    }
}

SPACE_TEST(late_limit_counts_live_bytes_and_can_be_removed)
{
    capture_reports();
    void *early = allocate_filled_block(space, "early", 1000, 1);
    stow_release(stow_alloc(space, "warm", 1));

    assert_ok(stow_space_set_limit(space, 500));
    assert_returns_null(stow_alloc(space, "warm", 1), STOW_ERR_NOMEM);
    early = stow_realloc(early, 700);
    assert_filled(early, 700, 1);

    assert_ok(stow_space_set_limit(space, SIZE_MAX));
    void *late = stow_alloc(space, "late", MIB);
    assert_live(space, MIB + 700, 2);
    stow_release(early);
    stow_release(late);
}

SPACE_TEST(child_obeys_its_limit_and_parent_limit)
{
    capture_reports();
    stow_space *child = stow_space_child(space, "mesh");
    stow_space_set_limit(space, 1000);
    stow_space_set_limit(child, 600);

    assert_returns_null(stow_alloc(child, "nodes", 601), STOW_ERR_NOMEM);
    void *outer = stow_alloc(space, "matrix", 700);
    assert_returns_null(stow_alloc(child, "nodes", 301), STOW_ERR_NOMEM);
    assert_live(child, 0, 0);
    ck_assert_uint_eq(get_usage(child).peak_bytes, 0);
    void *inner = stow_alloc(child, "nodes", 300);
    assert_live(space, 1000, 2);

    inner = stow_realloc_in(space, NULL, inner, 300);
    assert_live(space, 1000, 2);
    assert_live(child, 0, 0);
    stow_release(inner);
    stow_release(outer);
}
