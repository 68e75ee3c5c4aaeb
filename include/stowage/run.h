/** Time steps, regions, memory limits and dumps for long-running programs. */
#ifndef STOWAGE_RUN_H
#define STOWAGE_RUN_H

#include <stowage/space.h>

STOW_BEGIN_DECLS

/** Ends the current time step of the process. The first step is 0. */
STOW_API void stow_step(void);

/**
 * Sets the current step number, as after a restart. The skipped steps do not count as executed. A `step` below the
 * current one or above 2^53 has no effect, and sets the last error.
 */
STOW_API void stow_set_step(uint64_t step);

/**
 * Opens a region on this thread. Each block records the regions open at its allocation, as "outer/inner". `name` is
 * copied. Names beyond 64 levels or 1,024 bytes in total are omitted. If the thread's state cannot be allocated, no
 * region is opened.
 */
STOW_API void stow_region_push(const char *name);

/** Closes this thread's innermost region. If none is open, it sets the last error to STOW_ERR_INVALID. */
STOW_API void stow_region_pop(void);

/**
 * Sets an exact limit on the live bytes of `space`; SIZE_MAX removes the limit. An allocation that would exceed it
 * fails with STOW_ERR_NOMEM and the out-of-memory report. Live blocks are unaffected.
 *
 * @return STOW_OK, or STOW_ERR_INVALID if `space` is NULL.
 */
STOW_API stow_status stow_space_set_limit(stow_space *space, size_t bytes);

/**
 * Returns how many more bytes `space` can allocate: the minimum remaining under its limit, its ancestors' limits, and
 * the device's memory or, on the host, the cgroup and the node's memory. Only limits are exact, because other processes
 * share the rest. It reads several files, so call it at most once per step.
 *
 * @return The byte count, or SIZE_MAX if no bound is known or `space` is NULL.
 */
STOW_API size_t stow_space_headroom(const stow_space *space);

/**
 * Writes every live block to `path` as JSON Lines, without stopping other threads. The file is created atomically.
 *
 * In `path`, %p expands to the pid, %r to the MPI rank or 0, %j to the scheduler's job id or 0, %h to the host name,
 * and %% to a percent sign. A missing directory whose name contains one of these is created. If the file belongs to
 * another rank, ".rankN" is inserted before the extension.
 *
 * @return STOW_OK, STOW_ERR_IO, STOW_ERR_NOMEM, or STOW_ERR_INVALID if `path` is NULL or empty.
 */
STOW_API stow_status stow_dump(const char *path);

STOW_END_DECLS

#endif
