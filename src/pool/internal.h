/* Declarations that only the files of this directory share. pool.h has the glossary. */
#ifndef STOWAGE_POOL_INTERNAL_H
#define STOWAGE_POOL_INTERNAL_H

#include <stowage/align.h>

#include "pool/pool.h"

static inline size_t get_class_alignment(unsigned size_class)
{
    return (size_t)CACHE_LINE << 2 * (size_class / CLASSES_PER_ALIGNMENT);
}

/* Returns the slab class for `footprint` and `alignment`, or CLASS_SINGLE if no slab class fits. */
static inline unsigned get_aligned_size_class(size_t footprint, size_t alignment)
{
    if (alignment > SLAB_MAX_ALIGNMENT)
        return CLASS_SINGLE;
    unsigned alignment_index = ((unsigned)__builtin_ctzll(alignment) - 5) / 2;
    size_t units = (footprint - 1) >> (6 + 2 * alignment_index);
    if (units > GRANULE >> (6 + 2 * alignment_index))
        return CLASS_SINGLE;
    return alignment_index * CLASSES_PER_ALIGNMENT + get_class_for_units(units);
}

static inline size_t get_class_stride(unsigned size_class)
{
    unsigned index = size_class % CLASSES_PER_ALIGNMENT;
    size_t units = index <= 16 ? index : (size_t)(9 + (index - 1) % 8) << ((index - 1) / 8 - 1);
    return (units + 1) * get_class_alignment(size_class);
}

/*
 * Returns true if a slab of `size_class` occupies exactly one aligned granule, so that a free finds the slab with one
 * map lookup. Slabs of other classes are packed end to end in any free range.
 */
static inline bool is_granule_class(unsigned size_class)
{
    return size_class <= 16;
}

static inline size_t get_slab_block_count(unsigned size_class)
{
    size_t stride = get_class_stride(size_class);
    return (is_granule_class(size_class) ? GRANULE : GRANULE + stride - 1) / stride;
}

static inline size_t get_slab_length(unsigned size_class)
{
    return max_size(GRANULE, get_slab_block_count(size_class) * get_class_stride(size_class));
}

static inline size_t get_extent_length(struct extent extent)
{
    return extent.end - extent.start;
}

static inline struct extent clip_extent(struct extent extent, uintptr_t start, uintptr_t end)
{
    extent = (struct extent){max_size(extent.start, start), min_size(extent.end, end)};
    return extent.start < extent.end ? extent : (struct extent){};
}

/* The arena that serves a request, and the shape of the range that a new span would need. */
struct placement {
    struct arena *arena;
    unsigned size_class;
    size_t length;
    size_t alignment;    /* Alignment of the data of block 0. */
    bool is_last_resort; /* The space is full, so any free range that fits is acceptable. */
};

/* Iterates over all pools, newest first. Pass NULL to get the first. */
struct pool *get_next_pool(const struct pool *pool);

static inline struct arena *get_large_arena(const struct pool *pool)
{
    return &pool->arenas[pool->arena_count - 1];
}

/* Returns an estimate of the total footprint of the live blocks in `pool`. */
static inline size_t get_pool_live_bytes(const struct pool *pool)
{
    size_t in_use = load_relaxed(&pool->used_bytes);
    return in_use - min_size(in_use, load_relaxed(&pool->released_bytes));
}

/* Like register_span() and unregister_span(), for a slab or single block inside the span `chunk`. */
void register_nested_span(struct span *span, const struct span *chunk);
void unregister_nested_span(struct span *span, const struct span *chunk);

/* Discards the pages that hold the records of destroyed spans. */
void discard_free_span_records(void);

/*
 * Ranges (range.c). These functions require the arena lock and never call the backend.
 *
 * If the backend can discard memory, each free range tracks its dirty extent: the complete pages that may have been
 * written since they were last discarded. Dirty ranges are reused first because they are resident.
 */

struct chunk {
    struct arena *arena;
    struct span *span;
    struct range *first_range;
    struct chunk *next, *prev;
    size_t initial_length;    /* Length of the first range allocated from the chunk. */
    size_t busy_blocks;       /* Non-host only: blocks that the program or a kernel may be using. */
    size_t discardable_bytes; /* Total of dirty free pages, empty spans and ready blocks. */
    size_t idle_bytes;        /* This chunk's contribution to `arena->idle_bytes`. */
    bool is_resizing;         /* The backend may be moving the chunk. */
    _Atomic bool has_huge_pages;
};

struct range {
    uintptr_t start, end;
    struct chunk *chunk;
    struct range *before, *after; /* Adjacent ranges in the chunk. */
    struct span *span;            /* NULL while the range is free or is being discarded. */

    bool is_free;
    struct extent dirty;
    struct {
        struct range *next, *prev;
    } free_links[METRIC_COUNT];  /* Linked only if the length by that metric is at least GRANULE. */
    struct range *older, *newer; /* Links in `arena->returnable_ranges`. */
};

static inline size_t get_range_length(const struct range *range)
{
    return range->end - range->start;
}

static inline bool is_entire_chunk(const struct range *range)
{
    return !range->before && !range->after;
}

static inline bool is_range_returnable(const struct range *range)
{
    return is_entire_chunk(range) || get_extent_length(range->dirty) > 0;
}

static inline struct chunk *get_block_chunk(block_t block)
{
    return get_block_span(block)->pooled.range->chunk;
}

/* Adds both deltas, which wrap around to subtract, to `chunk`, and recomputes its idle bytes. */
void update_chunk_counts(struct chunk *chunk, size_t busy_delta, size_t discardable_delta);

/*
 * Adds the chunk `span` to `arena` as one free range that skips the first `color_offset` bytes. Returns NULL if
 * metadata allocation fails.
 */
struct range *add_chunk_to_arena(struct arena *arena, struct span *span, size_t color_offset);

/* Removes the chunk that the free `range` covers entirely, and returns the chunk's span. */
struct span *remove_chunk_from_arena(struct range *range);

/* Returns the extent of the free `range` for `metric`. The dirty extent includes adjacent partial pages. */
struct extent get_range_extent(const struct range *range, enum range_metric metric);

/* Returns the start address for `placement` in the `metric` extent of `range`, or 0 if it does not fit. */
uintptr_t find_start_in_range(const struct range *range, enum range_metric metric, const struct placement *placement);

/* Returns an approximate best fit for `placement` among the free ranges indexed by `metric`, or NULL. */
struct range *find_free_range(enum range_metric metric, const struct placement *placement);

/*
 * Shrinks the free `range` to about `extent` and marks it used; the remainders stay free. `range->dirty` then gives the
 * pages that were dirty. Returns false, with nothing changed, if metadata allocation fails.
 */
bool allocate_range(struct range *range, struct extent extent);

/* Frees `range` and coalesces it with free neighbors. `dirty` gives the pages that may have been written. */
void deallocate_range(struct range *range, struct extent dirty);

/*
 * Moves the end of the used `range` to `end`, either shrinking it or extending it into a free neighbor. Sets
 * `*fresh_bytes` to the number of added bytes that were clean. Returns false if nothing changed.
 */
bool resize_range(struct range *range, uintptr_t end, size_t *fresh_bytes);

/*
 * Arenas (arena.c). These functions never call the backend.
 *
 * A span that becomes empty keeps its range until the range is needed: the span may be reused, and its records still
 * describe its freed blocks. The host has several arenas with separate locks to reduce contention.
 */

/* Allocates from the existing chunks of `placement->arena`. Adds the number of clean bytes taken to `*fresh_bytes`. */
bool allocate_from_arena(const struct placement *placement, struct pool_allocation *allocation, size_t *fresh_bytes);

/* Returns each of `blocks` to the arena that owns it. */
void return_to_arenas(const block_t *blocks, size_t count);

/* The remaining arena functions require the arena lock. */

/*
 * Creates a span in the free `range`, which must fit `placement`, and allocates one block from the span. Returns false
 * if metadata allocation fails.
 */
bool allocate_from_range(struct range *range, const struct placement *placement, struct pool_allocation *allocation,
                         size_t *fresh_bytes);

/* Takes up to `max_count` blocks from existing slabs, in ascending address order. Returns the number taken. */
size_t take_from_slabs(struct arena *arena, unsigned size_class, block_t *blocks, size_t max_count);

void return_to_arena_locked(block_t block);

/* Sets the unregistered `span` to cover `extent`, which must lie within its range, and registers it. */
void place_span(struct span *span, struct extent extent);

/* Frees the oldest empty spans until their ranges total at least `bytes`. Returns false if no span is empty. */
bool free_empty_spans(struct arena *arena, size_t bytes);

void free_empty_singles(struct arena *arena);

/* Discards the free pages of the oldest sparse slab. Returns false if `arena` has no sparse slab. */
bool discard_oldest_sparse_slab(struct arena *arena);

/* Thread caches (cache.c). These functions never call the backend. */

/*
 * Returns a block from the bin, refilled from the arena's slabs if it is empty, or 0. Requires `cache->has_bins` and
 * `size_class` < BIN_COUNT.
 */
block_t take_from_thread_cache(struct thread_cache *cache, unsigned size_class);

/* Pushes `block`, whose class must have a bin. If the bin is full, returns its older blocks to their arenas. */
void return_to_thread_cache(struct thread_cache *cache, block_t block);

/* Drains `current`, which must belong to the calling thread. */
void flush_thread_cache(struct thread_cache *current);

/* Records that the owner needs `bytes` of fresh memory. Drains a large cache so that any size can use its memory. */
void record_cache_growth(struct thread_cache *current, size_t bytes);

/* Drains the cache of every thread. `current` is the calling thread's cache, or NULL. */
void flush_all_thread_caches(struct pool *pool, struct thread_cache *current);

/* Chunks (chunk.c). The caller must hold no lock, because these functions may call the backend. */

/* Allocates `size` bytes from the backend. Returns a registered span of `size_class` that covers them, or NULL. */
struct span *allocate_chunk(struct pool *pool, unsigned size_class, size_t size, bool huge_pages,
                            struct failure *failure);

void deallocate_chunk(struct span *span);

/*
 * Allocates from a new chunk. The chunk has the minimum size if `placement->is_last_resort` is set or STOWAGE_POOL is
 * off.
 */
bool allocate_from_new_chunk(const struct placement *placement, const struct pool_request *request,
                             struct pool_allocation *allocation, struct failure *failure);

/*
 * Resizes the span of `block`, which no other thread may access, to at least `min_length`. Extends it into the
 * following free range, or else resizes its chunk, which may move the data.
 */
bool resize_single_block(block_t block, size_t min_length, size_t alignment);

/* Enables huge pages for the large host chunks that were created without them and have since been filled. */
void promote_filled_chunks(struct pool *pool);

/*
 * Idle memory (idle.c). The caller must hold no lock.
 *
 * Faulting in fresh pages costs many times more than reusing resident ones, so a pool keeps idle memory up to its idle
 * limit, STOWAGE_CACHE. The automatic limit starts small and grows when memory that was returned is needed again. On
 * the host it also shrinks by the amount that stays unused for DECAY_PERIOD_US.
 */

/* Initial automatic idle limit of a space whose memory type is not host. */
#define DEVICE_BASE_CACHE_SIZE (256 * MIB)

size_t get_idle_limit(const struct pool *pool);

/* Returns the idle memory that exceeds get_idle_limit() to the backend. */
void shrink_to_idle_limit(struct pool *pool);

/*
 * Called when `arena` needs `bytes` of fresh memory, which shows that the idle memory is the wrong size. Returns up to
 * 2 * `bytes` of idle memory to the backend.
 */
void shrink_for_growth(struct arena *arena, size_t bytes);

/* Calls shrink_for_growth() for the discarded pages of sparse slabs that have been faulted in again. */
void shrink_for_refills(struct arena *arena);

/* Returns all idle memory of `pool` to the backend. */
void return_all_idle_memory(struct pool *pool);

/* Records that `pool` allocated `bytes` of fresh memory, which may raise its idle limit. */
void record_pool_growth(struct pool *pool, size_t bytes);

/* Records that a single block of `length` bytes is about to become idle, which may raise the idle limit. */
void record_single_release(struct pool *pool, size_t length);

/* Returns the history entry of a recently returned host chunk that was created for `length` bytes, or NULL. */
const struct returned_chunk *find_returned_chunk(const struct pool *pool, size_t length);

/*
 * Deferred reuse (deferred_reuse.c).
 *
 * If the backend has `synchronize`, a freed block is first pending, because a kernel may still be using it. It gets a
 * sync epoch, and is reused only after a synchronization that began after the free has completed. A synchronization
 * stalls the entire device, so the pool usually allocates more memory instead, and synchronizes about once per step.
 *
 * In a keyed pool the block then becomes ready: it is indexed by the key of its header, so a step that repeats the
 * previous step gets the same blocks with their headers already written.
 */

/* List node for a pending or ready block. `span->released_nodes` has one per block. */
struct released_node {
    block_t block;
    uint64_t sync_epoch; /* Synchronization that must complete before reuse, or 0 if the block is ready. */
    struct released_node *older, *newer;
    struct key_bucket *bucket; /* Bucket for the block's key, or NULL. */
    struct released_node *next, *prev;
};

/* The state of one allocation from a non-host pool. */
struct device_search {
    struct placement placement;
    const struct pool_request *request;
    struct pool_allocation *allocation;
    bool is_recurring;   /* A block with the request's key has been freed before. */
    bool has_pending;    /* Such a block is pending now. */
    bool is_key_old;     /* The first such block was freed in an earlier step. */
    bool is_over_budget; /* The result of check_growth_budget(). */
};

/* Allocates a ready block with the key of `search->request`. Otherwise records the key's history in `*search`. */
bool take_block_with_header(struct device_search *search);

/* If `arena` has more than `retained_bytes` of ready blocks, returns the oldest to its span and returns true. */
bool evict_ready_block(struct arena *arena, size_t retained_bytes);

/* Deletes the buckets of all keys that have no block, and resets `peak_live_bytes`. */
void clear_pool_history(struct pool *pool);

bool has_pending_blocks(struct pool *pool);

/* Increments the number of completed time steps, and returns the new number. */
uint64_t advance_pool_step(void);

/* Updates `peak_live_bytes`. Returns true if the pool should reuse freed blocks before it grows for `search`. */
bool check_growth_budget(const struct device_search *search);

enum wait_target {
    WAIT_FOR_QUEUES, /* The lagging queues whose work keeps blocks from becoming pending. */
    WAIT_FOR_DEVICE
};

/* Returns true if `search` should wait for `target` instead of allocating more memory. */
bool is_wait_due(const struct device_search *search, enum wait_target target);

#endif
