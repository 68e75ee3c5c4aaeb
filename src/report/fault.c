/* Describes faults and delivers them to the error handler or stderr, and explains trapped memory accesses. */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "debug/debug.h"
#include "pool/pool.h"
#include "report/report.h"

constexpr size_t MAX_PRINTED_HOLDERS = 10;

/* Appends the summary of `block`, which ends the message's first line, and then its allocation site and callers. */
static void format_block_with_origin(struct string_buffer *text, const stow_record *block)
{
    format_block_summary(text, block);
    append_format(text, "\n  ");
    format_allocation_origin(text, block->label, get_record_site(block), block->step, block->step, block->region);
    if (has_debug_settings())
        append_format(text, ", id %" PRIu64, block->id);
    if (!is_intercepted_site(get_record_site(block)))
        format_callers(text, get_record_site(block), 4);
}

static void format_release_site(struct string_buffer *text, const struct release_info *release)
{
    if (!release)
        return;
    append_format(text, "\n  released at ");
    format_report_site(text, release->site);
    append_format(text, ", step %" PRIu64, release->step);
}

static void format_failed_call(struct string_buffer *text, const struct event *event)
{
    append_format(text, "\n  %s called at ", event->action);
    format_report_location(text, event->site);
}

static ptrdiff_t get_offset_in_block(const struct event *event)
{
    return (const char *)event->ptr - (const char *)event->block->data;
}

static stow_status describe_foreign_pointer(struct string_buffer *text, const struct event *event)
{
    append_format(text, "%s of %p, which is not a Stowage block", event->action, event->ptr);
    append_format(text, "\n  it came from another allocator, or was released and its memory given back");
    format_failed_call(text, event);
    return STOW_ERR_FOREIGN;
}

static stow_status describe_interior_pointer(struct string_buffer *text, const struct event *event)
{
    size_t offset = (size_t)get_offset_in_block(event);
    append_format(text, "%s of an interior pointer, ", event->action);
    append_count(text, offset, "byte");
    append_format(text, offset < event->block->size ? " into " : " from the start and past the end of ");
    format_block_with_origin(text, event->block);
    format_failed_call(text, event);
    return STOW_ERR_INTERIOR;
}

static stow_status describe_released_pointer(struct string_buffer *text, const struct event *event)
{
    if (event->block) {
        append_format(text, "%s of the already released block ", event->action);
        format_block_with_origin(text, event->block);
        format_release_site(text, event->release);
    } else {
        append_format(text, "%s of %p, where no block is live", event->action, event->ptr);
        append_format(text, "\n  it was already released, or never allocated");
    }
    format_failed_call(text, event);
    return STOW_ERR_RELEASED;
}

static stow_status describe_corruption(struct string_buffer *text, const struct event *event)
{
    append_format(text, event->kind == FAULT_OVERRUN    ? "write past the end of "
                        : event->kind == FAULT_UNDERRUN ? "write before the start of "
                                                        : "write after release of ");
    format_block_with_origin(text, event->block);
    format_release_site(text, event->release);
    append_format(text, "\n  byte %td was overwritten, found on %s", event->offset, event->action);
    if (event->site.pointer) {
        append_format(text, " at ");
        format_report_location(text, event->site);
    }
    return STOW_ERR_CORRUPT;
}

/* Describes a trapped access to `address`. `release` is NULL if `block` is still live. */
static void describe_invalid_access(struct string_buffer *text, const void *address, const stow_record *block,
                                    const struct release_info *release)
{
    ptrdiff_t offset = (const char *)address - (const char *)block->data;
    append_format(text, "access to byte %td %s ", offset,
                  release                        ? "after release of"
                  : offset < 0                   ? "before the start of"
                  : (size_t)offset < block->size ? "of"
                                                 : "past the end of");
    format_block_with_origin(text, block);
    format_release_site(text, release);
}

static stow_status describe_range_error(struct string_buffer *text, const struct event *event)
{
    append_format(text, "%s of ", event->action);
    append_size(text, event->size);
    if (event->block) {
        ptrdiff_t offset = get_offset_in_block(event);
        append_format(text, " from byte %td %s ", offset, offset < 0 ? "starts before" : "runs past the end of");
        format_block_with_origin(text, event->block);
    } else {
        append_format(text, " from %p runs past the end of a raw allocation", event->ptr);
    }
    format_failed_call(text, event);
    return STOW_ERR_BOUNDS;
}

static void format_largest_holders(struct string_buffer *text, const stow_space *space)
{
    struct holder holders[MAX_PRINTED_HOLDERS];
    size_t count = find_largest_holders(space, holders, MAX_PRINTED_HOLDERS);
    stow_usage usage;
    stow_space_usage(space, &usage);
    append_format(text, "\n  ");
    append_printable(text, stow_space_name(space));
    append_format(text, " holds ");
    format_block_total(text, usage.live_bytes, usage.live_count);
    append_format(text, "; its pool has ");
    append_size(text, usage.reserved_bytes);
    for (size_t i = 0; i < min_size(count, MAX_PRINTED_HOLDERS); i++) {
        append_format(text, "\n    ");
        format_block_total(text, holders[i].bytes, holders[i].count);
        append_format(text, ": ");
        format_report_label(text, holders[i].label, holders[i].site);
        /* The label of an intercepted block is only a function name, which other sites in that function share. */
        if (holders[i].site->kind == SITE_PROGRAM && strcmp(holders[i].label, holders[i].site->text) == 0) {
            append_format(text, " at ");
            format_report_site(text, holders[i].site);
        }
    }
    if (count > MAX_PRINTED_HOLDERS) {
        append_format(text, "\n    and ");
        append_count(text, count - MAX_PRINTED_HOLDERS, "smaller label");
    }
}

static stow_status describe_allocation_failure(struct string_buffer *text, const struct event *event)
{
    append_format(text, "out of memory for ");
    format_block_summary(
        text, &(stow_record){.label = event->label,
                             .space = (stow_space *)event->space,
                             .size = event->size,
                             .private_site = event->site.line < 0 ? intern_site_or_other(event->site) : NULL});
    format_failed_call(text, event);
    append_format(text, "\n  ");
    if (event->kind == FAULT_LIMIT) {
        append_format(text, "it would take ");
        append_printable(text, stow_space_name(event->limited_space));
        append_format(text, " over its limit of ");
        append_size(text, get_space_limit(event->limited_space));
    } else {
        append_printable(text, event->cause);
    }
    /* When a space runs out of memory, all children of its root compete for that memory. */
    format_largest_holders(text, event->kind == FAULT_LIMIT ? event->limited_space : event->space->root);
    return STOW_ERR_NOMEM;
}

/* Appends the message for `event`, without a final newline, and returns its status. */
static stow_status describe_fault(struct string_buffer *text, const struct event *event)
{
    static stow_status (*const formatters[])(struct string_buffer *, const struct event *) = {
        [FAULT_FOREIGN] = describe_foreign_pointer,
        [FAULT_INTERIOR] = describe_interior_pointer,
        [FAULT_RELEASED] = describe_released_pointer,
        [FAULT_OVERRUN] = describe_corruption,
        [FAULT_UNDERRUN] = describe_corruption,
        [FAULT_WRITE_AFTER_FREE] = describe_corruption,
        [FAULT_RANGE] = describe_range_error,
        [FAULT_OUT_OF_MEMORY] = describe_allocation_failure,
        [FAULT_LIMIT] = describe_allocation_failure,
        [FAULT_VIEW_NEGATIVE] = describe_view_creation_fault,
        [FAULT_VIEW_OVERFLOW] = describe_view_creation_fault,
        [FAULT_VIEW_SIZE] = describe_view_creation_fault,
        [FAULT_VIEW_USE] = describe_view_use_fault,
        [FAULT_VIEW_STALE] = describe_view_access_fault,
        [FAULT_VIEW_DEVICE] = describe_view_access_fault,
    };
    return formatters[event->kind](text, event);
}

/* The size of the stack buffer that is used if metadata allocation fails. */
constexpr size_t FALLBACK_MESSAGE_CAPACITY = KIB;

struct error_handler {
    void (*callback)(stow_status status, const char *message, void *context);
    void *context;
};

static struct error_handler installed_handler;

/* The subject of the last out-of-memory report on stderr. */
static struct {
    _Atomic(const stow_space *) space;
    _Atomic size_t bytes;
    _Atomic uint64_t step;
} last_printed_holders;

static size_t get_space_live_bytes(const stow_space *space)
{
    stow_usage usage;
    stow_space_usage(space, &usage);
    return usage.live_bytes;
}

static void record_printed_holders(const stow_space *space)
{
    store_relaxed(&last_printed_holders.bytes, get_space_live_bytes(space));
    store_relaxed(&last_printed_holders.step, load_relaxed(&current_step));
    store_relaxed(&last_printed_holders.space, space);
}

bool has_recent_holder_report(void)
{
    const stow_space *space = load_relaxed(&last_printed_holders.space);
    size_t bytes = load_relaxed(&last_printed_holders.bytes);
    return space && bytes > 0 && load_relaxed(&last_printed_holders.step) == load_relaxed(&current_step) &&
           get_space_live_bytes(space) >= bytes;
}

void stow_set_error_handler(void (*handler)(stow_status status, const char *message, void *context), void *context)
{
    acquire_lock(LOCK_HANDLER);
    installed_handler = (struct error_handler){handler, context};
    set_handler_context_root(context);
    release_lock(LOCK_HANDLER);
}

/*
 * Returns the number of active error handler calls on `thread`. A handler may exit by longjmp or an exception, leaving
 * `handler_depth` stale, so that value counts only if `frame` is deeper than the last call's frame.
 */
static unsigned get_handler_depth(const struct thread_local_state *thread, uintptr_t frame)
{
    return thread && frame + FALLBACK_MESSAGE_CAPACITY < thread->handler_frame ? thread->handler_depth : 0;
}

/*
 * Returns a buffer for nesting level `depth`, or NULL. The stack may be too small for a message, and a handler may
 * overwrite the thread's last-error buffer.
 */
static char *get_message_buffer(struct thread_local_state *thread, unsigned depth)
{
    if (!thread || depth >= COUNT_OF(thread->reports))
        return NULL;
    if (!thread->reports[depth])
        thread->reports[depth] = allocate_metadata(MESSAGE_CAPACITY);
    return thread->reports[depth];
}

/* Returns false if no handler is installed, or if handlers are already nested MAX_HANDLER_DEPTH deep. */
static bool call_error_handler(stow_status status, const char *message, uintptr_t frame)
{
    acquire_lock(LOCK_HANDLER);
    struct error_handler handler = installed_handler;
    release_lock(LOCK_HANDLER);
    struct thread_local_state *thread = get_thread_state();
    unsigned depth = get_handler_depth(thread, frame);
    if (!handler.callback || depth == MAX_HANDLER_DEPTH)
        return false;

    uintptr_t outer_frame = depth > 0 ? thread->handler_frame : 0;
    if (thread) {
        thread->handler_frame = frame;
        thread->handler_depth = depth + 1;
    }
    handler.callback(status, message, handler.context);
    if (thread) {
        thread->handler_frame = outer_frame;
        thread->handler_depth = depth;
    }
    return true;
}

COLD stow_status handle_fault(const struct event *event, bool exiting)
{
    uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
    char fallback[FALLBACK_MESSAGE_CAPACITY];
    char *storage = get_message_buffer(get_thread_state(), get_handler_depth(get_thread_state(), frame));
    struct string_buffer text =
        make_string_buffer(storage ? storage : fallback, (storage ? MESSAGE_CAPACITY : sizeof fallback) - 1);
    append_message_prefix(&text);
    const char *message = text.data + text.length;
    if (get_interceptor()) {
        /* Use placeholders for sites: symbolizing would load a library into a heap that may be full or corrupt. */
        struct string_buffer unresolved = text;
        unresolved.has_placeholders = true;
        stow_status status = describe_fault(&unresolved, event);
        if (get_interceptor()->handle_fault(status, text.data))
            return set_last_error_verbatim(status, message);
    }
    stow_status status = describe_fault(&text, event);

    /*
     * Set the last error before the handler so that it can read it, and again afterwards in case it made a failing
     * call.
     */
    set_last_error_verbatim(status, message);
    if (call_error_handler(status, text.data, frame))
        return set_last_error_verbatim(status, message);

    text.capacity++;
    append_format(&text, "\n");
    text.fd = STDERR_FILENO;
    flush_buffer(&text);
    if (status == STOW_ERR_NOMEM)
        record_printed_holders(event->kind == FAULT_LIMIT ? event->limited_space : event->space->root);
    if (status == STOW_ERR_NOMEM || !get_settings()->abort_on_error)
        return status;
    /*
     * At exit, flush the program's files before aborting. fflush(NULL) could block on a stream that a reader has
     * locked.
     */
    if (exiting)
        fcloseall();
    abort();
}

static struct sigaction previous_action;

static void print_invalid_access(const void *address, const stow_record *block, const struct release_info *release)
{
    /* The buffer is small because this may run on an alternate signal stack. */
    char buffer[2 * KIB];
    struct string_buffer text = make_output_buffer(NULL, STDERR_FILENO, buffer, sizeof buffer);
    append_message_prefix(&text);
    describe_invalid_access(&text, address, block, release);
    append_format(&text, "\n");
    flush_buffer(&text);
}

/*
 * Runs in a signal handler, although it takes locks for a released block and may call malloc to symbolize a site. That
 * is safe because the fault cannot have interrupted malloc or a locked section: neither accesses such a block.
 */
NOINLINE static void report_block_access(block_t block, const void *address)
{
    uint64_t state = load_acquire(&get_block_record(block)->state);
    stow_record description;
    struct quarantined_block entry;
    if (get_ref_count(state) > 0 && describe_live_block(block, state, &description)) {
        print_invalid_access(address, &description, NULL);
    } else if (find_quarantined_block(block, &entry, &description)) {
        print_invalid_access(address, &description, &entry.release);
        release_quarantine_entry(&entry);
    }
}

static void call_previous_handler(int signal_number, siginfo_t *info, void *context)
{
    if (previous_action.sa_flags & (int)SA_RESETHAND)
        (void)signal(signal_number, SIG_DFL);
    pthread_sigmask(SIG_BLOCK, &previous_action.sa_mask, NULL);
    if (previous_action.sa_flags & SA_SIGINFO)
        previous_action.sa_sigaction(signal_number, info, context);
    else
        previous_action.sa_handler(signal_number);
}

/* Restoring SIG_DFL and returning repeats the access, so that the process dies at the faulting instruction. */
static void on_segmentation_fault(int signal_number, siginfo_t *info, void *context)
{
    PRESERVE_ERRNO();
    bool is_sent_by_process = info->si_code <= 0;
    bool has_previous_handler = previous_action.sa_handler != SIG_DFL && previous_action.sa_handler != SIG_IGN;
    block_t block = is_sent_by_process ? 0 : find_guarded_block(info->si_addr);
    if (block)
        report_block_access(block, info->si_addr);
    if (has_previous_handler)
        call_previous_handler(signal_number, info, context);
    if (block || (!has_previous_handler && !is_sent_by_process))
        (void)signal(signal_number, SIG_DFL);
    if (is_sent_by_process && previous_action.sa_handler == SIG_DFL) {
        (void)signal(signal_number, SIG_DFL);
        (void)raise(signal_number);
    }
}

static void install_segv_handler(void)
{
    struct sigaction action = {.sa_sigaction = on_segmentation_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigemptyset(&action.sa_mask);
    sigaction(SIGSEGV, NULL, &previous_action);
    sigaction(SIGSEGV, &action, NULL);
}

/* Installation waits for the first protected block, so that it follows the handlers of MPI and Fortran runtimes. */
void ensure_segv_handler(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_segv_handler);
}

/* Returns the distance in bytes from `block` to `address`, or SIZE_MAX if `block` was never allocated. */
static size_t get_distance_from_block(block_t block, const char *address)
{
    const struct record *record = get_block_record(block);
    const char *start = get_block_data(block), *end = start + get_record_size(record);
    if (!load_relaxed(&record->group))
        return SIZE_MAX;
    return (size_t)(address < start ? start - address : address > end ? address - end : 0);
}

/* An `address` between two blocks may be an overflow of the first or an underflow of the second. */
static block_t find_nearest_block(const struct span *span, const char *address)
{
    size_t index;
    if (!find_block_index(span, address, &index))
        return make_block(span, address < get_span_block_data(span, 0) ? 0 : span->block_count - 1);
    bool next_is_nearer =
        index + 1 < span->block_count && get_distance_from_block(make_block(span, index + 1), address) <
                                             get_distance_from_block(make_block(span, index), address);
    return make_block(span, index + next_is_nearer);
}

/* AddressSanitizer reports every invalid access to the pool as "use-after-poison", and cannot identify the block. */
static void on_sanitizer_report(const void *address)
{
    block_t nearest = 0;
    /* Spans are adjacent, so the nearest block may be in the previous or the next span. */
    for (int side = -1; side <= 1; side++) {
        const struct span *span = find_innermost_span((const char *)address + side * CACHE_LINE);
        if (!span || span->size_class > CLASS_GUARDED || !load_relaxed(&span->pool)->has_checker)
            continue;
        block_t block = find_nearest_block(span, address);
        if (!nearest || get_distance_from_block(block, address) < get_distance_from_block(nearest, address))
            nearest = block;
    }
    if (nearest)
        report_block_access(nearest, address);
}

void install_sanitizer_callback(void)
{
    set_asan_report_callback(on_sanitizer_report);
}
