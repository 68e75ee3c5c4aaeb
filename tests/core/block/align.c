#include "support.h"

TEST(align_rounds_sizes_up_and_down)
{
    ck_assert_uint_eq(stow_align_up(0, 64), 0);
    ck_assert_uint_eq(stow_align_up(1, 64), 64);
    ck_assert_uint_eq(stow_align_up(64, 64), 64);
    ck_assert_uint_eq(stow_align_up(65, 1), 65);
    ck_assert_uint_eq(stow_align_down(127, 64), 64);
    ck_assert_uint_eq(stow_align_down(128, 64), 128);
}

TEST(align_up_saturates_on_overflow)
{
    ck_assert_uint_eq(stow_align_up(SIZE_MAX - 63, 64), SIZE_MAX - 63);
    ck_assert_uint_eq(stow_align_up(SIZE_MAX - 62, 64), SIZE_MAX);
}

TEST(pointer_arithmetic_does_not_access_device_memory)
{
    char *block = stow_alloc(get_test_space("test-device"), "grid", 600);

    ck_assert_ptr_eq(stow_offset(stow_offset(block, 300), -299), block + 1);
    ck_assert_uint_eq(stow_align_offset(block, 256), 0);
    ck_assert_uint_eq(stow_align_offset(block + 1, 256), 255);
    ck_assert_int_eq(stow_is_aligned(block + 256, 256), 1);
    ck_assert_int_eq(stow_is_aligned(block + 128, 256), 0);
    stow_release(block);
}
