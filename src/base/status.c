/* Error propagation and assertion failures, and the string forms of statuses, memory types and the version. */
#include "base/base.h"

#include <stdarg.h>
#include <stdlib.h>
#include <stowage/space.h>
#include <unistd.h>

/* Stored outside the thread state, so that it can report a failure to allocate that state. */
static THREAD_LOCAL stow_status last_status;

bool set_failure(struct failure *failure, stow_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    failure->status = status;
    (void)vsnprintf(failure->cause, sizeof failure->cause, format, arguments);
    va_end(arguments);
    return false;
}

bool set_metadata_failure(struct failure *failure)
{
    set_failure(failure, STOW_ERR_NOMEM, "out of host memory for Stowage's metadata");
    describe_mapping_limit(failure->cause, sizeof failure->cause);
    return false;
}

stow_status set_last_error(stow_status status, const char *format, ...)
{
    char raw[2 * KIB];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);

    struct thread_local_state *thread = get_thread_state();
    if (thread) {
        struct string_buffer buffer = make_string_buffer(thread->message, sizeof thread->message);
        append_printable(&buffer, raw);
    }
    return last_status = status;
}

stow_status set_last_error_verbatim(stow_status status, const char *message)
{
    struct thread_local_state *thread = get_thread_state();
    if (thread)
        (void)snprintf(thread->message, sizeof thread->message, "%s", message);
    return last_status = status;
}

stow_status stow_last_error(void)
{
    return last_status;
}

const char *stow_last_message(void)
{
    if (last_status == STOW_OK)
        return "";
    const struct thread_local_state *thread = get_thread_state();
    return thread && thread->message[0] ? thread->message : stow_status_name(last_status);
}

#define STATUS_NAME(status) [status] = #status

const char *stow_status_name(stow_status status)
{
    static const char *const names[] = {
        STATUS_NAME(STOW_OK),           STATUS_NAME(STOW_ERR_NOMEM),       STATUS_NAME(STOW_ERR_OVERFLOW),
        STATUS_NAME(STOW_ERR_INVALID),  STATUS_NAME(STOW_ERR_UNAVAILABLE), STATUS_NAME(STOW_ERR_BACKEND),
        STATUS_NAME(STOW_ERR_IO),       STATUS_NAME(STOW_ERR_FOREIGN),     STATUS_NAME(STOW_ERR_INTERIOR),
        STATUS_NAME(STOW_ERR_RELEASED), STATUS_NAME(STOW_ERR_CORRUPT),     STATUS_NAME(STOW_ERR_BOUNDS),
    };
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown status";
}

void report_assertion_failure(const char *condition, const char *file, int line)
{
    char storage[KIB];
    struct string_buffer message = make_output_buffer(NULL, STDERR_FILENO, storage, sizeof storage);
    append_format(&message, "stowage: internal assertion failed at %s:%d: ", file, line);
    append_format(&message, "expected %s\n", condition);
    flush_buffer(&message);
    abort();
}

static const char *const memory_type_names[] = {
    [STOW_MEMORY_NONE] = "none",     [STOW_MEMORY_UNREGISTERED] = "unregistered", [STOW_MEMORY_HOST] = "host",
    [STOW_MEMORY_PINNED] = "pinned", [STOW_MEMORY_MANAGED] = "managed",           [STOW_MEMORY_DEVICE] = "device",
};

const char *stow_memory_type_name(stow_memory_type type)
{
    return (size_t)type < COUNT_OF(memory_type_names) ? memory_type_names[type] : "invalid";
}

stow_status stow_memory_type_parse(const char *text, stow_memory_type *out)
{
    if (!text || !out)
        return set_last_error(STOW_ERR_INVALID, "cannot parse a memory type: an argument is NULL");
    for (size_t type = 0; type < COUNT_OF(memory_type_names); type++) {
        if (is_slice_equal(make_slice(text), memory_type_names[type])) {
            *out = (stow_memory_type)type;
            return STOW_OK;
        }
    }
    return set_last_error(STOW_ERR_INVALID,
                          "unknown memory type \"%.200s\": try none, unregistered, host, pinned, managed or device",
                          text);
}

#define STRINGIFY(text) #text
#define VERSION(major, minor, patch) STRINGIFY(major) "." STRINGIFY(minor) "." STRINGIFY(patch)

const char *stow_version(void)
{
    return VERSION(STOW_VERSION_MAJOR, STOW_VERSION_MINOR, STOW_VERSION_PATCH);
}
