/* Workloads that use only malloc. Each process is timed from start to exit, under `stowage run` and similar tools. */
#include <malloc.h>

#include "benchmark.h"

constexpr size_t CHILD_COUNT = 4;
constexpr int MAX_DEPTH = 7;
constexpr int GRID_SIZE = 256;

struct cell {
    struct cell *children[CHILD_COUNT];
    double *values;
    size_t count;
};

/* An allocation wrapper, as most solvers have. */
[[gnu::noinline]] static void *xmalloc(size_t size)
{
    return require_pointer(malloc(size));
}

static struct cell *refine_cell(double value, int depth, uint64_t *state)
{
    struct cell *cell = xmalloc(sizeof *cell);
    cell->count = 4 + generate_random_below(state, 28);
    cell->values = xmalloc(cell->count * sizeof *cell->values);
    for (size_t i = 0; i < cell->count; i++)
        cell->values[i] = value + (double)i;
    for (size_t i = 0; i < CHILD_COUNT; i++)
        cell->children[i] = depth < MAX_DEPTH && generate_random_below(state, 8) > 0
                                ? refine_cell(cell->values[i] / 2, depth + 1, state)
                                : NULL;
    return cell;
}

static double coarsen_cell(struct cell *cell)
{
    double sum = 0;
    for (size_t i = 0; i < CHILD_COUNT; i++)
        sum += cell->children[i] ? coarsen_cell(cell->children[i]) : 0;
    for (size_t i = 0; i < cell->count; i++)
        sum += cell->values[i];
    free(cell->values);
    free(cell);
    return sum;
}

/* Each round builds and frees a quadtree of about 9,000 cells, with two blocks per cell. */
static double run_remeshing(size_t round_count)
{
    uint64_t state = 1;
    double sum = 0;
    for (size_t i = 0; i < round_count; i++)
        sum += coarsen_cell(refine_cell(1, 0, &state));
    return sum;
}

/* Each round allocates a grid and runs 100 Jacobi sweeps. */
static double run_relaxation(size_t round_count)
{
    double (*grid)[GRID_SIZE] = require_pointer(calloc(GRID_SIZE, sizeof *grid));
    for (size_t round = 0; round < round_count; round++) {
        double (*next)[GRID_SIZE] = require_pointer(calloc(GRID_SIZE, sizeof *next)), (*swap)[GRID_SIZE];
        for (int sweep = 0; sweep < 100; sweep++, swap = grid, grid = next, next = swap)
            for (int i = 1; i < GRID_SIZE - 1; i++)
                for (int j = 1; j < GRID_SIZE - 1; j++)
                    next[i][j] = 1 + (grid[i - 1][j] + grid[i + 1][j] + grid[i][j - 1] + grid[i][j + 1]) / 4;
        free(next);
    }
    double middle = grid[GRID_SIZE / 2][GRID_SIZE / 2];
    free(grid);
    return middle;
}

/* Returns the peak RSS in MiB of a list of `count` nodes of `size` bytes. */
static double measure_list_peak(size_t size, size_t count)
{
    void *head = NULL;
    for (size_t i = 0; i < count; i++)
        push_block(&head, require_pointer(malloc(size)));
    escape_pointer(head);
    return get_peak_rss_mebibytes();
}

/* Returns the RSS in MiB after malloc_trim(). A small block after each array stays live. */
static double measure_after_trim(size_t count)
{
    void **arrays = (void **)require_pointer(malloc(count * sizeof *arrays));
    for (size_t i = 0; i < count; i++) {
        escape_pointer(arrays[i] = memset(require_pointer(malloc(100000)), 1, 100000));
        escape_pointer(malloc(11));
    }
    release_pointer_array(arrays, count);
    malloc_trim(0);
    return get_rss_mebibytes();
}

WORKLOAD("remesh", 400, run_remeshing(count))
WORKLOAD("pairs", 10000000, (run_pairs(count), 0))
WORKLOAD("relax", 400, run_relaxation(count))
WORKLOAD("nodes-24", 3000000, measure_list_peak(24, count))
WORKLOAD("nodes-56", 3000000, measure_list_peak(56, count))
WORKLOAD("trimmed", 2000, measure_after_trim(count))
