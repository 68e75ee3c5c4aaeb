/* Copies a raw recording, replacing its unresolved sites and frames with names. */
#include "run/run.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* The library writes `type` first and without blanks, so the lines that need no change are never parsed. */
#define HAS_LINE_TYPE(line, type) (strncmp(line, "{\"type\":\"" type "\"", sizeof "{\"type\":\"" type) == 0)

static void write_to_stream(void *stream, const char *bytes, size_t length)
{
    fwrite(bytes, 1, length, stream);
}

/* Returns false if `line` has no unresolved site. */
static bool rewrite_named_line(const struct job *job, json_t *line, FILE *out)
{
    struct parsed_site parsed;
    if (!parse_unresolved_site(json_object_get(line, "unresolved"), &parsed))
        return false;
    static const char *const name_keys[] = {"label", "site", "origin", "suppressed", "unresolved"};
    json_t *other_keys = json_copy(line);
    for (size_t i = 0; i < COUNT_OF(name_keys); i++)
        json_object_del(other_keys, name_keys[i]);
    putc('{', out);
    json_dumpf(other_keys, out, JSON_COMPACT | JSON_EMBED);
    json_decref(other_keys);
    emit_name_keys(&(struct json_sink){write_to_stream, out}, &parsed.site,
                   json_string_value(json_object_get(line, "label")), parsed.frame_indices,
                   json_is_true(json_object_get(line, "suppressed")), get_job_resolver(job));
    fputs("}\n", out);
    return true;
}

/* Returns false if `line` does not identify its module's file. */
static bool rewrite_frame_line(const struct job *job, json_t *line, FILE *out, struct rewrite_progress *progress)
{
    struct code_address address = {};
    json_int_t id, offset;
    int is_in_executable = false;
    if (json_unpack(line, "{sI ss ss sI s?b}", "id", &id, "address", &address.text, "file", &address.file_id, "offset",
                    &offset, "executable", &is_in_executable) != 0)
        return false;
    address.offset = (uint64_t)offset;
    emit_frame_line(&(struct json_sink){write_to_stream, out}, (uint64_t)id, &address, is_in_executable,
                    get_job_resolver(job), &progress->frame_line_bytes);
    return true;
}

/* Adds the key `wrappers`. Returns false if `line` is not an object. */
static bool rewrite_header_line(const struct job *job, const json_t *line, FILE *out)
{
    if (!json_is_object(line))
        return false;
    putc('{', out);
    json_dumpf(line, out, JSON_COMPACT | JSON_EMBED);
    fputs(",\"wrappers\":[", out);
    for (size_t i = 0; i < job->wrapper_count; i++)
        emit_json_string(&(struct json_sink){write_to_stream, out}, i > 0 ? "," : "", job->wrappers[i]);
    fputs("]}\n", out);
    return true;
}

static void rewrite_line(const struct job *job, const char *text, FILE *out, struct rewrite_progress *progress)
{
    json_t *line = NULL;
    bool is_rewritten = false;
    if (HAS_LINE_TYPE(text, "series") || HAS_LINE_TYPE(text, "refusal"))
        is_rewritten = rewrite_named_line(job, line = json_loads(text, 0, NULL), out);
    else if (HAS_LINE_TYPE(text, "frame"))
        is_rewritten = rewrite_frame_line(job, line = json_loads(text, 0, NULL), out, progress);
    else if (HAS_LINE_TYPE(text, "stowage"))
        is_rewritten = rewrite_header_line(job, line = json_loads(text, 0, NULL), out);
    if (!is_rewritten)
        fputs(text, out);
    json_decref(line);
}

/* Returns true if `pid` has terminated. A launcher that fails may exit just before the processes that it has killed. */
static bool wait_for_termination(const struct job *job, long pid)
{
    while (!strchr("XZ", read_process_state((int)pid))) {
        if (job->wait_status == 0 || time(NULL) > job->exit_time + 1)
            return false;
        usleep(10'000);
    }
    return true;
}

/* Only the root process has a known status, because the others are not children of this process. */
static void write_termination_line(const struct job *job, long pid, bool has_end, FILE *out)
{
    bool is_root = pid == job->root_pid, is_signaled = WIFSIGNALED(job->wait_status);
    if (!is_root && (has_end || !wait_for_termination(job, pid)))
        return;
    fprintf(out, "{\"type\":\"termination\",\"time\":%lld", (long long)job->exit_time);
    if (is_root)
        fprintf(out, ",\"%s\":%d", is_signaled ? "signal" : "exit_status",
                is_signaled ? WTERMSIG(job->wait_status) : WEXITSTATUS(job->wait_status));
    bool may_have_received_sigkill =
        is_root ? is_signaled && WTERMSIG(job->wait_status) == SIGKILL : !is_process_fully_recorded(job, pid, has_end);
    fputs(job->has_oom_kill && may_have_received_sigkill ? ",\"oom_kill\":true}\n" : "}\n", out);
}

bool rewrite_recording(const struct job *job, long pid, FILE *in, FILE *out, struct rewrite_progress *progress)
{
    char *text = NULL;
    size_t capacity;
    if (fseeko(in, progress->offset, SEEK_SET) != 0)
        return false;
    for (ssize_t length; !ferror(out) && (length = getline(&text, &capacity, in)) > 0 && text[length - 1] == '\n';) {
        bool is_end = HAS_LINE_TYPE(text, "end");
        /* Only `stop` may follow `end`, so `end` waits until the status for the `termination` line is known. */
        if (is_end && pid == job->root_pid && !job->has_exited)
            break;
        if (is_end)
            write_termination_line(job, pid, true, out);
        rewrite_line(job, text, out, progress);
        progress->offset += length;
        progress->has_end |= is_end;
    }
    free(text);
    if (ferror(in) || ferror(out))
        return false;
    if (job->has_exited && !progress->has_end)
        write_termination_line(job, pid, false, out);
    const char *cause = get_recording_stop_cause(job, pid, progress->has_end);
    if (cause && !progress->has_stop)
        fprintf(out, "{\"type\":\"stop\",\"cause\":\"%s\"}\n", cause);
    progress->has_stop |= cause != NULL;
    return fflush(out) == 0 && !ferror(out);
}
