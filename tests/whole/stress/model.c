#include "model.h"

#include <string.h>

stow_space *spaces[SPACE_COUNT];
struct worker workers[WORKER_COUNT];
struct exchange_slot exchange_slots[EXCHANGE_SLOT_COUNT];
atomic_long live_adoption_count;
const char *dump_path;
_Thread_local stow_status expected_report;

uint64_t pick_random_below(struct worker *worker, uint64_t bound)
{
    worker->random = worker->random * 6364136223846793005U + 1442695040888963407U;
    return (worker->random >> 24) % bound;
}

/* Uses both string literals and a mutable buffer, because they take different paths in the library. */
const char *format_label(unsigned label)
{
    static const char *const literals[] = {"cell u", "cell v", "cell halo", "cell \"mesh\"\n"};
    static _Thread_local char buffer[32];
    if (label < COUNT(literals))
        return literals[label];
    snprintf(buffer, sizeof buffer, "cell %u", label);
    return buffer;
}

void verify_bytes(const struct block *block)
{
    unsigned char actual[2][128], expected[128];
    size_t length = block->filled_size < sizeof expected ? block->filled_size : sizeof expected;
    memset(expected, block->byte, length);
    CHECK(stow_copy(actual[0], block->data, length) == STOW_OK);
    CHECK(stow_copy(actual[1], block->data + block->filled_size - length, length) == STOW_OK);
    CHECK(memcmp(actual[0], expected, length) == 0 && memcmp(actual[1], expected, length) == 0);
}

stow_record verify_record(const struct block *block)
{
    stow_record record;
    CHECK(stow_lookup(block->data + block->size / 2, &record));
    CHECK(record.data == block->data && record.size == block->size && record.id == block->id);
    CHECK(record.space == spaces[block->space] && record.flags == block->flags);
    CHECK(record.refs >= block->refs);
    CHECK(strcmp(record.label, format_label(block->label)) == 0);
    return record;
}

void release_all_references(struct block *block)
{
    for (; block->data && block->refs > 0; block->refs--)
        CHECK(stow_release(block->data) == STOW_OK);
    block->data = NULL;
}

struct totals {
    stow_usage by_space[SPACE_COUNT], by_label[LABEL_COUNT];
    size_t count, leaks;
    long adopted;
    uint64_t ids;
};

static void add_block_usage(stow_usage *usage, const struct block *block)
{
    usage->live_bytes += block->size;
    usage->live_count++;
}

static void verify_and_count_block(struct totals *totals, const struct block *block)
{
    if (!block->data)
        return;
    CHECK(verify_record(block).refs == block->refs);
    verify_bytes(block);
    add_block_usage(&totals->by_label[block->label], block);
    add_block_usage(&totals->by_space[block->space], block);
    for (unsigned space = HOST; block->space <= LIMITED && space < block->space; space++)
        add_block_usage(&totals->by_space[space], block);
    totals->count++;
    totals->leaks += !(block->flags & STOW_RECORD_KEPT);
    totals->adopted += !!(block->flags & STOW_RECORD_ADOPTED);
    totals->ids += block->id;
}

static int subtract_id(const stow_record *record, void *ids)
{
    *(uint64_t *)ids -= record->id;
    return 0;
}

static bool is_live_usage_equal(stow_usage a, stow_usage b)
{
    return a.live_bytes == b.live_bytes && a.live_count == b.live_count;
}

/* These are NULL unless the library was built with STOWAGE_ASSERTS. */
__attribute__((weak)) void stowage_private_pool_validate(void);
__attribute__((weak)) void stowage_private_validate_records(void);

void verify_model(void)
{
    static struct totals totals;
    memset(&totals, 0, sizeof totals);
    for (size_t worker = 0; worker < WORKER_COUNT; worker++)
        for (size_t slot = 0; slot < SLOT_COUNT; slot++)
            verify_and_count_block(&totals, &workers[worker].blocks[slot]);
    for (size_t exchange_slot = 0; exchange_slot < EXCHANGE_SLOT_COUNT; exchange_slot++)
        verify_and_count_block(&totals, &exchange_slots[exchange_slot].block);

    stow_usage usage;
    for (unsigned space = 0; space < SPACE_COUNT; space++) {
        CHECK(stow_space_usage(spaces[space], &usage) == STOW_OK);
        CHECK(is_live_usage_equal(usage, totals.by_space[space]) && usage.peak_bytes >= usage.live_bytes);
    }
    for (unsigned label = 0; label < LABEL_COUNT; label++) {
        CHECK(stow_label_usage(NULL, format_label(label), &usage) == STOW_OK);
        CHECK(is_live_usage_equal(usage, totals.by_label[label]));
    }
    CHECK(totals.by_space[LIMITED].live_bytes <= SPACE_LIMIT);
    CHECK(stow_print_records(NULL, NULL, 0) == totals.count);
    CHECK(stow_leaks_since(0, NULL) == totals.leaks);
    CHECK(stow_foreach(NULL, subtract_id, &totals.ids) == STOW_OK && totals.ids == 0);
    CHECK(live_adoption_count == totals.adopted);
    CHECK(stow_check_all() == STOW_OK);
    if (stowage_private_validate_records)
        stowage_private_validate_records();
    if (stowage_private_pool_validate)
        stowage_private_pool_validate();
}
