/* STOW_FOR in OpenMP parallel and target regions. CTest runs it with and without debug mode. */
#include "../index/expect.h"

#include <stowage/stowage.h>
#include <stowage/view.h>
#include <string.h>

#define N 12

static int compute_sum(stow_view v)
{
    int sum = 0;

    STOW_FOR(STOW_PRAGMA(omp target teams distribute parallel for reduction(+ : sum)), (i, 0, N),
             (j, 0, N), STOW_USE(int, v), {
        sum += STOW_AT(int, v, i, j); });
    return sum;
}

/* With `nowait`, the kernel must still complete before this function's stack frame is destroyed. */
__attribute__((noinline)) static void fill_without_waiting(stow_view v, int value)
{
    STOW_FOR(STOW_PRAGMA(omp target teams distribute parallel for nowait), (i, 0, N), (j, 0, N), STOW_USE(int, v), {
        STOW_AT(int, v, i, j) = value; });
}

static void check_parallel_loop(void)
{
    static int cells[N][N];
    const stow_view v = STOW_VIEW(int, cells, N, N);
    int iteration_count = 0, sum = 0;

    STOW_FOR(STOW_PRAGMA(omp parallel for num_threads(3) collapse(2) reduction(+ : iteration_count, sum)),
             (i, 0, N), (j, 0, N), STOW_USE(int, v), {
        sum += STOW_AT(int, v, i, j + 1 - (j + 1 < N || i % 4 != 0)) = 1;
        iteration_count++;
             });
    expect_true(iteration_count == N * N && sum == N * N && report_count == 3,
                "threads share the iterations and report their faults");
    report_count = 0;
}

int main(void)
{
    int *u = stow_calloc(stow_space_get("omp"), "grid", (size_t)N * N, sizeof *u);
    const stow_view v = STOW_VIEW(int, u, N, N);

    stow_set_error_handler(record_report, NULL);
    check_parallel_loop();

    fill_without_waiting(v, 1);
    expect_true(compute_sum(v) == N * N && report_count == 0,
                "a target loop completes before returning, even with nowait");

#pragma omp target
    STOW_FOR((i, 0, N), (j, 0, N), STOW_USE(int, v), { STOW_AT(int, v, i, j) = 2; });
    expect_true(compute_sum(v) == 2 * N * N && report_count == 0, "STOW_FOR works inside and around a target region");

    STOW_FOR(STOW_PRAGMA(omp target teams distribute parallel for collapse(2)), (i, 0, N),
             (j, 1, N + 1), STOW_USE(int, v), {
        STOW_AT(int, v, i, j) = 3; });
    expect_true(report_count == N && strstr(last_report, ", 12) into a view of \"grid\""),
                "each invalid index is reported");
    expect_true(compute_sum(v) == N * (2 + 3 * (N - 1)), "only valid indices are written");

    if (getenv("STOWAGE_DEBUG")) {
        STOW_AT(int, v, 0, 0) = 100;
        expect_true(report_count == N + 1 && strstr(last_report, "host access to a device's view"),
                    "the host may not index a CPU device's memory");
    }

    stow_release(u);
    expect_true(compute_sum(v) == 0 && strstr(last_report, "stale view of \"grid\""),
                "a stale view is not read on the device");
    return 0;
}
