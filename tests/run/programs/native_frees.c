/* Passes blocks from malloc to the native functions of whichever allocator is preloaded. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

[[gnu::weak]] void sdallocx(void *block, size_t size, int flags), tc_free_sized(void *block, size_t size),
    mi_free(void *block);
[[gnu::weak]] void *rallocx(void *block, size_t size, int flags), *tc_realloc(void *block, size_t size),
    *mi_realloc(void *block, size_t size);
[[gnu::weak]] size_t sallocx(const void *block, int flags), tc_malloc_size(void *block), mi_usable_size(void *block);

static constexpr int MALLOCX_ZERO = 0x40;

int main(void)
{
    for (size_t size = 16; size < 100000; size *= 2) {
        char *block = calloc(size, 1);
        memset(block, 'x',
               sallocx          ? sallocx(block, 0)
               : tc_malloc_size ? tc_malloc_size(block)
                                : mi_usable_size(block));
        block = rallocx      ? rallocx(block, 4 * size, MALLOCX_ZERO)
                : tc_realloc ? tc_realloc(block, 4 * size)
                             : mi_realloc(block, 4 * size);
        printf("%c %d\n", block[size - 1], rallocx ? block[size] : 0);
        free(block);
        if (sdallocx)
            sdallocx(malloc(size), size, 0);
        else if (tc_free_sized)
            tc_free_sized(malloc(size), size);
        else
            mi_free(malloc(size));
    }
}
