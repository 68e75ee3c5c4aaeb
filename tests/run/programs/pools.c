/* With RUNTIME defined, a mock runtime that frees its handles at finalization. Otherwise a program that calls it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void runtime_start_slowly(void);
void runtime_make_handle(void);
void runtime_use_pool(void);
void runtime_step(void);
void runtime_finalize(void);

#define STEP_COUNT 400

/* STEP_COUNT pauses make a run long enough for growth to be judged by time. */
#define PAUSE_US 6000

#ifdef RUNTIME
#define POOL_BLOCKS 30

static void *volatile handles[2 * STEP_COUNT], *volatile pool[POOL_BLOCKS];
static int handle_count, pool_count;

void runtime_make_handle(void)
{
    handles[handle_count++] = malloc(256);
}

__attribute__((noinline)) void MPI_Init(void)
{
    for (int i = 0; i < STEP_COUNT; i++) {
        runtime_make_handle();
        usleep(PAUSE_US);
    }
}

/* Like PetscInitialize, adds a frame between the program and MPI_Init. */
void runtime_start_slowly(void)
{
    MPI_Init();
    usleep(PAUSE_US);
}

void runtime_use_pool(void)
{
    if (pool_count < POOL_BLOCKS)
        pool[pool_count++] = malloc(100000);
}

void runtime_step(void)
{
}

void runtime_finalize(void)
{
    while (handle_count > 0)
        free(handles[--handle_count]);
}
#else
static volatile int created_count;

__attribute__((noinline)) static void create_handle(void)
{
    runtime_make_handle(); /* site: create_handle */
    created_count++;
}

int main(int argc, char **argv)
{
    const char *slow_part = argc > 1 ? argv[1] : "";
    if (strcmp(slow_part, "start") == 0 || strcmp(slow_part, "both") == 0)
        runtime_start_slowly();
    if (strcmp(slow_part, "start") == 0)
        return 0;
    for (int step = 0; step < STEP_COUNT; step++) {
        runtime_use_pool();
        create_handle(); /* site: main */
        runtime_step();
        if (strcmp(slow_part, "steps") == 0)
            usleep(PAUSE_US);
    }
    runtime_finalize();
}
#endif
