/*
 * Samples a device's memory use according to its driver. NVML gives the use of this process, on any thread. Without it,
 * or in a container whose pids it does not know, the driver gives the use of the whole device. That call needs a
 * context, so it is made only on a thread of the program whose current device it is.
 */
#include <pthread.h>
#include <stdio.h>

#include "intercept/intercept.h"
#include "recorder/recorder.h"

static constexpr int MAX_DEVICE_COUNT = 64;
static constexpr unsigned MAX_PROCESS_COUNT = 256;

/* Samples take at most 1/32 of the time, and are 1/256 of the elapsed time apart, which bounds the file's size. */
static constexpr uint64_t INTERVAL_PER_COST = 32;
static constexpr uint64_t SAMPLES_PER_RUN = 256;
static constexpr uint64_t MIN_INTERVAL_US = 500;

/* Protected by usage_mutex, except for `is_in_use`. */
static struct sampled_device {
    _Atomic bool is_in_use;
    uint64_t first_time_us, next_time_us, last_cost_us;
    void *nvml_handle;
    struct device_usage usage;
} sampled_devices[2][MAX_DEVICE_COUNT];

static pthread_mutex_t usage_mutex = PTHREAD_MUTEX_INITIALIZER;

/* nvmlProcessInfo_v1_t. The later versions had a different size in some drivers. */
struct nvml_process {
    unsigned pid;
    unsigned long long used_bytes;
};

static int (*list_nvml_processes)(void *handle, unsigned *count, struct nvml_process *processes);

/* Runs before NVML's destructors, during which the watcher thread must not call it. */
static void stop_using_nvml(void)
{
    if (get_fork_depth() == 0 && pthread_mutex_lock(&usage_mutex) == 0) {
        list_nvml_processes = NULL;
        pthread_mutex_unlock(&usage_mutex);
    }
}

static void *find_nvml_handle(const char *bus_id)
{
    void *library = NEXT(dlopen)("libnvidia-ml.so.1", RTLD_LAZY), *handle = NULL;
    int (*initialize)(void) = library ? call_real_dlsym(library, "nvmlInit_v2") : NULL;
    int (*get_handle)(const char *, void **) =
        library ? call_real_dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2") : NULL;
    if (!initialize || !get_handle || initialize() != 0 || get_handle(bus_id, &handle) != 0) {
        (void)dlerror();
        return NULL;
    }
    list_nvml_processes = call_real_dlsym(library, "nvmlDeviceGetComputeRunningProcesses");
    return atexit(stop_using_nvml) == 0 ? handle : NULL;
}

static bool read_process_usage(struct sampled_device *device)
{
    static struct nvml_process processes[MAX_PROCESS_COUNT];
    unsigned count = MAX_PROCESS_COUNT;
    if (!device->nvml_handle || !list_nvml_processes ||
        list_nvml_processes(device->nvml_handle, &count, processes) != 0)
        return false;
    for (unsigned i = 0; i < count; i++) {
        if (processes[i].pid == (unsigned)intercepted_process.pid && processes[i].used_bytes <= MAX_FILE_VALUE) {
            device->usage.used_bytes = processes[i].used_bytes;
            return true;
        }
    }
    return false;
}

/* Reads the current device. In relaxed mode, no driver treats the call as unsafe during a capture. */
static bool read_device_usage(enum gpu_vendor vendor, struct device_usage *usage)
{
    int capture_mode = 2;
    size_t free_bytes, total_bytes;
    bool is_relaxed = CALL_DRIVER(vendor, exchange_capture_mode, &capture_mode) == 0;
    bool has_succeeded = CALL_DRIVER(vendor, get_memory_info, &free_bytes, &total_bytes) == 0;
    if (is_relaxed)
        CALL_DRIVER(vendor, exchange_capture_mode, &capture_mode);
    if (has_succeeded) {
        usage->capacity_bytes = total_bytes;
        usage->used_bytes = total_bytes - free_bytes;
    }
    return has_succeeded;
}

static bool start_sampling(enum gpu_vendor vendor, int ordinal, struct sampled_device *device)
{
    struct device_usage *usage = &device->usage;
    int handle = ordinal;
    if (!read_device_usage(vendor, usage))
        return false;
    (void)snprintf(usage->space, sizeof usage->space, "%s:%d", get_vendor_name(vendor), ordinal);
    if ((vendor == VENDOR_HIP || CALL_DRIVER(vendor, get_device, &handle, ordinal) == 0) &&
        CALL_DRIVER(vendor, get_bus_id, usage->bus_id, (int)sizeof usage->bus_id, handle) == 0 && vendor == VENDOR_CUDA)
        device->nvml_handle = find_nvml_handle(usage->bus_id);
    usage->is_per_process = read_process_usage(device);
    device->first_time_us = get_monotonic_time_us();
    return true;
}

/* Returns the bytes of the space `name`, with its pool's idle memory. Also gives the space its capacity. */
static size_t get_tracked_bytes(const char *name, size_t capacity)
{
    stow_space *space = find_existing_space(name);
    stow_usage usage = {};
    if (space) {
        stow_space_usage(space, &usage);
        store_relaxed(&space->pool->backend.capacity, capacity);
    }
    return max_size(usage.live_bytes, usage.reserved_bytes);
}

/* Requires usage_mutex. */
static void sample_device(enum gpu_vendor vendor, int ordinal, bool is_current)
{
    struct sampled_device *device = &sampled_devices[vendor][ordinal];
    struct device_usage *usage = &device->usage;
    if (!device->first_time_us && !(is_current && start_sampling(vendor, ordinal, device)))
        return;
    uint64_t start_us = get_monotonic_time_us();
    if (start_us < device->next_time_us ||
        !(usage->is_per_process ? read_process_usage(device) : is_current && read_device_usage(vendor, usage)))
        return;
    uint64_t end_us = get_monotonic_time_us();
    /* A single slow call is usually a preemption, which must not suspend sampling. */
    uint64_t cost_us = min_size(end_us - start_us, device->last_cost_us);
    device->last_cost_us = end_us - start_us;
    device->next_time_us = end_us + max_size(max_size(cost_us * INTERVAL_PER_COST, MIN_INTERVAL_US),
                                             (end_us - device->first_time_us) / SAMPLES_PER_RUN);
    /* OpenMP numbers its devices as their driver does. */
    char openmp_space[16];
    (void)snprintf(openmp_space, sizeof openmp_space, "omp:%d", ordinal);
    usage->tracked_bytes =
        get_tracked_bytes(usage->space, usage->capacity_bytes) + get_tracked_bytes(openmp_space, usage->capacity_bytes);
    record_device_usage(usage);
}

static void sample_gpu_usage(bool is_program_thread)
{
    if (get_fork_depth() > 0 || !is_recorder_running() || pthread_mutex_trylock(&usage_mutex) != 0)
        return;
    struct reentrancy_guard guard = enter_started_interceptor();
    for (enum gpu_vendor vendor = VENDOR_CUDA; vendor <= VENDOR_HIP; vendor++) {
        /* Before ROCm 7, any call would clear the thread's last error. */
        bool may_call = is_program_thread && (vendor == VENDOR_CUDA || CALL_DRIVER(vendor, peek_last_error, 0) == 0);
        for (int ordinal = 0; ordinal < MAX_DEVICE_COUNT; ordinal++)
            if (load_relaxed(&sampled_devices[vendor][ordinal].is_in_use))
                sample_device(vendor, ordinal, may_call && get_current_gpu(vendor, -1) == ordinal);
    }
    leave_interceptor(guard);
    pthread_mutex_unlock(&usage_mutex);
}

void record_gpu_use(enum gpu_vendor vendor, bool may_sample)
{
    int ordinal = get_current_gpu(vendor, -1);
    if (ordinal < 0 || ordinal >= MAX_DEVICE_COUNT)
        return;
    store_relaxed(&sampled_devices[vendor][ordinal].is_in_use, true);
    store_relaxed(&device_sampler, sample_gpu_usage);
    if (may_sample)
        sample_gpu_usage(true);
}
