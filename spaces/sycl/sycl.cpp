/*
 * The sycl module: spaces on unified shared memory, and device enumeration. It is one translation unit, because each
 * unit takes seconds to parse SYCL's headers.
 */
#include <cstring>
#include <memory>
#include <sycl/feature_test.hpp>
#include <sycl/platform.hpp>
#include <sycl/usm.hpp>
#include <sycl/usm/usm_pointer_info.hpp>
#include <sycl/version.hpp>

#include "spaces/module.h"
#include "spaces/sycl/devices.hpp"

/* This header requires SYCL's declarations. */
#include <stowage/sycl.h>

namespace stowage_sycl
{
namespace
{

const Space &get_space(const void *self)
{
    return *static_cast<const Space *>(self);
}

Device &get_device(const void *self)
{
    return *get_space(self).device;
}

sycl::queue get_copy_queue(const void *self)
{
    return Registry::get_instance().get_queues(get_device(self)).copy_queue;
}

struct UsmKind {
    sycl::usm::alloc usm;
    sycl::aspect aspect;
};

UsmKind get_usm_kind(stow_memory_type type)
{
    if (type == STOW_MEMORY_PINNED)
        return {sycl::usm::alloc::host, sycl::aspect::usm_host_allocations};
    if (type == STOW_MEMORY_MANAGED)
        return {sycl::usm::alloc::shared, sycl::aspect::usm_shared_allocations};
    return {sycl::usm::alloc::device, sycl::aspect::usm_device_allocations};
}

void *allocate_chunk(void *self, size_t size) noexcept
{
    void *ptr = nullptr;
    catch_errors([&] {
        const Device &device = get_device(self);
        ptr = sycl::malloc(size, device.sycl_device, device.context, get_usm_kind(get_space(self).type).usm);
    });
    return ptr;
}

void deallocate_chunk(void *self, void *ptr, size_t) noexcept
{
    catch_errors([&] { sycl::free(ptr, get_device(self).context); });
}

/* Asynchronous errors stay in the queues, for their owners to handle. */
void wait_for_registered_queues(const void *self)
{
    for (sycl::queue &queue : Registry::get_instance().get_accessing_queues(get_space(self)))
        queue.wait();
}

stow_status synchronize_space(void *self) noexcept
{
    return catch_errors([&] { wait_for_registered_queues(self); });
}

stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction) noexcept
{
    return catch_errors([&] {
        wait_for_registered_queues(self);
        if (get_space(self).type == STOW_MEMORY_PINNED)
            std::memmove(dst, src, size);
        else
            get_copy_queue(self).memcpy(dst, src, size).wait_and_throw();
    });
}

stow_status fill_bytes(void *self, void *dst, int byte, size_t size) noexcept
{
    return catch_errors([&] {
        wait_for_registered_queues(self);
        if (get_space(self).type == STOW_MEMORY_PINNED)
            std::memset(dst, byte, size);
        else
            get_copy_queue(self).memset(dst, byte, size).wait_and_throw();
    });
}

/* Header writes do not wait for the program's kernels. Reads do, because they check for corruption by those kernels. */
stow_status copy_pieces(void *self, const stow_piece *pieces, size_t count, stow_direction direction) noexcept
{
    return catch_errors([&] {
        if (direction != STOW_TO_SPACE)
            wait_for_registered_queues(self);
        sycl::event last_event;
        try {
            for (const stow_piece *piece = pieces; piece < pieces + count; piece++)
                last_event = get_copy_queue(self).memcpy(piece->dst, piece->src, piece->size);
        } catch (...) {
            last_event.wait(); /* The enqueued pieces still access the caller's memory. */
            throw;
        }
        last_event.wait_and_throw();
    });
}

/* SYCL guarantees a device access only to its own memory and to the host memory of its context. */
int is_peer(void *self, void *other) noexcept
{
    const Device &device = get_device(self), &other_device = get_device(other);
    return device.context == other_device.context &&
           (device.sycl_device == other_device.sycl_device || get_space(other).type == STOW_MEMORY_PINNED);
}

/* The space with the higher memory type performs the copy, after both spaces' work has completed. */
stow_status copy_from_peer(void *self, void *dst, void *other, const void *src, size_t size) noexcept
{
    const bool is_copier = get_space(self).type >= get_space(other).type;
    const stow_status status = synchronize_space(is_copier ? other : self);
    return status == STOW_OK ? copy_bytes(is_copier ? self : other, dst, src, size, STOW_WITHIN_SPACE) : status;
}

sycl::queue get_queue(void *self, void *native)
{
    return native ? *static_cast<sycl::queue *>(native)
                  : Registry::get_instance().get_queues(get_device(self)).default_queue;
}

sycl::queue get_validated_queue(void *self, void *native)
{
    sycl::queue queue = get_queue(self, native);
    if (queue.get_context() != get_device(self).context || queue.get_device() != get_device(self).sycl_device)
        throw ModuleError(STOW_ERR_INVALID, "the sycl::queue is not on the space's device and context");
    return queue;
}

stow_status create_queue(void *self, void **queue) noexcept
{
    return catch_errors([&] { *queue = Registry::get_instance().create_queue(get_device(self)); });
}

void destroy_queue(void *self, void *queue) noexcept
{
    catch_errors([&] { Registry::get_instance().destroy_queue(get_device(self), static_cast<sycl::queue *>(queue)); });
}

/*
 * Returns the events that order a new command after the earlier work in `queue`. Submitting a barrier is not enough:
 * DPC++ lets a copy overtake a barrier that is waiting for a host task.
 */
std::vector<sycl::event> get_dependencies(sycl::queue &queue)
{
    if (queue.is_in_order())
        return {};
    return {queue.ext_oneapi_submit_barrier()};
}

stow_status enqueue_copy(void *self, void *native, void *dst, const void *src, size_t size, stow_direction) noexcept
{
    return catch_errors([&] {
        sycl::queue queue = get_validated_queue(self, native);
        queue.memcpy(dst, src, size, get_dependencies(queue));
    });
}

stow_status enqueue_fill(void *self, void *native, void *dst, int byte, size_t size) noexcept
{
    return catch_errors([&] {
        sycl::queue queue = get_validated_queue(self, native);
        queue.memset(dst, byte, size, get_dependencies(queue));
    });
}

int is_queue_out_of_order(void *self, void *native) noexcept
{
    bool in_order = false;
    catch_errors([&] { in_order = get_queue(self, native).is_in_order(); });
    return !in_order;
}

/* A queue that the program created keeps its asynchronous errors, for the program's handler. */
stow_status wait_for_queue(void *self, void *native) noexcept
{
    return catch_errors([&] {
        sycl::queue queue = get_queue(self, native);
        if (Registry::get_instance().is_created_queue(get_device(self), static_cast<sycl::queue *>(native)))
            queue.wait_and_throw();
        else
            queue.wait();
    });
}

void *create_fence(void *self, void *native) noexcept
{
    std::unique_ptr<sycl::event> fence;
    catch_errors(
        [&] { fence = std::make_unique<sycl::event>(get_validated_queue(self, native).ext_oneapi_submit_barrier()); });
    return fence.release();
}

int is_fence_complete(void *, void *fence) noexcept
{
    auto status = sycl::info::event_command_status::submitted;
    catch_errors(
        [&] { status = static_cast<sycl::event *>(fence)->get_info<sycl::info::event::command_execution_status>(); });
    return status == sycl::info::event_command_status::complete;
}

void destroy_fence(void *, void *fence) noexcept
{
    delete static_cast<sycl::event *>(fence);
}

#ifdef SYCL_EXT_ONEAPI_COPY_OPTIMIZE
/* The copy-optimize extension is declared for every backend. Level Zero implements it, and OpenCL throws. */
bool can_pin(const sycl::context &context)
{
    return context.get_backend() == sycl::backend::ext_oneapi_level_zero;
}

stow_status pin_memory(void *self, void *ptr, size_t size) noexcept
{
    return catch_errors([&] {
        const sycl::context &context = get_device(self).context;
        if (can_pin(context))
            sycl::ext::oneapi::experimental::prepare_for_device_copy(ptr, size, context);
    });
}

stow_status unpin_memory(void *self, void *ptr, size_t) noexcept
{
    return catch_errors([&] {
        const Space context_wide_space = {&get_device(self), STOW_MEMORY_PINNED};
        const sycl::context &context = get_device(self).context;
        wait_for_registered_queues(&context_wide_space);
        if (can_pin(context))
            sycl::ext::oneapi::experimental::release_from_device_copy(ptr, context);
    });
}
#endif

/* SYCL 2020 prefetches to a device only. */
stow_status prefetch_memory(void *self, void *native, const void *ptr, size_t size, int to_host) noexcept
{
    return catch_errors([&] {
        if (to_host)
            return;
        sycl::queue queue = get_validated_queue(self, native);
        queue.prefetch(ptr, size, get_dependencies(queue));
    });
}

/* There is no `advise`, since SYCL leaves the meaning of advice to each device. */
stow_space_ops make_operations(stow_memory_type type)
{
    stow_space_ops ops{};
    ops.struct_size = sizeof ops;
    ops.type = type;
    ops.allocate = allocate_chunk;
    ops.deallocate = deallocate_chunk;
    ops.copy = copy_bytes;
    ops.synchronize = synchronize_space;
    ops.fill = fill_bytes;
    ops.explain = explain_failure;
    ops.copy_pieces = copy_pieces;
    ops.is_peer = is_peer;
    ops.copy_from_peer = copy_from_peer;
    ops.queue_create = create_queue;
    ops.queue_destroy = destroy_queue;
    ops.queue_copy = enqueue_copy;
    ops.queue_wait = wait_for_queue;
    ops.queue_fill = enqueue_fill;
    ops.queue_is_out_of_order = is_queue_out_of_order;
    ops.fence_create = create_fence;
    ops.fence_is_passed = is_fence_complete;
    ops.fence_destroy = destroy_fence;
#ifdef SYCL_EXT_ONEAPI_COPY_OPTIMIZE
    ops.pin = pin_memory;
    ops.unpin = unpin_memory;
#endif
    ops.prefetch = prefetch_memory;
    return ops;
}

/* Only one platform's devices are numbered, because a GPU appears once under each backend that supports it. */
struct Platform {
    std::vector<sycl::device> devices;
    int default_device;
};

/* Returns -1 if `device` is not in `devices`, as for a sub-device. */
int find_device_index(const sycl::device &device, const std::vector<sycl::device> &devices)
{
    const auto found = std::find(devices.begin(), devices.end(), device);
    return found == devices.end() ? -1 : static_cast<int>(found - devices.begin());
}

Platform find_platform()
{
    if (sycl::device::get_devices().empty())
        throw ModuleError(STOW_ERR_UNAVAILABLE,
                          "the SYCL runtime finds no device: there is no driver, "
                          "ONEAPI_DEVICE_SELECTOR hides it, or it cannot load with the libstdc++ or "
                          "libOpenCL that this process loaded first");
    const sycl::device default_device{sycl::default_selector_v};
    const std::vector<sycl::device> devices = default_device.get_platform().get_devices();
    return {devices, find_device_index(default_device, devices)};
}

const Platform &get_platform()
{
    static const auto *const platform = new Platform(find_platform());
    return *platform;
}

/* A queue constructed without a context uses the platform's default context, as the program's queues do. */
Device &open_device(int number)
{
    if (Device *device = Registry::get_instance().find_device(number))
        return *device;
    const std::vector<sycl::device> &devices = get_platform().devices;
    if (static_cast<size_t>(number) >= devices.size())
        throw ModuleError(STOW_ERR_UNAVAILABLE, "there is no SYCL device " + std::to_string(number) + "; the last is " +
                                                    std::to_string(devices.size() - 1));
    const sycl::device &sycl_device = devices[static_cast<size_t>(number)];
    return Registry::get_instance().add_device(
        number, create_in_order_queue(sycl::queue(sycl_device).get_context(), sycl_device));
}

/* A runtime error before a space exists is reported as STOW_ERR_UNAVAILABLE. */
template <class Function>
stow_status catch_initialization_errors(char *cause, size_t capacity, const Function &function) noexcept
{
    const stow_status status = catch_errors(cause, capacity, function);
    return status == STOW_ERR_BACKEND ? STOW_ERR_UNAVAILABLE : status;
}

stow_status get_current_device(int *number, char *cause, size_t capacity) noexcept
{
    return catch_initialization_errors(cause, capacity, [&] { *number = get_platform().default_device; });
}

stow_status open_space(stow_memory_type type, int number, stow_space_ops *ops, void **self, char *cause,
                       size_t capacity) noexcept
{
    return catch_initialization_errors(cause, capacity, [&] {
        Device &device = open_device(number);
        if (!device.sycl_device.has(get_usm_kind(type).aspect))
            throw ModuleError(STOW_ERR_UNAVAILABLE, device.sycl_device.get_info<sycl::info::device::name>() +
                                                        " has no unified shared memory of this kind");
        *self = &device.spaces[type - STOW_MEMORY_PINNED];
        *ops = make_operations(type);
    });
}

/* Returns STOW_MEMORY_UNREGISTERED unless `ptr` belongs to the context of `device`. */
stow_memory_type get_memory_type(const Device &device, const void *ptr)
{
    const sycl::usm::alloc usm = sycl::get_pointer_type(ptr, device.context);
    for (const Space &space : device.spaces)
        if (get_usm_kind(space.type).usm == usm)
            return space.type;
    return STOW_MEMORY_UNREGISTERED;
}

/* Returns the number of the device that owns `ptr` in the context of `context_device`, registering it if necessary. */
int find_owner_device(const void *ptr, const Device &context_device)
{
    const sycl::device sycl_device = sycl::get_pointer_device(ptr, context_device.context);
    for (const Device *device : Registry::get_instance().get_devices())
        if (device->context == context_device.context && device->sycl_device == sycl_device)
            return device->number;
    if (context_device.number < FIRST_QUEUE_DEVICE_NUMBER &&
        find_device_index(sycl_device, get_platform().devices) >= 0)
        return find_device_index(sycl_device, get_platform().devices);
    return Registry::get_instance().register_queue(create_in_order_queue(context_device.context, sycl_device));
}

/* SYCL classifies a pointer only within a context, so only the contexts of open devices are searched. */
bool identify_pointer(const void *ptr, stow_memory_type *type, int *number) noexcept
{
    *type = STOW_MEMORY_UNREGISTERED;
    const stow_status status = catch_errors(nullptr, 0, [&] {
        for (const Device *device : Registry::get_instance().get_devices()) {
            if ((*type = get_memory_type(*device, ptr)) == STOW_MEMORY_UNREGISTERED)
                continue;
            *number = *type == STOW_MEMORY_PINNED ? device->number : find_owner_device(ptr, *device);
            return;
        }
    });
    return status == STOW_OK && *type != STOW_MEMORY_UNREGISTERED;
}

bool is_cpu(int number) noexcept
{
    bool cpu = false;
    catch_errors(nullptr, 0, [&] { cpu = get_platform().devices.at(static_cast<size_t>(number)).is_cpu(); });
    return cpu;
}

stow_status get_queue_device(const void *queue, int abi, int *number, char *cause, size_t capacity) noexcept
{
    return catch_initialization_errors(cause, capacity, [&] {
        if (abi != STOW_SYCL_ABI)
            throw ModuleError(STOW_ERR_UNAVAILABLE, "the program was built for SYCL library " + std::to_string(abi) +
                                                        ", and the module for " + std::to_string(STOW_SYCL_ABI));
        *number = Registry::get_instance().register_queue(*static_cast<const sycl::queue *>(queue));
    });
}

} // namespace
} // namespace stowage_sycl

const struct space_module stow_module = {
    .version = MODULE_VERSION,
    .get_current_device = stowage_sycl::get_current_device,
    .open_space = stowage_sycl::open_space,
    .identify_pointer = stowage_sycl::identify_pointer,
    .is_cpu = stowage_sycl::is_cpu,
    .get_queue_device = stowage_sycl::get_queue_device,
    .is_cpu_fallback = nullptr,
};
