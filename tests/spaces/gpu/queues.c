/* Queues and pinning on the driver's streams. */
#include "program.h"

enum {
    SIZE = 3000
};

TEST(async_copy_retains_blocks_until_wait)
{
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY ":0"));
    char *src = allocate_filled_block(stow_host(), "source", SIZE, 1);
    char *local = stow_alloc(get_test_space(FAMILY ":0"), "near", SIZE);
    char *remote = stow_alloc(get_test_space(FAMILY ":1"), "far", SIZE), host_buffer[SIZE] = {0};
    assert_ok(stow_copy_async(queue, local, src, SIZE));
    assert_ok(stow_copy_async(queue, remote, local, SIZE));
    assert_ok(stow_copy_async(queue, host_buffer, remote, SIZE));
    ck_assert_uint_eq(sim_get_pending_count(), 6); /* Three copies, each with an event. */
    ck_assert_uint_eq(get_record(local).refs, 3);
    stow_release(src);
    stow_release(local);
    stow_release(remote);
    assert_live(NULL, 3 * SIZE, 3);

    assert_ok(stow_queue_wait(queue));
    assert_filled(host_buffer, SIZE, 1);
    assert_live(NULL, 0, 0);
    assert_ok(stow_queue_destroy(queue));
    ck_assert_uint_eq(sim_get_event_count(), 0);
}

TEST(created_queue_synchronizes_with_default_stream)
{
    char host_buffer[SIZE];
    set_device(0);
    char *block = stow_alloc(get_test_space(FAMILY), "grid", SIZE);
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY));
    launch_fill(NULL, block, 1, SIZE);
    assert_ok(stow_copy_async(queue, host_buffer, block, SIZE));
    launch_fill(stow_queue_native(queue), block, 2, SIZE);
    assert_ok(stow_queue_destroy(queue));
    ck_assert(is_filled_on_device(host_buffer, 1, SIZE) && is_filled_on_device(block, 2, SIZE));
    stow_release(block);
}

static const int stream_devices[] = {0, 1};

TEST_EACH(wrapped_stream_orders_copies_and_outlives_queue, stream_devices)
{
    char host_buffer[SIZE];
    set_device(stream_devices[row]);
    void *stream = create_driver_stream(NON_BLOCKING);
    char *block = stow_alloc(get_test_space(FAMILY ":0"), "grid", SIZE);
    stow_queue *queue = stow_queue_wrap(get_test_space(FAMILY ":0"), stream);
    launch_fill(stream, block, 1, SIZE);
    assert_ok(stow_copy_async(queue, host_buffer, block, SIZE));
    wait_for_stream(stream);
    ck_assert(is_filled_on_device(host_buffer, 1, SIZE));
    assert_ok(stow_queue_destroy(queue));
    destroy_stream(stream);
    stow_release(block);
}

TEST(queue_releases_blocks_of_completed_copies_without_wait)
{
    set_device(0);
    void *stream = create_driver_stream(NON_BLOCKING);
    stow_queue *queue = stow_queue_wrap(get_test_space(FAMILY), stream);
    char *block = stow_alloc(get_test_space(FAMILY), "grid", SIZE);
    for (int step = 0; step < 100; step++) {
        void *halo = stow_alloc(stow_host(), "halo", SIZE);
        launch_fill(stream, block, 1, SIZE);
        assert_ok(stow_copy_async(queue, halo, block, SIZE));
        stow_release(halo);
        assert_live(stow_host(), SIZE, 1);
        wait_for_stream(stream);
    }
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

TEST(async_copy_waits_at_1024_pending_copies)
{
    char host_buffer = 0, *block = stow_alloc(get_test_space(FAMILY), "grid", 1);
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY));
    uint32_t max_refs = 0;
    for (int i = 0; i < 3000; i++) {
        REQUIRE(stow_copy_async(queue, block, &host_buffer, 1) == STOW_OK);
        max_refs = get_record(block).refs > max_refs ? get_record(block).refs : max_refs;
    }
    ck_assert_uint_eq(max_refs, 1 + 1024);
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

TEST(failed_wait_preserves_queue_and_references)
{
    char host_buffer = 0, *block = stow_alloc(get_test_space(FAMILY), "grid", 1);
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY));
    assert_ok(stow_copy_async(queue, block, &host_buffer, 1));
    sim_inject_failure(CALL_SYNCHRONIZE_STREAM, 0, 1, ERROR_UNKNOWN);
    assert_status(stow_queue_destroy(queue), STOW_ERR_BACKEND);
    ck_assert_uint_eq(get_record(block).refs, 2);
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

SCENARIO(exit_with_pending_copies)
{
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY));
    char *block = stow_alloc(get_test_space(FAMILY), "forgotten", SIZE);
    char *halo = stow_alloc(stow_host(), "halo", SIZE);
    assert_ok(stow_copy_async(queue, block, halo, SIZE));
    assert_ok(stow_copy_async(queue, halo, block, SIZE));
    stow_release(halo);
}

TEST(block_retained_only_by_queue_is_not_leaked)
{
    struct process_result result = RUN(exit_with_pending_copies, "");
    assert_exit(result, 0);
    assert_contains(result.err, "\"forgotten\"");
    assert_not_contains(result.err, "halo");
}

TEST(pinning_registers_memory_and_unpinning_waits_for_its_copies)
{
    stow_space *space = get_test_space(FAMILY ":0");
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY ":1"));
    char *block = allocate_filled_block(get_test_space(FAMILY ":1"), "grid", SIZE, 1);
    char *buffer = stow_alloc(stow_host(), "buffer", SIZE);
    assert_ok(stow_pin(space, buffer, SIZE));
    ck_assert_uint_eq(sim_get_allocated_bytes(SIM_REGISTERED), SIZE);
    ck_assert_int_eq(stow_memory_type_of(buffer + 1), STOW_MEMORY_PINNED);

    assert_ok(stow_copy_async(queue, buffer, block, SIZE));
    assert_ok(stow_unpin(space, buffer));
    assert_filled(buffer, SIZE, 1);
    ck_assert_uint_eq(sim_get_allocated_bytes(SIM_REGISTERED), 0);
    ck_assert_int_eq(stow_memory_type_of(buffer), STOW_MEMORY_HOST);
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
    stow_release(buffer);
}

TEST(failed_pin_registers_nothing)
{
    char *buffer = stow_alloc(stow_host(), "buffer", SIZE);
    stow_space *space = get_test_space(FAMILY);
    sim_inject_failure(CALL_PIN, 0, 1, ERROR_OUT_OF_MEMORY);
    assert_status(stow_pin(space, buffer, SIZE), STOW_ERR_NOMEM);
    assert_status(stow_unpin(space, buffer), STOW_ERR_INVALID);
    stow_release(buffer);
}
