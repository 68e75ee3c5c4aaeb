/*
 * The messages that the library prints inside the process: leak reports, listings of live blocks, and faults. They are
 * built without malloc, except to symbolize, and still print their totals if metadata allocation fails.
 *
 *   leak     A live block that is not kept, suppressed, inherited across a fork, or owned by a runtime.
 *   orphan   A leak that a scan found unreachable.
 *   fault    A misuse of a block or a view, or an allocation failure.
 *   tally    Block totals, grouped by space, label and site.
 */
#ifndef STOWAGE_REPORT_H
#define STOWAGE_REPORT_H

#include <stowage/leaks.h>
#include <stowage/lookup.h>

#include "accounting/accounting.h"
#include "base/base.h"
#include "base/interceptor.h"
#include "scan/scan.h"
#include "stack/stack.h"

/* ---- Checks at each step and at exit (checks.c) ---- */

/* Runs the checks that the debugging settings request for `event`, which must not be a fault. */
void notify_debug_checks(const struct event *event);

/* Call after all exit handlers and library destructors. Calls exit() itself to apply STOWAGE_LEAK_EXIT_CODE. */
void report_at_exit(int exit_status, uintptr_t handler_frame);

/* ---- Faults (fault.c, view.c) ---- */

/*
 * Passes the fault `event` to the error handler. Without a handler, prints it, and aborts if it is a misuse and
 * STOWAGE_ON_ERROR says so. Sets the last error and returns its status. `exiting` is true once exit() has been called.
 */
stow_status handle_fault(const struct event *event, bool exiting);

/* Returns true if an out-of-memory report was printed in this step, and the usage of its space has not decreased. */
bool has_recent_holder_report(void);

/* Installs, once, a SIGSEGV handler that names the block behind a guard page and then calls the previous handler. */
void ensure_segv_handler(void);

/* Makes AddressSanitizer's reports name the block. A callback that the program installs later replaces this one. */
void install_sanitizer_callback(void);

/* Each appends the message for a kind of view fault, and returns its status. */
stow_status describe_view_creation_fault(struct string_buffer *text, const struct event *event);
stow_status describe_view_use_fault(struct string_buffer *text, const struct event *event);

/* For a valid index into memory that is stale, or that the host cannot access. */
stow_status describe_view_access_fault(struct string_buffer *text, const struct event *event);

/* ---- Leaks (leaks.c). Hold no lock when calling these. ---- */

/* The default number of entries in each section of a leak report. The remaining entries are summed in one line. */
static constexpr size_t MAX_LEAK_ENTRIES = 20;

/*
 * Returns true if the process's own leak checks ignore `block`: it is suppressed, belongs to a runtime, or was
 * intercepted in a program that does not link stowage::all. Recordings and dumps still include such blocks.
 */
bool is_excluded_from_leaks(const stow_record *block);

/* Returns true if the live `block` is a leak that was allocated at or after the mark `since`. */
bool is_leak(const stow_record *block, stow_mark since);

struct leak_report_options {
    FILE *stream; /* If `stream` is NULL and `fd` is negative, the leaks are only counted. */
    int fd;
    stow_mark since;
    struct scan_result *scan; /* Separates orphans from reachable leaks. May be NULL, or have failed. */
    bool only_orphans;        /* Requires a successful `scan`. */
    size_t max_entries;       /* 0 selects MAX_LEAK_ENTRIES. */
    bool is_brief;            /* Prints only the largest reachable leaks, without their callers. */
    bool allows_reachable;    /* The heading does not count reachable blocks as leaked. */
    const char *preamble;     /* A line that precedes the report in the same write, or NULL. */
};

/* Returns the number of leaks that `options` selects, and prints them unless that number is 0. */
size_t report_leaks(struct leak_report_options options);

/* Call at the end of each step. Runs the periodic scan of STOWAGE_ORPHANS=N. */
void scan_if_step_is_due(void);

/* ---- Grouping blocks (tally.c) ---- */

enum tally_grouping {
    TALLY_TOTAL_ONLY,
    TALLY_BY_LABEL, /* By space and label. */
    TALLY_BY_SITE   /* By space, label and site, with subtotals by stack and region. */
};

/* If metadata allocation fails, blocks are missing from `entries`, but `bytes` and `count` stay exact. */
struct tally {
    enum tally_grouping grouping;
    const struct scan_result *scan; /* Resolves holder paths. May be NULL if every path is 0. */
    bool is_brief;                  /* Each entry is one line, without callers or references. */
    size_t bytes, count;
    struct tally_entry *entries;
};

/* `path` is the holder path of `block` in `tally->scan`, or 0. An entry shows the first path that the scan found. */
void add_to_tally(struct tally *tally, const stow_record *block, uint32_t path);

/*
 * Appends the `max_entries` largest entries and one line for the remainder, and frees all entries. Returns true if it
 * omitted an entry, or the callers of one.
 */
bool format_tally(struct tally *tally, struct string_buffer *text, size_t max_entries);

/* ---- Text that several reports share (text.c). Each format_ function appends to `text`. ---- */

/* Appends "solver.c:88", symbolizing the site if it is an address. */
void format_report_site(struct string_buffer *text, const struct site *site);
void format_report_location(struct string_buffer *text, struct location location);

/* Appends `label` in quotes. For an unlabelled block, appends the name that `site` resolves to. */
void format_report_label(struct string_buffer *text, const char *label, const struct site *site);

/* Appends `"pressure" (host, 800 bytes)`. */
void format_block_summary(struct string_buffer *text, const stow_record *block);

/* Appends `allocated at solver.c:88, step 12, in region "assembly"`. */
void format_allocation_origin(struct string_buffer *text, const char *label, const struct site *site,
                              uint64_t first_step, uint64_t last_step, const char *region);

/* Appends "800 bytes in 2 blocks". */
void format_block_total(struct string_buffer *text, uint64_t bytes, uint64_t count);

/*
 * Appends a newline, `indent` spaces and "called from f at f.c:12" for each of the nearest callers of `site`. `site`
 * may be NULL or have no stack.
 */
void format_callers(struct string_buffer *text, const struct site *site, int indent);

/* Writes the buffered `text`. Sets the last error on failure. */
void flush_report(struct string_buffer *text);

/*
 * Writes the message prefix and the text that `format` appends to `stream`, or to `fd` if `stream` is NULL. Uses a
 * single write if `capacity` bytes of metadata are available and sufficient, so that the reports of ranks do not
 * interleave.
 */
void write_report(FILE *stream, int fd, size_t capacity, void (*format)(struct string_buffer *text, void *context),
                  void *context);

#endif
