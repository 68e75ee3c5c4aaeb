/* Loads the driver, opens devices, makes them current on any thread, and describes the driver's errors. */
#include "spaces/gpu/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int MAX_DEVICE_COUNT = 256;

/* The result of a call on a device that was reset. No driver uses this code. */
constexpr int ERROR_DEVICE_RESET = INT_MIN;

static _Atomic int device_count;

/* Published without a lock, because a caller may be a constructor that holds the dynamic loader's lock. */
static _Atomic(const struct gpu_device *) devices[MAX_DEVICE_COUNT];

/* LeakSanitizer 12 can crash on the other TLS models in a library that dlopen loads. */
[[gnu::tls_model("initial-exec")]] static thread_local struct {
    int result, device_number;
} last_failure;

static void *open_first_library(const char *const *sonames, int flags)
{
    void *handle = NULL;
    for (; !handle && *sonames; sonames++)
        handle = dlopen(*sonames, RTLD_NOW | RTLD_LOCAL | flags);
    return handle;
}

/* Concurrent callers store the same addresses. The library is never closed. */
bool gpu_bind_library(bool may_load, char *cause, size_t capacity)
{
    if (atomic_load_explicit(&driver_library.is_bound, memory_order_acquire))
        return true;
    /* Prefer the version that the program loaded: a second runtime would not recognize the program's memory. */
    void *handle = open_first_library(driver_library.sonames, RTLD_NOLOAD);
    if (!handle && may_load)
        handle = open_first_library(driver_library.sonames, 0);
    if (!handle) {
        const char *error = dlerror();
        snprintf(cause, capacity, "there is no %s driver: %s", driver_name, error ? error : "");
        return false;
    }
    for (size_t i = 0; driver_library.symbols[i]; i++) {
        void *address = dlsym(handle, driver_library.symbols[i]);
        if (!address && i < driver_library.required_count) {
            snprintf(cause, capacity, "the %s driver is too old: %s", driver_name, dlerror());
            return false;
        }
        atomic_store_explicit(&driver_library.addresses[i], address, memory_order_relaxed);
    }
    atomic_store_explicit(&driver_library.is_bound, true, memory_order_release);
    return true;
}

static void format_error(int result, const char *prefix, char *cause, size_t capacity)
{
    const char *name = driver_get_error_name(result), *description = driver_get_error_string(result);
    const char *suffix =
        driver_classify_error(result) == GPU_ERROR_STICKY
            ? "; this may come from an earlier kernel, and the device stays unusable until the process ends"
            : "";
    if (name && description && strcmp(name, description) != 0)
        snprintf(cause, capacity, "%s: %s (%s)%s", prefix, name, description, suffix);
    else if (name)
        snprintf(cause, capacity, "%s: %s%s", prefix, name, suffix);
    else
        snprintf(cause, capacity, "%s: error %d%s", prefix, result, suffix);
}

static stow_status convert_to_status(int result)
{
    if (result == 0)
        return STOW_OK;
    enum gpu_error_kind kind = result == ERROR_DEVICE_RESET ? GPU_ERROR_OTHER : driver_classify_error(result);
    if (kind == GPU_ERROR_OUT_OF_MEMORY)
        return STOW_ERR_NOMEM;
    return kind == GPU_ERROR_DEINITIALIZED ? STOW_ERR_UNAVAILABLE : STOW_ERR_BACKEND;
}

static stow_status record_result(int device_number, int result)
{
    if (result != 0) {
        last_failure.result = result;
        last_failure.device_number = device_number;
    }
    return convert_to_status(result);
}

stow_status gpu_explain_failure(void *, char *cause, size_t capacity)
{
    char prefix[64];
    snprintf(prefix, sizeof prefix, "%s device %d", driver_name, last_failure.device_number);
    if (last_failure.result == ERROR_DEVICE_RESET)
        snprintf(cause, capacity, "%s was reset, and its memory is gone", prefix);
    else
        format_error(last_failure.result, prefix, cause, capacity);
    return convert_to_status(last_failure.result);
}

static stow_status report_open_failure(int result, const char *prefix, char *cause, size_t capacity)
{
    format_error(result, prefix, cause, capacity);
    return driver_classify_error(result) == GPU_ERROR_STICKY ? STOW_ERR_BACKEND : STOW_ERR_UNAVAILABLE;
}

static stow_status initialize_driver(char *cause, size_t capacity)
{
    if (atomic_load_explicit(&device_count, memory_order_acquire) > 0)
        return STOW_OK;
    if (!gpu_bind_library(true, cause, capacity))
        return STOW_ERR_UNAVAILABLE;
    int count = 0, result = driver_initialize(&count);
    if (result != 0) {
        char prefix[64];
        snprintf(prefix, sizeof prefix, "the %s driver cannot start", driver_name);
        return report_open_failure(result, prefix, cause, capacity);
    }
    if (count <= 0) {
        snprintf(cause, capacity, "there is no %s device", driver_name);
        return STOW_ERR_UNAVAILABLE;
    }
    atomic_store_explicit(&device_count, count < MAX_DEVICE_COUNT ? count : MAX_DEVICE_COUNT, memory_order_release);
    return STOW_OK;
}

stow_status gpu_get_current_device(int *number, char *cause, size_t capacity)
{
    stow_status status = initialize_driver(cause, capacity);
    if (status != STOW_OK)
        return status;
    int result = driver_get_current_device(number);
    return result ? report_open_failure(result, "cannot find the current device", cause, capacity) : STOW_OK;
}

static int switch_context(void *context, struct gpu_scope *scope)
{
    *scope = (struct gpu_scope){};
    int result = driver_get_current_context(&scope->previous_context);
    if (result != 0 || scope->previous_context == context)
        return result;
    result = driver_push_context(context);
    scope->has_pushed_context = result == 0;
    return result;
}

void gpu_relax_capture_mode(struct gpu_scope *scope)
{
    scope->previous_capture_mode = driver_relaxed_capture_mode;
    scope->has_relaxed_capture = driver_exchange_capture_mode(&scope->previous_capture_mode) == 0;
}

static void restore_thread_state(const struct gpu_scope *scope)
{
    int mode = scope->previous_capture_mode;
    if (scope->has_relaxed_capture)
        driver_exchange_capture_mode(&mode);
    if (scope->has_pushed_context)
        driver_pop_context(scope->previous_context);
}

/* A reset destroys `header_stream`, and the driver may then give the addresses of old chunks to the program. */
int gpu_enter_scope(const struct gpu_device *device, struct gpu_scope *scope)
{
    uint64_t context_id = device->context_id;
    int result = switch_context(device->context, scope);
    if (result == 0)
        result = driver_get_context_id(&context_id);
    if (result == 0)
        gpu_relax_capture_mode(scope);
    return result == 0 && context_id != device->context_id ? ERROR_DEVICE_RESET : result;
}

stow_status gpu_leave_scope(const struct gpu_device *device, const struct gpu_scope *scope, int result)
{
    restore_thread_state(scope);
    return record_result(device->number, result);
}

/* Every stream-ordered allocation and release calls this, so it omits the reset check and the capture mode change. */
uint64_t gpu_get_capture_id(const struct gpu_device *device, void *stream)
{
    struct gpu_scope scope;
    bool is_capturing = false;
    uint64_t id = 0;
    if (!stream)
        return 0;
    if (switch_context(device->context, &scope) == 0)
        driver_get_capture_info(stream, &is_capturing, &id);
    restore_thread_state(&scope);
    return is_capturing ? id + 1 : 0;
}

static const struct gpu_device *find_open_device(int number)
{
    return atomic_load_explicit(&devices[number], memory_order_acquire);
}

/* Requires `device->context` to be current. If another thread published first, destroys the new stream. */
static int publish_device(struct gpu_device *device)
{
    const struct gpu_device *expected = NULL;
    int result = driver_get_context_id(&device->context_id);
    if (result == 0)
        result = driver_create_stream(false, &device->header_stream);
    if (result != 0)
        return result;
    device->tool = driver_get_tool();
    if (!atomic_compare_exchange_strong_explicit(&devices[device->number], &expected, device, memory_order_acq_rel,
                                                 memory_order_acquire))
        driver_destroy_stream(device->header_stream);
    return 0;
}

static int initialize_device(struct gpu_device *device, int number)
{
    struct gpu_scope scope = {};
    *device = (struct gpu_device){.number = number};
    for (stow_memory_type type = STOW_MEMORY_PINNED; type <= STOW_MEMORY_DEVICE; type++)
        device->spaces[type - STOW_MEMORY_PINNED] = (struct gpu_space){device, type};
    int result = driver_get_capabilities(number, &device->capabilities);
    if (result == 0)
        result = driver_retain_context(number, &device->context);
    if (result == 0)
        result = switch_context(device->context, &scope);
    if (result == 0) {
        gpu_relax_capture_mode(&scope);
        result = publish_device(device);
    }
    restore_thread_state(&scope);
    return result;
}

stow_status gpu_open_device(int number, const struct gpu_device **device, char *cause, size_t capacity)
{
    stow_status status = initialize_driver(cause, capacity);
    if (status != STOW_OK)
        return status;
    int count = atomic_load_explicit(&device_count, memory_order_acquire);
    if (number < 0 || number >= count) {
        snprintf(cause, capacity, "there is no %s device %d; the last is %d", driver_name, number, count - 1);
        return STOW_ERR_UNAVAILABLE;
    }
    if ((*device = find_open_device(number)))
        return STOW_OK;
    struct gpu_device *candidate = malloc(sizeof *candidate);
    if (!candidate) {
        snprintf(cause, capacity, "the host is out of memory");
        return STOW_ERR_NOMEM;
    }
    int result = initialize_device(candidate, number);
    if ((*device = find_open_device(number)) != candidate)
        free(candidate);
    return *device ? STOW_OK : report_open_failure(result, "cannot open the device", cause, capacity);
}

/*
 * Synchronizing a context during a capture fails and invalidates the capture. Querying the default stream first has no
 * side effect, and detects the capture of any blocking stream.
 */
static int synchronize_unless_capturing(void)
{
    bool is_capturing;
    uint64_t id;
    int result = driver_get_capture_info(NULL, &is_capturing, &id);
    if (result != 0 && driver_classify_error(result) == GPU_ERROR_CAPTURING)
        return result;
    return driver_synchronize_context();
}

stow_status gpu_synchronize_device(const struct gpu_device *device)
{
    return GPU_CALL(device, synchronize_unless_capturing());
}

/* Retains the context only for this call, because the program may still reset or release device `number`. */
static stow_status synchronize_unopened_device(int number)
{
    struct gpu_scope scope = {};
    void *context;
    if (!driver_is_device_active(number))
        return STOW_OK;
    int result = driver_retain_context(number, &context);
    if (result != 0)
        return record_result(number, result);
    result = switch_context(context, &scope);
    if (result == 0)
        result = synchronize_unless_capturing();
    restore_thread_state(&scope);
    driver_release_context(number);
    return record_result(number, result);
}

/* A device that was reset after Stowage opened it is treated as unopened. */
static stow_status synchronize_other_device(int number)
{
    const struct gpu_device *device = find_open_device(number);
    struct gpu_scope scope = {};
    if (device && gpu_enter_scope(device, &scope) == 0)
        return gpu_leave_scope(device, &scope, synchronize_unless_capturing());
    restore_thread_state(&scope);
    return synchronize_unopened_device(number);
}

stow_status gpu_synchronize_all_devices(const struct gpu_device *first)
{
    int count = atomic_load_explicit(&device_count, memory_order_acquire);
    stow_status status = gpu_synchronize_device(first);
    for (int number = 0; status == STOW_OK && number < count; number++)
        if (number != first->number)
            status = synchronize_other_device(number);
    return status;
}
