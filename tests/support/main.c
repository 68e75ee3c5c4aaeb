/* Collects the registered tests into a suite and runs it, or runs one scenario. */
#include "support.h"

#include <errno.h>
#include <stdio.h>

enum {
    MAX_TESTS = 1024,
    TIMEOUT_SECONDS = 120,
    SKIPPED = 77
};

static struct registered_test {
    const TTest *test;
    enum test_kind kind;
    int rounds;
} entries[MAX_TESTS];
static size_t entry_count;
static const char *argument;

static const TTest *find_scenario(const char *name)
{
    for (const struct registered_test *entry = entries; entry < entries + entry_count; entry++)
        if (entry->kind == TEST_KIND_SCENARIO && strcmp(entry->test->name, name) == 0)
            return entry->test;
    return NULL;
}

void register_test(const TTest *test, enum test_kind kind, size_t iteration_count)
{
    if (entry_count == MAX_TESTS) {
        fputs("too many tests in one program\n", stderr);
        abort();
    }
    if (kind == TEST_KIND_SCENARIO && find_scenario(test->name)) {
        fprintf(stderr, "duplicate scenario name: %s\n", test->name);
        abort();
    }
    entries[entry_count++] = (struct registered_test){test, kind, (int)iteration_count};
}

const char *get_scenario_argument(void)
{
    return argument;
}

static void assert_no_leaks(void)
{
    ck_assert_msg(stow_leaks_since(0, stderr) == 0, "the test leaked blocks");
}

static TCase *add_case(Suite *suite, const char *name)
{
    TCase *test_case = tcase_create(name);
    tcase_set_timeout(test_case, TIMEOUT_SECONDS);
    tcase_add_checked_fixture(test_case, NULL, assert_no_leaks);
    suite_add_tcase(suite, test_case);
    return test_case;
}

static void add_plain_tests(Suite *suite)
{
    TCase *test_case = NULL;
    const char *file = "";
    for (const struct registered_test *entry = entries; entry < entries + entry_count; entry++) {
        if (entry->kind != TEST_KIND_PLAIN)
            continue;
        if (strcmp(file, entry->test->file) != 0) {
            file = entry->test->file;
            test_case = add_case(suite, basename(file));
        }
        tcase_add_loop_test(test_case, entry->test, 0, entry->rounds);
    }
}

static void add_space_tests(Suite *suite, int space)
{
    TCase *test_case = NULL;
    for (const struct registered_test *entry = entries; entry < entries + entry_count; entry++) {
        if (entry->kind != TEST_KIND_SPACE)
            continue;
        if (!test_case && is_test_space_skipped(space))
            return;
        if (!test_case)
            test_case = add_case(suite, get_space_name_under_test(space));
        tcase_add_loop_test(test_case, entry->test, space, space + 1);
    }
}

static int run_tests(void)
{
    Suite *suite = suite_create(program_invocation_short_name);
    add_plain_tests(suite);
    for (int space = 0; get_space_name_under_test(space); space++)
        add_space_tests(suite, space);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int run_count = srunner_ntests_run(runner);
    int failure_count = srunner_ntests_failed(runner);
    srunner_free(runner);
    if (run_count == 0)
        return SKIPPED;
    return failure_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* Uses a silent Check runner without a fork, so that assertions work and the process exits normally. */
static int run_as_scenario(const TTest *test)
{
    Suite *suite = suite_create("scenario");
    TCase *test_case = tcase_create("scenario");
    tcase_add_test(test_case, test);
    suite_add_tcase(suite, test_case);

    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_NOFORK);
    srunner_run_all(runner, CK_SILENT);
    TestResult **results = srunner_results(runner);
    int passed = tr_rtype(results[0]) == CK_PASS;
    if (!passed)
        fprintf(stderr, "%s:%d: %s\n", tr_lfile(results[0]), tr_lno(results[0]), tr_msg(results[0]));
    free((void *)results);
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : SCENARIO_FAILED;
}

int main(int argc, char **argv)
{
    if (argc == 1)
        return run_tests();
    if (argc == 4 && strcmp(argv[1], "--scenario") == 0 && find_scenario(argv[2])) {
        argument = argv[3];
        return run_as_scenario(find_scenario(argv[2]));
    }
    fprintf(stderr, "usage: %s [--scenario NAME ARGUMENT]\n", argv[0]);
    return SCENARIO_FAILED;
}
