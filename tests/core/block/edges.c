/* Boundary sizes, and combinations of features that the other tests do not cover. */
#include "support.h"

#include <fcntl.h>
#include <stdio.h>
#include <stowage/view.h>
#include <unistd.h>

static const ptrdiff_t shifts[] = {1000, -1000};

TEST_EACH(overlapping_device_copy_may_exceed_staging_buffer, shifts)
{
    char *block = stow_alloc(get_test_space("test-device"), "grid", 9 * MIB + 2000);
    char *from = block + 1000, *to = from + shifts[row];
    fill_pattern(from, 9 * MIB, 1);
    assert_ok(stow_copy(to, from, 9 * MIB));
    assert_filled(to, 9 * MIB, 1);
    stow_release(block);
}

TEST(failed_allocation_does_not_consume_limit)
{
    struct mock *mock = create_mock("small", (struct mock_options){.type = STOW_MEMORY_DEVICE, .capacity = MIB});
    assert_ok(stow_space_set_limit(get_mock_space(mock), 2 * MIB));
    capture_reports();
    assert_returns_null(stow_alloc(get_mock_space(mock), "too large", 2 * MIB), STOW_ERR_NOMEM);
    assert_contains(take_report(STOW_ERR_NOMEM), "the space is full");
    assert_live(get_mock_space(mock), 0, 0);
    void *block = stow_alloc(get_mock_space(mock), "fits", 1);
    ck_assert_ptr_nonnull(block);
    stow_release(block);
}

TEST(leak_report_separates_regions_within_group)
{
    static const char *const regions[] = {"assembly", "assembly", "solve"};
    void *blocks[COUNT(regions)];
    for (size_t i = 0; i < COUNT(regions); i++) {
        stow_region_push(regions[i]);
        blocks[i] = stow_alloc(stow_host(), "row", 8);
        stow_region_pop();
        ck_assert_uint_eq(count_occurrences(capture_leak_report(0), "in region"), i < 2 ? 1 : 2);
    }
    assert_matches(capture_leak_report(0), "*24 bytes in 3 blocks: *\n    16 bytes in 2 blocks in region "
                                           "\"assembly\"\n    8 bytes in 1 block in region \"solve\"\n");
    for (size_t i = 0; i < COUNT(regions); i++)
        stow_release(blocks[i]);
}

static const char *const malformed[][2] = {
    {"\xed\xa0\x80", "\"\\xed\\xa0\\x80\""},         /* a surrogate */
    {"\xe0\x80\xaf", "\"\\xe0\\x80\\xaf\""},         /* overlong */
    {"\xf4\x90\x80\x80", "\"\\xf4\\x90\\x80\\x80\""} /* above U+10FFFF */
};

TEST_EACH(invalid_utf_8_in_label_is_escaped, malformed)
{
    void *block = stow_alloc(stow_host(), malformed[row][0], 8);
    assert_contains(capture_record_listing(NULL, 0), malformed[row][1]);
    stow_release(block);
}

TEST(short_child_name_resolves_only_when_unique)
{
    stow_space *first = stow_space_child(stow_host(), "mesh");
    ck_assert_ptr_eq(stow_space_get("mesh"), first);
    stow_space_child(get_test_space("test-device"), "mesh");
    assert_returns_null(stow_space_get("mesh"), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "several spaces have a child \"mesh\"");
    ck_assert_ptr_eq(stow_space_get("host/mesh"), first);
}

TEST(raw_calls_reject_huge_size_and_wrong_space)
{
    stow_space *device = get_test_space("test-device"), *other = get_test_space("test-pinned");
    assert_returns_null(stow_space_allocate(device, SIZE_MAX), STOW_ERR_NOMEM);
    void *raw = stow_space_allocate(device, 100);
    stow_space_deallocate(other, raw, 100);
    assert_status(stow_last_error(), STOW_ERR_INVALID);
    ck_assert_int_eq(stow_memory_type_of(raw), STOW_MEMORY_DEVICE);
    stow_space_deallocate(device, raw, 100);
}

TEST(view_bind_rejects_invalid_rank)
{
    stow_view view = {.rank = STOW_MAX_RANK + 1};
    assert_status(stow_view_bind(NULL, "binding", 1), STOW_ERR_INVALID);
    assert_status(stow_view_bind(&view, "binding", 1), STOW_ERR_INVALID);
    ck_assert_int_eq(view.rank, 0);
}

SCENARIO(allocate_one_mebibyte)
{
    assert_ok(stow_release(stow_alloc(stow_host(), "grid", MIB)));
    assert_status(stow_last_error(), STOW_OK);
}

TEST(limit_accepts_unlimited_and_warns_of_unknown_space)
{
    assert_clean(RUN(allocate_one_mebibyte, "", "STOWAGE_LIMIT=host=1K,host=unlimited"));
    assert_contains(RUN(allocate_one_mebibyte, "", "STOWAGE_LIMIT=hots=1K").err, "no effect on \"hots\"");
}

/* MPI launchers give programs non-blocking pipes. */
TEST(listing_waits_for_full_nonblocking_pipe)
{
    static void *blocks[2000];
    int pipe_fds[2];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_host(), "cell", 8);
    REQUIRE(pipe(pipe_fds) == 0 && fcntl(pipe_fds[1], F_SETFL, O_NONBLOCK) == 0);
    fcntl(pipe_fds[1], F_SETPIPE_SZ, 4096);
    pid_t writer = fork();
    if (writer == 0) {
        stow_print_records_fd(pipe_fds[1], NULL, 1);
        _exit(stow_last_error());
    }
    close(pipe_fds[1]);
    FILE *in = fdopen(pipe_fds[0], "r");
    size_t lines = 0;
    for (int byte; (byte = fgetc(in)) != EOF;)
        lines += byte == '\n';
    fclose(in);
    ck_assert_int_eq(wait_for_child(writer), STOW_OK);
    ck_assert_uint_eq(lines, COUNT(blocks) + 2);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
}
