/* An MPI job whose ranks allocate different labels. `argv[1]` selects the reducer for the summary. */
#include <string.h>

#include <stowage/mpi.h>
#include <stowage/stowage.h>

#define MIB ((size_t)1 << 20)

static int rank, reduction_count;

/* Simulates two nodes, with rank 3 alone on the second. */
static int reduce_on_two_nodes(void *, stow_reduction reduction, int64_t *values, int count)
{
    MPI_Comm comm = MPI_COMM_WORLD;
    if (reduction == STOW_REDUCE_NODE_SUM)
        MPI_Comm_split(MPI_COMM_WORLD, rank == 3, 0, &comm);
    return stow_mpi_reduce_(&comm, reduction == STOW_REDUCE_MAX ? reduction : STOW_REDUCE_SUM, values, count);
}

static int fail_third_reduction(void *context, stow_reduction reduction, int64_t *values, int count)
{
    return ++reduction_count == 3 ? 77 : reduce_on_two_nodes(context, reduction, values, count);
}

static void allocate_kept_block(stow_space *space, const char *label, size_t size)
{
    stow_keep(memset(stow_alloc(space, label, size), 1, size));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    allocate_kept_block(stow_host(), "ghost particles", rank == 2 ? 37 * MIB : 100);
    allocate_kept_block(stow_host(), "field", 1000 * (size_t)(rank + 1));
    if (rank == 1)
        allocate_kept_block(stow_space_child(stow_host(), "solver"), "only \033[1mhere", 8 * MIB);
    if (rank == 3)
        stow_release(stow_alloc(stow_host(), "gone", 64 * MIB));

    int error;
    if (strcmp(argv[1], "nodes") == 0) {
        for (int i = 0; rank == 3 && i < 30; i++)
            allocate_kept_block(stow_host(), stow_labelf("level %d", i), (size_t)i * MIB / 2);
        error = stow_print_ranks(stdout, rank, reduce_on_two_nodes, NULL);
    } else if (strcmp(argv[1], "failing") == 0) {
        error = stow_print_ranks(stdout, rank, fail_third_reduction, NULL) != 77 || reduction_count != 3;
    } else {
        error = stow_print_job(MPI_COMM_WORLD, stdout);
    }
    MPI_Finalize();
    return error;
}
