/* Finding blocks: lookup by address, iteration, and diagnosis of pointers that match no live block. */
#include <stowage/align.h>
#include <stowage/header.h>
#include <stowage/leaks.h>

#include "base/interceptor.h"
#include "block/block.h"
#include "debug/debug.h"
#include "tag/tag.h"

static inline bool find_recorded_or_tagged_block(const void *ptr, void *out)
{
    struct found_block found;
    while (find_live_block(ptr, &found))
        if (likely(describe_live_block(found.block, found.state, out)))
            return true;
    struct tagged_block block;
    return get_interceptor() && find_containing_tagged_block(ptr, &block, out);
}

NOINLINE static int lookup_slow_path(const void *ptr, stow_record *out)
{
    stow_record ignored;
    return search_tags_with_retry(find_recorded_or_tagged_block, ptr, out ? out : &ignored);
}

/* The fast path handles a live block whose span is found directly in the address map, with no concurrent change. */
int stow_lookup(const void *ptr, stow_record *out)
{
    size_t index;
    bool needs_tree_lookup;
    const struct span *span = guess_block_span(ptr, &index, &needs_tree_lookup);
    if (unlikely(!out || !span))
        return lookup_slow_path(ptr, out);
    const struct record *record = get_span_record(span, index);
    uint64_t state = load_acquire(&record->state);
    const struct allocation_group *group = load_acquire(&record->group);
    char *data = get_span_block_data(span, index);
    size_t size = get_record_size(record);
    if (unlikely(get_ref_count(state) == 0 || !group || (uintptr_t)ptr - (uintptr_t)data >= size))
        return lookup_slow_path(ptr, out);

    out->data = data;
    out->size = size;
    read_record_attributes(span, record, state, group, out);
    if (likely(load_acquire(&record->group) == group && load_acquire(&record->state) == state))
        return 1;
    return lookup_slow_path(ptr, out);
}

/*
 * An iteration visits the blocks with a record, then the tagged blocks. It would miss a block that is promoted in
 * between, so it logs those and visits them last. A log is in metadata memory, because a visitor may call longjmp.
 */
struct promotion_log {
    uintptr_t start_count;  /* `promotion_count` when the iteration started. */
    uint64_t visited_key;   /* The iteration key of the last tagged block that was visited, or 0. */
    struct array addresses; /* Of the blocks that were promoted before their visit. */
    struct promotion_log *next;
};

/* These and the logs are protected by LOCK_ADOPTION. */
static struct promotion_log *promotion_logs;
static uintptr_t promotion_count;

uintptr_t record_promotion(const struct tagged_block *block)
{
    ASSERT_LOCKED(LOCK_ADOPTION);
    for (struct promotion_log *log = promotion_logs; log; log = log->next) {
        char **address = get_iteration_key(block) > log->visited_key ? append_array_item(&log->addresses) : NULL;
        if (address)
            *address = block->data;
    }
    return ++promotion_count;
}

/* Returns NULL if metadata allocation fails. */
static struct promotion_log *open_promotion_log(void)
{
    struct promotion_log *log = allocate_metadata(sizeof *log);
    if (!log)
        return NULL;
    acquire_lock(LOCK_ADOPTION);
    *log = (struct promotion_log){promotion_count, 0, ARRAY_OF(char *), promotion_logs};
    promotion_logs = log;
    release_lock(LOCK_ADOPTION);
    return log;
}

static bool is_promoted_since(const struct promotion_log *log, const struct span *span)
{
    return log && span->size_class == CLASS_ADOPTED && span->adopted.deleter == program_allocator.deleter &&
           (uintptr_t)span->adopted.context > log->start_count;
}

struct block_iteration {
    const stow_space *space;
    enum iteration_mode mode;
    block_visitor *visit;
    void *context;
    stow_mark id_limit;
    /* Adjacent blocks usually share a group, so one reference is kept until the group changes. */
    struct allocation_group *retained_group;
    struct promotion_log *log; /* NULL if no block can be promoted during the iteration. */
};

/* This and the next two functions return true if the visitor stopped the iteration. */
static bool visit_block_if_selected(const struct block_iteration *iteration, const stow_record *record,
                                    struct allocation_group *group)
{
    return group && record->id < iteration->id_limit && is_within_space(record->space, iteration->space) &&
           iteration->visit(record, group, iteration->context);
}

static bool visit_recorded_block(struct block_iteration *iteration, block_t block)
{
    stow_record record;
    uint64_t state = load_acquire(&get_block_record(block)->state);
    struct allocation_group *group = get_ref_count(state) > 0 ? describe_live_block(block, state, &record) : NULL;
    if (group && iteration->mode == ITERATE_CONCURRENT && group != iteration->retained_group) {
        release_allocation_group(iteration->retained_group);
        group = iteration->retained_group = describe_and_retain_live(block, state, &record);
    }
    return visit_block_if_selected(iteration, &record, group);
}

static bool visit_tagged_block(const struct tagged_block *candidate, void *context)
{
    struct block_iteration *iteration = context;
    stow_record record;
    if (iteration->mode == ITERATE_LOCKED) {
        struct allocation_group *group = get_tagged_group(candidate);
        if (!group || !group->owner)
            return false;
        describe_tagged_block(candidate, group, &record);
        return visit_block_if_selected(iteration, &record, group);
    }
    /* Another thread may have freed or promoted `candidate`, so look it up again. */
    struct tagged_block block;
    acquire_lock(LOCK_ADOPTION);
    struct allocation_group *group =
        find_tagged_block_at(candidate->data, &block, &record) ? get_tagged_group(&block) : NULL;
    if (iteration->log)
        iteration->log->visited_key = get_iteration_key(candidate);
    struct allocation_group *previous_group =
        group != iteration->retained_group && group ? iteration->retained_group : NULL;
    if (group && group != iteration->retained_group)
        group = iteration->retained_group = retain_tagged_group(block.data, &record);
    release_lock(LOCK_ADOPTION);
    release_allocation_group(previous_group);
    return visit_block_if_selected(iteration, &record, group);
}

/* Visits the blocks in the promotion log unless `is_stopped` is set, and frees the log. */
static void close_promotion_log(struct block_iteration *iteration, bool is_stopped)
{
    struct promotion_log *log = iteration->log;
    acquire_lock(LOCK_ADOPTION);
    LL_DELETE(promotion_logs, log);
    release_lock(LOCK_ADOPTION);
    for (size_t i = 0; !is_stopped && i < log->addresses.count; i++) {
        struct found_block found;
        if (find_live_block(*(char **)get_array_item(&log->addresses, i), &found))
            is_stopped = visit_recorded_block(iteration, found.block);
    }
    destroy_array(&log->addresses);
    free_metadata(log, sizeof *log);
}

void for_each_block(const stow_space *space, enum iteration_mode mode, block_visitor *visit, void *context)
{
    stow_mark id_limit = mode == ITERATE_LOCKED ? UINT64_MAX : stow_mark_now();
    struct promotion_log *log = mode == ITERATE_CONCURRENT && get_interceptor() ? open_promotion_log() : NULL;
    struct block_iteration iteration = {space, mode, visit, context, id_limit, NULL, log};
    struct span_position position = {};
    bool is_stopped = false;
    for (const struct span *span; !is_stopped && (span = find_next_span(&position));) {
        if ((space && load_relaxed(&span->pool) != space->pool) || is_promoted_since(log, span))
            continue;
        for (size_t index = 0; !is_stopped && index < span->block_count; index++)
            is_stopped = visit_recorded_block(&iteration, make_block(span, index));
    }
    if (!is_stopped && get_interceptor())
        is_stopped = for_each_tagged_block(visit_tagged_block, &iteration);
    if (log)
        close_promotion_log(&iteration, is_stopped);
    if (iteration.retained_group)
        release_allocation_group(iteration.retained_group);
}

struct public_visitor {
    int (*visit)(const stow_record *record, void *context);
    void *context;
};

static bool call_public_visitor(const stow_record *record, struct allocation_group *, void *context)
{
    const struct public_visitor *visitor = context;
    if (are_intercepted_blocks_hidden() && is_intercepted_site(get_record_site(record)))
        return false;
    return visitor->visit(record, visitor->context) != 0;
}

stow_status stow_foreach(const stow_space *space, int (*visit)(const stow_record *, void *), void *context)
{
    if (!visit)
        return set_last_error(STOW_ERR_INVALID, "cannot iterate over blocks: `visit` is NULL");
    for_each_block(space, ITERATE_CONCURRENT, call_public_visitor, &(struct public_visitor){visit, context});
    return STOW_OK;
}

static stow_status raise_quarantined_block_fault(const struct quarantined_block *entry, const stow_record *block,
                                                 struct event event)
{
    event.kind = FAULT_RELEASED;
    event.block = block;
    event.release = &entry->release;
    stow_status status = raise_event(&event);
    release_quarantine_entry(entry);
    return status;
}

/* Raises a fault for `address`. `event.kind` is the kind to use if `address` is in or just after a live block. */
static stow_status diagnose_invalid_address(const void *address, struct event event)
{
    const struct span *span = find_innermost_span(address);
    struct allocation_group *retained_group = NULL;
    stow_record block;
    size_t index;
    if (!span || span->size_class == CLASS_RAW) {
        event.kind = event.kind == FAULT_RANGE ? FAULT_RANGE : FAULT_FOREIGN;
        return raise_event(&event);
    }
    bool is_live = false;
    if (find_block_index(span, address, &index)) {
        uint64_t state = load_acquire(&get_span_record(span, index)->state);
        struct quarantined_block entry;
        if (get_ref_count(state) == 0 && find_quarantined_block(make_block(span, index), &entry, &block))
            return raise_quarantined_block_fault(&entry, &block, event);
        retained_group =
            get_ref_count(state) > 0 ? describe_and_retain_live(make_block(span, index), state, &block) : NULL;
        is_live = retained_group != NULL;
        if (!is_live && get_ref_count(state) == 0)
            retained_group = describe_and_retain_released(make_block(span, index), &block);
    }
    /* If a live block starts at `event.ptr`, it has reused the address of the block that the caller meant. */
    bool is_replaced = is_live && event.kind == FAULT_INTERIOR && block.data == event.ptr;
    if (!is_live || is_replaced)
        event.kind = FAULT_RELEASED;
    event.block = retained_group && !is_replaced ? &block : NULL;
    stow_status status = raise_event(&event);
    release_allocation_group(retained_group);
    return status;
}

COLD stow_status report_invalid_pointer(const void *ptr, const char *action, struct location site)
{
    if (!ptr)
        return set_last_error(STOW_ERR_INVALID, "%s of a NULL pointer", action);
    return diagnose_invalid_address(ptr,
                                    (struct event){.kind = FAULT_INTERIOR, .action = action, .site = site, .ptr = ptr});
}

/* If `ptr` is in the header of a live block, returns that block's data. Otherwise returns `ptr`. */
static const void *skip_block_header(const void *ptr)
{
    size_t distance = stow_align_offset(ptr, HOST_ALIGNMENT);
    const char *data = (const char *)ptr + distance;
    struct found_block found;
    bool in_header = distance <= sizeof(stow_header) && find_live_block(data, &found) && found.data == data &&
                     !is_block_adopted(found.block);
    return in_header ? data : ptr;
}

COLD stow_status report_released_enclosing_block(const struct found_block *found, const char *action,
                                                 struct location site)
{
    stow_record block;
    struct allocation_group *retained_group = describe_and_retain_live(found->block, found->state, &block);
    stow_status status = raise_event(&(struct event){.kind = FAULT_RELEASED,
                                                     .action = action,
                                                     .site = site,
                                                     .ptr = found->data,
                                                     .block = retained_group ? &block : NULL});
    release_allocation_group(retained_group);
    return status;
}

COLD stow_status report_invalid_range(const void *ptr, size_t size, const char *action, struct location site)
{
    return diagnose_invalid_address(
        skip_block_header(ptr),
        (struct event){.kind = FAULT_RANGE, .action = action, .site = site, .ptr = ptr, .size = size});
}
