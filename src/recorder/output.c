/* Buffered output to a file that is published atomically, or to a stream. */
#include "recorder/recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr unsigned POLL_INTERVAL_MS = 10;

/* Stores errno in `output->error` unless an earlier error is there. Returns false. */
static bool set_output_error(struct output_file *output)
{
    if (!output->error)
        output->error = errno;
    return false;
}

static int get_current_rank(void)
{
    return get_settings()->rank < 0 ? 0 : get_settings()->rank;
}

/* Expands `pattern` to an absolute path, because the program may change its working directory later. */
static bool expand_output_path(struct output_file *output, const char *pattern)
{
    char *path = output->file.path;
    if (pattern[0] != '/' && getcwd(path, PATH_MAX - 1))
        memcpy(strchr(path, '\0'), "/", sizeof "/");
    else
        path[0] = '\0';
    output->has_rank = has_path_field(pattern, 'r');
    output->has_pid = has_path_field(pattern, 'p');
    return append_path_pattern(path, pattern, (struct path_fields){.pid = getpid(), .rank = get_current_rank()});
}

/* Opens a stream in non-blocking mode, so that a pipe without a reader causes an error instead of a hang. */
static bool open_stream_output(struct output_file *output)
{
    struct atomic_file *file = &output->file;
    output->is_stream = file->is_published = true;
    file->is_recording = false;
    if (!reopen_atomic_file(file, O_WRONLY | O_NONBLOCK))
        return false;
    /* Share the file offset of a redirected descriptor. Not for a pipe, which would lose O_NONBLOCK. */
    struct stat status;
    int fd = find_open_descriptor(file->path);
    if (fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode))
        dup3(fd, file->fd, O_CLOEXEC);
    return true;
}

bool open_output(struct output_file *output, const char *pattern)
{
    struct atomic_file *file = &output->file;
    file->fd = -1;
    if (!expand_output_path(output, pattern) || !resolve_symlinks(file->path, file->temporary_path))
        return set_output_error(output);
    if (is_stream_path(file->path))
        return open_stream_output(output) || set_output_error(output);
    if (realpath(file->path, file->temporary_path))
        memcpy(file->path, file->temporary_path, strlen(file->temporary_path) + 1);
    return create_atomic_file(file) || set_output_error(output);
}

bool open_replacement_output(struct output_file *output, const struct output_file *original)
{
    memcpy(output->file.path, original->file.path, PATH_MAX);
    output->file.is_recording = original->file.is_recording;
    return create_atomic_file(&output->file) || set_output_error(output);
}

/* Reopens the file if the program has closed its descriptor. */
static bool ensure_descriptor(struct output_file *output)
{
    return is_descriptor_valid(&output->file) ||
           reopen_atomic_file(&output->file, output->is_stream ? O_WRONLY | O_NONBLOCK : O_RDWR) ||
           set_output_error(output);
}

/* Counts the timeout in poll intervals, so that repeated signals cannot restart it indefinitely. */
static void write_output_buffer(struct output_file *output)
{
    unsigned waited_ms = 0;
    for (size_t offset = 0; offset < output->length && !output->error;) {
        ssize_t written = write_without_signals(output->file.fd, output->buffer + offset, output->length - offset);
        if (written >= 0) {
            offset += (size_t)written;
            waited_ms = 0;
        } else if (errno == EAGAIN && (output->write_timeout_ms == 0 || waited_ms < output->write_timeout_ms)) {
            poll(&(struct pollfd){.fd = output->file.fd, .events = POLLOUT}, 1, POLL_INTERVAL_MS);
            waited_ms += POLL_INTERVAL_MS;
        } else if (errno != EINTR) {
            set_output_error(output);
        }
    }
}

void flush_output_nonblocking(struct output_file *output)
{
    if (!output->is_stream || output->error || output->length == 0 || !ensure_descriptor(output)) {
        flush_output(output);
        return;
    }
    ssize_t written = write_without_signals(output->file.fd, output->buffer, output->length);
    if (written < 0 && errno != EAGAIN)
        flush_output(output);
    if (written <= 0)
        return;
    output->written += (size_t)written;
    output->length -= (size_t)written;
    memmove(output->buffer, output->buffer + written, output->length);
}

void mark_output_stopped(struct output_file *output)
{
    if (!output->is_stream && is_descriptor_valid(&output->file))
        write_stop_line(output->file.fd, describe_output_error(output));
}

bool flush_output(struct output_file *output)
{
    if (!output->error && output->length > 0 && ensure_descriptor(output))
        write_output_buffer(output);
    output->written += output->length;
    output->length = 0;
    return !output->error;
}

bool publish_replacement_output(struct output_file *output)
{
    return flush_output(output) && (publish_atomic_file(&output->file, REPLACE_ANY_FILE) || set_output_error(output));
}

bool publish_output(struct output_file *output)
{
    struct atomic_file *file = &output->file;
    if (!flush_output(output) || output->is_stream)
        return !output->error;
    bool may_collide_with_rank = get_settings()->rank >= 0 && !output->has_rank;
    if (publish_atomic_file(file, KEEP_ACTIVE_RECORDING | (may_collide_with_rank ? KEEP_OTHER_RANK : 0)))
        return true;
    if (errno == EEXIST && add_path_qualifier(file->path, "rank", get_current_rank()) &&
        publish_atomic_file(file, KEEP_ACTIVE_RECORDING))
        return true;
    if (errno == EBUSY && add_path_qualifier(file->path, "pid", getpid()) &&
        publish_atomic_file(file, REPLACE_ANY_FILE))
        return true;
    return set_output_error(output);
}

bool publish_numbered_output(struct output_file *output, unsigned *last_number)
{
    struct atomic_file *file = &output->file;
    if (!flush_output(output) || output->is_stream)
        return !output->error;
    /* Without its own qualifier, each rank would have to try every number that the other ranks have taken. */
    if (get_settings()->rank >= 0 && !output->has_rank && !output->has_pid &&
        !add_path_qualifier(file->path, "rank", get_current_rank()))
        return set_output_error(output);
    char base_path[PATH_MAX];
    memcpy(base_path, file->path, PATH_MAX);
    do {
        memcpy(file->path, base_path, PATH_MAX);
        if (add_path_qualifier(file->path, "", ++*last_number) && publish_atomic_file(file, KEEP_ANY_FILE))
            return true;
    } while (errno == EEXIST);
    return set_output_error(output);
}

const char *describe_output_error(const struct output_file *output)
{
    if (output->error == EAGAIN)
        return "its reader has stopped reading";
#if __GLIBC_PREREQ(2, 32)
    return strerrordesc_np(output->error);
#else
    return strerror(output->error);
#endif
}
