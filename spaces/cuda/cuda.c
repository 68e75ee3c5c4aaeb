/*
 * Binds the CUDA driver API. The drivers of CUDA 12.0 and 13 both export every symbol here, so a module built with
 * either toolkit runs on both. Each device is used through its primary context, as cudart does.
 */
#include <cuda.h>

#include "spaces/gpu/gpu.h"

/*
 * CUDA 13's header maps these names to later versions, which drivers before 12.3 lack. Every driver exports the
 * original versions, with the types below.
 */
#undef cuStreamGetCaptureInfo
#undef cuMemAdvise
#undef cuMemPrefetchAsync
typedef CUresult advise_function(CUdeviceptr, size_t, CUmem_advise, CUdevice);
typedef CUresult prefetch_function(CUdeviceptr, size_t, CUdevice, CUstream);
typedef CUresult capture_function(CUstream, CUstreamCaptureStatus *, cuuint64_t *);

/* clang-format off */
#define FUNCTIONS(X) \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxGetId) X(cuCtxPopCurrent) X(cuCtxPushCurrent) \
    X(cuCtxSynchronize) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetCount) \
    X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRetain) \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventQuery) X(cuEventRecord) X(cuGetErrorName) \
    X(cuGetErrorString) X(cuInit) X(cuMemAdvise) X(cuMemAlloc) X(cuMemAllocManaged) X(cuMemFree) \
    X(cuMemFreeHost) X(cuMemHostAlloc) X(cuMemHostRegister) X(cuMemHostUnregister) \
    X(cuMemPrefetchAsync) X(cuMemcpyAsync) X(cuMemsetD8Async) X(cuPointerGetAttributes) \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamGetCaptureInfo) X(cuStreamSynchronize) \
    X(cuThreadExchangeStreamCaptureMode) X(cuMemGetInfo)
/* clang-format on */

GPU_DEFINE_LIBRARY(FUNCTIONS, GPU_NO_FUNCTIONS, "libcuda.so.1");

const char driver_name[] = "CUDA";
const int driver_relaxed_capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;

/* Avoids GPU_FUNCTION, which would receive `function` after cuda.h has expanded it to a versioned name. */
#define CALL(function, ...) (int)((typeof(function) *)GPU_ADDRESS(INDEX_##function))(__VA_ARGS__)

/* The toolkit's stub library fails every call, including cuGetErrorName, so its error has fixed strings here. */
const char *driver_get_error_name(int result)
{
    const char *name = NULL;
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return "CUDA_ERROR_STUB_LIBRARY";
    return CALL(cuGetErrorName, (CUresult)result, &name) == 0 ? name : NULL;
}

const char *driver_get_error_string(int result)
{
    const char *description = NULL;
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return "libcuda.so.1 is the toolkit's stub; remove its directory from the library path";
    return CALL(cuGetErrorString, (CUresult)result, &description) == 0 ? description : NULL;
}

enum gpu_error_kind driver_classify_error(int result)
{
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return GPU_ERROR_OUT_OF_MEMORY;
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return GPU_ERROR_CAPTURING;
    case CUDA_ERROR_DEINITIALIZED:
        return GPU_ERROR_DEINITIALIZED;
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case 226: /* CUDA_ERROR_CONTAINED, which CUDA 12.0 does not name */
    case 721: /* CUDA_ERROR_TENSOR_MEMORY_LEAK, likewise */
        return GPU_ERROR_STICKY;
    default:
        return GPU_ERROR_OTHER;
    }
}

/* cuPointerGetAttributes succeeds on unregistered memory. cuPointerGetAttribute fails, which attached tools report. */
int driver_identify_pointer(const void *ptr, stow_memory_type *type, int *device)
{
    unsigned memory_type = 0, is_managed = 0;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&memory_type, &is_managed, device};
    *device = 0;
    int result = CALL(cuPointerGetAttributes, 3, attributes, values, (CUdeviceptr)ptr);
    if (result != 0 || memory_type == 0)
        return result;
    *type = memory_type == CU_MEMORYTYPE_HOST ? STOW_MEMORY_PINNED : STOW_MEMORY_DEVICE;
    if (is_managed)
        *type = STOW_MEMORY_MANAGED;
    if (*device < 0)
        *device = 0;
    return 0;
}

int driver_initialize(int *device_count)
{
    int result = CALL(cuInit, 0);
    return result ? result : CALL(cuDeviceGetCount, device_count);
}

int driver_get_current_context(void **context)
{
    CUcontext current = NULL;
    int result = CALL(cuCtxGetCurrent, &current);
    *context = current;
    return result;
}

/* As in cudart, a thread with no context is on device 0. A CUdevice is a handle, not an ordinal. */
int driver_get_current_device(int *device)
{
    void *context;
    CUdevice current_handle, handle;
    *device = 0;
    int result = driver_get_current_context(&context);
    if (result != 0 || !context)
        return result;
    result = CALL(cuCtxGetDevice, &current_handle);
    while (result == 0 && (result = CALL(cuDeviceGet, &handle, *device)) == 0 && handle != current_handle)
        ++*device;
    return result;
}

int driver_get_capabilities(int device, struct gpu_capabilities *capabilities)
{
    CUdevice handle;
    int has_managed_memory = 0, has_concurrent_access = 0, result = CALL(cuDeviceGet, &handle, device);
    if (result == 0)
        result = CALL(cuDeviceGetAttribute, &has_managed_memory, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, handle);
    if (result == 0)
        result =
            CALL(cuDeviceGetAttribute, &has_concurrent_access, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, handle);
    *capabilities =
        (struct gpu_capabilities){.has_managed_memory = has_managed_memory, .has_memory_hints = has_concurrent_access};
    return result;
}

bool driver_is_device_active(int device)
{
    CUdevice handle;
    unsigned flags;
    int active = 0;
    return CALL(cuDeviceGet, &handle, device) == 0 && CALL(cuDevicePrimaryCtxGetState, handle, &flags, &active) == 0 &&
           active;
}

int driver_retain_context(int device, void **context)
{
    CUdevice handle;
    CUcontext primary = NULL;
    int result = CALL(cuDeviceGet, &handle, device);
    if (result == 0)
        result = CALL(cuDevicePrimaryCtxRetain, &primary, handle);
    *context = primary;
    return result;
}

void driver_release_context(int device)
{
    CUdevice handle;
    if (CALL(cuDeviceGet, &handle, device) == 0)
        (void)CALL(cuDevicePrimaryCtxRelease, handle);
}

int driver_push_context(void *context)
{
    return CALL(cuCtxPushCurrent, context);
}

void driver_pop_context(void *)
{
    CUcontext popped;
    (void)CALL(cuCtxPopCurrent, &popped);
}

int driver_exchange_capture_mode(int *mode)
{
    CUstreamCaptureMode value = (CUstreamCaptureMode)*mode;
    int result = CALL(cuThreadExchangeStreamCaptureMode, &value);
    *mode = (int)value;
    return result;
}

int driver_get_context_id(uint64_t *id)
{
    unsigned long long value = 0;
    int result = CALL(cuCtxGetId, NULL, &value);
    *id = value;
    return result;
}

int driver_allocate(stow_memory_type type, size_t size, void **ptr)
{
    CUdeviceptr address = 0;
    if (type == STOW_MEMORY_PINNED)
        return CALL(cuMemHostAlloc, ptr, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    int result = type == STOW_MEMORY_MANAGED ? CALL(cuMemAllocManaged, &address, size, CU_MEM_ATTACH_GLOBAL)
                                             : CALL(cuMemAlloc, &address, size);
    *ptr = (void *)address;
    return result;
}

int driver_deallocate(stow_memory_type type, void *ptr)
{
    return type == STOW_MEMORY_PINNED ? CALL(cuMemFreeHost, ptr) : CALL(cuMemFree, (CUdeviceptr)ptr);
}

int driver_get_memory_info(size_t *free_bytes, size_t *total_bytes)
{
    return CALL(cuMemGetInfo, free_bytes, total_bytes);
}

int driver_pin_memory(void *ptr, size_t size)
{
    return CALL(cuMemHostRegister, ptr, size, CU_MEMHOSTREGISTER_PORTABLE);
}

int driver_unpin_memory(void *ptr)
{
    return CALL(cuMemHostUnregister, ptr);
}

int driver_synchronize_context(void)
{
    return CALL(cuCtxSynchronize, );
}

int driver_create_stream(bool is_blocking, void **stream)
{
    CUstream created = NULL;
    int result = CALL(cuStreamCreate, &created, is_blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
    *stream = created;
    return result;
}

int driver_destroy_stream(void *stream)
{
    return CALL(cuStreamDestroy, stream);
}

int driver_synchronize_stream(void *stream)
{
    return CALL(cuStreamSynchronize, stream);
}

int driver_get_capture_info(void *stream, bool *is_capturing, uint64_t *id)
{
    capture_function *function = (capture_function *)GPU_ADDRESS(INDEX_cuStreamGetCaptureInfo);
    CUstreamCaptureStatus status;
    int result = (int)function(stream, &status, id);
    *is_capturing = result == 0 && status != CU_STREAM_CAPTURE_STATUS_NONE;
    return result;
}

int driver_copy_async(void *stream, void *dst, const void *src, size_t size)
{
    return CALL(cuMemcpyAsync, (CUdeviceptr)dst, (CUdeviceptr)src, size, stream);
}

int driver_fill_async(void *stream, void *dst, int byte, size_t size)
{
    return CALL(cuMemsetD8Async, (CUdeviceptr)dst, (unsigned char)byte, size, stream);
}

static int get_location_handle(int location, CUdevice *handle)
{
    *handle = CU_DEVICE_CPU;
    return location == GPU_HOST_LOCATION ? 0 : CALL(cuDeviceGet, handle, location);
}

int driver_prefetch_async(void *stream, const void *ptr, size_t size, int location)
{
    prefetch_function *function = (prefetch_function *)GPU_ADDRESS(INDEX_cuMemPrefetchAsync);
    CUdevice handle;
    int result = get_location_handle(location, &handle);
    return result ? result : (int)function((CUdeviceptr)ptr, size, handle, stream);
}

int driver_advise_memory(const void *ptr, size_t size, stow_advice advice, int location)
{
    static const int codes[] = {
        [STOW_ADVISE_READ_MOSTLY] = CU_MEM_ADVISE_SET_READ_MOSTLY,
        [STOW_ADVISE_NOT_READ_MOSTLY] = CU_MEM_ADVISE_UNSET_READ_MOSTLY,
        [STOW_ADVISE_PREFER] = CU_MEM_ADVISE_SET_PREFERRED_LOCATION,
        [STOW_ADVISE_NO_PREFERENCE] = CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION,
        [STOW_ADVISE_ACCESSED_BY] = CU_MEM_ADVISE_SET_ACCESSED_BY,
        [STOW_ADVISE_NOT_ACCESSED_BY] = CU_MEM_ADVISE_UNSET_ACCESSED_BY,
    };
    advise_function *function = (advise_function *)GPU_ADDRESS(INDEX_cuMemAdvise);
    CUdevice handle;
    int result = get_location_handle(location, &handle);
    return result ? result : (int)function((CUdeviceptr)ptr, size, (CUmem_advise)codes[advice], handle);
}

int driver_create_event(void **event)
{
    CUevent created = NULL;
    int result = CALL(cuEventCreate, &created, CU_EVENT_DISABLE_TIMING);
    *event = created;
    return result;
}

int driver_record_event(void *event, void *stream)
{
    return CALL(cuEventRecord, event, stream);
}

int driver_query_event(void *event)
{
    return CALL(cuEventQuery, event);
}

int driver_destroy_event(void *event)
{
    return CALL(cuEventDestroy, event);
}

#ifndef HAVE_NVTX
const struct gpu_tool *driver_get_tool(void)
{
    return NULL;
}
#endif
