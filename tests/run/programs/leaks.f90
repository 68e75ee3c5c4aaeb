! Known leaks in Fortran, marked as in leaks.c.
module fields
    implicit none
    real(8), pointer :: halo(:)
    real(8), allocatable :: inner(:), copies(:, :), turned(:), folded(:, :)
contains
    subroutine Get_Array(array, n)
        real(8), pointer, intent(out) :: array(:)
        integer, intent(in) :: n
        allocate(array(n))
        array = 1
    end subroutine

    subroutine exchange(n)
        integer, intent(in) :: n
        real(8), allocatable :: scratch(:)
        allocate(scratch(1000))
        scratch = n
        allocate(halo(n)) ! leak: exchange 3 480
        halo = scratch(1:n)
        print '(F8.1)', sum(halo)
        call Get_Array(halo, 5) ! leak: exchange 3 120
    end subroutine

    subroutine derive(values)
        real(8), intent(in) :: values(:)
        inner = pack(values, values > 0) ! leak: derive 1 40
        copies = spread(values, 1, 3) ! leak: derive 1 120
        turned = cshift(values, 1) ! leak: derive 1 40
        folded = reshape(values, [2, size(values) / 2], order=[2, 1]) ! leak: derive 1 32
    end subroutine
end module

program solver
    use fields
    implicit none
    integer :: i, unit
    open(newunit=unit, status='scratch')
    do i = 1, 3
        call exchange(10 * i)
        write(unit, *) halo
    end do
    call derive(halo)
end program
