/* The first retain of a block from malloc gives it a record. That must be safe during a free and an iteration. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <sys/select.h>
#include <unistd.h>

#include "../../whole/faults/check_macro.h"

static constexpr size_t BLOCK_COUNT = 60;
static char *blocks[BLOCK_COUNT];
static int visit_counts[BLOCK_COUNT];

/* Promotes every block at the visit that makes `*countdown` zero, so some have been visited and some have not. */
static int count_visit(const stow_record *record, void *countdown)
{
    for (size_t i = 0; i < BLOCK_COUNT; i++)
        visit_counts[i] += record->data == blocks[i];
    if ((*(size_t *)countdown)-- == 0)
        for (size_t i = 0; i < BLOCK_COUNT; i++)
            CHECK(stow_release(stow_retain(blocks[i])) == STOW_OK);
    return 0;
}

static void test_foreach_visits_promoted_blocks_once(void)
{
    void *recorded_block = stow_alloc(stow_host(), "recorded", 10);
    for (size_t promotion_visit = 0; promotion_visit < BLOCK_COUNT; promotion_visit++) {
        for (size_t i = 0; i < BLOCK_COUNT; i++)
            blocks[i] = malloc((size_t)10 << i % 12);
        memset(visit_counts, 0, sizeof visit_counts);
        stow_foreach(NULL, count_visit, &(size_t){promotion_visit});
        for (size_t i = 0; i < BLOCK_COUNT; i++) {
            CHECK(visit_counts[i] == 1);
            free(blocks[i]);
        }
    }
    stow_release(recorded_block);
}

static _Atomic(char *) latest_block;
static atomic_bool is_finished, is_paused;

static void *allocate_and_free(void *)
{
    while (!is_finished) {
        char *block = malloc(40);
        atomic_store_explicit(&latest_block, block, memory_order_relaxed);
        free(block);
    }
    return NULL;
}

/* Holds the thread at an arbitrary instruction for long enough that the main thread completes a retain. */
static void pause_thread(int)
{
    is_paused = true;
    select(0, NULL, NULL, NULL, &(struct timeval){.tv_usec = 20});
}

static void test_lookup_retain_is_safe_during_free(void)
{
    pthread_t thread;
    stow_usage before, after;
    stow_space_usage(NULL, &before);
    signal(SIGUSR1, pause_thread);
    pthread_create(&thread, NULL, allocate_and_free, NULL);
    for (int retain_count = 0; retain_count < 100;) {
        is_paused = false;
        pthread_kill(thread, SIGUSR1);
        while (!is_paused)
            usleep(1);
        stow_record retained, current;
        if (!stow_lookup_retain(latest_block, &retained))
            continue;
        retain_count++;
        memset(retained.data, 'x', retained.size);
        usleep(200);
        CHECK(stow_lookup(retained.data, &current) && current.id == retained.id && *(char *)retained.data == 'x');
        CHECK(stow_release(retained.data) == STOW_OK);
    }
    is_finished = true;
    pthread_join(thread, NULL);
    stow_space_usage(NULL, &after);
    /* libc keeps one block for the thread. */
    CHECK(after.live_count - before.live_count <= 1);
}

static void free_adopted_block(void *block, void *)
{
    free(block);
}

static void test_promoted_block_can_be_adopted(void)
{
    char *block = malloc(100);
    stow_release(stow_retain(block));
    CHECK(stow_adopt(stow_host(), "adopted", block, 100, free_adopted_block, NULL) == STOW_OK);
    CHECK(stow_release(block) == STOW_OK && !stow_lookup(block, NULL));
}

int main(int, char **arguments)
{
    if (strcmp(arguments[1], "foreach") == 0)
        test_foreach_visits_promoted_blocks_once();
    else if (strcmp(arguments[1], "free") == 0)
        test_lookup_retain_is_safe_during_free();
    else
        test_promoted_block_can_be_adopted();
}
