/*
 * Differential test of STOW_FOR against equivalent plain loops, over seeded random shapes, ranges and faults. Both
 * forms must write the same bytes, and produce the same reports in the same order.
 */
#include "support.h"

#include <stowage/view.h>

#define TRIAL_COUNT 3000

struct trial {
    stow_view out, in;
    int64_t first[4], end[4];
    int64_t index_offset[4]; /* Added to one access, regardless of the declared halo. */
    int uses_wrong_type;     /* If set, one access uses the wrong element type. */
};

#define AT(view, ...) STOW_AT(uint64_t, view, __VA_ARGS__)
#define RANGE(index, dim) (index, t->first[dim], t->end[dim])
#define PLAIN_LOOP(index, dim) for (int64_t index = t->first[dim]; (index) < t->end[dim]; (index)++)

/*
 * One macro expansion defines both loop forms, so their reports have the same line. `checksum` depends on the iteration
 * order and on the value of each invalid read.
 */
#define KERNEL(name, plain_loops, loop, arguments, ...)            \
    static uint64_t name(const struct trial *t, int uses_stow_for) \
    {                                                              \
        const stow_view out = t->out, in = t->in;                  \
        uint64_t checksum = 0;                                     \
        if (uses_stow_for)                                         \
            loop(UNPACK arguments, {__VA_ARGS__});                 \
        else                                                       \
            plain_loops                                            \
            {                                                      \
                __VA_ARGS__                                        \
            }                                                      \
        return checksum;                                           \
    }
#define UNPACK(...) __VA_ARGS__
#define MIX(value) (checksum = checksum * 31 + (value))

/* clang-format off */
KERNEL(run_1d_stencil, PLAIN_LOOP(i, 0), STOW_FOR,
       (RANGE(i, 0), STOW_USE(uint64_t, out), STOW_HALO(uint64_t, in, 1)),
       MIX(AT(in, i - 1)); MIX(AT(in, i + 1)); MIX(AT(in, i + t->index_offset[0]));
       if (t->uses_wrong_type) { MIX(STOW_AT(uint32_t, in, i)); MIX(AT(in, i, 0)); }
       AT(out, i) = checksum;)

KERNEL(run_2d_stencil, PLAIN_LOOP(i, 0) PLAIN_LOOP(j, 1), STOW_FOR,
       (RANGE(i, 0), RANGE(j, 1), STOW_USE(uint64_t, out), STOW_HALO(uint64_t, in, 1)),
       MIX(AT(in, i - 1, j + 1)); MIX(AT(in, i + t->index_offset[0], j + t->index_offset[1]));
       if (checksum % 7 == 0) continue;
       if (checksum % 11 == 0) break;
       AT(out, i, j) = checksum;)

KERNEL(run_staggered_stencil, PLAIN_LOOP(j, 1) PLAIN_LOOP(i, 0), STOW_FOR_COLUMN_MAJOR,
       (RANGE(i, 0), RANGE(j, 1), STOW_REACH(uint64_t, out, i, j),
        STOW_REACH(uint64_t, in, (i, -1, 0), (j, 1, 1))),
       MIX(AT(in, i - 1, j + 1)); MIX(AT(in, i + t->index_offset[0], j + 1 + t->index_offset[1]));
       AT(out, i + t->index_offset[2], j) = checksum;)

KERNEL(run_3d_stencil, PLAIN_LOOP(k, 2) PLAIN_LOOP(j, 1) PLAIN_LOOP(i, 0), STOW_FOR_COLUMN_MAJOR,
       (RANGE(i, 0), RANGE(j, 1), RANGE(k, 2), STOW_USE(uint64_t, out), STOW_HALO(uint64_t, in, 1)),
       MIX(AT(in, i + 1, j - 1, k + t->index_offset[2]));
       AT(out, i + t->index_offset[0], j, k) = checksum;)

KERNEL(run_4d_stencil, PLAIN_LOOP(i, 0) PLAIN_LOOP(j, 1) PLAIN_LOOP(k, 2) PLAIN_LOOP(l, 3), STOW_FOR,
       (RANGE(i, 0), RANGE(j, 1), RANGE(k, 2), RANGE(l, 3), STOW_USE(uint64_t, out),
        STOW_HALO(uint64_t, in, 1)),
       MIX(AT(in, i - 1, j + t->index_offset[1], k, l + 1));
       AT(out, i, j, k, l + t->index_offset[3]) = checksum;)

KERNEL(run_gather, PLAIN_LOOP(i, 0), STOW_FOR,
       (RANGE(i, 0), STOW_REACH(uint64_t, out, i, (0, 1)),
        STOW_REACH(uint64_t, in, STOW_ANY, STOW_ANY)),
       MIX(AT(in, (int64_t)(checksum % 5) + t->index_offset[0], i));
       AT(out, i, 1 + t->index_offset[1]) = checksum; AT(out, i, 0) += 1;)
/* clang-format on */

#define NESTED_BODY                         \
    MIX(AT(in, i + 1, j - 1));              \
    MIX(AT(in, i, j + t->index_offset[1])); \
    AT(out, i + t->index_offset[0], j) = checksum;
#define NESTED_LOOPS                                                                                                \
    if (uses_stow_for)                                                                                              \
        STOW_FOR(RANGE(i, 0), STOW_REACH(uint64_t, out, i, STOW_ANY), STOW_REACH(uint64_t, in, i, STOW_ANY), {      \
            STOW_FOR(RANGE(j, 1), STOW_REACH(uint64_t, out, i, j), STOW_REACH(uint64_t, in, (i, 0, 1), (j, -1, 0)), \
                     {NESTED_BODY});                                                                                \
        });                                                                                                         \
    else                                                                                                            \
        PLAIN_LOOP(i, 0) PLAIN_LOOP(j, 1)                                                                           \
        {                                                                                                           \
            NESTED_BODY                                                                                             \
        }

static uint64_t run_nested_loops(const struct trial *t, int uses_stow_for)
{
    const stow_view out = t->out, in = t->in;
    uint64_t checksum = 0;
    NESTED_LOOPS
    return checksum;
}

static const struct {
    uint64_t (*run)(const struct trial *trial, int uses_stow_for);
    int rank, column_major;
} kernels[] = {{run_1d_stencil, 1, 0}, {run_2d_stencil, 2, 0}, {run_staggered_stencil, 2, 1}, {run_3d_stencil, 3, 1},
               {run_4d_stencil, 4, 0}, {run_gather, 2, 0},     {run_nested_loops, 2, 0}};

static uint64_t seed;

static int64_t generate_in_range(int64_t min, int64_t max)
{
    return min + (int64_t)(generate_random(&seed) % (uint64_t)(max - min + 1));
}

static int draw_one_in(int64_t count)
{
    return generate_in_range(1, count) == 1;
}

#define APPLY_WITH_RANK(macro, rank, n, ...)                    \
    ((rank) == 1   ? macro(__VA_ARGS__, (n)[0])                 \
     : (rank) == 2 ? macro(__VA_ARGS__, (n)[0], (n)[1])         \
     : (rank) == 3 ? macro(__VA_ARGS__, (n)[0], (n)[1], (n)[2]) \
                   : macro(__VA_ARGS__, (n)[0], (n)[1], (n)[2], (n)[3]))

/*
 * Usually returns a view that exactly covers the ranges of `t` plus `halo`. Otherwise the view is off by one, strided,
 * reversed, transposed, or of another rank or element type.
 */
static stow_view generate_random_view(uint64_t *data, const struct trial *t, int rank, int column_major, int halo)
{
    int64_t extents[4], lowers[4];
    for (int dim = 0; dim < 4; dim++) {
        lowers[dim] = t->first[dim] - halo + (draw_one_in(12) ? generate_in_range(-1, 1) : 0);
        extents[dim] = t->end[dim] + halo + (draw_one_in(12) ? generate_in_range(-1, 1) : 0) - lowers[dim];
        extents[dim] = extents[dim] < 0 ? 0 : extents[dim];
    }
    rank = draw_one_in(40) ? (int)generate_in_range(1, 4) : rank;
    const int64_t dim = generate_in_range(0, rank - 1), count = extents[dim];
    const int64_t step = draw_one_in(6) ? 2 * generate_in_range(0, 1) * 2 - 2 : 1;
    extents[dim] *= step == 1 ? 1 : 2;

    stow_view view = draw_one_in(40) ? APPLY_WITH_RANK(STOW_VIEW, rank, extents, uint32_t, data)
                     : column_major != draw_one_in(8)
                         ? APPLY_WITH_RANK(STOW_VIEW_COLUMN_MAJOR, rank, extents, uint64_t, data)
                         : APPLY_WITH_RANK(STOW_VIEW, rank, extents, uint64_t, data);
    view = STOW_SUBVIEW(view, dim, step < 0 ? 2 * count - 1 : 0, count, step);
    return APPLY_WITH_RANK(STOW_REBASE, rank, lowers, view);
}

static struct trial generate_random_trial(uint64_t *out, uint64_t *in, int rank, int column_major)
{
    struct trial t = {.uses_wrong_type = draw_one_in(10)};
    for (int dim = 0; dim < 4; dim++) {
        const int64_t extreme_index = draw_one_in(2) ? INT64_MAX - 16 : INT64_MIN + 16;
        t.first[dim] = draw_one_in(20)  ? extreme_index
                       : draw_one_in(3) ? generate_in_range(-3, 3)
                                        : generate_in_range(0, 1);
        t.end[dim] =
            t.first[dim] + (draw_one_in(20) ? generate_in_range(-1, 0) : generate_in_range(1, rank > 2 ? 3 : 5));
        t.index_offset[dim] = draw_one_in(4) ? generate_in_range(-3, 3) : 0;
    }
    t.out = generate_random_view(out, &t, rank, column_major, 0);
    t.in = generate_random_view(in, &t, rank, column_major, 1);
    return t;
}

struct result {
    uint64_t checksum, memory_hash, report_hash, report_count;
};

static void hash_report(stow_status status, const char *message, void *context)
{
    struct result *result = context;
    result->report_count++;
    result->report_hash = result->report_hash * 31 + status;
    while (*message)
        result->report_hash = result->report_hash * 31 + (unsigned char)*message++;
}

/* The element count of the output block. Views start well inside it, so an out-of-bounds write changes its hash. */
#define OUTPUT_LENGTH ((size_t)2048)

static struct result run_trial(int row, const struct trial *trial, uint64_t *out, int uses_stow_for)
{
    struct result result = {0};
    memset(out, 0, OUTPUT_LENGTH * sizeof *out);
    stow_set_error_handler(hash_report, &result);
    result.checksum = kernels[row].run(trial, uses_stow_for);
    stow_set_error_handler(NULL, NULL);
    for (size_t i = 0; i < OUTPUT_LENGTH; i++)
        result.memory_hash += out[i] * (2 * i + 1);
    return result;
}

static void compare_loop_forms(int row, int trial_count)
{
    uint64_t *out = STOW_NEW(stow_host(), "out", uint64_t, OUTPUT_LENGTH);
    uint64_t *in = STOW_NEW(stow_host(), "in", uint64_t, 4 * OUTPUT_LENGTH);
    int clean_count = 0;

    seed = (uint64_t)row + 1;
    for (size_t i = 0; i < 4 * OUTPUT_LENGTH; i++)
        in[i] = generate_random(&seed);
    for (int trial_index = 0; trial_index < trial_count; trial_index++) {
        const struct trial trial =
            generate_random_trial(out + 256, in + 256, kernels[row].rank, kernels[row].column_major);
        const struct result expected = run_trial(row, &trial, out, 0);
        const struct result actual = run_trial(row, &trial, out, 1);
        if (memcmp(&expected, &actual, sizeof expected) != 0)
            ck_abort_msg("trial %d differs: %d reports in plain loops, %d in STOW_FOR", trial_index,
                         (int)expected.report_count, (int)actual.report_count);
        clean_count += expected.report_count == 0;
    }
    /* Require at least 5% of trials with faults, and 5% without. */
    ck_assert_int_gt(clean_count, trial_count / 20);
    ck_assert_int_lt(clean_count, trial_count - trial_count / 20);
    assert_ok(stow_release(out));
    assert_ok(stow_release(in));
}

TEST_EACH(stow_for_matches_plain_loops, kernels)
{
    compare_loop_forms(row, TRIAL_COUNT);
}

SCENARIO(compare_reduced_trial_set)
{
    for (size_t row = 0; row < COUNT(kernels); row++)
        compare_loop_forms((int)row, TRIAL_COUNT / 10);
}

TEST(stow_for_matches_plain_loops_in_debug_mode)
{
    assert_clean(RUN(compare_reduced_trial_set, "", "STOWAGE_DEBUG=1"));
}
