/* Parses accelerator space names, loads the modules, and tracks whether their runtimes may still be called. */
#include "spaces/spaces.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "spaces/module.h"

/* Covers the device numbers of the program's SYCL queues, which start at 1000. */
constexpr int MAX_TRACKED_DEVICES = 2048;

constexpr size_t MODULE_PATH_CAPACITY = PATH_MAX + 64;

/* In the order that "device" tries them. OpenMP is last because its devices may be the CPU. */
static struct runtime runtimes[] = {
    {.family = "cuda", .library_prefix = "libcuda.so", .rounds_to_pages = true, .has_shared_memory = true},
    {.family = "hip", .library_prefix = "libamdhip64.so", .has_shared_memory = true},
    /* Intel's libimf uses libm without linking it, and crashes if the two load together. */
    {.family = "sycl", .prerequisite_library = "libm.so.6", .has_shared_memory = true},
    {.family = "omp"},
};

static const struct {
    const char *generic_name, *suffix;
} memory_types[] = {
    [STOW_MEMORY_PINNED] = {"pinned", "-pinned"},
    [STOW_MEMORY_MANAGED] = {"managed", "-managed"},
    [STOW_MEMORY_DEVICE] = {"device", ""},
};

static char library_directory[PATH_MAX];
static _Atomic bool is_exiting;

bool runtime_is_available(const struct runtime *runtime, struct failure *failure)
{
    unsigned activation_depth = load_relaxed(&runtime->activation_fork_depth);
    const char *cause = NULL;
    if (load_relaxed(&is_exiting))
        cause = "the process is exiting, and the device's runtime may have shut down";
    else if (activation_depth != 0 && activation_depth != 1 + get_fork_depth())
        cause = "a forked child cannot use its parent's accelerators";
    if (cause && failure)
        set_failure(failure, STOW_ERR_UNAVAILABLE, "%s", cause);
    return !cause;
}

/* Warns once per process if `device` is the CPU although the program targets a GPU. */
static void warn_on_cpu_fallback(const struct runtime *runtime, int device, bool is_generic_name)
{
    static _Atomic bool is_checked[2], has_warned;
    const struct space_module *module = load_acquire(&runtime->module);
    char cause[256];
    if (module->is_cpu_fallback && !load_relaxed(&has_warned) &&
        !atomic_exchange_explicit(&is_checked[is_generic_name], true, memory_order_relaxed) &&
        module->is_cpu_fallback(device, is_generic_name, cause, sizeof cause) &&
        !atomic_exchange_explicit(&has_warned, true, memory_order_relaxed))
        print_warning("%s:%d gives memory on the CPU, not on the GPU: %s", runtime->family, device, cause);
}

static void on_process_exit(void)
{
    store_relaxed(&is_exiting, true);
}

/* Call after a runtime initializes. Exit handlers run in reverse order, so this one precedes the runtime's shutdown. */
static void register_exit_handler(void)
{
    (void)atexit(on_process_exit);
}

struct runtime *runtime_get_next(struct runtime *previous, stow_memory_type type)
{
    struct runtime *runtime = previous ? previous + 1 : runtimes;
    for (; runtime < runtimes + COUNT_OF(runtimes); runtime++)
        if (type == STOW_MEMORY_DEVICE || runtime->has_shared_memory)
            return runtime;
    return NULL;
}

static bool find_runtime(struct string_slice name, struct device *device)
{
    device->runtime = NULL;
    device->is_generic_name = is_slice_equal(name, memory_types[device->type].generic_name);
    if (device->is_generic_name)
        return true;
    while ((device->runtime = runtime_get_next(device->runtime, device->type))) {
        char space_name[DEVICE_NAME_CAPACITY];
        (void)snprintf(space_name, sizeof space_name, "%s%s", device->runtime->family,
                       memory_types[device->type].suffix);
        if (is_slice_equal(name, space_name))
            return true;
    }
    return false;
}

bool device_parse_name(struct string_slice name, struct device *device)
{
    struct string_slice digits;
    uint64_t number = 0;
    bool has_number = split_slice(name, ':', &name, &digits);
    if (has_number && !parse_number(digits, INT_MAX, &number))
        return false;
    device->number = has_number ? (int)number : CURRENT_DEVICE;
    for (device->type = STOW_MEMORY_PINNED; device->type <= STOW_MEMORY_DEVICE; device->type++)
        if (find_runtime(name, device))
            return true;
    return false;
}

void device_format_name(struct device device, char name[DEVICE_NAME_CAPACITY])
{
    (void)snprintf(name, DEVICE_NAME_CAPACITY, "%s%s:%d", device.runtime->family, memory_types[device.type].suffix,
                   device.number);
}

void loader_init_library_directory(void)
{
    Dl_info info;
    if (dladdr(library_directory, &info) && realpath(info.dli_fname, library_directory))
        *strrchr(library_directory, '/') = '\0';
}

/*
 * Only a device's first space registers an exit handler. Another memory type initializes nothing new, and a later
 * handler would make the device unavailable to the program's handlers that were registered in between. Even creating a
 * view opens a pinned space.
 */
static bool is_first_use(struct device device)
{
    static _Atomic bool is_used[COUNT_OF(runtimes)][MAX_TRACKED_DEVICES];
    return device.number >= MAX_TRACKED_DEVICES ||
           !atomic_exchange_explicit(&is_used[device.runtime - runtimes][device.number], true, memory_order_relaxed);
}

static void format_module_path(const char *name, char path[MODULE_PATH_CAPACITY])
{
    (void)snprintf(path, MODULE_PATH_CAPACITY, "%s/stowage/libstowage-%s.so", library_directory, name);
}

void *loader_open_module(const char *name)
{
    char path[MODULE_PATH_CAPACITY];
    format_module_path(name, path);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

static const struct space_module *load_module(struct runtime *runtime, struct failure *failure)
{
    char path[MODULE_PATH_CAPACITY];
    format_module_path(runtime->family, path);
    if (runtime->prerequisite_library && access(path, F_OK) == 0)
        (void)dlopen(runtime->prerequisite_library, RTLD_NOW | RTLD_LOCAL);
    /* libomptarget leaks memory during initialization. */
    set_leak_checker_disabled(true);
    void *handle = loader_open_module(runtime->family);
    set_leak_checker_disabled(false);
    const struct space_module *module = handle ? dlsym(handle, "stow_module") : NULL;
    if (!module) {
        set_failure(failure, STOW_ERR_UNAVAILABLE, "the %s module is not installed or cannot load: %s", runtime->family,
                    dlerror());
        return NULL;
    }
    if (module->version != MODULE_VERSION) {
        set_failure(failure, STOW_ERR_UNAVAILABLE, "%s is from another version of Stowage", path);
        return NULL;
    }
    store_release(&runtime->module, module);
    return module;
}

/* Loads the module. From then on, a fork or process exit makes `runtime` unavailable. */
static const struct space_module *activate_runtime(struct runtime *runtime, struct failure *failure)
{
    if (!runtime_is_available(runtime, failure))
        return NULL;
    const struct space_module *module = load_acquire(&runtime->module);
    if (!module)
        module = load_module(runtime, failure);
    if (module && load_relaxed(&runtime->activation_fork_depth) == 0) {
        store_relaxed(&runtime->activation_fork_depth, 1 + get_fork_depth());
        register_exit_handler();
    }
    return module;
}

static bool resolve_device_number(const struct space_module *module, struct device *device, struct failure *failure)
{
    if (device->number != CURRENT_DEVICE)
        return true;
    failure->cause[0] = '\0';
    failure->status = module->get_current_device(&device->number, failure->cause, sizeof failure->cause);
    return failure->status == STOW_OK;
}

bool device_resolve(struct device *device, struct failure *failure)
{
    const struct space_module *module = activate_runtime(device->runtime, failure);
    if (!module || !resolve_device_number(module, device, failure))
        return false;
    if (device->is_generic_name && module->is_cpu && module->is_cpu(device->number))
        return set_failure(failure, STOW_ERR_UNAVAILABLE, "%s device %d is a CPU, which is given only by name",
                           device->runtime->family, device->number);
    warn_on_cpu_fallback(device->runtime, device->number, device->is_generic_name);
    return true;
}

bool device_resolve_from_queue(struct device *device, const void *queue, int abi, struct failure *failure)
{
    const struct space_module *module = activate_runtime(device->runtime, failure);
    if (!module)
        return false;
    if (!module->get_queue_device)
        return set_failure(failure, STOW_ERR_INVALID, "%s spaces do not depend on a queue", device->runtime->family);
    failure->cause[0] = '\0';
    failure->status = module->get_queue_device(queue, abi, &device->number, failure->cause, sizeof failure->cause);
    return failure->status == STOW_OK;
}

bool device_open(struct device device, struct backend *backend, struct failure *failure)
{
    const struct space_module *module = load_acquire(&device.runtime->module);
    stow_space_ops ops = {};
    void *self = NULL;
    failure->cause[0] = '\0';
    failure->status =
        module->open_space(device.type, device.number, &ops, &self, failure->cause, sizeof failure->cause);
    if (failure->status != STOW_OK || !backend_init(backend, &ops, self, failure))
        return false;
    backend->runtime = device.runtime;
    if (is_first_use(device))
        register_exit_handler();
    return true;
}

struct library_scan {
    unsigned long long load_count; /* The number of libraries that the process has ever loaded. */
    bool is_loaded[COUNT_OF(runtimes)];
};

static _Atomic unsigned long long scanned_load_count;

static int match_runtime_library(struct dl_phdr_info *info, size_t, void *context)
{
    struct library_scan *scan = context;
    scan->load_count = info->dlpi_adds;
    if (scan->load_count == load_acquire(&scanned_load_count))
        return 1;
    const char *name = basename(info->dlpi_name);
    for (size_t i = 0; i < COUNT_OF(runtimes); i++)
        if (runtimes[i].library_prefix)
            scan->is_loaded[i] |= !strncmp(name, runtimes[i].library_prefix, strlen(runtimes[i].library_prefix));
    return 0;
}

/* Loads the module of each runtime whose vendor library the program has loaded. */
static void load_modules_for_loaded_runtimes(void)
{
    struct library_scan scan = {};
    struct failure ignored_failure;
    /* No Stowage lock is held, because another thread may call Stowage from its own dl_iterate_phdr callback. */
    block_forks();
    dl_iterate_phdr(match_runtime_library, &scan);
    unblock_forks();
    for (size_t i = 0; i < COUNT_OF(runtimes); i++)
        if (scan.is_loaded[i] && !load_acquire(&runtimes[i].module))
            load_module(&runtimes[i], &ignored_failure);
    if (scan.load_count != load_relaxed(&scanned_load_count))
        store_release(&scanned_load_count, scan.load_count);
}

bool device_identify(const void *ptr, struct device *device)
{
    if (load_relaxed(&is_exiting))
        return false;
    load_modules_for_loaded_runtimes();
    for (struct runtime *runtime = runtimes; runtime < runtimes + COUNT_OF(runtimes); runtime++) {
        const struct space_module *module = load_acquire(&runtime->module);
        *device = (struct device){.runtime = runtime};
        if (module && module->identify_pointer && runtime_is_available(runtime, NULL) &&
            module->identify_pointer(ptr, &device->type, &device->number))
            return true;
    }
    return false;
}
