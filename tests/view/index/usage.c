/* Compile-only test, as C, C++, CUDA, HIP and OpenMP offload code. Each REJECTED_ case must fail to compile. */
#include <stowage/header.h>
#include <stowage/scratch.h>

struct cell {
    double density, energy;
};

STOW_INLINE double use_indexing(stow_view v, signed char a, unsigned char b, short c, unsigned short d, int e,
                                unsigned f, long long g, size_t h)
{
    const stow_view derived = STOW_SLICE(STOW_SUBVIEW(STOW_REBASE(v, f, h), b, h, f, a), f, h);
    const struct cell *cell = &STOW_AT(const struct cell, v, h, f);

    STOW_AT(double, v, a, b, c, d, e, f, g, h) += STOW_AT(float[2], derived, STOW_AT(int, v, e))[1] > 0 ? 1.0 : 2.0;
#if defined(REJECTED_FLOAT)
    STOW_AT(double, v, 1.5) = 0;
#elif defined(REJECTED_POINTER)
    STOW_AT(double, v, cell) = 0;
#elif defined(REJECTED_RANK)
    STOW_AT(double, v, 0, 0, 0, 0, 0, 0, 0, 0, 0) = 0;
#endif
    return cell->density + STOW_AT(double, STOW_SLICE(v, 0, 1), stow_view_extent(v, 0));
}

STOW_INLINE double use_scratch(stow_scratch scratch, const double *block)
{
    const stow_header *header = stow_header_of(block);
    const stow_view lanes = STOW_CARVE(double, &scratch, header->label, stow_team_size(), 2);

    STOW_AT(double, lanes, stow_team_thread(), 0) = stow_warp_size();
    stow_team_barrier();
    return stow_scratch_used(scratch) < header->size ? STOW_AT(double, lanes, 0, 0) : 0;
}

STOW_INLINE double use_loops(stow_view a, stow_view b, size_t n)
{
    double sum = 0;

    STOW_FOR((i, 1, n), STOW_HALO(double, a, 1), STOW_SPAN(int, b),
             { sum += STOW_AT(double, a, i - 1) + STOW_AT(int, b, stow_view_extent(a, 0)); });
#if !defined(STOW_ON_GPU_) /* GPU compilation of this loop is slow and adds no coverage. */
    STOW_FOR((i, 0, n), STOW_REACH(double, a, i, STOW_ANY), {
        STOW_FOR_COLUMN_MAJOR((k, 0, stow_view_rank(a)), STOW_REACH(double, a, (0, 1), (k, -1, 0)),
                              { sum += stow_view_rank(STOW_SLICE(STOW_WHOLE(a), 0, k)); });
    });
#endif
#if defined(REJECTED_TRIANGLE)
    const int i = 0;
    STOW_FOR((i, 0, n), (j, 0, i), { sum++; });
#elif defined(REJECTED_VARIABLE_HALO)
    STOW_FOR((i, 0, n), STOW_HALO(double, a, n), { sum++; });
#elif defined(REJECTED_CHANGED_INDEX)
    STOW_FOR((i, 0, n), STOW_USE(double, a), { i++; });
#endif
    return sum;
}

#if defined(__CUDACC__) || defined(__HIPCC__)
__global__ void run_grid_kernel(stow_view a, stow_view b)
{
    STOW_FOR(STOW_GRID, (i, 0, 9), (j, 0, 9), STOW_USE(double, a), { STOW_AT(double, a, i, j) = stow_view_rank(b); });
}

__global__ void run_indexing_kernel(stow_view v, double *result)
{
    *result = use_indexing(v, 1, 2, 3, 4, 5, threadIdx.x, 7, 8);
}

__global__ void run_team_kernel(stow_scratch plan, double *result)
{
    *result = use_scratch(stow_scratch_dynamic(plan), result);
}
#endif

double use_views_on_host(const double *u, size_t nx, unsigned ny, short nz);

double use_views_on_host(const double *u, size_t nx, unsigned ny, short nz)
{
    const stow_view v = nz ? STOW_VIEW(double, u, nx, ny, nz) : STOW_VIEW_COLUMN_MAJOR(double, u, nx);
    const stow_scratch plan = stow_scratch_plan(stow_host());
    double result = 0;

#ifdef _OPENMP
#pragma omp target map(from : result)
#endif
    {
        double memory[64];

        result = use_indexing(v, 1, 2, nz, 4, 5, ny, 7, nx) + use_loops(v, v, nx) +
                 use_scratch(stow_scratch_in(plan, memory, sizeof memory), u);
    }
#ifdef _OPENMP
    STOW_FOR(STOW_PRAGMA(omp target teams distribute parallel for reduction(+ : result)), (i, 0, nx),
             STOW_USE(double, v), {
        result += STOW_AT(double, v, i); });
#endif
    return result;
}
