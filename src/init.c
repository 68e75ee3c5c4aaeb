/* Every constructor, destructor and fork handler, and the dispatch of events. Each lists its steps in order. */
#include <pthread.h>
#include <stdlib.h>

#include "base/base.h"
#include "block/block.h"
#include "recorder/recorder.h"
#include "report/report.h"
#include "tag/tag.h"
#include "transfer/transfer.h"
#include "view/view.h"

/* The shim, and with it the interceptor, exists only on x86-64. */
#ifdef __x86_64__
#include "intercept/intercept.h"
#endif

static THREAD_LOCAL bool is_exiting_thread;

static void forward_event_to_recorder(const struct event *event)
{
    if (notify_recorder(event))
        wake_watcher();
}

static stow_status dispatch_event(const struct event *event)
{
    is_exiting_thread |= event->kind == EVENT_EXIT;
    if (event->kind == EVENT_START)
        start_watcher();
    else if (event->kind == EVENT_STEP)
        dump_if_no_watcher();
    else if (event->kind == EVENT_EXIT)
        finish_pending_dumps();
    forward_event_to_recorder(event);
    if (event->kind >= FIRST_FAULT)
        return handle_fault(event, is_exiting_thread);
    notify_debug_checks(event);
    if (event->kind == EVENT_STEP)
        scan_if_step_is_due();
    return STOW_OK;
}

static void reset_after_fork_in_child(void)
{
    release_locks_in_child();
    reset_threads_in_child();
    reset_heaps_in_child();
    reset_tag_readers_after_fork();
    reset_block_checks_after_fork();
    reset_mailboxes_after_fork();
    reset_scan_after_fork();
    reset_recorder_after_fork();
#ifdef __x86_64__
    /* A forked child is not recorded. */
    if (is_tracking_enabled())
        advance_intercept_mode(MODE_STOPPED);
#endif
}

/*
 * Must run as early as possible, because fork handlers that are registered before these run with every lock held.
 *
 * pthread_atfork would pass this library's `__dso_handle`, and exit unregisters the handlers of each such handle. Since
 * glibc 2.36 that can happen between another thread's prepare and parent handlers, which leaves every lock held.
 */
static void register_fork_handlers(void)
{
    static _Atomic bool is_registered;
    if (!atomic_exchange_explicit(&is_registered, true, memory_order_relaxed))
        __register_atfork(acquire_locks_before_fork, release_locks_in_parent, reset_after_fork_in_child, NULL);
}

/*
 * The exit report must follow everything that the program can still release. run_exit_handler is therefore registered
 * twice, and only its last call reports. That is the constructor's registration if the program links the library, and
 * the destructor's if it used dlopen. A handler from atexit, unlike on_exit, would run with the library's destructors.
 */
static _Atomic int pending_exit_handler_count;

static void run_exit_handler(int exit_status, void *)
{
    if (sub_relaxed(&pending_exit_handler_count, 1) == 1)
        report_at_exit(exit_status, (uintptr_t)__builtin_frame_address(0));
}

/* The priority matters only where the library's objects are linked into a program. */
[[gnu::constructor(101)]] static void initialize_library(void)
{
    record_initial_stderr_state();
    register_fork_handlers();
    set_event_callback(dispatch_event);
    /* Another library's constructor may have allocated already, before events were dispatched. */
    if (current_heap)
        forward_event_to_recorder(&(struct event){.kind = EVENT_START, .action = "start"});
    list_permanent_modules();
    loader_init_library_directory();
    init_host_address_ranges();
    install_sanitizer_callback();
    store_relaxed(&pending_exit_handler_count, on_exit(run_exit_handler, NULL) == 0 ? 2 : 1);
    enable_watcher();
}

[[gnu::destructor]] static void finalize_library(void)
{
    abandon_pending_copies_at_exit();
    if (on_exit(run_exit_handler, NULL) != 0)
        sub_relaxed(&pending_exit_handler_count, 1);
}

#ifdef __x86_64__

/*
 * Registers the fork handlers and starts the recorder without waiting for the constructor or an allocation. Creating
 * the thread heap raises EVENT_START; if no callback is installed yet, initialize_library raises it instead.
 */
static void start_core(void)
{
    register_fork_handlers();
    get_thread_heap();
}

/*
 * The hook behind pthread_atfork. A program's prepare handler may wait for a thread that allocates. Stowage's handlers
 * must therefore be registered first, so that they take their locks last, as those of glibc's malloc do.
 */
int intercept_register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *dso_handle)
{
    struct reentrancy_guard guard = enter_interceptor();
    if (should_count_call(guard))
        start_core();
    auto register_atfork = NEXT(__register_atfork);
    leave_interceptor(guard);
    return register_atfork(prepare, parent, child, dso_handle);
}

/* The shim's constructor. Under `stowage run`, it follows the constructors of all of the program's libraries. */
static void initialize_interceptor(const struct shim *shim)
{
    loaded_shim = shim;
    struct reentrancy_guard guard = enter_interceptor();
    resolve_all_next_functions();
    enable_gap_warning();
    if (is_tracking_enabled()) {
        if (intercepted_process.run_directory)
            install_termination_handlers();
        finish_startup_attribution();
        /* The program may never allocate, and must still be recorded. */
        start_core();
        /* Clearing slows free down, so it is done only if orphans decide the result. */
        if (get_settings()->orphans.is_required || get_settings()->leaks.only_orphans)
            enable_freed_block_clearing();
    }
    leave_interceptor(guard);
}

/* The shim's destructor. */
static void finalize_interceptor(void)
{
    create_exiting_marker();
}

#define AS_HOOK_ADDRESS(symbol, hook) [HOOK_##symbol] = (hook_function *)(hook),

const struct core_interface stowage_private_core = {
    .hooks = {FOR_EACH_HOOK(AS_HOOK_ADDRESS)},
    .interceptor = {.process = &intercepted_process,
                    .should_record = should_record_process,
                    .on_adoption = untrack_adopted_range,
                    .on_label_change = relabel_mirrors,
                    .label_mapping = label_mapping,
                    .on_release = check_mirrors_on_release,
                    .handle_fault = handle_intercepted_fault,
                    .on_space_operation = on_space_operation,
                    .run_untracked = run_untracked},
};

#endif
