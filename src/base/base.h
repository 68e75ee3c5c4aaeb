/*
 * Locks, metadata memory, containers, strings and settings. Unless a function says otherwise it does not call
 * malloc(), so it can run inside an intercepted malloc().
 *
 * Glossary:
 *   metadata       Memory for the library's own data structures, obtained from mmap().
 *   array          A growable array in metadata memory.
 *   sparse array   A huge array of atomic words that is backed by memory only where it is written.
 *   string buffer  A fixed-size output buffer that is flushed to a stream or descriptor, or else truncated.
 *   failure        A status and a cause, passed up to the public function that sets the thread's last error.
 *   thread state   The per-thread data of the library, which a later thread reuses.
 *   checker        AddressSanitizer, LeakSanitizer or Valgrind's memcheck.
 *   scan           The reachability analysis that finds orphans.
 */
#ifndef STOWAGE_BASE_PRIVATE_H
#define STOWAGE_BASE_PRIVATE_H

#include <stdio.h>
#include <stowage/base.h>
#include <stowage/error.h>
#include <string.h>
#include <sys/types.h>
#include <time.h>

#include "base/compiler.h"
#include "format/format.h"

/* Assertions on the library's internal invariants, enabled by STOWAGE_ASSERTS. */

#ifdef STOWAGE_ASSERTS
#define ASSERTS_ENABLED true
#else
#define ASSERTS_ENABLED false
#endif

/* When assertions are disabled, `condition` is still compiled, so that it stays valid, but is never evaluated. */
#define ASSERT(condition) \
    (!ASSERTS_ENABLED || likely(condition) ? (void)0 : report_assertion_failure(#condition, __FILE__, __LINE__))

/* Prints `condition` with its source location and aborts. Does not allocate. */
[[noreturn]] void report_assertion_failure(const char *condition, const char *file, int line);

/* Returns CLOCK_MONOTONIC in microseconds. */
static inline uint64_t get_monotonic_time_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/* Locks. All mutexes of the library are in one table, so that fork() can acquire them all. */

#define ARENA_LOCK_COUNT 16

/* Locks must be acquired in this order. A thread must not run user code while it holds one. */
enum lock_id {
    LOCK_RECORDER,                            /* The recorder's history. */
    LOCK_QUEUES,                              /* The pending copies of each queue, and the pinned ranges. */
    LOCK_HANDLER,                             /* The error handler and its context. */
    LOCK_HOST,                                /* Initialization of the host pool. */
    LOCK_SPACES,                              /* The table of spaces, and the loaded backend modules. */
    LOCK_ADOPTION,                            /* Adoption, from overlap check to publication; tag updates. */
    LOCK_THREADS,                             /* The list of thread states. */
    LOCK_DEBUG,                               /* Quarantines and reference sites. */
    LOCK_GROUPS,                              /* Allocation groups and shared strings. */
    LOCK_STACKS,                              /* Loaded modules and symbolized sites. */
    LOCK_IDS,                                 /* The next block id, and the id batch of each thread heap. */
    LOCK_COUNTERS,                            /* The thread counter lists and limits of spaces. */
    LOCK_POOLS,                               /* The list of thread caches, and draining another thread's cache. */
    LOCK_ARENA,                               /* The first of ARENA_LOCK_COUNT arena locks. */
    LOCK_MAP = LOCK_ARENA + ARENA_LOCK_COUNT, /* The interval tree, and writes to the address map. */
    LOCK_SPANS,                               /* The free lists of spans. */
    LOCK_SETTINGS,                            /* Loading the settings. */
    LOCK_ROOTS,                               /* The root regions registered with leak checkers. */
    LOCK_METADATA,                            /* Metadata memory. */
    LOCK_COUNT
};

void acquire_lock(enum lock_id lock);
void release_lock(enum lock_id lock);

/* Like pthread_once(), but runs `initialize` under `lock`, so that a forked child never sees it partly done. */
void run_once(_Atomic bool *is_done, enum lock_id lock, void (*initialize)(void));

/* Outside the library, this returns true only in a signal handler that interrupted the library. */
bool is_any_lock_held(void);

bool is_lock_held(enum lock_id lock);

/* Returns true if acquiring `lock` now would violate the lock order. */
bool is_lock_or_later_held(enum lock_id lock);

#define ASSERT_LOCKED(lock) ASSERT(is_lock_held(lock))

/* Use before any call that may run user code. Fork handlers of other libraries are exempt. */
#define ASSERT_UNLOCKED() ASSERT(!is_any_lock_held() || is_fork_in_progress())

/*
 * Between these calls, fork() waits for up to 100 ms. They protect a libc lock that a child could inherit in the locked
 * state, and that must not be acquired while a Stowage lock is held.
 */
void block_forks(void);
void unblock_forks(void);

/*
 * Acquires every lock except LOCK_RECORDER, whose holder may be blocked on I/O. Until release_allocator_locks(),
 * acquire_lock() and release_lock() do nothing on the calling thread, and other threads can run only the fast paths.
 */
void acquire_allocator_locks(void);
void release_allocator_locks(void);

/* The pthread_atfork() handlers, which acquire every lock and then release it in both processes. */
void acquire_locks_before_fork(void);
void release_locks_in_parent(void);
void release_locks_in_child(void);

/* Returns true while a forking thread holds all locks. */
bool is_fork_in_progress(void);

/* Returns the number of forks between the initial process and the calling process. */
unsigned get_fork_depth(void);

/*
 * An asymmetric memory barrier. A fast path can store and then load without a fence of its own if the rarely executed
 * other side of the protocol calls run_process_barrier().
 */

/* Returns false before Linux 4.14, and if a sandbox denies membarrier(). */
bool is_process_barrier_available(void);

/* Returns after every running thread has executed a full barrier. Does nothing if the barrier is unavailable. */
void run_process_barrier(void);

/* Metadata memory. It comes directly from mmap(), so that Stowage can run inside malloc(). */

/* Returns zeroed memory aligned to CACHE_LINE, or NULL. free_metadata() needs the same `size`, and accepts NULL. */
void *allocate_metadata(size_t size);
void free_metadata(void *ptr, size_t size);

/*
 * Allocates `new_size` bytes, copies `used_size` bytes from `ptr`, and frees `ptr`, which may be NULL. On failure,
 * returns NULL and leaves `ptr` allocated.
 */
void *grow_metadata(void *ptr, size_t size, size_t used_size, size_t new_size);

struct empty_metadata_slabs {
    struct metadata_slab *resident, *discarded; /* The pages of `discarded` slabs are not resident. */
    size_t resident_count;
};

/*
 * Type-stable memory: it is only ever reused for objects of one type, so a stale pointer is safe to read. A new object
 * is either zeroed or retains the contents of the previous object, except for its first word.
 */
struct metadata_heap {
    size_t object_size; /* A multiple of CACHE_LINE. Initialize the other fields to zero. */
    struct metadata_slab *partial_slabs;
    struct empty_metadata_slabs empty_slabs;
};

void *allocate_typed_metadata(struct metadata_heap *heap);
void free_typed_metadata(struct metadata_heap *heap, void *object);

/* Returns a null-terminated copy of `length` bytes of `string`, or NULL. Free it with size `length` + 1. */
char *copy_to_metadata_string(const char *string, size_t length);

/* Returns zeroed, page-aligned memory that is never unmapped, or NULL. */
void *allocate_metadata_pages(size_t size);

/* Returns the physical memory behind `pages` to the system. Afterwards they read as zero, or are unchanged. */
void discard_metadata_pages(void *pages, size_t size);

/* Returns the total size of the metadata mappings, including pages that are not resident. */
size_t get_metadata_mapped_bytes(void);

/* Calls `visit` for each metadata mapping. Requires LOCK_METADATA. */
void for_each_metadata_mapping(void (*visit)(uintptr_t start, size_t size, void *context), void *context);

/*
 * A growable array in metadata memory. It never calls malloc. It takes LOCK_METADATA only to change its capacity, and
 * not at all after acquire_allocator_locks(), so a scan can use it while other threads are suspended.
 */
struct array {
    void *items;
    size_t count, capacity;
    size_t item_size;
    bool has_failed;             /* reserve_array() or append_array_item() failed, so items may be missing. */
    bool has_concurrent_readers; /* Growth never frees the old storage. See find_concurrent_array_item(). */
};

#define ARRAY_OF(type) ((struct array){.item_size = sizeof(type)})

/*
 * Grows `array->capacity` to at least `capacity`. Unused capacity is not resident. On failure, sets
 * `array->has_failed`, after which every call that needs more capacity fails too.
 */
bool reserve_array(struct array *array, size_t capacity);

static inline void *get_array_item(const struct array *array, size_t index)
{
    return (char *)array->items + index * array->item_size;
}

/* Adds an item for the caller to initialize. Returns NULL if reserve_array() fails. */
static inline void *append_array_item(struct array *array)
{
    if (unlikely(array->count == array->capacity) && !reserve_array(array, 2 * array->capacity + 64))
        return nullptr;
    return get_array_item(array, array->count++);
}

/*
 * Returns the item at `index`, first extending `array` with zeroed items if it is too short. Sets `array->item_size`,
 * so `array` may be zero-initialized. Returns NULL if metadata allocation fails; a later call may still succeed.
 */
void *get_or_extend_array(struct array *array, size_t index, size_t item_size);

/*
 * Returns the item at `index`, or NULL if `index` is beyond the capacity, without the lock that serializes writers.
 * `array->has_concurrent_readers` must be set. Items must be atomic, and are zero until they are written.
 */
ALWAYS_INLINE void *find_concurrent_array_item(const struct array *array, size_t index, size_t item_size)
{
    if (unlikely(index >= __atomic_load_n(&array->capacity, __ATOMIC_ACQUIRE)))
        return nullptr;
    return (char *)__atomic_load_n(&array->items, __ATOMIC_ACQUIRE) + index * item_size;
}

/* Frees the storage and leaves `array` empty, with the same `item_size`. */
void destroy_array(struct array *array);

/*
 * A sparse array of 2^39 words, initially zero, that uses memory only near the words that are written. Nothing is ever
 * unmapped, so readers need no lock.
 */

/* The words of a leaf are contiguous in memory, and the leaf's first index is a multiple of SPARSE_LEAF_WORDS. */
#define SPARSE_LEAF_WORDS ((size_t)1 << 17)
#define SPARSE_FAN_OUT ((size_t)1 << 11)
#define SPARSE_NODE_WORDS (SPARSE_LEAF_WORDS * SPARSE_FAN_OUT)
#define SPARSE_WORDS (SPARSE_NODE_WORDS * SPARSE_FAN_OUT)

/* A radix tree with two levels above the leaves. */
struct sparse_array {
    _Atomic(void *) nodes[SPARSE_FAN_OUT];
};

/* Returns NULL if the leaf for `index` does not exist or `index` is out of range. */
ALWAYS_INLINE _Atomic uint64_t *find_sparse_word(const struct sparse_array *array, size_t index)
{
    if (unlikely(index >= SPARSE_WORDS))
        return NULL;
    _Atomic(void *) *leaves = load_acquire(&array->nodes[index / SPARSE_NODE_WORDS]);
    if (unlikely(!leaves))
        return NULL;
    _Atomic uint64_t *leaf = load_acquire(&leaves[index / SPARSE_LEAF_WORDS % SPARSE_FAN_OUT]);
    return likely(leaf) ? leaf + index % SPARSE_LEAF_WORDS : NULL;
}

ALWAYS_INLINE uint64_t read_sparse_word(const struct sparse_array *array, size_t index)
{
    const _Atomic uint64_t *word = find_sparse_word(array, index);
    return likely(word) ? atomic_load_explicit(word, memory_order_seq_cst) : 0;
}

_Atomic uint64_t *extend_sparse_array(struct sparse_array *array, size_t index);

/* Returns a writable word, or NULL if metadata allocation fails or `index` is out of range. */
ALWAYS_INLINE _Atomic uint64_t *get_or_create_sparse_word(struct sparse_array *array, size_t index)
{
    _Atomic uint64_t *word = find_sparse_word(array, index);
    return likely(word) ? word : extend_sparse_array(array, index);
}

/* Returns the first nonzero word at or after `*index` and updates `*index`, or returns NULL. */
_Atomic uint64_t *find_next_sparse_word(const struct sparse_array *array, size_t *index);

/*
 * Hash tables: uthash, configured to use metadata memory. An insertion can fail without aborting, so check
 * IS_IN_HASH_TABLE() after each one.
 */

static inline uint64_t mix_hash(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * HASH_MULTIPLIER;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    return hash ^ hash >> 32;
}

static inline uint64_t hash_bytes(const void *bytes, size_t length)
{
    const unsigned char *next = bytes;
    uint64_t hash = length * 0xff51afd7ed558ccd, word = 0;
    if (length < sizeof word) {
        for (size_t i = 0; i < length; i++)
            word = word << 8 | next[i];
        return mix_hash(hash, word);
    }
    for (const unsigned char *last = next + length - sizeof word;; next += sizeof word) {
        memcpy(&word, next < last ? next : last, sizeof word);
        hash = mix_hash(hash, word);
        if (next >= last)
            return hash;
    }
}

#define HASH_NONFATAL_OOM 1
#define HASH_FUNCTION(key, length, result) ((result) = (unsigned)hash_bytes(key, length))
#define uthash_malloc(size) allocate_metadata(size)
#define uthash_free(ptr, size) free_metadata(ptr, size)
#define IS_IN_HASH_TABLE(item) ((item)->hh.tbl != NULL)

#include <uthash.h>

/*
 * An insert-only hash table that any thread may read or extend without a lock. It is an array of buckets whose entries
 * begin with a `struct table_entry`. Racing threads may insert equal entries, so callers must tolerate duplicates.
 */
struct table_entry {
    struct table_entry *next;
};

typedef _Atomic(struct table_entry *) table_bucket;

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` declare a variable. */
#define FOR_EACH_IN_BUCKET(type, item, bucket) \
    for (type *item = (type *)load_acquire(bucket); item; item = (type *)((const struct table_entry *)item)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void insert_table_entry(table_bucket *bucket, struct table_entry *entry)
{
    entry->next = load_relaxed(bucket);
    while (!compare_exchange_acq_rel(bucket, &entry->next, entry))
        continue;
}

/* Linked lists: utlist, configured to use ASSERT. */

#include <utlist.h>

/* The libc assert() may call malloc(), which Stowage may be intercepting. */
#undef assert
#define assert ASSERT

/* String buffers build output in caller-provided storage, without allocating. */

/* `data` is always null-terminated. A full buffer is flushed to `stream` or `fd`, or truncated if it has neither. */
struct string_buffer {
    char *data;
    size_t length, capacity;
    FILE *stream;
    int fd;
    int error;             /* The errno of the first failed write. */
    bool has_placeholders; /* The text goes to `stowage run`, which resolves intercepted sites. */
};

struct string_buffer make_string_buffer(char *storage, size_t capacity);

/* Output goes to `stream` if it is not NULL, otherwise to `fd` if it is not negative. */
struct string_buffer make_output_buffer(FILE *stream, int fd, char *storage, size_t capacity);

/* Called at start-up. If descriptor 2 is closed now, later output to it is discarded. */
void record_initial_stderr_state(void);

void append_bytes(struct string_buffer *buffer, const char *bytes, size_t length);

/* Appends at most 255 bytes, so do not use it for user-provided strings. */
void append_format(struct string_buffer *buffer, const char *format, ...) STOW_PRINTF(2, 3);

/* Appends a user-provided `string`, escaping control characters and invalid UTF-8. */
void append_printable(struct string_buffer *buffer, const char *string);

/* Like append_printable(), but encloses `string` in double quotes and also escapes quotes and backslashes. */
void append_quoted(struct string_buffer *buffer, const char *string);

/* Formats `bytes` as "800 bytes" or "1.5 MiB = 1572864 bytes". */
void append_size(struct string_buffer *buffer, uint64_t bytes);

/* Formats `bytes` as "800 B" or "1.5 MiB". */
void append_short_size(struct string_buffer *buffer, uint64_t bytes);

/* Formats `count` and `noun` as "1 block" or "2 blocks". */
void append_count(struct string_buffer *buffer, uint64_t count, const char *noun);

/* Writes the buffered bytes in one call if possible. Returns false if this or any earlier write failed. */
bool flush_buffer(struct string_buffer *buffer);

/* Returns the largest length up to `limit` at which the longer `string` can be cut without splitting a character. */
size_t find_utf8_boundary(const char *string, size_t limit);

/* Settings, read once from the environment. */

struct settings {
    int rank;        /* -1 outside an MPI job. */
    int job_size;    /* Number of ranks, or 0 if unknown. */
    const char *job; /* A name that all ranks of the MPI job share, or NULL. */

    struct {
        bool printed, only_orphans, lists_all;
    } leaks;
    struct orphan_setting {
        bool at_exit, in_dumps;
        bool is_required; /* A gate of `stowage run` needs the result. */
        uint64_t period;  /* Steps between scans, or 0 for no periodic scan. */
    } orphans;
    int leak_exit_code; /* 0 leaves the exit status unchanged. */
    bool rank_reports_leaks;
    struct string_slice suppress, stacks;
    bool abort_on_error;

    bool pool;
    struct {
        bool automatic;
        size_t bytes;
    } cache;
    bool huge_pages;
    bool device_wait;
    struct string_slice limits; /* Parse with pop_space_limit(). */

    const char *record;      /* Path pattern of the recording, or NULL. */
    const char *system_root; /* Directory that replaces "/" for /proc and /sys, or NULL. */
    int dump_signal;         /* 0 if disabled. */
    const char *dump_path;

    bool debug;
    size_t quarantine;
    struct string_slice protect;
    uint64_t check_every, break_id, fail_nth; /* 0 if disabled. */
};

const struct settings *get_settings(void);

/* Returns true if STOWAGE_RECORD or STOWAGE_DUMP_SIGNAL is set. Does not load the settings. */
bool has_recorder_settings(void);

/* Returns true if a debug setting requires every allocation to take the slow path. */
bool has_debug_settings(void);

bool pop_space_limit(struct string_slice *limits, struct string_slice *space, size_t *bytes);

/* Appends "stowage: ", followed by the rank in an MPI job. */
void append_message_prefix(struct string_buffer *buffer);

/* Prints one line to stderr, with the message prefix and with control characters escaped. */
void print_warning(const char *format, ...) STOW_PRINTF(1, 2);

/* Errors. */

/*
 * An error that is being propagated to a caller. Lower layers fill one in instead of setting the thread's last error,
 * because a retry may still succeed.
 */
struct failure {
    stow_status status;
    char cause[512];
};

/* Both fill in `*failure` and return false, so that a caller can write `return set_failure(...)`. */
bool set_failure(struct failure *failure, stow_status status, const char *format, ...) STOW_PRINTF(3, 4);
bool set_metadata_failure(struct failure *failure);

/* Sets the calling thread's last error, escaping control characters in the message, and returns `status`. */
stow_status set_last_error(stow_status status, const char *format, ...) STOW_PRINTF(2, 3);

/* Like set_last_error(), for a `message` that is already escaped. */
stow_status set_last_error_verbatim(stow_status status, const char *message);

/*
 * Thread states. A state is never freed: a new thread reuses the state of a dead one, so the number of states is about
 * the maximum number of concurrent threads.
 */

/* Large enough for a report on a block whose label and sites consist entirely of escape sequences. */
#define MESSAGE_CAPACITY (16 * KIB)

#define MAX_HANDLER_DEPTH 64

struct thread_local_state {
    struct thread_local_state *next, *prev;
    pid_t tid;
    unsigned number; /* Creation order, from 0. */
    unsigned destructor_calls;
    bool is_exiting; /* The TLS destructor has run. Protected by LOCK_THREADS. */

    /* Recursion depth of the error handler, and the stack address of its latest entry. */
    unsigned handler_depth;
    uintptr_t handler_frame;
    char *reports[MAX_HANDLER_DEPTH]; /* One message buffer per depth, allocated on first use. */

    /* The accounting layer's thread heap, and the callback that flushes it at thread exit. */
    void *heap;
    void (*at_exit)(void *heap);

    char message[MESSAGE_CAPACITY];
};

/* Returns the calling thread's state, creating it on first use, or NULL if metadata allocation fails. */
struct thread_local_state *get_thread_state(void);

/* Calls `visit` with the thread heap of each dead thread. No new thread can reuse a heap during the call. */
void for_each_dead_thread_heap(void (*visit)(void *heap));

/* Starts a detached thread with all signals blocked. Returns 0 or an errno value. */
int start_background_thread(void *(*start_routine)(void *unused));

/*
 * Declares that the calling thread, the recorder's, never holds or modifies the program's pointers. A scan then need
 * not suspend it, so a single-threaded program can be scanned without ptrace.
 */
void exempt_thread_from_scan(void);

/* Returns the id of the exempt thread, or 0. */
pid_t get_scan_exempt_thread(void);

void reset_threads_in_child(void);

/*
 * Block moves. During a reallocation, a block's contents may belong to no live block, so a reachability scan would miss
 * the pointers in them. Threads therefore mark each move, and a scan waits until no move is in progress.
 */

/* Nesting depth of moves on this thread. A scan reads the values of other threads while they are suspended. */
INTERNAL THREAD_LOCAL volatile unsigned block_move_depth;

/* Number of waiting scans. New moves block while it is nonzero, so that a scan cannot starve. */
INTERNAL _Atomic unsigned waiting_scan_count;

void wait_for_pending_scans(void);

/* The caller must hold no lock. No hardware fence is needed, because suspending a thread acts as one. */
static inline void begin_block_move(void)
{
    if (unlikely(load_relaxed(&waiting_scan_count)))
        wait_for_pending_scans();
    block_move_depth++;
    atomic_signal_fence(memory_order_seq_cst);
}

static inline void end_block_move(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    block_move_depth--;
}

/* The memory available to the process: the cgroup limit if there is one, otherwise the node's memory. */

#define CGROUP_CAPACITY 1024

struct node_memory {
    size_t limit, headroom;       /* SIZE_MAX if unknown. */
    char cgroup[CGROUP_CAPACITY]; /* The cgroup that sets `limit`, or "" if the node does. */
};

/* Fills in `*memory` from /proc and /sys. Does not allocate. */
void read_node_memory(struct node_memory *memory);

/* Returns the number on the line of `contents` that starts with `key`, converting "kB" to bytes, or SIZE_MAX. */
size_t parse_keyed_value(const char *key, const char *contents);

/*
 * If the process has reached vm.max_map_count, writes that to `cause` and returns true. mmap() reports ENOMEM both for
 * that limit and for a lack of memory. Takes no lock and does not allocate.
 */
bool describe_mapping_limit(char *cause, size_t capacity);

/*
 * Reads up to `capacity` - 1 bytes of a small kernel file into `buffer` and returns `buffer`, which is empty on
 * failure. `path` may alias `buffer`. Takes no lock, does not allocate, and preserves errno.
 */
char *read_file_prefix(const char *path, char *buffer, size_t capacity);

/*
 * Memory checkers: annotations that let AddressSanitizer, LeakSanitizer and Valgrind's memcheck see inside the pool.
 * Each checker is detected at run time, and the annotations do nothing if none is present.
 */

/* Returns true if a checker validates every memory access. */
bool is_memory_checker_active(void);

/* Returns true if a checker is present that aborts on clone(), or whose internal locks a scan would need. */
bool is_scan_blocked_by_checker(void);

/*
 * Returns true if AddressSanitizer forbids access to the host address `ptr`, as it does for freed heap memory and for
 * the frames of returned functions on its fake stack. Takes no lock.
 */
bool is_poisoned_by_asan(const void *ptr);

/* Makes the checker report any access to the range. */
void mark_memory_inaccessible(const void *ptr, size_t size);

/* Makes the range accessible and marks its contents as initialized. */
void mark_memory_defined(const void *ptr, size_t size);

/* Make the block accessible or inaccessible, and let memcheck record its allocation and free stacks. */
void notify_checker_of_allocation(const void *data, size_t size, bool is_initialized);
void notify_checker_of_free(const void *data, size_t size);

/* Makes the checker report reads of the range until it is written. */
void mark_memory_undefined(const void *ptr, size_t size);

/* LeakSanitizer scans a mapping for pointers only if it is registered. Unregister with the same `ptr` and `size`. */
void register_leak_checker_roots(const void *ptr, size_t size);
void unregister_leak_checker_roots(const void *ptr, size_t size);

/* While `is_disabled` is in effect, LeakSanitizer ignores what the calling thread allocates with malloc(). */
void set_leak_checker_disabled(bool is_disabled);

/* Like allocate_metadata(), for at most 1 KiB that is never freed and that leak checkers must scan for pointers. */
void *allocate_root_metadata(size_t size);

/* Makes AddressSanitizer call `callback` with the faulting address after printing its own report. */
void set_asan_report_callback(void (*callback)(const void *address));

#endif
