! Orphans a small array, and keeps a large one allocated until the program ends.
program model
    implicit none
    real, allocatable :: field(:)
    allocate(field(1000))
    call lose()
contains
    subroutine lose()
        real, pointer :: row(:)
        allocate(row(10))
    end subroutine
end program
