/* A death test for each misuse, which checks the complete message. */
#include "support.h"

#include <setjmp.h>
#include <stdio.h>

static char *allocate_pressure(void)
{
    for (int step = 0; step < 12; step++)
        stow_step();
    char *block = stow_alloc_at(stow_host(), "pressure", 800, "solver.c", 88);
    stow_keep(block);
    return block;
}

static char *make_released_block(void)
{
    char *block = allocate_pressure();
    stow_release_at(block, "cleanup.c", 5);
    return block;
}

static char *make_corrupt_block(int offset)
{
    char *block = allocate_pressure();
    block[offset] ^= 1;
    return block;
}

static char foreign_buffer[1000];

#define MISUSE(name, call) \
    static void name(void) \
    {                      \
        (void)(call);      \
    }

MISUSE(release_twice, stow_release_at(make_released_block(), "user.c", 9))
MISUSE(free_twice, stow_free_at(make_released_block(), "user.c", 9))
MISUSE(retain_released, stow_retain_at(make_released_block(), "user.c", 9))
MISUSE(realloc_released, stow_realloc_at(make_released_block(), 8, "user.c", 9))
MISUSE(copy_released, stow_copy(foreign_buffer, make_released_block(), 8))
MISUSE(release_foreign, stow_release_at(foreign_buffer, "user.c", 9))
MISUSE(release_interior, stow_release_at(allocate_pressure() + 16, "user.c", 9))
MISUSE(release_overrun, stow_release_at(make_corrupt_block(800), "user.c", 9))
MISUSE(release_underrun, stow_release_at(make_corrupt_block(-1), "user.c", 9))
MISUSE(realloc_overrun, stow_realloc_at(make_corrupt_block(803), 8, "user.c", 9))
MISUSE(check_overrun, stow_check(make_corrupt_block(800)))
MISUSE(copy_past_destination, stow_copy(allocate_pressure() + 8, foreign_buffer, 800))
MISUSE(copy_past_source, stow_copy(foreign_buffer, allocate_pressure(), 801))
MISUSE(fill_before_start, stow_memset(allocate_pressure() - 8, 0, 800))
MISUSE(fill_past_end, stow_memset(allocate_pressure(), 0, 801))

#define REPORT(fault, location) \
    "stowage: " fault " \"pressure\" (host, 800 bytes)\n  allocated at solver.c:88, step 12\n  " location "\n"

static const struct {
    void (*commit)(void);
    const char *status;
    const char *report;
} misuses[] = {
    {release_twice, "STOW_ERR_RELEASED", REPORT("release of the already released block", "release called at user.c:9")},
    {free_twice, "STOW_ERR_RELEASED", REPORT("release of the already released block", "release called at user.c:9")},
    {retain_released, "STOW_ERR_RELEASED", REPORT("retain of the already released block", "retain called at user.c:9")},
    {realloc_released, "STOW_ERR_RELEASED",
     REPORT("reallocation of the already released block", "reallocation called at user.c:9")},
    {copy_released, "STOW_ERR_RELEASED",
     REPORT("copy of the already released block", "copy called at *misuse.c:[1-9]*")},
    {release_foreign, "STOW_ERR_FOREIGN",
     "stowage: release of 0x*, which is not a Stowage block\n"
     "  it came from another allocator, or was released and its memory given back\n"
     "  release called at user.c:9\n"},
    {release_interior, "STOW_ERR_INTERIOR",
     REPORT("release of an interior pointer, 16 bytes into", "release called at user.c:9")},
    {release_overrun, "STOW_ERR_CORRUPT",
     REPORT("write past the end of", "byte 800 was overwritten, found on release at user.c:9")},
    {release_underrun, "STOW_ERR_CORRUPT",
     REPORT("write before the start of", "byte -1 was overwritten, found on release at user.c:9")},
    {realloc_overrun, "STOW_ERR_CORRUPT",
     REPORT("write past the end of", "byte 803 was overwritten, found on reallocation at user.c:9")},
    {check_overrun, "STOW_ERR_CORRUPT",
     REPORT("write past the end of", "byte 800 was overwritten, found on check at *misuse.c:[1-9]*")},
    {copy_past_destination, "STOW_ERR_BOUNDS",
     REPORT("copy of 800 bytes from byte 8 runs past the end of", "copy called at *misuse.c:[1-9]*")},
    {copy_past_source, "STOW_ERR_BOUNDS",
     REPORT("copy of 801 bytes from byte 0 runs past the end of", "copy called at *misuse.c:[1-9]*")},
    {fill_before_start, "STOW_ERR_BOUNDS",
     REPORT("fill of 800 bytes from byte -8 starts before", "fill called at *misuse.c:[1-9]*")},
    {fill_past_end, "STOW_ERR_BOUNDS",
     REPORT("fill of 801 bytes from byte 0 runs past the end of", "fill called at *misuse.c:[1-9]*")},
};

SCENARIO(run_misuse)
{
    misuses[strtol(argument, NULL, 10)].commit();
    fputs(stow_status_name(stow_last_error()), stdout);
}

TEST_EACH(misuse_is_reported_and_aborts, misuses)
{
    struct process_result run = RUN(run_misuse, stow_labelf("%d", row));

    assert_exit(run, ABORTED);
    assert_matches(run.err, misuses[row].report);
}

TEST_EACH(on_error_continue_prints_report_and_returns_status, misuses)
{
    struct process_result run = RUN(run_misuse, stow_labelf("%d", row), "STOWAGE_ON_ERROR=continue");

    assert_exit(run, 0);
    assert_matches(run.err, misuses[row].report);
    ck_assert_str_eq(run.out, misuses[row].status);
}

static void print_status(stow_status status, const char *message, void *stream)
{
    (void)message;
    fprintf(stream, "%s;", stow_status_name(status));
    fflush(stream);
}

SCENARIO(install_and_remove_handler)
{
    stow_set_error_handler(print_status, stdout);
    stow_release_at(foreign_buffer, "handled.c", 1);
    stow_space_set_limit(stow_host(), 0);
    stow_alloc_at(stow_host(), "grid", 1, "handled.c", 2);
    stow_space_get("a failure that is no report");

    stow_set_error_handler(NULL, NULL);
    stow_release_at(foreign_buffer, "unhandled.c", 3);
}

TEST(handler_replaces_report_and_abort_until_removed)
{
    struct process_result run = RUN(install_and_remove_handler, "");

    assert_exit(run, ABORTED);
    ck_assert_str_eq(run.out, "STOW_ERR_FOREIGN;STOW_ERR_NOMEM;");
    ck_assert_uint_eq(count_occurrences(run.err, "stowage: "), 1);
    assert_contains(run.err, "unhandled.c:3");
}

static void trigger_nested_report(stow_status status, const char *message, void *context)
{
    print_status(status, message, context);
    stow_release_at(foreign_buffer, "handler.c", 2);
}

SCENARIO(misuse_in_handler)
{
    stow_set_error_handler(trigger_nested_report, stdout);
    release_interior();
}

TEST(recursively_failing_handler_is_bypassed)
{
    struct process_result run = RUN(misuse_in_handler, "", "STOWAGE_ON_ERROR=continue");

    assert_exit(run, 0);
    assert_matches(run.out, "STOW_ERR_INTERIOR;*");
    assert_contains(run.err, "handler.c:2");
}

static jmp_buf jump_target;

static void exit_by_longjmp(stow_status status, const char *message, void *context)
{
    (void)message;
    (void)context;
    longjmp(jump_target, (int)status);
}

TEST(handler_can_longjmp_repeatedly)
{
    static int jumps;
    stow_set_error_handler(exit_by_longjmp, NULL);
    if (setjmp(jump_target) != 0)
        jumps++;
    if (jumps < 20)
        stow_release(foreign_buffer);
    ck_assert_int_eq(jumps, 20);
}

static int count_recursive_jumps(int levels)
{
    volatile char frame[2000];
    frame[0] = 1;
    if (setjmp(jump_target) == 0)
        return stow_release(foreign_buffer), 0;
    return (levels > 1 ? count_recursive_jumps(levels - 1) : 0) + frame[0];
}

TEST(handler_can_longjmp_at_each_recursion_depth)
{
    stow_set_error_handler(exit_by_longjmp, NULL);
    ck_assert_int_eq(count_recursive_jumps(60), 60);
}

TEST(longjmp_from_check_leaks_no_reference)
{
    static char *block;
    block = stow_alloc(stow_host(), "grid", 8);
    block[8] ^= 1;
    stow_set_error_handler(exit_by_longjmp, NULL);
    if (setjmp(jump_target) == 0)
        ck_abort_msg("the check returned %d", stow_check_all());
    ck_assert_uint_eq(get_record(block).refs, 1);
    block[8] ^= 1;
    assert_ok(stow_release(block));
}

SCENARIO(access_device_block)
{
    *(volatile char *)stow_alloc(get_test_space("test-device"), "grid", 8) = 1;
}

/* Many tests depend on this fault. Sanitizers catch the signal and exit. */
TEST(host_access_to_simulated_device_faults)
{
    struct process_result run = RUN(access_device_block, "");
    ck_assert(run.status == 128 + SIGSEGV || strstr(run.err, "SEGV"));
}

TEST(double_release_cannot_drop_adopted_range_reference)
{
    char *arena = stow_alloc(stow_host(), "arena", 1000);
    assert_ok(stow_adopt(stow_host(), "patch", arena + 100, 100, NULL, NULL));
    assert_ok(stow_release(arena));

    capture_reports();
    assert_status(stow_release(arena), STOW_ERR_RELEASED);
    assert_contains(take_report(STOW_ERR_RELEASED), "already released block \"arena\"");
    ck_assert_ptr_null(stow_realloc(arena, 2000));
    assert_contains(take_report(STOW_ERR_RELEASED), "already released block \"arena\"");
    assert_ok(stow_release(arena + 100));
    ck_assert_int_eq(stow_lookup(arena, NULL), 0);
}
