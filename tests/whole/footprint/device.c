/* Counts the backend calls that the pool makes to a simulated device. */
#include "support.h"

static const int with_synchronize[] = {0, 1};

static struct mock *create_device(int synchronizes, size_t capacity)
{
    return create_mock("gpu", (struct mock_options){
                                  .type = STOW_MEMORY_DEVICE, .capacity = capacity, .has_synchronize = synchronizes});
}

static size_t count_non_sync_calls(struct mock *mock)
{
    return get_mock_call_count(mock, MOCK_ANY) - get_mock_call_count(mock, MOCK_SYNCHRONIZE);
}

/* Allocates temporaries of many labels and sizes: first simultaneously, then sequentially, then two large ones. */
static void run_step(stow_space *space)
{
    void *blocks[300];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(space, stow_labelf("field %zu", i % 40), 100 + i % 7 * 3000);
    for (size_t i = 0; i < COUNT(blocks); i++)
        assert_ok(stow_release(blocks[i * 7 % COUNT(blocks)]));
    for (size_t i = 0; i < 10; i++)
        assert_ok(stow_release(stow_alloc(space, i % 2 ? "left" : "right", 4096)));
    assert_ok(stow_release(stow_alloc(space, "flux", 20 * MIB)));
    assert_ok(stow_release(stow_alloc(space, "residual", 3 * MIB)));
    stow_step();
}

TEST_EACH(repeated_step_makes_only_sync_calls, with_synchronize)
{
    struct mock *mock = create_device(with_synchronize[row], 0);
    run_step(get_mock_space(mock));
    size_t calls = count_non_sync_calls(mock);
    ck_assert_uint_gt(calls, 0);

    for (int step = 0; step < 20; step++)
        run_step(get_mock_space(mock));
    ck_assert_uint_eq(count_non_sync_calls(mock), calls);
    ck_assert_uint_le(get_mock_call_count(mock, MOCK_SYNCHRONIZE), 21 * 5);
}

/* "matrix" exceeds the initial idle limit, and the other two labels could share one chunk. */
static void run_large_step(stow_space *space)
{
    assert_ok(stow_release(stow_alloc(space, "matrix", 1024 * MIB)));
    assert_ok(stow_release(stow_alloc(space, "left", 8 * MIB)));
    assert_ok(stow_release(stow_alloc(space, "right", 8 * MIB)));
    stow_step();
}

TEST_EACH(large_temporaries_need_no_device_calls_after_three_steps, with_synchronize)
{
    struct mock *mock = create_device(with_synchronize[row], 0);
    for (int step = 0; step < 3; step++)
        run_large_step(get_mock_space(mock));
    size_t calls = count_non_sync_calls(mock);

    for (int step = 0; step < 20; step++)
        run_large_step(get_mock_space(mock));
    ck_assert_uint_eq(count_non_sync_calls(mock), calls);
}

static void ignore_error(stow_status, const char *, void *)
{
}

TEST_EACH(alloc_uses_full_capacity_after_small_blocks_are_released, with_synchronize)
{
    static void *blocks[200000];
    stow_space *space = get_mock_space(create_device(with_synchronize[row], 64 * MIB));
    size_t count = 0, bytes = 0;
    stow_set_error_handler(ignore_error, NULL);
    for (size_t size = 1; (blocks[count] = stow_alloc(space, "small", size)); size = size * 7 % 5003) {
        bytes += size;
        REQUIRE(++count < COUNT(blocks));
    }
    ck_assert_uint_gt(bytes, 48 * MIB);
    for (size_t i = 0; i < count; i++)
        REQUIRE(stow_release(blocks[i]) == STOW_OK);

    void *large = stow_alloc(space, "whole", 64 * MIB - KIB);
    ck_assert_ptr_nonnull(large);
    stow_release(large);
}

TEST(small_block_reserves_small_fraction_of_device)
{
    stow_space *space = get_mock_space(create_device(0, 8 * MIB));
    void *small = stow_alloc(space, "small", 100), *large = stow_alloc(space, "large", 7 * MIB);
    ck_assert_ptr_nonnull(small);
    ck_assert_ptr_nonnull(large);
    stow_release(small);
    stow_release(large);
}

TEST_EACH(replacing_growing_arrays_bounds_reserved_memory, with_synchronize)
{
    struct mock *mock = create_device(with_synchronize[row], 0);
    void *arrays[16] = {};
    size_t size = 64 * MIB;
    for (int step = 0; step < 30; step++, size += size * 3 / 100) {
        for (size_t i = 0; i < COUNT(arrays); i++) {
            void *larger = stow_alloc(get_mock_space(mock), "array", size);
            ck_assert_ptr_nonnull(larger);
            stow_release(arrays[i]);
            arrays[i] = larger;
        }
        ck_assert_uint_le(get_mock_allocated_bytes(mock), COUNT(arrays) * size * 3 / 2);
    }
    for (size_t i = 0; i < COUNT(arrays); i++)
        stow_release(arrays[i]);
}

static const struct {
    size_t size;
    int warm_up_steps;
} temporary_cases[] = {{100000, 1}, {MIB, 2}};

TEST_EACH(many_temporaries_need_no_device_calls_after_warm_up, temporary_cases)
{
    struct mock *mock = create_device(1, 0);
    size_t calls = 0;
    for (int step = 0; step < 6; step++) {
        void *blocks[1000];
        if (step == temporary_cases[row].warm_up_steps)
            calls = count_non_sync_calls(mock);
        for (size_t i = 0; i < COUNT(blocks); i++)
            blocks[i] = stow_alloc(get_mock_space(mock), stow_labelf("patch %zu", i), temporary_cases[row].size);
        for (size_t i = 0; i < COUNT(blocks); i++)
            REQUIRE(blocks[i] && stow_release(blocks[i]) == STOW_OK);
        stow_step();
    }
    ck_assert_uint_eq(count_non_sync_calls(mock), calls);
}
