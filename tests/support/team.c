#include "team.h"
#include "test.h"

enum {
    MAX_THREADS = 256
};

struct thread_group {
    void (*work)(int thread);
    void (*step)(uint64_t *state);
    pthread_t threads[MAX_THREADS];
    pthread_barrier_t start;
    int count;
    atomic_int next_index;
    atomic_int is_stopping;
};

static void *run_group_thread(void *argument)
{
    struct thread_group *group = argument;
    int index = atomic_fetch_add_explicit(&group->next_index, 1, memory_order_relaxed);
    pthread_barrier_wait(&group->start);
    if (group->work) {
        group->work(index);
        return NULL;
    }
    uint64_t state = (uint64_t)index;
    do
        group->step(&state);
    while (!atomic_load_explicit(&group->is_stopping, memory_order_relaxed));
    return NULL;
}

static struct thread_group *start_threads(int count, void (*work)(int), void (*step)(uint64_t *))
{
    struct thread_group *group = calloc(1, sizeof *group);
    REQUIRE(group && count <= MAX_THREADS);
    group->work = work;
    group->step = step;
    group->count = count;
    pthread_barrier_init(&group->start, NULL, (unsigned)count + 1);
    for (int i = 0; i < count; i++)
        REQUIRE(pthread_create(&group->threads[i], NULL, run_group_thread, group) == 0);
    pthread_barrier_wait(&group->start);
    return group;
}

void run_threads(int count, void (*work)(int thread))
{
    join_threads(start_threads(count, work, NULL));
}

struct thread_group *start_looping_threads(int count, void (*step)(uint64_t *state))
{
    return start_threads(count, NULL, step);
}

void join_threads(struct thread_group *group)
{
    atomic_store_explicit(&group->is_stopping, 1, memory_order_relaxed);
    for (int i = 0; i < group->count; i++)
        pthread_join(group->threads[i], NULL);
    pthread_barrier_destroy(&group->start);
    free(group);
}
