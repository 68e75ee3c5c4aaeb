/*
 * Usage: case-fill-device [stop]
 *
 * Leaks 1/300 of the device's memory in each step, through the driver API, until an allocation fails. With "stop", it
 * exits successfully after 100 steps. Each step calls fflush once, for `stowage run --step-on fflush`.
 */
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **)
{
    CUdevice device;
    CUcontext context;
    CUdeviceptr field;
    size_t free_bytes, total_bytes;
    if (cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) ||
        cuCtxSetCurrent(context) || cuMemGetInfo(&free_bytes, &total_bytes))
        return 3;
    for (int step = 0; argc == 1 || step < 100; step++) {
        if (cuMemAlloc(&field, total_bytes / 300)) /* LEAK */
            return 1;
        fflush(stdout);
        usleep(2000);
    }
    return 0;
}
