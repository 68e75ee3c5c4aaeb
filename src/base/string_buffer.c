/* Formatting and escaping into a string buffer. */
#include "base/base.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <unistd.h>

struct string_buffer make_output_buffer(FILE *stream, int fd, char *storage, size_t capacity)
{
    storage[0] = '\0';
    return (struct string_buffer){.data = storage, .capacity = capacity, .stream = stream, .fd = fd};
}

struct string_buffer make_string_buffer(char *storage, size_t capacity)
{
    return make_output_buffer(NULL, -1, storage, capacity);
}

static bool write_all(int fd, const char *bytes, size_t length)
{
    while (length > 0) {
        ssize_t written = write_without_signals(fd, bytes, length);
        if (written >= 0) {
            bytes += written;
            length -= (size_t)written;
        } else if (errno == EAGAIN) {
            /* MPI launchers give their processes non-blocking pipes. */
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

static bool was_stderr_closed_at_start;

void record_initial_stderr_state(void)
{
    PRESERVE_ERRNO();
    was_stderr_closed_at_start = fcntl(STDERR_FILENO, F_GETFD) < 0;
}

/* If stderr has been closed, descriptor 2 may belong to one of the program's data files. */
static bool is_closed_stderr(int fd)
{
    return fd == STDERR_FILENO && (was_stderr_closed_at_start || fileno_unlocked(stderr) < 0);
}

static bool write_to_destination(const struct string_buffer *buffer)
{
    if (!buffer->stream)
        return is_closed_stderr(buffer->fd) || write_all(buffer->fd, buffer->data, buffer->length);
    return fwrite(buffer->data, 1, buffer->length, buffer->stream) == buffer->length && fflush(buffer->stream) == 0;
}

static bool has_destination(const struct string_buffer *buffer)
{
    return buffer->stream || buffer->fd >= 0;
}

bool flush_buffer(struct string_buffer *buffer)
{
    if (has_destination(buffer) && buffer->length > 0) {
        PRESERVE_ERRNO();
        if (!buffer->error && !write_to_destination(buffer))
            buffer->error = errno ? errno : EIO;
        buffer->length = 0;
        buffer->data[0] = '\0';
    }
    return buffer->error == 0;
}

void append_bytes(struct string_buffer *buffer, const char *bytes, size_t length)
{
    for (;;) {
        size_t copy_length = min_size(length, buffer->capacity - 1 - buffer->length);
        memcpy(buffer->data + buffer->length, bytes, copy_length);
        buffer->length += copy_length;
        buffer->data[buffer->length] = '\0';
        if (copy_length == length || !has_destination(buffer))
            return;
        flush_buffer(buffer);
        bytes += copy_length;
        length -= copy_length;
    }
}

void append_format(struct string_buffer *buffer, const char *format, ...)
{
    char formatted[256];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(formatted, sizeof formatted, format, arguments);
    va_end(arguments);
    if (length > 0)
        append_bytes(buffer, formatted, min_size((size_t)length, sizeof formatted - 1));
}

static bool is_utf8_continuation(char byte)
{
    return ((unsigned char)byte & 0xc0) == 0x80;
}

size_t find_utf8_boundary(const char *string, size_t limit)
{
    size_t boundary = limit;
    while (boundary > 0 && limit - boundary < 3 && is_utf8_continuation(string[boundary]))
        boundary--;
    return is_utf8_continuation(string[boundary]) ? limit : boundary;
}

/* Matches the C0 and C1 controls, the Unicode line separators, and the bidirectional formatting characters. */
static bool is_control_character(uint32_t code_point)
{
    return code_point < 0x20 || (code_point >= 0x7f && code_point <= 0x9f) ||
           (code_point >= 0x2028 && code_point <= 0x202e) || (code_point >= 0x2066 && code_point <= 0x2069);
}

static void append_escape_sequence(struct string_buffer *buffer, char byte)
{
    static const char plain[] = "\n\r\t\"\\", letters[] = "nrt\"\\";
    const char *match = strchr(plain, byte);
    if (match)
        append_format(buffer, "\\%c", letters[match - plain]);
    else
        append_format(buffer, "\\x%02x", (unsigned char)byte);
}

static void append_escaped(struct string_buffer *buffer, const char *string, bool quoted)
{
    while (*string) {
        uint32_t code_point;
        size_t length = decode_utf8(string, &code_point);
        if (length == 0 || is_control_character(code_point) || (quoted && (code_point == '"' || code_point == '\\'))) {
            append_escape_sequence(buffer, *string++);
        } else {
            append_bytes(buffer, string, length);
            string += length;
        }
    }
}

void append_printable(struct string_buffer *buffer, const char *string)
{
    append_escaped(buffer, string, false);
}

void append_quoted(struct string_buffer *buffer, const char *string)
{
    append_bytes(buffer, "\"", 1);
    append_escaped(buffer, string, true);
    append_bytes(buffer, "\"", 1);
}

void append_count(struct string_buffer *buffer, uint64_t count, const char *noun)
{
    append_format(buffer, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
}

void append_short_size(struct string_buffer *buffer, uint64_t bytes)
{
    append_format(buffer, "%s", format_short_size(bytes).string);
}

void append_size(struct string_buffer *buffer, uint64_t bytes)
{
    if (bytes >= KIB) {
        append_short_size(buffer, bytes);
        append_format(buffer, " = ");
    }
    append_count(buffer, bytes, "byte");
}
