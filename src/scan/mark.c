/* The breadth-first traversal of the blocks, and the index that maps each scanned word to a block. */
#include "scan/scan.h"

#include <stowage/align.h>

/* Maximum distance before a block at which a pointer still references it. */
constexpr size_t MAX_HEADER_OFFSET = sizeof(stow_header);

constexpr size_t MIN_GAP_BETWEEN_ZONES = 256 * MIB;
constexpr size_t BLOCKS_PER_BUCKET = 2;

constexpr size_t WORD_SIZE = sizeof(uintptr_t);

/*
 * If the first PROBE_SIZE bytes of a large block contain no pointer, the block is probably numeric data. It is
 * deferred, because the scan may finish without it.
 */
constexpr size_t PROBE_SIZE = 4 * KIB;
constexpr size_t MIN_DEFERRED_BLOCK_SIZE = 64 * KIB;

constexpr size_t WORK_PER_BLOCK = 256;
constexpr size_t WORK_BETWEEN_DEADLINE_CHECKS = 4 * MIB;

/* Beyond this many nodes, a block gets the holder path of the first block that was reached in its group. */
constexpr size_t MAX_PATH_NODES = 262144;
constexpr int MAX_CYCLE_LENGTH = 16;

constexpr size_t DISCARD_UNIT = 256 * KIB;

struct pending_block {
    uint32_t block, path;
};

struct block_alias {
    struct address_interval values;
    uintptr_t block_start;
};

struct device_block_lists device_block_lists;

struct address_zone {
    uintptr_t lowest, highest;
    size_t first_block, block_count;
    size_t first_bucket;
    unsigned shift; /* log2 of the bucket width in bytes. */
};

/* Sets SNAPSHOT_NESTED on block `inner`, and stores the innermost earlier block that contains its start. */
static void link_enclosing_block(struct block_index *index, size_t inner)
{
    struct block_snapshot *block = get_snapshot_block(index->snapshot, inner);
    size_t outer = inner - 1;
    while (get_snapshot_block_end(get_snapshot_block(index->snapshot, outer)) <= block->start)
        if (!move_to_enclosing_block(index, &outer))
            return;
    if (!reserve_array(&index->enclosing_blocks, index->snapshot->blocks.count))
        return;
    ((uint32_t *)index->enclosing_blocks.items)[inner] = (uint32_t)outer;
    block->flags |= SNAPSHOT_NESTED;
}

static void split_into_zones(struct block_index *index)
{
    struct address_zone *zone = NULL;
    for (size_t i = 0; i < index->snapshot->blocks.count; i++) {
        const struct block_snapshot *block = get_snapshot_block(index->snapshot, i);
        if (zone && block->start < zone->highest) {
            link_enclosing_block(index, i);
        } else if (!zone || block->start - zone->highest >= MIN_GAP_BETWEEN_ZONES) {
            if (!(zone = append_array_item(&index->zones)))
                return;
            *zone = (struct address_zone){block->start - min_size(block->start, MAX_HEADER_OFFSET), .first_block = i};
        }
        zone->highest = max_size(zone->highest, get_snapshot_block_end(block));
        zone->block_count++;
    }
}

/* Each entry is the number of blocks that start before its bucket. One extra entry ends the zone. */
static void fill_zone_buckets(struct block_index *index, struct address_zone *zone)
{
    uintptr_t width = zone->highest - zone->lowest;
    while (width >> zone->shift > zone->block_count / BLOCKS_PER_BUCKET)
        zone->shift++;
    zone->first_bucket = index->buckets.count;
    size_t block = zone->first_block, end = block + zone->block_count;
    for (size_t bucket = 0; bucket <= (width >> zone->shift) + 1; bucket++) {
        while (block < end &&
               (get_snapshot_block(index->snapshot, block)->start - zone->lowest) >> zone->shift < bucket)
            block++;
        *(uint32_t *)get_array_item(&index->buckets, index->buckets.count++) = (uint32_t)block;
    }
}

static bool build_block_index(struct block_index *index, struct snapshot *snapshot)
{
    index->snapshot = snapshot;
    index->zones = ARRAY_OF(struct address_zone);
    index->buckets = index->enclosing_blocks = ARRAY_OF(uint32_t);
    split_into_zones(index);
    if (index->zones.has_failed || index->enclosing_blocks.has_failed ||
        !reserve_array(&index->buckets, snapshot->blocks.count / BLOCKS_PER_BUCKET + 2 * index->zones.count))
        return false;
    for (size_t i = 0; i < index->zones.count; i++) {
        struct address_zone *zone = get_array_item(&index->zones, i);
        fill_zone_buckets(index, zone);
        for (uintptr_t high_bits = zone->lowest >> 32; high_bits <= zone->highest >> 32; high_bits++)
            index->has_high_bits[(uint16_t)high_bits] = true;
        index->lowest = i == 0 ? zone->lowest : index->lowest;
        index->address_span = zone->highest - index->lowest;
    }
    return true;
}

static void free_block_index(struct block_index *index)
{
    destroy_array(&index->zones);
    destroy_array(&index->buckets);
    destroy_array(&index->enclosing_blocks);
}

/*
 * Sets `*upper_bound` to the number of blocks that start at or below `address`. Returns false if no zone contains
 * `address`.
 */
static bool find_block_upper_bound(const struct block_index *index, uintptr_t address, size_t *upper_bound)
{
    size_t zone_count = find_upper_bound(&index->zones, address);
    const struct address_zone *zone = zone_count > 0 ? get_array_item(&index->zones, zone_count - 1) : NULL;
    if (!zone || address > zone->highest)
        return false;
    const uint32_t *bucket =
        get_array_item(&index->buckets, zone->first_bucket + ((address - zone->lowest) >> zone->shift));
    *upper_bound = find_upper_bound_between(&index->snapshot->blocks, address, bucket[0], bucket[1]);
    return true;
}

/* A fast filter that rejects nearly every `word` that is not a pointer to a block. */
static bool is_possible_pointer(const struct block_index *index, uintptr_t word)
{
    return word - index->lowest <= index->address_span && index->has_high_bits[(uint16_t)(word >> 32)];
}

/* Sets SNAPSHOT_CHUNK on each block that contains `chunk`, so that it is not scanned as one object. */
static void flag_chunk_blocks(struct address_interval chunk, void *context)
{
    struct marker *marker = context;
    size_t index;
    if (!find_block_upper_bound(&marker->index, chunk.start, &index) || index == 0)
        return;
    index--;
    do {
        struct block_snapshot *block = get_snapshot_block(marker->snapshot, index);
        if (get_snapshot_block_end(block) >= chunk.end) {
            marker->candidate_count -= is_orphan_candidate(marker->snapshot, block);
            block->flags |= SNAPSHOT_CHUNK;
        }
    } while (move_to_enclosing_block(&marker->index, &index));
}

static void flag_snapshot_block(const struct snapshot *snapshot, const void *data, uint16_t flag)
{
    struct block_snapshot *block = find_snapshot_block_at(snapshot, (uintptr_t)data);
    if (block)
        block->flags |= flag;
}

static void flag_library_block(const void *data, void *marker)
{
    flag_snapshot_block(((struct marker *)marker)->snapshot, data, SNAPSHOT_OF_LIBRARY);
}

/* The OpenMP runtime's table has the address of `host`, which must not keep it or its mirror reachable. */
static void flag_mapped_host_block(const void *host, const void *, void *marker)
{
    flag_snapshot_block(((struct marker *)marker)->snapshot, host, SNAPSHOT_NEEDS_PROGRAM_HOLDER);
}

static void add_block_alias(uintptr_t start, uintptr_t end, const void *data, void *context)
{
    struct marker *marker = context;
    struct block_alias *alias = append_array_item(&marker->aliases);
    if (alias)
        *alias = (struct block_alias){{start, end}, (uintptr_t)data};
    flag_snapshot_block(marker->snapshot, data, SNAPSHOT_PLACEHOLDER);
}

enum memory_owner get_site_owner(const struct site *site)
{
    return is_runtime_site(site) && get_module_role(site->text) == ROLE_RUNTIME ? MEMORY_OF_RUNTIME : MEMORY_OF_PROGRAM;
}

bool init_marker(struct marker *marker, struct snapshot *snapshot, struct array *paths)
{
    for (size_t i = 0; i < snapshot->groups.count; i++) {
        struct group_snapshot *group = get_snapshot_group(snapshot, i);
        group->owner = get_site_owner(load_relaxed(&group->allocation_group->site));
    }
    marker->snapshot = snapshot;
    marker->paths = paths;
    marker->worklist = marker->deferred = marker->device_blocks = ARRAY_OF(struct pending_block);
    for (size_t i = 0; i < snapshot->blocks.count; i++)
        marker->candidate_count += is_orphan_candidate(snapshot, get_snapshot_block(snapshot, i));
    if (!build_block_index(&marker->index, snapshot))
        return false;
    for_each_pool_chunk(flag_chunk_blocks, marker);
    marker->aliases = ARRAY_OF(struct block_alias);
    VISIT_DEVICE_BLOCKS(for_each_mirror, flag_mapped_host_block, marker);
    VISIT_DEVICE_BLOCKS(for_each_library_block, flag_library_block, marker);
    VISIT_DEVICE_BLOCKS(for_each_alias, add_block_alias, marker);
    sort_address_intervals(&marker->aliases);
    return !marker->aliases.has_failed && append_array_item(paths) &&
           reserve_array(&marker->worklist, snapshot->blocks.count);
}

void free_marker(struct marker *marker)
{
    free_block_index(&marker->index);
    destroy_array(&marker->aliases);
    destroy_array(&marker->worklist);
    destroy_array(&marker->deferred);
    destroy_array(&marker->device_blocks);
}

static uint32_t add_path_node(struct marker *marker, struct path_node path)
{
    struct path_node *node = append_array_item(marker->paths);
    if (!node)
        return 0;
    *node = path;
    return (uint32_t)(marker->paths->count - 1);
}

static bool has_same_label_and_site(const struct group_snapshot *a, const struct group_snapshot *b)
{
    return load_relaxed(&a->allocation_group->label) == load_relaxed(&b->allocation_group->label) &&
           load_relaxed(&a->allocation_group->site)->without_stack ==
               load_relaxed(&b->allocation_group->site)->without_stack;
}

/*
 * Returns a node for `group` below `parent`. Reuses a recent ancestor with the same label and site, so that a linked
 * list or a tree gives a short path.
 */
static uint32_t extend_path(struct marker *marker, uint32_t parent, const struct group_snapshot *group)
{
    uint32_t ancestor = parent;
    for (int steps = 0; steps < MAX_CYCLE_LENGTH; steps++) {
        const struct path_node *path = get_array_item(marker->paths, ancestor);
        if (!path->parent)
            break;
        if (has_same_label_and_site(get_snapshot_group(marker->snapshot, path->group), group))
            return ancestor;
        ancestor = path->parent;
    }
    struct path_node path = *(const struct path_node *)get_array_item(marker->paths, parent);
    return add_path_node(marker, (struct path_node){parent, group->index, path.kind, path.address});
}

static uint32_t get_path_to_group(struct marker *marker, struct group_snapshot *group, struct pointer_source *source,
                                  const uintptr_t *word)
{
    if (group->first_path && (marker->paths->count > MAX_PATH_NODES || group->cached_parent == source->path))
        return source->path == group->cached_parent ? group->cached_path : group->first_path;
    uint32_t parent = source->path;
    if (!parent)
        parent = add_path_node(marker, (struct path_node){.kind = source->kind, .address = (uintptr_t)word});
    /* Each global variable is a separate root, so its node cannot be reused for the next word. */
    if (source->kind != ROOT_GLOBAL)
        source->path = parent;
    group->cached_parent = parent;
    group->cached_path = extend_path(marker, parent, group);
    group->first_path = group->first_path ? group->first_path : group->cached_path;
    return group->cached_path;
}

static void enqueue_block(struct array *list, struct pending_block pending)
{
    struct pending_block *slot = append_array_item(list);
    if (slot)
        *slot = pending;
}

static void mark_reached(struct marker *marker, size_t index, struct pointer_source *source, const uintptr_t *word)
{
    struct block_snapshot *block = get_snapshot_block(marker->snapshot, index);
    marker->hit_count++;
    if (block->flags & SNAPSHOT_REACHED)
        return;
    /* A driver's tables are untracked memory. A library's are blocks, which are reached through its handles. */
    bool is_library_reference = (block->flags & SNAPSHOT_OF_LIBRARY) && !source->is_mapping;
    if ((block->flags & SNAPSHOT_NEEDS_PROGRAM_HOLDER) && source->owner != MEMORY_OF_PROGRAM && !is_library_reference) {
        if (source->owner == MEMORY_OF_UNKNOWN_OWNER)
            block->flags |= SNAPSHOT_HAS_UNKNOWN_HOLDER;
        return;
    }
    struct group_snapshot *group = get_snapshot_group(marker->snapshot, block->group);
    marker->candidate_count -= is_orphan_candidate(marker->snapshot, block);
    block->flags |= SNAPSHOT_REACHED;
    struct pending_block pending = {(uint32_t)index, get_path_to_group(marker, group, source, word)};
    if (block->size >= WORD_SIZE && !(block->flags & (SNAPSHOT_CHUNK | SNAPSHOT_PLACEHOLDER)))
        enqueue_block(group->is_on_device && !marker->reads_devices ? &marker->device_blocks : &marker->worklist,
                      pending);
}

void mark_block(struct marker *marker, size_t index, struct pointer_source *source)
{
    mark_reached(marker, index, source, (const uintptr_t *)get_snapshot_block(marker->snapshot, index)->start);
}

/*
 * Returns the number of bytes before `block` in which a pointer still references it. For a malloc block that is one
 * word, because glibc's own chunk pointers are two words before the data.
 */
static size_t get_header_size(const struct marker *marker, const struct block_snapshot *block)
{
    if (get_snapshot_group(marker->snapshot, block->group)->is_intercepted)
        return WORD_SIZE;
    return block->flags & SNAPSHOT_ADOPTED ? 0 : MAX_HEADER_OFFSET;
}

/* A driver may retain the address of a guard that it copied, so a pointer just past a device block is no reference. */
static bool is_device_guard_offset(const struct marker *marker, const struct block_snapshot *block, size_t offset)
{
    return offset == block->size && offset > 0 && !(block->flags & SNAPSHOT_ADOPTED) &&
           get_snapshot_group(marker->snapshot, block->group)->is_on_device;
}

/*
 * Marks block `index`, and each block that encloses it, if it contains `value`. Pointers from libc's globals into a
 * block's last word are ignored: the arena points at the headers of free chunks, which overlap the previous block.
 */
static void mark_containing_blocks(struct marker *marker, size_t index, uintptr_t value, struct pointer_source *source,
                                   const uintptr_t *word)
{
    do {
        const struct block_snapshot *block = get_snapshot_block(marker->snapshot, index);
        size_t offset = value - block->start;
        if (offset <= block->size && !is_device_guard_offset(marker, block, offset) &&
            (!source->is_libc || offset == 0 || offset + WORD_SIZE < block->size))
            mark_reached(marker, index, source, word);
    } while (move_to_enclosing_block(&marker->index, &index));
}

/* Marks every block that `value` points to. `word` is the address of `value` in the program, not in a read buffer. */
NOINLINE static void follow_pointer(struct marker *marker, uintptr_t value, struct pointer_source *source,
                                    const uintptr_t *word)
{
    const struct snapshot *snapshot = marker->snapshot;
    size_t upper_bound;
    /* Fetch a linked list's next node during the lookup. A prefetch never faults. */
    __builtin_prefetch((const void *)value);
    if (!find_block_upper_bound(&marker->index, value, &upper_bound))
        return;
    /* AddressSanitizer keeps the frames of returned functions in an anonymous mapping. Their pointers are stale. */
    if (source->is_mapping && is_poisoned_by_asan(word))
        return;
    for (size_t next = upper_bound; next < snapshot->blocks.count; next++) {
        const struct block_snapshot *block = get_snapshot_block(snapshot, next);
        if (block->start - value > MAX_HEADER_OFFSET)
            break;
        /* A driver knows a pool's chunk by the header of its first block, which a program has no reason to store. */
        if (block->start - value <= get_header_size(marker, block) &&
            (source->owner == MEMORY_OF_PROGRAM || !(block->flags & SNAPSHOT_NEEDS_PROGRAM_HOLDER)))
            mark_reached(marker, next, source, word);
    }
    if (upper_bound == 0)
        return;
    mark_containing_blocks(marker, upper_bound - 1, value, source, word);
    /* `value` may be both the start of one block and one past the end of another. */
    size_t below = upper_bound;
    while (below > 0 && get_snapshot_block(snapshot, below - 1)->start == value)
        below--;
    if (below > 0 && below < upper_bound)
        mark_containing_blocks(marker, below - 1, value, source, word);
}

static void follow_aliases(struct marker *marker, uintptr_t value, struct pointer_source *source, const uintptr_t *word)
{
    const struct block_alias *aliases = marker->aliases.items;
    size_t upper_bound = find_upper_bound(&marker->aliases, value);
    for (size_t i = upper_bound; i > 0 && aliases[i - 1].values.start == aliases[upper_bound - 1].values.start; i--)
        if (value < aliases[i - 1].values.end)
            follow_pointer(marker, aliases[i - 1].block_start, source, word);
}

TRACER_CODE static void scan_words(struct marker *marker, const uintptr_t *words, size_t count,
                                   struct pointer_source *source, const uintptr_t *original_address)
{
    const uintptr_t lowest = marker->index.lowest, width = marker->index.address_span;
    for (size_t i = 0; i < count; i++)
        if (unlikely(words[i] - lowest <= width) && is_possible_pointer(&marker->index, words[i]))
            follow_pointer(marker, words[i], source, original_address + i);
    for (size_t i = 0; marker->aliases.count > 0 && i < count; i++)
        if (words[i] && !(words[i] >> MAX_ADDRESS_BITS))
            follow_aliases(marker, words[i], source, original_address + i);
}

void mark_words(struct marker *marker, const uintptr_t *words, size_t count, struct pointer_source *source)
{
    scan_words(marker, words, count, source, words);
}

static void charge_scan_work(struct marker *marker, size_t work)
{
    if ((marker->work_since_deadline_check += work) < WORK_BETWEEN_DEADLINE_CHECKS)
        return;
    marker->work_since_deadline_check = 0;
    marker->has_timed_out = marker->deadline_us && get_monotonic_time_us() > marker->deadline_us;
}

static struct address_interval trim_to_words(struct address_interval range)
{
    return (struct address_interval){stow_align_up(range.start, WORD_SIZE), stow_align_down(range.end, WORD_SIZE)};
}

/*
 * Returns the number of unreadable bytes. `device_block` is the block that contains `range`, or NULL for host memory.
 */
static size_t scan_range(struct marker *marker, struct address_interval range, struct pointer_source *source,
                         const struct block_snapshot *device_block)
{
    size_t unreadable_bytes = 0;
    for (range = trim_to_words(range); range.start < range.end && !is_marking_done(marker);) {
        struct memory_run run = device_block ? read_device_run(device_block, range, marker->memory.buffer)
                                             : read_memory_run(&marker->memory, range);
        if (run.words && unlikely(source->inference))
            propagate_owner(source->inference, run.words, run.size / WORD_SIZE, source->owner);
        else if (run.words)
            scan_words(marker, run.words, run.size / WORD_SIZE, source, (const uintptr_t *)range.start);
        unreadable_bytes += run.is_unreadable ? run.size : 0;
        range.start += run.size;
        charge_scan_work(marker, WORK_PER_BLOCK + min_size(run.size, MAX_READ_SIZE));
    }
    return unreadable_bytes;
}

size_t mark_range(struct marker *marker, struct address_interval range, struct pointer_source *source)
{
    return scan_range(marker, range, source, NULL);
}

static void scan_block_range(struct marker *marker, struct pending_block pending, size_t from, size_t to)
{
    const struct block_snapshot *block = get_snapshot_block(marker->snapshot, pending.block);
    const struct group_snapshot *group = get_snapshot_group(marker->snapshot, block->group);
    struct pointer_source source = {.kind = ROOT_UNTRACKED, .path = pending.path, .owner = group->owner};
    /* Extend the range so that it includes the word that crosses `to` if the block is unaligned. */
    struct address_interval range = {block->start + from, block->start + min_size(to + WORD_SIZE - 1, block->size)};
    marker->unscanned_bytes += scan_range(marker, range, &source, group->is_on_device ? block : NULL);
}

static void scan_or_defer_block(struct marker *marker, struct pending_block pending)
{
    size_t size = get_snapshot_block(marker->snapshot, pending.block)->size, hits = marker->hit_count;
    size_t probe_size = size < MIN_DEFERRED_BLOCK_SIZE ? size : PROBE_SIZE;
    scan_block_range(marker, pending, 0, probe_size);
    if (probe_size < size && marker->hit_count == hits)
        enqueue_block(&marker->deferred, pending);
    else if (probe_size < size)
        scan_block_range(marker, pending, probe_size, size);
}

void drain_worklist(struct marker *marker)
{
    struct array *worklist = &marker->worklist;
    while (marker->worklist_head < worklist->count && !is_marking_done(marker)) {
        scan_or_defer_block(marker, *(struct pending_block *)get_array_item(worklist, marker->worklist_head++));
        /* Release the pages of the consumed entries, to limit the scan's RSS. */
        if (marker->worklist_head * worklist->item_size >= marker->worklist_discarded + DISCARD_UNIT) {
            discard_metadata_pages((char *)worklist->items + marker->worklist_discarded, DISCARD_UNIT);
            marker->worklist_discarded += DISCARD_UNIT;
        }
    }
}

void scan_deferred_blocks(struct marker *marker)
{
    drain_worklist(marker);
    for (size_t i = 0; i < marker->deferred.count && !is_marking_done(marker); i++) {
        struct pending_block pending = *(struct pending_block *)get_array_item(&marker->deferred, i);
        scan_block_range(marker, pending, PROBE_SIZE, get_snapshot_block(marker->snapshot, pending.block)->size);
        drain_worklist(marker);
    }
    marker->deferred.count = 0;
}

void scan_device_blocks(struct marker *marker)
{
    marker->memory.are_threads_running = true;
    for (size_t i = 0; i < marker->device_blocks.count; i++) {
        struct pending_block pending = *(struct pending_block *)get_array_item(&marker->device_blocks, i);
        if (marker->reads_devices)
            enqueue_block(&marker->worklist, pending);
        else
            marker->unscanned_bytes += get_snapshot_block(marker->snapshot, pending.block)->size;
    }
    scan_deferred_blocks(marker);
}
