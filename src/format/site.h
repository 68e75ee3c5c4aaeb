/*
 * Call sites and their names. The library, the symbolizer and the command all compile these declarations, so a site
 * gets the same name whichever of them resolves it.
 *
 * code address   An offset in an executable or a shared library.
 * source frame   A function and a line. A code address has several where functions were inlined.
 * site           The origin of a call: a source line, or code addresses from which the line is found later.
 * wrapper        A function that allocates for its callers, so that the site is the call to it.
 */
#ifndef STOWAGE_FORMAT_SITE_H
#define STOWAGE_FORMAT_SITE_H

#include "format/format.h"

struct source_frame {
    const char *function; /* Demangled, or NULL. */
    const char *symbol;   /* Mangled, or NULL. */
    const char *site;     /* "file:line", with the path that the compiler was given, or NULL. */
    bool is_internal;     /* Part of libc or of the language's library, which allocates only for its callers. */
};

struct source_frames {
    const char *advice;          /* How to get line numbers, if the module has none here. Otherwise NULL. */
    size_t count;                /* At least 1. */
    struct source_frame items[]; /* Innermost first. */
};

struct code_address {
    const char *text;    /* "module+0xoffset" */
    const char *file_id; /* "SIZE:MTIME:PATH" of the module, with '%' and non-ASCII bytes percent-encoded. */
    uint64_t offset;     /* Inside the call instruction, so that it maps to the line of the call. */
    _Atomic(const struct source_frames *) source_frames; /* NULL until it has been symbolized. */
};

enum site_kind : uint8_t {
    SITE_SOURCE_LINE,    /* A call to Stowage that passed its file and line. */
    SITE_RETURN_ADDRESS, /* A call to Stowage that did not. */
    SITE_PROGRAM,        /* An intercepted call by the program's code. */
    SITE_RUNTIME         /* An intercepted call by a runtime library for its own use. `text` is the library. */
};

constexpr size_t MAX_SITE_ADDRESS_COUNT = 15;

/* In the library, sites are interned, immutable and never freed. */
struct site {
    const char *text;                 /* The unresolved name, which is `stow_record.site`. */
    struct code_address *addresses;   /* Innermost first. All but the last may be inside wrappers. */
    const struct site *without_stack; /* The site itself if `stack` is NULL. */
    const struct stack *stack;
    uint16_t file_length; /* The length of the file name at the start of `text`, for SITE_SOURCE_LINE. */
    uint8_t address_count;
    enum site_kind kind;
};

static inline bool is_intercepted_site(const struct site *site)
{
    return site && site->kind >= SITE_PROGRAM;
}

static inline bool is_runtime_site(const struct site *site)
{
    return site && site->kind == SITE_RUNTIME;
}

/* Resolving sites */

struct wrapper {
    const char *pattern; /* A glob for a function name or for "module+0xoffset". */
    bool has_matched;
};

struct wrappers {
    struct wrapper *items;
    size_t count;
};

/* Returns true if a wrapper matches `frame` or `address_text`. Sets `has_matched` of every wrapper that does. */
bool match_wrappers(const struct wrappers *wrappers, const struct source_frame *frame, const char *address_text);

/* The same, but leaves `has_matched` unchanged. */
bool is_wrapper_frame(const struct wrappers *wrappers, const struct source_frame *frame, const char *address_text);

/* Copies `name` without template arguments and ABI tags: "Pool<int>::get[abi:cxx11]" becomes "Pool::get". */
void strip_template_arguments(const char *name, char *stripped, size_t capacity);

struct resolver {
    /* Returns NULL if no symbols are available. A NULL function leaves addresses for `stowage run` to resolve. */
    const struct source_frames *(*symbolize)(struct code_address *address);
    struct wrappers wrappers;
    struct string_slice suppressions; /* The patterns of STOWAGE_SUPPRESS. */
};

struct resolved_site {
    const char *label;
    const char *location; /* "file:line" if known, otherwise "module+0xoffset" or the runtime library. */
    const char *advice;   /* How to get a line number, if `location` has none. Otherwise NULL. */
    size_t address_index; /* The element of `site->addresses` that `location` names. */
    bool is_suppressed;
};

/*
 * Returns the names under which blocks with `label` from `site` are reported. A label equal to `site->text` means that
 * the block is unlabelled. `site` and `label` may be NULL, and then stay NULL. Only `resolver->symbolize` and the
 * matching of wrappers may call malloc.
 */
struct resolved_site resolve_site(const struct site *site, const char *label, const struct resolver *resolver);

/* Roles: what a frame in a module or a function implies about the owner of an allocation beneath it */

enum code_role {
    /* Of a module, and by default of its functions. */
    ROLE_PROGRAM, /* The program's code, where a site can be. */
    ROLE_LIBRARY, /* A system library, which allocates for its caller. */
    ROLE_LIBC,    /* Allocates for itself, unless the function that the program called has ROLE_FOR_CALLER. */
    ROLE_RUNTIME, /* The same, and that includes every library that it calls. */
    ROLE_OPENMP,  /* A runtime that also runs the program's code. */
    ROLE_STOWAGE, /* Tracks its own memory. */

    /* Of single functions. */
    ROLE_WRAPPER,              /* Part of the program, but allocates for its caller. */
    ROLE_FOR_CALLER,           /* Returns memory that its caller must free, as strdup() does. */
    ROLE_FOR_CALLER_ON_DEVICE, /* The same for device memory, but keeps what it gets from malloc(). */
    ROLE_INTERNAL,             /* Allocates for its library, even when one of the previous two calls it. */
    ROLE_STARTUP,              /* Initializes a runtime once, so its allocations are not the growth of any call. */
    ROLE_INTRINSIC,            /* A Fortran intrinsic, whose allocations are its result or short-lived. */
    ROLE_KOKKOS_VIEW           /* Allocates memory that Kokkos will report itself. */
};

/* `name` is the last component of the module's path. Returns ROLE_PROGRAM for an unknown name. */
enum code_role get_module_role(const char *name);

/*
 * Returns the role of the function `symbol` in a module with the role `module`. Sets `*library` to the name of the
 * runtime if the function is part of one that was linked statically into the program.
 */
enum code_role get_function_role(const char *symbol, enum code_role module, const char **library);

/* Each takes the last component of a path. A support library is one that runtimes are known to use. */
bool is_support_library(const char *name);
bool is_stowage_library(const char *name);

/* Returns whether the program or library at `path` came with the operating system. */
bool is_system_path(const char *path);

/* Returns whether the source file at `path` holds inline code that allocates for its caller. */
bool is_system_header(const char *path);

/* In increasing order of priority for the report of `stowage run`. */
enum program_kind {
    PROGRAM_LAUNCHER, /* Only starts other programs, as a shell or mpirun does. */
    PROGRAM_UTILITY,  /* A small command that scripts run, such as ls. */
    PROGRAM_FILTER,   /* The same, but able to use much memory, such as awk. */
    PROGRAM_SYSTEM,   /* Any other program that came with the system, such as python3. */
    PROGRAM_USER
};

enum program_kind get_program_kind(const char *path);

/* Writing sites as JSON */

struct json_sink {
    void (*write)(void *context, const char *bytes, size_t length);
    void *context;
};

/* Writes `prefix`, which is JSON already, and then `string` or null. Invalid UTF-8 is written as the text \xNN. */
void emit_json_string(const struct json_sink *sink, const char *prefix, const char *string);

/*
 * Writes the keys that name blocks: `label`, `site`, `origin`, `library`, `suppressed` and `site_frame`. If `resolver`
 * cannot symbolize, it adds the key `unresolved`, from which `stowage run` rebuilds `site` and calls this again.
 * `frame_indices` gives the stack index of each address of `site`, or -1. It is NULL if there is no stack.
 * `is_suppressed` marks the blocks as suppressed even if `resolver` does not.
 */
void emit_name_keys(const struct json_sink *sink, const struct site *site, const char *label, const int *frame_indices,
                    bool is_suppressed, const struct resolver *resolver);

/* Writes the value of the key `unresolved`: {"kind":N,"addresses":[[text,file_id,offset,frame_index],...]}. */
void emit_unresolved_site(const struct json_sink *sink, const struct site *site, const int *frame_indices);

/*
 * Writes a `frame` line, and adds its size to `*total_size`. As that total nears its limit, inlined internal functions
 * are omitted, and then all names.
 */
void emit_frame_line(const struct json_sink *sink, uint64_t id, struct code_address *address, bool is_in_executable,
                     const struct resolver *resolver, size_t *total_size);

/*
 * In a fault message for `stowage run`, a placeholder stands for a label or a location that the command resolves:
 * the delimiter, one of the two letters, the JSON of emit_unresolved_site, and the delimiter again. Users' text cannot
 * contain the delimiter, because control characters are escaped.
 */
constexpr char PLACEHOLDER_DELIMITER = '\x1a';
constexpr char PLACEHOLDER_LABEL = 'L';
constexpr char PLACEHOLDER_LOCATION = 'S';

/* The module tools/symbolizer, which needs libdw and is therefore loaded only when a report needs a name. */
struct symbolizer {
    unsigned version; /* MODULE_VERSION */

    /* Both are thread-safe, and return NULL on failure. The results stay valid until exit. */
    const struct source_frames *(*find_source_frames)(const char *file_id, uint64_t offset);
    const char *(*find_variable)(const char *file_id, uint64_t offset);
};

#endif
