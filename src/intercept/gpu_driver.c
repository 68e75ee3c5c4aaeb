/* The calls that the interceptor itself makes to CUDA and HIP: queries, and the guard bytes after a device block. */
#include "intercept/intercept.h"

static constexpr size_t MAX_GUARD_SIZE = 64;
static constexpr unsigned char GUARD_BYTE = 0xa5;

/* CU_STREAM_PER_THREAD */
static constexpr uintptr_t PER_THREAD_STREAM = 2;

#define AS_SYMBOL_NAMES(name, cuda_symbol, hip_symbol) {#cuda_symbol, #hip_symbol},
static const char *const symbol_names[][2] = {FOR_EACH_DRIVER_FUNCTION(AS_SYMBOL_NAMES)};

static _Atomic(const char *) library_paths[] = {[VENDOR_CUDA] = "libcuda.so.1", [VENDOR_HIP] = NULL};
static _Atomic(driver_function *) driver_functions[DRIVER_FUNCTION_COUNT][2];

void locate_hip_library(const void *function)
{
    Dl_info library;
    if (!load_acquire(&library_paths[VENDOR_HIP]) && dladdr(function, &library))
        store_release(&library_paths[VENDOR_HIP], strdup(library.dli_fname));
}

static int fail_driver_call(uintptr_t, ...)
{
    return GPU_ERROR_NOT_INITIALIZED;
}

driver_function *get_driver_function(enum gpu_vendor vendor, enum driver_function_index index)
{
    driver_function *function = load_relaxed(&driver_functions[index][vendor]);
    const char *path = function ? NULL : load_acquire(&library_paths[vendor]);
    /* `library` is never closed, so that the cached address stays valid. */
    void *library = path ? NEXT(dlopen)(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library) {
        function = (driver_function *)call_real_dlsym(library, symbol_names[index][vendor]);
        store_relaxed(&driver_functions[index][vendor], function ? function : fail_driver_call);
    }
    return function ? function : fail_driver_call;
}

/* A CUdevice is a handle, which need not equal the ordinal. */
int get_current_gpu(enum gpu_vendor vendor, int default_device)
{
    int current, device;
    if (CALL_DRIVER(vendor, get_current_device, &current) != 0)
        return default_device;
    for (int ordinal = 0; vendor == VENDOR_CUDA && CALL_DRIVER(vendor, get_device, &device, ordinal) == 0; ordinal++)
        if (device == current)
            return ordinal;
    return vendor == VENDOR_HIP ? current : default_device;
}

uintptr_t get_pointer_attribute(enum gpu_vendor vendor, enum pointer_attribute attribute, uintptr_t address,
                                uintptr_t default_value)
{
    uintptr_t value = default_value;
    void *output = &value;
    return CALL_DRIVER(vendor, get_pointer_attributes, 1, &attribute, &output, address) == 0 ? value : default_value;
}

/* Returns false if the query fails. For the legacy stream, that means that using it would invalidate a capture. */
static bool query_capture(enum gpu_vendor vendor, uintptr_t stream, uintptr_t *graph)
{
    int capture_status = 0;
    unsigned long long id;
    bool has_succeeded = CALL_DRIVER(vendor, get_capture_info, stream, &capture_status, &id, graph, NULL, NULL) == 0;
    *graph = has_succeeded && capture_status != 0 ? *graph : 0;
    return has_succeeded;
}

/* The legacy stream cannot be captured, so a null `stream` matters only where it means the per-thread stream. */
uintptr_t get_capture_graph(enum gpu_vendor vendor, uintptr_t stream)
{
    uintptr_t graph = 0;
    if (stream || vendor == VENDOR_CUDA)
        query_capture(vendor, stream ? stream : PER_THREAD_STREAM, &graph);
    return graph;
}

/* Both drivers round to at least 512 bytes, and CUDA rounds a size above 1 MiB to 2 MiB. */
size_t get_gpu_guard_size(enum gpu_vendor vendor, size_t size)
{
    size_t granularity = vendor == VENDOR_CUDA && size > MIB ? 2 * MIB : 512;
    return size > PTRDIFF_MAX ? 0 : min_size(-size % granularity, MAX_GUARD_SIZE);
}

/*
 * The guard is written and read in the legacy stream, which orders the two operations without a stream of Stowage's.
 * Allocation and freeing may already synchronize the device, so the program cannot depend on concurrency there.
 */
bool fill_gpu_guard(enum gpu_vendor vendor, uintptr_t address, size_t guard_size)
{
    uintptr_t graph = 0;
    return query_capture(vendor, 0, &graph) &&
           CALL_DRIVER(vendor, fill_async, address, GUARD_BYTE, guard_size, NULL) == 0;
}

/* Synchronizing the context would also wait for non-blocking streams, but would invalidate a capture in any of them. */
void check_gpu_guard(enum gpu_vendor vendor, const stow_record *block, size_t guard_size, entry_frame_t entry)
{
    unsigned char guard[MAX_GUARD_SIZE];
    uintptr_t address = (uintptr_t)block->data, current = 0, graph = 0;
    if (CALL_DRIVER(vendor, get_context, &current) != 0)
        return;
    uintptr_t owner =
        get_pointer_attribute(vendor, vendor == VENDOR_CUDA ? ATTRIBUTE_CONTEXT : ATTRIBUTE_DEVICE, address, current);
    if (owner != current && CALL_DRIVER(vendor, set_context, owner) != 0)
        return;
    bool is_read = query_capture(vendor, 0, &graph) &&
                   CALL_DRIVER(vendor, copy_to_host, guard, address + block->size, guard_size) == 0;
    if (owner != current)
        CALL_DRIVER(vendor, set_context, current);
    size_t offset = 0;
    while (is_read && offset < guard_size && guard[offset] == GUARD_BYTE)
        offset++;
    if (!is_read || offset == guard_size)
        return;
    const struct site *site = find_callback_site(entry);
    raise_event(&(struct event){.kind = FAULT_OVERRUN,
                                .action = "free",
                                .site = site ? make_site_location(site) : (struct location){},
                                .block = block,
                                .offset = (ptrdiff_t)(block->size + offset)});
}
