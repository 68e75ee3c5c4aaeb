/* Starts the interceptor, decides whether this process is recorded, and manages its files in the run directory. */
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

#include "intercept/intercept.h"

struct intercepted_process intercepted_process;
THREAD_LOCAL struct intercepted_thread intercepted_thread;
const struct shim *loaded_shim = &stowage_private_shim;

void advance_intercept_mode(enum intercept_mode mode)
{
    enum intercept_mode current = get_intercept_mode();
    while (current < mode && !atomic_compare_exchange_weak_explicit(&intercepted_process.mode, &current, mode,
                                                                    memory_order_relaxed, memory_order_relaxed))
        continue;
}

char *make_run_path(const char *name, const char *suffix)
{
    const char *directory = intercepted_process.run_directory;
    char *path = directory ? allocate_metadata(PATH_MAX) : NULL;
    if (path)
        (void)snprintf(path, PATH_MAX, "%s/%s%s", directory, name, suffix);
    return path;
}

void create_run_link(const char *name, const char *suffix, const char *target)
{
    char *path = make_run_path(name, suffix);
    if (path)
        (void)!symlink(target, path);
    free_metadata(path, PATH_MAX);
}

void create_marker(const char *name, const char *suffix)
{
    create_run_link(name, suffix, ".");
}

void remove_process_file(const char *suffix)
{
    char *path = make_run_path(intercepted_process.pid_string, suffix);
    if (path)
        unlink(path);
    free_metadata(path, PATH_MAX);
}

static bool has_run_file(const char *name, const char *suffix)
{
    struct stat status;
    char *path = make_run_path(name, suffix);
    bool exists = path && lstat(path, &status) == 0;
    free_metadata(path, PATH_MAX);
    return exists;
}

/* A process is reported as of its last exec. Files of an earlier process that exited with the same pid are kept. */
static void remove_files_from_before_exec(void)
{
    const char *pid = intercepted_process.pid_string;
    if (has_run_file(pid, FILE_EXITING) || has_run_file(pid, FILE_FLUSHED))
        return;
    remove_process_file(FILE_PROGRAM);
    remove_process_file(FILE_RECORDING);
}

static bool should_record_program(enum program_kind kind)
{
    if (kind == PROGRAM_USER || getenv(ENV_RUN_ALL_PROCESSES))
        return true;
    const char *root_pid = getenv(ENV_RUN_ROOT_PID);
    if (root_pid && strcmp(root_pid, intercepted_process.pid_string) == 0)
        return true;
    /* A system program is reported only if no user program runs in the whole job, which is not known yet. */
    return kind >= PROGRAM_FILTER && !has_run_file(FILE_USER_PROGRAM_STARTED, "");
}

/* Returns a copy, because programs overwrite their environment. Returns NULL if the variable is unset or empty. */
static const char *copy_run_option(const char *name)
{
    const char *value = secure_getenv(name);
    return value && *value ? copy_to_metadata_string(value, strlen(value)) : NULL;
}

static void read_wrappers(void)
{
    struct wrappers *wrappers = get_wrappers();
    char *lines = (char *)copy_run_option(ENV_RUN_WRAPPERS);
    wrappers->items = lines ? allocate_metadata(strlen(lines) * sizeof *wrappers->items) : NULL;
    for (char *line; wrappers->items && (line = strsep(&lines, "\n")) && *line;)
        wrappers->items[wrappers->count++].pattern = line;
}

/* Returns NULL if the process has no command, or has outlived it. */
static const char *copy_run_directory(void)
{
    const char *directory = copy_run_option(ENV_RUN_DIRECTORY);
    return directory && access(directory, W_OK) == 0 ? directory : NULL;
}

/* Tells the command whether this process is recorded, and returns that decision. */
static bool register_with_command(void)
{
    struct intercepted_process *process = &intercepted_process;
    process->recording_path = make_run_path(process->pid_string, FILE_RECORDING);
    if (!process->recording_path)
        return false;
    if (is_malloc_overridden()) {
        create_run_link(basename(process->executable), FILE_UNTRACKED_PROGRAM, process->executable);
        return false;
    }
    enum program_kind kind = process->is_linked ? PROGRAM_USER : get_program_kind(process->executable);
    if (!should_record_program(kind)) {
        remove_files_from_before_exec();
        create_marker(basename(process->executable), FILE_EXCLUDED);
        return false;
    }
    if (kind == PROGRAM_USER)
        create_marker(FILE_USER_PROGRAM_STARTED, "");
    remove_process_file(FILE_UNTRACKED_ALLOCATOR);
    remove_process_file(FILE_PROGRAM);
    create_run_link(process->pid_string, FILE_PROGRAM, process->executable);
    return true;
}

/* Fills in the identity of the process. Returns true if its allocations must be tracked. */
static bool select_current_process(void)
{
    struct intercepted_process *process = &intercepted_process;
    process->pid = getpid();
    (void)snprintf(process->pid_string, sizeof process->pid_string, "%d", process->pid);
    process->is_linked = is_shim_linked();
    if (process->is_linked && !check_link_order())
        return false;
    process->run_directory = copy_run_directory();
    if (!process->run_directory && !process->is_linked)
        return false;
    static char executable[PATH_MAX];
    bool has_path = readlink("/proc/self/exe", executable, sizeof executable - 1) > 0;
    process->executable = has_path ? executable : program_invocation_name;
    return !process->run_directory || register_with_command();
}

/* Needs no lock: creating a second thread allocates, so this has run by then. */
COLD static void start_interceptor(void)
{
    if (!select_current_process()) {
        advance_intercept_mode(MODE_DISABLED);
        set_allocator_code_range(0, 0);
        return;
    }
    start_mapping_tracking();
    intercepted_process.messages_path = make_run_path(FILE_MESSAGES, "");
    read_wrappers();
    const char *stacks = secure_getenv(ENV_RUN_STACKS);
    intercepted_process.unwind_mode = !stacks ? UNWIND_SAMPLED : strcmp(stacks, "all") == 0 ? UNWIND_ALL : UNWIND_NONE;
    intercepted_process.step_on = copy_run_option(ENV_RUN_STEP_ON);
    store_release(&intercepted_process.malloc_spaces[MODE_HOST_SPACE], stow_host());
    identify_program_allocator();
    advance_intercept_mode(MODE_POOLED);
    inspect_new_modules();
}

struct reentrancy_guard enter_started_interceptor(void)
{
    if (is_inside_interceptor())
        return (struct reentrancy_guard){};
    intercepted_thread.has_entered = true;
    return enter_interceptor_fast(&errno);
}

struct reentrancy_guard enter_interceptor(void)
{
    struct reentrancy_guard guard = enter_started_interceptor();
    /* libc sets `environ` as it starts, which is after the dynamic loader's first allocations. */
    if (unlikely(get_intercept_mode() == MODE_EARLY) && is_outermost(guard) && environ)
        start_interceptor();
    return guard;
}

void ensure_interceptor_started(void)
{
    leave_interceptor(enter_interceptor());
}

bool should_record_process(void)
{
    ensure_interceptor_started();
    return get_intercept_mode() != MODE_DISABLED || intercepted_process.is_linked;
}

void on_space_operation(bool is_start)
{
    intercepted_thread.space_operation_depth += is_start ? 1 : -1u;
}

void run_untracked(void (*function)(void *context), void *context)
{
    struct reentrancy_guard guard = enter_interceptor();
    function(context);
    leave_interceptor(guard);
}
