/* A program that does not use Stowage, and leaks a block. */
#include <stdlib.h>

static void *volatile block;

static void leak_block(void)
{
    block = malloc(100);
    block = NULL;
}

int main(void)
{
    leak_block();
}
