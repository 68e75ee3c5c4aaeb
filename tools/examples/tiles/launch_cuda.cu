#include "tiles.h"

static __global__ void each_tile(job job)
{
    do_tile(&job, stow_scratch_dynamic(job.plan), static_cast<int>(blockIdx.x));
}

const char *launch_cuda(job job, int device)
{
    cudaError_t error = cudaSetDevice(device);

    if (error == cudaSuccess) {
        each_tile<<<job.tiles, dim3(TILE, TILE), job.scratch_bytes>>>(job);
        error = cudaGetLastError();
    }
    if (error == cudaSuccess) {
        error = cudaDeviceSynchronize();
    }
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
