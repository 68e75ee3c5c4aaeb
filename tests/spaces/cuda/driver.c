/* Behaviour that is specific to the CUDA driver. */
#include "program.h"

TEST(get_identifies_toolkit_stub_library)
{
    sim_inject_failure("cuInit", 0, 1, CUDA_ERROR_STUB_LIBRARY);
    assert_returns_null(stow_space_get("cuda"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "the toolkit's stub");
}

TEST(simulation_returns_stale_data_without_synchronization)
{
    char host_buffer[8] = {0};
    set_device(0);
    void *memory = allocate_driver_memory(STOW_MEMORY_DEVICE, sizeof host_buffer);
    launch_fill(NULL, memory, 1, sizeof host_buffer);
    CUstream independent_stream = create_driver_stream(NON_BLOCKING);
    assert_cuda(cuMemcpyAsync((CUdeviceptr)host_buffer, (CUdeviceptr)memory, sizeof host_buffer, independent_stream));
    ck_assert_int_eq(host_buffer[0], 0);
    assert_cuda(cuStreamSynchronize(independent_stream));
    ck_assert(host_buffer[0] != 0 && host_buffer[0] != 1);
    assert_cuda(cuCtxSetCurrent(NULL));
    ck_assert_int_eq(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
}

TEST(reset_device_receives_no_stale_handles)
{
    stow_space *space = get_test_space("cuda");
    void *block = stow_alloc(space, "grid", 100);
    sim_reset_device(0);
    set_device(0);
    assert_returns_null(stow_alloc(space, "more", 100), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), "CUDA device 0 was reset");
    assert_ok(stow_release(block));
    assert_status(stow_space_trim(space), STOW_ERR_BACKEND);
    ck_assert_uint_eq(sim_get_call_count("cuMemFree"), 0);
}

static const char *const shared_space_names[] = {"cuda-managed:0", "cuda-pinned:0"};

TEST_EACH(reset_of_one_device_does_not_affect_others, shared_space_names)
{
    static char buffer[8192];
    stow_release(stow_alloc(get_test_space("cuda:1"), "grid", 100));
    sim_reset_device(1);
    stow_space *space = get_test_space(shared_space_names[row]);
    assert_ok(stow_release(stow_alloc(space, "grid", 100)));
    assert_ok(stow_space_trim(space));
    assert_ok(stow_pin(get_test_space("cuda:0"), buffer, sizeof buffer));
    assert_ok(stow_unpin(get_test_space("cuda:0"), buffer));
}

TEST(space_of_queue_rejects_cuda)
{
    assert_returns_null(stow_space_of_queue("cuda", "a stream", 0), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "cuda spaces do not depend on a queue");
}

TEST(hints_are_ignored_without_device_support)
{
    sim_options.lacks_hints = true;
    stow_space *space = get_test_space("cuda-managed");
    void *block = stow_alloc(space, "grid", 100);
    assert_ok(stow_prefetch(NULL, block, 100, space));
    assert_ok(stow_advise(block, 100, STOW_ADVISE_PREFER, space));
    ck_assert_uint_eq(sim_get_call_count("cuMemPrefetchAsync") + sim_get_call_count("cuMemAdvise"), 0);
    stow_release(block);
}
