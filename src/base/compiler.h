/* Compiler attributes, atomic operations and scope guards. Needs only libc, so the tools can include it too. */
#ifndef STOWAGE_BASE_COMPILER_H
#define STOWAGE_BASE_COMPILER_H

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

static_assert(sizeof(void *) == 8, "Stowage needs 64-bit pointers");

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define COLD __attribute__((noinline, cold))

/* Declares a variable with hidden visibility, so that accesses bypass the GOT. */
#define INTERNAL extern __attribute__((visibility("hidden")))

/* Use only for small variables: dlopen() fails if a library needs much initial-exec TLS. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

#define CACHE_LINE 64
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* 2^64 divided by the golden ratio: the multiplier of Fibonacci hashing. */
static constexpr uint64_t HASH_MULTIPLIER = 0x9e3779b97f4a7c15;

/* Maps `key` to an index in a table of 2^`index_bits` entries. `index_bits` must be from 1 to 64. */
ALWAYS_INLINE size_t hash_to_index(uint64_t key, unsigned index_bits)
{
    return key * HASH_MULTIPLIER >> (64 - index_bits);
}

#define load_relaxed(object) atomic_load_explicit(object, memory_order_relaxed)
#define load_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define store_relaxed(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define store_release(object, value) atomic_store_explicit(object, value, memory_order_release)
#define add_relaxed(object, value) atomic_fetch_add_explicit(object, value, memory_order_relaxed)
#define add_release(object, value) atomic_fetch_add_explicit(object, value, memory_order_release)
#define sub_relaxed(object, value) atomic_fetch_sub_explicit(object, value, memory_order_relaxed)
#define sub_release(object, value) atomic_fetch_sub_explicit(object, value, memory_order_release)
#define compare_exchange_acq_rel(object, expected, value) \
    atomic_compare_exchange_strong_explicit(object, expected, value, memory_order_acq_rel, memory_order_acquire)

/* Adds `value` to `*object` without a locked instruction. Any thread may read `*object`, but only one may write it. */
#define add_single_writer(object, value) store_relaxed(object, load_relaxed(object) + (value))

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* Atomically sets `*maximum` to `value` if `value` is greater. Returns true if `*maximum` changed. */
static inline bool update_atomic_max(_Atomic int64_t *maximum, int64_t value)
{
    int64_t current = load_relaxed(maximum);
    while (current < value)
        if (compare_exchange_acq_rel(maximum, &current, value))
            return true;
    return false;
}

static inline void restore_errno(const int *saved_errno)
{
    errno = *saved_errno;
}

static inline int disable_thread_cancellation(void)
{
    int previous_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_state);
    return previous_state;
}

static inline void restore_thread_cancellation(const int *previous_state)
{
    pthread_setcancelstate(*previous_state, nullptr);
}

/* Restores the current value of errno when the enclosing scope exits. */
#define PRESERVE_ERRNO() [[gnu::cleanup(restore_errno), maybe_unused]] const int errno_guard = errno

/* Disables cancellation of the calling thread until the enclosing scope exits. */
#define DISABLE_CANCELLATION() \
    [[gnu::cleanup(restore_thread_cancellation), maybe_unused]] const int cancel_guard = disable_thread_cancellation()

#endif
