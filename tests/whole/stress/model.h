/*
 * The model of the stress test. A block belongs to one worker at a time, and only that worker accesses its data. Other
 * workers may look it up, retain it and check it, so its reference count is exact only between rounds.
 */
#ifndef STOWAGE_TESTS_STRESS_MODEL_H
#define STOWAGE_TESTS_STRESS_MODEL_H

#include <pthread.h>
#include <stdint.h>

#include "check_macro.h"
#include "full_space.h"

enum {
    WORKER_COUNT = 8,
    SLOT_COUNT = 96,
    EXCHANGE_SLOT_COUNT = 32,
    LABEL_COUNT = 5000, /* Exceeds the number of groups that a thread keeps open. */
    MAX_OPERATIONS = 40,
    SPACE_LIMIT = 1 << 20
};

enum {
    HOST,
    CHILD,
    LIMITED, /* A child of CHILD, limited to SPACE_LIMIT. */
    USER_HOST,
    DEVICE,
    ASYNC_DEVICE,
    PINNED,
    MANAGED,
    SPACE_COUNT
};

struct block {
    char *data; /* NULL if the slot is empty. */
    size_t size, alignment;
    size_t filled_size; /* The first `filled_size` bytes equal `byte`. */
    uint64_t id;
    unsigned refs, flags, label, space;
    unsigned char byte;
};

/* State that a sequence of short-lived threads uses, one thread at a time. */
struct worker {
    uint64_t random, remaining_operations;
    unsigned region_depth;
    stow_queue *queue;
    struct block blocks[SLOT_COUNT];
    uint64_t completed[MAX_OPERATIONS], threads;
};

/* A shared slot through which workers exchange blocks. */
struct exchange_slot {
    pthread_mutex_t lock;
    struct block block;
};

struct operation {
    const char *name;
    void (*run)(struct worker *worker, struct block *block);
    unsigned weight;
};

extern stow_space *spaces[SPACE_COUNT];
extern struct worker workers[WORKER_COUNT];
extern struct exchange_slot exchange_slots[EXCHANGE_SLOT_COUNT];
extern atomic_long live_adoption_count; /* Adopted blocks whose deleter has not run. */
extern const char *dump_path;

/* Terminated by an entry whose `name` is NULL. */
extern const struct operation operations[];

/* The only status that the error handler may receive on this thread. */
extern _Thread_local stow_status expected_report;

uint64_t pick_random_below(struct worker *worker, uint64_t bound);

/* The result is valid until the calling thread's next call. */
const char *format_label(unsigned label);

void verify_bytes(const struct block *block);
stow_record verify_record(const struct block *block);
void release_all_references(struct block *block);

/* Checks every count that Stowage reports against the model. No worker may be running. */
void verify_model(void);

#endif
