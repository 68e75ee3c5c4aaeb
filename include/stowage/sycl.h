/**
 * Spaces on a program's own SYCL queue. Include this header after <sycl/sycl.hpp>.
 *
 * In every SYCL space:
 *   - "sycl:N" is device N of the default platform (see ONEAPI_DEVICE_SELECTOR), in its default context.
 *   - stow_queue_create() creates an in-order sycl::queue, whose asynchronous errors stow_queue_wait() returns as
 *     STOW_ERR_BACKEND.
 *   - stow_queue_wrap() takes a `sycl::queue *` on the space's device and context; its errors go to its own handler. In
 *     an out-of-order queue a copy follows earlier work, but later work must wait for the copy explicitly.
 *   - stow_alloc_async() and stow_release_async() work in any queue. SYCL graphs are unsupported.
 *   - stow_pin() calls prepare_for_device_copy under Level Zero, and otherwise only records the range.
 */
#ifndef STOWAGE_SYCL_H
#define STOWAGE_SYCL_H

#include <stowage/space.h>

#if defined(__cplusplus) && defined(__LIBSYCL_MAJOR_VERSION)

/** Identifies the ABI of the SYCL library that the including file is compiled against. */
#ifdef __INTEL_PREVIEW_BREAKING_CHANGES
#define STOW_SYCL_ABI (-__LIBSYCL_MAJOR_VERSION)
#else
#define STOW_SYCL_ABI __LIBSYCL_MAJOR_VERSION
#endif

/**
 * Returns the space of `type` memory (device, managed or pinned) in the context and on the device of `queue`. Copies
 * are ordered after earlier work in `queue`, and a released block is not reused while that work may access it.
 *
 * Stowage keeps a copy of `queue` until exit, when uncollected asynchronous errors reach its handler. The same `queue`
 * and `type` return the same space. Queues are numbered from 1000, so the first queue's spaces are "sycl:1000",
 * "sycl-managed:1000" and "sycl-pinned:1000".
 *
 * @return The space, or NULL: STOW_ERR_INVALID for any other `type`; STOW_ERR_UNAVAILABLE if the device lacks that
 *         memory type, or the module is missing or was built for another SYCL library.
 */
inline stow_space *stow_sycl_space(const sycl::queue &queue, stow_memory_type type = STOW_MEMORY_DEVICE)
{
    const char *name = type == STOW_MEMORY_DEVICE    ? "sycl"
                       : type == STOW_MEMORY_MANAGED ? "sycl-managed"
                       : type == STOW_MEMORY_PINNED  ? "sycl-pinned"
                                                     : nullptr;
    return stow_space_of_queue(name, &queue, STOW_SYCL_ABI);
}

#endif

#endif
