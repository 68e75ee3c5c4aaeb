/* The kernels are compiled separately from their inputs, so that the compiler does not know the extents. */
#ifndef STOWAGE_BENCH_KERNELS_H
#define STOWAGE_BENCH_KERNELS_H

#include <stowage/view.h>

struct problem {
    int64_t n; /* The edge length of a grid, or the row count of a matrix. */
    stow_view out, in;
    stow_view starts, columns, values; /* A CSR matrix. `values` also holds a stencil's weights. */
};

typedef void kernel(const struct problem *problem);

/* X(problem, name): the kernel run_NAME takes the result of create_PROBLEM_problem(). */
#define SPARSE_KERNELS(X)    \
    X(sparse, sparse_raw)    \
    X(sparse, rows_loop)     \
    X(sparse, rows_stopping) \
    X(sparse, sparse_loop)   \
    X(sparse, sparse_stopping)
#define ALL_KERNELS(X)             \
    X(square, square_raw)          \
    X(square, square_loop)         \
    X(square, square_plain)        \
    X(square, square_unchecked)    \
    X(square, square_threads_raw)  \
    X(square, square_threads_loop) \
    X(cube, cube_raw)              \
    X(cube, cube_loop)             \
    X(cube, cube_threads_raw)      \
    X(cube, cube_threads_loop)     \
    X(weighted, wide_raw)          \
    X(weighted, wide_loop)         \
    SPARSE_KERNELS(X)

#define DECLARE_KERNEL(problem, name) kernel run_##name;
ALL_KERNELS(DECLARE_KERNEL)

#endif
