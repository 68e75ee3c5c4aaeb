/* Only the program's memory holds device memory. Here malloc is not tracked, so the scan must infer the owners. */
#include "fixture.h"
#include "mock_runtime.h"

static void *volatile global;

static const enum runtime_storage storages[] = {STORAGE_GLOBAL, STORAGE_HEAP, STORAGE_MAPPING, STORAGE_THREAD_STACK};
static const stow_memory_type types[] = {STOW_MEMORY_DEVICE, STOW_MEMORY_MANAGED};

NOINLINE static void store_in_runtime(enum runtime_storage storage, stow_space *space, ptrdiff_t offset)
{
    store_pointer(allocate_runtime_word(storage), allocate_hidden_block(space, "field", 100), offset);
}

TEST_EACH(runtime_memory_does_not_hold_device_block, storages)
{
    store_in_runtime(storages[row], create_opaque_device(types[row % COUNT(types)]), 0);

    ck_assert_uint_eq(count_orphans(), 1);
    release_all_blocks();
}

TEST_EACH(runtime_memory_holds_host_block, storages)
{
    store_in_runtime(storages[row], stow_host(), 0);

    ck_assert_uint_eq(count_orphans(), 0);
    release_all_blocks();
}

/* The runtime also points into the middle of the struct, as it does after a copy to one of its members. */
NOINLINE static void store_in_nested_structs(stow_space *space)
{
    void *volatile *solver = global = calloc(1, 64), *volatile *fields = solver[2] = calloc(1, 64);
    store_pointer(&fields[2], allocate_hidden_block(space, "field", 100), 0);
    *allocate_runtime_word(STORAGE_HEAP) = (void *)&solver[5];
}

static void *volatile handle;

TEST(program_heap_holds_device_block)
{
    store_in_nested_structs(create_opaque_device(STOW_MEMORY_DEVICE));
    get_runtime_handle(&handle);

    ck_assert_uint_eq(count_orphans(), 0);
    release_all_blocks();
}

SCENARIO(hold_through_handle)
{
    stow_space *device = create_opaque_device(STOW_MEMORY_DEVICE);
    store_in_runtime(STORAGE_HEAP, device, strstr(argument, "header") ? -(ptrdiff_t)sizeof(stow_header) : 0);
    get_runtime_handle(&handle);
    if (strstr(argument, "lose"))
        allocate_hidden_block(device, "lost", 100);
    clear_dead_stack();
}

static const struct {
    const char *argument, *setting, *expected_stderr;
} handle_cases[] = {
    {"", "STOWAGE_SUPPRESS=", "*\"field\"*orphans not judged: a device block is reachable only through memory *"},
    {"lose", "STOWAGE_SUPPRESS=", "stowage: orphaned 100 bytes in 1 block\n*\"lost\"*"},
    {"lose", "STOWAGE_SUPPRESS=lost", "*\"field\"*orphans not judged: *"},
    {"header", "STOWAGE_SUPPRESS=", "stowage: orphaned 100 bytes in 1 block\n*\"field\"*"}};

TEST_EACH(memory_of_unknown_owner_does_not_pass_gate, handle_cases)
{
    struct process_result run = RUN(hold_through_handle, handle_cases[row].argument, handle_cases[row].setting,
                                    "STOWAGE_LEAKS=orphans", "STOWAGE_LEAK_EXIT_CODE=9");

    assert_exit(run, 9);
    assert_matches(run.err, handle_cases[row].expected_stderr);
}
