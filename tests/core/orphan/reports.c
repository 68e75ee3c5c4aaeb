/* The settings that trigger a scan, and the text of its report. */
#include "fixture.h"

static void *volatile solver_state;

SCENARIO(leak_reachable_and_orphaned_blocks)
{
    hidden_pointer mesh = allocate_hidden_block(stow_host(), "mesh", 16);
    store_pointer(&solver_state, mesh, 0);
    link_blocks(mesh, 0, allocate_hidden_block(stow_host(), "faces", 900), 0);
    for (int step = 0; step < 4; step++) {
        if (step >= 2 && *argument)
            allocate_hidden_block(stow_host(), "halo", 8);
        clear_dead_stack();
        stow_step();
    }
    clear_dead_stack();
}

TEST(exit_report_lists_orphans_then_holder_paths)
{
    assert_matches(RUN(leak_reachable_and_orphaned_blocks, "lose").err,
                   "stowage: leaked 932 bytes in 4 blocks\n"
                   " orphaned: 16 bytes in 2 blocks\n"
                   "  16 bytes in 2 blocks: \"halo\" (host), allocated at mesh.c:1, steps 2 to 3\n"
                   " still reachable: 916 bytes in 2 blocks\n"
                   "  900 bytes in 1 block: \"faces\" *, held by solver_state > \"mesh\"\n"
                   "  16 bytes in 1 block: \"mesh\" *, held by solver_state\n");
    assert_matches(RUN(leak_reachable_and_orphaned_blocks, "").err,
                   "stowage: leaked 916 bytes in 2 blocks\n all still reachable:\n*held by solver_state\n");
}

TEST(orphans_mode_sets_exit_code_only_for_orphans)
{
    assert_exit(RUN(leak_reachable_and_orphaned_blocks, "", "STOWAGE_LEAK_EXIT_CODE=9"), 9);
    assert_clean(RUN(leak_reachable_and_orphaned_blocks, "", "STOWAGE_LEAKS=orphans", "STOWAGE_LEAK_EXIT_CODE=9"));

    struct process_result run =
        RUN(leak_reachable_and_orphaned_blocks, "lose", "STOWAGE_LEAKS= Orphans\r", "STOWAGE_LEAK_EXIT_CODE=9");
    assert_exit(run, 9);
    assert_matches(run.err, "stowage: orphaned 16 bytes in 2 blocks\n*\"halo\"*steps 2 to 3\n");
}

TEST(report_omits_suppressed_orphan)
{
    assert_clean(RUN(leak_reachable_and_orphaned_blocks, "lose", "STOWAGE_LEAKS=orphans", "STOWAGE_SUPPRESS=ha*"));
}

TEST(disabled_scan_counts_every_leak)
{
    assert_not_contains(RUN(leak_reachable_and_orphaned_blocks, "lose", "STOWAGE_ORPHANS=off").err, "orphan");

    struct process_result run = RUN(leak_reachable_and_orphaned_blocks, "", "STOWAGE_ORPHANS=off",
                                    "STOWAGE_LEAKS=orphans", "STOWAGE_LEAK_EXIT_CODE=9");
    assert_exit(run, 9);
    assert_contains(run.err, "orphans not judged: STOWAGE_ORPHANS is off");
}

TEST(periodic_scan_prints_only_when_orphans_increase)
{
    assert_matches(RUN(leak_reachable_and_orphaned_blocks, "lose", "STOWAGE_ORPHANS=2", "STOWAGE_LEAKS=off").err,
                   "stowage: at the end of step 3:\nstowage: orphaned 16 bytes in 2 blocks\n*");
    assert_clean(RUN(leak_reachable_and_orphaned_blocks, "", "STOWAGE_ORPHANS=1", "STOWAGE_LEAKS=off"));
}
