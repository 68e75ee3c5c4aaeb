/* Scans of blocks on a simulated device, which the host cannot dereference. */
#include "fixture.h"

static void *volatile global;

static const stow_memory_type types[] = {STOW_MEMORY_DEVICE, STOW_MEMORY_MANAGED};

/* Creates a "row" block whose only reference is in a "table" block, both on the device. */
static stow_space *create_device_table(stow_memory_type type)
{
    stow_space *device = create_opaque_device(type);
    hidden_pointer table = allocate_hidden_block(device, "table", MIB);
    link_blocks(table, MIB / 8 - 1, allocate_hidden_block(device, "row", 100), 0);
    store_pointer(&global, table, 0);
    return device;
}

TEST_EACH(scan_reads_device_block_through_its_space, types)
{
    allocate_hidden_block(create_device_table(types[row]), "lost", 200);

    ck_assert_str_eq(capture_orphan_report(),
                     "stowage: orphaned 200 bytes in 1 block\n"
                     "  200 bytes in 1 block: \"lost\" (opaque), allocated at mesh.c:1, step 0\n");
    release_all_blocks();
}

/* Intel's OpenCL driver retains the address of every copy, including the copy of a guard. */
TEST_EACH(scan_ignores_pointer_to_device_guard, types)
{
    hidden_pointer block = allocate_hidden_block(create_opaque_device(types[row]), "field", 100);

    store_pointer(&global, block, 99);
    ck_assert_uint_eq(count_orphans(), 0);
    store_pointer(&global, block, 100);
    ck_assert_uint_eq(count_orphans(), 1);
    release_all_blocks();
}

TEST(scan_reaches_empty_device_block_by_its_address)
{
    store_pointer(&global, allocate_hidden_block(create_opaque_device(STOW_MEMORY_DEVICE), "empty", 0), 0);

    ck_assert_uint_eq(count_orphans(), 0);
    release_all_blocks();
}

TEST(scan_skips_device_when_host_reaches_every_block)
{
    store_pointer(&global, allocate_hidden_block(create_opaque_device(STOW_MEMORY_DEVICE), "field", MIB), 0);
    size_t before = opaque_bytes_read;

    ck_assert_uint_eq(count_orphans(), 0);
    ck_assert_uint_eq(opaque_bytes_read, before);
    release_all_blocks();
}

TEST(scan_reports_failed_device_read_as_unsearched)
{
    create_device_table(STOW_MEMORY_DEVICE);
    opaque_copy_fails = 1;

    assert_matches(capture_orphan_report(), "*\"row\"*\n not searched: 1.0 MiB *only possible\n");
    opaque_copy_fails = 0;
    release_all_blocks();
}

SCENARIO(exit_with_device_table)
{
    create_device_table(STOW_MEMORY_DEVICE);
    clear_dead_stack();
}

TEST(exit_scan_skips_device_and_reports_possible_orphans)
{
    struct process_result run = RUN(exit_with_device_table, "", "STOWAGE_LEAKS=orphans", "STOWAGE_LEAK_EXIT_CODE=9");

    assert_exit(run, 9);
    assert_matches(run.err, "*\"row\"*\n not searched: 1.0 MiB *only possible\n");
}
