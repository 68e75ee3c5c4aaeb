#include "support.h"
#include "team.h"

#include <unistd.h>

TEST(forked_child_can_use_and_release_inherited_host_blocks)
{
    void *block = allocate_filled_block(stow_host(), "grid", 1000, 1);
    pid_t child = fork();
    if (child == 0) {
        block = stow_realloc(block, MIB);
        assert_filled(block, 1000, 1);
        assert_ok(stow_release(block));
        _exit(0);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    assert_filled(block, 1000, 1);
    assert_ok(stow_release(block));
}

SCENARIO(leak_in_parent_and_child)
{
    void *parents = stow_alloc(stow_host(), "of the parent", 8);
    pid_t child = fork();
    if (child == 0) {
        if (*argument)
            stow_alloc(stow_host(), argument, 8);
        exit(0);
    }
    ck_assert_int_eq(wait_for_child(child), *argument ? 7 : 0);
    stow_release(parents);
}

TEST(forked_child_reports_only_its_own_leaks)
{
    assert_clean(RUN(leak_in_parent_and_child, "", "STOWAGE_LEAK_EXIT_CODE=7"));

    struct process_result run = RUN(leak_in_parent_and_child, "of the child", "STOWAGE_LEAK_EXIT_CODE=7");
    assert_exit(run, 0);
    assert_contains(run.err, "\"of the child\"");
    assert_not_contains(run.err, "of the parent");
}

/* Runs every path that could hold a lock. Never calls malloc, whose locks are not fork-safe under a sanitizer. */
static void run_all_locking_paths(uint64_t *state)
{
    uint64_t random_value = generate_random(state);
    stow_space *space = stow_space_child(stow_host(), stow_labelf("part %d", (int)(random_value % 50)));
    char *block = stow_alloc(space, stow_labelf("%d", (int)(random_value % 5000)), random_value % 3 * 300000 + 16);
    assert_ok(stow_adopt(space, "piece", block + 8, 8, NULL, NULL));
    assert_ok(stow_release(block + 8));
    assert_ok(stow_relabel(block, "renamed"));
    assert_ok(stow_check_all());
    REQUIRE(stow_print_records(NULL, NULL, 0) > 0 && get_usage(space).reserved_bytes > 0);
    assert_ok(stow_release(stow_realloc(block, 100)));
    assert_ok(stow_space_trim(space));
    stow_set_error_handler(NULL, NULL);
    stow_mark_now();
}

TEST(library_works_in_child_of_multithreaded_fork)
{
    struct thread_group *group = start_looping_threads(2, run_all_locking_paths);
    for (uint64_t round = 0; round < 40; round++) {
        pid_t child = fork();
        if (child == 0) {
            run_all_locking_paths(&round);
            _exit(0);
        }
        ck_assert_int_eq(wait_for_child(child), 0);
    }
    join_threads(group);
}
