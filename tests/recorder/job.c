/* An MPI job in which rank 2 leaks one "halo" block in each step from step 212. */
#include <mpi.h>
#include <stowage/stowage.h>

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double *field = stow_calloc(stow_host(), "field", 1000 * (size_t)(rank + 1), sizeof *field);
    for (int step = 0; step < 1000; step++) {
        double *halo = stow_alloc_at(stow_host(), "halo", 4 * sizeof *halo, "halo.c", 41);
        if (step % 100 == 0)
            MPI_Allreduce(field, halo, 4, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank != 2 || step < 212)
            stow_release(halo);
        stow_step();
    }
    stow_release(field);
    return MPI_Finalize();
}
