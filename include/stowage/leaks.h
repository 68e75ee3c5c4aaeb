/**
 * Leak detection. Blocks that are live after all exit handlers and static destructors are reported on stderr, unless
 * stow_keep() was called on them or they match STOWAGE_SUPPRESS.
 */
#ifndef STOWAGE_LEAKS_H
#define STOWAGE_LEAKS_H

#include <stdio.h>
#include <stowage/error.h>

STOW_BEGIN_DECLS

/** A position in the process's sequence of allocations. 0 is the start of the run. */
typedef uint64_t stow_mark;

/** Excludes the block that starts at `ptr` from leak reports. It adds no reference, and fails as stow_retain(). */
STOW_API stow_status stow_keep(const void *ptr);

/** Returns a mark for the current point in the run, for stow_leaks_since(). */
STOW_API stow_mark stow_mark_now(void);

/**
 * Prints a leak report of the live blocks that any thread allocated since `mark`, if there are any.
 *
 * @param out NULL, or a negative `fd`, only counts. A write failure sets the last error to STOW_ERR_IO.
 * @return The number of such blocks.
 */
STOW_API size_t stow_leaks_since(stow_mark mark, FILE *out);
STOW_API size_t stow_leaks_since_fd(stow_mark mark, int fd);

/**
 * Searches every space for orphans, and prints any that it finds. An orphan is a block that is unreachable from
 * globals, thread-locals, stacks, registers and untracked memory. Other threads are suspended during the search.
 *
 * @param out NULL, or a negative `fd`, only counts.
 * @return The number of orphans, or SIZE_MAX if the search failed, for example because threads cannot be suspended.
 */
STOW_API size_t stow_print_orphans(FILE *out);
STOW_API size_t stow_print_orphans_fd(int fd);

STOW_END_DECLS

#endif
