/*
 * stow_print_ranks(): a summary of an MPI job that uses only reductions. Ranks may have different spaces and labels, so
 * they elect one subject at a time: each proposes its largest subject that is not yet printed, and the largest proposal
 * wins. Nothing is allocated, because a rank that failed would leave the others blocked in a reduction.
 */
#include <inttypes.h>
#include <stowage/job.h>
#include <unistd.h>

#include "recorder/recorder.h"
#include "report/report.h"

constexpr size_t MAX_SUMMARY_LINES = 10;

struct job_summary {
    int64_t rank, size;
    stow_reducer *reduce;
    void *context;
    int error;
    struct string_buffer text;
};

/* The subject of a line: a space, or a label within a space and its children. */
struct summary_subject {
    char space[(MAX_SPACE_DEPTH + 1) * 64];
    char label[LABEL_CAPACITY], resolved_label[LABEL_CAPACITY];
};

/* The hashes of the subjects that are already printed. */
struct printed_subjects {
    uint64_t hashes[MAX_SUMMARY_LINES];
    size_t count;
};

struct summary_candidate {
    int64_t bytes;           /* -1 if the rank has no candidate. */
    const struct site *site; /* Resolves the label if the blocks are unlabelled. Valid only on the proposing rank. */
    union {
        struct summary_subject subject;
        int64_t words[(sizeof(struct summary_subject) + 7) / 8];
    };
};

/* After the reducer fails, `values` keeps this rank's local values. */
static void reduce_values(struct job_summary *job, stow_reduction operation, int64_t *values, size_t count)
{
    if (job->error == 0)
        job->error = job->reduce(job->context, operation, values, (int)count);
}

static int64_t reduce_value(struct job_summary *job, stow_reduction operation, int64_t value)
{
    reduce_values(job, operation, &value, 1);
    return value;
}

/* Returns the lowest rank whose `local` value equals `max_value`. */
static int64_t find_rank_with_max(struct job_summary *job, int64_t local, int64_t max_value)
{
    return -reduce_value(job, STOW_REDUCE_MAX, local == max_value ? -job->rank : -INT64_MAX);
}

/* Replaces `*candidate` on every rank with the largest one. Returns false if there is none or a reduction fails. */
static bool elect_largest_candidate(struct job_summary *job, struct summary_candidate *candidate)
{
    int64_t local = candidate->bytes;
    candidate->bytes = reduce_value(job, STOW_REDUCE_MAX, local);
    if (candidate->bytes < 0)
        return false;
    if (find_rank_with_max(job, local, candidate->bytes) != job->rank)
        memset(candidate->words, 0, sizeof candidate->words);
    else
        (void)snprintf(candidate->subject.resolved_label, LABEL_CAPACITY, "%s",
                       resolve_site_name(candidate->site, candidate->subject.label).label);
    reduce_values(job, STOW_REDUCE_SUM, candidate->words, COUNT_OF(candidate->words));
    return job->error == 0;
}

static void format_rank_statistics(struct job_summary *job, uint64_t bytes)
{
    int64_t local = (int64_t)bytes, extremes[] = {local, -local};
    reduce_values(job, STOW_REDUCE_MAX, extremes, COUNT_OF(extremes));
    int64_t sum = reduce_value(job, STOW_REDUCE_SUM, local), max_rank = find_rank_with_max(job, local, extremes[0]);
    append_format(&job->text, ": least ");
    append_short_size(&job->text, (uint64_t)-extremes[1]);
    append_format(&job->text, ", mean ");
    append_short_size(&job->text, (uint64_t)((sum + job->size / 2) / job->size));
    append_format(&job->text, ", most ");
    append_short_size(&job->text, (uint64_t)extremes[0]);
    append_format(&job->text, " on rank %" PRId64 "\n", max_rank);
}

static uint64_t hash_subject(const char *space, const char *label)
{
    return mix_hash(hash_bytes(space, strlen(space)), hash_bytes(label, strlen(label)));
}

static void update_candidate(struct summary_candidate *candidate, const struct printed_subjects *printed,
                             const stow_space *space, const char *label, const struct site *site, size_t bytes)
{
    if (bytes == 0 || (int64_t)bytes <= candidate->bytes)
        return;
    uint64_t hash = hash_subject(space->name, label);
    for (size_t i = 0; i < printed->count; i++)
        if (printed->hashes[i] == hash)
            return;
    candidate->bytes = (int64_t)bytes;
    candidate->site = site;
    (void)snprintf(candidate->subject.space, sizeof candidate->subject.space, "%s", space->name);
    (void)snprintf(candidate->subject.label, sizeof candidate->subject.label, "%s", label);
}

static void find_space_candidate(struct summary_candidate *candidate, const struct printed_subjects *printed)
{
    for (const stow_space *space = NULL; (space = get_next_space(space));) {
        stow_usage usage;
        stow_space_usage(space, &usage);
        update_candidate(candidate, printed, space, "", NULL, usage.peak_bytes);
    }
}

static size_t sum_label_bytes(const struct shared_string *label, const stow_space *root)
{
    stow_usage usage = {0};
    const struct allocation_group *group;
    DL_FOREACH (label->groups, group)
        if (load_relaxed(&group->space)->root == root)
            add_group_usage(group, &usage);
    return usage.live_bytes;
}

static void find_label_candidate(struct summary_candidate *candidate, const struct printed_subjects *printed)
{
    for (const stow_space *space = NULL; (space = get_next_space(space));) {
        if (space->parent)
            continue;
        acquire_lock(LOCK_GROUPS);
        for (const struct shared_string *label = NULL; (label = get_next_shared_string(label));)
            if (label->groups)
                update_candidate(candidate, printed, space, label->chars, load_relaxed(&label->groups->site),
                                 sum_label_bytes(label, space));
        release_lock(LOCK_GROUPS);
    }
}

/*
 * Returns NULL if this rank has no space called `name`. Unlike stow_space_get(), opens no device. It compares display
 * names, because an intercepted space has a different key in the space table.
 */
static const stow_space *find_space_by_display_name(const char *name)
{
    const stow_space *space = get_next_space(NULL);
    while (space && strcmp(space->name, name) != 0)
        space = get_next_space(space);
    return space;
}

static void format_space_summary(struct job_summary *job, const struct summary_subject *subject)
{
    const stow_space *space = find_space_by_display_name(subject->space);
    stow_usage usage = {0};
    if (space)
        stow_space_usage(space, &usage);
    append_format(&job->text, "  ");
    append_printable(&job->text, subject->space);
    format_rank_statistics(job, usage.live_bytes);
    append_format(&job->text, "    at its peak");
    format_rank_statistics(job, usage.peak_bytes);
}

static void format_label_summary(struct job_summary *job, const struct summary_subject *subject)
{
    const stow_space *space = find_space_by_display_name(subject->space);
    stow_usage usage = {0};
    if (space)
        stow_label_usage(space, subject->label, &usage);
    append_format(&job->text, "  ");
    append_quoted(&job->text, subject->resolved_label);
    append_format(&job->text, " (");
    append_printable(&job->text, subject->space);
    append_format(&job->text, ")");
    format_rank_statistics(job, usage.live_bytes);
}

static void format_largest_subjects(struct job_summary *job, const char *noun,
                                    void (*find_candidate)(struct summary_candidate *, const struct printed_subjects *),
                                    void (*format_subject)(struct job_summary *, const struct summary_subject *))
{
    for (struct printed_subjects printed = {0};;) {
        struct summary_candidate candidate = {.bytes = -1, .words = {0}};
        find_candidate(&candidate, &printed);
        if (!elect_largest_candidate(job, &candidate))
            return;
        if (printed.count == MAX_SUMMARY_LINES) {
            append_format(&job->text, "  ... and smaller %s\n", noun);
            return;
        }
        printed.hashes[printed.count++] = hash_subject(candidate.subject.space, candidate.subject.label);
        format_subject(job, &candidate.subject);
    }
}

static void format_resident_summary(struct job_summary *job)
{
    acquire_lock(LOCK_RECORDER);
    uint64_t resident = read_resident_bytes();
    release_lock(LOCK_RECORDER);
    append_format(&job->text, "  resident");
    format_rank_statistics(job, resident);

    int64_t node[] = {(int64_t)resident, 1};
    reduce_values(job, STOW_REDUCE_NODE_SUM, node, COUNT_OF(node));
    struct summary_candidate candidate = {.bytes = node[0], .words = {0}};
    (void)gethostname(candidate.subject.space, sizeof candidate.subject.space - 1);
    (void)snprintf(candidate.subject.label, sizeof candidate.subject.label, "%" PRId64 " rank%s", node[1],
                   node[1] == 1 ? "" : "s");
    if (!elect_largest_candidate(job, &candidate))
        return;
    append_format(&job->text, "  fullest node: ");
    append_printable(&job->text, candidate.subject.space);
    append_format(&job->text, ", with ");
    append_short_size(&job->text, (uint64_t)candidate.bytes);
    append_format(&job->text, " resident in %.40s\n", candidate.subject.label);
}

static int print_job_summary(FILE *stream, int fd, int rank, stow_reducer *reduce, void *context)
{
    char buffer[4 * KIB];
    struct job_summary job = {rank, 1, reduce, context, 0, make_string_buffer(buffer, sizeof buffer)};
    if (!reduce || rank < 0)
        return (int)set_last_error(STOW_ERR_INVALID,
                                   "stow_print_ranks requires a non-negative rank and a non-NULL reduce function");
    if (rank == 0)
        job.text = make_output_buffer(stream, fd, buffer, sizeof buffer);
    job.size = reduce_value(&job, STOW_REDUCE_SUM, 1);
    append_format(&job.text, "stowage: a job of ");
    append_count(&job.text, (uint64_t)job.size, "rank");
    append_format(&job.text, "\n");
    format_resident_summary(&job);
    format_largest_subjects(&job, "spaces", find_space_candidate, format_space_summary);
    format_largest_subjects(&job, "labels", find_label_candidate, format_label_summary);
    if (job.error == 0)
        flush_report(&job.text);
    return job.error;
}

int stow_print_ranks(FILE *out, int rank, stow_reducer *reduce, void *context)
{
    return print_job_summary(out, -1, rank, reduce, context);
}

int stow_print_ranks_fd(int fd, int rank, stow_reducer *reduce, void *context)
{
    return print_job_summary(NULL, fd, rank, reduce, context);
}
