/*
 * The benchmark harness. A program registers workloads, runs the one named on its command line, and prints the result.
 *
 * The allocator under test is selected at compile time, so that every call is direct. Each allocator has a separate
 * program, because linking mimalloc replaces malloc.
 */
#ifndef STOWAGE_BENCH_BENCHMARK_H
#define STOWAGE_BENCH_BENCHMARK_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(WITH_STOWAGE)
#include <stowage/stowage.h>
#define ALLOCATE(size) stow_alloc(stow_host(), "benchmark", size)
#define ALLOCATE_ZEROED(size) stow_calloc(stow_host(), "benchmark", 1, size)
#define REALLOCATE(ptr, size) stow_realloc(ptr, size)
#define RELEASE(ptr) stow_release(ptr)
#elif defined(WITH_MIMALLOC)
#include <mimalloc.h>
#define ALLOCATE(size) mi_malloc(size)
#define REALLOCATE(ptr, size) mi_realloc(ptr, size)
#define RELEASE(ptr) mi_free(ptr)
#elif defined(WITH_TALLOC)
#include <talloc.h>
#define ALLOCATE(size) talloc_named_const(NULL, size, "benchmark")
#define REALLOCATE(ptr, size) talloc_realloc_size(NULL, ptr, size)
#define RELEASE(ptr) talloc_free(ptr)
#elif defined(WITH_KOKKOS)
void *allocate_with_kokkos(size_t size);
void *reallocate_with_kokkos(void *ptr, size_t size);
void release_with_kokkos(void *ptr);
#define ALLOCATE(size) allocate_with_kokkos(size)
#define REALLOCATE(ptr, size) reallocate_with_kokkos(ptr, size)
#define RELEASE(ptr) release_with_kokkos(ptr)
#else
#define ALLOCATE(size) malloc(size)
#define ALLOCATE_ZEROED(size) calloc(1, size)
#define REALLOCATE(ptr, size) realloc(ptr, size)
#define RELEASE(ptr) free(ptr)
#endif

constexpr size_t KIB = 1 << 10;
constexpr size_t MIB = 1 << 20;

/* Registers the workload `name`, whose result is `expression`. In `expression`, `count` is the number on the command
 * line, or `default_count` if there is none. */
#define WORKLOAD(name, default_count, expression) WORKLOAD_WITH_ID(__COUNTER__, name, default_count, expression)
#define WORKLOAD_WITH_ID(...) DEFINE_WORKLOAD(__VA_ARGS__)
#define DEFINE_WORKLOAD(id, name, default_count, expression)       \
    static double run_workload_##id(size_t count)                  \
    {                                                              \
        return expression;                                         \
    }                                                              \
    [[gnu::constructor]] static void register_workload_##id(void)  \
    {                                                              \
        register_workload(name, run_workload_##id, default_count); \
    }

void register_workload(const char *name, double (*run)(size_t count), size_t default_count);

/* The process's CPU time, including system time. Other processes disturb it less than wall time. */
double get_cpu_nanoseconds(void);
double get_wall_nanoseconds(void);

/* The CPU time since `start_nanoseconds`, divided by `count`. */
double get_mean_cpu_nanoseconds(double start_nanoseconds, size_t count);

/* The current anonymous RSS, and the peak of the total RSS. */
double get_rss_mebibytes(void);
double get_peak_rss_mebibytes(void);

/* Calls `function` on `thread_count` concurrent threads, and joins them. */
void run_threads(size_t thread_count, void (*function)(size_t thread_index));

[[noreturn]] void exit_with_error(const char *message);

/* Returns `ptr`, or exits if it is NULL. */
void *require_pointer(void *ptr);

/* Defined in a shared library. Its literals could be unloaded, so Stowage compares them at each call. */
void run_library_pairs(size_t count);

/* Makes the compiler assume that the memory at `ptr` is read and written. */
static inline void escape_pointer(const void *ptr)
{
    __asm__ volatile("" : : "r"(ptr) : "memory");
}

static inline void **allocate_pointer_array(size_t count)
{
    return (void **)require_pointer(calloc(count, sizeof(void *)));
}

/* Releases each of `count` blocks, and frees `blocks`. */
static inline void release_pointer_array(void **blocks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        RELEASE(blocks[i]);
    free((void *)blocks);
}

/* Links `block` into a list through its first word, so that no array of pointers adds to the RSS. */
static inline void push_block(void **head, void *block)
{
    *(void **)block = *head;
    *head = block;
}

static inline void release_list(void *head)
{
    for (void *next; head; head = next) {
        next = *(void **)head;
        RELEASE(head);
    }
}

static inline void run_pairs(size_t count)
{
    for (size_t i = 0; i < count; i++) {
        void *block = ALLOCATE(64);
        escape_pointer(block);
        RELEASE(block);
    }
}

/* Xorshift, so that every allocator gets the same sequence. */
static inline uint64_t generate_random(uint64_t *state)
{
    *state ^= *state << 13;
    *state ^= *state >> 7;
    return *state ^= *state << 17;
}

static inline size_t generate_random_below(uint64_t *state, size_t bound)
{
    return (size_t)((generate_random(state) >> 32) * bound >> 32);
}

/* Returns a size from `min_size` up to, but excluding, `min_size << octave_count`. Each octave is equally likely. */
static inline size_t generate_log_uniform(uint64_t *state, size_t min_size, size_t octave_count)
{
    min_size <<= generate_random_below(state, octave_count);
    return min_size + generate_random_below(state, min_size);
}

#endif
