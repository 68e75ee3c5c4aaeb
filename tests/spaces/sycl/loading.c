/* A C program that links neither SYCL nor C++. */
#include "support.h"

SCENARIO(request_sycl_space)
{
    assert_returns_null(stow_space_get("sycl"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), argument);
}

TEST(get_without_device_reports_cause)
{
    assert_clean(RUN(request_sycl_space, "finds no device", "ONEAPI_DEVICE_SELECTOR=!*:*"));
    assert_clean(RUN(request_sycl_space, "nonsense", "ONEAPI_DEVICE_SELECTOR=nonsense"));
}

TEST(get_with_invalid_number_reports_last_device)
{
    assert_returns_null(stow_space_get("sycl-managed:999"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "there is no SYCL device 999; the last is ");
}

/* The runtime's drivers may need a newer libstdc++ than the one that libomptarget loads. */
TEST(get_after_other_modules_succeeds_or_reports_cause)
{
    stow_space_get("omp");
    stow_space_get("hip");
    if (stow_space_get("sycl"))
        assert_ok(stow_release(allocate_filled_block(get_test_space("sycl"), "grid", 100, 1)));
    else
        assert_contains(stow_last_message(), "libstdc++");
}

#ifdef STOWAGE_COMMAND
TEST(spaces_command_lists_sycl_with_other_runtimes)
{
    struct process_result run = run_program(LIST(STOWAGE_COMMAND, "spaces"), NULL);
    assert_clean(run);
    assert_contains(run.out, "\nsycl:0           available");
    assert_contains(run.out, "\nsycl-pinned:0    available");
}
#endif

TEST(space_works_without_libm)
{
    assert_clean(run_program(LIST(BARE_PROGRAM), NULL));
}
