/* Built twice with different values of NAME, which gives the same code at the same offsets. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void *volatile sink;
static volatile double side = 3;
static const char *volatile name = "plugin";

__attribute__((constructor)) static void on_load(void)
{
    sink = malloc(9);
}

__attribute__((noinline)) static void NAME(void)
{
    sink = malloc(70);
}

void run_plugin(void)
{
    NAME();
    free(strdup(name));
    side = hypot(side, 4);
}
