/* The leak report, with or without the result of a scan, and the scans that the program or a setting requests. */
#include "report/report.h"

#include <inttypes.h>
#include <unistd.h>

#include "block/block.h"
#include "recorder/recorder.h"

/* Enough for two sections of entries with the longest labels, sites and stacks. */
constexpr size_t LEAK_REPORT_CAPACITY = 2 * MAX_LEAK_ENTRIES * 30 * KIB;

constexpr size_t MAX_BRIEF_ENTRIES = 5;

struct leak_report {
    struct leak_report_options options;
    struct tally orphans;
    struct tally others; /* The reachable leaks, or all leaks if there is no successful scan. */
    bool has_device_orphans;
};

bool is_excluded_from_leaks(const stow_record *block)
{
    const struct site *site = get_record_site(block);
    if (is_intercepted_site(site) && (!is_interceptor_linked() || is_runtime_site(site)))
        return true;
    return is_site_suppressed(site, block->label);
}

bool is_leak(const stow_record *block, stow_mark since)
{
    return block->id >= max_size(since, get_first_id_after_fork()) && !(block->flags & STOW_RECORD_KEPT) &&
           !is_excluded_from_leaks(block) && !is_used_as_chunk(block->data, block->size);
}

static bool classify_leak(const stow_record *block, struct allocation_group *, void *context)
{
    struct leak_report *report = context;
    struct scan_result *scan = report->options.scan;
    const struct block_snapshot *scanned = scan ? find_snapshot_block(&scan->snapshot, block) : nullptr;
    bool is_orphan = scanned && (scanned->flags & SNAPSHOT_ORPHAN);
    if ((!is_orphan && report->options.only_orphans) || !is_leak(block, report->options.since))
        return false;
    if (is_orphan) {
        report->has_device_orphans |= stow_space_type(block->space) != STOW_MEMORY_HOST;
        add_to_tally(&report->orphans, block, 0);
    } else {
        add_to_tally(&report->others, block,
                     scanned ? get_snapshot_group(&scan->snapshot, scanned->group)->first_path : 0);
    }
    return false;
}

static void format_heading(struct string_buffer *text, const char *title, size_t bytes, size_t count)
{
    append_format(text, "%s", title);
    format_block_total(text, bytes, count);
    append_format(text, "\n");
}

static void format_all_leaks(struct string_buffer *text, struct leak_report *report)
{
    struct tally *orphans = &report->orphans, *others = &report->others;
    size_t max_entries = report->options.max_entries;
    bool is_judged = report->options.scan && !report->options.scan->failure;
    if (is_judged && orphans->count == 0 && report->options.allows_reachable) {
        format_heading(text, "no orphans; still reachable: ", others->bytes, others->count);
    } else if (is_judged && others->count > 0 && report->options.allows_reachable) {
        format_heading(text, "orphaned ", orphans->bytes, orphans->count);
    } else {
        format_heading(text, "leaked ", orphans->bytes + others->bytes, orphans->count + others->count);
        if (orphans->count > 0 && others->count > 0)
            format_heading(text, " orphaned: ", orphans->bytes, orphans->count);
        else if (is_judged)
            append_format(text, orphans->count > 0 ? " all orphaned:\n" : " all still reachable:\n");
    }
    format_tally(orphans, text, max_entries);
    if (orphans->count > 0 && others->count > 0)
        format_heading(text, " still reachable: ", others->bytes, others->count);
    if (format_tally(others, text, others->is_brief ? min_size(max_entries, MAX_BRIEF_ENTRIES) : max_entries) &&
        others->is_brief)
        append_format(text, " to see every entry and its callers, set STOWAGE_LEAKS=all\n");
}

static void format_leak_report(struct string_buffer *text, void *context)
{
    struct leak_report *report = context;
    const struct scan_result *scan = report->options.scan;
    if (report->options.preamble) {
        append_format(text, "%s\n", report->options.preamble);
        append_message_prefix(text);
    }
    if (report->options.only_orphans) {
        format_heading(text, "orphaned ", report->orphans.bytes, report->orphans.count);
        format_tally(&report->orphans, text, report->options.max_entries);
    } else {
        format_all_leaks(text, report);
    }
    if (scan && scan->failure) {
        append_format(text, " orphans not judged: %s\n", scan->failure);
    } else if (scan && scan->unscanned_bytes > 0 && report->orphans.count > 0) {
        append_format(text, " not searched: ");
        append_size(text, scan->unscanned_bytes);
        append_format(text, " of device or protected memory%s\n",
                      report->has_device_orphans ? ", so orphans outside the host are only possible" : "");
    }
}

size_t report_leaks(struct leak_report_options options)
{
    bool should_print = options.stream || options.fd >= 0;
    options.max_entries = options.max_entries ? options.max_entries : MAX_LEAK_ENTRIES;
    struct tally empty = {.grouping = should_print ? TALLY_BY_SITE : TALLY_TOTAL_ONLY, .scan = options.scan};
    struct leak_report report = {.options = options, .orphans = empty, .others = empty};
    report.others.is_brief = options.is_brief && options.scan && !options.scan->failure;
    for_each_block(NULL, ITERATE_CONCURRENT, classify_leak, &report);
    size_t count = report.orphans.count + report.others.count;
    if (should_print && count > 0)
        write_report(options.stream, options.fd, LEAK_REPORT_CAPACITY, format_leak_report, &report);
    return count;
}

size_t stow_leaks_since(stow_mark mark, FILE *out)
{
    return report_leaks((struct leak_report_options){.stream = out, .fd = -1, .since = mark});
}

size_t stow_leaks_since_fd(stow_mark mark, int fd)
{
    return report_leaks((struct leak_report_options){.fd = fd, .since = mark});
}

static size_t report_orphans(FILE *stream, int fd, struct scan_result *scan)
{
    return report_leaks((struct leak_report_options){.stream = stream, .fd = fd, .scan = scan, .only_orphans = true});
}

static void print_scan_failure(FILE *stream, int fd, const char *failure)
{
    char buffer[256];
    struct string_buffer text = make_output_buffer(stream, fd, buffer, sizeof buffer);
    append_message_prefix(&text);
    append_format(&text, "orphans not judged: %s\n", failure);
    flush_report(&text);
}

/* Not inlined, so that its locals are below `stack` and are not roots. Returns SIZE_MAX if the scan fails. */
NOINLINE static size_t scan_and_print_orphans(FILE *stream, int fd, uintptr_t stack)
{
    struct scan_result scan;
    run_scan(&scan, (struct scan_options){.stack = stack, .reads_devices = true});
    size_t count = scan.failure ? SIZE_MAX : report_orphans(stream, fd, &scan);
    if (scan.failure && (stream || fd >= 0))
        print_scan_failure(stream, fd, scan.failure);
    free_scan_result(&scan);
    return count;
}

size_t stow_print_orphans(FILE *out)
{
    size_t count = scan_and_print_orphans(out, -1, GET_CALLER_STACK());
    KEEP_FRAME();
    return count;
}

size_t stow_print_orphans_fd(int fd)
{
    size_t count = scan_and_print_orphans(NULL, fd, GET_CALLER_STACK());
    KEEP_FRAME();
    return count;
}

/* Prints the orphans of `scan` if their number is a new maximum. Prints only the first failure of a scan. */
static void print_if_orphans_increased(struct scan_result *scan)
{
    static _Atomic int64_t max_orphan_count;
    static _Atomic bool has_failed;
    if (scan->failure) {
        if (!atomic_exchange_explicit(&has_failed, true, memory_order_relaxed))
            print_scan_failure(nullptr, STDERR_FILENO, scan->failure);
    } else if (update_atomic_max(&max_orphan_count, (int64_t)report_orphans(nullptr, -1, scan))) {
        char preamble[sizeof "at the end of step 18446744073709551615:"];
        (void)snprintf(preamble, sizeof preamble, "at the end of step %" PRIu64 ":", load_relaxed(&current_step));
        report_leaks((struct leak_report_options){
            .fd = STDERR_FILENO, .scan = scan, .only_orphans = true, .preamble = preamble});
    }
}

NOINLINE static void scan_at_step(uintptr_t stack)
{
    struct scan_result scan;
    run_scan(&scan, (struct scan_options){.stack = stack, .reads_devices = true});
    if (is_recorder_running())
        record_scan(&scan);
    else if (get_settings()->rank_reports_leaks)
        print_if_orphans_increased(&scan);
    free_scan_result(&scan);
}

void scan_if_step_is_due(void)
{
    uint64_t period = get_settings()->orphans.period;
    if (unlikely(period) && (load_relaxed(&current_step) + 1) % period == 0) {
        scan_at_step(GET_CALLER_STACK());
        KEEP_FRAME();
    }
}
