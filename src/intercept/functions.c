/* Classifies the functions of a module by their ELF symbols, and decodes the targets of its calls. */
#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "intercept/intercept.h"
#include "scan/scan.h"

/* Copies the substring that every symbol matching the wrapper `pattern` must contain, however it is mangled. */
static void extract_wrapper_keyword(const char *pattern, char *keyword, size_t capacity)
{
    const char *end = pattern + strcspn(pattern, "<("), *start = end;
    while (start > pattern && start[-1] != ':')
        start--;
    if (strcspn(pattern, "*?[") < (size_t)(end - pattern)) {
        /* For a glob, that is the longest identifier before any bracket expression. */
        const char *limit = pattern + strcspn(pattern, "[<(");
        start = end = pattern;
        for (const char *identifier = pattern, *cursor = pattern; cursor < limit; cursor++) {
            identifier = isalnum((unsigned char)*cursor) || *cursor == '_' ? identifier : cursor + 1;
            if (cursor + 1 - identifier > end - start) {
                start = identifier;
                end = cursor + 1;
            }
        }
    }
    (void)snprintf(keyword, capacity, "%.*s", (int)(end - start), start);
}

/* Only a hint that keeps one more frame in the site. resolve_site() decides which frames are wrappers. */
static bool may_be_wrapper(const char *symbol)
{
    const struct wrappers *wrappers = get_wrappers();
    for (size_t i = 0; i < wrappers->count; i++) {
        char keyword[64];
        extract_wrapper_keyword(wrappers->items[i].pattern, keyword, sizeof keyword);
        if (strcasestr(symbol, keyword))
            return true;
    }
    return false;
}

bool is_wrapper_address(const struct module *module, uintptr_t return_address)
{
    if (get_wrappers()->count == 0)
        return false;
    char text[CODE_ADDRESS_CAPACITY];
    format_code_address(module, return_address, text);
    return is_wrapper_frame(get_wrappers(), &(struct source_frame){}, text);
}

static bool is_function_before(const void *left, const void *right)
{
    const struct function_range *a = left, *b = right;
    return a->start < b->start;
}

static bool is_inside_file(size_t file_size, uint64_t offset, uint64_t length)
{
    return offset <= file_size && length <= file_size - offset;
}

/* Returns .symtab or else .dynsym, and sets `*names` to its string table. Returns NULL if there is no valid one. */
static const Elf64_Shdr *find_symbol_section(const char *file, size_t file_size, const Elf64_Shdr **names)
{
    const Elf64_Ehdr *header = (const void *)file;
    if (file_size < sizeof *header || !is_inside_file(file_size, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr)))
        return NULL;
    const Elf64_Shdr *sections = (const void *)(file + header->e_shoff), *table = NULL;
    for (size_t i = 0; i < header->e_shnum; i++)
        if (sections[i].sh_type == SHT_SYMTAB || (sections[i].sh_type == SHT_DYNSYM && !table))
            table = &sections[i];
    if (!table || table->sh_link >= header->e_shnum)
        return NULL;
    const Elf64_Shdr *strings = *names = &sections[table->sh_link];
    bool is_valid = is_inside_file(file_size, table->sh_offset, table->sh_size) &&
                    is_inside_file(file_size, strings->sh_offset, strings->sh_size) && strings->sh_size > 0 &&
                    file[strings->sh_offset + strings->sh_size - 1] == '\0';
    return is_valid ? table : NULL;
}

static void classify_functions(const struct module *module, struct module_roles *roles, const char *file,
                               size_t file_size)
{
    const Elf64_Shdr *names, *table = find_symbol_section(file, file_size, &names);
    if (!table)
        return;
    roles->may_hide_wrappers &= table->sh_type != SHT_SYMTAB;
    const Elf64_Sym *symbols = (const void *)(file + table->sh_offset);
    size_t symbol_count = table->sh_size / sizeof *symbols;
    for (const Elf64_Sym *symbol = symbols; symbol < symbols + symbol_count; symbol++) {
        if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_shndx == SHN_UNDEF ||
            symbol->st_name >= names->sh_size)
            continue;
        const char *name = file + names->sh_offset + symbol->st_name, *library = NULL;
        enum code_role role = get_function_role(name, roles->role, &library);
        if (role == ROLE_PROGRAM && may_be_wrapper(name))
            role = ROLE_WRAPPER;
        uintptr_t start = module->bias + symbol->st_value;
        struct function_range *function = role != roles->role ? append_array_item(&roles->functions) : NULL;
        if (function)
            *function = (struct function_range){start, start + symbol->st_size, role, library ? library : module->name};
    }
    /* qsort() can call malloc(). */
    sort_array(&roles->functions, is_function_before);
}

static void classify_module(const struct module *module, struct module_roles *roles)
{
    /* If the executable came with the system too, its libraries are as much the program as it is. */
    bool is_system_library = is_system_path(module->path) && !is_system_path(intercepted_process.executable);
    roles->role = module->role == ROLE_PROGRAM && is_system_library ? ROLE_LIBRARY : module->role;
    bool is_program_library = roles->role == ROLE_PROGRAM && strcmp(module->path, intercepted_process.executable) != 0;
    roles->is_runtime_support = is_program_library && is_runtime_dependency(module->path);
    roles->is_packaged = is_program_library && is_system_path(module->path);
    roles->may_hide_wrappers = get_wrappers()->count > 0;
    roles->functions = ARRAY_OF(struct function_range);

    struct stat status;
    int fd = open(module->path, O_RDONLY | O_CLOEXEC);
    void *file = fd >= 0 && fstat(fd, &status) == 0 ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)
                                                    : MAP_FAILED;
    if (fd >= 0)
        close(fd);
    if (file != MAP_FAILED) {
        classify_functions(module, roles, file, (size_t)status.st_size);
        munmap(file, (size_t)status.st_size);
    }
}

/* Threads that race may classify a module twice, with the same result. */
struct module *find_classified_module(uintptr_t address)
{
    struct module *module = find_module(address);
    if (!module || load_acquire(&module->roles))
        return module;
    struct module_roles *roles = allocate_metadata(sizeof *roles);
    if (!roles)
        return NULL;
    classify_module(module, roles);
    store_release(&module->roles, roles);
    return module;
}

static int compare_address_to_function(const void *key, const void *item)
{
    const struct function_range *function = item;
    uintptr_t address = *(const uintptr_t *)key;
    return (address >= function->end) - (address < function->start);
}

struct function_range find_function_role(const struct module *module, uintptr_t address)
{
    const struct module_roles *roles = load_acquire(&module->roles);
    const struct function_range *function = NULL;
    if (roles->functions.count > 0)
        function = bsearch(&address, roles->functions.items, roles->functions.count, sizeof *function,
                           compare_address_to_function);
    return function ? *function : (struct function_range){.role = roles->role, .library = module->name};
}

static bool is_readable(const struct module *module, uintptr_t address, size_t size)
{
    const Elf64_Phdr *segment = find_module_segment(module, PT_LOAD, address);
    return segment && (segment->p_flags & PF_R) && find_module_segment(module, PT_LOAD, address + size - 1) == segment;
}

/* Returns the target of the instruction at `address` if it is `opcode` with a 32-bit relative operand, or else 0. */
static uintptr_t decode_relative_target(const struct module *module, uintptr_t address, const char *opcode)
{
    int32_t displacement;
    size_t length = strlen(opcode);
    if (!is_readable(module, address, length + sizeof displacement) ||
        memcmp((const void *)address, opcode, length) != 0)
        return 0;
    memcpy(&displacement, (const void *)(address + length), sizeof displacement);
    return address + length + sizeof displacement + (uintptr_t)displacement;
}

uintptr_t find_imported_callee(const struct module *module, uintptr_t return_address)
{
    /* The jump of a PLT entry through its GOT slot: plain, after endbr64, and after endbr64 and bnd. */
    static const char *const jumps[] = {"\xff\x25", "\xf3\x0f\x1e\xfa\xff\x25", "\xf3\x0f\x1e\xfa\xf2\xff\x25"};
    uintptr_t slot = decode_relative_target(module, return_address - 6, "\xff\x15");
    uintptr_t plt_entry = decode_relative_target(module, return_address - 5, "\xe8");
    for (size_t i = 0; plt_entry && !slot && i < COUNT_OF(jumps); i++)
        slot = decode_relative_target(module, plt_entry, jumps[i]);
    return slot % sizeof slot == 0 && is_readable(module, slot, sizeof slot) ? *(const uintptr_t *)slot : 0;
}
