/* The intercepted functions of the GPU and offload runtimes, and their hooks. The shim includes the lists too. */
#ifndef STOWAGE_INTERCEPT_DEVICE_H
#define STOWAGE_INTERCEPT_DEVICE_H

#include "stack/stack.h"

/*
 * X(symbol, enum gpu_operation). Each stub passes its index in this list to intercept_gpu_call. cudart implements its
 * other functions, such as cudaMalloc3D and cudaMallocArray, with the driver's functions that are listed here.
 */
#define FOR_EACH_GPU_FUNCTION(X)                                \
    X(cuMemAlloc_v2, GPU_ALLOCATE)                              \
    X(cudaMalloc, GPU_ALLOCATE)                                 \
    X(hipMalloc, GPU_ALLOCATE)                                  \
    X(hipExtMallocWithFlags, GPU_ALLOCATE_WITH_FLAGS)           \
    X(cuMemAllocAsync, GPU_ALLOCATE_ASYNC)                      \
    X(cuMemAllocAsync_ptsz, GPU_ALLOCATE_ASYNC)                 \
    X(cudaMallocAsync, GPU_ALLOCATE_ASYNC)                      \
    X(cudaMallocAsync_ptsz, GPU_ALLOCATE_ASYNC)                 \
    X(hipMallocAsync, GPU_ALLOCATE_ASYNC)                       \
    X(cuMemAllocFromPoolAsync, GPU_ALLOCATE_FROM_POOL)          \
    X(cuMemAllocFromPoolAsync_ptsz, GPU_ALLOCATE_FROM_POOL)     \
    X(cudaMallocFromPoolAsync, GPU_ALLOCATE_FROM_POOL)          \
    X(cudaMallocFromPoolAsync_ptsz, GPU_ALLOCATE_FROM_POOL)     \
    X(hipMallocFromPoolAsync, GPU_ALLOCATE_FROM_POOL)           \
    X(cuMemAllocManaged, GPU_ALLOCATE_MANAGED)                  \
    X(cudaMallocManaged, GPU_ALLOCATE_MANAGED)                  \
    X(hipMallocManaged, GPU_ALLOCATE_MANAGED)                   \
    X(cuMemAllocHost_v2, GPU_ALLOCATE_PINNED)                   \
    X(cuMemHostAlloc, GPU_ALLOCATE_PINNED)                      \
    X(cudaMallocHost, GPU_ALLOCATE_PINNED)                      \
    X(cudaHostAlloc, GPU_ALLOCATE_PINNED)                       \
    X(hipHostMalloc, GPU_ALLOCATE_PINNED)                       \
    X(hipHostAlloc, GPU_ALLOCATE_PINNED)                        \
    X(hipMallocHost, GPU_ALLOCATE_PINNED)                       \
    X(hipMemAllocHost, GPU_ALLOCATE_PINNED)                     \
    X(cuMemAllocPitch_v2, GPU_ALLOCATE_PITCHED)                 \
    X(cudaMallocPitch, GPU_ALLOCATE_PITCHED)                    \
    X(hipMallocPitch, GPU_ALLOCATE_PITCHED)                     \
    X(hipMemAllocPitch, GPU_ALLOCATE_PITCHED)                   \
    X(hipMalloc3D, GPU_ALLOCATE_3D)                             \
    X(cuGraphAddMemAllocNode, GPU_ADD_ALLOCATION_NODE)          \
    X(hipGraphAddMemAllocNode, GPU_ADD_ALLOCATION_NODE)         \
    X(cuMemCreate, GPU_CREATE_MEMORY)                           \
    X(hipMemCreate, GPU_CREATE_MEMORY)                          \
    X(cuArrayCreate_v2, GPU_CREATE_ARRAY)                       \
    X(hipArrayCreate, GPU_CREATE_ARRAY)                         \
    X(cuArray3DCreate_v2, GPU_CREATE_3D_ARRAY)                  \
    X(hipArray3DCreate, GPU_CREATE_3D_ARRAY)                    \
    X(cuMipmappedArrayCreate, GPU_CREATE_MIPMAP)                \
    X(hipMipmappedArrayCreate, GPU_CREATE_MIPMAP)               \
    X(hipMallocArray, GPU_ALLOCATE_ARRAY)                       \
    X(hipMalloc3DArray, GPU_ALLOCATE_3D_ARRAY)                  \
    X(hipMallocMipmappedArray, GPU_ALLOCATE_MIPMAP)             \
    X(cuMemFree_v2, GPU_FREE)                                   \
    X(cuMemFreeHost, GPU_FREE)                                  \
    X(cudaFree, GPU_FREE)                                       \
    X(cudaFreeHost, GPU_FREE)                                   \
    X(hipFree, GPU_FREE)                                        \
    X(hipHostFree, GPU_FREE)                                    \
    X(hipFreeHost, GPU_FREE)                                    \
    X(cuMemFreeAsync, GPU_FREE_ASYNC)                           \
    X(cuMemFreeAsync_ptsz, GPU_FREE_ASYNC)                      \
    X(cudaFreeAsync, GPU_FREE_ASYNC)                            \
    X(cudaFreeAsync_ptsz, GPU_FREE_ASYNC)                       \
    X(hipFreeAsync, GPU_FREE_ASYNC)                             \
    X(cuMemRelease, GPU_RELEASE_HANDLE)                         \
    X(cuArrayDestroy, GPU_RELEASE_HANDLE)                       \
    X(cuMipmappedArrayDestroy, GPU_RELEASE_HANDLE)              \
    X(hipMemRelease, GPU_RELEASE_HANDLE)                        \
    X(hipArrayDestroy, GPU_RELEASE_HANDLE)                      \
    X(hipFreeArray, GPU_RELEASE_HANDLE)                         \
    X(hipMipmappedArrayDestroy, GPU_RELEASE_HANDLE)             \
    X(hipFreeMipmappedArray, GPU_RELEASE_HANDLE)                \
    X(cuMemRetainAllocationHandle, GPU_RETAIN_HANDLE)           \
    X(hipMemRetainAllocationHandle, GPU_RETAIN_HANDLE)          \
    X(cuMemMap, GPU_MAP)                                        \
    X(hipMemMap, GPU_MAP)                                       \
    X(cuMemUnmap, GPU_UNMAP)                                    \
    X(hipMemUnmap, GPU_UNMAP)                                   \
    X(cuGraphAddMemFreeNode, GPU_ADD_FREE_NODE)                 \
    X(hipGraphAddMemFreeNode, GPU_ADD_FREE_NODE)                \
    X(cuGraphInstantiate, GPU_INSTANTIATE_GRAPH)                \
    X(cuGraphInstantiate_v2, GPU_INSTANTIATE_GRAPH)             \
    X(cuGraphInstantiateWithFlags, GPU_INSTANTIATE_GRAPH)       \
    X(cuGraphInstantiateWithParams, GPU_INSTANTIATE_GRAPH)      \
    X(cuGraphInstantiateWithParams_ptsz, GPU_INSTANTIATE_GRAPH) \
    X(hipGraphInstantiate, GPU_INSTANTIATE_GRAPH)               \
    X(hipGraphInstantiateWithFlags, GPU_INSTANTIATE_GRAPH)      \
    X(hipGraphInstantiateWithParams, GPU_INSTANTIATE_GRAPH)     \
    X(cuGraphExecUpdate, GPU_UPDATE_GRAPH)                      \
    X(cuGraphExecUpdate_v2, GPU_UPDATE_GRAPH)                   \
    X(hipGraphExecUpdate, GPU_UPDATE_GRAPH)                     \
    X(cuGraphLaunch, GPU_LAUNCH_GRAPH)                          \
    X(cuGraphLaunch_ptsz, GPU_LAUNCH_GRAPH)                     \
    X(hipGraphLaunch, GPU_LAUNCH_GRAPH)                         \
    X(cuGraphDestroy, GPU_DESTROY_GRAPH)                        \
    X(cuGraphExecDestroy, GPU_DESTROY_GRAPH)                    \
    X(hipGraphDestroy, GPU_DESTROY_GRAPH)                       \
    X(hipGraphExecDestroy, GPU_DESTROY_GRAPH)                   \
    X(cuMemGetAddressRange_v2, GPU_GET_RANGE)                   \
    X(hipMemGetAddressRange, GPU_GET_RANGE)                     \
    X(cuGetProcAddress, GPU_LOOKUP)                             \
    X(cuGetProcAddress_v2, GPU_LOOKUP)                          \
    X(hipGetProcAddress, GPU_LOOKUP)

#define GPU_TRAMPOLINE_COUNT 128

/* X(symbol, hook): the entry points that an offload runtime looks up in a tool library. */
#define FOR_EACH_DEVICE_TOOL_HOOK(X) X(ompt_start_tool, start_ompt_tool)

/* gpu.c */

/* During a hooked GPU call, the name of the vendor's library. Otherwise NULL. */
INTERNAL THREAD_LOCAL const char *running_gpu_driver;

/* Returns true if dlsym(`handle`, `name`) must return `*address` instead of searching. */
bool intercept_gpu_lookup(void *handle, const char *name, void **address);

int intercept_gpu_call(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, unsigned stub_index);

/* gpu_driver.c: the calls that the interceptor itself makes to a driver */

/* X(name, CUDA symbol, HIP symbol). The two take the same arguments. A context of HIP is a device ordinal. */
#define FOR_EACH_DRIVER_FUNCTION(X)                                                                 \
    X(get_current_device, cuCtxGetDevice, hipGetDevice)                                             \
    X(get_device, cuDeviceGet, hipDeviceGet)                                                        \
    X(get_context, cuCtxGetCurrent, hipGetDevice)                                                   \
    X(set_context, cuCtxSetCurrent, hipSetDevice)                                                   \
    X(get_pointer_attributes, cuPointerGetAttributes, hipDrvPointerGetAttributes)                   \
    X(get_capture_info, cuStreamGetCaptureInfo_v2, hipStreamGetCaptureInfo_v2)                      \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode) \
    X(fill_async, cuMemsetD8Async, hipMemsetD8Async)                                                \
    X(copy_to_host, cuMemcpyDtoH_v2, hipMemcpyDtoH)                                                 \
    X(get_memory_info, cuMemGetInfo_v2, hipMemGetInfo)                                              \
    X(get_bus_id, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId)                                        \
    X(peek_last_error, , hipPeekAtLastError)

#define AS_DRIVER_INDEX(name, cuda_symbol, hip_symbol) DRIVER_##name,
enum driver_function_index {
    FOR_EACH_DRIVER_FUNCTION(AS_DRIVER_INDEX) DRIVER_FUNCTION_COUNT
};

enum gpu_vendor {
    VENDOR_CUDA,
    VENDOR_HIP
};

/* The result is the start of the names of the vendor's spaces. */
static inline const char *get_vendor_name(enum gpu_vendor vendor)
{
    return vendor == VENDOR_HIP ? "hip" : "cuda";
}

/* Values of CUpointer_attribute and hipPointer_attribute. */
enum pointer_attribute {
    ATTRIBUTE_CONTEXT = 1,
    ATTRIBUTE_DEVICE = 9,
    ATTRIBUTE_RESERVATION_START = 11
};

/* CUDA_ERROR_NOT_INITIALIZED, cudaErrorInitializationError and hipErrorNotInitialized. */
static constexpr int GPU_ERROR_NOT_INITIALIZED = 3;

/* Takes integers and pointers, and returns 0 on success. */
typedef int driver_function(uintptr_t, ...);

/* If the driver lacks the function, returns one that fails. */
driver_function *get_driver_function(enum gpu_vendor vendor, enum driver_function_index index);
#define CALL_DRIVER(vendor, name, first, ...) \
    get_driver_function(vendor, DRIVER_##name)((uintptr_t)(first)__VA_OPT__(, ) __VA_ARGS__)

/* The soname of HIP's runtime changes with each release, so the library is found from one of its functions. */
void locate_hip_library(const void *function);

/* Returns the ordinal of the thread's current device, or `default_device` if it has none. */
int get_current_gpu(enum gpu_vendor vendor, int default_device);

/* Returns `default_value` if the driver does not know `address`. A 32-bit value replaces only the low half. */
uintptr_t get_pointer_attribute(enum gpu_vendor vendor, enum pointer_attribute attribute, uintptr_t address,
                                uintptr_t default_value);

/* Returns the graph that `stream` is being captured into, or 0. */
uintptr_t get_capture_graph(enum gpu_vendor vendor, uintptr_t stream);

/* Returns how many guard bytes fit between `size` and the size to which the driver rounds it. */
size_t get_gpu_guard_size(enum gpu_vendor vendor, size_t size);

/* Enqueues a fill of the guard at `address`, without waiting. Returns false if that fails or a capture forbids it. */
bool fill_gpu_guard(enum gpu_vendor vendor, uintptr_t address, size_t guard_size);

/* Waits for the device, and reports an overflow of `block` into its guard. */
void check_gpu_guard(enum gpu_vendor vendor, const stow_record *block, size_t guard_size, entry_frame_t entry);

/* gpu_usage.c */

/* Called after an allocation on the current device. `may_sample` must be false if the caller may hold a lock. */
void record_gpu_use(enum gpu_vendor vendor, bool may_sample);

/* gpu_objects.c: what is known about handles, mappings and graphs, and about blocks in addition to their records */

enum gpu_object_kind : uint8_t {
    OBJECT_BLOCK,   /* Only for a block with a guard or from a library. The key is its address. */
    OBJECT_HANDLE,  /* An array, or the result of cuMemCreate. */
    OBJECT_MAPPING, /* The key is the address that was passed to cuMemMap. */
    OBJECT_GRAPH    /* A graph or executable graph with memory nodes. */
};

struct gpu_object {
    struct gpu_object *next;
    enum gpu_object_kind kind;
    bool is_from_library, is_guard_filled;
    uint8_t guard_size;
    uintptr_t key;
    uintptr_t address; /* The counted block, which is a placeholder for a handle. For a mapping, its reservation. */
    size_t size;
    const struct site *site;        /* In a graph, NULL for a node that frees `address`. */
    _Atomic size_t reference_count; /* Of a handle. Each mapping has one reference. */
    struct gpu_object *child;       /* The handle of a mapping, or the first node of a graph. */
};

/* Inserts and returns a copy of `object`, which hides any older object with its key. Returns NULL on failure. */
struct gpu_object *add_gpu_object(const struct gpu_object *object);
struct gpu_object *find_gpu_object(enum gpu_object_kind kind, uintptr_t key);

/* `object` may be NULL. Also deletes the nodes of a graph. */
void delete_gpu_object(struct gpu_object *object);

/* Counts the memory of `handle` in `space`. That memory has no address, so it gets a placeholder range. */
void track_gpu_handle(stow_space *space, struct gpu_object handle);

/* These ignore a handle that is not tracked, for which `handle` is NULL. */
void retain_gpu_handle(struct gpu_object *handle);
void release_gpu_handle(struct gpu_object *handle);
void add_gpu_mapping(enum gpu_vendor vendor, uintptr_t address, size_t size, struct gpu_object *handle);
void remove_gpu_mappings(uintptr_t address, size_t size);

void append_graph_node(uintptr_t graph, const struct gpu_object *node);

/* Replaces the nodes of `executable` with those of `graph`. */
void copy_graph_nodes(uintptr_t executable, uintptr_t graph);

/*
 * openmp.c. A mirror is the device block that a map clause creates for part of a host block. It has the host block's
 * label, and should be unmapped before the host block is released.
 */

static constexpr unsigned MIRROR_BUCKET_BITS = 15;

/* Written under a lock. Read without it only to rule out a mirror. */
INTERNAL _Atomic size_t mirror_count;
INTERNAL _Atomic(struct mirror *) mirrors_by_host[1 << MIRROR_BUCKET_BITS];

ALWAYS_INLINE size_t get_mirror_bucket(const void *ptr)
{
    return hash_to_index((uintptr_t)ptr, MIRROR_BUCKET_BITS);
}

/* Returns false if the host block that starts at `data` has no mirror. False positives are rare. */
ALWAYS_INLINE bool may_have_mirror(const void *data)
{
    return unlikely(load_relaxed(&mirror_count)) && load_relaxed(&mirrors_by_host[get_mirror_bucket(data)]);
}

void relabel_mirrors(const void *data, const char *label);

/* For the orphan scan, with the other threads suspended. `host` is NULL if the mapped memory is in no block. */
void for_each_mirror(void (*visit)(const void *host, const void *device, void *context), void *context);

/* These warn if the host block that is being released still has a mirror. Call them outside. */
void check_mirrors_on_release(const stow_record *block, const struct location *location);
void check_mirrors_on_free(const void *data, entry_frame_t entry);

struct ompt_tool *start_ompt_tool(unsigned version, const char *runtime);

#endif
