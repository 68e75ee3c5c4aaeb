/* Allocation patterns of solvers that are costly on some allocators. Times are nanoseconds, and sizes are MiB. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "benchmark.h"

constexpr size_t MAX_ARRAYS = 40;
constexpr size_t SURVIVOR_LIFETIME_PHASES = 30;

static void *allocate_filled(size_t size)
{
    void *block = memset(require_pointer(ALLOCATE(size)), 0, size);
    escape_pointer(block);
    return block;
}

/* Frees a large block, as most solvers do early. glibc then stops using a separate mapping for each array. */
static void raise_mmap_threshold(void)
{
    void *block = require_pointer(ALLOCATE(16 * MIB));
    escape_pointer(block);
    RELEASE(block);
}

/* Returns the time per cell of a kernel that sums `array_count` arrays of equal size. */
static inline double time_array_sum(size_t array_count, size_t array_bytes)
{
    double *arrays[MAX_ARRAYS + 1];
    size_t cell_count = array_bytes / sizeof(double), sweep_count = 10000000 / cell_count;
    raise_mmap_threshold();
    for (size_t i = 0; i <= array_count; i++)
        arrays[i] = allocate_filled(array_bytes);
    double start = get_cpu_nanoseconds();
    for (size_t sweep = 0; sweep < sweep_count; sweep++, escape_pointer((const void *)arrays)) {
        for (size_t cell = 0; cell < cell_count; cell++) {
            double sum = 0;
#pragma GCC unroll 40
            for (size_t i = 0; i < array_count; i++)
                sum += arrays[i][cell];
            arrays[array_count][cell] = sum;
        }
    }
    double time = get_mean_cpu_nanoseconds(start, sweep_count * cell_count);
    for (size_t i = 0; i <= array_count; i++)
        RELEASE(arrays[i]);
    return time;
}

static pthread_barrier_t work_barrier;

static void *allocate_then_sleep(void *seed)
{
    uint64_t state = (uintptr_t)seed * 2654435761U + 1;
    void *blocks[4] = {};
    for (size_t i = 0; i < 1204; i++) {
        RELEASE(blocks[i % 4]);
        blocks[i % 4] = i < 1200 ? allocate_filled(generate_log_uniform(&state, 64, 13)) : NULL;
    }
    pthread_barrier_wait(&work_barrier);
    pause();
    return NULL;
}

static double measure_idle_threads(size_t thread_count)
{
    pthread_barrier_init(&work_barrier, NULL, (unsigned)thread_count + 1);
    for (size_t i = 0; i < thread_count; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, allocate_then_sleep, (void *)i) != 0)
            exit_with_error("cannot create a thread");
    }
    pthread_barrier_wait(&work_barrier);
    return get_rss_mebibytes();
}

static double measure_untouched_arrays(size_t array_count)
{
    void **arrays = allocate_pointer_array(array_count);
    for (size_t i = 0; i < array_count; i++)
        escape_pointer(arrays[i] = require_pointer(ALLOCATE_ZEROED(40 * MIB)));
    double rss = get_rss_mebibytes();
    release_pointer_array(arrays, array_count);
    return rss;
}

static double time_sparse_writes(size_t step_count)
{
    uint64_t state = 1;
    double start = get_cpu_nanoseconds();
    for (size_t step = 0; step < step_count; step++) {
        char *histogram = require_pointer(ALLOCATE_ZEROED(200 * MIB));
        for (int i = 0; i < 100; i++)
            histogram[generate_random_below(&state, 200 * MIB)]++;
        escape_pointer(histogram);
        RELEASE(histogram);
    }
    return get_mean_cpu_nanoseconds(start, step_count);
}

/* Each phase fills 64 MiB with blocks of similar size, of which 1% outlive the phase. */
static double time_survivors(size_t phase_count)
{
    void *survivors[SURVIVOR_LIFETIME_PHASES] = {};
    uint64_t state = 88172645463325252;
    double start = get_cpu_nanoseconds();
    for (size_t phase = 0; phase < phase_count; phase++) {
        void *temporaries = NULL, **long_lived = &survivors[phase % SURVIVOR_LIFETIME_PHASES];
        release_list(*long_lived);
        *long_lived = NULL;
        size_t min_size = generate_log_uniform(&state, 512, 11);
        for (size_t total = 0, size = 0; total < 64 * MIB; total += size) {
            size = min_size + generate_random_below(&state, min_size / 2);
            push_block(generate_random_below(&state, 100) ? &temporaries : long_lived, allocate_filled(size));
        }
        release_list(temporaries);
    }
    for (size_t i = 0; i < SURVIVOR_LIFETIME_PHASES; i++)
        release_list(survivors[i]);
    return get_mean_cpu_nanoseconds(start, phase_count);
}

static double count_mappings(void)
{
    double line_count = 0;
    FILE *maps = require_pointer(fopen("/proc/self/maps", "r"));
    for (int byte; (byte = fgetc(maps)) != EOF;)
        line_count += byte == '\n';
    fclose(maps);
    return line_count;
}

/* Returns the number of mappings after every second one of `block_count` 600 KiB blocks is released. */
static double measure_hole_mappings(size_t block_count)
{
    void **blocks = allocate_pointer_array(block_count);
    raise_mmap_threshold();
    for (size_t i = 0; i < block_count; i++)
        escape_pointer(blocks[i] = require_pointer(ALLOCATE(600 * KIB)));
    for (size_t i = 0; i < block_count; i += 2) {
        RELEASE(blocks[i]);
        blocks[i] = NULL;
    }
    double mapping_count = count_mappings();
    release_pointer_array(blocks, block_count);
    return mapping_count;
}

WORKLOAD("sum-8", 64000, time_array_sum(8, count))
WORKLOAD("sum-20", 64000, time_array_sum(20, count))
WORKLOAD("sum-40", 64000, time_array_sum(40, count))
WORKLOAD("idle-threads", 256, measure_idle_threads(count))
WORKLOAD("untouched", 500, measure_untouched_arrays(count))
WORKLOAD("sparse-time", 200, time_sparse_writes(count))
WORKLOAD("sparse-peak", 200, (time_sparse_writes(count), get_peak_rss_mebibytes()))
WORKLOAD("survivors-time", 120, time_survivors(count))
WORKLOAD("survivors-peak", 120, (time_survivors(count), get_peak_rss_mebibytes()))
WORKLOAD("holes-mappings", 140000, measure_hole_mappings(count))
WORKLOAD("holes-peak", 140000, (measure_hole_mappings(count), get_peak_rss_mebibytes()))
