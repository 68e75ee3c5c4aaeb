! A vibrating square membrane: the wave equation, by leapfrog steps on a regular grid.
!
! Its arrays are ALLOCATABLE, and it is linked with stowage::all. One call labels each array, and
! no call is needed where an array is moved or deallocated. With the argument `leak`, the program
! leaks its snapshots.
module membrane
    use stowage, only: stow_label
    implicit none
    private
    public :: grid, pi, initialize_grid, advance_grid

    real(8), parameter :: pi = acos(-1d0)

    ! The unit square in n by n cells, with its edges held at 0.
    type :: grid
        integer :: n
        real(8) :: dt
        real(8), allocatable :: height(:, :), velocity(:, :)
    end type

contains

    ! Sets the membrane at rest, in the shape of its lowest mode.
    subroutine initialize_grid(g, n)
        type(grid), intent(out) :: g
        integer, intent(in) :: n
        integer :: i, j
        g%n = n
        g%dt = 0.5d0 / n
        allocate (g%height(0:n, 0:n), g%velocity(n - 1, n - 1), source=0d0)
        call stow_label(g%height, 'height')
        call stow_label(g%velocity, 'velocity')
        do concurrent (j = 1:n - 1, i = 1:n - 1)
            g%height(i, j) = sin(pi * i / n) * sin(pi * j / n)
        end do
    end subroutine

    subroutine advance_grid(g)
        type(grid), intent(inout) :: g
        real(8), allocatable :: force(:, :)
        integer :: i, j, m
        m = g%n - 1
        allocate (force(m, m))
        call stow_label(force, 'force')
        associate (h => g%height)
            h(1:m, 1:m) = h(1:m, 1:m) + g%dt / 2 * g%velocity
            do concurrent (j = 1:m, i = 1:m)
                force(i, j) = h(i - 1, j) + h(i + 1, j) + h(i, j - 1) + h(i, j + 1) - 4 * h(i, j)
            end do
            g%velocity(:, :) = g%velocity + g%dt * g%n**2 * force
            h(1:m, 1:m) = h(1:m, 1:m) + g%dt / 2 * g%velocity
        end associate
    end subroutine
end module

program wave
    use membrane
    use stowage, only: stow_label, stow_print_records, stow_step
    implicit none
    integer, parameter :: cells = 64, steps = 200
    character(8) :: argument

    call get_command_argument(1, argument)
    call run_solver(leak=argument == 'leak')

contains

    ! A subroutine, because Fortran never deallocates the main program's arrays.
    subroutine run_solver(leak)
        logical, intent(in) :: leak
        type(grid) :: g
        real(8) :: error
        integer :: step
        call initialize_grid(g, cells)
        error = 0
        do step = 1, steps
            call advance_grid(g)
            error = max(error, get_snapshot_error(g, step * g%dt, leak))
            call stow_step()
        end do
        print '(a, es8.1)', 'largest error:', error
        call stow_print_records()
    end subroutine

    ! Compares the middle row with the exact solution.
    real(8) function get_snapshot_error(g, time, leak) result(error)
        type(grid), intent(in) :: g
        real(8), intent(in) :: time
        logical, intent(in) :: leak
        real(8), pointer :: snapshot(:)
        integer :: i
        allocate (snapshot(0:g%n))
        call stow_label(snapshot, 'snapshot')
        snapshot = g%height(:, g%n / 2)
        error = 0
        do i = 0, g%n
            error = max(error, abs(snapshot(i) - sin(pi * i / g%n) * cos(sqrt(2d0) * pi * time)))
        end do
        if (.not. leak) deallocate (snapshot)
    end function
end program
