/*
 * Driver calls that a program makes without Stowage. The tests in this directory run on each simulated driver, whose
 * test directory supplies vendor.h for its names and vendor.c for its calls.
 */
#ifndef STOWAGE_TESTS_GPU_PROGRAM_H
#define STOWAGE_TESTS_GPU_PROGRAM_H

#include "sim.h"
#include "support.h"
#include "vendor.h"

/* The vendor's name for one of the errors in vendor.h. */
#define ERROR_NAME(error) STRINGIFY(error)
#define STRINGIFY(text) #text

enum stream_kind {
    BLOCKING,
    NON_BLOCKING
};

extern const char *const space_names[3];

/* Launches a kernel that sets the `size` bytes at `ptr` to `byte`. */
void launch_fill(void *stream, void *ptr, int byte, size_t size);

/* Returns whether a kernel that ran now would read `byte` in all `size` bytes at `ptr`. */
bool is_filled_on_device(const void *ptr, int byte, size_t size);

/* vendor.c defines the remaining functions. */

void set_device(int device);

/* Restores the state of a thread that has never selected a device. */
void clear_current_device(void);

/* Returns whether `device` is current. SIM_NO_LOCATION means the state after clear_current_device(). */
bool is_thread_on_device(int device);

bool reports_active_devices(void);

/* Both use the current device. */
void *allocate_driver_memory(stow_memory_type type, size_t size);
void *create_driver_stream(enum stream_kind kind);

void wait_for_stream(void *stream);
bool try_wait_for_stream(void *stream);
void destroy_stream(void *stream);

#endif
