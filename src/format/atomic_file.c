/* Atomic file publication, and writes that cannot harm the program. */
#include "format/format.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define THREAD_FD_DIRECTORY "/proc/thread-self/fd/"

constexpr int MIN_HIGH_DESCRIPTOR = 512;

/* The header line gives a file's `kind` and `rank` within this many bytes. */
constexpr size_t HEADER_PREFIX_SIZE = 128;

int move_to_high_descriptor(int low_fd)
{
    if (low_fd < 0)
        return -1;
    int fd = fcntl(low_fd, F_DUPFD_CLOEXEC, MIN_HIGH_DESCRIPTOR);
    if (fd < 0)
        fd = fcntl(low_fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    PRESERVE_ERRNO();
    close(low_fd);
    return fd;
}

int open_high_descriptor(const char *path, int flags)
{
    return move_to_high_descriptor(open(path, flags | O_CLOEXEC | O_NOCTTY, 0666));
}

static bool open_for_appending(struct atomic_file *file, const char *path, int flags)
{
    struct stat status;
    file->fd = open_high_descriptor(path, flags | O_APPEND);
    if (file->fd < 0 || fstat(file->fd, &status) != 0)
        return false;
    file->device = status.st_dev;
    file->inode = status.st_ino;
    /* A failure is ignored, because some file systems do not support locks. */
    if (file->is_recording)
        flock(file->fd, LOCK_EX | LOCK_NB);
    return true;
}

bool reopen_atomic_file(struct atomic_file *file, int flags)
{
    return open_for_appending(file, file->is_published ? file->path : file->temporary_path, flags);
}

bool is_descriptor_valid(const struct atomic_file *file)
{
    struct stat status;
    return fstat(file->fd, &status) == 0 && status.st_dev == file->device && status.st_ino == file->inode;
}

bool create_atomic_file(struct atomic_file *file)
{
    /* The pid alone is not unique on a file system that several hosts share. */
    uint64_t nonce = (uint64_t)time(nullptr);
    (void)!getrandom(&nonce, sizeof nonce, GRND_NONBLOCK);
    int directory_length = (int)(basename(file->path) - file->path);
    file->fd = -1;
    if (snprintf(file->temporary_path, PATH_MAX, "%.*s.stowage-%d-%016" PRIx64, directory_length, file->path, getpid(),
                 nonce) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    /* O_TMPFILE leaves nothing behind if the process is killed, but some file systems do not support it. */
    char *after_dot = file->temporary_path + directory_length + 1, saved_byte = *after_dot;
    *after_dot = '\0';
    file->is_anonymous =
        access(THREAD_FD_DIRECTORY, X_OK) == 0 && open_for_appending(file, file->temporary_path, O_RDWR | O_TMPFILE);
    *after_dot = saved_byte;
    return file->is_anonymous || reopen_atomic_file(file, O_RDWR | O_CREAT | O_EXCL);
}

/* Links an anonymous file at `file->temporary_path`, because rename() needs a source path. */
static bool ensure_temporary_path(struct atomic_file *file)
{
    if (!file->is_anonymous)
        return true;
    if (!is_descriptor_valid(file)) {
        errno = EBADF;
        return false;
    }
    char fd_path[sizeof THREAD_FD_DIRECTORY + 16];
    (void)snprintf(fd_path, sizeof fd_path, THREAD_FD_DIRECTORY "%d", file->fd);
    file->is_anonymous = linkat(AT_FDCWD, fd_path, AT_FDCWD, file->temporary_path, AT_SYMLINK_FOLLOW) != 0;
    return !file->is_anonymous;
}

struct file_header {
    long rank; /* 0 if the file has no `rank` key. */
    bool is_recording;
};

static struct file_header read_file_header(const char *path)
{
    static const char rank_key[] = ",\"rank\":";
    char prefix[HEADER_PREFIX_SIZE] = "";
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0) {
        (void)!read(fd, prefix, sizeof prefix - 1);
        close(fd);
    }
    const char *rank = strstr(prefix, rank_key);
    return (struct file_header){rank ? strtol(rank + strlen(rank_key), nullptr, 10) : 0,
                                strstr(prefix, "\"recording\"") != nullptr};
}

/* Returns true if another process has replaced the file at `path` since `fd` was opened on it. */
static bool is_file_replaced(int fd, const char *path)
{
    struct stat opened, current;
    return fstat(fd, &opened) == 0 &&
           (lstat(path, &current) != 0 || current.st_dev != opened.st_dev || current.st_ino != opened.st_ino);
}

/*
 * Replaces the file at `file->path` unless it is locked. A recording holds an exclusive lock on the old file during the
 * rename, so that only one of several racing jobs gets the path. Dumps may replace each other, so they share the lock.
 */
static bool replace_unless_locked(struct atomic_file *file)
{
    int fd = open(file->path, (file->is_recording ? O_RDWR : O_RDONLY) | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return rename(file->temporary_path, file->path) == 0;
    bool is_locked = flock(fd, (file->is_recording ? LOCK_EX : LOCK_SH) | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    bool is_busy = file->is_recording ? is_locked || is_file_replaced(fd, file->path)
                                      : is_locked && read_file_header(file->path).is_recording;
    errno = EBUSY;
    bool is_renamed = !is_busy && rename(file->temporary_path, file->path) == 0;
    PRESERVE_ERRNO();
    close(fd);
    return is_renamed;
}

static bool move_to_destination(struct atomic_file *file, enum publish_rule rules)
{
    /* If several processes race for a free path, link() succeeds for exactly one, even on NFS. */
    if (link(file->temporary_path, file->path) == 0) {
        unlink(file->temporary_path);
        return true;
    }
    /* On a file system without hard links, errno does not show whether the path exists. */
    bool exists = errno == EEXIST || access(file->path, F_OK) == 0;
    if (exists &&
        ((rules & KEEP_ANY_FILE) || ((rules & KEEP_OTHER_RANK) && read_file_header(file->path).rank !=
                                                                      read_file_header(file->temporary_path).rank))) {
        errno = EEXIST;
        return false;
    }
    return rules & KEEP_ACTIVE_RECORDING ? replace_unless_locked(file) : rename(file->temporary_path, file->path) == 0;
}

bool publish_atomic_file(struct atomic_file *file, enum publish_rule rules)
{
    file->is_published = ensure_temporary_path(file) && move_to_destination(file, rules);
    return file->is_published;
}

void close_atomic_file(struct atomic_file *file)
{
    PRESERVE_ERRNO();
    if (file->fd < 0)
        return;
    if (!file->is_published)
        unlink(file->temporary_path);
    if (is_descriptor_valid(file))
        close(file->fd);
    file->fd = -1;
}

/* Discards a pending `signal_number`, unless it is in `pending_before` and therefore belongs to the program. */
static void consume_new_signal(int signal_number, const sigset_t *pending_before)
{
    sigset_t signal_set;
    sigemptyset(&signal_set);
    sigaddset(&signal_set, signal_number);
    if (!sigismember(pending_before, signal_number))
        sigtimedwait(&signal_set, NULL, &(struct timespec){0});
}

ssize_t write_without_signals(int fd, const void *bytes, size_t length)
{
    sigset_t fatal_signals, previous_mask, pending;
    sigemptyset(&fatal_signals);
    sigaddset(&fatal_signals, SIGPIPE);
    sigaddset(&fatal_signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &fatal_signals, &previous_mask);
    sigpending(&pending);
    ssize_t written = write(fd, bytes, length);
    int error = errno;
    /* If a pipe closes during the write, write() returns a short count and also raises SIGPIPE. */
    if (written != (ssize_t)length) {
        consume_new_signal(SIGPIPE, &pending);
        consume_new_signal(SIGXFSZ, &pending);
    }
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
    errno = error;
    return written;
}

/* Returns the offset just past the last newline before `end`, or 0 if there is none. */
static off_t find_previous_line_end(int fd, off_t end)
{
    char buffer[512];
    while (end > 0) {
        size_t length = end < (off_t)sizeof buffer ? (size_t)end : sizeof buffer;
        end -= (off_t)length;
        if (pread(fd, buffer, length, end) != (ssize_t)length)
            return 0;
        const char *newline = memrchr(buffer, '\n', length);
        if (newline)
            return end + (newline - buffer) + 1;
    }
    return 0;
}

void write_stop_line(int fd, const char *cause)
{
    char line[128];
    int length = snprintf(line, sizeof line, "{\"type\":\"stop\",\"cause\":\"%.80s\"}\n", cause);
    off_t size = lseek(fd, 0, SEEK_END), complete_size = find_previous_line_end(fd, size), offset = complete_size;
    /*
     * If the incomplete tail is too short, overwrite complete lines too. The line must then end within the part that a
     * live reader has consumed, or that reader would parse a fragment of it.
     */
    if (size - complete_size < length)
        offset = find_previous_line_end(fd, complete_size - length);
    offset = offset > 0 ? offset : complete_size;
    if (offset > 0 && fcntl(fd, F_SETFL, 0) == 0 && lseek(fd, offset, SEEK_SET) == offset &&
        (size < offset + length || ftruncate(fd, offset + length) == 0))
        write_without_signals(fd, line, (size_t)length);
}
