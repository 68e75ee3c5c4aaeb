/* Usage: misuse FAULT SIZE AMOUNT. Runs the function FAULT on a block of SIZE bytes from malloc. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FILLER_COUNT 20000

void *__libc_malloc(size_t size);

static size_t size, amount;
static char *volatile block;
static void *volatile fillers[FILLER_COUNT];

__attribute__((noinline)) static void allocate_target(void)
{
    block = malloc(size); /* site: victim */
    /* An adjacent block, so that a long overflow ends in this program's memory and not in glibc's metadata. */
    fillers[0] = malloc(size + 200);
}

/* Allocates enough blocks to evict the tag of `block` from the thread's history. */
static void evict_tag_history(void)
{
    for (size_t i = 1; i < FILLER_COUNT; i++)
        fillers[i] = malloc(500);
}

static void overflow_block(void)
{
    memset(block + size, 0, amount);
    free(block);
}

static void overflow_old_block(void)
{
    evict_tag_history();
    overflow_block();
}

static void overflow_last_block(void)
{
    block = malloc(size);
    overflow_block();
    block = malloc(size);
}

static void overflow_and_realloc(void)
{
    memset(block, 'x', size + amount);
    char *grown = block = realloc(block, 2 * size + 100);
    printf("kept %d\n", grown[0] == 'x' && memcmp(grown, grown + 1, size - 1) == 0);
    free(grown);
}

static void underflow_block(void)
{
    memset(block - amount, 0xff, amount);
    free(block);
}

static void free_twice(void)
{
    free(block);
    free(block);
}

static void free_twice_after_eviction(void)
{
    free(block);
    evict_tag_history();
    free(block);
}

/* The first free fills the thread's cache slot for `size`, so `block` is returned to glibc. */
static void free_twice_uncached(void)
{
    free(malloc(size));
    free(block);
    if (amount)
        evict_tag_history();
    free(block);
}

static void *free_block(void *unused)
{
    free(block);
    return unused;
}

static void free_twice_on_two_threads(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, free_block, NULL);
    pthread_join(thread, NULL);
    free(block);
}

static void realloc_freed_block(void)
{
    free(block);
    block = realloc(block, 2 * size);
}

static void free_interior_pointer(void)
{
    free(block + amount);
    free(block);
}

/* Not a fault: __libc_malloc reuses the address of a freed block, which is then freed again. */
static void reuse_through_libc_alias(void)
{
    for (size_t extra_size = 0; extra_size < 64; extra_size += 8) {
        free(malloc(size));
        free(block);
        free(__libc_malloc(size + extra_size));
        allocate_target();
    }
}

/* Not a fault: writes every byte that malloc_usable_size reports. */
static void fill_usable_size(void)
{
    for (size_t extra_size = 0; extra_size < 40; extra_size++) {
        memset(block, 0, malloc_usable_size(block));
        block = realloc(block, size + extra_size + 1);
    }
    free(block);
}

static void realloc_beyond_limit(void)
{
    memset(block, 'x', size);
    printf("refused %d\n", realloc(block, amount) == NULL && block[size - 1] == 'x');
}

static void read_new_and_write_freed(void)
{
    printf("new %d\n", (unsigned char)block[0]);
    free(block);
    block[1] = 1;
}

int main(int argc, char **argv)
{
#define FAULT(name) \
    {               \
        #name, name \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } faults[] = {FAULT(overflow_block),
                  FAULT(overflow_old_block),
                  FAULT(overflow_last_block),
                  FAULT(overflow_and_realloc),
                  FAULT(underflow_block),
                  FAULT(free_twice),
                  FAULT(free_twice_after_eviction),
                  FAULT(free_twice_uncached),
                  FAULT(free_twice_on_two_threads),
                  FAULT(realloc_freed_block),
                  FAULT(free_interior_pointer),
                  FAULT(reuse_through_libc_alias),
                  FAULT(fill_usable_size),
                  FAULT(realloc_beyond_limit),
                  FAULT(read_new_and_write_freed)};
    if (argc != 4)
        return 2;
    size = strtoul(argv[2], NULL, 10);
    amount = strtoul(argv[3], NULL, 10);
    puts("began");
    allocate_target();
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        if (strcmp(argv[1], faults[i].name) == 0) {
            faults[i].run();
            puts("ended");
            return 0;
        }
    }
    return 2;
}
