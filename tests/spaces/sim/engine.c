/* The simulated driver's initialization and shutdown, its contexts, call counting and fault injection. */
#include "engine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_CALL_NAMES = 128,
    MAX_CONTEXT_DEPTH = 8
};

struct sim_options sim_options = {.device_count = SIM_DEVICE_COUNT, .capacity = (size_t)16 << 30};
struct sim_device sim_devices[SIM_DEVICE_COUNT];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup_condition = PTHREAD_COND_INITIALIZER;
static bool is_initialized, is_shut_down, is_forked_child;
static uint64_t last_context_id;

static struct {
    const char *name;
    size_t count;
} calls[MAX_CALL_NAMES];

static struct {
    const char *call;
    size_t skip_count, count;
    int code;
} fault;

/* LeakSanitizer 12 can crash on the other TLS models in a library that dlopen loads. */
static _Thread_local __attribute__((tls_model("initial-exec"))) int context_stack[MAX_CONTEXT_DEPTH], depth, lock_depth;

/* The lock is recursive, because kernels run under it and call sim_translate_address(). */
static void lock_engine(void)
{
    if (lock_depth++ == 0)
        pthread_mutex_lock(&mutex);
}

static void unlock_engine(void)
{
    if (--lock_depth == 0)
        pthread_mutex_unlock(&mutex);
}

void sim_abort(const char *reason)
{
    fprintf(stderr, "simulated driver: %s\n", reason);
    abort();
}

void sim_wait_for_wakeup(void)
{
    struct timespec deadline = {.tv_sec = time(NULL) + 10};
    if (pthread_cond_timedwait(&wakeup_condition, &mutex, &deadline) != 0)
        sim_abort("deadlock: a call waits for a kernel that never ends");
}

void sim_wake_all(void)
{
    pthread_cond_broadcast(&wakeup_condition);
}

static void count_call(const char *call)
{
    size_t i = 0;
    while (calls[i].name && calls[i].name != call)
        if (++i == MAX_CALL_NAMES - 1)
            sim_abort("too many distinct function names");
    calls[i].name = call;
    calls[i].count++;
}

static bool consume_injected_failure(const char *call)
{
    if (fault.count == 0 || (fault.call && strcmp(fault.call, call) != 0))
        return false;
    if (fault.skip_count > 0) {
        fault.skip_count--;
        return false;
    }
    fault.count--;
    return true;
}

int sim_begin_call(const char *call, enum sim_precondition precondition)
{
    lock_engine();
    if (!call)
        return 0;
    count_call(call);
    if (consume_injected_failure(call))
        return fault.code;
    if (is_shut_down)
        return SIM_DEINITIALIZED;
    if (is_forked_child || (precondition != SIM_NEEDS_NOTHING && !is_initialized))
        return SIM_NOT_INITIALIZED;
    if (precondition != SIM_NEEDS_CONTEXT)
        return 0;
    if (depth == 0)
        return SIM_NO_CONTEXT;
    const struct sim_device *device = &sim_devices[sim_get_current_device()];
    return device->is_active ? device->sticky_error : SIM_CONTEXT_DESTROYED;
}

int sim_end_call(int result)
{
    unlock_engine();
    return result;
}

static void on_fork_child(void)
{
    is_forked_child = is_initialized;
    unlock_engine();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(lock_engine, unlock_engine, on_fork_child);
}

int sim_initialize(void)
{
    const char *error = getenv("SIM_INIT_ERROR"), *capacity = getenv("SIM_CAPACITY");
    if (error)
        return (int)strtol(error, NULL, 10);
    if (capacity)
        sim_options.capacity = strtoull(capacity, NULL, 10);
    if (sim_options.device_count == 0)
        return SIM_NO_DEVICE;
    if (!is_initialized)
        atexit(sim_shut_down);
    is_initialized = true;
    return 0;
}

int sim_check_device(int device)
{
    return device >= 0 && device < sim_options.device_count ? 0 : SIM_INVALID_DEVICE;
}

int sim_get_context_state(int device, unsigned *flags, int *is_active)
{
    if (sim_check_device(device))
        return SIM_INVALID_DEVICE;
    *flags = 0;
    return STORE_RESULT(is_active, sim_devices[device].is_active);
}

int sim_retain_context(int device)
{
    if (sim_check_device(device))
        return SIM_INVALID_DEVICE;
    if (!sim_devices[device].is_active)
        sim_devices[device].context_id = ++last_context_id;
    sim_devices[device].is_active = true;
    sim_devices[device].retain_count++;
    return 0;
}

int sim_release_context(int device)
{
    if (sim_check_device(device))
        return SIM_INVALID_DEVICE;
    if (sim_devices[device].retain_count == 0)
        return SIM_NO_CONTEXT;
    if (--sim_devices[device].retain_count == 0)
        sim_reset_device(device);
    return 0;
}

int sim_push_context(int device)
{
    if (depth == MAX_CONTEXT_DEPTH)
        sim_abort("contexts are pushed and never popped");
    context_stack[depth++] = device;
    return 0;
}

int sim_pop_context(int *device)
{
    if (depth == 0)
        return SIM_NO_CONTEXT;
    *device = context_stack[--depth];
    return 0;
}

int sim_set_current_device(int device)
{
    depth -= depth > 0;
    return device == SIM_NO_LOCATION ? 0 : sim_push_context(device);
}

int sim_get_current_device(void)
{
    return depth ? context_stack[depth - 1] : SIM_NO_LOCATION;
}

int sim_get_context_depth(void)
{
    return depth;
}

size_t sim_get_call_count(const char *call)
{
    size_t count = 0;
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (size_t i = 0; calls[i].name; i++)
        if (!call || strcmp(calls[i].name, call) == 0)
            count += calls[i].count;
    sim_end_call(0);
    return count;
}

void sim_inject_failure(const char *call, size_t skip_count, size_t count, int code)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    fault.call = call;
    fault.skip_count = skip_count;
    fault.count = count;
    fault.code = code;
    sim_end_call(0);
}

void sim_set_sticky_error(int device, int code)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    sim_devices[device].sticky_error = code;
    sim_end_call(0);
}

void sim_reset_device(int device)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    sim_destroy_streams(device);
    sim_free_all(device);
    sim_devices[device].is_active = false;
    sim_end_call(0);
}

void sim_shut_down(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    is_shut_down = true;
    sim_end_call(0);
}

bool sim_is_initialized(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    return sim_end_call(is_initialized);
}

bool sim_is_active(int device)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    return sim_end_call(sim_devices[device].is_active);
}
