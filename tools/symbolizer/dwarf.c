/* Finds the functions and lines at an offset from DWARF, including inlined functions. */
#include <demangle.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <stdio.h>
#include <stdlib.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "symbolizer/symbolizer.h"

/* With deeper inlining, the outermost function replaces the last source frame. */
constexpr size_t MAX_INLINE_DEPTH = 64;

/* Debug entries by address range. libdw's own index needs .debug_aranges, which clang omits. */
struct range_index {
    struct die_range {
        Dwarf_Addr start, end;
        Dwarf_Die die;
        struct range_index *functions; /* For a compilation unit. Filled on first use. */
    } *ranges;
    size_t count, capacity;
    bool is_loaded;
};

struct cached_frames {
    UT_hash_handle hh;
    uint64_t offset;
    const struct source_frames *frames;
};

struct debug_file {
    UT_hash_handle hh;
    struct elf_file elf;
    Dwarf_Addr bias;
    struct range_index units;
    struct cached_frames *cache;
    char file_id[];
};

/* Collects the source frames at `address`, from the innermost outwards. */
struct frame_collector {
    const struct debug_file *file;
    Dwarf_Die *unit; /* The unit with the line table. With split DWARF, that is the skeleton. */
    Dwarf_Addr address;
    const char *path; /* With `line`, the position inside the next function to be added. */
    int line;
    size_t count;
    struct source_frame frames[MAX_INLINE_DEPTH];
};

static const char *module_missing_dwo;

static int add_die_ranges(Dwarf_Die *die, void *context)
{
    struct range_index *index = context;
    Dwarf_Addr base, start, end;
    for (ptrdiff_t offset = 0; (offset = dwarf_ranges(die, offset, &base, &start, &end)) > 0;) {
        if (index->count == index->capacity) {
            size_t capacity = 2 * index->capacity + 16;
            struct die_range *ranges = reallocarray(index->ranges, capacity, sizeof *ranges);
            if (!ranges)
                return DWARF_CB_ABORT;
            index->ranges = ranges;
            index->capacity = capacity;
        }
        /* Linkers relocate discarded code to address 0. */
        if (start > 0)
            index->ranges[index->count++] = (struct die_range){start, end, *die, NULL};
    }
    return DWARF_CB_OK;
}

static struct die_range *find_die_range(const struct range_index *index, Dwarf_Addr address)
{
    for (size_t i = 0; i < index->count; i++)
        if (address - index->ranges[i].start < index->ranges[i].end - index->ranges[i].start)
            return &index->ranges[i];
    return NULL;
}

static void load_units(struct debug_file *file)
{
    file->units.is_loaded = true;
    for (Dwarf_Die *unit = NULL; (unit = dwfl_module_nextcu(file->elf.handle, unit, &file->bias));) {
        size_t first_index = file->units.count;
        struct range_index *functions = calloc(1, sizeof *functions);
        if (functions)
            add_die_ranges(unit, &file->units);
        for (size_t i = first_index; i < file->units.count; i++)
            file->units.ranges[i].functions = functions;
        if (first_index == file->units.count)
            free(functions);
    }
}

static struct debug_file *get_debug_file(const char *file_id)
{
    static struct debug_file *files;
    struct debug_file *file;
    size_t length = strlen(file_id);
    HASH_FIND(hh, files, file_id, (unsigned)length, file);
    if (file || !(file = calloc(1, sizeof *file + length + 1)))
        return file;
    if (!open_elf_file(&file->elf, memcpy(file->file_id, file_id, length + 1))) {
        free(file);
        return NULL;
    }
    HASH_ADD_KEYPTR(hh, files, file->file_id, (unsigned)length, file);
    return file;
}

/* Returns a name without parameters, and without the suffix of a clone or an OpenMP region. Either may be NULL. */
static const char *get_display_name(const char *symbol, const char *source_name)
{
    char *mangled = symbol ? strndup(symbol, strcspn(symbol, ".@")) : NULL;
    char *demangled = mangled ? cplus_demangle_v3(mangled, DMGL_ANSI) : NULL;
    free(mangled);
    const char *name = source_name ? source_name : symbol;
    if (demangled || !name)
        return demangled;
    size_t length = strchr(name, '<') ? 0 : strcspn(name, ".@");
    return length > 0 && name[length] ? strndup(name, length) : name;
}

static const char *get_string_attribute(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

static Dwarf_Word get_number_attribute(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    Dwarf_Word number;
    return dwarf_formudata(dwarf_attr(die, name, &attribute), &number) == 0 ? number : 0;
}

static const char *strip_compilation_directory(Dwarf_Die *unit, const char *path)
{
    const char *directory = get_string_attribute(unit, DW_AT_comp_dir);
    size_t length = directory ? strlen(directory) : 0;
    bool is_inside = length > 0 && strncmp(path, directory, length) == 0 && path[length] == '/';
    return is_inside ? path + length + 1 : path;
}

/* Matches ".../stowage/NAME.h", installed or not. */
static bool is_stowage_header(const char *path)
{
    const char *directory = strstr(path, "stowage/");
    while (directory && strchr(directory + strlen("stowage/"), '/'))
        directory = strstr(directory + 1, "stowage/");
    return directory && (directory == path || directory[-1] == '/') && strstr(directory, ".h");
}

static void add_source_frame(struct frame_collector *collector, const char *symbol, const char *source_name)
{
    const char *library, *path = collector->path ? strip_compilation_directory(collector->unit, collector->path) : NULL;
    char *location = NULL;
    if (path && collector->line > 0 && asprintf(&location, "%s:%d", path, collector->line) < 0)
        location = NULL;
    bool is_internal = is_internal_role(collector->file->elf.role) ||
                       (symbol && get_function_role(symbol, ROLE_PROGRAM, &library) != ROLE_PROGRAM) ||
                       (path && (is_system_header(path) || is_stowage_header(path)));
    collector->count -= collector->count == MAX_INLINE_DEPTH;
    collector->frames[collector->count++] =
        (struct source_frame){get_display_name(symbol, source_name), symbol, location, is_internal};
}

/* Adds the inlined functions inside `scope` that contain the address, and then `scope` if it is one itself. */
static void add_inlined_frames(struct frame_collector *collector, Dwarf_Die *scope)
{
    Dwarf_Die child;
    for (int result = dwarf_child(scope, &child); result == 0; result = dwarf_siblingof(&child, &child)) {
        if (dwarf_tag(&child) != DW_TAG_subprogram && dwarf_haspc(&child, collector->address) == 1) {
            add_inlined_frames(collector, &child);
            break;
        }
    }
    if (dwarf_tag(scope) != DW_TAG_inlined_subroutine)
        return;
    add_source_frame(collector, get_string_attribute(scope, DW_AT_linkage_name),
                     get_string_attribute(scope, DW_AT_name));
    Dwarf_Files *files;
    collector->line = (int)get_number_attribute(scope, DW_AT_call_line);
    collector->path = dwarf_getsrcfiles(collector->unit, &files, NULL) == 0
                          ? dwarf_filesrc(files, get_number_attribute(scope, DW_AT_call_file), NULL, NULL)
                          : NULL;
}

/* With split DWARF the functions are in a .dwo file, which libdw opens if it can find it. */
static void load_functions(const struct debug_file *file, struct die_range *unit)
{
    uint8_t unit_type;
    Dwarf_Die split_unit, *function_unit = &unit->die;
    if (dwarf_cu_info(unit->die.cu, NULL, &unit_type, NULL, &split_unit, NULL, NULL, NULL) == 0 &&
        unit_type == DW_UT_skeleton) {
        if (split_unit.addr)
            function_unit = &split_unit;
        else if (!module_missing_dwo)
            module_missing_dwo = basename(file->elf.path);
    }
    unit->functions->is_loaded = true;
    dwarf_getfuncs(function_unit, add_die_ranges, unit->functions, 0);
}

/* Adds the inlined functions. Returns the name of the outermost function, whose line is left in `collector`. */
static const char *collect_unit_frames(struct frame_collector *collector, struct die_range *unit)
{
    collector->unit = &unit->die;
    Dwarf_Line *line = dwarf_getsrc_die(&unit->die, collector->address);
    if (line && dwarf_lineno(line, &collector->line) == 0)
        collector->path = dwarf_linesrc(line, NULL, NULL);
    if (!unit->functions->is_loaded)
        load_functions(collector->file, unit);
    struct die_range *function = find_die_range(unit->functions, collector->address);
    if (!function)
        return NULL;
    add_inlined_frames(collector, &function->die);
    return get_string_attribute(&function->die, DW_AT_name);
}

static const char *get_missing_lines_advice(const struct elf_file *elf)
{
    if (!elf->handle)
        return "changed or removed during the run";
    return is_system_path(elf->path) ? "install the debug symbols" : "compile with -g";
}

static const struct source_frames *collect_source_frames(struct debug_file *file, uint64_t offset)
{
    if (file->elf.handle && !file->units.is_loaded)
        load_units(file);
    struct frame_collector collector = {.file = file, .address = offset - file->bias};
    struct die_range *unit = find_die_range(&file->units, collector.address);
    const char *source_name = unit ? collect_unit_frames(&collector, unit) : NULL;
    add_source_frame(&collector, find_elf_symbol(&file->elf, STT_FUNC, offset), source_name);
    struct source_frames *frames = malloc(sizeof *frames + collector.count * sizeof *collector.frames);
    if (!frames)
        return NULL;
    frames->advice = unit ? NULL : get_missing_lines_advice(&file->elf);
    frames->count = collector.count;
    memcpy(frames->items, collector.frames, collector.count * sizeof *collector.frames);
    return frames;
}

const struct source_frames *find_source_frames(const char *file_id, uint64_t offset)
{
    struct debug_file *file = get_debug_file(file_id);
    struct cached_frames *cached = NULL;
    if (file)
        HASH_FIND(hh, file->cache, &offset, sizeof offset, cached);
    if (file && !cached && (cached = calloc(1, sizeof *cached))) {
        cached->offset = offset;
        cached->frames = collect_source_frames(file, offset);
        HASH_ADD(hh, file->cache, offset, sizeof offset, cached);
    }
    return cached ? cached->frames : NULL;
}

const char *get_module_missing_dwo(void)
{
    return module_missing_dwo;
}

/* gfortran's "__grid_MOD_cells" is the variable "cells", and GCC's "cache.3" is the static variable "cache". */
const char *find_variable(const char *file_id, uint64_t offset)
{
    struct debug_file *file = get_debug_file(file_id);
    const char *symbol = file ? find_elf_symbol(&file->elf, STT_OBJECT, offset) : NULL;
    const char *separator = symbol && symbol[0] == '_' ? strstr(symbol, "_MOD_") : NULL;
    return separator ? separator + strlen("_MOD_") : get_display_name(symbol, NULL);
}
