/*
 * Snapshots of the live blocks, and the conservative reachability scan that finds orphans. The rules are in
 * docs/reference/tracking.md, under "Orphan search".
 *
 *   snapshot      A copy of the address and size of every live block, sorted by address.
 *   root          Memory that is assumed to be reachable: globals, thread-locals, stacks, registers, untracked memory.
 *   orphan        A live block that no chain of pointers from a root reaches.
 *   candidate     A block that would be an orphan if the scan ended now.
 *   holder path   A root, and the allocation groups through which the scan first reached a block from it.
 *   device memory The blocks of pinned, managed and device spaces. Only the program's memory can hold them.
 *   tracer        A helper process that shares the address space and suspends the other threads with ptrace.
 *
 * A scan suspends the other threads (suspend.c), takes a snapshot (snapshot.c), classifies the address space
 * (layout.c, heap.c), marks from the roots (roots.c, mark.c), resumes the threads (restart.c), and finally reads device
 * blocks. It never calls malloc, because a suspended thread may hold malloc's lock.
 *
 * Higher layers use only the first two sections of this header.
 */
#ifndef STOWAGE_SCAN_H
#define STOWAGE_SCAN_H

#include <stowage/header.h>
#include <sys/types.h>

#include "accounting/accounting.h"
#include "base/base.h"
#include "format/site.h"

/* ---- Snapshots (snapshot.c) ---- */

struct block_total {
    uint64_t bytes, count;
};

/* Whose data a range of memory contains. A driver keeps the address of every block in its tables, even a lost one. */
enum memory_owner : uint8_t {
    MEMORY_OF_PROGRAM, /* Includes libc and the OpenMP runtime, which store pointers for the program. */
    MEMORY_OF_RUNTIME,
    MEMORY_OF_UNKNOWN_OWNER
};

/* The blocks of one allocation group, which the snapshot retains until it is freed. */
struct group_snapshot {
    struct allocation_group *allocation_group;
    uint32_t index; /* In `snapshot.groups`. */
    bool kept, is_intercepted;
    bool is_on_device;          /* The host must not dereference these blocks. */
    bool needs_program_holder;  /* The program's device memory. */
    struct block_total listed;  /* The blocks in the snapshot. */
    struct block_total counted; /* The group's counters, which also include a block that realloc is moving. */

    /* Set by a scan. */
    enum memory_owner owner;
    struct block_total orphaned;
    uint32_t first_path;                 /* The first holder path that reached the group, or 0. */
    uint32_t cached_parent, cached_path; /* The last parent node and result of get_path_to_group(). */

    UT_hash_handle hh;
};

enum : uint16_t {
    SNAPSHOT_ADOPTED = 1,
    SNAPSHOT_INHERITED = 2, /* Allocated before a fork, and therefore not a leak of this process. */

    /* Set by a scan. */
    SNAPSHOT_NESTED = 4, /* Starts inside an earlier block. */
    SNAPSHOT_CHUNK = 8,  /* Contains a chunk from which a pool allocates other blocks. */
    SNAPSHOT_REACHED = 16,
    SNAPSHOT_ORPHAN = 32,
    SNAPSHOT_NEEDS_PROGRAM_HOLDER = 64, /* Device memory, or a host block that is mapped to a device. */
    SNAPSHOT_HAS_UNKNOWN_HOLDER = 128,  /* Such a block, to which MEMORY_OF_UNKNOWN_OWNER points. */
    SNAPSHOT_OF_LIBRARY = 256,          /* Such a block, which the blocks and globals of a runtime can also hold. */
    SNAPSHOT_PLACEHOLDER = 512          /* Has aliases, and no contents to scan. */
};

/* Packed, because the scan at exit adds this size for each live block to the program's peak RSS. */
struct [[gnu::packed, gnu::aligned(4)]] block_snapshot {
    uintptr_t start;
    uint64_t size : 48, flags : 16;
    uint32_t group;
};

struct snapshot {
    struct array blocks; /* Of struct block_snapshot, by ascending start and then by descending size. */
    struct array groups; /* Of pointers to struct group_snapshot. */
    struct array usages; /* Of stow_usage, by space index. */
    struct group_snapshot *group_table;
    uint64_t step;
    size_t cursor; /* The index after the last result of find_snapshot_block(). */
};

/* Requires acquire_allocator_locks(). Returns false if metadata allocation fails. Free `snapshot` in either case. */
bool take_snapshot(struct snapshot *snapshot, bool with_details);

/* `snapshot` may be zero-initialized. */
void free_snapshot(struct snapshot *snapshot);

/* Returns the block with the address and size of `record`, or NULL. Takes constant time for consecutive blocks. */
const struct block_snapshot *find_snapshot_block(struct snapshot *snapshot, const stow_record *record);

/* Returns the smallest block that begins at `start`, or NULL. */
struct block_snapshot *find_snapshot_block_at(const struct snapshot *snapshot, uintptr_t start);

/* Sets the fields of `*out` that all blocks of `group` share, and zeroes the others. */
void describe_group_snapshot(const struct group_snapshot *group, stow_record *out);

/* Describes block `index` in `*out`, except for the base allocation. `snapshot` must have been taken with details. */
void describe_snapshot_block(const struct snapshot *snapshot, size_t index, stow_record *out);

static inline struct block_snapshot *get_snapshot_block(const struct snapshot *snapshot, size_t index)
{
    return get_array_item(&snapshot->blocks, index);
}

static inline struct group_snapshot *get_snapshot_group(const struct snapshot *snapshot, size_t index)
{
    return ((struct group_snapshot **)snapshot->groups.items)[index];
}

static inline uintptr_t get_snapshot_block_end(const struct block_snapshot *block)
{
    return block->start + block->size;
}

/* ---- Running a scan (scan.c) ---- */

struct scan_options {
    uintptr_t stack; /* The lowest live address on the calling thread's stack, from GET_CALLER_STACK(). */
    bool reads_devices;
    bool with_details;        /* Passed to take_snapshot(). */
    unsigned timeout_seconds; /* 0 disables the timeout. */
};

/* A zero-initialized result has no orphans, and may be passed to free_scan_result(). */
struct scan_result {
    const char *failure; /* Why the scan has no verdict, as a clause for a message. NULL on success. */
    struct snapshot snapshot;
    struct array paths;       /* Of struct path_node. */
    uint64_t unscanned_bytes; /* Unreadable memory, which may contain pointers to the reported orphans. */
};

/* Sets SNAPSHOT_ORPHAN on each orphan, and the scan fields of each group. Free `scan` even if it fails. */
void run_scan(struct scan_result *scan, struct scan_options options);
void free_scan_result(struct scan_result *scan);

/*
 * Saves the callee-saved registers on the stack, and evaluates to the lowest address that a scan must treat as live.
 * Deeper frames are excluded, because their unused slots contain stale pointers. Use it in a small function that ends
 * with KEEP_FRAME(), which prevents a tail call from removing the frame before the scan.
 */
#ifdef __x86_64__
#define GET_CALLER_STACK() (__builtin_unwind_init(), (uintptr_t)__builtin_frame_address(0) - 5 * sizeof(void *))
#else
#define GET_CALLER_STACK() (__builtin_unwind_init(), get_stack_pointer())
uintptr_t get_stack_pointer(void);
#endif
#define KEEP_FRAME() __asm__ volatile("" ::: "memory")

/* For an exit handler: returns the lowest stack address of the caller of exit(). The frames below it are not roots. */
uintptr_t find_exit_caller_stack(uintptr_t handler_frame);

static constexpr size_t MAX_HOLDER_LINKS = 8;
static constexpr size_t ROOT_NAME_CAPACITY = 256;

/* The groups between a root and a reachable group, starting at the root. */
struct holder_path {
    bool has_gap; /* The path was too long, so the links nearest to the root are omitted. */
    size_t count;
    const struct group_snapshot *links[MAX_HOLDER_LINKS];
};

/* For both functions, `path` is a group's `first_path`. format_root_name() may call malloc, so hold no lock. */
void get_holder_path(const struct scan_result *scan, uint32_t path, struct holder_path *holders);
void format_root_name(const struct scan_result *scan, uint32_t path, char name[ROOT_NAME_CAPACITY]);

/* Makes the error handler's `context` a root, in place of the previous one. */
void set_handler_context_root(const void *context);

/* What the interceptor knows about device blocks. Each function may be NULL, and runs with other threads suspended. */
INTERNAL struct device_block_lists {
    /* OpenMP's mappings. `host` is the start of a block, or NULL if the mapped memory is in no block. */
    void (*_Atomic for_each_mirror)(void (*visit)(const void *host, const void *device, void *context), void *context);

    /* The blocks that a library such as cuBLAS allocated for one of the program's calls. */
    void (*_Atomic for_each_library_block)(void (*visit)(const void *data, void *context), void *context);

    /*
     * A block without an address, such as a CUDA array, is at a placeholder `data`. A word in [`start`, `end`) counts
     * as a pointer to it. The intervals are disjoint unless they have the same `start`.
     */
    void (*_Atomic for_each_alias)(void (*visit)(uintptr_t start, uintptr_t end, const void *data, void *context),
                                   void *context);
} device_block_lists;

void reset_scan_after_fork(void);

/* ---- Sorted arrays and address intervals (interval.c) ---- */

struct address_interval {
    uintptr_t start, end;
};

#define FOR_EACH_INTERVAL(name, ranges)                           \
    for (const struct address_interval *(name) = (ranges)->items; \
         (name) != (const struct address_interval *)(ranges)->items + (ranges)->count; (name)++)

/* A stable merge sort that takes linear time if `array` consists of a few sorted runs. May set `array->has_failed`. */
void sort_array(struct array *array, bool (*is_before)(const void *a, const void *b));

/* Returns the number of items at or below `address`. Each item starts with an address, which is the sort key. */
size_t find_upper_bound(const struct array *array, uintptr_t address);

/* Like find_upper_bound(), for a result that is known to be between `low` and `high` inclusive. */
size_t find_upper_bound_between(const struct array *array, uintptr_t address, size_t low, size_t high);

/* Appends [`start`, `end`) to `ranges`, unless that interval is empty. */
void add_address_interval(struct array *ranges, uintptr_t start, uintptr_t end);
void sort_address_intervals(struct array *ranges);

/* Sorts `ranges`, and merges the intervals that overlap or are adjacent. */
void merge_address_intervals(struct array *ranges);

/*
 * Sets `*gap` to the first part of `*rest` that the merged `ranges` do not cover, and advances `*rest` past it. Returns
 * false if there is no such part.
 */
bool find_next_uncovered_interval(const struct array *ranges, struct address_interval *rest,
                                  struct address_interval *gap);

/* ---- Reading the process's memory without faults, and without making pages resident (memory.c) ---- */

static constexpr size_t PAGES_PER_WINDOW = 512;
static constexpr size_t PAGE_WINDOW_COUNT = 8192;
static constexpr size_t MAX_READ_SIZE = 256 * KIB;

enum proc_mapping_kind {
    MAPPING_ANONYMOUS,
    MAPPING_HEAP,  /* The brk heap. */
    MAPPING_STACK, /* The main thread's stack. */
    MAPPING_FILE,
    MAPPING_DEVICE /* Device or kernel memory. A read can be slow, have side effects, or migrate pages. */
};

/* A line of /proc/PID/maps. */
struct proc_mapping {
    uintptr_t start, end;
    uint64_t offset, inode;
    enum proc_mapping_kind kind;
    enum code_role role; /* Of the mapped file. */
    bool readable, writable, executable, shared;
};

/* The cached states of PAGES_PER_WINDOW consecutive pages. */
struct page_window {
    uintptr_t number; /* The window's number plus one. 0 marks an unused entry. */
    uint8_t states[PAGES_PER_WINDOW];
};

/*
 * Caches /proc/PID/maps and /proc/PID/pagemap, which stay accurate while the other threads are suspended. The struct is
 * large, but becomes resident only in proportion to the memory that is read.
 */
struct memory_reader {
    struct array mappings;    /* Of struct proc_mapping. */
    int pagemap_fd;           /* -1 if pagemap cannot be opened. */
    bool are_threads_running; /* The mappings may change, so all reads must go through the kernel. */
    unsigned page_bits;
    uint64_t pagemap_entries[PAGES_PER_WINDOW];
    uintptr_t buffer[MAX_READ_SIZE / sizeof(uintptr_t)];
    struct page_window windows[PAGE_WINDOW_COUNT];
};

/* A prefix of an address range whose pages all have the same state. */
struct memory_run {
    size_t size;
    const uintptr_t *words; /* Valid until the next read. NULL if there is nothing to scan. */
    bool is_unreadable;     /* The run may contain pointers, but cannot be read. */
};

/* `memory` must be zeroed. Returns false if the mappings cannot be read. Close `memory` in either case. */
bool open_memory_reader(struct memory_reader *memory);
void close_memory_reader(struct memory_reader *memory);

/* Returns the mapping that contains `address`, or NULL. */
const struct proc_mapping *find_proc_mapping(const struct memory_reader *memory, uintptr_t address);

/* Reads the first run of `range`, which must be word-aligned and not empty. */
struct memory_run read_memory_run(struct memory_reader *memory, struct address_interval range);

/* Returns the word at the aligned `address`, or 0 if it is unreadable. */
uintptr_t read_word(struct memory_reader *memory, uintptr_t address);

/*
 * Like read_memory_run(), for a `range` in the device block `block`. `buffer` has MAX_READ_SIZE bytes. The space's copy
 * operation may take any lock, so the other threads must be running. A block that has been freed is unreadable.
 */
struct memory_run read_device_run(const struct block_snapshot *block, struct address_interval range, uintptr_t *buffer);

/* Copies `size` bytes at `from`, whether or not they are resident. Returns false instead of faulting. */
bool copy_process_memory(const struct memory_reader *memory, void *to, uintptr_t from, size_t size);

/* Like copy_process_memory(), for bytes within one page. Returns false if that page is not resident. */
bool copy_resident_memory(const struct memory_reader *memory, void *to, uintptr_t from, size_t size);

/* ---- Architecture-specific code, for x86-64 and AArch64 (processor.c, restart.c) ---- */

/*
 * The tracer shares the scanning thread's thread-locals, including errno and the sanitizers' state. Every function that
 * it runs must have this attribute, and call only other functions that have it.
 */
#define TRACER_CODE __attribute__((no_sanitize("address", "thread", "undefined")))

struct processor_abi {
    bool is_supported;
    size_t red_zone_size;             /* Bytes below the stack pointer that a function may use. */
    bool is_tls_below_thread_pointer; /* If so, glibc's thread control block is above the thread pointer. */
    size_t saved_register_size;       /* Maximum bytes of a caller's registers that are saved below a return address. */
};

INTERNAL const struct processor_abi processor_abi;

struct thread_registers {
    uintptr_t stack_pointer, thread_pointer;
    size_t count;
    uintptr_t words[384]; /* The general-purpose registers, then the vector registers up to AVX-512. */
};

/* Makes a system call without using errno. Returns the result, or the negated error number. */
long invoke_syscall(long number, long a, long b, long c, long d);

uintptr_t read_thread_pointer(void);

/* Returns the return address that makecontext() stores at the top of a fiber's stack, or 0 if it is not known. */
uintptr_t get_fiber_return_address(void);

/* Reads the registers of the traced thread `tid`, whose directory in /proc is `directory_fd`. False if it has exited.
 */
bool read_stopped_thread_registers(pid_t tid, int directory_fd, struct thread_registers *registers);

/*
 * If stopping `tid` interrupted a system call, arranges for the call to continue. On AArch64, the function above does
 * that, and the call restarts with its original arguments.
 */
void restart_interrupted_syscall(pid_t tid);

/* Lets the calling thread read memory with any protection key. Returns the value for restore_protection_keys(). */
uint32_t disable_protection_keys(void);
void restore_protection_keys(uint32_t previous_keys);

/* ---- Suspending the other threads (suspend.c) ---- */

enum suspended_thread_state {
    THREAD_EXITED,
    THREAD_STOPPING,
    THREAD_STOPPED
};

struct suspended_thread {
    enum suspended_thread_state state;
    pid_t tid;
    int signal; /* The signal to deliver when the thread resumes, or 0. */
    struct thread_registers registers;
    enum memory_owner owner; /* Of its stack and registers. Set by build_root_layout(). */
};

enum suspend_result {
    SUSPEND_OK,
    SUSPEND_RETRY,  /* A thread is moving a block, or more threads have started than `threads` has capacity for. */
    SUSPEND_DENIED, /* ptrace is available, but not permitted on this process. */
    SUSPEND_FAILED,
    SUSPEND_TIMED_OUT
};

struct thread_suspension {
    struct array threads;           /* Of struct suspended_thread. */
    struct suspended_thread caller; /* Describes the scanning thread to build_root_layout(). */
    const char *cause;              /* Why the suspension failed, or NULL. */

    /* Shared between the scanning thread and the tracer. */
    _Atomic uint32_t phase; /* A futex that contains an enum tracer_phase. */
    enum suspend_result result;
    pid_t pid, caller_tid, exempt_tid, tracer_pid;
    int task_directory_fd; /* /proc/self/task */
    bool is_caller_listed, has_set_ptracer;
    size_t other_thread_count;
    uintptr_t move_depth_offset; /* The offset of `block_move_depth` from a thread pointer. */
    char *tracer_stack;
};

/* All signals must be blocked. Call resume_other_threads() afterwards, whatever the result. */
enum suspend_result suspend_other_threads(struct thread_suspension *suspension);
void resume_other_threads(struct thread_suspension *suspension);

/* For the tracer, which cannot call libc. */
uint64_t read_monotonic_clock_ns(void);

/* ---- Classifying the address space (layout.c, heap.c) ---- */

/* In the order in which they are scanned. */
enum root_set {
    ROOTS_GLOBALS,
    ROOTS_RUNTIME_GLOBALS,
    ROOTS_LIBC_GLOBALS,
    ROOTS_THREAD_LOCALS,
    ROOTS_STACKS,
    ROOTS_RUNTIME_STACKS, /* With the thread-locals of those threads. */
    ROOT_SET_COUNT
};

/* Every array contains address intervals. `excluded` and `classified` are sorted and merged. */
struct root_layout {
    struct array roots[ROOT_SET_COUNT];
    struct array excluded;   /* Never a root: metadata, pool chunks, dead frames, freed memory and shadow memory. */
    struct array classified; /* Not scanned as untracked memory: `roots`, and malloc's heaps if malloc is tracked. */
    struct array chunk_runs; /* If malloc is not tracked: the sequences of consecutive chunks in its heaps. */
    size_t thread_local_size;
    uint64_t unreadable_bytes; /* Raw device allocations. */
};

/*
 * Nonzero from run_scan() to free_scan_result(): the calling thread's `scan_options.stack`. Its deeper frames and its
 * registers contain the addresses of orphans, so the scans of other threads skip them.
 */
INTERNAL THREAD_LOCAL volatile uintptr_t scanning_thread_stack;

struct marker;

/* Requires acquire_allocator_locks(). Returns false if metadata allocation fails. Free `layout` in either case. */
bool build_root_layout(struct root_layout *layout, struct marker *marker, struct thread_suspension *suspension);
void free_root_layout(struct root_layout *layout);

/* If malloc is tracked, adds its memory to `layout->classified`. Otherwise adds its free chunks to `excluded`. */
void classify_malloc_heaps(struct root_layout *layout, struct marker *marker);

/* Returns the usable bytes of a `chunk` of `chunk_runs`. The next chunk starts at their last word. */
struct address_interval get_chunk_data(struct memory_reader *memory, uintptr_t chunk);

void for_each_pool_chunk(void (*visit)(struct address_interval chunk, void *context), void *context);

/* ---- Marking (mark.c, roots.c) ---- */

static constexpr unsigned MAX_ADDRESS_BITS = 56;

enum root_kind {
    ROOT_GLOBAL,
    ROOT_THREAD_LOCAL,
    ROOT_STACK, /* Includes registers. */
    ROOT_UNTRACKED,
    ROOT_KEPT,   /* A block passed to stow_keep(), or inherited across a fork. */
    ROOT_LIBRARY /* A pointer that Stowage stores for the program, such as a queued buffer or a space's context. */
};

/* A node in the tree of holder paths. Node 0 is unused, so that index 0 can mean "none". */
struct path_node {
    uint32_t parent, group; /* `parent` is 0 for a root. */
    enum root_kind kind;    /* The kind of the path's root. */
    uintptr_t address;      /* The address of the path's root, if `kind` is ROOT_GLOBAL. */
};

/* The root or block whose words are being scanned. */
struct pointer_source {
    enum root_kind kind;
    uint32_t path; /* For a root, 0 until it first reaches a block. */
    enum memory_owner owner;
    bool is_libc;
    bool is_mapping; /* Untracked host memory, which AddressSanitizer may have poisoned. */

    /* If not NULL, the words are passed to propagate_owner() and mark no block. */
    struct owner_inference *inference;
};

void propagate_owner(struct owner_inference *inference, const uintptr_t *words, size_t count, enum memory_owner owner);

/*
 * Maps an address to an index in `snapshot->blocks` in nearly constant time. Blocks that are close together form a
 * zone, and each zone is divided into equal-width buckets of a few blocks.
 */
struct block_index {
    struct snapshot *snapshot;
    uintptr_t lowest, address_span; /* Only values from `lowest` to `lowest + address_span` can point to a block. */
    struct array zones, buckets;
    struct array enclosing_blocks; /* For each SNAPSHOT_NESTED block, the innermost block that contains its start. */
    bool has_high_bits[1 << 16];   /* Indexed by bits 32 to 47 of an address: true if a zone has such addresses. */
};

/* The state of a breadth-first traversal from the roots. */
struct marker {
    struct snapshot *snapshot;
    struct array *paths;
    size_t candidate_count;
    size_t hit_count; /* The number of scanned words that pointed to any block. */
    uint64_t unscanned_bytes;
    uint64_t deadline_us; /* 0 disables the timeout. */
    uint64_t work_since_deadline_check;
    bool has_timed_out, reads_devices;

    /* Queues of blocks that are marked but not yet scanned. */
    struct array worklist, deferred, device_blocks;
    size_t worklist_head, worklist_discarded;

    struct array aliases; /* Of struct block_alias, by address. */
    struct block_index index;
    struct memory_reader memory;
};

/* `marker` must be zeroed. Returns false if metadata allocation fails. Free `marker` in either case. */
bool init_marker(struct marker *marker, struct snapshot *snapshot, struct array *paths);
void free_marker(struct marker *marker);

/*
 * Marks from every root, until no candidate is left. The other threads must be suspended. Returns false if metadata
 * allocation fails.
 */
bool mark_from_roots(struct marker *marker, struct root_layout *layout, const struct thread_suspension *suspension);

/* These mark and queue the directly referenced blocks. mark_range() returns the number of unreadable bytes. */
void mark_block(struct marker *marker, size_t index, struct pointer_source *source);
void mark_words(struct marker *marker, const uintptr_t *words, size_t count, struct pointer_source *source);
size_t mark_range(struct marker *marker, struct address_interval range, struct pointer_source *source);

/* Scans queued blocks until the worklist is empty. Defers a large block if its first bytes contain no pointer. */
void drain_worklist(struct marker *marker);

/* Like drain_worklist(), but also scans the deferred blocks. */
void scan_deferred_blocks(struct marker *marker);

/* Call after the threads resume. Scans reached device blocks if `reads_devices`, or adds them to `unscanned_bytes`. */
void scan_device_blocks(struct marker *marker);

/* Calls the member `list` of `device_block_lists` if it is set. A member never changes back to NULL. */
#define VISIT_DEVICE_BLOCKS(list, visit, context) \
    (load_relaxed(&device_block_lists.list) ? load_relaxed(&device_block_lists.list)(visit, context) : (void)0)

/* Returns the owner of the memory that was allocated at `site`. */
enum memory_owner get_site_owner(const struct site *site);

static inline bool is_marking_done(const struct marker *marker)
{
    return marker->candidate_count == 0 || marker->has_timed_out;
}

static inline bool is_orphan_candidate(const struct snapshot *snapshot, const struct block_snapshot *block)
{
    return !(block->flags & (SNAPSHOT_INHERITED | SNAPSHOT_CHUNK | SNAPSHOT_REACHED)) &&
           !get_snapshot_group(snapshot, block->group)->kept;
}

/* Replaces `*block` with the index of the block that contains its start. Returns false if it is not nested. */
static inline bool move_to_enclosing_block(const struct block_index *index, size_t *block)
{
    if (likely(!(get_snapshot_block(index->snapshot, *block)->flags & SNAPSHOT_NESTED)))
        return false;
    *block = ((const uint32_t *)index->enclosing_blocks.items)[*block];
    return true;
}

#endif
