/* Views compiled with STOW_NO_CONTINUE. */
#define STOW_NO_CONTINUE
#include "support.h"

#include <stdio.h>
#include <stowage/view.h>

SCENARIO(write_indirect_index)
{
    double *u = stow_calloc(stow_host(), "u", 4, sizeof *u);
    const stow_view v = STOW_VIEW(double, u, 4);
    const long index = strtol(argument, NULL, 10);

    STOW_FOR((i, 0, 2), STOW_SPAN(double, v), { STOW_AT(double, v, index *i) = 1; });
    stow_release(u);
}

TEST(no_continue_reports_fault_and_aborts)
{
    const struct process_result result = RUN(write_indirect_index, "4", "STOWAGE_ON_ERROR=continue");
    assert_exit(result, ABORTED);
    assert_contains(result.err, "bad index (4) into a view of \"u\"");
}

TEST(no_continue_allows_valid_index_in_debug_mode)
{
    assert_clean(RUN(write_indirect_index, "3", "STOWAGE_DEBUG=1"));
}
