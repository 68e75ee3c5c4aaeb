/* The module interface of a CUDA-like driver, and the operations of its device, managed and pinned spaces. */
#include "spaces/gpu/gpu.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "spaces/module.h"

static const struct gpu_device *get_device(const struct gpu_space *space)
{
    return space->device;
}

/* Chunks */

static void *allocate_chunk(void *self, size_t size)
{
    const struct gpu_space *space = self;
    void *ptr = NULL;
    if (GPU_CALL(space->device, driver_allocate(space->type, size, &ptr)) != STOW_OK)
        return NULL;
    if (space->device->tool)
        space->device->tool->on_chunk_allocated(ptr, size);
    return ptr;
}

/* Ignores failure: the driver has already freed the memory of a device that faulted, was reset or shut down. */
static void deallocate_chunk(void *self, void *ptr, size_t)
{
    const struct gpu_space *space = self;
    if (space->device->tool)
        space->device->tool->on_chunk_freed(ptr);
    GPU_CALL(space->device, driver_deallocate(space->type, ptr));
}

static stow_status synchronize_space(void *self)
{
    const struct gpu_space *space = self;
    return space->type == STOW_MEMORY_DEVICE ? gpu_synchronize_device(space->device)
                                             : gpu_synchronize_all_devices(space->device);
}

static stow_status get_memory_info(void *self, size_t *free_bytes, size_t *total_bytes)
{
    return GPU_CALL(get_device(self), driver_get_memory_info(free_bytes, total_bytes));
}

/*
 * Copies and fills that are complete on return. The driver's "synchronous" functions may return before the transfer
 * completes, so each transfer is enqueued in a stream, which is then synchronized.
 */

static int record_new_event(void *stream, void **event)
{
    int result = driver_create_event(event);
    if (result != 0)
        return result;
    result = driver_record_event(*event, stream);
    if (result != 0)
        driver_destroy_event(*event);
    return result;
}

/* Waits for the current context's default stream. Recording an event makes it depend on all blocking streams too. */
static int drain_default_stream(void)
{
    void *event;
    int result = record_new_event(NULL, &event);
    if (result != 0)
        return result;
    result = driver_synchronize_stream(NULL);
    driver_destroy_event(event);
    return result;
}

/* Like cudaMemcpy, a copy is ordered after the work on the thread's current device, even if that is not `device`. */
static stow_status drain_caller_context(const struct gpu_device *device)
{
    void *context = NULL;
    int result = driver_get_current_context(&context);
    struct gpu_scope scope = {};
    if (result == 0 && context && context != device->context) {
        gpu_relax_capture_mode(&scope);
        result = drain_default_stream();
    }
    return gpu_leave_scope(device, &scope, result);
}

/*
 * A piece whose `src` is NULL is filled with `byte`. Synchronizes `stream` even after a failure, because the pieces
 * that were already enqueued still access the caller's memory.
 */
static int run_transfers(void *stream, const stow_piece *pieces, size_t count, int byte)
{
    int result = 0;
    for (const stow_piece *piece = pieces; result == 0 && piece < pieces + count; piece++)
        result = piece->src ? driver_copy_async(stream, piece->dst, piece->src, piece->size)
                            : driver_fill_async(stream, piece->dst, byte, piece->size);
    int synchronize_result = driver_synchronize_stream(stream);
    return result ? result : synchronize_result;
}

static int run_transfers_under_tool(const struct gpu_tool *tool, void *stream, const stow_piece *pieces, size_t count,
                                    int byte)
{
    int result = 0;
    for (const stow_piece *piece = pieces; result == 0 && piece < pieces + count; piece++) {
        bool is_dst_granted = tool->grant_access(piece->dst, piece->size);
        bool is_src_granted = tool->grant_access(piece->src, piece->size);
        result = run_transfers(stream, piece, 1, byte);
        if (is_dst_granted)
            tool->revoke_access(piece->dst);
        if (is_src_granted)
            tool->revoke_access(piece->src);
    }
    return result;
}

static stow_status transfer_pieces(const struct gpu_device *device, void *stream, const stow_piece *pieces,
                                   size_t count, int byte)
{
    return GPU_CALL(device, device->tool ? run_transfers_under_tool(device->tool, stream, pieces, count, byte)
                                         : run_transfers(stream, pieces, count, byte));
}

/* In a pinned space the host performs the transfer, after the device's earlier work has completed. */
static stow_status transfer_in_order(const struct gpu_space *space, stow_piece piece, int byte)
{
    stow_status status = drain_caller_context(space->device);
    if (status != STOW_OK)
        return status;
    if (space->type != STOW_MEMORY_PINNED)
        return transfer_pieces(space->device, NULL, &piece, 1, byte);
    status = GPU_CALL(space->device, drain_default_stream());
    if (status == STOW_OK && piece.src)
        memmove(piece.dst, piece.src, piece.size);
    else if (status == STOW_OK)
        memset(piece.dst, byte, piece.size);
    return status;
}

static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction)
{
    return transfer_in_order(self, (stow_piece){dst, src, size}, 0);
}

static stow_status fill_bytes(void *self, void *dst, int byte, size_t size)
{
    return transfer_in_order(self, (stow_piece){dst, NULL, size}, byte);
}

/* Header writes do not wait for the program's kernels. Reads do, because they check for corruption by those kernels. */
static stow_status copy_pieces(void *self, const stow_piece *pieces, size_t count, stow_direction direction)
{
    const struct gpu_device *device = get_device(self);
    return transfer_pieces(device, direction == STOW_TO_SPACE ? device->header_stream : NULL, pieces, count, 0);
}

static int is_peer(void *, void *)
{
    return 1;
}

/* The space with the higher memory type performs the copy, after the other space's device has completed its work. */
static stow_status copy_from_peer(void *self, void *dst, void *other, const void *src, size_t size)
{
    const struct gpu_space *destination = self, *source = other;
    const struct gpu_space *copier = destination->type >= source->type ? destination : source;
    const struct gpu_device *other_device = copier == destination ? source->device : destination->device;
    stow_status status = other_device == copier->device ? STOW_OK : GPU_CALL(other_device, drain_default_stream());
    return status == STOW_OK ? transfer_in_order(copier, (stow_piece){dst, src, size}, 0) : status;
}

/* A queue is a driver stream, and a fence is a driver event. */

static stow_status create_queue(void *self, void **queue)
{
    return GPU_CALL(get_device(self), driver_create_stream(true, queue));
}

static void destroy_queue(void *self, void *queue)
{
    GPU_CALL(get_device(self), driver_destroy_stream(queue));
}

static stow_status enqueue_copy(void *self, void *queue, void *dst, const void *src, size_t size, stow_direction)
{
    return GPU_CALL(get_device(self), driver_copy_async(queue, dst, src, size));
}

static stow_status enqueue_fill(void *self, void *queue, void *dst, int byte, size_t size)
{
    return GPU_CALL(get_device(self), driver_fill_async(queue, dst, byte, size));
}

static uint64_t get_queue_capture_id(void *self, void *queue)
{
    return gpu_get_capture_id(get_device(self), queue);
}

static stow_status wait_for_queue(void *self, void *queue)
{
    return GPU_CALL(get_device(self), driver_synchronize_stream(queue));
}

static void *create_fence(void *self, void *queue)
{
    void *event = NULL;
    return GPU_CALL(get_device(self), record_new_event(queue, &event)) == STOW_OK ? event : NULL;
}

static int is_fence_complete(void *self, void *fence)
{
    return GPU_CALL(get_device(self), driver_query_event(fence)) == STOW_OK;
}

static void destroy_fence(void *self, void *fence)
{
    GPU_CALL(get_device(self), driver_destroy_event(fence));
}

/* Pinning and hints */

static stow_status pin_memory(void *self, void *ptr, size_t size)
{
    return GPU_CALL(get_device(self), driver_pin_memory(ptr, size));
}

static stow_status unpin_memory(void *self, void *ptr, size_t)
{
    stow_status status = gpu_synchronize_all_devices(get_device(self));
    return status == STOW_OK ? GPU_CALL(get_device(self), driver_unpin_memory(ptr)) : status;
}

static stow_status prefetch_memory(void *self, void *queue, const void *ptr, size_t size, int to_host)
{
    const struct gpu_device *device = get_device(self);
    if (!device->capabilities.has_memory_hints)
        return STOW_OK;
    return GPU_CALL(device, driver_prefetch_async(queue, ptr, size, to_host ? GPU_HOST_LOCATION : device->number));
}

static stow_status advise_memory(void *self, const void *ptr, size_t size, stow_advice advice, int to_host)
{
    const struct gpu_device *device = get_device(self);
    if (!device->capabilities.has_memory_hints)
        return STOW_OK;
    return GPU_CALL(device, driver_advise_memory(ptr, size, advice, to_host ? GPU_HOST_LOCATION : device->number));
}

/* The module */

static stow_status open_space(stow_memory_type type, int number, stow_space_ops *ops, void **self, char *cause,
                              size_t capacity)
{
    const struct gpu_device *device;
    stow_status status = gpu_open_device(number, &device, cause, capacity);
    if (status != STOW_OK)
        return status;
    if (type == STOW_MEMORY_MANAGED && !device->capabilities.has_managed_memory) {
        snprintf(cause, capacity, "%s device %d has no managed memory", driver_name, number);
        return STOW_ERR_UNAVAILABLE;
    }
    *self = (void *)&device->spaces[type - STOW_MEMORY_PINNED];
    *ops = (stow_space_ops){
        .struct_size = sizeof *ops,
        .type = type,
        .allocate = allocate_chunk,
        .deallocate = deallocate_chunk,
        .synchronize = synchronize_space,
        .explain = gpu_explain_failure,
        .memory_info = type == STOW_MEMORY_DEVICE ? get_memory_info : NULL,
        .annotate = device->tool ? device->tool->annotate : NULL,
        .copy = copy_bytes,
        .fill = fill_bytes,
        .copy_pieces = copy_pieces,
        .is_peer = is_peer,
        .copy_from_peer = copy_from_peer,
        .queue_create = create_queue,
        .queue_destroy = destroy_queue,
        .queue_copy = enqueue_copy,
        .queue_fill = enqueue_fill,
        .queue_wait = wait_for_queue,
        .queue_capture = get_queue_capture_id,
        .fence_create = create_fence,
        .fence_is_passed = is_fence_complete,
        .fence_destroy = destroy_fence,
        .pin = pin_memory,
        .unpin = unpin_memory,
        .prefetch = prefetch_memory,
        .advise = advise_memory,
    };
    return STOW_OK;
}

static bool is_unreadable_by_host(const void *ptr)
{
    char byte;
    struct iovec local = {&byte, 1}, remote = {(void *)ptr, 1};
    return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) < 0 && errno == EFAULT;
}

static bool identify_pointer(const void *ptr, stow_memory_type *type, int *device)
{
    *type = STOW_MEMORY_UNREGISTERED;
    int result = gpu_bind_library(false, NULL, 0) ? driver_identify_pointer(ptr, type, device) : 0;
    /*
     * After a sticky error the driver cannot classify `ptr`. Treating unreadable memory as device memory makes a copy
     * return that error instead of faulting on the host.
     */
    if (result != 0 && driver_classify_error(result) == GPU_ERROR_STICKY && is_unreadable_by_host(ptr)) {
        *type = STOW_MEMORY_DEVICE;
        if (driver_get_current_device(device) != 0)
            *device = 0;
    }
    return *type != STOW_MEMORY_UNREGISTERED;
}

const struct space_module stow_module = {
    .version = MODULE_VERSION,
    .get_current_device = gpu_get_current_device,
    .open_space = open_space,
    .identify_pointer = identify_pointer,
};
