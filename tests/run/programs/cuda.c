/* Leaks CUDA memory. See leaks.c for the format of the "leak:" comments. */
#include <cuda.h>
#include <stdio.h>

int cudaMalloc(void **result, size_t size);
int cudaFree(void *ptr);
int cudaFreeHost(void *ptr);

int main(void)
{
    CUcontext context;
    CUdeviceptr address;
    void *ptr;
    CUdevice device;
    int failures =
        cuInit(0) || cuDeviceGet(&device, 1) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context);
    failures += cuMemAlloc(&address, 1000) != 0;           /* leak: main 1 1000 cuda:1 */
    failures += cuMemAllocManaged(&address, 2000, 1) != 0; /* leak: main 1 2000 cuda-managed:1 */
    failures += cuMemHostAlloc(&ptr, 3000, 1) != 0;        /* leak: main 1 3000 cuda-pinned:1 */
    failures += cudaMalloc(&ptr, 4000) != 0;               /* leak: main 1 4000 cuda:1 */
    failures += cuMemAlloc(&address, 50000) || cuMemFree(address);
    failures += cuMemHostAlloc(&ptr, 100, 1) || cuMemFreeHost(ptr);
    failures += cuMemHostAlloc(&ptr, 200, 1) || cudaFreeHost(ptr);
    failures += cudaMalloc(&ptr, 60000) || cudaFree(ptr);
    printf("%d %d\n", failures, cuMemAlloc(&address, (size_t)1 << 50));
}
