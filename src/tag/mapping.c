/* The program's anonymous mappings, and those of its allocator. */
#include "tag/tag.h"

/* Allocators map increasingly large regions, so few are needed. Any beyond these are scanned as untracked memory. */
static constexpr size_t MAX_ALLOCATOR_MAPPINGS = 4096;

/*
 * A treap of disjoint mappings, ordered by address. Writers hold both the caller's lock and LOCK_GROUPS, so a reader
 * needs only one of the two.
 */
static struct tracked_mapping *mapping_tree;

static uint64_t get_treap_priority(const struct tracked_mapping *mapping)
{
    return mix_hash(0, mapping->range.start);
}

/* Returns the link from `node` to the subtree in which `mapping` belongs. */
static struct tracked_mapping **get_child_link(struct tracked_mapping *node, const struct tracked_mapping *mapping)
{
    return mapping->range.start < node->range.start ? &node->left : &node->right;
}

static void link_mapping(struct tracked_mapping *mapping)
{
    struct tracked_mapping **link = &mapping_tree;
    while (*link && get_treap_priority(*link) > get_treap_priority(mapping))
        link = get_child_link(*link, mapping);

    /* Split the subtree at `link` into the nodes below and above `mapping`. */
    struct tracked_mapping *node = *link, **lower = &mapping->left, **upper = &mapping->right;
    while (node) {
        if (node->range.start < mapping->range.start) {
            *lower = node;
            lower = &node->right;
        } else {
            *upper = node;
            upper = &node->left;
        }
        node = *get_child_link(node, mapping);
    }
    *lower = *upper = NULL;
    *link = mapping;
}

static void unlink_mapping(const struct tracked_mapping *mapping)
{
    struct tracked_mapping **link = &mapping_tree;
    while (*link != mapping)
        link = get_child_link(*link, mapping);

    /* Merge the two subtrees of `mapping` into `link`. */
    struct tracked_mapping *lower = mapping->left, *upper = mapping->right;
    while (lower && upper) {
        if (get_treap_priority(lower) > get_treap_priority(upper)) {
            *link = lower;
            link = &lower->right;
            lower = *link;
        } else {
            *link = upper;
            link = &upper->left;
            upper = *link;
        }
    }
    *link = lower ? lower : upper;
}

struct tracked_mapping *find_first_mapping(struct mapping_range range)
{
    struct tracked_mapping *first = NULL;
    for (struct tracked_mapping *node = mapping_tree; node;) {
        if (node->range.end > range.start)
            first = node;
        node = first == node ? node->left : node->right;
    }
    return first && range.start < range.end && first->range.start < range.end ? first : NULL;
}

static size_t get_mapping_size(const struct tracked_mapping *mapping)
{
    return mapping->range.end - mapping->range.start;
}

static const char *get_mapping_display_label(const struct tracked_mapping *mapping)
{
    return mapping->label ? mapping->label : mapping->site->text;
}

/* Leaves `mapping->group` NULL if metadata allocation fails. */
static void count_mapping(struct tracked_mapping *mapping, stow_space *space)
{
    struct thread_heap *heap = get_thread_heap();
    if (!heap)
        return;
    mapping->group = get_group_by_key(heap, (struct group_key){.space = space,
                                                               .label = mapping->label,
                                                               .site = mapping->site,
                                                               .region = heap->region,
                                                               .region_hash = heap->region_hash,
                                                               .kept = true});
    if (!mapping->group)
        return;
    mapping->step = load_relaxed(&current_step);
    mapping->id = allocate_block_id(heap);
    commit_charge(heap, &(struct charge){.after = {.space = space, .bytes = get_mapping_size(mapping)}});
    add_to_totals(&mapping->group->allocated, get_mapping_size(mapping));
}

bool insert_tracked_mapping(struct mapping_range range, stow_space *space, const struct site *site, const char *label)
{
    struct tracked_mapping *mapping = allocate_metadata(sizeof *mapping);
    if (!mapping)
        return false;
    *mapping = (struct tracked_mapping){.range = range, .site = site, .label = label};
    if (space)
        count_mapping(mapping, space);
    acquire_lock(LOCK_GROUPS);
    link_mapping(mapping);
    release_lock(LOCK_GROUPS);
    return true;
}

void delete_tracked_mapping(struct tracked_mapping *mapping)
{
    acquire_lock(LOCK_GROUPS);
    unlink_mapping(mapping);
    release_lock(LOCK_GROUPS);
    if (mapping->group) {
        struct thread_heap *heap = get_thread_heap();
        size_t size = get_mapping_size(mapping);
        commit_charge(heap, &(struct charge){.before = {.space = load_relaxed(&mapping->group->space), .bytes = size}});
        record_group_release(mapping->group, heap, size);
    }
    free_metadata(mapping, sizeof *mapping);
}

static stow_record describe_mapping(const struct tracked_mapping *mapping)
{
    stow_record record = {.data = (void *)mapping->range.start,
                          .size = get_mapping_size(mapping),
                          .label = get_mapping_display_label(mapping),
                          .space = load_relaxed(&mapping->group->space),
                          .refs = 1,
                          .flags = STOW_RECORD_KEPT,
                          .step = mapping->step,
                          .id = mapping->id,
                          .region = ""};
    set_record_site(&record, mapping->site);
    return record;
}

/* Iterates over a copy, because `visit` may itself map memory. */
bool for_each_mapping(int (*visit)(const stow_record *record, void *context), void *context)
{
    struct array records = ARRAY_OF(stow_record);
    acquire_lock(LOCK_GROUPS);
    struct mapping_range remaining = {0, UINTPTR_MAX};
    for (const struct tracked_mapping *mapping; (mapping = find_first_mapping(remaining));) {
        stow_record *record = mapping->group ? append_array_item(&records) : NULL;
        if (record)
            *record = describe_mapping(mapping);
        remaining.start = mapping->range.end;
    }
    release_lock(LOCK_GROUPS);
    bool is_complete = !records.has_failed;
    for (size_t i = 0; is_complete && i < records.count; i++)
        if (visit(get_array_item(&records, i), context) != 0)
            break;
    destroy_array(&records);
    return is_complete;
}

/* The allocator's mappings */

static struct allocator_mapping {
    _Atomic uintptr_t caller, start, end;
} allocator_mappings[MAX_ALLOCATOR_MAPPINGS];
static _Atomic size_t allocator_mapping_count; /* May exceed MAX_ALLOCATOR_MAPPINGS. */

/* Until set_allocator_code_range is called, any code may be the allocator's. */
static _Atomic uintptr_t allocator_code_start, allocator_code_size = UINTPTR_MAX;

void set_allocator_code_range(uintptr_t start, size_t size)
{
    store_relaxed(&allocator_code_start, start);
    store_relaxed(&allocator_code_size, size);
}

static bool is_allocator_code(uintptr_t address)
{
    return address - load_relaxed(&allocator_code_start) < load_relaxed(&allocator_code_size);
}

static const struct allocator_mapping *get_allocator_mappings_end(void)
{
    return &allocator_mappings[min_size(load_relaxed(&allocator_mapping_count), MAX_ALLOCATOR_MAPPINGS)];
}

void record_allocator_mapping(uintptr_t caller, uintptr_t start, size_t size)
{
    size_t index = is_allocator_code(caller) ? add_relaxed(&allocator_mapping_count, 1) : MAX_ALLOCATOR_MAPPINGS;
    if (index >= MAX_ALLOCATOR_MAPPINGS)
        return;
    store_relaxed(&allocator_mappings[index].caller, caller);
    store_relaxed(&allocator_mappings[index].start, start);
    store_release(&allocator_mappings[index].end, start + size);
}

/* Allocators unmap the ends of a mapping to align it. If the middle is unmapped, only the part below it is kept. */
void record_allocator_unmapping(uintptr_t caller, uintptr_t start, size_t size)
{
    if (!is_allocator_code(caller))
        return;
    for (struct allocator_mapping *mapping = allocator_mappings; mapping < get_allocator_mappings_end(); mapping++) {
        if (start >= load_acquire(&mapping->end) || start + size <= load_relaxed(&mapping->start))
            continue;
        if (start <= load_relaxed(&mapping->start))
            store_relaxed(&mapping->start, start + size);
        else
            store_relaxed(&mapping->end, start);
    }
}

void for_each_allocator_mapping(void (*visit)(uintptr_t start, size_t size, void *context), void *context)
{
    const struct intercepted_process *process = get_intercepted_process();
    if (!are_all_malloc_blocks_tracked() || !load_relaxed(&process->is_allocator_covered) ||
        load_relaxed(&process->is_allocator_bypassed))
        return;
    for (const struct allocator_mapping *mapping = allocator_mappings; mapping < get_allocator_mappings_end();
         mapping++) {
        uintptr_t end = load_acquire(&mapping->end), start = load_relaxed(&mapping->start);
        if (start < end && is_allocator_code(load_relaxed(&mapping->caller)))
            visit(start, end - start, context);
    }
}
