/*
 * The sycl module's error handling, and its registry of devices and queues. SYCL cannot synchronize a device, so
 * Stowage can wait only for the registered queues.
 */
#ifndef STOWAGE_SPACES_SYCL_DEVICES_HPP
#define STOWAGE_SPACES_SYCL_DEVICES_HPP

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <stowage/error.h>
#include <sycl/exception.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/queue.hpp>
#include <thread>
#include <unistd.h>
#include <vector>

namespace stowage_sycl
{

/* An error that the module detects, as opposed to one that SYCL throws. */
struct ModuleError : std::runtime_error {
    ModuleError(stow_status status, const std::string &cause) : runtime_error(cause), status(status)
    {
    }
    stow_status status;
};

/* Call in a catch block. Writes the current exception's message to `cause`, and returns its status. */
inline stow_status describe_exception(char *cause, size_t capacity) noexcept
{
    const auto format_cause = [&](stow_status status, const char *prefix, const char *text) {
        std::snprintf(cause, capacity, "%s%s", prefix, text);
        return status;
    };
    try {
        throw;
    } catch (const ModuleError &error) {
        return format_cause(error.status, "", error.what());
    } catch (const sycl::exception &error) {
        const bool is_out_of_memory = error.code() == sycl::errc::memory_allocation;
        return format_cause(is_out_of_memory ? STOW_ERR_NOMEM : STOW_ERR_BACKEND, "SYCL: ", error.what());
    } catch (const std::bad_alloc &) {
        return format_cause(STOW_ERR_NOMEM, "", "the host is out of memory");
    } catch (const std::exception &error) {
        return format_cause(STOW_ERR_BACKEND, "SYCL: ", error.what());
    } catch (...) {
        return format_cause(STOW_ERR_BACKEND, "SYCL: ", "an exception of an unknown type");
    }
}

/* Calls `function` and converts any exception to a status, since none may propagate into C. */
template <class Function> stow_status catch_errors(char *cause, size_t capacity, const Function &function) noexcept
{
    try {
        function();
        return STOW_OK;
    } catch (...) {
        return describe_exception(cause, capacity);
    }
}

inline thread_local struct {
    stow_status status;
    char cause[512];
} last_failure;

/* Saves any failure for explain_failure(). sycl::malloc does not throw when memory is exhausted. */
template <class Function> stow_status catch_errors(const Function &function) noexcept
{
    last_failure.cause[0] = '\0';
    return last_failure.status = catch_errors(last_failure.cause, sizeof last_failure.cause, function);
}

inline stow_status explain_failure(void *, char *cause, size_t capacity) noexcept
{
    std::snprintf(cause, capacity, "%s", last_failure.cause);
    return last_failure.status;
}

/* The device number of the first queue that the program passes in. It exceeds any machine's device count. */
constexpr int FIRST_QUEUE_DEVICE_NUMBER = 1000;

/* The queue rethrows asynchronous errors, because the default handler terminates the process. */
inline sycl::queue create_in_order_queue(const sycl::context &context, const sycl::device &device)
{
    const auto rethrow = [](const sycl::exception_list &errors) {
        if (errors.size() > 0)
            std::rethrow_exception(*errors.begin());
    };
    return {context, device, rethrow, sycl::property::queue::in_order{}};
}

struct Device;

/* The `self` of every operation. */
struct Space {
    Device *device;
    stow_memory_type type;
};

struct Queues {
    sycl::queue default_queue; /* The program's queue, if it passed one. */
    sycl::queue copy_queue;    /* Used only for Stowage's copies. */
};

/* A device in a context. */
struct Device {
    Device(int number, const sycl::queue &queue)
        : number(number), context(queue.get_context()), sycl_device(queue.get_device()),
          queues(Queues{queue, create_in_order_queue(context, sycl_device)})
    {
    }
    Device(const Device &) = delete;
    Device &operator=(const Device &) = delete;

    int number;
    sycl::context context;
    sycl::device sycl_device;
    std::optional<Queues> queues;          /* Protected by the registry's mutex. Empty after exit begins. */
    std::list<sycl::queue> created_queues; /* Protected by the registry's mutex. */
    Space spaces[3] = {{this, STOW_MEMORY_PINNED}, {this, STOW_MEMORY_MANAGED}, {this, STOW_MEMORY_DEVICE}};
};

class Registry
{
  public:
    /* Never destroyed, because the SYCL runtime may shut down before static destructors run. */
    static Registry &get_instance()
    {
        static auto *const registry = new Registry;
        return *registry;
    }

    Device *find_device(int number)
    {
        const std::lock_guard lock(mutex);
        for (Device &device : devices)
            if (device.number == number)
                return &device;
        return nullptr;
    }

    /* Returns the existing device if `number` is already registered. */
    Device &add_device(int number, const sycl::queue &queue)
    {
        std::list<Device> new_devices;
        new_devices.emplace_back(number, queue);
        const std::lock_guard lock(mutex);
        for (Device &device : devices)
            if (device.number == number)
                return device;
        devices.splice(devices.end(), new_devices);
        (void)std::atexit([] { get_instance().release_queues_at_exit(); });
        return devices.back();
    }

    int register_queue(const sycl::queue &queue)
    {
        const std::lock_guard numbering_lock(numbering_mutex);
        int number = FIRST_QUEUE_DEVICE_NUMBER;
        for (const Device *device; (device = find_device(number)); number++)
            if (get_queues(*device).default_queue == queue)
                return number;
        return add_device(number, queue).number;
    }

    Queues get_queues(const Device &device)
    {
        const std::lock_guard lock(mutex);
        if (!device.queues)
            throw ModuleError(STOW_ERR_UNAVAILABLE, "the process is exiting");
        return *device.queues;
    }

    std::vector<const Device *> get_devices()
    {
        std::vector<const Device *> result;
        const std::lock_guard lock(mutex);
        for (const Device &device : devices)
            result.push_back(&device);
        return result;
    }

    sycl::queue *create_queue(Device &device)
    {
        const sycl::queue queue = create_in_order_queue(device.context, device.sycl_device);
        const std::lock_guard lock(mutex);
        return &device.created_queues.emplace_back(queue);
    }

    void destroy_queue(Device &device, const sycl::queue *queue)
    {
        std::list<sycl::queue> removed;
        const std::lock_guard lock(mutex);
        removed.splice(removed.end(), device.created_queues, find_created_queue(device, queue));
    }

    bool is_created_queue(Device &device, const sycl::queue *queue)
    {
        const std::lock_guard lock(mutex);
        return find_created_queue(device, queue) != device.created_queues.end();
    }

    /* Returns the registered queues that can access the memory of `space`. */
    std::vector<sycl::queue> get_accessing_queues(const Space &space)
    {
        std::vector<sycl::queue> queues;
        const std::lock_guard lock(mutex);
        for (const Device &device : devices) {
            if (device.context != space.device->context ||
                (space.type == STOW_MEMORY_DEVICE && device.sycl_device != space.device->sycl_device))
                continue;
            if (device.queues)
                queues.push_back(device.queues->default_queue);
            queues.insert(queues.end(), device.created_queues.begin(), device.created_queues.end());
        }
        return queues;
    }

  private:
    /*
     * Runs at exit once per device, in reverse order. Intel's CPU driver can crash while unloading if a recently used
     * queue still exists. The contexts are kept, so their memory stays valid.
     */
    void release_queues_at_exit() noexcept
    {
        if (getpid() != owner_pid)
            return;
        catch_errors([&] {
            std::optional<Queues> removed;
            std::unique_lock lock(mutex);
            for (auto device = devices.rbegin(); !removed && device != devices.rend(); ++device)
                removed.swap(device->queues);
            lock.unlock();
            if (!removed)
                return;
            removed->copy_queue.wait();
            const bool is_cpu = removed->copy_queue.get_device().is_cpu();
            removed.reset();
            /* The CPU driver's worker threads still clean up after wait() returns, and cannot be joined. */
            if (is_cpu)
                std::this_thread::sleep_for(std::chrono::milliseconds(30));
        });
    }

    static std::list<sycl::queue>::iterator find_created_queue(Device &device, const sycl::queue *queue)
    {
        return std::find_if(device.created_queues.begin(), device.created_queues.end(),
                            [queue](const sycl::queue &candidate) { return &candidate == queue; });
    }

    std::mutex mutex;           /* Protects the lists. Never held while waiting for the runtime. */
    std::mutex numbering_mutex; /* Serializes register_queue(). */
    std::list<Device> devices;
    pid_t owner_pid = getpid(); /* A forked child must not call the runtime. */
};

} // namespace stowage_sycl

#endif
