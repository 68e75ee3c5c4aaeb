/* The entry point of the command, which dispatches to a subcommand. */
#include <errno.h>
#include <stowage/base.h>
#include <sys/resource.h>
#include <ucontext.h>

#include "cli/cli.h"

static const struct command {
    const char *name;
    int (*execute)(int argc, char **argv);
    const char *description;
} commands[] = {
#ifdef STOWAGE_HAS_RUN
    {"run", execute_run_command, "report on a program that does not use Stowage"},
#endif
    {"report", execute_report_command, "growth, leaks, peak holders and churn, over any number of ranks"},
    {"diff", execute_diff_command, "what changed between two dumps or runs, by label and caller"},
    {"dump", execute_dump_command, "a dump of a process that is recording, even if it hangs"},
    {"top", execute_top_command, "a live view of a running job"},
    {"html", execute_html_command, "one page with charts and tables, which works offline"},
    {"export", execute_export_command, "a file for pprof, Perfetto, massif's viewers or flame graphs"},
    {"spaces", execute_spaces_command, "the spaces that are available here, and why others are not"},
    {"settings", execute_settings_command, "every setting, with its value"},
};

static const struct command *const commands_end = commands + sizeof commands / sizeof *commands;

static void print_help(FILE *out)
{
    fputs("Usage: stowage COMMAND [OPTION]... [FILE]...\n"
          "\n"
          "Reads the recordings and dumps that programs using Stowage write.\n"
          "\n"
          "Commands:\n",
          out);
    for (const struct command *command = commands; command < commands_end; command++)
        fprintf(out, "  %-9s %s\n", command->name, command->description);
    fputs("\n"
          "Examples:\n"
          "  STOWAGE_RECORD=run.%r.jsonl mpirun -n 4 ./solver\n"
          "  stowage top run.*.jsonl\n"
          "  stowage report --fail-on-growth run.*.jsonl\n"
          "  stowage html run.*.jsonl -o run.html\n"
          "\n"
          "'stowage COMMAND --help' describes one command, and 'stowage --version' names the\n"
          "release. The exit status is 0, or 1 for a finding that a --fail-on option asked about,\n"
          "or 2 for bad usage or a bad file.\n",
          out);
}

static int dispatch_command(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_ERROR;
    }
    if (strcmp(argv[1], "help") == 0 && argc > 2)
        return dispatch_command(3, (char *[]){argv[0], argv[2], "--help", NULL});
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0) {
        print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("stowage %d.%d.%d\n", STOW_VERSION_MAJOR, STOW_VERSION_MINOR, STOW_VERSION_PATCH);
        return EXIT_SUCCESS;
    }
    for (const struct command *command = commands; command < commands_end; command++)
        if (strcmp(argv[1], command->name) == 0)
            return command->execute(argc - 1, argv + 1);
    exit_with_usage_error("", "unknown %s \"%.200s\"", argv[1][0] == '-' ? "option" : "command", argv[1]);
}

static int execute_command_line(int argc, char **argv)
{
    int status = dispatch_command(argc, argv);
    if (status != EXIT_ERROR)
        warn_of_unused_wrappers();
    if (fflush(stdout) != 0 || ferror(stdout))
        return print_error("cannot write the output: %s", strerror(errno));
    return status;
}

/* glibc passes makecontext's arguments as whole registers, so they may be pointers. */
static void execute_and_exit(int argc, char **argv)
{
    exit(execute_command_line(argc, argv));
}

/* libdw needs more stack than `ulimit -s 128` allows, and that command lowers the hard limit too. */
int main(int argc, char **argv)
{
    static char stack[8 << 20];
    struct rlimit limit;
    ucontext_t context;
    if (getrlimit(RLIMIT_STACK, &limit) == 0 && limit.rlim_cur < sizeof stack && getcontext(&context) == 0) {
        context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        makecontext(&context, (void (*)(void))execute_and_exit, 2, argc, argv);
        setcontext(&context);
    }
    return execute_command_line(argc, argv);
}
