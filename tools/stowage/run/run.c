/* The options of `stowage run`, and the summary and exit status that follow the program. */
#include "run/run.h"

#include <errno.h>
#include <ftw.h>
#include <stdlib.h>
#include <stowage/settings.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

constexpr size_t SUMMARY_LINES = 10;
constexpr size_t MAX_LISTED_PROGRAMS = 8;

static const char help[] =
    "Usage: stowage run [OPTION]... -- PROGRAM [ARGUMENT]...\n"
    "\n"
    "Runs a program as it is, and reports its leaks, peaks, churn and growth on stderr, by its "
    "own\n"
    "functions and lines. Its input, output, signals and exit status pass through.\n"
    "\n"
    "  --record FILE       keep the recording; %r is the MPI rank, %p the pid, %j the job, %h the "
    "host\n"
    "  --wrapper NAME      look through a function that allocates for its callers; repeatable\n"
    "  --stacks WHICH      auto samples the callers of hot sites; or all, or none\n"
    "  --step-on FUNCTION  end a step at each call of this function of a shared library\n"
    "  --fail-on-leak      exit 1 if the program succeeded, but leaked\n"
    "  --fail-on-orphan    the same, but only for blocks that no pointer leads to\n"
    "  --fail-on-growth    exit 1 if the program succeeded, but its memory was growing\n"
    "  --min-growth SIZE   leave out what has gained less\n"
    "  --fail-on-peak SIZE exit 1 if its resident peak is larger; SPACE=SIZE for a space's\n"
    "  --all-processes     also report the system's programs that it starts, such as shells\n"
    "  --quiet             print no summary\n"
    "\n"
    "Examples:\n"
    "  stowage run -- ./solver mesh.h5\n"
    "  stowage run --wrapper xmalloc --fail-on-leak -- ./solver\n"
    "  mpirun -n 4 stowage run --quiet --record run.%r.jsonl --step-on MPI_Allreduce -- ./solver\n"
    "  stowage report run.*.jsonl\n";

/* Converts `optarg` to a value of ENV_RUN_STACKS. */
static const char *parse_stacks_option(void)
{
    if (strcasecmp(optarg, "auto") == 0)
        return NULL;
    if (strcasecmp(optarg, "all") != 0 && strcasecmp(optarg, "none") != 0)
        exit_with_usage_error("run", "--stacks takes auto, all or none, not \"%.200s\"", optarg);
    return strcasecmp(optarg, "all") == 0 ? "all" : "none";
}

static void parse_run_options(struct job *job, int argc, char **argv)
{
    static const struct option options[] = {{"record", required_argument, NULL, 'r'},
                                            {"wrapper", required_argument, NULL, 'w'},
                                            {"stacks", required_argument, NULL, 'k'},
                                            {"step-on", required_argument, NULL, 's'},
                                            GATE_OPTIONS,
                                            {"all-processes", no_argument, NULL, 'a'},
                                            {"quiet", no_argument, NULL, 'q'},
                                            OPTION_HELP,
                                            {0}};
    for (int option; (option = get_next_option(argc, argv, "+:h", options, help)) != -1;) {
        if (option == 'r' && !*(job->record = optarg))
            exit_with_usage_error("run", "--record takes a path");
        if (option == 'w')
            APPEND(job->wrappers, job->wrapper_count, parse_function_option("run", "--wrapper"));
        if (option == 'k')
            job->stacks = parse_stacks_option();
        if (option == 's' && job->step_on)
            exit_with_usage_error("run", "--step-on can be given once");
        if (option == 's')
            job->step_on = parse_function_option("run", "--step-on");
        parse_gate_option(&job->gates, "run", option);
        job->all_processes |= option == 'a';
        job->quiet |= option == 'q';
    }
    if (optind == argc)
        exit_with_usage_error("run", "run needs a program");
    job->command = argv + optind;
}

static void load_run_settings(struct job *job)
{
    stow_setting setting;
    for (size_t i = 0; stow_setting_get(i, &setting); i++) {
        if (strcmp(setting.name, "STOWAGE_SUPPRESS") == 0)
            job->suppress = setting.value;
        if (strcmp(setting.name, "STOWAGE_RECORD") == 0 && !job->record && *setting.value)
            job->record = setting.value;
    }
}

static bool create_run_directory(struct job *job)
{
    const char *tmpdir = getenv("TMPDIR"), *parent = tmpdir && *tmpdir ? tmpdir : "/tmp";
    char *path = format_string("%s/stowage-run-XXXXXX", parent);
    if (!mkdtemp(path) || !(job->directory = realpath(path, NULL)))
        print_error("cannot create a directory in %s: %s; set TMPDIR to another", parent, strerror(errno));
    free(path);
    return job->directory != NULL;
}

/* Returns the `oom_kill` counter in `name` of `cgroup`, or of its nearest ancestor that has one. Modifies `cgroup`. */
static uint64_t read_oom_kill_counter(const char *root, const char *mount, char *cgroup, const char *name)
{
    bool is_found = false;
    uint64_t count = 0;
    for (char *end = strchrnul(cgroup, '\n'), line[64]; end && !is_found; end = strrchr(cgroup, '/')) {
        *end = '\0';
        char *path = format_string("%s/sys/fs/cgroup%s%s/%s", root, mount, cgroup, name);
        FILE *in = fopen(path, "re");
        while (in && !is_found && fgets(line, sizeof line, in))
            if ((is_found = strncmp(line, "oom_kill ", strlen("oom_kill ")) == 0))
                count = strtoull(line + strlen("oom_kill "), NULL, 10);
        if (in)
            fclose(in);
        free(path);
    }
    return count;
}

/* Returns the number of processes that the OOM killer has killed in the cgroup of this process, or 0 if unknown. */
static uint64_t count_oom_kills(void)
{
    const char *root = getenv("STOWAGE_SYSTEM_ROOT") ? getenv("STOWAGE_SYSTEM_ROOT") : "";
    char *path = format_string("%s/proc/self/cgroup", root), line[PATH_MAX];
    uint64_t count = 0;
    FILE *in = fopen(path, "re");
    while (in && fgets(line, sizeof line, in)) {
        char *cgroup = strstr(line, ":/");
        if (cgroup && strncmp(line, "0::", strlen("0::")) == 0)
            count += read_oom_kill_counter(root, "", cgroup + 1, "memory.events");
        else if (cgroup && memmem(line, (size_t)(cgroup - line), "memory", strlen("memory")))
            count += read_oom_kill_counter(root, "/memory", cgroup + 1, "memory.oom_control");
    }
    if (in)
        fclose(in);
    free(path);
    return count;
}

static int remove_directory_entry(const char *path, const struct stat *, int, struct FTW *)
{
    (void)remove(path);
    return 0;
}

/* Collects text for a single write to stderr, so that the output of several ranks does not interleave. */
struct stderr_batch {
    FILE *out;
    char *buffer;
    size_t length;
};

/* A terminal is written directly instead, so that the report can use colour. */
static FILE *begin_stderr_batch(struct stderr_batch *batch)
{
    *batch = (struct stderr_batch){0};
    batch->out = isatty(STDERR_FILENO) ? stderr : open_memstream(&batch->buffer, &batch->length);
    if (!batch->out)
        exit_out_of_memory();
    return batch->out;
}

static void flush_stderr_batch(struct stderr_batch *batch)
{
    if (batch->out != stderr && fclose(batch->out) == 0)
        fwrite(batch->buffer, 1, batch->length, stderr);
    free(batch->buffer);
}

static void print_fault_reports(FILE *out, const struct job *job)
{
    char *path = format_string("%s/" FILE_MESSAGES, job->directory), *report = NULL;
    FILE *in = fopen(path, "re");
    for (size_t capacity; in && getdelim(&report, &capacity, '\0', in) > 0;) {
        char *symbolized = symbolize_message(job, report), *rest = symbolized;
        for (const char *line; (line = strsep(&rest, "\n"));) {
            print_escaped(out, line, "");
            fputc('\n', out);
        }
        free(symbolized);
    }
    if (in)
        fclose(in);
    free(report);
    free(path);
}

/* Call this before any slow work, because a launcher that is terminating the job may kill this process too. */
static void print_termination(const struct job *job)
{
    struct stderr_batch batch;
    FILE *out = begin_stderr_batch(&batch);
    int signal_number = WIFSIGNALED(job->wait_status) ? WTERMSIG(job->wait_status) : 0;
    char *location = get_recording_location(job);
    fputs("stowage: ", out);
    print_escaped(out, job->command[0], "");
    if (signal_number)
        fprintf(out, " was ended by signal %d (%s)\n", signal_number, strsignal(signal_number));
    else
        fprintf(out, " exited with status %d after SIGTERM\n", WEXITSTATUS(job->wait_status));
    fputs("stowage: if no summary follows, use: stowage report ", out);
    print_escaped(out, location, "");
    fputc('\n', out);
    free(location);
    flush_stderr_batch(&batch);
}

static void print_step_warning(FILE *out, const struct job *job)
{
    if (!job->step_on || has_recorded_steps(job))
        return;
    char *marker = format_string("%s/" FILE_STEP_HOOKED, job->directory);
    bool imported = access(marker, F_OK) == 0;
    free(marker);
    fprintf(out, "stowage: --step-on had no effect: the program %s call \"", imported ? "did not" : "does not");
    print_escaped(out, job->step_on, "");
    fputs(imported ? "\" in this run\n" : "\" in a shared library\n", out);
}

static void print_unreported_programs(FILE *out, const struct job *job, const struct report *summary)
{
    if (has_only_launchers(job) && !summary->stop_cause) {
        fputs("stowage: only ", out);
        print_escaped(out, job->command[0], "");
        fputs(" itself was recorded: what it started was a small utility, static, on another node, "
              "or without LD_PRELOAD\n",
              out);
    }
    char *child = describe_sole_child(job);
    if (child) {
        fputs("stowage: this is the report of ", out);
        print_escaped(out, child, "");
        fputc('\n', out);
    }
    free(child);
    char **programs = nullptr;
    size_t count = list_unreported_programs(job, &programs);
    for (size_t i = 0; i < count; i++) {
        if (i < MAX_LISTED_PROGRAMS) {
            fputs(i > 0 ? ", " : "stowage: left out, as the system's programs: ", out);
            print_escaped(out, programs[i], "");
        }
        free(programs[i]);
    }
    free(programs);
    if (count > MAX_LISTED_PROGRAMS)
        fprintf(out, " and %zu more", count - MAX_LISTED_PROGRAMS);
    if (count > 0)
        fputs("; --all-processes reports them\n", out);
}

static void print_run_summary(const struct job *job, const struct report *summary)
{
    struct stderr_batch batch;
    FILE *out = begin_stderr_batch(&batch);
    print_fault_reports(out, job);
    if (!job->quiet)
        print_report(out, summary, SUMMARY_LINES);
    print_step_warning(out, job);
    if (!job->quiet || has_gates(&job->gates))
        print_unreported_programs(out, job, summary);
    if (!job->quiet)
        print_symbolizer_advice(out, job, summary);
    flush_stderr_batch(&batch);
}

/* Returns the exit status that the --fail-on options give to a program that succeeded. */
static int evaluate_run_gates(const struct job *job, const struct report *summary, bool is_complete)
{
    if (!is_complete)
        return print_error("no verdict: not every process was recorded up to its exit");
    return evaluate_gates(&job->gates, summary);
}

/* Prints the summary. Returns the exit status to use if the program succeeded. */
static int report_run(const struct job *job)
{
    if (!job->quiet && (WIFSIGNALED(job->wait_status) || job->has_received_sigterm))
        print_termination(job);
    struct report summary = {.min_growth = job->gates.min_growth, .is_single_launch = true};
    struct published_recordings files = publish_final_recordings(job);
    bool loaded = files.count > 0 && load_report(&summary, files.paths, files.count, NULL, NULL);
    if (loaded)
        print_run_summary(job, &summary);
    if (files.count == 0)
        print_error("nothing was recorded: %s did not load Stowage's library, or could not write to %s",
                    job->command[0], job->directory);
    if (job->quiet && summary.stop_cause)
        print_error("the recording stops early: %s", summary.stop_cause);
    bool is_gated = has_gates(&job->gates) && job->wait_status == 0;
    int status = is_gated ? evaluate_run_gates(job, &summary, loaded && files.is_complete) : 0;
    free_report(&summary);
    return status == 0 && job->record && !files.is_saved ? EXIT_ERROR : status;
}

int execute_run_command(int argc, char **argv)
{
    struct job job = {.suppress = ""};
    parse_run_options(&job, argc, argv);
    load_run_settings(&job);
    char *program = find_program(job.command[0]);
    if (!program || !check_record_destination(&job) || !create_run_directory(&job))
        return EXIT_ERROR;

    int status = EXIT_ERROR;
    uint64_t initial_oom_kill_count = count_oom_kills();
    if (launch_program(&job, program)) {
        wait_for_program(&job, job.record ? publish_partial_recordings : NULL);
        job.exit_time = time(NULL);
        job.has_oom_kill = count_oom_kills() > initial_oom_kill_count;
        status = report_run(&job);
    }
    nftw(job.directory, remove_directory_entry, 1, FTW_DEPTH | FTW_PHYS);
    free(program);
    if (WIFSIGNALED(job.wait_status))
        exit_by_signal(WTERMSIG(job.wait_status));
    return WEXITSTATUS(job.wait_status) ? WEXITSTATUS(job.wait_status) : status;
}
