/* Copies the list of live blocks while the allocator is locked. */
#include "scan/scan.h"

#include "block/block.h"
#include "stack/stack.h"

/* Other threads can still allocate on their fast paths while a dump's snapshot is taken. */
constexpr size_t EXTRA_BLOCK_CAPACITY = 4096;

/* Follows each struct block_snapshot in a snapshot that is taken with details. */
struct [[gnu::packed, gnu::aligned(4)]] block_snapshot_details {
    uint64_t id;
    uint32_t age, refs; /* `age` is in steps. */
};

struct snapshot_builder {
    struct snapshot *snapshot;
    struct group_snapshot *cached_group;
    uint64_t first_local_id;
};

static struct group_snapshot *add_group_snapshot(struct snapshot *snapshot, struct allocation_group *allocation_group)
{
    struct group_snapshot *group = allocate_metadata(sizeof *group);
    struct group_snapshot **slot = group ? append_array_item(&snapshot->groups) : NULL;
    if (!slot) {
        free_metadata(group, sizeof *group);
        snapshot->groups.has_failed = true;
        return NULL;
    }
    allocation_group->retain_count++;
    const struct site *site = load_relaxed(&allocation_group->site);
    const struct backend *backend = &load_relaxed(&allocation_group->space)->pool->backend;
    *group = (struct group_snapshot){.allocation_group = allocation_group,
                                     .index = (uint32_t)(snapshot->groups.count - 1),
                                     .kept = load_relaxed(&allocation_group->kept),
                                     .is_intercepted = is_intercepted_site(site),
                                     .is_on_device = !backend_is_host_accessible(backend),
                                     .needs_program_holder =
                                         backend->ops.type >= STOW_MEMORY_PINNED && !is_runtime_site(site)};
    HASH_ADD_PTR(snapshot->group_table, allocation_group, group);
    snapshot->groups.has_failed |= !IS_IN_HASH_TABLE(group);
    return *slot = group;
}

/* Adds every allocation group that has live blocks. Returns the total number of those blocks. */
static size_t add_live_groups(struct snapshot *snapshot)
{
    size_t count = 0;
    for (struct allocation_group *allocation_group = NULL; (allocation_group = get_next_group(allocation_group));) {
        stow_usage live = {0};
        add_group_usage(allocation_group, &live);
        struct group_snapshot *group = live.live_count > 0 ? add_group_snapshot(snapshot, allocation_group) : NULL;
        if (group)
            group->counted = (struct block_total){live.live_bytes, live.live_count};
        count += live.live_count;
    }
    return count;
}

static struct group_snapshot *get_group_snapshot(struct snapshot_builder *builder,
                                                 struct allocation_group *allocation_group)
{
    if (likely(builder->cached_group && builder->cached_group->allocation_group == allocation_group))
        return builder->cached_group;
    HASH_FIND_PTR(builder->snapshot->group_table, &allocation_group, builder->cached_group);
    return builder->cached_group ? builder->cached_group : add_group_snapshot(builder->snapshot, allocation_group);
}

static bool add_block_snapshot(const stow_record *record, struct allocation_group *allocation_group, void *context)
{
    struct snapshot_builder *builder = context;
    struct snapshot *snapshot = builder->snapshot;
    struct group_snapshot *group = get_group_snapshot(builder, allocation_group);
    struct block_snapshot *block = group ? append_array_item(&snapshot->blocks) : NULL;
    if (!block)
        return false;
    group->listed.bytes += record->size;
    group->listed.count++;
    *block = (struct block_snapshot){
        .start = (uintptr_t)record->data, .size = record->size & (((uint64_t)1 << 48) - 1), .group = group->index};
    if (record->flags & STOW_RECORD_ADOPTED)
        block->flags |= SNAPSHOT_ADOPTED;
    if (group->needs_program_holder)
        block->flags |= SNAPSHOT_NEEDS_PROGRAM_HOLDER;
    if (record->id < builder->first_local_id)
        block->flags |= SNAPSHOT_INHERITED;
    if (snapshot->blocks.item_size > sizeof *block)
        *(struct block_snapshot_details *)(block + 1) = (struct block_snapshot_details){
            record->id, (uint32_t)(snapshot->step - min_size(record->step, snapshot->step)), record->refs};
    return false;
}

static bool is_block_before(const void *first, const void *second)
{
    const struct block_snapshot *a = first, *b = second;
    return a->start != b->start ? a->start < b->start : a->size > b->size;
}

bool take_snapshot(struct snapshot *snapshot, bool with_details)
{
    ASSERT_LOCKED(LOCK_GROUPS);
    size_t size = sizeof(struct block_snapshot) + (with_details ? sizeof(struct block_snapshot_details) : 0);
    *snapshot = (struct snapshot){.blocks = {.item_size = size},
                                  .groups = ARRAY_OF(struct group_snapshot *),
                                  .usages = ARRAY_OF(stow_usage),
                                  .step = load_relaxed(&current_step)};
    size_t count = add_live_groups(snapshot);
    stow_usage *usage;
    for (const stow_space *space = NULL;
         (space = get_next_space(space)) && (usage = append_array_item(&snapshot->usages));)
        stow_space_usage(space, usage);
    if (!reserve_array(&snapshot->blocks, count + count / 8 + EXTRA_BLOCK_CAPACITY))
        return false;
    struct snapshot_builder builder = {.snapshot = snapshot, .first_local_id = get_first_id_after_fork()};
    for_each_block(nullptr, ITERATE_LOCKED, add_block_snapshot, &builder);
    sort_array(&snapshot->blocks, is_block_before);
    return !snapshot->blocks.has_failed && !snapshot->groups.has_failed && snapshot->blocks.count < UINT32_MAX;
}

void free_snapshot(struct snapshot *snapshot)
{
    HASH_CLEAR(hh, snapshot->group_table);
    for (size_t i = 0; i < snapshot->groups.count; i++) {
        struct group_snapshot *group = get_snapshot_group(snapshot, i);
        release_allocation_group(group->allocation_group);
        free_metadata(group, sizeof *group);
    }
    destroy_array(&snapshot->groups);
    destroy_array(&snapshot->usages);
    destroy_array(&snapshot->blocks);
}

static bool is_same_block(const struct block_snapshot *block, const stow_record *record)
{
    return block->start == (uintptr_t)record->data && block->size == record->size;
}

const struct block_snapshot *find_snapshot_block(struct snapshot *snapshot, const stow_record *record)
{
    size_t next = snapshot->cursor + 1;
    if (next > snapshot->blocks.count || !is_same_block(get_snapshot_block(snapshot, next - 1), record))
        next = find_upper_bound(&snapshot->blocks, (uintptr_t)record->data);
    snapshot->cursor = next;
    for (; next > 0 && get_snapshot_block(snapshot, next - 1)->start == (uintptr_t)record->data; next--)
        if (is_same_block(get_snapshot_block(snapshot, next - 1), record))
            return get_snapshot_block(snapshot, next - 1);
    return NULL;
}

struct block_snapshot *find_snapshot_block_at(const struct snapshot *snapshot, uintptr_t start)
{
    size_t upper_bound = find_upper_bound(&snapshot->blocks, start);
    struct block_snapshot *block = upper_bound > 0 ? get_snapshot_block(snapshot, upper_bound - 1) : NULL;
    return block && block->start == start ? block : NULL;
}

void describe_group_snapshot(const struct group_snapshot *group, stow_record *out)
{
    const struct allocation_group *allocation_group = group->allocation_group;
    *out = (stow_record){.label = load_relaxed(&allocation_group->label),
                         .space = load_relaxed(&allocation_group->space),
                         .flags = group->kept ? STOW_RECORD_KEPT : 0,
                         .region = load_relaxed(&allocation_group->region)};
    set_record_site(out, load_relaxed(&allocation_group->site));
}

void describe_snapshot_block(const struct snapshot *snapshot, size_t index, stow_record *out)
{
    const struct block_snapshot *block = get_snapshot_block(snapshot, index);
    const struct block_snapshot_details *details = (const struct block_snapshot_details *)(block + 1);
    describe_group_snapshot(get_snapshot_group(snapshot, block->group), out);
    out->data = (void *)block->start;
    out->size = block->size;
    out->refs = details->refs;
    out->flags |= block->flags & SNAPSHOT_ADOPTED ? STOW_RECORD_ADOPTED : 0;
    out->step = snapshot->step - details->age;
    out->id = details->id;
}
