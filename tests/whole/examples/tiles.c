/* The tiled stencil on OpenMP teams. tests/view/kernels runs it on CUDA blocks. */
#include "support.h"

static const char *const team_settings[][2] = {
    {"OMP_NUM_TEAMS=1", "OMP_TEAMS_THREAD_LIMIT=1"},
    {"OMP_NUM_TEAMS=4", "OMP_TEAMS_THREAD_LIMIT=5"},
};

TEST_EACH(tiled_stencil_matches_plain_loop, team_settings)
{
    const struct process_result result =
        run_program(LIST(TILES_PROGRAM, "omp:1"), LIST(team_settings[row][0], team_settings[row][1],
                                                       "OMP_NUM_THREADS=5", "KMP_TEAMS_THREAD_LIMIT=64"));

    assert_clean(result);
    assert_matches(result.out, "*2592 bytes*\n0 of 7500 points differ*");
}

TEST(undersized_scratch_reports_label)
{
    const struct process_result result = run_program(LIST(TILES_PROGRAM, "--too-little", "omp"), NULL);

    assert_exit(result, ABORTED);
    assert_matches(result.err, "*no room in team scratch memory for \"tile\"*tiles.h:*");
}
