/*
 * Accounting: what is known about each block, and the totals for each label and space.
 *
 * Glossary:
 *   record            A block's 32 bytes of host metadata: id, reference count, size, step and allocation group.
 *   allocation group  The attributes that many blocks share (space, label, site, region and the kept flag), and totals.
 *   space             A name and a counter on top of a pool. Child spaces share the pool of their root.
 *   thread heap       All that a thread needs to allocate without a lock: bins, groups, counters and block ids.
 *   slack             How far a thread's counter may change before it must be flushed to the space's counter.
 *   charge            One block's change to the counters of a space and its ancestors.
 *   header, guard     The bytes before and after a block's data, which reveal an underflow or overflow.
 *   event             A notification or fault that this layer passes to the layers above it.
 *
 * The fast path of stow_alloc() takes no lock and writes no shared memory, because one shared counter would cost
 * several times the entire allocation as soon as two threads use it:
 *   1. The addresses of the label and file, and the line, select a group in the thread heap's cache.
 *   2. The size selects a size class, whose bin provides a free block.
 *   3. The thread's counter is increased, within its slack.
 *   4. The header and guard are written, and the record is published with the thread's next id.
 * If a step fails, the slow path starts again from the beginning. A release finds the record through the address map,
 * checks the header and guard, and drops the reference with one compare-and-swap, so that a race on the last reference
 * is reported instead of freeing the block twice.
 */
#ifndef STOWAGE_ACCOUNTING_H
#define STOWAGE_ACCOUNTING_H

#include <stowage/view_abi.h>

#include "accounting/group.h"

/* Time steps. `current_step` equals `elapsed_steps` until stow_set_step() skips ahead. */

INTERNAL _Atomic uint64_t current_step, elapsed_steps;
INTERNAL _Atomic bool step_was_set;

/* The largest gap that stow_set_step() has made. No step has a number strictly between these two. */
INTERNAL _Atomic uint64_t longest_jump_from, longest_jump_to;

/* A block stores only the bits of its step that are in `mask`. Returns the latest step that matches `low_bits`. */
static inline uint64_t expand_truncated_step(uint64_t low_bits, uint64_t mask)
{
    uint64_t now = load_relaxed(&current_step), step = now - ((now - low_bits) & mask);
    if (likely(step >= load_relaxed(&longest_jump_to)))
        return step;
    uint64_t from = load_relaxed(&longest_jump_from);
    return step > from ? from - ((from - low_bits) & mask) : step;
}

/*
 * Records. A record is live while it has references. It keeps its contents after the last release, so that a double
 * free can be reported with the block's name.
 *
 * An overflow can destroy a header, and reading a device header costs a transfer, so no decision is based on the
 * header. A reader that holds no reference loads `state` before and after the other fields, and trusts them if the id
 * is unchanged. The id shares a word with the reference count, so one compare-and-swap both takes a reference and
 * proves that it is to the right block.
 */

struct record {
    _Atomic uint64_t state;          /* Low half of the id, then the reference count. */
    _Atomic uint64_t id_and_step;    /* High half of the id, then the low half of the step. */
    _Atomic uint64_t size_and_flags; /* The size, then 16 bits of RECORD_ flags. */
    _Atomic(struct allocation_group *) group;
};

static_assert(sizeof(struct record) == RECORD_SIZE, "the pool allocates RECORD_SIZE bytes for each record");

enum {
    RECORD_ALIGNMENT_MASK = 0x1f, /* The base-2 logarithm of the alignment. */
    RECORD_STALE_HEADER = 0x20,   /* The block's header differs from what a new block would get. */
    RECORD_HAS_REF_SITES = 0x40,  /* The debug layer has reference sites for the block. */
    RECORD_MAY_ENCLOSE = 0x80, /* An adopted subrange may hold a reference, or the interceptor needs a release event. */
    RECORD_QUEUED = 0x100,     /* Work in a queue may be using the block. */
    RECORD_UNORDERED = 0x200,  /* A release outside stream order occurred, so any kernel may be using the block. */
    RECORD_UPDATER_MASK = 0xfc00 /* Identifies the process that is updating the record, or is 0. */
};

static inline struct record *get_span_record(const struct span *span, size_t index)
{
    return (struct record *)span->records + index;
}

static inline struct record *get_block_record(block_t block)
{
    return get_span_record(get_block_span(block), get_block_index(block));
}

static inline bool is_block_adopted(block_t block)
{
    return get_block_span(block)->size_class == CLASS_ADOPTED;
}

static inline uint32_t get_ref_count(uint64_t state)
{
    return (uint32_t)state;
}

/* Returns true if the state `current` is live and has the same id as the state `previous`. */
static inline bool is_same_live_block(uint64_t current, uint64_t previous)
{
    return current >> 32 == previous >> 32 && get_ref_count(current) > 0;
}

static inline uint64_t pack_size_and_alignment(size_t size, size_t alignment)
{
    return (uint64_t)size << 16 | (uint64_t)__builtin_ctzll(alignment);
}

static inline size_t unpack_size(uint64_t size_and_flags)
{
    return size_and_flags >> 16;
}

static inline size_t get_record_size(const struct record *record)
{
    return unpack_size(load_acquire(&record->size_and_flags));
}

static inline uint64_t get_record_id(const struct record *record, uint64_t state)
{
    return load_acquire(&record->id_and_step) >> 32 << 32 | state >> 32;
}

static inline size_t get_record_alignment(const struct record *record)
{
    return (size_t)1 << (load_relaxed(&record->size_and_flags) & RECORD_ALIGNMENT_MASK);
}

/* The caller must hold a reference. */
static inline stow_space *get_record_space(const struct record *record)
{
    return load_acquire(&load_acquire(&record->group)->space);
}

static inline void publish_record(struct record *record, struct allocation_group *group, uint64_t id,
                                  uint64_t size_and_flags)
{
    ASSERT(get_ref_count(load_relaxed(&record->state)) == 0 && group->owner && id != 0);
    store_release(&record->group, group);
    store_release(&record->size_and_flags, size_and_flags);
    store_release(&record->id_and_step, id >> 32 << 32 | (uint32_t)load_relaxed(&current_step));
    store_release(&record->state, id << 32 | 1);
}

/* A snapshot of a live block. Unless the caller holds a reference, the block may have been released since. */
struct found_block {
    block_t block;
    uint64_t state;
    char *data;
    size_t size;
};

/* Returns true, and fills in `*found`, if a live block of `span` contains `ptr`. */
ALWAYS_INLINE bool find_live_block_in_span(const struct span *span, const void *ptr, struct found_block *found)
{
    size_t index;
    if (!find_block_index(span, ptr, &index))
        return false;
    const struct record *record = get_span_record(span, index);
    found->block = make_block(span, index);
    found->state = load_acquire(&record->state);
    found->data = get_span_block_data(span, index);
    found->size = get_record_size(record);
    size_t offset = (uintptr_t)ptr - (uintptr_t)found->data;
    return (offset < found->size || offset == 0) && is_same_live_block(load_acquire(&record->state), found->state) &&
           get_ref_count(found->state) > 0;
}

/*
 * Returns true if a user-defined space uses the block at `data` as a chunk. Such a block is not a leak: that space's
 * pool owns it, and the blocks inside it are checked instead.
 */
bool is_used_as_chunk(const char *data, size_t size);

static inline bool has_enclose_flag(const struct record *record)
{
    return load_acquire(&record->size_and_flags) & RECORD_MAY_ENCLOSE;
}

/* Returns true if an adopted range inside `block` holds a reference to it. */
bool has_adopted_subrange(block_t block);

bool find_nested_live_block(const void *ptr, struct found_block *found);

/* Finds the innermost live block that contains `ptr`. If the lock-free lookup misses, confirms with the tree. */
ALWAYS_INLINE bool find_live_block(const void *ptr, struct found_block *found)
{
    size_t index;
    bool needs_tree_lookup = false;
    const struct span *span = guess_block_span(ptr, &index, &needs_tree_lookup);
    if (likely(span && find_live_block_in_span(span, ptr, found)))
        return true;
    return (span || needs_tree_lookup) && find_nested_live_block(ptr, found);
}

/* Fills in every field of `*out` except `data` and `size`. */
ALWAYS_INLINE void read_record_attributes(const struct span *span, const struct record *record, uint64_t state,
                                          const struct allocation_group *group, stow_record *out)
{
    uint64_t id_and_step = load_acquire(&record->id_and_step);
    out->step = expand_truncated_step(id_and_step, UINT32_MAX);
    out->id = id_and_step >> 32 << 32 | state >> 32;
    out->refs = get_ref_count(state);
    out->flags = (uint32_t)load_acquire(&group->kept) * STOW_RECORD_KEPT |
                 (uint32_t)(span->size_class == CLASS_ADOPTED) * STOW_RECORD_ADOPTED;
    out->label = load_acquire(&group->label);
    out->space = load_acquire(&group->space);
    set_record_site(out, load_acquire(&group->site));
    out->region = load_acquire(&group->region);
    out->base = load_acquire(&span->base);
    out->base_size = load_acquire(&span->base_size);
}

/* Copies the record of `block` to `*out`, whether or not it is live. Does not detect concurrent changes. */
static inline void read_record(block_t block, uint64_t state, const struct allocation_group *group, stow_record *out)
{
    out->data = get_block_data(block);
    out->size = get_record_size(get_block_record(block));
    read_record_attributes(get_block_span(block), get_block_record(block), state, group, out);
}

/* Copies the block that had `state` to `*out` and returns its group. Returns NULL if that block has been released. */
ALWAYS_INLINE struct allocation_group *describe_live_block(block_t block, uint64_t state, stow_record *out)
{
    const struct record *record = get_block_record(block);
    for (struct allocation_group *group; (group = load_acquire(&record->group));) {
        read_record(block, state, group, out);
        if (likely(load_acquire(&record->group) == group))
            return is_same_live_block(load_acquire(&record->state), state) ? group : NULL;
    }
    return NULL;
}

/* Like describe_live_block(), but keeps the strings in `*out` valid until release_allocation_group(result). */
struct allocation_group *describe_and_retain_live(block_t block, uint64_t state, stow_record *out);

/* Like describe_and_retain_live(), for a released block. Returns NULL if its group has been closed. */
struct allocation_group *describe_and_retain_released(block_t block, stow_record *out);

/*
 * Like describe_and_retain_live(), for a block whose last reference the caller dropped but that its group still counts.
 */
struct allocation_group *describe_and_retain_claimed(block_t block, stow_record *out);

/* Drops a reference that kept `group` from being closed. `group` may be NULL. */
void release_allocation_group(struct allocation_group *group);

/*
 * Adds a reference to the block that had `*state`, and updates `*state`. Returns false if the reference count would
 * overflow, or if the block has been released, in which case `*state` becomes 0.
 */
static inline bool try_retain_record(struct record *record, uint64_t *state)
{
    uint64_t current = *state;
    while (is_same_live_block(current, *state) && get_ref_count(current) < UINT32_MAX) {
        if (compare_exchange_acq_rel(&record->state, &current, current + 1)) {
            *state = current + 1;
            return true;
        }
    }
    *state = is_same_live_block(current, *state) ? current : 0;
    return false;
}

/*
 * An update checks or rewrites a block's header, or moves the block to another group. Only one thread at a time may
 * update a record. The exclusion is a marker in the record instead of a lock, because an update calls the backend's
 * `copy`, which may call Stowage. A check skips a marked record, and other updates wait for it.
 */
bool try_begin_record_update(struct record *record);
void begin_record_update(struct record *record);
void end_record_update(struct record *record);

/* Charges: counting a block in its space and all ancestor spaces, subject to their limits. */

/* The attributes of a block that the counters need. */
struct counted_block {
    stow_space *space; /* NULL if there is no block. */
    size_t bytes;
    /* For an adopted subrange: the space of the enclosing block, which already counts these bytes. Otherwise NULL. */
    const stow_space *enclosing;
};

/* `block` must be live, or the caller must have dropped its last reference. */
struct counted_block describe_counted_block(block_t block);

/*
 * A change to the counters, in which `after` replaces `before`. An allocation has no `before`, and a release has no
 * `after`. Removing a block may raise EVENT_PEAK, whose handler reads the groups. The caller must therefore hold no
 * lock, and leave `before` in its group until reserve_charge() or, for a release, commit_charge() has returned.
 */
struct charge {
    struct counted_block before, after;
    unsigned reserved_mask; /* Bit N is set if the growth is reserved in the Nth ancestor of `after.space`. */
};

/* Reserves the growth in every space that has a limit. Returns NULL, or the space whose limit would be exceeded. */
const stow_space *reserve_charge(struct thread_heap *heap, struct charge *charge);

void cancel_charge(const struct charge *charge);

/* Needs no prior reserve_charge() if no space grows. `heap` may be NULL. */
void commit_charge(struct thread_heap *heap, const struct charge *charge);

/*
 * The fast path of reserve_charge() and commit_charge(). `count` is 1 for an allocation, -1 for a release, with
 * negative `bytes`, or 0 for a resize. Returns false, with nothing changed, if the slack would be exceeded.
 */
ALWAYS_INLINE bool try_charge_thread(struct thread_counter *local, int64_t bytes, int64_t count)
{
    if (count > 0 || (count == 0 && bytes > 0))
        return try_increase_counters(local, bytes, count);
    if (!can_decrease_counters(local, -bytes))
        return false;
    decrease_counters(local, -bytes, -count);
    return true;
}

/* Enables EVENT_PEAK. The handler must raise the `peak_event_threshold` of the space's counter. */
void enable_peak_events(bool is_enabled);

/* Events: this layer notifies the higher layers through one registered callback. */

enum event_kind {
    EVENT_START,   /* A thread's first call. The first in the process precedes any block. */
    EVENT_STEP,    /* A step is about to end. */
    EVENT_PEAK,    /* The live bytes of `space` exceed its peak event threshold. */
    EVENT_EXIT,    /* The process is exiting, and the leak report follows. */
    EVENT_PROTECT, /* A block is about to get a guard page. */

    FIRST_FAULT,
    FAULT_FOREIGN = FIRST_FAULT, /* `ptr` is not tracked. */
    FAULT_INTERIOR,              /* `ptr` is inside or just past `block`. */
    FAULT_RELEASED,              /* Use of a released block. `block` is NULL if it is no longer known. */
    FAULT_OVERRUN,               /* The guard byte at `offset` from the data was overwritten. */
    FAULT_UNDERRUN,              /* The header byte at `offset` from the data was overwritten. */
    FAULT_WRITE_AFTER_FREE,      /* The byte at `offset` in a released block was overwritten. */
    FAULT_RANGE,                 /* `size` bytes at `ptr` exceed `block`, or raw memory if `block` is NULL. */
    FAULT_OUT_OF_MEMORY,         /* Allocating `size` bytes for `label` in `space` failed for `cause`. */
    FAULT_LIMIT,                 /* That allocation would exceed the limit of `limited_space`. */

    /* These set `view`, and `block` if it is known. */
    FAULT_VIEW_NEGATIVE, /* An extent is negative. */
    FAULT_VIEW_OVERFLOW, /* The size of the view overflows. */
    FAULT_VIEW_SIZE,     /* `size` bytes at `ptr` exceed the block, or `ptr` is NULL. */
    FAULT_VIEW_USE,      /* `access` does not match the bounds, rank or type of the view. */
    FAULT_VIEW_STALE,    /* `access` is valid, but the block was released or reallocated. */
    FAULT_VIEW_DEVICE,   /* `access` is valid, but is a host access to device memory. */
};

/* The site and step of a block's last release. */
struct release_info {
    const struct site *site;
    uint64_t step;
};

/* Every event has `action` and `site`, which may be zeroed. The comment on each kind names its other fields. */
struct event {
    enum event_kind kind;
    const char *action; /* The operation as a noun, such as "release" or "copy". */
    struct location site;
    const void *ptr;
    const stow_record *block;
    const struct release_info *release; /* For a released `block`, or NULL if unknown. */
    ptrdiff_t offset;
    size_t size;
    const char *label, *cause;
    const stow_space *space, *limited_space;
    const stow_view *view;
    const stow_view_fault *access;
};

/* For a fault, `callback` either aborts, or sets the last error and returns its status. */
void set_event_callback(stow_status (*callback)(const struct event *event));

/* The caller must hold no lock. */
stow_status raise_event(const struct event *event);

/* Guards: the header before a block and the guard word after it. */

/*
 * The value depends on `data`, so copying one block's guard over another's is detected. Every byte is from 0x90 to
 * 0x97, a range that text, small numbers and common fill patterns avoid.
 */
static inline uint64_t compute_guard(const char *data)
{
    return ((uintptr_t)data * HASH_MULTIPLIER & 0x0707070707070707) | 0x9090909090909090;
}

static inline stow_header *get_block_header(char *data)
{
    return (stow_header *)data - 1;
}

/* Threads that share a block race on `refs`. It is only informational: the record has the authoritative count. */
static inline void set_header_refs(char *data, uint32_t refs)
{
    __atomic_store_n(&get_block_header(data)->refs, refs, __ATOMIC_RELAXED);
}

static inline stow_header make_header(const char *data, const char *label, size_t size, uint32_t refs)
{
    uint64_t guard = compute_guard(data);
    return (stow_header){label, size, refs, (uint32_t)(guard >> 32), guard};
}

/* Writes the header and guard of a new block in the host space. */
static inline void write_host_guards(char *data, const char *label, size_t size)
{
    uint64_t guard = compute_guard(data);
    *get_block_header(data) = make_header(data, label, size, 1);
    memcpy(data + size, &guard, sizeof guard);
}

static inline bool are_host_guards_intact(char *data, const char *label, size_t size)
{
    const stow_header *header = get_block_header(data), expected = make_header(data, label, size, 0);
    uint64_t actual_guard;
    memcpy(&actual_guard, data + size, sizeof actual_guard);
    return actual_guard == expected.guard && header->guard == expected.guard && header->size == size &&
           header->label == label && header->check == expected.check;
}

/* Returns true if `block` has a header that the host can read and write directly. */
static inline bool are_guards_host_accessible(block_t block)
{
    const struct pool *pool = get_block_pool(block);
    return !is_block_adopted(block) &&
           (pool == &host_pool || (!pool->is_keyed && backend_is_memory_valid(&pool->backend)));
}

/* Writes the header and guard of `block`, in any space. No other thread may have a reference to it. */
bool write_guards(block_t block, const char *label, size_t size, struct failure *failure);

/* Builds the header and guard in `bytes`, and sets `pieces` to the two copies that write them to a keyed `block`. */
void prepare_guard_copies(block_t block, const char *label, size_t size, char bytes[DEVICE_PREFIX_SIZE],
                          stow_piece pieces[2]);

/* `block` must be live, and the caller must have called begin_record_update(). */
bool rewrite_block_header(block_t block, const char *label, uint32_t refs, struct failure *failure);

struct guard_inspection {
    bool is_corrupt;
    ptrdiff_t offset; /* Offset from the data of the nearest overwritten byte. */
    uint32_t refs;    /* The reference count in the header. */
};

/* Compares the header and guard of `block` with their expected values. Returns false if reading them fails. */
bool inspect_guards(block_t block, struct guard_inspection *result, struct failure *failure);

stow_status raise_guard_corruption(const struct guard_inspection *inspection, const stow_record *block,
                                   const char *action, struct location site);

/* Returns the nonzero key under which a keyed pool stores a freed block with this header. */
static inline uint64_t compute_header_key(const struct allocation_group *group, size_t size, size_t alignment)
{
    return mix_hash(group->label_hash, pack_size_and_alignment(size, alignment)) | 1;
}

/*
 * Callbacks for blocks with RECORD_QUEUED. Queues are in a higher layer, which sets `queue_callbacks` before it marks
 * any block.
 */

struct queue_callbacks {
    /* Waits for any queue that has yet to write the header of `block`. */
    bool (*wait_for_header)(block_t block, struct failure *failure);

    /* Offers a released `block` to the queues. Returns true if one takes it, to free it when its work is complete. */
    bool (*take_block)(block_t block);
};

INTERNAL _Atomic(const struct queue_callbacks *) queue_callbacks;

static inline bool is_block_queued(block_t block)
{
    return load_acquire(&get_block_record(block)->size_and_flags) & RECORD_QUEUED;
}

/* The caller must hold a reference to `block`. */
static inline bool wait_for_queued_header(block_t block, struct failure *failure)
{
    return likely(!is_block_queued(block)) || load_acquire(&queue_callbacks)->wait_for_header(block, failure);
}

static inline bool try_defer_to_queue(block_t block)
{
    return unlikely(is_block_queued(block)) && load_acquire(&queue_callbacks)->take_block(block);
}

/* Call this before a release outside stream order, which gives no information about the kernels that use `block`. */
static inline void mark_unordered_release(block_t block)
{
    if (get_block_pool(block)->backend.ops.queue_copy && get_block_pool(block)->backend.ops.synchronize)
        atomic_fetch_or_explicit(&get_block_record(block)->size_and_flags, RECORD_UNORDERED, memory_order_relaxed);
}

/* The live bytes and block count of one label in a space. */
struct holder {
    char label[160];         /* Truncated to fit. */
    const struct site *site; /* Of one of the groups with `label`, to resolve unlabelled blocks. */
    size_t bytes, count;
};

/*
 * Fills `holders` with up to `max_count` labels, largest first, and returns the number of labels that have live blocks.
 * Does not allocate. Takes time proportional to the number of labels, not of blocks.
 */
size_t find_largest_holders(const stow_space *space, struct holder *holders, size_t max_count);

/* Returns SIZE_MAX if `space` has no limit. */
size_t get_space_limit(const stow_space *space);

#endif
