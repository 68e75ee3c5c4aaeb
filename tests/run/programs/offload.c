/* Leaks OpenMP device memory. See leaks.c for the format of the "leak:" comments. */
#include <omp.h>
#include <stdio.h>

static double field[1000], temporary[5000000];

__attribute__((noinline)) static void map_field(void)
{
#pragma omp target enter data map(to : field) device(1) /* leak: map_field 1 8000 omp:1 */
    field[0] = 1;
}

int main(void)
{
    map_field();
    void *volatile raw = omp_target_alloc(300, 0); /* leak: main 1 300 omp:0 */
    raw = omp_target_alloc(5000, 0);
    omp_target_free(raw, 0);
    for (int i = 0; i < 3; i++) {
#pragma omp target map(tofrom : temporary) device(0)
        temporary[i] = i + 1;
    }
    printf("%g\n", temporary[0] + temporary[1] + temporary[2]);
}
