/*
 * The simulated driver as libcuda.so.1. It is compiled against the real cuda.h, which gives each
 * function its type and the version of its symbol. The real cudart does not run on it.
 */
#include <cuda.h>

#include "cuda_api.h"

/* A CUdevice is not its ordinal here, since the API does not guarantee that. */
enum {
    FIRST_HANDLE = 40
};

static const struct error {
    CUresult code;
    int engine;
    const char *name, *description;
} errors[] = {
#define ERROR(name, engine, description) {CUDA_ERROR_##name, engine, "CUDA_ERROR_" #name, description}
    {CUDA_SUCCESS, 0, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, SIM_INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, SIM_OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, SIM_NOT_INITIALIZED, "initialization error"),
    ERROR(DEINITIALIZED, SIM_DEINITIALIZED, "driver shutting down"),
    ERROR(NO_DEVICE, SIM_NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, SIM_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_CONTEXT, SIM_NO_CONTEXT, "invalid device context"),
    ERROR(CONTEXT_IS_DESTROYED, SIM_CONTEXT_DESTROYED, "context is destroyed"),
    ERROR(INVALID_HANDLE, SIM_INVALID_HANDLE, "invalid resource handle"),
    ERROR(NOT_READY, SIM_NOT_READY, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, SIM_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED, SIM_ALREADY_REGISTERED, "already mapped"),
    ERROR(HOST_MEMORY_NOT_REGISTERED, SIM_NOT_REGISTERED, "not a registered region"),
    ERROR(NOT_SUPPORTED, SIM_NOT_SUPPORTED, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, SIM_CAPTURE_UNSUPPORTED, "not permitted while capturing"),
    ERROR(STREAM_CAPTURE_INVALIDATED, SIM_CAPTURE_INVALIDATED, "the capture has failed"),
    ERROR(STREAM_CAPTURE_IMPLICIT, SIM_CAPTURE_IMPLICIT, "it would depend on a capturing stream"),
    ERROR(CAPTURED_EVENT, SIM_CAPTURED_EVENT, "the event was recorded in a capture"),
    ERROR(ASSERT, 0, "device-side assert triggered"),
    ERROR(LAUNCH_FAILED, 0, "unspecified launch failure"),
    ERROR(ECC_UNCORRECTABLE, 0, "uncorrectable ECC error encountered"),
    ERROR(UNKNOWN, 0, "unknown error"),
};

static const struct error *find_error(int result)
{
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (result == (result < 0 ? errors[i].engine : (int)errors[i].code))
            return &errors[i];
    return NULL;
}

CUresult sim_to_cuda_result(int result)
{
    return result < 0 ? find_error(result)->code : (CUresult)result;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
    *name = find_error((int)code) ? find_error((int)code)->name : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **description)
{
    *description = find_error((int)code) ? find_error((int)code)->description : NULL;
    return *description ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static int get_ordinal(CUdevice handle)
{
    return handle - FIRST_HANDLE;
}

static int get_location(CUdevice handle)
{
    return handle == CU_DEVICE_CPU ? SIM_HOST : get_ordinal(handle);
}

static CUcontext get_context(int device)
{
    return device == SIM_NO_LOCATION ? NULL : (CUcontext)&sim_devices[device];
}

static int get_context_device(CUcontext context)
{
    return context ? (int)((struct sim_device *)context - sim_devices) : SIM_NO_LOCATION;
}

static int get_attribute(int *value, CUdevice_attribute attribute, int device)
{
    if (sim_check_device(device))
        return SIM_INVALID_DEVICE;
    if (attribute == CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)
        return STORE_RESULT(value, !sim_options.lacks_managed);
    if (attribute == CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
        return STORE_RESULT(value, !sim_options.lacks_managed && !sim_options.lacks_hints);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return STORE_RESULT(value, 8);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return STORE_RESULT(value, 0);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return STORE_RESULT(value, 48 << 10);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return STORE_RESULT(value, 32);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return STORE_RESULT(value, 1024);
    default:
        return SIM_INVALID_VALUE;
    }
}

static int pop_context(CUcontext *context)
{
    int device, result = sim_pop_context(&device);
    return result || !context ? result : STORE_RESULT(context, get_context(device));
}

static int allocate_address(enum sim_memory_type type, CUdeviceptr *address, size_t size)
{
    void *ptr;
    int result = sim_allocate(type, size, &ptr);
    return result ? result : STORE_RESULT(address, (CUdeviceptr)ptr);
}

static int get_pointer_attribute(struct sim_allocation_info memory, CUpointer_attribute attribute, void *out)
{
    static const unsigned types[] = {[SIM_DEVICE] = CU_MEMORYTYPE_DEVICE,
                                     [SIM_MANAGED] = CU_MEMORYTYPE_DEVICE,
                                     [SIM_PINNED] = CU_MEMORYTYPE_HOST,
                                     [SIM_REGISTERED] = CU_MEMORYTYPE_HOST};
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        return STORE_RESULT((unsigned *)out, types[memory.type]);
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        return STORE_RESULT((CUcontext *)out, get_context(memory.device));
    if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED)
        return STORE_RESULT((unsigned *)out, memory.type == SIM_MANAGED);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        return STORE_RESULT((int *)out, memory.device);
    return SIM_INVALID_VALUE;
}

static int get_pointer_attributes(unsigned count, const CUpointer_attribute *attributes, void **data, const void *ptr)
{
    int current = sim_get_current_device();
    int result = current == SIM_NO_LOCATION ? 0 : sim_devices[current].sticky_error;
    for (unsigned i = 0; result == 0 && i < count; i++)
        result = attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
                     ? STORE_RESULT((void **)data[i], sim_get_reservation_start(ptr))
                     : get_pointer_attribute(sim_get_allocation_info(ptr), attributes[i], data[i]);
    return result;
}

static int get_capture_info(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id)
{
    int result = sim_get_capture_id(stream, id);
    return result ? result
                  : STORE_RESULT(status, *id ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

static int get_capture_graph(CUstream stream, CUstreamCaptureStatus *status, CUgraph *graph)
{
    int result = sim_get_capture_graph(stream, (void **)graph);
    return result ? result
                  : STORE_RESULT(status, *graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

/* CUDA 13's header does not declare this version, which the driver still exports. */
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *dependency_count);

/* CUDA 13's header maps these three names to later versions. */
#undef cuStreamGetCaptureInfo
#undef cuMemAdvise
#undef cuMemPrefetchAsync

/* clang-format off */
API(cuInit, NOTHING, (unsigned flags), flags ? SIM_INVALID_VALUE : sim_initialize())
API(cuDeviceGetCount, DRIVER, (int *count), STORE_RESULT(count, sim_options.device_count))
API(cuDeviceGet, DRIVER, (CUdevice *handle, int device),
    sim_check_device(device) ? SIM_INVALID_DEVICE : STORE_RESULT(handle, FIRST_HANDLE + device))
API(cuDeviceGetAttribute, DRIVER, (int *value, CUdevice_attribute attribute, CUdevice handle),
    get_attribute(value, attribute, get_ordinal(handle)))

API(cuDevicePrimaryCtxRetain, DRIVER, (CUcontext *context, CUdevice handle),
    sim_retain_context(get_ordinal(handle)) ? SIM_INVALID_DEVICE
        : STORE_RESULT(context, get_context(get_ordinal(handle))))
API(cuDevicePrimaryCtxRelease, DRIVER, (CUdevice handle), sim_release_context(get_ordinal(handle)))
API(cuDevicePrimaryCtxGetState, DRIVER, (CUdevice handle, unsigned *flags, int *is_active),
    sim_get_context_state(get_ordinal(handle), flags, is_active))
API(cuCtxGetCurrent, DRIVER, (CUcontext *context), STORE_RESULT(context, get_context(sim_get_current_device())))
API(cuCtxSetCurrent, DRIVER, (CUcontext context), sim_set_current_device(get_context_device(context)))
API(cuCtxPushCurrent, DRIVER, (CUcontext context),
    context ? sim_push_context(get_context_device(context)) : SIM_INVALID_VALUE)
API(cuCtxPopCurrent, DRIVER, (CUcontext *context), pop_context(context))
API(cuCtxGetDevice, CONTEXT, (CUdevice *handle), STORE_RESULT(handle, FIRST_HANDLE + sim_get_current_device()))
API(cuCtxGetId, CONTEXT, (CUcontext context, unsigned long long *id),
    STORE_RESULT(id, sim_devices[context ? get_context_device(context) : sim_get_current_device()].context_id))
API(cuCtxSynchronize, CONTEXT, (void), sim_synchronize_device())

API(cuMemAlloc, CONTEXT, (CUdeviceptr *ptr, size_t size), allocate_address(SIM_DEVICE, ptr, size))
API(cuMemAllocManaged, CONTEXT, (CUdeviceptr *ptr, size_t size, unsigned flags),
    flags == CU_MEM_ATTACH_GLOBAL ? allocate_address(SIM_MANAGED, ptr, size) : SIM_INVALID_VALUE)
API(cuMemGetInfo, CONTEXT, (size_t *free_bytes, size_t *total_bytes), sim_get_memory_info(free_bytes, total_bytes))
API(cuMemFree, CONTEXT, (CUdeviceptr ptr), sim_free(SIM_DEVICE, (void *)ptr))
/* Memory that is not portable is not simulated. */
API(cuMemHostAlloc, CONTEXT, (void **ptr, size_t size, unsigned flags),
    flags & CU_MEMHOSTALLOC_PORTABLE ? sim_allocate(SIM_PINNED, size, ptr) : SIM_NOT_SUPPORTED)
API(cuMemFreeHost, CONTEXT, (void *ptr), sim_free(SIM_PINNED, ptr))
API(cuMemHostRegister, CONTEXT, (void *ptr, size_t size, unsigned flags),
    flags & CU_MEMHOSTREGISTER_PORTABLE ? sim_register_memory(ptr, size) : SIM_NOT_SUPPORTED)
API(cuMemHostUnregister, CONTEXT, (void *ptr), sim_free(SIM_REGISTERED, ptr))
API(cuPointerGetAttributes, DRIVER,
    (unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr ptr),
    get_pointer_attributes(count, attributes, data, (void *)ptr))
API(cuMemAdvise, CONTEXT, (CUdeviceptr ptr, size_t size, CUmem_advise advice, CUdevice handle),
    sim_advise((void *)ptr, size, (int)advice, get_location(handle)))

API(cuStreamCreate, CONTEXT, (CUstream *stream, unsigned flags),
    sim_create_stream(!(flags & CU_STREAM_NON_BLOCKING), (void **)stream))
API(cuStreamDestroy, CONTEXT, (CUstream stream), sim_destroy_stream(stream))
API(cuStreamSynchronize, CONTEXT, (CUstream stream), sim_synchronize_stream(stream))
API(cuStreamGetCaptureInfo, CONTEXT, (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id),
    get_capture_info(stream, status, id))
API(cuThreadExchangeStreamCaptureMode, DRIVER, (CUstreamCaptureMode *mode),
    sim_exchange_capture_mode((int *)mode))
API(cuMemcpyAsync, CONTEXT, (CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream),
    sim_copy(stream, (void *)dst, (void *)src, size))
API(cuMemsetD8Async, CONTEXT, (CUdeviceptr dst, unsigned char byte, size_t size, CUstream stream),
    sim_fill(stream, (void *)dst, byte, size))
API(cuMemPrefetchAsync, CONTEXT, (CUdeviceptr ptr, size_t size, CUdevice handle, CUstream stream),
    sim_prefetch(stream, (void *)ptr, size, get_location(handle)))

API(cuDeviceGetPCIBusId, DRIVER, (char *bus_id, int capacity, CUdevice handle),
    sim_get_bus_id(get_ordinal(handle), bus_id, capacity))
API(cuMemGetAddressRange, CONTEXT, (CUdeviceptr *start, size_t *size, CUdeviceptr ptr),
    sim_get_address_range((void *)ptr, (void **)start, size))
API(cuMemcpyDtoH, CONTEXT, (void *dst, CUdeviceptr src, size_t size), sim_copy_synchronously(dst, (void *)src, size))
API(cuMemAllocPitch, CONTEXT, (CUdeviceptr *ptr, size_t *pitch, size_t width, size_t height, unsigned),
    sim_allocate_pitched(width, height, pitch, (void **)ptr))

/* A pool's handle is the context of its device. */
API(cuDeviceGetDefaultMemPool, DRIVER, (CUmemoryPool *pool, CUdevice handle),
    STORE_RESULT(pool, (CUmemoryPool)get_context(get_ordinal(handle))))
API(cuMemAllocAsync, CONTEXT, (CUdeviceptr *ptr, size_t size, CUstream stream),
    sim_allocate_async(stream, SIM_NO_LOCATION, size, (void **)ptr))
API(cuMemAllocFromPoolAsync, CONTEXT, (CUdeviceptr *ptr, size_t size, CUmemoryPool pool, CUstream stream),
    sim_allocate_async(stream, get_context_device((CUcontext)pool), size, (void **)ptr))
API(cuMemFreeAsync, CONTEXT, (CUdeviceptr ptr, CUstream stream), sim_free_async(stream, (void *)ptr))

API(cuMemCreate, DRIVER,
    (CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long),
    sim_create_memory(properties->location.id, size, (void **)handle))
API(cuMemRetainAllocationHandle, DRIVER, (CUmemGenericAllocationHandle *handle, void *ptr),
    sim_retain_memory(ptr, (void **)handle))
API(cuMemRelease, DRIVER, (CUmemGenericAllocationHandle handle), sim_release_memory((void *)handle))
API(cuMemAddressReserve, DRIVER, (CUdeviceptr *ptr, size_t size, size_t, CUdeviceptr, unsigned long long),
    sim_reserve_addresses(size, (void **)ptr))
API(cuMemMap, DRIVER, (CUdeviceptr ptr, size_t size, size_t, CUmemGenericAllocationHandle handle, unsigned long long),
    sim_map_memory((void *)ptr, size, (void *)handle))
API(cuMemUnmap, DRIVER, (CUdeviceptr ptr, size_t size), sim_unmap_memory((void *)ptr, size))

API(cuArrayCreate, CONTEXT, (CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape),
    sim_create_array(shape->Width, shape->Height, 0, (void **)array))
API(cuArray3DCreate, CONTEXT, (CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape),
    sim_create_array(shape->Width, shape->Height, shape->Depth, (void **)array))
API(cuMipmappedArrayCreate, CONTEXT, (CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned),
    sim_create_array(shape->Width, shape->Height, shape->Depth, (void **)array))
API(cuArrayDestroy, CONTEXT, (CUarray array), sim_release_memory(array))
API(cuMipmappedArrayDestroy, CONTEXT, (CUmipmappedArray array), sim_release_memory(array))

API(cuStreamGetCaptureInfo_v2, CONTEXT,
    (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *, CUgraph *graph, const CUgraphNode **, size_t *),
    get_capture_graph(stream, status, graph))
API(cuGraphCreate, DRIVER, (CUgraph *graph, unsigned), sim_create_graph((void **)graph))
API(cuGraphAddMemAllocNode, CONTEXT,
    (CUgraphNode *, CUgraph graph, const CUgraphNode *, size_t, CUDA_MEM_ALLOC_NODE_PARAMS *node),
    sim_add_memory_node((struct sim_graph *)graph, node->poolProps.location.id, node->bytesize, (void **)&node->dptr))
API(cuGraphAddMemFreeNode, CONTEXT, (CUgraphNode *, CUgraph graph, const CUgraphNode *, size_t, CUdeviceptr ptr),
    sim_add_memory_node((struct sim_graph *)graph, 0, 0, (void **)&ptr))
API(cuGraphInstantiateWithFlags, CONTEXT, (CUgraphExec *executable, CUgraph graph, unsigned long long),
    (sim_create_graph((void **)executable), sim_update_graph(*executable, graph)))
API(cuGraphExecUpdate, CONTEXT, (CUgraphExec executable, CUgraph graph, CUgraphExecUpdateResultInfo *),
    sim_update_graph(executable, graph))
API(cuGraphLaunch, CONTEXT, (CUgraphExec executable, CUstream stream),
    (sim_launch_graph((struct sim_graph *)executable, stream), 0))
API(cuGraphDestroy, DRIVER, (CUgraph), 0)
API(cuGraphExecDestroy, DRIVER, (CUgraphExec), 0)

API(cuEventCreate, CONTEXT, (CUevent *event, unsigned flags),
    flags & ~(unsigned)CU_EVENT_DISABLE_TIMING ? SIM_NOT_SUPPORTED : sim_create_event((void **)event))
API(cuEventRecord, CONTEXT, (CUevent event, CUstream stream), sim_record_event(event, stream))
API(cuEventQuery, CONTEXT, (CUevent event), sim_query_event(event))
API(cuEventDestroy, CONTEXT, (CUevent event), sim_destroy_event(event))
/* clang-format on */
