/*
 * Holds blocks only from sbrk() memory before, between and after the parts of malloc's heap. With an argument, also
 * frees a table in each part that has the only pointer to a block.
 */
#include <stdlib.h>
#include <unistd.h>

static void *volatile filler;

static void hold_in_break_memory(void)
{
    /* The counts could be mistaken for the sizes of malloc's chunks. */
    struct entry {
        void *block;
        size_t count;
    } *entries = sbrk(4 * sizeof *entries);
    for (size_t i = 0; i < 4; i++)
        entries[i] = (struct entry){calloc(1, 100), 33};
}

/* Allocates more than the free space at the end of the heap, so that malloc moves the break. */
static void extend_heap(bool should_lose)
{
    for (int i = 0; i < 4; i++) {
        void **table = calloc(1, 100000), **node = calloc(1, 100000);
        table[5000] = should_lose ? calloc(1, 77) : NULL;
        *node = filler;
        filler = (void *)node;
        free((void *)table);
    }
}

int main(int argc, char **)
{
    for (int i = 0; i < 2; i++) {
        hold_in_break_memory();
        extend_heap(argc > 1);
    }
    hold_in_break_memory();
}
