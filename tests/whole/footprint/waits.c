/* Measures how often the pool synchronizes or allocates on a simulated device, and how much it reserves. */
#include "support.h"

static struct mock *create_device(stow_memory_type type)
{
    return create_mock("gpu", (struct mock_options){.type = type, .has_synchronize = 1});
}

static void use_temporary(struct mock *mock, const char *label, size_t size)
{
    void *block = stow_alloc(get_mock_space(mock), label, size);
    REQUIRE(block && stow_release(block) == STOW_OK);
}

static const size_t temporary_sizes[] = {100 * KIB, 3 * MIB / 2, 5 * MIB};

TEST_EACH(step_with_twelve_temporaries_synchronizes_at_most_twice, temporary_sizes)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    for (int step = 0; step < 20; step++) {
        size_t before = get_mock_call_count(mock, MOCK_SYNCHRONIZE);
        for (int i = 0; i < 12; i++)
            use_temporary(mock, stow_labelf("temporary %d", i), temporary_sizes[row]);
        stow_step();
        ck_assert_uint_le(get_mock_call_count(mock, MOCK_SYNCHRONIZE) - before, 2);
    }
}

/* The temporaries total 240 MiB, which exceeds the growth budget that their 20 MiB peak would give to varying sizes. */
TEST(step_with_fixed_sizes_reuses_headers_beyond_growth_budget)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    size_t copy_count = 0;
    for (int step = 0; step < 20; step++, stow_step()) {
        if (step == 3)
            copy_count = get_mock_call_count(mock, MOCK_COPY);
        for (int i = 0; i < 12; i++)
            use_temporary(mock, stow_labelf("temporary %d", i), 20 * MIB);
    }
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_COPY), copy_count);
}

TEST(varying_block_size_rarely_allocates_device_memory)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    uint64_t random = 1;
    for (int step = 0; step < 400; step++) {
        use_temporary(mock, "particles", 100 * MIB + generate_random(&random) % (300 * MIB));
        stow_step();
    }
    ck_assert_uint_le(get_mock_call_count(mock, MOCK_ALLOCATE), 400 / 20);
}

TEST(realloc_in_small_steps_bounds_reserved_memory)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    void *arrays[200];
    size_t size = 200000, peak_bytes = 0;
    for (size_t i = 0; i < COUNT(arrays); i++)
        arrays[i] = stow_alloc(get_mock_space(mock), "particles", size);
    for (; size < 300000; stow_step()) {
        size += 10000;
        for (size_t i = 0; i < COUNT(arrays); i++) {
            REQUIRE((arrays[i] = stow_realloc(arrays[i], size)));
            peak_bytes = get_mock_allocated_bytes(mock) > peak_bytes ? get_mock_allocated_bytes(mock) : peak_bytes;
        }
    }
    ck_assert_uint_le(peak_bytes, COUNT(arrays) * size * 3 / 2);
    for (size_t i = 0; i < COUNT(arrays); i++)
        stow_release(arrays[i]);
}

TEST(sync_failure_prevents_reuse_of_released_blocks)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    char *addresses[12];
    inject_mock_failures(mock, MOCK_SYNCHRONIZE, 0, SIZE_MAX);
    for (size_t step = 0; step < COUNT(addresses); step++, stow_step()) {
        REQUIRE((addresses[step] = stow_alloc(get_mock_space(mock), "flux", 64 * MIB)));
        for (size_t earlier = 0; earlier < step; earlier++)
            ck_assert_ptr_ne(addresses[earlier], addresses[step]);
        assert_ok(stow_release(addresses[step]));
    }
    ck_assert_uint_gt(get_mock_call_count(mock, MOCK_SYNCHRONIZE), 0);
}

TEST(small_pinned_blocks_cause_no_synchronization)
{
    struct mock *mock = create_device(STOW_MEMORY_PINNED);
    for (int step = 0; step < 1000; step++, stow_step())
        use_temporary(mock, "message", 4 * KIB);
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_SYNCHRONIZE), 0);
}

SCENARIO(print_blocking_call_count)
{
    struct mock *mock = create_device(STOW_MEMORY_DEVICE);
    uint64_t random = 1;
    for (int step = 0; step < 100; step++, stow_step())
        use_temporary(mock, argument, MIB + generate_random(&random) % (400 * MIB));
    printf("%zu", get_mock_call_count(mock, MOCK_SYNCHRONIZE) + get_mock_call_count(mock, MOCK_DEALLOCATE));
}

TEST(device_wait_off_disables_blocking_calls)
{
    ck_assert_str_ne(RUN(print_blocking_call_count, "flux").out, "0");
    ck_assert_str_eq(RUN(print_blocking_call_count, "flux", "STOWAGE_DEVICE_WAIT=off").out, "0");
}
