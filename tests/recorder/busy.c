/* Usage: busy SCENARIO [BLOCK_COUNT]. Programs that are dumped during concurrent activity. */
#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define PATCHES 100

static void print_ready(void)
{
    puts("ready");
    fflush(stdout);
}

/* Keeps resizing one block and replacing the others, until the process is killed. */
static void remesh_forever(void)
{
    void *history = stow_alloc(stow_host(), "history", 64 * MIB), *patches[PATCHES];
    for (int i = 0; i < PATCHES; i++)
        patches[i] = stow_alloc(stow_host(), "patch", 100000);
    print_ready();
    for (size_t round = 0;; round++) {
        history = stow_realloc(history, 64 * MIB + round % 2 * 4096);
        for (int i = 0; i < PATCHES; i++) {
            void *replacement = stow_alloc(stow_host(), "patch", 100000);
            stow_release(patches[i]);
            patches[i] = replacement;
        }
        usleep(100);
    }
}

static void step_and_dump(void)
{
    for (int step = 0; step < 20000; step++) {
        for (int i = 0; i < 10; i++)
            stow_alloc(stow_host(), stow_labelf("field %d", i), 8);
        stow_step();
    }
    if (stow_dump("dump.jsonl") != STOW_OK)
        exit(3);
}

static int count_descriptors(void)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        exit(3);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* The cancellation is already pending, so it would take effect at the dump's first system call. */
static void *dump_while_cancelled(void *unused)
{
    pthread_cancel(pthread_self());
    stow_dump("dump.jsonl");
    pthread_testcancel();
    return unused;
}

static void dump_from_cancelled_thread(void)
{
    pthread_t thread;
    void *result;
    int before = count_descriptors();
    pthread_create(&thread, NULL, dump_while_cancelled, NULL);
    pthread_join(thread, &result);
    printf("cancelled %d, left open %d\n", result == PTHREAD_CANCELED, count_descriptors() - before);
}

int main(int argc, char **argv)
{
    for (long cells = argc > 2 ? strtol(argv[2], NULL, 10) : 0; cells > 0; cells--)
        stow_alloc(stow_host(), "cell", 64);
    if (argc > 1 && strcmp(argv[1], "remesh") == 0)
        remesh_forever();
    else if (argc > 1 && strcmp(argv[1], "step-and-dump") == 0)
        step_and_dump();
    else
        dump_from_cancelled_thread();
}
