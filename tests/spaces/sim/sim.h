/*
 * The control interface of a simulated GPU driver. A front end, such as cuda.c, exports it as a vendor's library.
 * Where the vendor's documentation allows several behaviours, the simulation has the strictest:
 *
 *   - There are two devices. Their memory faults on host access, is initially poisoned, and is aligned to 16 bytes.
 *   - A call with no current context fails, as does every call in a forked child.
 *   - Work in a stream runs only when a synchronization requires it, so a missing one yields wrong data. Host memory
 *     is also read and written only then.
 *   - Freeing runs no work, and work on freed memory is a sticky error. Freeing still counts as a stall, as does a copy
 *     with pageable memory, because a real driver may block in both.
 *   - Device allocations occupy a multiple of 512 bytes, and above 1 MiB a multiple of 2 MiB.
 *   - During a capture, synchronizing the device or the stream fails and invalidates the capture. So does using the
 *     default stream if the captured stream is blocking. So do allocating, freeing, pinning, synchronizing any stream
 *     and querying an event, unless the thread is in relaxed capture mode.
 *   - The driver keeps the program's addresses: in a table on its heap, in a command buffer in a mapping of its own,
 *     and in the parameters of the last launch. The last two keep them after the memory is freed.
 *   - Using a destroyed handle aborts the process.
 *
 * It runs no device code, and cannot show speed, page migration or undocumented behaviour of a real driver.
 */
#ifndef STOWAGE_TESTS_SIM_H
#define STOWAGE_TESTS_SIM_H

#include <stddef.h>

/* A location is a device number, SIM_HOST or SIM_NO_LOCATION. */
enum {
    SIM_DEVICE_COUNT = 2,
    SIM_HOST = -1,
    SIM_NO_LOCATION = -2
};

enum sim_memory_type {
    SIM_UNKNOWN,
    SIM_DEVICE,
    SIM_MANAGED,
    SIM_PINNED,
    SIM_REGISTERED
};

/*
 * Set these before the driver is initialized. Alternatively, the environment variable SIM_CAPACITY sets `capacity`,
 * and SIM_INIT_ERROR sets a vendor error code with which initialization fails.
 */
struct sim_options {
    int device_count;     /* The number of visible devices. */
    size_t capacity;      /* The size of each device's memory, in bytes. */
    size_t foreign_bytes; /* What other processes use of each device. May be changed at any time. */
    bool lacks_managed, lacks_hints;
};
extern struct sim_options sim_options;

/* `call` is a function's unversioned name, such as "cuMemAlloc". NULL matches every function. */
size_t sim_get_call_count(const char *call);

/* After `skip_count` more successful calls to `call`, makes the next `count` return the vendor error `code`. */
void sim_inject_failure(const char *call, size_t skip_count, size_t count, int code);

/* Simulates a kernel fault: the pending work of `device` is discarded, and every call on it returns `code`. */
void sim_set_sticky_error(int device, int code);

/* Destroys the context of `device`, with its memory, streams and events. */
void sim_reset_device(int device);

/* Deinitializes the driver, as process exit does. */
void sim_shut_down(void);

bool sim_is_initialized(void);

/* Returns whether the process has a context on `device`. */
bool sim_is_active(int device);

/* These describe the calling thread's context stack. The device is SIM_NO_LOCATION if that is empty. */
int sim_get_current_device(void);
int sim_get_context_depth(void);

/* Enqueues `kernel` in `stream`, or in the current device's default stream if `stream` is NULL. */
void sim_launch_kernel(void *stream, void (*kernel)(void *argument), void *argument);

/* Returns the host address of the byte at the device address `ptr`. Kernels access memory through this function. */
void *sim_translate_address(const void *ptr);

/* Returns the number of enqueued operations that have not run. */
size_t sim_get_pending_count(void);
void sim_run_all_work(void);

/* Runs the work in `stream` that precedes its last `lag` kernels. */
void sim_run_lagging_stream(void *stream, size_t lag);

/*
 * Launches a kernel that runs until sim_unblock_streams(), like a collective that waits for its peers. A call that
 * depends on that kernel blocks, and aborts the process after ten seconds.
 */
void sim_block_stream(void *stream);
void sim_unblock_streams(void);
int sim_get_blocked_thread_count(void);

/* Returns the number of calls that blocked the host on a kernel, or might have on a real driver. */
size_t sim_get_stall_count(void);

/* Captures `stream` in global mode. sim_end_capture() returns NULL if the capture was invalidated. */
void sim_begin_capture(void *stream);
struct sim_graph *sim_end_capture(void *stream);
void sim_launch_graph(const struct sim_graph *graph, void *stream);

/* While `is_enabled`, a host access to managed memory faults. A real driver would migrate the page. */
void sim_protect_managed_memory(bool is_enabled);

/* These count live resources. Bytes include the driver's rounding. */
size_t sim_get_allocated_bytes(enum sim_memory_type type);
size_t sim_get_used_bytes(int device);
size_t sim_get_stream_count(void);
size_t sim_get_event_count(void);

/* Takes `size` bytes of `device` that no API call returns, as loading a module does. */
void sim_consume_memory(int device, size_t size);

/* An allocation, with its most recent hints. */
struct sim_allocation_info {
    enum sim_memory_type type;
    int device;
    int prefetch_location;
    int advice, advised_location; /* `advice` is the vendor's code. */
};
struct sim_allocation_info sim_get_allocation_info(const void *ptr);

#endif
