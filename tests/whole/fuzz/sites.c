/* Any label, function name, path and wrapper pattern gives valid JSON, and text that is valid UTF-8 survives. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/site.h"
#include "properties.h"

enum {
    LABEL,
    FUNCTION,
    LOCATION,
    FILE_ID,
    PATTERN,
    FIELD_COUNT
};

static struct source_frames *mock_frames;

static const struct source_frames *get_mock_frames(struct code_address *)
{
    return mock_frames;
}

static void write_to_stream(void *stream, const char *bytes, size_t length)
{
    fwrite(bytes, 1, length, stream);
}

static void check_string(const json_t *actual, const char *expected)
{
    json_t *valid = json_string(expected);
    CHECK(json_is_string(actual) && (!valid || json_equal(actual, valid)));
    json_decref(valid);
}

/* Returns an array of the name keys and the frame line. */
static json_t *emit_and_parse(const struct site *site, const char *label, const struct resolver *resolver)
{
    char *text;
    size_t length, frame_line_size = 0;
    FILE *stream = open_memstream(&text, &length);
    struct json_sink sink = {write_to_stream, stream};
    fputs("[{\"id\":0", stream);
    emit_name_keys(&sink, site, label, (int[]){0}, false, resolver);
    fputs("},", stream);
    emit_frame_line(&sink, 0, site->addresses, false, resolver, &frame_line_size);
    fputs("]", stream);
    fclose(stream);
    json_t *lines = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    CHECK(lines && count_byte(text, '\n') == 1 && count_byte(text, PLACEHOLDER_DELIMITER) == 0);
    free(text);
    return lines;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *input = strndup((const char *)data, size), *rest = input;
    const char *fields[FIELD_COUNT];
    for (size_t i = 0; i < FIELD_COUNT; i++)
        fields[i] = rest ? strsep(&rest, ",") : "";
    mock_frames = calloc(1, sizeof *mock_frames + sizeof *mock_frames->items);
    mock_frames->count = 1;
    mock_frames->items[0] = (struct source_frame){fields[FUNCTION], fields[LABEL], fields[LOCATION], size % 2};
    struct code_address address = {.text = "solver+0x10", .file_id = fields[FILE_ID], .offset = 16};
    struct site site = {.text = address.text, .addresses = &address, .address_count = 1, .kind = SITE_PROGRAM};
    struct resolver resolver = {NULL, {&(struct wrapper){.pattern = fields[PATTERN]}, 1}, make_slice(fields[PATTERN])};

    json_t *lines = emit_and_parse(&site, fields[LABEL], &resolver);
    check_string(json_object_get(json_array_get(lines, 0), "label"), fields[LABEL]);
    check_string(json_object_get(json_array_get(lines, 1), "file"), fields[FILE_ID]);
    json_decref(lines);

    resolver.symbolize = get_mock_frames;
    lines = emit_and_parse(&site, site.text, &resolver);
    check_string(json_object_get(json_array_get(lines, 0), "label"), fields[FUNCTION]);
    check_string(json_object_get(json_array_get(lines, 0), "site"), fields[LOCATION]);
    json_decref(lines);
    free(mock_frames);
    free(input);
    return 0;
}
