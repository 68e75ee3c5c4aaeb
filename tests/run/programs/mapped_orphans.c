/* Leaves OpenMP mappings in place. With an argument, also loses a mapped host block and an unmapped device block. */
#include <omp.h>
#include <stdlib.h>

static double field[100];
static double *volatile solver_array;
static void *volatile device_array;

[[gnu::noinline]] static double *allocate_and_map(size_t count)
{
    double *array = calloc(count, sizeof *array);
#pragma omp target enter data map(to : array[0 : count]) device(0)
    return array;
}

[[gnu::noinline]] static void lose_blocks(void)
{
    solver_array = allocate_and_map(300);
    device_array = omp_target_alloc(50, 0);
}

int main(int argc, char **)
{
#pragma omp target enter data map(to : field) device(0)
    if (argc > 1)
        lose_blocks();
    solver_array = allocate_and_map(200);
    device_array = omp_target_alloc(70, 0);
}
