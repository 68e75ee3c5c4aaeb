/* The example solver, run as a program on each space in STOW_TEST_SPACES. */
#include "heat.h"
#include "support.h"

#define HEAT(...) run_program(LIST(HEAT_PROGRAM, __VA_ARGS__), NULL)

SPACE_TEST(solver_matches_analytic_solution_without_leaks)
{
    const struct process_result result = HEAT(stow_space_name(space));

    assert_clean(result);
    assert_matches(result.out, stow_labelf("heat conduction on %s,*128 x 128*\nmatches*", stow_space_name(space)));
}

/* The solver's error bound could be too loose to expose a bug. */
SPACE_TEST(solver_error_converges_quadratically)
{
    const char *const sizes[] = {"16", "32"};
    const char *const steps[] = {"64", "256"}; /* The time step must also scale with the square of the spacing. */
    double errors[2];

    for (size_t i = 0; i < COUNT(sizes); i++) {
        const char *out = HEAT("--size", sizes[i], "--levels=2", "--steps", steps[i], stow_space_name(space)).out;

        assert_contains(out, "time 0.02000");
        errors[i] = strtod(strstr(out, "solution: error") + strlen("solution: error"), NULL);
    }
    ck_assert_double_eq_tol(errors[0] / errors[1], 4, 0.2);
}

SPACE_TEST(leak_is_reported_by_label)
{
    const struct process_result result = HEAT("--leak", "--steps=3", stow_space_name(space));

    assert_exit(result, 0);
    assert_contains(result.err, "\"coarse temperature\"");
    assert_contains(result.err, stow_space_name(space));
    assert_contains(result.err, "solver.c:");
    assert_not_contains(result.err, "\"temperature\"");
}

SPACE_TEST(grow_leaks_one_block_per_step)
{
    struct process_result result = HEAT("--grow", "--steps=9", stow_space_name(space));

    assert_exit(result, 0);
    assert_contains(result.err, "\"edge flux\"");
    assert_contains(result.err, "576 bytes");
    result = HEAT("--grow=20", "--steps=9", stow_space_name(space));
    assert_contains(result.err, "224 bytes");
}

SPACE_TEST(overrun_is_reported_by_label)
{
    const struct process_result result = HEAT("--overrun", "--steps=3", stow_space_name(space));

    assert_exit(result, ABORTED);
    assert_matches(result.err, "*past the end of \"*temperature\"*solver.c:*");
}

SPACE_TEST(bad_index_is_reported_by_label)
{
    const struct process_result result = HEAT("--bad-index", "--steps=3", stow_space_name(space));

    assert_exit(result, ABORTED);
    assert_matches(result.err, "*bad index (1, 33) into a view of \"*temperature\"*");
    assert_contains(result.err, "extents (33, 33)");
    assert_contains(result.err, "stencils.h:");
}

SPACE_TEST(bad_index_is_not_fatal_with_on_error_continue)
{
    const struct process_result result = run_program(
        LIST(HEAT_PROGRAM, "--bad-index", "--steps=3", stow_space_name(space)), LIST("STOWAGE_ON_ERROR=continue"));

    assert_exit(result, 0);
    ck_assert_uint_eq(count_occurrences(result.err, "bad index"), 1);
}

SPACE_TEST(dump_lists_live_blocks_during_refinement)
{
    const struct process_result result = HEAT("--dump", "--steps=3", stow_space_name(space));

    assert_clean(result);
    assert_matches(result.out, "*level 0*0x*\"coarse temperature\"*level 1*");
    assert_contains(result.out, "\"temperature\"");
    assert_contains(result.out, "\"probe readings\"");
    ck_assert_uint_eq(count_occurrences(result.out, "\"probe times\""), 1);
}

SPACE_TEST(allocation_failure_stops_solver_with_message)
{
    char limit[100];

    (void)snprintf(limit, sizeof limit, "STOWAGE_LIMIT=%s=100K", stow_space_name(space));
    const struct process_result result =
        run_program(LIST(HEAT_PROGRAM, "--steps=3", stow_space_name(space)), LIST(limit));

    assert_exit(result, 1);
    assert_matches(result.err, "*stowage-heat: stopping: *temperature*");
}

TEST(malloc_build_prints_identical_output)
{
    char *tracked = strdup(HEAT("host").out);

    ck_assert_str_eq(run_program(LIST(HEAT_MALLOC_PROGRAM, "host"), NULL).out, tracked);
    free(tracked);
}

TEST(help_succeeds_without_space_argument)
{
    const struct process_result result = HEAT("--help");

    assert_clean(result);
    assert_contains(result.out, "--bad-index");
}

static const char *const invalid_arguments[][3] = {
    {"--leak", NULL, "name one space"},
    {"host", "host", "name one space"},
    {"nowhere", NULL, "nowhere"},
    {"--colour", "host", "--colour"},
    {"--size=7", "host", "--size needs an integer"},
    {"--steps=1e3", "host", "--steps needs an integer"},
    {"--levels=13", "host", "more than 32768"},
    {"--grow=300", "host", "never reaches"},
};

TEST_EACH(invalid_arguments_print_usage_error, invalid_arguments)
{
    const struct process_result result = HEAT(invalid_arguments[row][0], invalid_arguments[row][1]);

    assert_exit(result, 2);
    assert_contains(result.err, invalid_arguments[row][2]);
}

/* The solver has no kernels for these spaces. Host access to the first two faults. */
static const char *const spaces[] = {"test-device", "test-async-device", "test-managed", "test-child"};

TEST_EACH(solver_runs_on_custom_spaces, spaces)
{
    const struct options options = {.size = 16, .levels = 3, .steps = 10, .grow_from = -1};
    const double error = run_solver(get_test_space(spaces[row]), &options);

    ck_assert_double_le(error, get_error_bound(options.size));
    ck_assert_double_eq(error, run_solver(stow_host(), &options));
}
