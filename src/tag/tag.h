/* Tracks memory that Stowage does not allocate: blocks in the program's own allocator, and anonymous mappings. */
#ifndef STOWAGE_TAG_H
#define STOWAGE_TAG_H

#include "accounting/accounting.h"
#include "base/interceptor.h"

/*
 * A tag is the record of a block that stays in the program's own allocator. The interceptor requests 16 more bytes from
 * that allocator, to hold a guard and the tag. A tag has two words, listed here from the lowest bit:
 *
 *     id_word      8 bits of guard, 44 of block id, 12 of checksum
 *     group_word   4 bits of padding size, 28 of step, 22 of group index, 10 of checksum
 *
 * A small block is laid out as data, 0 to 15 padding bytes that hold the guard, and the tag. An overflow can reach the
 * tag, so each word has its own checksum, and `group_word`, which identifies the block, comes last.
 */

struct tag {
    uint64_t id_word, group_word;
};

struct tagged_block {
    char *data;
    size_t size;
    struct tag tag;
};

#define TAG_GUARD_BYTE 0x95
#define TAG_ID_BITS 44
#define TAG_STEP_BITS 28
#define TAG_GROUP_INDEX_BITS 22
#define TAG_ID_WORD_BITS (8 + TAG_ID_BITS)
#define TAG_GROUP_WORD_BITS (4 + TAG_STEP_BITS + TAG_GROUP_INDEX_BITS)

/* Reserved group indices. Those of allocation groups are greater. */
enum {
    GROUP_INDEX_INVALID,  /* The tag was overwritten, or the group has no index yet. */
    GROUP_INDEX_CACHED,   /* The block has been freed, and is in a struct tag_cache. */
    GROUP_INDEX_UNCOUNTED /* The block belongs to no allocation group. */
};

ALWAYS_INLINE uint64_t get_low_bits(uint64_t value, unsigned count)
{
    return value & (((uint64_t)1 << count) - 1);
}

/* The hash covers the block's address, `data`, so that a tag copied to another block is invalid. */
ALWAYS_INLINE uint64_t hash_tag_fields(uint64_t fields, const char *data)
{
    return (fields + (uintptr_t)data) * HASH_MULTIPLIER;
}

/* `fields` occupies the low `bits` bits. Fills the remaining bits with a checksum. */
ALWAYS_INLINE uint64_t add_tag_checksum(uint64_t fields, unsigned bits, const char *data)
{
    return fields | hash_tag_fields(fields, data) >> bits << bits;
}

ALWAYS_INLINE bool is_tag_checksum_valid(uint64_t word, unsigned bits, const char *data)
{
    return (hash_tag_fields(get_low_bits(word, bits), data) ^ word) >> bits == 0;
}

ALWAYS_INLINE bool is_id_word_valid(struct tag tag, const char *data)
{
    return (uint8_t)tag.id_word == TAG_GUARD_BYTE && is_tag_checksum_valid(tag.id_word, TAG_ID_WORD_BITS, data);
}

/* Returns the offset of a small block's tag, which equals glibc's usable size for a request of `size` bytes. */
ALWAYS_INLINE size_t get_tag_offset(size_t size)
{
    return ((size + 23) & ~(size_t)15) - 8;
}

ALWAYS_INLINE struct tag make_tag(const char *data, size_t size, uint64_t group_index, uint64_t id, uint64_t step)
{
    uint64_t id_word = TAG_GUARD_BYTE | get_low_bits(id, TAG_ID_BITS) << 8;
    uint64_t group_word = (get_tag_offset(size) - size) | get_low_bits(step, TAG_STEP_BITS) << 4 | group_index << 32;
    return (struct tag){add_tag_checksum(id_word, TAG_ID_WORD_BITS, data),
                        add_tag_checksum(group_word, TAG_GROUP_WORD_BITS, data)};
}

ALWAYS_INLINE size_t get_tag_padding(struct tag tag)
{
    return get_low_bits(tag.group_word, 4);
}

ALWAYS_INLINE uint64_t get_tag_group_index(struct tag tag)
{
    return get_low_bits(tag.group_word >> 32, TAG_GROUP_INDEX_BITS);
}

/* Restores the full step from its low bits. Exact if the block is less than 2^28 steps old. */
uint64_t get_tag_step(struct tag tag);

/* Restores the full id from its low bits. Exact if the block is less than 2^44 ids old. */
uint64_t get_tag_id(struct tag tag);

/*
 * Maps group indices to groups. An index belongs to the memory of a group, which is only ever reused for another group.
 * It is therefore assigned once, and is not reclaimed when the group closes.
 */
INTERNAL struct array groups_by_index;

/* Sets `group->tag_index`, to GROUP_INDEX_INVALID on failure. Only the thread that owns `group` may call it. */
void assign_group_index(struct allocation_group *group);

/* Returns a value greater than every group index assigned so far. */
size_t get_group_index_limit(void);

/* Returns NULL if `block` has a reserved group index. */
ALWAYS_INLINE struct allocation_group *get_tagged_group(const struct tagged_block *block)
{
    _Atomic(struct allocation_group *) *item =
        find_concurrent_array_item(&groups_by_index, get_tag_group_index(block->tag), sizeof *item);
    return likely(item) ? load_acquire(item) : NULL;
}

/* Tells get_tag_id that tags may contain ids up to `id`. One call for each batch of ids is enough. */
void raise_latest_tag_id(uint64_t id);

/* Fills in `*out`. The caller must detect a concurrent release of `block`. */
void describe_tagged_block(const struct tagged_block *block, const struct allocation_group *group, stow_record *out);

/* A copy of a tagged block's size and tag, stored in a sparse array where an overflow cannot reach it. */

struct tag_entry {
    _Atomic uint64_t key; /* From make_entry_key. 0 if the entry was never used. */
    _Atomic uint64_t size, id_word, group_word;
};

#define TAG_ENTRY_WORDS (sizeof(struct tag_entry) / sizeof(uint64_t))

/* `data` is inverted so that a leak checker does not mistake the key for a pointer. Bit 0 is `is_live`. */
ALWAYS_INLINE uint64_t make_entry_key(const void *data, bool is_live)
{
    return ~(uintptr_t)data << 1 | is_live;
}

ALWAYS_INLINE bool is_entry_key_live(uint64_t key)
{
    return key & 1;
}

ALWAYS_INLINE char *get_entry_key_address(uint64_t key)
{
    return (char *)(~key >> 1);
}

ALWAYS_INLINE void write_tag_entry(struct tag_entry *entry, const struct tagged_block *block, bool is_live)
{
    store_relaxed(&entry->size, block->size);
    store_relaxed(&entry->id_word, block->tag.id_word);
    store_relaxed(&entry->group_word, block->tag.group_word);
    store_release(&entry->key, make_entry_key(block->data, is_live));
}

ALWAYS_INLINE struct tagged_block read_tag_entry(const struct tag_entry *entry, const void *data)
{
    return (struct tagged_block){
        (char *)data, load_relaxed(&entry->size), {load_relaxed(&entry->id_word), load_relaxed(&entry->group_word)}};
}

/*
 * The tag cache
 *
 * Each thread keeps a history: copies of the tags of the small blocks that it last allocated or freed. The history
 * identifies a block whose own tag is gone, after a double free or a long overflow.
 *
 * Each thread also caches one freed block of each small size, which stays in the index. Allocating and freeing a
 * temporary in a loop then needs no atomic instruction and no call to the allocator.
 */

#define TAG_HISTORY_BITS 10

/* A block below this size is small, and stores its tag after its data. */
#define MIN_LARGE_TAGGED_SHIFT 10
#define MIN_LARGE_TAGGED_SIZE ((size_t)1 << MIN_LARGE_TAGGED_SHIFT)

/* Belongs to a thread heap, and is reused by the next thread that takes that heap. */
struct tag_cache {
    char *cached_blocks[MIN_LARGE_TAGGED_SIZE / sizeof(struct tag) + 4]; /* Indexed by tag offset. May be NULL. */
    struct tag_entry history[1 << TAG_HISTORY_BITS];
};

/* NULL until the thread calls attach_tag_cache. */
INTERNAL THREAD_LOCAL struct tag_cache *thread_tag_cache;

/* Sets and returns thread_tag_cache. Returns NULL if the thread has no thread heap, or metadata allocation fails. */
struct tag_cache *attach_tag_cache(void);

ALWAYS_INLINE char **get_cached_block_slot(struct tag_cache *cache, size_t tag_offset)
{
    return &cache->cached_blocks[tag_offset / sizeof(struct tag)];
}

/* The history is indexed by address, so that a block which is reused repeatedly evicts only one other entry. */
ALWAYS_INLINE size_t get_history_index(const void *data)
{
    return hash_to_index((uintptr_t)data, TAG_HISTORY_BITS);
}

ALWAYS_INLINE void write_tag_history(struct tag_cache *cache, const struct tagged_block *block, bool is_live)
{
    write_tag_entry(&cache->history[get_history_index(block->data)], block, is_live);
}

/* Like write_tag_history for the calling thread's cache, which is attached if necessary. */
static inline void record_tag_history(const struct tagged_block *block, bool is_live)
{
    struct tag_cache *cache = likely(thread_tag_cache) ? thread_tag_cache : attach_tag_cache();
    if (likely(cache))
        write_tag_history(cache, block, is_live);
}

/* Finds the most recent block at `data` in any thread's history, and sets `*is_live` to its recorded state. */
bool find_in_tag_history(const void *data, struct tagged_block *block, bool *is_live);

/*
 * The index of live tagged blocks. It takes no lock, and never accesses the memory of a freed block.
 *
 * A small block has two bits in a bitmap, one for its start and one for its tag. A large block has a struct tag_entry
 * in one of several tables, selected by its size. The blocks in a table are at least as large as that table's granule,
 * so no two start in the same granule.
 */

/* A bitmap word covers 512 bytes. Its low 32 bits mark block starts, and its high 32 bits mark tags. */
#define BYTES_PER_BITMAP_BIT 16
#define BYTES_PER_BITMAP_WORD ((size_t)32 * BYTES_PER_BITMAP_BIT)

INTERNAL struct sparse_array small_block_bitmap;

/* The number of threads that are reading a block's tag, indexed by a hash of the block's address. */
INTERNAL _Atomic uint32_t tag_reader_counts[256];

/* A bit in a reader count, which diverts free from its fast path as a reader would. Once set, it stays set. */
#define TAG_ALWAYS_CONTENDED ((uint32_t)1 << 31)

ALWAYS_INLINE _Atomic uint32_t *get_tag_reader_count(const void *data)
{
    return &tag_reader_counts[(uintptr_t)data / BYTES_PER_BITMAP_BIT % COUNT_OF(tag_reader_counts)];
}

ALWAYS_INLINE uint64_t get_start_bit(uintptr_t address)
{
    return (uint64_t)1 << (address / BYTES_PER_BITMAP_BIT % 32);
}

/* `tag` is the address of a tag, which is 8 modulo 16. */
ALWAYS_INLINE uint64_t get_tag_bit(uintptr_t tag)
{
    return get_start_bit(tag) << 32;
}

/* Returns the address of the first tag at or after `address` that is marked in `word`, or 0. */
ALWAYS_INLINE uintptr_t find_tag_in_word(uint64_t word, uintptr_t address)
{
    uint64_t tag_bits = word >> 32 >> (address / BYTES_PER_BITMAP_BIT % 32);
    return tag_bits ? address + (uintptr_t)__builtin_ctzll(tag_bits) * BYTES_PER_BITMAP_BIT + 8 : 0;
}

/* Does not validate the tag. If the tag is corrupt, the returned size may be wrong. */
ALWAYS_INLINE struct tagged_block read_small_block(const void *data, uintptr_t tag_address)
{
    const uint64_t *words = (const uint64_t *)tag_address;
    uint64_t group_word = __atomic_load_n(&words[1], __ATOMIC_ACQUIRE);
    struct tag tag = {__atomic_load_n(&words[0], __ATOMIC_RELAXED), group_word};
    return (struct tagged_block){(char *)data, tag_address - (uintptr_t)data - get_tag_padding(tag), tag};
}

/* Writes the tag of `block` and indexes it. Returns false if metadata allocation fails or `block` is misaligned. */
bool insert_tagged_block(const struct tagged_block *block);

/* The fast path of insert_tagged_block. Returns false unless `block` lies within one existing bitmap word. */
ALWAYS_INLINE bool try_insert_small_block(const struct tagged_block *block)
{
    uintptr_t start = (uintptr_t)block->data, tag_address = start + get_tag_offset(block->size);
    _Atomic uint64_t *word = find_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD);
    if (unlikely((start ^ tag_address) >= BYTES_PER_BITMAP_WORD || start % BYTES_PER_BITMAP_BIT != 0 || !word))
        return false;
    *(struct tag *)tag_address = block->tag;
    atomic_fetch_or_explicit(word, get_start_bit(start) | get_tag_bit(tag_address), memory_order_release);
    return true;
}

/*
 * These remove the block that starts at `data` from the index, then wait until no thread is reading its tag. If several
 * threads try, exactly one succeeds. remove_small_block returns the address of the tag, or 0 on failure.
 */
uintptr_t remove_small_block(const void *data);
bool remove_large_block(const void *data, struct tagged_block *block);

/* The position of a small block in the bitmap. */
struct bitmap_position {
    _Atomic uint64_t *word; /* The word that contains the block's start bit. */
    uint64_t word_value;    /* The value that was loaded from `word`. */
    uintptr_t tag_address;
};

/*
 * No other thread may be freeing the block. Returns false if no small block starts at `data`, or if its tag bit is
 * in the next leaf of the bitmap.
 */
ALWAYS_INLINE bool find_bitmap_position(const void *data, struct bitmap_position *position)
{
    uintptr_t start = (uintptr_t)data;
    _Atomic uint64_t *word = position->word = find_sparse_word(&small_block_bitmap, start / BYTES_PER_BITMAP_WORD);
    if (unlikely(!word || start % BYTES_PER_BITMAP_BIT != 0 ||
                 !((position->word_value = load_relaxed(word)) & get_start_bit(start))))
        return false;
    for (uint64_t word_value = position->word_value;
         unlikely(!(position->tag_address = find_tag_in_word(word_value, start))); word_value = load_relaxed(++word)) {
        start = (start | (BYTES_PER_BITMAP_WORD - 1)) + 1;
        if (start / BYTES_PER_BITMAP_WORD % SPARSE_LEAF_WORDS == 0 ||
            start - (uintptr_t)data > 2 * MIN_LARGE_TAGGED_SIZE)
            return false;
    }
    return true;
}

/*
 * The fast path of remove_small_block. Returns false unless the block lies within one bitmap word, and that word still
 * equals `position.word_value`. On success, the caller must wait for the tag's readers.
 */
ALWAYS_INLINE bool try_remove_small_block(const void *data, struct bitmap_position position)
{
    uintptr_t start = (uintptr_t)data;
    return (start ^ position.tag_address) < BYTES_PER_BITMAP_WORD &&
           atomic_compare_exchange_strong_explicit(position.word, &position.word_value,
                                                   position.word_value - get_start_bit(start) -
                                                       get_tag_bit(position.tag_address),
                                                   memory_order_seq_cst, memory_order_relaxed);
}

/* Overwrites the tag of an indexed block, which other threads may be reading. */
ALWAYS_INLINE void write_tag(uintptr_t tag_address, struct tag tag)
{
    __atomic_store_n(&((uint64_t *)tag_address)[0], tag.id_word, __ATOMIC_RELAXED);
    __atomic_store_n(&((uint64_t *)tag_address)[1], tag.group_word, __ATOMIC_RELEASE);
}

/* Returns false if the tag of `data` has no readers, and no other thread can be removing the block. */
ALWAYS_INLINE bool is_tag_contended(const void *data)
{
    return atomic_load_explicit(get_tag_reader_count(data), memory_order_seq_cst) != 0;
}

void wait_for_tag_readers(const void *data);

bool is_small_block_start(uintptr_t start);

/*
 * Must precede the removal of a block that another thread may be freeing. free caches a block by writing its tag, with
 * no fence. After this call, either the removal reads GROUP_INDEX_CACHED, or free sees that the tag is contended.
 */
void allow_concurrent_removal(const void *data);

/* Removes the block at `data` from the index and recovers its tag. It stays counted until the caller subtracts it. */
bool remove_tagged_block(const void *data, struct tagged_block *block);

/* Undoes a removal, storing `block->tag`. The guard is not rewritten, so any corruption is still detected later. */
void reinsert_tagged_block(const struct tagged_block *block);

/*
 * These enclose a tag change, in which a block gets a record or a label, or stops being counted. The block is briefly
 * absent from the index, although other threads may be using it. A tag change holds LOCK_ADOPTION, and counts as a
 * block move for the orphan scan.
 */
void begin_tag_change(void);
void end_tag_change(void);

/* A sequence lock: odd during a tag change. */
INTERNAL _Atomic unsigned tag_change_sequence;

typedef bool tag_search_function(const void *ptr, void *out);

bool search_tags_under_lock(tag_search_function *search, const void *ptr, void *out);

/* Calls `search(ptr, out)`. If that fails while a tag change was in progress, retries once under the lock. */
ALWAYS_INLINE bool search_tags_with_retry(tag_search_function *search, const void *ptr, void *out)
{
    unsigned sequence = load_acquire(&tag_change_sequence);
    return search(ptr, out) || ((sequence % 2 != 0 || load_acquire(&tag_change_sequence) != sequence) &&
                                search_tags_under_lock(search, ptr, out));
}

/*
 * Reads a small block like read_small_block, but falls back on the history if the tag is corrupt. If that fails too,
 * the result has GROUP_INDEX_INVALID and a size that extends to `tag_address`.
 */
struct tagged_block recover_small_block(const void *data, uintptr_t tag_address);

/* Finds the live block that starts at `data`. If `out` is not NULL, finds only a counted block, and fills in `*out`. */
bool find_tagged_block_at(const void *data, struct tagged_block *block, stow_record *out);

/* Like find_tagged_block_at, for the block that contains `ptr`. */
bool find_containing_tagged_block(const void *ptr, struct tagged_block *block, stow_record *out);

/*
 * Like find_tagged_block_at, and retains the block's group, so that the strings in `*out` stay valid until
 * release_allocation_group. Returns NULL if no counted block starts at `data`.
 */
struct allocation_group *retain_tagged_group(const void *data, stow_record *out);

/* Returns a nonzero key that increases in the order in which for_each_tagged_block visits blocks. */
uint64_t get_iteration_key(const struct tagged_block *block);

/* Calls `visit` for each live block. Stops and returns true if `visit` returns true. */
bool for_each_tagged_block(bool (*visit)(const struct tagged_block *block, void *context), void *context);

/* Finds the most recent freed block that started at `data`, if the history or a table still has its tag. */
bool find_freed_tagged_block(const void *data, struct tagged_block *block);

void reset_tag_readers_after_fork(void);

/* Guards and corruption */

/* Set by the interceptor before any block is counted. */
INTERNAL struct program_allocator {
    void (*deleter)(void *ptr, void *context); /* Frees a tagged block that has been given a record. */
    bool is_glibc;                             /* The word before a block is then its chunk size. */
} program_allocator;

ALWAYS_INLINE uint64_t load_unaligned_word(const char *address)
{
    uint64_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

/* Returns the offset of a large block's second guard. If that guard is intact, so is the allocator's metadata. */
ALWAYS_INLINE size_t get_second_guard_offset(size_t size)
{
    return get_tag_offset(size) + sizeof(uint64_t);
}

/* Must precede writing the tag, which overwrites the part of a small block's guard that exceeds the padding. */
ALWAYS_INLINE void write_tagged_guards(char *data, size_t size)
{
    uint64_t guard = compute_guard(data);
    memcpy(data + size, &guard, sizeof guard);
    if (unlikely(size >= MIN_LARGE_TAGGED_SIZE))
        memcpy(data + get_second_guard_offset(size), &guard, sizeof guard);
}

/* Writes the guard of a cached block. Threads may be reading its tag, so the store overlaps the data instead. */
ALWAYS_INLINE void write_cached_block_guard(char *data, size_t size)
{
    size_t padding = get_tag_offset(size) - size, overlap = padding < 8 ? 8 - padding : 0;
    uint64_t guard = compute_guard(data) << (8 * overlap % 64);
    memcpy(data + size - overlap, &guard, sizeof guard);
}

/*
 * Detects an underflow by checking glibc's chunk size, in the word before `data`. That size must cover the request, and
 * can exceed it only slightly unless the chunk was allocated by mmap.
 */
ALWAYS_INLINE bool is_chunk_header_intact(const char *data, size_t size)
{
    enum {
        IS_MAPPED = 2,
        MAX_EXCESS = 128
    };
    if (!program_allocator.is_glibc)
        return true;
    uint64_t word = load_unaligned_word(data - sizeof word), excess = word - get_second_guard_offset(size);
    return excess <= MAX_EXCESS || ((word & IS_MAPPED) && excess <= 1024 * MIB);
}

/* `block` must come from read_small_block. The caller must check the group index. */
ALWAYS_INLINE bool is_small_block_intact(const struct tagged_block *block)
{
    const char *data = block->data;
    size_t padding = get_tag_padding(block->tag);
    if (!is_tag_checksum_valid(block->tag.group_word, TAG_GROUP_WORD_BITS, data) ||
        !is_id_word_valid(block->tag, data) || block->size >= MIN_LARGE_TAGGED_SIZE)
        return false;
    uint64_t changed_bits = load_unaligned_word(data + block->size) ^ compute_guard(data);
    return (padding < 8 ? get_low_bits(changed_bits, 8 * (unsigned)padding) : changed_bits) == 0 &&
           is_chunk_header_intact(data, block->size);
}

ALWAYS_INLINE bool is_large_block_intact(const struct tagged_block *block)
{
    const char *data = block->data;
    return load_unaligned_word(data + block->size) == compute_guard(data) &&
           load_unaligned_word(data + get_second_guard_offset(block->size)) == compute_guard(data) &&
           is_chunk_header_intact(data, block->size);
}

struct tag_corruption {
    bool is_corrupt;
    bool may_reach_allocator; /* The overwritten bytes may include the allocator's metadata. */
    ptrdiff_t offset;         /* From the start of the data to the nearest overwritten byte. */
};

/* Checks the guards and tag of `block` against `block->tag`, which must have been recovered. */
struct tag_corruption inspect_tagged_block(const struct tagged_block *block);

/* Identifying a block whose tag is gone, after a long overflow or a free */

/* Records that a block could not be indexed. Freeing it would resemble a double free, so those reports are disabled. */
void record_unindexed_block(void);

/* Describes the removed `block` in `*out`, and retains and returns its group. Returns NULL if that group has closed. */
struct allocation_group *retain_removed_block_group(const struct tagged_block *block, stow_record *out);

/*
 * Infers the group of a removed `block` whose tag is unrecoverable. On success, describes the block in `*out`, corrects
 * the corruption's `*offset`, and returns the retained group. Otherwise describes an unknown block, and returns NULL.
 */
struct allocation_group *infer_corrupt_block_group(const struct tagged_block *block, stow_record *out,
                                                   ptrdiff_t *offset);

/* Reports that `function` received a block that was already freed into a tag cache. */
void report_cached_block_double_free(const struct tagged_block *cached_block, const char *function);

/*
 * Reports a double free of `ptr` by `function` and returns true, if any trace remains of a block that started there.
 * `ptr` must be in no live block, and the allocator must not have handed it out again without the hooks.
 */
bool report_tagged_double_free(const void *ptr, const char *function);

/* The life of a tagged block. A block whose `site` is NULL is tagged but not counted. `space` must have no parent. */

/*
 * Returns the number of bytes to request from the allocator for `size`: all that glibc would have made usable, plus the
 * tag. An overflow that glibc would tolerate therefore cannot reach the allocator's metadata.
 */
static inline size_t get_tagged_allocation_size(size_t size)
{
    if (size > PTRDIFF_MAX)
        return size;
    size_t stride = ((size + 23) & ~(size_t)15) + 16; /* Includes glibc's 8-byte chunk header. */
    /* Equal arrays at a stride that is a multiple of 2 KiB would share a few cache sets. */
    return stride - 8 + (stride % 2048 == 0 ? 16 : 0);
}

/*
 * Tracks `data`, a new allocation of get_tagged_allocation_size(`size`) bytes. Returns false if `data` is NULL or a
 * limit would be exceeded. Unless `site` is NULL, either failure is reported as `space` being out of memory.
 */
bool track_tagged_block(void *data, size_t size, stow_space *space, const struct site *site);

/* Returns the group of `site` if `heap` has cached it and can add a block to it without a call. Otherwise NULL. */
ALWAYS_INLINE struct allocation_group *find_cached_call_group(struct thread_heap *heap, stow_space *space,
                                                              const struct site *site)
{
    struct allocation_group *group =
        likely(heap && site) ? find_cached_group(heap, space, NULL, make_site_location(site)) : NULL;
    bool is_ready = likely(group) && !group->mutable_strings && group->tag_index != GROUP_INDEX_INVALID &&
                    group->counter && has_available_id(heap);
    ASSERT(!is_ready || !group->counter->parent);
    return likely(is_ready) ? group : NULL;
}

/* Adds a block to `group` and computes its tag. The block's space must already have been charged. */
ALWAYS_INLINE struct tagged_block count_and_tag_block(struct allocation_group *group, char *data, size_t size,
                                                      uint64_t id)
{
    struct tagged_block block = {data, size, make_tag(data, size, group->tag_index, id, load_relaxed(&current_step))};
    add_to_totals(&group->allocated, size);
    return block;
}

/* Returns a tracked block of `size` bytes from this thread's tag cache, or NULL. */
ALWAYS_INLINE void *reuse_cached_block(size_t size, stow_space *space, const struct site *site)
{
    struct tag_cache *cache = thread_tag_cache;
    char *data =
        likely(cache && size < MIN_LARGE_TAGGED_SIZE) ? *get_cached_block_slot(cache, get_tag_offset(size)) : NULL;
    if (!data)
        return NULL;
    struct thread_heap *heap = current_heap;
    struct allocation_group *group = find_cached_call_group(heap, space, site);
    if (unlikely(!group || !try_increase_counter(group->counter, (int64_t)size, 1)))
        return NULL;
    *get_cached_block_slot(cache, get_tag_offset(size)) = NULL;
    struct tagged_block block = count_and_tag_block(group, data, size, heap->next_id++);
    write_cached_block_guard(data, size);
    write_tag((uintptr_t)data + get_tag_offset(size), block.tag);
    write_tag_history(cache, &block, true);
    return data;
}

enum untrack_result {
    UNTRACK_NOT_FOUND, /* No tagged block starts at the address. */
    UNTRACK_MUST_FREE,
    UNTRACK_MUST_NOT_FREE /* The block is now cached, or the allocator's metadata for it may be corrupt. */
};

/* Stops tracking the block that starts at `ptr`. Reports any corruption as detected in `function`. */
enum untrack_result untrack_tagged_block(void *ptr, const char *function);

/* Zeroes blocks as they are freed from now on, so that stale pointers in reused memory cannot hide orphans. */
void enable_freed_block_clearing(void);

typedef void *realloc_function(void *ptr, size_t size);

/*
 * Resizes the block that starts at `*ptr` by calling `next`, and stores the result in `*ptr`, which is NULL on failure.
 * Returns false if no tagged block starts at `*ptr`.
 */
bool reallocate_tagged_block(void **ptr, size_t size, stow_space *space, const struct site *site,
                             realloc_function *next);

/* Returns the size of the tagged block that starts at `ptr`, or SIZE_MAX if there is none. */
size_t get_tagged_block_size(const void *ptr);

/* Stops counting the block that contains `ptr`, which stays tagged. Returns false if there is no such counted block. */
bool stop_counting_tagged_block(const void *ptr);

/* Moves the block that starts at `data` to a group with `label`. Returns false if the block was left unchanged. */
bool relabel_tagged_block(const void *data, const char *label);

/*
 * Anonymous mappings
 *
 * A mapping counts as a kept block, so it is never a leak. Only recordings and dumps show it. Lookups, copies and the
 * orphan scan treat it as untracked memory of the program. The caller must serialize the next three functions.
 */

struct mapping_range {
    uintptr_t start, end;
};

/* What remains of the range that one call mapped. */
struct tracked_mapping {
    struct mapping_range range;     /* Ends at the requested size, which need not be a page boundary. */
    const struct site *site;        /* NULL for a reservation, which is mapped with PROT_NONE and not counted. */
    const char *label;              /* NULL unless the program labelled the mapping. */
    struct allocation_group *group; /* NULL if the mapping is not counted. */
    uint64_t step, id;
    struct tracked_mapping *left, *right;
};

/*
 * Stores `range`, which must overlap no stored mapping, and counts it in `space` unless that is NULL. `site` and
 * `label` must stay valid until exit. Returns false if metadata allocation fails. Never calls malloc.
 */
bool insert_tracked_mapping(struct mapping_range range, stow_space *space, const struct site *site, const char *label);

void delete_tracked_mapping(struct tracked_mapping *mapping);

/* Returns the stored mapping with the lowest address that overlaps `range`, or NULL. */
struct tracked_mapping *find_first_mapping(struct mapping_range range);

/* Like stow_foreach, for a snapshot of the counted mappings. Returns false if metadata allocation fails. */
bool for_each_mapping(int (*visit)(const stow_record *record, void *context), void *context);

/*
 * The mappings of an allocator such as jemalloc. Its metadata and caches there point to the blocks that it allocated,
 * so the orphan scan must not treat them as roots. These functions neither lock nor allocate.
 */

/* Sets the address range of the allocator's code, which may have mapped memory already. A `size` of 0 matches none. */
void set_allocator_code_range(uintptr_t start, size_t size);

/* Called for every mapping and unmapping. `caller` is the return address of that call. */
void record_allocator_mapping(uintptr_t caller, uintptr_t start, size_t size);
void record_allocator_unmapping(uintptr_t caller, uintptr_t start, size_t size);

/* Visits nothing if the mappings may contain live blocks that are not tracked. */
void for_each_allocator_mapping(void (*visit)(uintptr_t start, size_t size, void *context), void *context);

#endif
