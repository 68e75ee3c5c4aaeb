/* Behaviour that is specific to the HIP runtime. */
#include <sys/mman.h>

#include "program.h"

static char *map_host_pages(void)
{
    return mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

TEST(memory_type_distinguishes_registered_memory_in_each_rocm_version)
{
    char *pages = map_host_pages();
    set_device(0);
    ck_assert_int_eq(stow_memory_type_of(pages), STOW_MEMORY_UNREGISTERED);
    assert_hip(hipHostRegister(pages, MIB, hipHostRegisterPortable));
    ck_assert_int_eq(stow_memory_type_of(pages), STOW_MEMORY_PINNED);
}

TEST(failed_calls_do_not_set_program_last_error)
{
    sim_options.capacity = 64 * MIB;
    stow_space *space = get_test_space("hip");
    stow_release(stow_alloc(space, "old", 30 * MIB));
    size_t initial_count = sim_get_call_count("hipMalloc");
    void *block = stow_alloc(space, "mesh", 50 * MIB);
    ck_assert_uint_eq(sim_get_call_count("hipMalloc") - initial_count, 2);
    assert_hip(hipGetLastError());

    ck_assert_int_eq(stow_memory_type_of(map_host_pages()), STOW_MEMORY_UNREGISTERED);
    assert_hip(hipGetLastError());
    assert_ok(stow_release(block));
}

TEST(thread_without_selected_device_does_not_activate_device_0)
{
    void *block = allocate_filled_block(get_test_space("hip:1"), "grid", 100, 1);
    assert_filled(block, 100, 1);
    ck_assert_int_eq(sim_is_active(0), !reports_active_devices());
    stow_release(block);
}

SCENARIO(allocate_on_the_linked_runtime)
{
    stow_release(stow_alloc(get_test_space("hip"), "grid", 100));
    ck_assert_uint_eq(sim_get_call_count("hipMalloc"), 1);
}

TEST(module_prefers_loaded_runtime_to_newer_version)
{
    assert_clean(RUN(allocate_on_the_linked_runtime, "", "LD_LIBRARY_PATH=" NEWEST_RUNTIME_DIR));
}
