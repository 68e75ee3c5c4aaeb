/* Releases during process exit, and a library that is loaded and unloaded. */
#include "support.h"

#include <stdio.h>
#include <unistd.h>

static void *blocks[2];

static void release_at_exit(void)
{
    for (size_t i = 0; i < COUNT(blocks); i++)
        printf("%d", stow_release(blocks[i]));
    printf("%d", stow_release(stow_alloc(stow_host(), "last", MIB)));
}

SCENARIO(release_in_exit_handler)
{
    if (strcmp(argument, "first") == 0)
        atexit(release_at_exit);
    blocks[0] = stow_alloc(stow_host(), "grid", 100);
    blocks[1] = stow_alloc(get_test_space("test-async-device"), "grid", 100);
    if (strcmp(argument, "last") == 0)
        atexit(release_at_exit);
}

static const char *const orders[] = {"first", "last"};

TEST_EACH(release_in_exit_handler_is_not_leak, orders)
{
    struct process_result run = RUN(release_in_exit_handler, orders[row]);
    assert_clean(run);
    ck_assert_str_eq(run.out, "000");
}

TEST(release_in_static_destructor_is_not_leak)
{
    struct process_result run = run_program(LIST(STATICS_PROGRAM, "host"), LIST("STOWAGE_LEAK_EXIT_CODE=9"));
    assert_clean(run);
    ck_assert_str_eq(run.out, "thread-local static library ");
}

TEST(leak_exit_code_is_applied_after_all_destructors)
{
    struct process_result run = run_program(LIST(STATICS_PROGRAM, "host", "orphan"), LIST("STOWAGE_LEAK_EXIT_CODE=9"));
    assert_exit(run, 9);
    ck_assert_str_eq(run.out, "thread-local static library ");
    ck_assert_uint_eq(count_occurrences(run.err, "\""), 2);
    assert_contains(run.err, "\"orphan\"");
}

TEST(library_can_be_loaded_and_unloaded_repeatedly)
{
    struct process_result run = run_program(LIST(LOADER_PROGRAM, PLUGIN, "allocate_and_release"), NULL);
    assert_clean(run);
    ck_assert_str_eq(run.out, "unloaded");
}

TEST(leak_from_unloaded_plugin_has_site)
{
    struct process_result run =
        run_program(LIST(LOADER_PROGRAM, PLUGIN, "leak_blocks"), LIST("STOWAGE_LEAK_EXIT_CODE=9"));
    assert_exit(run, 9);
    ck_assert_str_eq(run.out, "unloaded");
    assert_matches(run.err, "*\"plugin state\"*plugin.c:*\"bare state\"*");
    assert_matches(run.err, HAVE_SYMBOLIZER ? "*\"bare state\"*plugin.c:*" : "*\"bare state\"*test-plugin.so+0x*");
}

TEST(release_in_plugin_destructor_is_not_leak)
{
    assert_clean(run_program(LIST(LOADER_PROGRAM, PLUGIN, "retain_until_unload", "keep open"), NULL));
}

/* Leaves output in the buffer of a stream other than stdout, and makes stderr a pipe with no reader. */
static void buffer_output_and_break_stderr(void)
{
    int pipe_fds[2];
    FILE *results = fdopen(dup(STDOUT_FILENO), "w");
    REQUIRE(results && fputs("results", results) >= 0);
    REQUIRE(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    REQUIRE(pipe(pipe_fds) == 0 && close(pipe_fds[0]) == 0 && dup2(pipe_fds[1], STDERR_FILENO) >= 0);
}

SCENARIO(leak_with_broken_stderr)
{
    stow_alloc(stow_host(), "grid", 8);
    buffer_output_and_break_stderr();
}

TEST(report_to_broken_pipe_preserves_status_and_output)
{
    struct process_result run = RUN(leak_with_broken_stderr, "");
    assert_exit(run, 0);
    ck_assert_str_eq(run.out, "results");
}

SCENARIO(overrun_leaked_block)
{
    ((char *)stow_alloc(stow_host(), "grid", 8))[8] ^= 1;
    buffer_output_and_break_stderr();
}

TEST(abort_at_exit_flushes_program_output)
{
    struct process_result run = RUN(overrun_leaked_block, "", "STOWAGE_DEBUG=1", "ASAN_OPTIONS=allow_user_poisoning=0");
    assert_exit(run, ABORTED);
    ck_assert_str_eq(run.out, "results");
}

TEST(foreign_fork_handler_can_join_thread)
{
    assert_clean(run_program(LIST(WORKERS_PROGRAM), NULL));
}
