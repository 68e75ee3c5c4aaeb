/* Waits for a block that another thread is using. The test interposes sched_yield to count the yields. */
#include "support.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#define MANY_YIELDS 1000000

static atomic_long yield_count;
static atomic_bool is_yield_slow;

__attribute__((visibility("default"))) int sched_yield(void)
{
    atomic_fetch_add(&yield_count, 1);
    if (atomic_load(&is_yield_slow))
        usleep(10000);
    return 0;
}

static sem_t copy_started, copy_resumed;
static atomic_bool should_stall_next_copy;

static void stall_copy(enum mock_op op, const void *ptr, size_t size, void *context)
{
    (void)ptr, (void)size, (void)context;
    if (op != MOCK_COPY || !atomic_exchange(&should_stall_next_copy, false))
        return;
    sem_post(&copy_started);
    sem_wait(&copy_resumed);
}

static void *allocate_on_slow_device(void)
{
    struct mock *mock = create_mock("slow", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    set_mock_hook(mock, stall_copy, NULL);
    REQUIRE(sem_init(&copy_started, 0, 0) == 0 && sem_init(&copy_resumed, 0, 0) == 0);
    return stow_alloc(get_mock_space(mock), "grid", 100);
}

static void *relabel_block(void *block)
{
    assert_ok(stow_relabel(block, "renamed"));
    return NULL;
}

static pthread_t start_stalled_relabel(void *block)
{
    pthread_t thread;
    atomic_store(&should_stall_next_copy, true);
    REQUIRE(pthread_create(&thread, NULL, relabel_block, block) == 0);
    REQUIRE(sem_wait(&copy_started) == 0);
    return thread;
}

TEST(forked_child_does_not_wait_for_parent_thread)
{
    void *block = allocate_on_slow_device();
    pthread_t thread = start_stalled_relabel(block);
    pid_t child = fork();
    if (child == 0) {
        atomic_store(&yield_count, 0);
        relabel_block(block);
        _exit(atomic_load(&yield_count) != 0);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    sem_post(&copy_resumed);
    pthread_join(thread, NULL);
    assert_ok(stow_release(block));
}

static atomic_bool is_relabelled;

static void *relabel_and_set_flag(void *block)
{
    relabel_block(block);
    atomic_store(&is_relabelled, true);
    return NULL;
}

TEST(forked_child_waits_for_its_threads_without_timeout)
{
    void *block = allocate_on_slow_device();
    pid_t child = fork();
    if (child == 0) {
        pthread_t first = start_stalled_relabel(block), second;
        REQUIRE(pthread_create(&second, NULL, relabel_and_set_flag, block) == 0);
        while (atomic_load(&yield_count) < MANY_YIELDS && !atomic_load(&is_relabelled))
            usleep(1000);
        bool finished_early = atomic_load(&is_relabelled);
        sem_post(&copy_resumed);
        pthread_join(first, NULL);
        pthread_join(second, NULL);
        _exit(finished_early);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    assert_ok(stow_release(block));
}

static void reallocate_once(enum mock_op op, const void *ptr, size_t size, void *context)
{
    (void)ptr, (void)size;
    void **block = context;
    if (op == MOCK_COPY && !atomic_exchange(&is_yield_slow, true))
        *block = stow_realloc(*block, 200);
}

TEST(space_can_reallocate_block_under_check_with_slow_yields)
{
    struct mock *mock = create_mock("slow", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    void *block = allocate_filled_block(get_mock_space(mock), "grid", 100, 1);
    set_mock_hook(mock, reallocate_once, (void *)&block);
    assert_ok(stow_check_all());
    assert_filled(block, 100, 1);
    assert_live(get_mock_space(mock), 200, 1);
    assert_ok(stow_release(block));
}
