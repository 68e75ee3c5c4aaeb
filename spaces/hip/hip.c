/*
 * Binds the HIP runtime. Every call and constant here is the same in ROCm 5, 6 and 7, except as noted at
 * driver_identify_pointer(), so a module built with the headers of any of them runs on all three.
 */
#include <hip/hip_runtime_api.h>
#include <stowage/align.h>
#include <string.h>

#include "spaces/gpu/gpu.h"

/* ROCm 6 deprecates hipDevicePrimaryCtxGetState, the only call that reports whether a device is active. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* The size passed to hipMallocManaged is documented to be a multiple of this value. */
constexpr size_t MANAGED_GRANULARITY = 4096;

/* clang-format off */
#define FUNCTIONS(X) \
    X(hipDeviceGetAttribute) X(hipDevicePrimaryCtxGetState) X(hipDeviceSynchronize) \
    X(hipEventCreateWithFlags) X(hipEventDestroy) X(hipEventQuery) X(hipEventRecord) X(hipFree) \
    X(hipGetDevice) X(hipGetDeviceCount) X(hipGetErrorName) X(hipGetErrorString) \
    X(hipGetLastError) X(hipHostFree) X(hipHostMalloc) X(hipHostRegister) X(hipHostUnregister) \
    X(hipMalloc) X(hipMallocManaged) X(hipMemAdvise) X(hipMemPrefetchAsync) X(hipMemcpyAsync) \
    X(hipMemsetAsync) X(hipPeekAtLastError) X(hipPointerGetAttributes) X(hipRuntimeGetVersion) \
    X(hipSetDevice) X(hipStreamCreateWithFlags) X(hipStreamDestroy) X(hipStreamGetCaptureInfo) \
    X(hipStreamSynchronize) X(hipMemGetInfo)
/* clang-format on */

/*
 * hipThreadExchangeStreamCaptureMode was added during ROCm 5. hsa_system_get_info belongs to the HSA runtime, which
 * HIP's library links; it is declared here to avoid a dependency on the HSA headers.
 */
#define OPTIONAL_FUNCTIONS(X) X(hipThreadExchangeStreamCaptureMode) X(hsa_system_get_info)
int hsa_system_get_info(int attribute, void *value);
#define HSA_SYSTEM_INFO_VERSION_MAJOR 0
#define HSA_STATUS_ERROR_NOT_INITIALIZED 0x100B

GPU_DEFINE_LIBRARY(FUNCTIONS, OPTIONAL_FUNCTIONS, "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5");

const char driver_name[] = "HIP";
const int driver_relaxed_capture_mode = hipStreamCaptureModeRelaxed;

#define CALL(function, ...) clear_last_error((int)GPU_FUNCTION(function)(__VA_ARGS__))

/* Returns `result` after clearing it from the thread's last error, which the program would blame on its next kernel. */
static int clear_last_error(int result)
{
    if (result != 0 && (int)GPU_FUNCTION(hipPeekAtLastError)() == result)
        (void)GPU_FUNCTION(hipGetLastError)();
    return result;
}

/* HIP returns "hipErrorUnknown" for every unrecognized code. */
const char *driver_get_error_name(int result)
{
    const char *name = GPU_FUNCTION(hipGetErrorName)((hipError_t)result);
    return result != hipErrorUnknown && strcmp(name, "hipErrorUnknown") == 0 ? NULL : name;
}

const char *driver_get_error_string(int result)
{
    return GPU_FUNCTION(hipGetErrorString)((hipError_t)result);
}

enum gpu_error_kind driver_classify_error(int result)
{
    switch (result) {
    case hipErrorOutOfMemory:
        return GPU_ERROR_OUT_OF_MEMORY;
    case hipErrorStreamCaptureImplicit:
        return GPU_ERROR_CAPTURING;
    case hipErrorDeinitialized:
        return GPU_ERROR_DEINITIALIZED;
    case hipErrorIllegalAddress:
    case hipErrorLaunchTimeOut:
    case hipErrorAssert:
    case hipErrorLaunchFailure:
        return GPU_ERROR_STICKY;
    default:
        return GPU_ERROR_OTHER;
    }
}

/* The query fails only after a device fault, and only ROCm 7 reports that from every call. */
static bool is_rocm_5(void)
{
    int version = 0;
    return CALL(hipRuntimeGetVersion, &version) == 0 && version < 60000000;
}

/* Queries HSA, because any HIP call initializes the runtime, which freezes the visible devices and breaks a fork. */
static bool is_runtime_initialized(void)
{
    uint16_t major;
    return !GPU_FUNCTION(hsa_system_get_info) ||
           GPU_FUNCTION(hsa_system_get_info)(HSA_SYSTEM_INFO_VERSION_MAJOR, &major) != HSA_STATUS_ERROR_NOT_INITIALIZED;
}

/*
 * ROCm 6 renamed the first member of hipPointerAttribute_t and renumbered its values. In ROCm 5 host memory is 0 and
 * unregistered memory is an error. From ROCm 6 unregistered memory is 0 and host memory is 1.
 */
int driver_identify_pointer(const void *ptr, stow_memory_type *type, int *device)
{
    union {
        int memory_type;
        hipPointerAttribute_t fields;
    } attributes = {.fields = {}};
    if (!is_runtime_initialized())
        return 0;
    int result = CALL(hipPointerGetAttributes, &attributes.fields, ptr);
    if (result != 0)
        return result;
    int host_memory_type = is_rocm_5() ? 0 : 1;
    if (attributes.memory_type < host_memory_type)
        return 0;
    *type = attributes.memory_type == host_memory_type ? STOW_MEMORY_PINNED : STOW_MEMORY_DEVICE;
    if (attributes.fields.isManaged)
        *type = STOW_MEMORY_MANAGED;
    *device = attributes.fields.device < 0 ? 0 : attributes.fields.device;
    return 0;
}

/* Without a GPU, hipGetDeviceCount returns hipErrorNoDevice, whereas hipInit returns "invalid device". */
int driver_initialize(int *device_count)
{
    return CALL(hipGetDeviceCount, device_count);
}

int driver_get_current_device(int *device)
{
    return CALL(hipGetDevice, device);
}

/* If hipDeviceAttributeManagedMemory is 0, hipMallocManaged silently returns host memory. */
int driver_get_capabilities(int device, struct gpu_capabilities *capabilities)
{
    int is_supported = 0;
    int result = CALL(hipDeviceGetAttribute, &is_supported, hipDeviceAttributeManagedMemory, device);
    *capabilities = (struct gpu_capabilities){.has_managed_memory = is_supported, .has_memory_hints = is_supported};
    return result;
}

/* A device is active once it has received work. ROCm 5 may not track that, so there every device counts as active. */
bool driver_is_device_active(int device)
{
    unsigned flags;
    int active = 0;
    return CALL(hipDevicePrimaryCtxGetState, device, &flags, &active) != 0 || active || is_rocm_5();
}

/* HIP has no contexts, so `*context` encodes `device` + 1. */
int driver_retain_context(int device, void **context)
{
    *context = (void *)(intptr_t)(device + 1);
    return 0;
}

/* A thread that never selected a device is on device 0. Report no context then, to avoid activating that device. */
int driver_get_current_context(void **context)
{
    int device = 0, result = driver_get_current_device(&device);
    *context = NULL;
    return result != 0 || (device == 0 && !driver_is_device_active(0)) ? result
                                                                       : driver_retain_context(device, context);
}

int driver_push_context(void *context)
{
    return CALL(hipSetDevice, context ? (int)(intptr_t)context - 1 : 0);
}

void driver_pop_context(void *previous_context)
{
    (void)driver_push_context(previous_context);
}

int driver_exchange_capture_mode(int *mode)
{
    hipStreamCaptureMode value = (hipStreamCaptureMode)*mode;
    if (!GPU_FUNCTION(hipThreadExchangeStreamCaptureMode))
        return hipErrorNotSupported;
    int result = CALL(hipThreadExchangeStreamCaptureMode, &value);
    *mode = (int)value;
    return result;
}

/* Mapped host memory is coherent, so the host sees what a running kernel writes. */
int driver_allocate(stow_memory_type type, size_t size, void **ptr)
{
    if (type == STOW_MEMORY_PINNED)
        return CALL(hipHostMalloc, ptr, size, hipHostMallocPortable | hipHostMallocMapped);
    if (type == STOW_MEMORY_MANAGED)
        return CALL(hipMallocManaged, ptr, stow_align_up(size, MANAGED_GRANULARITY), hipMemAttachGlobal);
    return CALL(hipMalloc, ptr, size);
}

int driver_deallocate(stow_memory_type type, void *ptr)
{
    return type == STOW_MEMORY_PINNED ? CALL(hipHostFree, ptr) : CALL(hipFree, ptr);
}

int driver_get_memory_info(size_t *free_bytes, size_t *total_bytes)
{
    return CALL(hipMemGetInfo, free_bytes, total_bytes);
}

int driver_pin_memory(void *ptr, size_t size)
{
    return CALL(hipHostRegister, ptr, size, hipHostRegisterPortable);
}

int driver_unpin_memory(void *ptr)
{
    return CALL(hipHostUnregister, ptr);
}

int driver_synchronize_context(void)
{
    return CALL(hipDeviceSynchronize, );
}

int driver_create_stream(bool is_blocking, void **stream)
{
    hipStream_t created = NULL;
    int result = CALL(hipStreamCreateWithFlags, &created, is_blocking ? hipStreamDefault : hipStreamNonBlocking);
    *stream = created;
    return result;
}

int driver_destroy_stream(void *stream)
{
    return CALL(hipStreamDestroy, stream);
}

int driver_synchronize_stream(void *stream)
{
    return CALL(hipStreamSynchronize, stream);
}

/* In early ROCm 5 releases, querying the default stream is an error. */
int driver_get_capture_info(void *stream, bool *is_capturing, uint64_t *id)
{
    hipStreamCaptureStatus status;
    unsigned long long number = 0;
    int result = CALL(hipStreamGetCaptureInfo, stream, &status, &number);
    *is_capturing = result == 0 && status != hipStreamCaptureStatusNone;
    *id = number;
    return result;
}

int driver_copy_async(void *stream, void *dst, const void *src, size_t size)
{
    return CALL(hipMemcpyAsync, dst, src, size, hipMemcpyDefault, stream);
}

int driver_fill_async(void *stream, void *dst, int byte, size_t size)
{
    return CALL(hipMemsetAsync, dst, (unsigned char)byte, size, stream);
}

static int get_location_id(int location)
{
    return location == GPU_HOST_LOCATION ? hipCpuDeviceId : location;
}

int driver_prefetch_async(void *stream, const void *ptr, size_t size, int location)
{
    return CALL(hipMemPrefetchAsync, ptr, size, get_location_id(location), stream);
}

int driver_advise_memory(const void *ptr, size_t size, stow_advice advice, int location)
{
    static const int codes[] = {
        [STOW_ADVISE_READ_MOSTLY] = hipMemAdviseSetReadMostly,
        [STOW_ADVISE_NOT_READ_MOSTLY] = hipMemAdviseUnsetReadMostly,
        [STOW_ADVISE_PREFER] = hipMemAdviseSetPreferredLocation,
        [STOW_ADVISE_NO_PREFERENCE] = hipMemAdviseUnsetPreferredLocation,
        [STOW_ADVISE_ACCESSED_BY] = hipMemAdviseSetAccessedBy,
        [STOW_ADVISE_NOT_ACCESSED_BY] = hipMemAdviseUnsetAccessedBy,
    };
    return CALL(hipMemAdvise, ptr, size, (hipMemoryAdvise)codes[advice], get_location_id(location));
}

int driver_create_event(void **event)
{
    hipEvent_t created = NULL;
    int result = CALL(hipEventCreateWithFlags, &created, hipEventDisableTiming);
    *event = created;
    return result;
}

int driver_record_event(void *event, void *stream)
{
    return CALL(hipEventRecord, event, stream);
}

int driver_query_event(void *event)
{
    return CALL(hipEventQuery, event);
}

int driver_destroy_event(void *event)
{
    return CALL(hipEventDestroy, event);
}

/* HIP has no context to release, no id that reveals a device reset, and no tool interface that Stowage uses. */

void driver_release_context(int)
{
}

int driver_get_context_id(uint64_t *id)
{
    *id = 0;
    return 0;
}

const struct gpu_tool *driver_get_tool(void)
{
    return NULL;
}
