/* Checks where the program stops under gdb. */
#include "support.h"

static struct process_result run_test_program(const char *scenario, const char *setting)
{
    return run_program(LIST(TOOL, "-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex", "run", "-ex",
                            "backtrace", "--args", PROGRAM, scenario),
                       LIST(setting));
}

TEST(break_id_stops_in_allocating_function)
{
    struct process_result result = run_test_program("use_after_free", "STOWAGE_BREAK_ID=2");
    assert_matches(result.err, "*STOWAGE_BREAK_ID=2 is \"successor\"*stopping in the debugger*");
    assert_matches(result.out, "*SIGTRAP* in read_after_release (*");
}

TEST(protect_stops_at_faulting_instruction)
{
    assert_matches(run_test_program("overrun_large", "STOWAGE_PROTECT=victim").out,
                   "*SIGSEGV*#0 *read_past_large_block (*");
}
