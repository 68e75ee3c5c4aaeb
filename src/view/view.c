/* Binds a view to its block, and reports the faults that occur when a view is created or used. */
#include <stdckdint.h>
#include <stdlib.h>
#include <stowage/align.h>
#include <stowage/scratch.h>

#include "block/block.h"
#include "tag/tag.h"
#include "view/view.h"

static constexpr size_t MIN_SINK_CAPACITY = 4 * KIB;

/*
 * A thread has one sink per power-of-two capacity. A larger sink never replaces a smaller one, which the same
 * expression may still be using. When a thread state is recycled, its sinks are recycled with it.
 */
struct sink {
    struct sink *next;
    const struct thread_local_state *owner;
    size_t capacity;
    void *data;
};

static _Atomic(struct sink *) sinks;

/* Shared by all threads whose sink cannot be allocated. */
alignas(MIN_SINK_CAPACITY) static char fallback_sink[MIN_SINK_CAPACITY];

static struct sink *find_sink(const struct thread_local_state *owner, size_t capacity)
{
    struct sink *sink = load_acquire(&sinks);
    while (sink && (sink->owner != owner || sink->capacity != capacity))
        sink = sink->next;
    return sink;
}

/* A type's alignment divides its size, so aligning to `capacity` suits every type that fits. */
static struct sink *create_sink(const struct thread_local_state *owner, size_t capacity)
{
    struct sink *sink = allocate_metadata(sizeof *sink);
    char *pages = sink ? allocate_metadata_pages(2 * capacity - MIN_SINK_CAPACITY) : NULL;
    if (!pages) {
        free_metadata(sink, sizeof *sink);
        return NULL;
    }
    *sink = (struct sink){load_relaxed(&sinks), owner, capacity, pages + stow_align_offset(pages, capacity)};
    while (!compare_exchange_acq_rel(&sinks, &sink->next, sink)) {
    }
    return sink;
}

/* Returns `size` zeroed bytes for this thread, aligned for any type of that size. They are never unmapped. */
static void *get_fault_sink(size_t size)
{
    const struct thread_local_state *owner = get_thread_state();
    size_t capacity = MIN_SINK_CAPACITY;
    while (capacity < size && capacity < SIZE_MAX / 4)
        capacity *= 2;

    struct sink *sink = find_sink(owner, capacity);
    if (!sink)
        sink = create_sink(owner, capacity);
    /* The fault is already reported, and the caller would overflow `fallback_sink`. */
    if (!sink && size > sizeof fallback_sink)
        abort();
    return memset(sink ? sink->data : fallback_sink, 0, size);
}

/* Implements stow_view_source.usable. No two live blocks have the same address, so one lookup is sufficient. */
static int is_view_block_usable(const void *block, uint64_t id, int on_host)
{
    stow_record found;
    if (!stow_lookup(block, &found) || found.id != id)
        return 0;
    return !on_host || found.space->type != STOW_MEMORY_DEVICE ||
           backend_is_host_accessible(&found.space->pool->backend);
}

/* Describes the live or released block at `data` in `*block`. Returns its retained group, or NULL. */
static struct allocation_group *describe_block_at_address(const void *data, stow_record *block)
{
    const struct span *span = find_innermost_span(data);
    size_t index;
    if (!span || span->size_class == CLASS_RAW || !find_block_index(span, data, &index))
        return NULL;
    uint64_t state = load_acquire(&get_span_record(span, index)->state);
    return get_ref_count(state) > 0 ? describe_and_retain_live(make_block(span, index), state, block)
                                    : describe_and_retain_released(make_block(span, index), block);
}

/*
 * Describes the block of `source` in `*block`. Returns its retained group, or NULL if the record was freed or reused.
 */
static struct allocation_group *describe_view_block(const stow_view_source *source, stow_record *block)
{
    if (!source->id)
        return NULL;
    struct allocation_group *retained_group = retain_tagged_group(source->block, block);
    if (!retained_group)
        retained_group = describe_block_at_address(source->block, block);
    if (!retained_group || block->id == source->id)
        return retained_group;
    release_allocation_group(retained_group);
    return NULL;
}

/* Raises `event`, first adding the description of the block of `event.view` if its record still exists. */
COLD static stow_status raise_view_fault(struct event event)
{
    stow_record block;
    struct allocation_group *retained_group = describe_view_block(&event.view->source, &block);
    event.block = retained_group ? &block : NULL;
    stow_status status = raise_event(&event);
    release_allocation_group(retained_group);
    return status;
}

static bool is_valid_index(const stow_view_fault *fault)
{
    const stow_view *view = &fault->view;
    bool is_valid =
        fault->operation == STOW_VIEW_OP_AT && fault->count == view->rank && fault->element_size == view->element_size;
    for (int dim = 0; is_valid && dim < view->rank && dim < STOW_MAX_RANK; dim++)
        is_valid = (uint64_t)fault->values[dim] - (uint64_t)view->dims[dim].lower < (uint64_t)view->dims[dim].extent;
    return is_valid;
}

/* A valid index faults only in a watched view whose memory is released or is not host-accessible. */
static enum event_kind classify_view_fault(const stow_view_fault *fault)
{
    const stow_view_source *source = &fault->view.source;
    if (!fault->view.watch || !is_valid_index(fault))
        return FAULT_VIEW_USE;
    return is_view_block_usable(source->block, source->id, false) ? FAULT_VIEW_DEVICE : FAULT_VIEW_STALE;
}

COLD void *stow_view_report(const stow_view_fault *fault)
{
    raise_view_fault((struct event){.kind = classify_view_fault(fault),
                                    .action = "use of a view",
                                    .site = LOCATION(fault->file, fault->line),
                                    .view = &fault->view,
                                    .access = fault});
    /* Only an element access needs a sink. */
    return get_fault_sink(fault->operation == STOW_VIEW_OP_AT ? fault->element_size : 0);
}

/* Sets `*size` to the byte size of the dense `view`. Returns false and sets `*fault` if that size is invalid. */
static bool compute_view_size(const stow_view *view, size_t *size, enum event_kind *fault)
{
    int64_t bytes = (int64_t)view->element_size;
    bool is_empty = false, has_overflow = bytes < 0;
    for (int dim = 0; dim < view->rank; dim++) {
        if (view->dims[dim].extent < 0) {
            *fault = FAULT_VIEW_NEGATIVE;
            return false;
        }
        is_empty |= view->dims[dim].extent == 0;
        has_overflow |= ckd_mul(&bytes, bytes, view->dims[dim].extent);
    }
    *size = is_empty ? 0 : (size_t)bytes;
    *fault = FAULT_VIEW_OVERFLOW;
    return is_empty || !has_overflow;
}

/* A concurrent relabel may free `label`. Its memory stays mapped, and the caller detects the race. */
[[gnu::no_sanitize("thread")]] static void copy_label_prefix(char *copy, const volatile char *label, size_t max_length)
{
    size_t length = 0;
    while (length < max_length && (copy[length] = label[length]) != '\0')
        length++;
    copy[length] = '\0';
}

/*
 * Initializes `source` from the block that contains `ptr`, or returns false if there is none. It repeats the lookup
 * instead of retaining the block's group, which would take a lock: threads create views inside loops.
 */
static bool find_view_block(const void *ptr, stow_view_source *source, stow_record *block)
{
    char label[sizeof source->label + 1];
    stow_record rechecked;
    while (stow_lookup(ptr, block)) {
        copy_label_prefix(label, block->label, sizeof source->label);
        if (!stow_lookup(ptr, &rechecked) || rechecked.id != block->id || rechecked.label != block->label)
            continue;
        if (truncate_with_ellipsis(label, source->label, sizeof source->label) == label)
            memcpy(source->label, label, strlen(label) + 1);
        source->block = block->data;
        source->id = block->id;
        source->usable = is_view_block_usable;
        return true;
    }
    return false;
}

/* Checks a range that is in no live block. Memory outside Stowage's spans is accepted without a check. */
static stow_status check_untracked_range(const void *ptr, size_t size, struct location site)
{
    const struct span *span = find_innermost_span(ptr);
    if (!span || (span->size_class == CLASS_RAW && size <= load_relaxed(&span->end) - (uintptr_t)ptr))
        return STOW_OK;
    return report_invalid_range(ptr, size, "view", site);
}

static stow_status check_view_bounds(const stow_view *view, const stow_record *block, struct location site)
{
    struct event event = {.action = "view", .site = site, .ptr = view->data, .view = view};
    if (!compute_view_size(view, &event.size, &event.kind))
        return raise_view_fault(event);
    if (event.size == 0)
        return STOW_OK;
    if (view->data && !block)
        return check_untracked_range(view->data, event.size, site);
    if (block && event.size <= block->size - ((uintptr_t)view->data - (uintptr_t)block->data))
        return STOW_OK;
    event.kind = FAULT_VIEW_SIZE;
    return raise_view_fault(event);
}

stow_status stow_view_bind(stow_view *view, const char *file, int line)
{
    if (!view)
        return set_last_error(STOW_ERR_INVALID, "the view is NULL");
    view->source = (stow_view_source){.report = stow_view_report};
    view->watch = 0;
    if (view->rank < 1 || view->rank > STOW_MAX_RANK) {
        view->rank = 0;
        return set_last_error(STOW_ERR_INVALID, "a view's rank must be from 1 to %d", STOW_MAX_RANK);
    }

    stow_record block;
    bool is_tracked = find_view_block(view->data, &view->source, &block);
    view->watch = is_tracked && get_settings()->debug ? STOW_VIEW_WATCHED : 0;
    view->source.mailbox = is_tracked ? get_space_mailbox(block.space) : get_address_mailbox(view->data);
    stow_status status = check_view_bounds(view, is_tracked ? &block : NULL, LOCATION(file, line));
    if (status != STOW_OK)
        view->rank = 0;
    return status;
}

stow_scratch stow_scratch_plan(const stow_space *space)
{
    return (stow_scratch){.report_ = stow_view_report,
                          .mailbox_ = space ? get_space_mailbox(space) : NULL,
                          .capacity_ = STOW_SCRATCH_LIMIT_ - 1,
                          .planning_ = 1};
}
