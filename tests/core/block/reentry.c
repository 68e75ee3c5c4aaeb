/* Operations, deleters, visitors and handlers run with no lock held, and may call Stowage. */
#include "support.h"
#include "team.h"

static int count_visit(const stow_record *record, void *context)
{
    (void)record;
    ++*(size_t *)context;
    return 0;
}

static void use_stowage(void)
{
    size_t visits = 0;
    void *block = stow_realloc(allocate_filled_block(stow_host(), "inner", 100, 1), 600 * KIB);
    assert_ok(stow_relabel(block, "inner too"));
    assert_ok(stow_foreach(NULL, count_visit, &visits));
    REQUIRE(visits > 0 && get_usage(NULL).live_count > 0 && stow_leaks_since(0, NULL) > 0);
    REQUIRE(stow_space_child(stow_space_get("host"), "inner") != NULL);
    assert_ok(stow_release(block));
    assert_ok(stow_space_trim(stow_host()));
}

static void use_stowage_on_thread(int thread)
{
    (void)thread;
    use_stowage();
}

/* The other thread would deadlock on any lock that this thread holds. */
static void use_stowage_from_two_threads(void)
{
    use_stowage();
    run_threads(1, use_stowage_on_thread);
}

static void reenter_from_operation(enum mock_op op, const void *ptr, size_t size, void *space)
{
    (void)op;
    (void)size;
    (void)stow_lookup(ptr, NULL);
    (void)get_usage(space);
    use_stowage_from_two_threads();
}

TEST(space_operations_can_call_stowage)
{
    struct mock *mock =
        create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE, .has_synchronize = 1, .has_fill = 1});
    stow_space *space = get_mock_space(mock);
    set_mock_hook(mock, reenter_from_operation, space);

    void *block = stow_calloc(space, "outer", 1, 100);
    fill_pattern(block, 100, 1);
    block = stow_realloc(block, MIB);
    assert_ok(stow_relabel(block, "outer too"));
    assert_ok(stow_check_all());
    assert_filled(block, 100, 1);
    ck_assert_str_eq(get_record(block).label, "outer too");
    stow_release(block);
    assert_ok(stow_space_trim(space));
    for (enum mock_op op = MOCK_ALLOCATE; op < MOCK_ANY; op++)
        ck_assert_uint_gt(get_mock_call_count(mock, op), 0);
}

static void format_other_labels(enum mock_op op, const void *ptr, size_t size, void *context)
{
    (void)op;
    (void)ptr;
    (void)size;
    for (int i = 0; i < 3000; i++)
        stow_release(stow_alloc(stow_host(), stow_labelf("log %d", ++*(int *)context), 8));
}

TEST(formatted_label_survives_nested_formatting_in_operation)
{
    int label_count = 0;
    struct mock *mock = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    set_mock_hook(mock, format_other_labels, &label_count);

    void *block = stow_alloc(get_mock_space(mock), stow_labelf("level %d", 3), 100);
    ck_assert_str_eq(get_record(block).label, "level 3");
    ck_assert_str_eq(get_host_address(((stow_header *)get_host_address(stow_header_of(block)))->label), "level 3");
    stow_release(block);
}

static void *allocate_from_stowage(void *backing_space, size_t size)
{
    return stow_alloc(backing_space, "chunk", size);
}

static void release_to_stowage(void *backing_space, void *ptr, size_t size)
{
    (void)backing_space;
    ck_assert_uint_eq(get_record(ptr).size, size);
    assert_ok(stow_release(ptr));
}

static stow_space *create_layered_space(stow_space *backing_space, const char *name)
{
    stow_space_ops ops = {.struct_size = sizeof ops,
                          .type = STOW_MEMORY_HOST,
                          .allocate = allocate_from_stowage,
                          .deallocate = release_to_stowage};
    return stow_space_create(name, &ops, backing_space);
}

static const size_t lengths[] = {0, 100, 64 * KIB, MIB};

TEST_EACH(space_can_allocate_chunks_from_stowage, lengths)
{
    stow_space *lower = create_layered_space(stow_host(), "lower");
    stow_space *upper = create_layered_space(lower, "upper");
    size_t size = lengths[row];
    char *block = stow_realloc(allocate_filled_block(upper, "grid", size, 1), size + 1000);

    assert_filled(block, size, 1);
    stow_record record = get_record(block + size);
    ck_assert(record.data == block && record.space == upper);
    ck_assert_uint_eq(get_label_usage(lower, "chunk").live_bytes, get_usage(upper).reserved_bytes);
    assert_ok(stow_check_all());

    assert_ok(stow_release(block));
    capture_reports();
    assert_status(stow_release(block), STOW_ERR_RELEASED);
    assert_ok(stow_space_trim(upper));
    assert_ok(stow_space_trim(lower));
    assert_live(NULL, 0, 0);
}

static void reenter_from_deleter(void *ptr, void *next)
{
    (void)ptr;
    use_stowage_from_two_threads();
    assert_ok(stow_release(next));
}

TEST(deleter_can_call_stowage_and_release_other_blocks)
{
    static char outside[2][8];
    void *last = stow_alloc(stow_host(), "last", 8);
    assert_ok(stow_adopt(stow_host(), "second", outside[1], 8, reenter_from_deleter, last));
    assert_ok(stow_adopt(stow_host(), "first", outside[0], 8, reenter_from_deleter, outside[1]));

    assert_ok(stow_release(outside[0]));
    assert_live(NULL, 0, 0);
}

static int reenter_from_visitor(const stow_record *record, void *context)
{
    use_stowage_from_two_threads();
    assert_ok(stow_release(record->data));
    return count_visit(record, context);
}

TEST(visitor_can_call_stowage_and_release_visited_block)
{
    static char outside[8];
    size_t visits = 0;
    stow_adopt(stow_host(), "adopted", outside, 8, NULL, NULL);
    for (size_t i = 0; i < COUNT(lengths); i++)
        stow_alloc(stow_host(), "visited", lengths[i]);

    assert_ok(stow_foreach(NULL, reenter_from_visitor, &visits));
    ck_assert_uint_eq(visits, COUNT(lengths) + 1);
    assert_live(NULL, 0, 0);
}

static void reenter_from_handler(stow_status status, const char *message, void *context)
{
    char *before = strdup(message);
    use_stowage_from_two_threads();
    ck_assert_ptr_null(stow_space_get("an error of the handler's own"));
    ck_assert_str_eq(message, before);
    free(before);
    *(stow_status *)context = status;
}

TEST(handler_can_call_stowage_without_clearing_caller_error)
{
    stow_status handled = STOW_OK;
    stow_space *small = stow_space_child(stow_host(), "small");
    char *block = stow_alloc(small, "grid", 8);
    stow_space_set_limit(small, 8);
    stow_set_error_handler(reenter_from_handler, &handled);

    assert_returns_null(stow_alloc(small, "more", 1), STOW_ERR_NOMEM);
    assert_status(handled, STOW_ERR_NOMEM);
    assert_returns_null(stow_retain(block + 1), STOW_ERR_INTERIOR);
    assert_contains(stow_last_message(), "\"grid\"");
    block[8] ^= 1;
    assert_status(stow_check_all(), STOW_ERR_CORRUPT);
    assert_status(stow_release(block), STOW_ERR_CORRUPT);
    assert_status(handled, STOW_ERR_CORRUPT);
}
