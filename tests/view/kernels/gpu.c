/* Runs program.cu and the examples on a real GPU, in each space of STOW_TEST_SPACES. */
#include "support.h"

#define EXIT_CUDA_ERROR 3

/* The programs are found through PATH, so that this test is relocatable. */
#define FROM_PATH(...) LIST("/usr/bin/env", __VA_ARGS__)
#define CONTINUE LIST("STOWAGE_ON_ERROR=continue")
#define RUN_KERNELS(scenario, settings) run_program(FROM_PATH("kernels-program", scenario, space), settings)

/* Only the program opens the space: a GPU in exclusive mode serves one process at a time. */
#define GPU_TEST(name) TEST_DEFINE(name, TEST_KIND_SPACE, 1, (const char *space), (get_space_name_under_test(_i)))

GPU_TEST(kernel_reads_header)
{
    assert_clean(RUN_KERNELS("header", NULL));
}

GPU_TEST(kernel_indexes_and_derives_views)
{
    assert_clean(RUN_KERNELS("index", NULL));
}

GPU_TEST(bad_index_is_reported_and_aborts)
{
    const struct process_result result = RUN_KERNELS("bad_index", NULL);

    assert_exit(result, ABORTED);
    assert_matches(result.err, "stowage: bad index (*, 95) into a view of \"pressure\" (cuda*"
                               "extents (40, 96), lower bounds (-1, -1)*used at *program.cu:*");
}

GPU_TEST(single_report_precedes_cuda_error)
{
    const struct process_result result = RUN_KERNELS("many_bad_indices", CONTINUE);

    assert_exit(result, EXIT_CUDA_ERROR);
    assert_matches(result.err, "stowage: bad index*\"pressure\"*program.cu:*the program saw cuda*");
    ck_assert_uint_eq(count_occurrences(result.err, "bad index"), 1);
}

GPU_TEST(continuing_after_fault_gives_errors_and_leak_report)
{
    const struct process_result result = RUN_KERNELS("continue", CONTINUE);

    assert_exit(result, 0);
    assert_matches(result.err, "stowage: bad index*allocated at*stowage:*\"pressure\"*");
}

GPU_TEST(bad_index_in_foreign_memory_is_reported)
{
    const struct process_result result = RUN_KERNELS("foreign_memory", NULL);

    assert_exit(result, ABORTED);
    assert_matches(result.err, "stowage: bad index (*, 95) into a view of untracked memory*");
}

GPU_TEST(device_reset_before_exit_prints_nothing)
{
    assert_clean(RUN_KERNELS("reset", NULL));
}

GPU_TEST(blocks_share_static_and_dynamic_scratch_memory)
{
    assert_clean(RUN_KERNELS("scratch", NULL));
}

GPU_TEST(scratch_overflow_reports_label)
{
    const struct process_result result = RUN_KERNELS("scratch_overflow", NULL);

    assert_exit(result, ABORTED);
    assert_matches(result.err, "stowage: no room in team scratch memory for \"slots\"*"
                               "768 bytes from byte 8 of *exchange.h:*");
}

#ifdef HAVE_EXAMPLES
GPU_TEST(solver_is_correct_and_reports_injected_faults)
{
    struct process_result result = run_program(FROM_PATH("stowage-heat", space), NULL);

    assert_clean(result);
    assert_matches(result.out, "*with CUDA kernels\n*\nmatches*");
    result = run_program(FROM_PATH("stowage-heat", "--bad-index", "--steps=3", space), NULL);
    assert_exit(result, ABORTED);
    assert_matches(result.err, "*bad index (1, 33) into a view of \"temperature\"*stencils.h:*");
    result = run_program(FROM_PATH("stowage-heat", "--overrun", "--steps=3", space), NULL);
    assert_exit(result, ABORTED);
    assert_contains(result.err, "past the end of \"temperature\"");
}

GPU_TEST(tiled_stencil_matches_reference_loop)
{
    const struct process_result result = run_program(FROM_PATH("stowage-tiles", space), NULL);

    assert_clean(result);
    assert_contains(result.out, "\n0 of 7500 points differ");
}
#endif
