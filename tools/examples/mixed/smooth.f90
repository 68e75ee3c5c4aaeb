module smooth
    use, intrinsic :: iso_c_binding
    use stowage
    implicit none
    real(c_double), pointer :: field(:), padded(:)

contains

    subroutine start_smoothing(temperature, cells) bind(c)
        type(c_ptr), value :: temperature
        integer(c_int), value :: cells
        call c_f_pointer(temperature, field, [cells])
        call stow_retain(field)
        call stow_allocate(padded, 'padded', [cells + 2], lbounds=[0])
        padded = 0
    end subroutine

    subroutine smooth_field() bind(c)
        integer :: n
        n = size(field)
        call stow_copy(padded(1:n), field)
        field = (padded(0:n - 1) + 2 * padded(1:n) + padded(2:n + 1)) / 4
    end subroutine

    subroutine finish_smoothing() bind(c)
        call stow_deallocate(padded)
        call stow_deallocate(field)
    end subroutine
end module
