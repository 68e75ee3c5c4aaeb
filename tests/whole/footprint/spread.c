/* Cache coloring. Equal arrays that start in the same CPU cache set evict each other in a loop. */
#include "support.h"

#define CACHE_SET_COUNT 64
#define CACHE_LINE_SIZE 64
#define ARRAY_COUNT 41

static size_t count_max_arrays_per_set(size_t size)
{
    size_t set_counts[CACHE_SET_COUNT] = {0}, max_count = 0;
    void *arrays[ARRAY_COUNT];
    for (size_t i = 0; i < ARRAY_COUNT; i++) {
        arrays[i] = stow_alloc(stow_host(), "field", size);
        size_t count = ++set_counts[(uintptr_t)arrays[i] / CACHE_LINE_SIZE % CACHE_SET_COUNT];
        max_count = count > max_count ? count : max_count;
    }
    for (size_t i = 0; i < ARRAY_COUNT; i++)
        assert_ok(stow_release(arrays[i]));
    return max_count;
}

/* A set has at least eight ways. Typical array sizes are powers of two, round numbers, or include a halo. */
TEST(equal_arrays_start_in_different_cache_sets)
{
    for (size_t power = 4 * KIB; power <= 16 * MIB; power *= 2) {
        const size_t sizes[] = {power, power - 64, power + 16, power / 1024 * 1000, power * 3 / 2};
        for (size_t i = 0; i < COUNT(sizes); i++) {
            size_t max_count = count_max_arrays_per_set(sizes[i]);
            ck_assert_msg(max_count <= 6, "%zu arrays of %zu bytes share a set", max_count, sizes[i]);
        }
    }
}
