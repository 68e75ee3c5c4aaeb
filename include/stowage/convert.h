/** Copies with element type conversion. */
#ifndef STOWAGE_CONVERT_H
#define STOWAGE_CONVERT_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

typedef enum stow_type {
    STOW_F32 = 1,
    STOW_F64 = 2,
    STOW_I32 = 3,
    STOW_I64 = 4,
    STOW_U32 = 5,
    STOW_U64 = 6
} stow_type;

/**
 * Converts `count` elements from `src` to `dst`, between any two spaces. It is synchronous, and uses at most 2 MiB of
 * host memory. The arrays may overlap and need no alignment.
 *
 * Conversion to an integer truncates toward zero, saturates, and maps NaN to 0. Conversion to floating point rounds
 * once, as a cast does.
 *
 * @return As stow_copy(); also STOW_ERR_INVALID for an unknown type, or STOW_ERR_OVERFLOW if a size overflows.
 */
STOW_API stow_status stow_convert(void *dst, stow_type dst_type, const void *src, stow_type src_type, size_t count);

STOW_END_DECLS

#endif
