/* Symbol lookup, the hooks on dlopen, dlsym and dlclose, and the inspection of newly loaded modules. */
#include <sys/auxv.h>

#include "intercept/intercept.h"

/* Only the most basic system libraries have more dependents than this. */
static constexpr size_t MAX_DEPENDENTS = 256;

_Atomic(void *) next_functions[HOOK_dlmopen + 1];

void *resolve_next_function(_Atomic(void *) *cache, const char *name)
{
    static THREAD_LOCAL volatile bool is_resolving;
    if (is_resolving)
        return NULL;
    is_resolving = true;
    void *function = call_real_dlsym(RTLD_NEXT, name);
    is_resolving = false;
    store_relaxed(cache, function);
    return function;
}

#define AS_SYMBOL_NAME(symbol, hook) [HOOK_##symbol] = #symbol,

static const char *const hooked_libc_symbols[] = {[HOOK_dlopen] = "dlopen",
                                                  [HOOK_dlmopen] = "dlmopen",
                                                  [HOOK_dlsym] = "dlsym",
                                                  FOR_EACH_LIBC_HOOK(AS_SYMBOL_NAME)
                                                      FOR_EACH_ALIAS_HOOK(AS_SYMBOL_NAME)};

void resolve_all_next_functions(void)
{
    for (size_t i = 0; i < COUNT_OF(next_functions); i++)
        get_next_function(&next_functions[i], hooked_libc_symbols[i]);
}

void *find_in_loaded_library(const char *path, const char *name)
{
    void *handle = NEXT(dlopen)(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return NULL;
    void *function = call_real_dlsym(handle, name);
    NEXT(dlclose)(handle);
    return function;
}

const void *get_module_base(const void *address)
{
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fbase : NULL;
}

const char *get_shim_path(void)
{
    Dl_info info;
    return dladdr(loaded_shim, &info) ? info.dli_fname : NULL;
}

/* Dependencies between modules */

/* The file name of a library, followed by those of the modules found so far to depend on it. */
struct dependent_list {
    const char *names[MAX_DEPENDENTS];
    size_t count;
};

/* `soname` may be "libhwloc.so.15" where the listed file is "libhwloc.so.15.6.2". */
static bool is_listed_dependent(const struct dependent_list *dependents, const char *soname)
{
    for (size_t i = 0; i < dependents->count; i++) {
        const char *suffix = skip_prefix(soname, dependents->names[i]);
        if (suffix && (*suffix == '\0' || *suffix == '.'))
            return true;
    }
    return false;
}

/* Appends `module` if it needs a listed library. Returns true if it does, and is a runtime or a support library. */
static bool add_if_dependent(const struct module *module, void *context)
{
    struct dependent_list *dependents = context;
    const char *name = basename(module->loader_path), *needed = NULL;
    if (!*name || is_listed_dependent(dependents, name))
        return false;
    for (size_t index = 0; (needed = get_next_needed_library(module, &index));)
        if (is_listed_dependent(dependents, needed))
            break;
    if (needed && dependents->count < COUNT_OF(dependents->names))
        dependents->names[dependents->count++] = name;
    return needed && (get_module_role(name) == ROLE_RUNTIME || is_support_library(name));
}

bool is_runtime_dependency(const char *path)
{
    struct dependent_list dependents = {{basename(path)}, 1};
    bool is_found = is_support_library(dependents.names[0]);
    for (size_t checked_count = 0; !is_found && checked_count < dependents.count;) {
        checked_count = dependents.count;
        is_found = for_each_dynamic_module(add_if_dependent, &dependents);
    }
    return is_found;
}

/* --step-on ends a step at each call of a shared library's function, by patching the slots that import it. */

static _Atomic(void *) trampoline_targets[STEP_TRAMPOLINE_COUNT];

void *on_step_call(size_t trampoline_index)
{
    static _Atomic bool has_stepped;
    struct reentrancy_guard guard = enter_started_interceptor();
    if (should_count_call(guard)) {
        stow_step();
        if (!atomic_exchange_explicit(&has_stepped, true, memory_order_relaxed))
            create_marker(intercepted_process.pid_string, FILE_STEPPED);
    }
    leave_interceptor(guard);
    return load_relaxed(&trampoline_targets[trampoline_index]);
}

/* MPI_Allreduce also matches mpi_allreduce_, mpi_allreduce_f08_ and the large-count form MPI_Allreduce_c. */
static bool is_step_function(const char *name)
{
    static const char *const fortran_suffixes[] = {
        "_", "__", "_f08_", "_f08ts_", "_f08_large_", "_f08ts_large_", "_c_f08_", "_c_f08ts_"};
    size_t length = strlen(intercepted_process.step_on);
    if (strncasecmp(name, intercepted_process.step_on, length) != 0)
        return false;
    for (size_t i = 0; i < COUNT_OF(fortran_suffixes); i++)
        if (strcmp(name + length, fortran_suffixes[i]) == 0)
            return true;
    /* Some Fortran compilers add no suffix, and only convert the name to upper or lower case. */
    if (strncasecmp(name, "MPI_", strlen("MPI_")) == 0)
        return !name[length] || strcmp(name + length, "_c") == 0;
    return strcmp(name, intercepted_process.step_on) == 0;
}

/* Returns the trampoline that leads to `target`, assigning one if necessary. Returns NULL if all are in use. */
static void *assign_step_trampoline(void *target)
{
    for (size_t i = 0; i < STEP_TRAMPOLINE_COUNT; i++) {
        void *existing = NULL;
        if (compare_exchange_acq_rel(&trampoline_targets[i], &existing, target) || existing == target)
            return loaded_shim->get_step_trampoline(i);
    }
    return NULL;
}

/*
 * Returns the function that `slot` leads to, or NULL if the slot must not be hooked. A slot points into a PLT if it is
 * not bound yet, or if it is bound to the stub that serves as the function's address in the executable.
 */
static void *resolve_slot_target(const struct import_slot *slot)
{
    Dl_info importer;
    void *bound_address = (void *)load_relaxed(slot->word);
    const void *bound_base = get_module_base(bound_address);
    if (!bound_base || !dladdr((void *)slot->word, &importer))
        return NULL;
    const void *executable_base = get_module_base((void *)getauxval(AT_PHDR));
    if (bound_base != importer.dli_fbase)
        return bound_base == executable_base ? NULL : bound_address;

    /* Take the first definition in the search order, but not the executable's stub. */
    void *target = call_real_dlsym(RTLD_DEFAULT, slot->name);
    if (target && get_module_base(target) == executable_base)
        target = importer.dli_fbase == executable_base ? call_real_dlsym(RTLD_NEXT, slot->name) : NULL;
    return target ? target : find_in_loaded_library(importer.dli_fname, slot->name);
}

/* Points `slot` at a trampoline that calls on_step_call before the imported function. */
static void hook_step_slot(const struct import_slot *slot)
{
    uintptr_t trampoline_offset = load_relaxed(slot->word) - (uintptr_t)loaded_shim->get_step_trampoline(0);
    if (!slot->is_call_slot || trampoline_offset < STEP_TRAMPOLINE_COUNT * TRAMPOLINE_SIZE)
        return;
    void *target = resolve_slot_target(slot), *trampoline = target ? assign_step_trampoline(target) : NULL;
    if (trampoline && write_import_slot(slot, (uintptr_t)trampoline))
        create_marker(FILE_STEP_HOOKED, "");
}

/*
 * RTLD_DEEPBIND
 *
 * A library opened with this flag searches its own dependencies before the shim, so its free would receive tagged
 * blocks directly. The hooked symbols of libc and of the next allocator are therefore redefined as the shim's before
 * such a library is loaded. Patching its imports afterwards would miss its constructors.
 */

/* A symbol can have several versions in libc, and one more in the allocator. */
static struct {
    const Elf64_Sym *symbol;
    uintptr_t address;
} original_definitions[4 * COUNT_OF(hooked_libc_symbols)];
static _Atomic size_t original_definition_count;

/* Valid once `original_definition_count` is nonzero. */
static struct module shim_module;

static uintptr_t find_shim_stub(const char *name)
{
    const Elf64_Sym *symbol = find_dynamic_symbol(&shim_module, name);
    return symbol ? shim_module.bias + symbol->st_value : 0;
}

static bool redefine_hooked_symbol(const struct module *module, const Elf64_Sym *symbol, uintptr_t address)
{
    size_t index = load_relaxed(&original_definition_count);
    if (index == COUNT_OF(original_definitions) || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC)
        return false;
    original_definitions[index].symbol = symbol;
    original_definitions[index].address = module->bias + symbol->st_value;
    store_release(&original_definition_count, index + 1);
    return redefine_dynamic_symbol(module, symbol, address);
}

/* The shim is visited before the modules that it interposes on. */
static bool redefine_hooked_symbols(const struct module *module, void *)
{
    if (is_address_in_module(module, loaded_shim))
        shim_module = *module;
    bool is_interposed = get_module_role(basename(module->loader_path)) == ROLE_LIBC ||
                         is_address_in_module(module, (void *)NEXT(malloc));
    for (size_t i = 0; shim_module.loader_path && is_interposed && i < COUNT_OF(hooked_libc_symbols); i++) {
        const char *name = hooked_libc_symbols[i];
        for (const Elf64_Sym *symbol = NULL; name && (symbol = find_next_symbol_version(module, name, symbol));)
            if (!redefine_hooked_symbol(module, symbol, find_shim_stub(name)))
                report_untracked_allocator(name, module);
    }
    return false;
}

static void redefine_all_hooked_symbols(void)
{
    resolve_all_next_functions();
    for_each_dynamic_module(redefine_hooked_symbols, NULL);
}

/* `flags` are those of a call to dlopen or dlmopen. */
static void prepare_for_deep_binding(int flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if ((flags & RTLD_DEEPBIND) && get_intercept_mode() != MODE_DISABLED)
        pthread_once(&once, redefine_all_hooked_symbols);
}

static bool is_hooked_gpu_function(const char *name)
{
    return (skip_prefix("cu", name) || skip_prefix("hip", name)) && find_shim_stub(name);
}

/* A GPU runtime can be loaded together with the deeply bound library, so these imports are patched afterwards. */
static void bind_gpu_slot_to_shim(const struct import_slot *slot)
{
    if (!slot->is_weak && (uintptr_t)call_real_dlsym(RTLD_DEFAULT, slot->name) == find_shim_stub(slot->name))
        write_import_slot(slot, find_shim_stub(slot->name));
}

static bool collect_gpu_slots(const struct module *module, void *slots)
{
    if (get_module_role(basename(module->loader_path)) == ROLE_PROGRAM)
        find_import_slots(module, is_hooked_gpu_function, slots);
    return false;
}

struct next_symbol_search {
    const char *name;
    const void *caller;
    bool has_passed_caller;
    const Elf64_Sym *result;
};

static bool match_next_symbol(const struct module *module, void *context)
{
    struct next_symbol_search *search = context;
    search->result = search->has_passed_caller ? find_dynamic_symbol(module, search->name) : NULL;
    search->has_passed_caller |=
        is_address_in_module(module, search->caller) && find_dynamic_symbol(module, search->name);
    return search->result != NULL;
}

/*
 * Returns true if the module of `caller` defines `name` and the next definition has been redefined, and stores its
 * original address in `*address`. A library that interposes between the shim and libc would otherwise recurse.
 */
static bool find_original_definition(const char *name, const void *caller, void **address)
{
    size_t count = load_acquire(&original_definition_count);
    struct next_symbol_search search = {.name = name, .caller = caller};
    if (count == 0 || !for_each_dynamic_module(match_next_symbol, &search))
        return false;
    for (size_t i = 0; i < count; i++) {
        *address = (void *)original_definitions[i].address;
        if (original_definitions[i].symbol == search.result)
            return true;
    }
    return false;
}

/* Newly loaded modules */

/* Collects the --step-on imports of `module` in `step_slots`, and detects a program that calls Stowage itself. */
static bool inspect_module(const struct module *module, void *step_slots)
{
    if (get_module_role(basename(module->loader_path)) != ROLE_PROGRAM)
        return false;
    if (intercepted_process.step_on)
        find_import_slots(module, is_step_function, step_slots);
    size_t index = 0;
    for (const char *needed; (needed = get_next_needed_library(module, &index));)
        if (get_module_role(needed) == ROLE_STOWAGE && !intercepted_process.is_linked)
            advance_intercept_mode(MODE_SEPARATE_SPACE);
    return false;
}

void inspect_new_modules(void)
{
    static _Atomic unsigned long long inspected_load_count;
    unsigned long long load_count = get_module_load_count();
    unsigned long long previous_count =
        atomic_exchange_explicit(&inspected_load_count, load_count, memory_order_relaxed);
    if (previous_count == load_count)
        return;
    if (previous_count == 0)
        redirect_allocator_functions();
    struct array step_slots = ARRAY_OF(struct import_slot), gpu_slots = ARRAY_OF(struct import_slot);
    if (load_acquire(&original_definition_count) > 0)
        for_each_dynamic_module(collect_gpu_slots, &gpu_slots);
    consume_import_slots(&gpu_slots, bind_gpu_slot_to_shim);
    for_each_dynamic_module(inspect_module, &step_slots);
    consume_import_slots(&step_slots, hook_step_slot);
    update_allocator_coverage();
}

/* Hooks */

/*
 * Returns true if dlsym(`handle`, `name`) must return `*address` instead of searching. A handle to libc, as Python's
 * ctypes uses, would otherwise bypass the hooks, with a free that cannot accept tagged blocks.
 */
static bool intercept_libc_lookup(void *handle, const char *name, void **address)
{
    bool is_hooked = false;
    for (size_t i = 0; i < COUNT_OF(hooked_libc_symbols); i++)
        is_hooked |= hooked_libc_symbols[i] && strcmp(hooked_libc_symbols[i], name) == 0;
    void *function = is_hooked && get_intercept_mode() != MODE_DISABLED ? call_real_dlsym(handle, name) : NULL;
    if (!function || function != call_real_dlsym(RTLD_NEXT, name))
        return false;
    const char *shim_path = get_shim_path();
    *address = shim_path ? find_in_loaded_library(shim_path, name) : NULL;
    return *address != NULL;
}

struct loader_redirect redirect_dlsym(void *handle, const char *name, uintptr_t, const void *return_address)
{
    struct reentrancy_guard guard = enter_interceptor();
    /* A program must look a symbol up to use a plugin, and dlopen's stub does not regain control after the load. */
    if (is_tracking_enabled())
        inspect_new_modules();
    void *address;
    bool is_intercepted = false;
    if (get_intercept_mode() == MODE_EARLY) {
        /* `name` cannot be compared: a starting sanitizer has replaced strcmp, and has yet to find the real one. */
        record_allocator_bypass();
    } else {
        check_lookup_for_bypass(handle, name);
        /* A program that looks up a stow_ function calls Stowage itself, although it does not link it. */
        if (handle != RTLD_NEXT && skip_prefix("stow_", name) && is_tracking_enabled() &&
            !intercepted_process.is_linked)
            advance_intercept_mode(MODE_SEPARATE_SPACE);
        is_intercepted = (handle != RTLD_DEFAULT && find_original_definition(name, return_address, &address)) ||
                         (handle != RTLD_NEXT && (intercept_libc_lookup(handle, name, &address) ||
                                                  intercept_gpu_lookup(handle, name, &address)));
    }
    leave_interceptor(guard);
    return is_intercepted ? (struct loader_redirect){address, NULL}
                          : (struct loader_redirect){handle, (void *)loaded_shim->get_real_dlsym()};
}

static bool find_openmp_library(const struct module *module, void *path)
{
    bool is_found = skip_prefix("libomp.so.", basename(module->loader_path)) != NULL;
    if (is_found)
        *(const char **)path = module->loader_path;
    return is_found;
}

struct loader_redirect redirect_dlopen(const char *path, int flags)
{
    struct reentrancy_guard guard = enter_interceptor();
    /* libomptarget enables OMPT only if it can open "libomp.so", which Debian installs outside the search path. */
    if (is_tracking_enabled() && path && strcmp(path, "libomp.so") == 0)
        for_each_module(find_openmp_library, (void *)&path);
    prepare_for_deep_binding(flags);
    leave_interceptor(guard);
    return (struct loader_redirect){path, (void *)NEXT(dlopen)};
}

struct loader_redirect redirect_dlmopen(Lmid_t namespace_id, const char *, int flags)
{
    struct reentrancy_guard guard = enter_interceptor();
    prepare_for_deep_binding(flags);
    leave_interceptor(guard);
    return (struct loader_redirect){(const void *)namespace_id, (void *)NEXT(dlmopen)};
}

/* Another module may be loaded at the same addresses, and must not inherit the cached unwind rules and sites. */
int intercept_dlclose(void *handle)
{
    int result = NEXT(dlclose)(handle);
    struct reentrancy_guard guard = enter_interceptor();
    if (is_tracking_enabled())
        update_unloaded_modules();
    leave_interceptor(guard);
    return result;
}
