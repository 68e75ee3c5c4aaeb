/* Views inside target regions, on the highest-numbered OpenMP device. */
#include "expect.h"

#include <stowage/stowage.h>
#include <stowage/view.h>
#include <string.h>

#include <omp.h>

static void expect_sequence(const int *u, const char *description)
{
    int copy[48];

    expect_true(stow_copy(copy, u, sizeof copy) == STOW_OK && stow_check(u) == STOW_OK, description);
    for (int i = 0; i < 48; i++) {
        expect_true(copy[i] == i, description);
    }
}

int main(void)
{
    const int device = omp_get_num_devices() - 1;
    int *u = STOW_NEW(stow_space_get(stow_labelf("omp:%d", device)), "grid", int, 48);
    stow_view v = STOW_REBASE(STOW_VIEW(int, u, 6, 8), -1, -1);
    int sum = 0;

    stow_set_error_handler(record_report, NULL);
#pragma omp target teams distribute parallel for collapse(2) device(device)
    for (int i = -1; i < 5; i++) {
        for (int j = -1; j < 7; j++) {
            STOW_AT(int, v, i, j) = (i + 1) * 8 + j + 1;
        }
    }
    expect_sequence(u, "a view is passed with no clause");

#pragma omp target device(device) firstprivate(v) map(from : sum)
    {
        const stow_view row = STOW_SUBVIEW(STOW_SLICE(v, 0, 2), 0, 6, 3, -2);

        sum = STOW_AT(int, row, 1);
    }
    expect_true(sum == 29 && report_count == 0, "views are derived on the device");

    const struct {
        stow_view view;
    } wrapper = {v};
    const stow_view views[] = {STOW_SLICE(v, 0, 0), STOW_SLICE(v, 0, 1)};
    int view_index = 1;

#pragma omp target device(device) map(from : sum)
    sum = STOW_AT(int, wrapper.view, 0, 0) + STOW_AT(int, views[view_index], 0);
    expect_true(sum == 9 + 17 && report_count == 0, "views are passed inside structs and arrays");

#pragma omp target teams distribute parallel for device(device)
    for (int i = -1; i < 5; i++) {
        STOW_AT(int, v, i, -2) = -1;
    }
    expect_true(report_count == 6, "each invalid index is reported");
    expect_true(strstr(last_report, "-2) into a view of \"grid\" (omp:") && strstr(last_report, "extents (6, 8)") &&
                    strstr(last_report, "target.c:"),
                "the report has the index, label, extents and site");
    expect_sequence(u, "an invalid index does not write to the block");

    stow_release(u);
    return 0;
}
