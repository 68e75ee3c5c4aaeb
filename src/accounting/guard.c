/* Writing and verifying the header and guard of a block in any space. */
#include "accounting/accounting.h"

#include <stowage/align.h>

#define PREFIX_LABEL_CAPACITY (DEVICE_PREFIX_SIZE - sizeof(stow_header))

/* The bytes before a block's data. Outside the host space, the label is right-aligned against the header. */
struct block_prefix {
    char label[PREFIX_LABEL_CAPACITY];
    stow_header header;
};

/* Fills in `*prefix` for `block`, and returns the number of bytes that are used at its end. */
static size_t build_prefix(struct block_prefix *prefix, block_t block, const char *label, size_t size, uint32_t refs)
{
    const char *data = get_block_data(block);
    size_t label_size = 0;
    if (get_block_pool(block) != &host_pool) {
        char buffer[PREFIX_LABEL_CAPACITY];
        label = truncate_with_ellipsis(label, buffer, sizeof buffer);
        size_t length = strlen(label);
        label_size = stow_align_up(length + 1, sizeof(uint64_t));
        memcpy(memset(prefix->label + PREFIX_LABEL_CAPACITY - label_size, 0, label_size), label, length);
        label = data - sizeof(stow_header) - label_size;
    }
    prefix->header = make_header(data, label, size, refs);
    return label_size + sizeof(stow_header);
}

static char *get_prefix_end(struct block_prefix *prefix)
{
    return (char *)(prefix + 1);
}

static bool copy_guard_pieces(block_t block, const stow_piece *pieces, size_t count, stow_direction direction,
                              struct failure *failure)
{
    const struct pool *pool = get_block_pool(block);
    if (pool->is_keyed)
        return backend_copy_pieces(&pool->backend, pieces, count, direction, failure);
    if (!backend_is_available(&pool->backend, failure))
        return false;
    for (size_t i = 0; i < count; i++)
        memcpy(pieces[i].dst, pieces[i].src, pieces[i].size);
    return true;
}

ALWAYS_INLINE bool has_plain_guards(block_t block)
{
    return get_block_pool(block) == &host_pool &&
           (likely(!host_pool.is_debug) || (!host_pool.has_checker && !get_guard_page(block)));
}

/*
 * Lets Stowage access a guard that a memory checker forbids to the program, until poison_guard(). Returns the length of
 * the guard, which is shorter than GUARD_SIZE if a guard page truncates it.
 */
static size_t unpoison_guard(block_t block, size_t size)
{
    const struct pool *pool = get_block_pool(block);
    if (likely(!pool->is_debug))
        return GUARD_SIZE;
    const char *guard = get_block_data(block) + size, *guard_page = get_guard_page(block);
    size_t length = guard_page ? min_size(GUARD_SIZE, (size_t)(guard_page - guard)) : GUARD_SIZE;
    if (pool->has_checker)
        mark_memory_defined(guard, length);
    return length;
}

static void poison_guard(block_t block, size_t size, size_t length)
{
    if (unlikely(get_block_pool(block)->has_checker))
        mark_memory_inaccessible(get_block_data(block) + size, length);
}

bool write_guards(block_t block, const char *label, size_t size, struct failure *failure)
{
    char *data = get_block_data(block);
    if (has_plain_guards(block)) {
        write_host_guards(data, label, size);
        return true;
    }
    struct block_prefix prefix;
    size_t used_size = build_prefix(&prefix, block, label, size, 1), length = unpoison_guard(block, size);
    stow_piece pieces[] = {{data - used_size, get_prefix_end(&prefix) - used_size, used_size},
                           {data + size, &prefix.header.guard, length}};
    bool written = copy_guard_pieces(block, pieces, COUNT_OF(pieces), STOW_TO_SPACE, failure);
    poison_guard(block, size, length);
    return written;
}

void prepare_guard_copies(block_t block, const char *label, size_t size, char bytes[DEVICE_PREFIX_SIZE],
                          stow_piece pieces[2])
{
    static_assert(sizeof(struct block_prefix) == DEVICE_PREFIX_SIZE, "block_prefix must fill the reserved prefix");
    struct block_prefix prefix;
    size_t used_size = build_prefix(&prefix, block, label, size, 1);
    memcpy(bytes, get_prefix_end(&prefix) - used_size, used_size);
    pieces[0] = (stow_piece){get_block_data(block) - used_size, bytes, used_size};
    pieces[1] = (stow_piece){get_block_data(block) + size,
                             bytes + used_size - sizeof(stow_header) + offsetof(stow_header, guard), GUARD_SIZE};
}

/* Copies `refs` atomically in host-accessible memory, because other threads may be writing it. */
static bool copy_prefix(block_t block, struct block_prefix *prefix, size_t used_size, stow_direction direction,
                        struct failure *failure)
{
    char *local = get_prefix_end(prefix) - used_size, *remote = get_block_data(block) - used_size;
    char *dst = direction == STOW_TO_SPACE ? remote : local;
    const char *src = direction == STOW_TO_SPACE ? local : remote;
    if (get_block_pool(block)->is_keyed)
        return copy_guard_pieces(block, &(stow_piece){dst, src, used_size}, 1, direction, failure);
    size_t refs_offset = used_size - sizeof(stow_header) + offsetof(stow_header, refs);
    size_t tail_offset = refs_offset + sizeof(uint32_t);
    stow_piece pieces[] = {{dst, src, refs_offset}, {dst + tail_offset, src + tail_offset, used_size - tail_offset}};
    if (!copy_guard_pieces(block, pieces, COUNT_OF(pieces), direction, failure))
        return false;
    __atomic_store_n((uint32_t *)(dst + refs_offset),
                     __atomic_load_n((const uint32_t *)(src + refs_offset), __ATOMIC_RELAXED), __ATOMIC_RELAXED);
    return true;
}

bool rewrite_block_header(block_t block, const char *label, uint32_t refs, struct failure *failure)
{
    struct record *record = get_block_record(block);
    struct block_prefix prefix;
    size_t used_size = build_prefix(&prefix, block, label, get_record_size(record), refs);
    atomic_fetch_or_explicit(&record->size_and_flags, RECORD_STALE_HEADER, memory_order_relaxed);
    return copy_prefix(block, &prefix, used_size, STOW_TO_SPACE, failure);
}

static bool read_guard(block_t block, size_t size, char *guard, struct failure *failure)
{
    size_t length = unpoison_guard(block, size);
    bool read = copy_guard_pieces(block, &(stow_piece){guard, get_block_data(block) + size, length}, 1, STOW_FROM_SPACE,
                                  failure);
    poison_guard(block, size, length);
    return read;
}

NOINLINE static bool inspect_guard_bytes(block_t block, struct guard_inspection *result, struct failure *failure)
{
    struct record *record = get_block_record(block);
    size_t size = get_record_size(record);
    struct block_prefix expected, actual;
    char actual_guard[GUARD_SIZE];
    size_t used_size = build_prefix(&expected, block, load_acquire(&load_acquire(&record->group)->label), size, 0);
    memcpy(actual_guard, &expected.header.guard, sizeof actual_guard);
    if ((get_block_pool(block)->is_keyed && !wait_for_queued_header(block, failure)) ||
        !copy_prefix(block, &actual, used_size, STOW_FROM_SPACE, failure) ||
        !read_guard(block, size, actual_guard, failure))
        return false;

    *result = (struct guard_inspection){.refs = actual.header.refs};
    expected.header.refs = actual.header.refs;
    const char *guard = (const char *)&expected.header.guard;
    if (likely(memcmp(actual_guard, guard, sizeof actual_guard) == 0 &&
               memcmp(get_prefix_end(&actual) - used_size, get_prefix_end(&expected) - used_size, used_size) == 0))
        return true;

    result->is_corrupt = true;
    /* Prevent reuse of this header, or the corruption would be reported again for the next block. */
    atomic_fetch_or_explicit(&record->size_and_flags, RECORD_STALE_HEADER, memory_order_relaxed);
    for (size_t i = 0; i < sizeof actual_guard; i++) {
        result->offset = (ptrdiff_t)(size + i);
        if (actual_guard[i] != guard[i])
            return true;
    }
    for (result->offset = -1; get_prefix_end(&actual)[result->offset] == get_prefix_end(&expected)[result->offset];)
        result->offset--;
    return true;
}

bool inspect_guards(block_t block, struct guard_inspection *result, struct failure *failure)
{
    const struct record *record = get_block_record(block);
    char *data = get_block_data(block);
    if (!has_plain_guards(block) ||
        !are_host_guards_intact(data, load_acquire(&load_acquire(&record->group)->label), get_record_size(record)))
        return inspect_guard_bytes(block, result, failure);
    *result = (struct guard_inspection){.refs = __atomic_load_n(&get_block_header(data)->refs, __ATOMIC_RELAXED)};
    return true;
}

stow_status raise_guard_corruption(const struct guard_inspection *inspection, const stow_record *block,
                                   const char *action, struct location site)
{
    return raise_event(&(struct event){.kind = inspection->offset < 0 ? FAULT_UNDERRUN : FAULT_OVERRUN,
                                       .action = action,
                                       .site = site,
                                       .ptr = block->data,
                                       .block = block,
                                       .offset = inspection->offset});
}
