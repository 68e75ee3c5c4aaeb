/* Stowage with concurrent users of the dynamic loader. */
#include "support.h"
#include "team.h"

#include <link.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <unistd.h>

static _Atomic bool in_callback;

/* The mapping is outside the heap and the main stack, so a copy must query the loaded runtimes for its owner. */
static void copy_from_mapping(void)
{
    char *plain = mmap(NULL, 64, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), copy = 1;
    REQUIRE(stow_copy(&copy, plain, 1) == STOW_OK && copy == 0);
    munmap(plain, 64);
}

static int use_stowage(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)info, (void)size, (void)unused;
    in_callback = true;
    usleep(50000); /* until the other thread is waiting for the loader */
    REQUIRE(stow_space_get("host") == stow_host());
    copy_from_mapping();
    return 1;
}

static void iterate_modules_or_copy(int thread)
{
    if (thread == 0)
        dl_iterate_phdr(use_stowage, NULL);
    while (!in_callback)
        usleep(100);
    copy_from_mapping();
}

TEST(dl_iterate_phdr_callback_can_use_stowage_during_copy)
{
    run_threads(2, iterate_modules_or_copy);
}

static void query_pointer_owner(uint64_t *state)
{
    (void)state;
    static char source[64];
    for (int i = 0; i < 100; i++)
        REQUIRE(stow_memory_type_of(source) == STOW_MEMORY_UNREGISTERED);
}

TEST(forked_child_does_not_inherit_held_loader_lock)
{
    struct thread_group *group = start_looping_threads(2, query_pointer_owner);
    for (int round = 0; round < 40; round++) {
        pid_t child = fork();
        if (child == 0) {
            copy_from_mapping();
            _exit(0);
        }
        ck_assert_int_eq(wait_for_child(child), 0);
    }
    join_threads(group);
}
