/** Spaces: the kinds of memory in which blocks are allocated. The library owns every space until exit. */
#ifndef STOWAGE_SPACE_H
#define STOWAGE_SPACE_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

typedef struct stow_space stow_space;

/** Ordered by increasing distance from the host. */
typedef enum stow_memory_type {
    STOW_MEMORY_NONE = 0,         /**< A null pointer. */
    STOW_MEMORY_UNREGISTERED = 1, /**< Unknown to Stowage and to every loaded runtime. */
    STOW_MEMORY_HOST = 2,
    STOW_MEMORY_PINNED = 3,  /**< Host memory that a device can access. */
    STOW_MEMORY_MANAGED = 4, /**< Migrates between host and device. */
    STOW_MEMORY_DEVICE = 5   /**< Not addressable by the host. */
} stow_memory_type;

/** Returns the space of ordinary host memory. Never NULL. */
STOW_API stow_space *stow_host(void) __attribute__((const));

/**
 * Finds the space called `name`, loading its module on first use. Case and surrounding whitespace are ignored.
 *
 * Valid names are "host", "omp", "cuda", "cuda-managed", "cuda-pinned", the same three for "hip" and "sycl", and the
 * names of user-defined and child spaces. "NAME:N" selects device N; the default is the runtime's current device at the
 * time of the call. "device", "managed" and "pinned" select the first available space of that type.
 *
 * @return The space, or NULL: STOW_ERR_INVALID for an unknown name, or STOW_ERR_UNAVAILABLE for a space that this
 *         process cannot use. stow_last_message() gives the cause.
 */
STOW_API stow_space *stow_space_get(const char *name);

/**
 * Returns the space for a native queue, for a runtime whose pointers belong to a queue's context. Prefer the typed
 * wrapper in that runtime's header, such as stow_sycl_space().
 *
 * @param name The runtime and memory type without a device number, such as "sycl-managed".
 * @param queue Points to the runtime's queue object.
 * @param abi The version of the runtime library that created `queue`.
 * @return The space, or NULL: STOW_ERR_INVALID or STOW_ERR_UNAVAILABLE.
 */
STOW_API stow_space *stow_space_of_queue(const char *name, const void *queue, int abi);

/** Returns the full name of `space`, such as "host", "omp:0" or "host/mesh", or NULL if `space` is NULL. */
STOW_API const char *stow_space_name(const stow_space *space);

/** Returns the memory type of `space`, or STOW_MEMORY_NONE if `space` is NULL. */
STOW_API stow_memory_type stow_space_type(const stow_space *space);

/** Returns the minimum alignment of blocks in `space`: 64 on the host, 256 elsewhere, or 0 if `space` is NULL. */
STOW_API size_t stow_space_alignment(const stow_space *space);

/**
 * Returns the space "PARENT/NAME", creating it on first use. It shares the memory of `parent`, but has its own usage
 * counters and limit. Its blocks also count toward `parent`.
 *
 * @param name 1 to 63 bytes, without control characters or any of "/,=". It is copied.
 * @return The child, or NULL: STOW_ERR_INVALID (also beyond 15 levels of nesting) or STOW_ERR_NOMEM.
 */
STOW_API stow_space *stow_space_child(stow_space *parent, const char *name);

/**
 * Returns the cached memory of `space` to the system, first waiting for the device if released blocks may be in use. It
 * also frees the unused labels of the calling thread and of exited threads.
 *
 * @return STOW_OK, STOW_ERR_INVALID if `space` is NULL, or the space's error.
 */
STOW_API stow_status stow_space_trim(stow_space *space);

/**
 * Allocates `size` bytes directly from the backend of `space`, with the backend's alignment and without a header,
 * record or pool. The caller frees them with stow_space_deallocate().
 *
 * @return The memory, or NULL: STOW_ERR_NOMEM, STOW_ERR_INVALID, STOW_ERR_UNAVAILABLE or STOW_ERR_BACKEND.
 */
STOW_API void *stow_space_allocate(stow_space *space, size_t size);

/** Frees `ptr`, which stow_space_allocate() returned for the same `space` and `size`. NULL is a no-op. */
STOW_API void stow_space_deallocate(stow_space *space, void *ptr, size_t size);

/** Returns the memory type at `ptr`, which may have any value and is never dereferenced. */
STOW_API stow_memory_type stow_memory_type_of(const void *ptr);

/** Returns "none", "unregistered", "host", "pinned", "managed" or "device"; "invalid" for any other `type`. */
STOW_API const char *stow_memory_type_name(stow_memory_type type);

/** Parses the type name `text` into `out`, ignoring case and surrounding whitespace. Fails with STOW_ERR_INVALID. */
STOW_API stow_status stow_memory_type_parse(const char *text, stow_memory_type *out);

STOW_END_DECLS

#endif
