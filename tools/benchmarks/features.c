/* The workloads for features that only Stowage has. Times are nanoseconds per iteration. */
#include "benchmark.h"

constexpr size_t ROTATING_LABEL_COUNT = 64;

static char **allocate_blocks(size_t block_count, size_t size)
{
    char **blocks = (char **)require_pointer((void *)STOW_NEW(stow_host(), "blocks", char *, block_count));
    for (size_t i = 0; i < block_count; i++)
        blocks[i] = require_pointer(stow_alloc(stow_host(), stow_labelf("block %zu", i % 100), size));
    return blocks;
}

static void release_blocks(char **blocks, size_t block_count)
{
    for (size_t i = 0; i < block_count; i++)
        stow_release(blocks[i]);
    stow_release((void *)blocks);
}

static double time_lookup(size_t block_count, size_t count)
{
    char **blocks = allocate_blocks(block_count, 256);
    uint64_t state = 1;
    stow_record record;
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        if (!stow_lookup(blocks[generate_random_below(&state, block_count)] + i % 256, &record))
            exit_with_error("stow_lookup did not find a live block");
    double time = get_mean_cpu_nanoseconds(start, count);
    release_blocks(blocks, block_count);
    return time;
}

static double time_retain(size_t count)
{
    void *block = require_pointer(stow_alloc(stow_host(), "shared", 64));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        stow_release(stow_retain(block));
    double time = get_mean_cpu_nanoseconds(start, count);
    stow_release(block);
    return time;
}

enum label_kind {
    LABEL_LITERAL,
    LABEL_IN_BUFFER,
    LABEL_ROTATING,
    LABEL_FORMATTED,
    LABEL_UNIQUE
};

/* Inlined so that `kind` is constant. */
[[gnu::always_inline]] static inline double time_pairs(stow_space *space, enum label_kind kind, size_t count)
{
    static char buffers[ROTATING_LABEL_COUNT][16];
    for (size_t i = 0; i < ROTATING_LABEL_COUNT; i++)
        snprintf(buffers[i], sizeof buffers[i], "field %zu", i);
    stow_release(require_pointer(stow_alloc(require_pointer(space), "warm-up", 64)));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++) {
        const char *label = kind == LABEL_LITERAL     ? "benchmark"
                            : kind == LABEL_IN_BUFFER ? buffers[0]
                            : kind == LABEL_ROTATING  ? buffers[i % ROTATING_LABEL_COUNT]
                            : kind == LABEL_FORMATTED ? stow_labelf("field %zu", i % ROTATING_LABEL_COUNT)
                                                      : stow_labelf("field %zu", i);
        stow_release(stow_alloc(space, label, 64));
    }
    return get_mean_cpu_nanoseconds(start, count);
}

static stow_space *get_host_with_limit(void)
{
    stow_space_set_limit(stow_host(), 1024 * MIB);
    return stow_host();
}

/* Repeatedly grows one block from 16 to 512 bytes. */
static double time_small_realloc(size_t count)
{
    void *block = require_pointer(stow_alloc(stow_host(), "growing", 16));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        block = stow_realloc(block, 16 + i % 32 * 16);
    double time = get_mean_cpu_nanoseconds(start, count);
    stow_release(require_pointer(block));
    return time;
}

/* Returns the time per block, when the device's pool has `block_count` idle blocks. */
static double time_among_idle_blocks(size_t block_count)
{
    stow_space *device = require_pointer(stow_space_get("omp:0"));
    double start = 0;
    for (size_t step = 0; step < 4; step++, stow_step()) {
        void **blocks = allocate_pointer_array(block_count);
        start = get_cpu_nanoseconds();
        for (size_t i = 0; i < block_count; i++)
            blocks[i] = require_pointer(stow_alloc(device, stow_labelf("patch %zu", i), 600000));
        release_pointer_array(blocks, block_count);
    }
    return get_mean_cpu_nanoseconds(start, block_count);
}

/* Returns the time per child space, over two steps. */
static double time_child_spaces(size_t child_count)
{
    void **blocks = allocate_pointer_array(child_count);
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < child_count; i++) {
        stow_space *child = require_pointer(stow_space_child(stow_host(), stow_labelf("patch%zu", i)));
        blocks[i] = require_pointer(stow_alloc(child, "cells", 1000));
    }
    stow_step();
    release_pointer_array(blocks, child_count);
    stow_step();
    return get_mean_cpu_nanoseconds(start, child_count);
}

/* For `stowage run` on a program that links Stowage. */
static void run_malloc_pairs(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        void *data = malloc(64);
        escape_pointer(data);
        free(data);
    }
}

static double time_loop(void (*loop)(size_t count), size_t count)
{
    double start = get_cpu_nanoseconds();
    loop(count);
    return get_mean_cpu_nanoseconds(start, count);
}

/* The recorder's worst case: the usage of every label changes in every step. */
static double time_step(size_t count)
{
    char **blocks = allocate_blocks(100, 64);
    double time = 0;
    for (size_t step = 0; step < count; step++) {
        for (size_t i = 0; i < 100; i++)
            blocks[i] = require_pointer(stow_realloc(blocks[i], 64 + (step + i) % 16));
        double start = get_wall_nanoseconds();
        stow_step();
        time += get_wall_nanoseconds() - start;
    }
    release_blocks(blocks, 100);
    return time / (double)count;
}

WORKLOAD("lookup-few", 5000000, time_lookup(1000, count))
WORKLOAD("lookup-many", 5000000, time_lookup(100000, count))
WORKLOAD("retain", 5000000, time_retain(count))
WORKLOAD("label-in-buffer", 5000000, time_pairs(stow_host(), LABEL_IN_BUFFER, count))
WORKLOAD("labels-rotating", 5000000, time_pairs(stow_host(), LABEL_ROTATING, count))
WORKLOAD("labels-formatted", 1000000, time_pairs(stow_host(), LABEL_FORMATTED, count))
WORKLOAD("labels-ever-new", 300000, time_pairs(stow_host(), LABEL_UNIQUE, count))
WORKLOAD("pair-in-child", 2000000, time_pairs(stow_space_child(stow_host(), "child"), LABEL_LITERAL, count))
WORKLOAD("pair-under-limit", 2000000, time_pairs(get_host_with_limit(), LABEL_LITERAL, count))
WORKLOAD("small-realloc", 5000000, time_small_realloc(count))
WORKLOAD("among-idle-blocks", 2000, time_among_idle_blocks(count))
WORKLOAD("many-children", 1600, time_child_spaces(count))
WORKLOAD("pair-in-library", 5000000, time_loop(run_library_pairs, count))
WORKLOAD("malloc-pair", 5000000, time_loop(run_malloc_pairs, count))
WORKLOAD("step", 10000, time_step(count))

/* The orphan search. */

static void *volatile root;

/* Leaks blocks so that the search must scan all reachable memory. A stale copy of an address may hide one of them. */
static double time_orphan_search(size_t unit_count)
{
    constexpr size_t leak_count = 16;
    for (size_t i = 0; i < leak_count; i++)
        require_pointer(stow_alloc(stow_host(), "lost", 64));
    double start = get_cpu_nanoseconds();
    size_t orphan_count = stow_print_orphans(NULL);
    double time = get_mean_cpu_nanoseconds(start, unit_count);
    if (orphan_count == 0 || orphan_count > leak_count)
        exit_with_error("the search found no orphans, or more than were leaked");
    return time;
}

/* Returns the time per byte of floating-point data. */
static double time_array_search(size_t array_count)
{
    constexpr size_t length = 8 * MIB / sizeof(double);
    double **arrays = (double **)require_pointer((void *)STOW_NEW(stow_host(), "arrays", double *, array_count));
    root = (void *)arrays;
    uint64_t state = 1;
    for (size_t i = 0; i < array_count; i++) {
        arrays[i] = require_pointer(STOW_NEW(stow_host(), "field", double, length));
        for (size_t j = 0; j < length; j++)
            arrays[i][j] = (double)generate_random(&state) / 1e19 - 1;
    }
    return time_orphan_search(array_count * length * sizeof(double));
}

/* Returns the time per node of a linked list whose 64-byte nodes are in random order. */
static double time_list_search(size_t node_count)
{
    void **nodes = allocate_pointer_array(node_count + 1);
    uint64_t state = 1;
    for (size_t i = 0; i < node_count; i++) {
        size_t other = generate_random_below(&state, i + 1);
        nodes[i] = nodes[other];
        nodes[other] = require_pointer(stow_calloc(stow_host(), "node", 1, 64));
    }
    root = nodes[0];
    for (size_t i = 0; i < node_count; i++) {
        *(void **)nodes[i] = nodes[i + 1];
        nodes[i] = NULL;
    }
    escape_pointer((void *)nodes);
    free((void *)nodes);
    return time_orphan_search(node_count);
}

WORKLOAD("numbers", 32, time_array_search(count))
WORKLOAD("numbers-tenfold", 320, time_array_search(count))
WORKLOAD("list", 1000000, time_list_search(count))
WORKLOAD("list-tenfold", 10000000, time_list_search(count))
