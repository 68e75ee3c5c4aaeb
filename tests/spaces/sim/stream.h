/* Declarations for stream.c and capture.c. The functions require the engine's lock. */
#ifndef STOWAGE_TESTS_SIM_STREAM_H
#define STOWAGE_TESTS_SIM_STREAM_H

#include "engine.h"

struct stream {
    int device;
    bool is_blocking, is_default, is_destroyed;
    struct sim_graph *capture; /* NULL if not captured. */
    uint64_t required_pass;    /* The last mark_stream_work() pass that required this stream's work. */
    struct stream *next;
};

struct event {
    int device;
    size_t pending_record_count;   /* The number of record operations that have not run. */
    struct sim_graph *captured_in; /* NULL if not captured. */
    bool is_destroyed;
    struct event *next;
};

struct work {
    struct stream *stream;
    void (*run)(const struct work *work);
    void *dst;
    const void *src;
    size_t size;
    int value; /* The byte of a fill, or the location of a prefetch. */
    void (*kernel)(void *argument);
    enum sim_memory_type dst_type, src_type;
    bool is_required, is_blocked;
    bool is_memory_node; /* Runs as soon as its graph is launched. */
    struct work *prev, *next;
};

struct sim_graph {
    uint64_t id;
    struct stream *capturing; /* NULL once the capture has ended. */
    bool is_invalidated;
    struct work *work;
    struct sim_graph *next;
};

void *sim_calloc(size_t size);
struct stream *sim_get_stream(void *handle);
int sim_submit(void *handle, struct work description);

/* Each returns 0, or invalidates the captures that forbid the call and returns an error. */
int sim_check_stream_use(const struct stream *stream);
int sim_check_device_synchronization(void);

#endif
