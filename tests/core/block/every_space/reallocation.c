#include "sizes.h"

static size_t get_min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

SPACE_TEST(realloc_between_any_sizes_preserves_common_prefix)
{
    static const size_t steps[] = {0, 1, 100, 104, 5000, 64 * KIB, 500 * KIB, 513 * KIB, 2 * MIB};
    for (unsigned from = 0; from < COUNT(steps); from++) {
        for (unsigned to = 0; to < COUNT(steps); to++) {
            void *block = allocate_filled_block(space, "grid", steps[from], from * 16 + to);
            block = stow_realloc(block, steps[to]);

            stow_record record = get_record(block);
            REQUIRE(record.size == steps[to] && record.space == space && record.refs == 1);
            REQUIRE(strcmp(record.label, "grid") == 0);
            assert_filled(block, get_min_size(steps[from], steps[to]), from * 16 + to);
            assert_ok(stow_memset(block, 0x77, steps[to]));
            assert_ok(stow_check(block));
            assert_live(space, steps[to], 1);
            assert_ok(stow_release(block));
        }
    }
}

SPACE_TEST(realloc_grows_to_huge_size_and_shrinks)
{
    char *block = stow_realloc(allocate_filled_block(space, "volume", 5 * MIB, 1), HUGE_SIZE);
    assert_filled(block, 5 * MIB, 1);
    ck_assert_ptr_eq(get_record(block + HUGE_SIZE - 1).data, block);

    block = stow_realloc(block, MIB);
    assert_filled(block, MIB, 1);
    ck_assert(!stow_lookup(block + MIB, NULL));
    assert_ok(stow_space_trim(space));
    ck_assert_uint_lt(get_usage(space).reserved_bytes, HUGE_SIZE / 2);
    assert_ok(stow_release(block));
}

SPACE_TEST(shrinking_realloc_copies_only_new_size)
{
    void *neighbours[16];
    for (unsigned i = 0; i < COUNT(neighbours); i++)
        neighbours[i] = allocate_filled_block(space, "neighbour", 40, i);
    for (unsigned i = 0; i < COUNT(neighbours); i += 2)
        stow_release(neighbours[i]);

    void *shrunk = stow_realloc(allocate_filled_block(space, "grid", 100 * KIB, 99), 40);

    assert_ok(stow_check_all());
    assert_filled(shrunk, 40, 99);
    for (unsigned i = 1; i < COUNT(neighbours); i += 2) {
        assert_filled(neighbours[i], 40, i);
        stow_release(neighbours[i]);
    }
    stow_release(shrunk);
}

SPACE_TEST(realloc_preserves_shared_block)
{
    static const size_t changes[][2] = {{0, 0}, {5000, 5000}, {5000, 4999}, {MIB, 2 * MIB}};
    for (size_t i = 0; i < COUNT(changes); i++) {
        void *old = stow_retain(allocate_filled_block(space, "grid", changes[i][0], 1));
        uint64_t id = get_record(old).id;
        void *fresh = stow_realloc(old, changes[i][1]);

        ck_assert_ptr_ne(fresh, old);
        assert_filled(fresh, get_min_size(changes[i][0], changes[i][1]), 1);
        fill_pattern(fresh, changes[i][1], 2);
        assert_filled(old, changes[i][0], 1);
        ck_assert_uint_eq(get_record(old).id, id);
        ck_assert_uint_eq(get_record(old).refs, 1);
        assert_live(space, changes[i][0] + changes[i][1], 2);
        stow_release(old);
        stow_release(fresh);
    }
}

SPACE_TEST(realloc_preserves_alignment)
{
    for (size_t alignment = 512; alignment <= 2 * MIB; alignment *= 16) {
        void *block = stow_aligned_alloc(space, "tile", alignment, 10);
        for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
            block = stow_realloc(block, sizes[i * 7 % COUNT(sizes)]);
            REQUIRE(block && stow_is_aligned(block, alignment));
        }
        block = stow_realloc_in(stow_host(), NULL, block, 10);
        ck_assert(stow_is_aligned(block, alignment));
        stow_release(block);
    }
}

SPACE_TEST(realloc_assigns_new_id_site_and_step_even_in_place)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *block = stow_alloc_at(space, "grid", sizes[i], "setup.c", 1);
        uint64_t id = get_record(block).id;
        stow_step();
        stow_mark mark = stow_mark_now();
        block = stow_realloc_at(block, sizes[i], "refine.c", 2);

        ck_assert_uint_ne(get_record(block).id, id);
        ck_assert_str_eq(get_record(block).site, "refine.c:2");
        ck_assert_uint_eq(get_record(block).step, i + 1);
        ck_assert_uint_eq(stow_leaks_since(mark, NULL), 1);
        stow_release(block);
    }
}

SPACE_TEST(realloc_preserves_kept_flag)
{
    void *block = stow_alloc(space, "table", 10);
    assert_ok(stow_keep(block));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        block = stow_realloc(block, sizes[i]);
        ck_assert_uint_eq(get_record(block).flags, STOW_RECORD_KEPT);
    }
    ck_assert_uint_eq(stow_leaks_since(0, NULL), 0);
    stow_release(block);
}

SPACE_TEST(failed_realloc_leaves_block_unchanged)
{
    capture_reports();
    void *block = allocate_filled_block(space, "grid", 5000, 1);
    stow_record before = get_record(block);
    stow_space_set_limit(space, 6000);

    assert_returns_null(stow_realloc(block, 6001), STOW_ERR_NOMEM);
    take_report(STOW_ERR_NOMEM);
    stow_record after = get_record(block);
    ck_assert_mem_eq(&before, &after, sizeof before);
    assert_filled(block, 5000, 1);
    assert_live(space, 5000, 1);
    assert_ok(stow_check(block));
    stow_release(block);
}

SPACE_TEST(realloc_of_unshared_block_charges_only_difference)
{
    capture_reports();
    stow_space_set_limit(space, MIB);
    void *block = stow_realloc(allocate_filled_block(space, "grid", 400 * KIB, 1), MIB);
    assert_filled(block, 400 * KIB, 1);
    block = stow_realloc(block, 100);
    assert_live(space, 100, 1);

    stow_retain(block);
    assert_returns_null(stow_realloc(block, MIB), STOW_ERR_NOMEM);
    ck_assert_uint_eq(get_record(block).refs, 2);
    stow_release(block);
    stow_release(block);
}

SPACE_TEST(null_is_rejected_by_realloc_and_allocated_by_realloc_in)
{
    assert_returns_null(stow_realloc(NULL, 10), STOW_ERR_INVALID);

    void *block = stow_realloc_in(space, "first", NULL, 10);
    ck_assert_ptr_eq(get_record(block).space, space);
    ck_assert_str_eq(get_record(block).label, "first");
    assert_returns_null(stow_realloc_in(NULL, "first", block, 10), STOW_ERR_INVALID);
    stow_release(block);
}

SPACE_TEST(realloc_in_replaces_or_preserves_label)
{
    void *block = stow_realloc_in(space, "fine", stow_alloc(space, "coarse", 100), 100);
    ck_assert_str_eq(get_record(block).label, "fine");
    block = stow_realloc_in(space, NULL, block, 9000);
    ck_assert_str_eq(get_record(block).label, "fine");
    block = stow_realloc_in(space, get_record(block).label, block, 10);
    ck_assert_str_eq(get_record(block).label, "fine");
    ck_assert_uint_eq(get_label_usage(space, "coarse").live_count, 0);
    ck_assert_uint_eq(get_label_usage(space, "fine").live_bytes, 10);
    stow_release(block);
}

SPACE_TEST(realloc_in_moves_block_between_spaces)
{
    static const size_t lengths[] = {0, 1000, 3 * MIB + 1};
    struct mock *device = create_mock("far", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    stow_space *route[] = {stow_host(), space, get_mock_space(device), space, stow_space_child(space, "part"), space};
    for (unsigned i = 0; i < COUNT(lengths); i++) {
        void *block = allocate_filled_block(space, "state", lengths[i], i);
        for (size_t hop = 0; hop < COUNT(route); hop++) {
            block = stow_realloc_in(route[hop], NULL, block, lengths[i]);
            ck_assert_ptr_eq(get_record(block).space, route[hop]);
            ck_assert(stow_is_aligned(block, stow_space_alignment(route[hop])));
            assert_live(route[hop], lengths[i], 1);
            assert_live(NULL, lengths[i], 1);
            assert_ok(stow_check(block));
        }
        assert_filled(block, lengths[i], i);
        ck_assert_str_eq(get_record(block).label, "state");
        stow_release(block);
    }
}
