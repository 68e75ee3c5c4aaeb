#include "sizes.h"

SPACE_TEST(last_release_frees_block)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *block = stow_alloc(space, "shared", sizes[i]);
        ck_assert_uint_eq(get_record(block).refs, 1);
        ck_assert_ptr_eq(stow_retain(block), block);
        ck_assert_ptr_eq(stow_retain(block), block);
        ck_assert_uint_eq(get_record(block).refs, 3);

        assert_ok(stow_release(block));
        stow_free(block);
        ck_assert_uint_eq(get_record(block).refs, 1);
        assert_live(space, sizes[i], 1);
        assert_ok(stow_release(block));
        ck_assert(!stow_lookup(block, NULL));
        assert_live(space, 0, 0);
    }
}

SPACE_TEST(lookup_retain_retains_through_interior_pointer)
{
    char *block = allocate_filled_block(space, "halo", 100, 1);
    stow_record record;

    ck_assert_int_eq(stow_lookup_retain(block + 99, &record), 1);
    ck_assert_uint_eq(record.refs, 2);
    stow_release(block);
    assert_filled(record.data, 100, 1);
    stow_release(record.data);
    ck_assert_int_eq(stow_lookup_retain(block, &record), 0);
}

SPACE_TEST(ids_are_nonzero_and_unique)
{
    uint64_t ids[300];
    for (size_t i = 0; i < COUNT(ids); i++) {
        void *block = stow_alloc(space, "cell", 8);
        ids[i] = get_record(block).id;
        stow_release(block);
        REQUIRE(ids[i] != 0);
        for (size_t j = 0; j < i; j++)
            REQUIRE(ids[j] != ids[i]);
    }
}

SPACE_TEST(kept_block_is_live_but_not_leak)
{
    void *kept = stow_alloc(space, "table", 100);
    assert_ok(stow_keep(kept));
    assert_ok(stow_keep(kept));

    ck_assert_uint_eq(stow_leaks_since(0, NULL), 0);
    ck_assert_uint_eq(get_record(kept).refs, 1);
    assert_live(space, 100, 1);
    assert_ok(stow_release(kept));

    void *successor = stow_alloc(space, "table", 100);
    ck_assert_uint_eq(get_record(successor).flags, 0);
    stow_release(successor);
}

SPACE_TEST(relabel_moves_usage_between_labels)
{
    void *block = stow_alloc_at(space, "next", 100, "swap.c", 9);
    void *other = stow_alloc(space, "next", 11);
    uint64_t id = get_record(block).id;

    assert_ok(stow_relabel(block, "current"));
    ck_assert_str_eq(get_record(block).label, "current");
    ck_assert_str_eq(get_record(block).site, "swap.c:9");
    ck_assert_uint_eq(get_record(block).id, id);
    ck_assert_str_eq(get_record(other).label, "next");
    ck_assert_uint_eq(get_label_usage(space, "next").live_bytes, 11);
    ck_assert_uint_eq(get_label_usage(space, "current").live_bytes, 100);

    assert_ok(stow_relabel(block, NULL));
    ck_assert_str_eq(get_record(block).label, "swap.c:9");
    assert_ok(stow_check_all());
    stow_release(block);
    stow_release(other);
}
