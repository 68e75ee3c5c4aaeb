#include "format/format.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

constexpr int MAX_SYMLINK_DEPTH = 40;
constexpr size_t FIELD_CAPACITY = 128;

static bool fail_with_errno(int error)
{
    errno = error;
    return false;
}

/* Inserts `length` bytes into `path` before `position`. */
static bool insert_into_path(char *path, char *position, const char *bytes, size_t length)
{
    size_t rest = strlen(position) + 1;
    if ((size_t)(position - path) + length + rest > PATH_MAX)
        return fail_with_errno(ENAMETOOLONG);
    memmove(position + length, position, rest);
    memcpy(position, bytes, length);
    return true;
}

/* Returns the field letter if `pattern` starts with %p, %r, %j, %h or %%, or else '\0'. */
static char get_field_letter(const char *pattern)
{
    if (pattern[0] == '%' && strchr("prjh%", pattern[1]))
        return pattern[1];
    return '\0';
}

static const char *get_job_id(void)
{
    static const char *const names[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *id = secure_getenv(names[i]);
        if (id && *id)
            return id;
    }
    return "0";
}

/* Writes the value of `field` to `expansion`, replacing slashes so that it stays within one path component. */
static void format_field(char expansion[FIELD_CAPACITY], char field, struct path_fields fields)
{
    if (field == 'p' || field == 'r')
        (void)snprintf(expansion, FIELD_CAPACITY, "%ld", field == 'p' ? fields.pid : fields.rank);
    else if (field == 'j')
        (void)snprintf(expansion, FIELD_CAPACITY, "%s", get_job_id());
    else if (gethostname(expansion, FIELD_CAPACITY - 1) != 0)
        memcpy(expansion, "unknown", sizeof "unknown");
    for (char *slash = expansion; (slash = strchr(slash, '/'));)
        *slash = '_';
}

bool append_path_pattern(char *path, const char *pattern, struct path_fields fields)
{
    char *end = strchr(path, '\0');
    for (bool has_field = false; *pattern; pattern += get_field_letter(pattern) ? 2 : 1) {
        char expansion[FIELD_CAPACITY] = {*pattern}, field = get_field_letter(pattern);
        if (field && field != '%') {
            format_field(expansion, field, fields);
            has_field = true;
        }
        /* EEXIST is expected, because ranks race to create the directory. */
        if (*pattern == '/' && has_field && mkdir(path, 0777) != 0 && errno != EEXIST)
            return false;
        if (!insert_into_path(path, end, expansion, strlen(expansion)))
            return false;
        end += strlen(expansion);
    }
    return true;
}

const char *find_first_path_field(const char *pattern)
{
    for (; *pattern; pattern += get_field_letter(pattern) ? 2 : 1)
        if (get_field_letter(pattern) && get_field_letter(pattern) != '%')
            return pattern;
    return NULL;
}

bool has_path_field(const char *pattern, char letter)
{
    while (*pattern && get_field_letter(pattern) != letter)
        pattern += get_field_letter(pattern) ? 2 : 1;
    return *pattern != '\0';
}

bool add_path_qualifier(char *path, const char *qualifier, long number)
{
    char tag[64], *name = basename(path), *dot = strrchr(name, '.');
    (void)snprintf(tag, sizeof tag, ".%s%ld", qualifier, number);
    return insert_into_path(path, dot && dot != name ? dot : strchr(name, '\0'), tag, strlen(tag));
}

/* A symbolic link in /proc, such as the target of /dev/stdout, names an open file rather than the path it contains. */
static bool is_in_proc(const char *path)
{
    /* Test the parent directory, because the descriptor may be closed. No real path to it exceeds 255 bytes. */
    char directory[256];
    struct stat directory_status, proc_status;
    int length = snprintf(directory, sizeof directory, "%.*s.", (int)(basename(path) - path), path);
    return length < (int)sizeof directory && stat(directory, &directory_status) == 0 &&
           stat("/proc/self", &proc_status) == 0 && directory_status.st_dev == proc_status.st_dev;
}

/* realpath() is unsuitable: a link to a scratch disk may point to a file that does not exist yet. */
bool resolve_symlinks(char *path, char *scratch)
{
    for (int links = 0; links < MAX_SYMLINK_DEPTH; links++) {
        ssize_t length = readlink(path, scratch, PATH_MAX);
        if (length <= 0 || is_in_proc(path))
            return true;
        char *position = scratch[0] == '/' ? path : basename(path);
        if (position - path + length >= PATH_MAX)
            return fail_with_errno(ENAMETOOLONG);
        memcpy(position, scratch, (size_t)length);
        position[length] = '\0';
    }
    return fail_with_errno(ELOOP);
}

bool is_stream_path(const char *path)
{
    struct stat file;
    return is_in_proc(path) || (stat(path, &file) == 0 && !S_ISREG(file.st_mode));
}

int find_open_descriptor(const char *path)
{
    struct stat path_status, fd_status;
    int fd = is_in_proc(path) ? (int)strtol(basename(path), NULL, 10) : -1;
    bool is_same_file = fd >= 0 && stat(path, &path_status) == 0 && fstat(fd, &fd_status) == 0 &&
                        path_status.st_dev == fd_status.st_dev && path_status.st_ino == fd_status.st_ino;
    return is_same_file && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY ? fd : -1;
}
