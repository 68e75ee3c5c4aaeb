/* The simulated driver's stream-ordered memory, graph nodes, arrays and virtual memory. */
#include <stdlib.h>
#include <sys/mman.h>
#include <utlist.h>

#include "stream.h"

struct physical_memory {
    void *contents;
    size_t reference_count; /* Handles plus mappings. */
};

struct address_range {
    char *start;
    size_t size;
    struct physical_memory *memory; /* NULL for a reservation. */
    struct address_range *next;
};

static struct address_range *ranges;

static void run_allocation_node(const struct work *work)
{
    sim_set_committed(work->dst, work->value);
}

int sim_add_memory_node(struct sim_graph *graph, int device, size_t size, void **ptr)
{
    if (size > 0) {
        int result = sim_allocate_on_device(SIM_DEVICE, device, size, ptr);
        if (result)
            return result;
        sim_set_committed(*ptr, false);
    }
    struct work *node = sim_calloc(sizeof *node);
    *node = (struct work){.run = run_allocation_node, .dst = *ptr, .value = size > 0, .is_memory_node = true};
    DL_APPEND(graph->work, node);
    return 0;
}

int sim_allocate_async(void *handle, int pool_device, size_t size, void **ptr)
{
    struct stream *stream = sim_get_stream(handle);
    int device = pool_device == SIM_NO_LOCATION ? stream->device : pool_device;
    return stream->capture ? sim_add_memory_node(stream->capture, device, size, ptr)
                           : sim_allocate_on_device(SIM_DEVICE, device, size, ptr);
}

int sim_free_async(void *handle, void *ptr)
{
    struct stream *stream = sim_get_stream(handle);
    return stream->capture ? sim_add_memory_node(stream->capture, 0, 0, &ptr) : sim_free_now(SIM_DEVICE, ptr);
}

int sim_create_graph(void **graph)
{
    return STORE_RESULT(graph, sim_calloc(sizeof(struct sim_graph)));
}

int sim_update_graph(void *executable, const void *graph)
{
    return STORE_RESULT(&((struct sim_graph *)executable)->work, ((const struct sim_graph *)graph)->work);
}

int sim_create_memory(int device, size_t size, void **handle)
{
    void *contents;
    int result = sim_allocate_on_device(SIM_DEVICE, device, size, &contents);
    if (result)
        return result;
    struct physical_memory *memory = *handle = sim_calloc(sizeof *memory);
    *memory = (struct physical_memory){contents, 1};
    return 0;
}

/* The handle is freed, so that a later allocation can get the same value. */
int sim_release_memory(void *handle)
{
    struct physical_memory *memory = handle;
    if (!memory)
        return SIM_INVALID_VALUE;
    if (--memory->reference_count == 0) {
        sim_free_now(SIM_DEVICE, memory->contents);
        free(memory);
    }
    return 0;
}

static struct address_range *find_range(const char *ptr, bool is_mapping)
{
    struct address_range *range = ranges;
    while (range && ((range->memory != NULL) != is_mapping || (uintptr_t)ptr - (uintptr_t)range->start >= range->size))
        range = range->next;
    return range;
}

static void add_range(char *start, size_t size, struct physical_memory *memory)
{
    struct address_range *range = sim_calloc(sizeof *range);
    *range = (struct address_range){.start = start, .size = size, .memory = memory};
    LL_PREPEND(ranges, range);
}

int sim_reserve_addresses(size_t size, void **ptr)
{
    *ptr = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*ptr == MAP_FAILED)
        return SIM_OUT_OF_MEMORY;
    add_range(*ptr, size, NULL);
    return 0;
}

void *sim_get_reservation_start(const void *ptr)
{
    const struct address_range *range = find_range(ptr, false);
    return range ? range->start : NULL;
}

int sim_map_memory(void *ptr, size_t size, void *handle)
{
    if (!find_range(ptr, false) || find_range(ptr, true))
        return SIM_INVALID_VALUE;
    ((struct physical_memory *)handle)->reference_count++;
    add_range(ptr, size, handle);
    return 0;
}

int sim_unmap_memory(void *ptr, size_t size)
{
    for (char *next = ptr; next < (char *)ptr + size;) {
        struct address_range *range = find_range(next, true);
        if (!range || range->start != next)
            return SIM_INVALID_VALUE;
        next += range->size;
        sim_release_memory(range->memory);
        LL_DELETE(ranges, range);
        free(range);
    }
    return 0;
}

int sim_retain_memory(const void *ptr, void **handle)
{
    struct address_range *range = find_range(ptr, true);
    if (!range)
        return SIM_INVALID_VALUE;
    range->memory->reference_count++;
    return STORE_RESULT(handle, range->memory);
}

int sim_create_array(size_t width, size_t height, size_t depth, void **handle)
{
    constexpr size_t ELEMENT_SIZE = 4;
    return sim_create_memory(sim_get_current_device(),
                             ELEMENT_SIZE * width * (height ? height : 1) * (depth ? depth : 1), handle);
}

int sim_allocate_pitched(size_t width, size_t row_count, size_t *pitch, void **ptr)
{
    *pitch = (width + 511) / 512 * 512;
    return sim_allocate(SIM_DEVICE, *pitch * row_count, ptr);
}
