/* Stream-ordered allocation and release, on a simulated device whose streams execute lazily. */
#include <pthread.h>

#include "lazy_space.h"

enum {
    SIZE = 3000,
    WITH_ALL = WITH_FENCES | WITH_SYNCHRONIZE
};

static const int space_options[] = {WITH_ALL, WITH_FENCES, WITH_SYNCHRONIZE, 0};
static const char *const labels[] = {"flux", "a much longer label for the residual", "halo"};

static stow_space *space;
static stow_queue *queue, *other_queue;

static void set_up_queues(int options, size_t capacity)
{
    space = create_lazy_space(options, capacity);
    queue = stow_queue_create(space);
    other_queue = stow_queue_create(space);
}

/* Destroying a queue executes its remaining kernels, including those that check memory. */
static void destroy_queues(void)
{
    assert_ok(stow_queue_destroy(other_queue));
    assert_ok(stow_queue_destroy(queue));
}

static void tear_down_space(void)
{
    destroy_queues();
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(get_lazy_space_stats().allocated_bytes, 0);
}

static char *allocate_temporary(stow_queue *target_queue, const char *label, size_t size)
{
    char *block = stow_alloc_async(target_queue, space, label, size);
    REQUIRE(block != NULL);
    enqueue_header_check_kernel(target_queue, block, label, size);
    /* Write the block's last bytes, which may overlap the guard of the next block that reuses the memory. */
    enqueue_write_kernel(target_queue, block + size - size % 64, 7, size % 64);
    return block;
}

static void assert_no_wait_or_allocation_since(struct lazy_space_stats before)
{
    ck_assert_uint_eq(get_lazy_space_stats().wait_count, before.wait_count);
    ck_assert_uint_eq(get_lazy_space_stats().allocation_count, before.allocation_count);
}

/* Tests whether any of 8 new blocks of `size` bytes gets `address`. A NULL `target_queue` selects stow_alloc(). */
static bool is_address_reused(stow_queue *target_queue, const void *address, size_t size)
{
    void *blocks[8];
    bool is_reused = false;
    for (size_t i = 0; i < COUNT(blocks); i++) {
        blocks[i] =
            target_queue ? stow_alloc_async(target_queue, space, "flux", size) : stow_alloc(space, "flux", size);
        is_reused |= blocks[i] == address;
    }
    for (size_t i = 0; i < COUNT(blocks); i++)
        assert_ok(stow_keep(blocks[i]));
    return is_reused;
}

TEST_EACH(steady_state_loop_makes_no_backend_calls, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    struct lazy_space_stats before = {0};
    for (int step = 0; step < 2000; step++) {
        if (step == 3)
            before = get_lazy_space_stats();
        char *outer = allocate_temporary(queue, "outer", 3 * MIB / 2);
        for (size_t i = 0; i < COUNT(labels); i++)
            REQUIRE(stow_release_async(queue, allocate_temporary(queue, labels[i], SIZE)) == STOW_OK);
        REQUIRE(stow_release_async(queue, outer) == STOW_OK);
        stow_step();
    }
    assert_no_wait_or_allocation_since(before);
    ck_assert_uint_eq(get_lazy_space_stats().wait_count, 0);
    ck_assert_uint_eq(get_lazy_space_stats().queued_copy_count, before.queued_copy_count);
    ck_assert_uint_eq(get_lazy_space_stats().fence_count, before.fence_count);
    tear_down_space();
}

TEST(repeated_sizes_of_one_label_need_no_header_writes)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    size_t copy_count = 0;
    for (int step = 0; step < 20; step++) {
        if (step == 2)
            copy_count = get_lazy_space_stats().queued_copy_count;
        for (size_t i = 0; i < 12; i++)
            REQUIRE(stow_release_async(queue, allocate_temporary(queue, "tensor", 2 * MIB - i * 100 * KIB)) == STOW_OK);
    }
    ck_assert_uint_eq(get_lazy_space_stats().queued_copy_count, copy_count);
    ck_assert_uint_eq(get_lazy_space_stats().wait_count, 0);
    tear_down_space();
}

TEST_EACH(alloc_async_with_varying_sizes_reaches_steady_state, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    struct lazy_space_stats before = {0};
    uint64_t seed = 1;
    for (int step = 0; step < 1000; step++) {
        if (step == 100)
            before = get_lazy_space_stats();
        size_t size = MIB + generate_random(&seed) % (3 * MIB);
        REQUIRE(stow_release_async(queue, allocate_temporary(queue, "particles", size)) == STOW_OK);
    }
    assert_no_wait_or_allocation_since(before);
    ck_assert_uint_le(get_lazy_space_stats().allocated_bytes, 24 * MIB);
    tear_down_space();
}

TEST_EACH(alloc_async_reuses_block_with_pending_fill_and_copy, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    struct lazy_space_stats before = {0};
    static char results[2000][2];
    for (size_t step = 0; step < COUNT(results); step++) {
        if (step == 1)
            before = get_lazy_space_stats();
        char *block = allocate_temporary(queue, "flux", SIZE);
        REQUIRE(stow_memset_async(queue, block + 1, (int)step, SIZE - 1) == STOW_OK);
        REQUIRE(stow_copy_async(queue, results[step], block + SIZE - 2, 2) == STOW_OK);
        REQUIRE(stow_release_async(queue, block) == STOW_OK && !stow_lookup(block, NULL));
    }
    assert_no_wait_or_allocation_since(before);
    tear_down_space();
    for (size_t step = 0; step < COUNT(results); step++)
        REQUIRE(results[step][0] == (char)step && results[step][1] == (char)step);
}

TEST(release_async_updates_usage_immediately)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    assert_ok(stow_space_set_limit(space, SIZE));
    char *block = allocate_temporary(queue, "flux", SIZE);
    assert_matches(get_record(block).site, "*stream_order.c:*");
    assert_ok(stow_release_async(queue, block));
    assert_live(space, 0, 0);
    capture_reports();
    assert_status(stow_release_async(queue, block), STOW_ERR_RELEASED);
    assert_contains(take_report(STOW_ERR_RELEASED), "\"flux\"");
    assert_ok(stow_release_async(other_queue, allocate_temporary(other_queue, "flux", SIZE)));
    tear_down_space();
}

TEST_EACH(only_releasing_queue_reuses_block_with_pending_work, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    char *block = allocate_temporary(queue, "flux", MIB + 1);
    assert_ok(stow_release_async(queue, block));
    ck_assert(!is_address_reused(other_queue, block, MIB + 1));
    ck_assert(!is_address_reused(NULL, block, MIB + 1));
    ck_assert(is_address_reused(queue, block, MIB + 1));
    destroy_queues();
}

static const bool allocates_async[] = {false, true};

TEST_EACH(any_allocation_reuses_block_after_work_completes, allocates_async)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    char *block = NULL;
    for (int i = 0; i < 3; i++)
        assert_ok(stow_release_async(queue, block = allocate_temporary(queue, "flux", 30 * MIB + 1)));
    advance_stream(queue, 0);
    struct lazy_space_stats before = get_lazy_space_stats();
    ck_assert_ptr_eq(allocates_async[row] ? stow_alloc_async(other_queue, space, "flux", 30 * MIB + 1)
                                          : stow_alloc(space, "flux", 30 * MIB + 1),
                     block);
    ck_assert_uint_eq(get_lazy_space_stats().allocation_count, before.allocation_count);
    stow_release(block);
    tear_down_space();
}

TEST_EACH(reuse_waits_for_reference_released_in_other_queue, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    char *block = stow_retain(stow_alloc(space, "flux", MIB));
    enqueue_write_kernel(other_queue, block, 1, MIB);
    assert_ok(stow_release_async(other_queue, block));
    assert_ok(stow_release_async(queue, block));
    assert_live(space, 0, 0);
    assert_ok(stow_queue_wait(queue));
    ck_assert(!is_address_reused(queue, block, MIB));
    assert_ok(stow_queue_wait(other_queue));
    ck_assert(is_address_reused(queue, block, MIB));
    destroy_queues();
}

TEST(reuse_waits_for_device_after_any_synchronous_release)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    char *block = stow_retain(allocate_temporary(queue, "flux", MIB));
    enqueue_write_kernel(other_queue, block, 1, MIB);
    assert_ok(stow_release(block));
    assert_ok(stow_release_async(queue, block));
    assert_ok(stow_queue_wait(queue));
    ck_assert(!is_address_reused(queue, block, MIB));
    destroy_queues();
}

TEST_EACH(synchronous_release_defers_reuse_for_pending_fill, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    char *block = stow_alloc(space, "flux", MIB);
    assert_ok(stow_memset_async(queue, block, 1, MIB));
    assert_ok(stow_release(block));
    assert_live(space, 0, 0);
    ck_assert(!is_address_reused(other_queue, block, MIB));
    ck_assert(!is_address_reused(NULL, block, MIB));
    destroy_queues();
}

TEST(synchronous_release_of_async_blocks_keeps_memory_bounded)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    for (int step = 0; step < 100; step++)
        assert_ok(stow_release(allocate_temporary(queue, "flux", 100 * MIB)));
    ck_assert_uint_le(get_lazy_space_stats().allocated_bytes, 1500 * MIB);
    ck_assert_uint_le(get_lazy_space_stats().wait_count, 10);
    tear_down_space();
}

static const size_t filled_sizes[] = {4 * MIB, 100 * MIB};

static void fill_synchronous_temporaries(size_t size, size_t total)
{
    for (size_t filled_size = 0; filled_size < total; filled_size += size) {
        char *block = stow_alloc(space, "flux", size);
        REQUIRE(stow_memset_async(queue, block, 1, 64) == STOW_OK);
        REQUIRE(stow_release(block) == STOW_OK);
        REQUIRE(get_lazy_space_stats().allocated_bytes <= 320 * MIB);
    }
}

TEST_EACH(synchronous_release_with_pending_fills_keeps_memory_bounded, filled_sizes)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    fill_synchronous_temporaries(filled_sizes[row], 1024 * MIB);
    struct lazy_space_stats before = get_lazy_space_stats();
    fill_synchronous_temporaries(filled_sizes[row], 2048 * MIB);
    /* Each 256 MiB batch needs one wait for the queue and one for the device. */
    ck_assert_uint_le(get_lazy_space_stats().wait_count - before.wait_count, 18);
    ck_assert_uint_eq(get_lazy_space_stats().allocation_count, before.allocation_count);
    tear_down_space();
}

/* Every case has a peak of 16 MiB. Its sizes are random multiples of `size_unit`, so a large unit makes keys recur. */
static const struct {
    size_t live_count, size_unit;
    bool has_late_queue, has_steps;
} varying_cases[] = {{1, 1, false, false},        {1, 256 * KIB, false, false}, {4, 64 * KIB, false, true},
                     {16, 4 * KIB, false, false}, {1, 256 * KIB, true, true},   {4, 1, true, false},
                     {16, 16 * KIB, true, false}};

TEST_EACH(varying_sizes_reserve_at_most_four_times_peak_plus_64_mib, varying_cases)
{
    const size_t peak_bytes = 16 * MIB, live_count = varying_cases[row].live_count,
                 size_unit = varying_cases[row].size_unit;
    char *blocks[16] = {};
    size_t total_bytes = 0;
    uint64_t seed = 1;
    set_up_queues(WITH_ALL, SIZE_MAX);
    for (size_t i = 0; i < 2000; i++) {
        size_t size = size_unit * (1 + generate_random(&seed) % (peak_bytes / live_count / size_unit));
        REQUIRE(stow_release(blocks[i % live_count]) == STOW_OK);
        REQUIRE((blocks[i % live_count] = stow_alloc(space, "particles", size)));
        if (varying_cases[row].has_late_queue)
            REQUIRE(stow_memset_async(queue, blocks[i % live_count], 1, 1) == STOW_OK);
        if (varying_cases[row].has_steps && i % 100 == 99)
            stow_step();
        REQUIRE(get_lazy_space_stats().allocated_bytes <= 4 * peak_bytes + 64 * MIB);
        total_bytes += size;
    }
    ck_assert_uint_le(get_lazy_space_stats().allocation_count, 20);
    ck_assert_uint_le(get_lazy_space_stats().synchronization_count, total_bytes / (32 * MIB) + 2000 / 32);
    for (size_t i = 0; i < live_count; i++)
        assert_ok(stow_release(blocks[i]));
    tear_down_space();
}

TEST(reuse_in_other_queue_waits_for_allocating_queue)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    assert_ok(stow_release_async(queue, allocate_temporary(queue, "flux", MIB + 1)));
    char *block = stow_alloc_async(queue, space, "flux", MIB + 1);
    assert_ok(stow_release_async(other_queue, block));
    ck_assert(!is_address_reused(other_queue, block, MIB + 1));
    destroy_queues();
}

TEST(lagging_producer_and_consumer_keep_memory_bounded)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    for (int step = 0; step < 500; step++) {
        char *block = allocate_temporary(queue, "flux", MIB + 1);
        enqueue_write_kernel(other_queue, block, 1, 1);
        REQUIRE(stow_release_async(other_queue, block) == STOW_OK);
        advance_stream(queue, 4);
        advance_stream(other_queue, 4);
    }
    ck_assert_uint_eq(get_lazy_space_stats().wait_count, 0);
    ck_assert_uint_le(get_lazy_space_stats().allocated_bytes, 64 * MIB);
    tear_down_space();
}

TEST_EACH(allocation_on_full_device_reclaims_queue_caches, space_options)
{
    set_up_queues(space_options[row], 64 * MIB);
    char *block = stow_retain(allocate_temporary(queue, "flux", 40 * MIB + 1));
    assert_ok(stow_release_async(other_queue, block));
    assert_ok(stow_release_async(queue, block));
    ck_assert_ptr_nonnull(block = stow_alloc(space, "grid", 50 * MIB));
    assert_ok(stow_release_async(queue, block));
    ck_assert_ptr_nonnull(block = stow_alloc_async(other_queue, space, "grid", 60 * MIB));
    assert_ok(stow_release_async(other_queue, block));
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(get_lazy_space_stats().allocated_bytes, 0);
    tear_down_space();
}

TEST(check_and_relabel_wait_for_queued_header_write)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    assert_ok(stow_release_async(queue, allocate_temporary(queue, "before", SIZE + 30)));
    char *block = allocate_temporary(queue, "flux", SIZE);
    assert_ok(stow_check(block));
    assert_ok(stow_relabel(block, "after"));
    enqueue_header_check_kernel(queue, block, "after", SIZE);
    assert_ok(stow_release_async(queue, block));

    block = allocate_temporary(queue, "flux", SIZE);
    enqueue_write_kernel(queue, block, 0, SIZE + 1);
    capture_reports();
    assert_status(stow_check(block), STOW_ERR_CORRUPT);
    take_report(STOW_ERR_CORRUPT);
    assert_ok(stow_release_async(queue, block));
    assert_ok(stow_check(block = allocate_temporary(queue, "flux", SIZE)));
    assert_ok(stow_release_async(queue, block));
    tear_down_space();
}

static void count_deletion(void *ptr, void *count)
{
    ++*(int *)count;
}

TEST(release_async_defers_reuse_of_host_and_adopted_memory)
{
    static char foreign[SIZE];
    int deletion_count = 0;
    set_up_queues(WITH_ALL, SIZE_MAX);
    char *block = stow_alloc_async(queue, stow_host(), "flux", SIZE);
    assert_ok(stow_adopt(stow_host(), "foreign", foreign, SIZE, count_deletion, &deletion_count));
    enqueue_write_kernel(queue, block, 1, SIZE);
    enqueue_write_kernel(queue, foreign, 1, SIZE);
    assert_ok(stow_release_async(queue, block));
    assert_ok(stow_release_async(queue, foreign));
    assert_live(NULL, 0, 0);
    /* Under a sanitizer the host pool is in debug mode, where stow_release_async() waits. */
    char *next = memset(stow_alloc(stow_host(), "flux", SIZE), 2, SIZE);
    ck_assert(UNDER_SANITIZER || (deletion_count == 0 && get_lazy_space_stats().wait_count == 0));
    assert_ok(stow_queue_wait(queue));
    assert_all_bytes(next, SIZE, 2);
    ck_assert_int_eq(deletion_count, 1);
    stow_release(next);
    tear_down_space();
}

TEST(async_calls_validate_their_arguments)
{
    set_up_queues(WITH_ALL, SIZE_MAX);
    char *block = allocate_temporary(queue, "flux", SIZE);
    assert_returns_null(stow_alloc_async(NULL, space, "flux", 1), STOW_ERR_INVALID);
    assert_returns_null(stow_alloc_async(queue, NULL, "flux", 1), STOW_ERR_INVALID);
    assert_returns_null(stow_alloc_async(queue, space, "flux", SIZE_MAX), STOW_ERR_OVERFLOW);
    assert_status(stow_release_async(NULL, block), STOW_ERR_INVALID);
    assert_status(stow_memset_async(NULL, block, 0, 1), STOW_ERR_INVALID);
    assert_ok(stow_release_async(queue, NULL));
    capture_reports();
    assert_status(stow_memset_async(queue, block, 0, SIZE + 1), STOW_ERR_BOUNDS);
    assert_contains(take_report(STOW_ERR_BOUNDS), "stream_order.c");
    assert_ok(stow_release_async(queue, block));
    tear_down_space();
}

SCENARIO(overflow_block_in_pending_kernel)
{
    set_up_queues(WITH_FENCES, SIZE_MAX);
    char *block = allocate_temporary(queue, "flux", SIZE);
    assert_ok(stow_memset_async(queue, block, 1, SIZE));
    assert_ok(stow_release(block));
    enqueue_write_kernel(queue, block = allocate_temporary(queue, "overrun", SIZE), 0, SIZE + 1);
    stow_release_async(queue, block);
}

TEST(debug_mode_detects_overflow_by_pending_kernel)
{
    struct process_result result = RUN(overflow_block_in_pending_kernel, "", "STOWAGE_DEBUG=1");
    assert_contains(result.err, "past the end of \"overrun\"");
    assert_not_contains(result.err, "flux");
}

/* Pending kernels write and then verify each block, so a premature reuse makes a verification fail. */
static void *run_random_operations(void *argument)
{
    uint64_t seed = (uintptr_t)argument;
    stow_queue *thread_queue = stow_queue_create(space);
    for (int i = 0; i < 1500; i++) {
        uint64_t random_bits = generate_random(&seed);
        stow_queue *target_queue = random_bits & 1 ? thread_queue : queue;
        size_t size = 1 + (random_bits >> 8) % (random_bits & 2 ? 5 : 20000);
        const char *label = labels[(random_bits >> 32) % COUNT(labels)];
        char *block = random_bits % 5 ? allocate_temporary(target_queue, label, size) : stow_alloc(space, label, size);
        REQUIRE(stow_memset_async(target_queue, block, i & 0xff, size) == STOW_OK);
        enqueue_check_kernel(target_queue, block, i & 0xff, size);
        REQUIRE(stow_release_async(random_bits % 7 ? target_queue : other_queue,
                                   random_bits % 7 ? block : stow_retain(block)) == STOW_OK);
        if (random_bits % 7 == 0)
            REQUIRE(stow_release_async(target_queue, block) == STOW_OK);
        advance_stream(target_queue, (random_bits >> 40) % 200);
        if (i % 300 == 299) {
            REQUIRE(stow_queue_destroy(thread_queue) == STOW_OK && stow_space_trim(space) == STOW_OK);
            thread_queue = stow_queue_create(space);
        }
    }
    REQUIRE(stow_queue_destroy(thread_queue) == STOW_OK);
    return NULL;
}

TEST_EACH(concurrent_queues_never_reuse_memory_in_use, space_options)
{
    set_up_queues(space_options[row], SIZE_MAX);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_random_operations, (void *)(i + 1)) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    tear_down_space();
}
