#include "fixture.h"

#include <sys/mman.h>
#include <unistd.h>

#define DEVICE_SIZE (256 * MIB)

NOINLINE hidden_pointer allocate_hidden_block(stow_space *space, const char *label, size_t size)
{
    void *block = stow_calloc_at(space, label, size, 1, "mesh.c", 1);
    REQUIRE(block);
    return ~(uintptr_t)block;
}

NOINLINE char *decode_pointer(hidden_pointer block)
{
    return (char *)~block;
}

NOINLINE void store_pointer(void *volatile *slot, hidden_pointer block, ptrdiff_t offset)
{
    *slot = decode_pointer(block) + offset;
}

NOINLINE void link_blocks(hidden_pointer from, size_t word, hidden_pointer to, ptrdiff_t offset)
{
    char *pointer = decode_pointer(to) + offset;
    REQUIRE(stow_copy(decode_pointer(from) + word * sizeof pointer, &pointer, sizeof pointer) == STOW_OK);
}

static int release_block(const stow_record *block, void *)
{
    return stow_release(block->data) != STOW_OK;
}

void release_all_blocks(void)
{
    assert_ok(stow_foreach(NULL, release_block, NULL));
}

NOINLINE void clear_dead_stack(void)
{
    char dead[32 * KIB];
    explicit_bzero(dead, sizeof dead);
}

NOINLINE size_t count_orphans(void)
{
    clear_dead_stack();
    return stow_print_orphans(NULL);
}

NOINLINE const char *capture_orphan_report(void)
{
    static char *report;
    int fd = memfd_create("orphans", 0);
    clear_dead_stack();
    stow_print_orphans_fd(fd);
    free(report);
    report = read_entire_file(fd);
    close(fd);
    return report;
}

_Atomic size_t opaque_bytes_read;
_Atomic int opaque_copy_fails;

static hidden_pointer device_start;
static char *device_bytes;
static size_t device_used;

static void *allocate_on_device(void *, size_t size)
{
    size_t start = stow_align_up(device_used, 256);
    if (start + size > DEVICE_SIZE)
        return NULL;
    device_used = start + size;
    return decode_pointer(device_start) + start;
}

static void deallocate_on_device(void *, void *, size_t)
{
}

static stow_status copy_scrambled(void *, void *dst, const void *src, size_t size, stow_direction direction)
{
    if (opaque_copy_fails)
        return STOW_ERR_BACKEND;
    const char *start = decode_pointer(device_start);
    char *to = direction == STOW_FROM_SPACE ? dst : device_bytes + ((char *)dst - start);
    const char *from = direction == STOW_TO_SPACE ? src : device_bytes + ((char *)src - start);
    for (size_t i = 0; i < size; i++)
        to[i] = (char)(direction == STOW_WITHIN_SPACE ? from[i] : from[i] ^ 0x55);
    opaque_bytes_read += direction == STOW_FROM_SPACE ? size : 0;
    return STOW_OK;
}

stow_space *create_opaque_device(stow_memory_type type)
{
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    device_start = ~(uintptr_t)mmap(NULL, DEVICE_SIZE, PROT_NONE, flags, -1, 0);
    device_bytes = mmap(NULL, DEVICE_SIZE, PROT_READ | PROT_WRITE, flags, -1, 0);
    stow_space_ops ops = {.struct_size = sizeof ops,
                          .type = type,
                          .allocate = allocate_on_device,
                          .deallocate = deallocate_on_device,
                          .copy = copy_scrambled};
    stow_space *space = stow_space_create("opaque", &ops, NULL);
    REQUIRE(space);
    return space;
}
