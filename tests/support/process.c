#include "support.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int is_inherited(const char *variable)
{
    static const char *const excluded_prefixes[] = {"STOWAGE_", "CK_",    "OMPI_", "PMI",
                                                    "MV2_",     "SLURM_", "PALS_", "FLUX_"};
    for (size_t i = 0; i < COUNT(excluded_prefixes); i++)
        if (strncmp(variable, excluded_prefixes[i], strlen(excluded_prefixes[i])) == 0)
            return 0;
    return 1;
}

static size_t get_list_length(const char *const list[])
{
    size_t length = 0;
    while (list && list[length])
        length++;
    return length;
}

static const char **build_environment(const char *const settings[])
{
    size_t setting_count = get_list_length(settings);
    size_t inherited_count = get_list_length((const char *const *)environ);
    const char **list = (const char **)calloc(setting_count + inherited_count + 1, sizeof *list);
    REQUIRE(list != NULL);

    size_t length = 0;
    for (size_t i = 0; i < setting_count; i++)
        list[length++] = settings[i];
    for (size_t i = 0; i < inherited_count; i++)
        if (is_inherited(environ[i]))
            list[length++] = environ[i];
    return list;
}

int wait_for_child(pid_t child)
{
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child)
        return -1;
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

char *read_entire_file(int fd)
{
    struct stat file;
    REQUIRE(fstat(fd, &file) == 0);
    char *text = calloc((size_t)file.st_size + 1, 1);
    REQUIRE(text && pread(fd, text, (size_t)file.st_size, 0) == file.st_size);
    return text;
}

static const char *read_output(int fd, char **buffer)
{
    free(*buffer);
    *buffer = read_entire_file(fd);
    close(fd);
    return *buffer;
}

struct process_result run_program(const char *const command[], const char *const settings[])
{
    static char *out_text;
    static char *err_text;
    int out = memfd_create("stdout", MFD_CLOEXEC);
    int err = memfd_create("stderr", MFD_CLOEXEC);
    REQUIRE(out >= 0 && err >= 0);
    const char **environment = build_environment(settings);

    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        dup2(out, STDOUT_FILENO);
        dup2(err, STDERR_FILENO);
        execve(command[0], (char *const *)command, (char *const *)environment);
        perror(command[0]);
        _exit(127);
    }
    free((void *)environment);
    int status = wait_for_child(child);
    return (struct process_result){status, read_output(out, &out_text), read_output(err, &err_text)};
}

struct process_result run_scenario(const char *name, const char *const argument_and_settings[])
{
    char *self = realpath("/proc/self/exe", NULL);
    REQUIRE(self != NULL);
    struct process_result result =
        run_program(LIST(self, "--scenario", name, argument_and_settings[0]), argument_and_settings + 1);
    free(self);
    return result;
}

void assert_exit_at(struct process_result result, int status, const char *file, int line)
{
    if (result.status != status)
        _ck_assert_failed(file, line, "status", "the exit status is %d, not %d; stderr:\n%.3000s", result.status,
                          status, result.err);
}

void assert_clean_at(struct process_result result, const char *file, int line)
{
    assert_exit_at(result, 0, file, line);
    if (*result.err)
        _ck_assert_failed(file, line, "stderr", "stderr is not empty:\n%.3000s", result.err);
}
