/* A simulated device space whose streams execute work only during advance_stream() or a wait. */
#ifndef STOWAGE_TESTS_LAZY_SPACE_H
#define STOWAGE_TESTS_LAZY_SPACE_H

#include <stdbool.h>

#include "support.h"

/* Options for create_lazy_space(). The space never has `queue_fill`, `queue_capture` or `queue_is_out_of_order`. */
enum {
    WITH_FENCES = 1,
    WITH_SYNCHRONIZE = 2
};

struct lazy_space_stats {
    size_t allocation_count, allocated_bytes; /* Calls to `allocate`, and bytes currently allocated. */
    size_t wait_count;                        /* Calls to operations that would block on a real device. */
    size_t queued_copy_count, fence_count, synchronization_count;
};

stow_space *create_lazy_space(int options, size_t capacity);
struct lazy_space_stats get_lazy_space_stats(void);

/* The first kernel sets `size` bytes at `ptr` to `byte`. The second aborts unless they equal `byte`. */
void enqueue_write_kernel(stow_queue *queue, void *ptr, int byte, size_t size);
void enqueue_check_kernel(stow_queue *queue, const void *ptr, int byte, size_t size);

/* Enqueues a kernel that aborts unless the header of `ptr` has `label` and `size`. `label` is not copied. */
void enqueue_header_check_kernel(stow_queue *queue, const void *ptr, const char *label, size_t size);

/* Executes all but the last `remaining_count` items in the stream of `queue`, without notifying Stowage. */
void advance_stream(stow_queue *queue, size_t remaining_count);

#endif
