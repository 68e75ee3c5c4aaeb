/* Adoption of memory from other allocators, and promotion of tagged blocks to adopted ranges. */
#include <stowage/alloc.h>

#include "base/interceptor.h"
#include "block/block.h"
#include "debug/debug.h"
#include "stack/stack.h"
#include "tag/tag.h"

/* The address map uses 8 bytes per 64 KiB, so a larger range is rejected before it can exhaust memory. */
static constexpr size_t MAX_ADOPTED_SIZE = (size_t)1 << 44;

struct adoption_request {
    char *start;
    size_t length; /* At least 1, so that an empty block has a unique address. */
    void (*deleter)(void *ptr, void *context);
    void *context;
    size_t *exceeded_limit; /* If not NULL, an exceeded limit is stored here instead of causing a failure. */
};

/* Sets `*failure` for a conflict with `block`, naming it if it is still live. Always returns false. */
static bool reject_overlapping_range(const char *relation, block_t block, struct failure *failure)
{
    stow_record other;
    struct allocation_group *retained_group =
        block ? describe_and_retain_live(block, load_acquire(&get_block_record(block)->state), &other) : NULL;
    if (!retained_group)
        return set_failure(failure, STOW_ERR_INVALID, "the range %s memory that Stowage manages", relation);
    set_failure(failure, STOW_ERR_INVALID, "the range %s \"%.200s\" (%zu bytes at %p)", relation,
                resolve_site_name(get_record_site(&other), other.label).label, other.size, other.data);
    release_allocation_group(retained_group);
    return false;
}

static const struct span *find_span_starting_in_range(const struct adoption_request *range)
{
    struct span_position position = make_position_after(range->start);
    for (const struct span *span; (span = find_next_span(&position));) {
        if (position.start - (uintptr_t)range->start >= range->length)
            break;
        if (span->size_class != CLASS_RAW)
            return span;
    }
    return NULL;
}

static const struct span *find_innermost_block_span(const void *ptr)
{
    struct span_position position = make_position_after(ptr);
    const struct span *span;
    do
        span = find_next_enclosing_span(ptr, &position);
    while (span && span->size_class == CLASS_RAW);
    return span;
}

/*
 * Retains the block that encloses `range`, leaving `enclosing->block` 0 if there is none. Fails on any other overlap.
 */
static bool retain_enclosing_block(const struct adoption_request *range, struct found_block *enclosing,
                                   struct failure *failure)
{
    const struct span *other = find_span_starting_in_range(range);
    if (other)
        return reject_overlapping_range("overlaps", other->block_count == 1 ? make_block(other, 0) : 0, failure);
    const struct span *span = find_innermost_block_span(range->start);
    struct found_block found;
    if (!span)
        return true;
    if (!find_live_block_in_span(span, range->start, &found))
        return reject_overlapping_range("starts outside any live block, in", 0, failure);
    size_t offset = (size_t)(range->start - found.data);
    if (offset == 0)
        return reject_overlapping_range("starts at the same address as", found.block, failure);
    if (range->length > found.size - offset)
        return reject_overlapping_range("overlaps the end of", found.block, failure);
    if (!try_retain_record(get_block_record(found.block), &found.state))
        return set_failure(failure, STOW_ERR_INVALID, "the enclosing block is being released");
    if (are_guards_host_accessible(found.block))
        set_header_refs(found.data, get_ref_count(found.state));
    atomic_fetch_or_explicit(&get_block_record(found.block)->size_and_flags, RECORD_MAY_ENCLOSE, memory_order_release);
    *enclosing = found;
    return true;
}

static bool validate_adopted_range(const struct adoption_request *range, struct failure *failure)
{
    if (!range->start)
        return set_failure(failure, STOW_ERR_INVALID, "the pointer is NULL");
    if (range->length > MAX_ADOPTED_SIZE || range->length > UINTPTR_MAX - (uintptr_t)range->start)
        return set_failure(failure, STOW_ERR_OVERFLOW, "the range exceeds 16 TiB or wraps around the address space");
    return true;
}

static void map_adopted_span(struct span *span, const struct adoption_request *range, block_t enclosing)
{
    const struct span *enclosing_span = get_block_span(enclosing);
    set_span_range(span, range->start, range->length, enclosing ? load_relaxed(&enclosing_span->base) : range->start,
                   enclosing ? load_relaxed(&enclosing_span->base_size) : range->length);
    set_span_first_block(span, range->start);
    span->adopted.deleter = range->deleter;
    span->adopted.context = range->context;
    span->adopted.enclosing_block = enclosing;
    register_span(span);
}

/* LOCK_ADOPTION makes the overlap test and the insertion atomic with respect to other adoptions. */
static bool insert_adopted_range(struct pending_allocation *pending, const struct adoption_request *range,
                                 struct found_block *enclosing)
{
    ASSERT_LOCKED(LOCK_ADOPTION);
    if (!retain_enclosing_block(range, enclosing, &pending->failure))
        return false;
    if (!charge_pending_allocation(pending,
                                   enclosing->block ? get_record_space(get_block_record(enclosing->block)) : NULL)) {
        if (!range->exceeded_limit)
            return false;
        *range->exceeded_limit = load_relaxed(&pending->limiting_space->counter.limit);
        pending->limiting_space = NULL;
    }
    struct span *span = create_span(CLASS_ADOPTED, pending->request->space->pool);
    if (!span)
        return set_metadata_failure(&pending->failure);
    map_adopted_span(span, range, enclosing->block);
    publish_pending_allocation(pending, make_block(span, 0));
    return true;
}

static stow_status adopt_range(stow_space *space, const char *label, size_t size, struct adoption_request range,
                               struct location site)
{
    struct allocation_request request = {
        .action = "adoption", .space = space, .label = label, .site = site, .size = size};
    struct found_block enclosing = {};
    struct pending_allocation pending;
    range.length = max_size(size, 1);
    if (get_interceptor() && !range.exceeded_limit)
        get_interceptor()->on_adoption(range.start, size);
    init_pending_allocation(&pending, &request);
    bool is_inserted = validate_adopted_range(&range, &pending.failure) && find_pending_allocation_group(&pending);
    if (is_inserted) {
        acquire_lock(LOCK_ADOPTION);
        is_inserted = insert_adopted_range(&pending, &range, &enclosing);
        release_lock(LOCK_ADOPTION);
    }
    if (is_inserted && enclosing.block)
        record_retain_site(enclosing.block, site);
    if (is_inserted)
        return STOW_OK;
    cancel_pending_allocation(&pending);
    if (enclosing.block)
        drop_block_reference(&enclosing, site);
    return report_pending_allocation_failure(&pending);
}

stow_status stow_adopt_at(stow_space *space, const char *label, void *ptr, size_t size,
                          void (*deleter)(void *ptr, void *context), void *context, const char *file, int line)
{
    return adopt_range(space, label, size, (struct adoption_request){ptr, 0, deleter, context, NULL},
                       LOCATION(file, line));
}

stow_status(stow_adopt)(stow_space *space, const char *label, void *ptr, size_t size,
                        void (*deleter)(void *ptr, void *context), void *context)
{
    return adopt_range(space, label, size, (struct adoption_request){ptr, 0, deleter, context, NULL}, CALLER_LOCATION);
}

size_t adopt_intercepted_block(const struct intercepted_block *block)
{
    size_t limit = SIZE_MAX;
    adopt_range(block->space, block->label, block->size,
                (struct adoption_request){.start = (char *)block->data, .exceeded_limit = &limit},
                make_site_location(block->site));
    return limit;
}

static constexpr size_t MALLOC_ALIGNMENT = 16;

static bool create_record_for_tagged_block(const struct tagged_block *block)
{
    struct allocation_group *group = get_tagged_group(block);
    struct span *span = group ? create_span(CLASS_ADOPTED, load_relaxed(&group->space)->pool) : NULL;
    if (!span)
        return false;
    const struct adoption_request range = {.start = block->data,
                                           .length = max_size(block->size, 1),
                                           .deleter = program_allocator.deleter,
                                           .context = (void *)record_promotion(block)};
    map_adopted_span(span, &range, 0);
    struct record *record = get_span_record(span, 0);
    uint64_t id = get_tag_id(block->tag);
    publish_record(record, group, id, pack_size_and_alignment(block->size, MALLOC_ALIGNMENT));
    store_release(&record->id_and_step, id >> 32 << 32 | (uint32_t)get_tag_step(block->tag));
    return true;
}

COLD bool promote_tagged_block(const void *ptr)
{
    struct tagged_block block;
    if (!get_interceptor())
        return false;
    begin_tag_change();
    if (!find_innermost_span(ptr) && find_containing_tagged_block(ptr, &block, NULL) && get_tagged_group(&block)) {
        allow_concurrent_removal(block.data);
        if (remove_tagged_block(block.data, &block) && !create_record_for_tagged_block(&block))
            reinsert_tagged_block(&block);
    }
    end_tag_change();
    return true;
}
