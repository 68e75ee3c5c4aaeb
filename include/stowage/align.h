/** Alignment and offset arithmetic for host and device code. `alignment` must be a power of two. */
#ifndef STOWAGE_ALIGN_H
#define STOWAGE_ALIGN_H

#include <stowage/base.h>

/** Returns `size` rounded down to a multiple of `alignment`. */
STOW_INLINE size_t stow_align_down(size_t size, size_t alignment)
{
    return size & ~(alignment - 1);
}

/** Returns `size` rounded up to a multiple of `alignment`, or SIZE_MAX on overflow. */
STOW_INLINE size_t stow_align_up(size_t size, size_t alignment)
{
    size_t padded_size = size + (alignment - 1);
    return padded_size < size ? SIZE_MAX : stow_align_down(padded_size, alignment);
}

/** Returns the distance in bytes from `ptr` to the first aligned address at or after it. */
STOW_INLINE size_t stow_align_offset(const void *ptr, size_t alignment)
{
    return (0 - STOW_UINTPTR_(ptr)) & (alignment - 1);
}

/** Returns 1 if `ptr` is a multiple of `alignment`, otherwise 0. */
STOW_INLINE int stow_is_aligned(const void *ptr, size_t alignment)
{
    return stow_align_offset(ptr, alignment) == 0;
}

/** Returns `ptr` advanced by `bytes`. It never dereferences `ptr`, so device pointers are allowed. */
STOW_INLINE void *stow_offset(void *ptr, ptrdiff_t bytes)
{
    return STOW_CAST(char *, ptr) + bytes;
}

#endif
