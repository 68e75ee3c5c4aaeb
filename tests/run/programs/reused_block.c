/* Frees a table of argv[1] rows without freeing the rows. A live buffer then reuses the table's memory. */
#include <stdlib.h>

static char *volatile buffers[8];

[[gnu::noinline]] static void lose_rows(size_t row_count)
{
    void *volatile *table = malloc(row_count * sizeof *table);
    for (size_t i = 0; i < row_count; i++)
        table[i] = calloc(100, sizeof(double));
    free((void *)table);
}

int main(int, char **arguments)
{
    size_t row_count = strtoul(arguments[1], NULL, 10);
    lose_rows(row_count);
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
        buffers[i] = malloc(row_count * sizeof(void *));
}
