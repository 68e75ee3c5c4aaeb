/* Makes random calls, and compares each result with a model that is a plain array. */
#include "support.h"

enum {
    SLOT_COUNT = 48,
    CALL_COUNT = 3000,
    SPACE_COUNT = 3,
    CHILD_LIMIT = 700000
};

static const char *const labels[] = {"u", "v", "halo", "", "a rather longer label than the others"};

struct block {
    char *data;
    size_t size;
    size_t filled; /* The number of bytes that contain the pattern for `seed`. */
    size_t alignment;
    size_t space_index;
    const char *label;
    unsigned seed;
    unsigned refs; /* 0 in a free slot. */
    int kept;
};

/* The space under test, a child of it that has a limit, and an unrelated device. */
static stow_space *spaces[SPACE_COUNT];
static struct block blocks[SLOT_COUNT];
static size_t peaks[SPACE_COUNT];
static uint64_t state;

static size_t generate_random_below(size_t bound)
{
    return generate_random(&state) % bound;
}

static size_t generate_size(void)
{
    size_t kind = generate_random_below(100);
    if (kind < 8)
        return 0;
    if (kind < 60)
        return generate_random_below(300);
    if (kind < 92)
        return generate_random_below(9000);
    return (kind < 97 ? 64 * KIB : 512 * KIB) - 600 + generate_random_below(1200);
}

static stow_usage compute_expected_usage(size_t space_index, const char *label)
{
    stow_usage usage = {0};
    for (const struct block *block = blocks; block < blocks + SLOT_COUNT; block++) {
        int inside = block->space_index == space_index || (block->space_index == 1 && space_index == 0);
        if (block->refs && inside && (!label || label == block->label)) {
            usage.live_bytes += block->size;
            usage.live_count++;
        }
    }
    return usage;
}

static int is_within_limit(size_t space_index, size_t size, size_t released_size)
{
    return space_index != 1 || compute_expected_usage(1, NULL).live_bytes - released_size + size <= CHILD_LIMIT;
}

static void refill_block(struct block *block)
{
    block->seed = (unsigned)generate_random(&state);
    block->filled = block->size;
    fill_pattern(block->data, block->size, block->seed);
}

static void verify_block(const struct block *block)
{
    stow_record record = get_record(block->data + (block->size ? generate_random_below(block->size) : 0));
    REQUIRE(record.data == block->data && record.size == block->size);
    REQUIRE(record.refs == block->refs && record.space == spaces[block->space_index]);
    REQUIRE(strcmp(record.label, block->label) == 0);
    REQUIRE(record.flags == (block->kept ? STOW_RECORD_KEPT : 0));
    REQUIRE(stow_is_aligned(block->data, block->alignment));
    assert_filled(block->data, block->filled, block->seed);
}

static void allocate_block(struct block *block)
{
    struct block fresh = {.refs = 1};
    fresh.size = generate_size();
    fresh.space_index = generate_random_below(SPACE_COUNT);
    fresh.label = labels[generate_random_below(COUNT(labels))];
    fresh.alignment = generate_random_below(8) ? 1 : (size_t)1 << generate_random_below(15);
    stow_space *space = spaces[fresh.space_index];
    int zeroed = fresh.alignment == 1 && generate_random_below(3) == 0;

    if (fresh.alignment > 1)
        fresh.data = stow_aligned_alloc(space, fresh.label, fresh.alignment, fresh.size);
    else if (zeroed)
        fresh.data = stow_calloc(space, fresh.label, 1, fresh.size);
    else
        fresh.data = stow_alloc(space, fresh.label, fresh.size);

    REQUIRE((fresh.data != NULL) == is_within_limit(fresh.space_index, fresh.size, 0));
    if (!fresh.data)
        return;
    if (zeroed)
        assert_all_bytes(fresh.data, fresh.size, 0);
    *block = fresh;
    refill_block(block);
}

/* Other references keep the old block alive, so the new block then needs a separate slot. */
static void reallocate_block(struct block *block)
{
    struct block *slot = block->refs == 1 ? block : &blocks[generate_random_below(SLOT_COUNT)];
    if (block->refs > 1 && slot->refs)
        return;

    struct block fresh = *block;
    fresh.refs = 1;
    fresh.size = generate_random_below(2) ? generate_size() : block->size + generate_random_below(40);
    fresh.filled = block->filled < fresh.size ? block->filled : fresh.size;
    if (generate_random_below(3)) {
        fresh.data = stow_realloc(block->data, fresh.size);
    } else {
        fresh.space_index = generate_random_below(SPACE_COUNT);
        fresh.label = labels[generate_random_below(COUNT(labels))];
        fresh.data = stow_realloc_in(spaces[fresh.space_index], fresh.label, block->data, fresh.size);
    }

    size_t released_size = block->refs == 1 && block->space_index == 1 ? block->size : 0;
    REQUIRE((fresh.data != NULL) == is_within_limit(fresh.space_index, fresh.size, released_size));
    if (!fresh.data)
        return;
    block->refs--;
    *slot = fresh;
    verify_block(slot);
}

static void copy_from_random_block(struct block *block)
{
    const struct block *source = &blocks[generate_random_below(SLOT_COUNT)];
    if (!source->refs)
        return;
    block->filled = source->filled < block->size ? source->filled : block->size;
    block->seed = source->seed;
    assert_ok(stow_copy(block->data, source->data, block->filled));
}

static void apply_random_operation(struct block *block)
{
    size_t choice = generate_random_below(20);
    if (choice < 7) {
        assert_ok(stow_release(block->data));
        REQUIRE(stow_lookup(block->data, NULL) == (--block->refs > 0));
    } else if (choice < 12) {
        reallocate_block(block);
    } else if (choice < 14) {
        REQUIRE(stow_retain(block->data) == block->data);
        block->refs++;
    } else if (choice == 14) {
        block->label = labels[generate_random_below(COUNT(labels))];
        assert_ok(stow_relabel(block->data, block->label));
    } else if (choice == 15) {
        assert_ok(stow_keep(block->data));
        block->kept = 1;
    } else if (choice == 16) {
        copy_from_random_block(block);
    } else if (choice == 17) {
        refill_block(block);
    } else if (choice == 18) {
        assert_ok(stow_check(block->data));
    } else {
        assert_ok(stow_space_trim(spaces[block->space_index]));
    }
}

static void update_peaks(void)
{
    for (size_t space_index = 0; space_index < SPACE_COUNT; space_index++) {
        size_t live = compute_expected_usage(space_index, NULL).live_bytes;
        peaks[space_index] = live > peaks[space_index] ? live : peaks[space_index];
    }
}

static void compare_totals(void)
{
    for (size_t space_index = 0; space_index < SPACE_COUNT; space_index++) {
        stow_usage expected = compute_expected_usage(space_index, NULL);
        assert_live(spaces[space_index], expected.live_bytes, expected.live_count);
        ck_assert_uint_eq(get_usage(spaces[space_index]).peak_bytes, peaks[space_index]);
        REQUIRE(stow_print_records(NULL, spaces[space_index], 0) == expected.live_count);

        const char *label = labels[generate_random_below(COUNT(labels))];
        stow_usage found = get_label_usage(spaces[space_index], label);
        expected = compute_expected_usage(space_index, label);
        REQUIRE(found.live_bytes == expected.live_bytes && found.live_count == expected.live_count);
    }
    size_t leaks = 0;
    for (const struct block *block = blocks; block < blocks + SLOT_COUNT; block++)
        leaks += block->refs && !block->kept;
    REQUIRE(stow_leaks_since(0, NULL) == leaks);
}

/* STOW_TEST_SEED selects a different sequence. */
SPACE_TEST(random_call_sequence_matches_model)
{
    const char *seed = getenv("STOW_TEST_SEED");
    state = seed ? strtoull(seed, NULL, 0) : 1;
    spaces[0] = space;
    spaces[1] = stow_space_child(space, "limited");
    spaces[2] = get_mock_space(create_mock("far", (struct mock_options){.type = STOW_MEMORY_DEVICE}));
    stow_space_set_limit(spaces[1], CHILD_LIMIT);
    capture_reports();

    for (int call = 0; call < CALL_COUNT; call++) {
        struct block *block = &blocks[generate_random_below(SLOT_COUNT)];
        if (block->refs)
            apply_random_operation(block);
        else
            allocate_block(block);
        if (block->refs)
            verify_block(block);
        update_peaks();
        if (call % 50 == 0)
            compare_totals();
    }

    assert_ok(stow_check_all());
    for (struct block *block = blocks; block < blocks + SLOT_COUNT; block++) {
        for (; block->refs; block->refs--) {
            verify_block(block);
            assert_ok(stow_release(block->data));
        }
    }
    compare_totals();
}
