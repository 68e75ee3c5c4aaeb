/* The kernels in CUDA, for device, managed and pinned memory. */
#define KERNEL static __global__
#define FOR_EACH_POINT(...) STOW_FOR(STOW_GRID, __VA_ARGS__)
#include "stencils.h"

#include <stdio.h>
#include <stdlib.h>

static const dim3 block(32, 8);

static void check_cuda(cudaError_t error)
{
    if (error != cudaSuccess) {
        (void)fprintf(stderr, "stowage-heat: stopping: %s\n", cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

template <void (*function)(task, int)> static void launch_kernel(task task, int device)
{
    const unsigned edge = static_cast<unsigned>(stow_view_extent(task.out, 0));
    const dim3 grid(edge / block.x + 1, edge / block.y + 1);

    check_cuda(cudaSetDevice(device));
    /* A GPU cannot look up a block, so the host verifies that neither view's block was released. */
    task.out = stow_view_verified(task.out);
    task.in = stow_view_verified(task.in);
    function<<<grid, block, 0, static_cast<cudaStream_t>(task.stream)>>>(task, device);
    check_cuda(cudaGetLastError());
}

/* The driver may be new enough for Stowage but too old for this toolkit's runtime. */
static bool is_available(int device)
{
    cudaFuncAttributes attributes;

    return cudaSetDevice(device) == cudaSuccess && cudaFuncGetAttributes(&attributes, diffuse_heat) == cudaSuccess;
}

const struct kernels cuda_kernels = {"CUDA kernels",
                                     "cuda",
                                     {launch_kernel<diffuse_heat>, launch_kernel<interpolate_field>,
                                      launch_kernel<write_past_block>, launch_kernel<write_past_row>},
                                     is_available,
                                     true};
