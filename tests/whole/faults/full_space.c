#include "full_space.h"

#include <string.h>
#include <sys/mman.h>

bool (*full_space_failure_hook)(void);
atomic_long full_space_resource_count;

/* The handle of every queue and fence. */
static char handle;

static bool should_fail(void)
{
    return full_space_failure_hook && full_space_failure_hook();
}

static stow_status get_injected_status(void)
{
    return should_fail() ? STOW_ERR_BACKEND : STOW_OK;
}

/* Relaxed, so that it adds no synchronization that would hide a race from ThreadSanitizer. */
static void add_resource_count(long count)
{
    atomic_fetch_add_explicit(&full_space_resource_count, count, memory_order_relaxed);
}

static void *allocate_chunk(void *self, size_t size)
{
    if (should_fail())
        return NULL;
    char *chunk = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (chunk == MAP_FAILED)
        return NULL;
    add_resource_count(1);
    return memset(chunk, 0xcd, size < 4096 ? size : 4096);
}

static void deallocate_chunk(void *self, void *ptr, size_t size)
{
    munmap(ptr, size);
    add_resource_count(-1);
}

static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction dir)
{
    if (should_fail())
        return STOW_ERR_BACKEND;
    memcpy(dst, src, size);
    return STOW_OK;
}

static stow_status synchronize_space(void *self)
{
    return get_injected_status();
}

static stow_status fill_bytes(void *self, void *dst, int byte, size_t size)
{
    if (should_fail())
        return STOW_ERR_BACKEND;
    memset(dst, byte, size);
    return STOW_OK;
}

/* Always moves the chunk. */
static void *resize_chunk(void *self, void *ptr, size_t old_size, size_t new_size)
{
    void *moved = allocate_chunk(self, new_size);
    if (moved) {
        memcpy(moved, ptr, old_size < new_size ? old_size : new_size);
        deallocate_chunk(self, ptr, old_size);
    }
    return moved;
}

static void discard_pages(void *self, void *ptr, size_t size)
{
    madvise(ptr, size, MADV_DONTNEED);
}

static stow_status copy_pieces(void *self, const stow_piece *pieces, size_t count, stow_direction dir)
{
    for (size_t i = 0; i < count; i++)
        if (copy_bytes(self, pieces[i].dst, pieces[i].src, pieces[i].size, dir) != STOW_OK)
            return STOW_ERR_BACKEND;
    return STOW_OK;
}

static int is_peer(void *self, void *other)
{
    return 1;
}

static stow_status copy_from_peer(void *self, void *dst, void *other, const void *src, size_t size)
{
    return copy_bytes(self, dst, src, size, STOW_WITHIN_SPACE);
}

static stow_status create_queue(void *self, void **queue)
{
    if (should_fail())
        return STOW_ERR_BACKEND;
    add_resource_count(1);
    *queue = &handle;
    return STOW_OK;
}

static void destroy_handle(void *self, void *queue_or_fence)
{
    add_resource_count(-1);
}

static stow_status enqueue_copy(void *self, void *queue, void *dst, const void *src, size_t size, stow_direction dir)
{
    return copy_bytes(self, dst, src, size, dir);
}

static stow_status wait_for_queue(void *self, void *queue)
{
    return get_injected_status();
}

static void *create_fence(void *self, void *queue)
{
    void *fence = NULL;
    create_queue(self, &fence);
    return fence;
}

static int is_fence_passed(void *self, void *fence)
{
    return !should_fail();
}

static stow_status pin_range(void *self, void *ptr, size_t size)
{
    return create_fence(self, NULL) ? STOW_OK : STOW_ERR_BACKEND;
}

static stow_status unpin_range(void *self, void *ptr, size_t size)
{
    if (should_fail())
        return STOW_ERR_BACKEND;
    add_resource_count(-1);
    return STOW_OK;
}

static stow_status prefetch_range(void *self, void *queue, const void *ptr, size_t size, int host)
{
    return get_injected_status();
}

static stow_status advise_range(void *self, const void *ptr, size_t size, stow_advice advice, int host)
{
    return get_injected_status();
}

stow_space *create_full_space(const char *name, stow_memory_type type, unsigned features)
{
    static const stow_space_ops async_ops = {
        .synchronize = synchronize_space,
        .fill = fill_bytes,
        .copy_pieces = copy_pieces,
        .is_peer = is_peer,
        .copy_from_peer = copy_from_peer,
        .queue_create = create_queue,
        .queue_destroy = destroy_handle,
        .queue_copy = enqueue_copy,
        .queue_wait = wait_for_queue,
        .fence_create = create_fence,
        .fence_is_passed = is_fence_passed,
        .fence_destroy = destroy_handle,
        .pin = pin_range,
        .unpin = unpin_range,
        .prefetch = prefetch_range,
        .advise = advise_range,
    };
    stow_space_ops ops = features & FULL_SPACE_ASYNC ? async_ops : (stow_space_ops){0};
    ops.struct_size = sizeof ops;
    ops.type = type;
    ops.allocate = allocate_chunk;
    ops.deallocate = deallocate_chunk;
    ops.copy = type == STOW_MEMORY_HOST ? NULL : copy_bytes;
    ops.resize = features & FULL_SPACE_RESIZABLE ? resize_chunk : NULL;
    ops.discard = features & FULL_SPACE_RESIZABLE ? discard_pages : NULL;
    return stow_space_create(name, &ops, NULL);
}
