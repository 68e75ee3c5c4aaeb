/* Opens a data file while descriptor 2 is closed, and leaks a block. With the argument "fclose", closes stderr first.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *volatile sink;

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "fclose") == 0)
        fclose(stderr);
    FILE *data = fopen("data.txt", "w");
    sink = malloc(100);
    return !data || fprintf(data, "descriptor %d\n", fileno(data)) < 0;
}
