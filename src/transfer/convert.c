/* stow_convert(): element type conversion on the host, in batches, between any two spaces. */
#include <math.h>
#include <stowage/convert.h>
#include <string.h>

#include "transfer/transfer.h"

/* Returns 0 if `type` is invalid. */
static size_t get_element_size(stow_type type)
{
    static const unsigned char sizes[] = {[STOW_F32] = 4, [STOW_F64] = 8, [STOW_I32] = 4,
                                          [STOW_I64] = 8, [STOW_U32] = 4, [STOW_U64] = 8};
    return (size_t)type < COUNT_OF(sizes) ? sizes[type] : 0;
}

union element {
    float f32;
    double f64;
    int32_t i32;
    int64_t i64;
    uint32_t u32;
    uint64_t u64;
};

/* Every source type widens exactly to uint64_t, int64_t or double, so the result is rounded only once. */
ALWAYS_INLINE union element convert_unsigned_value(uint64_t value, stow_type type)
{
    switch (type) {
    case STOW_F32:
        return (union element){.f32 = (float)value};
    case STOW_F64:
        return (union element){.f64 = (double)value};
    case STOW_I32:
        return (union element){.i32 = (int32_t)min_size(value, INT32_MAX)};
    case STOW_I64:
        return (union element){.i64 = (int64_t)min_size(value, INT64_MAX)};
    case STOW_U32:
        return (union element){.u32 = (uint32_t)min_size(value, UINT32_MAX)};
    default:
        return (union element){.u64 = value};
    }
}

ALWAYS_INLINE union element convert_signed_value(int64_t value, stow_type type)
{
    switch (type) {
    case STOW_F32:
        return (union element){.f32 = (float)value};
    case STOW_F64:
        return (union element){.f64 = (double)value};
    case STOW_I32:
        value = value < INT32_MIN ? INT32_MIN : value;
        return (union element){.i32 = (int32_t)(value > INT32_MAX ? INT32_MAX : value)};
    case STOW_I64:
        return (union element){.i64 = value};
    default:
        return convert_unsigned_value(value < 0 ? 0 : (uint64_t)value, type);
    }
}

/* Tests for NaN first, because an ordered comparison with NaN traps if the program has enabled FE_INVALID. */
ALWAYS_INLINE union element convert_floating_value(double value, stow_type type)
{
    if (type == STOW_F32)
        return (union element){.f32 = (float)value};
    if (type == STOW_F64)
        return (union element){.f64 = value};
    if (isnan(value))
        return convert_signed_value(0, type);
    if (value >= 0x1p63)
        return convert_unsigned_value(value >= 0x1p64 ? UINT64_MAX : (uint64_t)value, type);
    return convert_signed_value(value <= -0x1p63 ? INT64_MIN : (int64_t)value, type);
}

ALWAYS_INLINE union element convert_element(union element value, stow_type from, stow_type to)
{
    switch (from) {
    case STOW_F32:
        return convert_floating_value(value.f32, to);
    case STOW_F64:
        return convert_floating_value(value.f64, to);
    case STOW_I32:
        return convert_signed_value(value.i32, to);
    case STOW_I64:
        return convert_signed_value(value.i64, to);
    case STOW_U32:
        return convert_unsigned_value(value.u32, to);
    default:
        return convert_unsigned_value(value.u64, to);
    }
}

ALWAYS_INLINE void convert_array(char *restrict dst, stow_type to, const char *restrict src, stow_type from,
                                 size_t count)
{
    size_t dst_size = get_element_size(to), src_size = get_element_size(from);
    for (size_t i = 0; i < count; i++) {
        union element value = {.u64 = 0};
        memcpy(&value, src + i * src_size, src_size);
        value = convert_element(value, from, to);
        memcpy(dst + i * dst_size, &value, dst_size);
    }
}

/* Passes `type` to `CALL` as a constant, so that each pair of types compiles to a specialized loop. */
#define DISPATCH_ON_TYPE(type, CALL)       \
    ((type) == STOW_F32   ? CALL(STOW_F32) \
     : (type) == STOW_F64 ? CALL(STOW_F64) \
     : (type) == STOW_I32 ? CALL(STOW_I32) \
     : (type) == STOW_I64 ? CALL(STOW_I64) \
     : (type) == STOW_U32 ? CALL(STOW_U32) \
                          : CALL(STOW_U64))

ALWAYS_INLINE void convert_array_from_type(char *restrict dst, stow_type to, const char *restrict src, stow_type from,
                                           size_t count)
{
#define TO(type) convert_array(dst, type, src, from, count)
    DISPATCH_ON_TYPE(to, TO);
}

/* `dst` and `src` need no alignment, but must not overlap. */
static void convert_elements(void *restrict dst, stow_type dst_type, const void *restrict src, stow_type src_type,
                             size_t count)
{
#define FROM(type) convert_array_from_type(dst, dst_type, src, type, count)
    DISPATCH_ON_TYPE(src_type, FROM);
}

static constexpr size_t CONVERSION_BATCH_LENGTH = (size_t)1 << 17;

struct conversion_operand {
    char *data;
    stow_type type;
    size_t element_size;
    const struct pool *pool;
    char *buffer; /* Host staging buffer for one batch. NULL if `data` is accessed in place. */
};

struct conversion {
    struct conversion_operand to, from;
    size_t count;
    struct failure failure;
};

static bool convert_batch(struct conversion *conversion, size_t first, size_t count)
{
    const struct conversion_operand *to = &conversion->to, *from = &conversion->from;
    char *dst = to->data + first * to->element_size, *src = from->data + first * from->element_size;
    if (from->buffer && !copy_between_pools(&host_pool, from->buffer, from->pool, src, count * from->element_size,
                                            &conversion->failure))
        return false;
    convert_elements(to->buffer ? to->buffer : dst, to->type, from->buffer ? from->buffer : src, from->type, count);
    return !to->buffer ||
           copy_between_pools(to->pool, dst, &host_pool, to->buffer, count * to->element_size, &conversion->failure);
}

static bool convert_range(struct conversion *conversion, size_t first, size_t end, bool is_backward)
{
    for (size_t converted_count = 0, batch_length; converted_count < end - first; converted_count += batch_length) {
        batch_length = min_size(CONVERSION_BATCH_LENGTH, end - first - converted_count);
        if (!convert_batch(conversion, is_backward ? end - converted_count - batch_length : first + converted_count,
                           batch_length))
            return false;
    }
    return true;
}

/*
 * As in memmove, elements that move to a lower address are converted in ascending order, and the others in descending
 * order. If the element sizes differ, the direction may change at `crossing_index`. Element sizes are 4 or 8, so the
 * offset between the arrays changes by 4 bytes per element.
 */
static bool convert_overlapping_arrays(struct conversion *conversion)
{
    ptrdiff_t offset = (ptrdiff_t)((uintptr_t)conversion->to.data - (uintptr_t)conversion->from.data);
    ptrdiff_t size_difference = (ptrdiff_t)conversion->to.element_size - (ptrdiff_t)conversion->from.element_size;
    if (size_difference == 0)
        return convert_range(conversion, 0, conversion->count, offset > 0);
    size_t crossing_index =
        -offset / size_difference > 0 ? min_size((size_t)(-offset / size_difference), conversion->count) : 0;
    if (size_difference > 0)
        return convert_range(conversion, 0, crossing_index, false) &&
               convert_range(conversion, crossing_index, conversion->count, true);
    return convert_range(conversion, crossing_index, conversion->count, false) &&
           convert_range(conversion, 0, crossing_index, true);
}

/* Allocates `operand->buffer` if `must_stage` is set or the space has `copy`, which orders it after device work. */
static bool prepare_operand(struct conversion_operand *operand, size_t count, bool must_stage, struct failure *failure)
{
    if (!backend_is_available(&operand->pool->backend, failure))
        return false;
    if (!must_stage && !operand->pool->backend.ops.copy)
        return true;
    operand->buffer = allocate_metadata(min_size(count, CONVERSION_BATCH_LENGTH) * operand->element_size);
    return operand->buffer || set_failure(failure, STOW_ERR_NOMEM, "cannot allocate a host staging buffer");
}

static bool run_conversion(struct conversion *conversion)
{
    struct conversion_operand *to = &conversion->to, *from = &conversion->from;
    size_t count = conversion->count;
    if (to->type == from->type)
        return copy_between_pools(to->pool, to->data, from->pool, from->data, count * to->element_size,
                                  &conversion->failure);
    bool is_overlapping =
        is_range_overlapping(to->data, count * to->element_size, from->data, count * from->element_size);
    bool succeeded =
        prepare_operand(to, count, false, &conversion->failure) &&
        prepare_operand(from, count, is_overlapping, &conversion->failure) &&
        (is_overlapping ? convert_overlapping_arrays(conversion) : convert_range(conversion, 0, count, false));
    free_metadata(to->buffer, min_size(count, CONVERSION_BATCH_LENGTH) * to->element_size);
    free_metadata(from->buffer, min_size(count, CONVERSION_BATCH_LENGTH) * from->element_size);
    return succeeded;
}

stow_status stow_convert(void *dst, stow_type dst_type, const void *src, stow_type src_type, size_t count)
{
    struct conversion conversion = {
        .to = {.data = dst, .type = dst_type, .element_size = get_element_size(dst_type)},
        .from = {.data = (char *)src, .type = src_type, .element_size = get_element_size(src_type)},
        .count = count};
    if (conversion.to.element_size == 0 || conversion.from.element_size == 0)
        return set_last_error(STOW_ERR_INVALID, "%d is not a valid stow_type",
                              (int)(conversion.to.element_size ? src_type : dst_type));
    if (count > SIZE_MAX / max_size(conversion.to.element_size, conversion.from.element_size))
        return set_last_error(STOW_ERR_OVERFLOW,
                              "conversion of %zu elements overflows size_t; the count may be negative", count);
    if (count == 0)
        return STOW_OK;
    init_spaces();
    stow_status status =
        find_pool_of_range(dst, count * conversion.to.element_size, "conversion", CALLER_LOCATION, &conversion.to.pool);
    if (status == STOW_OK)
        status = find_pool_of_range(src, count * conversion.from.element_size, "conversion", CALLER_LOCATION,
                                    &conversion.from.pool);
    if (status != STOW_OK || run_conversion(&conversion))
        return status;
    return set_last_error(conversion.failure.status, "conversion of %zu elements from %p to %p failed: %s", count, src,
                          dst, conversion.failure.cause);
}
