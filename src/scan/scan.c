/* Runs the phases of a scan, and extracts holder paths from its result. */
#include "scan/scan.h"

#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "stack/stack.h"

constexpr uint64_t BLOCK_MOVE_TIMEOUT_US = 10000000;
constexpr long MIN_RETRY_DELAY_NS = 100000;
constexpr size_t MAX_RETRY_DELAY_NS = 50000000;

constexpr size_t CLEARED_STACK_SIZE = 8 * KIB;
constexpr size_t MAX_WORDS_BELOW_EXIT = 48;
constexpr size_t EXIT_FUNCTION_SIZE =
    40; /* Bytes of code in exit(), which only calls the function that runs the handlers. */

#define OUT_OF_MEMORY_CAUSE "the search ran out of memory"

THREAD_LOCAL volatile uintptr_t scanning_thread_stack;

/* Allocated as metadata. On the stack, the next scan would find its block addresses and treat them as references. */
struct scan_state {
    struct scan_options options;
    struct thread_suspension suspension;
    struct root_layout layout;
    struct marker marker;
};

/* Returns false if no block can be an orphan, in which case the scan is skipped. */
static bool has_unkept_live_blocks(void)
{
    stow_usage live = {0};
    acquire_lock(LOCK_GROUPS);
    for (const struct allocation_group *group = NULL; !live.live_count && (group = get_next_group(group));)
        if (!load_relaxed(&group->kept))
            add_group_usage(group, &live);
    release_lock(LOCK_GROUPS);
    return live.live_count > 0;
}

/* Returns the cause of a failure, or NULL on success. */
static const char *mark_while_suspended(struct scan_result *scan, struct scan_state *state)
{
    struct marker *marker = &state->marker;
    if (!take_snapshot(&scan->snapshot, state->options.with_details) ||
        !init_marker(marker, &scan->snapshot, &scan->paths))
        return OUT_OF_MEMORY_CAUSE;
    if (!open_memory_reader(&marker->memory))
        return "the mappings cannot be listed in /proc";
    uint32_t keys = disable_protection_keys();
    bool has_succeeded = build_root_layout(&state->layout, marker, &state->suspension) &&
                         mark_from_roots(marker, &state->layout, &state->suspension);
    restore_protection_keys(keys);
    return has_succeeded ? NULL : OUT_OF_MEMORY_CAUSE;
}

/* Blocks all signals, because a handler could wait for a suspended thread or modify memory during the scan. */
static enum suspend_result try_suspend_and_mark(struct scan_result *scan, struct scan_state *state)
{
    sigset_t all, previous_mask;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_mask);
    /* get_module_role() uses fnmatch(), which may call malloc in any other locale. glibc's "C" object is static. */
    locale_t previous_locale = uselocale(newlocale(LC_ALL_MASK, "C", NULL));
    acquire_allocator_locks();
    enum suspend_result result = suspend_other_threads(&state->suspension);
    scan->failure = result == SUSPEND_OK ? mark_while_suspended(scan, state) : state->suspension.cause;
    resume_other_threads(&state->suspension);
    release_allocator_locks();
    uselocale(previous_locale);
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    return result;
}

static void suspend_and_mark(struct scan_result *scan, struct scan_state *state)
{
    uint64_t deadline = get_monotonic_time_us() + BLOCK_MOVE_TIMEOUT_US;
    add_relaxed(&waiting_scan_count, 1);
    for (long delay_ns = MIN_RETRY_DELAY_NS;
         try_suspend_and_mark(scan, state) == SUSPEND_RETRY && get_monotonic_time_us() < deadline;
         delay_ns = (long)min_size((size_t)delay_ns * 2, MAX_RETRY_DELAY_NS))
        nanosleep(&(struct timespec){.tv_nsec = delay_ns}, NULL);
    sub_relaxed(&waiting_scan_count, 1);
}

/* Marks the candidates that memory of an unknown owner points to, which are not orphans. Returns true if any exist. */
static bool mark_blocks_with_unknown_holder(struct marker *marker)
{
    size_t previous_count = marker->candidate_count;
    struct pointer_source source = {.kind = ROOT_UNTRACKED};
    for (size_t i = 0; i < marker->snapshot->blocks.count; i++)
        if (get_snapshot_block(marker->snapshot, i)->flags & SNAPSHOT_HAS_UNKNOWN_HOLDER)
            mark_block(marker, i, &source);
    scan_deferred_blocks(marker);
    return marker->candidate_count < previous_count;
}

/* Returns true if the orphans in `snapshot` fail a gate. `stowage run` may apply suppressions after the process ends.
 */
static bool has_conclusive_orphan(const struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->groups.count && get_settings()->suppress.length == 0; i++) {
        const struct group_snapshot *group = get_snapshot_group(snapshot, i);
        if (group->orphaned.count > 0 && !is_runtime_site(load_relaxed(&group->allocation_group->site)))
            return true;
    }
    return false;
}

/* Finishes marking and flags the remaining candidates. Returns the cause of a failure, or NULL on success. */
static const char *flag_orphans(struct scan_result *scan, struct scan_state *state)
{
    struct marker *marker = &state->marker;
    marker->reads_devices = state->options.reads_devices;
    scan_device_blocks(marker);
    bool has_unknown_holder = marker->candidate_count > 0 && mark_blocks_with_unknown_holder(marker);
    if (scan->paths.has_failed || marker->deferred.has_failed || marker->device_blocks.has_failed)
        return OUT_OF_MEMORY_CAUSE;
    if (marker->candidate_count == 0 && !has_unknown_holder)
        return NULL;
    if (marker->has_timed_out)
        return "the search timed out after 10 s";
    scan->unscanned_bytes = marker->unscanned_bytes + state->layout.unreadable_bytes;
    for (size_t i = 0; i < scan->snapshot.blocks.count; i++) {
        struct block_snapshot *block = get_snapshot_block(&scan->snapshot, i);
        if (!is_orphan_candidate(&scan->snapshot, block))
            continue;
        struct group_snapshot *group = get_snapshot_group(&scan->snapshot, block->group);
        block->flags |= SNAPSHOT_ORPHAN;
        group->orphaned.bytes += block->size;
        group->orphaned.count++;
    }
    if (has_unknown_holder && !has_conclusive_orphan(&scan->snapshot))
        return "a device block is reachable only through memory that may belong to its driver";
    return NULL;
}

NOINLINE static void run_scan_phases(struct scan_result *scan, struct scan_state *state)
{
    if (state->options.timeout_seconds)
        state->marker.deadline_us = get_monotonic_time_us() + state->options.timeout_seconds * (uint64_t)1000000;
    state->marker.memory.pagemap_fd = -1;
    suspend_and_mark(scan, state);
    if (!scan->failure)
        scan->failure = flag_orphans(scan, state);
    free_root_layout(&state->layout);
    close_memory_reader(&state->marker.memory);
    free_marker(&state->marker);
}

/* Without this, later frames and registers would inherit block addresses, and the next scan would miss orphans. */
[[gnu::zero_call_used_regs("all")]] NOINLINE static void clear_dead_stack(void)
{
    char dead[CLEARED_STACK_SIZE];
    explicit_bzero(dead, sizeof dead);
}

static const char *get_scan_unavailable_cause(void)
{
    if (!processor_abi.is_supported)
        return "the search does not support this processor architecture";
    if (is_any_lock_held() || block_move_depth)
        return "the calling thread is inside another Stowage call";
    return is_scan_blocked_by_checker() ? "the search cannot run under Valgrind or this sanitizer" : NULL;
}

void run_scan(struct scan_result *scan, struct scan_options options)
{
    *scan = (struct scan_result){.failure = get_scan_unavailable_cause(), .paths = ARRAY_OF(struct path_node)};
    if (is_any_lock_held() || !has_unkept_live_blocks()) {
        scan->failure = is_any_lock_held() ? scan->failure : NULL;
        return;
    }
    if (scan->failure)
        return;
    scanning_thread_stack = options.stack;
    PRESERVE_ERRNO();
    DISABLE_CANCELLATION();
    struct scan_state *state = allocate_metadata(sizeof *state);
    scan->failure = OUT_OF_MEMORY_CAUSE;
    if (state) {
        state->options = options;
        run_scan_phases(scan, state);
    }
    free_metadata(state, sizeof *state);
    if (scan->failure) {
        const char *failure = scan->failure;
        free_scan_result(scan);
        scan->failure = failure;
    }
}

void free_scan_result(struct scan_result *scan)
{
    bool has_run = scan->snapshot.blocks.count > 0;
    free_snapshot(&scan->snapshot);
    destroy_array(&scan->paths);
    *scan = (struct scan_result){0};
    if (has_run)
        clear_dead_stack();
    scanning_thread_stack = 0;
}

TRACER_CODE uintptr_t find_exit_caller_stack(uintptr_t handler_frame)
{
    const uintptr_t *words = (const uintptr_t *)handler_frame;
    for (size_t i = 0; i < MAX_WORDS_BELOW_EXIT; i++)
        if (words[i] - (uintptr_t)exit - 1 < EXIT_FUNCTION_SIZE)
            return (uintptr_t)&words[i] - processor_abi.saved_register_size;
    return handler_frame;
}

void format_root_name(const struct scan_result *scan, uint32_t path, char name[ROOT_NAME_CAPACITY])
{
    static const char *const kind_names[] = {[ROOT_GLOBAL] = "global", [ROOT_THREAD_LOCAL] = "thread-local",
                                             [ROOT_STACK] = "stack",   [ROOT_UNTRACKED] = "untracked",
                                             [ROOT_KEPT] = "kept",     [ROOT_LIBRARY] = "stowage"};
    const struct path_node *last = get_array_item(&scan->paths, path);
    if (last->kind != ROOT_GLOBAL || !get_variable_name((const void *)last->address, name, ROOT_NAME_CAPACITY))
        (void)snprintf(name, ROOT_NAME_CAPACITY, "%s", kind_names[last->kind]);
}

void get_holder_path(const struct scan_result *scan, uint32_t path, struct holder_path *holders)
{
    const struct path_node *last = get_array_item(&scan->paths, path);
    const struct group_snapshot *nearest_first[MAX_HOLDER_LINKS];
    const struct path_node *link = get_array_item(&scan->paths, last->parent);
    for (holders->count = 0; link->parent && holders->count < MAX_HOLDER_LINKS;
         link = get_array_item(&scan->paths, link->parent))
        nearest_first[holders->count++] = get_snapshot_group(&scan->snapshot, link->group);
    holders->has_gap = link->parent != 0;
    for (size_t i = 0; i < holders->count; i++)
        holders->links[i] = nearest_first[holders->count - 1 - i];
}

void reset_scan_after_fork(void)
{
    store_relaxed(&waiting_scan_count, 0);
}
