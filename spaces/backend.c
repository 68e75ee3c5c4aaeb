/* Validates a space's table of operations, and wraps each call to it. */
#include "spaces/spaces.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/interceptor.h"

static bool validate_operation_groups(const stow_space_ops *ops, struct failure *failure)
{
    const struct {
        int missing_count, member_count;
        const char *names;
    } groups[] = {
        {!ops->is_peer + !ops->copy_from_peer, 2, "is_peer and copy_from_peer"},
        {!ops->queue_create + !ops->queue_destroy + !ops->queue_copy + !ops->queue_wait, 4,
         "queue_create, queue_destroy, queue_copy and queue_wait"},
        {!ops->fence_create + !ops->fence_is_passed + !ops->fence_destroy, 3,
         "fence_create, fence_is_passed and fence_destroy"},
        {!ops->pin + !ops->unpin, 2, "pin and unpin"},
    };
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        if (groups[i].missing_count != 0 && groups[i].missing_count != groups[i].member_count)
            return set_failure(failure, STOW_ERR_INVALID, "%s go together", groups[i].names);
    return true;
}

bool backend_init(struct backend *backend, const stow_space_ops *ops, void *self, struct failure *failure)
{
    *backend = (struct backend){.self = self};
    if (!ops)
        return set_failure(failure, STOW_ERR_INVALID, "the table of operations is NULL");
    if (ops->struct_size != sizeof *ops)
        return set_failure(failure, STOW_ERR_INVALID, "struct_size is %zu, but sizeof(stow_space_ops) is %zu",
                           ops->struct_size, sizeof *ops);
    backend->ops = *ops;
    if (ops->type < STOW_MEMORY_HOST || ops->type > STOW_MEMORY_DEVICE)
        return set_failure(failure, STOW_ERR_INVALID, "type must be host, pinned, managed or device");
    if (!ops->allocate || !ops->deallocate)
        return set_failure(failure, STOW_ERR_INVALID, "allocate and deallocate are required");
    if (ops->type == STOW_MEMORY_DEVICE && !ops->copy)
        return set_failure(failure, STOW_ERR_INVALID, "device memory requires copy");
    return validate_operation_groups(ops, failure);
}

bool backend_is_available(const struct backend *backend, struct failure *failure)
{
    /* This check precedes every operation, and an operation may call back into Stowage. */
    ASSERT_UNLOCKED();
    return !backend->runtime || runtime_is_available(backend->runtime, failure);
}

bool backend_is_memory_valid(const struct backend *backend)
{
    return !backend->runtime || runtime_is_available(backend->runtime, NULL);
}

static bool record_backend_failure(const struct backend *backend, stow_status status, const char *fallback,
                                   struct failure *failure)
{
    char cause[sizeof failure->cause] = "";
    if (backend->ops.explain) {
        stow_status explained_status = backend->ops.explain(backend->self, cause, sizeof cause);
        cause[sizeof cause - 1] = '\0';
        status = explained_status == STOW_OK ? status : explained_status;
    }
    return set_failure(failure, status, "%s", cause[0] ? cause : fallback);
}

bool backend_check_status(const struct backend *backend, stow_status status, const char *operation,
                          struct failure *failure)
{
    if (status == STOW_OK)
        return true;
    char fallback[64];
    (void)snprintf(fallback, sizeof fallback, "the space's %s failed", operation);
    return record_backend_failure(backend, status, fallback, failure);
}

bool backend_can_access(const struct backend *backend, const struct backend *other)
{
    return backend == other ||
           (backend->ops.is_peer && backend->ops.is_peer == other->ops.is_peer && backend_is_available(backend, NULL) &&
            backend->ops.is_peer(backend->self, other->self));
}

/* Memory that an operation gets from malloc becomes a chunk, so the interceptor must not count it a second time. */
static void notify_interceptor(bool is_entering)
{
    if (get_interceptor())
        get_interceptor()->on_space_operation(is_entering);
}

bool backend_get_memory_info(const struct backend *backend, size_t *free_bytes, size_t *total_bytes)
{
    size_t reported_free, reported_total;
    if (!backend->ops.memory_info || !backend_is_available(backend, NULL) ||
        backend->ops.memory_info(backend->self, &reported_free, &reported_total) != STOW_OK)
        return false;
    *free_bytes = reported_free;
    *total_bytes = reported_total;
    return true;
}

/* The recorder reads `capacity` under a lock, where it cannot call the space. The device already has a context. */
static void cache_device_capacity(const struct backend *backend)
{
    size_t free_bytes, total_bytes = SIZE_MAX;
    if (!backend->ops.memory_info || load_relaxed(&backend->capacity) > 0)
        return;
    backend_get_memory_info(backend, &free_bytes, &total_bytes);
    store_relaxed(&((struct backend *)backend)->capacity, total_bytes);
}

void *backend_allocate(const struct backend *backend, size_t size, struct failure *failure)
{
    if (!backend_is_available(backend, failure))
        return NULL;
    notify_interceptor(true);
    void *ptr = backend->ops.allocate(backend->self, size);
    notify_interceptor(false);
    if (!ptr)
        record_backend_failure(backend, STOW_ERR_NOMEM, "the space is full", failure);
    else
        cache_device_capacity(backend);
    return ptr;
}

void backend_deallocate(const struct backend *backend, void *ptr, size_t size)
{
    /* Like free(), a release preserves errno. */
    int saved_errno = errno;
    if (backend_is_available(backend, NULL))
        backend->ops.deallocate(backend->self, ptr, size);
    errno = saved_errno;
}

void *backend_resize(const struct backend *backend, void *ptr, size_t old_size, size_t new_size)
{
    if (!backend_is_available(backend, NULL))
        return NULL;
    notify_interceptor(true);
    void *resized = backend->ops.resize(backend->self, ptr, old_size, new_size);
    notify_interceptor(false);
    return resized;
}

bool (*_Atomic backend_is_capturing)(const struct backend *backend);

bool backend_synchronize(const struct backend *backend, struct failure *failure)
{
    bool (*is_capturing)(const struct backend *) = load_acquire(&backend_is_capturing);
    if (!backend_is_available(backend, failure))
        return false;
    if (is_capturing && is_capturing(backend))
        return set_failure(failure, STOW_ERR_INVALID, "a stream is being captured into a graph");
    return backend_check_status(backend, backend->ops.synchronize(backend->self), "synchronize", failure);
}

bool backend_copy(const struct backend *backend, void *dst, const void *src, size_t size, stow_direction direction,
                  struct failure *failure)
{
    if (!backend_is_available(backend, failure))
        return false;
    if (!backend->ops.copy) {
        memmove(dst, src, size);
        return true;
    }
    stow_status status = backend->ops.copy(backend->self, dst, src, size, direction);
    return backend_check_status(backend, status, "copy", failure);
}

bool backend_copy_pieces(const struct backend *backend, const stow_piece *pieces, size_t count,
                         stow_direction direction, struct failure *failure)
{
    if (backend->ops.copy_pieces)
        return backend_is_available(backend, failure) &&
               backend_check_status(backend, backend->ops.copy_pieces(backend->self, pieces, count, direction),
                                    "copy_pieces", failure);
    for (const stow_piece *piece = pieces; piece < pieces + count; piece++)
        if (!backend_copy(backend, piece->dst, piece->src, piece->size, direction, failure))
            return false;
    return true;
}

/* Copies up to 4 KiB of `byte` from the host, then doubles the filled range with copies within the space. */
static bool fill_by_copying(const struct backend *backend, char *dst, int byte, size_t size, struct failure *failure)
{
    char pattern[4 * KIB];
    size_t filled_size = min_size(size, sizeof pattern);
    if (!backend_copy(backend, dst, memset(pattern, byte, filled_size), filled_size, STOW_TO_SPACE, failure))
        return false;
    for (size_t copy_size; filled_size < size; filled_size += copy_size) {
        copy_size = min_size(filled_size, size - filled_size);
        if (!backend_copy(backend, dst + filled_size, dst, copy_size, STOW_WITHIN_SPACE, failure))
            return false;
    }
    return true;
}

bool backend_fill(const struct backend *backend, void *dst, int byte, size_t size, struct failure *failure)
{
    if (!backend_is_available(backend, failure))
        return false;
    if (backend->ops.fill) {
        stow_status status = backend->ops.fill(backend->self, dst, byte, size);
        return backend_check_status(backend, status, "fill", failure);
    }
    if (!backend_is_host_accessible(backend))
        return fill_by_copying(backend, dst, byte, size, failure);
    memset(dst, byte, size);
    return true;
}
