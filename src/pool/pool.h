/*
 * The pool: the allocator that serves every space, and the map from an address to its block.
 *
 * Glossary:
 *   block      What the program receives: data, preceded by a header and followed by a guard.
 *   footprint  The size of a block's header, data and guard together.
 *   record     A block's RECORD_SIZE bytes of metadata, stored on the host apart from the block.
 *   chunk      One allocation from a space's backend.
 *   range      A part of a chunk, either free or used by one span. Adjacent free ranges are coalesced, so the mapping
 *              count stays low and memory freed by one size can serve another.
 *   span       An address range with an array of records: a slab, a single block, adopted memory or an entire chunk.
 *              It is unrelated to STOW_SPAN.
 *   slab       A span of equally sized blocks.
 *   granule    64 KiB: the unit of the address map, and the minimum length of a slab.
 *   arena      A set of chunks, with their ranges and spans, under one lock.
 *   bin        A per-thread stack of free host blocks of one size class.
 *   key        A hash of a device block's header, by which a freed block is found for reuse.
 *   idle       Memory that contains no block and can be returned to the backend.
 *   fresh      Memory whose pages are not yet resident. Its pages are clean; pages that were written are dirty.
 *
 * An allocation tries the thread's bin (cache.c) or, on a device, the blocks freed with the same key
 * (deferred_reuse.c). It then tries a slab or a free range of an arena (arena.c, range.c), and finally a new chunk
 * (chunk.c). idle.c decides when memory is returned to the backend.
 *
 * Lookups read spans without a lock while other threads destroy and reuse them. That is safe because a span and its
 * records are never unmapped, and are reused only for the same size class.
 */
#ifndef STOWAGE_POOL_H
#define STOWAGE_POOL_H

#include "base/base.h"
#include "spaces/spaces.h"

/*
 * Size classes.
 *
 * A size class rounds a footprint up to a stride, measured in units of the class's alignment: 64, 256, 1,024 or 4,096
 * bytes. Every stride up to 17 units has a class. Above that there are eight classes per doubling, each one unit larger
 * than a round number. An array whose size is a power of two therefore wastes no space, and equal arrays are an odd
 * number of cache lines apart, so they start in different cache sets.
 */

#define GRANULE_BITS 16
#define GRANULE ((size_t)1 << GRANULE_BITS)

/* SLAB_MAX_FOOTPRINT applies to the minimum alignment, CACHE_LINE. */
#define SLAB_MAX_FOOTPRINT (GRANULE + CACHE_LINE)
#define SLAB_MAX_ALIGNMENT (4 * KIB)

/* Values from SLAB_CLASS_COUNT upward identify the kinds of span that are not slabs. */
enum {
    CLASSES_PER_ALIGNMENT = 65,
    SLAB_CLASS_COUNT = 4 * CLASSES_PER_ALIGNMENT,
    CLASS_SINGLE = SLAB_CLASS_COUNT, /* One block that is too large or too strictly aligned for a slab. */
    CLASS_GUARDED,                   /* One block with a guard page, in a dedicated chunk. */
    CLASS_ADOPTED,                   /* One block in memory that another allocator owns. */
    CLASS_CHUNK,                     /* An entire chunk, which encloses its slabs and single blocks. */
    CLASS_RAW,                       /* Memory from stow_space_allocate(), which has no block. */
    CLASS_COUNT
};

/* Returns the class index, within one alignment, for a footprint of `units` + 1 alignment units. */
static inline unsigned get_class_for_units(size_t units)
{
    if (likely(units <= 16))
        return (unsigned)units;
    unsigned shift = 60 - (unsigned)__builtin_clzll(units - 1);
    return 8 * shift + (unsigned)((units - 1) >> shift) + 1;
}

/* Returns the class for CACHE_LINE alignment. `footprint` must be from 1 to SLAB_MAX_FOOTPRINT. */
static inline unsigned get_size_class(size_t footprint)
{
    return get_class_for_units((footprint - 1) / CACHE_LINE);
}

/* The pool treats a record as opaque, except that all-zero bytes must mean "not live". */
#define RECORD_SIZE 32

/* Bytes reserved after the data of each block. */
#define GUARD_SIZE 8

/* No space can provide a larger block, and the size field of a record is no wider. */
#define MAX_BLOCK_SIZE ((size_t)1 << 47)

/* Threads cache only the classes with CACHE_LINE alignment. Other spans use bin BIN_COUNT, which is always full. */
#define BIN_COUNT CLASSES_PER_ALIGNMENT

struct pool;
struct range;
struct released_node;

struct span {
    /* Fields that the allocation and free fast paths read. */
    _Atomic(char *) first_data;       /* Data address of block 0. */
    _Atomic size_t block_region_size; /* Length of the region from `first_data` that belongs to blocks. */
    uint64_t reciprocal;              /* 2^40 / `stride`, rounded up. 0 if the span is not a slab. */
    char *records;
    uint32_t stride;
    uint16_t block_count;
    uint16_t size_class;
    uint32_t bin;
    _Atomic(struct pool *) pool;
    _Atomic(char *) base; /* Start of the backend allocation that contains the span. */
    _Atomic size_t base_size;

    /* Address range and interval tree node. */
    _Atomic uintptr_t start, end;
    uintptr_t subtree_end;
    uint64_t serial;
    struct span *left, *right;

    struct span *next, *prev;
    struct released_node *released_nodes; /* One per block if the pool defers reuse, otherwise NULL. */

    union {
        /* For a slab or a single block. Protected by the arena lock. */
        struct {
            struct range *range;
            struct span *older, *newer; /* List links, used while the span is empty or sparse. */
            uint16_t free_count;
            uint16_t discarded_count; /* Number of free blocks whose pages are not resident. */
            bool is_sparse;
            bool was_discarded;
        } pooled;
        struct {
            char *page; /* Start of the protected page. */
            size_t slot;
        } guarded;
        struct {
            void (*deleter)(void *ptr, void *context);
            void *context;
            uint64_t enclosing_block; /* The block_t that contains this range, or 0. */
        } adopted;
    };
    uint64_t free_blocks[]; /* For a slab: a bitmap with a set bit for each free block. */
};

/* A span pointer and a block index packed into one word. 0 means no block. */
typedef uint64_t block_t;

static inline block_t make_block(const struct span *span, size_t index)
{
    return (uint64_t)(uintptr_t)span << 16 | index;
}

static inline struct span *get_block_span(block_t block)
{
    return (struct span *)(uintptr_t)(block >> 16);
}

static inline size_t get_block_index(block_t block)
{
    return (uint16_t)block;
}

static inline char *get_span_block_data(const struct span *span, size_t index)
{
    return load_acquire(&span->first_data) + index * span->stride;
}

static inline char *get_block_data(block_t block)
{
    return get_span_block_data(get_block_span(block), get_block_index(block));
}

/* Computes the index of the block whose stride contains `ptr`. Returns false if `ptr` is outside every stride. */
static inline bool find_block_index(const struct span *span, const void *ptr, size_t *index)
{
    size_t offset = (uintptr_t)ptr - (uintptr_t)load_acquire(&span->first_data);
    *index = offset * span->reciprocal >> 40;
    return offset < load_acquire(&span->block_region_size);
}

static inline bool is_in_span(const struct span *span, const void *ptr)
{
    return (uintptr_t)ptr >= load_relaxed(&span->start) && (uintptr_t)ptr < load_relaxed(&span->end);
}

static inline size_t get_span_length(const struct span *span)
{
    return load_relaxed(&span->end) - load_relaxed(&span->start);
}

/* Returns a span with no live record and no address range, or NULL if metadata allocation fails. */
struct span *create_span(unsigned size_class, struct pool *pool);

/* Sets the address range of `span`, which must not be registered in the address map. */
void set_span_range(struct span *span, char *start, size_t size, char *base, size_t base_size);

/* Sets the data address of block 0. Call set_span_range() first. */
void set_span_first_block(struct span *span, char *data);

void destroy_span(struct span *span);

/*
 * The address map finds the spans that contain an address without dereferencing the address.
 *
 * A two-level table has one entry per granule, which packs the number of spans that overlap the granule and the XOR of
 * their pointers. In the usual case of one span, the entry yields that span without a lock. Where spans nest or share a
 * granule, the lookup uses an interval tree under LOCK_MAP.
 *
 * Slabs and single blocks lie end to end inside the span of their chunk, so most granules would have several spans. To
 * avoid that, each replaces the chunk in the entries of exactly those granules whose first byte it contains. Because it
 * is at least one granule long, it appears in the entry for any of its addresses or in the next entry.
 *
 * The table ignores address bits above 48, which some GPUs use. Spans that differ only in those bits share entries.
 */

#define MAP_FANOUT ((size_t)1 << 16)

/* Spans are aligned to 64 bytes, so a span pointer shifted left by 16 leaves 22 bits for the count. */
#define MAP_COUNT_MASK (((uint64_t)1 << 22) - 1)

/* Marks a leaf whose allocation failed. Lookups in its address range use the interval tree. */
#define MAP_NO_LEAF ((uintptr_t)1)

INTERNAL _Atomic uintptr_t map_leaves[MAP_FANOUT];

static inline uint64_t load_map_entry(const void *ptr)
{
    uintptr_t leaf = load_acquire(&map_leaves[(uint16_t)((uintptr_t)ptr >> 32)]);
    if (unlikely(leaf <= MAP_NO_LEAF))
        return leaf == MAP_NO_LEAF ? MAP_COUNT_MASK : 0;
    return load_acquire((_Atomic uint64_t *)leaf + (uint16_t)((uintptr_t)ptr >> GRANULE_BITS));
}

/* Returns true if exactly one span overlaps the granule of `entry`. That span need not contain the queried address. */
static inline bool has_single_span(uint64_t entry)
{
    return (entry & MAP_COUNT_MASK) == 1;
}

static inline struct span *get_entry_span(uint64_t entry)
{
    return (struct span *)(uintptr_t)(entry >> 16);
}

/*
 * Returns the span whose block region contains `ptr`, and sets `*index`, without taking a lock. Otherwise returns NULL,
 * and sets `*needs_tree_lookup` if only the interval tree can decide.
 *
 * The caller must verify the result. An entry often refers to a neighboring span, which another thread may reuse for a
 * larger block between the loads of `first_data` and `block_region_size`. That span then appears to contain `ptr`.
 */
ALWAYS_INLINE const struct span *guess_block_span(const void *ptr, size_t *index, bool *needs_tree_lookup)
{
    uint64_t entry = load_map_entry(ptr);
    if (likely(has_single_span(entry))) {
        if (likely(find_block_index(get_entry_span(entry), ptr, index)))
            return get_entry_span(entry);
        entry = load_map_entry((const void *)((uintptr_t)ptr + GRANULE));
        if (has_single_span(entry) && find_block_index(get_entry_span(entry), ptr, index))
            return get_entry_span(entry);
    }
    *needs_tree_lookup = (entry & MAP_COUNT_MASK) > 1;
    return NULL;
}

/* A sort key in the interval tree. It stays usable as a cursor after its span is destroyed. */
struct span_position {
    uintptr_t start, end;
    uint64_t serial;
};

/* Returns a position that sorts after every span that starts at or before `ptr`. */
static inline struct span_position make_position_after(const void *ptr)
{
    return (struct span_position){(uintptr_t)ptr, 0, 0};
}

/* Registration cannot fail. Unregister a span before freeing its memory, which another thread may reuse at once. */
void register_span(struct span *span);
void unregister_span(struct span *span);

/* Iterates over the spans that contain `ptr`, innermost first. Initialize `*position` with make_position_after(ptr). */
struct span *find_next_enclosing_span(const void *ptr, struct span_position *position);

struct span *find_innermost_span(const void *ptr);

/* Iterates over all spans in address order. Initialize `*position` to zero. */
struct span *find_next_span(struct span_position *position);

/*
 * Thread caches. Each thread has one bin of free host blocks for each class with CACHE_LINE alignment.
 *
 * The owner pushes and pops without a lock or an atomic read-modify-write, yet another thread can drain the bins, for a
 * trim or because the owner is idle. The draining thread raises `floor`, runs a process-wide barrier and then reads
 * `count`. A pop decrements `count` and then reads `floor`. At least one side therefore sees the other's store.
 *
 * A bin starts with a limit of 0, which doubles whenever the bin is empty on a pop or full on a push. All limits share
 * one process-wide budget, so the total cached memory barely depends on the number of threads.
 */

/* A free block in the form that lets the fast path use it without reading its span. */
struct cached_block {
    char *data;
    void *record;
};

/* Only the owner writes `slots` and `count`. The arena lock protects writes to the other fields. */
struct bin {
    struct cached_block *slots;
    _Atomic int16_t count; /* Slots from `oldest` to `count` - 1 contain blocks. */
    _Atomic int16_t floor; /* Equals `oldest`, except while the bin is being drained. */
    _Atomic int16_t limit;
    uint8_t oldest, capacity;
};

struct thread_cache {
    struct bin bins[BIN_COUNT + 1];
    struct arena *arena;
    struct thread_cache *debug_cache; /* Holds the bins of a debug pool, so the fast path finds none. */
    struct thread_cache *next;
    size_t growth_bytes; /* Owner only: fresh bytes allocated since the bin sizes were last checked. */
    bool has_bins;

    /* Protected by the arena lock. */
    bool was_active;     /* The owner took the slow path since the last sweep for idle caches. */
    size_t budget_bytes; /* This cache's share of the bin budget. */
    unsigned budget_failures;
};

/* Pops the newest block of `size_class` into `*block`. Returns false if the bin is empty. */
ALWAYS_INLINE bool pop_cached_block(struct thread_cache *cache, unsigned size_class, struct cached_block *block)
{
    struct bin *bin = &cache->bins[size_class];
    int top = load_relaxed(&bin->count) - 1;
    store_release(&bin->count, (int16_t)top);
    atomic_signal_fence(memory_order_seq_cst);
    if (unlikely(top < load_relaxed(&bin->floor))) {
        store_release(&bin->count, (int16_t)(top + 1));
        return false;
    }
    *block = bin->slots[top];
    return true;
}

/* Reverts a successful pop_cached_block(). The bin must not have been used since. */
ALWAYS_INLINE void undo_cache_pop(struct thread_cache *cache, unsigned size_class)
{
    struct bin *bin = &cache->bins[size_class];
    store_release(&bin->count, (int16_t)(load_relaxed(&bin->count) + 1));
}

/* `index` is the `bin` field of a span. */
ALWAYS_INLINE bool has_bin_capacity(const struct thread_cache *cache, unsigned index)
{
    return load_relaxed(&cache->bins[index].count) < load_relaxed(&cache->bins[index].limit);
}

ALWAYS_INLINE void push_cached_block(struct thread_cache *cache, unsigned size_class, struct cached_block block)
{
    struct bin *bin = &cache->bins[size_class];
    int top = load_relaxed(&bin->count);
    bin->slots[top] = block;
    store_release(&bin->count, (int16_t)(top + 1));
}

/* Returns the cache whose bins the slow path uses. `cache` may be NULL. */
static inline struct thread_cache *get_slow_path_cache(struct thread_cache *cache)
{
    return cache && unlikely(cache->debug_cache) ? cache->debug_cache : cache;
}

/* Initializes the zeroed `cache`. `thread_number` selects an arena round-robin. */
void init_thread_cache(struct thread_cache *cache, struct pool *pool, unsigned thread_number);

/* Eight free lists per doubling of length, from GRANULE up to 1 TiB. */
#define FREE_LIST_COUNT 192

/* Each free range is indexed twice: by its total length and by the length of its dirty extent. */
enum range_metric {
    METRIC_TOTAL,
    METRIC_DIRTY,
    METRIC_COUNT
};

/* Segregated free lists for one metric. `occupied` has a set bit for each non-empty list. */
struct free_lists {
    uint64_t occupied[FREE_LIST_COUNT / 64];
    struct range *heads[FREE_LIST_COUNT];
};

/* `lock` protects all writes, except to `refilled_bytes`. Atomic fields may be read without it. */
struct arena {
    alignas(CACHE_LINE) struct pool *pool;
    enum lock_id lock;
    _Atomic size_t idle_bytes, sparse_bytes; /* This arena's contribution to the pool totals. */
    _Atomic size_t refilled_bytes;           /* Discarded slab bytes that were recently allocated again. */

    /* Owned by range.c. */
    struct chunk *chunks;
    _Atomic size_t chunk_count, chunk_bytes;
    struct range *returnable_ranges; /* Free ranges that can be returned to the backend, oldest first. */
    struct free_lists free_lists[METRIC_COUNT];

    /* Owned by arena.c. `empty_slabs`, `empty_singles` and `sparse_slabs` are ordered oldest first. */
    struct span *partial_slabs[SLAB_CLASS_COUNT];  /* Slabs with both free and allocated blocks. */
    struct span *empty_by_class[SLAB_CLASS_COUNT]; /* Slabs with no allocated block. */
    struct span *empty_slabs;                      /* The same empty slabs, across all classes. */
    struct span *empty_singles;
    struct span *sparse_slabs; /* Host slabs in which at least half of the blocks are free and resident. */
    size_t empty_slab_bytes;

    /* Owned by deferred_reuse.c. */
    struct released_node *ready_blocks; /* Freed blocks that keep their headers, oldest first. */
    size_t ready_bytes;
};

/* Freed blocks that a kernel may still be using. Protected by the arena lock. */
struct pending_blocks {
    struct released_node *blocks; /* Oldest first. */
    size_t count, bytes;
    uint64_t since_step;
};

#define RETURNED_CHUNK_HISTORY 64

/* History entry for a host chunk that held one large block and was recently returned to the system. */
struct returned_chunk {
    _Atomic size_t initial_length;
    _Atomic bool was_filled;
};

struct pool {
    struct backend backend;
    size_t prefix_size; /* Bytes reserved before the data of each block. */
    size_t page_size;   /* Granularity of the backend's `discard`, or 0 if it has none. */
    bool is_host;       /* True only for the built-in host space, not for a user space of type host. */
    bool is_enabled;    /* The value of STOWAGE_POOL. */
    bool is_keyed;      /* Writing a header needs a device copy, so blocks are reused by key. */
    bool needs_sync;    /* Freed blocks are reused only after a device synchronization. */
    bool has_checker;   /* The pool tells a memory checker which bytes are accessible. */
    bool is_debug;      /* A memory checker or a debug setting forces every block onto the slow path. */
    const struct settings *settings;
    struct pool *next;

    /* Optional callback that makes the debug layer return its quarantined blocks to `pool`. */
    void (*_Atomic drain)(struct pool *pool);

    /* Optional callback that makes queues return blocks whose work is complete, or all blocks if `wait` is true. */
    void (*_Atomic reclaim)(struct pool *pool, bool wait);

    /* The last arena is for large blocks. A non-host pool has one other arena, and both share a lock. */
    struct arena *arenas;
    unsigned arena_count;

    alignas(CACHE_LINE) _Atomic size_t reserved_bytes; /* Total size of all chunks, as rounded by the backend. */
    _Atomic size_t used_bytes;                         /* Total length of the spans that are not empty. */
    _Atomic size_t idle_bytes;                         /* Bytes that can be returned without a synchronization. */
    _Atomic size_t sparse_bytes;                       /* Estimate of the free, resident bytes in sparse slabs. */

    /* Owned by idle.c. */
    _Atomic size_t adaptive_bytes; /* Adaptive part of the automatic idle limit. */
    _Atomic size_t evicted_bytes;  /* Bytes returned because of the idle limit and not yet needed again. */
    _Atomic size_t min_idle_bytes; /* Minimum of `idle_bytes` since `period_start_us`. */
    _Atomic size_t growth_bytes;   /* Fresh bytes not yet offset by returning idle memory. */
    _Atomic uint64_t period_start_us;
    _Atomic int64_t peak_reserved_bytes;
    _Atomic unsigned created_chunk_count, returned_chunk_count;
    struct returned_chunk returned_chunks[RETURNED_CHUNK_HISTORY];

    /* Owned by cache.c. */
    struct thread_cache *caches; /* Protected by LOCK_POOLS. */
    _Atomic size_t bin_bytes;    /* Total bin capacity granted to all threads. */
    _Atomic uint64_t last_sweep_us;

    /* Owned by deferred_reuse.c. The arena lock protects the fields that are not atomic. */
    struct pending_blocks pending;
    struct key_bucket *buckets, *empty_buckets;
    size_t empty_bucket_count;
    _Atomic int64_t peak_live_bytes;           /* Since the last trim, sampled whenever the pool would grow. */
    _Atomic size_t released_bytes;             /* Total footprint of pending and ready blocks. */
    _Atomic size_t queued_count, queued_bytes; /* Blocks that become pending when their queue completes. */
    uint64_t started_sync_epoch, last_sync_step;
    unsigned syncs_in_step;
    _Atomic size_t bytes_at_sync_failure; /* 1 + `pending.bytes` if the last sync failed (graph capture), else 0. */
};

static inline struct pool *get_block_pool(block_t block)
{
    return load_relaxed(&get_block_span(block)->pool);
}

/* Returns the number of pool bytes that `block` occupies. */
static inline size_t get_block_footprint(block_t block)
{
    const struct span *span = get_block_span(block);
    return span->size_class < SLAB_CLASS_COUNT ? span->stride : get_span_length(span);
}

/* Returns an upper bound on the resident bytes of the host pool. Clean free pages are excluded. */
static inline size_t get_pool_touched_bytes(const struct pool *pool)
{
    return load_relaxed(&pool->used_bytes) + load_relaxed(&pool->idle_bytes);
}

/* The parameters of one allocation from a pool. */
struct pool_request {
    size_t size;
    size_t alignment;
    /*
     * In a keyed pool, a nonzero hash of the header that the block will get. A block that was freed with the same key
     * still contains that header.
     */
    uint64_t key;
    bool needs_zeroing;   /* The caller will call zero_pool_block(). */
    bool is_reallocation; /* The request comes from a reallocation, so the block is likely to grow again. */
    bool is_size_varying; /* The same label and site have requested other sizes. */
    bool never_wait;      /* Do not synchronize or free device memory unless the device is nearly full. */
};

/* The half-open address range from `start` to `end`. */
struct extent {
    uintptr_t start, end;
};

struct pool_allocation {
    block_t block;
    bool has_valid_header; /* The header and guard are already written. */

    /* Host only: the complete pages of the block are still zero, except those in `dirty`. */
    bool is_partly_clean;
    struct extent dirty;
};

/* Pools. These functions may call the backend, so the caller must hold no lock. */

/* Number of arenas in every pool except the host pool. */
#define DEVICE_ARENA_COUNT 2

/*
 * Initializes a zeroed `pool` and zeroed `arenas`, without calling the backend, so the caller may hold a lock.
 * `prefix_size` + GUARD_SIZE must not exceed the minimum alignment of any request. If `backend` has no operations yet,
 * call init_pool() again once it does.
 */
void init_pool(struct pool *pool, const struct backend *backend, size_t prefix_size,
               struct arena arenas[DEVICE_ARENA_COUNT]);
void init_host_pool(struct pool *pool, size_t prefix_size);

/* Allocates a block. If the backend is out of memory, trims the pool and retries. */
bool allocate_from_pool(struct thread_cache *cache, const struct pool_request *request,
                        struct pool_allocation *allocation, struct failure *failure);

/* Zeroes the first `size` bytes of a newly allocated block, touching as few host pages as possible. */
bool zero_pool_block(const struct pool_allocation *allocation, size_t size, struct failure *failure);

/* Frees `block`. `key` is the key of its header, or 0. `cache` is the calling thread's cache for its pool, or NULL. */
void return_to_pool(struct thread_cache *cache, block_t block, uint64_t key);

/* Frees `block` without calling the backend. `needs_sync` is false if no kernel can be using `block`. */
void add_released_block(block_t block, uint64_t key, bool needs_sync);

/* Resizes a host-accessible `block` without copying. Its data address may change. Returns false if a copy is needed. */
bool resize_pool_block(block_t block, const struct pool_request *request);

/* Drains `cache`, whose thread is exiting, and applies the idle limit. */
void flush_exiting_thread_cache(struct thread_cache *cache);

/* Drains all thread caches and returns all idle memory. `cache` is the calling thread's cache, or NULL. */
bool trim_pool(struct pool *pool, struct thread_cache *cache, struct failure *failure);

/* Synchronizes the device, and makes the blocks that were pending before the call reusable. */
bool synchronize_pool(struct pool *pool, struct failure *failure);

/* Notifies every pool that a time step has ended. */
void notify_pools_of_step(void);

/*
 * Checks the invariants of every pool, and aborts on a violation. Exists only with STOWAGE_ASSERTS. No other thread may
 * be calling Stowage.
 */
__attribute__((visibility("default"))) void stowage_private_pool_validate(void);

/*
 * Guard pages. A guarded block has a dedicated host chunk, and ends as close to a protected page as its alignment
 * allows.
 */

/* Each guard page costs two mappings, so this limit uses half of the default vm.max_map_count. */
#define MAX_GUARD_PAGES 16384

/* Returns the address of the protected page, or NULL if `block` has none. */
static inline char *get_guard_page(block_t block)
{
    const struct span *span = get_block_span(block);
    return span->size_class == CLASS_GUARDED ? span->guarded.page : NULL;
}

/* Returns false if MAX_GUARD_PAGES is reached or a system call fails. The caller must hold no lock. */
bool allocate_guarded_block(struct pool *pool, const struct pool_request *request, struct pool_allocation *allocation);

/* Makes the data pages of the guarded `block` inaccessible too. */
void protect_guarded_block(block_t block);

/* Replaces return_to_pool() for a guarded block. */
void deallocate_guarded_block(block_t block);

/* Returns the guarded block whose chunk contains `ptr`, or 0. Async-signal-safe. */
block_t find_guarded_block(const void *ptr);

#endif
