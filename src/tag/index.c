/* The index of live tagged blocks: a bitmap for small blocks, and tables for large ones. tag.h describes it. */
#include <sched.h>

#include "tag/tag.h"

/* Each table's granule is eight times that of the previous table. Its blocks are smaller than eight granules. */
#define TABLE_RATIO_SHIFT 3
#define TABLE_COUNT 13

#define MAX_BITMAP_WORDS_PER_BLOCK (MIN_LARGE_TAGGED_SIZE / BYTES_PER_BITMAP_WORD + 2)

struct sparse_array small_block_bitmap;
_Atomic uint32_t tag_reader_counts[256];
_Atomic unsigned tag_change_sequence;

static struct sparse_array large_block_tables[TABLE_COUNT];
static _Atomic unsigned used_table_mask; /* Bit N is set once table N has had a block. */

/* NOLINTBEGIN(bugprone-macro-parentheses): `table` is the name of a variable to declare. */
#define FOR_EACH_TABLE(table)                                                            \
    for (unsigned table, remaining_mask = load_acquire(&used_table_mask);                \
         remaining_mask != 0 && (table = (unsigned)__builtin_ctz(remaining_mask), true); \
         remaining_mask &= remaining_mask - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

static unsigned get_table_index(size_t size)
{
    return (63 - (unsigned)__builtin_clzll(size) - MIN_LARGE_TAGGED_SHIFT) / TABLE_RATIO_SHIFT;
}

static size_t get_table_granule(unsigned table, const void *ptr)
{
    return (uintptr_t)ptr >> (MIN_LARGE_TAGGED_SHIFT + table * TABLE_RATIO_SHIFT);
}

static struct tag_entry *find_table_entry(unsigned table, size_t granule)
{
    return (struct tag_entry *)find_sparse_word(&large_block_tables[table], granule * TAG_ENTRY_WORDS);
}

static uint64_t load_entry_key(const struct tag_entry *entry)
{
    return entry ? atomic_load_explicit(&entry->key, memory_order_seq_cst) : 0;
}

static bool insert_large_block(const struct tagged_block *block)
{
    unsigned table = get_table_index(block->size);
    if (table >= TABLE_COUNT)
        return false;
    struct tag_entry *entry = (struct tag_entry *)get_or_create_sparse_word(
        &large_block_tables[table], get_table_granule(table, block->data) * TAG_ENTRY_WORDS);
    if (!entry)
        return false;
    if (!(load_relaxed(&used_table_mask) & 1u << table))
        atomic_fetch_or_explicit(&used_table_mask, 1u << table, memory_order_release);
    write_tag_entry(entry, block, true);
    return true;
}

/* Returns the bitmap word of `address`, given `start_word`, the word of `start`. Both are usually in the same leaf. */
static _Atomic uint64_t *get_nearby_word(_Atomic uint64_t *start_word, uintptr_t start, uintptr_t address)
{
    size_t start_index = start / BYTES_PER_BITMAP_WORD, index = address / BYTES_PER_BITMAP_WORD;
    return likely((start_index ^ index) < SPARSE_LEAF_WORDS) ? start_word + (index - start_index)
                                                             : get_or_create_sparse_word(&small_block_bitmap, index);
}

bool insert_tagged_block(const struct tagged_block *block)
{
    if (block->size >= MIN_LARGE_TAGGED_SIZE)
        return insert_large_block(block);
    uintptr_t start = (uintptr_t)block->data, tag_address = start + get_tag_offset(block->size);
    _Atomic uint64_t *start_word = get_or_create_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD);
    _Atomic uint64_t *tag_word = start_word ? get_nearby_word(start_word, start, tag_address) : NULL;
    if (!tag_word || start % BYTES_PER_BITMAP_BIT != 0)
        return false;
    /* The thread that cached a block may already have written a new tag. */
    if (get_tag_group_index(block->tag) != GROUP_INDEX_CACHED)
        write_tag(tag_address, block->tag);
    atomic_fetch_or_explicit(tag_word, get_tag_bit(tag_address), memory_order_release);
    atomic_fetch_or_explicit(start_word, get_start_bit(start), memory_order_release);
    return true;
}

bool is_small_block_start(uintptr_t start)
{
    return start % BYTES_PER_BITMAP_BIT == 0 &&
           (read_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD) & get_start_bit(start));
}

/* Returns the tag address of the live block at `start`. If that block is freed, returns 0 or another block's tag. */
static uintptr_t find_next_tag(uintptr_t start)
{
    for (size_t i = 0; i < MAX_BITMAP_WORDS_PER_BLOCK; i++, start = (start | (BYTES_PER_BITMAP_WORD - 1)) + 1) {
        uintptr_t tag_address =
            find_tag_in_word(read_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD), start);
        if (tag_address)
            return tag_address;
    }
    return 0;
}

/* Returns the last start of a small block at or before `address`, or 0 if none is close enough to contain it. */
static uintptr_t find_previous_start(uintptr_t address)
{
    for (size_t i = 0; i < MAX_BITMAP_WORDS_PER_BLOCK; i++, address = (address & ~(BYTES_PER_BITMAP_WORD - 1)) - 1) {
        uint64_t starts =
            read_sparse_word(&small_block_bitmap, address / BYTES_PER_BITMAP_WORD) & (2 * get_start_bit(address) - 1);
        if (starts)
            return (address & ~(BYTES_PER_BITMAP_WORD - 1)) +
                   (uintptr_t)(63 - __builtin_clzll(starts)) * BYTES_PER_BITMAP_BIT;
    }
    return 0;
}

void wait_for_tag_readers(const void *data)
{
    while (unlikely(atomic_load_explicit(get_tag_reader_count(data), memory_order_seq_cst) & ~TAG_ALWAYS_CONTENDED))
        sched_yield();
}

/* The bit is never cleared, so that a process needs at most one barrier for each reader count. */
void allow_concurrent_removal(const void *data)
{
    ASSERT_LOCKED(LOCK_ADOPTION);
    if (!(atomic_fetch_or_explicit(get_tag_reader_count(data), TAG_ALWAYS_CONTENDED, memory_order_seq_cst) &
          TAG_ALWAYS_CONTENDED))
        run_process_barrier();
}

uintptr_t remove_small_block(const void *data)
{
    uintptr_t start = (uintptr_t)data, tag_address = 0;
    _Atomic uint64_t *start_word = find_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD);
    uint64_t bit = get_start_bit(start);
    if (!start_word || start % BYTES_PER_BITMAP_BIT != 0 || !(load_relaxed(start_word) & bit) ||
        !(atomic_fetch_and_explicit(start_word, ~bit, memory_order_seq_cst) & bit))
        return 0;
    for (uintptr_t address = start;
         !tag_address && address - start < MAX_BITMAP_WORDS_PER_BLOCK * BYTES_PER_BITMAP_WORD;
         address = (address | (BYTES_PER_BITMAP_WORD - 1)) + 1) {
        _Atomic uint64_t *word = get_nearby_word(start_word, start, address);
        if (word && (tag_address = find_tag_in_word(load_relaxed(word), address)))
            atomic_fetch_and_explicit(word, ~get_tag_bit(tag_address), memory_order_seq_cst);
    }
    wait_for_tag_readers(data);
    return tag_address;
}

static struct tag_entry *find_live_entry(const void *data)
{
    FOR_EACH_TABLE (table) {
        struct tag_entry *entry = find_table_entry(table, get_table_granule(table, data));
        if (load_entry_key(entry) == make_entry_key(data, true))
            return entry;
    }
    return NULL;
}

bool remove_large_block(const void *data, struct tagged_block *block)
{
    struct tag_entry *entry = find_live_entry(data);
    uint64_t live_key = make_entry_key(data, true);
    if (!entry || !atomic_compare_exchange_strong_explicit(&entry->key, &live_key, make_entry_key(data, false),
                                                           memory_order_seq_cst, memory_order_relaxed))
        return false;
    wait_for_tag_readers(data);
    *block = read_tag_entry(entry, data);
    return true;
}

struct tagged_block recover_small_block(const void *data, uintptr_t tag_address)
{
    struct tagged_block block = read_small_block(data, tag_address), copy;
    size_t offset = tag_address - (uintptr_t)data;
    bool has_valid_id = is_id_word_valid(block.tag, data), is_live;
    bool has_valid_group = is_tag_checksum_valid(block.tag.group_word, TAG_GROUP_WORD_BITS, data) &&
                           block.size <= offset &&
                           (get_tag_group_index(block.tag) == GROUP_INDEX_UNCOUNTED ||
                            get_tag_group_index(block.tag) == GROUP_INDEX_CACHED || get_tagged_group(&block));
    if (likely(has_valid_id && has_valid_group))
        return block;
    if (find_in_tag_history(data, &copy, &is_live) && is_live && get_tag_offset(copy.size) == offset &&
        (!has_valid_group || copy.tag.group_word == block.tag.group_word))
        return copy;
    if (!has_valid_group)
        return (struct tagged_block){block.data, offset, make_tag(data, offset, GROUP_INDEX_INVALID, 0, 0)};
    /* Only the id is lost. The group's lowest possible id is sufficient for comparisons with marks. */
    const struct allocation_group *group = get_tagged_group(&block);
    block.tag = make_tag(data, block.size, get_tag_group_index(block.tag), group ? max_size(group->min_block_id, 1) : 0,
                         get_tag_step(block.tag));
    return block;
}

bool remove_tagged_block(const void *data, struct tagged_block *block)
{
    uintptr_t tag_address = remove_small_block(data);
    if (tag_address)
        *block = recover_small_block(data, tag_address);
    return tag_address || remove_large_block(data, block);
}

void reinsert_tagged_block(const struct tagged_block *block)
{
    /* Cannot fail, because the index already has the memory for this block. */
    insert_tagged_block(block);
    if (block->size < MIN_LARGE_TAGGED_SIZE && get_tagged_group(block))
        record_tag_history(block, true);
}

void begin_tag_change(void)
{
    begin_block_move();
    acquire_lock(LOCK_ADOPTION);
    add_release(&tag_change_sequence, 1);
}

void end_tag_change(void)
{
    add_release(&tag_change_sequence, 1);
    release_lock(LOCK_ADOPTION);
    end_block_move();
}

/* The interceptor looks up each pointer that libc frees, which can happen while the core holds a lock. */
COLD bool search_tags_under_lock(tag_search_function *search, const void *ptr, void *out)
{
    if (is_lock_or_later_held(LOCK_ADOPTION))
        return search(ptr, out);
    acquire_lock(LOCK_ADOPTION);
    bool found = search(ptr, out);
    release_lock(LOCK_ADOPTION);
    return found;
}

/* The caller must be counted as a reader, so that a block found live cannot be freed during the call. */
static bool read_live_block(const void *data, struct tagged_block *block)
{
    uintptr_t start = (uintptr_t)data;
    if (is_small_block_start(start)) {
        uintptr_t tag_address = find_next_tag(start);
        /* If another thread has begun to remove the block, `tag_address` may belong to the next block. */
        if (!tag_address || !is_small_block_start(start))
            return false;
        *block = recover_small_block(data, tag_address);
        return get_tag_group_index(block->tag) != GROUP_INDEX_CACHED;
    }
    const struct tag_entry *entry = find_live_entry(data);
    if (entry)
        *block = read_tag_entry(entry, data);
    return entry != NULL;
}

bool find_tagged_block_at(const void *data, struct tagged_block *block, stow_record *out)
{
    atomic_fetch_add_explicit(get_tag_reader_count(data), 1, memory_order_seq_cst);
    bool found = read_live_block(data, block);
    const struct allocation_group *group = found && out ? get_tagged_group(block) : NULL;
    if (group)
        describe_tagged_block(block, group, out);
    /* A small block is moved to a tag cache without waiting for readers, so check that it is still the same block. */
    struct tagged_block reread;
    if (group && block->size < MIN_LARGE_TAGGED_SIZE &&
        !(read_live_block(data, &reread) && reread.tag.id_word == block->tag.id_word))
        group = NULL;
    sub_release(get_tag_reader_count(data), 1);
    return out ? group != NULL : found;
}

static bool is_address_in_block(const char *data, const void *ptr, struct tagged_block *block, stow_record *out)
{
    stow_record record;
    if (!find_tagged_block_at(data, block, out ? &record : NULL) ||
        ((uintptr_t)ptr - (uintptr_t)data >= block->size && ptr != data))
        return false;
    if (out)
        *out = record;
    return true;
}

/* Returns the last start of a block in `table` at or before `ptr`, or NULL if none is close enough to contain it. */
static const char *find_previous_large_start(unsigned table, const void *ptr)
{
    size_t granule = get_table_granule(table, ptr);
    for (size_t distance = 0; distance <= min_size(granule, 1u << TABLE_RATIO_SHIFT); distance++) {
        uint64_t key = load_entry_key(find_table_entry(table, granule - distance));
        if (is_entry_key_live(key) && (uintptr_t)get_entry_key_address(key) <= (uintptr_t)ptr)
            return get_entry_key_address(key);
    }
    return NULL;
}

bool find_containing_tagged_block(const void *ptr, struct tagged_block *block, stow_record *out)
{
    const char *data = (const char *)find_previous_start((uintptr_t)ptr);
    if (data && is_address_in_block(data, ptr, block, out))
        return true;
    FOR_EACH_TABLE (table)
        if ((data = find_previous_large_start(table, ptr)) && is_address_in_block(data, ptr, block, out))
            return true;
    return false;
}

struct allocation_group *retain_tagged_group(const void *data, stow_record *out)
{
    struct tagged_block block;
    acquire_lock(LOCK_GROUPS);
    struct allocation_group *group = find_tagged_block_at(data, &block, out) ? get_tagged_group(&block) : NULL;
    if (group)
        group->retain_count++;
    release_lock(LOCK_GROUPS);
    return group;
}

uint64_t get_iteration_key(const struct tagged_block *block)
{
    uint64_t pass = block->size < MIN_LARGE_TAGGED_SIZE ? 0 : 1 + get_table_index(block->size);
    return pass << 56 | (uintptr_t)block->data;
}

bool for_each_tagged_block(bool (*visit)(const struct tagged_block *block, void *context), void *context)
{
    struct tagged_block block;
    const _Atomic uint64_t *word;
    for (size_t word_index = 0; (word = find_next_sparse_word(&small_block_bitmap, &word_index)); word_index++) {
        for (uint32_t starts = (uint32_t)load_relaxed(word); starts != 0; starts &= starts - 1) {
            uintptr_t start = word_index * BYTES_PER_BITMAP_WORD + (size_t)__builtin_ctz(starts) * BYTES_PER_BITMAP_BIT;
            if (find_tagged_block_at((const void *)start, &block, NULL) && visit(&block, context))
                return true;
        }
    }
    FOR_EACH_TABLE (table) {
        for (size_t word_index = 0; (word = find_next_sparse_word(&large_block_tables[table], &word_index));
             word_index += TAG_ENTRY_WORDS - word_index % TAG_ENTRY_WORDS) {
            uint64_t key = word_index % TAG_ENTRY_WORDS == 0 ? load_acquire(word) : 0;
            if (is_entry_key_live(key) && find_tagged_block_at(get_entry_key_address(key), &block, NULL) &&
                visit(&block, context))
                return true;
        }
    }
    return false;
}

COLD bool find_freed_tagged_block(const void *data, struct tagged_block *block)
{
    bool is_live, found = find_in_tag_history(data, block, &is_live);
    FOR_EACH_TABLE (table) {
        const struct tag_entry *entry = find_table_entry(table, get_table_granule(table, data));
        if (load_entry_key(entry) != make_entry_key(data, false))
            continue;
        struct tagged_block large = read_tag_entry(entry, data);
        if (!found || get_tag_id(large.tag) > get_tag_id(block->tag))
            *block = large;
        found = true;
    }
    return found;
}

/* The reading threads do not exist in the child. Zero counts are not written, to avoid copying their pages. */
void reset_tag_readers_after_fork(void)
{
    for (size_t i = 0; i < COUNT_OF(tag_reader_counts); i++)
        if (load_relaxed(&tag_reader_counts[i]) != 0)
            store_relaxed(&tag_reader_counts[i], 0);
}
