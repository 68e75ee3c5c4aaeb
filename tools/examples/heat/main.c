/* The command line of stowage-heat. */
#include "heat.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

constexpr int MAX_MESH_SIZE = 32768;
constexpr int MAX_STEPS = 100000000;

static const char help[] = "Usage: stowage-heat [OPTION]... SPACE\n"
                           "Solves heat conduction with mesh refinement, and checks the analytic solution.\n"
                           "SPACE is the memory space, such as host, omp, cuda or cuda-managed:1.\n"
                           "\n"
                           "  --size N       cells along an edge of the first mesh (32)\n"
                           "  --levels N     meshes, each twice as fine as the previous (3)\n"
                           "  --steps N      time steps on each mesh (100)\n"
                           "  --dump         list the live blocks during the first refinement\n"
                           "  --help         show this text\n"
                           "\n"
                           "Bugs to inject, for Stowage to find:\n"
                           "  --leak         leak the coarse mesh at each refinement\n"
                           "  --grow[=STEP]  leak 32 bytes in every step from STEP on (a third of the steps)\n"
                           "  --overrun      write past the end of a block, through a raw pointer\n"
                           "  --bad-index    write past the end of a row, through a view\n"
                           "\n"
                           "Exits with 0 if the solution matches, 1 if not, and 2 for bad usage.\n";

static const struct option flags[] = {
    {"size", required_argument, NULL, 'n'},  {"levels", required_argument, NULL, 'l'},
    {"steps", required_argument, NULL, 's'}, {"dump", no_argument, NULL, 'd'},
    {"help", no_argument, NULL, 'h'},        {"leak", no_argument, NULL, 'k'},
    {"grow", optional_argument, NULL, 'g'},  {"overrun", no_argument, NULL, 'o'},
    {"bad-index", no_argument, NULL, 'b'},   {NULL, 0, NULL, 0},
};

[[noreturn]] static void exit_with_usage_error(const char *reason)
{
    if (reason) {
        (void)fprintf(stderr, "stowage-heat: %s\n", reason);
    }
    (void)fputs("Try 'stowage-heat --help'.\n", stderr);
    exit(2);
}

static int parse_integer(const char *flag, const char *text, int min_value, int max_value)
{
    char *end = NULL;
    const long value = strtol(text, &end, 10);

    if (end == text || *end || value < min_value || value > max_value) {
        (void)fprintf(stderr, "stowage-heat: %s needs an integer from %d to %d\n", flag, min_value, max_value);
        exit_with_usage_error(NULL);
    }
    return (int)value;
}

/* Rejects options that are valid alone but not in combination. */
static void validate_options(const struct options *options)
{
    if (options->size << (options->levels - 1) > MAX_MESH_SIZE) {
        exit_with_usage_error("--size and --levels give a mesh more than 32768 cells across");
    }
    if (options->grow_from >= options->levels * options->steps) {
        exit_with_usage_error("--grow names a step that the run never reaches");
    }
#ifdef HEAT_PLAIN_MALLOC
    if (options->overrun || options->bad_index || options->dump) {
        exit_with_usage_error("--overrun, --bad-index and --dump need Stowage, and this build uses malloc");
    }
#endif
}

/* Exits after --help, or with status 2 after a usage error. */
static struct options parse_options(int argc, char **argv)
{
    struct options options = {.size = 32, .levels = 3, .steps = 100, .grow_from = -1};
    bool grow = false;

    for (int flag = 0; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'n':
            options.size = parse_integer("--size", optarg, 8, MAX_MESH_SIZE / 2);
            break;
        case 'l':
            options.levels = parse_integer("--levels", optarg, 2, 13);
            break;
        case 's':
            options.steps = parse_integer("--steps", optarg, 1, MAX_STEPS);
            break;
        case 'd':
            options.dump = true;
            break;
        case 'k':
            options.leak = true;
            break;
        case 'g':
            grow = true;
            options.grow_from = optarg ? parse_integer("--grow", optarg, 0, MAX_STEPS) : -1;
            break;
        case 'o':
            options.overrun = true;
            break;
        case 'b':
            options.bad_index = true;
            break;
        case 'h':
            (void)fputs(help, stdout);
            exit(EXIT_SUCCESS);
        default:
            exit_with_usage_error(NULL);
        }
    }
    if (optind != argc - 1) {
        exit_with_usage_error("name one space, such as host or omp");
    }
    options.space = argv[optind];
    if (grow && options.grow_from < 0) {
        options.grow_from = options.levels * options.steps / 3;
    }
    validate_options(&options);
    return options;
}

int main(int argc, char **argv)
{
    const struct options options = parse_options(argc, argv);
    stow_space *space = stow_space_get(options.space);

    if (!space) {
        (void)fprintf(stderr, "stowage-heat: %s\n", stow_last_message());
        return 2;
    }
    /* Line buffering keeps the output when an injected bug aborts the run. */
    (void)setvbuf(stdout, NULL, _IOLBF, 0);

    const struct kernels *kernels = find_kernels(space);

    printf("heat conduction on %s, with %s\n", stow_space_name(space),
           kernels ? kernels->name : "copies staged through the host");

    const double error = run_solver(space, &options);
    const double bound = get_error_bound(options.size);

    printf("%s the analytic solution: error %.2e, bound %.2e\n", error <= bound ? "matches" : "DOES NOT MATCH", error,
           bound);
    return error <= bound ? EXIT_SUCCESS : EXIT_FAILURE;
}
