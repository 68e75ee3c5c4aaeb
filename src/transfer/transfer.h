/*
 * Copies, fills, queues and stream-ordered allocation.
 *
 * Glossary:
 *   queue            A native stream, plus the resources that are waiting for its work to complete.
 *   sequence number  The position of a unit of work in a queue. It is assigned after submission to the backend.
 *   fence            A backend event. Once it has passed, all work up to its sequence number is complete.
 *   timeline         A queue's sequence numbers and outstanding fences.
 *   capture          The recording of a stream into a graph. A graph may be launched repeatedly, so its work counts as
 *                    incomplete until the queue is destroyed.
 *   pending copy     Queued work that retains up to two blocks until it completes.
 *   use              A record that a queue's work may access a block. It does not retain the block, but delays the
 *                    reuse of the block's memory.
 *   header key       A hash of a block's header. A block reused with the same key needs no header write.
 *   staging slot     A small pinned buffer that is the source of a queued header write or fill.
 *
 * LOCK_QUEUES protects all mutable state. Unless its comment says otherwise, call a function with no lock held.
 */
#ifndef STOWAGE_TRANSFER_H
#define STOWAGE_TRANSFER_H

#include <stowage/queue.h>

#include "block/block.h"

static inline void release_queue_lock(const bool *)
{
    release_lock(LOCK_QUEUES);
}

/* Holds LOCK_QUEUES until the enclosing scope exits. */
#define LOCK_QUEUES_FOR_SCOPE() \
    acquire_lock(LOCK_QUEUES);  \
    [[gnu::cleanup(release_queue_lock), maybe_unused]] const bool queue_lock_guard = true

/* copy.c */

/* Records the bounds of the brk heap and the main thread's stack. Called once, at load time. */
void init_host_address_ranges(void);

/* Sets `*pool` to the pool of the `size` bytes at `ptr`. Reports an invalid range or a failure, naming `action`. */
stow_status find_pool_of_range(const void *ptr, size_t size, const char *action, struct location site,
                               const struct pool **pool);

/* Retains the block that contains `ptr`, with `site` as the reference's site. Returns its data, or NULL if untracked.
 */
void *retain_block_containing(const void *ptr, const char *site);

/* timeline.c */

/* The sequence number of captured work. Only close_timeline() completes it. */
static constexpr uint64_t GRAPH_SEQUENCE_NUMBER = UINT64_MAX;

/*
 * A fence covers only the sequence numbers assigned before it was created. A passed fence therefore never marks as
 * complete any work that another thread submitted after it.
 */
struct timeline {
    const struct backend *backend;
    void *native;
    uint64_t last_submitted, last_fenced, last_completed; /* Sequence numbers. */
    struct fence *fences;                                 /* Oldest first. */
    size_t fence_count;
};

/* Returns a new sequence number that covers all work submitted to `timeline` so far. */
static inline uint64_t assign_sequence_number(struct timeline *timeline)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    return ++timeline->last_submitted;
}

/* Returns the id of the active graph capture on `timeline`, or 0 if there is none. */
uint64_t get_capture_id(const struct timeline *timeline);

/* Submits `copy` to the stream. The caller assigns the sequence number afterwards. */
bool enqueue_stream_copy(const struct timeline *timeline, stow_piece copy, stow_direction direction,
                         struct failure *failure);

/* Inserts a fence after `timeline->last_submitted`, unless one exists or the backend has no fences. */
void insert_timeline_fence(struct timeline *timeline);

/* Advances `timeline->last_completed` over the fences that have passed. Never blocks. */
void poll_timeline(struct timeline *timeline);

/* Blocks until the stream is idle. Fails during a capture. */
bool wait_for_timeline(struct timeline *timeline, struct failure *failure);

/* Marks all work on `timeline` complete, including captured work. */
void close_timeline(struct timeline *timeline);

/* queue.c */

static constexpr unsigned KEY_BUCKET_COUNT = 256;
static constexpr unsigned SIZE_BIN_COUNT = 49;
static constexpr unsigned EVICTED_KEY_COUNT = 256;

/* Released blocks that a queue's work may still access. Each list is ordered oldest first. */
struct released_blocks {
    /* Blocks that this queue may reuse immediately, indexed by header key and by log2 of their capacity. */
    struct queued_block *by_key[KEY_BUCKET_COUNT], *by_size[SIZE_BIN_COUNT];
    struct queued_block *deferred; /* Not reusable until the work completes. */
    struct queued_block *in_graph; /* Used by a graph: reusable only within the same capture. */
    size_t count;                  /* The number of blocks in `by_size` and `deferred`. */
    size_t reusable_bytes;

    /* A ring buffer of the header keys that other keys overwrote most recently. */
    wchar_t evicted_keys[EVICTED_KEY_COUNT]; /* Truncated, so that the vectorized wmemchr() can search them. */
    unsigned next_evicted_index;
};

struct stow_queue {
    const stow_space *space;
    struct timeline timeline;
    bool owns_native, is_out_of_order;

    struct pending_copy *pending_copies, *graph_copies; /* Oldest first. */
    size_t pending_copy_count;                          /* The length of `pending_copies`. */
    struct staging_slot *slots;                         /* Oldest first. */
    size_t slot_count;
    struct released_blocks released;

    size_t ref_count;      /* One for the program, and one for each use. */
    pthread_t last_thread; /* The thread that last recorded a use. */
    /* The number of calls that are accessing this queue through the global list. See borrow_queue(). */
    unsigned borrower_count, borrower_fork_depth;
    bool is_closed;
    stow_queue *prev, *next;
};

/* Returns false if the backend of `queue` has no streams, so that every operation is synchronous. */
static inline bool is_queue_asynchronous(const stow_queue *queue)
{
    return queue->timeline.backend->ops.queue_copy != NULL;
}

static inline void drop_queue_reference(stow_queue *queue)
{
    ASSERT_LOCKED(LOCK_QUEUES);
    if (--queue->ref_count == 0)
        free_metadata(queue, sizeof *queue);
}

/* Waits for `queue`, then releases the resources of its work, except cached blocks up to the cache limit. */
bool wait_for_queue(stow_queue *queue, struct failure *failure);

/* Releases the resources of completed work in `queue`, except reusable blocks. Never blocks. */
void poll_queue(stow_queue *queue);

/* Installs the queue callbacks. Must precede the first use of a block from `pool`. */
void attach_queues_to_pool(struct pool *pool);

/*
 * Drops the references of all pending copies. A block with no other reference is not the program's leak, so it is
 * marked as kept. It is not freed, because the copy may still be running and the driver can no longer be queried.
 */
void abandon_pending_copies_at_exit(void);

/* Calls `visit` for each block that a pending copy retains; `block` may be NULL. Requires LOCK_QUEUES. */
void for_each_queue_retained_block(void (*visit)(const void *block, void *context), void *context);

/* async_copy.c */

struct pending_copy {
    struct pending_copy *prev, *next;
    uint64_t sequence_number;
    void *blocks[2]; /* Each non-NULL entry owns a reference. */
};

/* Retains the block that contains `ptr` until the current work in `queue` completes. Returns false if out of memory. */
bool retain_until_complete(stow_queue *queue, const void *ptr, bool in_graph);

/* Drops the references of the completed copies in `queue`. */
void finish_completed_copies(stow_queue *queue);

/*
 * Transfers to the caller up to `max_count` references to the block at `data`, from the copies in `queue` up to
 * `sequence_number`. Returns the number transferred.
 */
size_t take_pending_copy_references(stow_queue *queue, const void *data, uint64_t sequence_number, size_t max_count);

/* Unlinks and returns the oldest copy in `queue` up to `max_sequence_number`, or NULL. Requires LOCK_QUEUES. */
struct pending_copy *take_oldest_pending_copy(stow_queue *queue, uint64_t max_sequence_number);

/* Implements abandon_pending_copies_at_exit() for one unlinked `copy`. */
void abandon_pending_copy(struct pending_copy *copy);

/* staging.c */

/* Enqueues the header and guard writes of `block`, outside a capture. After a failure, some may still execute. */
bool enqueue_guard_write(stow_queue *queue, block_t block, const char *label, size_t size, struct failure *failure);

/* Enqueues a fill that uses only `queue_copy`, for memory that `queue_fill` cannot write. */
bool enqueue_fill_by_copies(stow_queue *queue, char *dst, int byte, size_t size, struct failure *failure);

void free_completed_staging_slots(stow_queue *queue);

/* Frees the staging memory of `backend` if no slot is in use. May wait for the device. */
void trim_staging_slots(const struct backend *backend);

/* reuse.c */

struct recorded_use {
    uint64_t sequence_number;
    bool is_recycling; /* The block came from this queue's released blocks, and can return to them. */
};

/*
 * Records that the current work in `queue` may access `block`, to which the caller holds a reference. `capture_id` is
 * the result of get_capture_id(). Returns false if metadata allocation fails.
 */
bool record_queue_use(stow_queue *queue, block_t block, uint64_t capture_id, struct recorded_use *use);

struct reuse_request {
    const struct pool *pool;
    size_t size;
    uint64_t key, label_hash, capture_id;
    bool can_rewrite_header; /* Allows a block with a different header key. */
    bool is_size_varying;    /* As in `struct pool_request`. */
};

struct reuse_result {
    block_t block;     /* 0 if no block is suitable. */
    bool has_same_key; /* The header and guard of `block` need no write. */
    bool is_outgrown;  /* If `block` is 0: a block with the same label was too small. */
};

/* Removes and returns a released block of `queue` that satisfies `request`. */
struct reuse_result reuse_released_block(stow_queue *queue, const struct reuse_request *request);

/* Records the first use of `block`, a new pool block of `capacity` bytes. Returns false if out of memory. */
bool begin_queue_use(stow_queue *queue, block_t block, size_t capacity);

/*
 * Follows reuse_released_block() or begin_queue_use(). If `is_written`, records that the header of `block` is queued.
 * Otherwise `block` joins the released blocks of `queue`.
 */
void record_queued_header_write(stow_queue *queue, block_t block, const struct reuse_request *request, bool is_written);

/* Returns the queue with an incomplete header write to `block`, or NULL. Requires LOCK_QUEUES. */
stow_queue *find_header_writer_queue(block_t block);

/* Takes ownership of the released `block` if it has an incomplete use. Returns false if the caller must free it. */
bool defer_queued_block_release(block_t block);

/*
 * Passes each released block whose use in `queue` is complete to its next queue or its pool. Up to `cache_limit` bytes
 * of reusable blocks stay in `queue`. Adopted ranges stay too, unless `can_run_deleters` is set.
 */
void release_completed_uses(stow_queue *queue, size_t cache_limit, bool can_run_deleters);

/* Tests whether waiting for `queue` would free a block of `pool`. Requires LOCK_QUEUES. */
bool has_released_blocks_in_pool(const stow_queue *queue, const struct pool *pool);

#endif
