/* Creates a cuFFT plan in each step and never destroys it, which leaks the plan's work area of about 8 MiB. */
#include <cufft.h>

#include "check.h"

constexpr int POINT_COUNT = 1 << 19;

/* Returns the size of the plan's work area. */
static size_t transform_density(cufftDoubleComplex *density, bool should_destroy_plan)
{
    cufftHandle plan;
    size_t work_bytes = 0;
    CHECK(cufftPlan1d(&plan, POINT_COUNT, CUFFT_Z2Z, 1)); /* PLAN */
    CHECK(cufftGetSize(plan, &work_bytes));
    CHECK(cufftExecZ2Z(plan, density, density, CUFFT_FORWARD));
    CHECK(cudaDeviceSynchronize());
    if (should_destroy_plan)
        CHECK(cufftDestroy(plan));
    return work_bytes;
}

int main()
{
    cufftDoubleComplex *density;
    CHECK(cudaMalloc(&density, POINT_COUNT * sizeof *density));
    CHECK(cudaMemset(density, 0, POINT_COUNT * sizeof *density));
    /* The first transform loads cuFFT's kernels, which must not count as lost. */
    printf("work area bytes: %zu\n", transform_density(density, true));
    const long long initial_free_bytes = get_free_bytes();
    for (int step = 0; step < STEP_COUNT; step++) {
        transform_density(density, false);
        end_step();
    }
    printf("device bytes lost: %lld\n", initial_free_bytes - get_free_bytes());
    CHECK(cudaFree(density));
}
