/*
 * What the lower layers know of the interceptor, src/intercept, which tracks malloc, mmap and device allocators. The
 * interceptor is active only in a process that has loaded the shim, libstowage_all.so.1.
 */
#ifndef STOWAGE_BASE_INTERCEPTOR_H
#define STOWAGE_BASE_INTERCEPTOR_H

#include <stdatomic.h>
#include <stowage/lookup.h>
#include <stowage/space.h>
#include <string.h>
#include <sys/types.h>

#include "format/protocol.h"

/* Marks a symbol that is exported for Stowage's own libraries and tests, and may change in any release. */
#define PRIVATE_API __attribute__((visibility("default")))

/* Selects where malloc's blocks come from and where they are counted. The mode only moves down this list. */
enum intercept_mode {
    MODE_EARLY,          /* libc has not started. Blocks are tagged but not counted. */
    MODE_POOLED,         /* Blocks come from the host space's pool, for the debugging settings. */
    MODE_HOST_SPACE,     /* Blocks are tagged, and counted in the host space. */
    MODE_SEPARATE_SPACE, /* The program calls Stowage without stowage::all, so they count in the space "malloc". */
    MODE_STOPPED,        /* In a forked child. New blocks are not tracked, but existing ones still are. */
    MODE_DISABLED        /* No block was ever counted. */
};

/* The interceptor's process-wide state. The fields that are not atomic are set once, as it leaves MODE_EARLY. */
struct intercepted_process {
    _Atomic enum intercept_mode mode;
    _Atomic(stow_space *) malloc_spaces[MODE_DISABLED + 1]; /* The space of tagged blocks in each mode, or NULL. */
    _Atomic(stow_space *) mmap_space;                       /* NULL until the first mapping is counted. */
    _Atomic size_t padding; /* Bytes added to each pooled block, to absorb overflows that glibc would tolerate. */

    _Atomic bool is_allocator_covered;  /* The last inspection of the modules found no way to bypass the hooks. */
    _Atomic bool is_allocator_bypassed; /* The program may have called the allocator directly. Never cleared. */
    _Atomic(const char *) coverage_gap; /* Without `run_directory`: why some memory is not tracked, or NULL. */

    bool is_linked;            /* The program links stowage::all, with or without `stowage run`. */
    const char *run_directory; /* The directory that `stowage run` created, or NULL without that command. */
    uint8_t unwind_mode;       /* The enum unwind_mode that --stacks selects. */
    const char *step_on;       /* The value of --step-on, or NULL. */
    const char *executable, *recording_path, *messages_path;
    pid_t pid; /* Differs from getpid() in a forked child. */
    char pid_string[16];
};

/* glibc's function behind pthread_atfork, which no header declares. */
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *dso_handle);

struct location;

/* The state, and the events that go up to the interceptor. */
struct interceptor {
    const struct intercepted_process *process;

    /* Starts the interceptor if necessary. Returns false if STOWAGE_RECORD must be ignored, as in a launcher. */
    bool (*should_record)(void);

    /* Called before the program adopts `size` bytes at `ptr`. */
    void (*on_adoption)(const void *ptr, size_t size);

    /* Called after the block that starts at `data` is relabelled. `label` may be NULL. */
    void (*on_label_change)(const void *data, const char *label);

    /* Called by stow_label if `ptr` is in no block. Labels the anonymous mapping that contains `ptr`, if any. */
    void (*label_mapping)(const void *ptr, const char *label);

    /* Called when a block that was passed to watch_block_release loses its last reference at `location`. */
    void (*on_release)(const stow_record *block, const struct location *location);

    /* Called for each fault before the program's error handler. Returns true if the fault needs no more handling. */
    bool (*handle_fault)(stow_status status, const char *message);

    /* Called before and after a space's `allocate` or `resize`, whose calls to malloc must not be counted. */
    void (*on_space_operation)(bool is_start);

    /* Calls `function(context)` without counting what it allocates. */
    void (*run_untracked)(void (*function)(void *context), void *context);
};

typedef void *dlsym_function(void *handle, const char *name);

/* What the shim provides to libstowage. */
struct shim {
    const struct interceptor *interceptor;

    /* Returns glibc's dlsym. */
    dlsym_function *(*get_real_dlsym)(void);

    /* Calls glibc's dlsym from the shim, so that RTLD_NEXT searches the modules that follow the shim. */
    dlsym_function *find_symbol;

    /* Trampoline `index` calls intercept_gpu_call with the number of exported GPU functions plus `index`. */
    void *(*get_gpu_trampoline)(size_t index);

    /* Trampoline `index` calls on_step_call(index), then jumps to the result with the caller's arguments intact. */
    void *(*get_step_trampoline)(size_t index);
};

/* Defined by the shim. Without the shim, its address is NULL. */
PRIVATE_API __attribute__((weak)) extern const struct shim stowage_private_shim;

/* Returns NULL if the shim is not loaded. Valid before any constructor has run. */
static inline const struct interceptor *get_interceptor(void)
{
    return &stowage_private_shim ? stowage_private_shim.interceptor : NULL;
}

/* Returns the interceptor's state, which is all zero if the shim is not loaded. */
static inline const struct intercepted_process *get_intercepted_process(void)
{
    static const struct intercepted_process inactive;
    return get_interceptor() ? get_interceptor()->process : &inactive;
}

static inline bool is_tracking_mode(enum intercept_mode mode)
{
    return mode >= MODE_POOLED && mode <= MODE_SEPARATE_SPACE;
}

/* Returns true if every live block from malloc is tagged or pooled. Takes no lock. */
static inline bool are_all_malloc_blocks_tracked(void)
{
    return is_tracking_mode(atomic_load_explicit(&get_intercepted_process()->mode, memory_order_relaxed));
}

/* Returns true if `stowage run` started the process, and will symbolize the sites in its recording. */
static inline bool is_under_run_command(void)
{
    return get_intercepted_process()->run_directory != NULL;
}

/* Returns true if intercepted blocks must be symbolized in this process. */
static inline bool is_intercepting_without_command(void)
{
    return get_interceptor() && !is_under_run_command();
}

/* Returns true if the program links stowage::all, so that its leak checks cover intercepted blocks. */
static inline bool is_interceptor_linked(void)
{
    return get_intercepted_process()->is_linked;
}

/* Returns why some memory is not tracked, or NULL. Always NULL under `stowage run`, which reports gaps itself. */
static inline const char *get_coverage_gap(void)
{
    return atomic_load_explicit(&get_intercepted_process()->coverage_gap, memory_order_seq_cst);
}

/* Returns true if stow_foreach must skip intercepted blocks, so that `stowage run` does not change its results. */
static inline bool are_intercepted_blocks_hidden(void)
{
    return get_interceptor() && !is_interceptor_linked();
}

/* Returns true if stow_space_usage(NULL, ...) must omit `space`, for the same reason. */
static inline bool is_space_hidden(const stow_space *space)
{
    const struct intercepted_process *process = get_intercepted_process();
    return are_intercepted_blocks_hidden() &&
           (space == atomic_load_explicit(&process->malloc_spaces[MODE_SEPARATE_SPACE], memory_order_acquire) ||
            space == atomic_load_explicit(&process->mmap_space, memory_order_acquire));
}

/* Returns the part of `string` after `prefix`, or NULL if `string` is NULL or does not start with `prefix`. */
static inline const char *skip_prefix(const char *prefix, const char *string)
{
    return string && strncmp(string, prefix, strlen(prefix)) == 0 ? string + strlen(prefix) : NULL;
}

/* Functions that the lower layers define for the interceptor */

/* Returns the space with the full name `name`, or NULL. Does not change the thread's last error. */
stow_space *find_existing_space(const char *name);

/*
 * Returns the space for a device name such as "omp:0", creating it if necessary, or NULL for any other `name`. The
 * space is not opened, because loading its module would change the program's device count.
 */
stow_space *get_unopened_device_space(const char *name);

/* Memory that a runtime has already allocated. */
struct intercepted_block {
    stow_space *space;
    const char *label; /* May be NULL. */
    const struct site *site;
    const void *data;
    size_t size;
};

/* Adopts `block` even if it exceeds a limit. Returns the exceeded limit, or SIZE_MAX. */
size_t adopt_intercepted_block(const struct intercepted_block *block);

/* Requests an `on_release` event for the block that starts at `data`. Does nothing for a tagged block. */
void watch_block_release(const void *data);

#endif
