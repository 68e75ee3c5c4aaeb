/* A preload library that makes any program leak: it ignores each call of free with probability 1 / LEAK_PERIOD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

static void (*next_free)(void *block);
static long leak_period;

[[gnu::constructor]] static void start(void)
{
    const char *given = getenv("LEAK_PERIOD");
    leak_period = given ? strtol(given, NULL, 10) : 0;
    *(void **)&next_free = dlsym(RTLD_NEXT, "free");
}

void free(void *block)
{
    static _Thread_local unsigned short seed[3];
    if (next_free && (leak_period <= 0 || nrand48(seed) % leak_period != 0))
        next_free(block);
}
