/* A kernel may still use a released block until a later `synchronize` has returned. */
#include "support.h"

static const stow_memory_type types[] = {STOW_MEMORY_DEVICE, STOW_MEMORY_MANAGED, STOW_MEMORY_PINNED};

static struct mock *create_async_space(stow_memory_type type)
{
    return create_mock("gpu", (struct mock_options){.type = type, .has_synchronize = 1});
}

/* The blocks that kernels are still using, each with its header and guard. */
static struct in_flight {
    uintptr_t start;
    size_t size;
} in_flight[4000];
static size_t in_flight_count;

static void assert_idle(const void *ptr, size_t size)
{
    uintptr_t start = (uintptr_t)ptr;
    for (const struct in_flight *busy = in_flight; busy < in_flight + in_flight_count; busy++)
        REQUIRE(start >= busy->start + busy->size || busy->start >= start + size);
}

static void check_device_operation(enum mock_op op, const void *ptr, size_t size, void *context)
{
    (void)context;
    if (op == MOCK_SYNCHRONIZE)
        in_flight_count = 0;
    else if (ptr)
        assert_idle(ptr, size);
}

static void launch_kernel(const void *block, size_t size)
{
    in_flight[in_flight_count++] = (struct in_flight){(uintptr_t)stow_header_of(block), sizeof(stow_header) + size + 1};
}

TEST_EACH(released_block_is_not_written_reused_or_freed_before_synchronize, types)
{
    static const size_t lengths[] = {0, 100, 100, 100, 5000, 64 * KIB, 600 * KIB};
    struct mock *mock = create_async_space(types[row]);
    set_mock_hook(mock, check_device_operation, NULL);
    uint64_t state = 1;

    for (size_t round = 0; round < COUNT(in_flight) / 2; round++) {
        size_t size = lengths[generate_random(&state) % COUNT(lengths)];
        void *block = stow_alloc(get_mock_space(mock), "scratch", size);
        assert_idle(block, size + 1);
        if (round % 5 == 0) {
            void *moved = stow_realloc(stow_retain(block), size + 1000);
            launch_kernel(moved, size + 1000);
            stow_release(moved);
        }
        launch_kernel(block, size);
        assert_ok(stow_release(block));
        if (round % 700 == 0)
            assert_ok(stow_space_trim(get_mock_space(mock)));
    }
    ck_assert_uint_gt(get_mock_call_count(mock, MOCK_DEALLOCATE), 0);
}

TEST_EACH(host_does_not_write_released_block, types)
{
    struct mock *mock = create_async_space(types[row]);
    void *block = allocate_filled_block(get_mock_space(mock), "scratch", 100, 1);
    char before[100];
    memcpy(before, get_host_address(block), sizeof before);

    stow_release(block);
    ck_assert_mem_eq(get_host_address(block), before, sizeof before);
}

TEST_EACH(release_makes_no_device_call, types)
{
    static void *blocks[600];
    struct mock *mock = create_async_space(types[row]);
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(get_mock_space(mock), "scratch", i % 20 ? 100 : 20 * MIB);
    size_t calls = get_mock_call_count(mock, MOCK_ANY);

    for (size_t i = 0; i < COUNT(blocks); i++)
        assert_ok(stow_release(blocks[i]));
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_ANY), calls);
    assert_live(get_mock_space(mock), 0, 0);
}

static const size_t block_sizes[] = {100, 64 * KIB, MIB};

TEST_EACH(synchronize_is_batched_and_pending_blocks_are_bounded, block_sizes)
{
    struct mock *mock = create_async_space(STOW_MEMORY_DEVICE);
    for (int round = 0; round < 4000; round++)
        assert_ok(stow_release(stow_alloc(get_mock_space(mock), "scratch", block_sizes[row])));

    ck_assert_uint_le(get_mock_call_count(mock, MOCK_SYNCHRONIZE), 4000 / 8);
    ck_assert_uint_le(get_mock_allocated_bytes(mock), 256 * MIB);
}

TEST(block_is_immediately_reusable_without_synchronize)
{
    stow_space *space = get_test_space("test-device");
    void *first = stow_alloc(space, "scratch", 100);
    stow_release(first);
    void *second = stow_alloc(space, "scratch", 100);

    ck_assert_ptr_eq(first, second);
    stow_release(second);
}

TEST(double_release_of_pending_block_is_reported)
{
    void *block = stow_alloc(get_mock_space(create_async_space(STOW_MEMORY_DEVICE)), "scratch", 100);
    stow_release(block);
    capture_reports();

    assert_status(stow_release(block), STOW_ERR_RELEASED);
    assert_contains(take_report(STOW_ERR_RELEASED), "\"scratch\"");
}

TEST(failed_synchronize_frees_nothing)
{
    struct mock *mock = create_async_space(STOW_MEMORY_DEVICE);
    stow_release(stow_alloc(get_mock_space(mock), "scratch", MIB));
    size_t held = get_mock_allocated_bytes(mock);

    inject_mock_failures(mock, MOCK_SYNCHRONIZE, 0, 1);
    assert_status(stow_space_trim(get_mock_space(mock)), STOW_ERR_BACKEND);
    ck_assert_uint_eq(get_mock_allocated_bytes(mock), held);
    assert_ok(stow_space_trim(get_mock_space(mock)));
    ck_assert_uint_eq(get_mock_allocated_bytes(mock), 0);
}

/* Simulates another thread that launches a kernel on the block and releases it after `synchronize` has begun. */
static void release_during_first_wait(enum mock_op op, const void *ptr, size_t size, void *context)
{
    void **late = context;
    check_device_operation(op, ptr, size, NULL);
    if (op == MOCK_SYNCHRONIZE && *late) {
        launch_kernel(*late, MIB);
        stow_release(*late);
        *late = NULL;
    }
}

TEST(synchronize_started_before_release_does_not_allow_reuse)
{
    struct mock *mock = create_async_space(STOW_MEMORY_DEVICE);
    void *late = stow_alloc(get_mock_space(mock), "late", MIB);
    stow_release(stow_alloc(get_mock_space(mock), "early", MIB));
    set_mock_hook(mock, release_during_first_wait, (void *)&late);

    assert_ok(stow_space_trim(get_mock_space(mock)));
    ck_assert_ptr_null(late);
    void *next = stow_alloc(get_mock_space(mock), "next", MIB);
    assert_idle(next, MIB);
    stow_release(next);
}

SCENARIO(allocate_with_device_hook)
{
    struct mock *mock = create_async_space(STOW_MEMORY_DEVICE);
    set_mock_hook(mock, check_device_operation, NULL);
    for (int round = 0; round < 300; round++) {
        void *block = stow_alloc(get_mock_space(mock), "scratch", MIB);
        size_t calls = get_mock_call_count(mock, MOCK_ANY);
        launch_kernel(block, MIB);
        stow_release(block);
        REQUIRE(get_mock_call_count(mock, MOCK_ANY) == calls);
    }
    REQUIRE(get_mock_allocated_bytes(mock) < 256 * MIB);
}

TEST(synchronize_is_required_without_pool_or_cache)
{
    assert_clean(RUN(allocate_with_device_hook, "", "STOWAGE_POOL=off"));
    assert_clean(RUN(allocate_with_device_hook, "", "STOWAGE_CACHE=0"));
}
