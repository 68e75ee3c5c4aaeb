/*
 * A mock of LeakSanitizer's root list. The real list has a lock that GCC 12's runtime does not acquire across fork(),
 * and holds it too briefly for a test to fork during it.
 */
#include "support.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

enum change {
    REGISTER,
    UNREGISTER,
    NO_CHANGE
};

static const enum change changes[] = {REGISTER, UNREGISTER};

static atomic_int slow_change = NO_CHANGE;
static atomic_int list_is_locked;
static sem_t change_began;

static void simulate_root_update(int change)
{
    if (!atomic_compare_exchange_strong(&slow_change, &change, NO_CHANGE))
        return;
    atomic_store(&list_is_locked, 1);
    sem_post(&change_began);
    usleep(200000);
    atomic_store(&list_is_locked, 0);
}

#define EXPORTED __attribute__((visibility("default")))

EXPORTED void __lsan_register_root_region(const void *, size_t)
{
    simulate_root_update(REGISTER);
}

EXPORTED void __lsan_unregister_root_region(const void *, size_t)
{
    simulate_root_update(UNREGISTER);
}

static void *allocate_and_free_chunk(void *unused)
{
    assert_ok(stow_release(stow_alloc(stow_host(), "grid", 4 * MIB)));
    assert_ok(stow_space_trim(stow_host()));
    return unused;
}

TEST_EACH(fork_waits_for_leak_checker_root_update, changes)
{
    pthread_t thread;
    allocate_and_free_chunk(NULL);
    REQUIRE(sem_init(&change_began, 0, 0) == 0);
    atomic_store(&slow_change, changes[row]);
    REQUIRE(pthread_create(&thread, NULL, allocate_and_free_chunk, NULL) == 0);
    REQUIRE(sem_wait(&change_began) == 0);

    pid_t child = fork();
    if (child == 0)
        _exit(atomic_load(&list_is_locked));
    ck_assert_int_eq(wait_for_child(child), 0);
    pthread_join(thread, NULL);
}
