/*
 * A program that does not use Stowage, for `stowage run`. Particles drift in a periodic domain, and those that cross
 * the boundary are packed into a message buffer. One leak is unreachable, and the other is still reachable.
 */
#include <stdio.h>
#include <stdlib.h>

#define PARTICLES 500000
#define STEPS 400
#define MAX_CROSSING 8192

static struct {
    double *position;
} swarm;

static void *xmalloc(size_t size)
{
    void *data = malloc(size);
    if (!data)
        abort();
    return data;
}

static void scatter(void)
{
    swarm.position = xmalloc(PARTICLES * sizeof(double));
    for (int i = 0; i < PARTICLES; i++)
        swarm.position[i] = (double)i / PARTICLES;
}

static double *pack_halo(int *count)
{
    double *halo = xmalloc(MAX_CROSSING * sizeof(double));
    *count = 0;
    for (int i = 0; i < PARTICLES && *count < MAX_CROSSING; i++)
        if (swarm.position[i] >= 1)
            halo[(*count)++] = swarm.position[i] -= 1;
    return halo;
}

static double advance(void)
{
    for (int i = 0; i < PARTICLES; i++)
        swarm.position[i] += 0.01;
    int count;
    double sum = 0, *halo = pack_halo(&count);
    for (int i = 0; i < count; i++)
        sum += halo[i];
    return sum; /* NOLINT(clang-analyzer-unix.Malloc): `halo` leaks */
}

int main(void)
{
    scatter();
    for (int step = 1; step <= STEPS; step++) {
        printf("step %d: flux %.3f\n", step, advance());
        (void)fflush(stdout);
    }
    return 0; /* `swarm.position` is never freed, but is still reachable. */
}
