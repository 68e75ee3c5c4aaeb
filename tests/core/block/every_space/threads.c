#include "support.h"
#include "team.h"

#include <sched.h>

enum {
    THREADS = 4,
    ROUNDS = 400
};

static stow_space *shared_space;
static void *_Atomic mailboxes[16];
static pthread_barrier_t barrier;

static size_t generate_size(uint64_t *state)
{
    uint64_t random_value = generate_random(state);
    return random_value % 97 == 0 ? 600 * KIB : random_value % 5 * 150;
}

static void empty_mailboxes(void)
{
    for (size_t i = 0; i < COUNT(mailboxes); i++)
        assert_ok(stow_release(atomic_exchange(&mailboxes[i], NULL)));
}

/* Stores a block, filled with a pattern seeded by its size, in a mailbox, and takes ownership of the previous one. */
static void exchange_block(uint64_t *state)
{
    size_t size = generate_size(state);
    void *block = allocate_filled_block(shared_space, stow_labelf("parcel %zu", size), size, (unsigned)size);
    block = atomic_exchange(&mailboxes[generate_random(state) % COUNT(mailboxes)], block);
    if (!block)
        return;
    size = get_record(block).size;
    if (generate_random(state) % 4 == 0)
        block = stow_realloc(block, size + 100);
    if (generate_random(state) % 4 == 0)
        assert_ok(stow_relabel(block, "opened"));
    assert_filled(block, size, (unsigned)size);
    assert_ok(stow_release(block));
}

static void exchange_blocks(int thread)
{
    uint64_t state = (uint64_t)thread;
    for (int round = 0; round < ROUNDS; round++)
        exchange_block(&state);
}

SPACE_TEST(any_thread_can_release_or_reallocate_block)
{
    shared_space = space;
    run_threads(THREADS, exchange_blocks);
    empty_mailboxes();

    assert_live(space, 0, 0);
    ck_assert_uint_eq(get_label_usage(space, "parcel 150").live_count, 0);
    ck_assert_uint_eq(get_label_usage(space, "opened").live_bytes, 0);
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(get_usage(space).reserved_bytes, 0);
}

static void allocate_and_exit(int thread)
{
    mailboxes[thread] = allocate_filled_block(shared_space, "orphan", 100, (unsigned)thread);
}

SPACE_TEST(blocks_outlive_allocating_thread)
{
    shared_space = space;
    run_threads(THREADS, allocate_and_exit);

    assert_live(space, (size_t)THREADS * 100, THREADS);
    ck_assert_uint_eq(get_label_usage(space, "orphan").live_count, THREADS);
    for (unsigned thread = 0; thread < THREADS; thread++) {
        assert_filled(mailboxes[thread], 100, thread);
        ck_assert_str_eq(get_record(mailboxes[thread]).label, "orphan");
    }
    empty_mailboxes();
    assert_live(space, 0, 0);
}

static void *contested[ROUNDS];

static void release_in_lockstep(int thread)
{
    for (int round = 0; round < ROUNDS; round++) {
        if (round % 20 == 0)
            pthread_barrier_wait(&barrier);
        void *block = contested[round];
        if (round % 3 == thread)
            block = stow_realloc(block, 72);
        assert_filled(block, 64, 1);
        assert_ok(stow_release(block));
    }
}

SPACE_TEST(race_on_last_reference_frees_block_once)
{
    for (int round = 0; round < ROUNDS; round++)
        contested[round] = stow_retain(allocate_filled_block(space, "contested", 64, 1));
    pthread_barrier_init(&barrier, NULL, 2);

    run_threads(2, release_in_lockstep);
    assert_live(space, 0, 0);
}

/* The mailboxes are read with relaxed ordering, so that only Stowage synchronizes these threads. */
static void publish_and_release(int thread)
{
    uint64_t state = (uint64_t)thread;
    for (int round = 0; round < 5 * ROUNDS; round++) {
        size_t size = generate_size(&state) + 1;
        void *block = stow_alloc(shared_space, stow_labelf("%zu", size), size);
        atomic_store_explicit(&mailboxes[thread], block, memory_order_relaxed);
        if (round % 100 == 0)
            sched_yield();
        assert_ok(stow_release(block));
        if (round % 50 == 0)
            assert_ok(stow_space_trim(shared_space));
    }
}

static void retain_published_block(uint64_t *state)
{
    void *published = atomic_load_explicit(&mailboxes[generate_random(state) % 2], memory_order_relaxed);
    stow_record record;
    (void)stow_lookup(published, &record);
    (void)stow_memory_type_of(published);
    if (!stow_lookup_retain(published, &record))
        return;
    REQUIRE(strtoull(record.label, NULL, 10) == record.size);
    REQUIRE(get_record(record.data).id == record.id);
    assert_ok(stow_release(record.data));
}

SPACE_TEST(lookup_retain_is_safe_against_concurrent_release)
{
    shared_space = space;
    struct thread_group *retaining_threads = start_looping_threads(1, retain_published_block);
    run_threads(2, publish_and_release);
    join_threads(retaining_threads);
    assert_live(space, 0, 0);
}

static int verify_record(const stow_record *record, void *context)
{
    (void)context;
    REQUIRE(record->space == shared_space && record->refs >= 1 && record->size < MIB);
    REQUIRE(strncmp(record->label, "parcel ", 7) == 0 || strcmp(record->label, "opened") == 0);
    return 0;
}

static void run_global_operations(uint64_t *state)
{
    assert_ok(stow_foreach(NULL, verify_record, NULL));
    assert_ok(stow_check_all());
    capture_record_listing(shared_space, (int)(generate_random(state) % 2));
    capture_leak_report(0);
    REQUIRE(get_usage(shared_space).live_bytes < SIZE_MAX / 2);
    REQUIRE(get_label_usage(shared_space, "opened").live_count < SIZE_MAX / 2);
    assert_ok(stow_space_trim(shared_space));
}

SPACE_TEST(listing_check_and_trim_are_thread_safe)
{
    shared_space = space;
    struct thread_group *listing_threads = start_looping_threads(1, run_global_operations);
    run_threads(THREADS - 1, exchange_blocks);
    join_threads(listing_threads);
    empty_mailboxes();
    assert_live(space, 0, 0);
}

static atomic_int success_count;

static void allocate_until_limit(int thread)
{
    int block_count = 0;
    void *blocks[ROUNDS + 1];
    while (block_count <= ROUNDS && (blocks[block_count] = stow_alloc(shared_space, "share", 100)))
        block_count++;
    success_count += block_count;
    pthread_barrier_wait(&barrier);
    if (thread == 0)
        assert_live(shared_space, (size_t)ROUNDS * 100, ROUNDS);
    pthread_barrier_wait(&barrier);
    while (block_count > 0)
        stow_release(blocks[--block_count]);
}

SPACE_TEST(limit_is_exact_with_concurrent_threads)
{
    shared_space = space;
    capture_reports();
    stow_space_set_limit(space, (size_t)ROUNDS * 100);
    pthread_barrier_init(&barrier, NULL, THREADS);

    run_threads(THREADS, allocate_until_limit);
    ck_assert_int_eq(success_count, ROUNDS);
}
