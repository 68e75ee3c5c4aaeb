/* A job in which rank 2 leaks on every step. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static void *volatile sink;

int main(int argc, char **argv)
{
    int rank;
    double sum = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sink = malloc(100); /* leak: main 4 400 */
    for (int step = 0; step < 100; step++) {
        double part = sum / 8 + rank;
        if (rank == 2)
            sink = malloc(64); /* leak: main 100 6400 */
        MPI_Allreduce(&part, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("%.6f\n", sum);
    return MPI_Finalize();
}
