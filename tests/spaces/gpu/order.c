/* How Stowage's work is ordered against the program's kernels. */
#include "program.h"

enum {
    SIZE = 3000
};

TEST_EACH(copies_fills_and_reallocation_follow_earlier_kernels, space_names)
{
    set_device(0);
    void *blocking = create_driver_stream(BLOCKING);
    char *block = stow_alloc(get_test_space(space_names[row]), "grid", SIZE);
    launch_fill(blocking, block, 1, SIZE);
    assert_all_bytes(block, SIZE, 1);

    launch_fill(NULL, block, 2, SIZE);
    assert_ok(stow_memset(block, 3, SIZE));
    ck_assert(is_filled_on_device(block, 3, SIZE));
    ck_assert_uint_eq(sim_get_pending_count(), 0);

    launch_fill(blocking, block, 4, SIZE);
    block = stow_realloc(block, 2 * SIZE);
    ck_assert(is_filled_on_device(block, 4, SIZE));

    launch_fill(blocking, block, 0, SIZE);
    double converted = 1;
    assert_ok(stow_convert(&converted, STOW_F64, block, STOW_I32, 1));
    ck_assert(converted == 0);
    stow_release(block);
}

TEST_EACH(copy_follows_kernels_on_current_device, space_names)
{
    char *block = stow_alloc(get_test_space(space_names[row]), "shared", SIZE);
    set_device(1);
    launch_fill(create_driver_stream(BLOCKING), block, 5, SIZE);
    assert_all_bytes(block, SIZE, 5);
    stow_release(block);
}

TEST_EACH(copy_across_runtimes_follows_earlier_kernels, space_names)
{
    set_device(0);
    char *block = stow_alloc(get_test_space(space_names[row]), "grid", SIZE);
    char *other = stow_alloc(get_test_space("test-device"), "other", SIZE);
    launch_fill(NULL, block, 1, SIZE);
    assert_ok(stow_copy(other, block, SIZE));
    assert_all_bytes(other, SIZE, 1);

    launch_fill(NULL, block, 2, SIZE);
    assert_ok(stow_copy(block, other, SIZE));
    assert_all_bytes(block, SIZE, 1);
    stow_release(block);
    stow_release(other);
}

static const char *const sources[] = {FAMILY ":0", FAMILY "-managed:0", FAMILY "-pinned:0"};
static const char *const targets[] = {FAMILY ":1", FAMILY "-managed:1", FAMILY "-pinned:1"};

TEST_EACH(peer_copy_is_direct_and_follows_both_devices, sources)
{
    for (size_t i = 0; i < COUNT(targets); i++) {
        char *src = stow_alloc(get_test_space(sources[row]), "from", 5 * MIB);
        char *dst = stow_alloc(get_test_space(targets[i]), "to", 5 * MIB);
        set_device(0);
        launch_fill(NULL, src, 6, 5 * MIB);
        set_device(1);
        launch_fill(NULL, dst, 7, 5 * MIB);
        clear_current_device();

        size_t initial_copy_count = sim_get_call_count(CALL_COPY);
        assert_ok(stow_copy(dst, src, 5 * MIB));
        ck_assert_uint_le(sim_get_call_count(CALL_COPY) - initial_copy_count, 1);
        ck_assert(is_filled_on_device(dst, 6, 5 * MIB));
        ck_assert_uint_eq(sim_get_pending_count(), 0);
        stow_release(src);
        stow_release(dst);
    }
}

TEST_EACH(alloc_writes_header_without_waiting_for_kernels, space_names)
{
    set_device(0);
    launch_fill(NULL, allocate_driver_memory(STOW_MEMORY_DEVICE, 1), 0, 1);
    void *block = stow_alloc(get_test_space(space_names[row]), "pressure", SIZE);
    const stow_header *header = sim_translate_address(stow_header_of(block));
    ck_assert_uint_eq(header->size, SIZE);
    ck_assert_str_eq(sim_translate_address(header->label), "pressure");
    ck_assert_uint_eq(sim_get_pending_count(), 1);
    stow_release(block);
}

TEST(check_detects_overflow_by_pending_kernel)
{
    set_device(0);
    char *block = stow_alloc(get_test_space(FAMILY), "pressure", SIZE);
    launch_fill(NULL, block, 0, SIZE + 1);
    capture_reports();
    assert_status(stow_check(block), STOW_ERR_CORRUPT);
    assert_contains(take_report(STOW_ERR_CORRUPT), "\"pressure\"");
    stow_release(block);
}

/* Any device can access managed and pinned memory, so for those spaces the kernel runs on device 1. */
TEST_EACH(released_block_is_not_reused_while_kernel_pending, space_names)
{
    stow_space *space = get_test_space(space_names[row]);
    set_device(row == 0 ? 0 : 1);
    void *independent_stream = create_driver_stream(NON_BLOCKING);
    clear_current_device();
    for (int round = 0; round < 200; round++) {
        char *block = stow_alloc(space, "halo", SIZE);
        assert_ok(stow_memset(block, 1, SIZE));
        if (round % 50 == 49)
            sim_run_all_work();
        REQUIRE(is_filled_on_device(block, 1, SIZE));
        launch_fill(independent_stream, block, 2, SIZE);
        stow_release(block);
    }
    ck_assert_uint_le(sim_get_call_count(CALL_SYNCHRONIZE), 20);
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(sim_get_pending_count(), 0);
}
