/* The options that subcommands share: their parsing, and the evaluation of the gates. */
#include <inttypes.h>
#include <stdarg.h>

#include "cli/cli.h"
#include "format/format.h"

#define WHITESPACE " \t\r\n"

void exit_with_usage_error(const char *command, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    exit(print_error("%s; see 'stowage %s%s--help'", message, command, command[0] ? " " : ""));
}

int get_next_option(int argc, char **argv, const char *short_options, const struct option *options, const char *help)
{
    int option;
    while ((option = getopt_long(argc, argv, short_options, options, NULL)) == WRAPPER_OPTION_ID)
        add_wrapper_pattern(parse_function_option(argv[0], "--wrapper"));
    if (option == 'h') {
        fputs(help, stdout);
        exit(EXIT_SUCCESS);
    }
    if (option == ':')
        exit_with_usage_error(argv[0], "%.200s needs a value", argv[optind - 1]);
    if (option == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
        exit_with_usage_error(argv[0], "unknown option -%c", optopt);
    if (option == '?')
        exit_with_usage_error(argv[0], "unknown option %.200s", argv[optind - 1]);
    return option;
}

char *parse_function_option(const char *command, const char *option)
{
    char *name = optarg + strspn(optarg, WHITESPACE);
    size_t length = strlen(name);
    while (length > 0 && strchr(WHITESPACE, name[length - 1]))
        length--;
    if (length >= 2 && strncmp(name + length - 2, "()", 2) == 0)
        length -= 2;
    name[length] = '\0';
    /* A comma is valid only in template arguments. */
    if (length == 0 || strpbrk(name, "\r\n") || (strchr(name, ',') && !strchr(name, '<')))
        exit_with_usage_error(command, "%s takes the name of one function", option);
    return name;
}

double parse_number_option(const char *command, const char *option, double min, double max)
{
    char *end;
    double number = strtod(optarg, &end);
    if (end == optarg || end[strspn(end, WHITESPACE)] || !(number >= min && number <= max))
        exit_with_usage_error(command, "%s takes a number from %g to %.0f, not \"%.200s\"", option, min, max, optarg);
    return number;
}

/* ---- Gates ---- */

struct peak_limit {
    struct string_slice space; /* Empty for the resident size. */
    size_t bytes;
};

static size_t parse_size_option(struct string_slice value, const char *command, const char *option)
{
    size_t bytes;
    if (!parse_size(value, &bytes))
        exit_with_usage_error(command, "%s takes a size such as 512MiB, not \"%.200s\"", option, optarg);
    return bytes;
}

/* `optarg` has the syntax of STOWAGE_LIMIT, except that an item may be a size without a space. */
static void parse_peak_limits(struct gates *gates, const char *command)
{
    struct string_slice list = make_slice(optarg), item = list, size;
    pop_list_item(&list, &item);
    do {
        struct peak_limit limit;
        if (!split_slice(item, '=', &limit.space, &size)) {
            size = item;
            limit.space.length = 0;
        }
        limit.bytes = parse_size_option(size, command, "--fail-on-peak");
        APPEND(gates->peak_limits, gates->peak_limit_count, limit);
    } while (pop_list_item(&list, &item));
}

void parse_gate_option(struct gates *gates, const char *command, int option)
{
    gates->fails_on_leak |= option == GATE_LEAK;
    gates->fails_on_orphan |= option == GATE_ORPHAN;
    gates->fails_on_growth |= option == GATE_GROWTH;
    gates->requires_complete |= option == GATE_COMPLETE;
    if (option == GATE_MIN_GROWTH)
        gates->min_growth = parse_size_option(make_slice(optarg), command, "--min-growth");
    if (option == GATE_PEAK)
        parse_peak_limits(gates, command);
}

bool has_gates(const struct gates *gates)
{
    return gates->fails_on_leak || gates->fails_on_orphan || gates->fails_on_growth || gates->requires_complete ||
           gates->peak_limit_count > 0;
}

int check_coverage(const struct gates *gates, const struct report *report)
{
    if (report->stop_cause)
        return print_error("no verdict: a recording stops early: %s", report->stop_cause);
    if (report->has_truncated_dump)
        return print_error("no verdict: a dump was cut short");
    if (gates->fails_on_orphan && report->search.failure)
        return print_error("no verdict: orphans were not judged on %s: %s",
                           format_process(report, report->search.failed_process).text, report->search.failure);
    if (gates->requires_complete && report->missing_rank_count > 0)
        return print_error("no verdict: the files lack %zu of the job's %" PRIu64 " ranks, such as rank %" PRIu64,
                           report->missing_rank_count, report->job_size, report->missing_ranks[0]);
    for (size_t i = 0; gates->requires_complete && i < report->process_count; i++)
        if (report->processes[i].is_dump || !report->processes[i].has_ended)
            return print_error("no verdict: %s was not recorded up to its exit",
                               format_process(report, report->processes[i].id).text);
    return 0;
}

static int check_peak(const struct report *report, const char *description, struct process_bytes peak, uint64_t limit)
{
    if (peak.bytes <= limit)
        return 0;
    print_error("the peak of %s is %s on %s: %s over --fail-on-peak", description, format_size((double)peak.bytes).text,
                format_process(report, peak.process).text, format_size((double)(peak.bytes - limit)).text);
    return EXIT_FINDING;
}

/* As in STOWAGE_LIMIT, the `pattern` "cuda" matches "cuda:0", "cuda:1" and so on. */
static bool is_matching_space(struct string_slice pattern, const char *space)
{
    size_t length = pattern.length;
    return is_slice_equal(pattern, space) ||
           (strlen(space) > length && space[length] == ':' && !strchr(space + length, '/') &&
            strncasecmp(pattern.start, space, length) == 0);
}

static int merge_statuses(int first, int second)
{
    return first > second ? first : second;
}

static int check_peak_limit(const struct peak_limit *limit, const struct report *report)
{
    if (limit->space.length == 0 && report->resident.peak_bytes == 0)
        return print_error("no verdict: the files do not give the resident size");
    if (limit->space.length == 0)
        return check_peak(report, "resident memory",
                          (struct process_bytes){report->resident.peak_bytes, report->resident_process}, limit->bytes);
    int status = 0;
    bool is_known_space = is_slice_equal(limit->space, "host"); /* It exists even if it never had a block. */
    FOR_EACH (const struct peak, peak, report->peaks) {
        if (!is_matching_space(limit->space, peak->name.space))
            continue;
        is_known_space = true;
        struct process_bytes value = {peak->bytes, peak->process};
        status = merge_statuses(status, check_peak(report, peak->name.space, value, limit->bytes));
    }
    if (!is_known_space)
        return print_error("no verdict: the files have no blocks in a space \"%.*s\"",
                           (int)min_u64(limit->space.length, 200), limit->space.start);
    return status;
}

static bool has_program_growth(const struct report *report)
{
    FOR_EACH (const struct growing_series, series, report->trends[TREND_GROWING])
        if (!series->name.library)
            return true;
    return report->has_device_growth;
}

static bool has_finding(const struct gates *gates, const struct report *report)
{
    return (gates->fails_on_leak && report->sections[SECTION_LEAKED].total.count > 0) ||
           (gates->fails_on_orphan && report->sections[SECTION_ORPHANED].total.count > 0) ||
           (gates->fails_on_growth && has_program_growth(report));
}

int evaluate_gates(const struct gates *gates, const struct report *report)
{
    if (!has_gates(gates))
        return 0;
    int status = check_coverage(gates, report);
    for (size_t i = 0; status != EXIT_ERROR && i < gates->peak_limit_count; i++)
        status = merge_statuses(status, check_peak_limit(&gates->peak_limits[i], report));
    return merge_statuses(status, has_finding(gates, report) ? EXIT_FINDING : 0);
}

void free_gates(struct gates *gates)
{
    free(gates->peak_limits);
}
