/*
 * The hooks of the malloc family. Each requests a few more bytes from the next allocator, and src/tag stores a guard
 * and a tag in them. Under the debugging settings, blocks come from the host space's pool instead.
 *
 * C++ needs no hooks. Its library's operators call malloc and free, and keep their own rules for new_handler,
 * bad_alloc and replacement.
 */
#include <errno.h>
#include <stdckdint.h>

#include "block/block.h"
#include "intercept/intercept.h"

static constexpr size_t MAX_POOLED_ALIGNMENT = 2 * MIB;

struct malloc_request {
    size_t size;
    size_t alignment; /* 0 for malloc's default. */
    bool is_zeroed;
};

/* Who is responsible for an address where no tagged block starts. */
enum block_owner {
    OWNER_UNKNOWN,
    OWNER_NEXT_ALLOCATOR, /* The program or a runtime adopted the block, and releases its record separately. */
    OWNER_INTERCEPTOR,    /* A pooled or adopted block from malloc, or the interior of a tagged block. */
    OWNER_PROGRAM         /* A block from stow_alloc. */
};

static void *fail_with_enomem(void)
{
    errno = ENOMEM;
    return NULL;
}

/* Leaves the interceptor and returns `data`. If `data` is NULL, errno keeps the cause of the failure. */
static void *leave_with_result(struct reentrancy_guard guard, void *data)
{
    if (unlikely(!data))
        guard.saved_errno = errno;
    leave_interceptor(guard);
    return data;
}

/* The next allocator */

ALWAYS_INLINE void *call_next_allocator(struct malloc_request request)
{
    if (request.alignment)
        return NEXT(memalign) ? NEXT(memalign)(request.alignment, request.size) : fail_with_enomem();
    if (request.is_zeroed)
        return NEXT(calloc) ? NEXT(calloc)(request.size, 1) : fail_with_enomem();
    auto next_malloc = NEXT(malloc);
    return likely(next_malloc) ? next_malloc(request.size) : fail_with_enomem();
}

ALWAYS_INLINE void call_next_free(void *ptr)
{
    auto next_free = NEXT(free);
    if (likely(next_free))
        next_free(ptr);
}

static void *call_next_realloc(void *ptr, size_t size)
{
    return NEXT(realloc) ? NEXT(realloc)(ptr, size) : fail_with_enomem();
}

/* Blocks that have a record instead of a tag */

static bool is_host_pool_debugged(void)
{
    init_spaces();
    return host_pool.is_debug;
}

static bool can_allocate_from_pool(struct malloc_request request)
{
    /* Decided here because the interceptor can start while the core is still reading its settings. */
    if (get_intercept_mode() == MODE_POOLED && !is_host_pool_debugged())
        advance_intercept_mode(MODE_HOST_SPACE);
    return get_intercept_mode() == MODE_POOLED && request.size <= PTRDIFF_MAX &&
           request.alignment <= MAX_POOLED_ALIGNMENT && (request.alignment & (request.alignment - 1)) == 0;
}

static size_t add_overflow_padding(size_t size)
{
    return size + load_relaxed(&intercepted_process.padding);
}

static void *allocate_pooled_block(struct malloc_request request, const struct site *site)
{
    size_t size = add_overflow_padding(request.size), alignment = request.alignment ? request.alignment : 1;
    return allocate_block(&(struct allocation_request){.action = "allocation",
                                                       .space = stow_host(),
                                                       .site = make_site_location(site),
                                                       .size = size,
                                                       .alignment = alignment},
                          request.is_zeroed);
}

/* Resizes `old` in the pool, and stores the new block or NULL in `*result`. Returns false if the caller must copy it.
 */
static bool resize_pooled_block(const stow_record *old, size_t size, const struct site *site, void **result)
{
    if (!site || (old->flags & STOW_RECORD_ADOPTED) || !can_allocate_from_pool((struct malloc_request){.size = size}))
        return false;
    *result = reallocate_block(stow_host(), NULL, old->data, add_overflow_padding(size), make_site_location(site));
    /* The pool refuses to resize a block after an overflow, but glibc would resize it. */
    return *result || stow_last_error() != STOW_ERR_CORRUPT;
}

/* No tagged block may start at `ptr`. Fills in `*block` unless the result is OWNER_UNKNOWN. */
static enum block_owner find_block_owner(const void *ptr, stow_record *block)
{
    if (!stow_lookup(ptr, block))
        return OWNER_UNKNOWN;
    if (!(block->flags & STOW_RECORD_ADOPTED))
        return is_intercepted_block(block) ? OWNER_INTERCEPTOR : OWNER_PROGRAM;
    bool is_in_malloc_space = block->space == stow_host() ||
                              block->space == load_acquire(&intercepted_process.malloc_spaces[MODE_SEPARATE_SPACE]);
    return is_intercepted_block(block) && is_in_malloc_space ? OWNER_INTERCEPTOR : OWNER_NEXT_ALLOCATOR;
}

/* Allocation. Each function sets errno on failure, and leaves the block uncounted if `site` is NULL. */

NOINLINE static void *free_and_fail(void *data)
{
    call_next_free(data);
    return fail_with_enomem();
}

ALWAYS_INLINE void *allocate_tagged_block(struct malloc_request request, stow_space *space, const struct site *site)
{
    void *data = call_next_allocator(
        (struct malloc_request){get_tagged_allocation_size(request.size), request.alignment, request.is_zeroed});
    if (unlikely(!data) && errno == EINVAL)
        return NULL;
    return likely(track_tagged_block(data, request.size, space, site)) ? data : free_and_fail(data);
}

static void *allocate_request(struct malloc_request request, const struct site *site)
{
    if (get_intercept_mode() >= MODE_STOPPED)
        return call_next_allocator(request);
    if (!site || !can_allocate_from_pool(request))
        return allocate_tagged_block(request, site ? get_malloc_space() : NULL, site);
    void *data = allocate_pooled_block(request, site);
    return data ? data : fail_with_enomem();
}

static const struct site *find_site_if_counted(struct reentrancy_guard guard, entry_frame_t entry, size_t size)
{
    return should_count_call(guard) ? find_allocation_site(entry, size) : NULL;
}

NOINLINE static void *allocate_slow(size_t size, size_t alignment, bool is_zeroed, entry_frame_t entry)
{
    struct reentrancy_guard guard = enter_interceptor();
    const struct site *site = find_site_if_counted(guard, entry, size);
    return leave_with_result(guard, allocate_request((struct malloc_request){size, alignment, is_zeroed}, site));
}

NOINLINE static void *allocate_uncached(size_t size, bool is_zeroed, stow_space *space, const struct site *site,
                                        struct reentrancy_guard guard)
{
    return leave_with_result(guard, allocate_tagged_block((struct malloc_request){size, 0, is_zeroed}, space, site));
}

/* Returns the space for a new block if the call is the program's own and the block needs only a tag. Otherwise NULL. */
ALWAYS_INLINE stow_space *get_fast_path_space(void)
{
    if (unlikely(!intercepted_thread.errno_if_outside || intercepted_thread.space_operation_depth > 0))
        return NULL;
    return load_acquire(&intercepted_process.malloc_spaces[get_intercept_mode()]);
}

ALWAYS_INLINE void *allocate_fast(size_t size, bool is_zeroed, entry_frame_t entry)
{
    stow_space *space = get_fast_path_space();
    if (unlikely(!space))
        return allocate_slow(size, 0, is_zeroed, entry);
    struct reentrancy_guard guard = enter_interceptor_fast(intercepted_thread.errno_if_outside);
    const struct site *site = find_allocation_site_fast(entry, size);
    void *data = reuse_cached_block(size, space, site);
    if (!data)
        return allocate_uncached(size, is_zeroed, space, site, guard);
    leave_interceptor(guard);
    return is_zeroed ? memset(data, 0, size) : data;
}

NOINLINE void *allocate_for_caller(size_t size, size_t alignment, entry_frame_t entry)
{
    return alignment ? allocate_slow(size, alignment, false, entry) : allocate_fast(size, false, entry);
}

/* Deallocation. `function` names the program's call in fault reports. */

/* Unless every allocation is intercepted, the next allocator may have handed `ptr` out again since its last free. */
static bool report_if_double_free(const void *ptr, const char *function)
{
    return is_allocator_fully_intercepted() && report_tagged_double_free(ptr, function);
}

NOINLINE static void free_untagged(void *ptr, const char *function, bool is_program_call)
{
    stow_record block;
    enum block_owner owner = find_block_owner(ptr, &block);
    if (owner == OWNER_PROGRAM)
        report_mismatched_free(function, &block);
    if (owner == OWNER_PROGRAM || owner == OWNER_INTERCEPTOR) {
        stow_release_at(ptr, function, 0);
    } else if (owner == OWNER_NEXT_ALLOCATOR || !is_program_call) {
        call_next_free(ptr);
    } else if (!report_if_double_free(ptr, function)) {
        /* Reports a double free of a pooled block. Any other `ptr` returns to this function through free. */
        stow_free_at(ptr, function, 0);
    }
}

ALWAYS_INLINE void free_intercepted_block(struct reentrancy_guard guard, void *ptr, const char *function)
{
    enum untrack_result result = untrack_tagged_block(ptr, function);
    if (likely(result == UNTRACK_MUST_FREE))
        call_next_free(ptr);
    else if (result == UNTRACK_NOT_FOUND)
        free_untagged(ptr, function, is_outermost(guard));
}

NOINLINE static void free_slow(void *ptr, const char *function)
{
    struct reentrancy_guard guard = enter_interceptor();
    if (get_intercept_mode() == MODE_DISABLED)
        call_next_free(ptr);
    else
        free_intercepted_block(guard, ptr, function);
    leave_interceptor(guard);
}

/* Reallocation */

/* For a block that was allocated without the hooks, or that the program adopted. The new block is not counted. */
static void *resize_foreign_block(void *ptr, size_t size)
{
    if (get_intercept_mode() >= MODE_STOPPED)
        return call_next_realloc(ptr, size);
    void *data = call_next_realloc(ptr, get_tagged_allocation_size(size));
    if (data)
        track_tagged_block(data, size, NULL, NULL);
    return data;
}

static void *resize_by_copying(const stow_record *old, size_t size, const struct site *site)
{
    void *data = allocate_request((struct malloc_request){.size = size}, site);
    if (!data)
        return NULL;
    memcpy(data, old->data, min_size(size, old->size));
    if (get_explicit_label(old))
        stow_label(data, old->label);
    if (old->flags & STOW_RECORD_KEPT)
        stow_keep(data);
    stow_release_at(old->data, "realloc()", 0);
    return data;
}

NOINLINE static void *resize_untagged(void *ptr, size_t size, const struct site *site)
{
    stow_record old;
    enum block_owner owner = find_block_owner(ptr, &old);
    if (owner == OWNER_UNKNOWN && report_if_double_free(ptr, "realloc()"))
        return fail_with_enomem();
    if (owner == OWNER_UNKNOWN || owner == OWNER_NEXT_ALLOCATOR)
        return resize_foreign_block(ptr, size);
    if (owner == OWNER_PROGRAM)
        report_mismatched_free("realloc()", &old);
    if (old.data != ptr) {
        stow_release_at(ptr, "realloc()", 0); /* Reports that `ptr` is an interior pointer. */
        return fail_with_enomem();
    }
    void *data;
    if (resize_pooled_block(&old, size, site, &data))
        return data ? data : fail_with_enomem();
    return resize_by_copying(&old, size, site);
}

static void *resize_intercepted_block(void *ptr, size_t size, const struct site *site)
{
    if (get_intercept_mode() == MODE_DISABLED)
        return call_next_realloc(ptr, size);
    if (!reallocate_tagged_block(&ptr, size, site ? get_malloc_space() : NULL, site, call_next_realloc))
        return resize_untagged(ptr, size, site);
    return ptr ? ptr : fail_with_enomem();
}

ALWAYS_INLINE void *reallocate_for_caller(void *ptr, size_t size, entry_frame_t entry)
{
    if (!ptr)
        return allocate_for_caller(size, 0, entry);
    if (unlikely(may_have_mirror(ptr)))
        check_mirrors_on_free(ptr, entry);
    if (size == 0) {
        free_slow(ptr, "realloc()");
        return NULL;
    }
    bool is_fast_path = likely(get_fast_path_space() != NULL);
    struct reentrancy_guard guard =
        is_fast_path ? enter_interceptor_fast(intercepted_thread.errno_if_outside) : enter_interceptor();
    const struct site *site =
        is_fast_path ? find_allocation_site_fast(entry, size) : find_site_if_counted(guard, entry, size);
    return leave_with_result(guard, resize_intercepted_block(ptr, size, site));
}

/* Hooks */

void *intercept_malloc(size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return allocate_fast(size, false, entry);
}

void *intercept_calloc(size_t count, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return ckd_mul(&size, count, size) ? fail_with_enomem() : allocate_fast(size, true, entry);
}

NOINLINE static void free_mirrored_block(void *ptr)
{
    DECLARE_ENTRY_FRAME(entry);
    check_mirrors_on_free(ptr, entry);
    free_slow(ptr, "free()");
}

void intercept_free(void *ptr)
{
    if (!ptr)
        return;
    /* A tail call gives the callee the program's return address, so this function needs no frame pointer. */
    if (unlikely(may_have_mirror(ptr))) __attribute__
        ((musttail)) return free_mirrored_block(ptr);
    if (unlikely(!intercepted_thread.errno_if_outside || get_intercept_mode() == MODE_DISABLED)) {
        free_slow(ptr, "free()");
        return;
    }
    struct reentrancy_guard guard = enter_interceptor_fast(intercepted_thread.errno_if_outside);
    free_intercepted_block(guard, ptr, "free()");
    leave_interceptor(guard);
}

/* Calls whichever free comes first in the search order, because the executable may have its own. */
void forward_to_free(void *ptr)
{
    free(ptr);
}

void free_native_block(void *ptr)
{
    struct reentrancy_guard guard = enter_interceptor();
    /* A native block may have the address of a freed tagged block, so an unknown `ptr` is not a double free. */
    if (ptr)
        free_intercepted_block((struct reentrancy_guard){}, ptr, "free()");
    leave_interceptor(guard);
}

void *intercept_realloc(void *ptr, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return reallocate_for_caller(ptr, size, entry);
}

/* glibc's reallocarray calls realloc, but that of other allocators does not. */
void *intercept_reallocarray(void *ptr, size_t count, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return ckd_mul(&size, count, size) ? fail_with_enomem() : reallocate_for_caller(ptr, size, entry);
}

void *intercept_memalign(size_t alignment, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return allocate_slow(size, alignment, false, entry);
}

void *intercept_aligned_alloc(size_t alignment, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    /* Only some versions of glibc reject an `alignment` that is not a power of two, so the next allocator decides. */
    if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
        void *probe = NEXT(aligned_alloc)(alignment, size);
        if (!probe)
            return NULL;
        call_next_free(probe);
    }
    return allocate_slow(size, alignment, false, entry);
}

int intercept_posix_memalign(void **result, size_t alignment, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    if (alignment < sizeof(void *) || (alignment & (alignment - 1)) != 0)
        return EINVAL;
    void *data = allocate_slow(size, alignment, false, entry);
    if (data)
        *result = data;
    return data ? 0 : ENOMEM;
}

void *intercept_valloc(size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return allocate_slow(size, (size_t)getpagesize(), false, entry);
}

void *intercept_pvalloc(size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    size_t page_size = (size_t)getpagesize();
    return allocate_slow(stow_align_up(size, page_size), page_size, false, entry);
}

/* Returns exactly the requested size, because the guard follows the data. */
size_t intercept_malloc_usable_size(void *ptr)
{
    if (get_intercept_mode() == MODE_DISABLED)
        return NEXT(malloc_usable_size)(ptr);
    size_t size = get_tagged_block_size(ptr);
    if (size != SIZE_MAX)
        return size;
    stow_record block;
    enum block_owner owner = find_block_owner(ptr, &block);
    return owner == OWNER_UNKNOWN || owner == OWNER_NEXT_ALLOCATOR ? NEXT(malloc_usable_size)(ptr) : block.size;
}

/*
 * glibc's __libc_ aliases, which programs use to bypass tools. Their blocks are not counted, but must be tagged: one
 * may reuse the address of a freed block, and freeing it must not be reported as a double free. The next allocator may
 * itself be built on these aliases, so a call from inside goes directly to glibc.
 */

static void *allocate_uncounted(struct malloc_request request)
{
    /* The caller may use every byte that glibc would have made usable. */
    if (request.size <= PTRDIFF_MAX)
        request.size = get_tag_offset(request.size);
    struct reentrancy_guard guard = enter_interceptor();
    return leave_with_result(guard, allocate_request(request, NULL));
}

void *intercept_libc_malloc(size_t size)
{
    return is_inside_interceptor() ? NEXT(__libc_malloc)(size)
                                   : allocate_uncounted((struct malloc_request){.size = size});
}

void *intercept_libc_calloc(size_t count, size_t size)
{
    size_t total_size;
    if (is_inside_interceptor() || ckd_mul(&total_size, count, size))
        return NEXT(__libc_calloc)(count, size);
    return allocate_uncounted((struct malloc_request){.size = total_size, .is_zeroed = true});
}

void *intercept_libc_memalign(size_t alignment, size_t size)
{
    return is_inside_interceptor() ? NEXT(__libc_memalign)(alignment, size)
                                   : allocate_uncounted((struct malloc_request){size, alignment, false});
}

void *intercept_libc_realloc(void *ptr, size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return is_inside_interceptor() ? NEXT(__libc_realloc)(ptr, size) : reallocate_for_caller(ptr, size, entry);
}

void intercept_libc_free(void *ptr)
{
    if (is_inside_interceptor())
        NEXT(__libc_free)(ptr);
    else if (ptr)
        free_slow(ptr, "free()");
}
