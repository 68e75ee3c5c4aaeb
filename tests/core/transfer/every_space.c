#include <math.h>

#include "support.h"

static constexpr size_t SIZE = 5000;

SPACE_TEST(async_copies_run_in_order_and_retain_their_blocks)
{
    char host_buffer[SIZE];
    stow_queue *queue = stow_queue_create(space);
    char *source = allocate_filled_block(stow_host(), "source", SIZE, 1);
    char *first = stow_alloc(space, "first", SIZE), *second = stow_alloc(space, "second", 2 * SIZE);
    char *other_space_block = stow_alloc(get_test_space("test-device"), "elsewhere", SIZE);
    assert_ok(stow_copy_async(queue, first, source, SIZE));
    stow_release(source);
    stow_release(allocate_filled_block(stow_host(), "source", SIZE, 2));
    assert_ok(stow_copy_async(queue, second, first, SIZE));
    assert_ok(stow_copy_async(queue, second + 7, second, SIZE));
    assert_ok(stow_copy_async(queue, other_space_block, second + 7, SIZE));
    assert_ok(stow_copy_async(queue, first, other_space_block, SIZE));
    assert_ok(stow_copy_async(queue, host_buffer, first, SIZE));
    stow_release(first);
    stow_release(second);
    stow_release(other_space_block);
    assert_ok(stow_queue_wait(queue));
    assert_filled(host_buffer, SIZE, 1);
    assert_live(NULL, 0, 0);
    assert_ok(stow_queue_destroy(queue));
}

SPACE_TEST(copy_async_rejects_invalid_ranges)
{
    char host_buffer[200], *block = stow_alloc(space, "small", 100);
    stow_queue *queue = stow_queue_wrap(space, NULL);
    capture_reports();
    assert_status(stow_copy_async(queue, block, host_buffer, 101), STOW_ERR_BOUNDS);
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"small\"");
    assert_status(stow_copy_async(queue, block, NULL, 1), STOW_ERR_INVALID);
    assert_ok(stow_copy_async(queue, NULL, NULL, 0));
    ck_assert_uint_eq(get_record(block).refs, 1);
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

SPACE_TEST(pin_retains_block_until_unpin)
{
    char *buffer = allocate_filled_block(stow_host(), "buffer", SIZE, 3);
    char *block = stow_alloc(space, "grid", SIZE);
    assert_ok(stow_pin(space, buffer, SIZE));
    assert_status(stow_pin(space, buffer + 10, 1), STOW_ERR_INVALID);
    stow_release(buffer);
    assert_ok(stow_copy(block, buffer, SIZE));
    assert_filled(block, SIZE, 3);
    assert_status(stow_unpin(space, buffer + 1), STOW_ERR_INVALID);
    assert_ok(stow_unpin(space, buffer));
    ck_assert(!stow_lookup(buffer, NULL));
    assert_status(stow_unpin(space, buffer), STOW_ERR_INVALID);
    if (stow_space_type(space) != STOW_MEMORY_HOST)
        assert_status(stow_pin(space, block, SIZE), STOW_ERR_INVALID);
    stow_release(block);
}

SPACE_TEST(pin_and_unpin_accept_empty_range)
{
    char *buffer = stow_alloc(stow_host(), "partitions", SIZE);
    assert_ok(stow_pin(space, NULL, 0));
    assert_ok(stow_pin(space, buffer, 0));
    assert_ok(stow_pin(space, buffer, SIZE));
    assert_ok(stow_unpin(space, NULL));
    assert_ok(stow_unpin(space, buffer));
    assert_ok(stow_unpin(space, buffer));
    assert_status(stow_unpin(space, buffer), STOW_ERR_INVALID);
    stow_release(buffer);
}

SPACE_TEST(advise_and_prefetch_preserve_contents)
{
    char *block = allocate_filled_block(space, "grid", SIZE, 4);
    assert_ok(stow_advise(block, SIZE, STOW_ADVISE_PREFER, space));
    assert_ok(stow_prefetch(NULL, block + 1, SIZE - 1, space));
    assert_ok(stow_prefetch(NULL, block, SIZE, stow_host()));
    assert_ok(stow_advise(block, SIZE, STOW_ADVISE_NO_PREFERENCE, space));
    assert_filled(block, SIZE, 4);
    assert_status(stow_advise(block, SIZE, (stow_advice)0, space), STOW_ERR_INVALID);
    assert_status(stow_prefetch(NULL, block, SIZE, NULL), STOW_ERR_INVALID);
    stow_release(block);
}

SPACE_TEST(convert_works_into_within_and_out_of_space)
{
    size_t count = 150001; /* Exceeds one conversion batch. */
    double *host_buffer = malloc(count * sizeof *host_buffer);
    for (size_t i = 0; i < count; i++)
        host_buffer[i] = i % 1000 ? (double)i - 70000 : NAN;
    char *block = stow_alloc(space, "grid", 8 * count + 1);
    char *other_space_block = stow_alloc(get_test_space("test-device"), "elsewhere", 4 * count);
    assert_ok(stow_convert(block + 1, STOW_F32, host_buffer, STOW_F64, count));
    assert_ok(stow_convert(block + 1, STOW_I64, block + 1, STOW_F32, count));
    assert_ok(stow_convert(other_space_block, STOW_U32, block + 1, STOW_I64, count));
    assert_ok(stow_convert(host_buffer, STOW_F64, other_space_block, STOW_U32, count));
    for (size_t i = 0; i < count; i++)
        REQUIRE(host_buffer[i] == (i % 1000 && i > 70000 ? (double)i - 70000 : 0));

    capture_reports();
    assert_status(stow_convert(block + 2, STOW_I64, host_buffer, STOW_F64, count), STOW_ERR_BOUNDS);
    assert_contains(take_report(STOW_ERR_BOUNDS), "\"grid\"");
    free(host_buffer);
    stow_release(block);
    stow_release(other_space_block);
}

SPACE_TEST(async_alloc_fill_and_release_follow_stream_order)
{
    enum {
        STEP_COUNT = 20,
        MAX_TEMPORARY_SIZE = 5000
    };
    stow_queue *queue = stow_queue_create(space);
    char *results = stow_alloc(space, "results", STEP_COUNT);
    for (size_t step = 0; step < STEP_COUNT; step++) {
        size_t size = MAX_TEMPORARY_SIZE - step % 3 * 100;
        char *block = stow_alloc_async(queue, space, step % 2 ? "flux" : "residual", size);
        assert_ok(stow_memset_async(queue, block, (int)step, size));
        assert_ok(stow_copy_async(queue, results + step, block + size - 1, 1));
        if (step == STEP_COUNT - 1)
            assert_ok(stow_check(block));
        assert_ok(stow_release_async(queue, block));
        assert_live(space, STEP_COUNT, 1);
    }
    assert_ok(stow_queue_destroy(queue));
    for (size_t step = 0; step < STEP_COUNT; step++)
        assert_all_bytes(results + step, 1, (int)step);
    stow_release(results);
}
