/*
 * The interceptor: tracks memory that the program gets from malloc, mmap, a GPU runtime, OpenMP or Kokkos.
 *
 *     shim            libstowage_all.so.1, which exports the intercepted symbols. See hooks.h.
 *     hook            The function here that an intercepted symbol jumps to.
 *     next function   The definition of that symbol which the program would have used without the shim.
 *     the command     `stowage run`, which reads the files that each process creates in the run directory.
 *     inside          A thread is inside from enter_interceptor to leave_interceptor. What it allocates meanwhile is
 *                     not counted, and a signal handler cannot re-enter the core.
 *
 * Except for hooks and event handlers, the functions declared here must be called inside.
 *
 * An allocator calls mmap, dlsym, getenv and pthread_atfork while it holds its locks or has not finished starting. The
 * interceptor therefore keeps its own data in metadata memory, and avoids the functions of libc that call malloc.
 */
#ifndef STOWAGE_INTERCEPT_INTERCEPT_H
#define STOWAGE_INTERCEPT_INTERCEPT_H

#include <dlfcn.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <sys/mman.h>
#include <unistd.h>

#include "intercept/hooks.h"
#include "report/report.h"
#include "tag/tag.h"

/* process.c: the state of the process and of each thread */

INTERNAL struct intercepted_process intercepted_process;

/* Unlike &stowage_private_shim, this is also set if dlopen loaded the shim after libstowage. */
INTERNAL const struct shim *loaded_shim;

ALWAYS_INLINE enum intercept_mode get_intercept_mode(void)
{
    return load_relaxed(&intercepted_process.mode);
}

static inline bool is_tracking_enabled(void)
{
    return is_tracking_mode(get_intercept_mode());
}

/* Sets the mode to `mode`, unless the current one comes later in enum intercept_mode. */
void advance_intercept_mode(enum intercept_mode mode);

struct intercepted_thread {
    int *errno_if_outside; /* &errno. NULL while the thread is inside, and before it first enters. */
    bool has_entered;
    unsigned space_operation_depth; /* The number of calls to a space's `allocate` or `resize` in progress. */
};

INTERNAL THREAD_LOCAL struct intercepted_thread intercepted_thread;

static inline bool is_inside_interceptor(void)
{
    return intercepted_thread.has_entered && !intercepted_thread.errno_if_outside;
}

struct reentrancy_guard {
    int *errno_address; /* NULL if the thread was already inside. */
    int saved_errno;
};

/* Starts the interceptor first if necessary, because malloc can be called long before any constructor. */
struct reentrancy_guard enter_interceptor(void);

/* Like enter_interceptor, but never starts the interceptor, and so never allocates. */
struct reentrancy_guard enter_started_interceptor(void);

/* For a thread that is known to be outside. `errno_address` is &errno. */
ALWAYS_INLINE struct reentrancy_guard enter_interceptor_fast(int *errno_address)
{
    intercepted_thread.errno_if_outside = NULL;
    return (struct reentrancy_guard){errno_address, *errno_address};
}

/* Returns true if the thread was outside before it took `guard`, so that the call is the program's own. */
ALWAYS_INLINE bool is_outermost(struct reentrancy_guard guard)
{
    return guard.errno_address != NULL;
}

/* Returns true if the allocation in the call that took `guard` must be counted. */
static inline bool should_count_call(struct reentrancy_guard guard)
{
    return is_outermost(guard) && is_tracking_enabled();
}

/* Restores errno. Does nothing unless `guard` is the outermost one. */
ALWAYS_INLINE void leave_interceptor(struct reentrancy_guard guard)
{
    if (likely(is_outermost(guard))) {
        *guard.errno_address = guard.saved_errno;
        intercepted_thread.errno_if_outside = guard.errno_address;
    }
}

/* Starts the interceptor if necessary. May be called outside. */
void ensure_interceptor_started(void);

/* Returns the path "`name``suffix`" in the run directory, in metadata memory, or NULL. */
char *make_run_path(const char *name, const char *suffix);

/* Creates that path as a symbolic link to `target`. */
void create_run_link(const char *name, const char *suffix, const char *target);

/* Creates that path as a marker, a file whose existence is its only content. */
void create_marker(const char *name, const char *suffix);

/* Removes the file "PID`suffix`", which an earlier program with the same pid may have created. */
void remove_process_file(const char *suffix);

bool should_record_process(void);
void on_space_operation(bool is_start);
void run_untracked(void (*function)(void *context), void *context);

/* Hooks */

ALWAYS_INLINE void prevent_tail_call(const entry_frame_t *)
{
    __asm__ volatile("");
}

/* Declares `name` as the hook's frame, where unwinding starts. A tail call would destroy that frame. */
#define DECLARE_ENTRY_FRAME(name) [[gnu::cleanup(prevent_tail_call)]] const entry_frame_t name = ENTRY_FRAME

/* glibc exports these without declaring them. */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *ptr, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *ptr);

#define AS_HOOK_DECLARATION(symbol, hook) typeof(symbol)(hook);
FOR_EACH_LIBC_HOOK(AS_HOOK_DECLARATION)

/* Ignores any arguments after `ptr`, such as the size that free_sized receives. */
void forward_to_free(void *ptr);

/*
 * attribution.c: finds the site of an intercepted call, with as little unwinding as possible.
 *
 * A walk goes outwards from the hook to the first frame that is the program's code and no wrapper. It is a state
 * machine whose input is return addresses. Each transition is computed once and cached, so a direct call costs one
 * table lookup, and each frame in between one more.
 *
 * The functions that return a site return NULL for an allocation that must not be counted.
 */

struct walk_state;

struct transition {
    struct table_entry entry;
    struct return_point point;
    const struct walk_state *source; /* NULL for the first frame of a call to malloc. */
    struct walk_state *target;       /* NULL if the walk ends here, with the next three fields. */
    const struct site *site;
    enum unwind_mode unwind_mode;
    bool is_call_into_runtime; /* The block belongs to a runtime, and this frame is the program's call to it. */
};

INTERNAL table_bucket transition_buckets[1 << 16];

static inline table_bucket *get_transition_bucket(const struct walk_state *source, uintptr_t pc)
{
    return &transition_buckets[(pc ^ (uintptr_t)source >> 4) % COUNT_OF(transition_buckets)];
}

ALWAYS_INLINE const struct transition *find_transition(const struct walk_state *source, uintptr_t pc)
{
    FOR_EACH_IN_BUCKET (const struct transition, transition, get_transition_bucket(source, pc))
        if (likely(load_relaxed(&transition->point.pc) == pc && transition->source == source))
            return transition;
    return NULL;
}

/* Returns the site of a call that allocates `size` bytes of host memory. */
const struct site *find_allocation_site(entry_frame_t entry, size_t size);

/* Like find_allocation_site, but faster if the direct caller is the site. No space operation may be in progress. */
ALWAYS_INLINE const struct site *find_allocation_site_fast(entry_frame_t entry, size_t size)
{
    struct unwind_cursor cursor = make_caller_cursor(entry);
    const struct transition *transition = find_transition(NULL, cursor.pc);
    if (!transition || transition->target || transition->is_call_into_runtime)
        return find_allocation_site(entry, size);
    if (transition->unwind_mode == UNWIND_NONE)
        return transition->site;
    return capture_stack(&(struct stack_request){transition->site, cursor, 0, transition->unwind_mode}, size);
}

/* Returns the site of a call to a GPU runtime's allocator. */
const struct site *find_device_call_site(entry_frame_t entry);

/* Returns the program's call that led a runtime to report an allocation through a tool callback. */
const struct site *find_callback_site(entry_frame_t entry);

/* Returns the site of the intercepted call in which Stowage has detected a fault. */
const struct site *find_fault_site(entry_frame_t entry);

/* Stops checking whether a runtime called a system library. Called after the libraries' constructors have run. */
void finish_startup_attribution(void);

/* Stops counting the memory beneath Kokkos's host views, which Kokkos now reports itself. */
void attribute_views_to_kokkos(void);

/* functions.c: the roles of a module's functions */

struct function_range {
    uintptr_t start, end;
    enum code_role role;
    const char *library; /* The runtime that the function belongs to. */
};

struct module_roles {
    enum code_role role;     /* Unlike `module->role`, ROLE_LIBRARY for a system library in a user's program. */
    bool is_runtime_support; /* ROLE_PROGRAM, but a runtime may be its caller: see is_runtime_dependency(). */
    bool is_packaged;        /* A library with ROLE_PROGRAM that came with the system, as the executable did. */
    bool may_hide_wrappers;  /* Wrappers were named, but the module has no complete symbol table. */
    struct array functions;  /* Those whose role differs from `role`, sorted by address. */
};

/* Like find_module(), and also sets `module->roles`. */
struct module *find_classified_module(uintptr_t address);

/* `module` must be classified. */
struct function_range find_function_role(const struct module *module, uintptr_t address);

/* Returns whether a wrapper of the form "module+0xoffset" matches the call before `return_address`. */
bool is_wrapper_address(const struct module *module, uintptr_t return_address);

/* Returns the function in another module that the call before `return_address` led to, or 0. */
uintptr_t find_imported_callee(const struct module *module, uintptr_t return_address);

/* dynamic.c: the dynamic sections of loaded modules */

/* Like for_each_module, for the modules that have a dynamic section, with `module->dynamic` filled in. */
bool for_each_dynamic_module(bool (*visit)(const struct module *module, void *context), void *context);

static inline bool is_address_in_module(const struct module *module, const void *address)
{
    return find_module_segment(module, PT_LOAD, (uintptr_t)address) != NULL;
}

/* Returns the definition of `name` in `module` that follows `previous`, in any version. `previous` starts as NULL. */
const Elf64_Sym *find_next_symbol_version(const struct module *module, const char *name, const Elf64_Sym *previous);

/* Returns the default version of the definition of `name` in `module`, or NULL. */
const Elf64_Sym *find_dynamic_symbol(const struct module *module, const char *name);

/* Returns the file name in the next DT_NEEDED entry of `module`, or NULL after the last. `*index` must start at 0. */
const char *get_next_needed_library(const struct module *module, size_t *index);

/* A word that the dynamic loader relocates to the address of the function `name`. */
struct import_slot {
    _Atomic uintptr_t *word;
    const char *name;
    bool is_call_slot; /* A GOT entry, as opposed to a function pointer in the module's data. */
    bool is_weak;
    int protection; /* The PROT_ flags of the page that contains `word`. */
};

/* Appends to `slots` each slot of `module` whose function's name satisfies `is_selected`. */
void find_import_slots(const struct module *module, bool (*is_selected)(const char *name), struct array *slots);

/* Calls `visit` for each slot whose module is still loaded, and destroys `slots`. Never call it in for_each_module. */
void consume_import_slots(struct array *slots, void (*visit)(const struct import_slot *slot));

/* Stores `value` in `slot`, even on a read-only page. Returns false if the page cannot be made writable. */
bool write_import_slot(const struct import_slot *slot, uintptr_t value);

/* Makes the dynamic loader resolve `symbol`, a definition in `module`, to `address` from now on. */
bool redefine_dynamic_symbol(const struct module *module, const Elf64_Sym *symbol, uintptr_t address);

/* loader.c: next functions, and the hooks on the dynamic loader */

INTERNAL _Atomic(void *) next_functions[HOOK_dlmopen + 1];

/* Returns NULL when called recursively, for the allocations that an old glibc's dlsym makes and can do without. */
void *resolve_next_function(_Atomic(void *) *cache, const char *name);

ALWAYS_INLINE void *get_next_function(_Atomic(void *) *cache, const char *name)
{
    void *function = load_relaxed(cache);
    return likely(function) ? function : resolve_next_function(cache, name);
}

/* The next function of `symbol`, which is dlopen, dlmopen or a member of FOR_EACH_LIBC_HOOK. */
#define NEXT(symbol) ((typeof(symbol) *)get_next_function(&next_functions[HOOK_##symbol], #symbol))

/* Resolving a function later would clear the result of dlerror, or take the loader's lock in a signal handler. */
void resolve_all_next_functions(void);

static inline void *call_real_dlsym(void *handle, const char *name)
{
    return loaded_shim->find_symbol(handle, name);
}

/* Looks `name` up in the module at `path` and its dependencies. Returns NULL if that module is not loaded. */
void *find_in_loaded_library(const char *path, const char *name);

/* Returns the load address of the module that contains `address`, or NULL. */
const void *get_module_base(const void *address);

/* Returns the path of the shim, or NULL. */
const char *get_shim_path(void);

/* Installs the --step-on trampolines and checks for bypasses, if any module was loaded since the last call. */
void inspect_new_modules(void);

/* Returns true if the library at `path` is a support library, or a loaded runtime needs it, even indirectly. */
bool is_runtime_dependency(const char *path);

/* Ends a step for --step-on. Returns the target of the trampoline. */
void *on_step_call(size_t trampoline_index);

struct loader_redirect redirect_dlopen(const char *path, int flags);
struct loader_redirect redirect_dlmopen(Lmid_t namespace_id, const char *path, int flags);
struct loader_redirect redirect_dlsym(void *handle, const char *name, uintptr_t unused, const void *return_address);

/* allocator.c: the next allocator, and the ways in which a program can reach it without the hooks */

/* Returns true if a loaded module depends on the shim. Does not allocate, because an allocator may be starting. */
bool is_shim_linked(void);

/* Returns true if calls to malloc reach the shim. Records a gap if another module takes any call. Does not allocate. */
bool check_link_order(void);

/* Returns true if the executable, an earlier preloaded library or Valgrind takes the calls to malloc. */
bool is_malloc_overridden(void);

void identify_program_allocator(void);

/* Redirects the next allocator's operators, and its functions that accept a block, to the hooks. Needs one thread. */
void redirect_allocator_functions(void);

/* Reports a coverage gap: `module` allocates with `function`. Only the first report in a process is kept. */
void report_untracked_allocator(const char *function, const struct module *module);

/* Reports the allocation functions in use that bypass malloc. Call it after modules have been loaded. */
void update_allocator_coverage(void);

/* Returns true if every block of the next allocator passes through the hooks. Takes the loader's lock. */
bool is_allocator_fully_intercepted(void);

/* Records a bypass if dlsym(`handle`, `name`) would give the program direct access to the next allocator. */
void check_lookup_for_bypass(void *handle, const char *name);

void record_allocator_bypass(void);

/* malloc.c */

/* The body of the allocation hooks. `alignment` is 0 for the default. Sets errno on failure. Call it outside. */
void *allocate_for_caller(size_t size, size_t alignment, entry_frame_t entry);

/* Replaces an allocator's native functions such as mi_free. Like free, but `ptr` may also be a native block. */
void free_native_block(void *ptr);

/* blocks.c: intercepted memory that has a record, and the spaces that count it */

/* Returns true if the interceptor, not the program, added `block` to Stowage. */
bool is_intercepted_block(const stow_record *block);

/* Returns the label that the program gave `block`, or NULL if it is labelled with its intercepted site. */
const char *get_explicit_label(const stow_record *block);

/* The deleter of a block from malloc that has been given a record. */
void delete_malloc_block(void *ptr, void *context);

/* Returns a space that counts memory but cannot allocate, creating it on first use. Returns NULL on failure. */
stow_space *get_counting_space(const char *name, stow_memory_type type);

/* Returns the space that counts malloc's blocks in the current mode, or NULL if it cannot be created. */
stow_space *get_malloc_space(void);

/* Returns the space for a full name such as "cuda:0", or NULL. Loads and starts no runtime. */
stow_space *get_intercepted_device_space(const char *name);

/*
 * Counts `size` bytes at `ptr`, which a runtime has already allocated, so exceeding a limit only prints a warning.
 * Does nothing if `space`, `ptr` or `site` is NULL. A NULL `label` defaults to `site`.
 */
void track_device_block(stow_space *space, const char *label, const void *ptr, size_t size, const struct site *site);

/*
 * Stops counting the block at `ptr`, if the name of its space starts with `space_prefix`. The prefix matters at exit,
 * when LLVM's OpenMP runtime returns blocks to CUDA that the program has not released. Call it before the memory is
 * freed, because another thread may receive the same address immediately.
 */
void untrack_device_block(const char *space_prefix, const void *ptr);

/* Stops counting memory that the program adopts, so that it counts once, under the program's label. */
void untrack_adopted_range(const void *ptr, size_t size);

/* mmap.c */

/* Finds the code whose mappings are not counted. Called once, as the interceptor starts. */
void start_mapping_tracking(void);

/* Stops counting `size` mapped bytes at `start`, which are about to be counted as a block. */
void untrack_mapped_range(const void *start, size_t size);

/* Returns the interned label of the mapping that contains `ptr`, or NULL. */
const char *get_mapping_label(const void *ptr);

void label_mapping(const void *ptr, const char *label);

/* kokkos.c */

/* Kokkos_Profiling_SpaceHandle. */
struct kokkos_space {
    char name[64];
};

void on_kokkos_init(int sequence, uint64_t version, uint32_t device_count, void *device_info);
void get_kokkos_tool_settings(uint32_t setting_count, bool *requires_global_fencing);
void on_kokkos_allocate(struct kokkos_space space, const char *label, const void *ptr, uint64_t size);
void on_kokkos_deallocate(struct kokkos_space space, const char *label, const void *ptr, uint64_t size);

/* termination.c: completing the recording when the process ends without its exit handlers */

void install_termination_handlers(void);

/* Tells the command that the process is exiting, as opposed to calling exec. May be called outside. */
void create_exiting_marker(void);

/* messages.c: faults, warnings and coverage gaps */

/* Has the command print `message` once it has symbolized the sites in it. Does not allocate. */
void send_message_to_command(const char *message);

/* Too large for the stack of a fiber, so take the storage from metadata memory. */
constexpr size_t WARNING_CAPACITY = 8 * KIB;

/* Starts a message with the prefix "stowage: ". send_warning() prints it, through the command if there is one. */
struct string_buffer begin_warning(char storage[WARNING_CAPACITY]);
void send_warning(struct string_buffer *text);

/* Appends a description such as `"pressure" (host, 800 bytes)`. */
void format_warning_block(struct string_buffer *text, const stow_record *block);

/*
 * Handles a fault that the core found during an intercepted call, and aborts only where glibc would have. Returns
 * false for a fault in the program's own call to Stowage.
 */
bool handle_intercepted_fault(stow_status status, const char *message);

/* Reports that `function`, free or realloc, received a block from stow_alloc. Aborts unless STOWAGE_ON_ERROR says not
 * to. */
void report_mismatched_free(const char *function, const stow_record *block);

/* Stores the first coverage gap of a process that has no command. Does not allocate. */
void record_coverage_gap(const char *format, ...) STOW_PRINTF(1, 2);

/* Prints the coverage gap, now or as soon as there is one. Printing is unsafe before the shim's constructor. */
void enable_gap_warning(void);

#endif
