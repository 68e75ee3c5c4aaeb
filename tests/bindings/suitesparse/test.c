/* Tests <stowage/suitesparse.h> through SuiteSparse's allocation functions. ../clients tests a full factorization. */
#include <stowage/suitesparse.h>

#include "support.h"

static int previous_hook_call_count;

static void *count_realloc(void *ptr, size_t size)
{
    previous_hook_call_count++;
    return realloc(ptr, size);
}

static void count_free(void *ptr)
{
    previous_hook_call_count++;
    free(ptr);
}

TEST(hooks_label_zero_and_resize_blocks)
{
    int ok;
    stow_space *space = stow_space_child(stow_host(), "sparse");
    stow_status status = stow_route_suitesparse(space);
    assert_ok(status);
    SuiteSparse_free(memset(SuiteSparse_malloc(100, 8), 1, 800));

    char *block = SuiteSparse_calloc(100, 8);
    assert_all_bytes(block, 800, 0);
    ck_assert_str_eq(get_record(block).label, "SuiteSparse");
    fill_pattern(block, 800, 1);
    block = SuiteSparse_realloc(5000, 100, 8, block, &ok);
    assert_filled(block, 800, 1);
    assert_live(space, 40000, 1);
    SuiteSparse_free(block);
}

TEST(hooks_accept_null_and_zero_size)
{
    assert_ok(stow_route_suitesparse(stow_host()));
    void *block = STOW_SUITESPARSE_GET_(realloc_func)(NULL, 10);
    assert_live(NULL, 10, 1);
    block = STOW_SUITESPARSE_GET_(realloc_func)(block, 0);
    assert_live(NULL, 0, 1);
    STOW_SUITESPARSE_GET_(free_func)(block);
    STOW_SUITESPARSE_GET_(free_func)(NULL);
}

TEST(existing_blocks_use_previous_hooks_after_repeated_routing)
{
    int ok;
    STOW_SUITESPARSE_SET_(realloc_func, count_realloc);
    STOW_SUITESPARSE_SET_(free_func, count_free);
    char *unrouted_block = memset(SuiteSparse_malloc(100, 1), 5, 100);
    assert_ok(stow_route_suitesparse(stow_host()));
    assert_ok(stow_route_suitesparse(stow_space_child(stow_host(), "sparse")));

    unrouted_block = SuiteSparse_realloc(5000, 100, 1, unrouted_block, &ok);
    assert_all_bytes(unrouted_block, 100, 5);
    SuiteSparse_free(unrouted_block);
    SuiteSparse_free(SuiteSparse_malloc(1, 1));
    ck_assert_int_eq(previous_hook_call_count, 2);
}

TEST(double_free_is_reported)
{
    assert_ok(stow_route_suitesparse(stow_host()));
    void *block = SuiteSparse_malloc(1, 1);
    SuiteSparse_free(block);
    capture_reports();
    SuiteSparse_free(block);
    assert_contains(take_report(STOW_ERR_RELEASED), "SuiteSparse");
}

TEST(route_rejects_null_or_device_space)
{
    struct mock *gpu = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    assert_status(stow_route_suitesparse(get_mock_space(gpu)), STOW_ERR_INVALID);
    assert_status(stow_route_suitesparse(NULL), STOW_ERR_INVALID);
    void *block = SuiteSparse_malloc(1, 1);
    assert_live(NULL, 0, 0);
    SuiteSparse_free(block);
}
