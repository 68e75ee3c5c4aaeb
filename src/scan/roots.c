/* Visits the roots, in the order that gives the most informative holder paths. */
#include "scan/scan.h"

#include <stowage/align.h>

#include "tag/tag.h"
#include "transfer/transfer.h"

/* A larger untracked mapping is probably numeric data, so it is scanned after the deferred blocks. */
constexpr size_t MAX_EARLY_MAPPING_SIZE = 64 * MIB;

static _Atomic(const void *) handler_context;

struct root_walk {
    struct marker *marker;
    struct root_layout *layout;
    struct pointer_source source;
};

static const struct pointer_source root_set_sources[ROOT_SET_COUNT] = {
    [ROOTS_GLOBALS] = {.kind = ROOT_GLOBAL},
    [ROOTS_RUNTIME_GLOBALS] = {.kind = ROOT_GLOBAL, .owner = MEMORY_OF_RUNTIME},
    [ROOTS_LIBC_GLOBALS] = {.kind = ROOT_GLOBAL, .is_libc = true},
    [ROOTS_THREAD_LOCALS] = {.kind = ROOT_THREAD_LOCAL},
    [ROOTS_STACKS] = {.kind = ROOT_STACK},
    [ROOTS_RUNTIME_STACKS] = {.kind = ROOT_STACK, .owner = MEMORY_OF_RUNTIME}};

void set_handler_context_root(const void *context)
{
    store_relaxed(&handler_context, context);
}

/*
 * Returns the range to skip for `block` in untracked memory. For a malloc block that is rounded out to whole pages,
 * because any other live data on those pages is another block.
 */
static struct address_interval get_block_extent(const struct root_walk *walk, const struct block_snapshot *block)
{
    bool is_malloc_block = !(block->flags & SNAPSHOT_ADOPTED) && walk->source.kind == ROOT_UNTRACKED &&
                           get_snapshot_group(walk->marker->snapshot, block->group)->is_intercepted;
    size_t unit = is_malloc_block ? (size_t)1 << walk->marker->memory.page_bits : 1;
    return (struct address_interval){stow_align_down(block->start, unit),
                                     stow_align_up(get_snapshot_block_end(block), unit)};
}

/* Returns the index of the first block that can end at or after `address`. */
static size_t find_first_block_from(const struct marker *marker, uintptr_t address)
{
    size_t index = max_size(find_upper_bound(&marker->snapshot->blocks, address), 1) - 1;
    while (index < marker->snapshot->blocks.count && move_to_enclosing_block(&marker->index, &index))
        continue;
    return index;
}

/*
 * Scans the parts of `range` that are outside all blocks, because a block is scanned only once it is reached. A block
 * that is itself located in a global or on a stack is always reached.
 */
static void mark_range_between_blocks(struct root_walk *walk, struct address_interval range, bool by_pages)
{
    struct marker *marker = walk->marker;
    enum root_kind kind = walk->source.kind;
    for (size_t i = find_first_block_from(marker, range.start);
         i < marker->snapshot->blocks.count && range.start < range.end; i++) {
        const struct block_snapshot *block = get_snapshot_block(marker->snapshot, i);
        struct address_interval extent = by_pages
                                             ? get_block_extent(walk, block)
                                             : (struct address_interval){block->start, get_snapshot_block_end(block)};
        if (extent.start >= range.end)
            break;
        if (extent.end <= range.start || (block->flags & SNAPSHOT_CHUNK))
            continue;
        if (kind == ROOT_GLOBAL || kind == ROOT_STACK)
            mark_block(marker, i, &walk->source);
        mark_range(marker, (struct address_interval){range.start, extent.start}, &walk->source);
        range.start = extent.end;
    }
    mark_range(marker, range, &walk->source);
}

static void mark_root_range(struct root_walk *walk, struct address_interval rest, bool by_pages)
{
    for (struct address_interval part;
         !is_marking_done(walk->marker) && find_next_uncovered_interval(&walk->layout->excluded, &rest, &part);)
        mark_range_between_blocks(walk, part, by_pages);
}

static void mark_root_sets(struct root_walk *walk, enum root_set first, enum root_set last)
{
    for (enum root_set set = first; set <= last; set++) {
        walk->source = root_set_sources[set];
        FOR_EACH_INTERVAL (range, &walk->layout->roots[set])
            mark_root_range(walk, *range, false);
    }
}

static void mark_pointer(const void *pointer, void *context)
{
    struct root_walk *walk = context;
    mark_words(walk->marker, &(uintptr_t){(uintptr_t)pointer}, 1, &walk->source);
}

static void mark_registers(struct root_walk *walk, const struct thread_suspension *suspension)
{
    for (size_t i = 0; i < suspension->threads.count; i++) {
        const struct suspended_thread *thread = get_array_item(&suspension->threads, i);
        walk->source.owner = thread->owner;
        if (thread->state == THREAD_STOPPED)
            mark_words(walk->marker, thread->registers.words, thread->registers.count, &walk->source);
    }
}

/* Untracked memory can belong to a runtime only if one is loaded. Then it holds no device memory by default. */
static enum memory_owner get_default_owner(const struct root_walk *walk)
{
    return walk->layout->roots[ROOTS_RUNTIME_GLOBALS].count > 0 ? MEMORY_OF_RUNTIME : MEMORY_OF_PROGRAM;
}

/* In the brk heap, the program's own data from sbrk() can share a page with a malloc block. */
static void mark_untracked_range(struct root_walk *walk, struct address_interval range)
{
    const struct proc_mapping *mapping = find_proc_mapping(&walk->marker->memory, range.start);
    mark_root_range(walk, range, mapping && mapping->kind != MAPPING_HEAP);
}

/* Visits the unclassified parts of the mappings whose size is above `lower_size` and at most `upper_size`. */
static void for_each_untracked_range(struct root_walk *walk, size_t lower_size, size_t upper_size,
                                     void (*visit)(struct root_walk *walk, struct address_interval range))
{
    const struct array *mappings = &walk->marker->memory.mappings;
    for (size_t i = 0; i < mappings->count; i++) {
        const struct proc_mapping *mapping = get_array_item(mappings, i);
        struct address_interval rest = {mapping->start, mapping->end}, part;
        if (!mapping->readable || mapping->kind == MAPPING_DEVICE ||
            (mapping->kind == MAPPING_FILE && !mapping->writable && mapping->shared) ||
            rest.end - rest.start <= lower_size || rest.end - rest.start > upper_size)
            continue;
        while (find_next_uncovered_interval(&walk->layout->classified, &rest, &part))
            visit(walk, part);
    }
}

/*
 * A live tagged block without an allocation group is not in the snapshot, so it is scanned as untracked memory. It was
 * allocated inside a hook, usually by a driver, unless the program has adopted a part of it as host memory.
 */
static bool mark_uncounted_tagged_block(const struct tagged_block *block, void *context)
{
    struct root_walk *walk = context;
    struct address_interval range = {(uintptr_t)block->data, (uintptr_t)block->data + block->size};
    if (get_tagged_group(block) || get_tag_group_index(block->tag) == GROUP_INDEX_CACHED)
        return false;
    const struct array *blocks = &walk->marker->snapshot->blocks;
    bool is_adopted = find_upper_bound(blocks, range.end - 1) > find_upper_bound(blocks, range.start - 1);
    walk->source.owner = is_adopted ? MEMORY_OF_PROGRAM : get_default_owner(walk);
    mark_root_range(walk, range, false);
    return is_marking_done(walk->marker);
}

static void mark_library_roots(struct root_walk *walk)
{
    walk->source = (struct pointer_source){.kind = ROOT_LIBRARY};
    mark_pointer(load_relaxed(&handler_context), walk);
    for (const stow_space *space = NULL; (space = get_next_space(space));)
        mark_pointer(space->pool->backend.self, walk);
    for_each_queue_retained_block(mark_pointer, walk);
    struct span_position position = {0};
    for (const struct span *span; (span = find_next_span(&position));)
        if (span->size_class == CLASS_ADOPTED && span->adopted.context != get_span_block_data(span, 0))
            mark_pointer(span->adopted.context, walk);
}

/*
 * Marks the blocks that cannot be orphans. The part of a SNAPSHOT_CHUNK block that no pool uses is scanned as a root.
 */
static void mark_exempt_blocks(struct root_walk *walk)
{
    struct marker *marker = walk->marker;
    walk->source = (struct pointer_source){.kind = ROOT_KEPT};
    for (size_t i = 0; i < marker->snapshot->blocks.count; i++) {
        const struct block_snapshot *block = get_snapshot_block(marker->snapshot, i);
        if ((block->flags & SNAPSHOT_CHUNK) && !get_snapshot_group(marker->snapshot, block->group)->is_on_device)
            mark_root_range(walk, (struct address_interval){block->start, get_snapshot_block_end(block)}, false);
        if (!(block->flags & SNAPSHOT_REACHED) && !is_orphan_candidate(marker->snapshot, block))
            mark_block(marker, i, &walk->source);
    }
}

/*
 * Inferring the owners of untracked memory
 *
 * A region is a chunk of an untracked malloc, or another part of a mapping. Unless the interceptor saw who mapped it,
 * it belongs to whoever points to it. If both the program and a runtime do, as with a handle, its owner is unknown, and
 * so are the owners of the regions that it points to.
 */

struct untracked_region {
    struct address_interval range;
    uint8_t referrers; /* One bit for each enum memory_owner. */
    bool is_chunk, has_site;
};

struct owner_inference {
    struct array regions;  /* Of struct untracked_region, by address. */
    struct array worklist; /* Of pointers to the regions whose `referrers` have changed. */
};

static enum memory_owner get_region_owner(const struct untracked_region *region)
{
    if (region->referrers == 1 << MEMORY_OF_PROGRAM)
        return MEMORY_OF_PROGRAM;
    return region->referrers == 1 << MEMORY_OF_RUNTIME ? MEMORY_OF_RUNTIME : MEMORY_OF_UNKNOWN_OWNER;
}

/* Returns true if `address`, which is in memory of `owner`, is evidence about the owner of `region`. */
static bool is_region_reference(const struct untracked_region *region, uintptr_t address, enum memory_owner owner)
{
    if (region->has_site || (owner == MEMORY_OF_UNKNOWN_OWNER && get_region_owner(region) != MEMORY_OF_RUNTIME))
        return false;
    if (!region->is_chunk)
        return address < region->range.end;
    /*
     * A runtime keeps pointers to the program's buffers, which are often members of a larger struct. malloc's own
     * pointers to the next chunk are in the last word.
     */
    return owner == MEMORY_OF_RUNTIME ? address == region->range.start : address < region->range.end - sizeof address;
}

TRACER_CODE void propagate_owner(struct owner_inference *inference, const uintptr_t *words, size_t count,
                                 enum memory_owner owner)
{
    for (size_t i = 0; i < count; i++) {
        size_t upper_bound = words[i] >> MAX_ADDRESS_BITS ? 0 : find_upper_bound(&inference->regions, words[i]);
        struct untracked_region *region = upper_bound ? get_array_item(&inference->regions, upper_bound - 1) : NULL;
        if (!region || (region->referrers >> owner & 1) || !is_region_reference(region, words[i], owner))
            continue;
        region->referrers |= (uint8_t)(1 << owner);
        struct untracked_region **slot = append_array_item(&inference->worklist);
        if (slot)
            *slot = region;
    }
}

static void add_region(struct root_walk *walk, struct untracked_region region)
{
    struct untracked_region *slot = append_array_item(&walk->source.inference->regions);
    if (slot)
        *slot = region;
}

/* Splits `rest` at the mappings that the interceptor has recorded. */
static void add_mapping_regions(struct root_walk *walk, struct address_interval rest)
{
    for (struct untracked_region region; rest.start < rest.end; rest.start = region.range.end) {
        const struct tracked_mapping *mapping = find_first_mapping((struct mapping_range){rest.start, rest.end});
        region = (struct untracked_region){.range = rest};
        if (mapping && mapping->range.start > rest.start) {
            region.range.end = mapping->range.start;
        } else if (mapping) {
            region.range.end = min_size(rest.end, mapping->range.end);
            region.has_site = mapping->site != NULL;
            region.referrers = (uint8_t)(region.has_site << get_site_owner(mapping->site));
        }
        add_region(walk, region);
    }
}

static void list_untracked_regions(struct root_walk *walk)
{
    FOR_EACH_INTERVAL (run, &walk->layout->chunk_runs) {
        for (uintptr_t chunk = run->start; chunk < run->end;) {
            struct address_interval data = get_chunk_data(&walk->marker->memory, chunk);
            add_region(walk, (struct untracked_region){.range = data, .is_chunk = true});
            chunk = data.end - sizeof chunk;
        }
        add_address_interval(&walk->layout->classified, run->start, run->end + sizeof(uintptr_t));
    }
    merge_address_intervals(&walk->layout->classified);
    for_each_untracked_range(walk, 0, SIZE_MAX, add_mapping_regions);
    sort_address_intervals(&walk->source.inference->regions);
}

/* Records `owner` as a referrer of the regions that its memory points to, directly or through other regions. */
static void propagate_from_owner(struct root_walk *walk, enum memory_owner owner)
{
    struct owner_inference *inference = walk->source.inference;
    const struct snapshot *snapshot = walk->marker->snapshot;
    walk->source.owner = owner;
    for (size_t set = 0; set < ROOT_SET_COUNT; set++)
        if (root_set_sources[set].owner == owner)
            FOR_EACH_INTERVAL (range, &walk->layout->roots[set])
                mark_root_range(walk, *range, false);
    for (size_t i = 0; i < snapshot->blocks.count; i++) {
        const struct block_snapshot *block = get_snapshot_block(snapshot, i);
        const struct group_snapshot *group = get_snapshot_group(snapshot, block->group);
        if (group->owner == owner && !group->is_on_device && !(block->flags & SNAPSHOT_CHUNK))
            mark_range(walk->marker, (struct address_interval){block->start, get_snapshot_block_end(block)},
                       &walk->source);
    }
    if (owner == MEMORY_OF_RUNTIME)
        for_each_tagged_block(mark_uncounted_tagged_block, walk);
    for (size_t i = 0; i < inference->regions.count; i++) {
        const struct untracked_region *region = get_array_item(&inference->regions, i);
        walk->source.owner = owner;
        if (region->has_site && get_region_owner(region) == owner)
            mark_untracked_range(walk, region->range);
    }
    while (inference->worklist.count > 0) {
        auto region = *(struct untracked_region **)get_array_item(&inference->worklist, --inference->worklist.count);
        walk->source.owner = get_region_owner(region);
        mark_untracked_range(walk, region->range);
    }
}

static bool has_device_candidate(const struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->blocks.count; i++) {
        const struct block_snapshot *block = get_snapshot_block(snapshot, i);
        if ((block->flags & SNAPSHOT_NEEDS_PROGRAM_HOLDER) && is_orphan_candidate(snapshot, block))
            return true;
    }
    return false;
}

/* Scans untracked memory again, now with its owners. Returns false if metadata allocation fails. */
static bool mark_with_inferred_owners(struct root_walk *walk)
{
    struct owner_inference inference = {ARRAY_OF(struct untracked_region), ARRAY_OF(struct untracked_region *)};
    walk->source = (struct pointer_source){.kind = ROOT_UNTRACKED, .inference = &inference};
    list_untracked_regions(walk);
    propagate_from_owner(walk, MEMORY_OF_RUNTIME);
    propagate_from_owner(walk, MEMORY_OF_PROGRAM);
    walk->source = (struct pointer_source){.kind = ROOT_UNTRACKED, .is_mapping = true};
    for (size_t i = 0; i < inference.regions.count; i++) {
        const struct untracked_region *region = get_array_item(&inference.regions, i);
        walk->source.owner = get_region_owner(region);
        if (walk->source.owner != MEMORY_OF_RUNTIME)
            mark_untracked_range(walk, region->range);
    }
    scan_deferred_blocks(walk->marker);
    bool has_failed = inference.regions.has_failed || inference.worklist.has_failed;
    destroy_array(&inference.regions);
    destroy_array(&inference.worklist);
    return !has_failed && !walk->layout->classified.has_failed;
}

/* A mirror is held if its host block is, or if the host memory is in no block. */
static void mark_mirror(const void *host, const void *device, void *context)
{
    struct root_walk *walk = context;
    const struct snapshot *snapshot = walk->marker->snapshot;
    const struct block_snapshot *block = find_snapshot_block_at(snapshot, (uintptr_t)host);
    walk->source = (struct pointer_source){.kind = ROOT_UNTRACKED};
    if (block && is_orphan_candidate(snapshot, block))
        walk->source.owner = block->flags & SNAPSHOT_HAS_UNKNOWN_HOLDER ? MEMORY_OF_UNKNOWN_OWNER : MEMORY_OF_RUNTIME;
    else if (block)
        walk->source.path = get_snapshot_group(snapshot, block->group)->first_path;
    mark_pointer(device, walk);
}

/* Globals come first, so that a stale copy of a pointer on a stack is not reported as a block's holder. */
bool mark_from_roots(struct marker *marker, struct root_layout *layout, const struct thread_suspension *suspension)
{
    struct root_walk walk = {.marker = marker, .layout = layout};
    mark_root_sets(&walk, ROOTS_GLOBALS, ROOTS_LIBC_GLOBALS);
    drain_worklist(marker);

    mark_root_sets(&walk, ROOTS_THREAD_LOCALS, ROOTS_RUNTIME_STACKS);
    walk.source = root_set_sources[ROOTS_STACKS];
    mark_pointer((const void *)scanning_thread_stack, &walk);
    mark_registers(&walk, suspension);
    drain_worklist(marker);
    VISIT_DEVICE_BLOCKS(for_each_mirror, mark_mirror, &walk);

    const struct pointer_source untracked = {
        .kind = ROOT_UNTRACKED, .owner = get_default_owner(&walk), .is_mapping = true};
    walk.source = untracked;
    for_each_untracked_range(&walk, 0, MAX_EARLY_MAPPING_SIZE, mark_untracked_range);
    if (!is_marking_done(marker))
        for_each_tagged_block(mark_uncounted_tagged_block, &walk);
    scan_deferred_blocks(marker);
    walk.source = untracked;
    for_each_untracked_range(&walk, MAX_EARLY_MAPPING_SIZE, SIZE_MAX, mark_untracked_range);
    drain_worklist(marker);
    if (is_marking_done(marker))
        return true;
    mark_library_roots(&walk);
    mark_exempt_blocks(&walk);
    scan_deferred_blocks(marker);
    bool has_succeeded = untracked.owner == MEMORY_OF_PROGRAM || !has_device_candidate(marker->snapshot) ||
                         mark_with_inferred_owners(&walk);
    VISIT_DEVICE_BLOCKS(for_each_mirror, mark_mirror, &walk);
    scan_deferred_blocks(marker);
    return has_succeeded;
}
