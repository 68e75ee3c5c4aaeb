/* A program that uses Stowage for some of its memory. */
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <sys/mman.h>

static void *volatile sink;

static void delete_with_free(void *ptr, void *context)
{
    puts(context);
    free(ptr);
}

static void *allocate_chunk(void *state, size_t size)
{
    (void)state;
    sink = malloc(size);
    return sink;
}

static void free_chunk(void *state, void *ptr, size_t size)
{
    (void)state, (void)size;
    free(ptr);
}

static int add_size(const stow_record *block, void *sum)
{
    *(size_t *)sum += block->size;
    return 0;
}

static void adopt_malloc_blocks(void)
{
    void *data = malloc(500);
    printf("%d\n", stow_adopt(stow_host(), "brief", data, 500, delete_with_free, "deleted"));
    stow_release(data);

    data = malloc(600);
    printf("%d\n", stow_adopt(stow_host(), "table", data, 600, NULL, NULL));

    data = malloc(700);
    printf("%d\n", (stow_adopt)(stow_host(), "bare", data, 700, NULL, NULL));
    stow_release(data);
    free(data);
}

/* Adopts half of a mapping. */
static void adopt_mapping(void)
{
    char *data = mmap(NULL, 16384, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    printf("%d\n", stow_adopt(stow_host(), "mapped", data, 8192, NULL, NULL));
}

int main(int argc, char **argv)
{
    static const stow_space_ops ops = {sizeof ops, STOW_MEMORY_HOST, allocate_chunk, free_chunk};
    sink = stow_alloc(stow_host(), "pressure", 800);
    if (argc > 1 && strcmp(argv[1], "free") == 0)
        free(sink);
    sink = stow_alloc(stow_space_create("arena", &ops, NULL), "own", 90);
    if (argc > 1)
        sink = stow_alloc(stow_space_get(argv[1]), "device", 4000);
    sink = malloc(10);
    sink = realloc(sink, 300);
    stow_free(malloc(200));
    adopt_malloc_blocks();
    if (getenv("MAP"))
        adopt_mapping();
    if (getenv("DUMP"))
        stow_dump(getenv("DUMP"));
    stow_usage total, host;
    stow_space_usage(NULL, &total);
    stow_space_usage(stow_host(), &host);
    printf("%zu %zu %zu\n", stow_leaks_since(0, NULL), total.live_bytes, host.peak_bytes);
    stow_foreach(NULL, add_size, &total.live_bytes);
    printf("%zu\n", total.live_bytes);
}
