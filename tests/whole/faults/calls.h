/* The calls into which faults are injected, and the scenario in which each is made. */
#ifndef STOWAGE_TESTS_CALLS_H
#define STOWAGE_TESTS_CALLS_H

#include "check_macro.h"
#include "full_space.h"

enum {
    SMALL = 6000,
    LARGE = 600000, /* Large enough for a dedicated chunk. */
    PATTERN = 0x5a
};

/* The arguments of a call. Every resource that remains here afterwards is released. */
extern struct scenario {
    stow_space *space, *other_space; /* `other_space` is a device without peers. */
    char *small, *large;             /* In `space`, filled with PATTERN. */
    char *source;                    /* In `other_space`, filled with PATTERN. */
    char *target;                    /* In `space`. A failed call may have written part of it. */
    stow_queue *queue;
    char *result_block, *extra_reference;
    void *pinned;
    bool bypass_macros; /* Whether to call the function instead of its macro. */
} scenario;

enum call_scope {
    NO_FAILURE_POINTS, /* The sweep fails if such a call reaches a failure point. */
    ON_ONE_SPACE,
    ON_EACH_SPACE
};

struct call {
    const char *exports; /* The exported functions that this call covers, each surrounded by spaces. */
    enum call_scope scope;
    stow_status (*invoke)(void);
    void (*verify)(void); /* Checks the effect of a successful call. May be NULL. */
    void (*set_up)(void); /* May be NULL. */
};

/* Terminated by an entry whose `exports` is NULL. */
extern const struct call calls[];

bool is_filled_with(const void *ptr, size_t size, int byte);

#endif
