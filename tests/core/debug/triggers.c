/* STOWAGE_FAIL_NTH and STOWAGE_BREAK_ID. */
#include "support.h"

#include <inttypes.h>
#include <stdio.h>

static void print_allocation_result(void *result)
{
    putchar(result ? '.' : stow_last_error() == STOW_ERR_NOMEM ? 'x' : '?');
}

SCENARIO(call_five_allocation_functions)
{
    void *blocks[] = {stow_alloc(stow_host(), "a", 8), stow_calloc(stow_host(), "b", 1, 8),
                      stow_aligned_alloc(get_test_space("test-device"), "c", 4096, 8),
                      stow_realloc_in(stow_host(), "d", NULL, 8)};
    for (size_t i = 0; i < COUNT(blocks); i++)
        print_allocation_result(blocks[i]);
    void **kept = blocks[0] ? &blocks[0] : &blocks[1];
    fill_pattern(*kept, 8, 1);
    void *grown = stow_realloc(*kept, 9);
    print_allocation_result(grown);
    *kept = grown ? grown : *kept;
    assert_filled(*kept, 8, 1);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
}

static const char *const patterns[] = {"x....", ".x...", "..x..", "...x.", "....x"};

TEST_EACH(fail_nth_fails_only_selected_allocation, patterns)
{
    char setting[32];
    snprintf(setting, sizeof setting, "STOWAGE_FAIL_NTH=%d", row + 1);
    struct process_result result = RUN(call_five_allocation_functions, "", setting);
    assert_exit(result, 0);
    ck_assert_str_eq(result.out, patterns[row]);
    assert_matches(result.err, "stowage: out of memory for *it fails on purpose, for STOWAGE_*");
    assert_not_contains(result.err, "leaked");
}

static const struct {
    const char *setting, *warning;
} unused_settings[] = {
    {"STOWAGE_FAIL_NTH=6", "STOWAGE_FAIL_NTH=6 had no effect: the run made 5 allocations\n"},
    {"STOWAGE_BREAK_ID=6", "STOWAGE_BREAK_ID=6 had no effect: no block had that id\n"},
    {"STOWAGE_PROTECT=c", "STOWAGE_PROTECT had no effect: no host block had a matching label\n"},
    {"STOWAGE_FAIL_NTH=-1", "ignoring STOWAGE_FAIL_NTH=-1: expected a whole number, or none\n"},
    {"STOWAGE_CHECK_EVERY=x", "ignoring STOWAGE_CHECK_EVERY=x: expected a number of steps, or off\n"},
};

TEST_EACH(ineffective_setting_prints_warning, unused_settings)
{
    struct process_result result = RUN(call_five_allocation_functions, "", unused_settings[row].setting);
    ck_assert_str_eq(result.out, ".....");
    assert_contains(result.err, unused_settings[row].warning);
}

SCENARIO(print_block_id)
{
    for (int i = 0; i < 9000; i++) {
        stow_release(stow_alloc(stow_host(), stow_labelf("cell %d", i), 8));
        if (i % 1000 == 0)
            stow_step();
    }
    void *block = stow_alloc_at(stow_host(), "chosen", 24, "pick.c", 3);
    printf("%" PRIu64, get_record(block).id);
    stow_release(block);
}

TEST(block_ids_are_unchanged_by_debug_settings)
{
    char setting[64];
    snprintf(setting, sizeof setting, "STOWAGE_BREAK_ID=%s", RUN(print_block_id, "").out);
    struct process_result result = RUN(print_block_id, "", setting, "STOWAGE_DEBUG=1", "STOWAGE_CHECK_EVERY=1");
    assert_exit(result, 0);
    assert_matches(result.err, "stowage: STOWAGE_BREAK_ID=* is \"chosen\" (host, 24 bytes), "
                               "allocated at pick.c:3, step 9; no debugger is attached, *\n");
}
