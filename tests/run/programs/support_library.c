/*
 * Built three times. HELPER is a library whose name matches no known runtime, RUNTIME is a runtime that depends on it,
 * and the program calls both. See leaks.c for the format of the "leak:" comments.
 */
#include <pthread.h>
#include <stdlib.h>

void start_helper(void);
void allocate_in_helper(size_t size);
void start_runtime(void);

#if defined HELPER
static void *volatile sink;

__attribute__((constructor)) static void register_helper(void)
{
    sink = malloc(11);
}

static void make_table(void)
{
    sink = malloc(22);
}

void start_helper(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_table);
    sink = NULL;
}

void allocate_in_helper(size_t size)
{
    sink = malloc(size); /* leak: allocate_in_helper 1 4000 */
}
#elif defined RUNTIME
static volatile int started;

void start_runtime(void)
{
    start_helper();
    allocate_in_helper(33);
    started = 1;
}
#else
int main(void)
{
    start_runtime();
    allocate_in_helper(4000);
}
#endif
