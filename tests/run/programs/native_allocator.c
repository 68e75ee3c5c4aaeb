/* Allocates through mimalloc's native interface, which bypasses malloc. */
#include <stddef.h>

void *mi_malloc(size_t size);

int main(void)
{
    return mi_malloc(100) == NULL;
}
