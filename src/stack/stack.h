/*
 * Where calls come from: modules, call sites and call stacks. format/site.h defines `struct site`.
 *
 * module     The executable or a shared library.
 * location   The arguments by which a call identifies its origin. intern_site() turns them into a site.
 * frame      One return address, with its module and its unwind rule.
 * prefix     The innermost part of a stack, up to the fifth caller of the site. Files call it `stem`.
 *
 * Modules, sites, frames and stacks are never freed, so any thread may read them without a lock. Unless a function
 * says otherwise, it may take the dynamic loader's lock, and the caller must hold none of Stowage's.
 */
#ifndef STOWAGE_STACK_H
#define STOWAGE_STACK_H

#include <link.h>
#include <stowage/lookup.h>

#include "base/base.h"
#include "format/site.h"
#include "stack/unwind.h"

/* Modules */

struct module {
    /* From the dynamic loader. `loader_path` and the ELF data are readable only while the module is loaded. */
    const char *loader_path; /* "" for the executable. */
    uintptr_t bias;          /* What the loader added to the addresses in the file. */
    uintptr_t start, read_only_end, end;
    const Elf64_Phdr *headers;
    size_t header_count;
    const unsigned char *unwind_header; /* .eh_frame_hdr, or NULL. */
    bool is_executable;

    /* Set only by the interceptor's for_each_dynamic_module(). */
    struct dynamic_section {
        const Elf64_Dyn *entries;
        const char *string_table;
        const Elf64_Sym *symbols;
        const Elf64_Half *versions;      /* May be NULL. */
        const uint32_t *gnu_hash, *hash; /* Either may be NULL. */
        const Elf64_Rela *relocations[2];
        size_t relocation_counts[2];
    } dynamic;

    /* Set only in the results of find_module(). */
    bool is_permanent; /* Loaded at start-up, so it cannot be unloaded. */
    enum code_role role;
    const char *path, *name;                    /* The absolute path, and its last component. */
    const char *file_id;                        /* As in `struct code_address`. */
    _Atomic(const struct module_roles *) roles; /* Filled in by the interceptor on first use. */
};

/* Calls `visit` for each loaded module, until it returns true. `visit` must not call the loader or keep `module`. */
bool for_each_module(bool (*visit)(const struct module *module, void *context), void *context);

/* Returns the module that contains `address`, or NULL for generated code or if metadata allocation fails. */
struct module *find_module(uintptr_t address);

/* Returns the program header of `type` whose segment contains `address`, or NULL. Takes no lock. */
const Elf64_Phdr *find_module_segment(const struct module *module, uint32_t type, uintptr_t address);

/* Returns the number of times that the loader has loaded a module. */
unsigned long long get_module_load_count(void);

/* Lists the permanent modules, once. Call it at load, because a forked child can inherit the loader's lock held. */
void list_permanent_modules(void);

/* Returns whether `address` is in the code or constants of a permanent module, and so never changes. Takes no lock. */
bool is_constant_address(const void *address);

/*
 * Other code may be loaded at the addresses of an unloaded module, and must not inherit what was cached about it. So
 * every cached return address is registered with its module. While that module is unloaded, the cached copy matches no
 * address. If the same file is loaded at the same address again, the copies become valid again, so a program that
 * reopens a plugin in a loop uses no more memory.
 */
struct return_point_watch {
    struct return_point *points;
    size_t count;
    struct return_point_watch *next;
};

/* Registers those of `watch->points` that lie in `module`. `watch` must stay valid until exit. */
void watch_return_points(struct module *module, struct return_point_watch *watch);

/* Invalidates the return points of modules that have been unloaded. Call it after dlclose(), or before a lookup. */
void update_unloaded_modules(void);

constexpr size_t CODE_ADDRESS_CAPACITY = NAME_MAX + sizeof "+0x0123456789abcdef";

/* Writes "module+0xoffset" for the call before `return_address`. */
void format_code_address(const struct module *module, uintptr_t return_address, char text[CODE_ADDRESS_CAPACITY]);

/* Sets `text`, `file_id` and `offset` of `address` for the call before `return_address`. False if out of memory. */
bool init_code_address(struct code_address *address, const struct module *module, uintptr_t return_address);

/* Locations and sites */

constexpr size_t SITE_CAPACITY = 1025;

/* Values of `location.line` that select the type of `location.pointer`. */
enum : int {
    LINE_OF_RETURN_ADDRESS = STOW_LINE_OF_RETURN_ADDRESS_,
    LINE_OF_SITE = -1
};

/* Passed by value, in two registers. With a `line` of 0, `pointer` is the complete text of the site. */
struct location {
    const void *pointer; /* A file name, a return address or a `struct site`. */
    int line;
};

static inline struct location make_location(const char *file, int line, const void *return_address)
{
    if (!file)
        return (struct location){return_address, LINE_OF_RETURN_ADDRESS};
    return (struct location){file, line < 0 && line != LINE_OF_RETURN_ADDRESS ? 0 : line};
}

static inline struct location make_site_location(const struct site *site)
{
    return (struct location){site, LINE_OF_SITE};
}

/* Use these only in the body of an exported function. */
#define LOCATION(file, line) make_location(file, line, __builtin_return_address(0))
#define CALLER_LOCATION LOCATION(NULL, 0)

/* Stands for every site that cannot be told apart, because a table is full. */
INTERNAL const struct site other_site;

/* Returns the site of `location`, or NULL if metadata allocation fails. */
const struct site *intern_site(struct location location);

/* Like intern_site(), but returns `&other_site` on failure. */
const struct site *intern_site_or_other(struct location location);

/* A call in the program's code. */
struct module_call {
    const struct module *module;
    uintptr_t return_address;
};

/* Each returns a site of intercepted calls, or NULL if metadata allocation fails. `calls` is innermost first. */
const struct site *intern_program_site(const struct module_call *calls, size_t count);
const struct site *intern_runtime_site(const char *library);

/* Returns whether `site`, a SITE_SOURCE_LINE, has the file name `file`. Takes no lock. */
static inline bool has_site_file(const struct site *site, const char *file)
{
    return strncmp(site->text, file, site->file_length) == 0 && file[site->file_length] == '\0';
}

/* Writes the text of the site of `location`. For a source line it needs no metadata memory and takes no lock. */
void format_location(struct location location, char text[SITE_CAPACITY]);

static inline const struct site *get_record_site(const stow_record *record)
{
    return record->private_site;
}

static inline void set_record_site(stow_record *record, const struct site *site)
{
    record->site = site->text;
    record->private_site = site;
}

/* Call stacks */

constexpr size_t MAX_STACK_DEPTH = 64;
constexpr size_t MAX_STACK_COUNT = 131072;
constexpr size_t MAX_FRAME_COUNT = 65536;

struct frame {
    struct table_entry entry;
    struct return_point point;
    struct module *module;
    struct code_address address;
    uint32_t id; /* Below MAX_FRAME_COUNT. */
    bool is_in_stowage;
};

/*
 * The prefix is unwound for every intercepted block, so totals are exact that far out. The rest is unwound for a large
 * block, for a prefix that allocates rarely, and for a size or a depth that is new to the prefix. Of the other blocks a
 * random sample gets complete stacks, and readers apportion the remaining bytes among those.
 */
enum stack_sampling : uint8_t {
    STACK_EXACT,
    STACK_SAMPLE, /* Also stands for blocks with the same prefix that have STACK_PREFIX_ONLY. */
    STACK_PREFIX_ONLY,
    STACK_SAMPLING_COUNT
};

struct stack {
    const struct stack_node *node;
    uint32_t id; /* Below MAX_STACK_COUNT. */
    enum stack_sampling sampling;
    uint8_t prefix_depth; /* 0 if no block with this prefix is sampled. */
    uint8_t depth;
};

enum unwind_mode : uint8_t {
    UNWIND_NONE,
    UNWIND_NEAREST, /* The site and two callers. */
    UNWIND_SAMPLED,
    UNWIND_ALL
};

struct stack_request {
    const struct site *site;     /* Has no stack. */
    struct unwind_cursor cursor; /* At the innermost frame of the stack. */
    unsigned site_depth;         /* The number of frames between `cursor` and the frame of the site. */
    enum unwind_mode mode;
};

/* Returns `request->site` with the stack of a block of `size` bytes, or without one if the stack table is full. */
const struct site *capture_stack(const struct stack_request *request, size_t size);

/* The same for the program's current call into Stowage. */
const struct site *capture_caller_stack(const struct site *site);

bool has_captured_stack(void);

/* Fills `frames`, innermost first, and returns their number. `stack` may be NULL. Takes no lock. */
size_t get_stack_frames(const struct stack *stack, struct frame *frames[MAX_STACK_DEPTH]);

/* Sets `indices[i]` to the index of `site->addresses[i]` in `site->stack`, or to -1. Takes no lock. */
void find_site_frames(const struct site *site, int indices[MAX_SITE_ADDRESS_COUNT]);

/*
 * Symbolization. Without the symbolizer module, "module+0xoffset" stays as it is. These functions may load that module
 * and call malloc. Under one of Stowage's locks they are safe, but return only what earlier calls have found.
 */

/* Returns NULL if `address` has no symbols. */
const struct source_frames *symbolize_address(struct code_address *address);

/* Symbolizes `site` and its stack, so that their names are available under a lock. `site` may be NULL. */
void symbolize_site(const struct site *site);

/* Returns this process's resolver. With `is_deferred`, it leaves code addresses for `stowage run` to resolve. */
struct resolver get_resolver(bool is_deferred);

/* Returns the names that this process's reports give to blocks with `label` from `site`. */
struct resolved_site resolve_site_name(const struct site *site, const char *label);

/* Returns whether STOWAGE_SUPPRESS matches blocks with `label` from `site`. Symbolizes only if that is set. */
bool is_site_suppressed(const struct site *site, const char *label);

/* Returns the wrappers of get_resolver(). Change them only before a second thread starts. */
struct wrappers *get_wrappers(void);

/* Copies the name of the global or static variable that contains `address`. Returns false if there is none. */
bool get_variable_name(const void *address, char *name, size_t capacity);

#endif
