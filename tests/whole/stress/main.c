/*
 * Usage: test-stress OPERATIONS SEED
 *
 * Eight concurrent threads make random calls. SEED determines each thread's random sequence, but not the interleaving.
 * Between rounds the threads stop, and every count that Stowage reports is compared with the model.
 */
#include <inttypes.h>

#include "model.h"

enum {
    OPERATIONS_PER_ROUND = 25000, /* Per worker. */
    MAX_OPERATIONS_PER_THREAD = 8000
};

static unsigned total_weight;

static void on_report(stow_status status, const char *message, void *context)
{
    if (status != expected_report)
        dprintf(STDERR_FILENO, "%s\n", message);
    CHECK(status == expected_report);
}

static size_t pick_operation(struct worker *worker)
{
    size_t index = 0;
    for (uint64_t remaining_weight = pick_random_below(worker, total_weight);
         remaining_weight >= operations[index].weight; index++)
        remaining_weight -= operations[index].weight;
    return index;
}

static void run_operation(struct worker *worker, size_t index)
{
    struct block *block = &worker->blocks[pick_random_below(worker, SLOT_COUNT)];
    for (; !block->data; worker->completed[0]++)
        operations[0].run(worker, block);
    operations[index].run(worker, block);
    worker->completed[index]++;
}

/* One thread of a worker. It deliberately exits with open regions and full caches. */
static void *run_worker_thread(void *context)
{
    struct worker *worker = context;
    stow_space *space = spaces[pick_random_below(worker, SPACE_COUNT)];
    worker->queue = pick_random_below(worker, 4) ? stow_queue_create(space) : stow_queue_wrap(space, worker);
    worker->region_depth = 0;
    CHECK(worker->queue);
    /* Run every operation once, so that even a short run covers the rare ones. */
    if (worker->threads++ == 1)
        for (size_t index = 0; operations[index].name; index++)
            run_operation(worker, index);
    for (uint64_t count = 1 + pick_random_below(worker, MAX_OPERATIONS_PER_THREAD);
         count > 0 && worker->remaining_operations > 0; count--) {
        run_operation(worker, pick_operation(worker));
        worker->remaining_operations--;
    }
    CHECK(stow_queue_destroy(worker->queue) == STOW_OK);
    return NULL;
}

static void *run_worker(void *context)
{
    const struct worker *worker = context;
    while (worker->remaining_operations > 0 || worker->threads < 2) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, run_worker_thread, context) == 0);
        pthread_join(thread, NULL);
    }
    return NULL;
}

static void run_round(uint64_t operations_per_worker)
{
    pthread_t threads[WORKER_COUNT];
    for (size_t i = 0; i < WORKER_COUNT; i++) {
        workers[i].remaining_operations = operations_per_worker;
        CHECK(pthread_create(&threads[i], NULL, run_worker, &workers[i]) == 0);
    }
    for (size_t i = 0; i < WORKER_COUNT; i++)
        pthread_join(threads[i], NULL);
    verify_model();
}

static void initialize_model(uint64_t seed)
{
    spaces[HOST] = stow_host();
    spaces[CHILD] = stow_space_child(spaces[HOST], "child");
    spaces[LIMITED] = stow_space_child(spaces[CHILD], "limited");
    spaces[USER_HOST] = create_full_space("user", STOW_MEMORY_HOST, FULL_SPACE_RESIZABLE);
    spaces[DEVICE] = create_full_space("plain", STOW_MEMORY_DEVICE, 0);
    spaces[ASYNC_DEVICE] = create_full_space("waiting", STOW_MEMORY_DEVICE, FULL_SPACE_ASYNC);
    spaces[PINNED] = create_full_space("locked", STOW_MEMORY_PINNED, FULL_SPACE_ASYNC);
    spaces[MANAGED] = create_full_space("unified", STOW_MEMORY_MANAGED, FULL_SPACE_ASYNC);
    CHECK(stow_space_set_limit(spaces[LIMITED], SPACE_LIMIT) == STOW_OK);
    stow_set_error_handler(on_report, NULL);
    for (size_t i = 0; i < WORKER_COUNT; i++)
        workers[i].random = (seed * WORKER_COUNT + i) * 0x9e3779b97f4a7c15;
    for (size_t i = 0; i < EXCHANGE_SLOT_COUNT; i++)
        pthread_mutex_init(&exchange_slots[i].lock, NULL);
    for (size_t i = 0; operations[i].name; i++)
        total_weight += operations[i].weight;
}

static void release_and_verify_all(void)
{
    for (size_t worker = 0; worker < WORKER_COUNT; worker++)
        for (size_t slot = 0; slot < SLOT_COUNT; slot++)
            release_all_references(&workers[worker].blocks[slot]);
    for (size_t exchange_slot = 0; exchange_slot < EXCHANGE_SLOT_COUNT; exchange_slot++)
        release_all_references(&exchange_slots[exchange_slot].block);
    verify_model();
    for (size_t i = 0; i < SPACE_COUNT; i++) {
        stow_usage usage;
        CHECK(stow_space_trim(spaces[i]) == STOW_OK);
        CHECK(stow_space_usage(spaces[i], &usage) == STOW_OK && usage.reserved_bytes == 0);
    }
    CHECK(full_space_resource_count == 0);
}

static void print_counts(void)
{
    uint64_t threads = 0;
    for (size_t index = 0; operations[index].name; index++) {
        uint64_t count = 0;
        for (size_t worker = 0; worker < WORKER_COUNT; worker++)
            count += workers[worker].completed[index];
        printf("%12" PRIu64 " %s\n", count, operations[index].name);
    }
    for (size_t worker = 0; worker < WORKER_COUNT; worker++)
        threads += workers[worker].threads;
    printf("%12" PRIu64 " threads\n", threads);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s OPERATIONS SEED\n", argv[0]);
        return 2;
    }
    char path[64];
    snprintf(path, sizeof path, "stress-dump.%d.jsonl", getpid());
    dump_path = path;
    initialize_model(strtoull(argv[2], NULL, 10));
    uint64_t operations_per_worker = strtoull(argv[1], NULL, 10) / WORKER_COUNT;
    for (uint64_t completed = 0; completed < operations_per_worker;) {
        uint64_t round = operations_per_worker - completed < OPERATIONS_PER_ROUND ? operations_per_worker - completed
                                                                                  : OPERATIONS_PER_ROUND;
        run_round(round);
        completed += round;
        printf("%" PRIu64 " operations agree with the model\n", completed * WORKER_COUNT);
        fflush(stdout);
    }
    release_and_verify_all();
    print_counts();
    return unlink(path) == 0 ? 0 : 1;
}
