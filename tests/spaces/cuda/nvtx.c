/* The module's NVTX calls, which a simulated tool receives through the real NVTX headers. */
#include "nvtx.h"

#include "support.h"

TEST(block_is_named_region_with_inaccessible_guard)
{
    char *block = stow_alloc(get_test_space("cuda"), "pressure", 800);
    ck_assert_str_eq(tool_get_region_name(block + 799), "pressure");
    ck_assert_uint_eq(tool_get_open_range_count("pressure"), 1);
    ck_assert(tool_is_accessible(stow_header_of(block)));
    assert_ok(stow_check(block));
    ck_assert(!tool_is_accessible(block + 800));

    assert_ok(stow_relabel(block, "flux"));
    ck_assert_str_eq(tool_get_region_name(block), "flux");
    ck_assert_uint_eq(tool_get_open_range_count("pressure"), 0);

    stow_release(block);
    ck_assert(!tool_is_accessible(block));
    ck_assert_uint_eq(tool_get_open_range_count("flux"), 0);
    assert_ok(stow_space_trim(get_test_space("cuda")));
    ck_assert_uint_eq(tool_get_heap_count(), 0);
}

TEST(reused_block_is_registered_again)
{
    for (int step = 0; step < 3; step++) {
        char *block = stow_alloc(get_test_space("cuda"), "halo", 64);
        ck_assert_str_eq(tool_get_region_name(block), "halo");
        stow_release(block);
        stow_step();
    }
}

TEST(pinned_block_has_time_range_but_no_heap)
{
    char *block = stow_alloc(get_test_space("cuda-pinned"), "staging", 800);
    ck_assert_uint_eq(tool_get_open_range_count("staging"), 1);
    ck_assert_uint_eq(tool_get_heap_count(), 0);
    stow_release(block);
    ck_assert_uint_eq(tool_get_open_range_count("staging"), 0);
}

TEST(raw_memory_stays_accessible)
{
    char *raw = stow_space_allocate(get_test_space("cuda"), 1000);
    ck_assert(tool_is_accessible(raw));
    ck_assert_uint_eq(tool_get_heap_count(), 0);
    stow_space_deallocate(get_test_space("cuda"), raw, 1000);
}
