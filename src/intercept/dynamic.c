/* Reads and patches the dynamic sections of loaded modules: their dependencies, definitions and imports. */
#include "intercept/intercept.h"

/* Set in a DT_VERSYM entry if the symbol is not the default version. */
constexpr Elf64_Half VERSION_IS_HIDDEN = 0x8000;

/* Requires a writable dynamic section, in which glibc has already relocated the addresses. */
static void read_dynamic_entries(struct module *module)
{
    uintptr_t values[DT_NUM] = {};
    for (const Elf64_Dyn *entry = module->dynamic.entries; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag >= 0 && entry->d_tag < DT_NUM)
            values[entry->d_tag] = entry->d_un.d_val;
        if (entry->d_tag == DT_GNU_HASH)
            module->dynamic.gnu_hash = (const uint32_t *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_VERSYM)
            module->dynamic.versions = (const Elf64_Half *)entry->d_un.d_ptr;
    }
    module->dynamic.string_table = (const char *)values[DT_STRTAB];
    module->dynamic.symbols = (const Elf64_Sym *)values[DT_SYMTAB];
    module->dynamic.hash = (const uint32_t *)values[DT_HASH];
    module->dynamic.relocations[0] = (const Elf64_Rela *)values[DT_JMPREL];
    module->dynamic.relocation_counts[0] = values[DT_PLTRELSZ] / sizeof(Elf64_Rela);
    module->dynamic.relocations[1] = (const Elf64_Rela *)values[DT_RELA];
    module->dynamic.relocation_counts[1] = values[DT_RELASZ] / sizeof(Elf64_Rela);
}

struct module_visitor {
    bool (*visit)(const struct module *module, void *context);
    void *context;
};

static bool visit_dynamic_module(const struct module *loaded, void *context)
{
    const struct module_visitor *visitor = context;
    struct module module = *loaded;
    for (size_t i = 0; i < module.header_count; i++)
        if (module.headers[i].p_type == PT_DYNAMIC && (module.headers[i].p_flags & PF_W))
            module.dynamic.entries = (const Elf64_Dyn *)(module.bias + module.headers[i].p_vaddr);
    if (!module.dynamic.entries)
        return false;
    read_dynamic_entries(&module);
    return module.dynamic.string_table && module.dynamic.symbols && visitor->visit(&module, visitor->context);
}

bool for_each_dynamic_module(bool (*visit)(const struct module *module, void *context), void *context)
{
    return for_each_module(visit_dynamic_module, &(struct module_visitor){visit, context});
}

static bool is_matching_definition(const struct module *module, size_t index, const char *name,
                                   const Elf64_Sym *previous)
{
    const Elf64_Sym *symbol = &module->dynamic.symbols[index];
    return (!previous || symbol > previous) && symbol->st_shndx != SHN_UNDEF &&
           strcmp(module->dynamic.string_table + symbol->st_name, name) == 0;
}

/* A DT_GNU_HASH table has four counts, a Bloom filter of 64-bit words, the buckets, and a hash for each symbol. */
static const Elf64_Sym *find_by_gnu_hash(const struct module *module, const char *name, const Elf64_Sym *previous)
{
    const uint32_t *table = module->dynamic.gnu_hash, *buckets = table + 4 + 2 * (size_t)table[2];
    uint32_t bucket_count = table[0], first_symbol = table[1], hash = 5381;
    for (const char *cursor = name; *cursor; cursor++)
        hash = hash * 33 + (unsigned char)*cursor;
    for (size_t i = bucket_count ? buckets[hash % bucket_count] : 0; i >= first_symbol && i > 0; i++) {
        if (is_matching_definition(module, i, name, previous))
            return &module->dynamic.symbols[i];
        if (buckets[bucket_count + i - first_symbol] & 1)
            break;
    }
    return NULL;
}

const Elf64_Sym *find_next_symbol_version(const struct module *module, const char *name, const Elf64_Sym *previous)
{
    if (module->dynamic.gnu_hash)
        return find_by_gnu_hash(module, name, previous);
    /* The second word of a DT_HASH table is the number of symbols. */
    for (size_t i = 0; module->dynamic.hash && i < module->dynamic.hash[1]; i++)
        if (is_matching_definition(module, i, name, previous))
            return &module->dynamic.symbols[i];
    return NULL;
}

const Elf64_Sym *find_dynamic_symbol(const struct module *module, const char *name)
{
    const Elf64_Half *versions = module->dynamic.versions;
    const Elf64_Sym *symbol = NULL;
    do
        symbol = find_next_symbol_version(module, name, symbol);
    while (symbol && versions && (versions[symbol - module->dynamic.symbols] & VERSION_IS_HIDDEN));
    return symbol;
}

const char *get_next_needed_library(const struct module *module, size_t *index)
{
    while (module->dynamic.entries[*index].d_tag != DT_NULL) {
        const Elf64_Dyn *entry = &module->dynamic.entries[(*index)++];
        if (entry->d_tag == DT_NEEDED)
            return basename(module->dynamic.string_table + entry->d_un.d_val);
    }
    return NULL;
}

/* After relocating a module, the loader makes each page that lies entirely within PT_GNU_RELRO read-only. */
static int get_page_protection(const struct module *module, uintptr_t address)
{
    const Elf64_Phdr *load = find_module_segment(module, PT_LOAD, address);
    uintptr_t page_end = address | ((uintptr_t)getpagesize() - 1);
    if (!load || find_module_segment(module, PT_GNU_RELRO, page_end))
        return PROT_READ;
    return PROT_READ | (load->p_flags & PF_W ? PROT_WRITE : 0) | (load->p_flags & PF_X ? PROT_EXEC : 0);
}

void find_import_slots(const struct module *module, bool (*is_selected)(const char *name), struct array *slots)
{
    for (size_t table = 0; table < 2; table++) {
        for (size_t i = 0; i < module->dynamic.relocation_counts[table]; i++) {
            const Elf64_Rela *relocation = &module->dynamic.relocations[table][i];
            uint64_t type = ELF64_R_TYPE(relocation->r_info);
            const Elf64_Sym *symbol = &module->dynamic.symbols[ELF64_R_SYM(relocation->r_info)];
            uintptr_t word = module->bias + relocation->r_offset;
            struct import_slot *slot;
            if ((type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64) ||
                ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT || word % sizeof word != 0 ||
                !is_selected(module->dynamic.string_table + symbol->st_name) || !(slot = append_array_item(slots)))
                continue;
            *slot = (struct import_slot){.word = (_Atomic uintptr_t *)word,
                                         .name = module->dynamic.string_table + symbol->st_name,
                                         .is_call_slot = type != R_X86_64_64,
                                         .is_weak = ELF64_ST_BIND(symbol->st_info) == STB_WEAK,
                                         .protection = get_page_protection(module, word)};
        }
    }
}

/* dladdr waits for any dlopen in progress, so `visit` never receives a slot that the loader is still relocating. */
void consume_import_slots(struct array *slots, void (*visit)(const struct import_slot *slot))
{
    for (size_t i = 0; i < slots->count; i++) {
        const struct import_slot *slot = get_array_item(slots, i);
        if (get_module_base((void *)slot->word))
            visit(slot);
    }
    destroy_array(slots);
}

bool write_import_slot(const struct import_slot *slot, uintptr_t value)
{
    size_t page_size = (size_t)getpagesize();
    void *page = (void *)stow_align_down((uintptr_t)slot->word, page_size);
    bool is_read_only = !(slot->protection & PROT_WRITE);
    if (is_read_only && mprotect(page, page_size, slot->protection | PROT_WRITE) != 0)
        return false;
    store_release(slot->word, value);
    if (is_read_only)
        mprotect(page, page_size, slot->protection);
    return true;
}

bool redefine_dynamic_symbol(const struct module *module, const Elf64_Sym *symbol, uintptr_t address)
{
    uintptr_t word = (uintptr_t)&symbol->st_value;
    struct import_slot slot = {.word = (_Atomic uintptr_t *)word, .protection = get_page_protection(module, word)};
    return write_import_slot(&slot, address - module->bias);
}
