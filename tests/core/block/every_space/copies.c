#include "sizes.h"

SPACE_TEST(copy_works_between_any_spaces_at_any_offset)
{
    static const size_t lengths[] = {1, 1000, 3 * MIB + 1};
    struct mock *device = create_mock("far", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    stow_space *others[] = {space, stow_host(), get_mock_space(device)};
    for (unsigned i = 0; i < COUNT(lengths) * COUNT(others); i++) {
        size_t size = lengths[i % COUNT(lengths)];
        char *block = stow_calloc(space, "here", size + 8, 1);
        char *other_block = stow_alloc(others[i / COUNT(lengths)], "there", size + 5);

        fill_pattern(other_block + 5, size, i);
        assert_ok(stow_copy(block + 3, other_block + 5, size));
        assert_all_bytes(block, 3, 0);
        assert_all_bytes(block + 3 + size, 5, 0);
        assert_ok(stow_copy(other_block, block + 3, size));
        assert_filled(other_block, size, i);
        assert_ok(stow_check_all());
        stow_release(block);
        stow_release(other_block);
    }
}

SPACE_TEST(copy_supports_overlapping_ranges)
{
    static const size_t cases[][2] = {{100, 0}, {100, 1}, {100, 99}, {3 * MIB, 7}, {3 * MIB, MIB}};
    for (unsigned i = 0; i < COUNT(cases); i++) {
        size_t size = cases[i][0];
        size_t shift = cases[i][1];
        char *block = stow_alloc(space, "queue", size + shift);
        fill_pattern(block, size, i);

        assert_ok(stow_copy(block + shift, block, size));
        assert_filled(block + shift, size, i);
        assert_ok(stow_copy(block, block + shift, size));
        assert_filled(block, size, i);
        stow_release(block);
    }
}

SPACE_TEST(memset_writes_only_given_range)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *block = stow_calloc(space, "mask", sizes[i] + 2, 1);

        assert_ok(stow_memset(block + 1, 0x1a5, sizes[i]));
        assert_all_bytes(block, 1, 0);
        assert_all_bytes(block + 1, sizes[i], 0xa5);
        assert_all_bytes(block + 1 + sizes[i], 1, 0);
        stow_release(block);
    }
}

SPACE_TEST(out_of_bounds_range_is_rejected_without_writing)
{
    char buffer[200] = {0};
    char *block = allocate_filled_block(space, "halo", 100, 1);
    capture_reports();

    assert_status(stow_copy(block, buffer, 101), STOW_ERR_BOUNDS);
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"halo\"");
    assert_status(stow_copy(buffer, block + 99, 2), STOW_ERR_BOUNDS);
    assert_status(stow_memset(block + 50, 0, 51), STOW_ERR_BOUNDS);
    assert_status(stow_memset(block + 50, 0, SIZE_MAX), STOW_ERR_BOUNDS);
    assert_status(stow_memset(block + 100, 0, 1), STOW_ERR_BOUNDS);
    assert_status(stow_memset(block - 1, 0, 2), STOW_ERR_BOUNDS);
    assert_filled(block, 100, 1);
    assert_all_bytes(buffer, sizeof buffer, 0);
    assert_ok(stow_check(block));
    stow_release(block);
}

SPACE_TEST(empty_block_accepts_only_empty_copy)
{
    void *empty = stow_alloc(space, "empty", 0);
    capture_reports();

    assert_ok(stow_copy(empty, "x", 0));
    assert_ok(stow_copy(NULL, empty, 0));
    assert_ok(stow_memset(empty, 1, 0));
    assert_status(stow_copy(empty, "x", 1), STOW_ERR_BOUNDS);
    assert_ok(stow_release(empty));
}

SPACE_TEST(copy_rejects_null)
{
    void *block = stow_alloc(space, "halo", 8);
    assert_status(stow_copy(block, NULL, 8), STOW_ERR_INVALID);
    assert_status(stow_copy(NULL, block, 8), STOW_ERR_INVALID);
    assert_status(stow_memset(NULL, 0, 8), STOW_ERR_INVALID);
    stow_release(block);
}
