/* The JSON values and lines that dumps and recordings share. */
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include "recorder/recorder.h"

constexpr size_t MAX_COMMAND_LINE_SIZE = 4 * KIB;

void write_json_number(struct output_file *output, const char *prefix, uint64_t number)
{
    write_output(output, prefix);
    char *cursor = reserve_output(output, JSON_MAX_DIGITS);
    output->length += (size_t)(format_json_digits(cursor, number) - cursor);
}

static void write_to_output(void *output, const char *bytes, size_t length)
{
    write_output_bytes(output, bytes, length);
}

static struct json_sink make_output_sink(struct output_file *output)
{
    return (struct json_sink){write_to_output, output};
}

void write_json_string(struct output_file *output, const char *prefix, const char *string)
{
    struct json_sink sink = make_output_sink(output);
    emit_json_string(&sink, prefix, string);
}

static void write_command_key(struct output_file *output)
{
    char command[MAX_COMMAND_LINE_SIZE] = "";
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, command, sizeof command - 1);
    if (fd >= 0)
        close(fd);
    for (ssize_t i = 0; i < length - 1; i++)
        if (command[i] == '\0')
            command[i] = ' ';
    write_json_string(output, ",\"command\":", command);
}

void write_header_line(struct output_file *output, const char *kind)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    write_json_number(output, "{\"type\":\"stowage\",\"version\":", FORMAT_VERSION);
    /* publish_atomic_file() expects `kind` and `rank` within the first 128 bytes. */
    write_json_string(output, ",\"kind\":", kind);
    write_json_number(output, ",\"rank\":", get_settings()->rank < 0 ? 0 : (uint64_t)get_settings()->rank);
    if (get_settings()->job_size > 0)
        write_json_number(output, ",\"ranks\":", (uint64_t)get_settings()->job_size);
    write_json_number(output, ",\"pid\":", (uint64_t)getpid());
    write_json_string(output, ",\"host\":", host);
    write_command_key(output);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    write_json_number(output, ",\"time\":", (uint64_t)now.tv_sec);
    write_json_number(output, ",\"time_ms\":", (uint64_t)now.tv_nsec / 1000000);
    write_json_string(output, ",\"release\":", stow_version());
    write_output(output, "}\n");
}

void write_space_line(struct output_file *output, const stow_space *space, const stow_usage *usage)
{
    write_json_string(output, "{\"type\":\"space\",\"space\":", stow_space_name(space));
    write_json_number(output, ",\"bytes\":", usage->live_bytes);
    write_json_number(output, ",\"count\":", usage->live_count);
    write_json_number(output, ",\"peak_bytes\":", usage->peak_bytes);
    write_json_number(output, ",\"reserved_bytes\":", usage->reserved_bytes);
    size_t capacity = space->parent ? 0 : load_relaxed(&space->pool->backend.capacity);
    if (capacity > 0 && capacity <= MAX_FILE_VALUE)
        write_json_number(output, ",\"capacity_bytes\":", capacity);
    if (get_space_limit(space) <= MAX_FILE_VALUE)
        write_json_number(output, ",\"limit\":", get_space_limit(space));
    write_output(output, "}\n");
}

/* Returns true if the bit was clear. */
static bool set_bit_if_clear(uint8_t *bits, uint32_t index)
{
    bool was_clear = !(bits[index / 8] >> index % 8 & 1);
    bits[index / 8] |= (uint8_t)(1 << index % 8);
    return was_clear;
}

void write_stack_definition(struct output_file *output, struct defined_stacks *defined, const struct site *site,
                            const struct resolver *resolver)
{
    const struct stack *stack = site ? site->stack : NULL;
    if (!stack || !set_bit_if_clear(defined->stacks, stack->id))
        return;
    struct json_sink sink = make_output_sink(output);
    struct frame *frames[MAX_STACK_DEPTH];
    size_t count = get_stack_frames(stack, frames);
    for (size_t i = 0; i < count; i++)
        if (set_bit_if_clear(defined->frames, frames[i]->id))
            emit_frame_line(&sink, frames[i]->id, &frames[i]->address, frames[i]->module->is_executable, resolver,
                            &defined->frame_line_bytes);
    write_json_number(output, "{\"type\":\"stack\",\"id\":", stack->id);
    write_output(output, ",\"frames\":[");
    for (size_t i = 0; i < count; i++)
        write_json_number(output, i ? "," : "", frames[i]->id);
    write_output(output, "]");
    if (stack->prefix_depth)
        write_json_number(output, ",\"stem\":", stack->prefix_depth);
    if (stack->sampling != STACK_EXACT)
        write_json_string(output, ",\"taken\":", stack->sampling == STACK_SAMPLE ? "sample" : "stem");
    write_output(output, "}\n");
}

void write_name_keys(struct output_file *output, const struct series_key *key, const struct resolver *resolver)
{
    struct json_sink sink = make_output_sink(output);
    const struct stack *stack = key->site ? key->site->stack : NULL;
    int frame_indices[MAX_SITE_ADDRESS_COUNT];
    if (stack)
        find_site_frames(key->site, frame_indices);
    write_json_string(output, ",\"space\":", key->space->name);
    emit_name_keys(&sink, key->site, key->label, stack ? frame_indices : NULL, key->suppressed, resolver);
    if (key->region)
        write_json_string(output, ",\"region\":", key->region);
    if (stack)
        write_json_number(output, ",\"stack\":", stack->id);
    write_output(output, key->kept ? ",\"kept\":true" : "");
}

/* Appends `name` with its terminator to the character array `names`, and returns its offset. */
static size_t append_root_name(struct array *names, const char *name)
{
    size_t start = names->count, size = strlen(name) + 1;
    if (start + size > names->capacity && !reserve_array(names, 2 * (start + size)))
        return 0;
    memcpy((char *)names->items + start, name, size);
    names->count += size;
    return start;
}

void prepare_scan_lines(struct scan_lines *lines, const struct scan_result *scan)
{
    *lines = (struct scan_lines){scan, ARRAY_OF(size_t), ARRAY_OF(char)};
    for (size_t i = 0; i < scan->snapshot.groups.count; i++) {
        uint32_t path = get_snapshot_group(&scan->snapshot, i)->first_path;
        char root[ROOT_NAME_CAPACITY] = "";
        if (path)
            format_root_name(scan, path, root);
        size_t *offset = append_array_item(&lines->root_name_offsets);
        if (offset)
            *offset = append_root_name(&lines->root_names, root);
    }
}

void free_scan_lines(struct scan_lines *lines)
{
    destroy_array(&lines->root_name_offsets);
    destroy_array(&lines->root_names);
}

/* In a dump, each group has its own `series` line. */
static uint64_t get_series_id(const struct group_snapshot *group, bool is_dump)
{
    return is_dump ? group->index : get_recorded_series_id(group);
}

static void write_held_line(const struct scan_lines *lines, const struct group_snapshot *group,
                            struct output_file *output, bool is_dump)
{
    struct holder_path holders;
    get_holder_path(lines->scan, group->first_path, &holders);
    size_t root = *(const size_t *)get_array_item(&lines->root_name_offsets, group->index);
    write_json_number(output, "{\"type\":\"held\",\"id\":", get_series_id(group, is_dump));
    write_json_number(output, ",\"bytes\":", group->listed.bytes - group->orphaned.bytes);
    write_json_string(output, ",\"root\":", get_array_item(&lines->root_names, root));
    write_output(output, holders.has_gap ? ",\"gap\":true,\"through\":[" : ",\"through\":[");
    for (size_t i = 0, listed = 0; i < holders.count; i++)
        if (get_series_id(holders.links[i], is_dump) != NO_SERIES)
            write_json_number(output, listed++ ? "," : "", get_series_id(holders.links[i], is_dump));
    write_output(output, "]}\n");
}

void write_scan_lines(const struct scan_lines *lines, struct output_file *output, bool is_dump)
{
    const struct scan_result *scan = lines->scan;
    write_json_number(output, "{\"type\":\"search\",\"step\":", load_relaxed(&current_step));
    if (scan->failure)
        write_json_string(output, ",\"failure\":", scan->failure);
    write_json_number(output, ",\"unsearched_bytes\":", scan->unscanned_bytes);
    write_output(output, "}\n");
    for (size_t i = 0; i < scan->snapshot.groups.count; i++) {
        const struct group_snapshot *group = get_snapshot_group(&scan->snapshot, i);
        if (get_series_id(group, is_dump) == NO_SERIES)
            continue;
        if (group->orphaned.count > 0 && !is_dump) {
            write_json_number(output, "{\"type\":\"orphans\",\"id\":", get_series_id(group, is_dump));
            write_json_number(output, ",\"bytes\":", group->orphaned.bytes);
            write_json_number(output, ",\"count\":", group->orphaned.count);
            write_output(output, "}\n");
        }
        if (group->first_path && !lines->root_name_offsets.has_failed && !lines->root_names.has_failed)
            write_held_line(lines, group, output, is_dump);
    }
}
