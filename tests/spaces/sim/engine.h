/*
 * The interface between the simulation and a vendor's front end. A result is 0, a sim_error that the front end
 * translates, or a positive vendor error code that a test injected.
 */
#ifndef STOWAGE_TESTS_SIM_ENGINE_H
#define STOWAGE_TESTS_SIM_ENGINE_H

#include <stdint.h>

#include "sim.h"

enum sim_error {
    SIM_INVALID_VALUE = -1,
    SIM_OUT_OF_MEMORY = -2,
    SIM_NOT_INITIALIZED = -3,
    SIM_DEINITIALIZED = -4,
    SIM_NO_DEVICE = -5,
    SIM_INVALID_DEVICE = -6,
    SIM_NO_CONTEXT = -7,
    SIM_CONTEXT_DESTROYED = -8,
    SIM_INVALID_HANDLE = -9,
    SIM_NOT_READY = -10,
    SIM_ILLEGAL_ADDRESS = -11,
    SIM_ALREADY_REGISTERED = -12,
    SIM_NOT_REGISTERED = -13,
    SIM_NOT_SUPPORTED = -14,
    SIM_CAPTURE_UNSUPPORTED = -15,
    SIM_CAPTURE_INVALIDATED = -16,
    SIM_CAPTURE_IMPLICIT = -17,
    SIM_CAPTURED_EVENT = -18
};

enum sim_precondition {
    SIM_NEEDS_NOTHING,
    SIM_NEEDS_DRIVER,
    SIM_NEEDS_CONTEXT
};

/* Acquires the engine's lock and counts `call`. Returns 0 if the call may proceed, and otherwise its error. */
int sim_begin_call(const char *call, enum sim_precondition precondition);

/* Releases the lock, and returns `result`. */
int sim_end_call(int result);

/* The body of a front end's function. Evaluates `work` under the lock, if the call may proceed. */
#define SIM_CALL(name, precondition, work)               \
    __extension__({                                      \
        int error_ = sim_begin_call(name, precondition); \
        sim_end_call(error_ ? error_ : (work));          \
    })

/* Stores `value` in `*out`, and yields success. */
#define STORE_RESULT(out, value) (*(out) = (value), 0)

/* The remaining functions require the lock. */

struct sim_device {
    int retain_count;
    bool is_active;
    int sticky_error;    /* 0, or the result of every call on this device. */
    uint64_t context_id; /* Changes each time the device becomes active. */
};
extern struct sim_device sim_devices[SIM_DEVICE_COUNT];

int sim_initialize(void);
int sim_check_device(int device);
int sim_get_context_state(int device, unsigned *flags, int *is_active);
int sim_retain_context(int device);
int sim_release_context(int device);

/* The thread's context stack. sim_set_current_device() replaces its top entry. */
int sim_push_context(int device);
int sim_pop_context(int *device);
int sim_set_current_device(int device);

int sim_allocate(enum sim_memory_type type, size_t size, void **ptr);
int sim_allocate_pitched(size_t width, size_t row_count, size_t *pitch, void **ptr);
int sim_get_address_range(const void *ptr, void **start, size_t *size);
int sim_get_bus_id(int device, char *bus_id, int capacity);
int sim_get_memory_info(size_t *free_bytes, size_t *total_bytes);
int sim_register_memory(void *ptr, size_t size);

/* SIM_DEVICE also frees managed memory, and SIM_REGISTERED unregisters. */
int sim_free(enum sim_memory_type type, void *ptr);
void sim_free_all(int device);

/* Unlike sim_allocate() and sim_free(), these neither stall nor conflict with a capture. */
int sim_allocate_on_device(enum sim_memory_type type, int device, size_t size, void **ptr);
int sim_free_now(enum sim_memory_type type, void *ptr);

/* Makes the allocation at `ptr` a graph's, which keeps its address but occupies memory only while `is_committed`. */
void sim_set_committed(void *ptr, bool is_committed);

/* During a capture, these add a node to the graph. `pool_device` is SIM_NO_LOCATION for the stream's device. */
int sim_allocate_async(void *stream, int pool_device, size_t size, void **ptr);
int sim_free_async(void *stream, void *ptr);

/* Adds an allocation node that sets `*ptr` or, if `size` is 0, a node that frees `*ptr`. */
int sim_add_memory_node(struct sim_graph *graph, int device, size_t size, void **ptr);

/* An executable graph is a graph too, whose nodes sim_update_graph() sets. Graphs are never freed. */
int sim_create_graph(void **graph);
int sim_update_graph(void *executable, const void *graph);

/* Memory that is known by a handle. Mapped memory and arrays have no accessible contents. */
int sim_create_memory(int device, size_t size, void **handle);
int sim_create_array(size_t width, size_t height, size_t depth, void **handle);
int sim_retain_memory(const void *ptr, void **handle);
int sim_release_memory(void *handle);
int sim_reserve_addresses(size_t size, void **ptr);
void *sim_get_reservation_start(const void *ptr);
int sim_map_memory(void *ptr, size_t size, void *handle);
int sim_unmap_memory(void *ptr, size_t size);

/* Appends `address` to the command buffer. */
void sim_write_command_word(const void *address);

/* Fails if the range extends past the end of its allocation. */
int sim_check_range(const void *ptr, size_t size);
int sim_advise(const void *ptr, size_t size, int advice, int location);
int sim_check_hint(const void *ptr, size_t size, int location);
void sim_record_prefetch(const void *ptr, int location);

int sim_create_stream(bool blocking, void **stream);
int sim_destroy_stream(void *stream);
int sim_synchronize_stream(void *stream);
int sim_synchronize_device(void);
int sim_copy(void *stream, void *dst, const void *src, size_t size);
int sim_copy_synchronously(void *dst, const void *src, size_t size);
int sim_fill(void *stream, void *dst, int byte, size_t size);
int sim_prefetch(void *stream, const void *ptr, size_t size, int location);

int sim_create_event(void **event);
int sim_record_event(void *event, void *stream);
int sim_query_event(void *event);
int sim_destroy_event(void *event);

/* Stores the id of the capture that `stream` is in, or 0. */
int sim_get_capture_id(void *stream, uint64_t *id);

/* Stores the graph that `stream` is being captured into, or NULL. */
int sim_get_capture_graph(void *stream, void **graph);

/* Exchanges the thread's capture mode with `*mode`. CUDA and HIP use the same values. */
int sim_exchange_capture_mode(int *mode);

/* For a call that is unsafe during a capture. Returns 0, or invalidates the captures and returns an error. */
int sim_check_capture_safety(void);

/* Counts a stall, for a call in which a real driver may synchronize the current device. */
void sim_stall_on_device(void);

/* Releases the lock until sim_wake_all(). */
void sim_wait_for_wakeup(void);
void sim_wake_all(void);

/* Discards the pending work of `device`, and destroys its streams and events. */
void sim_destroy_streams(int device);

[[noreturn]] void sim_abort(const char *reason);

#endif
