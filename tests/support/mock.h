/*
 * A simulated space. It counts calls, fails on request, and aborts if a call violates the contract of
 * stow_space_ops: a size of 0, a range outside its chunks, or a chunk deallocated with a different size.
 */
#ifndef STOWAGE_TESTS_MOCK_H
#define STOWAGE_TESTS_MOCK_H

#include <stowage/stowage.h>

STOW_BEGIN_DECLS

struct mock;

struct mock_options {
    stow_memory_type type;
    size_t capacity;          /* The maximum bytes allocated at one time; 0 means 16 GiB. */
    size_t misalignment;      /* An offset added to every chunk's address. */
    int is_host_inaccessible; /* Host access faults. STOW_MEMORY_DEVICE implies this. */
    int has_synchronize;      /* Implements `synchronize`. */
    int has_fill;             /* Implements `fill`. */
    int lacks_copy;
};

enum mock_op {
    MOCK_ALLOCATE,
    MOCK_DEALLOCATE,
    MOCK_COPY,
    MOCK_SYNCHRONIZE,
    MOCK_FILL,
    MOCK_ANY /* Any operation. */
};

/* Called at the start of each operation, with no lock held. `ptr` is the address in the space, or NULL. */
typedef void mock_hook(enum mock_op op, const void *ptr, size_t size, void *context);

/* Never returns NULL. A mock is never destroyed. */
struct mock *create_mock(const char *name, struct mock_options options);
stow_space *get_mock_space(const struct mock *mock);

size_t get_mock_call_count(struct mock *mock, enum mock_op op);

/* The total size of the chunks currently allocated from `mock`. */
size_t get_mock_allocated_bytes(struct mock *mock);

/* After `success_count` more calls of `op`, the next `failure_count` return NULL or STOW_ERR_BACKEND. */
void inject_mock_failures(struct mock *mock, enum mock_op op, size_t success_count, size_t failure_count);

/* Call this only while no other thread uses the space. */
void set_mock_hook(struct mock *mock, mock_hook *hook, void *context);

/* Returns the host address of the byte that a kernel sees at `ptr`, or `ptr` if it is not in a mock. */
void *get_host_address(const void *ptr);

STOW_END_DECLS

#endif
