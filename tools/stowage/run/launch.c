/* Finds the program, checks that it can be preloaded, runs it, and forwards signals to it. */
#include "run/run.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gelf.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <stowage/base.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* The kernel's limits for "#!" lines. */
constexpr int MAX_INTERPRETER_DEPTH = 4;
constexpr size_t MAX_SHEBANG_LENGTH = 256;

static bool is_executable(const char *path)
{
    struct stat file;
    if (stat(path, &file) != 0)
        return false;
    errno = S_ISDIR(file.st_mode) ? EISDIR : EACCES;
    return S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

static char *search_path_variable(const char *name)
{
    const char *path_variable = getenv("PATH");
    char *directories = copy_string(path_variable ? path_variable : "/bin:/usr/bin"), *rest = directories, *path = NULL;
    for (const char *directory; !path && (directory = strsep(&rest, ":"));) {
        path = format_string("%s/%s", *directory ? directory : ".", name);
        if (!is_executable(path)) {
            free(path);
            path = NULL;
        }
    }
    free(directories);
    if (!path && is_executable(name))
        print_error("cannot run %s: it is not in PATH; write ./%s for the one here", name, name);
    else if (!path)
        print_error("cannot run %s: no such program was found in PATH", name);
    return path;
}

static bool is_malloc_replacement(const char *library, const char *symbol)
{
    static const char *const sanitizers[] = {"libasan.", "libtsan.", "liblsan.", "libclang_rt.asan",
                                             "libclang_rt.tsan"};
    for (size_t i = 0; library && i < COUNT_OF(sanitizers); i++)
        if (strncmp(library, sanitizers[i], strlen(sanitizers[i])) == 0)
            return true;
    return symbol && strcmp(symbol, "malloc") == 0;
}

static bool has_custom_malloc(Elf *elf)
{
    GElf_Shdr header;
    GElf_Dyn entry;
    GElf_Sym symbol;
    for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section)) && gelf_getshdr(section, &header);) {
        bool is_dynamic_section = header.sh_type == SHT_DYNAMIC, is_symbol_section = header.sh_type == SHT_DYNSYM;
        Elf_Data *data = is_dynamic_section || is_symbol_section ? elf_getdata(section, NULL) : NULL;
        for (int i = 0; is_dynamic_section && gelf_getdyn(data, i, &entry); i++)
            if (entry.d_tag == DT_NEEDED &&
                is_malloc_replacement(elf_strptr(elf, header.sh_link, entry.d_un.d_val), NULL))
                return true;
        for (int i = 0; is_symbol_section && gelf_getsym(data, i, &symbol); i++)
            if (symbol.st_shndx != SHN_UNDEF &&
                is_malloc_replacement(NULL, elf_strptr(elf, header.sh_link, symbol.st_name)))
                return true;
    }
    return false;
}

static bool is_dynamically_linked(Elf *elf)
{
    GElf_Phdr header;
    for (int i = 0; gelf_getphdr(elf, i, &header); i++)
        if (header.p_type == PT_INTERP)
            return true;
    return false;
}

static const char *get_preload_failure_cause(Elf *elf, const struct stat *file)
{
    GElf_Ehdr header;
    if (!gelf_getehdr(elf, &header))
        return NULL;
    if (header.e_machine != EM_X86_64 || gelf_getclass(elf) != ELFCLASS64)
        return "it is not an x86-64 program";
    if (!is_dynamically_linked(elf))
        return "it is statically linked, so its calls to malloc cannot be seen; link it "
               "dynamically";
    if (((file->st_mode & S_ISUID) && file->st_uid != getuid()) ||
        ((file->st_mode & S_ISGID) && file->st_gid != getgid()))
        return "it is setuid or setgid, so the system loads no other library into it";
    if (has_custom_malloc(elf))
        return "it has a malloc of its own, or a sanitizer's; build it without";
    return NULL;
}

/* Returns the interpreter of the script `fd` as a new string, or NULL if `fd` is not a script. */
static char *read_script_interpreter(int fd)
{
    char line[MAX_SHEBANG_LENGTH + 1] = "";
    if (pread(fd, line, MAX_SHEBANG_LENGTH, 0) < 2 || strncmp(line, "#!", 2) != 0)
        return NULL;
    const char *start = line + 2 + strspn(line + 2, " \t");
    return format_string("%.*s", (int)strcspn(start, " \t\n"), start);
}

/* Prints an error about `subject` and returns false if `path`, or its interpreter, cannot be run with LD_PRELOAD. */
static bool check_program(const char *path, const char *subject, int depth)
{
    if (!is_executable(path)) {
        print_error("cannot run %s: %s", subject,
                    strchr(path, '\r') ? "the script has CRLF line ends" : strerror(errno));
        return false;
    }
    /* A program can be executable without being readable, in which case it cannot be checked. */
    struct stat file;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return true;
    elf_version(EV_CURRENT);
    Elf *elf = elf_begin(fd, ELF_C_READ, NULL);
    const char *cause = elf && fstat(fd, &file) == 0 ? get_preload_failure_cause(elf, &file) : NULL;
    char *interpreter = depth < MAX_INTERPRETER_DEPTH ? read_script_interpreter(fd) : NULL;
    elf_end(elf);
    close(fd);
    if (cause)
        print_error("cannot run %s: %s", subject, cause);
    if (!interpreter)
        return !cause;
    char *description = format_string("%s, the interpreter of %s", interpreter, path);
    bool succeeded = check_program(interpreter, description, depth + 1);
    free(description);
    free(interpreter);
    return succeeded;
}

char *find_program(const char *name)
{
    char *path = strchr(name, '/') ? copy_string(name) : search_path_variable(name);
    if (path && !check_program(path, name, 0)) {
        free(path);
        return NULL;
    }
    return path;
}

/* wait_for_program() calls `on_poll` at most twice a second, first after 0.5 s, and for at most a tenth of the time. */
constexpr double MIN_POLL_INTERVAL_SECONDS = 0.5;
constexpr double POLL_INTERVAL_FACTOR = 10;

static char *find_preload_library(void)
{
    Dl_info info;
    char *core = dladdr(stow_version(), &info) ? realpath(info.dli_fname, NULL) : NULL;
    char *path = format_string("%.*s" PRELOAD_LIBRARY, core ? (int)(basename(core) - core) : 0, core ? core : "");
    free(core);
    const char *cause = access(path, R_OK) != 0 ? strerror(errno)
                        : strpbrk(path, " :")   ? "LD_PRELOAD does not support a space or a colon in a path"
                                                : NULL;
    if (!cause)
        return path;
    print_error("cannot use %s: %s", path, cause);
    free(path);
    return NULL;
}

/* The next four functions run in the child just before exec, so they need not free their strings. */

static void set_or_unset_variable(const char *name, const char *value)
{
    if (value ? setenv(name, value, 1) : unsetenv(name))
        exit_out_of_memory();
}

static const char *build_recording_pattern(const char *directory)
{
    const char *pattern = "";
    for (; *directory; directory++)
        pattern = format_string("%s%s%c", pattern, *directory == '%' ? "%" : "", *directory);
    return format_string("%s/%%p" FILE_RECORDING, pattern);
}

/* Lists the STOWAGE_ variables that this process has validated, so that the program does not repeat the warnings. */
static const char *list_validated_settings(void)
{
    const char *list = NULL;
    for (char **entry = environ; *entry; entry++)
        if (strncasecmp(*entry, "STOWAGE_", strlen("STOWAGE_")) == 0)
            list = format_string("%s%s\n", list ? list : "", *entry);
    return list;
}

static void set_child_environment(const struct job *job, const char *library)
{
    const char *preloaded = getenv("LD_PRELOAD"), *wrappers = NULL;
    for (size_t i = 0; i < job->wrapper_count; i++)
        wrappers = format_string("%s%s\n", wrappers ? wrappers : "", job->wrappers[i]);
    set_or_unset_variable("LD_PRELOAD", preloaded ? format_string("%s:%s", library, preloaded) : library);
    set_or_unset_variable(ENV_RUN_DIRECTORY, job->directory);
    set_or_unset_variable(ENV_RUN_ROOT_PID, format_string("%d", getpid()));
    set_or_unset_variable(ENV_RUN_ALL_PROCESSES, job->all_processes ? "1" : NULL);
    set_or_unset_variable(ENV_RUN_WRAPPERS, wrappers);
    set_or_unset_variable(ENV_RUN_STACKS, job->stacks);
    set_or_unset_variable(ENV_RUN_ORPHAN_GATE, job->gates.fails_on_orphan ? "1" : NULL);
    set_or_unset_variable(ENV_RUN_STEP_ON, job->step_on);
    set_or_unset_variable(ENV_RUN_SETTINGS, list_validated_settings());

    set_or_unset_variable("STOWAGE_RECORD", build_recording_pattern(job->directory));
    set_or_unset_variable("STOWAGE_LEAKS", "off");
    /* Match glibc's default, so that the program's RSS and NUMA page placement do not change. */
    setenv("STOWAGE_HUGE_PAGES", "off", 0);
}

/* Excludes the job-control signals, which must stop this process together with the program. */
static sigset_t get_handled_signals(void)
{
    sigset_t set;
    sigfillset(&set);
    sigdelset(&set, SIGTSTP);
    sigdelset(&set, SIGTTIN);
    sigdelset(&set, SIGTTOU);
    return set;
}

/* Without this, the other end of a pipe would not see the program close it. */
static void release_standard_streams(void)
{
    int null = open("/dev/null", O_RDWR);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    if (null > STDERR_FILENO)
        close(null);
}

/* Symbolizing uses a descriptor for each module. Call this after the fork, so that the program keeps its own limit. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

bool launch_program(struct job *job, const char *program)
{
    char *library = find_preload_library();
    if (!library)
        return false;
    sigset_t handled = get_handled_signals(), mask;
    sigprocmask(SIG_BLOCK, &handled, &mask);
    sighandler_t on_child = signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    job->root_pid = fork();
    if (job->root_pid == 0) {
        /* PR_SET_PDEATHSIG is the only way to forward SIGKILL. */
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() != parent)
            (void)raise(SIGKILL);
        set_child_environment(job, library);
        (void)signal(SIGCHLD, on_child);
        sigprocmask(SIG_SETMASK, &mask, NULL);
        execvp(program, job->command);
    }
    if (job->root_pid <= 0)
        print_error("cannot run %s: %s", job->command[0], strerror(errno));
    if (job->root_pid == 0)
        _exit(EXIT_ERROR);
    free(library);
    /* Otherwise libdw would query these servers for the debug information of every library. */
    unsetenv("DEBUGINFOD_URLS");
    release_standard_streams();
    raise_descriptor_limit();
    return job->root_pid > 0;
}

/* A terminal sends its signals to the whole process group, so the program has already received those. */
static bool should_forward_signal(const struct job *job, const siginfo_t *info)
{
    int signal_number = info->si_signo;
    if (signal_number == SIGCHLD)
        return false;
    if (info->si_code != SI_KERNEL)
        return info->si_pid != job->root_pid && info->si_pid != getpid();
    return signal_number == SIGALRM || (signal_number == SIGHUP && getsid(0) == getpid());
}

static double read_monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void wait_for_program(struct job *job, void (*on_poll)(const struct job *job))
{
    const struct timespec timeout = {.tv_nsec = (long)(MIN_POLL_INTERVAL_SECONDS * 1e9)};
    sigset_t handled = get_handled_signals(), pending;
    double next_poll_time = read_monotonic_seconds() + MIN_POLL_INTERVAL_SECONDS, last_duration = 0;
    while (waitpid(job->root_pid, &job->wait_status, WNOHANG) == 0) {
        double start_time = read_monotonic_seconds();
        if (on_poll && start_time >= next_poll_time) {
            on_poll(job);
            /*
             * Use the shorter of the last two durations, so that one slow poll, such as loading debug information,
             * causes no delay.
             */
            double duration = read_monotonic_seconds() - start_time;
            next_poll_time = start_time + POLL_INTERVAL_FACTOR * fmin(duration, last_duration);
            last_duration = duration;
        }
        siginfo_t info;
        int signal_number = sigtimedwait(&handled, &info, on_poll ? &timeout : NULL);
        if (signal_number > 0 && should_forward_signal(job, &info))
            kill(job->root_pid, signal_number);
        job->has_received_sigterm |= signal_number == SIGTERM;
    }
    job->has_received_sigterm |= sigpending(&pending) == 0 && sigismember(&pending, SIGTERM);
    job->has_exited = true;
}

[[noreturn]] void exit_by_signal(int signal_number)
{
    sigset_t signal_set;
    sigemptyset(&signal_set);
    sigaddset(&signal_set, signal_number);
    /* A core dump of this process would overwrite the program's. */
    prctl(PR_SET_DUMPABLE, 0);
    (void)signal(signal_number, SIG_DFL);
    (void)raise(signal_number);
    sigprocmask(SIG_UNBLOCK, &signal_set, NULL);
    _exit(128 + signal_number);
}
