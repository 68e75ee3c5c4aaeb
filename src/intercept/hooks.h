/*
 * The interface between libstowage and the shim, libstowage_all.so.1. They are installed together, so it may change in
 * any release.
 *
 * The shim exports each symbol listed here as a stub that jumps to a hook in libstowage. A jump adds no stack frame,
 * so the hook's own frame holds the program's return address. To intercept another function, add it to a list and
 * define its hook.
 */
#ifndef STOWAGE_INTERCEPT_HOOKS_H
#define STOWAGE_INTERCEPT_HOOKS_H

#include "base/interceptor.h"
#include "intercept/device.h"

/* X(symbol, hook). Each hook has the type of `symbol`, and can call NEXT(symbol). */
#define FOR_EACH_LIBC_HOOK(X)                           \
    X(malloc, intercept_malloc)                         \
    X(calloc, intercept_calloc)                         \
    X(realloc, intercept_realloc)                       \
    X(reallocarray, intercept_reallocarray)             \
    X(free, intercept_free)                             \
    X(memalign, intercept_memalign)                     \
    X(aligned_alloc, intercept_aligned_alloc)           \
    X(posix_memalign, intercept_posix_memalign)         \
    X(valloc, intercept_valloc)                         \
    X(pvalloc, intercept_pvalloc)                       \
    X(malloc_usable_size, intercept_malloc_usable_size) \
    X(__libc_malloc, intercept_libc_malloc)             \
    X(__libc_calloc, intercept_libc_calloc)             \
    X(__libc_realloc, intercept_libc_realloc)           \
    X(__libc_memalign, intercept_libc_memalign)         \
    X(__libc_free, intercept_libc_free)                 \
    X(mmap, intercept_mmap)                             \
    X(mmap64, intercept_mmap)                           \
    X(munmap, intercept_munmap)                         \
    X(mremap, intercept_mremap)                         \
    X(mprotect, intercept_mprotect)                     \
    X(sigaction, intercept_sigaction)                   \
    X(signal, intercept_signal)                         \
    X(raise, intercept_raise)                           \
    X(kill, intercept_kill)                             \
    X(_exit, intercept_exit)                            \
    X(_Exit, intercept_exit)                            \
    X(__register_atfork, intercept_register_atfork)     \
    X(getenv, intercept_getenv)                         \
    X(dlclose, intercept_dlclose)

/* X(symbol, hook): other names for the functions above, which the next allocator need not define. */
#define FOR_EACH_ALIAS_HOOK(X)             \
    X(free_sized, forward_to_free)         \
    X(free_aligned_sized, forward_to_free) \
    X(cfree, forward_to_free)              \
    X(__libc_valloc, intercept_valloc)     \
    X(__libc_pvalloc, intercept_pvalloc)

/* The entry points that runtimes look up in a tool library. */
#define FOR_EACH_TOOL_HOOK(X)                                  \
    FOR_EACH_DEVICE_TOOL_HOOK(X)                               \
    X(kokkosp_init_library, on_kokkos_init)                    \
    X(kokkosp_request_tool_settings, get_kokkos_tool_settings) \
    X(kokkosp_allocate_data, on_kokkos_allocate)               \
    X(kokkosp_deallocate_data, on_kokkos_deallocate)

/* Hooks that the shim reaches from code of its own, not from a plain stub. */
#define FOR_EACH_INDIRECT_HOOK(X)          \
    X(dlopen, redirect_dlopen)             \
    X(dlmopen, redirect_dlmopen)           \
    X(dlsym, redirect_dlsym)               \
    X(gpu_call, intercept_gpu_call)        \
    X(step_call, on_step_call)             \
    X(constructor, initialize_interceptor) \
    X(destructor, finalize_interceptor)

#define FOR_EACH_HOOK(X) FOR_EACH_LIBC_HOOK(X) FOR_EACH_INDIRECT_HOOK(X) FOR_EACH_ALIAS_HOOK(X) FOR_EACH_TOOL_HOOK(X)

#define AS_HOOK_INDEX(symbol, hook) HOOK_##symbol,
enum hook_index {
    FOR_EACH_HOOK(AS_HOOK_INDEX) HOOK_COUNT
};

/* A trampoline is a stub with no symbol, whose target is chosen at run time. */
#define TRAMPOLINE_SIZE 16
#define STEP_TRAMPOLINE_COUNT 12 /* One for each spelling of the function in C and in the Fortran bindings. */

typedef void hook_function(void);

/* What libstowage exports to the shim. */
struct core_interface {
    hook_function *hooks[HOOK_COUNT]; /* Must be first: the stubs index it from the address of the struct. */
    struct interceptor interceptor;
};

PRIVATE_API extern const struct core_interface stowage_private_core;

/*
 * The result of the redirect_ hooks. The stub jumps to `target` with `value` as the first argument or,
 * if `target` is NULL, returns `value`.
 */
struct loader_redirect {
    const void *value;
    void *target;
};

#endif
