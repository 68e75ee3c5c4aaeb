/*
 * The other functions that LLVM's CUDA plugin resolves, so that OpenMP programs start on the simulated driver.
 * Allocation and copies work. No kernel can run, and a module has no variables.
 */
#include <cuda.h>
#include <stdio.h>

#include "cuda_api.h"

static int dummy_handle; /* The handle of every module and function. */

static int get_device_name(char *name, int capacity)
{
    return snprintf(name, (size_t)capacity, "Simulated GPU") < 0 ? SIM_INVALID_VALUE : 0;
}

/* The plugin resolves the unversioned symbols of these functions. */
#undef cuEventDestroy
#undef cuDeviceGetUuid

/* clang-format off */
API(cuEventDestroy, CONTEXT, (CUevent event), sim_destroy_event(event))
API(cuDriverGetVersion, NOTHING, (int *version), STORE_RESULT(version, 12080))
API(cuDeviceGetName, DRIVER, (char *name, int capacity, CUdevice device),
    ((void)device, get_device_name(name, capacity)))
API(cuDeviceGetUuid, DRIVER, (CUuuid *uuid, CUdevice device), STORE_RESULT(uuid, (CUuuid){{(char)device}}))
API(cuDeviceTotalMem, DRIVER, (size_t *bytes, CUdevice device),
    ((void)device, STORE_RESULT(bytes, sim_options.capacity)))
API(cuDevicePrimaryCtxSetFlags, DRIVER, (CUdevice device, unsigned flags), ((void)device, (void)flags, 0))
API(cuCtxGetLimit, CONTEXT, (size_t *value, CUlimit limit), ((void)limit, STORE_RESULT(value, 1024)))
API(cuCtxSetLimit, CONTEXT, (CUlimit limit, size_t value), ((void)limit, (void)value, 0))
API(cuDeviceCanAccessPeer, DRIVER, (int *can_access, CUdevice device, CUdevice peer),
    ((void)device, (void)peer, STORE_RESULT(can_access, 0)))

API(cuModuleLoadDataEx, CONTEXT,
    (CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values),
    ((void)image, (void)count, (void)options, (void)values, STORE_RESULT(module, (CUmodule)&dummy_handle)))
API(cuModuleUnload, CONTEXT, (CUmodule module), ((void)module, 0))
API(cuModuleGetFunction, CONTEXT, (CUfunction *function, CUmodule module, const char *name),
    ((void)module, (void)name, STORE_RESULT(function, (CUfunction)&dummy_handle)))
API(cuModuleGetGlobal, CONTEXT, (CUdeviceptr *ptr, size_t *size, CUmodule module, const char *name),
    ((void)ptr, (void)size, (void)module, (void)name, SIM_INVALID_VALUE))
API(cuFuncGetAttribute, CONTEXT, (int *value, CUfunction_attribute attribute, CUfunction function),
    ((void)attribute, (void)function, STORE_RESULT(value, 1024)))

API(cuMemAllocHost, CONTEXT, (void **ptr, size_t size), sim_allocate(SIM_PINNED, size, ptr))
API(cuMemcpyHtoD, CONTEXT, (CUdeviceptr dst, const void *src, size_t size),
    sim_copy_synchronously((void *)dst, src, size))
API(cuMemcpyHtoDAsync, CONTEXT, (CUdeviceptr dst, const void *src, size_t size, CUstream stream),
    sim_copy(stream, (void *)dst, src, size))
API(cuMemcpyDtoHAsync, CONTEXT, (void *dst, CUdeviceptr src, size_t size, CUstream stream),
    sim_copy(stream, dst, (void *)src, size))
API(cuMemcpyDtoDAsync, CONTEXT, (CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream),
    sim_copy(stream, (void *)dst, (void *)src, size))
API(cuStreamQuery, CONTEXT, (CUstream stream), sim_synchronize_stream(stream))
/* clang-format on */

/* The plugin requires these symbols. An assembler label avoids a conflict with the prototype in cuda.h. */
#define UNSUPPORTED(name)                             \
    CUresult unsupported_##name(void) __asm__(#name); \
    CUresult unsupported_##name(void)                 \
    {                                                 \
        return CUDA_ERROR_NOT_SUPPORTED;              \
    }

UNSUPPORTED(cuCtxEnablePeerAccess)
UNSUPPORTED(cuEventSynchronize)
UNSUPPORTED(cuFuncGetParamInfo)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuLaunchHostFunc)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemGetInfo)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemcpyPeerAsync)
UNSUPPORTED(cuMemsetD16Async)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuMemsetD2D8Async)
UNSUPPORTED(cuMemsetD2D16Async)
UNSUPPORTED(cuMemsetD2D32Async)
UNSUPPORTED(cuMemsetD8)
UNSUPPORTED(cuMemsetD16)
UNSUPPORTED(cuMemsetD32)
UNSUPPORTED(cuOccupancyMaxPotentialBlockSize)
UNSUPPORTED(cuStreamAddCallback)
UNSUPPORTED(cuStreamWaitEvent)
