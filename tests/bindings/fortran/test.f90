! Each `case` below is one test. It runs in its own process, and also fails if it leaks.
program test
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env
    use stowage
    implicit none

    interface
        type(c_ptr) function create_mock_device() bind(c)
            import
        end function

        integer(c_int) function has_site_region_and_step(data, site, region, step) bind(c)
            import
            type(c_ptr), value :: data
            character(kind=c_char) :: site(*), region(*)
            integer(c_int), value :: step
        end function

        subroutine ignore_reports() bind(c)
        end subroutine
    end interface

    character(60) :: name
    character(300) :: message
    integer :: stat
    real(8), pointer :: u(:, :) => null(), v(:, :) => null(), w(:) => null()

    call get_command_argument(1, name)
    if (name == 'stop') call stow_allocate(u, 'vast', [huge(0), huge(0)])
    if (name == 'leak') call stow_allocate(u, 'leaked', [1, 1])
    if (name == 'stop' .or. name == 'leak') stop
    select case (name)
    case ('allocate_computes_size_for_every_type'); call allocate_computes_size_for_every_type
    case ('allocate_accepts_any_integer_bounds'); call allocate_accepts_any_integer_bounds
    case ('reallocate_preserves_indices_on_host'); call check_random_reallocations(stow_host())
    case ('reallocate_preserves_indices_on_device'); call check_random_reallocations(create_mock_device())
    case ('reallocate_preserves_rank_seven_array'); call reallocate_preserves_rank_seven_array
    case ('calls_accept_empty_arrays'); call calls_accept_empty_arrays
    case ('failed_call_leaves_array_unchanged'); call failed_call_leaves_array_unchanged
    case ('reallocate_preserves_shared_array'); call reallocate_preserves_shared_array
    case ('calls_reject_invalid_pointers'); call calls_reject_invalid_pointers
    case ('copy_accepts_array_sections'); call copy_accepts_array_sections
    case ('records_have_site_region_and_step'); call records_have_site_region_and_step
    case ('set_step_renumbers_current_step'); call set_step_renumbers_current_step
    case ('headroom_returns_remaining_limit'); call headroom_returns_remaining_limit
    case ('leaks_since_counts_blocks_after_mark'); call leaks_since_counts_blocks_after_mark
    case ('print_records_accepts_closed_unit'); close (output_unit); call stow_print_records()
    case default; error stop 'no such test'
    end select

contains

    subroutine assert_true(condition, description)
        logical, intent(in) :: condition
        character(*), intent(in) :: description
        if (.not. condition) error stop 'assertion failed: ' // description
    end subroutine

    subroutine assert_failed(status, expected_text)
        integer, intent(in) :: status
        character(*), intent(in) :: expected_text
        call assert_true(stat == status .and. index(message, expected_text) > 0, expected_text // ' in: ' // &
            trim(message))
    end subroutine

    integer(int64) function get_live_bytes(label)
        character(*), intent(in) :: label
        type(stow_usage) :: usage
        usage = stow_label_usage(label)
        get_live_bytes = usage%live_bytes
    end function

    subroutine allocate_computes_size_for_every_type
        real(real32), pointer :: a(:)
        real(real64), pointer, contiguous :: b(:, :)
        complex(real32), pointer :: c(:, :, :)
        complex(real64), pointer :: d(:, :, :, :)
        integer(int8), pointer :: e(:, :, :, :, :)
        integer(int16), pointer :: f(:, :, :, :, :, :)
        integer(int32), pointer :: g(:, :, :, :, :, :, :)
        integer(int64), pointer :: h(:)
        logical, pointer :: i(:)
        logical(c_bool), pointer :: j(:)
        call stow_allocate(a, 'a   ', [3])
        call stow_allocate(b, 'b', [3, 2])
        call stow_allocate(c, 'c', [3, 2, 2])
        call stow_allocate(d, 'd', [3, 2, 2, 2])
        call stow_allocate(e, 'e', [3, 2, 2, 2, 2])
        call stow_allocate(f, 'f', [3, 2, 2, 2, 2, 2])
        call stow_allocate(g, 'g', [3, 2, 2, 2, 2, 2, 2])
        call stow_allocate(h, 'h', [3])
        call stow_allocate(i, 'i', [3])
        call stow_allocate(j, 'j', [3])
        call stow_allocate(w, repeat('w', 5000), [1])
        call assert_true(get_live_bytes(repeat('w', 1021) // '...') == 8, 'a long label')
        call stow_deallocate(w)
        a = 1; b = 1; c = 1; d = 1; e = 1; f = 1; g = 1; h = 1; i = .true.; j = .true.
        call assert_true(all([get_live_bytes('a'), get_live_bytes('b'), get_live_bytes('c'), get_live_bytes('d'), &
            get_live_bytes('e'), get_live_bytes('f'), get_live_bytes('g'), get_live_bytes('h'), get_live_bytes('i'), &
            get_live_bytes('j')] == [12, 48, 96, 384, 48, 192, 768, 24, 12, 3]), 'sizes')
        call stow_deallocate(a); call stow_deallocate(b); call stow_deallocate(c)
        call stow_deallocate(d); call stow_deallocate(e); call stow_deallocate(f)
        call stow_deallocate(g); call stow_deallocate(h); call stow_deallocate(i)
        call stow_deallocate(j)
        call assert_true(.not. associated(g), 'nullified')
    end subroutine

    subroutine assert_bounds(lower, upper, description)
        integer, intent(in) :: lower(2), upper(2)
        character(*), intent(in) :: description
        call assert_true(all(lbound(v) == lower) .and. all(ubound(v) == upper), description)
        call stow_deallocate(v)
    end subroutine

    subroutine allocate_accepts_any_integer_bounds
        type :: axis
            real :: length
            integer :: cells
        end type
        type(axis) :: axes(2) = [axis(1., 6), axis(1., 7)]
        integer :: n(3) = [3, 4, 5], table(2, 2) = reshape([2, 3, 4, 5], [2, 2])
        integer, allocatable :: allocatable_bounds(:)
        integer(int8), pointer :: large_array(:)
        allocatable_bounds = [8, 9]
        call stow_allocate(u, 'u', [3_int64, 4_int64], lbounds=[-1, 0])
        call stow_allocate(v, 'v', shape(u), lbounds=lbound(u))
        call assert_bounds([-1, 0], [1, 3], 'shape and lbound')
        call stow_allocate(v, 'v', ubound(u) + 2_int64, lbounds=lbound(u, kind=int64))
        call assert_bounds([-1, 0], [1, 4], 'an expression')
        call stow_allocate(v, 'v', n(::2), lbounds=n(3:2:-1))
        call assert_bounds([5, 4], [7, 8], 'sections')
        call stow_allocate(v, 'v', table(2, :), lbounds=allocatable_bounds)
        call assert_bounds([8, 9], [10, 13], 'a row and an allocatable')
        call stow_allocate(v, 'v', axes%cells)
        call assert_bounds([1, 1], [6, 7], 'components')
        call forward_bounds(n(1:2))
        call assert_bounds([1, 1], [3, 4], 'an absent argument passed on')
        call forward_bounds(n(1:2), n(2:3))
        call assert_bounds([4, 5], [6, 8], 'a present argument passed on')
        call stow_deallocate(u)

        call stow_allocate(large_array, 'vast', [2_int64**31 + 5], lbounds=[2_int64**40])
        large_array(2_int64**40 + 2_int64**31 + 4) = 1
        call assert_true(get_live_bytes('vast') == 2_int64**31 + 5, 'past 32 bits')
        call stow_deallocate(large_array)
    end subroutine

    subroutine forward_bounds(extents, lbounds)
        integer, intent(in) :: extents(:)
        integer, intent(in), optional :: lbounds(:)
        call stow_allocate(v, 'v', extents, lbounds)
    end subroutine

    ! Compares `a` with a reference array over seeded random changes of every bound. Only stow_copy accesses `a`.
    subroutine check_random_reallocations(space)
        type(c_ptr), intent(in) :: space
        integer, pointer :: a(:, :, :)
        integer :: expected(-2:6, -2:6, -2:6), actual(-2:6, -2:6, -2:6)
        integer :: lo(3), hi(3), n(3), first(3), last(3), iteration, i
        integer(int64) :: seed
        seed = 1
        expected = reshape([(i, i = 1, size(expected))], shape(expected))
        lo = [-1, 0, 1]
        n = [3, 4, 2]
        call stow_allocate(a, 'a', n, lbounds=lo, space=space)
        do iteration = 1, 300
            hi = lo + n - 1
            expected = expected + 1000
            call stow_copy(a, expected(lo(1):hi(1), lo(2):hi(2), lo(3):hi(3)))
            first = lo
            last = hi
            do i = 1, 3
                seed = mod(seed * 48271, 2147483647_int64)
                if (mod(seed, 2_int64) == 0) n(i) = int(mod(seed / 2, 5_int64)) + 1
                if (mod(seed / 10, 5_int64) == 0) lo(i) = int(mod(seed / 50, 5_int64)) - 2
            end do
            if (all(lo == first)) then
                call stow_reallocate(a, n)
            else
                call stow_reallocate(a, n, lbounds=lo)
            end if
            hi = lo + n - 1
            call assert_true(all(lbound(a) == lo) .and. all(ubound(a) == hi), 'bounds')
            call assert_true(get_live_bytes('a') == 4 * product(n), 'label and size')
            call stow_copy(actual(lo(1):hi(1), lo(2):hi(2), lo(3):hi(3)), a)
            first = max(first, lo)
            last = min(last, hi)
            call assert_true(all(actual(first(1):last(1), first(2):last(2), first(3):last(3)) == &
                expected(first(1):last(1), first(2):last(2), first(3):last(3))), 'elements')
        end do
        call stow_deallocate(a)
    end subroutine

    subroutine reallocate_preserves_rank_seven_array
        integer, pointer :: a(:, :, :, :, :, :, :)
        integer :: expected(2, 2, 2, 2, 2, 2, 2), i
        expected = reshape([(i, i = 1, 128)], shape(expected))
        call stow_allocate(a, 'a', shape(expected))
        a = expected
        call stow_keep(a)
        call stow_reallocate(a, [3, 3, 3, 3, 3, 3, 3], lbounds=[1, 0, 1, 0, 1, 0, 1])
        call assert_true(all(a(1:2, 1:2, 1:2, 1:2, 1:2, 1:2, 1:2) == expected), 'elements')
    end subroutine

    subroutine calls_accept_empty_arrays
        call stow_allocate(u, 'u', [0, 5], lbounds=[-1, 0])
        call stow_allocate(v, 'v', [-3, huge(0)])
        call assert_true(associated(u) .and. all(shape(u) == [0, 5]) .and. size(v) == 0, 'empty')
        call stow_retain(u)
        call assert_true(stow_refs(u) == 2, 'references')
        call stow_copy(u, v)
        call stow_deallocate(v)
        v => u
        call stow_deallocate(v)
        call stow_reallocate(u, [2, 5])
        call assert_true(get_live_bytes('u') == 80 .and. lbound(u, 2) == 0, 'grown')
        call stow_reallocate(u, [2, 0])
        call assert_true(get_live_bytes('u') == 0, 'emptied')
        call stow_deallocate(u)
    end subroutine

    subroutine failed_call_leaves_array_unchanged
        type(c_ptr) :: small
        call ignore_reports
        small = stow_space_child(stow_host(), 'small')
        call stow_space_set_limit(small, 100_int64)
        call stow_allocate(u, 'u', [2, 3], lbounds=[0, 0], space=small, stat=stat)
        call assert_true(stat == STOW_OK, 'success')
        u = 7
        call stow_allocate(u, 'vast' // achar(27), [huge(0), huge(0)], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_OVERFLOW, '"vast?"')
        call stow_allocate(u, 'x', [2_int64, 2_int64], [1_int64, huge(0_int64)], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_OVERFLOW, 'upper bound')
        call stow_allocate(u, 'x', [2], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_INVALID, 'rank 2')
        call stow_allocate(u, 'x', [2, 2], space=c_null_ptr, stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_INVALID, 'space')
        call stow_reallocate(u, [2, 30], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_NOMEM, 'host/small')
        call stow_reallocate(u, [20, 3], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_NOMEM, 'host/small')
        call stow_reallocate(u, [2, 3], lbounds=[1], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_INVALID, '"u"')
        small = stow_space_get('hots', stat, message)
        call assert_failed(STOW_ERR_INVALID, 'hots')
        call assert_true(all(ubound(u) == [1, 2]) .and. all(u == 7), 'the array')
        call stow_deallocate(u)
    end subroutine

    subroutine reallocate_preserves_shared_array
        integer :: rows
        do rows = 2, 3
            call stow_allocate(u, 'u', [2, 2])
            u = 1
            v => u
            call stow_retain(v)
            call stow_reallocate(u, [rows, 3])
            u(1, 1) = 2
            call assert_true(all(v == 1) .and. u(2, 2) == 1, 'elements')
            call assert_true(stow_refs(u) == 1 .and. stow_refs(v) == 1, 'references')
            call stow_deallocate(u)
            call stow_deallocate(v)
        end do
    end subroutine

    subroutine calls_reject_invalid_pointers
        real(8), target :: stack_array(2, 2)
        call ignore_reports
        call stow_deallocate(u)
        call stow_retain(u)
        call stow_keep(u)
        call assert_true(stow_refs(u) == 0 .and. stow_refs(stack_array) == 0, 'references')
        call stow_reallocate(u, [1, 1], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_INVALID, 'not associated')
        v => stack_array
        call stow_reallocate(v, [3, 3], stat=stat)
        call assert_true(stat == STOW_ERR_FOREIGN, 'foreign')

        call stow_allocate(u, 'u', [4, 4])
        v => u(::2, :)
        call stow_reallocate(v, [3, 3], stat=stat, errmsg=message)
        call assert_failed(STOW_ERR_INVALID, 'non-contiguous')
        v => u(:, 2:)
        call stow_deallocate(v, stat)
        call assert_true(stat == STOW_ERR_INTERIOR .and. associated(v), 'interior')
        v => u
        call stow_deallocate(u)
        call stow_deallocate(v, stat, message)
        call assert_failed(STOW_ERR_RELEASED, '"u"')
    end subroutine

    subroutine copy_accepts_array_sections
        type :: cell
            real(8) :: mass, heat
        end type
        type(cell), target :: cells(4)
        real(8) :: host(4, 4), result_array(4, 4)
        integer :: i
        host = reshape([(i, i = 1, 16)], [4, 4])
        result_array = 0
        call stow_allocate(u, 'u', [4, 4], space=create_mock_device())
        call stow_copy(u, host)
        call stow_copy(u(:, 2), host(3, 4:1:-1))
        call stow_copy(result_array(1, :), u(:, 2))
        call assert_true(all(result_array(1, :) == host(3, 4:1:-1)) .and. all(result_array(2:, :) == 0), 'a row')
        call stow_copy(result_array(3:4, 3:4), u(:, 3:3))
        call assert_true(all(result_array(3:4, 3:4) == reshape(host(:, 3), [2, 2])), 'another shape')
        call stow_copy(result_array(2, 2), u(4, 4))
        call assert_true(result_array(2, 2) == 16, 'one element')
        cells = cell(0, 0)
        call stow_copy(cells%heat, u(:, 1))
        call assert_true(all(cells%heat == host(:, 1)) .and. all(cells%mass == 0), 'components')
        cells = cell(0, 0)
        w => cells%heat
        call stow_copy(w, u(:, 1))
        call assert_true(all(cells%heat == host(:, 1)) .and. all(cells%mass == 0), 'a pointer to them')

        call stow_copy(result_array(:, 1), u(1, :), stat, message)
        call assert_failed(STOW_ERR_INVALID, 'contiguous')
        call stow_copy(u(1, :), result_array(:, 1), stat, message)
        call assert_failed(STOW_ERR_INVALID, '"u"')
        call stow_copy(u, result_array(:, 1), stat, message)
        call assert_failed(STOW_ERR_INVALID, 'number of elements')
        call stow_deallocate(u)
    end subroutine

    subroutine records_have_site_region_and_step
        type(stow_usage) :: usage
        integer :: unit
        call stow_step
        call stow_region_push('solve  ')
        call stow_allocate(w, 'work', [10], space=stow_space_get('HOST  '), file='a.f90 ', line=12)
        call stow_region_pop
        call assert_true(has_site_region_and_step(c_loc(w), 'a.f90:12' // c_null_char, 'solve' // c_null_char, 1) == &
            1, 'origin')
        call stow_reallocate(w, [5], file='b.f90')
        call assert_true(has_site_region_and_step(c_loc(w), 'b.f90' // c_null_char, c_null_char, 1) == 1, 'new origin')
        usage = stow_space_usage(stow_host())
        call assert_true(usage%live_bytes == 40 .and. usage%live_count == 1 .and. usage%peak_bytes >= 80 .and. &
            usage%reserved_bytes >= 80, 'usage')

        call stow_dump('dump.jsonl  ')
        open (newunit=unit, file='dump.jsonl', status='old')
        do while (index(message, '"label":"work"') == 0)
            read (unit, '(a)') message
        end do
        close (unit, status='delete')
        call stow_dump('absent/dump.jsonl', stat, message)
        call assert_failed(STOW_ERR_IO, 'absent')
        call stow_deallocate(w)
    end subroutine

    subroutine set_step_renumbers_current_step
        call stow_set_step(500)
        call stow_step
        call stow_set_step(7)
        call stow_set_step(-1)
        call stow_allocate(w, 'work', [1], file='a')
        call assert_true(has_site_region_and_step(c_loc(w), 'a' // c_null_char, c_null_char, 501) == 1, 'step 501')
        call stow_set_step(900_int64)
        call stow_reallocate(w, [2], file='a')
        call assert_true(has_site_region_and_step(c_loc(w), 'a' // c_null_char, c_null_char, 900) == 1, 'step 900')
        call stow_deallocate(w)
    end subroutine

    subroutine headroom_returns_remaining_limit
        call assert_true(stow_space_headroom(create_mock_device()) == huge(0_int64), 'nothing known')
        call stow_space_set_limit(stow_host(), 1000_int64)
        call stow_allocate(w, 'work', [100])
        call assert_true(stow_space_headroom() == 200, 'the host by default')
        call stow_deallocate(w)
        call assert_true(stow_space_headroom(stow_host()) == 1000, 'the whole budget')
    end subroutine

    subroutine leaks_since_counts_blocks_after_mark
        integer(stow_mark) :: mark
        call stow_allocate(u, 'before', [1, 1])
        mark = stow_mark_now()
        call stow_allocate(w, 'after', [1])
        call assert_true(stow_leaks_since(mark, quiet=.true.) == 1, 'one block')
        call stow_deallocate(w)
        call assert_true(stow_leaks_since(mark) == 0, 'no block')
        call stow_deallocate(u)
    end subroutine
end program
