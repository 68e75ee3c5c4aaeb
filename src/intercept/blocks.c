/* Intercepted memory that is tracked as adopted blocks, and the spaces in which intercepted memory is counted. */
#include <stdio.h>

#include "intercept/intercept.h"

static constexpr size_t MAX_WARNED_SPACES = 64;

/* The block whose record this thread is releasing although its memory stays allocated, or NULL. */
static THREAD_LOCAL const stow_record *detaching_block;

bool is_intercepted_block(const stow_record *block)
{
    return is_intercepted_site(get_record_site(block));
}

const char *get_explicit_label(const stow_record *block)
{
    return is_intercepted_block(block) && strcmp(block->label, block->site) == 0 ? NULL : block->label;
}

void delete_malloc_block(void *ptr, void *)
{
    /* Without a tag, the program's later call to free would look like a double free. */
    if (detaching_block && detaching_block->data == ptr)
        track_tagged_block(ptr, detaching_block->size, NULL, NULL);
    else if (NEXT(free))
        NEXT(free)(ptr);
}

static void *reject_allocation(void *, size_t)
{
    return NULL;
}

static void ignore_deallocation(void *, void *, size_t)
{
}

static stow_status reject_copy(void *, void *, const void *, size_t, stow_direction)
{
    return STOW_ERR_UNAVAILABLE;
}

stow_space *get_counting_space(const char *name, stow_memory_type type)
{
    const stow_space_ops ops = {.struct_size = sizeof ops,
                                .type = type,
                                .allocate = reject_allocation,
                                .deallocate = ignore_deallocation,
                                .copy = type == STOW_MEMORY_DEVICE ? reject_copy : NULL};
    char prefixed_name[64];
    (void)snprintf(prefixed_name, sizeof prefixed_name, INTERCEPTED_SPACE_PREFIX "%.50s", name);
    stow_space *space = find_existing_space(prefixed_name);
    if (!space)
        space = stow_space_create(prefixed_name, &ops, NULL);
    /* Creation fails if another thread has just created the same space. */
    return space ? space : find_existing_space(prefixed_name);
}

stow_space *get_malloc_space(void)
{
    if (get_intercept_mode() != MODE_SEPARATE_SPACE)
        return &host_space;
    stow_space *space = load_acquire(&intercepted_process.malloc_spaces[MODE_SEPARATE_SPACE]);
    if (!space) {
        space = get_counting_space("malloc", STOW_MEMORY_HOST);
        store_release(&intercepted_process.malloc_spaces[MODE_SEPARATE_SPACE], space);
    }
    return space;
}

stow_space *get_intercepted_device_space(const char *name)
{
    stow_space *space = get_unopened_device_space(name);
    return space ? space : get_counting_space(name, STOW_MEMORY_DEVICE);
}

/* Stops counting the tagged or adopted block that contains `ptr`, if the interceptor added it. Frees no memory. */
static void untrack_intercepted_block(const void *ptr)
{
    stow_record block;
    if (stop_counting_tagged_block(ptr) || !stow_lookup(ptr, &block) || !(block.flags & STOW_RECORD_ADOPTED) ||
        !is_intercepted_block(&block))
        return;
    detaching_block = &block;
    stow_release(block.data);
    detaching_block = NULL;
}

void untrack_adopted_range(const void *ptr, size_t size)
{
    struct reentrancy_guard guard = enter_interceptor();
    if (get_intercept_mode() != MODE_DISABLED)
        untrack_intercepted_block(ptr);
    if (is_outermost(guard))
        untrack_mapped_range(ptr, size);
    leave_interceptor(guard);
}

/* Returns true the first time that it is called for `space`. */
static bool claim_limit_warning(const stow_space *space)
{
    static _Atomic(const stow_space *) warned_spaces[MAX_WARNED_SPACES];
    for (size_t i = 0; i < COUNT_OF(warned_spaces); i++) {
        const stow_space *existing = NULL;
        if (compare_exchange_acq_rel(&warned_spaces[i], &existing, space) || existing == space)
            return !existing;
    }
    return false;
}

COLD static void warn_limit_exceeded(const struct intercepted_block *block, size_t limit)
{
    char *storage = allocate_metadata(WARNING_CAPACITY);
    if (!storage)
        return;
    struct string_buffer text = begin_warning(storage);
    append_printable(&text, stow_space_name(block->space));
    append_format(&text, " went over its limit of %zu bytes, with %zu bytes for ", limit, block->size);
    format_report_label(&text, block->label ? block->label : block->site->text, block->site);
    append_format(&text, " at ");
    format_report_site(&text, block->site);
    append_format(&text, "\n  Stowage only observes such memory and cannot refuse it; it is still tracked");
    send_warning(&text);
    free_metadata(storage, WARNING_CAPACITY);
}

void track_device_block(stow_space *space, const char *label, const void *ptr, size_t size, const struct site *site)
{
    if (!space || !site || !ptr)
        return;
    /* The bytes may already be counted by a lower-level hook, or as a block that was destroyed with its context. */
    untrack_intercepted_block(ptr);
    untrack_mapped_range(ptr, size);
    struct intercepted_block block = {space, label, site, ptr, size};
    size_t exceeded_limit = adopt_intercepted_block(&block);
    if (exceeded_limit != SIZE_MAX && claim_limit_warning(space))
        warn_limit_exceeded(&block, exceeded_limit);
}

void untrack_device_block(const char *space_prefix, const void *ptr)
{
    stow_record block;
    if (stow_lookup(ptr, &block) && block.data == ptr && skip_prefix(space_prefix, stow_space_name(block.space)))
        untrack_intercepted_block(ptr);
}
