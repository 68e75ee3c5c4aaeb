/* Detection of the sanitizers and Valgrind, and annotations for them. */
#include "base/base.h"

#include <stdlib.h>
#include <stowage/align.h>

#ifdef STOWAGE_HAVE_MEMCHECK
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND (getenv("LD_PRELOAD") && strstr(getenv("LD_PRELOAD"), "vgpreload"))
#define VALGRIND_GET_VBITS(ptr, bits, size) ((void)(bits), 0)
#define VALGRIND_MAKE_MEM_NOACCESS(ptr, size) ((void)(ptr), (void)(size))
#define VALGRIND_MAKE_MEM_DEFINED VALGRIND_MAKE_MEM_NOACCESS
#define VALGRIND_MAKE_MEM_UNDEFINED VALGRIND_MAKE_MEM_NOACCESS
#define VALGRIND_MALLOCLIKE_BLOCK(ptr, size, redzone, zeroed) ((void)(zeroed))
#define VALGRIND_FREELIKE_BLOCK(ptr, redzone) ((void)(ptr))
#endif

#define ROOT_BATCH_SIZE (256 * KIB)

/* These symbols are NULL unless the program links the sanitizer's runtime. */
#define WEAK_SANITIZER_API __attribute__((weak, visibility("default")))
WEAK_SANITIZER_API void __asan_poison_memory_region(const volatile void *ptr, size_t size);
WEAK_SANITIZER_API void __asan_unpoison_memory_region(const volatile void *ptr, size_t size);
WEAK_SANITIZER_API int __asan_address_is_poisoned(const volatile void *ptr);
WEAK_SANITIZER_API void __asan_set_error_report_callback(void (*callback)(const char *report));
WEAK_SANITIZER_API void *__asan_get_report_address(void);
WEAK_SANITIZER_API void __lsan_register_root_region(const void *ptr, size_t size);
WEAK_SANITIZER_API void __lsan_unregister_root_region(const void *ptr, size_t size);
WEAK_SANITIZER_API void __lsan_disable(void);
WEAK_SANITIZER_API void __lsan_enable(void);
WEAK_SANITIZER_API void __tsan_init(void);
WEAK_SANITIZER_API void __msan_init(void);

static bool is_active;
static void (*report_callback)(const void *address);

/*
 * Tests whether poisoning actually works, so that ASAN_OPTIONS=allow_user_poisoning=0 and Valgrind's profiling tools
 * get the same pool behavior as a production run.
 */
static void detect_memory_checkers(void)
{
    static uint64_t probe;
    char bits;
    is_active = VALGRIND_GET_VBITS(&probe, &bits, 1) == 1;
    if (!__asan_poison_memory_region)
        return;
    __asan_poison_memory_region(&probe, sizeof probe);
    is_active = __asan_address_is_poisoned(&probe);
    __asan_unpoison_memory_region(&probe, sizeof probe);
}

bool is_memory_checker_active(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect_memory_checkers);
    return is_active;
}

bool is_scan_blocked_by_checker(void)
{
    return RUNNING_ON_VALGRIND || __tsan_init || __msan_init;
}

bool is_poisoned_by_asan(const void *ptr)
{
    return __asan_address_is_poisoned && __asan_address_is_poisoned(ptr);
}

void mark_memory_inaccessible(const void *ptr, size_t size)
{
    if (__asan_poison_memory_region)
        __asan_poison_memory_region(ptr, size);
    (void)VALGRIND_MAKE_MEM_NOACCESS(ptr, size);
}

void mark_memory_defined(const void *ptr, size_t size)
{
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(ptr, size);
    (void)VALGRIND_MAKE_MEM_DEFINED(ptr, size);
}

void notify_checker_of_allocation(const void *data, size_t size, bool is_initialized)
{
    mark_memory_defined(data, size);
    VALGRIND_MALLOCLIKE_BLOCK(data, size, 0, is_initialized);
}

void notify_checker_of_free(const void *data, size_t size)
{
    VALGRIND_FREELIKE_BLOCK(data, 0);
    mark_memory_inaccessible(data, size);
}

void mark_memory_undefined(const void *ptr, size_t size)
{
    (void)VALGRIND_MAKE_MEM_UNDEFINED(ptr, size);
}

/*
 * Takes LOCK_ROOTS because LeakSanitizer locks its root list, and not every version acquires that lock across fork().
 */
static void update_root_regions(void (*update)(const void *, size_t), const void *ptr, size_t size)
{
    if (!update)
        return;
    acquire_lock(LOCK_ROOTS);
    update(ptr, size);
    release_lock(LOCK_ROOTS);
}

void register_leak_checker_roots(const void *ptr, size_t size)
{
    update_root_regions(__lsan_register_root_region, ptr, size);
}

void unregister_leak_checker_roots(const void *ptr, size_t size)
{
    update_root_regions(__lsan_unregister_root_region, ptr, size);
}

void set_leak_checker_disabled(bool is_disabled)
{
    if (__lsan_disable)
        (is_disabled ? __lsan_disable : __lsan_enable)();
}

/* Registers memory in batches, because LeakSanitizer may reread /proc/self/maps for each root region. */
void *allocate_root_metadata(size_t size)
{
    static char *batch;
    static size_t remaining_bytes;
    if (!__lsan_register_root_region)
        return allocate_metadata(size);
    size = stow_align_up(size, CACHE_LINE);
    acquire_lock(LOCK_ROOTS);
    char *new_batch = remaining_bytes < size ? allocate_metadata_pages(ROOT_BATCH_SIZE) : NULL;
    if (new_batch) {
        __lsan_register_root_region(new_batch, ROOT_BATCH_SIZE);
        batch = new_batch;
        remaining_bytes = ROOT_BATCH_SIZE;
    }
    void *ptr = remaining_bytes < size ? NULL : batch + (remaining_bytes -= size);
    release_lock(LOCK_ROOTS);
    return ptr;
}

static void on_asan_report(const char *)
{
    report_callback(__asan_get_report_address());
}

void set_asan_report_callback(void (*callback)(const void *address))
{
    report_callback = callback;
    if (__asan_set_error_report_callback && __asan_get_report_address)
        __asan_set_error_report_callback(on_asan_report);
}
