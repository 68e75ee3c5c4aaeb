/* The table of modules, and the detection of unloaded ones. */
#include "stack/stack.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

/* No user-space address has this bit. */
constexpr uintptr_t UNLOADED_BIT = (uintptr_t)1 << 63;

constexpr size_t MAX_MAPS_LINE_LENGTH = PATH_MAX + 128;

struct module_entry {
    struct module module;
    size_t allocation_size;
    uint64_t fingerprint;
    long modification_ns; /* The part of the modification time that `module.file_id` omits. */

    /* Under LOCK_STACKS. */
    uint64_t last_sweep; /* The last sweep that found the module loaded. */
    struct return_point_watch *watches;
    struct module_entry *next, *prev; /* In `loaded_modules`. */
    UT_hash_handle hh;                /* In `unloaded_modules`, by `fingerprint`. */
    char strings[];
};

/* Sorted by address. Modules past the capacity are treated as unloadable. */
static struct module permanent_modules[256];
static size_t permanent_count;

/* Under LOCK_STACKS. */
static struct module_entry *loaded_modules, *unloaded_modules;
static uint64_t sweep_count;

static _Atomic bool has_unloadable_module;
static _Atomic unsigned long long swept_unload_count;

static struct module describe_loaded_module(const struct dl_phdr_info *info)
{
    struct module module = {.loader_path = info->dlpi_name,
                            .bias = info->dlpi_addr,
                            .start = UINTPTR_MAX,
                            .headers = info->dlpi_phdr,
                            .header_count = info->dlpi_phnum,
                            .is_executable = info->dlpi_name[0] == '\0'};
    for (const Elf64_Phdr *header = module.headers; header < module.headers + module.header_count; header++) {
        uintptr_t start = module.bias + header->p_vaddr;
        if (header->p_type == PT_GNU_EH_FRAME)
            module.unwind_header = (const unsigned char *)start;
        if (header->p_type != PT_LOAD)
            continue;
        /* ELF sorts these segments by address, and code and constants come first. */
        if (!(header->p_flags & PF_W) && module.read_only_end == module.end)
            module.read_only_end = start + header->p_memsz;
        module.start = min_size(module.start, start);
        module.end = start + header->p_memsz;
    }
    return module;
}

struct module_visitor {
    bool (*visit)(const struct module *module, void *context);
    void *context;
};

static int visit_loaded_module(struct dl_phdr_info *info, size_t, void *context)
{
    const struct module_visitor *visitor = context;
    struct module module = describe_loaded_module(info);
    return visitor->visit(&module, visitor->context);
}

/* Takes none of Stowage's locks, because another thread may call Stowage from a dl_iterate_phdr() callback. */
static int iterate_program_headers(int (*callback)(struct dl_phdr_info *, size_t, void *), void *context)
{
    block_forks();
    int result = dl_iterate_phdr(callback, context);
    unblock_forks();
    return result;
}

bool for_each_module(bool (*visit)(const struct module *module, void *context), void *context)
{
    return iterate_program_headers(visit_loaded_module, &(struct module_visitor){visit, context}) != 0;
}

const Elf64_Phdr *find_module_segment(const struct module *module, uint32_t type, uintptr_t address)
{
    for (const Elf64_Phdr *header = module->headers; header < module->headers + module->header_count; header++)
        if (header->p_type == type && address - module->bias - header->p_vaddr < header->p_memsz)
            return header;
    return NULL;
}

/*
 * The loader lists the executable first, and itself after the libraries that the executable needs. dlopen() appends,
 * so every module before the loader is permanent.
 */
static bool add_permanent_module(const struct module *module, void *)
{
    uintptr_t loader_base = getauxval(AT_BASE);
    if (permanent_count == 0 ? !module->is_executable : module->bias == loader_base)
        return true;
    size_t index = permanent_count++;
    for (; index > 0 && permanent_modules[index - 1].start > module->start; index--)
        permanent_modules[index] = permanent_modules[index - 1];
    permanent_modules[index] = *module;
    return loader_base == 0 || permanent_count == COUNT_OF(permanent_modules);
}

static void add_permanent_modules(void)
{
    for_each_module(add_permanent_module, NULL);
}

void list_permanent_modules(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_permanent_modules);
}

static int compare_address_to_module(const void *key, const void *item)
{
    const struct module *module = item;
    return ((uintptr_t)key >= module->end) - ((uintptr_t)key < module->start);
}

static const struct module *find_permanent_module(const void *address)
{
    list_permanent_modules();
    return address ? bsearch(address, permanent_modules, permanent_count, sizeof *permanent_modules,
                             compare_address_to_module)
                   : NULL;
}

bool is_constant_address(const void *address)
{
    const struct module *module = find_permanent_module(address);
    return module && (uintptr_t)address < module->read_only_end;
}

/* Hashes the path, the load address, the program headers and the notes, which hold the build id. */
static uint64_t compute_fingerprint(const struct module *module)
{
    uint64_t hash = mix_hash(hash_bytes(module->loader_path, strlen(module->loader_path)), module->bias);
    hash = mix_hash(hash, hash_bytes(module->headers, module->header_count * sizeof *module->headers));
    for (const Elf64_Phdr *header = module->headers; header < module->headers + module->header_count; header++)
        if (header->p_type == PT_NOTE && header->p_vaddr != 0)
            hash = mix_hash(hash, hash_bytes((const void *)(module->bias + header->p_vaddr), header->p_memsz));
    return hash;
}

struct module_search {
    uintptr_t address;
    struct module result;
    uint64_t fingerprint;
};

static bool match_module(const struct module *module, void *context)
{
    struct module_search *search = context;
    if (compare_address_to_module((const void *)search->address, module) != 0)
        return false;
    search->result = *module;
    search->fingerprint = compute_fingerprint(module);
    return true;
}

/* Returns the path of the file mapped at `address`, inside `buffer`, or NULL. */
static const char *read_mapped_path(uintptr_t address, char buffer[MAX_MAPS_LINE_LENGTH])
{
    int fd = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    const char *path = NULL;
    size_t length = 0;
    for (ssize_t count; fd >= 0 && !path && (count = read(fd, buffer + length, MAX_MAPS_LINE_LENGTH - length)) > 0;) {
        char *line = buffer, *line_end, *separator;
        length += (size_t)count;
        for (; !path && (line_end = memchr(line, '\n', length)); line = line_end + 1) {
            length -= (size_t)(line_end + 1 - line);
            *line_end = '\0';
            if (strtoull(line, &separator, 16) <= address && address < strtoull(separator + 1, NULL, 16))
                path = strchr(line, '/');
        }
        if (!path)
            memmove(buffer, line, length);
    }
    if (fd >= 0)
        close(fd);
    return path;
}

static struct module_entry *create_entry_for_path(const struct module_search *search, const char *path)
{
    size_t size = sizeof(struct module_entry) + 4 * strlen(path) + 2 * sizeof "-9223372036854775808:";
    struct module_entry *entry = allocate_metadata(size);
    if (!entry)
        return NULL;
    struct stat status = {};
    (void)stat(path, &status);
    *entry = (struct module_entry){.module = search->result,
                                   .allocation_size = size,
                                   .fingerprint = search->fingerprint,
                                   .modification_ns = status.st_mtim.tv_nsec};
    struct module *module = &entry->module;
    char *cursor = stpcpy(entry->strings, path) + 1;
    module->path = entry->strings;
    module->name = basename(module->path);
    module->role = get_module_role(module->name);
    module->file_id = cursor;
    cursor += sprintf(cursor, "%jd:%jd:", (intmax_t)status.st_size, (intmax_t)status.st_mtime);
    for (const unsigned char *byte = (const unsigned char *)path; *byte; byte++)
        cursor += sprintf(cursor, *byte == '%' || *byte > '~' ? "%%%02x" : "%c", *byte);
    return entry;
}

/* The loader's path may be relative to a directory that the program has since left, so the kernel is asked. */
static struct module_entry *create_entry(const struct module_search *search)
{
    const char *loader_path = search->result.loader_path;
    if (loader_path[0] == '/')
        return create_entry_for_path(search, loader_path);
    char *buffer = allocate_metadata(MAX_MAPS_LINE_LENGTH);
    if (!buffer)
        return NULL;
    const char *path = read_mapped_path(search->result.start, buffer);
    if (!path)
        path = search->result.is_executable ? program_invocation_name : loader_path;
    struct module_entry *entry = create_entry_for_path(search, path);
    free_metadata(buffer, MAX_MAPS_LINE_LENGTH);
    return entry;
}

static bool is_same_file(const struct module_entry *a, const struct module_entry *b)
{
    return strcmp(a->module.file_id, b->module.file_id) == 0 && a->modification_ns == b->modification_ns;
}

static void set_unloaded_bit(const struct module_entry *entry, uintptr_t bit)
{
    ASSERT_LOCKED(LOCK_STACKS);
    for (const struct return_point_watch *watch = entry->watches; watch; watch = watch->next) {
        for (struct return_point *point = watch->points; point < watch->points + watch->count; point++) {
            uintptr_t pc = load_relaxed(&point->pc) & ~UNLOADED_BIT;
            if (compare_address_to_module((const void *)(pc - 1), &entry->module) == 0)
                store_relaxed(&point->pc, pc | bit);
        }
    }
}

static struct module_entry *find_loaded_entry(uintptr_t address)
{
    ASSERT_LOCKED(LOCK_STACKS);
    struct module_entry *entry = loaded_modules;
    while (entry && compare_address_to_module((const void *)address, &entry->module) != 0)
        entry = entry->next;
    return entry;
}

static void insert_loaded_entry(struct module_entry *entry)
{
    entry->last_sweep = sweep_count;
    DL_APPEND(loaded_modules, entry);
    set_unloaded_bit(entry, 0);
    if (!entry->module.is_permanent)
        store_relaxed(&has_unloadable_module, true);
}

/* Returns the entry from an earlier load of the same file, or else `created`. An entry for another file is abandoned.
 */
static struct module_entry *reuse_unloaded_entry(struct module_entry *created)
{
    ASSERT_LOCKED(LOCK_STACKS);
    struct module_entry *unloaded;
    HASH_FIND(hh, unloaded_modules, &created->fingerprint, sizeof created->fingerprint, unloaded);
    if (!unloaded)
        return created;
    HASH_DELETE(hh, unloaded_modules, unloaded);
    if (unloaded->module.headers != created->module.headers || !is_same_file(unloaded, created))
        return created;
    unloaded->module.loader_path = created->module.loader_path;
    return unloaded;
}

/* Opens files, and an allocation must not become a cancellation point. */
COLD static struct module_entry *add_module(uintptr_t address)
{
    PRESERVE_ERRNO();
    DISABLE_CANCELLATION();
    struct module_search search = {.address = address};
    const struct module *permanent = find_permanent_module((const void *)address);
    if (permanent ? !match_module(permanent, &search) : !for_each_module(match_module, &search))
        return NULL;
    search.result.is_permanent = permanent || search.result.is_executable;
    struct module_entry *created = create_entry(&search);
    acquire_lock(LOCK_STACKS);
    struct module_entry *entry = find_loaded_entry(address);
    if (!entry && created)
        insert_loaded_entry(entry = reuse_unloaded_entry(created));
    release_lock(LOCK_STACKS);
    if (created && created != entry)
        free_metadata(created, created->allocation_size);
    return entry;
}

struct module *find_module(uintptr_t address)
{
    acquire_lock(LOCK_STACKS);
    struct module_entry *entry = find_loaded_entry(address);
    release_lock(LOCK_STACKS);
    if (!entry)
        entry = add_module(address);
    return entry ? &entry->module : NULL;
}

void watch_return_points(struct module *module, struct return_point_watch *watch)
{
    acquire_lock(LOCK_STACKS);
    LL_PREPEND(((struct module_entry *)module)->watches, watch);
    release_lock(LOCK_STACKS);
}

static int copy_first_info(struct dl_phdr_info *info, size_t, void *copy)
{
    *(struct dl_phdr_info *)copy = *info;
    return 1;
}

unsigned long long get_module_load_count(void)
{
    struct dl_phdr_info info;
    iterate_program_headers(copy_first_info, &info);
    return info.dlpi_adds;
}

static bool mark_module_loaded(const struct module *module, void *)
{
    acquire_lock(LOCK_STACKS);
    struct module_entry *entry = find_loaded_entry(module->start);
    if (entry && !entry->module.is_permanent && entry->module.headers == module->headers &&
        entry->fingerprint == compute_fingerprint(module))
        entry->last_sweep = sweep_count;
    release_lock(LOCK_STACKS);
    return false;
}

static void sweep_unloaded_modules(void)
{
    acquire_lock(LOCK_STACKS);
    uint64_t sweep = ++sweep_count;
    release_lock(LOCK_STACKS);
    for_each_module(mark_module_loaded, NULL);
    acquire_lock(LOCK_STACKS);
    struct module_entry *entry, *next;
    DL_FOREACH_SAFE (loaded_modules, entry, next) {
        if (entry->module.is_permanent || entry->last_sweep >= sweep)
            continue;
        set_unloaded_bit(entry, UNLOADED_BIT);
        DL_DELETE(loaded_modules, entry);
        HASH_ADD(hh, unloaded_modules, fingerprint, sizeof entry->fingerprint, entry);
    }
    release_lock(LOCK_STACKS);
}

void update_unloaded_modules(void)
{
    struct dl_phdr_info info;
    if (!load_relaxed(&has_unloadable_module))
        return;
    iterate_program_headers(copy_first_info, &info);
    if (info.dlpi_subs != load_acquire(&swept_unload_count)) {
        sweep_unloaded_modules();
        store_release(&swept_unload_count, info.dlpi_subs);
    }
}

void format_code_address(const struct module *module, uintptr_t return_address, char text[CODE_ADDRESS_CAPACITY])
{
    (void)snprintf(text, CODE_ADDRESS_CAPACITY, "%.*s+0x%" PRIxPTR, NAME_MAX, module->name,
                   return_address - 1 - module->bias);
}

bool init_code_address(struct code_address *address, const struct module *module, uintptr_t return_address)
{
    char text[CODE_ADDRESS_CAPACITY];
    format_code_address(module, return_address, text);
    address->text = copy_to_metadata_string(text, strlen(text));
    address->file_id = module->file_id;
    address->offset = return_address - 1 - module->bias;
    return address->text != NULL;
}
