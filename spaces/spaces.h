/*
 * The spaces layer: it allocates, frees, copies and fills raw bytes for the layers above.
 *
 *   backend   A space's table of operations, with its `self` argument.
 *   runtime   A vendor's API, such as CUDA, and the module that binds it.
 *   device    One memory type on one device of a runtime, such as cuda-managed:1.
 */
#ifndef STOWAGE_SPACES_SPACES_H
#define STOWAGE_SPACES_SPACES_H

#include <stowage/space_ops.h>

#include "base/base.h"
#include "base/compiler.h"

/* Backends (backend.c). The wrappers fail if the runtime is unavailable, and store each error's cause in `failure`. */

struct runtime;

struct backend {
    stow_space_ops ops;
    void *self;
    const struct runtime *runtime; /* NULL unless the space comes from a module. */
    _Atomic size_t capacity;       /* The device's size in bytes. 0 before the first allocation; SIZE_MAX if unknown. */
};

/* Validates `ops` and copies it into `backend`. */
bool backend_init(struct backend *backend, const stow_space_ops *ops, void *self, struct failure *failure);

/* Returns whether the operations of `backend` may be called. The caller must hold no lock. `failure` may be NULL. */
bool backend_is_available(const struct backend *backend, struct failure *failure);

/* Returns whether the memory of `backend` is still mapped, which is false once its runtime may have shut down. */
bool backend_is_memory_valid(const struct backend *backend);

/* Returns whether Stowage accesses the memory directly. That excludes managed memory, whose pages would migrate. */
static inline bool backend_is_host_accessible(const struct backend *backend)
{
    return backend->ops.type <= STOW_MEMORY_PINNED || !backend->ops.copy;
}

/* Returns whether the operations of `backend` accept addresses in the memory of `other`. */
bool backend_can_access(const struct backend *backend, const struct backend *other);

/* Returns true if `status`, which `operation` has just returned, is STOW_OK. Otherwise fills in `failure`. */
bool backend_check_status(const struct backend *backend, stow_status status, const char *operation,
                          struct failure *failure);

void *backend_allocate(const struct backend *backend, size_t size, struct failure *failure);
void backend_deallocate(const struct backend *backend, void *ptr, size_t size);
void *backend_resize(const struct backend *backend, void *ptr, size_t old_size, size_t new_size);

/* Returns false, and leaves `*free_bytes` and `*total_bytes` unchanged, if the space cannot report them. */
bool backend_get_memory_info(const struct backend *backend, size_t *free_bytes, size_t *total_bytes);

/* Returns whether synchronizing the device would invalidate a graph capture. NULL until the first queue exists. */
INTERNAL bool (*_Atomic backend_is_capturing)(const struct backend *backend);

bool backend_synchronize(const struct backend *backend, struct failure *failure);
bool backend_copy(const struct backend *backend, void *dst, const void *src, size_t size, stow_direction direction,
                  struct failure *failure);
bool backend_fill(const struct backend *backend, void *dst, int byte, size_t size, struct failure *failure);

/* Copies headers and guards, which need not be ordered after the program's work on the device. */
bool backend_copy_pieces(const struct backend *backend, const stow_piece *pieces, size_t count,
                         stow_direction direction, struct failure *failure);

/* Notifies the space that the block at `data` was allocated or relabelled, or, if `label` is NULL, released. */
static inline void backend_annotate(const struct backend *backend, const void *data, size_t size, const char *label)
{
    if (backend->ops.annotate && backend_is_available(backend, NULL))
        backend->ops.annotate(backend->self, data, size, label);
}

/* The host space (host.c): anonymous mappings, and the page-level queries that its pool needs. */

/* A chunk of this size contains two complete huge pages away from its edges, at any alignment. */
constexpr size_t HOST_MIN_HUGE_PAGE_CHUNK_SIZE = 6 * MIB;

enum huge_pages {
    HUGE_PAGES_NONE,
    HUGE_PAGES_INTERIOR, /* Excludes the chunk's edges, where a block's header and guard would each fault in 2 MiB. */
    HUGE_PAGES_ALL
};

/* Fills in the host's operations. Their `allocate` returns zeroed memory. */
void host_init_ops(stow_space_ops *ops);

/* Returns the pages at `ptr` to the kernel, after which they read as zero. Returns false if they are locked. */
bool host_discard(void *ptr, size_t size);

/* Returns whether the settings permit huge pages for a chunk of `size` bytes. */
bool host_allows_huge_pages(size_t size);

/* Applies HUGE_PAGES_INTERIOR to a newly mapped `chunk`. */
void host_init_huge_pages(char *chunk, size_t size);

/* Applies `policy` to an entire `chunk`, which must have been written to. */
void host_set_huge_pages(char *chunk, size_t size, enum huge_pages policy);

/* Returns whether nearly all of the `size` bytes at `start` are resident, estimated from a sample of pages. */
bool host_is_resident(const char *start, size_t size);

/* Returns whether the previously used pages at `start` should be zeroed by memset rather than by host_discard(). */
bool host_should_zero_by_memset(const char *start, size_t size);

/* Runtimes and devices (loader.c). Modules are loaded from the directory stowage/ beside the library. */

constexpr int CURRENT_DEVICE = -1;
constexpr size_t DEVICE_NAME_CAPACITY = 32;

struct runtime {
    const char *family;
    const char *library_prefix;       /* The start of the vendor's soname. NULL if its pointers are not identified. */
    const char *prerequisite_library; /* A library to load before the module, or NULL. */
    bool rounds_to_pages;             /* Device allocations above 1 MiB occupy a multiple of 2 MiB. */
    bool has_shared_memory;           /* The -managed and -pinned spaces exist. */
    _Atomic(const struct space_module *) module;
    _Atomic unsigned activation_fork_depth; /* 1 + the fork depth at first use, or 0 before first use. */
};

struct device {
    struct runtime *runtime;
    stow_memory_type type;
    int number;
    bool is_generic_name; /* The program requested "device", "managed" or "pinned". */
};

/* Returns false in a forked child, and once `runtime` may have shut down. `failure` may be NULL. */
bool runtime_is_available(const struct runtime *runtime, struct failure *failure);

/* Returns the next runtime after `previous` that has memory of `type`, or NULL. Pass NULL to get the first. */
struct runtime *runtime_get_next(struct runtime *previous, stow_memory_type type);

/* Parses "FAMILY[-managed|-pinned][:N]". For "device", "managed" and "pinned", sets `device->runtime` to NULL. */
bool device_parse_name(struct string_slice name, struct device *device);

void device_format_name(struct device device, char name[DEVICE_NAME_CAPACITY]);

/* Loads the module, and replaces CURRENT_DEVICE in `device->number` with the device's number. */
bool device_resolve(struct device *device, struct failure *failure);

/* Loads the module, and sets `device->number` to the device of the program's `queue`. */
bool device_resolve_from_queue(struct device *device, const void *queue, int abi, struct failure *failure);

/* Initializes `backend` for `device`, which must have been resolved. */
bool device_open(struct device device, struct backend *backend, struct failure *failure);

/* Returns whether a runtime that Stowage or the program has loaded owns `ptr`, and if so fills in `device`. */
bool device_identify(const void *ptr, struct device *device);

/* Must run at load time: the library's path may be relative, and the program may change its working directory. */
void loader_init_library_directory(void);

/* Opens libstowage-`name`.so, which is never unloaded. Returns the result of dlopen. */
void *loader_open_module(const char *name);

#endif
