/* Capturing a simulated stream into a graph, and the calls that a capture forbids. */
#include <utlist.h>

#include "stream.h"

enum {
    MODE_RELAXED = 2
};

static struct sim_graph *graphs; /* newest first, and never freed */
static _Thread_local __attribute__((tls_model("initial-exec"))) int thread_capture_mode;

/* Returns whether a stream of `device` is being captured. SIM_NO_LOCATION matches any device. */
static bool is_capturing(int device, bool only_blocking, bool should_invalidate)
{
    bool found = false;
    for (struct sim_graph *graph = graphs; graph; graph = graph->next) {
        const struct stream *stream = graph->capturing;
        if (stream && (device == SIM_NO_LOCATION || stream->device == device) &&
            (stream->is_blocking || !only_blocking)) {
            graph->is_invalidated |= should_invalidate;
            found = true;
        }
    }
    return found;
}

int sim_check_capture_safety(void)
{
    bool is_forbidden = thread_capture_mode != MODE_RELAXED && is_capturing(SIM_NO_LOCATION, false, true);
    return is_forbidden ? SIM_CAPTURE_UNSUPPORTED : 0;
}

int sim_check_device_synchronization(void)
{
    return is_capturing(sim_get_current_device(), false, true) ? SIM_CAPTURE_UNSUPPORTED : 0;
}

/* Using the default stream would create a dependency on any blocking stream that is being captured. */
int sim_check_stream_use(const struct stream *stream)
{
    if (stream->is_default && is_capturing(stream->device, true, true))
        return SIM_CAPTURE_IMPLICIT;
    return stream->capture && stream->capture->is_invalidated ? SIM_CAPTURE_INVALIDATED : 0;
}

int sim_get_capture_id(void *handle, uint64_t *id)
{
    const struct stream *stream = sim_get_stream(handle);
    if (stream->is_default && is_capturing(stream->device, true, false))
        return SIM_CAPTURE_IMPLICIT;
    return STORE_RESULT(id, stream->capture ? stream->capture->id : 0);
}

int sim_get_capture_graph(void *handle, void **graph)
{
    uint64_t id;
    int result = sim_get_capture_id(handle, &id);
    return result ? result : STORE_RESULT(graph, sim_get_stream(handle)->capture);
}

int sim_exchange_capture_mode(int *mode)
{
    int previous = thread_capture_mode;
    thread_capture_mode = *mode;
    return STORE_RESULT(mode, previous);
}

void sim_begin_capture(void *handle)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    struct stream *stream = sim_get_stream(handle);
    if (stream->is_default || stream->capture)
        sim_abort("this stream cannot be captured");
    stream->capture = sim_calloc(sizeof *stream->capture);
    *stream->capture = (struct sim_graph){.id = graphs ? graphs->id + 1 : 1, .capturing = stream};
    LL_PREPEND(graphs, stream->capture);
    sim_end_call(0);
}

struct sim_graph *sim_end_capture(void *handle)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    struct stream *stream = sim_get_stream(handle);
    struct sim_graph *graph = stream->capture;
    stream->capture = NULL;
    graph->capturing = NULL;
    return sim_end_call(graph->is_invalidated) ? NULL : graph;
}

void sim_launch_graph(const struct sim_graph *graph, void *stream)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (const struct work *work = graph->work; work; work = work->next) {
        if (work->is_memory_node)
            work->run(work);
        else
            sim_submit(stream, *work);
    }
    sim_end_call(0);
}
