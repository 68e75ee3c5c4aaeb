/* The retain and release sites in the leak report of STOWAGE_DEBUG. */
#include "support.h"

#define DEBUG "STOWAGE_DEBUG=on"

SCENARIO(leak_shared_blocks)
{
    for (int i = 0; i < 2; i++) {
        char file[] = "solver.c";
        char *mesh = stow_alloc_at(get_test_space(argument), "mesh", 100, "mesh.c", 1);
        stow_retain_at(mesh, file, 2);
        stow_retain_at(mesh, file, 2);
        file[0] = 'X';
        stow_lookup_retain_at(mesh + 50, NULL, "output.c", 3);
        stow_release_at(mesh, "output.c", 3);
        stow_release(stow_realloc_at(mesh, 200, "refine.c", 4));
        stow_release_at(mesh, "main.c", 5);
        assert_ok(stow_check_all());
    }
}

TEST(leak_report_lists_retains_and_releases_by_site)
{
    ck_assert_str_eq(RUN(leak_shared_blocks, "test-device", DEBUG).err,
                     "stowage: leaked 200 bytes in 2 blocks\n"
                     " all orphaned:\n"
                     "  200 bytes in 2 blocks: \"mesh\" (test-device), allocated at mesh.c:1, "
                     "step 0, first id 1\n"
                     "    2 references left, after 2 from allocation and:\n"
                     "      4 retains at solver.c:2\n"
                     "      2 retains and 2 releases at output.c:3\n"
                     "      2 releases at refine.c:4\n"
                     "      2 releases at main.c:5\n");
    assert_not_contains(RUN(leak_shared_blocks, "host").err, "retain");
}

SCENARIO(leak_after_shared_block)
{
    stow_release(stow_alloc(stow_host(), "first", 8));
    void *shared = stow_retain(stow_alloc(stow_host(), "second", 8));
    stow_release(shared);
    stow_release(shared);
    stow_alloc_at(stow_host(), "third", 8, "a.c", 1);
}

TEST(new_block_has_no_reference_sites)
{
    ck_assert_str_eq(RUN(leak_after_shared_block, "", DEBUG, "STOWAGE_QUARANTINE=0").err,
                     "stowage: leaked 8 bytes in 1 block\n"
                     " all orphaned:\n"
                     "  8 bytes in 1 block: \"third\" (host), allocated at a.c:1, step 0, id 3\n");
}

SCENARIO(leak_through_adopted_range)
{
    char *arena = stow_alloc(stow_host(), "arena", 1000);
    stow_adopt_at(stow_host(), "piece", arena + 8, 8, NULL, NULL, "pool.c", 7);
    stow_release(arena);
}

TEST(leak_report_lists_adoption_as_retain)
{
    assert_contains(RUN(leak_through_adopted_range, "", DEBUG).err, "1 retain at pool.c:7\n");
}

SCENARIO(retain_at_many_sites)
{
    void *block = stow_alloc(stow_host(), "popular", 8);
    for (int line = 1; line <= 100; line++)
        stow_retain_at(block, "many\n.c", line);
}

TEST(leak_report_sums_sites_beyond_limit)
{
    const char *report = RUN(retain_at_many_sites, "", DEBUG).err;
    assert_contains(report, "101 references left");
    ck_assert_uint_eq(count_occurrences(report, "1 retain at many\\n.c:"), 15);
    assert_contains(report, "85 retains at another site\n");
}
