/* The real runtime, with every GPU hidden from it. */
#include "support.h"

SCENARIO(request_hip_space)
{
    assert_returns_null(stow_space_get(argument), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "the HIP driver cannot start: hipErrorNoDevice");
}

static const char *const names[] = {"hip", "hip-managed:0", "hip-pinned"};

TEST_EACH(get_without_gpu_reports_runtime_error, names)
{
    assert_clean(RUN(request_hip_space, names[row], "HIP_VISIBLE_DEVICES=-1", "LD_LIBRARY_PATH=" RUNTIME_DIR));
}
