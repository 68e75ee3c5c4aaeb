/* Calls that are interrupted between two instructions while another thread uses other blocks. */
#include "stepping.h"
#include "support.h"

#include <stdatomic.h>
#include <unistd.h>

/* The neighbour is moved once every `period` instructions. Each round starts one instruction later. */
static const unsigned periods[] = {7, 11};

/* One size that shares a slab, and one that has a dedicated span. */
static const size_t sizes[] = {9000, 90000};

static char *block, *neighbour;
static size_t block_size;
static atomic_bool is_moved;
static atomic_uint period, phase;

static void allocate_adjacent_blocks(void)
{
    neighbour = stow_alloc(stow_host(), "neighbour", 100 * KIB);
    block = stow_alloc(stow_host(), "mine", block_size);
    REQUIRE(block > neighbour && block < neighbour + 104 * KIB);
}

static bool should_move(unsigned instruction)
{
    bool is_move_due = (instruction + atomic_load(&phase)) % atomic_load(&period) == 0;
    return atomic_exchange(&is_moved, is_move_due) != is_move_due;
}

/* The larger neighbour does not fit before `block`, but would overlap `block` from its old address. */
static void move_neighbour(void)
{
    REQUIRE(stow_release(neighbour) == STOW_OK);
    size_t size = atomic_load(&is_moved) ? 400 * KIB : 100 * KIB;
    REQUIRE((neighbour = stow_alloc(stow_host(), "neighbour", size)) != NULL);
}

static void repeat_with_moving_neighbour(size_t size, void (*use_block)(void))
{
    block_size = size;
    run_on_other_thread(allocate_adjacent_blocks);
    for (size_t i = 0; i < COUNT(periods); i++) {
        atomic_store(&period, periods[i]);
        for (unsigned round = 0; round < periods[i]; round++) {
            atomic_store(&phase, round);
            use_block();
        }
    }
    assert_ok(stow_release(neighbour));
    assert_ok(stow_release(block));
}

static void look_up_and_retain(void)
{
    stow_record record;
    begin_single_stepping(should_move, move_neighbour);
    bool is_found = stow_lookup(block + 8, &record);
    bool is_shared = stow_retain(block) == block && stow_release(block) == STOW_OK;
    REQUIRE(end_single_stepping() > 0);
    REQUIRE(is_found && record.data == block && is_shared);
}

TEST_EACH(interrupted_lookup_finds_live_block, sizes)
{
    repeat_with_moving_neighbour(sizes[row], look_up_and_retain);
}

/* Unlike stow_alloc, this takes the slow path, which looks up the cached block's span. */
static void allocate_from_cache(void)
{
    REQUIRE(stow_release(block) == STOW_OK);
    begin_single_stepping(should_move, move_neighbour);
    char *again = stow_realloc_in(stow_host(), "mine", NULL, block_size);
    REQUIRE(end_single_stepping() > 0);
    REQUIRE(again == block && stow_check(block) == STOW_OK);
}

TEST(interrupted_allocation_preserves_cached_record)
{
    repeat_with_moving_neighbour(sizes[0], allocate_from_cache);
}

static void allocate_neighbour(void)
{
    REQUIRE((neighbour = stow_alloc(stow_host(), "neighbour", MIB)) != NULL);
}

/* Flushes every thread's counters, as a new thread does when too little slack remains. */
static void remove_limit(void)
{
    stow_space_set_limit(stow_host(), SIZE_MAX);
}

TEST(live_bytes_stay_exact_during_remote_counter_flush)
{
    stow_usage usage;
    bool was_interrupted = true;
    for (unsigned instruction = 0; was_interrupted; instruction += 2) {
        was_interrupted = interrupt_once(remove_limit, instruction, allocate_neighbour);
        stow_space_usage(stow_host(), &usage);
        REQUIRE(usage.live_bytes == MIB && stow_release(neighbour) == STOW_OK);
    }
}

/* Less than a thread's slack, so it is flushed only with the next large block. */
#define UNFLUSHED_SIZE (40 * KIB)

static char *large;

static void allocate_large(void)
{
    large = stow_alloc(stow_host(), "large", MIB);
}

static void set_and_exceed_limit(void)
{
    stow_space_set_limit(stow_host(), 2 * UNFLUSHED_SIZE - 1);
    REQUIRE(stow_alloc(stow_host(), "too much", UNFLUSHED_SIZE) == NULL);
}

TEST(new_limit_counts_bytes_being_flushed)
{
    bool was_interrupted = true;
    capture_reports();
    for (unsigned instruction = 0; was_interrupted; instruction += 12) {
        remove_limit();
        REQUIRE((block = stow_alloc(stow_host(), "mine", UNFLUSHED_SIZE)) != NULL);
        was_interrupted = interrupt_once(allocate_large, instruction, set_and_exceed_limit);
        REQUIRE(stow_release(block) == STOW_OK && stow_release(large) == STOW_OK);
    }
}

static void set_limit_in_child(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(stow_space_set_limit(stow_host(), MIB) != STOW_OK);
    REQUIRE(wait_for_child(child) == 0);
}

TEST(new_limit_in_child_does_not_wait_for_interrupted_flush)
{
    bool was_interrupted = true;
    for (unsigned instruction = 0; was_interrupted; instruction += 24) {
        was_interrupted = interrupt_once(allocate_large, instruction, set_limit_in_child);
        REQUIRE(large && stow_release(large) == STOW_OK);
    }
}

#define TEMPORARIES 100

static void allocate_temporaries(void)
{
    for (int i = 0; i < TEMPORARIES; i++)
        REQUIRE(stow_release(stow_alloc(stow_host(), "temporary", KIB)) == STOW_OK);
}

/* The recorder reads allocation groups in the same way. While both threads run, each read misses some updates. */
static void read_label_usage(void)
{
    stow_usage usage;
    stow_label_usage(NULL, "temporary", &usage);
    REQUIRE(usage.live_count < TEMPORARIES / 2 && usage.live_bytes < TEMPORARIES / 2 * KIB);
}

TEST(usage_read_excludes_concurrent_temporary_blocks)
{
    run_on_other_thread(allocate_temporaries);
    read_label_usage();
    for (unsigned instruction = 0; interrupt_once(read_label_usage, instruction, allocate_temporaries);)
        instruction += 2;
}
