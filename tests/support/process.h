/*
 * Runs a scenario or a program in a new process, and captures its exit status and output.
 *
 * Stowage reads its settings once per process, so tests of settings use this too. The process inherits no
 * STOWAGE_ variable and no MPI rank. Pass settings as "NAME=value".
 */
#ifndef STOWAGE_TESTS_PROCESS_H
#define STOWAGE_TESTS_PROCESS_H

#include <signal.h>
#include <stowage/base.h>
#include <sys/types.h>

STOW_BEGIN_DECLS

/* `out` and `err` are valid until the next run. */
struct process_result {
    int status; /* The exit status, or 128 plus the signal number, as in a shell. */
    const char *out;
    const char *err;
};

#define ABORTED (128 + SIGABRT)

/* A NULL-terminated array of strings. */
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Runs a SCENARIO() of this file. The arguments are its `argument` string, then any settings. */
#define RUN(scenario, ...) run_scenario((scenario)->name, LIST(__VA_ARGS__))
struct process_result run_scenario(const char *name, const char *const argument_and_settings[]);

/* `command[0]` is a path. `settings` may be NULL. */
struct process_result run_program(const char *const command[], const char *const settings[]);

/* Asserts the exit status, and prints stderr on failure. */
#define assert_exit(result, status) assert_exit_at(result, status, __FILE__, __LINE__)
void assert_exit_at(struct process_result result, int status, const char *file, int line);

/* Asserts exit status 0 and an empty stderr. */
#define assert_clean(result) assert_clean_at(result, __FILE__, __LINE__)
void assert_clean_at(struct process_result result, const char *file, int line);

/* Returns the status of `child` as in `struct process_result`, or -1 if waitpid fails. */
int wait_for_child(pid_t child);

/* Returns the contents of `fd` from offset 0. The caller frees the string. */
char *read_entire_file(int fd);

STOW_END_DECLS

#endif
