#include "inject.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "base/base.h"
#include "check_macro.h"

#define MAX_ALLOCATIONS 4096

/* Declares the original function as __real_NAME, and begins the definition of its wrapper. */
#define WRAP(type, name, ...)        \
    type __real_##name(__VA_ARGS__); \
    type __wrap_##name(__VA_ARGS__)

static atomic_long countdown;
static atomic_bool armed, keeps_failing, injected;
static atomic_size_t mapped_bytes;

/* While this is true, new mappings are metadata and do not belong to the host space. */
static _Thread_local bool in_meta;

/* Guarded by `lock`. The array is a separate mapping, or the leak search would reach every allocation through it. */
static struct allocation {
    uintptr_t start;
    size_t size;
    bool is_reachable;
} *allocations;
static size_t allocation_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void start_fault_injection(long failure_index, bool is_persistent)
{
    countdown = failure_index;
    keeps_failing = is_persistent;
    injected = false;
    armed = true;
}

bool stop_fault_injection(void)
{
    armed = false;
    return injected;
}

bool should_inject_fault(void)
{
    long left = armed ? --countdown : 1;
    if (left > 0 || (left < 0 && !keeps_failing))
        return false;
    injected = true;
    return true;
}

static bool should_fail_system_call(void)
{
    if (in_meta || !should_inject_fault())
        return false;
    errno = ENOMEM;
    return true;
}

/* Inside the metadata allocator, each mapping is an additional failure point. */
WRAP(void *, mmap, void *hint, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (in_meta ? should_inject_fault() : should_fail_system_call())
        return MAP_FAILED;
    void *ptr = __real_mmap(hint, size, protection, flags, fd, offset);
    mapped_bytes += in_meta || ptr == MAP_FAILED ? 0 : stow_align_up(size, (size_t)getpagesize());
    return ptr;
}

WRAP(int, munmap, void *ptr, size_t size)
{
    mapped_bytes -= in_meta ? 0 : stow_align_up(size, (size_t)getpagesize());
    return __real_munmap(ptr, size);
}

WRAP(void *, mremap, void *ptr, size_t old_size, size_t new_size, int flags, void *target)
{
    size_t page = (size_t)getpagesize();
    /* The kernel also unmaps `target` before it knows whether the move will succeed. */
    if (flags & MREMAP_FIXED)
        __wrap_munmap(target, new_size);
    void *moved = should_fail_system_call() ? MAP_FAILED : __real_mremap(ptr, old_size, new_size, flags, target);
    if (moved != MAP_FAILED)
        mapped_bytes += stow_align_up(new_size, page) - stow_align_up(old_size, page);
    return moved;
}

WRAP(int, mprotect, void *ptr, size_t size, int protection)
{
    return should_fail_system_call() ? -1 : __real_mprotect(ptr, size, protection);
}

size_t get_host_mapped_bytes(void)
{
    return mapped_bytes;
}

static bool enter_meta(void)
{
    return in_meta = !should_inject_fault();
}

static void *leave_meta(void *ptr, size_t size)
{
    in_meta = false;
    pthread_mutex_lock(&lock);
    if (!allocations)
        allocations = __real_mmap(NULL, MAX_ALLOCATIONS * sizeof *allocations, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(allocations != MAP_FAILED && allocation_count < MAX_ALLOCATIONS);
    if (ptr)
        allocations[allocation_count++] = (struct allocation){(uintptr_t)ptr, size, false};
    pthread_mutex_unlock(&lock);
    return ptr;
}

WRAP(void *, allocate_metadata, size_t size)
{
    return enter_meta() ? leave_meta(__real_allocate_metadata(size), size) : NULL;
}

/* Reimplemented, because the linker cannot wrap the original's calls within one object file. */
WRAP(void *, grow_metadata, void *ptr, size_t size, size_t used, size_t new_size)
{
    void *larger = allocate_metadata(new_size);
    if (larger && ptr) {
        memcpy(larger, ptr, used);
        free_metadata(ptr, size);
    }
    return larger;
}

WRAP(char *, copy_to_metadata_string, const char *text, size_t length)
{
    return enter_meta() ? leave_meta(__real_copy_to_metadata_string(text, length), length + 1) : NULL;
}

/* Skips allocations over 64 KiB. They belong to the address map, which is slow to scan and owns nothing. */
WRAP(void *, allocate_metadata_pages, size_t size)
{
    void *pages = enter_meta() ? __real_allocate_metadata_pages(size) : NULL;
    leave_meta(size <= 65536 ? pages : NULL, size);
    return pages;
}

WRAP(void *, allocate_typed_metadata, struct metadata_heap *heap)
{
    return enter_meta() ? leave_meta(__real_allocate_typed_metadata(heap), heap->object_size) : NULL;
}

/* Aborts on a double free, or if `size` differs from the allocation's. */
static void unregister_allocation(const void *ptr, size_t size)
{
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < allocation_count && allocations[i].start != (uintptr_t)ptr)
        i++;
    CHECK(i < allocation_count && allocations[i].size == size);
    allocations[i] = allocations[--allocation_count];
    pthread_mutex_unlock(&lock);
}

WRAP(void, free_typed_metadata, struct metadata_heap *heap, void *object)
{
    unregister_allocation(object, heap->object_size);
    __real_free_typed_metadata(heap, object);
}

WRAP(void, free_metadata, void *ptr, size_t size)
{
    if (!ptr)
        return;
    unregister_allocation(ptr, size);
    in_meta = true;
    __real_free_metadata(memset(ptr, 0xdb, size), size);
    in_meta = false;
}

static int compare_ranges(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static void mark_reachable(uintptr_t start, size_t size)
{
    const uintptr_t *words = (const uintptr_t *)start;
    for (size_t i = 0; i < size / sizeof *words; i++) {
        if (words[i] == 0)
            continue;
        struct allocation *found = bsearch(&(struct allocation){words[i], 1, false}, allocations, allocation_count,
                                           sizeof *allocations, compare_ranges);
        if (found && !found->is_reachable) {
            found->is_reachable = true;
            mark_reachable(found->start, found->size);
        }
    }
}

/* The linker's bounds of the data and bss segments. */
extern char __data_start[], _end[];

size_t count_leaked_metadata(void)
{
    size_t leak_count = 0;
    qsort(allocations, allocation_count, sizeof *allocations, compare_ranges);
    mark_reachable((uintptr_t)__data_start, (size_t)(_end - __data_start));
    for (size_t i = 0; i < allocation_count; i++) {
        leak_count += !allocations[i].is_reachable;
        allocations[i].is_reachable = false;
    }
    return leak_count;
}
