#include "support.h"

#include <stdio.h>

static void *allocate_from_heap(void *self, size_t size)
{
    (void)self;
    return malloc(size);
}

static void deallocate_to_heap(void *self, void *ptr, size_t size)
{
    (void)self;
    (void)size;
    free(ptr);
}

/* LeakSanitizer does not scan Stowage's metadata, which references the chunks, so each test ends with a trim. */
static stow_space_ops make_heap_ops(void)
{
    return (stow_space_ops){.struct_size = sizeof(stow_space_ops),
                            .type = STOW_MEMORY_HOST,
                            .allocate = allocate_from_heap,
                            .deallocate = deallocate_to_heap};
}

static void assert_space_is_usable(stow_space *space)
{
    void *block = stow_realloc(allocate_filled_block(space, "grid", 100, 1), MIB);
    assert_filled(block, 100, 1);
    assert_ok(stow_release(block));
    assert_ok(stow_space_trim(space));
}

TEST(space_create_copies_name_and_ops)
{
    char name[] = "heap";
    stow_space_ops ops = make_heap_ops();
    stow_space *space = stow_space_create(name, &ops, NULL);
    memset(name, 0, sizeof name);
    memset(&ops, 0xff, sizeof ops);

    ck_assert_str_eq(stow_space_name(space), "heap");
    assert_space_is_usable(space);
}

TEST(space_create_rejects_incomplete_ops)
{
    stow_space_ops bad[] = {make_heap_ops(), make_heap_ops(), make_heap_ops(), make_heap_ops(),
                            make_heap_ops(), make_heap_ops(), make_heap_ops(), make_heap_ops()};
    bad[0].struct_size = 0;
    bad[1].struct_size = offsetof(stow_space_ops, deallocate);
    bad[2].allocate = NULL;
    bad[3].deallocate = NULL;
    bad[4].type = STOW_MEMORY_NONE;
    bad[5].type = STOW_MEMORY_UNREGISTERED;
    bad[6].type = (stow_memory_type)6;
    bad[7].type = STOW_MEMORY_DEVICE;

    for (size_t i = 0; i < COUNT(bad); i++)
        assert_returns_null(stow_space_create("bad", &bad[i], NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "copy");
    assert_returns_null(stow_space_create("bad", NULL, NULL), STOW_ERR_INVALID);
    ck_assert_ptr_null(stow_space_get("bad"));
}

static const char *const unusable_names[] = {
    NULL, "", "a/b", "a=b", "a\tb", "host", "HOST", "taken", "Taken", "omp", "cuda:0", "device",
};

TEST_EACH(space_create_rejects_malformed_or_duplicate_name, unusable_names)
{
    stow_space_ops ops = make_heap_ops();
    ck_assert_ptr_nonnull(stow_space_create("taken", &ops, NULL));
    assert_returns_null(stow_space_create(unusable_names[row], &ops, NULL), STOW_ERR_INVALID);
}

TEST(pinned_and_managed_spaces_need_no_copy)
{
    stow_space_ops ops = make_heap_ops();
    ops.type = STOW_MEMORY_PINNED;
    assert_space_is_usable(stow_space_create("locked", &ops, NULL));
    ops.type = STOW_MEMORY_MANAGED;
    assert_space_is_usable(stow_space_create("migrating", &ops, NULL));
}

static const size_t tiny_capacities[] = {1024, 4096, 48 * KIB, 100 * KIB};

TEST_EACH(tiny_space_can_be_refilled_with_different_size, tiny_capacities)
{
    static void *blocks[400];
    size_t capacity = tiny_capacities[row];
    struct mock *mock = create_mock(
        "scratchpad", (struct mock_options){.type = STOW_MEMORY_DEVICE, .capacity = capacity, .misalignment = 8});
    capture_reports();

    size_t count = 0;
    while ((blocks[count] = stow_alloc(get_mock_space(mock), "tile", 100)))
        count++;
    take_report(STOW_ERR_NOMEM);
    ck_assert_uint_ge(count, capacity / 1024);
    while (count > 0)
        assert_ok(stow_release(blocks[--count]));

    void *full_block = allocate_filled_block(get_mock_space(mock), "whole", capacity - 768, 1);
    assert_filled(full_block, capacity - 768, 1);
    stow_release(full_block);
}

TEST(chunk_sharing_page_claims_only_its_bytes)
{
    struct mock_options options = {.type = STOW_MEMORY_HOST, .capacity = 1024};
    void *blocks[20];
    char *between[COUNT(blocks)];
    for (unsigned i = 0; i < COUNT(blocks); i++) {
        stow_space *space = get_mock_space(create_mock(stow_labelf("small %u", i), options));
        blocks[i] = allocate_filled_block(space, "tile", 10, i);
        between[i] = malloc(500);
    }
    for (unsigned i = 0; i < COUNT(blocks); i++) {
        ck_assert_int_eq(stow_memory_type_of(between[i]), STOW_MEMORY_UNREGISTERED);
        stow_free(between[i]);
        stow_space *space = get_record(blocks[i]).space;
        ck_assert_str_eq(stow_space_name(space), stow_labelf("small %u", i));
        assert_filled(blocks[i], 10, i);
        assert_ok(stow_release(blocks[i]));
        assert_ok(stow_space_trim(space));
    }
}

TEST(record_base_is_chunk_address)
{
    struct mock *mock = create_mock("odd", (struct mock_options){.type = STOW_MEMORY_DEVICE, .misalignment = 5});
    stow_record record = get_record(stow_alloc(get_mock_space(mock), "ipc", 100));

    ck_assert_uint_eq((uintptr_t)record.base % 4096, 5);
    ck_assert_uint_eq(record.base_size, get_mock_allocated_bytes(mock));
    ck_assert_uint_eq(get_usage(record.space).reserved_bytes, get_mock_allocated_bytes(mock));
    stow_release(record.data);
}

TEST(block_is_deallocated_on_original_device)
{
    struct mock *first = create_mock("first", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    struct mock *second = create_mock("second", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    void *early = stow_alloc(get_mock_space(first), "early", MIB);
    void *late = stow_alloc(get_mock_space(second), "late", MIB);

    stow_release(early);
    stow_space_trim(get_mock_space(second));
    stow_space_trim(get_mock_space(first));
    ck_assert_uint_eq(get_mock_allocated_bytes(first), 0);
    ck_assert_uint_eq(get_mock_call_count(second, MOCK_DEALLOCATE), 0);
    stow_release(late);
}

TEST(memset_uses_fill_operation)
{
    struct mock *mock = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE, .has_fill = 1});
    void *block = stow_alloc(get_mock_space(mock), "mask", 8 * MIB);
    size_t calls = get_mock_call_count(mock, MOCK_ANY);

    assert_ok(stow_memset(block, 1, 8 * MIB));
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_FILL), 1);
    ck_assert_uint_eq(get_mock_call_count(mock, MOCK_ANY), calls + 1);
    stow_release(block);
}

TEST(raw_calls_pass_through_except_for_size_zero)
{
    struct mock *mock = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    stow_space *child = stow_space_child(get_mock_space(mock), "part");

    void *raw = stow_space_allocate(child, 1001);
    ck_assert_uint_eq(get_mock_allocated_bytes(mock), 1001);
    stow_space_deallocate(child, raw, 1001);
    stow_space_deallocate(child, stow_space_allocate(child, 0), 0);
    ck_assert_uint_eq(get_mock_allocated_bytes(mock), 0);
}

static void *fail_allocation(void *self, size_t size)
{
    (void)self;
    (void)size;
    return NULL;
}

static stow_status explain_failure(void *self, char *cause, size_t capacity)
{
    snprintf(cause, capacity, "%s", (const char *)self);
    return STOW_ERR_BACKEND;
}

TEST(allocation_error_includes_space_explanation)
{
    static char cause[] = "the link is 100%s down";
    stow_space_ops ops = make_heap_ops();
    ops.allocate = fail_allocation;
    ops.explain = explain_failure;
    stow_space *space = stow_space_create("remote", &ops, cause);
    capture_reports();

    assert_returns_null(stow_alloc(space, "grid", 8), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), "remote");
    assert_contains(stow_last_message(), cause);
    assert_returns_null(stow_space_allocate(space, 8), STOW_ERR_BACKEND);
    ck_assert_uint_eq(get_report_count(), 0);
}
