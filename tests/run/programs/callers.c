/* Allocates through one wrapper function. The first argument selects the scenario. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static void *volatile sink;

static NOINLINE void *xmalloc(size_t size)
{
    return sink = malloc(size); /* site: helper */
}

/* Inserts `depth` + 1 frames between xmalloc and the caller. */
static NOINLINE void *allocate_at_depth(int depth, size_t size)
{
    return sink = depth > 0 ? allocate_at_depth(depth - 1, size) : xmalloc(size);
}

static NOINLINE void allocate_temporary(int depth)
{
    free(allocate_at_depth(depth, 32));
}

static NOINLINE void leak_small_block(int depth)
{
    sink = allocate_at_depth(depth, 32); /* site: leaker */
}

static NOINLINE void leak_large_block(int depth)
{
    sink = allocate_at_depth(depth, 100000);
}

static NOINLINE void leak_once(int depth)
{
    sink = allocate_at_depth(depth, 4000);
}

static void run_steps(int depth)
{
    for (int step = 0; step < 400; step++) {
        for (int i = 0; i < 500; i++)
            allocate_temporary(depth);
        leak_small_block(depth);
        if (step == 200)
            leak_once(depth);
        usleep(1);
    }
}

/* The next two differ slightly, so that the compiler does not merge them with each other or with leak_small_block. */
static NOINLINE void leak_from_first(int depth)
{
    sink = allocate_at_depth(depth - (sink == &sink), 32);
}

static NOINLINE void leak_from_second(int depth)
{
    sink = allocate_at_depth(depth + (sink == &sink), 32);
}

static void leak_from_two_callers(int depth)
{
    for (int i = 0; i < 100000; i++) {
        leak_from_first(depth);
        if (i % 4 == 0)
            leak_from_second(depth);
    }
    leak_large_block(depth);
}

/* Allocates from 2^`depth` distinct call stacks. */
static NOINLINE void allocate_in_call_tree(int depth)
{
    if (depth == 0) {
        sink = xmalloc(8);
        return;
    }
    allocate_in_call_tree(depth - 1);
    allocate_in_call_tree(depth - 1);
    sink = NULL;
}

static void leak_in_coroutine(void)
{
    leak_small_block(0);
    sink = NULL;
}

static void *run_thread(void *unused)
{
    static char stack[1 << 18];
    ucontext_t coroutine, caller;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, leak_in_coroutine, 0);
    swapcontext(&caller, &coroutine);
    leak_from_first(0);
    return unused;
}

static long get_resident_pages(void)
{
    char line[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    if (!file || !fgets(line, sizeof line, file) || fclose(file) != 0)
        abort();
    return strtol(strchr(line, ' '), NULL, 10);
}

/* Loads the two `paths` alternately at the same addresses. Prints the RSS growth after cycle 20, in pages. */
static void reload_plugins(int cycles, char **paths)
{
    long before = 0;
    for (int i = 0; i < cycles; i++) {
        void *plugin = dlopen(paths[i % 2], RTLD_NOW);
        void *(*work)(size_t) = plugin ? (void *(*)(size_t))dlsym(plugin, "run_plugin") : NULL;
        if (!work)
            abort();
        sink = work(i % 2 ? 3 : 5);
        dlclose(plugin);
        before = i == 20 ? get_resident_pages() : before;
    }
    printf("%ld\n", get_resident_pages() - before);
}

int main(int argc, char **argv)
{
    int number = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    pthread_t thread;
    if (strcmp(argv[1], "steps") == 0)
        run_steps(number);
    if (strcmp(argv[1], "two") == 0)
        leak_from_two_callers(number);
    if (strcmp(argv[1], "tree") == 0) {
        allocate_in_call_tree(number);
        leak_small_block(0);
    }
    if (strcmp(argv[1], "thread") == 0 && pthread_create(&thread, NULL, run_thread, NULL) == 0)
        pthread_join(thread, NULL);
    if (strcmp(argv[1], "reload") == 0)
        reload_plugins(number, argv + 3);
    return 0;
}
