/* The NaN fill of new blocks, and the verification of device guards on release. */
#include "support.h"

#include <math.h>

#define DEBUG "STOWAGE_DEBUG=on"

static const char *const spaces[] = {"host", "test-device", "test-async-device", "test-pinned", "test-managed"};
static const char *const devices[] = {"test-device", "test-async-device", "test-managed"};

static void assert_nan(const char *ptr, size_t size)
{
    for (size_t offset = 0; offset < size; offset += sizeof(double)) {
        double as_double;
        float as_floats[2];
        REQUIRE(stow_copy(&as_double, ptr + offset, sizeof as_double) == STOW_OK);
        memcpy(as_floats, &as_double, sizeof as_floats);
        REQUIRE(isnan(as_double) && isnan(as_floats[0]) && isnan(as_floats[1]));
    }
}

SCENARIO(read_new_blocks)
{
    stow_space *space = get_test_space(argument);
    for (int round = 0; round < 3; round++) {
        char *block = stow_alloc(space, "u", 8000), *zeroed = stow_calloc(space, "u", 1000, 8);
        assert_nan(block, 8000);
        assert_all_bytes(zeroed, 8000, 0);
        fill_pattern(block, 8000, 1);
        block = stow_realloc(block, 8016);
        assert_filled(block, 8000, 1);
        assert_nan(block + 8000, 16);
        stow_release(block);
        stow_release(zeroed);
    }
}

TEST_EACH(alloc_fills_with_nan_unless_zeroed, spaces)
{
    assert_clean(RUN(read_new_blocks, spaces[row], DEBUG, "STOWAGE_QUARANTINE=0"));
}

SCENARIO(overflow_device_block)
{
    stow_space *space = get_test_space(argument);
    char *block = stow_alloc(space, "halo", 100);
    capture_reports();
    *(char *)get_host_address(block + 100) = 0;
    assert_returns_null(stow_realloc(block, 200), STOW_ERR_CORRUPT);
    take_report(STOW_ERR_CORRUPT);
    assert_status(stow_release(block), STOW_ERR_CORRUPT);
    assert_matches(take_report(STOW_ERR_CORRUPT),
                   "stowage: write past the end of \"halo\"*byte 100 *found on release at *");
    assert_ok(stow_release(stow_alloc(space, "halo", 100)));
}

TEST_EACH(release_and_realloc_verify_device_guards, devices)
{
    assert_clean(RUN(overflow_device_block, devices[row], DEBUG));
}

SCENARIO(corrupt_released_guard)
{
    stow_space *space = get_test_space(argument);
    char *stale = stow_alloc(space, "halo", 100);
    stow_release(stale);
    *(char *)get_host_address(stale + 100) = 0;
    for (int i = 0; i < 100; i++)
        assert_ok(stow_release(stow_alloc(space, "halo", 100)));
}

TEST_EACH(alloc_rewrites_corrupted_guard, devices)
{
    assert_clean(RUN(corrupt_released_guard, devices[row], DEBUG, "STOWAGE_QUARANTINE=64K"));
}
