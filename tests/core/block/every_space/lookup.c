#include "sizes.h"

SPACE_TEST(lookup_finds_block_from_first_to_last_byte)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t size = sizes[i];
        char *block = stow_alloc(space, "grid", size);

        ck_assert_ptr_eq(get_record(block).data, block);
        ck_assert_ptr_eq(get_record(block + size / 2).data, block);
        ck_assert_ptr_eq(get_record(block + size - (size > 0)).data, block);
        ck_assert(!stow_lookup(block + size + (size == 0), NULL));
        ck_assert(!stow_lookup(block - 1, NULL));
        ck_assert(!stow_lookup(stow_header_of(block), NULL));
        ck_assert_int_eq(stow_memory_type_of(block + size / 2), stow_space_type(space));
        stow_release(block);
    }
    assert_ok(stow_last_error());
}

SPACE_TEST(lookup_fills_every_record_field)
{
    stow_step();
    stow_region_push("assemble");
    char *block = stow_alloc_at(space, "matrix", 800, "fem.c", 41);
    stow_region_pop();

    stow_record record;
    memset(&record, 0xff, sizeof record);
    ck_assert_int_eq(stow_lookup(block + 5, &record), 1);
    ck_assert_ptr_eq(record.data, block);
    ck_assert_uint_eq(record.size, 800);
    ck_assert_str_eq(record.label, "matrix");
    ck_assert_ptr_eq(record.space, space);
    ck_assert_uint_eq(record.refs, 1);
    ck_assert_uint_eq(record.flags, 0);
    ck_assert_str_eq(record.site, "fem.c:41");
    ck_assert_uint_eq(record.step, 1);
    ck_assert_str_eq(record.region, "assemble");
    stow_release(block);
}

SPACE_TEST(base_range_contains_block_and_header)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        stow_record record = get_record(stow_alloc(space, "ipc", sizes[i]));
        uintptr_t base = (uintptr_t)record.base;

        ck_assert_uint_le(base, (uintptr_t)stow_header_of(record.data));
        ck_assert_uint_gt(base + record.base_size, (uintptr_t)record.data + sizes[i]);
        ck_assert_uint_le(record.base_size, get_usage(space).reserved_bytes);
        stow_release(record.data);
    }
}

struct totals {
    size_t count;
    size_t bytes;
    size_t stop_at;
};

static int accumulate_totals(const stow_record *record, void *context)
{
    struct totals *totals = context;
    totals->bytes += record->size;
    return ++totals->count == totals->stop_at;
}

static int release_visited(const stow_record *record, void *context)
{
    (void)context;
    assert_ok(stow_release(record->data));
    return 0;
}

static size_t allocate_every_size(stow_space *space)
{
    size_t total = 0;
    for (size_t i = 0; i < COUNT(sizes); i++) {
        ck_assert_ptr_nonnull(stow_alloc(space, "field", sizes[i]));
        total += sizes[i];
    }
    return total;
}

SPACE_TEST(foreach_visits_each_block_of_space_and_children_once)
{
    stow_space *child = stow_space_child(space, "part");
    size_t total = allocate_every_size(space) + 5;
    stow_alloc(child, "child_totals", 5);
    stow_alloc(get_mock_space(create_mock("far", (struct mock_options){.type = STOW_MEMORY_DEVICE})), "elsewhere", 9);
    stow_release(stow_alloc(space, "gone", 1000));

    struct totals space_totals = {0};
    struct totals child_totals = {0};
    struct totals all = {0};
    assert_ok(stow_foreach(space, accumulate_totals, &space_totals));
    assert_ok(stow_foreach(child, accumulate_totals, &child_totals));
    assert_ok(stow_foreach(NULL, accumulate_totals, &all));
    ck_assert(space_totals.count == COUNT(sizes) + 1 && space_totals.bytes == total);
    ck_assert(child_totals.count == 1 && child_totals.bytes == 5);
    ck_assert(all.count == COUNT(sizes) + 2 && all.bytes == total + 9);
    ck_assert_uint_eq(stow_print_records(NULL, space, 0), space_totals.count);
    ck_assert_uint_eq(stow_print_records_fd(-1, NULL, 1), all.count);
    assert_ok(stow_foreach(NULL, release_visited, NULL));
}

SPACE_TEST(foreach_stops_when_visitor_returns_nonzero)
{
    allocate_every_size(space);
    struct totals totals = {.stop_at = 3};

    assert_ok(stow_foreach(space, accumulate_totals, &totals));
    ck_assert_uint_eq(totals.count, 3);
    assert_ok(stow_foreach(space, release_visited, NULL));
}

static int allocate_duplicate(const stow_record *record, void *context)
{
    REQUIRE(stow_alloc(record->space, "twin", record->size) != NULL);
    assert_ok(stow_space_trim(record->space));
    return accumulate_totals(record, context);
}

SPACE_TEST(foreach_skips_blocks_allocated_during_iteration)
{
    allocate_every_size(space);
    struct totals totals = {.stop_at = 1000};

    assert_ok(stow_foreach(space, allocate_duplicate, &totals));
    ck_assert_uint_eq(totals.count, COUNT(sizes));
    assert_ok(stow_foreach(space, release_visited, NULL));
}
