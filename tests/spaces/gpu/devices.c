/* Device selection, and the number of driver calls that each operation makes. */
#include <pthread.h>

#include "program.h"

TEST(unnumbered_name_binds_to_current_device)
{
    stow_space *first = stow_space_get(FAMILY);
    ck_assert_str_eq(stow_space_name(first), FAMILY ":0");
    set_device(1);
    ck_assert_str_eq(stow_space_name(stow_space_get(" " VENDOR "-Managed ")), FAMILY "-managed:1");
    ck_assert_str_eq(stow_space_name(stow_space_get("device")), FAMILY ":1");

    void *block = stow_alloc(first, "grid", 100);
    ck_assert_int_eq(sim_get_allocation_info(block).type, SIM_DEVICE);
    ck_assert_int_eq(sim_get_allocation_info(block).device, 0);
    stow_release(block);
}

static void call_every_operation(const char *name)
{
    char host_buffer[5000];
    stow_space *space = get_test_space(name);
    stow_queue *queue = stow_queue_create(space);
    char *block = stow_realloc(allocate_filled_block(space, "grid", 3000, 1), sizeof host_buffer);
    assert_ok(stow_memset(block + 3000, 0, 2000));
    assert_ok(stow_check(block));
    assert_ok(stow_prefetch(queue, block, 100, space));
    assert_ok(stow_pin(space, host_buffer, sizeof host_buffer));
    assert_ok(stow_copy_async(queue, host_buffer, block, sizeof host_buffer));
    assert_ok(stow_queue_destroy(queue));
    assert_ok(stow_unpin(space, host_buffer));
    assert_filled(host_buffer, 3000, 1);
    assert_ok(stow_release(block));
    assert_ok(stow_space_trim(space));
}

static void *run_on_device(void *argument)
{
    int device = (int)(intptr_t)argument;
    if (device != SIM_NO_LOCATION)
        set_device(device);
    for (int round = 0; round < 10; round++) {
        call_every_operation(FAMILY ":0");
        call_every_operation(FAMILY "-managed:1");
        call_every_operation(FAMILY "-pinned:0");
        REQUIRE(is_thread_on_device(device));
    }
    return NULL;
}

TEST(operations_preserve_thread_context)
{
    pthread_t threads[3];
    const intptr_t devices[] = {SIM_NO_LOCATION, 0, 1};
    for (size_t i = 0; i < COUNT(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_on_device, (void *)devices[i]) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ck_assert_uint_eq(sim_get_stream_count(), SIM_DEVICE_COUNT);
    ck_assert_uint_eq(sim_get_event_count(), 0);
}

TEST_EACH(operations_create_no_context_on_unused_device, space_names)
{
    set_device(1);
    call_every_operation(space_names[row]);
    ck_assert_int_eq(sim_is_active(0), !reports_active_devices());
}

/* Counts all driver calls except synchronization and the context queries and switches around it. */
static size_t count_work_calls(void)
{
    static const char *const excluded_calls[] = {CALL_SYNCHRONIZE, CONTEXT_QUERY_CALLS};
    size_t count = sim_get_call_count(NULL);
    for (size_t i = 0; i < COUNT(excluded_calls); i++)
        count -= sim_get_call_count(excluded_calls[i]);
    return count;
}

static void run_step(stow_space *space)
{
    static const size_t sizes[] = {0, 8, 1000, 1000, 70 * KIB, 3 * MIB, 40 * MIB};
    void *blocks[COUNT(sizes)];
    for (size_t i = 0; i < COUNT(sizes); i++)
        REQUIRE((blocks[i] = stow_alloc(space, stow_labelf("field %zu", i), sizes[i])));
    for (size_t i = 0; i < COUNT(sizes); i++)
        stow_release(blocks[i]);
    stow_step();
}

TEST_EACH(repeated_step_calls_driver_only_to_synchronize, space_names)
{
    stow_space *space = get_test_space(space_names[row]);
    run_step(space);
    size_t initial_count = count_work_calls(), synchronization_count = sim_get_call_count(CALL_SYNCHRONIZE);
    for (int step = 0; step < 50; step++)
        run_step(space);
    ck_assert_uint_eq(count_work_calls(), initial_count);
    synchronization_count = sim_get_call_count(CALL_SYNCHRONIZE) - synchronization_count;
    ck_assert_uint_le(synchronization_count, 50 * (row == 0 || reports_active_devices() ? 1 : SIM_DEVICE_COUNT));
}

TEST_EACH(release_lookup_and_retain_call_no_driver, space_names)
{
    void *block = stow_alloc(get_test_space(space_names[row]), "grid", 10 * MIB);
    size_t initial_count = sim_get_call_count(NULL);
    ck_assert(stow_lookup(block, NULL));
    assert_ok(stow_release(stow_retain(block)));
    assert_ok(stow_release(block));
    ck_assert_uint_eq(sim_get_call_count(NULL), initial_count);
}

TEST(host_never_accesses_managed_pages)
{
    sim_protect_managed_memory(true);
    call_every_operation(FAMILY "-managed");
    double *block = stow_calloc(get_test_space(FAMILY "-managed"), "zeros", 100, sizeof *block);
    assert_ok(stow_relabel(stow_retain(block), "renamed"));
    assert_ok(stow_convert(block, STOW_F32, block, STOW_F64, 100));
    assert_ok(stow_check_all());
    assert_ok(stow_release(block));
    assert_ok(stow_release(block));
}

TEST(hints_pass_location_to_driver)
{
    static const int codes[] = {ADVICE_CODES};
    void *block = stow_alloc(get_test_space(FAMILY "-managed:0"), "grid", MIB);
    for (size_t i = 0; i < COUNT(codes); i++) {
        assert_ok(stow_advise(block, MIB, (stow_advice)(i + 1), get_test_space(FAMILY ":1")));
        ck_assert_int_eq(sim_get_allocation_info(block).advice, codes[i]);
        ck_assert_int_eq(sim_get_allocation_info(block).advised_location, 1);
    }
    assert_ok(stow_prefetch(NULL, block, MIB, stow_host()));
    sim_run_all_work();
    ck_assert_int_eq(sim_get_allocation_info(block).prefetch_location, SIM_HOST);

    set_device(1);
    stow_queue *queue = stow_queue_wrap(get_test_space(FAMILY ":1"), create_driver_stream(NON_BLOCKING));
    assert_ok(stow_prefetch(queue, block, MIB, get_test_space(FAMILY ":1")));
    assert_ok(stow_queue_destroy(queue));
    ck_assert_int_eq(sim_get_allocation_info(block).prefetch_location, 1);
    assert_status(stow_prefetch(NULL, block, MIB, get_test_space("test-device")), STOW_ERR_INVALID);
    stow_release(block);
}
