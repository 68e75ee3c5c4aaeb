/* Foreign memory, which the program allocated directly from the driver. */
#include <sys/mman.h>
#include <unistd.h>

#include "program.h"

static const stow_memory_type types[] = {STOW_MEMORY_DEVICE, STOW_MEMORY_MANAGED, STOW_MEMORY_PINNED};

TEST_EACH(foreign_memory_is_identified_before_any_space_opens, types)
{
    set_device(1);
    char *foreign = allocate_driver_memory(types[row], 5000);
    ck_assert_int_eq(stow_memory_type_of(foreign + 4999), types[row]);
    ck_assert_uint_eq(sim_get_stream_count(), 0);

    fill_pattern(foreign, 4000, 1);
    assert_ok(stow_copy(foreign + 100, foreign, 4000));
    assert_filled(foreign + 100, 4000, 1);
    assert_ok(stow_memset(foreign, 9, 5000));
    ck_assert(is_filled_on_device(foreign, 9, 5000));

    void *block = stow_alloc(get_test_space(FAMILY ":0"), "grid", 5000);
    launch_fill(NULL, foreign, 8, 5000);
    assert_ok(stow_copy(block, foreign, 5000));
    ck_assert(is_filled_on_device(block, 8, 5000));
    ck_assert_int_eq(sim_get_current_device(), 1);
    stow_release(block);
}

TEST(copy_past_foreign_allocation_reports_driver_error)
{
    char host_buffer[200];
    set_device(0);
    assert_status(stow_copy(host_buffer, allocate_driver_memory(STOW_MEMORY_DEVICE, 100), 200), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), ERROR_NAME(ERROR_INVALID_VALUE));
}

TEST(sticky_error_fails_device_copy_but_not_host_copy)
{
    char *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    set_device(0);
    void *foreign = allocate_driver_memory(STOW_MEMORY_DEVICE, 100);
    sim_set_sticky_error(0, ERROR_ASSERT);
    assert_status(stow_copy(pages, foreign, 100), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), ERROR_NAME(ERROR_ASSERT));
    assert_ok(stow_copy(pages, pages + 100, 100));
}

TEST(host_copy_does_not_initialize_driver)
{
    char *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill_pattern(pages, MIB, 1);
    assert_filled(pages, MIB, 1);
    ck_assert_int_eq(stow_memory_type_of(pages), STOW_MEMORY_UNREGISTERED);
    ck_assert(!sim_is_initialized());

    /* A forked child can therefore still initialize the driver. */
    pid_t child = fork();
    if (child == 0)
        _exit(stow_space_get(FAMILY) ? 0 : 1);
    ck_assert_int_eq(wait_for_child(child), 0);
}

TEST(copy_of_tracked_blocks_does_not_query_driver)
{
    get_test_space(FAMILY);
    char *block = stow_alloc(stow_host(), "grid", 200);
    size_t initial_count = sim_get_call_count(NULL);
    assert_ok(stow_copy(block, block + 100, 100));
    ck_assert_uint_eq(sim_get_call_count(NULL), initial_count);
    stow_release(block);
}
