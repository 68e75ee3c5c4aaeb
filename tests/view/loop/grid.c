/* STOW_GRID on a simulated GPU grid, whose threads run sequentially on the host. */
#include "support.h"

#include <stowage/view_cursor.h>

static struct {
    unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

/* Only view_loop.h sees these macros, because the other headers were already included for the host. */
#define __CUDACC__ // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#define __device__ // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <stowage/view.h>

#define EXTENT 5

static void run_row_major_kernel(stow_view v, int64_t lower_bound)
{
    STOW_FOR(STOW_GRID, (i, lower_bound, lower_bound + 2), (j, 0, EXTENT), (k, 0, EXTENT), (l, 0, EXTENT),
             STOW_USE(int, v), { STOW_AT(int, v, i, j, k, l) += 1 + (int)threadIdx.x; });
}

static void run_column_major_kernel(stow_view v, int64_t lower_bound)
{
    STOW_FOR_COLUMN_MAJOR(STOW_GRID, (l, 0, EXTENT), (k, 0, EXTENT), (j, 0, EXTENT), (i, lower_bound, lower_bound + 2),
                          STOW_REACH(int, v, i, j, k, l), { STOW_AT(int, v, i, j, k, l) += 1 + (int)threadIdx.x; });
}

/* Each axis has 2 * `blocks_per_axis` threads. The rows cover both fewer and more threads than iterations. */
static const struct {
    unsigned blocks_per_axis;
    void (*kernel)(stow_view v, int64_t lower_bound);
} launches[] = {{1, run_row_major_kernel}, {3, run_row_major_kernel}, {2, run_column_major_kernel}};

TEST_EACH(grid_loop_visits_each_element_once_with_x_innermost, launches)
{
    int cells[2 * EXTENT * EXTENT * EXTENT] = {0};
    const int64_t lower_bound = INT64_MAX - 2;
    const stow_view v = STOW_REBASE(STOW_VIEW(int, cells, 2, EXTENT, EXTENT, EXTENT), lower_bound, 0, 0, 0);
    const unsigned threads_per_axis = 2 * launches[row].blocks_per_axis;

    blockDim.x = blockDim.y = blockDim.z = 2;
    gridDim.x = gridDim.y = gridDim.z = launches[row].blocks_per_axis;
    for (unsigned thread = 0; thread < threads_per_axis * threads_per_axis * threads_per_axis; thread++) {
        const unsigned x = thread % threads_per_axis, y = thread / threads_per_axis % threads_per_axis,
                       z = thread / threads_per_axis / threads_per_axis;
        threadIdx = (__typeof__(threadIdx)){x % 2, y % 2, z % 2};
        blockIdx = (__typeof__(blockIdx)){x / 2, y / 2, z / 2};
        launches[row].kernel(v, lower_bound);
    }
    for (size_t i = 0; i < COUNT(cells); i++)
        ck_assert_int_eq(cells[i], 1 + i % EXTENT % 2);
}
