/* Locates the corruption of a tagged block, and identifies a block whose tag is gone after an overflow or a free. */
#include <stowage/align.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tag/tag.h"

/* Each inference iterates over every block, and only the first few faults are printed. */
#define MAX_GROUP_INFERENCES 8

#define MIN_PAGE_SIZE 4096

static _Atomic bool has_unindexed_blocks;

/* Compares `length` bytes at `offset` with `expected`. Only the first mismatch in a block is recorded. */
static void compare_guard_bytes(struct tag_corruption *corruption, const char *data, size_t offset,
                                const void *expected, size_t length)
{
    if (likely(corruption->is_corrupt || memcmp(data + offset, expected, length) == 0))
        return;
    size_t equal_count = 0;
    while (data[offset + equal_count] == ((const char *)expected)[equal_count])
        equal_count++;
    corruption->is_corrupt = true;
    corruption->offset = (ptrdiff_t)(offset + equal_count);
}

struct tag_corruption inspect_tagged_block(const struct tagged_block *block)
{
    const char *data = block->data;
    size_t size = block->size, second = get_second_guard_offset(size);
    uint64_t guard = compute_guard(data);
    struct tag_corruption corruption = {0};
    if (size >= MIN_LARGE_TAGGED_SIZE) {
        compare_guard_bytes(&corruption, data, size, &guard, sizeof guard);
        compare_guard_bytes(&corruption, data, second, &guard, sizeof guard);
        corruption.may_reach_allocator = load_unaligned_word(data + second) != guard;
    } else {
        compare_guard_bytes(&corruption, data, size, &guard, min_size(sizeof guard, get_tag_padding(block->tag)));
        compare_guard_bytes(&corruption, data, get_tag_offset(size), &block->tag, sizeof block->tag);
        corruption.may_reach_allocator = load_unaligned_word(data + second) != block->tag.group_word;
    }
    if (unlikely(!is_chunk_header_intact(data, size)))
        return (struct tag_corruption){true, true, corruption.is_corrupt ? corruption.offset : -1};
    return corruption;
}

void record_unindexed_block(void)
{
    store_relaxed(&has_unindexed_blocks, true);
}

struct allocation_group *retain_removed_block_group(const struct tagged_block *block, stow_record *out)
{
    struct allocation_group *group = get_tagged_group(block);
    acquire_lock(LOCK_GROUPS);
    if (group && group->owner && get_tag_id(block->tag) >= group->min_block_id) {
        describe_tagged_block(block, group, out);
        group->retain_count++;
    } else {
        group = NULL;
    }
    release_lock(LOCK_GROUPS);
    return group;
}

/* The total usage of the live tagged blocks, indexed by group index. */
struct tagged_usage_table {
    stow_usage *usages;
    size_t count;
};

static bool add_tagged_usage(const struct tagged_block *block, void *context)
{
    const struct tagged_usage_table *usage_table = context;
    if (get_tag_group_index(block->tag) < usage_table->count) {
        usage_table->usages[get_tag_group_index(block->tag)].live_count++;
        usage_table->usages[get_tag_group_index(block->tag)].live_bytes += block->size;
    }
    return false;
}

/*
 * Finds the group that counts more blocks than have its index in their tags, where the mean size of the missing blocks
 * has the tag offset `*size`. Sets `*size` to that mean. Returns NULL unless exactly one group matches.
 */
static struct allocation_group *find_group_missing_tags(const struct tagged_usage_table *usage_table, size_t *size)
{
    struct allocation_group *found = NULL;
    size_t offset = *size;
    for (struct allocation_group *group = NULL; (group = get_next_group(group));) {
        stow_usage usage = {0};
        add_group_usage(group, &usage);
        if (group->tag_index == GROUP_INDEX_INVALID || group->tag_index >= usage_table->count ||
            !is_intercepted_site(load_relaxed(&group->site)))
            continue;
        const stow_usage *tagged = &usage_table->usages[group->tag_index];
        if (usage.live_count <= tagged->live_count)
            continue;
        size_t mean = (usage.live_bytes - tagged->live_bytes) / (usage.live_count - tagged->live_count);
        if (get_tag_offset(mean) != offset)
            continue;
        if (found)
            return NULL;
        found = group;
        *size = mean;
    }
    return found;
}

COLD struct allocation_group *infer_corrupt_block_group(const struct tagged_block *block, stow_record *out,
                                                        ptrdiff_t *offset)
{
    static _Atomic unsigned inference_count;
    *out = (stow_record){
        .data = block->data, .size = block->size, .label = "(unknown)", .space = &host_space, .region = ""};
    set_record_site(out,
                    intern_site_or_other((struct location){"an unknown site (the overflow destroyed its tag)", 0}));
    struct tagged_usage_table usage_table = {.count = get_group_index_limit()};
    if (add_relaxed(&inference_count, 1) >= MAX_GROUP_INFERENCES ||
        !(usage_table.usages = allocate_metadata(usage_table.count * sizeof *usage_table.usages)))
        return NULL;
    for_each_tagged_block(add_tagged_usage, &usage_table);
    struct tagged_block inferred = *block;
    acquire_lock(LOCK_GROUPS);
    struct allocation_group *group = find_group_missing_tags(&usage_table, &inferred.size);
    if (group) {
        describe_tagged_block(&inferred, group, out);
        out->id = 0;
        *offset = (ptrdiff_t)inferred.size;
        group->retain_count++;
    }
    release_lock(LOCK_GROUPS);
    free_metadata(usage_table.usages, usage_table.count * sizeof *usage_table.usages);
    return group;
}

/* Copies up to `size` bytes from `source` to `buffer`, stopping at an unmapped page. Returns the number copied. */
static size_t read_if_mapped(void *buffer, const char *source, size_t size)
{
    size_t first_page_size = min_size(size, stow_align_offset(source + 1, MIN_PAGE_SIZE) + 1);
    const struct iovec local = {buffer, size};
    const struct iovec parts[] = {{(void *)source, first_page_size},
                                  {(void *)(source + first_page_size), size - first_page_size}};
    ssize_t length = process_vm_readv(getpid(), &local, 1, parts, COUNT_OF(parts), 0);
    return length < 0 ? 0 : (size_t)length;
}

/* Searches the memory at `data` for the tag of a freed block, which survives until the allocator reuses that memory. */
static bool find_stale_tag(const char *data, struct tagged_block *block)
{
    uint64_t words[(MIN_LARGE_TAGGED_SIZE + 2 * sizeof(struct tag)) / sizeof(uint64_t)];
    size_t count = read_if_mapped(words, data, sizeof words) / sizeof *words;
    bool found = false;
    for (size_t i = 1; i + 1 < count; i += 2) {
        struct tagged_block stale = {(char *)data, 0, {words[i], words[i + 1]}};
        if (!is_id_word_valid(stale.tag, data) || (found && get_tag_id(stale.tag) < get_tag_id(block->tag)))
            continue;
        if (!is_tag_checksum_valid(stale.tag.group_word, TAG_GROUP_WORD_BITS, data))
            stale.tag.group_word = 0;
        stale.size = i * sizeof *words - get_tag_padding(stale.tag);
        *block = stale;
        found = true;
    }
    return found;
}

static void raise_double_free(const void *ptr, const struct tagged_block *block, const char *function)
{
    stow_record record;
    struct allocation_group *group = block ? retain_removed_block_group(block, &record) : NULL;
    raise_event(&(struct event){.kind = FAULT_RELEASED,
                                .action = "release",
                                .site = {function, 0},
                                .ptr = ptr,
                                .block = group ? &record : NULL});
    release_allocation_group(group);
}

COLD void report_cached_block_double_free(const struct tagged_block *cached_block, const char *function)
{
    struct tagged_block block = *cached_block;
    memcpy(&block.tag.group_word, cached_block->data, sizeof block.tag.group_word);
    block.size -= get_tag_padding(block.tag);
    bool is_identified = is_tag_checksum_valid(block.tag.group_word, TAG_GROUP_WORD_BITS, cached_block->data) ||
                         find_freed_tagged_block(cached_block->data, &block);
    raise_double_free(cached_block->data, is_identified ? &block : NULL, function);
}

bool report_tagged_double_free(const void *ptr, const char *function)
{
    struct tagged_block block;
    if (load_relaxed(&has_unindexed_blocks) || !(find_freed_tagged_block(ptr, &block) || find_stale_tag(ptr, &block)))
        return false;
    raise_double_free(ptr, &block, function);
    return true;
}
