/*
 * `stowage run`: starts a program with the preload library, and reports on the recordings that its processes write.
 *
 *   job             One invocation of `stowage run`.
 *   root process    The process that the command starts.
 *   run directory   The temporary directory in which the processes write. format/protocol.h lists its files.
 *   raw recording   A recording in the run directory, whose sites are still addresses.
 *   record file     A destination of --record: a symbolized copy of a raw recording, updated while that grows.
 *   launcher        A program that only starts others, such as a shell or mpirun.
 */
#ifndef STOWAGE_RUN_H
#define STOWAGE_RUN_H

#include <sys/types.h>

#include "cli/cli.h"
#include "format/protocol.h"
#include "format/site.h"

struct job {
    char **command;
    const char *record, *step_on; /* Either may be NULL. */
    const char *suppress;         /* The value of STOWAGE_SUPPRESS, or "". */
    const char *stacks;           /* The value for ENV_RUN_STACKS. */
    char **wrappers;
    size_t wrapper_count;
    bool all_processes, quiet;
    struct gates gates;

    char *directory; /* The run directory. */
    FILE *stream;    /* The --record destination if it is a single stream, or NULL. */
    pid_t root_pid;

    bool has_exited;
    bool has_received_sigterm; /* Launchers send SIGKILL soon after SIGTERM. */
    bool has_oom_kill;         /* The `oom_kill` counter of the cgroup rose while the program ran. */
    int wait_status;
    time_t exit_time;
};

/* ---- The raw recordings and their status (recordings.c) ---- */

struct process_recording {
    long pid, rank;
};

/* Returns the path of the file with `suffix` for process `pid`, as a new string. */
char *build_process_file_path(const struct job *job, long pid, const char *suffix);

/* Returns NULL and sets errno on failure. */
FILE *open_raw_recording(const struct job *job, long pid);

/*
 * Sets `*selected` to a new array of the recordings to report, and returns its length. Only the highest kind of program
 * that ran is selected: the user's programs, or else system programs such as python3, or else the launcher.
 */
size_t select_recordings(const struct job *job, struct process_recording **selected);

/* Returns true if a selected process could not create its recording. */
bool is_any_recording_missing(const struct job *job);

/* Returns true if a selected process called the --step-on function. */
bool has_recorded_steps(const struct job *job);

bool has_only_launchers(const struct job *job);

/*
 * Returns a new string "NAME (pid N)" if the only selected process is a system program that another process started.
 * Otherwise returns NULL.
 */
char *describe_sole_child(const struct job *job);

/* Sets `*names` to a new array of new strings: the programs, except launchers, that ran but are not reported. */
size_t list_unreported_programs(const struct job *job, char ***names);

/*
 * Returns true if the recording of `pid` covers the process until its exit. `has_end` is true if the recording has an
 * `end` line.
 */
bool is_process_fully_recorded(const struct job *job, long pid, bool has_end);

/* Returns why the recording of `pid` is known to be incomplete, or NULL. */
const char *get_recording_stop_cause(const struct job *job, long pid, bool has_end);

/* ---- Resolving the sites that the processes leave as code addresses (names.c) ---- */

/* A site as emit_unresolved_site() wrote it. Its strings belong to the JSON value. */
struct parsed_site {
    struct site site;
    struct code_address addresses[MAX_SITE_ADDRESS_COUNT];
    int frame_indices[MAX_SITE_ADDRESS_COUNT];
};

/* Returns false if `json` is NULL or malformed. */
bool parse_unresolved_site(json_t *json, struct parsed_site *parsed);

/* Returns the resolver with the wrappers and suppressions of `job`. */
const struct resolver *get_job_resolver(const struct job *job);

/* Returns a new copy of the fault message `message`, with its placeholders resolved. */
char *symbolize_message(const struct job *job, const char *message);

/* Names the modules without line numbers that hold the most memory, and the wrappers that never matched. */
void print_symbolizer_advice(FILE *out, const struct job *job, const struct report *report);

/* ---- Symbolizing a raw recording (rewrite.c) ---- */

/* Start with all zeros. */
struct rewrite_progress {
    off_t offset;            /* The number of bytes of the raw recording that have been consumed. */
    size_t frame_line_bytes; /* The total size of the `frame` lines that have been written. */
    bool has_end, has_stop;  /* An `end` or `stop` line has been written. */
};

/* Copies the complete lines of `in` after `progress->offset` to `out`, with sites resolved. Sets errno on failure. */
bool rewrite_recording(const struct job *job, long pid, FILE *in, FILE *out, struct rewrite_progress *progress);

/* ---- Running the program (launch.c) ---- */

/* Searches for `name` as a shell does, and returns a new path. Prints an error and returns NULL if it cannot be run. */
char *find_program(const char *name);

/*
 * Starts `program` and sets `job->root_pid`, or prints an error and returns false. Blocks the signals that
 * wait_for_program() forwards.
 */
bool launch_program(struct job *job, const char *program);

/* Forwards signals until the root process exits, and stores its status in `job`. `on_poll` may be NULL. */
void wait_for_program(struct job *job, void (*on_poll)(const struct job *job));

/* Terminates this process with `signal_number`, the signal that terminated the program. */
[[noreturn]] void exit_by_signal(int signal_number);

/* ---- Publishing symbolized recordings (publish.c) ---- */

struct published_recordings {
    char **paths;
    size_t count;
    bool is_complete; /* `count` is not 0, and the recordings cover every selected process until its exit. */
    bool is_saved;    /* `count` is not 0, and every recording is at its --record path, if there is one. */
};

/* Prints an error and returns false if the --record path is not writable. Opens `job->stream` if it is a stream. */
bool check_record_destination(struct job *job);

/* Updates the record files while the program runs, for `stowage top` and in case the job is killed. */
void publish_partial_recordings(const struct job *job);

/* Symbolizes every selected recording. Any that cannot be written to its --record path stays in the run directory. */
struct published_recordings publish_final_recordings(const struct job *job);

/* Returns a new path or glob for the recordings that would be readable if this process were killed now. */
char *get_recording_location(const struct job *job);

#endif
