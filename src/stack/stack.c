/*
 * Captures call stacks, and decides which are unwound completely.
 *
 * All stacks are kept in a radix tree whose paths run from the allocation outwards. A node holds a run of return
 * addresses, each with the rule that unwinds to the next. Capturing a known stack therefore costs one comparison and
 * one unwind step for each frame, about a nanosecond, and a hash lookup only where it diverges from an earlier stack.
 */
#include "stack/stack.h"

#include <stowage/align.h>

constexpr size_t STORAGE_SIZE = 32 * MIB;
constexpr unsigned FRAME_BUCKET_BITS = 13;
constexpr unsigned NODE_BUCKET_BITS = 14;

/* libc calls main() and a thread's start routine through at most this many frames. */
constexpr unsigned MAX_STARTUP_FRAME_COUNT = 4;

constexpr unsigned DEFAULT_STACK_DEPTH = 32;
constexpr unsigned PREFIX_CALLER_COUNT = 5;
constexpr unsigned SHORT_PREFIX_CALLER_COUNT = 2;
constexpr size_t MIN_LARGE_BLOCK_SIZE = 16 * KIB;
constexpr unsigned SAMPLE_RATE_BITS = 5;

/* A token bucket for each prefix: it allocates rarely while it stays within this burst and this rate. */
constexpr int MAX_TOKEN_COUNT = 2048;
constexpr uint64_t MS_PER_TOKEN = 2;

/* Blocks are counted by prefix, stack depth and size, since a leak in heavy traffic often differs in those. */
constexpr unsigned NOVELTY_BITS = 14;

/*
 * Recursion produces an unbounded number of stacks. As the tree fills, new stacks are truncated more and more, so that
 * a caller that appears late is still named. These node counts are doubled for UNWIND_ALL.
 */
constexpr unsigned MAX_STACKS_PER_PREFIX = 64;
constexpr size_t NODE_LIMIT_FOR_FULL_STACKS = 12288;
constexpr size_t NODE_LIMIT_FOR_LARGE_BLOCKS = 16384;
constexpr size_t NODE_LIMIT_FOR_PREFIXES = 20480;
constexpr size_t NODE_LIMIT_FOR_SHORT_PREFIXES = 24576;

struct stack_node {
    struct table_entry entry;
    const void *parent; /* The node that this one branches from, or the key of the root if `first_depth` is 0. */
    uint8_t first_depth, count; /* The depth of `points[0]`, and the number of points. */
    bool is_truncated;          /* The stack has frames beyond the last point. */

    /* Used if the node ends a prefix. Threads may lose each other's updates, which only lets more stacks through. */
    _Atomic uint16_t full_stack_count;
    _Atomic int16_t used_token_count;
    _Atomic uint64_t refill_time_ms;

    _Atomic(const struct site *) sites[STACK_SAMPLING_COUNT]; /* For stacks that end at this node. */
    struct return_point points[]; /* Followed by a frame pointer for each, NULL for a last one that is not shown. */
};

/* A position in the tree and in the stack. */
struct tree_cursor {
    const void *parent;
    unsigned depth;
    struct unwind_cursor frame; /* `pc` is 0 past the end of the stack. */
};

/* The frames of a node that is about to be inserted. */
struct pending_node {
    struct frame *frames[MAX_STACK_DEPTH];
    size_t count;
    uintptr_t last_pc;
    bool is_truncated;
};

static table_bucket frame_buckets[1 << FRAME_BUCKET_BITS], node_buckets[1 << NODE_BUCKET_BITS];
static _Atomic uint32_t frame_count, stack_count;
static _Atomic size_t node_count;
static _Atomic uint8_t novelty_counts[1 << NOVELTY_BITS];
static THREAD_LOCAL uint64_t random_state;

/* A lock-free bump allocator. Returns zeroed memory that is never freed, or NULL. Unused pages are not resident. */
static void *allocate_stack_storage(size_t size)
{
    static _Atomic(char *) storage;
    static _Atomic size_t used_size;
    char *start = load_acquire(&storage), *created;
    if (!start && (created = allocate_metadata(STORAGE_SIZE))) {
        if (compare_exchange_acq_rel(&storage, &start, created))
            start = created;
        else
            free_metadata(created, STORAGE_SIZE);
    }
    size = stow_align_up(size, sizeof(void *));
    size_t offset = start ? add_relaxed(&used_size, size) : STORAGE_SIZE;
    return offset + size <= STORAGE_SIZE ? start + offset : NULL;
}

static bool watch_stored_points(struct module *module, struct return_point *points, size_t count)
{
    struct return_point_watch *watch = module->is_permanent ? NULL : allocate_stack_storage(sizeof *watch);
    if (watch) {
        *watch = (struct return_point_watch){.points = points, .count = count};
        watch_return_points(module, watch);
    }
    return watch || module->is_permanent;
}

/* Frames */

static struct frame *find_frame(uintptr_t pc)
{
    FOR_EACH_IN_BUCKET (struct frame, frame, &frame_buckets[hash_to_index(pc, FRAME_BUCKET_BITS)])
        if (load_relaxed(&frame->point.pc) == pc)
            return frame;
    return NULL;
}

static struct frame *add_frame(struct module *module, uintptr_t pc)
{
    struct frame *frame = load_relaxed(&frame_count) < MAX_FRAME_COUNT ? allocate_stack_storage(sizeof *frame) : NULL;
    if (!frame || (frame->id = add_relaxed(&frame_count, 1)) >= MAX_FRAME_COUNT ||
        !init_code_address(&frame->address, module, pc))
        return NULL;
    store_relaxed(&frame->point.pc, pc);
    frame->point.rule = find_unwind_rule(module->unwind_header, pc);
    frame->module = module;
    frame->is_in_stowage = is_stowage_library(module->name);
    if (!watch_stored_points(module, &frame->point, 1))
        return NULL;
    insert_table_entry(&frame_buckets[hash_to_index(pc, FRAME_BUCKET_BITS)], &frame->entry);
    return frame;
}

/* Returns NULL if `pc` is in no module, or the frame table is full. */
static struct frame *intern_frame(uintptr_t pc)
{
    struct frame *frame = find_frame(pc);
    if (likely(frame) || pc == 0)
        return frame;
    /* Finding a module that was unloaded and loaded again revalidates its frames. */
    struct module *module = find_module(pc - 1);
    frame = module ? find_frame(pc) : NULL;
    return frame || !module ? frame : add_frame(module, pc);
}

/* The tree */

static table_bucket *get_node_bucket(const struct tree_cursor *cursor)
{
    uint64_t key = (cursor->frame.pc << 8) + (uintptr_t)cursor->parent + cursor->depth;
    return &node_buckets[hash_to_index(key, NODE_BUCKET_BITS)];
}

static struct frame **get_node_frames(const struct stack_node *node)
{
    return (struct frame **)(node->points + node->count);
}

static unsigned get_end_depth(const struct stack_node *node)
{
    return (unsigned)node->first_depth + node->count;
}

ALWAYS_INLINE void advance_cursor(struct tree_cursor *cursor, struct unwind_rule rule)
{
    if (unlikely(!unwind_step(&cursor->frame, rule)))
        cursor->frame.pc = 0;
}

ALWAYS_INLINE struct stack_node *find_child_node(const struct tree_cursor *cursor)
{
    FOR_EACH_IN_BUCKET (struct stack_node, node, get_node_bucket(cursor))
        if (likely(load_relaxed(&node->points[0].pc) == cursor->frame.pc && node->parent == cursor->parent &&
                   node->first_depth == cursor->depth))
            return node;
    return NULL;
}

/*
 * Returns the node at whose end the stack arrives, with `cursor` at its last point. Returns NULL, with `cursor` at the
 * point of divergence, if the stack is not in the tree.
 */
ALWAYS_INLINE struct stack_node *match_stack(struct tree_cursor *cursor)
{
    for (struct stack_node *node; likely(node = find_child_node(cursor));) {
        const struct return_point *point = node->points, *last = point + node->count - 1;
        do {
            if (point == last)
                return node;
            advance_cursor(cursor, point->rule);
        } while (load_relaxed(&(++point)->pc) == cursor->frame.pc);
        cursor->parent = node;
        cursor->depth = node->first_depth + (unsigned)(point - node->points);
    }
    return NULL;
}

/* Returns whether only a few frames of libc remain before the outermost one, _start or clone. */
static bool is_in_startup_code(struct unwind_cursor cursor)
{
    for (unsigned i = 0; i <= MAX_STARTUP_FRAME_COUNT; i++) {
        const struct frame *frame = intern_frame(cursor.pc);
        if (!frame || !unwind_step(&cursor, frame->point.rule))
            return i > 0;
        if (frame->module->role != ROLE_LIBC)
            return false;
    }
    return false;
}

static void unwind_frames(struct pending_node *pending, const struct tree_cursor *start, unsigned max_depth)
{
    struct unwind_cursor cursor = start->frame;
    size_t max_count = max_depth > start->depth ? max_depth - start->depth : 1;
    for (pending->count = 0, pending->is_truncated = true; pending->is_truncated && pending->count < max_count;) {
        struct frame *frame = intern_frame(pending->last_pc = cursor.pc);
        if (frame && is_in_startup_code(cursor))
            frame = NULL;
        pending->frames[pending->count++] = frame;
        pending->is_truncated = frame && unwind_step(&cursor, frame->point.rule);
    }
    /* A stack that ends exactly at `max_depth` is complete. */
    if (pending->is_truncated && start->depth + max_count < MAX_STACK_DEPTH && is_in_startup_code(cursor)) {
        pending->frames[pending->count++] = NULL;
        pending->last_pc = cursor.pc;
        pending->is_truncated = false;
    }
}

/* Registers the points of `node` once with each of their modules. */
static bool watch_node(struct stack_node *node)
{
    struct frame *const *frames = get_node_frames(node);
    for (size_t i = 0; i < node->count && frames[i]; i++) {
        size_t first_index = 0;
        while (frames[first_index]->module != frames[i]->module)
            first_index++;
        if (first_index == i && !watch_stored_points(frames[i]->module, node->points, node->count))
            return false;
    }
    return true;
}

/* Inserts a node with the frames of `pending` from `first_index` on. */
static bool insert_node(const struct tree_cursor *cursor, const struct pending_node *pending, size_t first_index)
{
    size_t count = pending->count - first_index;
    struct stack_node *node =
        allocate_stack_storage(sizeof *node + count * (sizeof(struct return_point) + sizeof(struct frame *)));
    if (!node)
        return false;
    node->parent = cursor->parent;
    node->first_depth = (uint8_t)cursor->depth;
    node->count = (uint8_t)count;
    node->is_truncated = pending->is_truncated;
    for (size_t i = 0; i < count; i++) {
        const struct frame *frame = get_node_frames(node)[i] = pending->frames[first_index + i];
        store_relaxed(&node->points[i].pc, frame ? load_relaxed(&frame->point.pc) : pending->last_pc);
        if (frame)
            node->points[i].rule = frame->point.rule;
    }
    if (!watch_node(node))
        return false;
    insert_table_entry(get_node_bucket(cursor), &node->entry);
    add_relaxed(&node_count, 1);
    return true;
}

/* After match_stack() has failed, inserts the stack up to `max_depth` and matches it. NULL if storage is full. */
COLD static struct stack_node *insert_stack(struct tree_cursor *cursor, unsigned max_depth)
{
    struct pending_node pending;
    unwind_frames(&pending, cursor, max_depth);
    /* Unwinding may have revalidated a reloaded module, and with it some of the missing nodes. */
    unsigned start_depth = cursor->depth;
    struct stack_node *node = match_stack(cursor);
    size_t matched_count = cursor->depth - start_depth;
    if (node || matched_count >= pending.count)
        return node;
    return insert_node(cursor, &pending, matched_count) ? match_stack(cursor) : NULL;
}

bool has_captured_stack(void)
{
    return load_relaxed(&node_count) > 0;
}

size_t get_stack_frames(const struct stack *stack, struct frame *frames[MAX_STACK_DEPTH])
{
    if (!stack)
        return 0;
    const struct stack_node *node = stack->node;
    for (size_t end = stack->depth; end > 0; end = node->first_depth, node = node->parent)
        memcpy((void *)(frames + node->first_depth), (const void *)get_node_frames(node),
               (end - node->first_depth) * sizeof(struct frame *));
    return frames[stack->depth - 1] ? stack->depth : stack->depth - 1u;
}

void find_site_frames(const struct site *site, int indices[MAX_SITE_ADDRESS_COUNT])
{
    struct frame *frames[MAX_STACK_DEPTH];
    size_t count = get_stack_frames(site->stack, frames);
    for (size_t i = 0; i < site->address_count; i++) {
        const struct code_address *address = &site->addresses[i];
        indices[i] = -1;
        for (size_t index = count; index-- > 0;)
            if (frames[index]->address.file_id == address->file_id && frames[index]->address.offset == address->offset)
                indices[i] = (int)index;
    }
}

/* The sampling policy */

COLD static const struct site *add_site_with_stack(const struct site *site, struct stack_node *node,
                                                   enum stack_sampling sampling, unsigned prefix_depth)
{
    struct {
        struct site site;
        struct stack stack;
    } *created = allocate_stack_storage(sizeof *created);
    uint32_t id;
    if (!created || (id = add_relaxed(&stack_count, 1)) >= MAX_STACK_COUNT)
        return site;
    created->stack = (struct stack){node, id, sampling, (uint8_t)prefix_depth, (uint8_t)get_end_depth(node)};
    created->site = *site;
    created->site.stack = &created->stack;
    const struct site *existing = NULL;
    return compare_exchange_acq_rel(&node->sites[sampling], &existing, &created->site) ? &created->site : existing;
}

ALWAYS_INLINE const struct site *get_site_with_stack(const struct stack_request *request, struct stack_node *node,
                                                     enum stack_sampling sampling, unsigned prefix_depth)
{
    const struct site *site = load_acquire(&node->sites[sampling]);
    return likely(site) ? site : add_site_with_stack(request->site, node, sampling, prefix_depth);
}

static bool is_below_node_limit(const struct stack_request *request, size_t limit)
{
    return load_relaxed(&node_count) < (request->mode == UNWIND_ALL ? 2 * limit : limit);
}

static unsigned get_prefix_depth(const struct stack_request *request, unsigned caller_count)
{
    return (unsigned)min_size(request->site_depth + 1 + caller_count, MAX_STACK_DEPTH - 2);
}

NOINLINE static const struct site *capture_short_prefix(const struct stack_request *request)
{
    /* Short prefixes of a site have their own root. */
    struct tree_cursor cursor = {(const char *)request->site + 1, 0, request->cursor};
    struct stack_node *prefix = match_stack(&cursor);
    if (!prefix && is_below_node_limit(request, NODE_LIMIT_FOR_SHORT_PREFIXES))
        prefix = insert_stack(&cursor, get_prefix_depth(request, SHORT_PREFIX_CALLER_COUNT));
    return prefix ? get_site_with_stack(request, prefix, STACK_EXACT, 0) : request->site;
}

COLD static struct stack_node *insert_full_stack(const struct stack_request *request, size_t size,
                                                 struct stack_node *prefix, struct tree_cursor *cursor)
{
    bool has_priority = request->mode == UNWIND_ALL || size >= MIN_LARGE_BLOCK_SIZE;
    unsigned full_stack_count = load_relaxed(&prefix->full_stack_count);
    if (full_stack_count >= (has_priority ? 64 * MAX_STACKS_PER_PREFIX : MAX_STACKS_PER_PREFIX) ||
        !is_below_node_limit(request, has_priority ? NODE_LIMIT_FOR_LARGE_BLOCKS : NODE_LIMIT_FOR_FULL_STACKS))
        return NULL;
    size_t old_node_count = load_relaxed(&node_count);
    struct stack_node *node = insert_stack(cursor, (unsigned)max_size(DEFAULT_STACK_DEPTH, get_end_depth(prefix) + 1));
    store_relaxed(&prefix->full_stack_count,
                  (uint16_t)(full_stack_count + (load_relaxed(&node_count) != old_node_count)));
    return node;
}

/* `frame` is at the last point of `prefix`. A stack that exceeds the node limits is truncated there. */
NOINLINE static const struct site *capture_full_stack(const struct stack_request *request, size_t size,
                                                      struct stack_node *prefix, struct unwind_cursor frame,
                                                      enum stack_sampling sampling)
{
    struct tree_cursor cursor = {prefix, get_end_depth(prefix), frame};
    advance_cursor(&cursor, prefix->points[prefix->count - 1].rule);
    struct stack_node *node = match_stack(&cursor);
    if (unlikely(!node) && !(node = insert_full_stack(request, size, prefix, &cursor)))
        node = prefix;
    return get_site_with_stack(request, node, sampling, request->mode == UNWIND_ALL ? 0 : get_end_depth(prefix));
}

/* Returns false if too little time has passed to earn an eighth of the burst. */
NOINLINE static bool refill_tokens(struct stack_node *prefix)
{
    uint64_t now_ms = get_monotonic_time_us() / 1000, last_ms = load_relaxed(&prefix->refill_time_ms);
    uint64_t earned_count = last_ms ? (now_ms - min_size(last_ms, now_ms)) / MS_PER_TOKEN : 0;
    if (last_ms && earned_count < MAX_TOKEN_COUNT / 8)
        return false;
    store_relaxed(&prefix->refill_time_ms, now_ms);
    if (last_ms)
        store_relaxed(&prefix->used_token_count, (int16_t)(MAX_TOKEN_COUNT - min_size(earned_count, MAX_TOKEN_COUNT)));
    return true;
}

/* A prefix that has used more than MAX_TOKEN_COUNT is hot, and reads the clock only when it is sampled. */
ALWAYS_INLINE bool take_token(struct stack_node *prefix)
{
    int used_count = load_relaxed(&prefix->used_token_count);
    if (likely(used_count > MAX_TOKEN_COUNT))
        return false;
    store_relaxed(&prefix->used_token_count, (int16_t)(used_count + 1));
    return (used_count != 0 && used_count != MAX_TOKEN_COUNT) || refill_tokens(prefix) || used_count == 0;
}

/* Returns true the first 255 times for each combination of `prefix`, stack pointer and size class. */
ALWAYS_INLINE bool count_if_novel(const struct stack_node *prefix, uintptr_t sp, size_t size)
{
    uint64_t size_class = size <= 128 ? size / 8 : 80 - (uint64_t)__builtin_clzll(size);
    uint64_t key = ((uintptr_t)prefix << 12) + (sp << 5) + size_class;
    _Atomic uint8_t *counter = &novelty_counts[hash_to_index(key, NOVELTY_BITS)];
    unsigned count = load_relaxed(counter);
    if (likely(count == UINT8_MAX))
        return false;
    store_relaxed(counter, (uint8_t)(count + 1));
    return true;
}

/* Random, because a fixed stride could alias with a loop in the program. */
ALWAYS_INLINE bool should_sample(void)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return unlikely(random_state >> (64 - SAMPLE_RATE_BITS) == 0);
}

/* Takes the cursor as three words, so that capture_stack() keeps it in registers. */
NOINLINE static const struct site *capture_beyond_prefix(const struct stack_request *request, size_t size,
                                                         struct stack_node *prefix, uintptr_t sp, uintptr_t fp,
                                                         uintptr_t pc)
{
    if (!prefix->is_truncated)
        return get_site_with_stack(request, prefix, STACK_EXACT, 0);
    if (request->mode == UNWIND_ALL || size >= MIN_LARGE_BLOCK_SIZE || take_token(prefix) ||
        count_if_novel(prefix, sp, size))
        return capture_full_stack(request, size, prefix, (struct unwind_cursor){pc, sp, fp}, STACK_EXACT);
    if (!should_sample())
        return get_site_with_stack(request, prefix, STACK_PREFIX_ONLY, get_end_depth(prefix));
    refill_tokens(prefix);
    return capture_full_stack(request, size, prefix, (struct unwind_cursor){pc, sp, fp}, STACK_SAMPLE);
}

NOINLINE static const struct site *capture_stack_slow(const struct stack_request *request, size_t size)
{
    if (request->mode == UNWIND_NEAREST)
        return capture_short_prefix(request);
    struct tree_cursor cursor = {request->site, 0, request->cursor};
    struct stack_node *prefix = match_stack(&cursor);
    if (!prefix && is_below_node_limit(request, NODE_LIMIT_FOR_PREFIXES))
        prefix = insert_stack(&cursor, get_prefix_depth(request, PREFIX_CALLER_COUNT));
    return prefix ? capture_beyond_prefix(request, size, prefix, cursor.frame.sp, cursor.frame.fp, cursor.frame.pc)
                  : capture_short_prefix(request);
}

/* Every call here is a tail call, so that the cursor stays in registers. */
const struct site *capture_stack(const struct stack_request *request, size_t size)
{
    struct tree_cursor cursor = {request->site, 0, {request->cursor.pc, request->cursor.sp, request->cursor.fp}};
    struct stack_node *prefix = likely(request->mode != UNWIND_NEAREST) ? match_stack(&cursor) : NULL;
    if (unlikely(!prefix))
        return capture_stack_slow(request, size);
    const struct site *site = prefix->is_truncated ? NULL : load_acquire(&prefix->sites[STACK_EXACT]);
    return site ? site
                : capture_beyond_prefix(request, size, prefix, cursor.frame.sp, cursor.frame.fp, cursor.frame.pc);
}

NOINLINE const struct site *capture_caller_stack(const struct site *site)
{
    update_unloaded_modules();
    struct stack_request request = {site->without_stack, CURSOR_AT_CALLER, 0, UNWIND_ALL};
    for (const struct frame *frame; (frame = intern_frame(request.cursor.pc)) && frame->is_in_stowage;)
        if (!unwind_step(&request.cursor, frame->point.rule))
            return site;
    site = capture_stack(&request, 0);
    /* Prevents a tail call, which would destroy the frame that the cursor points into. */
    __asm__ volatile("" ::: "memory");
    return site;
}
