/*
 * An allocator that aborts where a real one would deadlock or corrupt its heap: on a call to malloc while it holds its
 * lock, and on a sized free with a size other than the allocated one. Each of ALLOCATOR, MAPPER and PROGRAM selects a
 * part, so that the parts can be in one module or in several.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

void *map_extent(size_t size);
void *allocate_extent(size_t size);
void free_sized(void *block, size_t size);
void free_aligned_sized(void *block, size_t alignment, size_t size);

#ifdef MAPPER
[[gnu::noinline]] void *map_extent(size_t size)
{
    void *extent = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return extent == MAP_FAILED ? NULL : extent;
}

/* With --wrapper 'map_*', there are enough functions to classify that glibc's qsort would call malloc. */
__asm__(".pushsection .text; .irpc high, 01234567; .irpc low, 01234567\n"
        ".type map_\\high\\low, @function; map_\\high\\low: ret\n"
        ".endr; .endr; .popsection");
#endif

#ifdef ALLOCATOR
static _Thread_local bool is_locked;
static alignas(64) size_t arena[1 << 22];
static _Atomic size_t used_word_count;

void *allocate_extent(size_t size)
{
    is_locked = true;
    if (!dlsym(RTLD_NEXT, "pthread_create") || getenv("STRICT_ALLOCATOR_OPTIONS"))
        abort();
    void *extent = map_extent(size);
    is_locked = false;
    return extent;
}

void *malloc(size_t size)
{
    if (is_locked)
        abort();
    size_t word_count = 8 + (size + 63) / 64 * 8, *block = arena + (used_word_count += word_count) - word_count + 8;
    block[-1] = size;
    return block;
}

void *calloc(size_t count, size_t size)
{
    return malloc(count * size);
}

void *memalign(size_t, size_t size)
{
    return malloc(size);
}

void *aligned_alloc(size_t, size_t size)
{
    return malloc(size);
}

void *realloc(void *block, size_t size)
{
    return block ? memmove(malloc(size), block, size) : malloc(size);
}

void free(void *)
{
    if (is_locked)
        abort();
}

void free_sized(void *block, size_t size)
{
    if (((size_t *)block)[-1] != size)
        abort();
}

void free_aligned_sized(void *block, size_t, size_t size)
{
    free_sized(block, size);
}
#endif

#ifdef PROGRAM
int main(void)
{
    munmap(allocate_extent(1 << 20), 1 << 20);
    for (size_t size = 64; size < 4096; size += 64) {
        free_sized(malloc(size), size);
        free_aligned_sized(aligned_alloc(64, size), 64, size);
    }
    puts("done");
}
#endif
