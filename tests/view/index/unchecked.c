/* Views compiled with STOW_NO_BOUNDS_CHECK. */
#define STOW_NO_BOUNDS_CHECK
#include "support.h"

#include <stowage/view.h>

TEST(unchecked_indexing_skips_bounds_checks)
{
    double u[48];
    const stow_view v = STOW_REBASE(STOW_VIEW(double, u, 6, 8), -2, 1);

    ck_assert_ptr_eq(&STOW_AT(double, v, 3, 8), u + 47);
    ck_assert_ptr_eq(&STOW_AT(double, STOW_SUBVIEW(v, 1, 8, 3, -2), -1, 2), u + 11);
    ck_assert_ptr_eq(&STOW_AT(double, v, -2, 9), u + 8);
}

TEST(unchecked_mode_still_validates_view_creation)
{
    double *u = STOW_NEW(stow_host(), "grid", double, 12);

    capture_reports();
    ck_assert_int_eq(stow_view_rank(STOW_VIEW(double, u, 13)), 0);
    take_report(STOW_ERR_BOUNDS);
    stow_release(u);
}
