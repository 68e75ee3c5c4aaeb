#include "support.h"

struct deletion {
    int calls;
    void *ptr;
};

static void record_deletion(void *ptr, void *context)
{
    struct deletion *deletion = context;
    deletion->calls++;
    deletion->ptr = ptr;
    ck_assert(!stow_lookup(ptr, NULL) || get_record(ptr).data != ptr);
}

SPACE_TEST(adopted_memory_is_tracked_until_last_release_calls_deleter)
{
    struct deletion deletion = {0};
    char *raw = stow_space_allocate(space, 1000);
    assert_ok(stow_adopt_at(space, "library", raw, 1000, record_deletion, &deletion, "wrap.c", 3));

    stow_record record = get_record(raw + 999);
    ck_assert(record.data == raw && record.size == 1000 && record.space == space);
    ck_assert_uint_eq(record.flags, STOW_RECORD_ADOPTED);
    ck_assert_str_eq(record.label, "library");
    ck_assert_str_eq(record.site, "wrap.c:3");
    ck_assert(!stow_lookup(raw + 1000, NULL));
    ck_assert_int_eq(stow_memory_type_of(raw), stow_space_type(space));
    assert_live(space, 1000, 1);
    ck_assert_uint_eq(stow_leaks_since(0, NULL), 1);

    stow_release(stow_retain(raw));
    ck_assert_int_eq(deletion.calls, 0);
    assert_ok(stow_release(raw));
    ck_assert(deletion.calls == 1 && deletion.ptr == raw);
    assert_live(space, 0, 0);
    stow_space_deallocate(space, raw, 1000);
}

SPACE_TEST(adopt_writes_no_header_or_guard)
{
    char *pool = allocate_filled_block(space, "pool", 1000, 1);

    assert_ok(stow_adopt(space, "piece", pool + 100, 100, NULL, NULL));
    assert_ok(stow_relabel(pool + 100, "part"));
    assert_ok(stow_release(stow_retain(pool + 100)));
    assert_ok(stow_check(pool + 100));
    assert_ok(stow_check_all());
    assert_ok(stow_release(pool + 100));
    assert_filled(pool, 1000, 1);
    stow_release(pool);
}

SPACE_TEST(lookup_finds_innermost_block_and_bytes_count_once)
{
    char *pool = stow_alloc(space, "pool", 1000);
    stow_space_set_limit(space, 1000);
    assert_ok(stow_adopt(space, "arena", pool + 100, 900, NULL, NULL));
    assert_ok(stow_adopt(space, "node", pool + 200, 50, NULL, NULL));

    ck_assert_str_eq(get_record(pool + 99).label, "pool");
    ck_assert_str_eq(get_record(pool + 199).label, "arena");
    ck_assert_str_eq(get_record(pool + 249).label, "node");
    ck_assert_str_eq(get_record(pool + 250).label, "arena");
    ck_assert_uint_eq(get_usage(space).live_bytes, 1000);
    ck_assert_uint_eq(get_usage(space).peak_bytes, 1000);
    ck_assert_uint_eq(get_label_usage(space, "node").live_bytes, 50);

    stow_release(pool + 200);
    ck_assert_str_eq(get_record(pool + 249).label, "arena");
    stow_release(pool + 100);
    ck_assert_str_eq(get_record(pool + 249).label, "pool");
    assert_live(space, 1000, 1);
    stow_release(pool);
}

SPACE_TEST(adopted_inner_range_retains_enclosing_block)
{
    char *pool = allocate_filled_block(space, "pool", 1000, 1);
    assert_ok(stow_adopt(space, "piece", pool + 8, 8, NULL, NULL));

    char *grown = stow_realloc(pool, 1001);
    ck_assert_ptr_ne(grown, pool);
    assert_filled(pool, 1000, 1);
    assert_ok(stow_release(pool + 8));
    ck_assert(!stow_lookup(pool, NULL));
    stow_release(grown);
}

SPACE_TEST(adopt_rejects_partial_overlap_and_same_start)
{
    static const size_t bad[][2] = {{0, 10},    {0, 1000}, {0, 0},   {900, 101}, {100, 50},
                                    {100, 100}, {50, 51},  {199, 2}, {50, 200}};
    char *pool = stow_alloc(space, "pool", 1000);
    assert_ok(stow_adopt(space, "piece", pool + 100, 100, NULL, NULL));

    for (size_t i = 0; i < COUNT(bad); i++)
        assert_status(stow_adopt(space, "bad", pool + bad[i][0], bad[i][1], NULL, NULL), STOW_ERR_INVALID);
    assert_status(stow_adopt(space, "bad", pool - 8, 16, NULL, NULL), STOW_ERR_INVALID);
    ck_assert_uint_eq(get_record(pool).refs, 2);
    ck_assert_uint_eq(get_record(pool + 100).refs, 1);

    assert_ok(stow_adopt(space, "before", pool + 50, 50, NULL, NULL));
    assert_ok(stow_adopt(space, "after", pool + 200, 800, NULL, NULL));
    stow_release(pool + 50);
    stow_release(pool + 100);
    stow_release(pool + 200);
    stow_release(pool);
}

SPACE_TEST(adopt_rejects_null_wraparound_and_exceeded_limit)
{
    struct deletion deletion = {0};
    void *raw = stow_space_allocate(space, 100);
    capture_reports();
    stow_space_set_limit(space, 99);

    assert_status(stow_adopt(NULL, "bad", raw, 1, NULL, NULL), STOW_ERR_INVALID);
    assert_status(stow_adopt(space, "bad", NULL, 1, NULL, NULL), STOW_ERR_INVALID);
    assert_status(stow_adopt(space, "bad", raw, SIZE_MAX, NULL, NULL), STOW_ERR_OVERFLOW);
    assert_status(stow_adopt(space, "bad", raw, 100, record_deletion, &deletion), STOW_ERR_NOMEM);
    ck_assert(!stow_lookup(raw, NULL) && deletion.calls == 0);
    stow_space_deallocate(space, raw, 100);
}

SPACE_TEST(lookup_finds_empty_adopted_range)
{
    char *pool = stow_alloc(space, "pool", 100);
    assert_ok(stow_adopt(space, "empty", pool + 10, 0, NULL, NULL));

    ck_assert_str_eq(get_record(pool + 10).label, "empty");
    ck_assert_str_eq(get_record(pool + 11).label, "pool");
    assert_ok(stow_release(pool + 10));
    stow_release(pool);
}

SPACE_TEST(copy_is_bounded_by_innermost_block)
{
    char *pool = stow_alloc(space, "pool", 1000);
    assert_ok(stow_adopt(space, "piece", pool + 100, 100, NULL, NULL));
    capture_reports();

    assert_ok(stow_memset(pool, 0, 1000));
    assert_status(stow_memset(pool + 100, 0, 101), STOW_ERR_BOUNDS);
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"piece\"");
    stow_release(pool + 100);
    stow_release(pool);
}

SPACE_TEST(realloc_converts_adopted_memory_to_ordinary_block)
{
    struct deletion deletion = {0};
    void *raw = stow_space_allocate(space, 100);
    assert_ok(stow_adopt(space, "library", raw, 100, record_deletion, &deletion));
    fill_pattern(raw, 100, 1);

    void *block = stow_realloc(raw, 90);
    ck_assert_int_eq(deletion.calls, 1);
    ck_assert_uint_eq(get_record(block).flags, 0);
    ck_assert_str_eq(get_record(block).label, "library");
    assert_filled(block, 90, 1);
    assert_live(space, 90, 1);
    assert_ok(stow_check(block));
    stow_release(block);
    stow_space_deallocate(space, raw, 100);
}
