/* The messages for faults in creating and using views. */
#include "report/report.h"

#include <inttypes.h>
#include <string.h>

static void format_index_list(struct string_buffer *text, const int64_t *values, int count)
{
    for (int i = 0; i < count && i < STOW_MAX_RANK; i++)
        append_format(text, "%s%" PRId64, i ? ", " : "(", values[i]);
    append_format(text, ")");
}

/* Appends, for example, "extents (3, 4), lower bounds (-1, -1)". */
static void format_view_shape(struct string_buffer *text, const stow_view *view)
{
    int64_t extents[STOW_MAX_RANK], lowers[STOW_MAX_RANK];
    bool rebased = false;
    for (int dim = 0; dim < STOW_MAX_RANK; dim++) {
        extents[dim] = view->dims[dim].extent;
        lowers[dim] = view->dims[dim].lower;
        rebased |= dim < view->rank && lowers[dim] != 0;
    }
    append_format(text, "extents ");
    format_index_list(text, extents, view->rank);
    if (rebased) {
        append_format(text, ", lower bounds ");
        format_index_list(text, lowers, view->rank);
    }
}

/* Appends a description of the block or memory that `event->view` refers to. */
static void format_viewed_memory(struct string_buffer *text, const struct event *event)
{
    const stow_view_source *source = &event->view->source;
    char label[sizeof source->label + 1] = "";
    if (event->block) {
        format_block_summary(text, event->block);
        append_format(text, "%s", event->block->refs > 0 ? "" : ", since released");
    } else if (source->literal) {
        append_quoted(text, source->literal);
    } else if (source->id) {
        append_quoted(text, memcpy(label, source->label, sizeof source->label));
        append_format(text, ", since released or reallocated");
    } else if (event->view->data) {
        append_format(text, "untracked memory at %p", event->view->data);
    } else {
        append_format(text, "a null pointer");
    }
}

static void format_view_sites(struct string_buffer *text, const struct event *event, const char *verb)
{
    const stow_record *block = event->block;
    append_format(text, "\n  %s at ", verb);
    format_report_location(text, event->site);
    if (block) {
        append_format(text, "\n  ");
        format_allocation_origin(text, block->label, get_record_site(block), block->step, block->step, block->region);
    }
}

stow_status describe_view_creation_fault(struct string_buffer *text, const struct event *event)
{
    const stow_view *view = event->view;
    append_format(text, "bad view of ");
    format_viewed_memory(text, event);
    append_format(text, "\n  it has ");
    format_view_shape(text, view);
    append_format(text, " and %" PRIu64 "-byte elements: ", view->element_size);
    if (event->kind == FAULT_VIEW_NEGATIVE) {
        const stow_view_dim *dim = view->dims;
        while (dim->extent >= 0)
            dim++;
        append_format(text, "extent %" PRId64 " is negative", dim->extent);
    } else if (event->kind == FAULT_VIEW_OVERFLOW) {
        append_format(text, "its size overflows");
    } else {
        append_format(text, "it needs ");
        append_size(text, event->size);
        if (event->block)
            append_format(text, " from byte %td", (const char *)event->ptr - (const char *)event->block->data);
    }
    format_view_sites(text, event, "made");
    return STOW_ERR_BOUNDS;
}

static void format_dimension_range(struct string_buffer *text, const stow_view *view, int64_t dim)
{
    if (dim < 0 || dim >= view->rank || dim >= STOW_MAX_RANK)
        append_format(text, "there is no dimension %" PRId64, dim);
    else if (view->dims[dim].extent == 0)
        append_format(text, "dimension %" PRId64 " is empty", dim);
    else
        append_format(text, "dimension %" PRId64 " runs from %" PRId64 " to %" PRId64, dim, view->dims[dim].lower,
                      view->dims[dim].lower + view->dims[dim].extent - 1);
}

static int find_invalid_dimension(const stow_view_fault *use)
{
    const stow_view_dim *dims = use->view.dims;
    int dim = 0;
    while (dim < STOW_MAX_RANK && (uint64_t)use->values[dim] - (uint64_t)dims[dim].lower < (uint64_t)dims[dim].extent)
        dim++;
    return dim;
}

static void format_view_operation(struct string_buffer *text, const stow_view_fault *use)
{
    const int64_t *values = use->values;
    if (use->operation == STOW_VIEW_OP_SUBVIEW) {
        append_format(text,
                      "subview (dimension %" PRId64 ", first %" PRId64 ", count %" PRId64 ", step %" PRId64 ") of",
                      values[0], values[1], values[2], values[3]);
    } else if (use->operation == STOW_VIEW_OP_SLICE) {
        append_format(text, "slice (dimension %" PRId64 ", index %" PRId64 ") of", values[0], values[1]);
    } else {
        append_format(text, use->operation == STOW_VIEW_OP_AT ? "index " : "lower bounds ");
        format_index_list(text, values, use->count);
        append_format(text, use->operation == STOW_VIEW_OP_AT ? " into" : " for");
    }
}

static void format_view_fault_reason(struct string_buffer *text, const stow_view_fault *use)
{
    const stow_view *view = &use->view;
    bool one_for_each_dimension = use->operation == STOW_VIEW_OP_AT || use->operation == STOW_VIEW_OP_REBASE;
    if (one_for_each_dimension && use->count != view->rank)
        append_format(text, "%d given for a view of rank %d", use->count, view->rank);
    else if (use->element_size != view->element_size)
        append_format(text, "the element size is %" PRIu64 ", but this type's is %" PRIu64, view->element_size,
                      use->element_size);
    else if (use->operation == STOW_VIEW_OP_AT)
        format_dimension_range(text, view, find_invalid_dimension(use));
    else if (use->operation == STOW_VIEW_OP_REBASE)
        append_format(text, "its indices would overflow");
    else if (use->operation == STOW_VIEW_OP_SLICE && view->rank < 2)
        append_format(text, "a slice needs rank 2 or more");
    else if (use->operation == STOW_VIEW_OP_SUBVIEW && use->values[2] < 0)
        append_format(text, "the count is negative");
    else if (use->operation == STOW_VIEW_OP_SUBVIEW && use->values[3] == 0)
        append_format(text, "the step is 0");
    else
        format_dimension_range(text, view, use->values[0]);
}

static void format_scratch_requirement(struct string_buffer *text, const stow_view_fault *use)
{
    const stow_view *view = &use->view;
    uint64_t bytes = view->element_size;
    bool overflows = false;
    for (int dim = 0; dim < view->rank && dim < STOW_MAX_RANK; dim++) {
        if (view->dims[dim].extent < 0) {
            append_format(text, "extent %" PRId64 " is negative", view->dims[dim].extent);
            return;
        }
        overflows |= __builtin_mul_overflow(bytes, (uint64_t)view->dims[dim].extent, &bytes);
    }
    if (overflows) {
        append_format(text, "its size overflows");
        return;
    }
    append_format(text, "it needs ");
    append_count(text, bytes, "byte");
    append_format(text, " from byte %" PRId64 " of %" PRId64, use->values[0], use->values[1]);
}

static stow_status describe_scratch_fault(struct string_buffer *text, const struct event *event)
{
    append_format(text, "no room in team scratch memory for ");
    format_viewed_memory(text, event);
    append_format(text, "\n  it has ");
    format_view_shape(text, event->view);
    append_format(text, " and %" PRIu64 "-byte elements: ", event->view->element_size);
    format_scratch_requirement(text, event->access);
    format_view_sites(text, event, "carved");
    return STOW_ERR_BOUNDS;
}

stow_status describe_view_use_fault(struct string_buffer *text, const struct event *event)
{
    if (event->access->operation == STOW_VIEW_OP_CARVE)
        return describe_scratch_fault(text, event);
    append_format(text, "bad ");
    format_view_operation(text, event->access);
    append_format(text, " a view of ");
    format_viewed_memory(text, event);
    append_format(text, "\n  ");
    if (event->view->rank > 0) {
        format_view_fault_reason(text, event->access);
        append_format(text, "; the view has ");
        format_view_shape(text, event->view);
    } else {
        append_format(text, "the view was never made, or failed to be");
    }
    format_view_sites(text, event, "used");
    return STOW_ERR_BOUNDS;
}

stow_status describe_view_access_fault(struct string_buffer *text, const struct event *event)
{
    bool stale = event->kind == FAULT_VIEW_STALE;
    append_format(text, "%s", stale ? "use of a stale view of " : "host access to a device's view of ");
    format_viewed_memory(text, event);
    append_format(text, "\n  index ");
    format_index_list(text, event->access->values, event->access->count);
    append_format(text, " is in range, but %s",
                  stale ? "the block is gone; make the view again after a reallocation"
                        : "only a kernel can reach it; copy it with stow_copy");
    format_view_sites(text, event, "used");
    return stale ? STOW_ERR_RELEASED : STOW_ERR_BOUNDS;
}
