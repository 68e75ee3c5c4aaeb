/* Usage: program SCENARIO [NUMBER|PATH]... Produces the recordings and dumps that the Python tests read. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define ALLOC(label, size, line) stow_alloc_at(stow_host(), label, size, "solver.c", line)

static char **arguments;

static long get_number_argument(int index)
{
    return strtol(arguments[index], NULL, 10);
}

static void print_ready(void)
{
    puts("ready");
    fflush(stdout);
}

/* Arguments: STEPS ONSET. Leaks 32 bytes in each step from step ONSET. */
static void run_solver(void)
{
    void *mesh = ALLOC("mesh", 4 * MIB, 10);
    stow_keep(ALLOC("table", 512, 11));
    for (long step = 0; step < get_number_argument(0); step++) {
        stow_release(ALLOC("scratch", step == get_number_argument(0) / 2 ? 16 * MIB : 1000, 20));
        if (step >= get_number_argument(1))
            ALLOC("halo", 32, 41);
        stow_step();
    }
    stow_release(mesh);
}

/* Arguments: FIRST STEPS ONSET. Runs one segment of a restarted job, starting at step FIRST. */
static void resume_solver(void)
{
    stow_record before, after;
    void *checkpoint = ALLOC("checkpoint", 64, 7);
    stow_set_step((uint64_t)get_number_argument(0));
    void *state = ALLOC("state", 64, 8);
    stow_set_step(0);
    if ((get_number_argument(0) > 0) != (stow_last_error() == STOW_ERR_INVALID) || !stow_lookup(checkpoint, &before) ||
        !stow_lookup(state, &after) || before.step != 0 || after.step != (uint64_t)get_number_argument(0))
        exit(3);
    stow_release(checkpoint);
    stow_release(state);
    arguments++;
    run_solver();
}

/* Arguments: PATH. */
static void dump_labelled_blocks(void)
{
    stow_step();
    stow_region_push("solve");
    stow_region_push("exchange");
    stow_retain(ALLOC("halo", 96, 41));
    stow_region_pop();
    stow_region_pop();
    stow_keep(ALLOC("table", 512, 11));
    stow_alloc_at(stow_space_child(stow_host(), "mesh"), "cells", 4096, "mesh.c", 7);
    stow_status status = stow_dump(arguments[0]);
    printf("%s %s\n", stow_status_name(status), stow_last_message());
}

/* Arguments: PATH LABEL... */
static void allocate_with_labels(void)
{
    for (int step = 0; step < 50; step++) {
        for (char **label = arguments + 1; *label; label++)
            stow_alloc_at(stow_host(), *label, 8, *label, 1);
        stow_step();
    }
    stow_dump(arguments[0]);
}

static void allocate_and_hang(void)
{
    stow_step();
    ALLOC("early", 100, 1);
    stow_step();
    ALLOC("late", 64 * MIB, 2);
    print_ready();
    for (;;)
        pause();
}

static void *run_hanging_thread(void *)
{
    allocate_and_hang();
    return NULL;
}

static void hang_after_main_thread_exits(void)
{
    stow_step();
    pthread_create(&(pthread_t){}, NULL, run_hanging_thread, NULL);
    pthread_exit(NULL);
}

/* Closes every descriptor that it did not open, and deadlocks with every signal blocked. */
static void close_descriptors_and_deadlock(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    for (int i = 0; i < 100; i++)
        ALLOC("lost", 100, 1);
    for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
        close(fd);
    print_ready();
    pthread_mutex_lock(&mutex);
    pthread_mutex_lock(&mutex);
}

/* Arguments: MILLISECONDS. */
static void leak_without_steps(void)
{
    for (long ms = 0; ms < get_number_argument(0); ms += 5) {
        ALLOC("log", 1000, 3);
        usleep(5000);
    }
}

static void leak_untracked_memory(void)
{
    static char *volatile leaked;
    for (int step = 0; step < 200; step++) {
        leaked = malloc(MIB / 4);
        memset(leaked, 1, MIB / 4);
        usleep(500);
        stow_step();
    }
}

static void exceed_limit(void)
{
    stow_space_set_limit(stow_host(), 10 * MIB);
    ALLOC("coarse", 8 * MIB, 5);
    ALLOC("fine", 32 * MIB, 6);
    raise(SIGKILL);
}

/* Arguments: STEPS LIVE CHANGING DEAD. Prints the mean duration of stow_step() in nanoseconds. */
static void step_with_many_labels(void)
{
    void **blocks = calloc((size_t)get_number_argument(1), sizeof *blocks);
    char (*names)[16] = calloc((size_t)get_number_argument(1), sizeof *names);
    long steps = get_number_argument(0), live = get_number_argument(1), changing = get_number_argument(2);
    double total_ns = 0;
    for (long i = 0; i < get_number_argument(3); i++)
        stow_release(ALLOC(stow_labelf("set-up %ld", i), 8, 1));
    for (long step = 0; step < steps; step++) {
        for (long i = 0; i < (step ? changing : live); i++) {
            if (step == 0)
                snprintf(names[i], sizeof *names, "field %d", (int)i);
            stow_release(blocks[i]);
            blocks[i] = ALLOC(names[i], 1000 + (size_t)(step * 7919 + i) % 997, 2);
        }
        if (step == steps / 10)
            blocks[live - 1] = stow_realloc_at(blocks[live - 1], 2000, "solver.c", 3);
        if (step >= steps / 3 && (step - steps / 3) % 10 == 0)
            ALLOC("halo", 10, 41);
        void *spike = step == steps / 7 ? ALLOC("spike", 50 * MIB, 4) : NULL;
        struct timespec before, after;
        clock_gettime(CLOCK_MONOTONIC, &before);
        stow_step();
        clock_gettime(CLOCK_MONOTONIC, &after);
        total_ns += (double)(after.tv_sec - before.tv_sec) * 1e9 + (double)(after.tv_nsec - before.tv_nsec);
        stow_release(spike);
    }
    printf("%.0f\n", total_ns / (double)steps);
    free(names);
    free(blocks);
}

/* Arguments: COUNT. Allocates temporary and leaked blocks, each with a unique label. */
static void allocate_with_unique_labels(void)
{
    for (long i = 0; i < get_number_argument(0); i++) {
        stow_release(ALLOC(stow_labelf("temporary %ld", i), 10, 1));
        ALLOC(stow_labelf("%s %ld", i % 2 ? "message" : "cache", i), 8, 2);
        if (i % 100 == 99)
            stow_step();
    }
}

/* Uses one site for every block, as an allocation wrapper does. The set-up loop exceeds that site's label limit. */
static void exhaust_site_labels(void)
{
    for (int i = 0; i < 3000; i++)
        stow_release(ALLOC(stow_labelf("cell %d", i), 16, 1));
    void *temporary = NULL;
    for (size_t step = 0; step < 1000; step++, stow_step()) {
        stow_release(temporary);
        temporary = ALLOC("temporary", 1000 + step * 7919 % 997 * 500, 1);
        if (step >= 600)
            ALLOC("halo", 48, 1);
        if (step == 800)
            stow_release(ALLOC("spike", 50 * MIB, 1));
    }
    stow_release(temporary);
}

static void keep_many_labels(void)
{
    for (int i = 0; i < 50000; i++)
        stow_keep(ALLOC(stow_labelf("cell %d", i), 16, 1));
    for (int step = 0; step < 1000; step++, stow_step())
        if (step >= 600)
            ALLOC("halo", 48, 41);
}

static void allocate_continuously(void)
{
    for (int i = 0; i < 1000000; i++)
        ALLOC("halo", 8, 41);
}

static void fail_many_allocations(void)
{
    stow_space_set_limit(stow_host(), MIB);
    for (int i = 0; i < 100; i++)
        ALLOC(stow_labelf("try %d", i), 2 * MIB, 6);
}

/* Arguments: PROGRAM. Forks one child that only allocates, and one that executes PROGRAM and so records too. */
static void start_children(void)
{
    ALLOC("parent", 1, 1);
    stow_step();
    if (fork() == 0) {
        for (int step = 0; step < 5000; step++, stow_step())
            ALLOC("child", 1, 2);
        exit(0);
    }
    wait(NULL);
    if (fork() == 0)
        _exit(execl(arguments[0], arguments[0], "solve", "20", "0", NULL));
    wait(NULL);
}

/* Arguments: PATH. Closes every descriptor, reuses the numbers for PATH, and changes the working directory. */
static void close_all_descriptors(void)
{
    ALLOC("early", 1, 1);
    usleep(100000);
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
    for (int fd = 3; fd < 600; fd++)
        open(arguments[0], O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (chdir("/") == 0)
        ALLOC("late", 2, 2);
}

/* Checks for 1 to 2 seconds, which spans several recorder ticks, that open() returns the lowest descriptors. */
static void reopen_lowest_descriptors(void)
{
    for (int fd = 0; fd < 8; fd += fd == 0 ? 3 : 1)
        close(fd);
    ALLOC("early", 1, 1);
    for (time_t end = time(NULL) + 2; time(NULL) < end;) {
        int first = open("/dev/null", O_RDONLY), second = open("/dev/null", O_RDONLY);
        if (first != 0 || second != 3)
            exit(1);
        close(0);
        close(3);
    }
}

/* Arguments: BYTES PATH. Simulates a full disk by limiting the file size to BYTES. */
static void limit_file_size(void)
{
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){(rlim_t)get_number_argument(0), (rlim_t)get_number_argument(0)});
    for (int step = 0; step < 5000; step++) {
        errno = EDOM;
        stow_step();
        if (errno != EDOM)
            exit(1);
        ALLOC("halo", 32, 41);
    }
    stow_status status = stow_dump(arguments[1]);
    printf("%s %s\n", stow_status_name(status), stow_last_message());
}

static void raise_signal_before_exit(void)
{
    for (int i = 0; i < 20000; i++)
        ALLOC("halo", 32, 41);
    raise(SIGUSR1);
}

/* Gives each of 16 nested spaces 60,000 peak holders. Sleeps between steps, because peaks are written on a timer. */
static void grow_peak_with_many_holders(void)
{
    stow_space *space = stow_host();
    for (int depth = 0; depth < 15; depth++)
        space = stow_space_child(space, "part");
    for (int line = 1; line <= 60000; line++)
        stow_alloc_at(space, "cell", 1000, "mesh.c", line);
    for (int step = 0; step < 150; step++) {
        stow_alloc_at(space, "lost", 300000, "solver.c", 1);
        stow_step();
        usleep(4000);
    }
}

/* Arguments: STEPS MILLISECONDS. Raises SIGKILL that long after the last step. */
static void step_and_raise_sigkill(void)
{
    for (long step = 0; step < get_number_argument(0); step++, stow_step())
        ALLOC("history", 1000, 8);
    usleep((unsigned)get_number_argument(1) * 1000);
    raise(SIGKILL);
}

/* Arguments: the sizes in MiB of a written block, an untouched block, and a written malloc allocation. */
static void touch_resident_memory(void)
{
    static char *volatile other;
    size_t filled = (size_t)get_number_argument(0) * MIB, outside = (size_t)get_number_argument(2) * MIB;
    other = memset(malloc(outside + 1), 1, outside);
    void *untouched = ALLOC("untouched", (size_t)get_number_argument(1) * MIB, 2);
    stow_release(memset(ALLOC("filled", filled, 1), 1, filled));
    stow_release(untouched);
    free(other);
}

/* Prints the headroom of the host space, and of a child space that uses 4 MiB of a 10 MiB limit. */
static void print_headroom(void)
{
    stow_space *mesh = stow_space_child(stow_host(), "mesh");
    stow_space_set_limit(mesh, 10 * MIB);
    stow_keep(stow_alloc(mesh, "cells", 4 * MIB));
    printf("%zu %zu\n", stow_space_headroom(stow_host()), stow_space_headroom(mesh));
}

/* Arguments: COUNT. Space number N has N live bytes, and the last space has a 50 MiB peak within one step. */
static void create_many_spaces(void)
{
    stow_space *space = NULL;
    for (long i = 1; i <= get_number_argument(0); i++) {
        space = stow_space_child(stow_host(), stow_labelf("patch %ld", i));
        stow_alloc_at(space, "cells", (size_t)i, "mesh.c", 1);
    }
    stow_step();
    stow_release(stow_alloc_at(space, "spike", 50 * MIB, "mesh.c", 2));
    stow_step();
}

static void call_pthread_exit(void)
{
    ALLOC("halo", 32, 41);
    pthread_exit(NULL);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"solve", run_solver},
                     {"resume", resume_solver},
                     {"dump", dump_labelled_blocks},
                     {"labels", allocate_with_labels},
                     {"hang", allocate_and_hang},
                     {"hang-in-thread", hang_after_main_thread_exits},
                     {"deadlock", close_descriptors_and_deadlock},
                     {"no-steps", leak_without_steps},
                     {"untracked", leak_untracked_memory},
                     {"over-limit", exceed_limit},
                     {"many-labels", step_with_many_labels},
                     {"new-labels", allocate_with_unique_labels},
                     {"crowded-site", exhaust_site_labels},
                     {"many-live-labels", keep_many_labels},
                     {"many-failures", fail_many_allocations},
                     {"crowded-peak", grow_peak_with_many_holders},
                     {"ramp", allocate_continuously},
                     {"die", step_and_raise_sigkill},
                     {"occupy", touch_resident_memory},
                     {"headroom", print_headroom},
                     {"many-spaces", create_many_spaces},
                     {"children", start_children},
                     {"daemonise", close_all_descriptors},
                     {"reopen", reopen_lowest_descriptors},
                     {"small-disk", limit_file_size},
                     {"signal-at-the-end", raise_signal_before_exit},
                     {"pthread-exit", call_pthread_exit}};
    arguments = argv + 2;
    for (size_t i = 0; argc > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            return 0;
        }
    }
    return 2;
}
