/* Usage: orphans [lose] [signals|killed|private]. Leaves reachable blocks, and with "lose" also orphans. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define STEP_COUNT 200
#define NOBODY_UID 65534

static struct {
    void **mesh, **cache;
} solver_state;

static _Thread_local void *scratch;
static pthread_barrier_t started;

static void *make_faces(void)
{
    return calloc(1, 9000);
}

static void make_mesh(void)
{
    solver_state.mesh = (void **)calloc(8, sizeof(void *));
    solver_state.mesh[3] = make_faces();
}

static void make_scratch(void)
{
    scratch = calloc(1, 44);
}

static void hold_in_mapping(void)
{
    void **page = (void **)mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *page = calloc(1, 33);
}

static void *hold_until_exit(void *unused)
{
    void *held = calloc(1, 55);
    pthread_barrier_wait(&started);
    while (held)
        pause();
    return unused;
}

static void add_to_cache(void)
{
    void **entry = (void **)calloc(1, 1000);
    *entry = (void *)solver_state.cache;
    solver_state.cache = entry;
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): these are the leaks to be found.
static void lose_cycle(void)
{
    void **ends[2];
    for (int i = 0; i < 2; i++)
        ends[i] = (void **)calloc(1, 40);
    *ends[0] = (void *)ends[1];
    *ends[1] = (void *)ends[0];
}

static void *make_row(void)
{
    return calloc(1, 77);
}

/* Stores the pointer in the middle of the table, where the allocator's metadata does not overwrite it. */
static void free_table_but_not_row(size_t size)
{
    void **table = (void **)malloc(size);
    table[size / sizeof *table / 2] = make_row();
    free((void *)table);
}

/* The heap of this thread's arena is aligned to 64 MiB. The kernel merges the page below it into the same mapping. */
static void *lose_in_thread(void *unused)
{
    char *lost = calloc(1, 66), *heap = lost - (size_t)lost % (64 << 20);
    void *below = mmap(heap - 4096, 4096, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
    free_table_but_not_row(65536);
    return lost && below ? unused : NULL;
}

static void lose_halo(void)
{
    memset(malloc(500), 0, 500);
}

static void lose_blocks(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, lose_in_thread, NULL);
    pthread_join(thread, NULL);
    lose_cycle();
    for (size_t size = 64; size <= 4 << 20; size *= 16)
        free_table_but_not_row(size);
}

static void clear_dead_stack(void)
{
    char dead[16384];
    explicit_bzero(dead, sizeof dead);
}

static void dump_and_wait(const char *path)
{
    raise(SIGUSR1);
    while (access(path, F_OK) != 0)
        usleep(1000);
}

int main(int argc, char **argv)
{
    int should_lose = argc > 1 && strcmp(argv[1], "lose") == 0;
    const char *mode = argv[argc - 1];
    void *main_block = should_lose ? calloc(1, 200000) : NULL;
    /* Prevents ptrace, which the orphan scan needs to suspend the other thread. */
    if (strcmp(mode, "private") == 0 && ((getuid() == 0 && seteuid(NOBODY_UID) != 0) || prctl(PR_SET_DUMPABLE, 0) != 0))
        return 3;
    pthread_t thread;
    pthread_barrier_init(&started, NULL, 2);
    pthread_create(&thread, NULL, hold_until_exit, NULL);
    pthread_barrier_wait(&started);
    make_mesh();
    make_scratch();
    hold_in_mapping();
    if (should_lose)
        lose_blocks();
    for (int step = 1; step <= STEP_COUNT; step++) {
        add_to_cache();
        if (should_lose)
            lose_halo();
        clear_dead_stack();
        if (strcmp(mode, "signals") == 0 && step % (STEP_COUNT / 2) == 0)
            dump_and_wait(step < STEP_COUNT ? "dump.1.jsonl" : "dump.2.jsonl");
        sleep(0);
    }
    if (strcmp(mode, "killed") == 0)
        raise(SIGKILL);
    return should_lose && !main_block;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
