/*
 * The input is an environment entry, without its "STOWAGE_" prefix. A value must be accepted, or give one warning
 * and the default. Case and surrounding whitespace must not matter, and sizes must agree with a second parser.
 */
#include <regex.h>

#include "base/base.h"
#include "properties.h"

static char warnings[8192], values[8192];

static bool keep_warning(struct string_buffer *text)
{
    strncat(warnings, text->data, sizeof warnings - strlen(warnings) - 1);
    return true;
}

static char *keep_value(const char *text, size_t length)
{
    CHECK(length < sizeof values);
    values[length] = '\0';
    return memcpy(values, text, length);
}

/* The library reads its settings only once, so this test includes the source file in order to reload them. */
#define flush_buffer keep_warning
#define copy_to_metadata_string keep_value
#include "base/settings.c" // NOLINT(bugprone-suspicious-include)

static void read_entry(const char *name, const char *value, struct settings *result)
{
    char *entry, **before = environ;
    CHECK(asprintf(&entry, SETTING_PREFIX "%s=%s", name, value) > 0);
    environ = (char *[]){entry, NULL};
    warnings[0] = '\0';
    memset(&current, 0, sizeof current);
    memset((void *)accepted_values, 0, sizeof accepted_values);
    load_settings();
    environ = before;
    free(entry);

    /* The strings' addresses vary, so their contents are compared separately. */
    current.suppress.start = current.protect.start = current.limits.start = NULL;
    current.record = current.record ? "" : NULL;
    memcpy(result, &current, sizeof current);
}

static bool are_equal(const struct settings *a, const struct settings *b)
{
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

/* Implements the size syntax of docs/reference/settings.md with 128-bit arithmetic. */
static void check_size(const char *text)
{
    static regex_t grammar;
    if (!grammar.re_nsub)
        CHECK(regcomp(&grammar, "^([0-9]+)(\\.([0-9]*))?[[:space:]]*(b|bytes|([kmgtp])(i|ib|b)?)?$",
                      REG_EXTENDED | REG_ICASE) == 0);
    regmatch_t parts[7];
    size_t size;
    bool is_accepted = parse_size(make_slice(text), &size);
    if (regexec(&grammar, text, COUNT(parts), parts, 0) != 0) {
        CHECK(!is_accepted || strcasecmp(text, "unlimited") == 0);
        return;
    }
    unsigned __int128 unit = 1, integer_part = 0, fraction = 0, scale = 1;
    bool decimal = parts[6].rm_so >= 0 && (text[parts[6].rm_so] | ' ') == 'b';
    for (const char *prefix = " kmgtp"; parts[5].rm_so >= 0 && *prefix != (text[parts[5].rm_so] | ' '); prefix++)
        unit *= decimal ? 1000 : 1024;
    for (regoff_t i = 0; i < parts[1].rm_eo && integer_part <= SIZE_MAX; i++)
        integer_part = integer_part * 10 + (unsigned)(text[i] - '0');
    if (parts[3].rm_eo - parts[3].rm_so > 22)
        return;
    for (regoff_t i = parts[3].rm_so; i < parts[3].rm_eo; i++, scale *= 10)
        fraction = fraction * 10 + (unsigned)(text[i] - '0');
    unsigned __int128 expected = integer_part * unit + fraction * unit / scale;
    CHECK(is_accepted == (expected <= SIZE_MAX && (unit > 1 || scale == 1)));
    CHECK(!is_accepted || size == expected);
}

static void check_entry(const char *name, const char *value)
{
    struct settings defaults, parsed, reparsed;
    const struct setting_definition *row = definitions;
    while (row < definitions + COUNT(definitions) && strcmp(row->name + strlen(SETTING_PREFIX), name) != 0)
        row++;
    read_entry("LEAKS", "", &defaults);
    CHECK(!warnings[0]);
    read_entry(name, value, &parsed);

    bool warned = warnings[0];
    CHECK(is_terminal_safe(warnings) && count_byte(warnings, '\n') == warned);
    CHECK(!warned || are_equal(&parsed, &defaults));
    if (row == definitions + COUNT(definitions)) {
        CHECK(warned);
        return;
    }
    char *trimmed = strip_whitespace(value), *variant = swap_case_and_pad(value);
    const char *effective_value = accepted_values[row - definitions];
    CHECK(warned ? strstr(warnings, row->name) && !effective_value
                 : strcmp(effective_value ? effective_value : "", trimmed) == 0);
    check_size(trimmed);
    read_entry(name, variant, &reparsed);
    CHECK(are_equal(&parsed, &reparsed) && warned == (warnings[0] != '\0'));
    free(trimmed);
    free(variant);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* A first byte that cannot start a name selects a setting from the table. */
    bool picked = size > 0 && (data[0] < 'A' || data[0] > 'z');
    char *entry = strndup((const char *)data + picked, size - picked), *value = entry;
    const char *name =
        picked ? definitions[data[0] % COUNT(definitions)].name + strlen(SETTING_PREFIX) : strsep(&value, "=");
    check_entry(name, value ? value : "");
    free(entry);
    return 0;
}
