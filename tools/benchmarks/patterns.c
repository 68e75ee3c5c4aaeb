/* Allocation patterns that fragment or bloat a heap. Each result is an RSS in MiB, or a ratio. */
#include <sched.h>
#include <stdatomic.h>

#include "benchmark.h"

static void *allocate_filled(const char *label, size_t size)
{
    return memset(require_pointer(stow_alloc(stow_host(), label, size)), 1, size);
}

/* Pushes `block_count` new blocks onto the list at `head`, and returns the new head. */
static void *prepend_blocks(void *head, size_t size, size_t block_count)
{
    for (size_t i = 0; i < block_count; i++)
        push_block(&head, allocate_filled("list", size));
    return head;
}

/* Returns the mean overhead in percent, over four sizes per octave from 1 KiB to 16 MiB. */
static double measure_overhead_from_1k(size_t bytes_per_size)
{
    double sum = 0, size_count = 0;
    release_list(prepend_blocks(NULL, 64, 1));
    for (size_t power = KIB; power <= 16 * MIB; power *= 2) {
        for (size_t size = power; size < 2 * power; size += power / 4 + 1) {
            size_count++;
            stow_space_trim(stow_host());
            size_t block_count = bytes_per_size / size + 1;
            double initial_rss = get_rss_mebibytes();
            void *head = prepend_blocks(NULL, size, block_count);
            sum += (get_rss_mebibytes() - initial_rss) * MIB / (double)(block_count * size) - 1;
            release_list(head);
        }
    }
    return 100 * sum / size_count;
}

static double measure_distinct_labels(size_t label_count)
{
    for (size_t i = 0; i < label_count; i++)
        stow_release(allocate_filled(stow_labelf("particle %zu", i), 64));
    return get_peak_rss_mebibytes();
}

static size_t batch_count;

/* Thread 0 allocates 5 MiB batches of 1 KiB messages, and thread 1 releases them. Only one batch exists at a time. */
static void exchange_messages(size_t thread_index)
{
    static _Atomic(void *) slot;
    bool is_consumer = thread_index == 1;
    for (size_t i = 0; i < batch_count; i++) {
        void *batch;
        while (((batch = atomic_load_explicit(&slot, memory_order_acquire)) == NULL) == is_consumer)
            sched_yield();
        release_list(batch);
        atomic_store_explicit(&slot, is_consumer ? NULL : prepend_blocks(NULL, KIB, 5 * KIB), memory_order_release);
    }
}

static double measure_messages(size_t count)
{
    batch_count = count;
    run_threads(2, exchange_messages);
    return get_peak_rss_mebibytes();
}

static void run_short_thread(size_t thread_index)
{
    void *head = NULL;
    for (size_t size = 16 + thread_index; size < 64 * KIB; size *= 4)
        head = prepend_blocks(head, size, 2);
    release_list(head);
}

static double measure_short_threads(size_t thread_count)
{
    for (size_t i = 0; i < thread_count; i += 4)
        run_threads(4, run_short_thread);
    return get_peak_rss_mebibytes();
}

/* Returns the peak RSS over all phases, as a multiple of `bytes_per_phase`. */
static double measure_phases(size_t bytes_per_phase)
{
    static const size_t sizes[] = {256, 4 * MIB, KIB, 100 * KIB, 4000, 700 * KIB, 20000, 512};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        release_list(prepend_blocks(NULL, sizes[i], bytes_per_phase / sizes[i]));
    return get_peak_rss_mebibytes() * MIB / (double)bytes_per_phase;
}

/* Grows each array by 3% per step. Returns the maximum RSS after any step, as a multiple of the live bytes. */
static double measure_growing_arrays(size_t step_count, bool use_realloc)
{
    constexpr size_t array_count = 8;
    void *arrays[array_count];
    size_t sizes[array_count];
    double max_ratio = 0;
    for (size_t i = 0; i < array_count; i++)
        arrays[i] = allocate_filled("array", sizes[i] = (4 + 2 * i) * MIB);
    for (size_t step = 0; step < step_count; step++) {
        double live_bytes = 0;
        for (size_t i = 0; i < array_count; i++) {
            size_t size = sizes[i] + sizes[i] * 3 / 100;
            if (use_realloc) {
                arrays[i] = require_pointer(stow_realloc(arrays[i], size));
                memset((char *)arrays[i] + sizes[i], 1, size - sizes[i]);
            } else {
                void *old_array = arrays[i];
                arrays[i] = allocate_filled("array", size);
                stow_release(old_array);
            }
            live_bytes += (double)(sizes[i] = size);
        }
        double ratio = get_rss_mebibytes() * MIB / live_bytes;
        max_ratio = ratio > max_ratio ? ratio : max_ratio;
    }
    for (size_t i = 0; i < array_count; i++)
        stow_release(arrays[i]);
    return max_ratio;
}

/* Returns the RSS after `block_count` blocks are released and the space is trimmed. */
static double measure_many_blocks(size_t block_count)
{
    void *head = prepend_blocks(NULL, 16, block_count);
    stow_usage usage;
    stow_space_usage(stow_host(), &usage);
    if (usage.live_count != block_count || stow_print_records(NULL, stow_host(), 0) != block_count)
        exit_with_error("the number of live blocks is wrong");
    release_list(head);
    stow_space_trim(stow_host());
    return get_rss_mebibytes();
}

WORKLOAD("overhead-from-1k", 16 * MIB, measure_overhead_from_1k(count))
WORKLOAD("distinct-labels", 5000000, measure_distinct_labels(count))
WORKLOAD("messages", 500, measure_messages(count))
WORKLOAD("short-threads", 10000, measure_short_threads(count))
WORKLOAD("phases", 512 * MIB, measure_phases(count))
WORKLOAD("arrays-reallocated", 40, measure_growing_arrays(count, true))
WORKLOAD("arrays-replaced", 40, measure_growing_arrays(count, false))
WORKLOAD("many-blocks", 10000000, measure_many_blocks(count))
