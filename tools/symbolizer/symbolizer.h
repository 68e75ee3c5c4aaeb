/*
 * Maps an offset in an executable or a shared library to functions, lines and variables, using libdw. The command links
 * this code, and the library loads it as a module. It is not thread-safe. Results stay valid until exit.
 */
#ifndef STOWAGE_SYMBOLIZER_H
#define STOWAGE_SYMBOLIZER_H

#include "format/site.h"

/* As in `struct symbolizer`. */
const struct source_frames *find_source_frames(const char *file_id, uint64_t offset);
const char *find_variable(const char *file_id, uint64_t offset);

/* Returns the name of the first module whose split debug information was needed but not found, or NULL. */
const char *get_module_missing_dwo(void);

/* The rest is private to this directory. */

struct elf_file {
    struct Dwfl_Module *handle; /* NULL if the file has been removed or changed since the program loaded it. */
    char *path;
    enum code_role role;
    struct symbol_table {
        struct elf_symbol *items; /* Sorted by address. NULL until the first lookup. */
        size_t count;
    } functions, variables;
};

/* Returns whether the functions of a module with `role` allocate only for their callers. */
static inline bool is_internal_role(enum code_role role)
{
    return role == ROLE_LIBC || role == ROLE_LIBRARY || role == ROLE_OPENMP;
}

/* Opens the file that `file_id` identifies, until exit. Returns false if memory runs out. */
bool open_elf_file(struct elf_file *file, const char *file_id);

/* Returns the symbol of `type`, STT_FUNC or STT_OBJECT, that contains `offset`, or NULL. */
const char *find_elf_symbol(struct elf_file *file, int type, uint64_t offset);

#endif
