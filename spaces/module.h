/*
 * The interface between libstowage and an accelerator module, lib/stowage/libstowage-FAMILY.so. A module exports only
 * `stow_module` and does not link libstowage. The two are built together, so this interface is private.
 *
 * libstowage registers an exit handler after the first `open_space` on each device. It never calls a module after that
 * handler has run, or in a forked child.
 */
#ifndef STOWAGE_SPACES_MODULE_H
#define STOWAGE_SPACES_MODULE_H

#include <stowage/space_ops.h>

STOW_BEGIN_DECLS

#define MODULE_VERSION (STOW_VERSION_MAJOR * 10000 + STOW_VERSION_MINOR * 100 + STOW_VERSION_PATCH)

/* Every function must be thread-safe. One that fails writes a message of at most `capacity` bytes to `cause`. */
struct space_module {
    int version;

    /* Gets the calling thread's current device. */
    stow_status (*get_current_device)(int *device, char *cause, size_t capacity);

    /* Fills in `ops` and `self`. Racing threads may open a space twice and discard one result. No space is closed. */
    stow_status (*open_space)(stow_memory_type type, int device, stow_space_ops *ops, void **self, char *cause,
                              size_t capacity);

    /*
     * Optional. Returns whether the runtime owns `ptr`, and if so stores its `type` and `device`. May be the first
     * call to the module, and must not load the vendor's library.
     */
    bool (*identify_pointer)(const void *ptr, stow_memory_type *type, int *device);

    /* Optional. Returns whether `device` is the host CPU, which the generic name "device" must not select. */
    bool (*is_cpu)(int device);

    /*
     * Optional. Maps the program's `queue` to a stable device number for `open_space`. `abi` identifies the version of
     * the library that created `queue`.
     */
    stow_status (*get_queue_device)(const void *queue, int abi, int *device, char *cause, size_t capacity);

    /*
     * Optional. Returns whether `device` is the host CPU although the program targets a GPU, and if so writes the
     * reason to `cause`. `is_generic_name` is true if the program requested "device".
     */
    bool (*is_cpu_fallback)(int device, bool is_generic_name, char *cause, size_t capacity);
};

STOW_API extern const struct space_module stow_module;

STOW_END_DECLS

#endif
