/**
 * Allocating, sharing and releasing blocks.
 *
 * Each call that allocates, retains or releases has three forms:
 *   - The macro records the caller's `__FILE__` and `__LINE__` as the site.
 *   - The `_at` function takes `file` and `line` as arguments, for wrappers. If `line` is 0, the site is `file`.
 *   - The plain function, called by address or from another language, records its caller's "module+0xoffset", as does
 *     `_at` with a NULL `file`. After dlclose(), such a site may name the module that had the address before.
 *
 * Labels and sites are copied. A NULL label defaults to the site. A label over 1,024 bytes is truncated and ends in
 * "..."; a site over 1,024 bytes loses the start of its file name. Reports escape control characters and invalid UTF-8.
 * Each live label uses about 500 bytes, which the allocating thread's later labels reuse.
 */
#ifndef STOWAGE_ALLOC_H
#define STOWAGE_ALLOC_H

#include <stowage/space.h>

STOW_BEGIN_DECLS

/**
 * Allocates `size` uninitialized bytes in `space`. The caller owns the block's single reference, and drops it with
 * stow_release(). A `size` of 0 returns a unique, tracked pointer.
 *
 * @return The block, or NULL: STOW_ERR_NOMEM (also above 128 TiB), STOW_ERR_OVERFLOW, STOW_ERR_INVALID if `space` is
 *         NULL, STOW_ERR_UNAVAILABLE or STOW_ERR_BACKEND.
 */
STOW_API void *stow_alloc(stow_space *space, const char *label, size_t size);
STOW_API void *stow_alloc_at(stow_space *space, const char *label, size_t size, const char *file, int line);

/** Like stow_alloc(), for `count` zeroed elements of `size` bytes. STOW_ERR_OVERFLOW if the product overflows. */
STOW_API void *stow_calloc(stow_space *space, const char *label, size_t count, size_t size);
STOW_API void *stow_calloc_at(stow_space *space, const char *label, size_t count, size_t size, const char *file,
                              int line);

/** Like stow_alloc(). Fails with STOW_ERR_INVALID unless `alignment` is a power of two up to 2 MiB. */
STOW_API void *stow_aligned_alloc(stow_space *space, const char *label, size_t alignment, size_t size);
STOW_API void *stow_aligned_alloc_at(stow_space *space, const char *label, size_t alignment, size_t size,
                                     const char *file, int line);

/** Like stow_aligned_alloc(), for `count` elements of `size` bytes. STOW_ERR_OVERFLOW if the product overflows. */
STOW_API void *stow_array_alloc(stow_space *space, const char *label, size_t alignment, size_t count, size_t size);
STOW_API void *stow_array_alloc_at(stow_space *space, const char *label, size_t alignment, size_t count, size_t size,
                                   const char *file, int line);

/** Allocates an uninitialized array of `count` T, aligned for T. Returns a `T *`, and fails as stow_array_alloc(). */
#define STOW_NEW(space, label, T, count)                                                                               \
    STOW_CAST(__typeof__(T) *, stow_array_alloc_at(space, label, STOW_ALIGNOF(T), STOW_CAST(size_t, count), sizeof(T), \
                                                   __FILE__, __LINE__))

/**
 * Resizes the block at `ptr` to `size` bytes, keeping its contents up to the smaller size, label, space and alignment.
 *
 * Consumes the caller's reference. Other references keep the old block; a block with one reference may be resized in
 * place. The result has a new id, site and step, and inherits the effect of stow_keep().
 *
 * @return The new block, or NULL with `ptr` unchanged: a failure of stow_alloc(), a misuse, or STOW_ERR_INVALID if
 *         `ptr` is NULL.
 */
STOW_API void *stow_realloc(void *ptr, size_t size);
STOW_API void *stow_realloc_at(void *ptr, size_t size, const char *file, int line);

/**
 * Like stow_realloc(), but the new block is in `space` and has `label`. A NULL `label` keeps the current label. If
 * `ptr` is NULL, it allocates a new block.
 */
STOW_API void *stow_realloc_in(stow_space *space, const char *label, void *ptr, size_t size);
STOW_API void *stow_realloc_in_at(stow_space *space, const char *label, void *ptr, size_t size, const char *file,
                                  int line);

/**
 * Adds a reference to the block that starts at `ptr`. The caller drops it with stow_release().
 *
 * @return `ptr`, or NULL: a misuse, or STOW_ERR_OVERFLOW above 4,294,967,295 references. A NULL `ptr` returns NULL and
 *         is not an error.
 */
STOW_API void *stow_retain(const void *ptr);
STOW_API void *stow_retain_at(const void *ptr, const char *file, int line);

/**
 * Drops a reference to the block that starts at `ptr`, and frees the block if it was the last. NULL is a no-op. A
 * double release is detected only until the address is reused or unmapped.
 *
 * @return STOW_OK or a misuse. After STOW_ERR_CORRUPT the block is released, and its memory is never reused.
 */
STOW_API stow_status stow_release(const void *ptr);
STOW_API stow_status stow_release_at(const void *ptr, const char *file, int line);

/**
 * For partly converted code: calls stow_release() on a block, and free() on any other `ptr`. A released block whose
 * memory has been unmapped is no longer recognized, and is passed to free().
 */
STOW_API void stow_free(void *ptr);
STOW_API void stow_free_at(void *ptr, const char *file, int line);

/**
 * Tracks the `size` bytes at `ptr`, which another allocator provided, as a block without a header or guard. The caller
 * owns its single reference. The last release calls `deleter(ptr, context)`, unless `deleter` is NULL. Each range uses
 * 256 bytes of metadata, which only later ranges reuse.
 *
 * The range may be nested in a live block, except at that block's start. It then retains the enclosing block, lookups
 * find the innermost block, and the space counts the bytes once. An extra release of the enclosing block is reported
 * only if it would drop the last reference.
 *
 * @return STOW_OK; STOW_ERR_INVALID for any other overlap, or a NULL `space` or `ptr`; STOW_ERR_OVERFLOW above 16 TiB;
 *         or STOW_ERR_NOMEM. After a failure the caller still owns the memory.
 */
STOW_API stow_status stow_adopt(stow_space *space, const char *label, void *ptr, size_t size,
                                void (*deleter)(void *ptr, void *context), void *context);
STOW_API stow_status stow_adopt_at(stow_space *space, const char *label, void *ptr, size_t size,
                                   void (*deleter)(void *ptr, void *context), void *context, const char *file,
                                   int line);

/** Sets the label of the block that starts at `ptr`; a NULL `label` resets it to the site. Fails as stow_check(). */
STOW_API stow_status stow_relabel(const void *ptr, const char *label);

/**
 * Sets the label of the tracked block that contains `ptr`: a Stowage block or, with stowage::all or under `stowage
 * run`, memory from malloc, new, mmap or a device runtime. Any other `ptr`, including NULL, is a no-op.
 *
 * `label` is copied. It persists across realloc, and applies to the block's OpenMP mappings. A NULL `label` resets the
 * label to the site.
 */
STOW_API void stow_label(const void *ptr, const char *label);

/**
 * Formats a label as printf() does.
 *
 * @return A thread-local string, valid until this thread's next stow_labelf(). Never NULL: if the thread's state cannot
 *         be allocated, it returns `format`.
 */
STOW_API const char *stow_labelf(const char *format, ...) STOW_PRINTF(1, 2);

#define stow_alloc(...) stow_alloc_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_calloc(...) stow_calloc_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_aligned_alloc(...) stow_aligned_alloc_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_array_alloc(...) stow_array_alloc_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_realloc(...) stow_realloc_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_realloc_in(...) stow_realloc_in_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_retain(...) stow_retain_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_release(...) stow_release_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_free(...) stow_free_at(__VA_ARGS__, __FILE__, __LINE__)
#define stow_adopt(...) stow_adopt_at(__VA_ARGS__, __FILE__, __LINE__)

STOW_END_DECLS

#endif
