/*
 * Writes a job as a gzip-compressed `Profile` message, which proto/profile.proto in google/pprof defines. Protocol
 * buffers allow fields in any order, so each string and frame is written when it is first used.
 */
#include <inttypes.h>

#include "report/job_report.h"

enum field_number {
    PROFILE_SAMPLE_TYPE = 1,
    PROFILE_SAMPLE = 2,
    PROFILE_LOCATION = 4,
    PROFILE_FUNCTION = 5,
    PROFILE_STRING = 6,
    PROFILE_DEFAULT_SAMPLE_TYPE = 14,
    SAMPLE_LOCATION_ID = 1,
    SAMPLE_VALUE = 2,
    SAMPLE_LABEL = 3,
    LOCATION_ID = 1,
    LOCATION_LINE = 4,
    FUNCTION_ID = 1,
    FUNCTION_NAME = 2,
    FUNCTION_FILE_NAME = 4
};

static const struct sample_type {
    const char *name;
    enum export_weight weight;
    bool is_count;
} sample_types[] = {{"alloc_objects", WEIGHT_ALLOCATED, true}, {"alloc_space", WEIGHT_ALLOCATED, false},
                    {"inuse_objects", WEIGHT_LIVE, true},      {"inuse_space", WEIGHT_LIVE, false},
                    {"peak_space", WEIGHT_PEAK, false},        {"orphaned_space", WEIGHT_ORPHANED, false}};

struct message {
    uint8_t *bytes;
    size_t length;
};

/* A table item: a string, whose `label` is set, or a location, whose `label` is the function at `site`. */
struct indexed_name {
    UT_hash_handle hh;
    struct name name;
    uint64_t index;
};

struct pprof_writer {
    struct arena *arena;
    struct message profile;
    struct indexed_name *strings, *locations;
    enum export_weight weight; /* Of the samples being visited. */
    char rank[24];
};

static void append_varint(struct message *message, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        APPEND(message->bytes, message->length, (uint8_t)(value | 0x80));
    APPEND(message->bytes, message->length, (uint8_t)value);
}

static void append_integer_field(struct message *message, unsigned field, uint64_t value)
{
    append_varint(message, field << 3);
    append_varint(message, value);
}

static void append_bytes_field(struct message *message, unsigned field, const void *bytes, size_t length)
{
    append_varint(message, field << 3 | 2);
    append_varint(message, length);
    for (size_t i = 0; i < length; i++)
        APPEND(message->bytes, message->length, ((const uint8_t *)bytes)[i]);
}

/* Frees `child`. */
static void append_message_field(struct message *message, unsigned field, struct message child)
{
    append_bytes_field(message, field, child.bytes, child.length);
    free(child.bytes);
}

/* Appends a `ValueType`, `Label` or `Line` message, each of which has two integers as its fields 1 and 2. */
static void append_pair_field(struct message *message, unsigned field, uint64_t first, uint64_t second)
{
    struct message pair = {};
    append_integer_field(&pair, 1, first);
    append_integer_field(&pair, 2, second);
    append_message_field(message, field, pair);
}

static uint64_t get_string_index(struct pprof_writer *writer, const char *string)
{
    size_t count = count_items(writer->strings);
    struct indexed_name *item =
        GET_BY_NAME(writer->arena, writer->strings, (struct name){.label = intern_string(writer->arena, string)});
    if (count_items(writer->strings) > count) {
        item->index = count;
        append_bytes_field(&writer->profile, PROFILE_STRING, string, strlen(string));
    }
    return item->index;
}

/* Defines a location, and a function with the same id, if they are new. pprof merges equal functions itself. */
static uint64_t get_location_id(struct pprof_writer *writer, const char *function, const char *site)
{
    struct name name = {.label = intern_string(writer->arena, function), .site = intern_string(writer->arena, site)};
    struct indexed_name *item = GET_BY_NAME(writer->arena, writer->locations, name);
    if (item->index > 0)
        return item->index;
    item->index = count_items(writer->locations);
    char *file = copy_string(site), *colon = strrchr(file, ':');
    uint64_t line = colon ? strtoull(colon + 1, NULL, 10) : 0;
    if (line > 0)
        *colon = '\0';
    struct message definition = {}, location = {};
    append_integer_field(&definition, FUNCTION_ID, item->index);
    append_integer_field(&definition, FUNCTION_NAME, get_string_index(writer, function));
    append_integer_field(&definition, FUNCTION_FILE_NAME, get_string_index(writer, file));
    append_message_field(&writer->profile, PROFILE_FUNCTION, definition);
    append_integer_field(&location, LOCATION_ID, item->index);
    append_pair_field(&location, LOCATION_LINE, item->index, line);
    append_message_field(&writer->profile, PROFILE_LOCATION, location);
    free(file);
    return item->index;
}

/* Starts the stack at the site, so that pprof's flat values match the report. With no stack, the label is the function.
 */
static void append_locations(struct pprof_writer *writer, struct message *message, const struct stack_sample *sample)
{
    const struct call_stack *stack = sample->stack;
    size_t site_index = stack ? find_site_frame(stack, sample->name) : 0;
    if (!stack)
        append_integer_field(message, SAMPLE_LOCATION_ID,
                             get_location_id(writer, get_label(sample->name), get_site(sample->name)));
    for (size_t i = stack && site_index < stack->length ? site_index : 0; stack && i < stack->length; i++)
        append_integer_field(message, SAMPLE_LOCATION_ID,
                             get_location_id(writer, stack->frames[i]->function, stack->frames[i]->site));
}

static void append_sample(const struct stack_sample *sample, void *context)
{
    struct pprof_writer *writer = context;
    if (sample->amount.bytes == 0 && sample->amount.count == 0)
        return;
    struct message message = {};
    append_locations(writer, &message, sample);
    for (size_t i = 0; i < sizeof sample_types / sizeof *sample_types; i++) {
        uint64_t value = sample_types[i].is_count ? sample->amount.count : sample->amount.bytes;
        append_integer_field(&message, SAMPLE_VALUE, sample_types[i].weight == writer->weight ? value : 0);
    }
    /* The rank is a string, because pprof drops a numeric tag whose value is 0. */
    const char *tags[][2] = {{"space", sample->name->space},
                             {"label", get_label(sample->name)},
                             {"rank", writer->rank},
                             {"region", sample->region}};
    for (size_t i = 0; i < sizeof tags / sizeof *tags; i++)
        if (tags[i][1])
            append_pair_field(&message, SAMPLE_LABEL, get_string_index(writer, tags[i][0]),
                              get_string_index(writer, tags[i][1]));
    append_message_field(&writer->profile, PROFILE_SAMPLE, message);
}

static struct pprof_writer *create_writer(struct arena *arena)
{
    struct pprof_writer *writer = allocate_in_arena(arena, 1, sizeof *writer);
    writer->arena = arena;
    get_string_index(writer, ""); /* The format requires it at index 0. */
    append_integer_field(&writer->profile, PROFILE_DEFAULT_SAMPLE_TYPE, get_string_index(writer, "inuse_space"));
    for (size_t i = 0; i < sizeof sample_types / sizeof *sample_types; i++)
        append_pair_field(&writer->profile, PROFILE_SAMPLE_TYPE, get_string_index(writer, sample_types[i].name),
                          get_string_index(writer, sample_types[i].is_count ? "count" : "bytes"));
    return writer;
}

static void add_pprof_profile(struct exporter *exporter, const struct profile *profile)
{
    struct pprof_writer *writer = exporter->state = exporter->state ? exporter->state : create_writer(&exporter->arena);
    snprintf(writer->rank, sizeof writer->rank, "%" PRIu64, profile->process.rank);
    for (enum export_weight weight = WEIGHT_LIVE; weight <= WEIGHT_ORPHANED; weight++) {
        writer->weight = weight;
        for_each_stack_sample(profile, weight, (struct stack_visitor){append_sample, writer});
    }
}

static void write_little_endian(FILE *out, uint64_t value, int byte_count)
{
    for (int i = 0; i < byte_count; i++)
        fputc((uint8_t)(value >> 8 * i), out);
}

/* Writes the gzip format of RFC 1952 with stored blocks, which need no compression library. */
static void finish_pprof(struct exporter *exporter)
{
    struct message profile = ((struct pprof_writer *)exporter->state)->profile;
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < 8 * profile.length; i++)
        crc = crc >> 1 ^ ((crc ^ (uint32_t)profile.bytes[i / 8] >> i % 8) & 1 ? 0xedb88320 : 0);
    fwrite("\x1f\x8b\x08\0\0\0\0\0\0\x03", 1, 10, exporter->out);
    for (size_t offset = 0, length; offset < profile.length; offset += length) {
        length = min_u64(profile.length - offset, UINT16_MAX);
        fputc(offset + length == profile.length, exporter->out);
        write_little_endian(exporter->out, length, 2);
        write_little_endian(exporter->out, ~length, 2);
        fwrite(profile.bytes + offset, 1, length, exporter->out);
    }
    write_little_endian(exporter->out, ~crc, 4);
    write_little_endian(exporter->out, profile.length, 4);
    free(profile.bytes);
}

const struct export_format pprof_format = {"pprof", add_pprof_profile, finish_pprof};
