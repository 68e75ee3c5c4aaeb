/* Triggers the memory error that argv[1] names. The scenario "none" uses much of the API correctly. */
#include <stdio.h>
#include <stdlib.h>
#include <stowage/space_ops.h>
#include <stowage/stowage.h>
#include <string.h>

static volatile char sink;

/* Branches on each byte, because memcheck reports an uninitialized value only when it affects control flow. */
static void branch_on_bytes(const volatile char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (bytes[i] == 42)
            sink = 1;
}

static void *allocate_with_malloc(void *self, size_t size)
{
    ++*(int *)self;
    return malloc(size);
}

static void deallocate_with_free(void *self, void *ptr, size_t size)
{
    (void)self;
    memset(ptr, 0, size);
    branch_on_bytes(ptr, 1);
    free(ptr);
}

static stow_space *create_malloc_space(void)
{
    stow_space_ops ops = {.struct_size = sizeof ops,
                          .type = STOW_MEMORY_HOST,
                          .allocate = allocate_with_malloc,
                          .deallocate = deallocate_with_free};
    return stow_space_create("heap", &ops, calloc(1, sizeof(int)));
}

static void exercise_block_api(stow_space *space, size_t size)
{
    char *block = stow_alloc(space, "block", size), *zeroed = stow_calloc(space, "zeroed", size, 1);
    stow_header header = *stow_header_of(block);
    stow_record record;
    branch_on_bytes((const char *)&header, sizeof header);
    branch_on_bytes(header.label, strlen(header.label));
    branch_on_bytes(zeroed, size);
    stow_copy(block, zeroed, size);
    stow_memset(zeroed, 1, size);
    stow_relabel(stow_retain(block), "renamed");
    if (!stow_lookup(block + size / 2, &record) || stow_check_all() != STOW_OK)
        abort();
    stow_release(block);
    block = stow_realloc(block, size + 1);
    branch_on_bytes(block, size);
    stow_release(block);
    stow_free(zeroed);
}

/* Stores the only pointers to some malloc() blocks in memory that Stowage manages. */
static void store_malloc_pointers_in_blocks(stow_space *heap)
{
    const size_t sizes[] = {8, 8, 1 << 20, 5 << 20};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        void **table = stow_alloc(i == 1 ? heap : stow_host(), "table", sizes[i]);
        *table = malloc(24);
        stow_keep(stow_realloc(table, 2 * sizes[i]));
    }
    void *outside = malloc(32);
    stow_adopt(stow_host(), "outside", outside, 32, NULL, malloc(40));
    stow_keep(outside);
}

static void run_correct_program(void)
{
    const size_t sizes[] = {0, 1, 7, 24, 25, 64, 1000, 4096, 600000};
    stow_space *heap = create_malloc_space();
    for (size_t i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++)
        exercise_block_api(i % 2 ? heap : stow_host(), sizes[i / 2]);
    stow_space_trim(heap);
    stow_space_trim(stow_host());
    store_malloc_pointers_in_blocks(heap);
}

/* Each scenario is a separate function, so that tests can match its name in a stack trace. */
static void read_past_end(void)
{
    volatile char *block = stow_alloc(stow_host(), "victim", 24);
    void *neighbour = stow_alloc(stow_host(), "neighbour", 24);
    sink = block[24];
    stow_release((char *)block);
    stow_release(neighbour);
}

static void read_past_guard(void)
{
    volatile char *block = stow_alloc(stow_host(), "victim", 24);
    void *neighbour = stow_alloc(stow_host(), "neighbour", 24);
    sink = block[24 + 48];
    stow_release((char *)block);
    stow_release(neighbour);
}

/* The header is readable, so read the nearest byte before it. */
static void read_before_header(size_t size)
{
    void *neighbour = stow_alloc(stow_host(), "neighbour", size);
    volatile char *block = stow_alloc(stow_host(), "victim", size);
    void *other = stow_alloc(stow_host(), "neighbour", size);
    sink = *(block - sizeof(stow_header) - 1);
    stow_release(other);
    stow_release((char *)block);
    stow_release(neighbour);
}

static void read_before_small_block(void)
{
    read_before_header(24);
}

static void read_before_large_block(void)
{
    read_before_header(1 << 20);
}

static void read_past_large_block(void)
{
    volatile char *block = stow_alloc(stow_host(), "victim", 1 << 20);
    sink = block[1 << 20];
    stow_release((char *)block);
}

static void read_after_release(void)
{
    volatile char *block = stow_alloc(stow_host(), "victim", 24);
    stow_release((char *)block);
    void *successor = stow_alloc(stow_host(), "successor", 24);
    sink = block[3];
    stow_release(successor);
}

static void read_uninitialized(void)
{
    char *block = stow_realloc(stow_calloc(stow_host(), "victim", 24, 1), 25);
    branch_on_bytes(block, 25);
    stow_release(block);
}

static void leak_malloc_blocks(void)
{
    for (int i = 0; i < 10; i++) {
        void **table = stow_alloc(stow_host(), "table", sizeof *table);
        *table = malloc(1000);
        stow_release((void *)table);
    }
}

static void use_omp_space(void)
{
    stow_space *space = stow_space_get("omp");
    if (space)
        stow_release(stow_alloc(space, "block", 100));
    puts(space ? "used" : "absent");
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"none", run_correct_program},
                     {"overrun", read_past_end},
                     {"overrun_past_guard", read_past_guard},
                     {"overrun_large", read_past_large_block},
                     {"use_after_free", read_after_release},
                     {"uninitialised", read_uninitialized},
                     {"leak", leak_malloc_blocks},
                     {"device", use_omp_space},
                     {"underrun", read_before_small_block},
                     {"underrun_large", read_before_large_block}};
    for (size_t i = 0; argc == 2 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            return 0;
        }
    }
    fputs("usage: test-memory-errors SCENARIO\n", stderr);
    return 2;
}
