/*
 * The public operations on blocks: allocation, reference counting, reallocation, lookup, checks and adoption.
 *
 * Glossary:
 *   pending allocation  An allocation in progress on the slow path. It acquires a group, a charge against the limits,
 *                       and memory. It is then published, which cannot fail, or cancelled, which has no net effect.
 *   claim               To drop a block's last reference atomically, so that no other thread can find or retain it.
 *   dispose             To remove a block without references from its allocation group, and free its memory.
 *   adopted range       Memory from another allocator that is tracked as a block, without a header or guard.
 *   enclosing block     A block that contains an adopted range. The range holds a reference to it.
 *   promotion           Converting a tagged malloc block to an adopted range, because a tag has no reference count.
 *
 * Throughout, `action` names the operation in messages, and `site` is the caller's location.
 */
#ifndef STOWAGE_BLOCK_H
#define STOWAGE_BLOCK_H

#include "accounting/accounting.h"

/* alloc.c */

struct allocation_request {
    const char *action;
    stow_space *space;
    const char *label;
    struct location site;
    size_t size;
    size_t alignment; /* A power of two, or 0. The space's alignment applies if it is larger. */
    bool is_kept;
    struct counted_block replaced_block; /* The old block of a reallocation. Otherwise zero. */
};

struct pending_allocation {
    const struct allocation_request *request;
    struct thread_heap *heap;
    struct allocation_group *group;
    struct charge charge;
    struct pool_request pool_request;
    struct pool_allocation memory;
    uint64_t record_flags;            /* The initial RECORD_ flags of the block. */
    const stow_space *limiting_space; /* The space whose limit rejected the charge, or NULL. */
    struct failure failure;
};

/* The steps of an allocation, in order. A step that returns false has set `pending->failure`. */
void init_pending_allocation(struct pending_allocation *pending, const struct allocation_request *request);
bool find_pending_allocation_group(struct pending_allocation *pending);

/* Reserves the requested bytes under every limit. `enclosing` is the space of the enclosing block, or NULL. */
bool charge_pending_allocation(struct pending_allocation *pending, const stow_space *enclosing);

/* Runs the first three steps, for a block that has no enclosing block. */
static inline bool begin_pending_allocation(struct pending_allocation *pending,
                                            const struct allocation_request *request)
{
    init_pending_allocation(pending, request);
    return find_pending_allocation_group(pending) && charge_pending_allocation(pending, NULL);
}

/* Allocates `pending->memory` from the pool, and writes its header and guard. */
bool take_pending_allocation_block(struct pending_allocation *pending);

/* Makes `block` live, and returns its data. */
void *publish_pending_allocation(struct pending_allocation *pending, block_t block);

/* Undoes the completed steps of `pending` after one has failed. */
void cancel_pending_allocation(struct pending_allocation *pending);

/* Reports the failure of the cancelled `pending`, and returns its status. */
stow_status report_pending_allocation_failure(const struct pending_allocation *pending);

/* Runs every step for `request`. Returns the block's data, or NULL after reporting the failure. */
void *allocate_block(const struct allocation_request *request, bool needs_zeroing);

/* realloc.c */

/* Implements stow_realloc_in(). A NULL `space` or `label` keeps that of the block at `ptr`. */
void *reallocate_block(stow_space *space, const char *label, void *ptr, size_t size, struct location site);

static inline bool is_range_overlapping(const void *a, size_t a_size, const void *b, size_t b_size)
{
    return (uintptr_t)a - (uintptr_t)b < b_size || (uintptr_t)b - (uintptr_t)a < a_size;
}

/* Copies `size` bytes from `src` in `from` to `dst` in `to`. The ranges may overlap, and are not bounds-checked. */
bool copy_between_pools(const struct pool *to, void *dst, const struct pool *from, const void *src, size_t size,
                        struct failure *failure);

/* reference.c */

/* Implements stow_release(). */
stow_status release_block(const void *ptr, struct location site);

/*
 * Drops a reference to `found`, and frees the block if it was the last. If kernels outside any queue may have used the
 * reference, call mark_unordered_release() first.
 */
stow_status drop_block_reference(const struct found_block *found, struct location site);

/* Disposes of the claimed `block`, which the caller has already subtracted from the space counters. */
void dispose_block(block_t block, struct location site);

/* Runs the deleter of the released adopted range `block`, after a queue has deferred it. */
void delete_adopted_block(block_t block, struct location site);

/* adopt.c */

/*
 * Promotes the tagged block that contains `ptr`, if any, keeping its group, id and step. Also waits for a promotion by
 * another thread. Returns false if the interceptor is inactive, so that repeating a failed lookup is pointless.
 */
bool promote_tagged_block(const void *ptr);

/* lookup.c */

struct tagged_block;

/* Returns true to stop the iteration. `record` is valid only during the call. */
typedef bool block_visitor(const stow_record *record, struct allocation_group *group, void *context);

enum iteration_mode {
    /* Retains each group during its visit, so the visitor may call Stowage. Skips blocks allocated after the start. */
    ITERATE_CONCURRENT,
    /* Takes no lock and retains nothing. The caller must hold the allocator's locks, so that no group can close. */
    ITERATE_LOCKED
};

/*
 * Calls `visit` for each live block in `space` and its children, or in all spaces if `space` is NULL. Blocks with a
 * record come first, then tagged blocks. Intercepted blocks are included.
 */
void for_each_block(const stow_space *space, enum iteration_mode mode, block_visitor *visit, void *context);

/*
 * Tells the iterations in progress that `block` is being promoted. Returns the promotion's number, which must become
 * the deleter's context. Requires LOCK_ADOPTION.
 */
uintptr_t record_promotion(const struct tagged_block *block);

/* Diagnoses and reports `ptr`, which is not the start of a live block. Never returns STOW_OK. */
stow_status report_invalid_pointer(const void *ptr, const char *action, struct location site);

/* Reports the use of `found`, which the program has released and which only nested adopted ranges retain. */
stow_status report_released_enclosing_block(const struct found_block *found, const char *action, struct location site);

/* Diagnoses and reports `size` bytes at `ptr`, which are in Stowage's memory but not within one live block. */
stow_status report_invalid_range(const void *ptr, size_t size, const char *action, struct location site);

/* Finds the live block that starts at `ptr`, promoting it if it is tagged. Otherwise reports the misuse. */
static inline stow_status find_block_by_start(const void *ptr, const char *action, struct location site,
                                              struct found_block *found)
{
    if (likely(find_live_block(ptr, found) && found->data == ptr) ||
        (promote_tagged_block(ptr) && find_nested_live_block(ptr, found) && found->data == ptr))
        return STOW_OK;
    stow_status status = report_invalid_pointer(ptr, action, site);
    if (status == STOW_OK)
        __builtin_unreachable();
    return status;
}

/* check.c */

/*
 * Verifies the header and guard of `found`, for which the caller holds a reference and has begun a record update. On
 * corruption or failure, ends the update, reports the error and returns its status.
 */
stow_status verify_block_during_update(const struct found_block *found, const char *action, struct location site);

/*
 * Verifies the live blocks with ids below `id_limit`, and the quarantined blocks, of `pool` or, if it is NULL, of every
 * pool. Reports each fault, and returns the status of the first.
 */
stow_status check_pool_blocks(const struct pool *pool, uint64_t id_limit, const char *action, struct location site);

/*
 * Counts the temporary references that check_pool_blocks() takes, so that a reallocation can wait for one instead of
 * treating the block as shared. Blocks share counters by hash.
 */
struct check_reference_counters {
    _Atomic uint64_t acquired_count, released_count;
};

struct check_reference_counters *get_check_reference_counters(block_t block);

/* Balances the counters in a forked child, where the threads that were checking blocks do not exist. */
void reset_block_checks_after_fork(void);

#endif
