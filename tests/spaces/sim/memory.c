/* The simulated driver's memory. An allocation has the address `start`, and its contents are at `backing`. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <utlist.h>

#include "engine.h"

enum {
    MISALIGNMENT = 16,
    POISON_BYTE = 0xa7,
    MAX_POISON_SIZE = 256 << 10
};

struct allocation {
    char *start, *backing;
    size_t size;
    struct sim_allocation_info info;
    bool is_owned_by_graph, is_uncommitted;
    struct allocation *prev, *next;
};

static void *allocation_tree;
static struct allocation *allocation_list;
static bool is_managed_protected;
static size_t device_bytes[SIM_DEVICE_COUNT];

/* Overlapping ranges compare equal. */
static int compare_ranges(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    if ((uintptr_t)a->start + a->size <= (uintptr_t)b->start)
        return -1;
    return (uintptr_t)b->start + b->size <= (uintptr_t)a->start;
}

static struct allocation *find_allocation(const void *ptr, size_t size)
{
    struct allocation key = {.start = (char *)ptr, .size = size};
    struct allocation **found = tfind(&key, &allocation_tree, compare_ranges);
    return found ? *found : NULL;
}

/* Returns the number of bytes that an allocation of `size` bytes occupies. */
static size_t get_rounded_size(enum sim_memory_type type, size_t size)
{
    size_t unit = type != SIM_DEVICE ? 1 : size > 1 << 20 ? 2 << 20 : 512;
    return (size + unit - 1) / unit * unit;
}

static void add_allocation(enum sim_memory_type type, int device, char *start, char *backing, size_t size)
{
    struct allocation *entry = malloc(sizeof *entry);
    if (!entry)
        sim_abort("the host is out of memory");
    *entry = (struct allocation){
        .start = start, .backing = backing, .size = size, .info = {type, device, SIM_NO_LOCATION, 0, SIM_NO_LOCATION}};
    if (!tsearch(entry, &allocation_tree, compare_ranges))
        sim_abort("the host is out of memory");
    DL_APPEND(allocation_list, entry);
    sim_write_command_word(start);
    if (type == SIM_DEVICE)
        device_bytes[entry->info.device] += get_rounded_size(type, size);
}

/* Device addresses are far from the host's, as with a real driver. The newest is reused as soon as it is freed. */
static char *next_device_address = (char *)0x7d6b00000000;

static char *map_pages(size_t size, int protection, int fd)
{
    bool is_device = protection == PROT_NONE && fd < 0;
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    char *pages = mmap(is_device ? next_device_address : NULL, size + MISALIGNMENT, protection, flags, fd, 0);
    if (pages == MAP_FAILED)
        sim_abort("the host cannot map the memory");
    if (is_device)
        next_device_address += (size + MISALIGNMENT + 4095) / 4096 * 4096;
    return pages + MISALIGNMENT;
}

static int get_managed_protection(void)
{
    return is_managed_protected ? PROT_NONE : PROT_READ | PROT_WRITE;
}

int sim_allocate(enum sim_memory_type type, size_t size, void **ptr)
{
    return sim_check_capture_safety() ? SIM_CAPTURE_UNSUPPORTED
                                      : sim_allocate_on_device(type, sim_get_current_device(), size, ptr);
}

int sim_allocate_on_device(enum sim_memory_type type, int device, size_t size, void **ptr)
{
    if (size == 0)
        return SIM_INVALID_VALUE;
    if (type == SIM_MANAGED && sim_options.lacks_managed)
        return SIM_NOT_SUPPORTED;
    size_t used = type == SIM_DEVICE ? device_bytes[device] + sim_options.foreign_bytes : 0;
    if (size > sim_options.capacity || used + get_rounded_size(type, size) > sim_options.capacity)
        return SIM_OUT_OF_MEMORY;

    int fd = type == SIM_MANAGED ? memfd_create("managed", MFD_CLOEXEC) : -1;
    if (type == SIM_MANAGED && ftruncate(fd, (off_t)(size + MISALIGNMENT)) != 0)
        sim_abort("memfd_create or ftruncate failed");
    char *backing = map_pages(size, PROT_READ | PROT_WRITE, fd), *start = backing;
    if (type != SIM_PINNED)
        start = map_pages(size, type == SIM_DEVICE ? PROT_NONE : get_managed_protection(), fd);
    if (fd >= 0)
        close(fd);
    memset(backing, POISON_BYTE, size < MAX_POISON_SIZE ? size : MAX_POISON_SIZE);
    add_allocation(type, device, start, backing, size);
    *ptr = start;
    return 0;
}

int sim_get_memory_info(size_t *free_bytes, size_t *total_bytes)
{
    size_t used = device_bytes[sim_get_current_device()] + sim_options.foreign_bytes;
    *total_bytes = sim_options.capacity;
    *free_bytes = used < *total_bytes ? *total_bytes - used : 0;
    return 0;
}

int sim_get_address_range(const void *ptr, void **start, size_t *size)
{
    const struct allocation *entry = find_allocation(ptr, 1);
    if (entry && start)
        *start = entry->start;
    if (entry && size)
        *size = entry->size;
    return entry ? 0 : SIM_INVALID_VALUE;
}

int sim_get_bus_id(int device, char *bus_id, int capacity)
{
    return sim_check_device(device) || snprintf(bus_id, (size_t)capacity, "0000:%02x:00.0", device) >= capacity
               ? SIM_INVALID_VALUE
               : 0;
}

void sim_set_committed(void *ptr, bool is_committed)
{
    struct allocation *entry = find_allocation(ptr, 1);
    size_t size = get_rounded_size(SIM_DEVICE, entry->size);
    device_bytes[entry->info.device] += (is_committed ? size : 0) - (entry->is_uncommitted ? 0 : size);
    entry->is_owned_by_graph = true;
    entry->is_uncommitted = !is_committed;
}

int sim_register_memory(void *ptr, size_t size)
{
    if (sim_check_capture_safety())
        return SIM_CAPTURE_UNSUPPORTED;
    if (!ptr || size == 0)
        return SIM_INVALID_VALUE;
    const struct allocation *other = find_allocation(ptr, size);
    if (other)
        return other->info.type == SIM_REGISTERED ? SIM_ALREADY_REGISTERED : SIM_INVALID_VALUE;
    add_allocation(SIM_REGISTERED, sim_get_current_device(), ptr, ptr, size);
    return 0;
}

static void destroy_allocation(struct allocation *entry)
{
    if (entry->info.type == SIM_DEVICE && !entry->is_uncommitted)
        device_bytes[entry->info.device] -= get_rounded_size(SIM_DEVICE, entry->size);
    if (entry->info.type != SIM_REGISTERED)
        munmap(entry->backing - MISALIGNMENT, entry->size + MISALIGNMENT);
    if (entry->start != entry->backing)
        munmap(entry->start - MISALIGNMENT, entry->size + MISALIGNMENT);
    if (entry->info.type == SIM_DEVICE &&
        (uintptr_t)next_device_address - (uintptr_t)(entry->start + entry->size) < 4096)
        next_device_address = entry->start - MISALIGNMENT;
    tdelete(entry, &allocation_tree, compare_ranges);
    DL_DELETE(allocation_list, entry);
    free(entry);
}

int sim_free(enum sim_memory_type type, void *ptr)
{
    if (sim_check_capture_safety())
        return SIM_CAPTURE_UNSUPPORTED;
    sim_stall_on_device();
    return sim_free_now(type, ptr);
}

int sim_free_now(enum sim_memory_type type, void *ptr)
{
    struct allocation *entry = find_allocation(ptr, 1);
    if (!entry || entry->start != ptr || entry->is_uncommitted ||
        (entry->info.type == SIM_MANAGED ? SIM_DEVICE : entry->info.type) != type)
        return type == SIM_REGISTERED ? SIM_NOT_REGISTERED : SIM_INVALID_VALUE;
    if (entry->is_owned_by_graph)
        sim_set_committed(ptr, false);
    else
        destroy_allocation(entry);
    return 0;
}

void sim_free_all(int device)
{
    struct allocation *entry, *next;
    DL_FOREACH_SAFE (allocation_list, entry, next)
        if (entry->info.device == device)
            destroy_allocation(entry);
}

int sim_check_range(const void *ptr, size_t size)
{
    const struct allocation *entry = find_allocation(ptr, 1);
    bool is_in_bounds = !entry || size <= entry->size - (size_t)((const char *)ptr - entry->start);
    return ptr && is_in_bounds ? 0 : SIM_INVALID_VALUE;
}

int sim_check_hint(const void *ptr, size_t size, int location)
{
    if (size == 0 || sim_get_allocation_info(ptr).type != SIM_MANAGED || sim_check_range(ptr, size))
        return SIM_INVALID_VALUE;
    if (sim_options.lacks_hints)
        return SIM_INVALID_DEVICE;
    return location == SIM_HOST ? 0 : sim_check_device(location);
}

int sim_advise(const void *ptr, size_t size, int advice, int location)
{
    int result = sim_check_hint(ptr, size, location);
    if (result == 0) {
        find_allocation(ptr, 1)->info.advice = advice;
        find_allocation(ptr, 1)->info.advised_location = location;
    }
    return result;
}

void sim_record_prefetch(const void *ptr, int location)
{
    find_allocation(ptr, 1)->info.prefetch_location = location;
}

struct sim_allocation_info sim_get_allocation_info(const void *ptr)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    const struct allocation *entry = find_allocation(ptr, 1);
    struct sim_allocation_info info = entry ? entry->info : (struct sim_allocation_info){.device = SIM_NO_LOCATION};
    sim_end_call(0);
    return info;
}

void *sim_translate_address(const void *ptr)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    const struct allocation *entry = find_allocation(ptr, 1);
    void *view = entry ? entry->backing + ((const char *)ptr - entry->start) : (void *)ptr;
    sim_end_call(0);
    return view;
}

void sim_protect_managed_memory(bool is_enabled)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    is_managed_protected = is_enabled;
    for (const struct allocation *entry = allocation_list; entry; entry = entry->next)
        if (entry->info.type == SIM_MANAGED)
            mprotect(entry->start - MISALIGNMENT, entry->size + MISALIGNMENT, get_managed_protection());
    sim_end_call(0);
}

void sim_consume_memory(int device, size_t size)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    device_bytes[device] += size;
    sim_end_call(0);
}

size_t sim_get_used_bytes(int device)
{
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    size_t used_bytes = device_bytes[device];
    sim_end_call(0);
    return used_bytes;
}

size_t sim_get_allocated_bytes(enum sim_memory_type type)
{
    size_t total_bytes = 0;
    sim_begin_call(NULL, SIM_NEEDS_NOTHING);
    for (const struct allocation *entry = allocation_list; entry; entry = entry->next)
        total_bytes += entry->info.type == type ? get_rounded_size(type, entry->size) : 0;
    sim_end_call(0);
    return total_bytes;
}
