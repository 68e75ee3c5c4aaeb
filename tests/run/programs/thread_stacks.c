/* A blocked thread and an exited thread each lose 100 blocks at the same call site. Their stacks have no guard page. */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

static sem_t has_lost_blocks;

/* The pointers stay in the deepest part of the frame, which no later call overwrites. */
[[gnu::noinline]] static void lose_blocks(void)
{
    [[maybe_unused]] void *volatile blocks[2000];
    for (size_t i = 0; i < 100; i++)
        blocks[i] = calloc(1, 1000);
}

static void *run_thread(void *should_block)
{
    lose_blocks();
    /* Replaces the last block's address in the registers and near the stack pointer. */
    free(calloc(1, 1000));
    sem_post(&has_lost_blocks);
    while (should_block)
        pause();
    return NULL;
}

int main(void)
{
    pthread_t blocked_thread, exited_thread;
    pthread_attr_t attributes;
    sem_init(&has_lost_blocks, 0, 0);
    pthread_attr_init(&attributes);
    pthread_attr_setguardsize(&attributes, 0);
    pthread_create(&blocked_thread, &attributes, run_thread, &attributes);
    sem_wait(&has_lost_blocks);
    pthread_create(&exited_thread, &attributes, run_thread, NULL);
    return pthread_join(exited_thread, NULL);
}
