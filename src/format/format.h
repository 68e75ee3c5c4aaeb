/*
 * Syntax that the library and the `stowage` command must agree on: the constants of the file format, the syntax of
 * sizes and patterns, the rules for output paths, and atomic file publication.
 *
 * The command compiles this directory too, so its files depend only on libc and base/compiler.h.
 */
#ifndef STOWAGE_FORMAT_H
#define STOWAGE_FORMAT_H

#include <limits.h>
#include <sys/types.h>

#include "base/compiler.h"

/* ---- The file format. docs/reference/format.md describes its lines. ---- */

#define FORMAT_VERSION 1

/* Maximum number of ranks in a job that a reader accepts. */
#define MAX_JOB_SIZE (1 << 22)

/* Maximum number that a reader accepts. Only a limit or the size of a failed request can exceed it. */
static constexpr uint64_t MAX_FILE_VALUE = (uint64_t)1 << 60;

/*
 * ---- The dump queue ----
 *
 * A recording process keeps a memfd open. `stowage dump` opens it through /proc/PID/fd, which the kernel allows only to
 * the process's owner and to root, and appends a request. The process updates that request in place.
 */

/* Change the number whenever `struct dump_request` changes, because the two sides may be of different releases. */
#define DUMP_QUEUE_NAME "stowage-dump-queue-1"

enum dump_state : uint8_t {
    DUMP_REQUESTED = 1,
    DUMP_CANCELLED,
    DUMP_STARTED,
    DUMP_WRITTEN,
    DUMP_FAILED
};

struct dump_request {
    enum dump_state state;
    bool with_orphans;
    char text[PATH_MAX]; /* The path pattern, until it is replaced by the dump's path or by an error message. */
};

/* ---- Values in settings and options. Parsing ignores case and surrounding whitespace. ---- */

/* A substring without leading or trailing whitespace. It is not null-terminated. */
struct string_slice {
    const char *start;
    size_t length;
};

struct string_slice make_slice(const char *string);

/* Unlike tolower(), does not depend on the locale. */
char to_ascii_lower(char letter);

/* Compares `slice` with `string`, ignoring ASCII case. */
bool is_slice_equal(struct string_slice slice, const char *string);

/* Splits `slice` at the first `separator`. If there is none, sets `*before` to `slice` and returns false. */
bool split_slice(struct string_slice slice, char separator, struct string_slice *before, struct string_slice *after);

/* Moves the first non-empty item of the comma-separated `*list` to `*item`. Returns false if there is none. */
bool pop_list_item(struct string_slice *list, struct string_slice *item);

/* Each parser returns false, with its output unchanged, if `slice` is invalid or out of range. */
bool parse_number(struct string_slice slice, uint64_t max_value, uint64_t *number);
bool parse_boolean(struct string_slice slice, bool *value);

/* Accepts "4096", "64K", "1.5 GiB" and "2GB", and "unlimited" for SIZE_MAX. */
bool parse_size(struct string_slice slice, size_t *size);

/* Returns the length of the well-formed UTF-8 character at the start of `string`, or 0 if there is none. */
size_t decode_utf8(const char *string, uint32_t *code_point);

struct size_string {
    char string[32];
};

/* Formats `bytes` as "800 B" or "1.5 MiB", independently of the locale. */
struct size_string format_short_size(uint64_t bytes);

/* Returns true if `string` matches a glob in the comma-separated `patterns`. Never calls malloc. */
bool matches_any_pattern(struct string_slice patterns, const char *string);

/* The rule of STOWAGE_SUPPRESS: matches `label`, `site` or the basename of `site`. Either string may be NULL. */
bool matches_suppression_patterns(struct string_slice patterns, const char *label, const char *site);

/*
 * ---- Output paths ----
 *
 * A non-const `path` is a buffer of PATH_MAX bytes. These functions never allocate, and set errno when they fail.
 */

struct path_fields {
    long pid;  /* Replaces %p. */
    long rank; /* Replaces %r. */
};

/*
 * Appends `pattern` to `path`, expanding %p and %r from `fields`, %j to the scheduler's job id, %h to the host name and
 * %% to a percent sign. The user cannot create a directory in advance if its name contains a field, so this creates
 * every missing directory from the first field on.
 */
bool append_path_pattern(char *path, const char *pattern, struct path_fields fields);

/* Returns a pointer to the first field in `pattern`, or NULL if it has none. */
const char *find_first_path_field(const char *pattern);

bool has_path_field(const char *pattern, char letter);

/* Inserts `qualifier` and `number` before the extension of `path`: "run.jsonl" becomes "run.rank3.jsonl". */
bool add_path_qualifier(char *path, const char *qualifier, long number);

/* Replaces `path` with the final target of its symbolic links, which need not exist. `scratch` has PATH_MAX bytes. */
bool resolve_symlinks(char *path, char *scratch);

/*
 * Returns true if the resolved `path` is a pipe, a device, or a descriptor such as /dev/stdout, even one that is open
 * on a regular file.
 */
bool is_stream_path(const char *path);

/*
 * Returns the descriptor that the resolved `path` names, if this process has it open for writing, or else -1. Callers
 * must write through that descriptor: reopening a log would create a second file offset, and the two writers would
 * overwrite each other.
 */
int find_open_descriptor(const char *path);

/*
 * ---- Atomic files ----
 *
 * A file is written under a temporary name, or under none, and then published at its destination in one step, so that
 * a reader never sees it incomplete. These functions never allocate, and set errno when they fail.
 */

/* Start with zeros, and set `path` and `is_recording`. */
struct atomic_file {
    int fd;
    bool is_recording; /* The file stays locked with flock() while it is open, so that no other job replaces it. */
    bool is_anonymous; /* Opened with O_TMPFILE, and not yet linked at `temporary_path`. */
    bool is_published;
    dev_t device; /* With `inode`, detects that the program has closed and reused `fd`. */
    ino_t inode;
    char path[PATH_MAX], temporary_path[PATH_MAX];
};

/* The existing files that publish_atomic_file() must not replace. Combine them with `|`. */
enum publish_rule : unsigned {
    REPLACE_ANY_FILE = 0,
    KEEP_ACTIVE_RECORDING = 1, /* A recording that a running process has locked. Fails with EBUSY. */
    KEEP_OTHER_RANK = 2,       /* A file whose header has a different rank. Fails with EEXIST. */
    KEEP_ANY_FILE = 4          /* Fails with EEXIST. */
};

/* Creates the temporary file in the directory of `file->path`. Call close_atomic_file() even on failure. */
bool create_atomic_file(struct atomic_file *file);

/* Moves the file to `file->path`. After EBUSY or EEXIST, the caller may change `file->path` and call it again. */
bool publish_atomic_file(struct atomic_file *file, enum publish_rule rules);

/* Opens the file for appending with `flags`: at `file->path` if it is published, or else at `file->temporary_path`. */
bool reopen_atomic_file(struct atomic_file *file, int flags);

/* Returns false if `file->fd` no longer refers to the file. Some programs close descriptors that they did not open. */
bool is_descriptor_valid(const struct atomic_file *file);

/* Closes the file, and deletes it unless it was published. */
void close_atomic_file(struct atomic_file *file);

/* Like open(), but avoids the low descriptors, which the program may expect its own next open() to return. */
int open_high_descriptor(const char *path, int flags);

/* Like open_high_descriptor(), for the open `low_fd`, which it closes. Returns -1 if `low_fd` is negative. */
int move_to_high_descriptor(int low_fd);

/* Like write(), but never terminates the program with SIGPIPE or SIGXFSZ. */
ssize_t write_without_signals(int fd, const void *bytes, size_t length);

/*
 * Ends a recording with a `stop` line after a write has failed. The disk may be full, so the line overwrites the last
 * bytes of the file. `fd` must be open for reading and writing, and `cause` must need no JSON escaping.
 */
void write_stop_line(int fd, const char *cause);

#endif
