/*
 * With -DLIBRARY, a mock of a library that allocates device memory, which is built as libcufft and as libgomp.
 * Otherwise a program that calls those two, and a mock of Thrust's allocator.
 */
#include <cuda.h>

#include <cstring>

extern "C" {
int cufftPlan1d(size_t size);
int cufftExecZ2Z(size_t size);
CUdeviceptr acc_malloc(size_t size);
}

#ifdef LIBRARY
[[gnu::used]] static CUdeviceptr work_areas[16];
static size_t work_area_count;

#ifdef OPENACC
CUdeviceptr acc_malloc(size_t size)
{
    CUdeviceptr block;
    return cuMemAlloc(&block, size) == CUDA_SUCCESS ? block : 0;
}
#else
int cufftPlan1d(size_t size)
{
    return cuMemAlloc(&work_areas[work_area_count++], size) != CUDA_SUCCESS;
}

int cufftExecZ2Z(size_t size)
{
    return cuMemAlloc(&work_areas[work_area_count++], size) != CUDA_SUCCESS;
}
#endif
#else
static CUdeviceptr blocks[3];

namespace thrust
{
[[gnu::noinline]] int device_malloc(CUdeviceptr *block, size_t size)
{
    return cuMemAlloc(block, size) != CUDA_SUCCESS;
}
} // namespace thrust

[[gnu::noinline]] static int call_libraries()
{
    int failure_count = cufftPlan1d(1000); /* leak: call_libraries 1 1000 cuda:0 */
    failure_count += cufftExecZ2Z(5000);
    for (int step = 0; step < 5; step++)
        failure_count += cufftExecZ2Z(100);                         /* leak: call_libraries 4 400 cuda:0 */
    blocks[0] = acc_malloc(2000);                                   /* leak: call_libraries 1 2000 cuda:0 */
    blocks[1] = acc_malloc(3000);                                   /* leak: call_libraries 1 3000 cuda:0 */
    return failure_count + thrust::device_malloc(&blocks[2], 4000); /* leak: call_libraries 1 4000 cuda:0 */
}

[[gnu::noinline]] static void clear_stack()
{
    char frames[64 << 10];
    explicit_bzero(frames, sizeof frames);
}

int main()
{
    CUdevice device;
    CUcontext context;
    if (cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) ||
        cuCtxSetCurrent(context) || call_libraries())
        return 3;
    blocks[1] = 0;
    clear_stack();
}
#endif
