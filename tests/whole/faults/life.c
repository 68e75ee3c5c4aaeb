/*
 * The sweep of sweep.c over a process's lifetime, from reading the settings to the leak report, with the recorder
 * enabled. Forked children do not record, so each trial executes this program again.
 */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "check_macro.h"
#include "inject.h"

#define RECORDING "life-recording.jsonl"

/* Runs before the library's constructors. glibc passes the program's arguments to constructors. */
__attribute__((constructor(101))) static void start_injection_early(int argc, char **argv)
{
    if (argc == 3)
        start_fault_injection(strtol(argv[1], NULL, 10), strcmp(argv[2], "lasting") == 0);
}

/* Registered first, so that it runs after the leak report. */
static void print_injection_status(int status, void *unused)
{
    puts(stop_fault_injection() ? "injected" : "not triggered");
}

__attribute__((constructor(101))) static void register_exit_handler(int argc, char **argv)
{
    if (argc == 3)
        on_exit(print_injection_status, NULL);
}

static int run_workload(void)
{
    stow_space *child = stow_space_child(stow_host(), "mesh");
    int leaked = 0;
    for (int step = 0; step < 3; step++) {
        void *block = stow_alloc(stow_host(), stow_labelf("level %d", step), 100);
        CHECK(block || stow_last_error() == STOW_ERR_NOMEM);
        leaked += stow_retain(block) != NULL;
        stow_step();
        CHECK(stow_release(block) == STOW_OK);
    }
    if (child)
        CHECK(stow_release(stow_alloc(child, "protected", 100)) == STOW_OK);
    printf("%d ", leaked);
    return 0;
}

static void read_output(int fd, char *text, size_t capacity)
{
    ssize_t length = pread(fd, text, capacity - 1, 0);
    CHECK(length >= 0 && close(fd) == 0);
    text[length] = '\0';
}

static bool is_recording_complete(void)
{
    char line[4096] = "";
    FILE *file = fopen(RECORDING, "r");
    while (file && fgets(line, sizeof line, file))
        CHECK(line[0] == '{');
    if (file)
        fclose(file);
    return strstr(line, "\"type\":\"end\"");
}

/* Returns whether a failure was injected. */
static bool run_trial(char *self, long failure_index, char *mode)
{
    char *settings[] = {"STOWAGE_RECORD=" RECORDING, "STOWAGE_DEBUG=on", "STOWAGE_PROTECT=protected", NULL};
    char number[24], out[64], err[16384], total[64];
    int out_fd = memfd_create("stdout", 0), err_fd = memfd_create("stderr", 0), status = -1;
    snprintf(number, sizeof number, "%ld", failure_index);
    unlink(RECORDING);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        dup2(out_fd, STDOUT_FILENO);
        dup2(err_fd, STDERR_FILENO);
        _exit(execve(self, (char *[]){self, number, mode, NULL}, settings));
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    read_output(out_fd, out, sizeof out);
    read_output(err_fd, err, sizeof err);

    long leaked = strtol(out, NULL, 10);
    snprintf(total, sizeof total, "leaked %ld bytes in %ld block", 100 * leaked, leaked);
    bool reported = leaked ? strstr(err, total) != NULL : !strstr(err, "leaked");
    bool explained = strstr(err, "recording to") || strstr(err, "ignoring STOWAGE_RECORD");
    if (status != 0 || !reported || !(is_recording_complete() || explained)) {
        fprintf(stderr, "failure %ld, %s: status %d, stdout \"%s\", stderr:\n%s", failure_index, mode, status, out,
                err);
        exit(EXIT_FAILURE);
    }
    return strstr(out, "injected");
}

int main(int argc, char **argv)
{
    if (argc == 3)
        return run_workload();
    long failure_index = 1;
    while (run_trial(argv[0], failure_index, "once") && run_trial(argv[0], failure_index, "lasting"))
        failure_index++;
    printf("%ld trials with a failure\n", 2 * (failure_index - 1));
    return failure_index > 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
