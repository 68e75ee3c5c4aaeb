/* The table of retain and release sites for each shared block. */
#include "debug/debug.h"

struct ref_site_entry {
    UT_hash_handle hh;
    uint64_t id;
    struct ref_sites ref_sites;
};

/* Protected by LOCK_DEBUG. Only a block that has been retained has an entry. */
static struct ref_site_entry *ref_site_table;

static uint64_t load_block_id(block_t block)
{
    const struct record *record = get_block_record(block);
    return get_record_id(record, load_relaxed(&record->state));
}

static struct ref_site_entry *find_ref_site_entry(uint64_t id)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    struct ref_site_entry *entry;
    HASH_FIND(hh, ref_site_table, &id, sizeof id, entry);
    return entry;
}

static struct ref_site_entry *add_ref_site_entry(uint64_t id)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    struct ref_site_entry *entry = allocate_metadata(sizeof *entry);
    if (!entry)
        return NULL;
    entry->id = id;
    HASH_ADD(hh, ref_site_table, id, sizeof id, entry);
    if (IS_IN_HASH_TABLE(entry))
        return entry;
    free_metadata(entry, sizeof *entry);
    return NULL;
}

static void merge_ref_site(struct ref_sites *ref_sites, struct ref_site added)
{
    size_t index = 0;
    while (index < min_size(ref_sites->count, MAX_REF_SITES - 1) && ref_sites->sites[index].site != added.site)
        index++;
    ref_sites->count = max_size(ref_sites->count, index + 1);
    ref_sites->sites[index].site = index < MAX_REF_SITES - 1 ? added.site : &other_site;
    ref_sites->sites[index].retains += added.retains;
    ref_sites->sites[index].releases += added.releases;
}

void record_ref_site(block_t block, struct location call_site, unsigned retains, unsigned releases)
{
    if (!get_settings()->debug)
        return;
    const struct site *site = intern_site_or_other(call_site);
    const struct allocation_group *group = load_acquire(&get_block_record(block)->group);
    if (group->captures_stacks)
        site = capture_caller_stack(site);
    acquire_lock(LOCK_DEBUG);
    struct ref_site_entry *entry = find_ref_site_entry(load_block_id(block));
    if (!entry)
        entry = add_ref_site_entry(load_block_id(block));
    if (entry)
        merge_ref_site(&entry->ref_sites, (struct ref_site){site, retains, releases});
    release_lock(LOCK_DEBUG);
    atomic_fetch_or_explicit(&get_block_record(block)->size_and_flags, RECORD_HAS_REF_SITES, memory_order_relaxed);
}

void delete_ref_sites(block_t block)
{
    if (!(load_relaxed(&get_block_record(block)->size_and_flags) & RECORD_HAS_REF_SITES))
        return;
    acquire_lock(LOCK_DEBUG);
    struct ref_site_entry *entry = find_ref_site_entry(load_block_id(block));
    if (entry)
        HASH_DELETE(hh, ref_site_table, entry);
    release_lock(LOCK_DEBUG);
    free_metadata(entry, sizeof *entry);
}

void collect_ref_sites(uint64_t id, struct ref_sites *sum)
{
    acquire_lock(LOCK_DEBUG);
    const struct ref_site_entry *entry = find_ref_site_entry(id);
    for (size_t i = 0; entry && i < entry->ref_sites.count; i++)
        merge_ref_site(sum, entry->ref_sites.sites[i]);
    release_lock(LOCK_DEBUG);
}
