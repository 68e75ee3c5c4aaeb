/*
 * Faults, warnings and coverage gaps. Under `stowage run`, messages go to a file, and the command prints them once it
 * has symbolized their sites. Otherwise they go to stderr.
 */
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>

#include "intercept/intercept.h"

#define MESSAGE_PREFIX "stowage: "

static constexpr unsigned MAX_MESSAGES_PER_STATUS = 5;

/* The maximum number of usable bytes that glibc provides beyond the requested size. */
static constexpr size_t MAX_GLIBC_PADDING = 24;

/* The pool never reuses a block after an overflow, so a program that overflows repeatedly would run out of memory. */
static constexpr unsigned OVERFLOWS_BEFORE_PADDING = 1000;

/* Must not call malloc, whose metadata the fault may have overwritten. */
void send_message_to_command(const char *message)
{
    DISABLE_CANCELLATION();
    const char *path = intercepted_process.messages_path;
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (fd >= 0) {
        (void)!write(fd, message, strlen(message) + 1);
        close(fd);
    }
}

struct string_buffer begin_warning(char storage[WARNING_CAPACITY])
{
    /* One byte is reserved for the newline. */
    struct string_buffer text = make_string_buffer(storage, WARNING_CAPACITY - 1);
    text.has_placeholders = is_under_run_command();
    if (text.has_placeholders)
        append_format(&text, MESSAGE_PREFIX);
    else
        append_message_prefix(&text);
    return text;
}

void send_warning(struct string_buffer *text)
{
    if (text->has_placeholders) {
        send_message_to_command(text->data);
        return;
    }
    text->capacity++;
    append_format(text, "\n");
    text->fd = STDERR_FILENO;
    flush_buffer(text);
}

void format_warning_block(struct string_buffer *text, const stow_record *block)
{
    format_report_label(text, block->label, get_record_site(block));
    append_format(text, " (");
    append_printable(text, stow_space_name(block->space));
    append_format(text, ", %zu bytes)", block->size);
}

/* Faults */

/* A separate message that follows the fault's own, because unwinding the stack can allocate. */
COLD static void send_fault_location(void)
{
    DECLARE_ENTRY_FRAME(entry);
    const struct site *site = find_fault_site(entry);
    char *storage = site ? allocate_metadata(WARNING_CAPACITY) : NULL;
    if (!storage)
        return;
    struct string_buffer text = make_string_buffer(storage, WARNING_CAPACITY);
    text.has_placeholders = true;
    append_format(&text, "  the faulty call is at ");
    format_report_site(&text, site);
    send_warning(&text);
    free_metadata(storage, WARNING_CAPACITY);
}

/* Returns the number of faults with this `status` so far, including this one. */
static unsigned count_and_send_fault(stow_status status, const char *message)
{
    static _Atomic unsigned fault_counts[STOW_ERR_BOUNDS + 1];
    unsigned previous_count = add_relaxed(&fault_counts[status % COUNT_OF(fault_counts)], 1);
    if (previous_count < MAX_MESSAGES_PER_STATUS) {
        send_message_to_command(message);
        /* After an overflow the heap may be corrupt, and an out-of-memory message already names its call. */
        if (status != STOW_ERR_CORRUPT && status != STOW_ERR_NOMEM)
            send_fault_location();
    } else if (previous_count == MAX_MESSAGES_PER_STATUS) {
        send_message_to_command(MESSAGE_PREFIX "there were more faults of that kind");
    }
    return previous_count + 1;
}

static void abort_unless_continuing(void)
{
    if (get_settings()->abort_on_error)
        abort();
}

bool handle_intercepted_fault(stow_status status, const char *message)
{
    if (!is_inside_interceptor() || get_intercept_mode() == MODE_DISABLED || !intercepted_process.run_directory)
        return false;
    unsigned fault_count = count_and_send_fault(status, message);
    bool is_overflow = status == STOW_ERR_CORRUPT;
    if (is_overflow && fault_count == OVERFLOWS_BEFORE_PADDING && get_intercept_mode() == MODE_POOLED) {
        store_relaxed(&intercepted_process.padding, MAX_GLIBC_PADDING);
        send_message_to_command(MESSAGE_PREFIX "after 1,000 heap buffer overflows, each later block was padded by 24 "
                                               "bytes, which count in its size");
    }
    if (status != STOW_ERR_NOMEM && !is_overflow)
        abort_unless_continuing();
    return true;
}

void report_mismatched_free(const char *function, const stow_record *block)
{
    char *storage = allocate_metadata(WARNING_CAPACITY);
    if (!storage)
        return;
    struct string_buffer text = begin_warning(storage);
    append_format(&text, "%s of ", function);
    format_warning_block(&text, block);
    append_format(&text, ", which is a Stowage block\n  allocated at ");
    format_report_site(&text, get_record_site(block));
    append_format(&text, "; use stow_release or stow_realloc");
    if (is_under_run_command())
        count_and_send_fault(STOW_ERR_FOREIGN, text.data);
    else
        send_warning(&text);
    free_metadata(storage, WARNING_CAPACITY);
    abort_unless_continuing();
}

/* Coverage gaps. Sequentially consistent order ensures that one of the two functions below prints the gap. */

static _Atomic bool is_gap_warning_enabled;

static void print_gap_once(void)
{
    static _Atomic bool is_printed;
    const char *gap = atomic_load_explicit(&intercepted_process.coverage_gap, memory_order_seq_cst);
    if (gap && atomic_load_explicit(&is_gap_warning_enabled, memory_order_seq_cst) &&
        !atomic_exchange_explicit(&is_printed, true, memory_order_relaxed))
        print_warning("%s", gap);
}

void record_coverage_gap(const char *format, ...)
{
    static char description[400];
    static _Atomic bool is_description_claimed;
    if (intercepted_process.run_directory ||
        atomic_exchange_explicit(&is_description_claimed, true, memory_order_relaxed))
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
    atomic_store_explicit(&intercepted_process.coverage_gap, description, memory_order_seq_cst);
    print_gap_once();
}

void enable_gap_warning(void)
{
    atomic_store_explicit(&is_gap_warning_enabled, true, memory_order_seq_cst);
    print_gap_once();
}
