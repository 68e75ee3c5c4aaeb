! Labels ALLOCATABLE arrays of every type and rank. A failed check stops with its own code.
module mesh_types
    implicit none

    type :: cell
        real(8) :: volume = 0
        real(8), allocatable :: faces(:)
    contains
        final :: finalize_cell
    end type

    type :: point
        real(4) :: x, y
    end type

contains

    subroutine finalize_cell(self)
        type(cell), intent(inout) :: self
        self%volume = 0
    end subroutine
end module

program labels
    use stowage
    use mesh_types
    implicit none
    logical :: tracked
    integer(stow_mark) :: mark

    tracked = command_argument_count() > 0
    mark = stow_mark_now()
    call label_each_type_and_rank()
    call expect_label_bytes('density', 0, 1)
    call check_label_lifetimes()
    call label_unallocated_data()
    if (stow_leaks_since(mark) /= 0) error stop 2
    call leak_row()
    if (stow_leaks_since(mark, quiet=.true.) /= merge(1, 0, tracked)) error stop 3
    if (stow_print_orphans() /= merge(1, 0, tracked)) error stop 4

contains

    subroutine expect_label_bytes(label, bytes, stop_code)
        character(*), intent(in) :: label
        integer, intent(in) :: bytes, stop_code
        type(stow_usage) :: usage
        usage = stow_label_usage(label)
        if (usage%live_bytes /= merge(bytes, 0, tracked)) error stop stop_code
    end subroutine

    subroutine label_each_type_and_rank()
        real(8), allocatable :: density(:, :, :), scalar
        complex(4), allocatable :: deep(:, :, :, :, :, :, :, :)
        character(:), allocatable :: title, names(:)
        type(cell), allocatable :: cells(:)
        type(point), allocatable :: points(:, :)
        class(point), allocatable :: shapes(:)
        character(20) :: padded = 'density'
        allocate (density(-1:8, 10, 10), scalar, deep(2, 2, 2, 2, 2, 2, 2, 2))
        allocate (cells(5), points(3, 4), shapes(7))
        allocate (character(6) :: names(4))
        allocate (cells(2)%faces(6))
        title = 'a title'
        call stow_label(density, padded)
        call stow_label(scalar, 'scalar')
        call stow_label(deep, 'deep')
        call stow_label(title, 'title')
        call stow_label(names, 'names')
        call stow_label(cells, 'cells')
        call stow_label(cells(2)%faces, 'faces')
        call stow_label(points, 'points')
        call stow_label(shapes, 'shapes')
        call expect_label_bytes('density', 8000, 10)
        call expect_label_bytes('scalar', 8, 11)
        call expect_label_bytes('deep', 2048, 12)
        call expect_label_bytes('title', 7, 13)
        call expect_label_bytes('names', 24, 14)
        call expect_label_bytes('cells', 5 * storage_size(cells) / 8, 15)
        call expect_label_bytes('faces', 48, 16)
        call expect_label_bytes('points', 96, 17)
        call expect_label_bytes('shapes', 56, 18)
        call stow_label(density(3:7:2, 4, 2:), 'section')
        call expect_label_bytes('section', 8000, 19)
    end subroutine

    subroutine check_label_lifetimes()
        integer, allocatable :: old(:), new(:)
        allocate (old(100), source=0)
        call stow_label(old, 'moved')
        call move_alloc(old, new)
        call expect_label_bytes('moved', 400, 20)
        new = [new, 1]
        call expect_label_bytes('moved', 404, 21)
        deallocate (new)
        call expect_label_bytes('moved', 0, 22)
        allocate (new(101))
        call expect_label_bytes('moved', 0, 23)
    end subroutine

    subroutine label_unallocated_data()
        real(8), allocatable :: absent(:, :), empty(:), parent(:), no_scalar
        character(:), allocatable :: no_string
        type(cell), allocatable :: no_cells(:)
        class(point), allocatable :: no_shapes(:)
        real(8), pointer :: null_pointer(:) => null()
        real(8) :: on_stack(4)
        on_stack = 0
        allocate (empty(0), parent(10), absent(2, 2))
        deallocate (absent)
        call stow_label(absent, 'nothing')
        call stow_label(no_scalar, 'nothing')
        call stow_label(no_string, 'nothing')
        call stow_label(no_cells, 'nothing')
        call stow_label(no_shapes, 'nothing')
        call stow_label(empty, 'nothing')
        call stow_label(parent(5:4), 'nothing')
        call stow_label(null_pointer, 'nothing')
        call stow_label(on_stack, 'nothing')
        call expect_label_bytes('nothing', 0, 30)
    end subroutine

    subroutine leak_row()
        real(8), pointer :: row(:)
        allocate (row(100)) ! leak: row 1 800
        call stow_label(row, 'row')
    end subroutine
end program
