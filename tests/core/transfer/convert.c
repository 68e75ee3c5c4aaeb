#include <fenv.h>
#include <float.h>
#include <math.h>

#include "support.h"

union number {
    float f32;
    double f64;
    int32_t i32;
    int64_t i64;
    uint32_t u32;
    uint64_t u64;
};

static const size_t element_sizes[] = {[STOW_F32] = 4, [STOW_F64] = 8, [STOW_I32] = 4,
                                       [STOW_I64] = 8, [STOW_U32] = 4, [STOW_U64] = 8};

/* clang-format off */
#define F32(value) STOW_F32, {.f32 = (value)}
#define F64(value) STOW_F64, {.f64 = (value)}
#define I32(value) STOW_I32, {.i32 = (value)}
#define I64(value) STOW_I64, {.i64 = (value)}
#define U32(value) STOW_U32, {.u32 = (value)}
#define U64(value) STOW_U64, {.u64 = (value)}
/* clang-format on */

static const struct {
    stow_type from;
    union number input;
    stow_type to;
    union number expected;
} edge_cases[] = {
    {F64(NAN), I32(0)},
    {F32(-NAN), U64(0)},
    {F64(INFINITY), I64(INT64_MAX)},
    {F32(-INFINITY), I32(INT32_MIN)},
    {F64(-1.9), I32(-1)},
    {F64(-0.9), U32(0)},
    {F64(-1e300), U64(0)},
    {F64(2147483647.9), I32(INT32_MAX)},
    {F32(0x1p31F), I32(INT32_MAX)},
    {F32(0x1p31F), U32(0x80000000)},
    {F64(-2147483649.0), I32(INT32_MIN)},
    {F64(0x1p32), U32(UINT32_MAX)},
    {F64(0x1p63), I64(INT64_MAX)},
    {F64(0x1p63 - 1024), I64(INT64_MAX - 1023)},
    {F64(-0x1p63), I64(INT64_MIN)},
    {F64(0x1p63), U64(0x8000000000000000)},
    {F64(0x1p64 - 2048), U64(UINT64_MAX - 2047)},
    {F32(0x1p64F), U64(UINT64_MAX)},
    {F64(1e300), F32(INFINITY)},
    {F64(-0.0), F32(-0.0F)},
    {F32(FLT_TRUE_MIN), F64(0x1p-149)},
    {I32(-1), U64(0)},
    {I32(INT32_MIN), I64(INT32_MIN)},
    {I64(INT64_MIN), I32(INT32_MIN)},
    {I64(INT64_MAX), U32(UINT32_MAX)},
    {I64(INT64_MAX - 1), U64(INT64_MAX - 1)},
    {U32(UINT32_MAX), I32(INT32_MAX)},
    {U32(UINT32_MAX), I64(UINT32_MAX)},
    {U64(UINT64_MAX), I64(INT64_MAX)},
    {U64(UINT64_MAX), F64(0x1p64)},
    /* Conversion through a double would round these twice, giving a result one ulp too low. */
    {I64(0x1000001000000001), F32(0x1.000002p60F)},
    {U64(0x8000008000000001), F32(0x1.000002p63F)},
};

TEST_EACH(convert_handles_edge_values_at_any_alignment_without_trapping, edge_cases)
{
    for (size_t offset = 0; offset < 8; offset++) {
        char src[16], dst[17];
        size_t element_size = element_sizes[edge_cases[row].to];
        memset(dst, 0x55, sizeof dst);
        memcpy(src + offset, &edge_cases[row].input, element_sizes[edge_cases[row].from]);
        feclearexcept(FE_INVALID);
        assert_ok(stow_convert(dst + 7 - offset, edge_cases[row].to, src + offset, edge_cases[row].from, 1));
        ck_assert(!fetestexcept(FE_INVALID));
        ck_assert_mem_eq(dst + 7 - offset, &edge_cases[row].expected, element_size);
        ck_assert_int_eq(dst[7 - offset + element_size], 0x55);
    }
}

/* Random offsets put the change of copy direction at any element, byte offset and batch. */
TEST(convert_of_overlapping_arrays_matches_disjoint_arrays)
{
    size_t max_count = 300000, size = 24 * max_count;
    char *original = malloc(size), *expected = malloc(size), *actual = malloc(size);
    uint64_t seed = 1;
    fill_pattern(original, size, 1);
    for (int iteration = 0; iteration < 2000; iteration++) {
        size_t count = 1 + generate_random(&seed) % (iteration < 24 ? max_count : 12);
        stow_type from = (stow_type)(1 + generate_random(&seed) % 6);
        stow_type to = (stow_type)(1 + generate_random(&seed) % 6);
        size_t src = 8 * count, dst = 4 * count + generate_random(&seed) % (8 * count);
        memcpy(expected, original, 24 * count);
        memcpy(actual, original, 24 * count);
        assert_ok(stow_convert(expected + dst, to, original + src, from, count));
        assert_ok(stow_convert(actual + dst, to, actual + src, from, count));
        REQUIRE(memcmp(actual, expected, 24 * count) == 0);
    }
    free(original);
    free(expected);
    free(actual);
}

TEST(convert_rejects_invalid_arguments)
{
    double number = 1;
    assert_status(stow_convert(&number, (stow_type)0, &number, STOW_F64, 1), STOW_ERR_INVALID);
    assert_status(stow_convert(&number, STOW_F64, &number, (stow_type)-1, 1), STOW_ERR_INVALID);
    assert_status(stow_convert(&number, STOW_F32, &number, STOW_F64, SIZE_MAX / 8 + 1), STOW_ERR_OVERFLOW);
    assert_status(stow_convert(NULL, STOW_F32, &number, STOW_F64, 1), STOW_ERR_INVALID);
    assert_ok(stow_convert(NULL, STOW_F32, NULL, STOW_F64, 0));
    ck_assert(number == 1);
}
