/* Runs a program built with AddressSanitizer against the uninstrumented library. */
#include "support.h"

/* Older sanitizer runtimes can crash at startup under the address randomization of newer kernels. */
#include <sys/personality.h>

static struct process_result run_test_program(const char *scenario, const char *setting)
{
    personality(ADDR_NO_RANDOMIZE);
    return run_program(LIST(TOOL, scenario), LIST(setting));
}

static const char *const settings[] = {NULL, "STOWAGE_DEBUG=1", "STOWAGE_POOL=off", "STOWAGE_PROTECT=*",
                                       "ASAN_OPTIONS=allow_user_poisoning=0"};

TEST_EACH(asan_reports_nothing_for_correct_program, settings)
{
    assert_clean(run_test_program("none", settings[row]));
}

static const struct {
    const char *name, *message;
} errors[] = {
    {"overrun", "stowage: access to byte 24 past the end of \"victim\" (host, 24 bytes)\n"},
    {"overrun_past_guard", "stowage: access to byte 72 past the end of \"victim\""},
    {"overrun_large", "stowage: access to byte 1048576 past the end of \"victim\""},
    {"underrun", "stowage: access to byte -33 before the start of \"victim\""},
    {"underrun_large", "stowage: access to byte -33 before the start of \"victim\""},
    {"use_after_free", "stowage: access to byte 3 after release of \"victim\""},
};

TEST_EACH(asan_report_names_block_of_invalid_read, errors)
{
    struct process_result result = run_test_program(errors[row].name, NULL);
    assert_exit(result, 1);
    assert_contains(result.err, "AddressSanitizer: use-after-poison");
    assert_contains(result.err, errors[row].message);
}

#ifdef HAVE_OMP
TEST(lsan_ignores_omp_runtime_allocations)
{
    struct process_result result = run_test_program("device", NULL);
    assert_clean(result);
    assert_contains(result.out, "used");
}
#endif

TEST(lsan_ignores_pointers_in_released_blocks)
{
    assert_contains(run_test_program("leak", NULL).err, "LeakSanitizer: detected memory leaks");
}
