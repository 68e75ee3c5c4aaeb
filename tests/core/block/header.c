/* The header and the guard, as a kernel in the block's space reads and corrupts them. */
#include "support.h"

static const char *const all_spaces[] = {"host",      "test-child",  "test-device", "test-async-device",
                                         "test-host", "test-pinned", "test-managed"};
static const char *const live_count_spaces[] = {"host", "test-child", "test-host", "test-pinned"};
static const char *const device_spaces[] = {"test-device", "test-async-device", "test-managed"};
static const char *const release_checked_spaces[] = {"host", "test-child", "test-host"};
static const size_t lengths[] = {0, 1, 25, 32, 800, 4096, 64 * KIB, MIB};

static stow_header read_header(const void *block)
{
    stow_header header;
    memcpy(&header, get_host_address(stow_header_of(block)), sizeof header);
    return header;
}

static const char *read_header_label(const void *block)
{
    return get_host_address(read_header(block).label);
}

static void corrupt_byte(char *block, ptrdiff_t offset)
{
    *(char *)get_host_address(block + offset) ^= 1;
}

TEST_EACH(header_precedes_block_in_same_space, all_spaces)
{
    for (size_t i = 0; i < COUNT(lengths); i++) {
        void *block = stow_alloc(get_test_space(all_spaces[row]), "pressure", lengths[i]);

        ck_assert_uint_eq(read_header(block).size, lengths[i]);
        ck_assert_uint_eq(read_header(block).refs, 1);
        ck_assert_str_eq(read_header_label(block), "pressure");
        stow_release(block);
    }
}

TEST_EACH(realloc_and_relabel_update_header, all_spaces)
{
    void *block = stow_alloc(get_test_space(all_spaces[row]), "pressure", 0);
    for (size_t i = 0; i < 2 * COUNT(lengths); i++) {
        size_t size = lengths[i / 2] + i % 2;
        block = stow_realloc(block, size);
        ck_assert_uint_eq(read_header(block).size, size);
        ck_assert_str_eq(read_header_label(block), "pressure");
    }
    stow_relabel(block, "p");
    ck_assert_str_eq(read_header_label(block), "p");
    stow_release(block);
}

TEST_EACH(device_header_label_is_truncated_to_fit_padding, device_spaces)
{
    char label[1001] = {0};
    for (size_t length = 213; length < sizeof label; length += length < 226 ? 1 : 387) {
        char *block = stow_alloc(get_test_space(device_spaces[row]), memset(label, 'x', length), 8);

        ck_assert_uint_lt((uintptr_t)block - (uintptr_t)read_header(block).label, 257);
        ck_assert_uint_eq(strlen(read_header_label(block)), length < 215 ? length : 215);
        ck_assert_mem_eq(read_header_label(block), label, 200);
        ck_assert_str_eq(get_record(block).label, label);
        assert_ok(stow_check(block));
        stow_release(block);
    }
}

TEST_EACH(host_and_pinned_header_count_tracks_references, live_count_spaces)
{
    void *block = stow_retain(stow_alloc(get_test_space(live_count_spaces[row]), "shared", 8));
    stow_record record;
    ck_assert_uint_eq(read_header(block).refs, 2);
    stow_lookup_retain(block, &record);
    ck_assert_uint_eq(read_header(block).refs, 3);
    stow_release(block);
    ck_assert_uint_eq(read_header(block).refs, 2);
    stow_release(stow_realloc(block, 8));
    ck_assert_uint_eq(read_header(block).refs, 1);
    stow_release(block);
}

TEST_EACH(check_refreshes_device_header_count, device_spaces)
{
    void *block = stow_retain(stow_alloc(get_test_space(device_spaces[row]), "shared", 8));
    ck_assert_uint_eq(read_header(block).refs, 1);
    assert_ok(stow_check(block));
    ck_assert_uint_eq(read_header(block).refs, 2);
    stow_release(block);
    stow_release(block);
}

TEST(managed_headers_are_accessed_through_copy)
{
    struct mock *mock =
        create_mock("migrating", (struct mock_options){.type = STOW_MEMORY_MANAGED, .is_host_inaccessible = 1});
    void *block = stow_realloc(allocate_filled_block(get_mock_space(mock), "grid", 100, 1), 5000);

    assert_ok(stow_release(stow_retain(block)));
    assert_ok(stow_relabel(block, "fine grid"));
    assert_ok(stow_check(block));
    ck_assert_str_eq(read_header_label(block), "fine grid");
    assert_filled(block, 100, 1);
    assert_ok(stow_release(block));
}

static int ignore_record(const stow_record *record, void *context)
{
    (void)record;
    (void)context;
    return 0;
}

TEST(lookup_retain_and_reports_make_no_device_calls)
{
    struct mock *mock = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    char *block = stow_alloc(get_mock_space(mock), "grid", 100);
    size_t calls = get_mock_call_count(mock, MOCK_ANY);
    stow_record record;

    ck_assert(stow_lookup(block + 1, &record) && stow_lookup_retain(block + 1, &record));
    ck_assert_int_eq(stow_memory_type_of(block), STOW_MEMORY_DEVICE);
    stow_release(stow_retain(block));
    stow_release(block);
    assert_contains(capture_record_listing(NULL, 1), "grid");
    assert_contains(capture_leak_report(0), "grid");
    stow_keep(block);
    stow_foreach(NULL, ignore_record, NULL);
    assert_live(get_mock_space(mock), 100, 1);
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_ANY), calls);
}

TEST_EACH(check_detects_one_byte_overflow, all_spaces)
{
    capture_reports();
    for (size_t i = 0; i < COUNT(lengths); i++) {
        char *block = stow_alloc(get_test_space(all_spaces[row]), "pressure", lengths[i]);
        corrupt_byte(block, (ptrdiff_t)lengths[i]);

        assert_status(stow_check(block), STOW_ERR_CORRUPT);
        assert_contains(take_report(STOW_ERR_CORRUPT), "write past the end of \"pressure\"");
        assert_status(stow_check_all(), STOW_ERR_CORRUPT);
        assert_contains(take_report(STOW_ERR_CORRUPT), stow_labelf("byte %zu ", lengths[i]));

        corrupt_byte(block, (ptrdiff_t)lengths[i]);
        assert_ok(stow_release(block));
    }
}

TEST_EACH(check_detects_corruption_of_any_header_byte_except_count, all_spaces)
{
    char *block = stow_alloc(get_test_space(all_spaces[row]), "pressure", 800);
    capture_reports();
    for (size_t byte = 0; byte < sizeof(stow_header); byte++) {
        if (byte >= offsetof(stow_header, refs) && byte < offsetof(stow_header, check))
            continue;
        ptrdiff_t offset = (ptrdiff_t)byte - (ptrdiff_t)sizeof(stow_header);
        corrupt_byte(block, offset);
        assert_status(stow_check(block), STOW_ERR_CORRUPT);
        assert_contains(take_report(STOW_ERR_CORRUPT), "\"pressure\"");
        corrupt_byte(block, offset);
    }
    assert_ok(stow_release(block));
}

TEST_EACH(block_with_zeroed_header_is_still_identified, all_spaces)
{
    char *block = stow_alloc_at(get_test_space(all_spaces[row]), "pressure", 800, "solver.c", 88);
    memset(get_host_address(stow_header_of(block)), 0xff, sizeof(stow_header));
    capture_reports();

    ck_assert_uint_eq(get_record(block).size, 800);
    ck_assert_uint_eq(get_record(block).refs, 1);
    assert_status(stow_check(block), STOW_ERR_CORRUPT);
    assert_matches(take_report(STOW_ERR_CORRUPT), "*\"pressure\"*800 bytes*solver.c:88*");
    stow_release(block);
    ck_assert(!stow_lookup(block, NULL));
}

TEST_EACH(corrupt_block_is_released_and_never_reused, release_checked_spaces)
{
    stow_space *space = get_test_space(release_checked_spaces[row]);
    capture_reports();
    for (size_t i = 0; i < COUNT(lengths); i++) {
        char *block = stow_retain(stow_alloc(space, "pressure", lengths[i]));
        corrupt_byte(block, i % 2 ? -1 : (ptrdiff_t)lengths[i]);

        assert_ok(stow_release(block));
        assert_status(stow_release(block), STOW_ERR_CORRUPT);
        take_report(STOW_ERR_CORRUPT);
        ck_assert(!stow_lookup(block, NULL));
        assert_live(space, 0, 0);
        assert_ok(stow_check_all());

        for (int round = 0; round < 4; round++) {
            void *next = stow_alloc(space, "next", lengths[i]);
            ck_assert_ptr_ne(next, block);
            assert_ok(stow_release(next));
            assert_ok(stow_space_trim(space));
        }
    }
}

TEST_EACH(realloc_rejects_corrupt_block_without_changes, release_checked_spaces)
{
    char *block = allocate_filled_block(get_test_space(release_checked_spaces[row]), "pressure", 800, 1);
    corrupt_byte(block, 800);
    capture_reports();

    assert_returns_null(stow_realloc(block, 801), STOW_ERR_CORRUPT);
    assert_returns_null(stow_realloc(block, MIB), STOW_ERR_CORRUPT);
    assert_live(NULL, 800, 1);
    assert_filled(block, 800, 1);
    corrupt_byte(block, 800);
    assert_ok(stow_release(block));
}

TEST_EACH(relabel_does_not_hide_overflow, all_spaces)
{
    char *block = stow_alloc(get_test_space(all_spaces[row]), "pressure", 800);
    corrupt_byte(block, 800);
    capture_reports();

    stow_relabel(block, "other");
    assert_status(stow_check(block), STOW_ERR_CORRUPT);
    stow_release(block);
}

TEST(overflow_across_blocks_cannot_corrupt_records)
{
    char *blocks[40];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_host(), "cell", 64);
    stow_record victim = get_record(blocks[0]);
    memset(victim.base, 0xff, victim.base_size);
    capture_reports();

    assert_live(stow_host(), 64 * COUNT(blocks), COUNT(blocks));
    assert_contains(capture_record_listing(NULL, 1), "cell");
    assert_status(stow_release(blocks[0]), STOW_ERR_CORRUPT);
    for (size_t i = 1; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    assert_ok(stow_release(allocate_filled_block(stow_host(), "cell", 64, 1)));
}

/* The pool may reuse a block together with its header, to avoid a device call. */
TEST_EACH(new_block_never_has_stale_or_corrupt_header, all_spaces)
{
    stow_space *space = get_test_space(all_spaces[row]);
    capture_reports();
    for (size_t round = 0; round < 400; round++) {
        size_t size = (round % 2 ? MIB : 800) + round / 200;
        char *block = stow_alloc(space, "pressure", size);
        REQUIRE(read_header(block).refs == 1 && read_header(block).size == size);
        REQUIRE(strcmp(read_header_label(block), "pressure") == 0);
        assert_ok(stow_check(block));

        if (round % 7 == 0) {
            assert_ok(stow_check(stow_retain(block)));
            stow_release(block);
        } else if (round % 11 == 0) {
            assert_ok(stow_relabel(block, "other"));
        } else if (round % 13 == 0) {
            corrupt_byte(block, (ptrdiff_t)size);
            assert_status(stow_check(block), STOW_ERR_CORRUPT);
        }
        stow_release(block);
    }
}
