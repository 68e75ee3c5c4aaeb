/* The subcommands, and the options that several of them share. */
#ifndef STOWAGE_CLI_H
#define STOWAGE_CLI_H

#include <getopt.h>

#include "report/job_report.h"

/* ---- Subcommands. Each receives its name in `argv[0]`, and returns the exit status. ---- */

int execute_report_command(int argc, char **argv);
int execute_diff_command(int argc, char **argv);
int execute_dump_command(int argc, char **argv);
int execute_top_command(int argc, char **argv);
int execute_html_command(int argc, char **argv);
int execute_export_command(int argc, char **argv);
int execute_spaces_command(int argc, char **argv);
int execute_settings_command(int argc, char **argv);
int execute_run_command(int argc, char **argv);

/* ---- Processes (dump.c) ---- */

/* Returns the state letter of proc(5), or 'X' if the process does not exist. */
char read_process_state(int pid);

/* ---- Options (options.c) ---- */

/* The values that getopt_long() returns for the shared options. They are outside the range of characters. */
enum {
    WRAPPER_OPTION_ID = 256,
    GATE_LEAK,
    GATE_ORPHAN,
    GATE_GROWTH,
    GATE_MIN_GROWTH,
    GATE_PEAK,
    GATE_COMPLETE
};

#define OPTION_HELP {"help", no_argument, NULL, 'h'}
#define OPTION_WRAPPER {"wrapper", required_argument, NULL, WRAPPER_OPTION_ID}
#define WRAPPER_HELP "look through a function, a glob or MODULE+0xOFFSET; repeatable\n"

/*
 * Like getopt_long(). `short_options` must start with ":h", or with "+:h" to stop at the first operand. Handles
 * OPTION_WRAPPER itself. Prints `help` and exits for OPTION_HELP, and exits with an error for an invalid option.
 */
int get_next_option(int argc, char **argv, const char *short_options, const struct option *options, const char *help);

/* Prints the message with a reference to the --help of `command`, and exits with EXIT_ERROR. */
[[noreturn, gnu::format(printf, 2, 3)]] void exit_with_usage_error(const char *command, const char *format, ...);

/* These parse `optarg`, and exit if it is invalid. `command` and `option` are used in the error message. */
char *parse_function_option(const char *command, const char *option); /* Strips whitespace and a trailing "()". */
double parse_number_option(const char *command, const char *option, double min, double max);

/* ---- Gates, which turn a report into the exit status of `report` and `run` (options.c) ---- */

// clang-format off
#define GATE_OPTIONS                                          \
    {"fail-on-leak", no_argument, NULL, GATE_LEAK},           \
    {"fail-on-orphan", no_argument, NULL, GATE_ORPHAN},       \
    {"fail-on-growth", no_argument, NULL, GATE_GROWTH},       \
    {"min-growth", required_argument, NULL, GATE_MIN_GROWTH}, \
    {"fail-on-peak", required_argument, NULL, GATE_PEAK}
// clang-format on

struct gates {
    bool fails_on_leak, fails_on_orphan, fails_on_growth, requires_complete;
    uint64_t min_growth;
    struct peak_limit *peak_limits;
    size_t peak_limit_count;
};

/* Ignores an `option` that is not a gate. Exits if `optarg` is invalid. */
void parse_gate_option(struct gates *gates, const char *command, int option);

bool has_gates(const struct gates *gates);

/* Returns EXIT_ERROR, after printing the reason, if `report` lacks data that `gates` needs. Otherwise returns 0. */
int check_coverage(const struct gates *gates, const struct report *report);

/* Returns 0 or EXIT_FINDING. If `report` cannot decide a gate, prints the reason and returns EXIT_ERROR. */
int evaluate_gates(const struct gates *gates, const struct report *report);

void free_gates(struct gates *gates);

#endif
