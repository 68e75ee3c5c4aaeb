/* Error messages, and the formatting of strings and numbers for a terminal. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>

#include "model/model.h"

bool set_read_error(struct read_error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

int print_error(const char *format, ...)
{
    char message[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fputs("stowage: ", stderr);
    print_escaped(stderr, message, "");
    fputc('\n', stderr);
    return EXIT_ERROR;
}

/*
 * Returns the length of the UTF-8 sequence at `bytes` if it is a C0 or C1 control character, a line separator or a
 * bidirectional formatting character. Returns 0 otherwise.
 */
static size_t get_control_length(const unsigned char *bytes)
{
    if (bytes[0] < ' ' || bytes[0] == 0x7f)
        return 1;
    if (bytes[0] == 0xc2 && bytes[1] >= 0x80 && bytes[1] <= 0x9f)
        return 2;
    bool is_formatting = bytes[0] == 0xe2 && ((bytes[1] == 0x80 && bytes[2] >= 0xa8 && bytes[2] <= 0xae) ||
                                              (bytes[1] == 0x81 && bytes[2] >= 0xa6 && bytes[2] <= 0xa9));
    return is_formatting ? 3 : 0;
}

void print_escaped(FILE *out, const char *string, const char *special)
{
    for (const unsigned char *next = (const unsigned char *)string; *next;) {
        size_t length = strchr(special, *next) ? 1 : get_control_length(next);
        if (length == 0)
            fputc(*next++, out);
        for (; length > 0; length--)
            fprintf(out, "\\x%02x", *next++);
    }
}

struct short_string format_size(double bytes)
{
    struct short_string result;
    int unit = 0;
    for (; fabs(bytes) >= 1023.95 && unit < 6; unit++)
        bytes /= 1024;
    if (unit == 0)
        snprintf(result.text, sizeof result.text, "%.4g B", bytes);
    else
        snprintf(result.text, sizeof result.text, "%.1f %ciB", round(bytes * 10) / 10, " KMGTPE"[unit]);
    return result;
}

struct short_string format_count(uint64_t count, const char *noun)
{
    struct short_string result;
    snprintf(result.text, sizeof result.text, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
    return result;
}
