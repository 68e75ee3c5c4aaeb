/* Parsing and formatting of the values that users write: lists, numbers, sizes and glob patterns. */
#include "format/format.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <locale.h>
#include <stdckdint.h>
#include <stdio.h>
#include <string.h>

static bool is_whitespace(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static struct string_slice trim_slice(const char *start, size_t length)
{
    for (; length > 0 && is_whitespace(*start); length--)
        start++;
    while (length > 0 && is_whitespace(start[length - 1]))
        length--;
    return (struct string_slice){start, length};
}

struct string_slice make_slice(const char *string)
{
    return trim_slice(string, strlen(string));
}

static struct string_slice skip_slice_bytes(struct string_slice slice, size_t skip_count)
{
    return trim_slice(slice.start + skip_count, slice.length - skip_count);
}

char to_ascii_lower(char letter)
{
    if (letter >= 'A' && letter <= 'Z')
        return (char)(letter - 'A' + 'a');
    return letter;
}

bool is_slice_equal(struct string_slice slice, const char *string)
{
    for (size_t i = 0; i < slice.length; i++)
        if (!string[i] || to_ascii_lower(slice.start[i]) != to_ascii_lower(string[i]))
            return false;
    return string[slice.length] == '\0';
}

bool split_slice(struct string_slice slice, char separator, struct string_slice *before, struct string_slice *after)
{
    const char *found = memchr(slice.start, separator, slice.length);
    size_t length = found ? (size_t)(found - slice.start) : slice.length;
    *before = trim_slice(slice.start, length);
    *after = skip_slice_bytes(slice, found ? length + 1 : length);
    return found != NULL;
}

bool pop_list_item(struct string_slice *list, struct string_slice *item)
{
    while (list->length > 0) {
        split_slice(*list, ',', item, list);
        if (item->length > 0)
            return true;
    }
    return false;
}

static size_t count_digits(const char *start, size_t length)
{
    size_t count = 0;
    while (count < length && start[count] >= '0' && start[count] <= '9')
        count++;
    return count;
}

bool parse_number(struct string_slice slice, uint64_t max_value, uint64_t *number)
{
    if (slice.length == 0 || count_digits(slice.start, slice.length) != slice.length)
        return false;
    uint64_t value = 0;
    for (size_t i = 0; i < slice.length; i++)
        if (ckd_mul(&value, value, 10) || ckd_add(&value, value, slice.start[i] - '0') || value > max_value)
            return false;
    *number = value;
    return true;
}

bool parse_boolean(struct string_slice slice, bool *value)
{
    static const char *const spellings[] = {"0", "1", "off", "on", "false", "true", "no", "yes"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (is_slice_equal(slice, spellings[i])) {
            *value = i % 2 == 1;
            return true;
        }
    }
    return false;
}

/* Returns the number of bytes in `unit`, such as "KiB" or "MB", or 0 if `unit` is invalid. */
static uint64_t get_unit_size(struct string_slice unit)
{
    static const char prefixes[] = "kmgtp";
    if (unit.length == 0 || is_slice_equal(unit, "b") || is_slice_equal(unit, "bytes"))
        return 1;
    const char *prefix = memchr(prefixes, to_ascii_lower(unit.start[0]), sizeof prefixes - 1);
    struct string_slice rest = {unit.start + 1, unit.length - 1};
    bool is_binary = rest.length == 0 || is_slice_equal(rest, "ib") || is_slice_equal(rest, "i");
    if (!prefix || !(is_binary || is_slice_equal(rest, "b")))
        return 0;
    uint64_t size = 1;
    for (const char *step = prefixes; step <= prefix; step++)
        size *= is_binary ? 1024 : 1000;
    return size;
}

/* Returns `unit` multiplied by the decimal fraction 0.`digits`, rounded down. */
static uint64_t scale_by_fraction(uint64_t unit, struct string_slice digits)
{
    uint64_t part = 0;
    for (size_t i = digits.length; i-- > 0;)
        part = (part + unit * (uint64_t)(digits.start[i] - '0')) / 10;
    return part;
}

bool parse_size(struct string_slice slice, size_t *size)
{
    if (is_slice_equal(slice, "unlimited")) {
        *size = SIZE_MAX;
        return true;
    }
    struct string_slice integer_part = {slice.start, count_digits(slice.start, slice.length)}, fraction = {"", 0};
    size_t consumed = integer_part.length;
    if (consumed < slice.length && slice.start[consumed] == '.') {
        fraction.start = slice.start + consumed + 1;
        fraction.length = count_digits(fraction.start, slice.length - consumed - 1);
        consumed += 1 + fraction.length;
    }
    uint64_t unit = get_unit_size(skip_slice_bytes(slice, consumed)), value;
    /* Reject "1.024" without a unit: the dot is more likely a thousands separator than a decimal point. */
    if (unit == 0 || (unit == 1 && fraction.length > 0) || !parse_number(integer_part, SIZE_MAX, &value))
        return false;
    if (ckd_mul(&value, value, unit) || ckd_add(&value, value, scale_by_fraction(unit, fraction)))
        return false;
    *size = value;
    return true;
}

/* Returns `bytes` in tenths of a unit of 2^`shift` bytes, rounded to nearest. `shift` is at most 60. */
static uint64_t round_to_tenths(uint64_t bytes, unsigned shift)
{
    uint64_t unit = (uint64_t)1 << shift;
    return bytes / unit * 10 + (bytes % unit * 10 + unit / 2) / unit;
}

struct size_string format_short_size(uint64_t bytes)
{
    struct size_string result;
    if (bytes < KIB) {
        (void)snprintf(result.string, sizeof result.string, "%" PRIu64 " B", bytes);
        return result;
    }
    unsigned shift = 10;
    while (round_to_tenths(bytes, shift) >= 10240)
        shift += 10;
    uint64_t tenths = round_to_tenths(bytes, shift);
    (void)snprintf(result.string, sizeof result.string, "%" PRIu64 ".%" PRIu64 " %ciB", tenths / 10, tenths % 10,
                   " KMGTPE"[shift / 10]);
    return result;
}

/* In the C locale fnmatch() does not allocate, and glibc's newlocale() returns a static object for that locale. */
static bool matches_glob_in_c_locale(const char *pattern, const char *string)
{
    locale_t previous_locale = uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
    bool is_match = fnmatch(pattern, string, 0) == 0;
    uselocale(previous_locale);
    return is_match;
}

bool matches_any_pattern(struct string_slice patterns, const char *string)
{
    struct string_slice item;
    while (pop_list_item(&patterns, &item)) {
        char pattern[2 * KIB + 1];
        size_t length = min_size(item.length, sizeof pattern - 1);
        memcpy(pattern, item.start, length);
        pattern[length] = '\0';
        /* Compare literally too, because a label such as "u[0]" does not match itself as a glob. */
        if (strcmp(pattern, string) == 0 || matches_glob_in_c_locale(pattern, string))
            return true;
    }
    return false;
}

bool matches_suppression_patterns(struct string_slice patterns, const char *label, const char *site)
{
    return (label && matches_any_pattern(patterns, label)) ||
           (site && (matches_any_pattern(patterns, site) || matches_any_pattern(patterns, basename(site))));
}
