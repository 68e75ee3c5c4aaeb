/* Blocks that end at a protected page, for STOWAGE_PROTECT. */
#include "pool/internal.h"

#include <sys/mman.h>
#include <unistd.h>

/* Separate from the address map, whose lookup may need a lock that the faulting thread holds. */
static _Atomic(struct span *) guarded_spans[MAX_GUARD_PAGES];
static _Atomic size_t guard_page_count, next_slot;

static bool protect_to_span_end(char *start, const struct span *span)
{
    PRESERVE_ERRNO();
    return mprotect(start, load_relaxed(&span->end) - (uintptr_t)start, PROT_NONE) == 0;
}

static bool place_guarded_block(struct span *span, const struct pool_request *request, size_t page_size)
{
    uintptr_t last_page = load_relaxed(&span->end) - page_size;
    char *data = (char *)stow_align_down(last_page - request->size, request->alignment);
    char *end = data + request->size, *guard_page = end + stow_align_offset(end, page_size);
    if (!protect_to_span_end(guard_page, span))
        return false;
    set_span_first_block(span, data);
    span->guarded.page = guard_page;
    return true;
}

/* The loop terminates because `guard_page_count` reserves a slot for every caller. */
static void register_guarded_span(struct span *span)
{
    for (;;) {
        struct span *expected = NULL;
        span->guarded.slot = add_relaxed(&next_slot, 1) % MAX_GUARD_PAGES;
        if (compare_exchange_acq_rel(&guarded_spans[span->guarded.slot], &expected, span))
            return;
    }
}

bool allocate_guarded_block(struct pool *pool, const struct pool_request *request, struct pool_allocation *allocation)
{
    size_t page_size = (size_t)getpagesize();
    size_t size = stow_align_up(pool->prefix_size + request->alignment - 1 + request->size, page_size) + page_size;
    struct failure ignored;
    struct span *span = add_relaxed(&guard_page_count, 1) < MAX_GUARD_PAGES
                            ? allocate_chunk(pool, CLASS_GUARDED, size, false, &ignored)
                            : NULL;
    if (span && place_guarded_block(span, request, page_size)) {
        register_guarded_span(span);
        add_relaxed(&pool->used_bytes, size);
        *allocation = (struct pool_allocation){.block = make_block(span, 0), .is_partly_clean = true};
        return true;
    }
    if (span)
        deallocate_chunk(span);
    sub_relaxed(&guard_page_count, 1);
    return false;
}

void protect_guarded_block(block_t block)
{
    protect_to_span_end(load_relaxed(&get_block_span(block)->base), get_block_span(block));
}

void deallocate_guarded_block(block_t block)
{
    struct span *span = get_block_span(block);
    store_release(&guarded_spans[span->guarded.slot], NULL);
    sub_relaxed(&get_block_pool(block)->used_bytes, get_span_length(span));
    deallocate_chunk(span);
    sub_relaxed(&guard_page_count, 1);
}

block_t find_guarded_block(const void *ptr)
{
    for (size_t slot = 0; slot < MAX_GUARD_PAGES; slot++) {
        const struct span *span = load_acquire(&guarded_spans[slot]);
        if (span && is_in_span(span, ptr))
            return make_block(span, 0);
    }
    return 0;
}
