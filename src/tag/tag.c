/* Decodes tags, assigns group indices, and owns the per-thread tag caches. */
#include "tag/tag.h"

/* Shifting by this maps the address of each group to a distinct index. */
#define GROUP_ADDRESS_SHIFT 8
static_assert(sizeof(struct allocation_group) >> GROUP_ADDRESS_SHIFT > 0,
              "two groups must not share a slot in group_index_by_address");

struct array groups_by_index = {.has_concurrent_readers = true};

/* Protected by LOCK_GROUPS. The memory of a closed group may be zeroed, so its index is stored here too. */
static struct sparse_array group_index_by_address;
static _Atomic size_t next_group_index = GROUP_INDEX_UNCOUNTED + 1;

static _Atomic int64_t latest_tag_id;

/* Requires LOCK_GROUPS. Returns GROUP_INDEX_INVALID if the indices are exhausted or metadata allocation fails. */
static size_t append_group(struct allocation_group *group)
{
    size_t group_index = load_relaxed(&next_group_index);
    _Atomic(struct allocation_group *) *item = group_index >> TAG_GROUP_INDEX_BITS == 0
                                                   ? get_or_extend_array(&groups_by_index, group_index, sizeof *item)
                                                   : NULL;
    if (!item)
        return GROUP_INDEX_INVALID;
    store_release(item, group);
    return add_relaxed(&next_group_index, 1);
}

COLD void assign_group_index(struct allocation_group *group)
{
    acquire_lock(LOCK_GROUPS);
    _Atomic uint64_t *index_slot =
        get_or_create_sparse_word(&group_index_by_address, (uintptr_t)group >> GROUP_ADDRESS_SHIFT);
    if (index_slot && load_relaxed(index_slot) == GROUP_INDEX_INVALID)
        store_relaxed(index_slot, append_group(group));
    group->tag_index = index_slot ? (uint32_t)load_relaxed(index_slot) : GROUP_INDEX_INVALID;
    release_lock(LOCK_GROUPS);
}

size_t get_group_index_limit(void)
{
    return load_relaxed(&next_group_index);
}

/* Returns the largest value not above `bound` whose lowest `bits` bits equal those of `low`. */
static uint64_t restore_high_bits(uint64_t low, unsigned bits, uint64_t bound)
{
    return bound - get_low_bits(bound - low, bits);
}

uint64_t get_tag_step(struct tag tag)
{
    return expand_truncated_step(tag.group_word >> 4, get_low_bits(UINT64_MAX, TAG_STEP_BITS));
}

void raise_latest_tag_id(uint64_t id)
{
    update_atomic_max(&latest_tag_id, (int64_t)id);
}

uint64_t get_tag_id(struct tag tag)
{
    uint64_t range = (uint64_t)1 << TAG_ID_BITS;
    uint64_t bound = (uint64_t)load_relaxed(&latest_tag_id) + range / 16;
    return restore_high_bits(tag.id_word >> 8, TAG_ID_BITS, max_size(bound, range - 1));
}

void describe_tagged_block(const struct tagged_block *block, const struct allocation_group *group, stow_record *out)
{
    stow_space *space = load_acquire(&group->space);
    /* In the separate space "malloc", blocks are presented as adopted memory. */
    uint32_t flags = (uint32_t)load_acquire(&group->kept) * STOW_RECORD_KEPT |
                     (uint32_t)(space != &host_space) * STOW_RECORD_ADOPTED;
    *out = (stow_record){.data = block->data,
                         .size = block->size,
                         .label = load_acquire(&group->label),
                         .space = space,
                         .refs = 1,
                         .flags = flags,
                         .step = get_tag_step(block->tag),
                         .id = get_tag_id(block->tag),
                         .base = block->data,
                         .base_size = block->size,
                         .region = load_acquire(&group->region)};
    set_record_site(out, load_acquire(&group->site));
}

/* Tag caches */

#define TAG_CACHE_WORDS (2 * TAG_ENTRY_WORDS << TAG_HISTORY_BITS)

static_assert(SPARSE_LEAF_WORDS % TAG_CACHE_WORDS == 0 &&
                  sizeof(struct tag_cache) <= TAG_CACHE_WORDS * sizeof(uint64_t),
              "a tag cache must lie within one leaf of tag_caches");

THREAD_LOCAL struct tag_cache *thread_tag_cache;

/* One struct tag_cache for each thread heap, indexed by the heap's number. */
static struct sparse_array tag_caches;
static _Atomic int64_t tag_cache_count;

COLD struct tag_cache *attach_tag_cache(void)
{
    if (!current_heap)
        return NULL;
    update_atomic_max(&tag_cache_count, (int64_t)current_heap->number + 1);
    thread_tag_cache =
        (struct tag_cache *)get_or_create_sparse_word(&tag_caches, current_heap->number * TAG_CACHE_WORDS);
    return thread_tag_cache;
}

COLD bool find_in_tag_history(const void *data, struct tagged_block *block, bool *is_live)
{
    uint64_t max_sequence = 0;
    for (size_t heap_index = 0; heap_index < (size_t)load_acquire(&tag_cache_count); heap_index++) {
        const struct tag_cache *cache = (struct tag_cache *)find_sparse_word(&tag_caches, heap_index * TAG_CACHE_WORDS);
        if (!cache)
            continue;
        const struct tag_entry *entry = &cache->history[get_history_index(data)];
        uint64_t key = load_acquire(&entry->key);
        struct tagged_block copy = read_tag_entry(entry, data);
        /* The checksum rejects an entry that its thread was writing concurrently. */
        if (get_entry_key_address(key) != data ||
            !is_tag_checksum_valid(copy.tag.group_word, TAG_GROUP_WORD_BITS, data))
            continue;
        uint64_t sequence = 2 * get_tag_id(copy.tag) + !is_entry_key_live(key);
        if (sequence > max_sequence) {
            max_sequence = sequence;
            *block = copy;
            *is_live = is_entry_key_live(key);
        }
    }
    return max_sequence != 0;
}
