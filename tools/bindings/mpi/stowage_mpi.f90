! A summary of an MPI job's memory usage, printed from inside the job.
!
! Compile this file with the program's MPI compiler. It links only against libstowage.
module stowage_mpi
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env, only: output_unit
    use mpi
    implicit none
    private

    public :: stow_print_job

    integer(c_int), parameter :: reduce_max = 1, reduce_node_sum = 2, standard_output = 1

    interface
        integer(c_int) function c_print_ranks(fd, rank, reducer, comm) bind(c, name='stow_print_ranks_fd')
            import
            integer(c_int), value :: fd, rank
            type(c_funptr), value :: reducer
            integer(c_int), intent(in) :: comm
        end function
    end interface

contains

    integer(c_int) function reduce_values(comm, reduction, values, count) bind(c, name='')
        integer(c_int), intent(in) :: comm
        integer(c_int), value :: reduction, count
        integer(c_int64_t), intent(inout) :: values(count)
        integer(c_int64_t) :: local_values(count)
        integer :: reduction_comm, error, ignored
        local_values = values
        reduction_comm = comm
        error = MPI_SUCCESS
        if (reduction == reduce_node_sum) call MPI_Comm_split_type(int(comm), MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &
            reduction_comm, error)
        if (error == MPI_SUCCESS) then
            call MPI_Allreduce(local_values, values, int(count), MPI_INTEGER8, merge(MPI_MAX, MPI_SUM, reduction == &
                reduce_max), reduction_comm, error)
            if (reduction == reduce_node_sum) call MPI_Comm_free(reduction_comm, ignored)
        end if
        reduce_values = int(error, c_int)
    end function

    ! Collective over `comm`, whose rank 0 prints to standard output. With mpi_f08, pass `comm%MPI_VAL`.
    subroutine stow_print_job(comm, ierror)
        integer, intent(in) :: comm
        integer, intent(out), optional :: ierror
        integer :: rank, error, ignored
        call MPI_Comm_rank(comm, rank, error)
        ! The program may have closed `output_unit`.
        flush (output_unit, iostat=ignored)
        if (error == MPI_SUCCESS) error = c_print_ranks(standard_output, int(rank, c_int), c_funloc(reduce_values), &
            int(comm, c_int))
        if (present(ierror)) ierror = error
    end subroutine

end module
