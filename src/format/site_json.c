/* The JSON writer for strings, names and frames. docs/reference/format.md describes the keys. */
#include "format/site.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

constexpr size_t MAX_FRAME_LINES_SIZE = 6 * MIB;
constexpr size_t MAX_FUNCTION_LENGTH = 400;
constexpr size_t MAX_SYMBOL_LENGTH = 100;

size_t decode_utf8(const char *string, uint32_t *code_point)
{
    static const uint32_t min_code_points[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned lead = (unsigned char)string[0];
    *code_point = lead;
    if (lead < 0x80)
        return 1;
    if (lead < 0xc0 || lead >= 0xf8)
        return 0;
    size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    *code_point = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((string[i] & 0xc0) != 0x80)
            return 0;
        *code_point = *code_point << 6 | ((unsigned char)string[i] & 0x3fU);
    }
    bool surrogate = *code_point >= 0xd800 && *code_point <= 0xdfff;
    return *code_point < min_code_points[length] || *code_point > 0x10ffff || surrogate ? 0 : length;
}

static void emit_text(const struct json_sink *sink, const char *json)
{
    sink->write(sink->context, json, strlen(json));
}

static void emit_json_number(const struct json_sink *sink, const char *prefix, int64_t number)
{
    char digits[sizeof "-9223372036854775808"];
    (void)snprintf(digits, sizeof digits, "%" PRId64, number);
    emit_text(sink, prefix);
    emit_text(sink, digits);
}

/* Writes the character at the start of `string`, escaped if necessary. Returns its length in `string`. */
static size_t emit_json_character(const struct json_sink *sink, const char *string)
{
    char escape[sizeof "\\u00000000"];
    uint32_t code_point;
    size_t length = decode_utf8(string, &code_point);
    if (length == 0)
        (void)snprintf(escape, sizeof escape, "\\\\x%02x", (unsigned char)*string);
    else if (code_point == '"' || code_point == '\\')
        (void)snprintf(escape, sizeof escape, "\\%c", *string);
    /* Some readers end a line at U+0085, U+2028 and U+2029. */
    else if (code_point < ' ' || code_point == 0x7f || code_point == 0x85 || (code_point | 1) == 0x2029)
        (void)snprintf(escape, sizeof escape, "\\u%04x", code_point);
    else
        *(char *)mempcpy(escape, string, length) = '\0';
    emit_text(sink, escape);
    return max_size(length, 1);
}

void emit_json_string(const struct json_sink *sink, const char *prefix, const char *string)
{
    emit_text(sink, prefix);
    emit_text(sink, string ? "\"" : "null");
    while (string && *string) {
        size_t length = 0;
        while (length < KIB && string[length] >= ' ' && string[length] <= '~' && string[length] != '"' &&
               string[length] != '\\')
            length++;
        sink->write(sink->context, string, length);
        string += length > 0 ? length : emit_json_character(sink, string);
    }
    emit_text(sink, string ? "\"" : "");
}

void emit_unresolved_site(const struct json_sink *sink, const struct site *site, const int *frame_indices)
{
    emit_json_number(sink, "{\"kind\":", site->kind);
    for (size_t i = 0; i < site->address_count; i++) {
        emit_json_string(sink, i == 0 ? ",\"addresses\":[[" : "],[", site->addresses[i].text);
        emit_json_string(sink, ",", site->addresses[i].file_id);
        emit_json_number(sink, ",", (int64_t)site->addresses[i].offset);
        emit_json_number(sink, ",", frame_indices ? frame_indices[i] : -1);
    }
    emit_text(sink, "]]}");
}

void emit_name_keys(const struct json_sink *sink, const struct site *site, const char *label, const int *frame_indices,
                    bool is_suppressed, const struct resolver *resolver)
{
    struct resolved_site name = resolve_site(site, label, resolver);
    emit_json_string(sink, ",\"label\":", name.label);
    emit_json_string(sink, ",\"site\":", name.location);
    if (is_runtime_site(site))
        emit_json_string(sink, ",\"origin\":\"runtime\",\"library\":", site->text);
    else if (is_intercepted_site(site))
        emit_text(sink, ",\"origin\":\"program\"");
    if (is_suppressed || name.is_suppressed)
        emit_text(sink, ",\"suppressed\":true");
    if (!site || site->address_count == 0)
        return;
    if (!resolver->symbolize) {
        emit_text(sink, ",\"unresolved\":");
        emit_unresolved_site(sink, site, frame_indices);
    } else if (frame_indices && frame_indices[name.address_index] >= 0) {
        emit_json_number(sink, ",\"site_frame\":", frame_indices[name.address_index]);
    }
}

static void emit_source_frame(const struct json_sink *sink, const struct source_frame *frame, const char *address_text,
                              const struct resolver *resolver)
{
    /* Template arguments can take kilobytes. */
    char stripped[MAX_FUNCTION_LENGTH];
    const char *function = frame->function;
    if (function && (frame->is_internal || strlen(function) >= sizeof stripped)) {
        strip_template_arguments(function, stripped, sizeof stripped);
        function = stripped;
    }
    emit_json_string(sink, "{\"function\":", function);
    emit_json_string(sink, ",\"site\":", frame->site);
    /* A later `stowage report --wrapper` may name the mangled symbol. */
    if (frame->symbol && frame->function && !frame->is_internal && strcmp(frame->symbol, frame->function) != 0 &&
        strlen(frame->symbol) < MAX_SYMBOL_LENGTH)
        emit_json_string(sink, ",\"symbol\":", frame->symbol);
    if (matches_suppression_patterns(resolver->suppressions, frame->function, frame->site))
        emit_text(sink, ",\"suppressed\":true");
    if (is_wrapper_frame(&resolver->wrappers, frame, address_text))
        emit_text(sink, ",\"wrapper\":true");
    emit_text(sink, frame->is_internal ? ",\"plumbing\":true}" : "}");
}

struct counting_sink {
    const struct json_sink *target;
    size_t *total_size;
};

static void count_and_write(void *context, const char *bytes, size_t length)
{
    const struct counting_sink *sink = context;
    *sink->total_size += length;
    sink->target->write(sink->target->context, bytes, length);
}

void emit_frame_line(const struct json_sink *target, uint64_t id, struct code_address *address, bool is_in_executable,
                     const struct resolver *resolver, size_t *total_size)
{
    const struct json_sink *sink = &(struct json_sink){count_and_write, &(struct counting_sink){target, total_size}};
    bool has_names = *total_size < MAX_FRAME_LINES_SIZE;
    emit_json_number(sink, "{\"type\":\"frame\",\"id\":", (int64_t)id);
    emit_json_string(sink, ",\"address\":", address->text);
    emit_text(sink, is_in_executable ? ",\"executable\":true" : "");
    if (has_names && !resolver->symbolize) {
        emit_json_string(sink, ",\"file\":", address->file_id);
        emit_json_number(sink, ",\"offset\":", (int64_t)address->offset);
    }
    const struct source_frames *frames = has_names && resolver->symbolize ? resolver->symbolize(address) : NULL;
    emit_text(sink, frames ? ",\"places\":[" : "");
    for (size_t i = 0; frames && i < frames->count; i++) {
        bool is_outermost = i + 1 == frames->count;
        if (frames->items[i].is_internal && !is_outermost && *total_size >= MAX_FRAME_LINES_SIZE / 2)
            continue;
        emit_source_frame(sink, &frames->items[i], address->text, resolver);
        emit_text(sink, is_outermost ? "]" : ",");
    }
    emit_text(sink, "}\n");
}
