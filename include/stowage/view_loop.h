/**
 * Private: the macro expansion of STOW_FOR. In outline, `STOW_FOR((i, a, b), STOW_HALO(T, u, 1), {...})` becomes:
 *
 *     const int64_t first = a, end = b;
 *     stow_window_ window = u, checked from first - 1 to end;
 *     if (stow_window_is_fast_(&window))
 *         for (int64_t at = first; at < end; at++) {
 *             const int64_t i = at;
 *             const stow_cursor_ u = {at, -1, 1, &window, .is_fast = 1};
 *             {...}
 *         }
 *     else
 *         the same loop, with .is_fast = 0
 *
 * The body is expanded twice, because compilers do not version a loop at -O2, or after OpenMP has outlined it. The body
 * cannot modify the index, the bounds or the cursor.
 */
#ifndef STOWAGE_VIEW_LOOP_H
#define STOWAGE_VIEW_LOOP_H

#include <stowage/view_cursor.h>

/* Preprocessor list utilities. */

#define STOW_UNPACK_(...) __VA_ARGS__
#define STOW_APPLY_(macro, ...) macro(__VA_ARGS__)
#define STOW_APPLY_INNER_(macro, ...) macro(__VA_ARGS__)
#define STOW_PASTE_(a, b, c) STOW_PASTE_IMPL_(a, b, c)
#define STOW_PASTE_IMPL_(a, b, c) a##b##c
#define STOW_LENGTH_(...) STOW_COUNT_(__VA_ARGS__, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)
#define STOW_THIRD_(...) STOW_THIRD_IMPL_(__VA_ARGS__)
#define STOW_THIRD_IMPL_(a, b, c, ...) c
#define STOW_COMMA_(...) ,
#define STOW_IF_PAREN_(x, yes, no) STOW_THIRD_(STOW_COMMA_ x, yes, no, 0)

/* Expands `op(c, n, item)` for each of up to eight items, with `n` counting down to 1. */
#define STOW_MAP_(join, op, c, ...) STOW_PASTE_(STOW_MAP, STOW_LENGTH_(__VA_ARGS__), _)(join, op, c, __VA_ARGS__)
#define STOW_FORWARDS_(a, b) a b
#define STOW_BACKWARDS_(a, b) b a
/* clang-format off */
#define STOW_MAP1_(join, op, c, a) op(c, 1, a)
#define STOW_MAP2_(join, op, c, a, ...) join(op(c, 2, a), STOW_MAP1_(join, op, c, __VA_ARGS__))
#define STOW_MAP3_(join, op, c, a, ...) join(op(c, 3, a), STOW_MAP2_(join, op, c, __VA_ARGS__))
#define STOW_MAP4_(join, op, c, a, ...) join(op(c, 4, a), STOW_MAP3_(join, op, c, __VA_ARGS__))
#define STOW_MAP5_(join, op, c, a, ...) join(op(c, 5, a), STOW_MAP4_(join, op, c, __VA_ARGS__))
#define STOW_MAP6_(join, op, c, a, ...) join(op(c, 6, a), STOW_MAP5_(join, op, c, __VA_ARGS__))
#define STOW_MAP7_(join, op, c, a, ...) join(op(c, 7, a), STOW_MAP6_(join, op, c, __VA_ARGS__))
#define STOW_MAP8_(join, op, c, a, ...) join(op(c, 8, a), STOW_MAP7_(join, op, c, __VA_ARGS__))
/* clang-format on */

/* Terminates an iteration over the sequence `(a)(b)(c)` by two macros that expand to each other's name. */
#define STOW_ITERATE_(...) STOW_ITERATE_IMPL_(__VA_ARGS__)
#define STOW_ITERATE_IMPL_(...) __VA_ARGS__##END_

/*
 * Argument parsing. Ranges and views are parenthesized, and are consumed one at a time until the body's opening brace.
 * The body may contain commas, so one is appended to make every body span several arguments.
 */

#define STOW_FOR_(order, ...) STOW_START_(order, __VA_ARGS__(void) 0, (void)0)
#define STOW_START_(order, x, ...) \
    STOW_IF_PAREN_(x, STOW_START_DEFAULT_, STOW_START_WITH_OPTIONS_)(order, x, __VA_ARGS__)
#define STOW_START_DEFAULT_(order, ...) STOW_START_WITH_OPTIONS_(order, STOW_LOOP_, STOW_EMPTY_, (), __VA_ARGS__)
#define STOW_START_WITH_OPTIONS_(order, loop, directive_macro, directive, ...) \
    STOW_PARSE1_((order, loop, directive_macro, directive), ((), ), __VA_ARGS__)
/* clang-format off */
#define STOW_PARSE1_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE2_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE2_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE3_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE3_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE4_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE4_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE5_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE5_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE6_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE6_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE7_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE7_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE8_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE8_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE9_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE9_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE10_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE10_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE11_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE11_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE12_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE12_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE13_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE13_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE14_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE14_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE15_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE15_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE16_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE16_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE17_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE17_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE18_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE18_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE19_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE19_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE20_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE20_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE21_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE21_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE22_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE22_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE23_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE23_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE24_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE24_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE25_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE25_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE26_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE26_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE27_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE27_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE28_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE28_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE29_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE29_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE30_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE30_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE31_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE31_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_PARSE32_, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
#define STOW_PARSE32_(options, lists, item, x, ...) STOW_IF_PAREN_(x, STOW_FOR_TAKES_AT_MOST_32_RANGES_AND_VIEWS, STOW_EMIT_)(options, STOW_ADD_ITEM_(lists, item), x, __VA_ARGS__)
/* clang-format on */

/* Appends `item` to `lists`, which is ((, range, range), (view)(view)). A range has three elements, a view four. */
#define STOW_ADD_ITEM_(lists, item) \
    STOW_APPLY_(STOW_PASTE_(STOW_ADD_ITEM_OF_, STOW_LENGTH_ item, _), item, STOW_UNPACK_ lists)
#define STOW_ADD_ITEM_OF_3_(item, ranges, views) ((STOW_UNPACK_ ranges, item), views)
#define STOW_ADD_ITEM_OF_4_(item, ranges, views) (ranges, views item)

/*
 * A view is (element size, name, rank, (dimension, ...)); a dimension is (center, first, end, from, to, is_indirect).
 */
#define STOW_HALO_(T, view, width)                                                                                  \
    (sizeof(T), view, stow_rank_,                                                                                   \
     (STOW_AXIS_(0, width), STOW_AXIS_(1, width), STOW_AXIS_(2, width), STOW_AXIS_(3, width), STOW_AXIS_(4, width), \
      STOW_AXIS_(5, width), STOW_AXIS_(6, width), STOW_AXIS_(7, width)))
#define STOW_AXIS_(n, width) (stow_point_[n], stow_firsts_[n], stow_ends_[n], -STOW_CAST(int, width), width, 0)
#define STOW_REACH_(T, view, ...) \
    (sizeof(T), view, STOW_LENGTH_(__VA_ARGS__), (STOW_MAP_(STOW_JOIN_COMMA_, STOW_DIMENSION_, 0, __VA_ARGS__)))
#define STOW_JOIN_COMMA_(a, b) a, b
#define STOW_DIMENSION_(c, n, x) STOW_IF_PAREN_(x, STOW_DIMENSION_IN_PARTS_, STOW_DIMENSION_AT_)(x)
#define STOW_DIMENSION_AT_(index) STOW_DIMENSION_OF_3_(index, 0, 0)
#define STOW_DIMENSION_IN_PARTS_(x) STOW_PASTE_(STOW_DIMENSION_OF_, STOW_LENGTH_ x, _) x
#define STOW_DIMENSION_OF_2_(from, to) (0, 0, 1, from, to, 0)
/* `index` is pasted on both sides, so only the name of a loop index compiles. */
#define STOW_DIMENSION_OF_3_(index, from, to) \
    (stow_##index##_at_, stow_##index##_first_, stow_##index##_end_, from, to, 0)
#define STOW_DIMENSION_OF_6_(...) (__VA_ARGS__)

/* Code generated for each range. */

#define STOW_ON_RANGE_(op, n, range) STOW_APPLY_INNER_(op, n, STOW_UNPACK_ range)
#define STOW_RANGES_(join, op, ...) STOW_MAP_(join, STOW_ON_RANGE_, op, __VA_ARGS__)

/*
 * Shadows `index` with a type, so that a bound that uses it fails to compile even if an outer variable has that name.
 */
#define STOW_SHADOW_INDEX_(n, index, first, end) typedef struct stow_bounds_cannot_use_an_index index STOW_UNUSED_;
#define STOW_BOUNDS_(n, index, first, end) \
    const int64_t stow_##index##_first_ = STOW_INDEX_(first), stow_##index##_end_ = STOW_INDEX_(end);
#define STOW_FIRST_(n, index, first, end) stow_##index##_first_,
#define STOW_END_(n, index, first, end) stow_##index##_end_,
#define STOW_CENTER_(n, index, first, end) stow_##index##_at_,
#define STOW_DECLARE_INDEX_(n, index, first, end) const int64_t index STOW_UNUSED_ = stow_##index##_at_;
#define STOW_LOOP_(n, index, first, end)                                                               \
    for (int64_t stow_##index##_at_ = stow_##index##_first_; stow_##index##_at_ < stow_##index##_end_; \
         stow_##index##_at_++)

#if defined(__CUDACC__) || defined(__HIPCC__)
#define STOW_DEPTH_(n) (stow_column_major_ ? stow_rank_ - (n) : (n) - 1)
#define STOW_GRID_LOOP_(n, index, first, end)                                                                \
    for (int64_t stow_##index##_at_ = stow_grid_advance_index_(stow_##index##_first_, stow_##index##_end_,   \
                                                               stow_grid_get_thread_index_(STOW_DEPTH_(n))); \
         stow_##index##_at_ < stow_##index##_end_;                                                           \
         stow_##index##_at_ =                                                                                \
             stow_grid_advance_index_(stow_##index##_at_, stow_##index##_end_, stow_grid_get_size_(STOW_DEPTH_(n))))

/* Depth 0, the innermost loop, maps to the grid's x. Every thread runs all iterations of a loop deeper than 2. */
static inline __device__ uint64_t stow_grid_get_thread_index_(int depth)
{
    return depth == 0   ? STOW_UNSIGNED_(blockIdx.x) * blockDim.x + threadIdx.x
           : depth == 1 ? STOW_UNSIGNED_(blockIdx.y) * blockDim.y + threadIdx.y
           : depth == 2 ? STOW_UNSIGNED_(blockIdx.z) * blockDim.z + threadIdx.z
                        : 0;
}

static inline __device__ uint64_t stow_grid_get_size_(int depth)
{
    return depth == 0   ? STOW_UNSIGNED_(gridDim.x) * blockDim.x
           : depth == 1 ? STOW_UNSIGNED_(gridDim.y) * blockDim.y
           : depth == 2 ? STOW_UNSIGNED_(gridDim.z) * blockDim.z
                        : 1;
}

/* Returns `at + step` clamped to `end`, which prevents overflow. */
static inline __device__ int64_t stow_grid_advance_index_(int64_t at, int64_t end, uint64_t step)
{
    return at < end && step < STOW_UNSIGNED_(end) - STOW_UNSIGNED_(at) ? at + STOW_SIGNED_(step) : end;
}
#endif

/* Code generated for each view. */

#ifdef __cplusplus
#define STOW_STATIC_ASSERT_(condition, message) static_assert(condition, message)
#else
#define STOW_STATIC_ASSERT_(condition, message) __extension__ _Static_assert(condition, message)
#endif

#define STOW_OPEN_A_(...) STOW_OPEN_(__VA_ARGS__) STOW_OPEN_B_
#define STOW_OPEN_B_(...) STOW_OPEN_(__VA_ARGS__) STOW_OPEN_A_
#define STOW_OPEN_A_END_
#define STOW_OPEN_B_END_
#define STOW_OPEN_(size, view, rank, dims)                                                                           \
    enum {                                                                                                           \
        stow_##view##_nested_ = !stow_has_directive_ && STOW_IS_CURSOR_(view)                                        \
    };                                                                                                               \
    stow_window_ stow_##view##_window_;                                                                              \
    stow_window_open_(&stow_##view##_window_, stow_##view##_nested_,                                                 \
                      STOW_DISPATCH_(is_validated, view, size, rank, stow_column_major_), STOW_ADDRESS_(view), size, \
                      rank);                                                                                         \
    STOW_MAP_(STOW_FORWARDS_, STOW_CHECK_DIMENSION_,                                                                 \
              (stow_##view##_window_, stow_##view##_nested_, rank, STOW_LENGTH_ dims), STOW_UNPACK_ dims)            \
    stow_fast_ &= stow_window_is_fast_(&stow_##view##_window_, stow_##view##_nested_);
#define STOW_CHECK_DIMENSION_(c, n, dim) STOW_APPLY_INNER_(STOW_CHECK_PARTS_, STOW_UNPACK_ c, n, STOW_UNPACK_ dim)
#define STOW_CHECK_PARTS_(window, is_nested, rank, length, n, center, first, end, from, to, is_indirect)             \
    STOW_STATIC_ASSERT_(STOW_CAST(int, from) <= STOW_CAST(int, to),                                                  \
                        "offsets must be constants, with the lower first");                                          \
    stow_fast_ &= stow_window_check_dim_(&(window), is_nested, rank, stow_column_major_, (length) - (n), first, end, \
                                         STOW_CAST(int, from), STOW_CAST(int, to), is_indirect);

#define STOW_CURSOR_A_(...) STOW_CURSOR_(__VA_ARGS__) STOW_CURSOR_B_
#define STOW_CURSOR_B_(...) STOW_CURSOR_(__VA_ARGS__) STOW_CURSOR_A_
#define STOW_CURSOR_A_END_
#define STOW_CURSOR_B_END_
#define STOW_CURSOR_(size, view, rank, dims)                                                                           \
    const stow_cursor_ view STOW_UNUSED_ = {{STOW_MAP_(STOW_FORWARDS_, STOW_CURSOR_DIMENSION_, 0, STOW_UNPACK_ dims)}, \
                                            stow_window_get_view_(&stow_##view##_window_, stow_##view##_nested_),      \
                                            size,                                                                      \
                                            stow_in_fast_copy_ || stow_##view##_window_.covers_range,                  \
                                            rank,                                                                      \
                                            stow_column_major_,                                                        \
                                            stow_in_fast_copy_};
#define STOW_CURSOR_DIMENSION_(c, n, dim) STOW_CURSOR_PARTS_ dim
#define STOW_CURSOR_PARTS_(center, first, end, from, to, is_indirect) \
    {center, STOW_CAST(int, from), STOW_CAST(int, to), is_indirect},

/* The complete loop nest. */

#define STOW_EMPTY_(...)
#define STOW_DIRECTIVE_(...) STOW_GROUP_IF_TARGET_(STOW_SKIP_##__VA_ARGS__, 0) _Pragma(#__VA_ARGS__)

/*
 * With `nowait`, a target region would read the windows after their lifetime ends. A directive that starts with `omp
 * target` is therefore wrapped in a task group, which waits for that region only.
 */
#define STOW_SKIP_omp
#define STOW_GROUP_IF_TARGET_(...) STOW_GROUP_IF_FIRST_(__VA_ARGS__)
#define STOW_GROUP_IF_FIRST_(directive, ...) STOW_THIRD_(STOW_PROBE_##directive, STOW_GROUP_, STOW_EMPTY_, 0)()
#define STOW_PROBE_target ,
#define STOW_GROUP_() _Pragma("omp taskgroup")

#define STOW_MAY_SHADOW_ _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wshadow\"")
#define STOW_MAY_NOT_SHADOW_ _Pragma("GCC diagnostic pop")
#define STOW_COLUMN_MAJOR_IF_STOW_FORWARDS_ 0
#define STOW_COLUMN_MAJOR_IF_STOW_BACKWARDS_ 1
#define STOW_DIRECTIVE_IF_STOW_EMPTY_ 0
#define STOW_DIRECTIVE_IF_STOW_DIRECTIVE_ 1
#define STOW_REST_(first, ...) (__VA_ARGS__)

#define STOW_EMIT_(options, lists, ...) STOW_EMIT_UNPACKED_(STOW_UNPACK_ options, STOW_UNPACK_ lists, __VA_ARGS__)
#define STOW_EMIT_UNPACKED_(...) STOW_EMIT_LISTS_(__VA_ARGS__)
#define STOW_EMIT_LISTS_(order, loop, directive_macro, directive, ranges, views, ...) \
    STOW_NEST_(order, loop, directive_macro, directive, STOW_REST_ ranges, views, __VA_ARGS__)

/* NOLINTBEGIN(bugprone-branch-clone): the copies differ in a constant */
#define STOW_NEST_(order, loop, directive_macro, directive, ranges, views, ...)                     \
    do {                                                                                            \
        STOW_MAY_SHADOW_                                                                            \
        enum {                                                                                      \
            stow_rank_ = STOW_LENGTH_ ranges,                                                       \
            stow_column_major_ = STOW_COLUMN_MAJOR_IF_##order,                                      \
            stow_has_directive_ = STOW_DIRECTIVE_IF_##directive_macro                               \
        };                                                                                          \
        STOW_RANGES_(STOW_FORWARDS_, STOW_SHADOW_INDEX_, STOW_UNPACK_ ranges)                       \
        STOW_RANGES_(STOW_FORWARDS_, STOW_BOUNDS_, STOW_UNPACK_ ranges)                             \
        const int64_t stow_firsts_[STOW_MAX_RANK] STOW_UNUSED_ = {                                  \
            STOW_RANGES_(STOW_FORWARDS_, STOW_FIRST_, STOW_UNPACK_ ranges)};                        \
        const int64_t stow_ends_[STOW_MAX_RANK] STOW_UNUSED_ = {                                    \
            STOW_RANGES_(STOW_FORWARDS_, STOW_END_, STOW_UNPACK_ ranges)};                          \
        int stow_fast_ = 1;                                                                         \
        STOW_ITERATE_(STOW_OPEN_A_ views)                                                           \
        STOW_MAY_NOT_SHADOW_                                                                        \
        if (__builtin_expect(stow_fast_, 1)) {                                                      \
            STOW_LOOP_COPY_(1, order, loop, directive_macro, directive, ranges, views, __VA_ARGS__) \
        } else {                                                                                    \
            STOW_LOOP_COPY_(0, order, loop, directive_macro, directive, ranges, views, __VA_ARGS__) \
        }                                                                                           \
    } while (0)
/* NOLINTEND(bugprone-branch-clone) */

#define STOW_LOOP_COPY_(fast, order, loop, directive_macro, directive, ranges, views, ...) \
    STOW_MAY_SHADOW_                                                                       \
    directive_macro directive STOW_RANGES_(order, loop, STOW_UNPACK_ ranges)               \
    {                                                                                      \
        enum {                                                                             \
            stow_in_fast_copy_ = fast                                                      \
        };                                                                                 \
        const int64_t stow_point_[STOW_MAX_RANK] STOW_UNUSED_ = {                          \
            STOW_RANGES_(STOW_FORWARDS_, STOW_CENTER_, STOW_UNPACK_ ranges)};              \
        STOW_RANGES_(STOW_FORWARDS_, STOW_DECLARE_INDEX_, STOW_UNPACK_ ranges)             \
        STOW_ITERATE_(STOW_CURSOR_A_ views)                                                \
        STOW_MAY_NOT_SHADOW_                                                               \
        __VA_ARGS__;                                                                       \
    }

#endif
