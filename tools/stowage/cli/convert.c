/* The subcommands that convert files to one output format: `report`, `html` and `export`. */
#include <errno.h>
#include <unistd.h>

#include "cli/cli.h"
#include "html/html.h"

constexpr size_t DEFAULT_MAX_ROWS = 20;

/* ---- stowage report ---- */

static const char report_help[] =
    "Usage: stowage report [OPTION]... FILE|DIRECTORY...\n"
    "\n"
    "Growth, leaks, peak holders and churn, merged over recordings or dumps.\n"
    "\n"
    "  --json               print one JSON object\n"
    "  --all                list everything, not just the largest\n"
    "  --wrapper NAME       " WRAPPER_HELP
    "  --fail-on-leak       exit 1 if the program has blocks live at the end of the files\n"
    "  --fail-on-orphan     exit 1 if no pointer leads to one of them; 2 if that was not judged\n"
    "  --fail-on-growth     exit 1 if the program's memory is growing\n"
    "  --min-growth SIZE    leave out what has gained less\n"
    "  --fail-on-peak SIZE  exit 1 if a rank's resident peak is larger; SPACE=SIZE for a space's\n"
    "  --require-complete   exit 2 unless every rank of the job is there and reached its exit\n"
    "\n"
    "Examples:\n"
    "  stowage report run.jsonl\n"
    "  stowage report --require-complete --fail-on-growth run.*.jsonl\n"
    "  stowage report --json run.jsonl | jq '.growing[].site'\n";

int execute_report_command(int argc, char **argv)
{
    static const struct option options[] = {{"json", no_argument, NULL, 'j'},
                                            {"all", no_argument, NULL, 'a'},
                                            {"require-complete", no_argument, NULL, GATE_COMPLETE},
                                            GATE_OPTIONS,
                                            OPTION_WRAPPER,
                                            OPTION_HELP,
                                            {}};
    bool is_json = false, show_all = false;
    struct gates gates = {};
    for (int option; (option = get_next_option(argc, argv, ":h", options, report_help)) != -1;) {
        is_json |= option == 'j';
        show_all |= option == 'a';
        parse_gate_option(&gates, argv[0], option);
    }
    if (optind == argc)
        exit_with_usage_error(argv[0], "report needs a file");

    struct report report = {.min_growth = gates.min_growth};
    int status = EXIT_ERROR;
    if (load_report(&report, argv + optind, (size_t)(argc - optind), NULL, NULL)) {
        if (is_json)
            print_json(stdout, encode_report(&report, NULL));
        else
            print_report(stdout, &report, show_all ? ALL_ROWS : DEFAULT_MAX_ROWS);
        status = evaluate_gates(&gates, &report);
    }
    free_report(&report);
    free_gates(&gates);
    return status;
}

/* ---- stowage html ---- */

static const char html_help[] =
    "Usage: stowage html FILE... -o OUT\n"
    "\n"
    "Writes one page that works offline: the report's verdicts, memory over steps or time, what\n"
    "grows and when it will be full, a flame graph of callers, and the ranks side by side.\n"
    "\n"
    "  --wrapper NAME    " WRAPPER_HELP "  -o, --output OUT  the page, or - for standard output\n"
    "\n"
    "Example:\n"
    "  stowage html run.*.jsonl -o run.html\n";

static int write_page(const char *path, const json_t *data)
{
    if (strcmp(path, "-") == 0) {
        print_page(stdout, data);
        return 0;
    }
    FILE *out = fopen(path, "we");
    if (out)
        print_page(out, data);
    bool is_written = out && !ferror(out);
    if ((out && fclose(out) != 0) || !is_written)
        return print_error("cannot write %s: %s", path, strerror(errno));
    return 0;
}

int execute_html_command(int argc, char **argv)
{
    static const struct option options[] = {{"output", required_argument, NULL, 'o'}, OPTION_WRAPPER, OPTION_HELP, {}};
    const char *output_path = NULL;
    while (get_next_option(argc, argv, ":ho:", options, html_help) != -1)
        output_path = optarg;
    if (!output_path || optind == argc)
        exit_with_usage_error(argv[0], "html needs a file to read, and -o with the page to write");
    /* Otherwise the typo "-o run.*.jsonl" would overwrite a recording. */
    if (is_profile_file(output_path))
        return print_error("%s is a dump or recording: name another file after -o", output_path);

    json_t *data = build_page_data(argv + optind, (size_t)(argc - optind));
    int status = data ? write_page(output_path, data) : EXIT_ERROR;
    json_decref(data);
    return status;
}

/* ---- stowage export ---- */

static const char export_help[] =
    "Usage: stowage export --format FORMAT [--weight WEIGHT] FILE|DIRECTORY...\n"
    "\n"
    "Prints the recordings or dumps of a job for another viewer.\n"
    "\n"
    "  --format perfetto  a counter for each label and site, for ui.perfetto.dev\n"
    "  --format massif    snapshots, for ms_print and massif-visualizer\n"
    "  --format folded    stacks of space, callers, label and site, for flame graphs\n"
    "  --format pprof     live, allocated, peak and orphaned bytes by stack, for pprof\n"
    "  --wrapper NAME     " WRAPPER_HELP
    "  --weight WEIGHT    for folded: the bytes live at the end (live, the default),\n"
    "                     held at the peak (peak) or allocated in all (allocated)\n"
    "\n"
    "Examples:\n"
    "  stowage export --format massif run.jsonl > massif.out && ms_print massif.out\n"
    "  stowage export --format pprof run.*.jsonl > heap.pb.gz && pprof -top heap.pb.gz\n"
    "  stowage export --format folded --weight peak run.jsonl | flamegraph.pl > peak.svg\n";

struct export_request {
    const struct export_format *format;
    struct exporter exporter;
    const struct inputs *inputs;
    int status;
};

static const struct export_format *parse_format_option(const char *command)
{
    static const struct export_format *const formats[] = {&perfetto_format, &massif_format, &folded_format,
                                                          &pprof_format};
    for (size_t i = 0; i < sizeof formats / sizeof(struct export_format *); i++)
        if (strcasecmp(optarg, formats[i]->name) == 0)
            return formats[i];
    exit_with_usage_error(command, "unknown format \"%.200s\": try perfetto, massif, folded or pprof", optarg);
}

static enum export_weight parse_weight_option(const char *command)
{
    static const char *const names[] = {
        [WEIGHT_LIVE] = "live", [WEIGHT_PEAK] = "peak", [WEIGHT_ALLOCATED] = "allocated"};
    for (enum export_weight weight = WEIGHT_LIVE; weight <= WEIGHT_ALLOCATED; weight++)
        if (strcasecmp(optarg, names[weight]) == 0)
            return weight;
    exit_with_usage_error(command, "unknown weight \"%.200s\": try live, peak or allocated", optarg);
}

static void export_profile(const struct profile *profile, void *context)
{
    struct export_request *request = context;
    const char *path = request->inputs->items[request->exporter.profile_count].path;
    if (request->exporter.weight != WEIGHT_LIVE && profile->is_dump)
        request->status = print_error("%s: a dump has only live blocks, so --weight needs a recording", path);
    else
        request->format->add_profile(&request->exporter, profile);
    request->exporter.profile_count++;
}

int execute_export_command(int argc, char **argv)
{
    static const struct option options[] = {{"format", required_argument, NULL, 'f'},
                                            {"weight", required_argument, NULL, 'w'},
                                            OPTION_WRAPPER,
                                            OPTION_HELP,
                                            {}};
    struct inputs inputs;
    struct export_request request = {.exporter.out = stdout, .inputs = &inputs};
    for (int option; (option = get_next_option(argc, argv, ":h", options, export_help)) != -1;) {
        if (option == 'f')
            request.format = parse_format_option(argv[0]);
        else
            request.exporter.weight = parse_weight_option(argv[0]);
    }
    if (!request.format || optind == argc)
        exit_with_usage_error(argv[0], "export needs --format and a file");
    if (request.exporter.weight != WEIGHT_LIVE && request.format != &folded_format)
        exit_with_usage_error(argv[0], "--weight is for --format folded");
    if (request.format == &pprof_format && isatty(STDOUT_FILENO))
        exit_with_usage_error(argv[0], "the pprof format is binary: redirect it to a file");

    bool is_loaded = find_inputs(&inputs, argv + optind, (size_t)(argc - optind));
    request.exporter.start_ms = inputs.start_ms;
    request.exporter.input_count = inputs.count;
    is_loaded = is_loaded && for_each_profile(&inputs, true, export_profile, &request);
    if (is_loaded && request.format->finish)
        request.format->finish(&request.exporter);
    free_arena(&request.exporter.arena);
    free_arena(&inputs.arena);
    return is_loaded ? request.status : EXIT_ERROR;
}
