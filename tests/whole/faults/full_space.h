/*
 * A simulated space with every optional operation. It takes no lock and never calls malloc, so it works in the
 * child of a multithreaded fork.
 */
#ifndef STOWAGE_TESTS_FULL_SPACE_H
#define STOWAGE_TESTS_FULL_SPACE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stowage/stowage.h>

enum {
    FULL_SPACE_ASYNC = 1,    /* `synchronize`, `fill`, `copy_pieces`, peers, queues, pinning and hints */
    FULL_SPACE_RESIZABLE = 2 /* `resize` and `discard` */
};

/* Returns NULL if stow_space_create() fails. */
stow_space *create_full_space(const char *name, stow_memory_type type, unsigned features);

/* If set, called before each fallible operation, which fails if the hook returns true. */
extern bool (*full_space_failure_hook)(void);

/* The number of live chunks, queues, fences and pinned ranges in all such spaces. */
extern atomic_long full_space_resource_count;

#endif
