/* Stream-ordered allocation on the driver's streams, with blocked kernels and in graphs. */
#include "program.h"

enum {
    SIZE = 3000
};

TEST_EACH(async_calls_do_not_wait_for_blocked_stream, space_names)
{
    set_device(0);
    stow_space *space = get_test_space(space_names[row]);
    stow_queue *queue = stow_queue_create(space);
    void *stream = stow_queue_native(queue);
    sim_block_stream(stream);
    char *block = NULL;
    for (int step = 0; step < 300; step++) {
        block = stow_alloc_async(queue, space, stow_labelf("flux %d", step), SIZE - (size_t)step);
        REQUIRE(stow_memset_async(queue, block, step, SIZE - (size_t)step) == STOW_OK);
        if (step < 299)
            REQUIRE(stow_release_async(queue, block) == STOW_OK);
    }
    ck_assert_uint_eq(sim_get_stall_count(), 0);
    sim_unblock_streams();
    assert_ok(stow_check(block));
    assert_ok(stow_queue_destroy(queue));
    assert_all_bytes(block, SIZE - 299, 299 & 0xff);
    ck_assert_str_eq(sim_translate_address(((stow_header *)sim_translate_address(stow_header_of(block)))->label),
                     "flux 299");
    stow_release(block);
    ck_assert_uint_eq(sim_get_event_count(), 0);
}

TEST_EACH(repeated_async_pair_only_queries_capture_status, space_names)
{
    set_device(0);
    stow_space *space = get_test_space(space_names[row]);
    stow_queue *queue = stow_queue_wrap(space, create_driver_stream(NON_BLOCKING));
    size_t initial_count = 0, initial_query_count = 0;
    for (int step = 0; step < 101; step++) {
        if (step == 1) {
            initial_count = sim_get_call_count(NULL);
            initial_query_count = sim_get_call_count(CALL_CAPTURE_INFO);
        }
        void *block = stow_alloc_async(queue, space, "flux", 3 * MIB);
        launch_fill(stow_queue_native(queue), block, 1, 1);
        REQUIRE(stow_release_async(queue, block) == STOW_OK);
    }
    ck_assert_uint_eq(sim_get_call_count(CALL_CAPTURE_INFO) - initial_query_count, 2 * 100);
    /* The other calls query the thread's context. */
    ck_assert_uint_le(sim_get_call_count(NULL) - initial_count, 2 * 100 * 4);
    assert_ok(stow_queue_destroy(queue));
}

TEST(async_memset_fills_memory_of_other_device)
{
    char *remote = stow_alloc(get_test_space(FAMILY ":1"), "far", SIZE), host_buffer[SIZE];
    stow_queue *queue = stow_queue_create(get_test_space(FAMILY ":0"));
    assert_ok(stow_memset_async(queue, remote, 1, SIZE));
    ck_assert(!is_filled_on_device(remote, 1, SIZE));
    assert_ok(stow_memset_async(queue, host_buffer, 2, SIZE));
    assert_ok(stow_queue_destroy(queue));
    ck_assert(is_filled_on_device(remote, 1, SIZE) && is_filled_on_device(host_buffer, 2, SIZE));
    stow_release(remote);
}

static const enum stream_kind stream_kinds[] = {BLOCKING, NON_BLOCKING};

TEST_EACH(graph_temporaries_stay_reserved_until_queue_destroy, stream_kinds)
{
    set_device(0);
    stow_space *space = get_test_space(FAMILY);
    void *stream = create_driver_stream(stream_kinds[row]);
    stow_queue *queue = stow_queue_wrap(space, stream);
    char *result = stow_alloc(space, "result", SIZE), *temporaries[2];
    assert_ok(stow_release_async(queue, stow_alloc_async(queue, space, "flux", SIZE)));

    sim_begin_capture(stream);
    for (int i = 0; i < 2; i++) {
        temporaries[i] = stow_alloc_async(queue, space, "flux", SIZE);
        assert_ok(stow_memset_async(queue, temporaries[i], 5 + i, SIZE));
        assert_ok(stow_copy_async(queue, result, temporaries[i], SIZE));
        assert_ok(stow_release_async(queue, temporaries[i]));
    }
    assert_status(stow_queue_wait(queue), STOW_ERR_INVALID);
    struct sim_graph *graph = sim_end_capture(stream);
    ck_assert_ptr_nonnull(graph);
    ck_assert_ptr_eq(temporaries[0], temporaries[1]);
    assert_live(space, SIZE, 1);

    assert_ok(stow_queue_wait(queue));
    assert_ok(stow_space_trim(space));
    char *later = stow_alloc_async(queue, space, "flux", SIZE);
    assert_ok(stow_memset_async(queue, later, 9, SIZE));
    sim_launch_graph(graph, stream);
    wait_for_stream(stream);
    ck_assert(is_filled_on_device(result, 6, SIZE) && is_filled_on_device(later, 9, SIZE));
    assert_ok(stow_release_async(queue, later));
    stow_release(result);
    assert_ok(stow_queue_destroy(queue));
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(sim_get_allocated_bytes(SIM_DEVICE), 0);
}

TEST_EACH(other_queue_works_during_capture, stream_kinds)
{
    set_device(0);
    stow_space *space = get_test_space(FAMILY);
    void *captured = create_driver_stream(stream_kinds[row]);
    stow_queue *queue = stow_queue_wrap(space, create_driver_stream(NON_BLOCKING));
    sim_begin_capture(captured);
    for (size_t size = 1; size < 64 * MIB; size *= 3) {
        void *block = stow_alloc_async(queue, space, "flux", size);
        ck_assert_ptr_nonnull(block);
        assert_ok(stow_release_async(queue, block));
    }
    assert_ok(stow_queue_destroy(queue));
    ck_assert_ptr_nonnull(sim_end_capture(captured));
}

TEST_EACH(pool_does_not_invalidate_capture_of_queue_stream, space_names)
{
    set_device(0);
    stow_space *space = get_test_space(space_names[row]);
    void *stream = create_driver_stream(NON_BLOCKING);
    stow_queue *queue = stow_queue_wrap(get_test_space(FAMILY), stream);
    assert_ok(stow_release_async(queue, stow_alloc_async(queue, space, "flux", SIZE)));
    assert_ok(stow_queue_wait(queue));
    sim_begin_capture(stream);
    for (int step = 0; step < 10; step++) {
        void *block = stow_alloc(space, "halo", MIB);
        REQUIRE(block && stow_release(block) == STOW_OK);
        stow_step();
    }
    assert_status(stow_space_trim(space), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "captured into a graph");
    ck_assert_ptr_nonnull(sim_end_capture(stream));
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(get_usage(space).reserved_bytes, 0);
    assert_ok(stow_queue_destroy(queue));
}

TEST(capture_does_not_prevent_trim_on_other_device)
{
    set_device(0);
    stow_space *remote = get_test_space(FAMILY ":1");
    void *stream = create_driver_stream(NON_BLOCKING);
    stow_queue *queue = stow_queue_wrap(get_test_space(FAMILY), stream);
    stow_release(stow_alloc(remote, "halo", SIZE));
    sim_begin_capture(stream);
    assert_ok(stow_space_trim(remote));
    ck_assert_ptr_nonnull(sim_end_capture(stream));
    assert_ok(stow_queue_destroy(queue));
}

TEST(failed_header_copy_fails_async_alloc_without_leak)
{
    stow_space *space = get_test_space(FAMILY);
    stow_queue *queue = stow_queue_create(space);
    for (size_t skip_count = 0; skip_count < 2; skip_count++) {
        sim_inject_failure(CALL_COPY, skip_count, 1, ERROR_UNKNOWN);
        assert_returns_null(stow_alloc_async(queue, space, "flux", SIZE), STOW_ERR_BACKEND);
    }
    void *block = stow_alloc_async(queue, space, "flux", SIZE);
    assert_ok(stow_check(block));
    assert_ok(stow_release_async(queue, block));
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(sim_get_allocated_bytes(SIM_DEVICE), 0);
    assert_ok(stow_queue_destroy(queue));
}
