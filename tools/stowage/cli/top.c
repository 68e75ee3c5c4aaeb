/* `stowage top`: a periodically refreshed view of the recordings of a running job. */
#include <inttypes.h>
#include <math.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "cli/cli.h"

/* The number of terminal lines reserved for the heading and the growth sections. */
constexpr size_t RESERVED_LINE_COUNT = 22;
constexpr size_t MAX_GROWTH_ROWS = 3;

static const char help[] = "Usage: stowage top [OPTION]... FILE...\n"
                           "\n"
                           "A live view of a running job's recordings. It ends when the job exits, or on Ctrl-C.\n"
                           "If the output is not a terminal, it prints one view, unless --count is given.\n"
                           "\n"
                           "  --interval SECONDS  between views (1), or longer if the files take long to read\n"
                           "  --count N           stop after N views\n"
                           "  --wrapper NAME      " WRAPPER_HELP "  --once              the same as --count 1\n"
                           "\n"
                           "Example:\n"
                           "  stowage top run.*.jsonl\n";

static double get_cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

static size_t get_max_table_rows(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0)
        return 20;
    return max_u64(size.ws_row, RESERVED_LINE_COUNT + 3) - RESERVED_LINE_COUNT;
}

static void print_totals(const struct report *report)
{
    double live_bytes = 0, peak_bytes = 0;
    for (size_t i = 0; i < report->process_count; i++) {
        live_bytes += (double)report->processes[i].live_bytes;
        peak_bytes = fmax(peak_bytes, (double)report->processes[i].peak_bytes);
    }
    printf("%s live; highest peak %s, highest resident size %s\n", format_size(live_bytes).text,
           format_size(peak_bytes).text, format_size((double)report->resident.peak_bytes).text);
}

/* `previous` is empty for the first view. */
static void print_view(const struct report *report, const struct report *previous)
{
    print_heading(stdout, report);
    print_totals(report);
    print_growth(stdout, report, MAX_GROWTH_ROWS);
    putchar('\n');
    print_styled(stdout, STYLE_BOLD, "%12s %11s %10s  %s", "live", "change", "blocks", "label");
    putchar('\n');
    size_t remaining_rows = get_max_table_rows();
    FOR_EACH (const struct row, row, report->rows) {
        if (row->live.count == 0)
            continue;
        if (remaining_rows-- == 0)
            break;
        const struct row *previous_row = FIND_BY_NAME(previous->rows, row->name);
        double change = (double)row->live.bytes - (previous_row ? (double)previous_row->live.bytes : 0);
        printf("%12s %11s %10" PRIu64 "  ", format_size((double)row->live.bytes).text,
               previous->process_count && change != 0 ? format_size(change).text : "", row->live.count);
        print_name(stdout, &row->name);
        putchar('\n');
    }
}

static bool has_running_process(const struct report *report)
{
    for (size_t i = 0; i < report->process_count; i++)
        if (!report->processes[i].has_ended && !report->processes[i].termination.is_recorded &&
            !report->processes[i].is_dump)
            return true;
    return false;
}

static void sleep_seconds(double seconds)
{
    nanosleep(&(struct timespec){(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)}, NULL);
}

/* Each view reads the files from the start, because the recorder may have replaced them with thinned versions. */
static int show_views(char **paths, size_t path_count, double interval_seconds, double max_views)
{
    struct report previous = {};
    bool is_fullscreen = isatty(STDOUT_FILENO) && max_views > 1, is_loaded = true, is_last = false;
    for (uint64_t view = 1; !is_last; view++) {
        struct report report = {};
        double start_seconds = get_cpu_seconds();
        is_loaded = load_report(&report, paths, path_count, NULL, NULL);
        if (is_loaded) {
            /* Clear the screen, and disable line wrapping while the view is drawn. */
            fputs(is_fullscreen ? "\033[H\033[J\033[?7l" : (view > 1 ? "\n" : ""), stdout);
            print_view(&report, &previous);
            fputs(is_fullscreen ? "\033[?7h" : "", stdout);
        }
        is_last = fflush(stdout) != 0 || !is_loaded || (double)view >= max_views || !has_running_process(&report);
        free_report(&previous);
        previous = report;
        /* Reading uses at most a quarter of one core. */
        if (!is_last)
            sleep_seconds(fmax(interval_seconds, 3 * (get_cpu_seconds() - start_seconds)));
    }
    free_report(&previous);
    return is_loaded ? 0 : EXIT_ERROR;
}

int execute_top_command(int argc, char **argv)
{
    static const struct option options[] = {{"interval", required_argument, NULL, 'i'},
                                            {"count", required_argument, NULL, 'n'},
                                            {"once", no_argument, NULL, '1'},
                                            OPTION_WRAPPER,
                                            OPTION_HELP,
                                            {}};
    double interval_seconds = 1, max_views = isatty(STDOUT_FILENO) ? INFINITY : 1;
    for (int option; (option = get_next_option(argc, argv, ":h", options, help)) != -1;) {
        if (option == 'i')
            interval_seconds = parse_number_option(argv[0], "--interval", 0.01, 86400);
        else
            max_views = option == '1' ? 1 : parse_number_option(argv[0], "--count", 1, 1e9);
    }
    if (optind == argc)
        exit_with_usage_error(argv[0], "top needs a file");
    return show_views(argv + optind, (size_t)(argc - optind), interval_seconds, max_views);
}
