/*
 * Memory debugging: STOWAGE_DEBUG, STOWAGE_PROTECT, the triggers, and support for external memory checkers.
 *
 * The bins of a debug pool appear both empty and full to the fast paths, so every call reaches this layer without the
 * fast paths testing a flag.
 *
 * Glossary:
 *   quarantine      A FIFO of freed blocks whose reuse is delayed.
 *   poison          The bit pattern that fills a quarantined block, and that reveals a write after free.
 *   reference site  A source location that retained or released a shared block.
 *   trigger         A setting that selects one allocation, to fail it or to break on it.
 */
#ifndef STOWAGE_DEBUG_H
#define STOWAGE_DEBUG_H

#include "accounting/accounting.h"

/* The slow path for allocating and freeing a block under a debug setting, AddressSanitizer or Valgrind. */

struct debug_request {
    struct pool *pool;
    const struct pool_request *request;
    const char *label;
    bool needs_zeroing; /* The caller will zero the block. */
};

/*
 * Replaces allocate_from_pool(), and also writes the header and guard. If it fails and `allocation->block` is not 0,
 * the caller must pass that block to abandon_debug_block().
 */
bool allocate_debug_block(const struct debug_request *debug_request, struct thread_cache *cache,
                          struct pool_allocation *allocation, struct failure *failure);

/* Frees a `block` of `size` bytes that was allocated but never published. */
void abandon_debug_block(block_t block, size_t size);

/* Waits until no kernel can be using `block`. Returns false if STOWAGE_DEBUG is off or the wait fails. */
bool synchronize_for_debug_access(block_t block);

/* Returns true if the header and guard of `block` must be verified before it is freed. */
static inline bool should_check_guards(block_t block)
{
    const struct pool *pool = get_block_pool(block);
    return (pool != &host_pool && unlikely(pool->is_debug) && synchronize_for_debug_access(block)) ||
           are_guards_host_accessible(block);
}

/* Tells the memory checkers that `block` is freed. */
void notify_checker_of_release(block_t block);

/*
 * Removes `block` from its allocation group and quarantines it. Returns the status of any write-after-free found in
 * another block that was evicted to make space.
 */
stow_status free_debug_block(block_t block, struct location site);

/* Warns if STOWAGE_PROTECT matched no block. */
void warn_if_protect_unused(void);

/* Fills `block` with the poison pattern. Its backend must be available. Returns false if a copy fails. */
bool write_poison(block_t block, size_t size);

/*
 * The quarantine delays the reuse of freed blocks, so that a dangling pointer hits poison or a checker's red zone
 * instead of another block. Each pool has one, bounded by STOWAGE_QUARANTINE.
 */

/* A freed block, with the attributes that its group may since have lost. It holds a reference to each string. */
struct quarantined_block {
    block_t block;
    stow_space *space;
    const char *label, *region;
    const struct site *site;
    struct release_info release;
    unsigned fork_depth;
    bool is_poisoned;
};

/* Returns true if `block` fits within STOWAGE_QUARANTINE. */
bool can_quarantine_block(block_t block);

/* `block` must still be counted in its group. Pass the result to add_to_quarantine(). */
struct quarantined_block make_quarantine_entry(block_t block, struct location site, bool is_poisoned);

/* Verifies the blocks that are evicted to make space, and returns the first error. The caller must hold no lock. */
stow_status add_to_quarantine(const struct quarantined_block *entry, struct location site);

/* Verifies the quarantine of `pool`, or of every pool if it is NULL. Corrupted blocks are never reused. */
stow_status check_quarantines(const struct pool *pool, const char *action, struct location site);

/* Returns true if `block` is quarantined. The strings in the outputs stay valid until release_quarantine_entry(). */
bool find_quarantined_block(block_t block, struct quarantined_block *entry, stow_record *description);
void release_quarantine_entry(const struct quarantined_block *entry);

/* Returns `block` directly to its debug pool. `cache` has the same meaning as in return_to_pool(). */
void bypass_quarantine(struct thread_cache *cache, block_t block);

/* Reference sites: where each shared block was retained and released, for the leak report of STOWAGE_DEBUG. */

#define MAX_REF_SITES 16

/* Sites in order of first use. The last element accumulates all sites after the first MAX_REF_SITES - 1. */
struct ref_sites {
    size_t count;
    struct ref_site {
        const struct site *site; /* Has a stack only if the label matches STOWAGE_STACKS. */
        uint64_t retains, releases;
    } sites[MAX_REF_SITES];
};

/* The caller must hold a reference to `block`, and no lock. */
void record_ref_site(block_t block, struct location call_site, unsigned retains, unsigned releases);

static inline void record_retain_site(block_t block, struct location call_site)
{
    if (unlikely(get_block_pool(block)->is_debug))
        record_ref_site(block, call_site, 1, 0);
}

/* Call this before dropping the reference. */
static inline void record_release_site(block_t block, struct location call_site)
{
    if (unlikely(get_block_pool(block)->is_debug) && get_ref_count(load_relaxed(&get_block_record(block)->state)) > 1)
        record_ref_site(block, call_site, 0, 1);
}

/* Call this after the last reference to `block` is dropped. */
void delete_ref_sites(block_t block);

/* Merges the reference sites of the block with `id` into `*sum`. */
void collect_ref_sites(uint64_t id, struct ref_sites *sum);

/* Triggers: STOWAGE_FAIL_NTH and STOWAGE_BREAK_ID, which each select one allocation. */

/* Breaks into the debugger if the newly published `block` has the id in STOWAGE_BREAK_ID. */
void check_break_id(block_t block);

/* Warns at exit about a trigger that never fired. */
void warn_if_triggers_unused(void);

#endif
