/*
 * Two threads share a tagged block. One gives it a record or a label, which briefly removes it from the index, while
 * the other uses it. tags.c defines the mock interceptor.
 */
#include "stepping.h"
#include "support.h"

#include <unistd.h>

#include "tag/tag.h"

#define SIZE 40

static char *block;

static void delete_block(void *ptr, void *)
{
    free(ptr);
}

static void allocate_block(void)
{
    program_allocator.deleter = delete_block;
    block = malloc(get_tagged_allocation_size(SIZE));
    static const struct site mock_site = {.text = "tags+0x2", .without_stack = &mock_site, .kind = SITE_PROGRAM};
    REQUIRE(track_tagged_block(block, SIZE, stow_host(), &mock_site));
}

static void release_block(void)
{
    REQUIRE(stow_release(block) == STOW_OK);
}

/* The first stow_retain promotes the block by giving it a record, as a queued copy does. */
static void retain_and_release(void)
{
    REQUIRE(stow_retain(block) == block && stow_release(block) == STOW_OK);
}

static void label_block(void)
{
    stow_label(block, "shared");
}

static void look_up_block(void)
{
    REQUIRE(stow_lookup(block + 8, NULL));
}

static void copy_block(void)
{
    char destination[SIZE];
    REQUIRE(stow_copy(destination, block, SIZE) == STOW_OK);
}

static bool select_every_instruction(unsigned)
{
    return true;
}

static const struct {
    void (*change)(void), (*use)(void);
} changes[] = {{retain_and_release, look_up_block}, {label_block, look_up_block}};

TEST_EACH(lookup_succeeds_at_every_instruction_of_tag_change, changes)
{
    allocate_block();
    begin_single_stepping(select_every_instruction, changes[row].use);
    changes[row].change();
    ck_assert_uint_gt(end_single_stepping(), 0);
    release_block();
}

static const struct {
    void (*call)(void);
    unsigned stride; /* The number of instructions between successive interruption points. */
} uses[] = {{look_up_block, 60}, {copy_block, 10}, {label_block, 150}};

TEST_EACH(call_tolerates_concurrent_promotion_at_any_instruction, uses)
{
    stow_record record;
    bool was_interrupted = true;
    for (unsigned instruction = 0; was_interrupted; instruction += uses[row].stride) {
        allocate_block();
        was_interrupted = interrupt_once(uses[row].call, instruction, retain_and_release);
        REQUIRE(stow_lookup(block, &record));
        REQUIRE(uses[row].call != label_block || strcmp(record.label, "shared") == 0);
        release_block();
    }
}

/* This happens when the program adopts the block, or Kokkos places a view in it. */
static void stop_counting_block(void)
{
    REQUIRE(stop_counting_tagged_block(block));
}

static void check_block_size(void)
{
    REQUIRE(get_tagged_block_size(block) == SIZE);
}

static void untrack_block(void)
{
    REQUIRE(untrack_tagged_block(block, "free()") == UNTRACK_MUST_FREE);
}

static void untrack_in_child(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(untrack_tagged_block(block, "free()") == UNTRACK_NOT_FOUND);
    REQUIRE(wait_for_child(child) == 0);
}

static void (*const uses_while_uncounted[])(void) = {check_block_size, untrack_in_child};

TEST_EACH(tag_stays_visible_while_block_stops_counting, uses_while_uncounted)
{
    bool was_interrupted = true;
    for (unsigned instruction = 0; was_interrupted; instruction += 20) {
        allocate_block();
        was_interrupted = interrupt_once(stop_counting_block, instruction, uses_while_uncounted[row]);
        untrack_block();
        free(block);
    }
}
