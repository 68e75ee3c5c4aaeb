/**
 * The types and functions that the inline view code shares with the library. Programs include <stowage/view.h>; this
 * header is for bindings and debuggers. Programs compile these layouts in, so a change needs a new soname.
 */
#ifndef STOWAGE_VIEW_ABI_H
#define STOWAGE_VIEW_ABI_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

#define STOW_MAX_RANK 8

struct stow_view_fault;
struct stow_view_mailbox;

typedef struct stow_view_dim {
    int64_t lower;
    int64_t extent; /**< `lower + extent` does not overflow int64_t. */
    int64_t stride; /**< In elements, so that compilers can specialise a loop for stride 1. */
} stow_view_dim;

/** Identifies a view's block and the destination of its faults. Derived views copy it unchanged. */
typedef struct stow_view_source {
    /** The address of stow_view_report(), because a CPU offload image cannot link against the library. */
    void *(*report)(const struct stow_view_fault *fault);
    /** Receives faults from GPU kernels. NULL unless the memory belongs to a GPU runtime. */
    struct stow_view_mailbox *mailbox;
    /** The block's address and id, which identify its record. NULL and 0 for untracked memory. */
    const void *block;
    uint64_t id;
    /** The label of untracked memory, or NULL. The string must outlive the view. */
    const char *literal;
    /** Tests that `block` still has `id` and, if `on_host` is set, is host-accessible. NULL for untracked memory. */
    int (*usable)(const void *block, uint64_t id, int on_host);
    /** The block's label at the view's creation, truncated. Used on GPUs, and after the record has been reused. */
    char label[48];
} stow_view_source;

/** Nonzero values of stow_view.watch. With either value, each access first calls `source.usable`. */
enum {
    STOW_VIEW_WATCHED = 1, /**< Created in debug mode. A GPU cannot call `source.usable`, and allows the access. */
    STOW_VIEW_STALE = 2    /**< The block has been released or reallocated. */
};

typedef struct stow_view {
    stow_view_dim dims[STOW_MAX_RANK];
    void *data; /**< The element at the lower bounds. */
    uint64_t element_size;
    int32_t rank; /**< 0 if creation failed. */
    uint32_t watch;
    stow_view_source source;
} stow_view;

/** The operation that faulted. Each enumerator lists the contents of stow_view_fault.values. */
typedef enum stow_view_operation {
    STOW_VIEW_OP_AT = 0,      /**< The indices. */
    STOW_VIEW_OP_REBASE = 1,  /**< The lower bounds. */
    STOW_VIEW_OP_SUBVIEW = 2, /**< Dimension, first, count, step. */
    STOW_VIEW_OP_SLICE = 3,   /**< Dimension, index. */
    STOW_VIEW_OP_CARVE = 4    /**< The view's offset in scratch memory, and the scratch capacity. */
} stow_view_operation;

typedef struct stow_view_fault {
    stow_view view;
    int32_t operation; /**< A stow_view_operation. */
    int32_t count;     /**< The number of valid entries in `values`. */
    int64_t values[STOW_MAX_RANK];
    uint64_t element_size; /**< The size of the element type that the caller specified. */
    const char *file;
    int32_t line;
} stow_view_fault;

/** A mailbox enters each state once, in this order. The values are unlikely to occur in arbitrary memory. */
typedef enum stow_mailbox_state {
    STOW_MAILBOX_EMPTY = 0x5d0b7e30,
    STOW_MAILBOX_CLAIMED = 0x5d0b7e31, /**< One kernel thread is writing the fault. */
    STOW_MAILBOX_FULL = 0x5d0b7e32,
    STOW_MAILBOX_REPORTED = 0x5d0b7e33 /**< Set by the host. The kernel may now trap. */
} stow_mailbox_state;

/**
 * Pinned memory that transfers a kernel's first fault to the host. A trap destroys the device context, so the report
 * must precede it:
 *   - The first faulting thread writes the fault here. All faulting threads then wait, for at most 2^33 cycles.
 *   - A library thread polls every 50 ms, and reports the fault. An error handler runs on that thread or, during exit,
 *     on the exiting thread.
 *   - The kernel traps. CUDA then returns an error to the program; HIP terminates the process.
 *
 * The first view or scratch plan in a GPU space allocates its mailbox, which may wait for the device, so create one
 * before capturing a graph. Each space reports one fault. Memory from cudaMalloc has a mailbox once a cuda space has
 * been requested. A forked child has no mailboxes. Without a mailbox (host memory, user-defined spaces, OpenMP on a
 * GPU), each faulting thread calls printf and traps, and the runtime may lose the output.
 */
typedef struct stow_view_mailbox {
    uint32_t state; /**< A stow_mailbox_state. */
    uint32_t seal;  /**< A magic number, private to the library. */
    stow_view_fault fault;
    /** Copies of `fault.file` and `fault.view.source.literal`. A string over 255 bytes keeps its last 252. */
    char file[256];
    char literal[256];
} stow_view_mailbox;

/**
 * Checks that the dense `view` fits in its block, and sets `source` and `watch`. The caller must have set `dims`,
 * `data`, `element_size` and `rank`.
 *
 * @return STOW_OK; STOW_ERR_BOUNDS or STOW_ERR_RELEASED, with `rank` set to 0; or STOW_ERR_INVALID if `view` is NULL or
 *         its rank is out of range.
 */
STOW_API stow_status stow_view_bind(stow_view *view, const char *file, int line);

/**
 * Reports `fault` as STOW_ERR_BOUNDS, or as STOW_ERR_RELEASED if the index is valid but the block was released.
 *
 * @return If the run continues, zeroed and aligned thread-local storage for one element. The library owns it.
 */
STOW_API void *stow_view_report(const stow_view_fault *fault);

STOW_END_DECLS

#endif
