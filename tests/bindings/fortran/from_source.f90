program from_source
    use stowage
    implicit none
    logical, pointer :: mask(:, :)
    type(stow_usage) :: usage
    integer :: stat

    call stow_allocate(mask, 'mask', [2, 3], lbounds=[0, 0], stat=stat)
    mask = .true.
    call stow_reallocate(mask, [4, 3])
    usage = stow_label_usage('mask')
    if (stat /= STOW_OK .or. .not. all(mask(0:1, :))) error stop 'the elements were lost'
    if (usage%live_bytes /= 12 * storage_size(mask) / 8) error stop 'the size is wrong'
    call stow_deallocate(mask)
end program
