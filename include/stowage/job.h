/**
 * A memory summary over all ranks of a parallel job. MPI programs call stow_print_job() from <stowage/mpi.h>. Use this
 * header directly with other communication libraries.
 */
#ifndef STOWAGE_JOB_H
#define STOWAGE_JOB_H

#include <stdint.h>
#include <stdio.h>
#include <stowage/base.h>

STOW_BEGIN_DECLS

typedef enum stow_reduction {
    STOW_REDUCE_SUM = 0,     /**< Over all ranks. */
    STOW_REDUCE_MAX = 1,     /**< Over all ranks. */
    STOW_REDUCE_NODE_SUM = 2 /**< Over the ranks on the caller's shared-memory node. */
} stow_reduction;

/**
 * An all-reduce: replaces each of the `count` entries of `values`, on every rank, with its `reduction` over the ranks.
 *
 * @return 0, or an error code that the caller defines.
 */
typedef int stow_reducer(void *context, stow_reduction reduction, int64_t *values, int count);

/**
 * Prints the minimum, mean and maximum usage over the ranks, for each space and for the largest labels, and names the
 * node with the highest usage. It is collective, and ranks may have different labels. It makes about 200 reductions of
 * up to 2 KiB, independent of the number of ranks.
 *
 * @param rank The caller's zero-based rank. Only rank 0 prints.
 * @param out NULL, or a negative `fd`, disables output. A write failure sets the last error to STOW_ERR_IO.
 * @return 0; the first error from `reduce`, which is not called again; or STOW_ERR_INVALID if `rank` is negative or
 *         `reduce` is NULL.
 */
STOW_API int stow_print_ranks(FILE *out, int rank, stow_reducer *reduce, void *context);
STOW_API int stow_print_ranks_fd(int fd, int rank, stow_reducer *reduce, void *context);

STOW_END_DECLS

#endif
