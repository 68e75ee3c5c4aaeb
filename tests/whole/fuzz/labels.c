/*
 * The input is a block's label, site and region. Listings, reports and dumps must be safe for a terminal, and must
 * unescape to the original label.
 */
#include <jansson.h>
#include <sys/mman.h>

#include "properties.h"

#define MAX_LABEL_LENGTH 1024

static void check_report(stow_status status, const char *message, void *count)
{
    CHECK(is_terminal_safe(message) && count_byte(message, '\n') == 2);
    ++*(int *)count;
}

static void check_truncation(const char *label, const char *input)
{
    size_t length = strlen(label);
    if (strlen(input) <= MAX_LABEL_LENGTH) {
        CHECK(strcmp(label, input) == 0);
        return;
    }
    CHECK(length <= MAX_LABEL_LENGTH && length >= MAX_LABEL_LENGTH - 3 && strcmp(label + length - 3, "...") == 0);
    CHECK(memcmp(label, input, length - 3) == 0);
    CHECK(!is_terminal_safe(input) || is_terminal_safe(label));
}

/* The first quoted string in `listing` must unescape to exactly `label`. */
static void check_quoted_label(const char *listing, const char *label)
{
    static const char letters[] = "nrt\"\\", unescaped[] = "\n\r\t\"\\";
    const char *next = strchr(listing, '"');
    for (next++; *next != '"'; label++) {
        char byte = *next++;
        if (byte == '\\' && *next == 'x') {
            byte = (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
            next += 3;
        } else if (byte == '\\') {
            CHECK(strchr(letters, *next));
            byte = unescaped[strchr(letters, *next++) - letters];
        }
        CHECK(byte && byte == *label);
    }
    CHECK(!*label);
}

/* Valid characters must be unchanged, and any other byte must appear as \xNN. */
static void check_json_string(const json_t *line, const char *key, const char *text)
{
    const char *found = json_string_value(json_object_get(line, key));
    CHECK(found);
    while (*text) {
        uint32_t code;
        size_t length = decode_reference_utf8(text, &code);
        char escape[5];
        snprintf(escape, sizeof escape, "\\x%02x", (unsigned char)*text);
        CHECK(length ? strncmp(found, text, length) == 0 : strncmp(found, escape, 4) == 0);
        found += length ? length : 4;
        text += length ? length : 1;
    }
    CHECK(!*found);
}

static char *drain_output(int fd)
{
    static char text[1 << 16];
    ssize_t length = pread(fd, text, sizeof text - 1, 0);
    CHECK(length > 0 && ftruncate(fd, 0) == 0 && lseek(fd, 0, SEEK_SET) == 0);
    text[length] = '\0';
    return text;
}

static void check_dump(char *dump, const stow_record *record)
{
    size_t blocks = 0;
    for (char *text; *(text = strsep(&dump, "\n"));) {
        json_t *line = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
        CHECK(line && dump && !strstr(text, "\u2028") && !strstr(text, "\u2029"));
        if (json_object_get(line, "label")) {
            check_json_string(line, "label", record->label);
            check_json_string(line, "site", record->site);
            check_json_string(line, "region", record->region);
            blocks++;
        }
        json_decref(line);
    }
    CHECK(blocks == 1 && !dump);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static int fd;
    fd = fd ? fd : memfd_create("output", 0);
    char *input = strndup((const char *)data, size);
    stow_record record;
    stow_region_push(input);
    char *block = stow_alloc_at(stow_host(), input, 8, input, 7);
    stow_region_pop();
    CHECK(stow_lookup(block, &record));
    check_truncation(record.label, input);
    CHECK(strcmp(stow_labelf("%s", input), record.label) == 0);

    for (int variant = 0; variant < 3; variant++) {
        CHECK((variant < 2 ? stow_print_records_fd(fd, NULL, variant) : stow_leaks_since_fd(0, fd)) == 1);
        const char *text = drain_output(fd);
        CHECK(is_terminal_safe(text) && count_byte(text, '\n') == (variant < 2 ? 3 : 2));
        check_quoted_label(text, record.label);
    }
    CHECK(stow_dump(stow_labelf("/proc/self/fd/%d", fd)) == STOW_OK);
    check_dump(drain_output(fd), &record);

    int reports = 0;
    stow_set_error_handler(check_report, &reports);
    CHECK(stow_release(block + 1) == STOW_ERR_INTERIOR && reports == 1);
    check_quoted_label(stow_last_message(), record.label);
    CHECK(!stow_aligned_alloc(stow_host(), input, 3, 8));
    CHECK(is_terminal_safe(stow_last_message()) && !strchr(stow_last_message(), '\n'));
    CHECK(stow_release(block) == STOW_OK);
    free(input);
    return 0;
}
