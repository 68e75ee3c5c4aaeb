/* The workloads that run on every allocator. Times are nanoseconds per iteration. */
#include <sched.h>
#include <stdatomic.h>

#include "benchmark.h"

constexpr size_t LARGE_SIZE = 64 * MIB;
constexpr size_t RING_CAPACITY = 1024;

static double time_pair(size_t count)
{
    run_pairs(1000);
    double start = get_cpu_nanoseconds();
    run_pairs(count);
    return get_mean_cpu_nanoseconds(start, count);
}

/* Some allocators release a page when its only block is freed, but a solver's pages contain other live blocks. */
static double time_pair_beside_live(size_t count)
{
    void *live_block = require_pointer(ALLOCATE(64));
    double time = time_pair(count);
    escape_pointer(live_block);
    RELEASE(live_block);
    return time;
}

static size_t iterations_per_thread;

static void run_pairs_on_thread(size_t)
{
    run_pairs(iterations_per_thread);
}

static double time_threads(size_t thread_count, void (*function)(size_t), size_t count)
{
    iterations_per_thread = count;
    double start = get_wall_nanoseconds();
    run_threads(thread_count, function);
    return (get_wall_nanoseconds() - start) / (double)count;
}

static size_t count_available_cpus(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        exit_with_error("sched_getaffinity failed");
    return (size_t)CPU_COUNT(&cpus);
}

static void *allocate_and_touch(size_t size)
{
    char *block = require_pointer(ALLOCATE(size));
    block[0] = 1;
    return block;
}

/* Unlike generate_log_uniform(), each octave includes its upper bound. */
static size_t generate_size(uint64_t *state, size_t min_size, size_t max_size, bool is_log_uniform)
{
    if (is_log_uniform) {
        min_size <<= generate_random_below(state, (size_t)__builtin_ctzl(max_size / min_size));
        max_size = 2 * min_size;
    }
    return min_size + generate_random_below(state, max_size - min_size + 1);
}

/* Inlined so that the size distribution is constant. */
[[gnu::always_inline]] static inline double time_replacement(size_t block_count, size_t min_size, size_t max_size,
                                                             bool is_log_uniform, size_t count)
{
    uint64_t state = 88172645463325252;
    void **blocks = allocate_pointer_array(block_count);
    for (size_t i = 0; i < block_count; i++)
        blocks[i] = allocate_and_touch(generate_size(&state, min_size, max_size, is_log_uniform));
    double start = 0;
    /* The first `block_count` replacements are a warm-up. */
    for (size_t i = 0; i < block_count + count; i++) {
        if (i == block_count)
            start = get_cpu_nanoseconds();
        size_t index = generate_random_below(&state, block_count);
        RELEASE(blocks[index]);
        blocks[index] = allocate_and_touch(generate_size(&state, min_size, max_size, is_log_uniform));
    }
    double time = get_mean_cpu_nanoseconds(start, count);
    release_pointer_array(blocks, block_count);
    return time;
}

static void *fill_large_block(void *block)
{
    escape_pointer(memset(require_pointer(block), 1, LARGE_SIZE));
    return block;
}

static double time_fill_fresh(size_t count)
{
    RELEASE(fill_large_block(ALLOCATE(LARGE_SIZE)));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        RELEASE(fill_large_block(ALLOCATE(LARGE_SIZE)));
    return get_mean_cpu_nanoseconds(start, count);
}

static double time_fill_resident(size_t count)
{
    void *block = fill_large_block(ALLOCATE(LARGE_SIZE));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        fill_large_block(block);
    double time = get_mean_cpu_nanoseconds(start, count);
    RELEASE(block);
    return time;
}

static double time_large_realloc(size_t count)
{
    double time = 0;
    for (size_t i = 0; i < count; i++) {
        void *block = fill_large_block(ALLOCATE(LARGE_SIZE));
        double start = get_cpu_nanoseconds();
        block = require_pointer(REALLOCATE(block, 2 * LARGE_SIZE));
        time += get_mean_cpu_nanoseconds(start, count);
        RELEASE(block);
    }
    return time;
}

/* Thread 0 allocates blocks into a ring buffer, and thread 1 releases them. */
static void transfer_blocks(size_t thread_index)
{
    static _Atomic(void *) ring[RING_CAPACITY];
    bool is_consumer = thread_index == 1;
    for (size_t i = 0; i < iterations_per_thread; i++) {
        _Atomic(void *) *slot = &ring[i % RING_CAPACITY];
        void *block;
        while (((block = atomic_load_explicit(slot, memory_order_acquire)) == NULL) == is_consumer)
            sched_yield();
        atomic_store_explicit(slot, is_consumer ? NULL : allocate_and_touch(64), memory_order_release);
        if (is_consumer)
            RELEASE(block);
    }
}

/* Returns the resident bytes per 64-byte block, excluding the 64. */
static double measure_block_overhead(size_t count)
{
    run_pairs(1);
    double initial_rss = get_rss_mebibytes();
    void *head = NULL;
    for (size_t i = 0; i < count; i++)
        push_block(&head, memset(require_pointer(ALLOCATE(64)), 1, 64));
    double overhead = (get_rss_mebibytes() - initial_rss) * MIB / (double)count - 64;
    release_list(head);
    return overhead;
}

WORKLOAD("pair", 5000000, time_pair(count))
WORKLOAD("pair-beside-live", 5000000, time_pair_beside_live(count))
WORKLOAD("pair-one-thread", 5000000, time_threads(1, run_pairs_on_thread, count))
WORKLOAD("pair-two-threads", 5000000, time_threads(2, run_pairs_on_thread, count))
WORKLOAD("pair-all-threads", 5000000, time_threads(count_available_cpus(), run_pairs_on_thread, count))
WORKLOAD("replace-wide", 300000, time_replacement(100000, 16, 64 * KIB, false, count))
WORKLOAD("replace-wide-logarithmic", 500000, time_replacement(100000, 16, 64 * KIB, true, count))
WORKLOAD("replace-small", 1000000, time_replacement(1000000, 16, KIB, false, count))
WORKLOAD("replace-large", 100000, time_replacement(1000, KIB, 4 * MIB, true, count))
WORKLOAD("fill-fresh", 10, time_fill_fresh(count))
WORKLOAD("fill-resident", 10, time_fill_resident(count))
WORKLOAD("grow", 3, time_large_realloc(count))
WORKLOAD("hand-over", 2000000, time_threads(2, transfer_blocks, count))
WORKLOAD("overhead", 1000000, measure_block_overhead(count))

/* The workloads on OpenMP device 0, through Stowage or through the OpenMP runtime. */
#if defined(WITH_STOWAGE)
#define GET_DEVICE() ((stow_space *)require_pointer(stow_space_get("omp:0")))
#define ALLOCATE_ON_DEVICE(device, size) stow_alloc(device, "benchmark", size)
#define RELEASE_ON_DEVICE(device, ptr) stow_release(ptr)
#define DEVICE_PAIR_COUNT 1000000
#elif defined(WITH_OMP)
#include <omp.h>
#define GET_DEVICE() 0
#define ALLOCATE_ON_DEVICE(device, size) omp_target_alloc(size, device)
#define RELEASE_ON_DEVICE(device, ptr) omp_target_free(ptr, device)
#define DEVICE_PAIR_COUNT 300000
#endif

#ifdef GET_DEVICE
static double time_pair_on_device(size_t count)
{
    auto device = GET_DEVICE();
    RELEASE_ON_DEVICE(device, require_pointer(ALLOCATE_ON_DEVICE(device, 64)));
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count; i++)
        RELEASE_ON_DEVICE(device, ALLOCATE_ON_DEVICE(device, 64));
    return get_mean_cpu_nanoseconds(start, count);
}

/* Replaces the oldest of 64 blocks of 256 bytes to 4 MiB. */
static double time_replace_on_device(size_t count)
{
    constexpr size_t block_count = 64;
    auto device = GET_DEVICE();
    void *blocks[block_count] = {};
    uint64_t state = 1;
    double start = get_cpu_nanoseconds();
    for (size_t i = 0; i < count + block_count; i++) {
        void **block = &blocks[i % block_count];
        RELEASE_ON_DEVICE(device, *block);
        *block = i < count ? require_pointer(ALLOCATE_ON_DEVICE(device, generate_log_uniform(&state, 256, 14))) : NULL;
    }
    return get_mean_cpu_nanoseconds(start, count);
}

WORKLOAD("pair-on-device", DEVICE_PAIR_COUNT, time_pair_on_device(count))
WORKLOAD("replace-on-device", 100000, time_replace_on_device(count))
#endif
