/* The physical placement of memory: pinned ranges, memory type queries, and hints for managed memory. */
#include <stowage/alloc.h>
#include <stowage/managed.h>

#include "transfer/transfer.h"

/* The site that reports show for the reference that a pin holds. */
static constexpr char PIN_SITE[] = "a pinned range";

struct pinned_range {
    char *start;
    size_t size;
    const struct backend *backend;
    void *block;      /* The retained block that contains the range, so that the pool cannot unmap it; or NULL. */
    bool is_changing; /* A thread is in the backend's `pin` or `unpin`, with no lock held. */
};

/* The pinned ranges, sorted by address. Protected by LOCK_QUEUES, but `pin_count` may be read without it. */
static struct array pin_storage;
static struct pinned_range *pins; /* Equals `pin_storage.items`. */
static _Atomic size_t pin_count;

/* Empty ranges are only counted, because one may have the same address as any other range. */
static size_t empty_pin_count;

/* Returns the index of the first range that ends after `ptr`. */
static size_t find_first_pin_ending_after(const void *ptr)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    size_t low = 0, high = load_relaxed(&pin_count);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)pins[middle].start + pins[middle].size > (uintptr_t)ptr)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static struct pinned_range *find_overlapping_pin(const void *ptr, size_t size)
{
    size_t i = find_first_pin_ending_after(ptr);
    bool found = i < load_relaxed(&pin_count) && is_range_overlapping(ptr, size, pins[i].start, pins[i].size);
    return found ? &pins[i] : NULL;
}

/* Returns false for a range that was only recorded, because its space has no `pin` operation. */
static bool is_address_pinned(const void *ptr)
{
    if (load_relaxed(&pin_count) == 0)
        return false;
    LOCK_QUEUES_FOR_SCOPE();
    const struct pinned_range *pin = find_overlapping_pin(ptr, 1);
    bool is_pinned = pin && !pin->is_changing && pin->backend->ops.pin;
    return is_pinned;
}

static bool insert_pin(struct pinned_range pin, struct failure *failure)
{
    LOCK_QUEUES_FOR_SCOPE();
    size_t count = load_relaxed(&pin_count), index = find_first_pin_ending_after(pin.start);
    if (find_overlapping_pin(pin.start, pin.size))
        return set_failure(failure, STOW_ERR_INVALID, "the range overlaps a range that is already pinned");
    if (!get_or_extend_array(&pin_storage, count, sizeof *pins))
        return set_metadata_failure(failure);
    pins = pin_storage.items;
    memmove(pins + index + 1, pins + index, (count - index) * sizeof *pins);
    pins[index] = pin;
    store_relaxed(&pin_count, count + 1);
    return true;
}

/* Clears `is_changing` for `pin`, and removes it from `pins` unless `is_pinned` is set. */
static void finish_pin_change(const struct pinned_range *pin, bool is_pinned)
{
    LOCK_QUEUES_FOR_SCOPE();
    size_t i = find_first_pin_ending_after(pin->start);
    pins[i].is_changing = false;
    if (!is_pinned)
        memmove(pins + i, pins + i + 1, (sub_relaxed(&pin_count, 1) - 1 - i) * sizeof *pins);
}

static bool begin_unpin(const struct backend *backend, const void *ptr, struct pinned_range *out)
{
    LOCK_QUEUES_FOR_SCOPE();
    struct pinned_range *pin = find_overlapping_pin(ptr, 1);
    bool found = pin && pin->start == ptr && pin->backend == backend && !pin->is_changing;
    if (found) {
        pin->is_changing = true;
        *out = *pin;
    }
    return found;
}

static stow_status pin_empty_range(void)
{
    LOCK_QUEUES_FOR_SCOPE();
    empty_pin_count++;
    return STOW_OK;
}

static bool unpin_empty_range(void)
{
    LOCK_QUEUES_FOR_SCOPE();
    bool found = empty_pin_count > 0;
    empty_pin_count -= found;
    return found;
}

static bool call_pin_operation(const struct pinned_range *pin, stow_status (*operation)(void *, void *, size_t),
                               const char *name, struct failure *failure)
{
    const struct backend *backend = pin->backend;
    return backend_is_available(backend, failure) &&
           (!operation ||
            backend_check_status(backend, operation(backend->self, pin->start, pin->size), name, failure));
}

static bool add_pin(struct pinned_range pin, const struct pool *owner, struct failure *failure)
{
    if (!insert_pin(pin, failure))
        return false;
    stow_memory_type type = owner->backend.ops.type;
    bool is_pinned = type == STOW_MEMORY_HOST
                         ? call_pin_operation(&pin, pin.backend->ops.pin, "pin", failure)
                         : set_failure(failure, STOW_ERR_INVALID, "the range is %s memory, not host memory",
                                       stow_memory_type_name(type));
    finish_pin_change(&pin, is_pinned);
    return is_pinned;
}

stow_status stow_pin(stow_space *device, void *ptr, size_t size)
{
    const struct pool *owner;
    struct failure failure;
    if (!device)
        return set_last_error(STOW_ERR_INVALID, "cannot pin memory for a NULL space");
    if (size == 0)
        return pin_empty_range();
    init_spaces();
    stow_status status = find_pool_of_range(ptr, size, "pinning", CALLER_LOCATION, &owner);
    if (status != STOW_OK)
        return status;
    struct pinned_range pin = {ptr, size, &device->pool->backend, retain_block_containing(ptr, PIN_SITE), true};
    if (add_pin(pin, owner, &failure))
        return STOW_OK;
    stow_release_at(pin.block, PIN_SITE, 0);
    return set_last_error(failure.status, "cannot pin %zu bytes at %p for %s: %s", size, ptr, device->name,
                          failure.cause);
}

stow_status stow_unpin(stow_space *device, void *ptr)
{
    struct failure failure;
    struct pinned_range pin;
    if (!device)
        return set_last_error(STOW_ERR_INVALID, "cannot unpin memory for a NULL space");
    if (!begin_unpin(&device->pool->backend, ptr, &pin))
        return unpin_empty_range()
                   ? STOW_OK
                   : set_last_error(STOW_ERR_INVALID, "cannot unpin %p: no range pinned for %s starts there", ptr,
                                    device->name);
    /* An unavailable runtime has no pinned pages, so that failure counts as success. */
    bool is_unpinned =
        call_pin_operation(&pin, pin.backend->ops.unpin, "unpin", &failure) || failure.status == STOW_ERR_UNAVAILABLE;
    finish_pin_change(&pin, !is_unpinned);
    if (!is_unpinned)
        return set_last_error(failure.status, "cannot unpin %p for %s: %s", ptr, device->name, failure.cause);
    return stow_release_at(pin.block, PIN_SITE, 0);
}

stow_memory_type stow_memory_type_of(const void *ptr)
{
    if (!ptr)
        return STOW_MEMORY_NONE;
    if (is_address_pinned(ptr))
        return STOW_MEMORY_PINNED;
    struct found_block found;
    const struct span *span = find_live_block(ptr, &found) ? get_block_span(found.block) : find_innermost_span(ptr);
    if (span)
        return load_acquire(&span->pool)->backend.ops.type;
    struct device device;
    return device_identify(ptr, &device) ? device.type : STOW_MEMORY_UNREGISTERED;
}

static bool is_host_location(const stow_space *location)
{
    return location->type <= STOW_MEMORY_PINNED;
}

static stow_status report_hint_failure(const char *action, const void *ptr, const stow_space *location,
                                       const struct failure *failure)
{
    return set_last_error(failure->status, "%s of %p for %s failed: %s", action, ptr, location->name, failure->cause);
}

/* Sets `*hint_backend` to the backend that should receive a hint for `ptr`, or to NULL if there is nothing to do. */
static stow_status find_hint_backend(const void *ptr, size_t size, const stow_space *location, const char *action,
                                     struct location site, const struct backend **hint_backend)
{
    const struct pool *pool;
    struct failure failure;
    *hint_backend = NULL;
    if (!location)
        return set_last_error(STOW_ERR_INVALID, "%s of %p for a NULL space", action, ptr);
    if (size == 0)
        return STOW_OK;
    stow_status status = find_pool_of_range(ptr, size, action, site, &pool);
    if (status != STOW_OK || pool->backend.ops.type != STOW_MEMORY_MANAGED)
        return status;
    if (!backend_is_available(&pool->backend, &failure))
        return report_hint_failure(action, ptr, location, &failure);
    const struct backend *backend = is_host_location(location) ? &pool->backend : &location->pool->backend;
    if (!backend_can_access(backend, &pool->backend)) {
        set_failure(&failure, STOW_ERR_INVALID, "the memory belongs to another runtime");
        return report_hint_failure(action, ptr, location, &failure);
    }
    *hint_backend = backend;
    return STOW_OK;
}

stow_status stow_prefetch(stow_queue *queue, const void *ptr, size_t size, stow_space *location)
{
    const struct backend *hint_backend;
    struct failure failure;
    stow_status status = find_hint_backend(ptr, size, location, "prefetch", CALLER_LOCATION, &hint_backend);
    if (!hint_backend || !hint_backend->ops.prefetch)
        return status;
    bool uses_queue =
        queue && queue->timeline.backend->ops.queue_copy && backend_can_access(hint_backend, queue->timeline.backend);
    status = hint_backend->ops.prefetch(hint_backend->self, uses_queue ? queue->timeline.native : NULL, ptr, size,
                                        is_host_location(location));
    return backend_check_status(hint_backend, status, "prefetch", &failure)
               ? STOW_OK
               : report_hint_failure("prefetch", ptr, location, &failure);
}

stow_status stow_advise(const void *ptr, size_t size, stow_advice advice, stow_space *location)
{
    const struct backend *hint_backend;
    struct failure failure;
    if (advice < STOW_ADVISE_READ_MOSTLY || advice > STOW_ADVISE_NOT_ACCESSED_BY)
        return set_last_error(STOW_ERR_INVALID, "%d is not a valid stow_advice", (int)advice);
    stow_status status = find_hint_backend(ptr, size, location, "advice", CALLER_LOCATION, &hint_backend);
    if (!hint_backend || !hint_backend->ops.advise)
        return status;
    status = hint_backend->ops.advise(hint_backend->self, ptr, size, advice, is_host_location(location));
    return backend_check_status(hint_backend, status, "advise", &failure)
               ? STOW_OK
               : report_hint_failure("advice", ptr, location, &failure);
}
