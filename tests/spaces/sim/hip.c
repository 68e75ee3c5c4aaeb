/*
 * The simulated driver as libamdhip64.so.ROCM, where ROCM is 5, 6 or 7. It is compiled against
 * whichever real header is installed, so the differences between those versions are explicit here.
 */
#include <hip/hip_runtime_api.h>

#include "engine.h"

static const struct error {
    hipError_t code;
    int engine;
    const char *name, *description;
} errors[] = {
#define ERROR(name, engine, description) {hipError##name, engine, "hipError" #name, description}
    ERROR(Unknown, 0, "unknown error"),
    ERROR(InvalidValue, SIM_INVALID_VALUE, "invalid argument"),
    ERROR(OutOfMemory, SIM_OUT_OF_MEMORY, "out of memory"),
    ERROR(NotInitialized, SIM_NOT_INITIALIZED, "initialization error"),
    ERROR(Deinitialized, SIM_DEINITIALIZED, "driver shutting down"),
    ERROR(NoDevice, SIM_NO_DEVICE, "no ROCm-capable device is detected"),
    ERROR(InvalidDevice, SIM_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(InvalidHandle, SIM_INVALID_HANDLE, "invalid resource handle"),
    ERROR(NotReady, SIM_NOT_READY, "device not ready"),
    ERROR(IllegalAddress, SIM_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(HostMemoryAlreadyRegistered, SIM_ALREADY_REGISTERED, "already mapped"),
    ERROR(HostMemoryNotRegistered, SIM_NOT_REGISTERED, "not a registered region"),
    ERROR(NotSupported, SIM_NOT_SUPPORTED, "operation not supported"),
    ERROR(StreamCaptureUnsupported, SIM_CAPTURE_UNSUPPORTED, "not permitted while capturing"),
    ERROR(StreamCaptureInvalidated, SIM_CAPTURE_INVALIDATED, "the capture has failed"),
    ERROR(StreamCaptureImplicit, SIM_CAPTURE_IMPLICIT, "it would depend on a capturing stream"),
    ERROR(CapturedEvent, SIM_CAPTURED_EVENT, "the event was recorded in a capture"),
    ERROR(Assert, 0, "device-side assert triggered"),
    ERROR(ECCNotCorrectable, 0, "uncorrectable ECC error encountered"),
};

static _Thread_local hipError_t last_error;

/* HIP reports every unrecognized code as hipErrorUnknown. */
static const struct error *find_error(int result)
{
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (result == (result < 0 ? errors[i].engine : (int)errors[i].code))
            return &errors[i];
    return &errors[0];
}

/* Before ROCm 7 every result is the last error. Since then only a failure is. */
static hipError_t record_last_error(int result)
{
    hipError_t code = result < 0 ? find_error(result)->code : (hipError_t)result;
    if (ROCM < 7 || (code != hipSuccess && code != hipErrorNotReady))
        last_error = code;
    return code;
}

enum call_kind {
    QUERY,
    ACTIVATE /* The call makes the current device active. */
};

/* Any call initializes the runtime, and a thread's initial device is 0. */
static int prepare_call(enum call_kind call_kind)
{
    int result = sim_initialize();
    if (result == 0 && sim_get_current_device() == SIM_NO_LOCATION)
        result = sim_set_current_device(0);
    if (result != 0)
        return result;
    const struct sim_device *device = &sim_devices[sim_get_current_device()];
    if (call_kind == ACTIVATE && !device->is_active)
        sim_retain_context(sim_get_current_device());
    /* Since ROCm 7 a fault on any device fails every call. */
    for (int other = 0; ROCM >= 7 && other < SIM_DEVICE_COUNT; other++)
        if (sim_devices[other].sticky_error)
            return sim_devices[other].sticky_error;
    return call_kind == ACTIVATE ? device->sticky_error : 0;
}

#define API(name, call_kind, parameters, work)                                                       \
    hipError_t name parameters                                                                       \
    {                                                                                                \
        int error;                                                                                   \
        return record_last_error(                                                                    \
            SIM_CALL(#name, SIM_NEEDS_NOTHING, (error = prepare_call(call_kind)) ? error : (work))); \
    }

const char *hipGetErrorName(hipError_t code)
{
    return find_error((int)code)->name;
}

const char *hipGetErrorString(hipError_t code)
{
    return ROCM == 5 ? hipGetErrorName(code) : find_error((int)code)->description;
}

hipError_t hipPeekAtLastError(void)
{
    return last_error;
}

hipError_t hipGetLastError(void)
{
    hipError_t code = last_error;
    last_error = hipSuccess;
    return code;
}

/* The real library gets this symbol from the HSA runtime, which it links. */
int hsa_system_get_info(int attribute, void *value);
int hsa_system_get_info(int attribute, void *value)
{
    enum {
        INVALID_ARGUMENT = 0x1001,
        NOT_INITIALIZED = 0x100B
    };
    if (!sim_is_initialized())
        return NOT_INITIALIZED;
    return attribute == 0 ? STORE_RESULT((uint16_t *)value, 1) : INVALID_ARGUMENT;
}

static int get_attribute(int *value, hipDeviceAttribute_t attribute, int device)
{
    if (sim_check_device(device))
        return SIM_INVALID_DEVICE;
    return attribute == hipDeviceAttributeManagedMemory ? STORE_RESULT(value, !sim_options.lacks_managed)
                                                        : SIM_INVALID_VALUE;
}

/* The first member of `*out` has a different name in each version. ROCm 5 reports managed memory as host memory. */
static int get_pointer_attributes(hipPointerAttribute_t *out, const void *ptr)
{
    static const int before_6[SIM_REGISTERED + 1] = {[SIM_DEVICE] = 1};
    static const int since_6[] = {[SIM_PINNED] = 1, [SIM_REGISTERED] = 1, [SIM_DEVICE] = 2, [SIM_MANAGED] = 3};
    struct sim_allocation_info memory = sim_get_allocation_info(ptr);
    if (ROCM == 5 && memory.type == SIM_UNKNOWN)
        return SIM_INVALID_VALUE;
    *out = (hipPointerAttribute_t){.device = memory.device, .isManaged = memory.type == SIM_MANAGED};
    return STORE_RESULT((int *)out, ROCM == 5 ? before_6[memory.type] : since_6[memory.type]);
}

static int get_location(int device)
{
    return device == hipCpuDeviceId ? SIM_HOST : device;
}

static int get_capture_info(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id)
{
    uint64_t number = 0;
    int result = sim_get_capture_id(stream, &number);
    *id = number;
    return result ? result : STORE_RESULT(status, number ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone);
}

static int get_capture_graph(hipStream_t stream, hipStreamCaptureStatus *status, hipGraph_t *graph)
{
    int result = sim_get_capture_graph(stream, (void **)graph);
    return result ? result : STORE_RESULT(status, *graph ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone);
}

static int get_driver_attribute(hipPointer_attribute attribute, void *value, const void *ptr)
{
    if (attribute == HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        return STORE_RESULT((void **)value, sim_get_reservation_start(ptr));
    return attribute == HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL
               ? STORE_RESULT((int *)value, sim_get_allocation_info(ptr).device)
               : SIM_INVALID_VALUE;
}

/* clang-format off */
API(hipRuntimeGetVersion, QUERY, (int *version), STORE_RESULT(version, ROCM * 10000000 + 221153))
API(hipGetDeviceCount, QUERY, (int *count), STORE_RESULT(count, sim_options.device_count))
API(hipGetDevice, QUERY, (int *device), STORE_RESULT(device, sim_get_current_device()))
API(hipSetDevice, QUERY, (int device),
    sim_check_device(device) ? SIM_INVALID_DEVICE : sim_set_current_device(device))
API(hipDeviceGetAttribute, QUERY, (int *value, hipDeviceAttribute_t attribute, int device),
    get_attribute(value, attribute, device))
API(hipDevicePrimaryCtxGetState, QUERY, (hipDevice_t device, unsigned *flags, int *is_active),
    sim_get_context_state(device, flags, is_active))
API(hipDeviceSynchronize, ACTIVATE, (void), sim_synchronize_device())

API(hipMalloc, ACTIVATE, (void **ptr, size_t size), sim_allocate(SIM_DEVICE, size, ptr))
API(hipMallocManaged, ACTIVATE, (void **ptr, size_t size, unsigned flags),
    flags == hipMemAttachGlobal && size % 4096 == 0 ? sim_allocate(SIM_MANAGED, size, ptr)
                                                    : SIM_INVALID_VALUE)
API(hipMemGetInfo, ACTIVATE, (size_t *free_bytes, size_t *total_bytes), sim_get_memory_info(free_bytes, total_bytes))
API(hipFree, ACTIVATE, (void *ptr), sim_free(SIM_DEVICE, ptr))
/* Memory that is not portable is not simulated. */
API(hipHostMalloc, ACTIVATE, (void **ptr, size_t size, unsigned flags),
    flags & hipHostMallocPortable ? sim_allocate(SIM_PINNED, size, ptr) : SIM_NOT_SUPPORTED)
API(hipHostFree, ACTIVATE, (void *ptr), sim_free(SIM_PINNED, ptr))
API(hipHostRegister, ACTIVATE, (void *ptr, size_t size, unsigned flags),
    flags & hipHostRegisterPortable ? sim_register_memory(ptr, size) : SIM_NOT_SUPPORTED)
API(hipHostUnregister, ACTIVATE, (void *ptr), sim_free(SIM_REGISTERED, ptr))
API(hipPointerGetAttributes, QUERY, (hipPointerAttribute_t *out, const void *ptr),
    get_pointer_attributes(out, ptr))
API(hipMemAdvise, ACTIVATE, (const void *ptr, size_t size, hipMemoryAdvise advice, int device),
    sim_advise(ptr, size, (int)advice, get_location(device)))

API(hipStreamCreateWithFlags, ACTIVATE, (hipStream_t *stream, unsigned flags),
    sim_create_stream(!(flags & hipStreamNonBlocking), (void **)stream))
API(hipStreamDestroy, ACTIVATE, (hipStream_t stream), sim_destroy_stream(stream))
API(hipStreamSynchronize, ACTIVATE, (hipStream_t stream), sim_synchronize_stream(stream))
API(hipStreamGetCaptureInfo, QUERY,
    (hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id),
    get_capture_info(stream, status, id))
API(hipThreadExchangeStreamCaptureMode, QUERY, (hipStreamCaptureMode *mode),
    sim_exchange_capture_mode((int *)mode))
API(hipMemcpyAsync, ACTIVATE,
    (void *dst, const void *src, size_t size, hipMemcpyKind type, hipStream_t stream),
    type == hipMemcpyDefault ? sim_copy(stream, dst, src, size) : SIM_NOT_SUPPORTED)
API(hipMemsetAsync, ACTIVATE, (void *dst, int byte, size_t size, hipStream_t stream),
    sim_fill(stream, dst, byte, size))
API(hipMemPrefetchAsync, ACTIVATE, (const void *ptr, size_t size, int device, hipStream_t stream),
    sim_prefetch(stream, ptr, size, get_location(device)))

API(hipDeviceGetPCIBusId, QUERY, (char *bus_id, int capacity, int device), sim_get_bus_id(device, bus_id, capacity))
API(hipDrvPointerGetAttributes, QUERY,
    (unsigned count, hipPointer_attribute *attributes, void **values, hipDeviceptr_t ptr),
    count == 1 ? get_driver_attribute(attributes[0], values[0], ptr) : SIM_NOT_SUPPORTED)
API(hipMemGetAddressRange, ACTIVATE, (hipDeviceptr_t *start, size_t *size, hipDeviceptr_t ptr),
    sim_get_address_range(ptr, start, size))
API(hipMemcpyDtoH, ACTIVATE, (void *dst, hipDeviceptr_t src, size_t size), sim_copy_synchronously(dst, src, size))
API(hipMemsetD8Async, ACTIVATE, (hipDeviceptr_t dst, unsigned char byte, size_t size, hipStream_t stream),
    sim_fill(stream, dst, byte, size))
API(hipMallocPitch, ACTIVATE, (void **ptr, size_t *pitch, size_t width, size_t height),
    sim_allocate_pitched(width, height, pitch, ptr))
API(hipMalloc3D, ACTIVATE, (hipPitchedPtr *out, hipExtent extent),
    sim_allocate_pitched(extent.width, extent.height * extent.depth, &out->pitch, &out->ptr))

API(hipDeviceGetDefaultMemPool, QUERY, (hipMemPool_t *pool, int device),
    STORE_RESULT(pool, (hipMemPool_t)&sim_devices[device]))
API(hipMallocAsync, ACTIVATE, (void **ptr, size_t size, hipStream_t stream),
    sim_allocate_async(stream, SIM_NO_LOCATION, size, ptr))
API(hipMallocFromPoolAsync, ACTIVATE, (void **ptr, size_t size, hipMemPool_t pool, hipStream_t stream),
    sim_allocate_async(stream, (int)((struct sim_device *)pool - sim_devices), size, ptr))
API(hipFreeAsync, ACTIVATE, (void *ptr, hipStream_t stream), sim_free_async(stream, ptr))

API(hipMemCreate, QUERY,
    (hipMemGenericAllocationHandle_t *handle, size_t size, const hipMemAllocationProp *properties, unsigned long long),
    sim_create_memory(properties->location.id, size, (void **)handle))
API(hipMemRetainAllocationHandle, QUERY, (hipMemGenericAllocationHandle_t *handle, void *ptr),
    sim_retain_memory(ptr, (void **)handle))
API(hipMemRelease, QUERY, (hipMemGenericAllocationHandle_t handle), sim_release_memory(handle))
API(hipMemAddressReserve, QUERY, (void **ptr, size_t size, size_t, void *, unsigned long long),
    sim_reserve_addresses(size, ptr))
API(hipMemMap, QUERY, (void *ptr, size_t size, size_t, hipMemGenericAllocationHandle_t handle, unsigned long long),
    sim_map_memory(ptr, size, handle))
API(hipMemUnmap, QUERY, (void *ptr, size_t size), sim_unmap_memory(ptr, size))

API(hipArrayCreate, ACTIVATE, (hipArray_t *array, const HIP_ARRAY_DESCRIPTOR *shape),
    sim_create_array(shape->Width, shape->Height, 0, (void **)array))
API(hipArray3DCreate, ACTIVATE, (hipArray_t *array, const HIP_ARRAY3D_DESCRIPTOR *shape),
    sim_create_array(shape->Width, shape->Height, shape->Depth, (void **)array))
API(hipMipmappedArrayCreate, ACTIVATE, (hipMipmappedArray_t *array, HIP_ARRAY3D_DESCRIPTOR *shape, unsigned),
    sim_create_array(shape->Width, shape->Height, shape->Depth, (void **)array))
API(hipMallocArray, ACTIVATE, (hipArray_t *array, const hipChannelFormatDesc *, size_t width, size_t height, unsigned),
    sim_create_array(width, height, 0, (void **)array))
API(hipMalloc3DArray, ACTIVATE, (hipArray_t *array, const hipChannelFormatDesc *, hipExtent extent, unsigned),
    sim_create_array(extent.width, extent.height, extent.depth, (void **)array))
API(hipMallocMipmappedArray, ACTIVATE,
    (hipMipmappedArray_t *array, const hipChannelFormatDesc *, hipExtent extent, unsigned, unsigned),
    sim_create_array(extent.width, extent.height, extent.depth, (void **)array))
API(hipArrayDestroy, ACTIVATE, (hipArray_t array), sim_release_memory(array))
API(hipFreeArray, ACTIVATE, (hipArray_t array), sim_release_memory(array))
API(hipMipmappedArrayDestroy, ACTIVATE, (hipMipmappedArray_t array), sim_release_memory(array))

API(hipStreamGetCaptureInfo_v2, QUERY,
    (hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *, hipGraph_t *graph,
     const hipGraphNode_t **, size_t *),
    get_capture_graph(stream, status, graph))
API(hipGraphInstantiateWithFlags, ACTIVATE, (hipGraphExec_t *executable, hipGraph_t graph, unsigned long long),
    (sim_create_graph((void **)executable), sim_update_graph(*executable, graph)))
API(hipGraphLaunch, ACTIVATE, (hipGraphExec_t executable, hipStream_t stream),
    (sim_launch_graph((struct sim_graph *)executable, stream), 0))
API(hipGraphDestroy, QUERY, (hipGraph_t), 0)
API(hipGraphExecDestroy, QUERY, (hipGraphExec_t), 0)

API(hipEventCreateWithFlags, ACTIVATE, (hipEvent_t *event, unsigned flags),
    flags == hipEventDisableTiming ? sim_create_event((void **)event) : SIM_NOT_SUPPORTED)
API(hipEventRecord, ACTIVATE, (hipEvent_t event, hipStream_t stream), sim_record_event(event, stream))
API(hipEventQuery, ACTIVATE, (hipEvent_t event), sim_query_event(event))
API(hipEventDestroy, ACTIVATE, (hipEvent_t event), sim_destroy_event(event))
/* clang-format on */
