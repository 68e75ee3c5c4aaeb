/* The checks that run at the end of each step and at exit. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "block/block.h"
#include "debug/debug.h"
#include "pool/pool.h"
#include "recorder/recorder.h"
#include "report/report.h"

/* Without this wait, corruption by a kernel that is still running would be attributed to a later step. */
static void wait_for_devices(void)
{
    struct failure ignored;
    for (stow_space *space = NULL; (space = get_next_space(space));)
        if (!space->parent && space->pool->needs_sync)
            synchronize_pool(space->pool, &ignored);
}

static void check_blocks_at_step(struct location location)
{
    uint64_t interval = get_settings()->check_every, step = load_relaxed(&current_step);
    if (likely(interval == 0) || (step + 1) % interval != 0)
        return;
    char action[sizeof "ending step 18446744073709551615"];
    (void)snprintf(action, sizeof action, "ending step %" PRIu64, step);
    wait_for_devices();
    /* Pass UINT64_MAX instead of taking a mark, which would change the ids of later blocks. */
    check_pool_blocks(NULL, UINT64_MAX, action, location);
}

/*
 * Memcheck reports a block as lost unless a pointer to it exists, and records contain none. Adds one for each block
 * that is exempt from leak reports.
 */
static bool add_memcheck_root(const stow_record *block, struct allocation_group *, void *)
{
    bool is_exempt = (block->flags & STOW_RECORD_KEPT) || is_excluded_from_leaks(block);
    void **root = is_exempt ? (void **)allocate_root_metadata(sizeof *root) : NULL;
    if (root)
        *root = block->data;
    return false;
}

static void run_exit_checks(void)
{
    if (get_settings()->debug) {
        /* Flush first, so that any error appears after the program's own output. */
        (void)fflush(stdout);
        check_pool_blocks(&host_pool, UINT64_MAX, "exit", (struct location){0});
    }
    if (is_memory_checker_active())
        for_each_block(NULL, ITERATE_CONCURRENT, add_memcheck_root, NULL);
    if (get_fork_depth() == 0) {
        warn_if_protect_unused();
        if (get_settings()->stacks.length > 0 && !has_captured_stack() && !get_interceptor())
            print_warning("STOWAGE_STACKS had no effect: no block had a matching label");
        warn_if_triggers_unused();
    }
}

void notify_debug_checks(const struct event *event)
{
    if (event->kind == EVENT_STEP)
        check_blocks_at_step(event->site);
    else if (event->kind == EVENT_PROTECT)
        ensure_segv_handler();
    else if (event->kind == EVENT_EXIT)
        run_exit_checks();
}

constexpr unsigned EXIT_SCAN_TIMEOUT_SECONDS = 10;

/* A program that exits after an allocation failure frees nothing, and that failure's report has listed the blocks. */
constexpr size_t MAX_ENTRIES_AFTER_ALLOCATION_FAILURE = 3;

/* Runs at exit, because until then the program could still create a space with the name in STOWAGE_LIMIT. */
static void warn_of_unused_limits(void)
{
    struct string_slice limits = get_settings()->limits, name;
    size_t bytes;
    while (get_fork_depth() == 0 && pop_space_limit(&limits, &name, &bytes))
        if (!is_valid_space_name(name))
            print_warning("STOWAGE_LIMIT had no effect on \"%.*s\": there was no such space",
                          (int)min_size(name.length, 200), name.start);
}

static bool stop_at_leak(const stow_record *block, struct allocation_group *, void *found)
{
    return *(bool *)found = is_leak(block, 0);
}

/* Lets a program without leaks skip the scan at exit. */
static bool has_leak(void)
{
    bool found = false;
    for_each_block(NULL, ITERATE_CONCURRENT, stop_at_leak, &found);
    return found;
}

/*
 * Prints a warning and returns true if stowage::all missed some allocations, because a leak could be among them. A
 * forked child leaves this check to its parent.
 */
static bool check_coverage_gap(void)
{
    const char *gap = is_interceptor_linked() && get_fork_depth() == 0 ? get_coverage_gap() : nullptr;
    if (gap)
        print_warning("STOWAGE_LEAK_EXIT_CODE fails this run, as leaks cannot be ruled out: %s", gap);
    return gap != NULL;
}

void report_at_exit(int exit_status, uintptr_t handler_frame)
{
    if (is_any_lock_held()) {
        print_warning("no report at exit: a signal handler called exit while its thread held a Stowage lock");
        return;
    }
    const struct settings *options = get_settings();
    bool should_print = options->leaks.printed && options->rank_reports_leaks;
    bool should_fail_on_leak = options->leak_exit_code != 0 && (exit_status & 0xff) == 0;
    bool only_orphans = options->leaks.only_orphans;
    bool should_scan =
        options->orphans.at_exit &&
        (is_recorder_running() || ((should_print || (should_fail_on_leak && only_orphans)) && has_leak()));
    struct scan_result scan = {.failure = "STOWAGE_ORPHANS is off"};
    if (should_scan) {
        /* Device blocks are not read, because the library calls no space operation at exit. */
        bool is_required = only_orphans || options->orphans.is_required;
        run_scan(&scan, (struct scan_options){.stack = find_exit_caller_stack(handler_frame),
                                              .timeout_seconds = is_required ? 0 : EXIT_SCAN_TIMEOUT_SECONDS});
        record_exit_scan(&scan);
    }
    raise_event(&(struct event){.kind = EVENT_EXIT, .action = "exit"});
    warn_of_unused_limits();

    if (!should_print && !should_fail_on_leak)
        return;
    size_t leak_count = report_leaks((struct leak_report_options){
        .fd = should_print ? STDERR_FILENO : -1,
        .scan = should_scan || only_orphans ? &scan : nullptr,
        .only_orphans = only_orphans && !scan.failure,
        .is_brief = !options->leaks.lists_all && !options->debug && options->stacks.length == 0,
        /* Programs commonly leave blocks from malloc to the exit, whereas a block from stow_alloc needs a release. */
        .allows_reachable = is_interceptor_linked() && !should_fail_on_leak,
        .max_entries = options->leaks.lists_all     ? SIZE_MAX
                       : has_recent_holder_report() ? MAX_ENTRIES_AFTER_ALLOCATION_FAILURE
                                                    : MAX_LEAK_ENTRIES});
    /* glibc allows an exit handler to call exit() again, and still runs the remaining handlers and flushes streams. */
    if (should_fail_on_leak && (leak_count > 0 || check_coverage_gap()))
        exit(options->leak_exit_code);
}
