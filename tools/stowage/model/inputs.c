/* Expands paths into an ordered list of files, and reads them one at a time, joining the segments of restarts. */
#include <errno.h>
#include <fts.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "model/model.h"

/* The start time and the duration of a recording are each rounded, and come from different clocks. */
constexpr uint64_t ROUNDING_ERROR_MS = 3;

struct file {
    const char *path;
    const char *source; /* The rank and program of a recording, or the process of a dump. NULL if unknown. */
    bool is_dump;
    uint64_t start_ms;
    size_t index;
    size_t sort_index; /* For a recording, the `index` of the first file with the same `source`. Otherwise `index`. */
    bool is_latest;    /* No file with the same `source` started later. */
};

struct file_list {
    struct arena *arena;
    struct file *items;
    size_t count;
};

/* A table item. */
struct source_files {
    UT_hash_handle hh;
    const char *source;
    struct file *first, *latest;
};

/* The fields of the previously read profile that show whether it is a restart of the current one. */
struct later_segment {
    uint64_t start_ms, pid;
    bool has_set_step;
};

struct substring get_program_name(const char *command)
{
    const char *end = command + strcspn(command, " "), *start = end;
    while (start > command && start[-1] != '/')
        start--;
    return (struct substring){start, (int)min_u64((size_t)(end - start), INT32_MAX)};
}

static bool load_file(struct profile *profile, const char *path, typeof(read_profile) *read, struct read_error *error)
{
    FILE *in = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    error->line = 0;
    if (!in)
        return set_read_error(error, "cannot open it: %s", strerror(errno));
    bool succeeded = read(profile, in, error);
    if (in != stdin)
        fclose(in);
    return succeeded;
}

static bool is_regular_file(const char *path)
{
    struct stat status;
    return strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool is_profile_file(const char *path)
{
    struct profile profile = {};
    if (is_regular_file(path))
        load_file(&profile, path, read_profile_header, &(struct read_error){});
    bool has_header = profile.command != NULL;
    free_profile(&profile);
    return has_header;
}

/* If the header cannot be read, sets `error` and returns a file with no `source`. */
static struct file inspect_file(struct arena *arena, const char *path, struct read_error *error)
{
    struct file file = {.path = intern_string(arena, path)};
    struct profile profile = {};
    if (load_file(&profile, path, read_profile_header, error)) {
        struct substring program = get_program_name(profile.command);
        struct process_id process = profile.process;
        char *source = profile.is_dump
                           ? format_string("%" PRIu64 ":%" PRIu64 " %s", process.rank, process.pid, profile.host)
                           : format_string("%" PRIu64 " %.*s", process.rank, program.length, program.start);
        file.source = intern_string(arena, source);
        file.is_dump = profile.is_dump;
        file.start_ms = profile.start_ms;
        free(source);
    }
    free_profile(&profile);
    return file;
}

/* Sets `index`, `sort_index` and `is_latest` in each file of `list`. */
static void index_files(const struct file_list *list)
{
    struct source_files *sources = NULL;
    for (size_t i = 0; i < list->count; i++) {
        struct file *file = &list->items[i];
        file->index = file->sort_index = i;
        if (!file->source)
            continue;
        struct source_files *files = GET_BY_KEY(list->arena, sources, file->source);
        if (!files->first)
            files->first = file;
        if (!files->latest || file->start_ms >= files->latest->start_ms)
            files->latest = file;
        file->sort_index = file->is_dump ? i : files->first->index;
    }
    FOR_EACH (const struct source_files, files, sources)
        files->latest->is_latest = true;
}

static int compare_file_names(const FTSENT **first, const FTSENT **second)
{
    return strverscmp((*first)->fts_name, (*second)->fts_name);
}

/* A job directory contains unrelated files too. One with ".jsonl" in its name is never skipped silently. */
static bool add_directory_entry(struct file_list *list, const FTSENT *entry)
{
    struct read_error error;
    struct file file = inspect_file(list->arena, entry->fts_path, &error);
    if (file.source)
        APPEND_IN(list->arena, list->items, list->count, file);
    if (file.source || !strstr(entry->fts_name, ".jsonl"))
        return true;
    bool is_foreign = strncmp(error.message, FOREIGN_FILE_MESSAGE, strlen(FOREIGN_FILE_MESSAGE)) == 0;
    print_error("%s%s: %s", is_foreign ? "skipping " : "", entry->fts_path, error.message);
    return is_foreign;
}

/* Skips hidden files, which are still being written. Follows symbolic links to files, but not to directories. */
static bool scan_directory(struct file_list *list, char *directory)
{
    FTS *tree = check_allocation(
        fts_open((char *[]){directory, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, compare_file_names));
    bool succeeded = true;
    for (FTSENT *entry; succeeded && (entry = fts_read(tree));) {
        if (entry->fts_level > 0 && entry->fts_name[0] == '.')
            fts_set(tree, entry, FTS_SKIP);
        else if (entry->fts_info == FTS_DNR || entry->fts_info == FTS_ERR)
            succeeded = !print_error("%s: cannot read it: %s", entry->fts_path, strerror(entry->fts_errno));
        else if (is_regular_file(entry->fts_path))
            succeeded = add_directory_entry(list, entry);
    }
    fts_close(tree);
    return succeeded;
}

static bool add_directory(struct file_list *list, char *directory)
{
    struct file_list found = {.arena = list->arena};
    bool succeeded = scan_directory(&found, directory), has_recording = false;
    for (size_t i = 0; i < found.count; i++)
        has_recording |= !found.items[i].is_dump;
    index_files(&found);
    size_t skipped_count = 0;
    for (size_t i = 0; i < found.count; i++) {
        if (found.items[i].is_dump && (has_recording || !found.items[i].is_latest))
            skipped_count++;
        else
            APPEND_IN(list->arena, list->items, list->count, found.items[i]);
    }
    if (skipped_count > 0)
        print_error("%s: skipping %s, and reading %s", directory, format_count(skipped_count, "dump").text,
                    has_recording ? "the recordings" : "the latest of each process");
    if (succeeded && found.count == 0)
        succeeded = !print_error("%s: the directory contains no Stowage dump or recording", directory);
    return succeeded;
}

static int compare_reading_order(const void *first, const void *second)
{
    const struct file *a = first, *b = second;
    if (a->sort_index != b->sort_index)
        return compare_u64(a->sort_index, b->sort_index);
    return a->start_ms != b->start_ms ? compare_u64(b->start_ms, a->start_ms) : compare_u64(a->index, b->index);
}

bool find_inputs(struct inputs *inputs, char *const paths[], size_t path_count)
{
    *inputs = (struct inputs){};
    struct file_list list = {.arena = &inputs->arena};
    for (size_t i = 0; i < path_count; i++) {
        struct stat status;
        if (strcmp(paths[i], "-") != 0 && stat(paths[i], &status) == 0 && S_ISDIR(status.st_mode)) {
            if (!add_directory(&list, paths[i]))
                return false;
            continue;
        }
        /* A pipe can be read only once. A bad header is reported later, by for_each_profile(). */
        struct file file = is_regular_file(paths[i]) ? inspect_file(list.arena, paths[i], &(struct read_error){})
                                                     : (struct file){.path = paths[i]};
        APPEND_IN(list.arena, list.items, list.count, file);
    }
    index_files(&list);
    if (list.items)
        qsort(list.items, list.count, sizeof *list.items, compare_reading_order);
    for (size_t i = 0; i < list.count; i++) {
        struct input input = {list.items[i].path, i > 0 && list.items[i - 1].sort_index == list.items[i].sort_index};
        APPEND_IN(&inputs->arena, inputs->items, inputs->count, input);
        if (list.items[i].start_ms > 0 && (inputs->start_ms == 0 || list.items[i].start_ms < inputs->start_ms))
            inputs->start_ms = list.items[i].start_ms;
    }
    return true;
}

static bool is_restarted_by(const struct profile *profile, struct later_segment later)
{
    return later.has_set_step && profile->start_ms < later.start_ms &&
           profile->start_ms + profile->ms <= later.start_ms + ROUNDING_ERROR_MS;
}

static void warn_of_duplicate_rank(const struct input *input, uint64_t rank, struct later_segment later)
{
    clear_progress();
    print_error("%s and %s are both of rank %" PRIu64 ", and were added up: %s", input->path, input[-1].path, rank,
                later.has_set_step ? "they overlap in time, so neither is a restart"
                                   : "if the later is a restart, it should call stow_set_step");
}

static void print_read_error(const char *path, const struct read_error *error)
{
    if (error->line == 0)
        print_error("%s: %s", path, error->message);
    else
        print_error("%s:%zu: %s", path, error->line, error->message);
}

static uint64_t sum_file_sizes(const struct inputs *inputs)
{
    uint64_t total = 0;
    struct stat status;
    for (size_t i = 0; i < inputs->count; i++)
        total += stat(inputs->items[i].path, &status) == 0 ? (uint64_t)status.st_size : 0;
    return total;
}

bool for_each_profile(const struct inputs *inputs, bool may_warn, profile_visitor *visit, void *context)
{
    struct later_segment later = {};
    start_progress(sum_file_sizes(inputs));
    for (size_t i = 0; i < inputs->count; i++) {
        const struct input *input = &inputs->items[i];
        struct profile profile = {};
        struct read_error error;
        bool succeeded = load_file(&profile, input->path, read_profile, &error);
        if (!succeeded || i + 1 == inputs->count)
            stop_progress();
        if (!succeeded) {
            print_read_error(input->path, &error);
            free_profile(&profile);
            return false;
        }
        profile.is_earlier_segment = input->is_same_as_previous && is_restarted_by(&profile, later);
        if (input->is_same_as_previous && !profile.is_earlier_segment && may_warn && profile.process.pid != later.pid) {
            warn_of_duplicate_rank(input, profile.process.rank, later);
            may_warn = false;
        }
        visit(&profile, context);
        later = (struct later_segment){profile.start_ms, profile.process.pid, profile.has_set_step};
        free_profile(&profile);
    }
    return true;
}
