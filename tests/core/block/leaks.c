/* The leak report at exit. */
#include "support.h"
#include "team.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* Leaks blocks with three labels, prints without flushing, and exits with `argument` as the status. */
SCENARIO(leak_and_exit)
{
    for (int i = 0; i < 3; i++)
        stow_alloc_at(stow_host(), "halo", 32, "src/halo.c", 41);
    stow_alloc_at(stow_host(), "halo", 8, "src/halo.c", 52);
    stow_alloc_at(stow_host(), "matrix", 1536 * KIB, "src/fem.c", 7);
    stow_alloc_at(get_test_space("test-device"), "empty part", 0, "gpu.c", 3);
    stow_keep(stow_alloc(stow_host(), "table", 100));
    stow_release(stow_alloc(stow_host(), "released", 100));
    printf("results");
    exit((int)strtol(argument, NULL, 10));
}

SCENARIO(leak_nothing)
{
    stow_keep(stow_alloc(stow_host(), "table", 100));
    stow_release(stow_alloc(get_test_space("test-async-device"), "released", 100));
    stow_release(stow_alloc(stow_host(), "empty", 0));
}

TEST(run_without_leaks_prints_nothing)
{
    assert_clean(RUN(leak_nothing, ""));
    assert_clean(RUN(leak_nothing, "", "STOWAGE_LEAK_EXIT_CODE=9", "PMI_RANK=3"));
}

TEST(leaks_are_grouped_by_space_label_and_site_largest_first)
{
    struct process_result run = RUN(leak_and_exit, "0");

    assert_exit(run, 0);
    assert_matches(run.err, "stowage: leaked 1.5 MiB = 1572968 bytes in 6 blocks\n"
                            " all orphaned:\n"
                            "  1.5 MiB = 1572864 bytes in 1 block: \"matrix\" (host), allocated at src/fem.c:7, step "
                            "0\n"
                            "  96 bytes in 3 blocks: \"halo\" (host), allocated at src/halo.c:41, step 0\n"
                            "  8 bytes in 1 block: \"halo\" (host), allocated at src/halo.c:52, step 0\n"
                            "  0 bytes in 1 block: \"empty part\" (test-device), allocated at gpu.c:3, step 0\n");
    assert_exit(RUN(leak_and_exit, "3"), 3);
}

SCENARIO(leak_many_labels)
{
    for (size_t i = 1; i <= 20000; i++)
        stow_alloc(stow_host(), stow_labelf("patch %zu of a mesh", i), i % 1000 + i / 20000 * 5000);
}

TEST(long_report_is_truncated_with_exact_totals)
{
    struct process_result run = RUN(leak_many_labels, "");

    assert_matches(run.err, "stowage: leaked 9.5 MiB = 9995000 bytes in 20000 blocks\n"
                            " all orphaned:\n"
                            "  4.9 KiB = 5000 bytes in 1 block: \"patch 20000 of a mesh\" (host), *\n"
                            "  999 bytes in 1 block: *");
    ck_assert_uint_lt(count_occurrences(run.err, "\n"), 60);
}

TEST(leak_exit_code_replaces_only_success_and_flushes_output)
{
    struct process_result run = RUN(leak_and_exit, "0", "STOWAGE_LEAK_EXIT_CODE=23");
    assert_exit(run, 23);
    ck_assert_str_eq(run.out, "results");
    assert_contains(run.err, "\"matrix\"");

    assert_exit(RUN(leak_and_exit, "3", "STOWAGE_LEAK_EXIT_CODE=23"), 3);
}

TEST(leak_exit_code_applies_with_report_disabled)
{
    assert_clean(RUN(leak_and_exit, "0", "STOWAGE_LEAKS=off"));

    struct process_result run = RUN(leak_and_exit, "0", "STOWAGE_LEAKS=off", "STOWAGE_LEAK_EXIT_CODE=23");
    assert_exit(run, 23);
    ck_assert_str_eq(run.err, "");
}

TEST(suppressed_label_or_site_is_not_leak)
{
    struct process_result run = RUN(leak_and_exit, "0", "STOWAGE_SUPPRESS=mat*,*halo.c:4?,part");
    assert_not_contains(run.err, "matrix");
    assert_not_contains(run.err, "halo.c:41");
    assert_contains(run.err, "halo.c:52");
    assert_contains(run.err, "empty part");

    assert_clean(
        RUN(leak_and_exit, "0", "STOWAGE_SUPPRESS= halo, [lm]atrix ,,empty part\r\n", "STOWAGE_LEAK_EXIT_CODE=23"));
}

SCENARIO(count_leaks)
{
    void *blocks[] = {stow_alloc(stow_host(), "cache", 8), stow_alloc(stow_host(), "grid", 8)};
    printf("%zu of %zu", stow_leaks_since(0, NULL), stow_print_records(NULL, NULL, 0));
    stow_release(blocks[0]);
    stow_release(blocks[1]);
}

TEST(suppressed_block_is_live_but_not_leak_since_mark)
{
    ck_assert_str_eq(RUN(count_leaks, "", "STOWAGE_SUPPRESS=cache").out, "1 of 2");
}

static const char *const ranks[] = {"OMPI_COMM_WORLD_RANK=17", "PMIX_RANK=17", "PMI_RANK=17"};

SCENARIO(make_every_report)
{
    char *block = stow_alloc(stow_host(), "grid", 8);
    for (int i = 0; i < 100; i++)
        stow_alloc(stow_host(), stow_labelf("%0500d", i), 8);
    stow_release(block + 1);
    stow_space_set_limit(stow_host(), 8);
    stow_alloc(stow_host(), "more", 8);
}

TEST_EACH(every_report_includes_mpi_rank, ranks)
{
    struct process_result run = RUN(make_every_report, "", ranks[row], "STOWAGE_ON_ERROR=continue");
    ck_assert_uint_eq(count_occurrences(run.err, "stowage: "), 3);
    ck_assert_uint_eq(count_occurrences(run.err, "rank 17"), 3);
}

TEST(missing_or_invalid_rank_is_omitted)
{
    assert_not_contains(RUN(leak_and_exit, "0").err, "rank");
    assert_not_contains(RUN(leak_and_exit, "0", "PMI_RANK=\033[2J").err, "rank");
}

/* Each write to this socket type arrives as a separate message. */
SCENARIO(count_writes_to_stderr)
{
    static char message[256 * KIB];
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        make_every_report_body("");
        exit(0);
    }
    close(ends[1]);
    int writes = 0;
    while (read(ends[0], message, sizeof message) > 0)
        writes++;
    printf("%d", writes);
    ck_assert_int_eq(wait_for_child(child), 0);
}

TEST(each_report_uses_single_write)
{
    struct process_result run = RUN(count_writes_to_stderr, "", "PMI_RANK=1", "STOWAGE_ON_ERROR=continue");
    assert_clean(run);
    ck_assert_str_eq(run.out, "3");
}

static const struct {
    const char *rank;
    int prints;
} rank_selections[] = {{"PMI_RANK=0", 1},  {"PMI_RANK=1", 0},  {"PMI_RANK=7", 0},  {"PMI_RANK=8", 1},
                       {"PMI_RANK=11", 1}, {"PMI_RANK=12", 0}, {"PMI_RANK=80", 0}, {"NO_RANK=", 1}};

TEST_EACH(only_selected_ranks_print_but_all_fail, rank_selections)
{
    struct process_result run = RUN(leak_and_exit, "0", rank_selections[row].rank, "STOWAGE_LEAK_RANKS= 0, 8-11\r",
                                    "STOWAGE_LEAK_EXIT_CODE=23");
    assert_exit(run, 23);
    ck_assert_int_eq(*run.err != '\0', rank_selections[row].prints);
}

SCENARIO(leak_with_stderr_closed)
{
    stow_alloc(stow_host(), "grid", 8);
    fclose(stderr);
}

TEST(closed_stderr_does_not_change_exit_status)
{
    assert_exit(RUN(leak_with_stderr_closed, ""), 0);
    assert_exit(RUN(leak_with_stderr_closed, "", "STOWAGE_LEAK_EXIT_CODE=23"), 23);
}

static void allocate_and_release(uint64_t *state)
{
    stow_keep(stow_alloc(stow_host(), "churn", 0));
    stow_release(stow_alloc(stow_host(), stow_labelf("%d", (int)(generate_random(state) % 9999)), MIB));
}

SCENARIO(exit_under_running_threads)
{
    stow_alloc(stow_host(), "orphan", 10 * MIB);
    start_looping_threads(2, allocate_and_release);
}

TEST(leak_report_is_safe_with_running_threads)
{
    struct process_result run = RUN(exit_under_running_threads, "");
    assert_exit(run, 0);
    assert_contains(run.err, "\"orphan\"");
}

static void *allocate_host_chunk(void *self, size_t size)
{
    return stow_alloc(self, "chunk", size);
}

static void release_host_chunk(void *self, void *chunk, size_t size)
{
    (void)self, (void)size;
    stow_release(chunk);
}

SCENARIO(use_space_backed_by_host)
{
    const stow_space_ops ops = {.struct_size = sizeof ops,
                                .type = STOW_MEMORY_HOST,
                                .allocate = allocate_host_chunk,
                                .deallocate = release_host_chunk};
    stow_space *space = stow_space_create("layered", &ops, stow_host());
    stow_release(stow_alloc(space, "small", 100));
    stow_release(stow_alloc(space, "large", 2 * MIB));
    if (argument[0])
        stow_alloc(space, argument, 100);
}

TEST(block_used_as_chunk_of_other_space_is_not_leak)
{
    assert_clean(RUN(use_space_backed_by_host, ""));
    assert_contains(RUN(use_space_backed_by_host, "orphan").err, "leaked 100 bytes in 1 block\n");
}
