/* Compares scans of random pointer graphs with a model, while other threads keep moving the roots. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "fixture.h"

enum {
    BLOCK_COUNT = 600,
    EDGE_COUNT = 3,
    GLOBAL_COUNT = 6,
    MOVER_COUNT = 4,
    SCAN_COUNT = 6
};

static struct node {
    hidden_pointer block;
    size_t size;
    int edges[EDGE_COUNT]; /* Node indices, or -1 for no edge. */
    int is_on_device, is_reached;
} nodes[BLOCK_COUNT];

static void *volatile globals[GLOBAL_COUNT], *volatile in_transit[MOVER_COUNT];
static _Thread_local void *volatile per_thread;
static atomic_int started_mover_count, is_done;

static size_t mark_reachable(int index)
{
    if (index < 0 || nodes[index].is_reached)
        return 0;
    nodes[index].is_reached = 1;
    size_t count = 1;
    for (int i = 0; i < EDGE_COUNT; i++)
        count += mark_reachable(nodes[index].edges[i]);
    return count;
}

static ptrdiff_t pick_random_offset(uint64_t *seed, const struct node *node)
{
    const size_t choices[] = {0, (size_t)-8, node->size, generate_random(seed) % node->size};
    return (ptrdiff_t)choices[generate_random(seed) % COUNT(choices)];
}

static int is_valid_reference(const struct node *node, ptrdiff_t offset)
{
    return !node->is_on_device || offset != (ptrdiff_t)node->size;
}

static NOINLINE void build_random_graph(uint64_t *seed)
{
    stow_space *spaces[] = {stow_host(), get_test_space("test-child"), create_opaque_device(STOW_MEMORY_DEVICE)};
    for (struct node *node = nodes; node < nodes + BLOCK_COUNT; node++) {
        node->size = EDGE_COUNT * 8 + generate_random(seed) % (generate_random(seed) % 50 ? 500 : 300000);
        stow_space *space = spaces[generate_random(seed) % COUNT(spaces)];
        node->block = allocate_hidden_block(space, "node", node->size);
        node->is_on_device = stow_space_type(space) == STOW_MEMORY_DEVICE;
    }
    uint64_t percent = 30 + generate_random(seed) % 40;
    for (struct node *node = nodes; node < nodes + BLOCK_COUNT; node++) {
        size_t words = node->size / 8 / EDGE_COUNT;
        for (size_t i = 0; i < EDGE_COUNT; i++) {
            int to = generate_random(seed) % 100 < percent ? (int)(generate_random(seed) % BLOCK_COUNT) : -1;
            node->edges[i] = -1;
            if (to < 0)
                continue;
            ptrdiff_t offset = pick_random_offset(seed, &nodes[to]);
            link_blocks(node->block, i * words + generate_random(seed) % words, nodes[to].block, offset);
            node->edges[i] = is_valid_reference(&nodes[to], offset) ? to : -1;
        }
    }
}

/* Keeps resizing the only block that references one node, and moves that block's address between kinds of root. */
static void *move_root_until_done(void *argument)
{
    size_t mover = (size_t)argument;
    void *volatile local, *volatile *heap = malloc(sizeof *heap);
    void *volatile *slots[] = {&local, &per_thread, heap, &in_transit[mover]};
    void *holder = stow_calloc(stow_host(), "holder", 1, 8);
    store_pointer(holder, nodes[GLOBAL_COUNT + mover].block, 0);
    started_mover_count++;
    for (size_t iteration = 0; !is_done; iteration++) {
        *slots[iteration % COUNT(slots)] = stow_realloc(holder, 8 << iteration % 13);
        if (iteration % 64 == 0)
            sched_yield();
        holder = *slots[iteration % COUNT(slots)];
        *slots[iteration % COUNT(slots)] = NULL;
    }
    free((void *)heap);
    return NULL;
}

static const uint64_t seeds[] = {1, 2, 3, 4, 5, 6, 7, 8};

TEST_EACH(scan_matches_reachability_model, seeds)
{
    uint64_t seed = seeds[row];
    pthread_t movers[MOVER_COUNT];
    size_t reached = 0;
    build_random_graph(&seed);
    for (int i = 0; i < GLOBAL_COUNT + MOVER_COUNT; i++)
        reached += mark_reachable(i);
    for (int i = 0; i < BLOCK_COUNT; i++)
        stow_relabel(decode_pointer(nodes[i].block), nodes[i].is_reached ? "reached" : "lost");
    for (int i = 0; i < GLOBAL_COUNT; i++) {
        ptrdiff_t offset = pick_random_offset(&seed, &nodes[i]);
        store_pointer(&globals[i], nodes[i].block, is_valid_reference(&nodes[i], offset) ? offset : 0);
    }
    for (size_t i = 0; i < MOVER_COUNT; i++)
        REQUIRE(pthread_create(&movers[i], NULL, move_root_until_done, (void *)i) == 0);
    while (started_mover_count < MOVER_COUNT)
        sched_yield();

    for (int i = 0; i < SCAN_COUNT; i++)
        ck_assert_uint_eq(count_orphans(), BLOCK_COUNT - reached);
    assert_contains(capture_orphan_report(), "\"lost\"");
    assert_not_contains(capture_orphan_report(), "\"reached\"");
    is_done = 1;
    for (size_t i = 0; i < MOVER_COUNT; i++)
        pthread_join(movers[i], NULL);
    release_all_blocks();
}
