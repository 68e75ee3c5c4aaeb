/* The table of STOWAGE_* settings, their parsers, and warnings. */
#include "base/base.h"

#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <stowage/settings.h>
#include <string.h>
#include <unistd.h>

#include "base/interceptor.h"
#include "format/format.h"

#define SETTING_PREFIX "STOWAGE_"
#define MAX_JOB_NAME_LENGTH 255

static struct settings current;

/* The type of a setting's value. `read` leaves `*field` unchanged if `input` is invalid. */
struct setting_type {
    bool (*read)(struct string_slice input, void *field);
    const char *expected;
};

static bool read_boolean(struct string_slice input, void *field)
{
    return parse_boolean(input, field);
}

static bool read_exit_code(struct string_slice input, void *field)
{
    uint64_t code;
    if (!parse_number(input, 255, &code))
        return false;
    *(int *)field = (int)code;
    return true;
}

static bool read_number(struct string_slice input, void *field)
{
    uint64_t number = 0;
    if (!is_slice_equal(input, "none") && !is_slice_equal(input, "off") && !parse_number(input, INT64_MAX, &number))
        return false;
    *(uint64_t *)field = number;
    return true;
}

static bool read_period(struct string_slice input, void *field)
{
    bool is_enabled;
    if (!parse_boolean(input, &is_enabled))
        return read_number(input, field);
    *(uint64_t *)field = is_enabled;
    return true;
}

static bool read_leak_mode(struct string_slice input, void *field)
{
    bool only_orphans = is_slice_equal(input, "orphans"), lists_all = is_slice_equal(input, "all"), printed = true;
    if (!only_orphans && !lists_all && !parse_boolean(input, &printed))
        return false;
    *(bool *)field = printed;
    current.leaks.only_orphans = only_orphans;
    current.leaks.lists_all = lists_all;
    return true;
}

static bool read_orphan_schedule(struct string_slice input, void *field)
{
    struct orphan_setting *schedule = field;
    uint64_t period = 0;
    bool at_exit = true, in_dumps = is_slice_equal(input, "dumps");
    if (parse_number(input, INT64_MAX, &period))
        at_exit = in_dumps = period > 0;
    else if (!in_dumps && !is_slice_equal(input, "exit") && !parse_boolean(input, &at_exit))
        return false;
    schedule->at_exit = at_exit;
    schedule->in_dumps = in_dumps;
    schedule->period = period;
    schedule->is_required = getenv(ENV_RUN_ORPHAN_GATE) != NULL;
    return true;
}

static bool read_size(struct string_slice input, void *field)
{
    return parse_size(input, field);
}

static bool read_ranks(struct string_slice input, void *field)
{
    uint64_t rank = current.rank < 0 ? 0 : (uint64_t)current.rank;
    bool is_listed = is_slice_equal(input, "all");
    struct string_slice item, from, to;
    if (is_listed || is_slice_equal(input, "none"))
        input.length = 0;
    while (pop_list_item(&input, &item)) {
        uint64_t first, last;
        if (!split_slice(item, '-', &from, &to))
            to = from;
        if (!parse_number(from, INT_MAX, &first) || !parse_number(to, INT_MAX, &last) || last < first)
            return false;
        is_listed |= first <= rank && rank <= last;
    }
    *(bool *)field = is_listed;
    return true;
}

static bool read_string(struct string_slice input, void *field)
{
    *(struct string_slice *)field = input;
    return true;
}

static bool read_error_action(struct string_slice input, void *field)
{
    if (!is_slice_equal(input, "abort") && !is_slice_equal(input, "continue"))
        return false;
    *(bool *)field = is_slice_equal(input, "abort");
    return true;
}

static bool read_cache_size(struct string_slice input, void *field)
{
    bool automatic = is_slice_equal(input, "auto");
    if (!automatic && !parse_size(input, field))
        return false;
    current.cache.automatic = automatic;
    return true;
}

static bool parse_limit(struct string_slice item, struct string_slice *space, size_t *bytes)
{
    struct string_slice size;
    return split_slice(item, '=', space, &size) && space->length > 0 && parse_size(size, bytes);
}

bool pop_space_limit(struct string_slice *limits, struct string_slice *space, size_t *bytes)
{
    struct string_slice item;
    return pop_list_item(limits, &item) && parse_limit(item, space, bytes);
}

static bool read_limits(struct string_slice input, void *field)
{
    struct string_slice rest = input, item, space;
    size_t bytes;
    while (pop_list_item(&rest, &item))
        if (!parse_limit(item, &space, &bytes))
            return false;
    return read_string(input, field);
}

static bool read_path(struct string_slice input, void *field)
{
    *(const char **)field = input.length > 0 ? input.start : NULL;
    return true;
}

/* Accepts only signals that can be caught and that do not indicate a fault. */
static bool read_signal(struct string_slice input, void *field)
{
    static const struct {
        const char *name;
        int number;
    } signals[] = {{"none", 0},     {"USR1", SIGUSR1}, {"USR2", SIGUSR2},  {"HUP", SIGHUP},
                   {"INT", SIGINT}, {"QUIT", SIGQUIT}, {"TERM", SIGTERM},  {"ALRM", SIGALRM},
                   {"URG", SIGURG}, {"XCPU", SIGXCPU}, {"WINCH", SIGWINCH}};
    uint64_t number = UINT64_MAX;
    parse_number(input, (uint64_t)SIGRTMAX, &number);
    if (input.length > 3 && is_slice_equal((struct string_slice){input.start, 3}, "SIG"))
        input = (struct string_slice){input.start + 3, input.length - 3};
    bool is_valid = number != UINT64_MAX && number >= (uint64_t)SIGRTMIN;
    for (size_t i = 0; !is_valid && i < COUNT_OF(signals); i++) {
        is_valid = is_slice_equal(input, signals[i].name) || number == (uint64_t)signals[i].number;
        number = is_valid ? (uint64_t)signals[i].number : number;
    }
    if (is_valid)
        *(int *)field = (int)number;
    return is_valid;
}

static const struct setting_type path_type = {read_path, "a path"};
static const struct setting_type signal_type = {read_signal, "a signal such as USR1, USR2 or HUP"};
static const struct setting_type boolean_type = {read_boolean, "on or off"};
static const struct setting_type exit_code_type = {read_exit_code, "a number from 0 to 255"};
static const struct setting_type number_type = {read_number, "a whole number, or none"};
static const struct setting_type period_type = {read_period, "a number of steps, or off"};
static const struct setting_type leak_mode_type = {read_leak_mode, "on, off, orphans or all"};
static const struct setting_type orphan_schedule_type = {read_orphan_schedule,
                                                         "exit, dumps, a number of steps, or off"};
static const struct setting_type size_type = {read_size, "a size such as 512MiB"};
static const struct setting_type rank_list_type = {read_ranks, "ranks such as 0,8-11, or all, or none"};
static const struct setting_type string_type = {read_string, "text"};
static const struct setting_type error_action_type = {read_error_action, "abort or continue"};
static const struct setting_type cache_size_type = {read_cache_size, "a size such as 512MiB, or auto"};
static const struct setting_type limit_list_type = {read_limits, "a list such as host=4GiB,cuda=60GiB"};

static const struct setting_definition {
    const char *name;
    const struct setting_type *type;
    void *field;
    const char *default_value, *description;
} definitions[] = {
    {"STOWAGE_LEAKS", &leak_mode_type, &current.leaks.printed, "on",
     "Print the leak report at exit: on, off, orphans for those alone, or all for every entry."},
    {"STOWAGE_LEAK_EXIT_CODE", &exit_code_type, &current.leak_exit_code, "0",
     "Exit status of a run that would have succeeded, but leaked."},
    {"STOWAGE_LEAK_RANKS", &rank_list_type, &current.rank_reports_leaks, "all",
     "Which MPI ranks print the leak report, as 0,8-11."},
    {"STOWAGE_SUPPRESS", &string_type, &current.suppress, "",
     "Comma-separated glob patterns. A matching label or site is never a leak."},
    {"STOWAGE_STACKS", &string_type, &current.stacks, "",
     "Comma-separated glob patterns. A block with a matching label keeps its call stack."},
    {"STOWAGE_ON_ERROR", &error_action_type, &current.abort_on_error, "abort",
     "What follows a misuse report: abort or continue."},
    {"STOWAGE_POOL", &boolean_type, &current.pool, "on",
     "When off, each block is its own call to the space, and nothing is reused."},
    {"STOWAGE_CACHE", &cache_size_type, &current.cache.bytes, "auto", "Maximum released memory to cache per space."},
    {"STOWAGE_HUGE_PAGES", &boolean_type, &current.huge_pages, "on", "Ask for huge pages for host blocks from 6 MiB."},
    {"STOWAGE_DEVICE_WAIT", &boolean_type, &current.device_wait, "on",
     "When off, a released block is reused with no wait for its device."},
    {"STOWAGE_LIMIT", &limit_list_type, &current.limits, "",
     "Budgets on live bytes, as host=4GiB,cuda=60GiB. A bare name limits each device."},
    {"STOWAGE_RECORD", &path_type, (void *)&current.record, "",
     "Path of the recording. %p is the pid, %r the MPI rank, %j the job and %h the host."},
    {"STOWAGE_DUMP_SIGNAL", &signal_type, &current.dump_signal, "none", "A signal, such as USR1, that writes a dump."},
    {"STOWAGE_DUMP_PATH", &path_type, (void *)&current.dump_path, "stowage-dump.%p.jsonl",
     "Path of a signal's dump, as for the recording. A number is put before its extension."},
    {"STOWAGE_SYSTEM_ROOT", &path_type, (void *)&current.system_root, "",
     "Directory that replaces / when the cgroup and node limits are read."},
    {"STOWAGE_DEBUG", &boolean_type, &current.debug, "off",
     "All of: quarantine, NaN fill, device guards on release, reference holders."},
    {"STOWAGE_QUARANTINE", &size_type, &current.quarantine, "256MiB",
     "Maximum released memory to quarantine per space, when debugging."},
    {"STOWAGE_CHECK_EVERY", &period_type, &current.check_every, "off",
     "Verify all guards at the end of every Nth step."},
    {"STOWAGE_PROTECT", &string_type, &current.protect, "",
     "Comma-separated glob patterns. A host block with a matching label ends at a protected page."},
    {"STOWAGE_BREAK_ID", &number_type, &current.break_id, "none",
     "Stop in the debugger when the block with this id is allocated."},
    {"STOWAGE_FAIL_NTH", &number_type, &current.fail_nth, "none",
     "Make the Nth allocation, counted from 1, run out of memory."},
    {"STOWAGE_ORPHANS", &orphan_schedule_type, &current.orphans, "exit",
     "When to search for orphans: exit, off, dumps as well, or N for every Nth step too."},
};

/* The user's value for each definition, or NULL if it was unset or invalid. */
static const char *accepted_values[COUNT_OF(definitions)];

static void append_rank_prefix(struct string_buffer *buffer)
{
    if (current.rank < 0)
        append_format(buffer, "stowage: ");
    else
        append_format(buffer, "stowage: rank %d: ", current.rank);
}

void append_message_prefix(struct string_buffer *buffer)
{
    get_settings();
    append_rank_prefix(buffer);
}

void print_warning(const char *format, ...)
{
    char raw[KIB], storage[4 * KIB];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);

    struct string_buffer message = make_output_buffer(NULL, STDERR_FILENO, storage, sizeof storage);
    append_rank_prefix(&message);
    append_printable(&message, raw);
    append_format(&message, "\n");
    flush_buffer(&message);
}

static int read_integer_variable(const char *name, uint64_t max_value)
{
    const char *input = name ? getenv(name) : NULL;
    uint64_t number;
    return input && parse_number(make_slice(input), max_value, &number) ? (int)number : -1;
}

/* Reads the job size from the same launcher that provided the rank, because launchers can be nested. */
static void read_rank_and_size(void)
{
    /*
     * Slurm is last, because mpirun inside a batch job inherits its variables. SLURM_NTASKS is not used as the size: it
     * is also set in a batch script, where each program runs alone.
     */
    static const struct {
        const char *rank, *size;
    } names[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                 {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"},
                 {"PMI_RANK", "PMI_SIZE"},
                 {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
                 {"PALS_RANKID", NULL},
                 {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
    current.rank = -1;
    for (size_t i = 0; current.rank < 0 && i < COUNT_OF(names); i++) {
        current.rank = read_integer_variable(names[i].rank, INT_MAX);
        int size = read_integer_variable(names[i].size, MAX_JOB_SIZE);
        current.job_size = current.rank >= 0 && size > current.rank ? size : 0;
    }
}

/* Does not use Slurm's job ids, which differ between the components of a heterogeneous job. */
static const char *read_job_name(void)
{
    const char *name = getenv("PMIX_NAMESPACE");
    return name && *name ? copy_to_metadata_string(name, strnlen(name, MAX_JOB_NAME_LENGTH)) : NULL;
}

/* Returns true if `stowage run` has already warned about this variable on behalf of all the processes it starts. */
static bool is_already_reported(const char *name, size_t length, const char *value)
{
    for (const char *line = getenv(ENV_RUN_SETTINGS), *end; line && (end = strchr(line, '\n')); line = end + 1)
        if (strncmp(line, name, length) == 0 && line[length] == '=' && skip_prefix(value, line + length + 1) == end)
            return true;
    return false;
}

/*
 * Hides STOWAGE_RECORD from a process that the interceptor does not record. The recorder's thread would prevent a
 * container launcher from entering a namespace.
 */
static const char *get_setting_variable(const char *name)
{
    bool is_hidden = get_interceptor() && strcmp(name, "STOWAGE_RECORD") == 0 && !get_interceptor()->should_record();
    return is_hidden ? NULL : secure_getenv(name);
}

static void load_setting(size_t index)
{
    const struct setting_definition *definition = &definitions[index];
    definition->type->read(make_slice(definition->default_value), definition->field);

    const char *raw_value = get_setting_variable(definition->name);
    struct string_slice input = make_slice(raw_value ? raw_value : "");
    if (input.length == 0)
        return;
    /* Copy the value, because the program may modify its environment later. */
    char *copy = copy_to_metadata_string(input.start, input.length);
    if (!copy)
        print_warning("ignoring %s: out of memory", definition->name);
    else if (definition->type->read(make_slice(copy), definition->field))
        accepted_values[index] = copy;
    else if (!is_already_reported(definition->name, strlen(definition->name), raw_value))
        print_warning("ignoring %s=%.200s: expected %s", definition->name, copy, definition->type->expected);
}

static void warn_if_unknown(const char *entry)
{
    size_t length = strcspn(entry, "=");
    if (length < strlen(SETTING_PREFIX) ||
        !is_slice_equal((struct string_slice){entry, strlen(SETTING_PREFIX)}, SETTING_PREFIX))
        return;
    if (entry[length] && is_already_reported(entry, length, entry + length + 1))
        return;
    for (size_t i = 0; i < COUNT_OF(definitions); i++) {
        if (!is_slice_equal((struct string_slice){entry, length}, definitions[i].name))
            continue;
        if (memcmp(entry, definitions[i].name, length) != 0)
            print_warning("ignoring %.*s: write it as %s", (int)length, entry, definitions[i].name);
        return;
    }
    print_warning("ignoring %.*s: there is no such setting", (int)min_size(length, 200), entry);
}

static void load_settings(void)
{
    read_rank_and_size();
    current.job = read_job_name();
    for (size_t i = 0; i < COUNT_OF(definitions); i++)
        load_setting(i);
    for (char **entry = environ; entry && *entry; entry++)
        warn_if_unknown(*entry);
}

const struct settings *get_settings(void)
{
    static _Atomic bool is_loaded;
    run_once(&is_loaded, LOCK_SETTINGS, load_settings);
    return &current;
}

bool has_debug_settings(void)
{
    get_settings();
    return current.debug || current.protect.length > 0 || current.break_id || current.fail_nth;
}

bool has_recorder_settings(void)
{
    return get_setting_variable("STOWAGE_RECORD") || get_setting_variable("STOWAGE_DUMP_SIGNAL");
}

int stow_setting_get(size_t index, stow_setting *out)
{
    if (index >= COUNT_OF(definitions) || !out)
        return 0;
    get_settings();
    const struct setting_definition *definition = &definitions[index];
    *out = (stow_setting){.name = definition->name,
                          .value = accepted_values[index] ? accepted_values[index] : definition->default_value,
                          .default_value = definition->default_value,
                          .meaning = definition->description};
    return 1;
}
