/*
 * The next allocator, and the ways in which a program can reach it without the hooks: a module that precedes the shim
 * in the search order, the allocator's own operator new, and its native interface, such as mi_malloc.
 */
#include <errno.h>
#include <stdio.h>

#include "intercept/intercept.h"

/* The first IDENTIFYING_FUNCTION_COUNT each identify one allocator. A suffix may follow, as in mi_malloc_aligned. */
static const char *const native_allocator_functions[] = {"mallocx",
                                                         "tc_malloc",
                                                         "mi_malloc",
                                                         "scalable_malloc",
                                                         "tc_calloc",
                                                         "tc_new",
                                                         "tc_memalign",
                                                         "tc_posix_memalign",
                                                         "mi_new",
                                                         "mi_zalloc",
                                                         "mi_calloc",
                                                         "mi_aligned_alloc",
                                                         "mi_heap_malloc",
                                                         "scalable_calloc",
                                                         "scalable_aligned_malloc",
                                                         "scalable_posix_memalign"};
static constexpr size_t IDENTIFYING_FUNCTION_COUNT = 4;

/* Returns the address of the definition of `name` in `module`, or `fallback`. `module` may be all zero. */
static void *find_definition_address(const struct module *module, const char *name, void *fallback)
{
    const Elf64_Sym *symbol = module->loader_path ? find_dynamic_symbol(module, name) : NULL;
    return symbol ? (void *)(module->bias + symbol->st_value) : fallback;
}

void identify_program_allocator(void)
{
    const void *libc_base = get_module_base(call_real_dlsym(RTLD_NEXT, "gnu_get_libc_version"));
    program_allocator = (struct program_allocator){.deleter = delete_malloc_block,
                                                   .is_glibc = get_module_base((void *)NEXT(malloc)) == libc_base};
}

/* Link order */

static bool needs_shim_library(const struct module *module, void *)
{
    size_t index = 0;
    for (const char *needed; (needed = get_next_needed_library(module, &index));)
        if (strcmp(needed, PRELOAD_LIBRARY) == 0)
            return true;
    return false;
}

bool is_shim_linked(void)
{
    return for_each_dynamic_module(needs_shim_library, NULL);
}

struct earlier_definition {
    const char *function;
    const char *path;
};

static bool match_earlier_definition(const struct module *module, void *context)
{
    struct earlier_definition *definition = context;
    if (is_address_in_module(module, loaded_shim))
        return true;
    definition->path = find_dynamic_symbol(module, definition->function) ? module->loader_path : NULL;
    return definition->path != NULL;
}

/* Returns the path of the first module before the shim that defines `function` ("" for the executable), or NULL. */
static const char *find_earlier_definition(const char *function)
{
    struct earlier_definition definition = {function, NULL};
    for_each_dynamic_module(match_earlier_definition, &definition);
    return definition.path;
}

static void report_earlier_definition(const char *path, const char *function, const char *tracked_extent)
{
    const char *name = *path ? basename(path) : program_invocation_short_name;
    const char *advice = "link -lstowage_all before that library, and keep that out of LD_PRELOAD";
    if (!*path || strstr(name, "san.") || strstr(name, "san-"))
        advice = "build without that allocator or sanitizer";
    else if (get_module_role(name) == ROLE_LIBC)
        advice = "link stowage::all into the executable, before the C library";
    record_coverage_gap("stowage::all tracks %s, since the %s of %.80s comes before its own: %s", tracked_extent,
                        function, name, advice);
}

/* A Valgrind tool that replaces malloc preloads its own library in addition to vgpreload_core. */
static bool is_valgrind_tool(const struct module *module, void *)
{
    return strstr(module->loader_path, "/vgpreload_") && !strstr(module->loader_path, "/vgpreload_core-");
}

bool is_malloc_overridden(void)
{
    return find_earlier_definition("malloc") || for_each_dynamic_module(is_valgrind_tool, NULL);
}

bool check_link_order(void)
{
    if (for_each_dynamic_module(is_valgrind_tool, NULL)) {
        record_coverage_gap("stowage::all tracks nothing, since Valgrind has replaced malloc");
        return false;
    }
    const char *path = find_earlier_definition("malloc");
    if (path) {
        report_earlier_definition(path, "malloc", "nothing");
        return false;
    }
    /* dlsym is checked because before glibc 2.34 it is in libdl, which can precede the shim even if libc does not. */
    static const char *const gpu_entry_points[] = {"cuMemAlloc_v2", "hipMalloc", "dlsym"};
    for (size_t i = 0; i < COUNT_OF(gpu_entry_points); i++)
        if ((path = find_earlier_definition(gpu_entry_points[i])) && *path)
            report_earlier_definition(path, gpu_entry_points[i], "only part of the GPU's memory");
    return true;
}

/*
 * operator new and operator delete
 *
 * jemalloc, tcmalloc, mimalloc and TBB's proxy define these operators, and theirs do not call malloc. They are
 * redirected to the C++ library's, which do, so the memory still comes from the same allocator. Exporting the operators
 * from the shim would have that effect too, but would also override every plugin that defines its own.
 */

/* The next allocator's original operators, which call the new handler and throw std::bad_alloc. */
static void *(*allocator_new)(size_t size);
static void *(*allocator_aligned_new)(size_t size, size_t alignment);

/* The next four replace operator new if no C++ library is loaded, as after linking with --as-needed. */

static void *allocate_or_null(size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    return allocate_for_caller(max_size(size, 1), 0, entry);
}

static void *allocate_aligned_or_null(size_t size, size_t alignment)
{
    DECLARE_ENTRY_FRAME(entry);
    return allocate_for_caller(max_size(size, 1), alignment, entry);
}

static void *allocate_or_throw(size_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    void *data = allocate_for_caller(max_size(size, 1), 0, entry);
    return data || !allocator_new ? data : allocator_new(size);
}

static void *allocate_aligned_or_throw(size_t size, size_t alignment)
{
    DECLARE_ENTRY_FRAME(entry);
    void *data = allocate_for_caller(max_size(size, 1), alignment, entry);
    return data || !allocator_aligned_new ? data : allocator_aligned_new(size, alignment);
}

#define ALIGNED "St11align_val_t"
#define NOTHROW "RKSt9nothrow_t"

/* The delete operators are redirected first, so that the allocator's own can never receive a tagged block. */
static const struct {
    const char *names[2]; /* The mangled names of the scalar and array forms. */
    void *fallback;
} operators[] = {
    {{"_ZdlPv", "_ZdaPv"}, (void *)intercept_free},
    {{"_ZdlPvm", "_ZdaPvm"}, (void *)intercept_free},
    {{"_ZdlPv" NOTHROW, "_ZdaPv" NOTHROW}, (void *)intercept_free},
    {{"_ZdlPv" ALIGNED, "_ZdaPv" ALIGNED}, (void *)intercept_free},
    {{"_ZdlPvm" ALIGNED, "_ZdaPvm" ALIGNED}, (void *)intercept_free},
    {{"_ZdlPv" ALIGNED NOTHROW, "_ZdaPv" ALIGNED NOTHROW}, (void *)intercept_free},
    {{"_Znwm", "_Znam"}, (void *)allocate_or_throw},
    {{"_Znwm" NOTHROW, "_Znam" NOTHROW}, (void *)allocate_or_null},
    {{"_Znwm" ALIGNED, "_Znam" ALIGNED}, (void *)allocate_aligned_or_throw},
    {{"_Znwm" ALIGNED NOTHROW, "_Znam" ALIGNED NOTHROW}, (void *)allocate_aligned_or_null},
};

/* Some allocators also replace these. They are redirected to libc's, which call malloc. */
static const char *const allocating_libc_functions[] = {"strdup", "strndup", "realpath", "reallocarray"};

/*
 * An allocator's native functions accept blocks from malloc, but would not know of their tags. Those that match a hook
 * are redirected to it. The hook ignores any further arguments, such as a size hint.
 */
static const struct {
    const char *names[26];
    void *replacement;
} native_block_functions[] = {
    {{"dallocx",
      "sdallocx",
      "__libc_cfree",
      "vfree",
      "mi_free",
      "mi_cfree",
      "mi_free_small",
      "mi_free_size",
      "mi_free_aligned",
      "mi_free_size_aligned",
      "tc_free",
      "tc_cfree",
      "tc_free_sized",
      "tc_free_aligned_sized",
      "tc_delete",
      "tc_delete_sized",
      "tc_delete_nothrow",
      "tc_delete_aligned",
      "tc_delete_sized_aligned",
      "tc_delete_aligned_nothrow",
      "tc_deletearray",
      "tc_deletearray_sized",
      "tc_deletearray_nothrow",
      "tc_deletearray_aligned",
      "tc_deletearray_sized_aligned",
      "tc_deletearray_aligned_nothrow"},
     (void *)free_native_block},
    {{"sallocx", "malloc_size", "tc_malloc_size", "mi_usable_size", "mi_malloc_size", "mi_malloc_usable_size"},
     (void *)intercept_malloc_usable_size},
    {{"tc_realloc", "mi_realloc"}, (void *)intercept_realloc},
    {{"mi_reallocn", "mi_reallocarray"}, (void *)intercept_reallocarray},
};

/* The other functions that resize a block. It is their first or second argument, and stops being tracked. */
/* clang-format off */
#define FOR_EACH_NATIVE_RESIZE(X)                                                                                    \
    X(rallocx) X(xallocx) X(reallocf) X(mi_reallocf) X(mi_expand) X(mi__expand) X(mi_urealloc) X(mi_new_realloc)     \
    X(mi_new_reallocn) X(mi_realloc_aligned) X(mi_realloc_aligned_at) X(mi_rezalloc) X(mi_rezalloc_aligned)          \
    X(mi_rezalloc_aligned_at) X(mi_recalloc) X(mi_recalloc_aligned) X(mi_recalloc_aligned_at) X(mi_aligned_recalloc) \
    X(mi_aligned_offset_recalloc) X(mi_heap_realloc) X(mi_heap_reallocn) X(mi_heap_reallocf) X(mi_heap_rezalloc)     \
    X(mi_heap_recalloc) X(mi_heap_realloc_aligned) X(mi_heap_rezalloc_aligned) X(mi_heap_recalloc_aligned)
/* clang-format on */

static const char *allocator_path;

/* Leaves the block at `ptr`, if there is one, to the native `function`, which may expect zeros after the data. */
static void remove_tag_for_native_call(void *ptr, const char *function)
{
    struct reentrancy_guard guard = enter_interceptor();
    struct tagged_block block;
    bool is_tagged = get_tagged_block_size(ptr) != SIZE_MAX;
    if (is_tagged)
        stop_counting_tagged_block(ptr);
    if (is_tagged && remove_tagged_block(ptr, &block)) {
        memset(block.data + block.size, 0, get_tagged_allocation_size(block.size) - block.size);
        record_allocator_bypass();
        report_untracked_allocator(function, &(struct module){.loader_path = allocator_path});
    }
    leave_interceptor(guard);
}

#define AS_RESIZE_WRAPPER(name)                                                                 \
    static void *(*original_##name)(void *, void *, void *, void *, void *);                    \
    static void *wrap_##name(void *first, void *second, void *third, void *fourth, void *fifth) \
    {                                                                                           \
        remove_tag_for_native_call(first, #name);                                               \
        remove_tag_for_native_call(second, #name);                                              \
        return original_##name(first, second, third, fourth, fifth);                            \
    }
FOR_EACH_NATIVE_RESIZE(AS_RESIZE_WRAPPER)

/* A member's `loader_path` is NULL if no such module is loaded. */
struct allocator_modules {
    struct module allocator; /* The module that defines the next malloc, unless that is libc. */
    struct module libc, cxx;
};

static bool classify_allocator_module(const struct module *module, void *context)
{
    struct allocator_modules *modules = context;
    enum code_role role = get_module_role(basename(module->loader_path));
    if (role == ROLE_LIBC && find_dynamic_symbol(module, "strdup"))
        modules->libc = *module;
    else if (is_address_in_module(module, (void *)NEXT(malloc)))
        modules->allocator = *module;
    else if (role == ROLE_LIBRARY && !modules->cxx.loader_path && find_dynamic_symbol(module, "_Znwm"))
        modules->cxx = *module;
    return false;
}

/* The replacement in progress. It needs no lock, because the process has one thread. */
static struct {
    const char *name;
    uintptr_t old_address, new_address;
    const struct module *exempt_module; /* Keeps calling `old_address`. May be NULL. */
} rebinding;

static bool is_symbol_being_rebound(const char *name)
{
    return strcmp(name, rebinding.name) == 0;
}

static bool collect_rebinding_slots(const struct module *module, void *slots)
{
    find_import_slots(module, is_symbol_being_rebound, slots);
    return false;
}

static void rebind_slot(const struct import_slot *slot)
{
    /* The slot may not be bound yet. */
    if (rebinding.exempt_module && is_address_in_module(rebinding.exempt_module, (void *)slot->word))
        write_import_slot(slot, rebinding.old_address);
    else if (load_relaxed(slot->word) == rebinding.old_address)
        write_import_slot(slot, rebinding.new_address);
}

/* Redefines `name` for future bindings, then patches existing ones. Returns false if the symbol cannot be written. */
static bool replace_allocator_function(const struct module *allocator, const char *name, void *replacement)
{
    const Elf64_Sym *original = find_dynamic_symbol(allocator, name);
    if (!original || !replacement)
        return true;
    rebinding.name = name;
    rebinding.old_address = allocator->bias + original->st_value;
    rebinding.new_address = (uintptr_t)replacement;
    if (!redefine_dynamic_symbol(allocator, original, rebinding.new_address))
        return false;
    struct array slots = ARRAY_OF(struct import_slot);
    for_each_dynamic_module(collect_rebinding_slots, &slots);
    consume_import_slots(&slots, rebind_slot);
    return true;
}

#define AS_RESIZE_REDIRECTION(name)                                    \
    original_##name = find_definition_address(allocator, #name, NULL); \
    replace_allocator_function(allocator, #name, (void *)wrap_##name);

static void redirect_native_block_functions(const struct module *allocator)
{
    allocator_path = allocator->loader_path;
    /* The allocator may implement free by calling these functions. */
    rebinding.exempt_module = allocator;
    for (size_t i = 0; i < COUNT_OF(native_block_functions); i++) {
        auto row = &native_block_functions[i];
        for (size_t j = 0; j < COUNT_OF(row->names) && row->names[j]; j++)
            replace_allocator_function(allocator, row->names[j], row->replacement);
    }
    FOR_EACH_NATIVE_RESIZE(AS_RESIZE_REDIRECTION)
    rebinding.exempt_module = NULL;
}

/* A block from an earlier operator new has no tag, so intercept_free passes it on to the allocator. */
void redirect_allocator_functions(void)
{
    struct allocator_modules modules = {};
    for_each_dynamic_module(classify_allocator_module, &modules);
    if (!modules.allocator.loader_path)
        return;
    redirect_native_block_functions(&modules.allocator);
    allocator_new = find_definition_address(&modules.allocator, "_Znwm", NULL);
    allocator_aligned_new = find_definition_address(&modules.allocator, "_Znwm" ALIGNED, NULL);
    for (size_t i = 0; i < COUNT_OF(allocating_libc_functions); i++) {
        const char *name = allocating_libc_functions[i];
        replace_allocator_function(&modules.allocator, name, find_definition_address(&modules.libc, name, NULL));
    }
    for (size_t i = 0; i < 2 * COUNT_OF(operators); i++) {
        const char *name = operators[i / 2].names[i % 2];
        void *replacement = find_definition_address(&modules.cxx, name, operators[i / 2].fallback);
        if (!replace_allocator_function(&modules.allocator, name, replacement))
            return;
    }
}

/* Bypasses that cannot be redirected */

static bool is_malloc_family_symbol(const char *name)
{
    static const char *const family[] = {"malloc",        "calloc",         "free",   "realloc", "memalign",
                                         "aligned_alloc", "posix_memalign", "valloc", "pvalloc", "malloc_usable_size"};
    for (size_t i = 0; i < COUNT_OF(family); i++)
        if (strcmp(family[i], name) == 0)
            return true;
    return false;
}

static bool is_native_allocator_symbol(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(native_allocator_functions); i++)
        if (name[0] == native_allocator_functions[i][0] && skip_prefix(native_allocator_functions[i], name))
            return !strstr(name, "size");
    return false;
}

static bool defines_native_allocator(const struct module *module, void *)
{
    for (size_t i = 0; i < IDENTIFYING_FUNCTION_COUNT; i++)
        if (find_dynamic_symbol(module, native_allocator_functions[i]))
            return true;
    return false;
}

static bool is_allocator_module(const struct module *module)
{
    return find_dynamic_symbol(module, "malloc") && !is_address_in_module(module, loaded_shim);
}

/* Returns the name of a native allocation function that `module` imports from another module, or NULL. */
static const char *find_native_allocator_import(const struct module *module, bool should_include_weak)
{
    struct array slots = ARRAY_OF(struct import_slot);
    if (!is_allocator_module(module))
        find_import_slots(module, is_native_allocator_symbol, &slots);
    const char *name = NULL;
    for (size_t i = 0; !name && i < slots.count; i++) {
        const struct import_slot *slot = get_array_item(&slots, i);
        if ((should_include_weak || !slot->is_weak) && !find_dynamic_symbol(module, slot->name))
            name = slot->name;
    }
    destroy_array(&slots);
    return name;
}

static const char *get_module_path(const struct module *module)
{
    return *module->loader_path ? module->loader_path : intercepted_process.executable;
}

void report_untracked_allocator(const char *function, const struct module *module)
{
    const char *module_name = basename(get_module_path(module));
    record_coverage_gap("the blocks from %.80s in %.80s are not tracked, as they do not pass through malloc", function,
                        module_name);
    char target[NAME_MAX + 1];
    (void)snprintf(target, sizeof target, "%.80s:%.170s", function, module_name);
    create_run_link(intercepted_process.pid_string, FILE_UNTRACKED_ALLOCATOR, target);
}

/* Skips system libraries, which often import an allocator that they call only on request. */
static bool check_allocator_imports(const struct module *module, void *)
{
    if (is_system_path(get_module_path(module)) || get_module_role(basename(module->loader_path)) != ROLE_PROGRAM)
        return false;
    const char *function = find_native_allocator_import(module, false);
    if (function)
        report_untracked_allocator(function, module);
    return false;
}

/*
 * The first operator new in the search order is the one in use. If its allocator was loaded after libc or with a
 * plugin, it is not redirected, because free could not accept the blocks that it has already allocated.
 */
static bool check_first_operator_new(const struct module *module, void *)
{
    void *function = find_definition_address(module, "_Znwm", NULL);
    if (function && is_allocator_module(module) && is_address_in_module(module, function))
        report_untracked_allocator("operator new", module);
    return function != NULL;
}

static bool imports_native_allocator(const struct module *module, void *)
{
    return find_native_allocator_import(module, true) != NULL;
}

void record_allocator_bypass(void)
{
    store_relaxed(&intercepted_process.is_allocator_bypassed, true);
}

void check_lookup_for_bypass(void *handle, const char *name)
{
    if (handle == RTLD_NEXT ? is_malloc_family_symbol(name)
                            : !program_allocator.is_glibc && is_native_allocator_symbol(name))
        record_allocator_bypass();
}

bool is_allocator_fully_intercepted(void)
{
    if (!is_tracking_enabled() || load_relaxed(&intercepted_process.is_allocator_bypassed))
        return false;
    /* An allocator that is not recognised may have any native interface. */
    if (program_allocator.is_glibc || (for_each_dynamic_module(defines_native_allocator, NULL) &&
                                       !for_each_dynamic_module(imports_native_allocator, NULL)))
        return true;
    record_allocator_bypass();
    return false;
}

void update_allocator_coverage(void)
{
    for_each_dynamic_module(check_first_operator_new, NULL);
    if (for_each_dynamic_module(defines_native_allocator, NULL))
        for_each_dynamic_module(check_allocator_imports, NULL);
    store_relaxed(&intercepted_process.is_allocator_covered, is_allocator_fully_intercepted());
}
