/* The rules that the simulated driver enforces, and the module's compliance with them. */
#include <pthread.h>
#include <sched.h>

#include "program.h"

TEST(simulation_rounds_device_allocations)
{
    set_device(0);
    allocate_driver_memory(STOW_MEMORY_DEVICE, 1);
    allocate_driver_memory(STOW_MEMORY_DEVICE, MIB);
    allocate_driver_memory(STOW_MEMORY_DEVICE, 2 * MIB + 1);
    ck_assert_uint_eq(sim_get_allocated_bytes(SIM_DEVICE), 512 + MIB + 4 * MIB);
}

TEST(reserved_bytes_match_driver_for_power_of_two_sizes)
{
    set_device(0);
    stow_space *space = get_test_space(FAMILY);
    void *tiles[150];
    for (size_t i = 0; i < COUNT(tiles); i++)
        tiles[i] = stow_alloc(space, "tile", MIB << i % 3);
    stow_usage usage;
    assert_ok(stow_space_usage(space, &usage));
    ck_assert_uint_eq(usage.reserved_bytes, sim_get_allocated_bytes(SIM_DEVICE));
    ck_assert_uint_le(usage.reserved_bytes, usage.live_bytes * 6 / 5);
    for (size_t i = 0; i < COUNT(tiles); i++)
        assert_ok(stow_release(tiles[i]));
}

static void *trim_space(void *space)
{
    REQUIRE(stow_space_trim(space) == STOW_OK);
    return NULL;
}

TEST(trim_blocks_until_kernels_complete)
{
    set_device(0);
    stow_space *space = get_test_space(FAMILY);
    sim_block_stream(create_driver_stream(NON_BLOCKING));
    stow_release(stow_alloc(space, "halo", 100));
    ck_assert_uint_eq(sim_get_stall_count(), 0);

    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, trim_space, space) == 0);
    while (sim_get_blocked_thread_count() == 0)
        sched_yield();
    sim_unblock_streams();
    pthread_join(thread, NULL);
    ck_assert_uint_eq(sim_get_pending_count(), 0);
}

TEST(lagging_stream_leaves_last_kernels_pending)
{
    set_device(0);
    void *stream = create_driver_stream(NON_BLOCKING), *byte = allocate_driver_memory(STOW_MEMORY_DEVICE, 1);
    for (int i = 1; i <= 5; i++)
        launch_fill(stream, byte, i, 1);
    sim_run_lagging_stream(stream, 2);
    ck_assert(is_filled_on_device(byte, 3, 1));
    wait_for_stream(stream);
    ck_assert_uint_eq(sim_get_stall_count(), 1);
}

TEST_EACH(alloc_succeeds_during_capture, space_names)
{
    set_device(0);
    void *stream = create_driver_stream(BLOCKING);
    sim_begin_capture(stream);
    void *block = stow_alloc(get_test_space(space_names[row]), "grid", 3 * MIB);
    ck_assert_ptr_nonnull(block);
    ck_assert_ptr_nonnull(sim_end_capture(stream));
    stow_release(block);
}

TEST(trim_skips_synchronization_during_capture)
{
    set_device(0);
    stow_space *space = get_test_space(FAMILY);
    void *stream = create_driver_stream(BLOCKING);
    stow_release(stow_alloc(space, "halo", 3 * MIB));
    sim_begin_capture(stream);
    (void)stow_space_trim(space);
    ck_assert_uint_eq(sim_get_call_count(CALL_SYNCHRONIZE), 0);
    ck_assert_ptr_nonnull(sim_end_capture(stream));
}

TEST(alloc_restores_thread_capture_mode)
{
    set_device(0);
    void *captured = create_driver_stream(NON_BLOCKING), *other = create_driver_stream(NON_BLOCKING);
    sim_begin_capture(captured);
    stow_release(stow_alloc(get_test_space(FAMILY), "grid", 100));
    ck_assert(!try_wait_for_stream(other));
    ck_assert_ptr_null(sim_end_capture(captured));
}
