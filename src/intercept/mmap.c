/*
 * The hooks on mmap, munmap, mremap and mprotect. Anonymous mappings count in the space "mmap". src/tag/mapping.c
 * stores them, and this file splits them as the kernel does.
 */
#include <pthread.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "intercept/intercept.h"

/* Missing from the headers of glibc 2.28. */
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

/* Resolving a next function can call malloc, so until that has been done, a hook makes the system call itself. */
#define CALL_NEXT(symbol, ...)                                                      \
    (load_relaxed(&next_functions[HOOK_##symbol]) ? (long)NEXT(symbol)(__VA_ARGS__) \
                                                  : syscall(SYS_##symbol, __VA_ARGS__))

/* Serializes changes to the stored mappings. Counting one raises events, so this cannot be one of the core's locks. */
static pthread_mutex_t mapping_mutex = PTHREAD_MUTEX_INITIALIZER;

/* The number of stored mappings that are reservations. */
static _Atomic size_t reservation_count;

/* The code of libstowage and of the next allocator. Their mappings hold blocks, which are counted individually. */
static struct mapping_range core_code, allocator_code;

static bool find_allocator_code(const struct module *module, void *)
{
    for (const Elf64_Phdr *header = module->headers; header < module->headers + module->header_count; header++) {
        if (header->p_type != PT_LOAD || !(header->p_flags & PF_X))
            continue;
        uintptr_t start = module->bias + header->p_vaddr;
        if (is_address_in_module(module, &intercepted_process))
            core_code = (struct mapping_range){start, start + header->p_memsz};
        if (is_address_in_module(module, (void *)NEXT(malloc)))
            allocator_code = (struct mapping_range){start, start + header->p_memsz};
    }
    return false;
}

void start_mapping_tracking(void)
{
    for_each_dynamic_module(find_allocator_code, NULL);
    set_allocator_code_range(allocator_code.start, allocator_code.end - allocator_code.start);
}

static struct mapping_range make_range(const void *start, size_t size)
{
    return (struct mapping_range){(uintptr_t)start, (uintptr_t)start + size};
}

static struct mapping_range make_page_range(const void *start, size_t size)
{
    return make_range(start, stow_align_up(size, (size_t)getpagesize()));
}

static bool is_in_range(uintptr_t address, struct mapping_range range)
{
    return range.start <= address && address < range.end;
}

/* Returns false in a forked child, which may have inherited mapping_mutex locked before its fork handler has run. */
static bool lock_mappings(void)
{
    return is_tracking_enabled() && getpid() == intercepted_process.pid && pthread_mutex_lock(&mapping_mutex) == 0;
}

/* The functions from here to commit_reserved_range require mapping_mutex. */

static stow_space *get_mmap_space(void)
{
    stow_space *space = load_relaxed(&intercepted_process.mmap_space);
    if (!space) {
        space = get_counting_space("mmap", STOW_MEMORY_HOST);
        store_release(&intercepted_process.mmap_space, space);
    }
    return space;
}

/* A NULL `site` adds a reservation. Does nothing if `range` is empty. */
static void add_mapping(struct mapping_range range, const struct site *site, const char *label)
{
    if (range.start < range.end && insert_tracked_mapping(range, site ? get_mmap_space() : NULL, site, label) && !site)
        add_relaxed(&reservation_count, 1);
}

/* Adds `range` with `label`, and with the site of `original`. It is counted only if `original` was. */
static void add_mapping_part(const struct tracked_mapping *original, struct mapping_range range, const char *label)
{
    if (!original->site || original->group)
        add_mapping(range, original->site, label);
    else if (range.start < range.end)
        insert_tracked_mapping(range, NULL, original->site, label);
}

/* Removes the part of `mapping` that lies in `range`, and returns that part. Invalidates `mapping`. */
static struct mapping_range remove_mapping_part(struct tracked_mapping *mapping, struct mapping_range range)
{
    struct tracked_mapping original = *mapping;
    delete_tracked_mapping(mapping);
    if (!original.site)
        sub_relaxed(&reservation_count, 1);
    add_mapping_part(&original, (struct mapping_range){original.range.start, range.start}, original.label);
    add_mapping_part(&original, (struct mapping_range){range.end, original.range.end}, original.label);
    return (struct mapping_range){max_size(range.start, original.range.start), min_size(range.end, original.range.end)};
}

static void remove_mappings_in_range(struct mapping_range range)
{
    for (struct tracked_mapping *mapping; (mapping = find_first_mapping(range));)
        remove_mapping_part(mapping, range);
}

/* Starts counting the reserved parts of `range`, as allocated at `site`. */
static void commit_reserved_range(struct mapping_range range, const struct site *site)
{
    for (struct tracked_mapping *mapping; (mapping = find_first_mapping(range));) {
        uintptr_t mapping_end = mapping->range.end;
        const char *label = mapping->label;
        if (!mapping->site)
            add_mapping(remove_mapping_part(mapping, range), site, label);
        range.start = mapping_end;
    }
}

static void untrack_range(struct mapping_range range)
{
    if (lock_mappings()) {
        remove_mappings_in_range(range);
        pthread_mutex_unlock(&mapping_mutex);
    }
}

void untrack_mapped_range(const void *start, size_t size)
{
    if (load_acquire(&intercepted_process.mmap_space))
        untrack_range(make_range(start, size));
}

void label_mapping(const void *ptr, const char *label)
{
    if (!load_acquire(&intercepted_process.mmap_space) && load_relaxed(&reservation_count) == 0)
        return;
    struct reentrancy_guard guard = enter_started_interceptor();
    if (is_outermost(guard) && lock_mappings()) {
        struct tracked_mapping *mapping = find_first_mapping(make_range(ptr, 1));
        const char *interned_label = mapping && label ? stow_intern(label) : NULL;
        if (mapping && mapping->label != interned_label) {
            const struct tracked_mapping original = *mapping;
            add_mapping_part(&original, remove_mapping_part(mapping, mapping->range), interned_label);
        }
        pthread_mutex_unlock(&mapping_mutex);
    }
    leave_interceptor(guard);
}

const char *get_mapping_label(const void *ptr)
{
    if (!load_acquire(&intercepted_process.mmap_space) || !lock_mappings())
        return NULL;
    const struct tracked_mapping *mapping = find_first_mapping(make_range(ptr, 1));
    const char *label = mapping ? mapping->label : NULL;
    pthread_mutex_unlock(&mapping_mutex);
    return label;
}

static bool is_called_by_allocator(entry_frame_t entry)
{
    uintptr_t caller = make_caller_cursor(entry).pc;
    return is_in_range(caller, core_code) || is_in_range(caller, allocator_code);
}

/*
 * Returns an outermost guard only if the call must be tracked. The core maps memory under its own locks, so its calls
 * must not re-enter it. An allocator maps memory while it starts, so the interceptor is never started from here.
 */
static struct reentrancy_guard enter_unless_allocator(entry_frame_t entry)
{
    if (is_called_by_allocator(entry) || !is_tracking_enabled())
        return (struct reentrancy_guard){};
    return enter_started_interceptor();
}

/* Mapping /dev/zero, character device 1:5, is the older way to request anonymous memory. */
static bool is_anonymous_mapping(int flags, int fd)
{
    struct stat file;
    return (flags & MAP_ANONYMOUS) || (fstat(fd, &file) == 0 && S_ISCHR(file.st_mode) && file.st_rdev == makedev(1, 5));
}

/*
 * What a GPU driver maps inside a hook is not counted, because it may be the block itself. It is recorded so that the
 * orphan scan knows its owner. `is_mapped` is false for a range that is unmapped or inaccessible.
 */
static void update_driver_mapping(entry_frame_t entry, struct mapping_range range, bool is_mapped)
{
    if (!running_gpu_driver || is_called_by_allocator(entry) || !lock_mappings())
        return;
    remove_mappings_in_range(range);
    const struct site *site = is_mapped ? intern_runtime_site(running_gpu_driver) : NULL;
    if (site)
        insert_tracked_mapping(range, NULL, site, NULL);
    pthread_mutex_unlock(&mapping_mutex);
}

void *intercept_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    DECLARE_ENTRY_FRAME(entry);
    void *start = (void *)CALL_NEXT(mmap, address, size, protection, flags, fd, offset);
    if (start == MAP_FAILED)
        return start;
    bool is_anonymous = is_anonymous_mapping(flags, fd);
    if (!is_anonymous && !(flags & MAP_FIXED))
        return start;
    if (is_anonymous && !(flags & MAP_FIXED))
        record_allocator_mapping(make_caller_cursor(entry).pc, (uintptr_t)start, size);
    update_driver_mapping(entry, make_page_range(start, size), is_anonymous && protection != PROT_NONE);
    struct reentrancy_guard guard = enter_unless_allocator(entry);
    const struct site *site = is_outermost(guard) && is_anonymous ? find_allocation_site(entry, size) : NULL;
    if (is_outermost(guard) && lock_mappings()) {
        remove_mappings_in_range(make_page_range(start, size));
        if (site)
            add_mapping(make_range(start, size), protection == PROT_NONE ? NULL : site, NULL);
        pthread_mutex_unlock(&mapping_mutex);
    }
    leave_interceptor(guard);
    return start;
}

/* Untracks the range before unmapping it, because another thread may receive the same addresses immediately. */
int intercept_munmap(void *start, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    record_allocator_unmapping(make_caller_cursor(entry).pc, (uintptr_t)start, size);
    update_driver_mapping(entry, make_page_range(start, size), false);
    struct reentrancy_guard guard = enter_unless_allocator(entry);
    if (is_outermost(guard) && (uintptr_t)start % (size_t)getpagesize() == 0)
        untrack_range(make_page_range(start, size));
    leave_interceptor(guard);
    return (int)CALL_NEXT(munmap, start, size);
}

/* As with realloc, the entire resized mapping is attributed to this call. */
void *intercept_mremap(void *old_start, size_t old_size, size_t size, int flags, ...)
{
    DECLARE_ENTRY_FRAME(entry);
    va_list arguments;
    va_start(arguments, flags);
    void *requested_address = flags & ~MREMAP_MAYMOVE ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    record_allocator_unmapping(make_caller_cursor(entry).pc, (uintptr_t)old_start, old_size);
    struct reentrancy_guard guard = enter_unless_allocator(entry);
    const struct site *site = is_outermost(guard) ? find_allocation_site(entry, size) : NULL;
    /* Held across the system call, because another thread may receive the old addresses immediately. */
    bool is_locked = is_outermost(guard) && lock_mappings();
    void *start = (void *)CALL_NEXT(mremap, old_start, old_size, size, flags, requested_address);
    if (start == MAP_FAILED && is_outermost(guard))
        guard.saved_errno = *guard.errno_address;
    if (start != MAP_FAILED && is_locked) {
        const struct tracked_mapping *old = find_first_mapping(make_page_range(old_start, old_size));
        bool was_tracked = old != NULL, is_reservation = old && !old->site;
        const char *label = old ? old->label : NULL;
        if (!(flags & MREMAP_DONTUNMAP))
            remove_mappings_in_range(make_page_range(old_start, old_size));
        remove_mappings_in_range(make_page_range(start, size));
        if (was_tracked && site)
            add_mapping(make_range(start, size), is_reservation ? NULL : site, label);
    }
    if (is_locked)
        pthread_mutex_unlock(&mapping_mutex);
    leave_interceptor(guard);
    return start;
}

/* A reservation starts to count when it is made accessible. */
int intercept_mprotect(void *start, size_t size, int protection)
{
    DECLARE_ENTRY_FRAME(entry);
    int result = (int)CALL_NEXT(mprotect, start, size, protection);
    if (result != 0 || protection == PROT_NONE || load_relaxed(&reservation_count) == 0)
        return result;
    struct reentrancy_guard guard = enter_unless_allocator(entry);
    const struct site *site = is_outermost(guard) ? find_allocation_site(entry, size) : NULL;
    if (site && lock_mappings()) {
        commit_reserved_range(make_page_range(start, size), site);
        pthread_mutex_unlock(&mapping_mutex);
    }
    leave_interceptor(guard);
    return result;
}
