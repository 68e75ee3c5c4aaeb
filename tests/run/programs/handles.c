/* Creates four kinds of MPI object in each step. Frees them only if there is a command-line argument. */
#include <mpi.h>
#include <stdbool.h>

static bool should_free;

static void make_type(void)
{
    MPI_Datatype triple;
    MPI_Type_contiguous(3, MPI_INT, &triple); /* site: make_type */
    MPI_Type_commit(&triple);
    if (should_free)
        MPI_Type_free(&triple);
}

static void make_communicator(void)
{
    MPI_Comm row;
    MPI_Comm_dup(MPI_COMM_WORLD, &row); /* site: make_communicator */
    if (should_free)
        MPI_Comm_free(&row);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the request is leaked on purpose. */
static void send_halo(void)
{
    static double out[128], in[128];
    MPI_Request request;
    MPI_Isend(out, 128, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, &request); /* site: send_halo */
    MPI_Recv(in, 128, MPI_DOUBLE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    if (should_free)
        MPI_Wait(&request, MPI_STATUS_IGNORE);
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void allocate_buffer(void)
{
    void *buffer;
    MPI_Alloc_mem(4096, MPI_INFO_NULL, (void *)&buffer); /* site: allocate_buffer */
    if (should_free)
        MPI_Free_mem(buffer);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    should_free = argc > 1;
    for (int step = 0; step < 300; step++) {
        make_type();
        make_communicator();
        for (int face = 0; face < 6; face++)
            send_halo();
        allocate_buffer();
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
