/* The kernels' inputs. All but the large matrix and the weights fit in cache, where bounds checks cost the most. */
#include <stdio.h>
#include <stowage/stowage.h>

#include "../benchmark.h"
#include "kernels.h"

constexpr int SQUARE_EDGE = 128;
constexpr int CUBE_EDGE = 32;
constexpr int MATRIX_EDGE = 12;
constexpr int LARGE_MATRIX_EDGE = 80;

static void *allocate_zeros(const char *label, int64_t count, size_t size)
{
    void *data = require_pointer(stow_calloc(stow_host(), label, (size_t)count, size));
    stow_keep(data);
    return data;
}

static double *allocate_ones(const char *label, int64_t count)
{
    double *data = allocate_zeros(label, count, sizeof *data);
    for (int64_t i = 0; i < count; i++)
        data[i] = 1;
    return data;
}

static struct problem create_square_problem(void)
{
    const int64_t n = SQUARE_EDGE;
    return (struct problem){.n = n,
                            .out = STOW_VIEW(double, allocate_ones("out", n * n), n, n),
                            .in = STOW_VIEW(double, allocate_ones("in", n * n), n, n)};
}

static struct problem create_cube_problem(void)
{
    const int64_t n = CUBE_EDGE;
    return (struct problem){.n = n,
                            .out = STOW_VIEW(double, allocate_ones("out", n * n * n), n, n, n),
                            .in = STOW_VIEW(double, allocate_ones("in", n * n * n), n, n, n)};
}

/* A cube with 27 weights at each point. */
static struct problem create_weighted_problem(void)
{
    struct problem problem = create_cube_problem();
    const int64_t n = problem.n;
    problem.values = STOW_VIEW(double, allocate_ones("weights", 27 * n * n * n), 27, n, n, n);
    return problem;
}

/* The matrix of a 27-point stencil on a cube, as from trilinear finite elements. */
static struct problem create_matrix_problem(int edge)
{
    const int64_t n = (int64_t)edge * edge * edge;
    int *starts = allocate_zeros("starts", n + 1, sizeof *starts);
    int *columns = allocate_zeros("columns", 27 * n, sizeof *columns);
    int count = 0;
    for (int row = 0; row < n; row++) {
        for (int neighbour = 0; neighbour < 27; neighbour++) {
            const int i = row / edge / edge + neighbour / 9 - 1;
            const int j = row / edge % edge + neighbour / 3 % 3 - 1, k = row % edge + neighbour % 3 - 1;
            if (i >= 0 && i < edge && j >= 0 && j < edge && k >= 0 && k < edge)
                columns[count++] = (i * edge + j) * edge + k;
        }
        starts[row + 1] = count;
    }
    return (struct problem){.n = n,
                            .out = STOW_VIEW(double, allocate_ones("out", n), n),
                            .in = STOW_VIEW(double, allocate_ones("in", n), n),
                            .starts = STOW_VIEW(int, starts, n + 1),
                            .columns = STOW_VIEW(int, columns, count),
                            .values = STOW_VIEW(double, allocate_ones("values", count), count)};
}

static struct problem create_sparse_problem(void)
{
    return create_matrix_problem(MATRIX_EDGE);
}

/* Returns the minimum time of a sweep, which other processes disturbed least. */
static double time_sweeps(kernel *sweep, struct problem problem, size_t count)
{
    double min_time = 0;
    for (size_t i = 0; i < count; i++) {
        const double start = get_wall_nanoseconds();
        sweep(&problem);
        const double time = get_wall_nanoseconds() - start;
        min_time = i == 0 || time < min_time ? time : min_time;
    }
    return min_time;
}

/* Callgrind dumps its counts on entry to each of these two functions. */
[[gnu::noinline, gnu::used]] static void begin_count(const char *name)
{
    escape_pointer(name);
}

[[gnu::noinline, gnu::used]] static void end_count(const char *name)
{
    puts(name);
}

static void count_sweep(const char *name, kernel *sweep, struct problem problem)
{
    sweep(&problem);
    begin_count(name);
    sweep(&problem);
    end_count(name);
}

#define COUNT_KERNEL(problem, name) count_sweep(#name, run_##name, create_##problem##_problem());
#define KERNEL_WORKLOAD(problem, name) \
    WORKLOAD(#name, 1000, time_sweeps(run_##name, create_##problem##_problem(), count))
#define LARGE_WORKLOAD(problem, name) \
    WORKLOAD("large_" #name, 6, time_sweeps(run_##name, create_matrix_problem(LARGE_MATRIX_EDGE), count))

static double count_each_kernel(size_t count)
{
    ALL_KERNELS(COUNT_KERNEL)
    return (double)count;
}

WORKLOAD("each_once", 1, count_each_kernel(count))
ALL_KERNELS(KERNEL_WORKLOAD)
SPARSE_KERNELS(LARGE_WORKLOAD)
