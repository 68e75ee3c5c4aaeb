/* The last error, full spaces, and failing device operations. */
#include "support.h"
#include "team.h"

static struct mock *create_mock_device(size_t capacity, int has_synchronize)
{
    return create_mock(
        "gpu",
        (struct mock_options){.type = STOW_MEMORY_DEVICE, .capacity = capacity, .has_synchronize = has_synchronize});
}

TEST(successful_call_preserves_last_error)
{
    assert_ok(stow_last_error());
    ck_assert_str_eq(stow_last_message(), "");
    assert_returns_null(stow_space_get("nowhere"), STOW_ERR_INVALID);

    /* This succeeds only after the space has failed to allocate a larger chunk. */
    stow_release(stow_realloc(stow_alloc(get_mock_space(create_mock_device(4096, 1)), "grid", 8), 1000));
    ck_assert(!stow_lookup("elsewhere", NULL));

    assert_status(stow_last_error(), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "nowhere");
}

static void overflow_on_this_thread(int thread)
{
    (void)thread;
    assert_ok(stow_last_error());
    assert_returns_null(stow_alloc(stow_host(), "grid", SIZE_MAX), STOW_ERR_OVERFLOW);
}

TEST(last_error_is_thread_local)
{
    assert_returns_null(stow_space_get("nowhere"), STOW_ERR_INVALID);
    run_threads(1, overflow_on_this_thread);
    run_threads(1, overflow_on_this_thread);

    assert_status(stow_last_error(), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "nowhere");
}

TEST(null_output_or_visitor_is_invalid)
{
    stow_usage usage;
    assert_status(stow_space_usage(stow_host(), NULL), STOW_ERR_INVALID);
    assert_status(stow_label_usage(stow_host(), "a", NULL), STOW_ERR_INVALID);
    assert_status(stow_label_usage(stow_host(), NULL, &usage), STOW_ERR_INVALID);
    assert_status(stow_foreach(stow_host(), NULL, NULL), STOW_ERR_INVALID);
}

TEST(huge_allocation_fails_with_nomem)
{
    capture_reports();
    void *block = allocate_filled_block(stow_host(), "grid", MIB, 1);

    assert_returns_null(stow_alloc(stow_host(), "vast", (size_t)1 << 60), STOW_ERR_NOMEM);
    assert_contains(take_report(STOW_ERR_NOMEM), "\"vast\"");
    assert_returns_null(stow_realloc(block, (size_t)1 << 60), STOW_ERR_NOMEM);
    assert_filled(block, MIB, 1);
    ck_assert_uint_eq(get_usage(stow_host()).peak_bytes, MIB);
    assert_ok(stow_release(block));
}

static const int synchronize_options[] = {0, 1};

TEST_EACH(full_space_frees_cached_memory_first, synchronize_options)
{
    stow_space *space = get_mock_space(create_mock_device(8 * MIB, synchronize_options[row]));
    void *blocks[60];
    capture_reports();
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(space, "patch", i == 0 ? 2 * MIB : 30 * KIB);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);

    stow_release(allocate_filled_block(space, "whole", 8 * MIB - 4096, 1));
    void *raw = stow_space_allocate(space, 8 * MIB);
    ck_assert_ptr_nonnull(raw);
    stow_space_deallocate(space, raw, 8 * MIB);
    ck_assert_uint_eq(get_report_count(), 0);
}

SCENARIO(fill_device)
{
    stow_space *space = get_mock_space(create_mock_device(8 * MIB, 0));
    void *blocks[] = {stow_alloc_at(space, "halo", 100, "halo.c", 41), stow_alloc_at(space, "halo", 100, "halo.c", 41),
                      stow_alloc_at(space, "matrix", 5 * MIB, "fem.c", 7), stow_alloc(stow_host(), "bystander", 1)};
    stow_keep(blocks[2]);
    assert_returns_null(stow_alloc_at(space, "krylov", 4 * MIB, "gmres.c", 19), STOW_ERR_NOMEM);
    assert_contains(stow_last_message(), "krylov");
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
}

TEST(out_of_memory_lists_largest_users_and_continues)
{
    struct process_result run = RUN(fill_device, "");

    assert_exit(run, 0);
    assert_matches(run.err, "stowage: out of memory for \"krylov\" (gpu, 4.0 MiB = 4194304 bytes)\n"
                            "  allocation called at gmres.c:19\n"
                            "  the space is full\n"
                            "  gpu holds 5.0 MiB = 5243080 bytes in 3 blocks; its pool has * bytes\n"
                            "    5.0 MiB = 5242880 bytes in 1 block: \"matrix\"\n"
                            "    200 bytes in 2 blocks: \"halo\"\n");
}

SCENARIO(leak_after_allocation_failure)
{
    void *mesh = stow_alloc(stow_host(), "mesh", 1);
    for (size_t i = 0; i < 15; i++)
        stow_alloc(stow_host(), stow_labelf("patch %zu", i), 1000 + i);
    stow_space_set_limit(stow_host(), MIB);
    assert_returns_null(stow_alloc(stow_host(), "krylov", 2 * MIB), STOW_ERR_NOMEM);
    if (strcmp(argument, "cleans up") == 0)
        stow_release(mesh);
    if (strcmp(argument, "goes on") == 0)
        stow_step();
}

TEST(exit_after_out_of_memory_does_not_repeat_listing)
{
    const char *line = "\" (host), allocated at";
    struct process_result run = RUN(leak_after_allocation_failure, "", "STOWAGE_ORPHANS=off");
    assert_contains(run.err, "leaked 14.8 KiB = 15106 bytes in 16 blocks\n");
    ck_assert_uint_eq(count_occurrences(run.err, line), 3);
    ck_assert_uint_le(count_occurrences(RUN(leak_after_allocation_failure, "").err, line), 6);
    ck_assert_uint_eq(count_occurrences(RUN(leak_after_allocation_failure, "cleans up").err, line), 15);
    ck_assert_uint_eq(count_occurrences(RUN(leak_after_allocation_failure, "goes on").err, line), 16);
}

TEST(out_of_memory_report_is_bounded)
{
    static void *blocks[3000];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_host(), stow_labelf("patch %zu", i), i);
    capture_reports();
    stow_space_set_limit(stow_host(), MIB);

    assert_returns_null(stow_alloc(stow_host(), "one more", 1), STOW_ERR_NOMEM);
    const char *report = take_report(STOW_ERR_NOMEM);
    assert_contains(report, "limit");
    assert_contains(report, "\"patch 2999\"");
    ck_assert_uint_lt(count_occurrences(report, "\n"), 50);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
}

/* Makes one call on a failing device. The call must succeed, or report the error and leave `block` unchanged. */
static void *make_call(int call, stow_space *space, void *block)
{
    switch (call) {
    case 0:
        return stow_alloc(space, "fresh", 3000);
    case 1:
        return stow_calloc(space, "fresh", 3 * MIB, 1);
    case 2:
        return stow_realloc(block, 1001);
    case 3:
        return stow_realloc(block, 2 * MIB);
    case 4:
        return stow_realloc_in(stow_host(), "fresh", block, 1000);
    case 5:
        return stow_relabel(block, "fresh") == STOW_OK ? block : NULL;
    default:
        return stow_check(block) == STOW_OK ? block : NULL;
    }
}

static const int calls[] = {0, 1, 2, 3, 4, 5, 6};

TEST_EACH(failed_device_operation_changes_nothing, calls)
{
    struct mock *mock = create_mock_device(0, 1);
    stow_space *space = get_mock_space(mock);
    capture_reports();

    void *result = NULL;
    for (size_t passes = 0; !result; passes++) {
        void *block = allocate_filled_block(space, "grid", 1000, 1);
        stow_record before = get_record(block);
        inject_mock_failures(mock, MOCK_ANY, passes, SIZE_MAX);
        result = make_call(calls[row], space, block);
        inject_mock_failures(mock, MOCK_ANY, 0, 0);

        ck_assert(passes > 0 || !result);
        if (!result) {
            ck_assert(stow_last_error() == STOW_ERR_NOMEM || stow_last_error() == STOW_ERR_BACKEND);
            assert_contains(stow_last_message(), row < 2 || row == 4 ? "\"fresh\"" : "\"grid\"");
            ck_assert(get_record(block).id == before.id && get_record(block).refs == 1);
            ck_assert_str_eq(get_record(block).label, "grid");
            assert_live(NULL, 1000, 1);
            assert_filled(block, 1000, 1);
        }
        assert_ok(stow_check_all());
        if (!result || calls[row] < 2)
            stow_release(block);
        stow_release(result);
        assert_ok(stow_space_trim(space));
        ck_assert_uint_eq(get_mock_allocated_bytes(mock), 0);
    }
}

TEST(failed_copy_or_fill_returns_device_status)
{
    struct mock *mock = create_mock_device(0, 0);
    char *block = stow_alloc(get_mock_space(mock), "grid", 100);
    char buffer[50] = {0};
    inject_mock_failures(mock, MOCK_COPY, 0, SIZE_MAX);

    assert_status(stow_copy(block, buffer, 50), STOW_ERR_BACKEND);
    assert_status(stow_copy(buffer, block, 50), STOW_ERR_BACKEND);
    assert_status(stow_copy(block, block + 50, 50), STOW_ERR_BACKEND);
    assert_status(stow_memset(block, 0, 50), STOW_ERR_BACKEND);
    assert_status(stow_check_all(), STOW_ERR_BACKEND);
    assert_ok(stow_release(block));
}

TEST(failed_adopt_names_overlapping_block)
{
    char *arena = stow_alloc(stow_host(), "arena", 1000);
    assert_ok(stow_adopt(stow_host(), "patch", arena + 100, 100, NULL, NULL));

    assert_status(stow_adopt(stow_host(), "new", arena, 10, NULL, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "starts at the same address as \"arena\" (1000 bytes");
    assert_status(stow_adopt(stow_host(), "new", arena + 990, 20, NULL, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "overlaps the end of \"arena\"");
    assert_status(stow_adopt(stow_host(), "new", arena + 50, 100, NULL, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "overlaps \"patch\"");
    stow_release(arena + 100);
    stow_release(arena);
}

static void allocate_during_operation(enum mock_op op, const void *ptr, size_t size, void *space)
{
    (void)ptr;
    if (op == MOCK_ALLOCATE && size >= 100 * MIB) {
        stow_release(stow_alloc(space, "small", 64));
        REQUIRE(get_usage(space).live_bytes == 64);
    }
}

TEST(failed_allocation_under_limit_is_never_counted)
{
    struct mock *mock = create_mock_device(64 * MIB, 0);
    stow_space *space = get_mock_space(mock);
    assert_ok(stow_space_set_limit(space, 1024 * MIB));
    void *held = stow_alloc(space, "small", 64);
    set_mock_hook(mock, allocate_during_operation, space);
    capture_reports();
    assert_returns_null(stow_alloc(space, "large", 100 * MIB), STOW_ERR_NOMEM);
    take_report(STOW_ERR_NOMEM);
    ck_assert_uint_eq(get_usage(space).peak_bytes, 128);
    stow_release(held);
}
