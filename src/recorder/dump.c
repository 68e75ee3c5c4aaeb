/* Dumps: files that list every live block. */
#include "recorder/recorder.h"

#include <errno.h>
#include <inttypes.h>
#include <stowage/run.h>
#include <unistd.h>

#include "block/block.h"
#include "tag/tag.h"

constexpr unsigned DUMP_WRITE_TIMEOUT_MS = 5000;
constexpr uint64_t SYNC_INTERVAL = 16 * MIB;
constexpr int MAX_SNAPSHOT_ATTEMPTS = 3;

struct dump_writer {
    void (*on_progress)(void);      /* NULL for stow_dump(). */
    struct dump_request *request;   /* NULL except for `stowage dump`. */
    uint64_t size_at_last_progress; /* `output.written` at the last call of `on_progress`. */
    uintptr_t stack;
    bool is_scanned;
    struct scan_result scan; /* Owns the snapshot, even if no scan has run. */
    struct defined_stacks stacks;
    struct output_file output;
};

/* A network file system may report a full disk only in fdatasync(). */
static void sync_to_disk(struct output_file *output)
{
    if (flush_output(output) && !output->is_stream && fdatasync(output->file.fd) != 0 && errno != EINVAL)
        output->error = errno;
}

/* Calls `on_progress` after each buffer, and syncs periodically so that the final fdatasync() is short. */
static void report_dump_progress(struct dump_writer *dump)
{
    struct output_file *output = &dump->output;
    if (!dump->on_progress || output->written == dump->size_at_last_progress)
        return;
    if (output->written / SYNC_INTERVAL != dump->size_at_last_progress / SYNC_INTERVAL)
        sync_to_disk(output);
    dump->size_at_last_progress = output->written;
    dump->on_progress();
}

/* Starts a line of the given `type`, with the keys that `block` shares with its allocation group. */
static void write_block_identity(struct dump_writer *dump, const char *type, const stow_record *block)
{
    struct resolver resolver = get_resolver(false);
    struct series_key key = {.space = block->space,
                             .label = block->label,
                             .site = get_record_site(block),
                             .kept = block->flags & STOW_RECORD_KEPT,
                             .region = block->region};
    write_stack_definition(&dump->output, &dump->stacks, key.site, &resolver);
    write_json_string(&dump->output, "{\"type\":", type);
    write_name_keys(&dump->output, &key, &resolver);
}

/* Returns `dump->output.error`. */
static int write_allocation_line(struct dump_writer *dump, const stow_record *block, bool is_orphan)
{
    struct output_file *output = &dump->output;
    report_dump_progress(dump);
    char address[sizeof "0x0123456789abcdef"];
    (void)snprintf(address, sizeof address, "0x%" PRIxPTR, (uintptr_t)block->data);
    write_block_identity(dump, "allocation", block);
    write_json_number(output, ",\"size\":", block->size);
    write_json_number(output, ",\"refs\":", block->refs);
    write_json_number(output, ",\"step\":", block->step);
    write_json_string(output, ",\"address\":", address);
    write_json_number(output, ",\"id\":", block->id);
    write_output(output, is_orphan ? ",\"orphan\":true" : "");
    write_output(output, block->flags & STOW_RECORD_ADOPTED ? ",\"adopted\":true}\n" : "}\n");
    return output->error;
}

static bool write_live_block(const stow_record *block, struct allocation_group *, void *dump)
{
    return write_allocation_line(dump, block, false) != 0;
}

static int write_tracked_mapping(const stow_record *mapping, void *dump)
{
    return write_allocation_line(dump, mapping, false);
}

/* A kept group may consist of mappings, which are not in the snapshot and are listed separately. */
static bool is_group_fully_listed(const struct group_snapshot *group)
{
    return group->kept || (group->listed.bytes == group->counted.bytes && group->listed.count == group->counted.count);
}

static void write_group_lines(struct dump_writer *dump, const struct group_snapshot *group)
{
    struct output_file *output = &dump->output;
    stow_record description;
    describe_group_snapshot(group, &description);
    write_block_identity(dump, "series", &description);
    write_json_number(output, ",\"id\":", group->index);
    write_output(output, "}\n");
    if (is_group_fully_listed(group))
        return;
    write_json_number(output, "{\"type\":\"recount\",\"id\":", group->index);
    write_json_number(output, ",\"bytes\":", group->counted.bytes);
    write_json_number(output, ",\"count\":", group->counted.count);
    write_json_number(output, ",\"listed_bytes\":", group->listed.bytes);
    write_json_number(output, ",\"listed_count\":", group->listed.count);
    write_output(output, "}\n");
}

static void write_snapshot_lines(struct dump_writer *dump)
{
    const struct snapshot *snapshot = &dump->scan.snapshot;
    for (size_t i = 0; i < snapshot->blocks.count && !dump->output.error; i++) {
        stow_record block;
        describe_snapshot_block(snapshot, i, &block);
        write_allocation_line(dump, &block, get_snapshot_block(snapshot, i)->flags & SNAPSHOT_ORPHAN);
    }
    for (size_t i = 0; i < snapshot->groups.count; i++)
        if (dump->is_scanned || !is_group_fully_listed(get_snapshot_group(snapshot, i)))
            write_group_lines(dump, get_snapshot_group(snapshot, i));
}

static void write_dump_scan_lines(struct dump_writer *dump)
{
    struct scan_lines lines;
    prepare_scan_lines(&lines, &dump->scan);
    write_scan_lines(&lines, &dump->output, true);
    free_scan_lines(&lines);
}

/* Returns true if `snapshot` lacks over 0.1% of the counted bytes, as when realloc is moving a large block. */
static bool is_snapshot_incomplete(const struct snapshot *snapshot)
{
    uint64_t missing_bytes = 0, total_bytes = 0;
    for (size_t i = 0; i < snapshot->groups.count; i++) {
        const struct group_snapshot *group = get_snapshot_group(snapshot, i);
        total_bytes += group->counted.bytes;
        if (!is_group_fully_listed(group) && group->counted.bytes > group->listed.bytes)
            missing_bytes += group->counted.bytes - group->listed.bytes;
    }
    return missing_bytes > total_bytes / 1000;
}

/* Copies all blocks before any is written, because iterating during a slow write would miss blocks that change. */
static bool take_snapshot_with_retries(struct snapshot *snapshot)
{
    bool taken = false;
    add_relaxed(&waiting_scan_count, 1);
    for (int attempt = 0; attempt < MAX_SNAPSHOT_ATTEMPTS; attempt++) {
        acquire_allocator_locks();
        taken = take_snapshot(snapshot, true);
        release_allocator_locks();
        if (taken && (!is_snapshot_incomplete(snapshot) || attempt + 1 == MAX_SNAPSHOT_ATTEMPTS))
            break;
        free_snapshot(snapshot);
        nanosleep(&(struct timespec){.tv_nsec = 5000000L << 2 * attempt}, NULL);
    }
    sub_relaxed(&waiting_scan_count, 1);
    return taken;
}

static bool write_dump(struct dump_writer *dump, const char *path)
{
    struct output_file *output = &dump->output;
    struct snapshot *snapshot = &dump->scan.snapshot;
    if (!open_output(output, path))
        return false;
    output->write_timeout_ms = DUMP_WRITE_TIMEOUT_MS;
    /* The watcher thread must not call a space's operations. */
    if ((dump->is_scanned = get_settings()->orphans.in_dumps || (dump->request && dump->request->with_orphans)))
        run_scan(&dump->scan, (struct scan_options){
                                  .stack = dump->stack, .reads_devices = !dump->on_progress, .with_details = true});
    bool has_snapshot = snapshot->blocks.count > 0 || take_snapshot_with_retries(snapshot);

    write_header_line(output, "dump");
    for (const stow_space *space = NULL; (space = get_next_space(space));) {
        stow_usage usage;
        stow_space_usage(space, &usage);
        write_space_line(output, space,
                         space->index < snapshot->usages.count ? get_array_item(&snapshot->usages, space->index)
                                                               : &usage);
    }
    /* Without memory for a snapshot, iterate directly. Readers report any difference from the `space` lines. */
    if (has_snapshot)
        write_snapshot_lines(dump);
    else
        for_each_block(nullptr, ITERATE_CONCURRENT, write_live_block, dump);
    if (!for_each_mapping(write_tracked_mapping, dump) && !output->error)
        output->error = ENOMEM;
    if (dump->is_scanned)
        write_dump_scan_lines(dump);
    write_json_number(output, "{\"type\":\"end\",\"step\":", load_relaxed(&current_step));
    write_output(output, "}\n");
    free_scan_result(&dump->scan);
    sync_to_disk(output);
    static unsigned last_dump_number; /* Needs no lock, because only the watcher writes dumps for signals. */
    return dump->on_progress && !dump->request ? publish_numbered_output(output, &last_dump_number)
                                               : publish_output(output);
}

NOINLINE static stow_status dump_to_path(const char *path, void (*on_progress)(void), struct dump_request *request,
                                         uintptr_t stack)
{
    struct dump_writer *dump = allocate_metadata(sizeof *dump);
    if (!dump)
        return set_last_error(STOW_ERR_NOMEM, "cannot write the dump %.900s: out of memory", path);
    PRESERVE_ERRNO();
    DISABLE_CANCELLATION();
    struct output_file *output = &dump->output;
    dump->on_progress = on_progress;
    dump->request = request;
    dump->stack = stack;
    stow_status status = STOW_OK;
    init_spaces();
    if (!write_dump(dump, path))
        status = set_last_error(STOW_ERR_IO, "cannot write the dump %.900s: %s", path, describe_output_error(output));
    else if (request)
        memcpy(request->text, output->file.path, sizeof request->text);
    else if (on_progress)
        print_warning("wrote the dump %s", output->file.path);
    close_atomic_file(&output->file);
    free_metadata(dump, sizeof *dump);
    return status;
}

stow_status stow_dump(const char *path)
{
    if (!path || !path[0])
        return set_last_error(STOW_ERR_INVALID, "stow_dump requires a non-empty path");
    stow_status status = dump_to_path(path, NULL, NULL, GET_CALLER_STACK());
    KEEP_FRAME();
    return status;
}

void write_signal_dump(void (*on_progress)(void))
{
    if (dump_to_path(get_settings()->dump_path, on_progress, NULL, GET_CALLER_STACK()) != STOW_OK)
        print_warning("%s", stow_last_message());
}

void write_requested_dump(struct dump_request *request, void (*on_progress)(void))
{
    bool is_written = dump_to_path(request->text, on_progress, request, GET_CALLER_STACK()) == STOW_OK;
    request->state = is_written ? DUMP_WRITTEN : DUMP_FAILED;
    if (!is_written)
        (void)snprintf(request->text, sizeof request->text, "%s", stow_last_message());
}
