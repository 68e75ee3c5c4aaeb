/* Synchronous operations on raw byte ranges: finding their space, copying, filling, and untracked allocation. */
#include <stowage/copy.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "transfer/transfer.h"

/* Linux maps nothing else within 128 MiB of the top of the main thread's stack. */
static constexpr size_t MAIN_STACK_RESERVED_SIZE = 64 * MIB;

static uintptr_t heap_start = UINTPTR_MAX, stack_top;

void init_host_address_ranges(void)
{
    heap_start = (uintptr_t)sbrk(0);
    stack_top = getauxval(AT_RANDOM);
}

/* Most untracked buffers are in the brk heap or the main stack, so this test avoids most queries to GPU runtimes. */
static bool is_in_heap_or_main_stack(uintptr_t address)
{
    return (address >= heap_start && address < (uintptr_t)sbrk(0)) || stack_top - address < MAIN_STACK_RESERVED_SIZE;
}

static stow_status find_pool_of_untracked_memory(const void *ptr, const char *action, const struct pool **pool)
{
    struct device device;
    struct failure failure;
    init_spaces();
    if (is_in_heap_or_main_stack((uintptr_t)ptr) || !device_identify(ptr, &device))
        return STOW_OK;
    const stow_space *space = get_device_space(device, &failure);
    if (!space)
        return set_last_error(failure.status, "%s at %p failed: %s", action, ptr, failure.cause);
    *pool = space->pool;
    return STOW_OK;
}

stow_status find_pool_of_range(const void *ptr, size_t size, const char *action, struct location site,
                               const struct pool **pool)
{
    *pool = &host_pool;
    if (!ptr)
        return set_last_error(STOW_ERR_INVALID, "%s of %zu bytes at a NULL pointer", action, size);
    struct found_block found;
    struct failure failure;
    bool is_found = find_live_block(ptr, &found);
    const struct span *span = is_found ? NULL : find_innermost_span(ptr);
    /* Another thread may be promoting a malloc block. promote_tagged_block() waits for it to finish. */
    if (span && span->size_class == CLASS_ADOPTED)
        is_found = promote_tagged_block(ptr) && find_live_block(ptr, &found);
    if (is_found) {
        if (!ensure_space_open(get_record_space(get_block_record(found.block)), &failure))
            return set_last_error(failure.status, "%s at %p failed: %s", action, ptr, failure.cause);
        *pool = get_block_pool(found.block);
        size_t available_size = found.size - (size_t)((const char *)ptr - found.data);
        return size <= available_size ? STOW_OK : report_invalid_range(ptr, size, action, site);
    }
    if (!span && size > UINTPTR_MAX - (uintptr_t)ptr)
        return set_last_error(STOW_ERR_OVERFLOW, "%s of %zu bytes at %p overflows", action, size, ptr);
    if (!span)
        return find_pool_of_untracked_memory(ptr, action, pool);
    *pool = load_acquire(&span->pool);
    bool fits = span->size_class == CLASS_RAW && size <= load_relaxed(&span->end) - (uintptr_t)ptr;
    return fits ? STOW_OK : report_invalid_range(ptr, size, action, site);
}

void *retain_block_containing(const void *ptr, const char *site)
{
    stow_record record;
    return stow_lookup_retain_at(ptr, &record, site, 0) ? record.data : NULL;
}

static stow_status copy_range(void *dst, const void *src, size_t size, struct location site)
{
    const struct pool *to, *from;
    struct failure failure;
    if (size == 0)
        return STOW_OK;
    stow_status status = find_pool_of_range(dst, size, "copy", site, &to);
    if (status == STOW_OK)
        status = find_pool_of_range(src, size, "copy", site, &from);
    if (status != STOW_OK || copy_between_pools(to, dst, from, src, size, &failure))
        return status;
    return set_last_error(failure.status, "copy of %zu bytes from %p to %p failed: %s", size, src, dst, failure.cause);
}

static stow_status fill_range(void *dst, int byte, size_t size, struct location site)
{
    const struct pool *pool;
    struct failure failure;
    if (size == 0)
        return STOW_OK;
    stow_status status = find_pool_of_range(dst, size, "fill", site, &pool);
    if (status != STOW_OK || backend_fill(&pool->backend, dst, byte, size, &failure))
        return status;
    return set_last_error(failure.status, "fill of %zu bytes at %p failed: %s", size, dst, failure.cause);
}

stow_status stow_copy_at(void *dst, const void *src, size_t size, const char *file, int line)
{
    return copy_range(dst, src, size, LOCATION(file, line));
}

stow_status(stow_copy)(void *dst, const void *src, size_t size)
{
    return copy_range(dst, src, size, CALLER_LOCATION);
}

stow_status stow_memset_at(void *dst, int byte, size_t size, const char *file, int line)
{
    return fill_range(dst, byte, size, LOCATION(file, line));
}

stow_status(stow_memset)(void *dst, int byte, size_t size)
{
    return fill_range(dst, byte, size, CALLER_LOCATION);
}

/* Non-host memory is registered in the address map, so that copies and fills can find its space. */
static void *allocate_raw_memory(struct pool *pool, size_t size, struct failure *failure)
{
    if (size > MAX_BLOCK_SIZE) {
        set_failure(failure, STOW_ERR_NOMEM, "the size exceeds the maximum of 128 TiB");
        return NULL;
    }
    char *ptr = backend_allocate(&pool->backend, size, failure);
    if (!ptr || pool == &host_pool)
        return ptr;
    struct span *span = create_span(CLASS_RAW, pool);
    if (!span) {
        backend_deallocate(&pool->backend, ptr, size);
        set_metadata_failure(failure);
        return NULL;
    }
    set_span_range(span, ptr, size, ptr, size);
    register_span(span);
    return ptr;
}

void *stow_space_allocate(stow_space *space, size_t size)
{
    if (!space) {
        set_last_error(STOW_ERR_INVALID, "cannot allocate raw memory: the space is NULL");
        return NULL;
    }
    init_spaces();
    struct failure failure;
    void *ptr = allocate_raw_memory(space->pool, max_size(size, 1), &failure);
    if (!ptr && failure.status == STOW_ERR_NOMEM && stow_space_trim(space) == STOW_OK)
        ptr = allocate_raw_memory(space->pool, max_size(size, 1), &failure);
    if (!ptr)
        set_last_error(failure.status, "cannot allocate %zu raw bytes in %s: %s", size, space->name, failure.cause);
    return ptr;
}

static struct span *find_raw_span(const struct pool *pool, const void *ptr)
{
    struct span_position position = make_position_after(ptr);
    for (struct span *span; (span = find_next_enclosing_span(ptr, &position));)
        if (span->size_class == CLASS_RAW && load_relaxed(&span->pool) == pool && position.start == (uintptr_t)ptr)
            return span;
    return NULL;
}

void stow_space_deallocate(stow_space *space, void *ptr, size_t size)
{
    if (!ptr)
        return;
    struct span *span = space ? find_raw_span(space->pool, ptr) : NULL;
    if (!space || (!span && space->pool != &host_pool)) {
        set_last_error(STOW_ERR_INVALID, "%p was not returned by stow_space_allocate for this space", ptr);
        return;
    }
    init_spaces();
    if (span) {
        size = load_relaxed(&span->base_size);
        unregister_span(span);
        destroy_span(span);
    }
    backend_deallocate(&space->pool->backend, ptr, max_size(size, 1));
}
