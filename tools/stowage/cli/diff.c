/* `stowage diff`: compares the live blocks and the peaks of two reports, which may come from different builds. */
#include <inttypes.h>
#include <math.h>

#include "cli/cli.h"
#include "format/format.h"

constexpr size_t MAX_PRINTED_HOLDERS = 10;
constexpr size_t MAX_PRINTED_CALLERS = 4;
constexpr size_t MAX_COMPARED_FRAMES = 6;

static const char help[] =
    "Usage: stowage diff [OPTION]... BEFORE AFTER\n"
    "\n"
    "What changed between two dumps, recordings or directories of ranks: the live blocks by label,\n"
    "and the holders of each peak by label and caller.\n"
    "\n"
    "  --fail-on-increase SIZE|N%  exit 1 if the peak of a space, or the resident peak, rose by more\n"
    "  --wrapper NAME              " WRAPPER_HELP "  --json                      print one JSON object\n"
    "\n"
    "Examples:\n"
    "  stowage diff stowage-dump.4242.1.jsonl stowage-dump.4242.2.jsonl\n"
    "  stowage diff --fail-on-increase 5% main/ branch/\n";

enum side {
    BEFORE,
    AFTER
};

/* A table item: an amount on both sides. The `parts` of a peak are its holders, and those of a holder its callers. */
struct change {
    UT_hash_handle hh;
    struct name name;
    struct amount amounts[2];
    struct reachability reachability[2];
    struct change *parts;
    const char *site;            /* Of a holder: its largest site, from AFTER if it exists there. */
    const struct caller *caller; /* Of a caller: its largest stack, likewise. */
};

/* A table item: the label in AFTER of unlabelled blocks that had the label `old_label` in BEFORE. */
struct moved_label {
    UT_hash_handle hh;
    const char *old_label, *new_label;
};

struct comparison {
    struct arena arena;
    struct report reports[2];
    struct moved_label *moved_labels;
    struct change *labels, *peaks;
    struct change resident;  /* Zero unless both sides have a resident peak. */
    bool are_orphans_judged; /* On both sides. */
};

/* ---- Sites whose line numbers differ between the sides ---- */

/* A table item: the sites of unlabelled blocks in one source file. The label of such a block is its site. */
struct source_file {
    UT_hash_handle hh;
    struct name name; /* The label is the base name of the file. */
    struct source_line {
        const char *label;
        uint64_t number, block_size;
    } *lines[2];
    size_t line_counts[2];
};

static void add_source_line(struct arena *arena, struct source_file **files, const struct row *row, enum side side)
{
    const char *site = row->name.site, *colon = site ? strrchr(basename(site), ':') : NULL;
    if (!colon || row->name.label != site || row->name.library)
        return;
    char *file_name = format_string("%.*s", (int)(colon - basename(site)), basename(site));
    struct name name = {.space = row->name.space, .label = intern_string(arena, file_name)};
    struct source_file *file = GET_BY_NAME(arena, *files, name);
    struct amount blocks = row->allocated.count > 0 ? row->allocated : row->live;
    struct source_line line = {site, strtoull(colon + 1, NULL, 10), blocks.bytes / max_u64(blocks.count, 1)};
    APPEND_IN(arena, file->lines[side], file->line_counts[side], line);
    free(file_name);
}

static int compare_source_lines(const void *first, const void *second)
{
    return compare_u64(((const struct source_line *)first)->number, ((const struct source_line *)second)->number);
}

/*
 * An edit keeps the order of the sites in `file`, so this is a sequence alignment. It prefers pairs with equal block
 * sizes, then more pairs, then pairs with equal line numbers.
 */
static void align_source_lines(struct comparison *comparison, const struct source_file *file)
{
    struct source_line *before = file->lines[BEFORE], *after = file->lines[AFTER];
    size_t before_count = file->line_counts[BEFORE], after_count = file->line_counts[AFTER];
    qsort(before, before_count, sizeof *before, compare_source_lines);
    qsort(after, after_count, sizeof *after, compare_source_lines);
    /* `scores[i][j]` is the best score for the first `i` lines of `before` and the first `j` of `after`. */
    uint64_t (*scores)[after_count + 1] = allocate_zeroed(before_count + 1, sizeof *scores);
    for (size_t i = 0; i < before_count; i++) {
        for (size_t j = 0; j < after_count; j++) {
            uint64_t pair_score = (before[i].block_size == after[j].block_size ? 3 : 1) * (before_count + 1) +
                                  (before[i].number == after[j].number);
            scores[i + 1][j + 1] = max_u64(scores[i][j] + pair_score, max_u64(scores[i][j + 1], scores[i + 1][j]));
        }
    }
    for (size_t i = before_count, j = after_count; i > 0 && j > 0;) {
        if (scores[i][j] == scores[i - 1][j])
            i--;
        else if (scores[i][j] == scores[i][j - 1])
            j--;
        else {
            const char *old_label = before[--i].label;
            GET_BY_KEY(&comparison->arena, comparison->moved_labels, old_label)->new_label = after[--j].label;
        }
    }
    free(scores);
}

static void find_moved_labels(struct comparison *comparison)
{
    const struct process *before = comparison->reports[BEFORE].processes, *after = comparison->reports[AFTER].processes;
    /* Two files of one process have the same line numbers. Two recordings in containers may share only the pid. */
    if ((before->is_dump || after->is_dump) && before->id.pid == after->id.pid && before->host == after->host)
        return;
    struct source_file *files = NULL;
    for (enum side side = BEFORE; side <= AFTER; side++)
        FOR_EACH (const struct row, row, comparison->reports[side].rows)
            add_source_line(&comparison->arena, &files, row, side);
    FOR_EACH (const struct source_file, file, files)
        if (file->lines[BEFORE] && file->lines[AFTER])
            align_source_lines(comparison, file);
}

/* ---- Comparing ---- */

static int64_t get_byte_change(const struct change *change)
{
    return (int64_t)(change->amounts[AFTER].bytes - change->amounts[BEFORE].bytes);
}

static int64_t get_count_change(const struct change *change)
{
    return (int64_t)(change->amounts[AFTER].count - change->amounts[BEFORE].count);
}

static int64_t get_orphan_change(const struct change *change)
{
    return (int64_t)(change->reachability[AFTER].orphaned.bytes - change->reachability[BEFORE].orphaned.bytes);
}

static bool has_changed(const struct comparison *comparison, const struct change *change)
{
    return get_byte_change(change) != 0 || get_count_change(change) != 0 ||
           (comparison->are_orphans_judged && get_orphan_change(change) != 0);
}

static double get_change_magnitude(const void *change)
{
    return fabs((double)get_byte_change(change));
}

/* Adds the live blocks of `row` to the item of `*table` for its label, and returns that item. */
static struct change *add_row(struct comparison *comparison, struct change **table, const struct row *row,
                              enum side side)
{
    const char *label = row->name.label;
    const struct moved_label *moved = side == BEFORE ? FIND_BY_KEY(comparison->moved_labels, label) : NULL;
    struct name name = {
        .space = row->name.space, .label = moved ? moved->new_label : label, .library = row->name.library};
    struct change *change = GET_BY_NAME(&comparison->arena, *table, name);
    add_amount(&change->amounts[side], row->live);
    if (is_leak(&row->name))
        add_reachability(&change->reachability[side], &row->reachability);
    return change;
}

/* Returns "f < g < main" for the callers of the site of `name`. Omits lines and offsets, which differ between builds.
 */
static const char *format_caller_key(struct arena *arena, const struct call_stack *stack, const struct name *name)
{
    char *key = copy_string("");
    size_t site_index = find_site_frame(stack, name), frame_count = 0;
    for (size_t i = site_index < stack->length ? site_index : 0; i < stack->length; i++) {
        const struct stack_frame *frame = stack->frames[i];
        if (frame->is_internal || (i == site_index && frame->function == name->label) ||
            frame_count++ >= MAX_COMPARED_FRAMES)
            continue;
        char *prefix = key;
        key = format_string("%s%s%s", prefix, prefix[0] ? " < " : "",
                            frame->function == frame->site ? frame->module : frame->function);
        free(prefix);
    }
    const char *interned_key = intern_string(arena, key);
    free(key);
    return interned_key;
}

static void add_holder(struct comparison *comparison, struct change *peak, const struct row *row, enum side side)
{
    struct change *holder = add_row(comparison, &peak->parts, row, side);
    if (holder->amounts[side].bytes == row->live.bytes)
        holder->site = row->name.site;
    FOR_EACH (const struct caller, caller, row->callers[MEASURE_LIVE].stacks) {
        struct name name = {.label = format_caller_key(&comparison->arena, caller->stack, &row->name)};
        struct change *change = GET_BY_NAME(&comparison->arena, holder->parts, name);
        if (change->amounts[side].count == 0)
            change->caller = caller;
        add_amount(&change->amounts[side], caller->amount);
    }
}

static bool is_size_unchanged(const void *change, const void *)
{
    return get_byte_change(change) == 0 && !((const struct change *)change)->parts;
}

/* Sorts `*table` and its parts by the magnitude of the change, and removes the items in which nothing changed. */
static void prune_changes(struct arena *arena, struct change **table)
{
    FOR_EACH (struct change, change, *table)
        prune_changes(arena, &change->parts);
    remove_items(arena, table, is_size_unchanged, NULL);
    sort_by_weight(table, get_change_magnitude);
}

static void compare_reports(struct comparison *comparison)
{
    const struct report *reports = comparison->reports;
    bool has_holders = reports[BEFORE].has_recording && reports[AFTER].has_recording;
    comparison->are_orphans_judged = are_orphans_judged(&reports[BEFORE]) && are_orphans_judged(&reports[AFTER]);
    find_moved_labels(comparison);
    for (enum side side = BEFORE; side <= AFTER; side++) {
        if (reports[BEFORE].resident.peak_bytes > 0 && reports[AFTER].resident.peak_bytes > 0)
            comparison->resident.amounts[side].bytes = reports[side].resident.peak_bytes;
        FOR_EACH (const struct row, row, reports[side].rows)
            add_row(comparison, &comparison->labels, row, side);
        FOR_EACH (const struct peak, peak, reports[side].peaks) {
            struct change *change = GET_BY_NAME(&comparison->arena, comparison->peaks, peak->name);
            change->amounts[side].bytes = peak->bytes;
            FOR_EACH (const struct row, holder, has_holders ? peak->holders : NULL)
                add_holder(comparison, change, holder, side);
        }
    }
    sort_by_weight(&comparison->labels, get_change_magnitude);
    prune_changes(&comparison->arena, &comparison->peaks);
}

static bool load_side(struct report *report, char *path)
{
    if (!load_report(report, &path, 1, NULL, NULL))
        return false;
    if (report->has_truncated_dump || (report->has_recording && !report->is_complete))
        print_error("%s: %s", path, report->has_truncated_dump ? "the dump was cut short" : "the run did not finish");
    if (report->unlisted_bytes != 0)
        print_error("%s: its blocks differ from the totals of its spaces by %s", path,
                    format_size(fabs((double)report->unlisted_bytes)).text);
    return true;
}

/* ---- Output ---- */

static json_t *add_byte_change(json_t *object, const struct change *change)
{
    return add_json_keys(object, "{s:I, s:I, s:I}", "bytes", (json_int_t)get_byte_change(change), "bytes_before",
                         clamp_json_int(change->amounts[BEFORE].bytes), "bytes_after",
                         clamp_json_int(change->amounts[AFTER].bytes));
}

static json_t *encode_label_change(const struct comparison *comparison, const struct change *change)
{
    const struct reachability *reachability = change->reachability;
    json_t *object = encode_name(&change->name);
    json_object_del(object, "site");
    // clang-format off
    return add_json_keys(add_byte_change(object, change), "{s:I, s:o*, s:o*, s:o*}",
        "count", (json_int_t)get_count_change(change),
        "orphaned_bytes_before", encode_optional_int(comparison->are_orphans_judged, reachability[BEFORE].orphaned.bytes),
        "orphaned_bytes_after", encode_optional_int(comparison->are_orphans_judged, reachability[AFTER].orphaned.bytes),
        "held_by", encode_retention_path(reachability[AFTER].held_by));
    // clang-format on
}

static json_t *encode_peak_change(const struct change *peak)
{
    json_t *holders = json_array();
    FOR_EACH (const struct change, holder, peak->parts) {
        json_t *callers = json_array(), *object = add_byte_change(encode_name(&holder->name), holder);
        FOR_EACH (const struct change, change, holder->parts)
            json_array_append_new(callers,
                                  add_byte_change(json_pack("{s:o, s:b}", "stack", encode_stack(change->caller->stack),
                                                            "exact", !change->caller->is_estimate),
                                                  change));
        json_array_append_new(holders, add_json_keys(object, "{s:s?, s:o}", "site", holder->site, "callers", callers));
    }
    return add_json_keys(add_byte_change(json_pack("{s:s}", "space", peak->name.space), peak), "{s:o}", "holders",
                         holders);
}

static json_t *encode_comparison(const struct comparison *comparison)
{
    json_t *labels = json_array(), *peaks = json_array();
    FOR_EACH (const struct change, change, comparison->labels)
        if (has_changed(comparison, change))
            json_array_append_new(labels, encode_label_change(comparison, change));
    FOR_EACH (const struct change, change, comparison->peaks)
        json_array_append_new(peaks, encode_peak_change(change));
    const struct change *resident = &comparison->resident;
    return json_pack("{s:o, s:o, s:o*}", "live", labels, "peak", peaks, "resident",
                     get_byte_change(resident) != 0 ? add_byte_change(json_object(), resident) : NULL);
}

static void print_byte_change(const struct change *change)
{
    int64_t bytes = get_byte_change(change);
    fputs("  ", stdout);
    print_styled(stdout, bytes > 0 ? STYLE_ERROR : STYLE_SUCCESS, "%+14" PRId64 " bytes", bytes);
    printf("  %10s -> %-10s ", format_size((double)change->amounts[BEFORE].bytes).text,
           format_size((double)change->amounts[AFTER].bytes).text);
}

static void print_label_change(const struct comparison *comparison, const struct change *change)
{
    const struct reachability *after = &change->reachability[AFTER];
    print_byte_change(change);
    printf("%+8" PRId64 " blocks  ", get_count_change(change));
    print_name(stdout, &change->name);
    if (comparison->are_orphans_judged && get_orphan_change(change) != 0)
        printf(", %+" PRId64 " bytes orphaned", get_orphan_change(change));
    else if (!comparison->are_orphans_judged && after->orphaned.count > 0)
        printf(", %" PRIu64 " bytes now orphaned", after->orphaned.bytes);
    print_held_by(stdout, after->held_by);
    putchar('\n');
}

static void print_part_prefix(const struct change *change, int indent)
{
    print_byte_change(change);
    double bytes = (double)get_byte_change(change);
    char size[sizeof(struct short_string) + 1];
    snprintf(size, sizeof size, "%s%s", bytes > 0 ? "+" : "", format_size(bytes).text);
    printf("%15s  %*s", size, indent, "");
}

static void print_holder_change(const struct change *holder)
{
    struct name name = holder->name;
    name.site = holder->site;
    print_part_prefix(holder, 2);
    print_name(stdout, &name);
    putchar('\n');
    size_t line_count = 0;
    for (auto change = holder->parts; change && line_count++ < MAX_PRINTED_CALLERS; change = change->hh.next) {
        if (!change->name.label[0])
            continue;
        print_part_prefix(change, 4);
        fputs("from ", stdout);
        print_escaped(stdout, change->name.label, "");
        puts(change->caller->is_estimate ? ", estimated" : "");
    }
}

static void print_peak_change(const struct change *peak, const char *description)
{
    print_part_prefix(peak, 0);
    fputs("peak of ", stdout);
    print_escaped(stdout, description, "");
    putchar('\n');
    size_t holder_count = 0;
    FOR_EACH (const struct change, holder, peak->parts)
        if (holder_count++ < MAX_PRINTED_HOLDERS)
            print_holder_change(holder);
    if (holder_count > MAX_PRINTED_HOLDERS)
        printf("%69sand %zu more; --json lists all\n", "", holder_count - MAX_PRINTED_HOLDERS);
}

static void print_comparison(const struct comparison *comparison)
{
    struct change total = {};
    bool has_label_change = false;
    FOR_EACH (const struct change, change, comparison->labels) {
        add_amount(&total.amounts[BEFORE], change->amounts[BEFORE]);
        add_amount(&total.amounts[AFTER], change->amounts[AFTER]);
        if (has_changed(comparison, change)) {
            print_label_change(comparison, change);
            has_label_change = true;
        }
    }
    if (has_label_change) {
        print_byte_change(&total);
        printf("%+8" PRId64 " blocks  in all\n", get_count_change(&total));
    }
    FOR_EACH (const struct change, peak, comparison->peaks)
        print_peak_change(peak, peak->name.space);
    if (get_byte_change(&comparison->resident) != 0)
        print_peak_change(&comparison->resident, "resident memory");
    if (!has_label_change)
        puts("No change in what is live.");
}

/* ---- The gate ---- */

/* The limits of --fail-on-increase. One that was not given is infinite. */
struct increase_limits {
    double bytes, percent;
};

static void parse_increase_option(struct increase_limits *limits, const char *command)
{
    char *suffix;
    double percent = strtod(optarg, &suffix);
    size_t bytes;
    if (suffix != optarg && strcmp(suffix, "%") == 0 && percent >= 0 && isfinite(percent))
        limits->percent = percent;
    else if (parse_size(make_slice(optarg), &bytes))
        limits->bytes = (double)bytes;
    else
        exit_with_usage_error(command, "--fail-on-increase takes a size or a percentage, not \"%.200s\"", optarg);
}

/* Prints an error and returns true if `peak` rose by more than either of `limits`. */
static bool check_increase(const struct change *peak, const char *description, struct increase_limits limits)
{
    double increase = (double)get_byte_change(peak), baseline = (double)peak->amounts[BEFORE].bytes;
    bool is_exceeded =
        increase > limits.bytes || (isfinite(limits.percent) && increase * 100 > baseline * limits.percent);
    if (is_exceeded)
        print_error("the peak of %s rose by %s from %s: over --fail-on-increase", description,
                    format_size(increase).text, format_size(baseline).text);
    return is_exceeded;
}

/* A run that failed may have ended before it reached its peak. */
static bool has_failed_process(const struct report *report)
{
    for (size_t i = 0; i < report->process_count; i++)
        if (report->processes[i].termination.exit_status || report->processes[i].termination.signal_number)
            return true;
    return false;
}

static int evaluate_increase_gate(const struct comparison *comparison, struct increase_limits limits)
{
    const struct report *reports = comparison->reports;
    bool has_finding = check_increase(&comparison->resident, "resident memory", limits);
    FOR_EACH (const struct change, peak, comparison->peaks)
        has_finding |= check_increase(peak, peak->name.space, limits);
    if (has_finding)
        return EXIT_FINDING;
    for (enum side side = BEFORE; side <= AFTER; side++)
        if (check_coverage(&(struct gates){.requires_complete = reports[side].has_recording}, &reports[side]) != 0)
            return EXIT_ERROR;
    if (reports[BEFORE].job_size != reports[AFTER].job_size &&
        max_u64(reports[BEFORE].job_size, reports[AFTER].job_size) > 1)
        return print_error("no verdict: the runs have different numbers of ranks");
    if (has_failed_process(&reports[BEFORE]) || has_failed_process(&reports[AFTER]))
        return print_error("no verdict: the program failed in the %s run",
                           has_failed_process(&reports[BEFORE]) ? "first" : "second");
    if ((reports[BEFORE].resident.peak_bytes > 0) != (reports[AFTER].resident.peak_bytes > 0))
        return print_error("no verdict: only one side gives the resident size");
    return 0;
}

int execute_diff_command(int argc, char **argv)
{
    static const struct option options[] = {{"json", no_argument, NULL, 'j'},
                                            {"fail-on-increase", required_argument, NULL, 'i'},
                                            OPTION_WRAPPER,
                                            OPTION_HELP,
                                            {}};
    bool is_json = false;
    struct increase_limits limits = {INFINITY, INFINITY};
    for (int option; (option = get_next_option(argc, argv, ":h", options, help)) != -1;) {
        is_json |= option == 'j';
        if (option == 'i')
            parse_increase_option(&limits, argv[0]);
    }
    if (argc - optind != 2)
        exit_with_usage_error(argv[0], "diff needs two files");

    struct comparison comparison = {};
    int status = EXIT_ERROR;
    if (load_side(&comparison.reports[BEFORE], argv[optind]) &&
        load_side(&comparison.reports[AFTER], argv[optind + 1])) {
        compare_reports(&comparison);
        if (is_json)
            print_json(stdout, encode_comparison(&comparison));
        else
            print_comparison(&comparison);
        fflush(stdout);
        status = isfinite(fmin(limits.bytes, limits.percent)) ? evaluate_increase_gate(&comparison, limits) : 0;
    }
    free_report(&comparison.reports[BEFORE]);
    free_report(&comparison.reports[AFTER]);
    free_arena(&comparison.arena);
    return status;
}
