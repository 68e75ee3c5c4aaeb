/* Reads a dump or recording as one JSON object per line, with bounded memory, and shows the progress. */
#include <errno.h>
#include <time.h>
#include <unistd.h>

#include "format/format.h"
#include "model/model.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

constexpr size_t MAX_LINE_LENGTH = 8 << 20;

/* In the 32-byte units of estimate_decoding_cost(). The longest lines that the library writes cost a third of it. */
constexpr size_t MAX_DECODING_COST = 2 << 20;

constexpr uint64_t PROGRESS_CHECK_INTERVAL_BYTES = 256 << 10;
constexpr double PROGRESS_INITIAL_DELAY_SECONDS = 0.5;
constexpr double PROGRESS_INTERVAL_SECONDS = 0.1;

struct line_reader {
    FILE *in;
    line_visitor *visit;
    void *context;
    struct read_error *error;
    char *buffer; /* MAX_LINE_LENGTH bytes, of which only the used pages become resident. */
    size_t length, line_number;
    bool has_header;
};

static struct {
    bool is_enabled, is_visible;
    uint64_t total_bytes, read_bytes, next_check_bytes;
    double next_update_time;
} progress;

static double get_monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void start_progress(uint64_t total_bytes)
{
    progress = (typeof(progress)){.is_enabled = isatty(STDERR_FILENO),
                                  .total_bytes = total_bytes,
                                  .next_update_time = get_monotonic_seconds() + PROGRESS_INITIAL_DELAY_SECONDS};
}

static void advance_progress(size_t bytes)
{
    if (!progress.is_enabled || (progress.read_bytes += bytes) < progress.next_check_bytes)
        return;
    progress.next_check_bytes = progress.read_bytes + PROGRESS_CHECK_INTERVAL_BYTES;
    if (get_monotonic_seconds() < progress.next_update_time)
        return;
    progress.next_update_time = get_monotonic_seconds() + PROGRESS_INTERVAL_SECONDS;
    progress.is_visible = true;
    fprintf(stderr, "\r\033[Kreading: %s", format_size((double)progress.read_bytes).text);
    if (progress.total_bytes >= progress.read_bytes)
        fprintf(stderr, " of %s", format_size((double)progress.total_bytes).text);
}

void clear_progress(void)
{
    if (progress.is_visible)
        fputs("\r\033[K", stderr);
    progress.is_visible = false;
}

void stop_progress(void)
{
    clear_progress();
    progress.is_enabled = false;
}

static bool is_blank(int byte)
{
    /* A file system crash can leave NUL bytes at the end of a file. */
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n' || byte == '\0';
}

/* Stops at MAX_LINE_LENGTH bytes, whereas getline() would buffer an endless line. Returns false at end of file. */
static bool read_next_line(struct line_reader *reader)
{
    size_t length = 0;
    int byte = EOF;
    while (length < MAX_LINE_LENGTH && (byte = getc_unlocked(reader->in)) != EOF && byte != '\n')
        reader->buffer[length++] = (char)byte;
    advance_progress(length + 1);
    reader->line_number++;
    reader->length = length;
    return byte != EOF || length > 0;
}

/* Consumes blank bytes from `in`. Returns whether they extend to the end of the file. */
static bool skip_trailing_blanks(FILE *in)
{
    int byte;
    while ((byte = getc_unlocked(in)) != EOF && is_blank(byte))
        continue;
    return byte == EOF;
}

static bool is_truncated_object(const char *text, size_t length, const json_error_t *json_error)
{
    return json_error_code(json_error) == json_error_premature_end_of_input ||
           (text[0] == '{' && text[length - 1] != '}');
}

static bool check_header(const char *type, json_t *line, struct read_error *error)
{
    double version = json_number_value(json_object_get(line, "version"));
    if (!type || strcmp(type, "stowage") != 0)
        return set_read_error(error, FOREIGN_FILE_MESSAGE ": the first line has no \"type\":\"stowage\"");
    if (version < 1)
        return set_read_error(error, FOREIGN_FILE_MESSAGE ": the first line has no version");
    if (version > FORMAT_VERSION)
        return set_read_error(error, "format version %g is newer than this command, which reads up to %d", version,
                              FORMAT_VERSION);
    return true;
}

static bool dispatch_line(struct line_reader *reader, json_t *line)
{
    const char *type = json_string_value(json_object_get(line, "type"));
    if (!reader->has_header && !check_header(type, line, reader->error))
        return false;
    if (!type)
        return set_read_error(reader->error, "damaged line: it is not an object with a \"type\"");
    if (reader->has_header && strcmp(type, "stowage") == 0)
        return set_read_error(reader->error, "a second file begins here: pass each file as a separate argument");
    reader->has_header = true;
    return reader->visit(type, line, reader->context);
}

/* Jansson would report a failed allocation as a syntax error with an empty message. */
static void *allocate_for_json(size_t size)
{
    return check_allocation(malloc(max_u64(size, 1)));
}

/* Estimates the memory that Jansson needs for `text`, in units of 32 bytes. For example, "{}" needs 256 bytes. */
static size_t estimate_decoding_cost(const char *text, size_t length)
{
    static const unsigned char costs[256] = {['{'] = 8, ['['] = 4, [':'] = 3, ['"'] = 2, [','] = 1};
    size_t cost = 0;
    bool is_in_string = false;
    for (size_t i = 0; i < length; i++) {
        cost += is_in_string ? 0 : costs[(unsigned char)text[i]];
        if (text[i] == '"')
            is_in_string = !is_in_string;
        else if (is_in_string && text[i] == '\\')
            i++;
    }
    return cost;
}

static bool check_uncompressed(const char *text, size_t length, struct read_error *error)
{
    static const struct {
        const char *magic, *name, *decompressor;
    } formats[] = {{"\x1f\x8b", "gzip", "zcat"},
                   {"\x28\xb5\x2f\xfd", "zstd", "zstdcat"},
                   {"\3757zXZ", "xz", "xzcat"},
                   {"BZh", "bzip2", "bzcat"}};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        size_t magic_length = strlen(formats[i].magic);
        if (length >= magic_length && memcmp(text, formats[i].magic, magic_length) == 0)
            return set_read_error(error, "it is compressed with %s: decompress it, or pass it as <(%s FILE)",
                                  formats[i].name, formats[i].decompressor);
    }
    return true;
}

/* Unknown keys and line types may contain any JSON value, including NUL and integers that overflow. */
static json_t *decode_json(const char *text, size_t length, json_error_t *json_error)
{
    json_t *line = json_loadb(text, length, JSON_ALLOW_NUL, json_error);
    if (!line && json_error_code(json_error) == json_error_numeric_overflow)
        line = json_loadb(text, length, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, json_error);
    return line;
}

static bool parse_line(struct line_reader *reader)
{
    struct read_error *error = reader->error;
    const char *text = reader->buffer, *prefix = reader->has_header ? "" : FOREIGN_FILE_MESSAGE ": ";
    size_t length = reader->length, mark_length = strlen(BYTE_ORDER_MARK);
    if (reader->line_number == 1 && !check_uncompressed(text, length, error))
        return false;
    if (length == MAX_LINE_LENGTH)
        return set_read_error(error, "%sthe line is too long: the limit is 8 MiB", prefix);
    if (reader->line_number == 1 && length >= mark_length && memcmp(text, BYTE_ORDER_MARK, mark_length) == 0) {
        text += mark_length;
        length -= mark_length;
    }
    while (length > 0 && is_blank(text[length - 1]))
        length--;
    if (length == 0)
        return true;
    if (length > MAX_DECODING_COST / 8 && estimate_decoding_cost(text, length) > MAX_DECODING_COST)
        return set_read_error(error, "%sthe line has too many values: they would take over 64 MiB", prefix);

    json_error_t json_error;
    json_t *line = decode_json(text, length, &json_error);
    if (!line && !reader->has_header)
        return set_read_error(error, "%sthe first line is not a complete JSON object: %s", prefix, json_error.text);
    if (!line) {
        error->is_truncated = is_truncated_object(text, length, &json_error) && skip_trailing_blanks(reader->in);
        return error->is_truncated || set_read_error(error, "damaged line: %s", json_error.text);
    }
    bool succeeded = dispatch_line(reader, line);
    json_decref(line);
    return succeeded;
}

bool read_lines(FILE *in, line_visitor *visit, void *context, struct read_error *error)
{
    struct line_reader reader = {in, visit, context, error, .buffer = check_allocation(malloc(MAX_LINE_LENGTH))};
    json_set_alloc_funcs(allocate_for_json, free);
    bool succeeded = true;
    error->is_truncated = false;
    while (succeeded && read_next_line(&reader))
        succeeded = parse_line(&reader);
    error->line = succeeded ? 0 : reader.line_number;
    if (ferror(in))
        succeeded = set_read_error(error, "cannot read it: %s", strerror(errno));
    else if (succeeded && !reader.has_header)
        succeeded = set_read_error(error, FOREIGN_FILE_MESSAGE ": it is empty");
    free(reader.buffer);
    return succeeded;
}
