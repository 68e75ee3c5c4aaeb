/*
 * The hook on the allocators of CUDA and HIP. A program reaches them by linking, by dlsym or by the vendor's
 * GetProcAddress, and a static cudart uses the last two for the driver. A linked call arrives through the shim's
 * exported stub. A lookup returns a trampoline of its own, because one name can resolve to several functions.
 */
#include <fnmatch.h>
#include <stdio.h>

#include "intercept/intercept.h"

/* The driver, cudart and HIP use the same values. */
static constexpr int ERROR_OUT_OF_MEMORY = 2;
static constexpr int ERROR_DEINITIALIZED = 4;
static constexpr int ERROR_CONTEXT_DESTROYED = 709;

/* For an earlier version, cuGetProcAddress returns the predecessors of the _v2 functions, which take 32-bit values. */
static constexpr int FIRST_64_BIT_API_VERSION = 3020;

/* hipExtent, which is passed by value, and therefore on the stack. */
struct gpu_extent {
    size_t width, height, depth;
};

/* Every hooked function takes at most five integers or pointers and one extent, and returns 0 on success. */
typedef int gpu_function_type(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, struct gpu_extent);

/* The comments give the leading arguments in registers. */
enum gpu_operation {
    /* These allocate memory that has an address. */
    GPU_ALLOCATE,            /* (&address, size) */
    GPU_ALLOCATE_WITH_FLAGS, /* (&address, size). Some flags require an exact size, so there is no guard. */
    GPU_ALLOCATE_ASYNC,      /* (&address, size, stream) */
    GPU_ALLOCATE_FROM_POOL,  /* (&address, size, pool, stream) */
    GPU_ALLOCATE_MANAGED,    /* (&address, size) */
    GPU_ALLOCATE_PINNED,     /* (&address, size) */
    GPU_ALLOCATE_PITCHED,    /* (&address, &pitch, width, height) */
    GPU_ALLOCATE_3D,         /* (&hipPitchedPtr), and an extent */
    GPU_ADD_ALLOCATION_NODE, /* (&node, graph, dependencies, count, &CUDA_MEM_ALLOC_NODE_PARAMS) */

    /* These allocate memory that has only a handle. */
    GPU_CREATE_MEMORY,     /* (&handle, size, &CUmemAllocationProp) */
    GPU_CREATE_ARRAY,      /* (&handle, &CUDA_ARRAY_DESCRIPTOR) */
    GPU_CREATE_3D_ARRAY,   /* (&handle, &CUDA_ARRAY3D_DESCRIPTOR) */
    GPU_CREATE_MIPMAP,     /* (&handle, &CUDA_ARRAY3D_DESCRIPTOR, level_count) */
    GPU_ALLOCATE_ARRAY,    /* (&handle, &hipChannelFormatDesc, width, height) */
    GPU_ALLOCATE_3D_ARRAY, /* (&handle, &hipChannelFormatDesc), and an extent */
    GPU_ALLOCATE_MIPMAP,   /* (&handle, &hipChannelFormatDesc, level_count), and an extent */

    GPU_FREE,              /* (address) */
    GPU_FREE_ASYNC,        /* (address, stream) */
    GPU_RELEASE_HANDLE,    /* (handle) */
    GPU_RETAIN_HANDLE,     /* (&handle) */
    GPU_MAP,               /* (address, size, offset, handle) */
    GPU_UNMAP,             /* (address, size) */
    GPU_ADD_FREE_NODE,     /* (&node, graph, dependencies, count, address) */
    GPU_INSTANTIATE_GRAPH, /* (&executable, graph) */
    GPU_UPDATE_GRAPH,      /* (executable, graph) */
    GPU_LAUNCH_GRAPH,      /* (executable) */
    GPU_DESTROY_GRAPH,     /* (graph or executable) */
    GPU_GET_RANGE,         /* (&start, &size, address) */
    GPU_LOOKUP             /* (name, &function, version) */
};

/* The indices of `bytesize` and `dptr` in CUDA_MEM_ALLOC_NODE_PARAMS, in words. */
static constexpr size_t NODE_SIZE_INDEX = 13;
static constexpr size_t NODE_ADDRESS_INDEX = 14;

struct gpu_call {
    gpu_function_type *function;
    enum gpu_operation operation;
    enum gpu_vendor vendor;
    uintptr_t arguments[5];
    entry_frame_t entry;
};

#define AS_DESCRIPTOR(symbol, operation) {#symbol, operation},
static const struct gpu_function {
    const char *name;
    enum gpu_operation operation;
} gpu_functions[] = {FOR_EACH_GPU_FUNCTION(AS_DESCRIPTOR)};

THREAD_LOCAL const char *running_gpu_driver;

/* The vendor's function behind each exported stub, or NULL before its first call. */
static _Atomic(void *) linked_functions[COUNT_OF(gpu_functions)];

static struct {
    _Atomic(void *) function; /* NULL if the trampoline is unassigned. */
    _Atomic(const struct gpu_function *) descriptor;
} trampoline_targets[GPU_TRAMPOLINE_COUNT];

/* Returns the descriptor named `name`, with or without `optional_suffix`, or NULL. */
static const struct gpu_function *find_gpu_function(const char *name, const char *optional_suffix)
{
    for (size_t i = 0; i < COUNT_OF(gpu_functions); i++) {
        const char *suffix = skip_prefix(name, gpu_functions[i].name);
        if (suffix && (!*suffix || strcmp(suffix, optional_suffix) == 0))
            return &gpu_functions[i];
    }
    return NULL;
}

/* Returns the trampoline that leads to `function`, or `function` itself if all are in use. */
static void *assign_gpu_trampoline(void *function, const struct gpu_function *descriptor)
{
    for (size_t i = 0; i < GPU_TRAMPOLINE_COUNT; i++) {
        void *existing = NULL;
        if (compare_exchange_acq_rel(&trampoline_targets[i].function, &existing, function) || existing == function) {
            store_relaxed(&trampoline_targets[i].descriptor, descriptor);
            return loaded_shim->get_gpu_trampoline(i);
        }
    }
    return function;
}

/* The caller's stack arguments follow the hook's saved frame pointer and return address. */
static struct gpu_extent get_extent(const struct gpu_call *call)
{
    bool has_extent = call->operation == GPU_ALLOCATE_3D || call->operation == GPU_ALLOCATE_3D_ARRAY ||
                      call->operation == GPU_ALLOCATE_MIPMAP;
    return has_extent ? *(const struct gpu_extent *)(call->entry + 2) : (struct gpu_extent){};
}

static int forward_call(const struct gpu_call *call, size_t guard_size)
{
    const uintptr_t *arguments = call->arguments;
    return call->function(arguments[0], arguments[1] + guard_size, arguments[2], arguments[3], arguments[4],
                          get_extent(call));
}

/* Allocation */

/* `format` points to a CUarray_format and a channel count. Compressed and video formats count one byte per channel. */
static size_t get_element_size(const unsigned format[2])
{
    static const uint8_t channel_sizes[] = {[2] = 2, [3] = 4, [9] = 2, [0xa] = 4, [0x10] = 2, [0x20] = 4};
    return format[1] * max_size(format[0] < COUNT_OF(channel_sizes) ? channel_sizes[format[0]] : 0, 1);
}

/* Excludes the driver's padding, whose size is undocumented. */
static size_t get_array_size(const struct gpu_call *call)
{
    constexpr unsigned LAYERED_OR_CUBEMAP = 0x05;
    constexpr unsigned SPARSE_OR_DEFERRED = 0xc0;
    const size_t *shape = (const size_t *)call->arguments[1];
    const unsigned *fields = (const unsigned *)shape;
    struct gpu_extent extent = call->operation == GPU_ALLOCATE_ARRAY
                                   ? (struct gpu_extent){call->arguments[2], call->arguments[3], 0}
                                   : get_extent(call);
    size_t element_size, size = 0;
    unsigned flags = 0;
    if (call->operation >= GPU_ALLOCATE_ARRAY) {
        element_size = (fields[0] + fields[1] + fields[2] + fields[3]) / 8;
    } else {
        bool is_3d = call->operation != GPU_CREATE_ARRAY;
        extent = (struct gpu_extent){shape[0], shape[1], is_3d ? shape[2] : 0};
        element_size = get_element_size(fields + (is_3d ? 6 : 4));
        flags = is_3d ? fields[8] : 0;
    }
    bool is_mipmap = call->operation == GPU_CREATE_MIPMAP || call->operation == GPU_ALLOCATE_MIPMAP;
    for (unsigned level = 0; level < (is_mipmap ? (unsigned)call->arguments[2] : 1) && level < 32; level++) {
        size += element_size * max_size(extent.width >> level, 1) * max_size(extent.height >> level, 1) *
                max_size(extent.depth >> (flags & LAYERED_OR_CUBEMAP ? 0 : level), 1);
        if ((extent.width | extent.height | extent.depth) >> level <= 1)
            break;
    }
    return flags & SPARSE_OR_DEFERRED ? 0 : size;
}

/* A pitch is known only if the call `has_succeeded`. */
static size_t get_allocation_size(const struct gpu_call *call, bool has_succeeded)
{
    const uintptr_t *arguments = call->arguments;
    struct gpu_extent extent = get_extent(call);
    if (call->operation == GPU_ALLOCATE_PITCHED)
        return (has_succeeded ? *(const size_t *)arguments[1] : arguments[2]) * arguments[3];
    if (call->operation == GPU_ALLOCATE_3D)
        return (has_succeeded ? ((const size_t *)arguments[0])[1] : extent.width) * extent.height * extent.depth;
    if (call->operation == GPU_ADD_ALLOCATION_NODE)
        return ((const size_t *)arguments[4])[NODE_SIZE_INDEX];
    return call->operation >= GPU_CREATE_ARRAY ? get_array_size(call) : arguments[1];
}

static stow_space *get_allocation_space(const struct gpu_call *call, int device)
{
    const char *kind = call->operation == GPU_ALLOCATE_MANAGED  ? "-managed"
                       : call->operation == GPU_ALLOCATE_PINNED ? "-pinned"
                                                                : "";
    if (call->operation == GPU_CREATE_MEMORY) {
        /* The CUmemLocation follows two fields. In early ROCm 5 it follows one, which is 0. */
        constexpr int LOCATION_DEVICE = 1;
        const int *properties = (const int *)call->arguments[2], *location = properties + (properties[0] ? 2 : 1);
        device = location[0] == LOCATION_DEVICE ? location[1] : device;
        kind = location[0] == LOCATION_DEVICE ? "" : "-pinned";
    }
    char name[32];
    (void)snprintf(name, sizeof name, "%s%s:%d", get_vendor_name(call->vendor), kind, device);
    return get_intercepted_device_space(name);
}

/* Returns true if the program called a function whose allocations the program must release. */
static bool is_creation_call(const struct site *site)
{
    static const char *const patterns[] = {"cu*Create*", "hip*Create*",  "*fft*Plan*",   "roc*_create*",
                                           "acc_*",      "GOACC_*data*", "omp_target_*", "GOMP_target*data*"};
    /* The stack of a runtime's block starts at the runtime's outermost frame, which a tail call may have replaced. */
    struct frame *frames[MAX_STACK_DEPTH];
    Dl_info callee;
    if (get_stack_frames(site->stack, frames) < 2 || !frames[1]->module ||
        !dladdr((void *)find_imported_callee(frames[1]->module, load_relaxed(&frames[1]->point.pc)), &callee) ||
        !callee.dli_sname)
        return false;
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], callee.dli_sname, 0) == 0)
            return true;
    return false;
}

/* A library owns what it allocates on first use. What recurs under one of the program's calls belongs to that call. */
static void attribute_library_block(struct gpu_object *block, entry_frame_t entry)
{
    constexpr unsigned HISTORY_BITS = 10;
    static _Atomic uint64_t earlier_requests[1 << HISTORY_BITS];
    const struct site *caller = is_runtime_site(block->site) && block->site->stack ? find_callback_site(entry) : NULL;
    if (!caller || is_runtime_site(caller))
        return;
    uint64_t request = mix_hash(mix_hash((uintptr_t)block->site, (uintptr_t)entry), block->size);
    auto slot = &earlier_requests[hash_to_index(request, HISTORY_BITS)];
    if (atomic_exchange_explicit(slot, request, memory_order_relaxed) != request && !is_creation_call(block->site))
        return;
    /* The scan counts the memory of an OpenMP runtime as the program's, so its blocks need no exception. */
    block->is_from_library = get_module_role(block->site->text) == ROLE_RUNTIME;
    block->site = caller;
}

/* An asynchronous allocation is on the device of its stream or pool, which need not be the current one. */
static void track_gpu_block(const struct gpu_call *call, struct gpu_object block, int device)
{
    if (call->operation != GPU_ALLOCATE && call->operation != GPU_ALLOCATE_MANAGED &&
        call->operation != GPU_ALLOCATE_PINNED) {
        int owner = (int)get_pointer_attribute(call->vendor, ATTRIBUTE_DEVICE, block.address, (uintptr_t)device);
        device = owner >= 0 ? owner : device;
    }
    track_device_block(get_allocation_space(call, device), NULL, (void *)block.address, block.size, block.site);
    delete_gpu_object(find_gpu_object(OBJECT_BLOCK, block.address));
    block.kind = OBJECT_BLOCK;
    block.key = block.address;
    block.is_guard_filled =
        block.guard_size && fill_gpu_guard(call->vendor, block.address + block.size, block.guard_size);
    if (block.guard_size || block.is_from_library)
        add_gpu_object(&block);
}

/* Returns the graph to which `call` has added a node instead of allocating memory, or 0. */
static uintptr_t get_node_graph(const struct gpu_call *call)
{
    if (call->operation == GPU_ALLOCATE_ASYNC || call->operation == GPU_ALLOCATE_FROM_POOL)
        return get_capture_graph(call->vendor, call->arguments[call->operation == GPU_ALLOCATE_ASYNC ? 2 : 3]);
    return call->operation == GPU_ADD_ALLOCATION_NODE ? call->arguments[1] : 0;
}

static void report_gpu_failure(const struct gpu_call *call, const struct gpu_object *block, int device)
{
    stow_space *space = get_allocation_space(call, device);
    if (space && block->size <= PTRDIFF_MAX)
        raise_event(&(struct event){.kind = FAULT_OUT_OF_MEMORY,
                                    .action = "allocation",
                                    .site = make_site_location(block->site),
                                    .size = block->size,
                                    .label = block->site->text,
                                    .cause = "the GPU driver refused",
                                    .space = space});
}

static int allocate_on_gpu(const struct gpu_call *call)
{
    struct gpu_object block = {.site = find_device_call_site(call->entry)};
    if (!block.site)
        return forward_call(call, 0);
    if (call->operation == GPU_ALLOCATE && !is_runtime_site(block.site))
        block.guard_size = (uint8_t)get_gpu_guard_size(call->vendor, call->arguments[1]);
    /* Before ROCm 7, any call after a failure would clear the result of hipGetLastError. */
    int device = call->vendor == VENDOR_HIP ? get_current_gpu(VENDOR_HIP, 0) : 0;
    int status = forward_call(call, block.guard_size);
    if (status != 0 && status != ERROR_OUT_OF_MEMORY)
        return status;
    device = call->vendor == VENDOR_HIP ? device : get_current_gpu(VENDOR_CUDA, 0);
    block.size = get_allocation_size(call, status == 0);
    attribute_library_block(&block, call->entry);
    if (status != 0) {
        report_gpu_failure(call, &block, device);
        return status;
    }
    block.address = block.key = call->operation == GPU_ADD_ALLOCATION_NODE
                                    ? ((const uintptr_t *)call->arguments[4])[NODE_ADDRESS_INDEX]
                                    : *(const uintptr_t *)call->arguments[0];
    uintptr_t graph = get_node_graph(call);
    if (graph)
        append_graph_node(graph, &block);
    else if (call->operation >= GPU_CREATE_MEMORY)
        track_gpu_handle(get_allocation_space(call, device), block);
    else
        track_gpu_block(call, block, device);
    return 0;
}

/* Freeing, and the other operations */

/*
 * The block is untracked before the call, because another thread may receive its address immediately. If the call
 * fails, it is tracked again, unless the driver has already destroyed its memory.
 */
static int free_on_gpu(const struct gpu_call *call)
{
    const void *ptr = (const void *)call->arguments[0];
    stow_record record;
    if (!stow_lookup(ptr, &record) || record.data != ptr || !is_intercepted_block(&record) ||
        !skip_prefix(get_vendor_name(call->vendor), stow_space_name(record.space)))
        return forward_call(call, 0);
    struct gpu_object *object = find_gpu_object(OBJECT_BLOCK, (uintptr_t)ptr), copy = {};
    if (object)
        copy = *object;
    /* Kokkos may have replaced the record with one of another size. */
    if (copy.is_guard_filled && copy.size == record.size)
        check_gpu_guard(call->vendor, &record, copy.guard_size, call->entry);
    delete_gpu_object(object);
    char *label = get_explicit_label(&record) ? strdup(record.label) : NULL;
    untrack_device_block(get_vendor_name(call->vendor), ptr);
    int status = forward_call(call, 0);
    if (status != 0 && status != ERROR_DEINITIALIZED && status != ERROR_CONTEXT_DESTROYED) {
        track_device_block(record.space, label, ptr, record.size, get_record_site(&record));
        if (copy.key)
            add_gpu_object(&copy);
    }
    free(label);
    return status;
}

/* A node's memory exists from each launch until it is freed. A relaunch replaces a block that is still live. */
static void apply_graph_nodes(const struct gpu_call *call, const struct gpu_object *graph)
{
    for (const struct gpu_object *node = graph ? graph->child : NULL; node; node = node->next) {
        if (node->site)
            track_gpu_block(call, *node, get_current_gpu(call->vendor, 0));
        else
            untrack_device_block(get_vendor_name(call->vendor), (const void *)node->address);
    }
}

static void hide_guard_bytes(size_t *size, const void *ptr)
{
    stow_record record;
    const struct gpu_object *block =
        size && stow_lookup(ptr, &record) ? find_gpu_object(OBJECT_BLOCK, (uintptr_t)record.data) : NULL;
    if (block && *size == block->size + block->guard_size)
        *size = block->size;
}

/* Objects are found or deleted before the call, after which another thread may receive the same handle. */
static int update_gpu_objects(const struct gpu_call *call)
{
    const uintptr_t *arguments = call->arguments;
    uintptr_t graph = call->operation == GPU_FREE_ASYNC ? get_capture_graph(call->vendor, arguments[1]) : 0;
    if (call->operation == GPU_FREE_ASYNC && !graph)
        return free_on_gpu(call);
    struct gpu_object *handle = find_gpu_object(OBJECT_HANDLE, arguments[call->operation == GPU_MAP ? 3 : 0]);
    if (call->operation == GPU_DESTROY_GRAPH)
        delete_gpu_object(find_gpu_object(OBJECT_GRAPH, arguments[0]));
    int status = forward_call(call, 0);
    if (status != 0)
        return status;
    switch (call->operation) {
    case GPU_FREE_ASYNC:
        append_graph_node(graph, &(struct gpu_object){.address = arguments[0]});
        break;
    case GPU_RELEASE_HANDLE:
        release_gpu_handle(handle);
        break;
    case GPU_RETAIN_HANDLE:
        retain_gpu_handle(find_gpu_object(OBJECT_HANDLE, *(const uintptr_t *)arguments[0]));
        break;
    case GPU_MAP:
        add_gpu_mapping(call->vendor, arguments[0], arguments[1], handle);
        break;
    case GPU_UNMAP:
        remove_gpu_mappings(arguments[0], arguments[1]);
        break;
    case GPU_ADD_FREE_NODE:
        append_graph_node(arguments[1], &(struct gpu_object){.address = arguments[4]});
        break;
    case GPU_INSTANTIATE_GRAPH:
    case GPU_UPDATE_GRAPH:
        copy_graph_nodes(call->operation == GPU_UPDATE_GRAPH ? arguments[0] : *(const uintptr_t *)arguments[0],
                         arguments[1]);
        break;
    case GPU_LAUNCH_GRAPH:
        apply_graph_nodes(call, find_gpu_object(OBJECT_GRAPH, arguments[0]));
        break;
    case GPU_GET_RANGE:
        hide_guard_bytes((size_t *)arguments[1], (const void *)arguments[2]);
        break;
    default:
        break;
    }
    return 0;
}

static void hook_lookup_result(const uintptr_t arguments[])
{
    void **result = (void **)arguments[1];
    const struct gpu_function *descriptor = find_gpu_function((const char *)arguments[0], "_v2");
    bool is_32_bit = descriptor && strstr(descriptor->name, "_v2") && (int)arguments[2] < FIRST_64_BIT_API_VERSION;
    if (descriptor && *result && !is_32_bit)
        *result = assign_gpu_trampoline(*result, descriptor);
}

/* The thread stays inside during the vendor's call, so that cudart's nested call to the driver is not counted again. */
static int call_gpu_function(void *function, const struct gpu_function *descriptor, struct gpu_call *call)
{
    if (!function)
        return GPU_ERROR_NOT_INITIALIZED;
    call->function = (gpu_function_type *)function;
    call->operation = descriptor->operation;
    call->vendor = descriptor->name[0] == 'h' ? VENDOR_HIP : VENDOR_CUDA;
    struct reentrancy_guard guard = enter_interceptor();
    const char *outer_driver = running_gpu_driver;
    running_gpu_driver = call->vendor == VENDOR_HIP ? "libamdhip64.so" : "libcuda.so.1";
    if (call->vendor == VENDOR_HIP)
        locate_hip_library(function);
    int status = call->operation == GPU_FREE && is_tracking_enabled() ? free_on_gpu(call)
                 : !should_count_call(guard)                          ? forward_call(call, 0)
                 : call->operation < GPU_FREE                         ? allocate_on_gpu(call)
                                                                      : update_gpu_objects(call);
    if (status == 0 && call->operation < GPU_FREE && is_tracking_enabled())
        record_gpu_use(call->vendor, is_outermost(guard) && intercepted_thread.space_operation_depth == 0);
    if (status == 0 && call->operation == GPU_LOOKUP && is_tracking_enabled())
        hook_lookup_result(call->arguments);
    running_gpu_driver = outer_driver;
    leave_interceptor(guard);
    return status;
}

/* A plugin's dependencies are not in the global search order, so those of the calling module are searched too. */
static void *find_linked_function(size_t index, entry_frame_t entry)
{
    Dl_info caller;
    void *function = get_next_function(&linked_functions[index], gpu_functions[index].name);
    if (function || !dladdr((void *)make_caller_cursor(entry).pc, &caller))
        return function;
    /* `plugin` is never closed, so that the cached address stays valid. */
    void *plugin = NEXT(dlopen)(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    function = plugin ? call_real_dlsym(plugin, gpu_functions[index].name) : NULL;
    store_relaxed(&linked_functions[index], function);
    return function;
}

int intercept_gpu_call(uintptr_t first, uintptr_t second, uintptr_t third, uintptr_t fourth, uintptr_t fifth,
                       unsigned stub_index)
{
    DECLARE_ENTRY_FRAME(entry);
    struct gpu_call call = {.arguments = {first, second, third, fourth, fifth}, .entry = entry};
    if (stub_index < COUNT_OF(gpu_functions))
        return call_gpu_function(find_linked_function(stub_index, entry), &gpu_functions[stub_index], &call);
    auto target = &trampoline_targets[stub_index - COUNT_OF(gpu_functions)];
    return call_gpu_function(load_relaxed(&target->function), load_relaxed(&target->descriptor), &call);
}

bool intercept_gpu_lookup(void *handle, const char *name, void **address)
{
    const struct gpu_function *descriptor = name[0] == 'c' || name[0] == 'h' ? find_gpu_function(name, "") : NULL;
    if (!descriptor)
        return false;
    /* A program that probes for a GPU runtime must not find the shim's stub instead. */
    void *function = call_real_dlsym(handle, name);
    if (function && get_module_base(function) == get_module_base(loaded_shim))
        function = call_real_dlsym(RTLD_NEXT, name);
    *address = function && is_tracking_enabled() ? assign_gpu_trampoline(function, descriptor) : function;
    return true;
}
