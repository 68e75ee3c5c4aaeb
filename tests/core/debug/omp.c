/* The check of a device's quarantine at exit. These devices use host memory, so no kernel is needed. */
#include "support.h"

SCENARIO(write_released_device_block)
{
    char *block = stow_alloc(get_test_space("omp:0"), "flux", 100);
    stow_release(block);
    if (*argument)
        block[9] = 0;
}

TEST(exit_checks_device_quarantine_before_runtime_shutdown)
{
    assert_clean(RUN(write_released_device_block, "", "STOWAGE_DEBUG=1"));
    assert_matches(RUN(write_released_device_block, "write", "STOWAGE_DEBUG=1").err,
                   "stowage: write after release of \"flux\" (omp:0, *byte 9 *found on exit\n");
}
