/* The simulated driver's streams and events, and their pending work. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <utlist.h>

#include "stream.h"

/* Handles are never freed, so that use of a destroyed handle is always detected. */
static struct stream *streams;
static struct event *events;
static struct stream default_streams[SIM_DEVICE_COUNT] = {{.device = 0, .is_default = true},
                                                          {.device = 1, .is_default = true}};
static struct stream per_thread_stream = {.is_blocking = true}; /* One for all threads, on device 0. */
static struct work *pending;                                    /* oldest first */
static struct work *last_launch;
static uint64_t pass;
static size_t stall_count;
static int blocked_thread_count;

void *sim_calloc(size_t size)
{
    void *ptr = calloc(1, size);
    if (!ptr)
        sim_abort("the host is out of memory");
    return ptr;
}

void sim_write_command_word(const void *address)
{
    constexpr size_t WORD_COUNT = 8192;
    static const void **command_buffer;
    static size_t next_index;
    if (!command_buffer)
        command_buffer =
            mmap(NULL, WORD_COUNT * sizeof address, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (command_buffer == MAP_FAILED)
        sim_abort("the host cannot map the command buffer");
    command_buffer[next_index++ % WORD_COUNT] = address;
}

struct stream *sim_get_stream(void *handle)
{
    constexpr uintptr_t PER_THREAD_HANDLE = 2;
    if ((uintptr_t)handle == PER_THREAD_HANDLE)
        return &per_thread_stream;
    struct stream *stream = handle ? handle : &default_streams[sim_get_current_device()];
    if (stream->is_destroyed)
        sim_abort("a destroyed stream was used");
    return stream;
}

static struct event *get_event(void *handle)
{
    struct event *event = handle;
    if (event->is_destroyed)
        sim_abort("a destroyed event was used");
    return event;
}

int sim_submit(void *handle, struct work description)
{
    struct stream *stream = sim_get_stream(handle);
    int error = sim_check_stream_use(stream);
    if (error)
        return error;
    struct work *work = sim_calloc(sizeof *work);
    *work = description;
    work->stream = stream;
    work->dst_type = description.dst_type ? description.dst_type : sim_get_allocation_info(work->dst).type;
    work->src_type = description.src_type ? description.src_type : sim_get_allocation_info(work->src).type;
    sim_write_command_word(work->dst);
    sim_write_command_word(work->src);
    if (stream->capture)
        DL_APPEND(stream->capture->work, work);
    else
        DL_APPEND(pending, work);
    return 0;
}

static bool is_freed(const void *ptr, enum sim_memory_type type)
{
    return type != SIM_UNKNOWN && sim_get_allocation_info(ptr).type != type;
}

static void run_required_work(void)
{
    struct work *work, *next;
    DL_FOREACH_SAFE (pending, work, next) {
        if (!work->is_required)
            continue;
        int *sticky_error = &sim_devices[work->stream->device].sticky_error;
        if (!*sticky_error && (is_freed(work->dst, work->dst_type) || is_freed(work->src, work->src_type)))
            *sticky_error = SIM_ILLEGAL_ADDRESS;
        if (!*sticky_error && work->run)
            work->run(work);
        DL_DELETE(pending, work);
        if (work->kernel) {
            free(last_launch);
            last_launch = work;
        } else {
            free(work);
        }
    }
}

/*
 * Marks the work that `stream` requires, from `newest` backwards. Work in the default stream requires all earlier work
 * in blocking streams, and work in a blocking stream requires all earlier work in the default stream.
 */
static void mark_stream_work(struct stream *stream, const struct work *newest)
{
    struct stream *default_stream = &default_streams[stream->device];
    bool all_blocking = false, has_reached_newest = !newest;
    stream->required_pass = ++pass;
    for (struct work *work = pending ? pending->prev : NULL; work; work = work == pending ? NULL : work->prev) {
        const struct stream *work_stream = work->stream;
        has_reached_newest |= work == newest;
        work->is_required = has_reached_newest && work_stream->device == stream->device &&
                            (work_stream->required_pass == pass || (work_stream->is_blocking && all_blocking));
        all_blocking |= work->is_required && work_stream->is_default;
        if (work->is_required && work_stream->is_blocking)
            default_stream->required_pass = pass;
    }
}

static void mark_device_work(int device)
{
    for (struct work *work = pending; work; work = work->next)
        work->is_required = work->stream->device == device;
}

/* Marks the work of `stream`, or of the current device if `stream` is NULL, and waits until none of it is blocked. */
static void wait_until_unblocked(struct stream *stream)
{
    for (bool first = true, blocked = true; blocked; first = false) {
        bool kernel = blocked = false;
        if (stream)
            mark_stream_work(stream, NULL);
        else
            mark_device_work(sim_get_current_device());
        for (const struct work *work = pending; work; work = work->next) {
            kernel |= work->is_required && (work->kernel || work->is_blocked);
            blocked |= work->is_required && work->is_blocked;
        }
        stall_count += first && kernel;
        if (blocked) {
            blocked_thread_count++;
            sim_wait_for_wakeup();
            blocked_thread_count--;
        }
    }
}

void sim_stall_on_device(void)
{
    wait_until_unblocked(NULL);
}

int sim_synchronize_stream(void *handle)
{
    struct stream *stream = sim_get_stream(handle);
    if (stream->capture)
        stream->capture->is_invalidated = true;
    if (stream->capture || sim_check_capture_safety())
        return SIM_CAPTURE_UNSUPPORTED;
    if (sim_check_stream_use(stream))
        return SIM_CAPTURE_IMPLICIT;
    wait_until_unblocked(stream);
    run_required_work();
    return sim_devices[stream->device].sticky_error;
}

int sim_synchronize_device(void)
{
    if (sim_check_device_synchronization())
        return SIM_CAPTURE_UNSUPPORTED;
    wait_until_unblocked(NULL);
    run_required_work();
    return sim_devices[sim_get_current_device()].sticky_error;
}

void sim_destroy_streams(int device)
{
    mark_device_work(device);
    for (struct work *work = pending; work; work = work->next)
        if (work->is_required)
            *work = (struct work){.stream = work->stream, .is_required = true, .prev = work->prev, .next = work->next};
    run_required_work();
    for (struct stream *stream = streams; stream; stream = stream->next)
        stream->is_destroyed |= stream->device == device;
    for (struct event *event = events; event; event = event->next)
        event->is_destroyed |= event->device == device;
}

int sim_create_stream(bool is_blocking, void **handle)
{
    struct stream *stream = *handle = sim_calloc(sizeof *stream);
    stream->device = sim_get_current_device();
    stream->is_blocking = is_blocking;
    LL_PREPEND(streams, stream);
    return 0;
}

int sim_destroy_stream(void *handle)
{
    if (!handle)
        return SIM_INVALID_HANDLE;
    sim_get_stream(handle)->is_destroyed = true;
    return 0;
}

static void run_copy(const struct work *work)
{
    memcpy(sim_translate_address(work->dst), sim_translate_address(work->src), work->size);
}

int sim_copy(void *stream, void *dst, const void *src, size_t size)
{
    if ((uintptr_t)dst - (uintptr_t)src < size || (uintptr_t)src - (uintptr_t)dst < size)
        sim_abort("the ranges of a copy overlap");
    if (sim_check_range(dst, size) || sim_check_range(src, size))
        return SIM_INVALID_VALUE;
    if (!sim_get_stream(stream)->capture &&
        (sim_get_allocation_info(dst).type == SIM_UNKNOWN || sim_get_allocation_info(src).type == SIM_UNKNOWN))
        wait_until_unblocked(sim_get_stream(stream));
    return sim_submit(stream, (struct work){.run = run_copy, .dst = dst, .src = src, .size = size});
}

int sim_copy_synchronously(void *dst, const void *src, size_t size)
{
    int result = sim_copy(NULL, dst, src, size);
    return result ? result : sim_synchronize_stream(NULL);
}

static void run_fill(const struct work *work)
{
    memset(sim_translate_address(work->dst), work->value, work->size);
}

int sim_fill(void *stream, void *dst, int byte, size_t size)
{
    struct sim_allocation_info memory = sim_get_allocation_info(dst);
    if (memory.type == SIM_UNKNOWN || memory.type == SIM_REGISTERED || sim_check_range(dst, size) ||
        (memory.type == SIM_DEVICE && memory.device != sim_get_stream(stream)->device))
        return SIM_INVALID_VALUE;
    return sim_submit(stream, (struct work){.run = run_fill, .dst = dst, .size = size, .value = byte});
}

static void run_prefetch(const struct work *work)
{
    sim_record_prefetch(work->src, work->value);
}

int sim_prefetch(void *stream, const void *ptr, size_t size, int location)
{
    int result = sim_check_hint(ptr, size, location);
    return result ? result : sim_submit(stream, (struct work){.run = run_prefetch, .src = ptr, .value = location});
}

int sim_create_event(void **handle)
{
    struct event *event = *handle = sim_calloc(sizeof *event);
    event->device = sim_get_current_device();
    LL_PREPEND(events, event);
    return 0;
}

static void run_event(const struct work *work)
{
    ((struct event *)work->dst)->pending_record_count--;
}

int sim_record_event(void *event, void *stream)
{
    if (get_event(event)->device != sim_get_stream(stream)->device)
        return SIM_INVALID_HANDLE;
    if ((get_event(event)->captured_in = sim_get_stream(stream)->capture))
        return 0;
    int result = sim_submit(stream, (struct work){.run = run_event, .dst = event});
    get_event(event)->pending_record_count += result == 0;
    return result;
}

int sim_query_event(void *event)
{
    if (get_event(event)->captured_in) {
        get_event(event)->captured_in->is_invalidated = true;
        return SIM_CAPTURED_EVENT;
    }
    if (sim_check_capture_safety())
        return SIM_CAPTURE_UNSUPPORTED;
    return get_event(event)->pending_record_count ? SIM_NOT_READY : 0;
}

int sim_destroy_event(void *event)
{
    get_event(event)->is_destroyed = true;
    return 0;
}

static void run_kernel(const struct work *work)
{
    work->kernel(work->dst);
}

void sim_launch_kernel(void *stream, void (*kernel)(void *argument), void *argument)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    if (!stream && sim_get_current_device() == SIM_NO_LOCATION)
        sim_abort("a kernel was launched with no current context");
    sim_end_call(sim_submit(stream, (struct work){.run = run_kernel, .kernel = kernel, .dst = argument}));
}

void sim_run_all_work(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (struct work *work = pending; work; work = work->next) {
        if (work->is_blocked)
            sim_abort("sim_run_all_work() was called with a blocked kernel");
        work->is_required = true;
    }
    run_required_work();
    sim_end_call(0);
}

void sim_run_lagging_stream(void *handle, size_t lag)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    struct stream *stream = sim_get_stream(handle);
    const struct work *work = pending ? pending->prev : NULL;
    for (; work && (lag > 0 || work->stream != stream); work = work == pending ? NULL : work->prev)
        lag -= lag > 0 && work->stream == stream && work->kernel;
    if (work) {
        mark_stream_work(stream, work);
        run_required_work();
    }
    sim_end_call(0);
}

void sim_block_stream(void *stream)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    sim_end_call(sim_submit(stream, (struct work){.is_blocked = true}));
}

void sim_unblock_streams(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (struct work *work = pending; work; work = work->next)
        work->is_blocked = false;
    sim_wake_all();
    sim_end_call(0);
}

int sim_get_blocked_thread_count(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    return sim_end_call(blocked_thread_count);
}

size_t sim_get_stall_count(void)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    size_t count = stall_count;
    sim_end_call(0);
    return count;
}

size_t sim_get_pending_count(void)
{
    size_t count = 0;
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (const struct work *work = pending; work; work = work->next)
        count++;
    sim_end_call(0);
    return count;
}

size_t sim_get_stream_count(void)
{
    size_t count = 0;
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (const struct stream *stream = streams; stream; stream = stream->next)
        count += !stream->is_destroyed;
    sim_end_call(0);
    return count;
}

size_t sim_get_event_count(void)
{
    size_t count = 0;
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (const struct event *event = events; event; event = event->next)
        count += !event->is_destroyed;
    sim_end_call(0);
    return count;
}
