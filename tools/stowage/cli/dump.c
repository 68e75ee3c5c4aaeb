/* `stowage dump`: requests a dump through the dump queue of a process. format/format.h describes the protocol. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"
#include "format/format.h"
#include "format/site.h"

constexpr unsigned POLL_INTERVAL_MS = 20;
constexpr unsigned START_TIMEOUT_MS = 30'000;

static const char help[] =
    "Usage: stowage dump PID [--orphans] -o FILE\n"
    "\n"
    "Makes a process that is recording write a dump, even if it hangs, and prints the dump's path.\n"
    "Only the owner of the process, and root, can ask. No signal is sent.\n"
    "\n"
    "  --orphans          search for orphans too, which pauses the process\n"
    "  -o, --output FILE  the dump; %r is the MPI rank, %p the pid, %j the job, %h the host\n"
    "\n"
    "Example:\n"
    "  stowage dump 4242 --orphans -o now.jsonl && stowage report now.jsonl\n";

/* Returns the first line of /proc/`pid`/task/`pid`/`name`, or "". The result is valid until the next call. */
static const char *read_process_file(int pid, const char *name)
{
    static char line[4096];
    char *path = format_string("/proc/%d/task/%d/%s", pid, pid, name);
    FILE *in = fopen(path, "re");
    if (!in || !fgets(line, sizeof line, in))
        line[0] = '\0';
    if (in)
        fclose(in);
    free(path);
    return line;
}

char read_process_state(int pid)
{
    const char *name_end = strrchr(read_process_file(pid, "stat"), ')');
    return name_end ? name_end[2] : 'X';
}

/* Stores the path in /proc of the dump queue of `pid` in `queue_path`, or "". Returns the errno of a failure, or 0. */
static int find_dump_queue(int pid, char queue_path[static PATH_MAX])
{
    /* After the main thread has called pthread_exit(), only the other threads list the descriptors. */
    char *pattern = format_string("/proc/%d/%sfd/*", pid, read_process_state(pid) == 'Z' ? "task/*/" : "");
    glob_t descriptors = {};
    int error = glob(pattern, GLOB_ERR, NULL, &descriptors) == GLOB_ABORTED ? errno : 0;
    queue_path[0] = '\0';
    for (size_t i = 0; i < descriptors.gl_pathc; i++) {
        char target[64] = "";
        if (readlink(descriptors.gl_pathv[i], target, sizeof target - 1) < 0 && errno == EACCES)
            error = EACCES;
        if (strcmp(target, "/memfd:" DUMP_QUEUE_NAME " (deleted)") == 0)
            snprintf(queue_path, PATH_MAX, "%s", descriptors.gl_pathv[i]);
    }
    if (!error && descriptors.gl_pathc == 0 && strchr("XZ", read_process_state(pid)))
        error = ESRCH;
    globfree(&descriptors);
    free(pattern);
    return error;
}

/* The recording processes of the highest kind found so far, which are those that `stowage run` reports. */
struct candidates {
    enum program_kind kind;
    size_t count;
    int pid; /* Of the last one. */
};

static void find_recording_descendants(int pid, struct candidates *candidates)
{
    char *children = copy_string(read_process_file(pid, "children")), *next = children, path[PATH_MAX];
    for (int child; (child = (int)strtol(next, &next, 10)) > 0;) {
        char program[PATH_MAX] = "";
        snprintf(path, sizeof path, "/proc/%d/exe", child);
        enum program_kind kind =
            readlink(path, program, sizeof program - 1) > 0 ? get_program_kind(program) : PROGRAM_USER;
        find_dump_queue(child, path);
        if (path[0] && kind >= candidates->kind)
            *candidates = (struct candidates){kind, kind == candidates->kind ? candidates->count + 1 : 1, child};
        find_recording_descendants(child, candidates);
    }
    free(children);
}

/* Replaces the `*pid` of a `stowage run` by that of its program, and finds its queue. Prints the reason for a failure.
 */
static bool resolve_target(int *pid, char queue_path[static PATH_MAX])
{
    struct candidates candidates = {PROGRAM_LAUNCHER, .pid = *pid};
    if (strcmp(read_process_file(*pid, "comm"), "stowage\n") == 0)
        find_recording_descendants(*pid, &candidates);
    if (candidates.count > 1)
        return !print_error("process %d runs %zu programs: give the pid of one, such as %d", *pid, candidates.count,
                            candidates.pid);
    int error = find_dump_queue(*pid = candidates.pid, queue_path);
    if (queue_path[0])
        return true;
    if (error == ESRCH || error == ENOENT)
        return !print_error("there is no running process %d on this node", *pid);
    if (error)
        return !print_error("cannot access process %d: %s; only its owner can request a dump", *pid, strerror(error));
    return !print_error("process %d is not recording: it is a forked child, or was started with neither `stowage run` "
                        "nor STOWAGE_RECORD",
                        *pid);
}

/* Makes `pattern` absolute, because the process has a different working directory. Prints the reason for a failure. */
static bool set_request_path(struct dump_request *request, const char *pattern)
{
    char path[PATH_MAX], scratch[PATH_MAX];
    snprintf(path, sizeof path, "%s", pattern);
    /* The process would write to its own /dev/stdout. */
    if (strcmp(pattern, "-") == 0 || (resolve_symlinks(path, scratch) && is_stream_path(path)))
        return !print_error("cannot write the dump to %s: it is not a regular file", pattern);
    if (pattern[0] != '/' && !getcwd(path, sizeof path))
        return !print_error("cannot find the working directory: %s", strerror(errno));
    size_t length = 0;
    for (const char *next = pattern[0] == '/' ? "" : path; *next && length + 2 < PATH_MAX; next++)
        length += (size_t)snprintf(request->text + length, 3, "%s%c", *next == '%' ? "%" : "", *next);
    if ((size_t)snprintf(request->text + length, PATH_MAX - length, "%s%s", length ? "/" : "", pattern) >=
        PATH_MAX - length)
        return !print_error("cannot write the dump to %.200s: %s", pattern, strerror(ENAMETOOLONG));
    return true;
}

/* Returns NULL when the request at `offset` of `fd` is finished. Otherwise returns the reason why it will not be. */
static const char *wait_for_dump(int pid, const char *queue_path, int fd, off_t offset)
{
    for (uint64_t waited_ms = 0;; waited_ms += POLL_INTERVAL_MS) {
        enum dump_state state = DUMP_REQUESTED;
        struct stat opened, current;
        bool is_queue_open =
            fstat(fd, &opened) == 0 && stat(queue_path, &current) == 0 && opened.st_ino == current.st_ino;
        (void)!pread(fd, &state, sizeof state, offset);
        if (state == DUMP_WRITTEN || state == DUMP_FAILED)
            return NULL;
        if (!is_queue_open)
            return "it has exited, or closed the descriptor for requests";
        if (state == DUMP_REQUESTED && read_process_state(pid) == 'T')
            return "it is stopped; continue it with SIGCONT";
        if (state == DUMP_REQUESTED && waited_ms >= START_TIMEOUT_MS)
            return "it did not respond within 30 s; a debugger or an earlier dump may be blocking it";
        usleep(POLL_INTERVAL_MS * 1000);
    }
}

static int request_dump(int pid, const char *queue_path, struct dump_request *request)
{
    int fd = open(queue_path, O_RDWR | O_APPEND | O_CLOEXEC);
    if (fd < 0 || write(fd, request, sizeof *request) != sizeof *request)
        return print_error("cannot send the request to process %d: %s", pid, strerror(errno));
    off_t offset = lseek(fd, 0, SEEK_CUR) - (off_t)sizeof *request;
    const char *cause = wait_for_dump(pid, queue_path, fd, offset);
    /* With O_APPEND, pwrite() would ignore `offset`. */
    if (cause && fcntl(fd, F_SETFL, 0) == 0)
        (void)!pwrite(fd, &(enum dump_state){DUMP_CANCELLED}, sizeof request->state, offset);
    (void)!pread(fd, request, sizeof *request - 1, offset);
    close(fd);
    if (cause || request->state != DUMP_WRITTEN)
        return print_error("no dump of process %d: %s", pid, cause ? cause : request->text);
    print_escaped(stdout, request->text, "");
    putchar('\n');
    return 0;
}

int execute_dump_command(int argc, char **argv)
{
    static const struct option options[] = {
        {"orphans", no_argument, NULL, 'r'}, {"output", required_argument, NULL, 'o'}, OPTION_HELP, {}};
    struct dump_request request = {.state = DUMP_REQUESTED};
    const char *pattern = "";
    for (int option; (option = get_next_option(argc, argv, ":ho:", options, help)) != -1;) {
        request.with_orphans |= option == 'r';
        pattern = option == 'o' ? optarg : pattern;
    }
    uint64_t number;
    if (!pattern[0] || argc - optind != 1 || !parse_number(make_slice(argv[optind]), INT_MAX, &number))
        exit_with_usage_error(argv[0], "dump needs one pid, and -o with the file to write");
    int pid = (int)number;
    char queue_path[PATH_MAX];
    return set_request_path(&request, pattern) && resolve_target(&pid, queue_path)
               ? request_dump(pid, queue_path, &request)
               : EXIT_ERROR;
}
