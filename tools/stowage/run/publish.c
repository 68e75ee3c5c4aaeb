/* Publishes symbolized copies of the raw recordings, which can be read without the program's binaries. */
#include "run/run.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uthash.h>

/* The state of a published record file. All zeros if it does not exist. */
struct mirror {
    char *target;       /* The file's path with symbolic links resolved. */
    struct stat status; /* The file's identity and size after the last update. */
    int lock_fd;        /* Holds the lock that stops other jobs from replacing the file, or 0. */
    long pid;           /* The process whose raw recording the file follows. 0 forces a rewrite. */
    ino_t source_inode;
    struct rewrite_progress progress;
};

struct record_file {
    char *path;          /* The expanded --record pattern, and the key in `record_files`. */
    unsigned last_round; /* The last value of `current_round` in which a recording was assigned to `path`. */
    struct mirror mirror;
    UT_hash_handle hh;
};

static struct record_file *record_files;
static unsigned current_round;
static long lock_count;

static bool has_rank_or_pid_field(const struct job *job)
{
    return has_path_field(job->record, 'r') || has_path_field(job->record, 'p');
}

static bool is_file_at_path(const char *path, const struct stat *file)
{
    struct stat found;
    return path && lstat(path, &found) == 0 && found.st_dev == file->st_dev && found.st_ino == file->st_ino;
}

static struct record_file *get_record_file(const char *path)
{
    struct record_file *file;
    HASH_FIND_STR(record_files, path, file);
    if (!file) {
        file = allocate_zeroed(1, sizeof *file);
        file->path = copy_string(path);
        HASH_ADD_KEYPTR(hh, record_files, file->path, (unsigned)strlen(path), file);
    }
    return file;
}

/* Returns the record file whose path is that of `file` plus `qualifier` and `number`, or NULL if that is too long. */
static struct record_file *get_suffixed_record_file(const struct record_file *file, const char *qualifier, long number)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s", file->path);
    return add_path_qualifier(path, qualifier, number) ? get_record_file(path) : NULL;
}

/* Continues the symbolized copy of the raw recording `in` at `progress`, and closes `out`. `out` may be NULL. */
static bool rewrite_and_close(const struct job *job, long pid, FILE *in, FILE *out, struct rewrite_progress *progress)
{
    bool succeeded = out && rewrite_recording(job, pid, in, out, progress);
    return out && fclose(out) == 0 && succeeded;
}

/* Creates `file`, and writes the symbolized copy of `in` to it. `file` stays open and unpublished. */
static bool write_atomic_recording(const struct job *job, long pid, FILE *in, struct atomic_file *file,
                                   struct rewrite_progress *progress)
{
    int fd = create_atomic_file(file) ? fcntl(file->fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;
    return fd >= 0 && rewrite_and_close(job, pid, in, fdopen(fd, "a"), progress);
}

static void close_raw_recording(FILE *in)
{
    PRESERVE_ERRNO();
    if (in)
        fclose(in);
}

static void release_mirror(struct mirror *mirror)
{
    if (mirror->lock_fd) {
        close(mirror->lock_fd);
        lock_count--;
    }
    free(mirror->target);
    *mirror = (struct mirror){};
}

/* Adds a hard link to the raw recording, so that a file that replaces it cannot reuse its inode number. */
static void pin_recording_inode(const struct job *job, long pid)
{
    char *recording = build_process_file_path(job, pid, FILE_RECORDING);
    char *pinned_path = build_process_file_path(job, pid, ".pinned");
    unlink(pinned_path);
    (void)!link(recording, pinned_path);
    free(pinned_path);
    free(recording);
}

/* Returns false if the raw recording was replaced, or if another process has modified the record file. */
static bool can_append_to_mirror(const struct mirror *mirror, long pid, const struct stat *source)
{
    struct stat current;
    return mirror->pid == pid && mirror->source_inode == source->st_ino && source->st_nlink > 1 &&
           is_file_at_path(mirror->target, &mirror->status) && stat(mirror->target, &current) == 0 &&
           current.st_size == mirror->status.st_size;
}

static bool append_to_mirror(struct mirror *mirror, const struct job *job, FILE *in)
{
    if (rewrite_and_close(job, mirror->pid, in, fopen(mirror->target, "ae"), &mirror->progress) &&
        stat(mirror->target, &mirror->status) == 0)
        return true;
    /* `progress` no longer matches the file, so the next update rewrites it. If that fails too, the stop line stays. */
    mirror->pid = 0;
    const char *cause = strerror(errno);
    PRESERVE_ERRNO();
    int fd = open(mirror->target, O_RDWR | O_CLOEXEC);
    if (fd >= 0) {
        write_stop_line(fd, cause);
        close(fd);
    }
    return false;
}

static enum publish_rule choose_publish_rules(const struct job *job, const struct mirror *mirror, const char *target)
{
    if (mirror->lock_fd && is_file_at_path(target, &mirror->status))
        return REPLACE_ANY_FILE;
    /* Ranks on different nodes can have the same pid, so %p alone does not separate their files. */
    bool may_collide_with_rank = has_path_field(job->record, 'p') && !has_path_field(job->record, 'r');
    return KEEP_ACTIVE_RECORDING | (may_collide_with_rank ? KEEP_OTHER_RANK : 0);
}

/* Rewrites `file` from the start. If `file->path` is a symbolic link, replaces its target and keeps the link. */
static bool replace_mirror(struct record_file *file, const struct job *job, long pid, FILE *in, ino_t source_inode)
{
    pin_recording_inode(job, pid);
    file->mirror.pid = 0;
    struct atomic_file output = {.fd = -1, .is_recording = true};
    struct mirror next = {.pid = pid, .source_inode = source_inode};
    (void)snprintf(output.path, sizeof output.path, "%s", file->path);
    if (!resolve_symlinks(output.path, output.temporary_path) ||
        !write_atomic_recording(job, pid, in, &output, &next.progress) || fstat(output.fd, &next.status) != 0 ||
        !publish_atomic_file(&output, choose_publish_rules(job, &file->mirror, output.path))) {
        close_atomic_file(&output);
        return false;
    }
    release_mirror(&file->mirror);
    next.target = copy_string(output.path);
    /* Each lock uses a descriptor. A job with this many files has pids in their names, so it can do without locks. */
    if (lock_count < sysconf(_SC_OPEN_MAX) / 8) {
        next.lock_fd = output.fd;
        lock_count++;
    } else {
        close_atomic_file(&output);
    }
    file->mirror = next;
    return true;
}

/*
 * Appends the new lines of process `pid` to `file`, or replaces `file` atomically if the raw recording was replaced.
 * Sets errno on failure: to EEXIST if another rank has the path, or to EBUSY if another running job has it.
 */
static bool update_record_file(struct record_file *file, const struct job *job, long pid)
{
    struct stat source;
    FILE *in = open_raw_recording(job, pid);
    bool succeeded =
        in && fstat(fileno(in), &source) == 0 &&
        (can_append_to_mirror(&file->mirror, pid, &source) ? append_to_mirror(&file->mirror, job, in)
                                                           : replace_mirror(file, job, pid, in, source.st_ino));
    close_raw_recording(in);
    if (succeeded || (errno != EBUSY && errno != EEXIST))
        file->last_round = current_round;
    return succeeded;
}

/* Saves the recording in `*file`. If this or another job uses that path, changes `*file` to the path with ".pidN". */
static bool save_with_pid_fallback(const struct job *job, long pid, struct record_file **file)
{
    struct record_file *preferred = *file, *fallback = get_suffixed_record_file(preferred, "pid", pid);
    if (!fallback)
        return false;
    if (preferred->last_round != current_round && fallback->mirror.pid != pid) {
        bool succeeded = update_record_file(preferred, job, pid);
        if (succeeded || errno != EBUSY)
            return succeeded;
        if (fallback->last_round == 0)
            print_error("another job is recording to %s, so this one uses %s", preferred->path, fallback->path);
    }
    return update_record_file(*file = fallback, job, pid);
}

/*
 * If the pattern has neither %r nor %p, only rank 0 gets the unqualified path. With %p alone, any rank gets it, unless
 * another rank with the same pid took it first. Other ranks get the path with ".rankN".
 */
static bool save_with_rank_fallback(const struct job *job, struct process_recording recording,
                                    struct record_file **file)
{
    struct record_file *ranked = get_suffixed_record_file(*file, "rank", recording.rank);
    if (!ranked)
        return false;
    if ((recording.rank == 0 || has_rank_or_pid_field(job)) && ranked->mirror.pid != recording.pid) {
        bool succeeded = save_with_pid_fallback(job, recording.pid, file);
        if (succeeded || errno != EEXIST)
            return succeeded;
    }
    *file = ranked;
    return save_with_pid_fallback(job, recording.pid, file);
}

/* Returns NULL and sets errno on failure. Blocks until a named pipe has a reader. */
static FILE *open_record_stream(const char *path)
{
    int inherited_fd = find_open_descriptor(path);
    int opened_fd = inherited_fd >= 0 ? inherited_fd : open(path, O_WRONLY | O_APPEND | O_NOCTTY | O_CLOEXEC);
    if (opened_fd < 0)
        return NULL;
    int fd = fcntl(opened_fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (inherited_fd < 0)
        close(opened_fd);
    return fd < 0 ? NULL : fdopen(fd, "w");
}

/* Writes the whole recording of `pid` to `job->stream`, or else to the stream at `path`. */
static bool write_to_stream(const struct job *job, long pid, const char *path)
{
    struct rewrite_progress progress = {};
    FILE *in = open_raw_recording(job, pid);
    bool succeeded = in && (job->stream ? rewrite_recording(job, pid, in, job->stream, &progress)
                                        : rewrite_and_close(job, pid, in, open_record_stream(path), &progress));
    close_raw_recording(in);
    return succeeded;
}

/* The --record path of one process. */
struct destination {
    char path[PATH_MAX];   /* With its fields expanded. */
    char target[PATH_MAX]; /* With symbolic links resolved too. */
};

static bool resolve_destination(const char *pattern, struct process_recording recording, struct destination *to)
{
    char scratch[PATH_MAX];
    struct path_fields fields = {.pid = recording.pid, .rank = recording.rank};
    to->path[0] = '\0';
    if (!append_path_pattern(to->path, pattern, fields))
        return false;
    memcpy(to->target, to->path, sizeof to->target);
    return resolve_symlinks(to->target, scratch);
}

/* Returns the record file, or NULL on failure or for a stream. A stream is written once, after the program exits. */
static struct record_file *save_recording(const struct job *job, struct process_recording recording, bool *all_saved)
{
    struct destination to;
    struct record_file *file = NULL;
    bool succeeded = resolve_destination(job->record, recording, &to) || job->stream;
    if (succeeded && !job->stream && !is_stream_path(to.target)) {
        file = get_record_file(to.path);
        succeeded = save_with_rank_fallback(job, recording, &file);
    } else if (succeeded && job->has_exited) {
        succeeded = write_to_stream(job, recording.pid, to.target);
    }
    if (!succeeded && job->has_exited)
        print_error("cannot write %s: %s", file ? file->path : to.path, strerror(errno));
    *all_saved &= succeeded;
    return succeeded ? file : NULL;
}

/* Replaces the raw recording at `path`, so that the run directory has a symbolized file if this process is killed. */
static bool symbolize_in_place(const struct job *job, long pid, const char *path, struct rewrite_progress *progress)
{
    struct atomic_file output = {.fd = -1};
    (void)snprintf(output.path, sizeof output.path, "%s", path);
    FILE *in = open_raw_recording(job, pid);
    bool succeeded =
        in && write_atomic_recording(job, pid, in, &output, progress) && publish_atomic_file(&output, REPLACE_ANY_FILE);
    if (!succeeded)
        print_error("cannot write %s: %s", path, strerror(errno));
    close_atomic_file(&output);
    close_raw_recording(in);
    return succeeded;
}

static void add_published_recording(struct published_recordings *result, const struct job *job, long pid,
                                    const struct record_file *file)
{
    struct rewrite_progress progress = file ? file->mirror.progress : (struct rewrite_progress){0};
    char *path = file ? copy_string(file->mirror.target) : build_process_file_path(job, pid, FILE_RECORDING);
    result->is_complete &= file || symbolize_in_place(job, pid, path, &progress);
    result->is_complete &= is_process_fully_recorded(job, pid, progress.has_end);
    APPEND(result->paths, result->count, path);
}

static struct published_recordings publish_recordings(const struct job *job)
{
    struct process_recording *recordings = NULL;
    size_t count = select_recordings(job, &recordings);
    struct published_recordings result = {.is_complete = count > 0, .is_saved = count > 0};
    current_round++;
    for (size_t i = 0; i < count; i++) {
        struct record_file *file = job->record ? save_recording(job, recordings[i], &result.is_saved) : NULL;
        if (job->has_exited)
            add_published_recording(&result, job, recordings[i].pid, file);
    }
    /* Delete the files of processes that are no longer selected, such as a shell that has since started the program. */
    for (struct record_file *file = record_files; file && count > 0; file = file->hh.next) {
        if (file->last_round == current_round)
            continue;
        if (is_file_at_path(file->mirror.target, &file->mirror.status))
            unlink(file->mirror.target);
        release_mirror(&file->mirror);
    }
    free(recordings);
    return result;
}

void publish_partial_recordings(const struct job *job)
{
    publish_recordings(job);
}

struct published_recordings publish_final_recordings(const struct job *job)
{
    struct published_recordings result = publish_recordings(job);
    result.is_complete &= !is_any_recording_missing(job) && !has_only_launchers(job);
    return result;
}

char *get_recording_location(const struct job *job)
{
    const char *last = NULL;
    size_t count = 0;
    for (const struct record_file *file = record_files; file; file = file->hh.next) {
        count += file->mirror.target != NULL;
        last = file->mirror.target ? file->path : last;
    }
    return count == 1 ? copy_string(last) : format_string("%s/*" FILE_RECORDING, job->directory);
}

/*
 * A directory whose name has a field is created later, so only its parent can be checked. Returns a new path in that
 * parent, or NULL if `pattern` has no such directory.
 */
static char *build_probe_path(const char *pattern)
{
    const char *field = find_first_path_field(pattern);
    return field && strchr(field, '/') ? format_string("%.*sx", (int)(field - pattern), pattern) : NULL;
}

bool check_record_destination(struct job *job)
{
    if (!job->record)
        return true;
    struct destination to;
    char *probe_path = build_probe_path(job->record);
    bool succeeded = resolve_destination(probe_path ? probe_path : job->record, (struct process_recording){0}, &to);
    if (succeeded && !is_stream_path(to.target))
        succeeded = access(dirname(to.target), W_OK) == 0;
    else if (succeeded && !has_rank_or_pid_field(job))
        succeeded = (job->stream = open_record_stream(to.target)) != NULL;
    free(probe_path);
    if (!succeeded)
        print_error("cannot record to %s: %s", job->record, strerror(errno));
    return succeeded;
}
