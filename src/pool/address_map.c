/* Span allocation, and the two indexes of spans by address: the interval tree and the granule table. */
#include "pool/internal.h"

/* A larger record array gets dedicated pages, which can be discarded. */
#define MAX_INLINE_RECORD_BYTES (2 * KIB)

/* Destroyed spans by class. The record pages of the `nonresident` ones have been discarded. */
static struct {
    struct span *resident, *nonresident;
} free_spans[CLASS_COUNT];

static size_t get_class_block_count(unsigned size_class)
{
    if (size_class < SLAB_CLASS_COUNT)
        return get_slab_block_count(size_class);
    return size_class == CLASS_CHUNK || size_class == CLASS_RAW ? 0 : 1;
}

static bool has_paged_records(size_t count)
{
    return count * RECORD_SIZE > MAX_INLINE_RECORD_BYTES;
}

static struct span *allocate_span(unsigned size_class)
{
    size_t count = get_class_block_count(size_class);
    size_t header_size = stow_align_up(sizeof(struct span) + (count + 63) / 64 * sizeof(uint64_t), RECORD_SIZE);
    size_t size = header_size + (has_paged_records(count) ? 0 : count * RECORD_SIZE);
    /* A non-pooled span may hold the only pointer to a chunk, adopted range or context that came from malloc(). */
    struct span *span = size_class <= CLASS_SINGLE ? allocate_metadata(size) : allocate_root_metadata(size);
    if (!span)
        return NULL;
    span->records =
        has_paged_records(count) ? allocate_metadata_pages(count * RECORD_SIZE) : (char *)span + header_size;
    if (!span->records) {
        free_metadata(span, size);
        return NULL;
    }
    span->size_class = (uint16_t)size_class;
    span->block_count = (uint16_t)count;
    span->bin = size_class < BIN_COUNT ? size_class : BIN_COUNT;
    if (size_class < SLAB_CLASS_COUNT) {
        span->stride = (uint32_t)get_class_stride(size_class);
        span->reciprocal = ((uint64_t)1 << 40) / span->stride + 1;
        store_relaxed(&span->block_region_size, count * span->stride);
    }
    return span;
}

struct span *create_span(unsigned size_class, struct pool *pool)
{
    acquire_lock(LOCK_SPANS);
    struct span **list =
        free_spans[size_class].resident ? &free_spans[size_class].resident : &free_spans[size_class].nonresident;
    struct span *span = *list;
    if (span)
        *list = span->next;
    release_lock(LOCK_SPANS);

    if (!span)
        span = allocate_span(size_class);
    if (span)
        store_release(&span->pool, pool);
    return span;
}

void set_span_range(struct span *span, char *start, size_t size, char *base, size_t base_size)
{
    store_relaxed(&span->start, (uintptr_t)start);
    store_relaxed(&span->end, (uintptr_t)start + size);
    store_release(&span->base, base);
    store_release(&span->base_size, base_size);
}

void set_span_first_block(struct span *span, char *data)
{
    store_release(&span->first_data, data);
    if (span->size_class >= SLAB_CLASS_COUNT)
        store_release(&span->block_region_size, load_relaxed(&span->end) - (uintptr_t)data);
}

void destroy_span(struct span *span)
{
    acquire_lock(LOCK_SPANS);
    LL_PREPEND(free_spans[span->size_class].resident, span);
    release_lock(LOCK_SPANS);
}

void discard_free_span_records(void)
{
    acquire_lock(LOCK_SPANS);
    for (unsigned size_class = 0; size_class < SLAB_CLASS_COUNT; size_class++) {
        struct span *span;
        while ((span = free_spans[size_class].resident) && has_paged_records(span->block_count)) {
            free_spans[size_class].resident = span->next;
            discard_metadata_pages(span->records, (size_t)span->block_count * RECORD_SIZE);
            LL_PREPEND(free_spans[size_class].nonresident, span);
        }
    }
    release_lock(LOCK_SPANS);
}

/*
 * The interval tree is a treap ordered by address, in which each node stores the maximum end address of its subtree.
 * Spans are disjoint or nested, and an enclosing span sorts first. LOCK_MAP protects the tree.
 */

static struct span_position get_span_position(const struct span *span)
{
    return (struct span_position){load_relaxed(&span->start), load_relaxed(&span->end), span->serial};
}

static bool is_position_before(struct span_position a, struct span_position b)
{
    if (a.start != b.start)
        return a.start < b.start;
    return a.end != b.end ? a.end > b.end : a.serial < b.serial;
}

static bool has_higher_priority(const struct span *a, const struct span *b)
{
    return mix_hash(0, a->serial) > mix_hash(0, b->serial);
}

static struct span *update_subtree_end(struct span *node)
{
    node->subtree_end = load_relaxed(&node->end);
    if (node->left)
        node->subtree_end = max_size(node->subtree_end, node->left->subtree_end);
    if (node->right)
        node->subtree_end = max_size(node->subtree_end, node->right->subtree_end);
    return node;
}

static void split_tree(struct span *node, struct span_position pivot, struct span **before, struct span **after)
{
    if (!node) {
        *before = *after = NULL;
    } else if (is_position_before(get_span_position(node), pivot)) {
        split_tree(node->right, pivot, &node->right, after);
        *before = update_subtree_end(node);
    } else {
        split_tree(node->left, pivot, before, &node->left);
        *after = update_subtree_end(node);
    }
}

static struct span *join_trees(struct span *before, struct span *after)
{
    if (!before || !after)
        return before ? before : after;
    if (has_higher_priority(before, after)) {
        before->right = join_trees(before->right, after);
        return update_subtree_end(before);
    }
    after->left = join_trees(before, after->left);
    return update_subtree_end(after);
}

static struct span **select_child_link(struct span *node, const struct span *span)
{
    return is_position_before(get_span_position(span), get_span_position(node)) ? &node->left : &node->right;
}

/* Returns the new root, as remove_tree_span() does. */
static struct span *insert_tree_span(struct span *root, struct span *span)
{
    if (!root || has_higher_priority(span, root)) {
        split_tree(root, get_span_position(span), &span->left, &span->right);
        return update_subtree_end(span);
    }
    struct span **child = select_child_link(root, span);
    *child = insert_tree_span(*child, span);
    return update_subtree_end(root);
}

static struct span *remove_tree_span(struct span *root, const struct span *span)
{
    if (root == span)
        return join_trees(root->left, root->right);
    struct span **child = select_child_link(root, span);
    *child = remove_tree_span(*child, span);
    return update_subtree_end(root);
}

static struct span *find_first_span_after(struct span *root, struct span_position position)
{
    struct span *found = NULL;
    while (root) {
        bool after = is_position_before(position, get_span_position(root));
        found = after ? root : found;
        root = after ? root->left : root->right;
    }
    return found;
}

/* Returns the last span that sorts before `position` and ends after `address`. */
static struct span *find_last_span_reaching(struct span *root, struct span_position position, uintptr_t address)
{
    for (; root && root->subtree_end > address; root = root->left) {
        if (!is_position_before(get_span_position(root), position))
            continue;
        struct span *found = find_last_span_reaching(root->right, position, address);
        if (found)
            return found;
        if (load_relaxed(&root->end) > address)
            return root;
    }
    return NULL;
}

_Atomic uintptr_t map_leaves[MAP_FANOUT];

static struct span *span_tree_root;
static uint64_t last_serial;

static uintptr_t get_or_create_leaf(uintptr_t granule)
{
    _Atomic uintptr_t *slot = &map_leaves[granule / MAP_FANOUT % MAP_FANOUT];
    if (!load_relaxed(slot)) {
        void *leaf = allocate_metadata_pages(MAP_FANOUT * sizeof(uint64_t));
        store_release(slot, leaf ? (uintptr_t)leaf : MAP_NO_LEAF);
    }
    return load_relaxed(slot);
}

/* XORs `toggled` into the entries from granule `first` to the end of `span`, and adds `count_delta` to their counts. */
static void update_map_entries(const struct span *span, uintptr_t first, uintptr_t toggled, int64_t count_delta)
{
    uintptr_t last = (load_relaxed(&span->end) - 1) >> GRANULE_BITS;
    for (uintptr_t granule = first; granule <= last; granule++) {
        uintptr_t leaf = get_or_create_leaf(granule);
        if (leaf == MAP_NO_LEAF)
            continue;
        _Atomic uint64_t *entry = (_Atomic uint64_t *)leaf + granule % MAP_FANOUT;
        store_release(entry, (load_relaxed(entry) ^ (uint64_t)toggled << 16) + (uint64_t)count_delta);
    }
}

/* A span shorter than GRANULE may contain no granule's first byte, so it is counted in addition to `chunk`. */
static void toggle_span_entries(const struct span *span, const struct span *chunk, int64_t count_delta)
{
    ASSERT_LOCKED(LOCK_MAP);
    uintptr_t start = load_relaxed(&span->start);
    if (chunk && get_span_length(span) >= GRANULE)
        update_map_entries(span, (start + GRANULE - 1) >> GRANULE_BITS, (uintptr_t)span ^ (uintptr_t)chunk, 0);
    else
        update_map_entries(span, start >> GRANULE_BITS, (uintptr_t)span, count_delta);
}

void register_nested_span(struct span *span, const struct span *chunk)
{
    acquire_lock(LOCK_MAP);
    span->serial = ++last_serial;
    span_tree_root = insert_tree_span(span_tree_root, span);
    toggle_span_entries(span, chunk, 1);
    release_lock(LOCK_MAP);
}

void unregister_nested_span(struct span *span, const struct span *chunk)
{
    acquire_lock(LOCK_MAP);
    toggle_span_entries(span, chunk, -1);
    span_tree_root = remove_tree_span(span_tree_root, span);
    release_lock(LOCK_MAP);
}

void register_span(struct span *span)
{
    register_nested_span(span, NULL);
}

void unregister_span(struct span *span)
{
    unregister_nested_span(span, NULL);
}

struct span *find_next_enclosing_span(const void *ptr, struct span_position *position)
{
    acquire_lock(LOCK_MAP);
    struct span *span = find_last_span_reaching(span_tree_root, *position, (uintptr_t)ptr);
    if (span)
        *position = get_span_position(span);
    release_lock(LOCK_MAP);
    return span;
}

struct span *find_innermost_span(const void *ptr)
{
    uint64_t entry = load_map_entry(ptr);
    const struct span *span = get_entry_span(entry);
    /*
     * Another thread may reuse `span` during this read, so only a negative result is reliable. A slab or single block
     * replaces its chunk in the entry, so for those classes only the tree can rule `ptr` out.
     */
    if (entry == 0 || (has_single_span(entry) && span->size_class > CLASS_SINGLE && !is_in_span(span, ptr)))
        return NULL;
    struct span_position position = make_position_after(ptr);
    return find_next_enclosing_span(ptr, &position);
}

struct span *find_next_span(struct span_position *position)
{
    acquire_lock(LOCK_MAP);
    struct span *span = find_first_span_after(span_tree_root, *position);
    if (span)
        *position = get_span_position(span);
    release_lock(LOCK_MAP);
    return span;
}
