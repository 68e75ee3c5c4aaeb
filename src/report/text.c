/* Formats the sites, labels, blocks and call stacks that all reports share. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "report/report.h"

constexpr size_t MAX_PRINTED_CALLERS = 10;

/*
 * The number of nearest callers that are always printed. After those, a library's frames are printed only where a call
 * crosses into another module.
 */
constexpr size_t ALWAYS_PRINTED_CALLERS = 3;

/* One function in a stack, which may be inlined into `frame`. */
struct caller {
    struct frame *frame;
    const struct source_frame *location; /* NULL if the symbolizer is unavailable. */
};

/* Iterates over the functions of a stack, including inlined ones. Set `frames` and `count`, and zero the rest. */
struct caller_iterator {
    struct frame **frames;
    size_t count, frame_index, location_index;
};

static bool get_next_caller(struct caller_iterator *iterator, struct caller *caller)
{
    while (iterator->frame_index < iterator->count) {
        struct frame *frame = iterator->frames[iterator->frame_index];
        const struct source_frames *locations = symbolize_address(&frame->address);
        *caller = (struct caller){frame, locations ? &locations->items[iterator->location_index++] : NULL};
        if (!locations || iterator->location_index == locations->count) {
            iterator->frame_index++;
            iterator->location_index = 0;
        }
        if (!caller->location || !caller->location->is_internal)
            return true;
    }
    return false;
}

static const char *get_caller_location(struct caller caller)
{
    return caller.location && caller.location->site ? caller.location->site : caller.frame->address.text;
}

static void format_caller_line(struct string_buffer *text, struct caller caller, int indent)
{
    const char *function = caller.location ? caller.location->function : NULL;
    append_format(text, "\n%*scalled from ", indent, "");
    if (function) {
        append_printable(text, function);
        append_format(text, " at ");
    }
    append_printable(text, get_caller_location(caller));
}

/*
 * Returns `iterator` advanced past `site`. A site with code addresses identifies its frame. Among inlined functions,
 * and for a source-line site, the match is by file name and line.
 */
static struct caller_iterator skip_past_site(struct caller_iterator iterator, const struct site *site)
{
    struct resolved_site name = resolve_site_name(site, NULL);
    int frame_indices[MAX_SITE_ADDRESS_COUNT] = {};
    find_site_frames(site, frame_indices);
    struct caller_iterator lookahead = iterator;
    lookahead.frame_index = frame_indices[name.address_index] < 0 ? 0 : (size_t)frame_indices[name.address_index];
    /* The compiler may have spelt the directories differently for __FILE__ and for the debug information. */
    for (struct caller caller; get_next_caller(&lookahead, &caller);)
        if (strcmp(basename(get_caller_location(caller)), basename(name.location)) == 0)
            return lookahead;
    return iterator;
}

/* Returns true if the function after `caller` is in a different module. */
static bool is_last_in_module(struct caller_iterator iterator, struct caller caller)
{
    struct caller next;
    return get_next_caller(&iterator, &next) && next.frame->module != caller.frame->module;
}

void format_callers(struct string_buffer *text, const struct site *site, int indent)
{
    if (!site || !site->stack)
        return;
    struct frame *frames[MAX_STACK_DEPTH];
    struct caller_iterator iterator = skip_past_site(
        (struct caller_iterator){.frames = frames, .count = get_stack_frames(site->stack, frames)}, site);
    size_t printed_count = 0;
    bool after_gap = false, after_entry = false;
    for (struct caller caller; printed_count < MAX_PRINTED_CALLERS && get_next_caller(&iterator, &caller);) {
        bool is_entry = is_last_in_module(iterator, caller);
        bool is_printed =
            printed_count < ALWAYS_PRINTED_CALLERS || is_entry || after_entry || caller.frame->module->is_executable;
        if (is_printed && after_gap)
            append_format(text, "\n%*s...", indent, "");
        if (is_printed)
            format_caller_line(text, caller, indent);
        printed_count += is_printed;
        after_gap = !is_printed;
        after_entry = is_entry;
    }
}

static void append_to_buffer(void *text, const char *bytes, size_t length)
{
    append_bytes(text, bytes, length);
}

static bool needs_placeholder(const struct string_buffer *text, const struct site *site)
{
    return text->has_placeholders && site && site->kind == SITE_PROGRAM;
}

static void format_placeholder(struct string_buffer *text, char kind, const struct site *site)
{
    append_format(text, "%c%c", PLACEHOLDER_DELIMITER, kind);
    emit_unresolved_site(&(struct json_sink){append_to_buffer, text}, site, NULL);
    append_format(text, "%c", PLACEHOLDER_DELIMITER);
}

void format_report_site(struct string_buffer *text, const struct site *site)
{
    if (needs_placeholder(text, site))
        format_placeholder(text, PLACEHOLDER_LOCATION, site);
    else
        append_printable(text, resolve_site_name(site, NULL).location);
}

void format_report_location(struct string_buffer *text, struct location location)
{
    if (location.line < 0) {
        format_report_site(text, intern_site_or_other(location));
        return;
    }
    char site_text[SITE_CAPACITY];
    format_location(location, site_text);
    append_printable(text, site_text);
}

void format_report_label(struct string_buffer *text, const char *label, const struct site *site)
{
    if (!site || strcmp(label, site->text) != 0) {
        append_quoted(text, label);
    } else if (needs_placeholder(text, site)) {
        append_format(text, "\"");
        format_placeholder(text, PLACEHOLDER_LABEL, site);
        append_format(text, "\"");
    } else {
        append_quoted(text, resolve_site_name(site, label).label);
    }
}

void format_block_summary(struct string_buffer *text, const stow_record *block)
{
    format_report_label(text, block->label, get_record_site(block));
    append_format(text, " (");
    append_printable(text, stow_space_name(block->space));
    append_format(text, ", ");
    append_size(text, block->size);
    append_format(text, ")");
}

void format_allocation_origin(struct string_buffer *text, const char *label, const struct site *site,
                              uint64_t first_step, uint64_t last_step, const char *region)
{
    /* The label of an unlabelled block is its location, which the caller has just printed. */
    struct resolved_site name =
        needs_placeholder(text, site) ? (struct resolved_site){} : resolve_site_name(site, label);
    if (name.label && strcmp(name.label, name.location) == 0) {
        append_format(text, "allocated there");
    } else {
        append_format(text, "allocated at ");
        format_report_site(text, site);
    }
    if (first_step == last_step)
        append_format(text, ", step %" PRIu64, first_step);
    else
        append_format(text, ", steps %" PRIu64 " to %" PRIu64, first_step, last_step);
    if (region[0]) {
        append_format(text, ", in region ");
        append_quoted(text, region);
    }
}

void format_block_total(struct string_buffer *text, uint64_t bytes, uint64_t count)
{
    append_size(text, bytes);
    append_format(text, " in ");
    append_count(text, count, "block");
}

void flush_report(struct string_buffer *text)
{
    if (!flush_buffer(text))
        set_last_error(STOW_ERR_IO, "cannot write the report: %s", strerror(text->error));
}

void write_report(FILE *stream, int fd, size_t capacity, void (*format)(struct string_buffer *text, void *context),
                  void *context)
{
    char fallback[256], *storage = allocate_metadata(capacity);
    struct string_buffer text =
        make_output_buffer(stream, fd, storage ? storage : fallback, storage ? capacity : sizeof fallback);
    append_message_prefix(&text);
    format(&text, context);
    flush_report(&text);
    free_metadata(storage, capacity);
}
