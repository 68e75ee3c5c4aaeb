/* Recordings and dumps of a multithreaded program. */
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support.h"

#define THREADS 3
#define ROUNDS 6000

static _Atomic(void *) exchanged;

/* Frees blocks from other threads, churns allocation groups, ends steps, requests dumps, and leaks one block. */
static void *run_worker(void *unused)
{
    for (int i = 0; i < ROUNDS; i++) {
        void *block = stow_alloc_at(stow_host(), "passed", 64, "work.c", 1);
        stow_release(atomic_exchange(&exchanged, block));
        stow_release(stow_alloc(stow_host(), stow_labelf("new %d", i), i % 500 ? 8 : 200 * (size_t)i));
        if (i % 16 == 0)
            stow_step();
        if (i % 2000 == 0)
            kill(getpid(), SIGUSR1);
    }
    stow_alloc_at(stow_host(), "lost", 100, "work.c", 2);
    return unused;
}

static size_t count_matching_files(const char *pattern)
{
    glob_t found;
    size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

SCENARIO(step_and_dump_in_threads)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_worker, NULL) == 0);
    assert_ok(stow_dump("called.jsonl"));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    stow_release(exchanged);
    while (count_matching_files("stowage-dump.*") == 0)
        usleep(1000);
}

TEST(recording_totals_are_exact_with_concurrent_steps_and_dumps)
{
    char directory[] = "/tmp/stowage-threads-XXXXXX";
    ck_assert(mkdtemp(directory) && chdir(directory) == 0);
    assert_exit(RUN(step_and_dump_in_threads, "", "STOWAGE_RECORD=run.jsonl", "STOWAGE_DUMP_SIGNAL=USR1"), 0);

    struct process_result report = run_program(LIST(COMMAND, "report", "--json", "run.jsonl"), NULL);
    assert_clean(report);
    assert_contains(report.out, "\"complete\": true, \"ranks\": 1, \"steps\": 1125,");
    assert_matches(report.out, "*\"live\": ?{\"label\": \"lost\", *\"count\": 3, \"bytes\": 300, *");
    assert_contains(report.out, "\"work.c:1\", \"origin\": \"program\", \"count\": 18000,");
    ck_assert_uint_eq(count_occurrences(report.out, "\"least\""), 1);
    assert_clean(run_program(LIST(COMMAND, "report", "called.jsonl"), NULL));
    ck_assert_uint_eq(count_matching_files(".stowage-*"), 0);
    assert_clean(run_program(LIST("/bin/rm", "-r", directory), NULL));
}
