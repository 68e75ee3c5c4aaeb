/* Adds cuGetProcAddress, which mock_cudart.c needs, to the simulated driver. */
#include <cuda.h>
#include <string.h>

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    (void)version, (void)flags, (void)status;
    *function = strcmp(name, "cuMemAlloc") == 0 ? (void *)cuMemAlloc : (void *)cuMemFree;
    if (strcmp(name, "cuMemFreeHost") == 0)
        *function = (void *)cuMemFreeHost;
    return CUDA_SUCCESS;
}
