/* A plugin. Its builds differ in the name and the frame size of the function that allocates. */
#include <stdlib.h>

void *run_plugin(size_t size);

static __attribute__((noinline)) void *NAME(size_t size)
{
    void *volatile frame[FRAME_WORDS];
    frame[0] = malloc(size);
    return frame[0];
}

void *run_plugin(size_t size)
{
    void *volatile block = NAME(size);
    return block;
}
