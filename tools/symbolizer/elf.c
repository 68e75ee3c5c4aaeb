/* Opens an ELF file with its separate debug information, and looks up its symbols. */
#include <elfutils/libdwelf.h>
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "symbolizer/symbolizer.h"

struct elf_symbol {
    Dwarf_Addr start, end;
    const char *name;
};

/* Without a build id, a matching file name has to suffice. */
static bool has_matching_build_id(Dwfl_Module *handle, int fd)
{
    const unsigned char *expected;
    const void *actual;
    GElf_Addr address;
    int length = dwfl_module_build_id(handle, &expected, &address);
    Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    bool is_match = elf && (length <= 0 || (dwelf_elf_gnu_build_id(elf, &actual) == length &&
                                            memcmp(expected, actual, (size_t)length) == 0));
    elf_end(elf);
    return is_match;
}

/* Searches the directories in which gdb looks for the file that .gnu_debuglink names. */
static int open_debug_link(Dwfl_Module *handle, const char *path, const char *link, char **debug_path)
{
    static const char *const affixes[][2] = {{"", ""}, {"", ".debug/"}, {"/usr/lib/debug", ""}};
    int directory_length = (int)(basename(path) - path);
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        char *candidate;
        if (asprintf(&candidate, "%s%.*s%s%s", affixes[i][0], directory_length, path, affixes[i][1], link) < 0)
            return -1;
        int fd = strcmp(candidate, path) == 0 ? -1 : open(candidate, O_RDONLY | O_CLOEXEC);
        if (fd >= 0 && has_matching_build_id(handle, fd)) {
            *debug_path = candidate;
            return fd;
        }
        if (fd >= 0)
            close(fd);
        free(candidate);
    }
    return -1;
}

/* Replaces libdw's standard search, which ends by loading a debuginfod network client into the solver. */
static int find_debug_file(Dwfl_Module *handle, void **user_data, const char *name, Dwarf_Addr base, const char *path,
                           const char *link, GElf_Word crc, char **debug_path)
{
    /* Decompressing libc's debug information takes longer than everything else, for lines that are never shown. */
    if (is_internal_role(((const struct elf_file *)*user_data)->role))
        return -1;
    int fd = dwfl_build_id_find_debuginfo(handle, user_data, name, base, path, link, crc, debug_path);
    if (fd >= 0)
        fcntl(fd, F_SETFD, FD_CLOEXEC);
    return fd >= 0 || !path || !link ? fd : open_debug_link(handle, path, link, debug_path);
}

static char *decode_percent_escapes(const char *encoded)
{
    char *decoded = malloc(strlen(encoded) + 1), *cursor = decoded;
    for (; decoded && *encoded; encoded++) {
        bool is_escape = encoded[0] == '%' && encoded[1] && encoded[2];
        *cursor++ = is_escape ? (char)strtol((char[]){encoded[1], encoded[2], '\0'}, NULL, 16) : *encoded;
        encoded += is_escape ? 2 : 0;
    }
    if (decoded)
        *cursor = '\0';
    return decoded;
}

bool open_elf_file(struct elf_file *file, const char *file_id)
{
    static const Dwfl_Callbacks callbacks = {.find_debuginfo = find_debug_file};
    char *cursor;
    intmax_t size = strtoimax(file_id, &cursor, 10),
             modification_time = *cursor ? strtoimax(cursor + 1, &cursor, 10) : 0;
    if (!(file->path = decode_percent_escapes(*cursor ? cursor + 1 : "")))
        return false;
    file->role = get_module_role(basename(file->path));

    struct stat status;
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_unchanged =
        fd >= 0 && fstat(fd, &status) == 0 && status.st_size == size && status.st_mtime == modification_time;
    Dwfl *session = is_unchanged ? dwfl_begin(&callbacks) : NULL;
    file->handle = session ? dwfl_report_elf(session, file->path, file->path, fd, 0, true) : NULL;
    if (!file->handle) {
        dwfl_end(session);
        if (fd >= 0)
            close(fd);
        return true;
    }
    dwfl_report_end(session, NULL, NULL);
    void **user_data;
    dwfl_module_info(file->handle, &user_data, NULL, NULL, NULL, NULL, NULL, NULL);
    *user_data = file;
    return true;
}

static int compare_symbols(const void *left, const void *right)
{
    const struct elf_symbol *a = left, *b = right;
    return a->start != b->start ? (a->start > b->start) - (a->start < b->start) : strcmp(a->name, b->name);
}

/* libdw's own lookup would scan the whole table for each address. */
static void read_symbol_table(Dwfl_Module *handle, struct symbol_table *table, int type)
{
    int count = dwfl_module_getsymtab(handle);
    if (count <= 0 || !(table->items = calloc((size_t)count, sizeof *table->items)))
        return;
    for (int i = 0; i < count; i++) {
        GElf_Sym symbol;
        GElf_Addr start;
        const char *name = dwfl_module_getsym_info(handle, i, &symbol, &start, NULL, NULL, NULL);
        if (name && GELF_ST_TYPE(symbol.st_info) == type && symbol.st_size > 0)
            table->items[table->count++] = (struct elf_symbol){start, start + symbol.st_size, name};
    }
    qsort(table->items, table->count, sizeof *table->items, compare_symbols);
}

static int compare_offset_to_symbol(const void *key, const void *item)
{
    const struct elf_symbol *symbol = item;
    uint64_t offset = *(const uint64_t *)key;
    return (offset >= symbol->end) - (offset < symbol->start);
}

const char *find_elf_symbol(struct elf_file *file, int type, uint64_t offset)
{
    struct symbol_table *table = type == STT_FUNC ? &file->functions : &file->variables;
    if (file->handle && !table->items)
        read_symbol_table(file->handle, table, type);
    const struct elf_symbol *symbol =
        table->items ? bsearch(&offset, table->items, table->count, sizeof *symbol, compare_offset_to_symbol) : NULL;
    return symbol ? symbol->name : NULL;
}
