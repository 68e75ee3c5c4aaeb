#include "benchmark.h"

void run_library_pairs(size_t count)
{
    for (size_t i = 0; i < count; i++)
        RELEASE(ALLOCATE(64));
}
