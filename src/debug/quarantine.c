/* The quarantine, and the poison pattern with which it detects writes after free. */
#include "debug/debug.h"

#include <stdlib.h>

/*
 * A NaN both as a double and as two floats, and an invalid pointer. The double and the low float are signaling NaNs, so
 * even `x += 1` changes their bits; it would leave a quiet NaN unchanged.
 */
#define POISON_WORD 0x7ff5dead7fa5dead
static const uint64_t poison_pattern[] = {POISON_WORD, POISON_WORD, POISON_WORD, POISON_WORD};

#define POISON_SEED_SIZE (4 * KIB)
#define MAX_STAGING_SIZE (4 * MIB)

static void write_host_poison(char *bytes, size_t size)
{
    size_t offset = 0;
    for (; size - offset >= sizeof poison_pattern; offset += sizeof poison_pattern)
        memcpy(bytes + offset, poison_pattern, sizeof poison_pattern);
    if (offset < size)
        memcpy(bytes + offset, poison_pattern, size - offset);
}

static size_t find_host_poison_mismatch(const char *bytes, size_t size)
{
    size_t offset = 0;
    while (size - offset >= sizeof poison_pattern && memcmp(bytes + offset, poison_pattern, sizeof poison_pattern) == 0)
        offset += sizeof poison_pattern;
    while (offset < size && bytes[offset] == ((const char *)poison_pattern)[offset % sizeof poison_pattern])
        offset++;
    return offset;
}

NOINLINE static bool write_device_poison(const struct backend *backend, char *data, size_t size)
{
    char seed[POISON_SEED_SIZE];
    struct failure ignored;
    size_t offset = min_size(size, sizeof seed);
    write_host_poison(seed, offset);
    bool succeeded = size == 0 || backend_copy(backend, data, seed, offset, STOW_TO_SPACE, &ignored);
    for (; succeeded && offset < size; offset *= 2)
        succeeded =
            backend_copy(backend, data + offset, data, min_size(offset, size - offset), STOW_WITHIN_SPACE, &ignored);
    return succeeded;
}

NOINLINE static size_t find_device_poison_mismatch(const struct backend *backend, const char *data, size_t size)
{
    size_t capacity = min_size(size, MAX_STAGING_SIZE), mismatch_offset = size;
    char *buffer = allocate_metadata(capacity);
    struct failure ignored;
    for (size_t offset = 0; buffer && mismatch_offset == size && offset < size; offset += capacity) {
        size_t length = min_size(capacity, size - offset);
        if (!backend_copy(backend, buffer, data + offset, length, STOW_FROM_SPACE, &ignored))
            break;
        size_t intact_length = find_host_poison_mismatch(buffer, length);
        mismatch_offset = intact_length < length ? offset + intact_length : size;
    }
    free_metadata(buffer, capacity);
    return mismatch_offset;
}

bool write_poison(block_t block, size_t size)
{
    const struct pool *pool = get_block_pool(block);
    if (pool->is_keyed)
        return write_device_poison(&pool->backend, get_block_data(block), size);
    write_host_poison(get_block_data(block), size);
    return true;
}

/* Returns the offset of the first byte that differs from the poison pattern, or `size` if none does or a copy fails. */
static size_t find_poison_mismatch(block_t block, size_t size)
{
    const struct pool *pool = get_block_pool(block);
    if (pool->backend.runtime && !backend_is_available(&pool->backend, NULL))
        return size;
    return pool->is_keyed ? find_device_poison_mismatch(&pool->backend, get_block_data(block), size)
                          : find_host_poison_mismatch(get_block_data(block), size);
}

/* Every block counts as at least this many bytes against STOWAGE_QUARANTINE, which bounds the ring's capacity. */
#define MIN_QUARANTINE_WEIGHT (16 * KIB)
#define MAX_QUARANTINED_BLOCKS ((size_t)1 << 22)

/* Reserves most guard pages for live blocks. */
#define MAX_QUARANTINED_GUARD_PAGES (MAX_GUARD_PAGES / 4)

/* One ring buffer per pool. Protected by LOCK_DEBUG, and never freed. */
static struct quarantine {
    struct quarantine *next;
    struct pool *pool;
    size_t weight, max_weight;
    size_t oldest, count, capacity; /* `capacity` is a power of two. */
    struct quarantined_block ring[];
} *quarantines;

ALWAYS_INLINE size_t get_quarantine_weight(block_t block, size_t max_weight)
{
    size_t min_weight = get_guard_page(block) ? max_weight / MAX_QUARANTINED_GUARD_PAGES : 0;
    return max_size(get_block_footprint(block), max_size(min_weight, MIN_QUARANTINE_WEIGHT));
}

bool can_quarantine_block(block_t block)
{
    size_t max_weight = get_block_pool(block)->settings->quarantine;
    return get_quarantine_weight(block, max_weight) <= max_weight;
}

static void retain_entry_strings(const struct quarantined_block *entry)
{
    acquire_lock(LOCK_GROUPS);
    get_shared_string_entry(entry->label)->ref_count++;
    get_shared_string_entry(entry->region)->ref_count++;
    release_lock(LOCK_GROUPS);
}

void release_quarantine_entry(const struct quarantined_block *entry)
{
    acquire_lock(LOCK_GROUPS);
    release_shared_string(entry->label);
    release_shared_string(entry->region);
    release_lock(LOCK_GROUPS);
}

/* Retains the strings instead of the group, because keeping the group open would change the ids of later blocks. */
struct quarantined_block make_quarantine_entry(block_t block, struct location site, bool is_poisoned)
{
    const struct allocation_group *group = load_relaxed(&get_block_record(block)->group);
    struct quarantined_block entry = {.block = block,
                                      .space = load_relaxed(&group->space),
                                      .label = load_relaxed(&group->label),
                                      .site = load_relaxed(&group->site),
                                      .region = load_relaxed(&group->region),
                                      .release = {intern_site_or_other(site), load_relaxed(&current_step)},
                                      .fork_depth = get_fork_depth(),
                                      .is_poisoned = is_poisoned};
    retain_entry_strings(&entry);
    return entry;
}

static void describe_entry(const struct quarantined_block *entry, stow_record *out)
{
    const struct record *record = get_block_record(entry->block);
    read_record(entry->block, load_relaxed(&record->state), load_relaxed(&record->group), out);
    out->space = entry->space;
    out->label = entry->label;
    set_record_site(out, entry->site);
    out->region = entry->region;
}

COLD static stow_status raise_write_after_free(const struct quarantined_block *entry, size_t offset, const char *action,
                                               struct location site)
{
    stow_record block;
    describe_entry(entry, &block);
    return raise_event(&(struct event){.kind = FAULT_WRITE_AFTER_FREE,
                                       .action = action,
                                       .site = site,
                                       .ptr = block.data,
                                       .block = &block,
                                       .offset = (ptrdiff_t)offset,
                                       .release = &entry->release});
}

/* `entry` must not be in the ring. Blocks freed before a fork are skipped, because the parent reports them. */
static stow_status verify_poison(const struct quarantined_block *entry, const char *action, struct location site)
{
    if (!entry->is_poisoned || entry->fork_depth != get_fork_depth())
        return STOW_OK;
    size_t size = get_record_size(get_block_record(entry->block));
    bool has_checker = get_block_pool(entry->block)->has_checker;
    if (has_checker)
        mark_memory_defined(get_block_data(entry->block), size);
    size_t mismatch_offset = find_poison_mismatch(entry->block, size);
    if (has_checker)
        mark_memory_inaccessible(get_block_data(entry->block), size);
    return likely(mismatch_offset == size) ? STOW_OK : raise_write_after_free(entry, mismatch_offset, action, site);
}

/* Passes key 0, so that the next block at this address gets a new header and guard. */
void bypass_quarantine(struct thread_cache *cache, block_t block)
{
    if (get_guard_page(block))
        deallocate_guarded_block(block);
    else
        return_to_pool(get_slow_path_cache(cache), block, 0);
}

/* Verifies a block that was removed from the ring, and returns it to the pool unless it was modified. */
static stow_status evict_entry(const struct quarantined_block *entry, struct thread_cache *cache, const char *action,
                               struct location site)
{
    stow_status status = verify_poison(entry, action, site);
    release_quarantine_entry(entry);
    if (status == STOW_OK)
        bypass_quarantine(cache, entry->block);
    return status;
}

static struct quarantine *find_quarantine(const struct pool *pool)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    struct quarantine *quarantine;
    LL_SEARCH_SCALAR(quarantines, quarantine, pool, pool);
    return quarantine;
}

static struct quarantined_block *get_ring_entry(struct quarantine *quarantine, size_t index)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    return &quarantine->ring[(quarantine->oldest + index) & (quarantine->capacity - 1)];
}

static bool pop_oldest_entry(struct quarantine *quarantine, struct quarantined_block *entry)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    if (quarantine->count == 0)
        return false;
    *entry = *get_ring_entry(quarantine, 0);
    quarantine->oldest++;
    quarantine->count--;
    quarantine->weight -= get_quarantine_weight(entry->block, quarantine->max_weight);
    return true;
}

static bool try_push_entry(struct quarantine *quarantine, const struct quarantined_block *entry, size_t weight)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    if (quarantine->count == quarantine->capacity || weight > quarantine->max_weight - quarantine->weight)
        return false;
    *get_ring_entry(quarantine, quarantine->count++) = *entry;
    quarantine->weight += weight;
    return true;
}

static struct quarantine *create_quarantine(struct pool *pool)
{
    ASSERT_LOCKED(LOCK_DEBUG);
    size_t max_weight = get_settings()->quarantine, capacity = 1;
    while (capacity < min_size(max_weight / MIN_QUARANTINE_WEIGHT, MAX_QUARANTINED_BLOCKS))
        capacity *= 2;
    struct quarantine *quarantine = allocate_metadata(sizeof *quarantine + capacity * sizeof(struct quarantined_block));
    if (!quarantine)
        return NULL;
    quarantine->pool = pool;
    quarantine->max_weight = max_weight;
    quarantine->capacity = capacity;
    LL_PREPEND(quarantines, quarantine);
    return quarantine;
}

/* Pops one entry per call, up to the number present at the first call. Initialize `*remaining` to SIZE_MAX. */
static bool take_next_entry(const struct pool *pool, size_t *remaining, struct quarantined_block *entry)
{
    acquire_lock(LOCK_DEBUG);
    struct quarantine *quarantine = find_quarantine(pool);
    *remaining = quarantine ? min_size(*remaining, quarantine->count) : 0;
    bool taken = *remaining > 0 && pop_oldest_entry(quarantine, entry);
    *remaining -= taken;
    release_lock(LOCK_DEBUG);
    return taken;
}

static void drain_quarantine(struct pool *pool)
{
    struct quarantined_block entry;
    for (size_t remaining = SIZE_MAX; take_next_entry(pool, &remaining, &entry);)
        evict_entry(&entry, NULL, "a pool trim", (struct location){});
}

/* Skips user-defined spaces, whose operations may depend on state that was destroyed when main() returned. */
static void check_runtime_quarantines(void)
{
    for (stow_space *space = NULL; (space = get_next_space(space));)
        if (!space->parent && space->pool->backend.runtime)
            check_quarantines(space->pool, "exit", (struct location){});
}

/* Registers the exit handler after the pool's runtime was loaded, so the handler runs before the runtime shuts down. */
COLD static bool init_pool_quarantine(struct pool *pool)
{
    acquire_lock(LOCK_DEBUG);
    bool existed = find_quarantine(pool) != NULL, exists = existed || create_quarantine(pool);
    release_lock(LOCK_DEBUG);
    if (exists)
        store_release(&pool->drain, drain_quarantine);
    if (exists && !existed && pool->backend.runtime)
        (void)atexit(check_runtime_quarantines);
    return exists;
}

static stow_status insert_entry(const struct quarantined_block *entry, const char *action, struct location site)
{
    struct pool *pool = get_block_pool(entry->block);
    if (unlikely(!load_acquire(&pool->drain)) && !init_pool_quarantine(pool))
        return evict_entry(entry, NULL, action, site);
    struct thread_cache *cache = get_thread_cache(current_heap, entry->space);
    stow_status first_status = STOW_OK;
    for (bool is_inserted = false; !is_inserted;) {
        struct quarantined_block oldest;
        acquire_lock(LOCK_DEBUG);
        struct quarantine *quarantine = find_quarantine(pool);
        size_t weight = get_quarantine_weight(entry->block, quarantine->max_weight);
        bool evicted = !try_push_entry(quarantine, entry, weight) && pop_oldest_entry(quarantine, &oldest);
        is_inserted = !evicted || try_push_entry(quarantine, entry, weight);
        release_lock(LOCK_DEBUG);
        stow_status status = evicted ? evict_entry(&oldest, cache, action, site) : STOW_OK;
        first_status = first_status != STOW_OK ? first_status : status;
    }
    return first_status;
}

stow_status add_to_quarantine(const struct quarantined_block *entry, struct location site)
{
    return insert_entry(entry, "a later release", site);
}

/* Pops and reinserts each block, because a backend must not be called while LOCK_DEBUG is held. */
static stow_status check_pool_quarantine(const struct pool *pool, const char *action, struct location site)
{
    stow_status first_status = STOW_OK;
    struct quarantined_block entry;
    for (size_t remaining = SIZE_MAX; take_next_entry(pool, &remaining, &entry);) {
        stow_status status = verify_poison(&entry, action, site);
        if (status == STOW_OK)
            status = insert_entry(&entry, action, site);
        else
            release_quarantine_entry(&entry);
        first_status = first_status != STOW_OK ? first_status : status;
    }
    return first_status;
}

stow_status check_quarantines(const struct pool *pool, const char *action, struct location site)
{
    stow_status first_status = STOW_OK;
    if (!get_settings()->debug)
        return STOW_OK;
    acquire_lock(LOCK_DEBUG);
    const struct quarantine *quarantine = quarantines;
    release_lock(LOCK_DEBUG);
    for (; quarantine; quarantine = quarantine->next) {
        bool is_selected = !pool || quarantine->pool == pool;
        stow_status status = is_selected ? check_pool_quarantine(quarantine->pool, action, site) : STOW_OK;
        first_status = first_status != STOW_OK ? first_status : status;
    }
    return first_status;
}

bool find_quarantined_block(block_t block, struct quarantined_block *entry, stow_record *description)
{
    bool found = false;
    acquire_lock(LOCK_DEBUG);
    struct quarantine *quarantine = find_quarantine(get_block_pool(block));
    for (size_t index = 0; quarantine && !found && index < quarantine->count; index++) {
        *entry = *get_ring_entry(quarantine, index);
        found = entry->block == block;
    }
    if (found) {
        retain_entry_strings(entry);
        describe_entry(entry, description);
    }
    release_lock(LOCK_DEBUG);
    return found;
}
