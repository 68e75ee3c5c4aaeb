/**
 * A summary of an MPI job's memory usage, printed from inside the job.
 *
 * Header-only, so that it compiles against the program's MPI. Names that end in an underscore are private.
 */
#ifndef STOWAGE_MPI_H
#define STOWAGE_MPI_H

#include <mpi.h>
#include <stowage/job.h>

static inline int stow_mpi_reduce_(void *context, stow_reduction reduction, int64_t *values, int count)
{
    MPI_Comm job_comm = *(MPI_Comm *)context, node_comm;
    if (reduction != STOW_REDUCE_NODE_SUM)
        return MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, reduction == STOW_REDUCE_MAX ? MPI_MAX : MPI_SUM,
                             job_comm);
    int error = MPI_Comm_split_type(job_comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node_comm);
    if (error != MPI_SUCCESS)
        return error;
    error = MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_SUM, node_comm);
    MPI_Comm_free(&node_comm);
    return error;
}

/**
 * Prints to `out` the minimum, mean and maximum usage over the ranks, for each space and for the largest labels, and
 * names the node with the highest usage. Collective over the intracommunicator `comm`, whose rank 0 prints.
 *
 * @return MPI_SUCCESS or an MPI error code. A write failure sets the last error to STOW_ERR_IO.
 */
static inline int stow_print_job(MPI_Comm comm, FILE *out)
{
    int rank, error = MPI_Comm_rank(comm, &rank);
    return error != MPI_SUCCESS ? error : stow_print_ranks(out, rank, stow_mpi_reduce_, &comm);
}

#endif
