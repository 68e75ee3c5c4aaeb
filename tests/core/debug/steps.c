/* Periodic guard checks, enabled by STOWAGE_CHECK_EVERY. */
#include "support.h"

SCENARIO(corrupt_guard_in_step_four)
{
    char *block = stow_alloc(get_test_space(argument), "pressure", 800);
    stow_keep(block);
    for (int step = 0; step < 10; step++) {
        if (step == 4)
            *(char *)get_host_address(block + 800) = 0;
        stow_step();
    }
}

static const struct {
    const char *space, *setting, *message;
} cases[] = {
    {"host", "STOWAGE_CHECK_EVERY=1", "ending step 4 at"},
    {"test-async-device", "STOWAGE_CHECK_EVERY= On ", "ending step 4 at"},
    {"host", "STOWAGE_CHECK_EVERY=4", "ending step 7 at"},
};

TEST_EACH(check_every_reports_step_of_detection, cases)
{
    struct process_result result = RUN(corrupt_guard_in_step_four, cases[row].space, cases[row].setting);
    assert_exit(result, ABORTED);
    assert_contains(result.err, "write past the end of \"pressure\"");
    assert_contains(result.err, cases[row].message);
}

static void overrun_on_synchronize(enum mock_op op, const void *, size_t, void *block)
{
    if (op == MOCK_SYNCHRONIZE)
        ((char *)get_host_address(block))[8] = 0;
}

SCENARIO(end_step_during_kernel)
{
    struct mock *mock = create_mock("busy", (struct mock_options){.type = STOW_MEMORY_DEVICE, .has_synchronize = 1});
    set_mock_hook(mock, overrun_on_synchronize, stow_alloc(get_mock_space(mock), "field", 8));
    stow_step();
}

TEST(step_synchronizes_before_checking_guards)
{
    assert_contains(RUN(end_step_during_kernel, "", "STOWAGE_CHECK_EVERY=1").err, "found on ending step 0");
}

TEST(step_skips_guard_check_by_default)
{
    assert_clean(RUN(corrupt_guard_in_step_four, "host"));
    assert_clean(RUN(corrupt_guard_in_step_four, "host", "STOWAGE_CHECK_EVERY=off"));
}

TEST(debug_exit_checks_guards_of_live_blocks)
{
    assert_matches(RUN(corrupt_guard_in_step_four, "host", "STOWAGE_DEBUG=1").err,
                   "stowage: write past the end of \"pressure\"*found on exit\n");
}

SCENARIO(write_released_block_in_step_two)
{
    char *block = stow_alloc(stow_host(), "scratch", 8);
    stow_release(block);
    for (int step = 0; step < 5; step++) {
        if (step == 2)
            block[0] = 0;
        stow_step();
    }
}

TEST(check_every_verifies_quarantine)
{
    assert_matches(RUN(write_released_block_in_step_two, "", "STOWAGE_DEBUG=1", "STOWAGE_CHECK_EVERY=1").err,
                   "stowage: write after release of \"scratch\"*found on ending step 2 at *");
}
