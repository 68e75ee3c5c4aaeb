/* Selects the processes to report, and reads their status from the run directory. */
#include "run/run.h"

#include <ctype.h>
#include <dirent.h>
#include <jansson.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

char *build_process_file_path(const struct job *job, long pid, const char *suffix)
{
    return format_string("%s/%ld%s", job->directory, pid, suffix);
}

FILE *open_raw_recording(const struct job *job, long pid)
{
    char *path = build_process_file_path(job, pid, FILE_RECORDING);
    FILE *in = fopen(path, "re");
    free(path);
    return in;
}

static bool read_recording_rank(const struct job *job, struct process_recording *recording)
{
    FILE *in = open_raw_recording(job, recording->pid);
    json_t *header = in ? json_loadf(in, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    recording->rank = (long)json_integer_value(json_object_get(header, "rank"));
    json_decref(header);
    if (in)
        fclose(in);
    return header != NULL;
}

static bool has_process_file(const struct job *job, long pid, const char *suffix)
{
    struct stat status;
    char *path = build_process_file_path(job, pid, suffix);
    bool found = lstat(path, &status) == 0;
    free(path);
    return found;
}

/* Sets `*names` to a new sorted array of the run directory's file names that end in `suffix`, without that suffix. */
static size_t list_files_with_suffix(const struct job *job, const char *suffix, char ***names)
{
    struct dirent **entries = NULL;
    size_t count = 0;
    int entry_count = scandir(job->directory, &entries, NULL, versionsort);
    for (int i = 0; i < entry_count; i++) {
        const char *name = entries[i]->d_name, *dot = strrchr(name, '.');
        if (dot && strcmp(dot, suffix) == 0)
            APPEND(*names, count, format_string("%.*s", (int)(dot - name), name));
        free(entries[i]);
    }
    free(entries);
    return count;
}

/* A process that has tried to start a recording. */
struct recorded_process {
    long pid;
    enum program_kind kind;
    char name[NAME_MAX + 1];
};

static struct recorded_process load_recorded_process(const struct job *job, long pid)
{
    char program[PATH_MAX] = "", *link = build_process_file_path(job, pid, FILE_PROGRAM);
    (void)!readlink(link, program, sizeof program - 1);
    free(link);
    struct recorded_process process = {.pid = pid, .kind = get_program_kind(program)};
    (void)snprintf(process.name, sizeof process.name, "%.255s", basename(program));
    return process;
}

struct process_list {
    struct recorded_process *items; /* The root process first, then by ascending pid. */
    size_t count;
    enum program_kind highest_kind;
};

static struct process_list list_recorded_processes(const struct job *job)
{
    struct process_list processes = {.highest_kind = PROGRAM_LAUNCHER};
    char **names = NULL;
    if (has_process_file(job, job->root_pid, FILE_PROGRAM))
        APPEND(processes.items, processes.count, load_recorded_process(job, job->root_pid));
    for (size_t i = 0, count = list_files_with_suffix(job, FILE_PROGRAM, &names); i < count; i++) {
        long pid = strtol(names[i], NULL, 10);
        if (pid != job->root_pid)
            APPEND(processes.items, processes.count, load_recorded_process(job, pid));
        free(names[i]);
    }
    free(names);
    for (size_t i = 0; i < processes.count; i++)
        processes.highest_kind =
            processes.items[i].kind > processes.highest_kind ? processes.items[i].kind : processes.highest_kind;
    return processes;
}

static bool is_process_selected(const struct job *job, const struct process_list *processes, size_t index)
{
    return job->all_processes || processes->items[index].kind == processes->highest_kind;
}

size_t select_recordings(const struct job *job, struct process_recording **selected)
{
    struct process_list processes = list_recorded_processes(job);
    size_t count = 0;
    for (size_t i = 0; i < processes.count; i++) {
        struct process_recording recording = {.pid = processes.items[i].pid};
        if (is_process_selected(job, &processes, i) && read_recording_rank(job, &recording))
            APPEND(*selected, count, recording);
    }
    free(processes.items);
    return count;
}

/* Returns true if, for some selected process, the existence of its file with `suffix` equals `expected`. */
static bool has_selected_process_with(const struct job *job, const char *suffix, bool expected)
{
    struct process_list processes = list_recorded_processes(job);
    bool found = false;
    for (size_t i = 0; i < processes.count && !found; i++)
        found = is_process_selected(job, &processes, i) &&
                has_process_file(job, processes.items[i].pid, suffix) == expected;
    free(processes.items);
    return found;
}

bool is_any_recording_missing(const struct job *job)
{
    return has_selected_process_with(job, FILE_RECORDING, false);
}

bool has_recorded_steps(const struct job *job)
{
    return has_selected_process_with(job, FILE_STEPPED, true);
}

bool has_only_launchers(const struct job *job)
{
    struct process_list processes = list_recorded_processes(job);
    free(processes.items);
    return processes.count > 0 && processes.highest_kind == PROGRAM_LAUNCHER && !job->all_processes;
}

char *describe_sole_child(const struct job *job)
{
    struct process_list processes = list_recorded_processes(job);
    const struct recorded_process *last = NULL;
    size_t count = 0;
    for (size_t i = 0; i < processes.count; i++) {
        if (is_process_selected(job, &processes, i)) {
            last = &processes.items[i];
            count++;
        }
    }
    bool is_child = count == 1 && last->pid != job->root_pid && last->kind != PROGRAM_USER;
    char *name = is_child ? format_string("%s (pid %ld)", last->name, last->pid) : NULL;
    free(processes.items);
    return name;
}

/* Appends a copy of `name` to `*names` if it is a system program of the given `kind`, and is not yet listed. */
static void add_program_of_kind(char ***names, size_t *count, const char *name, enum program_kind kind)
{
    for (size_t i = 0; i < *count; i++)
        if (strcmp((*names)[i], name) == 0)
            return;
    char *path = format_string("/usr/bin/%s", name);
    if (get_program_kind(path) == kind)
        APPEND(*names, *count, copy_string(name));
    free(path);
}

size_t list_unreported_programs(const struct job *job, char ***unreported)
{
    struct process_list processes = list_recorded_processes(job);
    size_t unreported_count = 0;
    char **names = NULL;
    size_t count = list_files_with_suffix(job, FILE_EXCLUDED, &names);
    for (size_t i = 0; i < processes.count; i++)
        if (!is_process_selected(job, &processes, i))
            APPEND(names, count, copy_string(processes.items[i].name));
    for (enum program_kind kind = PROGRAM_SYSTEM; kind > PROGRAM_LAUNCHER; kind--)
        for (size_t i = 0; i < count; i++)
            add_program_of_kind(unreported, &unreported_count, names[i], kind);
    for (size_t i = 0; i < count; i++)
        free(names[i]);
    free(names);
    free(processes.items);
    return unreported_count;
}

static void replace_special_characters(char *name)
{
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && !strchr("._+-~ ", *name))
            *name = '_';
}

/* Returns a stop cause that needs no JSON escaping and is valid until the next call, or NULL if it is suppressed. */
static const char *describe_untracked_function(const struct job *job, char *function, char *module, const char *reason)
{
    static char cause[2 * NAME_MAX + 200];
    if (matches_suppression_patterns(make_slice(job->suppress), function, module))
        return NULL;
    replace_special_characters(function);
    replace_special_characters(module);
    (void)snprintf(cause, sizeof cause,
                   "it lacks the blocks from %s in %s, which %s; add that name to STOWAGE_SUPPRESS to judge the rest",
                   function, module, reason);
    return cause;
}

static const char *describe_untracked_allocator(const struct job *job, long pid)
{
    char function[NAME_MAX + 1] = "", *link = build_process_file_path(job, pid, FILE_UNTRACKED_ALLOCATOR);
    (void)!readlink(link, function, NAME_MAX);
    free(link);
    char *module = strchr(function, ':');
    if (!module)
        return NULL;
    *module++ = '\0';
    return describe_untracked_function(job, function, module, "do not pass through malloc");
}

/* Describes the first program that would have been selected if it had not replaced malloc. */
static const char *describe_untracked_program(const struct job *job)
{
    const char *cause = NULL;
    char **names = NULL;
    for (size_t i = 0, count = list_files_with_suffix(job, FILE_UNTRACKED_PROGRAM, &names); i < count; i++) {
        char program[PATH_MAX] = "", *link = format_string("%s/%s" FILE_UNTRACKED_PROGRAM, job->directory, names[i]);
        (void)!readlink(link, program, sizeof program - 1);
        struct process_list processes = list_recorded_processes(job);
        if (!cause && (job->all_processes || get_program_kind(program) >= processes.highest_kind))
            cause = describe_untracked_function(job, (char[]){"malloc"}, names[i],
                                                "ran untracked because it has a malloc of its own, or a sanitizer's");
        free(processes.items);
        free(link);
        free(names[i]);
    }
    free(names);
    return cause;
}

static const char *describe_coverage_gap(const struct job *job, long pid)
{
    const char *cause = describe_untracked_allocator(job, pid);
    return cause || !job->has_exited ? cause : describe_untracked_program(job);
}

bool is_process_fully_recorded(const struct job *job, long pid, bool has_end)
{
    return (has_end || has_process_file(job, pid, FILE_FLUSHED)) && !describe_coverage_gap(job, pid);
}

const char *get_recording_stop_cause(const struct job *job, long pid, bool has_end)
{
    const char *gap = describe_coverage_gap(job, pid);
    if (gap)
        return gap;
    if (!job->has_exited || is_process_fully_recorded(job, pid, has_end))
        return NULL;
    if (has_process_file(job, pid, FILE_EXITING))
        return "the final write failed";
    if (pid == job->root_pid && WIFEXITED(job->wait_status))
        return "the process probably executed a static or setuid program, or one without LD_PRELOAD";
    return NULL;
}
