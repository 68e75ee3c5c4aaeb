#include "sizes.h"

SPACE_TEST(blocks_of_every_size_are_aligned_and_disjoint)
{
    void *blocks[COUNT(sizes)][3];
    for (unsigned i = 0; i < COUNT(sizes); i++)
        for (unsigned j = 0; j < 3; j++)
            blocks[i][j] = allocate_filled_block(space, "field", sizes[i], 3 * i + j);

    assert_ok(stow_check_all());
    for (unsigned i = 0; i < COUNT(sizes); i++) {
        for (unsigned j = 0; j < 3; j++) {
            ck_assert(stow_is_aligned(blocks[i][j], stow_space_alignment(space)));
            assert_filled(blocks[i][j], sizes[i], 3 * i + j);
            assert_ok(stow_release(blocks[i][j]));
        }
    }
    assert_live(space, 0, 0);
}

SPACE_TEST(huge_block_is_fully_usable)
{
    char *block = allocate_filled_block(space, "volume", HUGE_SIZE, 1);

    assert_filled(block, HUGE_SIZE, 1);
    ck_assert_ptr_eq(get_record(block + HUGE_SIZE - 1).data, block);
    ck_assert(!stow_lookup(block + HUGE_SIZE, NULL));
    assert_ok(stow_check(block));
    assert_ok(stow_release(block));
}

SPACE_TEST(default_alignment_is_64_on_host_and_256_elsewhere)
{
    int on_host = strncmp(stow_space_name(space), "host", 4) == 0;
    ck_assert_uint_eq(stow_space_alignment(space), on_host ? 64 : 256);
}

SPACE_TEST(aligned_alloc_accepts_powers_of_two_up_to_2_mib)
{
    static const size_t lengths[] = {0, 100, 70 * KIB, 600 * KIB};
    for (size_t alignment = 1; alignment <= 2 * MIB; alignment *= 2) {
        void *blocks[COUNT(lengths)];
        for (unsigned i = 0; i < COUNT(lengths); i++) {
            blocks[i] = stow_aligned_alloc(space, "tile", alignment, lengths[i]);
            REQUIRE(blocks[i] && stow_is_aligned(blocks[i], alignment));
            REQUIRE(stow_is_aligned(blocks[i], stow_space_alignment(space)));
            fill_pattern(blocks[i], lengths[i], i);
        }
        for (unsigned i = 0; i < COUNT(lengths); i++) {
            assert_filled(blocks[i], lengths[i], i);
            assert_ok(stow_check(blocks[i]));
            assert_ok(stow_release(blocks[i]));
        }
    }
}

SPACE_TEST(aligned_alloc_rejects_other_alignments)
{
    static const size_t bad[] = {0, 3, 96, 2 * MIB + 1, 4 * MIB, SIZE_MAX / 2 + 1, SIZE_MAX};
    for (size_t i = 0; i < COUNT(bad); i++)
        assert_returns_null(stow_aligned_alloc(space, "tile", bad[i], 8), STOW_ERR_INVALID);
}

SPACE_TEST(calloc_zeroes_reused_memory)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (int round = 0; round < 3; round++) {
            void *block = stow_calloc(space, "residual", sizes[i], 1);
            ck_assert_uint_eq(get_record(block).size, sizes[i]);
            assert_all_bytes(block, sizes[i], 0);
            assert_ok(stow_memset(block, 0xff, sizes[i]));
            assert_ok(stow_release(block));
        }
    }
}

SPACE_TEST(new_aligns_array_for_element_type)
{
    struct page {
        _Alignas(4096) char bytes[4096];
    };
    struct page *pages = STOW_NEW(space, "pages", struct page, 3);
    double (*points)[3] = STOW_NEW(space, "points", double[3], 10);

    ck_assert(stow_is_aligned(pages, 4096));
    ck_assert_uint_eq(get_record(pages).size, 3 * sizeof *pages);
    ck_assert_uint_eq(get_record(points).size, 240);
    stow_release(pages);
    stow_release(points);
}

SPACE_TEST(alloc_rejects_overflow_of_count_times_size)
{
    int negative = -1;
    assert_returns_null(stow_calloc(space, "grid", SIZE_MAX / 8 + 2, 8), STOW_ERR_OVERFLOW);
    assert_returns_null(stow_calloc(space, "grid", 4096 * MIB, 4096 * MIB), STOW_ERR_OVERFLOW);
    assert_returns_null(STOW_NEW(space, "grid", double, SIZE_MAX / 8 + 2), STOW_ERR_OVERFLOW);
    assert_returns_null(STOW_NEW(space, "grid", double, negative), STOW_ERR_OVERFLOW);
    assert_contains(stow_last_message(), "grid");
    assert_live(space, 0, 0);
}

SPACE_TEST(alloc_rejects_overflow_of_size_plus_header)
{
    static const size_t slack[] = {0, 1, 8, 31, 32, 40, 63, 64, 255, 256};
    void *block = allocate_filled_block(space, "grid", 100, 1);
    for (size_t i = 0; i < COUNT(slack); i++) {
        assert_returns_null(stow_alloc(space, "grid", SIZE_MAX - slack[i]), STOW_ERR_OVERFLOW);
        assert_returns_null(stow_realloc(block, SIZE_MAX - slack[i]), STOW_ERR_OVERFLOW);
    }
    assert_returns_null(stow_aligned_alloc(space, "grid", 2 * MIB, SIZE_MAX - MIB), STOW_ERR_OVERFLOW);
    assert_filled(block, 100, 1);
    stow_release(block);
}

SPACE_TEST(empty_blocks_are_distinct_and_have_space_and_label)
{
    void *first = stow_alloc(space, "left part", 0);
    void *second = stow_calloc(space, "right part", 0, 8);

    ck_assert_ptr_ne(first, second);
    ck_assert_str_eq(get_record(first).label, "left part");
    ck_assert_str_eq(get_record(second).label, "right part");
    ck_assert_ptr_eq(get_record(first).space, space);
    ck_assert_uint_eq(get_record(first).size, 0);
    ck_assert_int_eq(stow_memory_type_of(first), stow_space_type(space));
    assert_live(space, 0, 2);
    ck_assert_uint_eq(stow_leaks_since(0, NULL), 2);
    assert_ok(stow_release(first));
    assert_ok(stow_release(second));
}

SPACE_TEST(thousands_of_small_blocks_do_not_overlap)
{
    static size_t *blocks[2000];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] = stow_alloc(space, "cell", sizeof i + i % 3 * 100);
        assert_ok(stow_copy(blocks[i], &i, sizeof i));
    }
    assert_ok(stow_check_all());
    for (size_t i = 0; i < COUNT(blocks); i++) {
        size_t found = 0;
        assert_ok(stow_copy(&found, blocks[i], sizeof found));
        REQUIRE(found == i);
        assert_ok(stow_release(blocks[i]));
    }
}

SPACE_TEST(raw_allocations_are_untracked)
{
    void *raw = stow_space_allocate(space, 1000);

    ck_assert_ptr_nonnull(raw);
    ck_assert(!stow_lookup(raw, NULL));
    assert_live(space, 0, 0);
    stow_space_deallocate(space, raw, 1000);
    stow_space_deallocate(space, NULL, 1000);
    assert_ok(stow_last_error());
}

SPACE_TEST(space_get_finds_space_by_full_name)
{
    ck_assert_ptr_eq(stow_space_get(stow_space_name(space)), space);
}

SPACE_TEST(trim_frees_cached_memory_and_preserves_live_blocks)
{
    void *survivor = allocate_filled_block(space, "mesh", 300, 1);
    for (size_t i = 0; i < COUNT(sizes); i++)
        stow_release(stow_alloc(space, "scratch", sizes[i]));

    assert_ok(stow_space_trim(space));
    assert_filled(survivor, 300, 1);
    assert_ok(stow_check(survivor));
    stow_release(survivor);
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(get_usage(space).reserved_bytes, 0);
}
