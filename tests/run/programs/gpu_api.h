/* Common names for CUDA's driver API and, with -DHIP, for HIP. GPU(Name) is for functions that differ only in prefix.
 */
#ifndef STOWAGE_TESTS_GPU_API_H
#define STOWAGE_TESTS_GPU_API_H

#include <stdio.h>
#include <stdlib.h>

/* Exits unless `call` yields 0. */
#define CHECK(call) ((call) ? (fprintf(stderr, "line %d: %s failed\n", __LINE__, #call), exit(3)) : (void)0)

#ifdef HIP
#include <hip/hip_runtime_api.h>

#define GPU(name) hip##name
#define gpu_allocate hipMalloc
#define gpu_allocate_async hipMallocAsync
#define gpu_allocate_from_pool hipMallocFromPoolAsync
#define gpu_allocate_pitched hipMallocPitch
#define gpu_free hipFree
#define gpu_free_async hipFreeAsync
#define gpu_free_host hipHostFree
#define gpu_create_stream hipStreamCreateWithFlags
#define get_last_error hipGetLastError
#define get_device(ordinal) (ordinal)
#define select_device(ordinal) CHECK(hipSetDevice(ordinal))

typedef hipDeviceptr_t gpu_pointer;
typedef hipStream_t gpu_stream;
typedef hipStreamCaptureMode gpu_capture_mode;
typedef hipMemPool_t gpu_pool;
typedef hipMemGenericAllocationHandle_t gpu_memory;
typedef hipMemAllocationProp gpu_memory_properties;
typedef hipArray_t gpu_array;
typedef hipMipmappedArray_t gpu_mipmap;
typedef HIP_ARRAY_DESCRIPTOR gpu_shape;
typedef HIP_ARRAY3D_DESCRIPTOR gpu_3d_shape;
typedef hipGraphExec_t gpu_executable;
#else
#include <cuda.h>

#define GPU(name) cu##name
#define gpu_allocate cuMemAlloc
#define gpu_allocate_async cuMemAllocAsync
#define gpu_allocate_from_pool cuMemAllocFromPoolAsync
#define gpu_allocate_pitched(ptr, pitch, width, height) cuMemAllocPitch(ptr, pitch, width, height, 4)
#define gpu_free cuMemFree
#define gpu_free_async cuMemFreeAsync
#define gpu_free_host cuMemFreeHost
#define gpu_create_stream cuStreamCreate
#define get_last_error() 0

typedef CUdeviceptr gpu_pointer;
typedef CUstream gpu_stream;
typedef CUstreamCaptureMode gpu_capture_mode;
typedef CUmemoryPool gpu_pool;
typedef CUmemGenericAllocationHandle gpu_memory;
typedef CUmemAllocationProp gpu_memory_properties;
typedef CUarray gpu_array;
typedef CUmipmappedArray gpu_mipmap;
typedef CUDA_ARRAY_DESCRIPTOR gpu_shape;
typedef CUDA_ARRAY3D_DESCRIPTOR gpu_3d_shape;
typedef CUgraphExec gpu_executable;

static inline CUdevice get_device(int ordinal)
{
    CUdevice device;
    CHECK(cuInit(0) || cuDeviceGet(&device, ordinal));
    return device;
}

static inline void select_device(int ordinal)
{
    CUcontext context;
    CHECK(cuDevicePrimaryCtxRetain(&context, get_device(ordinal)) || cuCtxSetCurrent(context));
}
#endif

#endif
