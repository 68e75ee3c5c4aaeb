/* Labels blocks of every kind. The first argument selects the scenario. */
#include <pthread.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    THREAD_COUNT = 4,
    ROUND_COUNT = 20000
};

static void *volatile held;

static void *set_label(void *ptr, const char *label)
{
    stow_label(ptr, label);
    return held = ptr;
}

static void leak_halo(void)
{
    held = malloc(72); /* leak: leak_halo 1 72 */
}

static void leak_labelled_blocks(void)
{
    char label[] = "copied", on_stack = 0;
    set_label(malloc(100), label); /* leak: copied 1 100 */
    label[0] = 'X';

    char *large = calloc(1 << 20, 1); /* leak: interior 1 1048576 */
    set_label(large + 700000, "interior");
    set_label(aligned_alloc(4096, 8192), "aligned"); /* leak: aligned 1 8192 */

    char *small = set_label(malloc(10), "grown");
    held = realloc(small, 500000); /* leak: grown 1 500000 */

    set_label(set_label(malloc(30), "first"), "second"); /* leak: second 1 30 */
    set_label(set_label(malloc(40), "dropped"), NULL);   /* leak: leak_labelled_blocks 1 40 */

    /* leak_halo reuses this block's address, and must not inherit its label. */
    free(set_label(malloc(72), "ended"));
    leak_halo();

    stow_label(NULL, "nothing");
    stow_label(&on_stack, "nothing");
    stow_label((const void *)&held, "nothing");
    printf("error %d\n", (int)stow_last_error());
}

static size_t get_label_bytes(const char *label)
{
    stow_usage usage;
    stow_label_usage(NULL, label, &usage);
    return usage.live_bytes;
}

static void print_usage(void)
{
    char *stowage_block = stow_alloc(stow_host(), "old", 64);
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stow_mark mark = stow_mark_now();
    void *work = set_label(malloc(1000), "work");
    stow_label(stowage_block + 63, "new");
    stow_label(pages + 5000, "pages");
    size_t leak_count = stow_leaks_since(mark, NULL);
    printf("%zu %zu %zu %zu %zu", get_label_bytes("old"), get_label_bytes("new"), get_label_bytes("work"),
           get_label_bytes("pages"), leak_count);
    free(work);
    munmap(pages, 8192);
    stow_release(stowage_block);
    printf(" %zu %zu\n", get_label_bytes("work") + get_label_bytes("pages"), stow_leaks_since(mark, NULL));
}

static void grow_each_step(void)
{
    for (int step = 0; step < 200; step++) {
        set_label(malloc(1000), "history"); /* site: history */
        free(set_label(malloc(5000), "work"));
        leak_halo();
        stow_step();
    }
    stow_dump("dump.jsonl");
}

static void keep_blocks(void)
{
    if (stow_keep(set_label(malloc(800), "table")) != STOW_OK || stow_keep(malloc(1 << 20)))
        abort();
    held = realloc(held, 1600);
    printf("%zu\n", get_label_bytes("table"));
}

/* Labels blocks and exchanges them through `slot`, so that each thread frees blocks that others labelled. */
static void *swap_blocks(void *slot)
{
    for (int i = 0; i < ROUND_COUNT; i++) {
        void *block = malloc(16 + (size_t)i % 3000);
        stow_label(block, stow_labelf("field %d", i % 7));
        free(__atomic_exchange_n((void **)slot, block, __ATOMIC_ACQ_REL));
        if (i % 100 == 0)
            stow_step();
    }
    return NULL;
}

static void run_threads(void)
{
    void *slot = NULL;
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_create(&threads[i], NULL, swap_blocks, &slot);
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], NULL);
    free(slot);
}

static void fork_and_relabel(void)
{
    int status = -1;
    void *mesh = set_label(malloc(100), "mesh");
    if (fork() == 0) {
        free(set_label(mesh, "child's"));
        exit(0);
    }
    wait(&status);
    printf("%d %zu\n", status, get_label_bytes("mesh"));
    free(mesh);
}

static void exceed_limit(void)
{
    void *basis = set_label(malloc(3 << 20), "basis");
    held = malloc(3 << 20); /* site: refused */
    puts(held ? "allocated" : "refused");
    free(held);
    free(basis);
}

static void overflow_block(void)
{
    memset(set_label(malloc(20), "ghost cells"), 0, 21 + (held == NULL));
    free(set_label(held, "hidden"));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"leaks", leak_labelled_blocks}, {"usage", print_usage},     {"grow", grow_each_step},
                     {"keep", keep_blocks},           {"threads", run_threads},   {"forks", fork_and_relabel},
                     {"limit", exceed_limit},         {"overrun", overflow_block}};
    for (size_t i = 0; argc > 1 && i < sizeof scenarios / sizeof *scenarios; i++)
        if (strcmp(argv[1], scenarios[i].name) == 0)
            scenarios[i].run();
}
