/**
 * Placement hints for managed memory. They never change its contents. They are no-ops for other memory, including
 * malloc memory on Grace Hopper, and on devices without hint support, so portable code can always call them. SYCL
 * ignores advice and prefetches to the host.
 *
 * `location` is a space: a host or pinned space means the host, and any other space means its device. The calls fail as
 * stow_copy(), or with STOW_ERR_INVALID if the memory cannot migrate to `location`.
 *
 * Stowage never accesses a managed page from the host. The driver writes each new header and guard, which can migrate
 * the first and last page of a block.
 */
#ifndef STOWAGE_MANAGED_H
#define STOWAGE_MANAGED_H

#include <stowage/queue.h>

STOW_BEGIN_DECLS

typedef enum stow_advice {
    STOW_ADVISE_READ_MOSTLY = 1, /**< Each reader may keep a copy. `location` is ignored. */
    STOW_ADVISE_NOT_READ_MOSTLY = 2,
    STOW_ADVISE_PREFER = 3, /**< Keep the pages at `location`. */
    STOW_ADVISE_NO_PREFERENCE = 4,
    STOW_ADVISE_ACCESSED_BY = 5, /**< Keep the pages mapped for `location`, wherever they reside. */
    STOW_ADVISE_NOT_ACCESSED_BY = 6
} stow_advice;

/** Starts migrating `size` bytes at `ptr` to `location`, in `queue` or, if that is NULL, in the default stream. */
STOW_API stow_status stow_prefetch(stow_queue *queue, const void *ptr, size_t size, stow_space *location);

/** Applies `advice` to the pages of `size` bytes at `ptr`. Advice outlives the block, so undo it before the release. */
STOW_API stow_status stow_advise(const void *ptr, size_t size, stow_advice advice, stow_space *location);

STOW_END_DECLS

#endif
