/**
 * Private: the checks that STOW_FOR makes before a loop, and how STOW_AT uses their results.
 *
 * Before the loop, each listed view is copied into a window and checked against the iteration range. In each iteration
 * a cursor shadows the view's name. The cursor stores the current indices and, as constants, the offsets that were
 * checked around them, so the compiler can prove that `i + 1` needs no check. Any other index is checked individually.
 */
#ifndef STOWAGE_VIEW_CURSOR_H
#define STOWAGE_VIEW_CURSOR_H

#include <stowage/view_inline.h>

/* GCC treats __builtin_expect as 90% probable, and would lay the loop out for its fault path. */
#if __GNUC__ >= 9 && !defined(__NVCC__) && !defined(__NVCOMPILER)
#define STOW_LIKELY_(condition) __builtin_expect_with_probability(condition, 1, 0.9999)
#else
#define STOW_LIKELY_(condition) __builtin_expect(condition, 1)
#endif

typedef struct stow_window_ {
    stow_view copy;
    const stow_view *shared; /* Replaces `copy` in a nested loop. It points to the outer window's copy. */
    int is_validated;        /* An outer fast loop has checked everything except the index ranges. */
    int covers_range;        /* The rank and element size match, and every declared index is in bounds. */
} stow_window_;

typedef struct stow_cursor_dim_ {
    int64_t center;
    int64_t from, to;    /* Inclusive offsets from `center`. */
    int64_t is_indirect; /* Set for STOW_ANY: each index is compared with the extent. */
} stow_cursor_dim_;

#ifdef __cplusplus
/* Points to a window's view. A copy of the pointer, as in a lambda, may outlive the loop, so it copies the view. */
class stow_view_pointer_
{
  public:
    STOW_MEMBER_ stow_view_pointer_(const stow_view *view) : view_(view)
    {
    }
    STOW_MEMBER_ stow_view_pointer_(const stow_view_pointer_ &other) : view_(&copy_), copy_(*other.view_)
    {
    }
    stow_view_pointer_ &operator=(const stow_view_pointer_ &) = delete;
    STOW_MEMBER_ operator const stow_view *() const
    {
        return view_;
    }
    STOW_MEMBER_ const stow_view *operator->() const
    {
        return view_;
    }

  private:
    const stow_view *view_;
    stow_view copy_; /* Initialized only by the copy constructor. */
};
#else
typedef const stow_view *stow_view_pointer_;
#endif

typedef struct stow_cursor_ {
    stow_cursor_dim_ dims[STOW_MAX_RANK]; /* Must be the first member, as in stow_view: see STOW_ADDRESS_. */
    stow_view_pointer_ view;
    size_t element_size;
    int covers_range;
    int rank;
    int column_major;
    int is_fast; /* Set in the copy of the body that runs if stow_window_is_fast_() is true for every view. */
#ifdef __cplusplus
    STOW_MEMBER_ operator const stow_view &() const
    {
        return *view;
    }
#endif
} stow_cursor_;

/* Distinguishes the types by the size of a dimension: four words in a cursor, three in a view. */
#define STOW_IS_CURSOR_(view) (sizeof((view).dims[0]) != sizeof(stow_view_dim))

/* Marks `view` stale if its block was released or reallocated, so that every access through it is reported. */
STOW_ALWAYS_INLINE_ void stow_view_mark_if_stale_(stow_view *view STOW_UNUSED_)
{
#if !defined(STOW_ON_GPU_) && !defined(STOW_NO_BOUNDS_CHECK)
    if (view->source.usable && !stow_is_on_gpu_() && !view->source.usable(view->source.block, view->source.id, 0))
        view->watch = STOW_VIEW_STALE;
#endif
}

/* Tests whether an enclosing fast loop has validated the layout. That is possible only for a cursor. */
STOW_ALWAYS_INLINE_ int stow_view_is_validated_(const stow_view *view STOW_UNUSED_, size_t element_size STOW_UNUSED_,
                                                int rank STOW_UNUSED_, int column_major STOW_UNUSED_)
{
    return 0;
}

STOW_ALWAYS_INLINE_ int stow_cursor_is_validated_(const stow_cursor_ *cursor, size_t element_size, int rank,
                                                  int column_major)
{
    return cursor->is_fast && cursor->element_size == element_size && cursor->rank == rank &&
           cursor->column_major == column_major;
}

/* A nested loop may start once per short row, so it neither copies `view` nor looks up its block. */
STOW_ALWAYS_INLINE_ void stow_window_open_(stow_window_ *window, int is_nested, int is_validated, const stow_view *view,
                                           size_t element_size, int rank)
{
    window->is_validated = is_nested && is_validated;
    window->covers_range = window->is_validated || (view->element_size == element_size && view->rank == rank);
    if (is_nested) {
        window->shared = view;
    } else {
        window->copy = *view;
        stow_view_mark_if_stale_(&window->copy);
    }
}

STOW_ALWAYS_INLINE_ const stow_view *stow_window_get_view_(const stow_window_ *window, int is_nested)
{
    return is_nested ? window->shared : &window->copy;
}

/*
 * Tests that dimension `dim` contains every index from `first + from` to `end - 1 + to`. The valid center range does
 * not depend on `first` or `end`, so a nested loop needs only two comparisons. The bounds of that range may wrap. Then
 * either both wrap, as the indices do, or they cross and the test fails.
 */
STOW_ALWAYS_INLINE_ int stow_view_covers_range_(const stow_view *view, int dim, int64_t first, int64_t end,
                                                int64_t from, int64_t to)
{
    const uint64_t lower = STOW_UNSIGNED_(view->dims[dim].lower);
    const uint64_t extent = STOW_UNSIGNED_(view->dims[dim].extent);

    return extent >= STOW_UNSIGNED_(to - from) && first >= STOW_SIGNED_(lower - STOW_UNSIGNED_(from)) &&
           end <= STOW_SIGNED_(lower + extent - STOW_UNSIGNED_(to));
}

STOW_ALWAYS_INLINE_ int stow_is_contiguous_dim_(int dim, int rank, int column_major)
{
    return dim == (column_major ? 0 : rank - 1);
}

/* Checks the declared indices of dimension `dim`. Returns whether its layout allows the fast copy of the body. */
STOW_ALWAYS_INLINE_ int stow_window_check_dim_(stow_window_ *window, int is_nested, int rank, int column_major, int dim,
                                               int64_t first, int64_t end, int64_t from, int64_t to, int is_indirect)
{
    const stow_view *view = stow_window_get_view_(window, is_nested);

    if (dim >= rank)
        return 1;
    window->covers_range =
        window->covers_range && (is_indirect || STOW_LIKELY_(stow_view_covers_range_(view, dim, first, end, from, to)));
    return (!is_indirect || view->dims[dim].lower == 0) &&
           (window->is_validated || !stow_is_contiguous_dim_(dim, rank, column_major) || view->dims[dim].stride == 1);
}

STOW_ALWAYS_INLINE_ int stow_window_is_fast_(const stow_window_ *window STOW_UNUSED_, int is_nested STOW_UNUSED_)
{
#ifdef STOW_NO_BOUNDS_CHECK
    return 1;
#else
    return window->covers_range &&
           (window->is_validated || stow_view_get_watch_flags_(stow_window_get_view_(window, is_nested)) == 0);
#endif
}

STOW_ALWAYS_INLINE_ int stow_cursor_is_prechecked_(const stow_cursor_ *cursor, int count, int dim, int64_t index)
{
    const stow_cursor_dim_ *checked_range = &cursor->dims[dim];

    return dim >= count || checked_range->is_indirect ||
           STOW_UNSIGNED_(index) - STOW_UNSIGNED_(checked_range->center) - STOW_UNSIGNED_(checked_range->from) <=
               STOW_UNSIGNED_(checked_range->to) - STOW_UNSIGNED_(checked_range->from);
}

STOW_ALWAYS_INLINE_ uint64_t stow_cursor_get_position_(const stow_cursor_ *cursor, int dim, int64_t index)
{
    return cursor->is_fast && cursor->dims[dim].is_indirect ? STOW_UNSIGNED_(index)
                                                            : stow_view_get_position_(cursor->view, dim, index);
}

STOW_ALWAYS_INLINE_ int stow_cursor_is_in_bounds_(const stow_cursor_ *cursor, int count, int dim, int64_t index)
{
    return dim >= count || !cursor->dims[dim].is_indirect ||
           STOW_LIKELY_(stow_cursor_get_position_(cursor, dim, index) < STOW_UNSIGNED_(cursor->view->dims[dim].extent));
}

STOW_ALWAYS_INLINE_ int64_t stow_cursor_get_offset_(const stow_cursor_ *cursor, int count, int dim, int64_t index)
{
    if (dim >= count)
        return 0;
    const stow_view_dim *dimension = &cursor->view->dims[dim];
    const int64_t position = cursor->is_fast && cursor->dims[dim].is_indirect ? index : index - dimension->lower;

    return cursor->is_fast && stow_is_contiguous_dim_(dim, cursor->rank, cursor->column_major)
               ? position
               : position * dimension->stride;
}

STOW_ALWAYS_INLINE_ void *stow_cursor_index_unchecked_(const stow_cursor_ *cursor, size_t element_size,
                                                       STOW_LIST_PARAMETERS_)
{
    return stow_get_element_address_(cursor->view->data, element_size,
                                     STOW_FOLD_DIMS_(stow_cursor_get_offset_, +, cursor));
}

/*
 * In C, clang would pass the window itself to the slow path and so keep it in memory, and a large body would reload the
 * strides in every iteration. Passing a copy keeps the window in registers.
 */
STOW_ALWAYS_INLINE_ void *stow_window_handle_fault_(const stow_view *view, size_t element_size, STOW_LIST_PARAMETERS_,
                                                    const char *file, int line)
{
    const stow_view copy = *view;

    return stow_view_handle_fault_(copy, STOW_VIEW_OP_AT, element_size, STOW_LIST_ARGUMENTS_, file, line);
}

/* Reports an invalid index in the fast copy of the body, where no view is watched. */
STOW_ALWAYS_INLINE_ void *stow_cursor_handle_fault_(const stow_view *view, size_t element_size, STOW_LIST_PARAMETERS_,
                                                    const char *file, int line)
{
    void *sink = stow_window_handle_fault_(view, element_size, STOW_LIST_ARGUMENTS_, file, line);
#ifdef STOW_NO_CONTINUE
    __builtin_unreachable();
#endif
    return sink;
}

STOW_ALWAYS_INLINE_ void *stow_cursor_index_checked_(const stow_cursor_ *cursor, size_t element_size,
                                                     STOW_LIST_PARAMETERS_, const char *file, int line)
{
    const stow_view *view = cursor->view;
    const int matches_declaration = element_size == cursor->element_size && count == cursor->rank;

    if (!cursor->is_fast) {
        if (__builtin_expect(matches_declaration && cursor->covers_range &&
                                 STOW_FOLD_DIMS_(stow_cursor_is_prechecked_, &&, cursor) &&
                                 STOW_FOLD_DIMS_(stow_cursor_is_in_bounds_, &&, cursor) &&
                                 (view->watch == 0 || stow_view_is_usable_(view)),
                             1)) {
            return stow_cursor_index_unchecked_(cursor, element_size, STOW_LIST_ARGUMENTS_);
        }
        if (__builtin_expect(stow_view_has_layout_(view, element_size, count) &&
                                 STOW_FOLD_DIMS_(stow_view_is_in_bounds_, &&, view),
                             1)) {
            return stow_view_index_unchecked_(view, element_size, STOW_LIST_ARGUMENTS_);
        }
        return stow_window_handle_fault_(view, element_size, STOW_LIST_ARGUMENTS_, file, line);
    }
    if (matches_declaration && STOW_FOLD_DIMS_(stow_cursor_is_prechecked_, &&, cursor)) {
        if (STOW_FOLD_DIMS_(stow_cursor_is_in_bounds_, &&, cursor))
            return stow_cursor_index_unchecked_(cursor, element_size, STOW_LIST_ARGUMENTS_);
    } else if (__builtin_expect(matches_declaration && STOW_FOLD_DIMS_(stow_view_is_in_bounds_, &&, view), 1)) {
        return stow_cursor_index_unchecked_(cursor, element_size, STOW_LIST_ARGUMENTS_);
    }
    return stow_cursor_handle_fault_(view, element_size, STOW_LIST_ARGUMENTS_, file, line);
}

/*
 * STOW_ADDRESS_ returns the address of a view, or of a cursor's view. STOW_DISPATCH_(operation, view) calls
 * stow_view_OPERATION_() or stow_cursor_OPERATION_(). Neither copies `view`, which may be a function's result. In C
 * such a result has no address, but its first member is an array, which does.
 */
#ifdef __cplusplus
#define STOW_ADDRESS_(view) stow_view_get_address_(view)
#define STOW_VIEW_VALUE_(view) (view)
#define STOW_DISPATCH_(operation, view, ...) stow_dispatch_##operation##_(view, __VA_ARGS__)

STOW_ALWAYS_INLINE_ const stow_view *stow_view_get_address_(const stow_view &view)
{
    return &view;
}

#define STOW_OVERLOADS_(type, prefix)                                                                         \
    STOW_ALWAYS_INLINE_ int stow_dispatch_is_validated_(const type &operand, size_t element_size, int rank,   \
                                                        int column_major)                                     \
    {                                                                                                         \
        return prefix##is_validated_(&operand, element_size, rank, column_major);                             \
    }                                                                                                         \
    STOW_ALWAYS_INLINE_ void *stow_dispatch_index_unchecked_(const type &operand, size_t element_size,        \
                                                             STOW_LIST_PARAMETERS_)                           \
    {                                                                                                         \
        return prefix##index_unchecked_(&operand, element_size, STOW_LIST_ARGUMENTS_);                        \
    }                                                                                                         \
    STOW_ALWAYS_INLINE_ void *stow_dispatch_index_checked_(const type &operand, size_t element_size,          \
                                                           STOW_LIST_PARAMETERS_, const char *file, int line) \
    {                                                                                                         \
        return prefix##index_checked_(&operand, element_size, STOW_LIST_ARGUMENTS_, file, line);              \
    }
extern "C++" {
STOW_OVERLOADS_(stow_view, stow_view_)
STOW_OVERLOADS_(stow_cursor_, stow_cursor_)
}
#else
#define STOW_SELECT_BY_TYPE_(view, for_cursor, for_view) \
    (__extension__ _Generic((view), stow_cursor_: (for_cursor), default: (for_view)))
#define STOW_ADDRESS_(view) STOW_SELECT_BY_TYPE_(view, stow_cursor_get_view_, stow_view_get_address_)((view).dims)
#define STOW_VIEW_VALUE_(view) STOW_SELECT_BY_TYPE_(view, stow_cursor_get_value_, stow_view_get_value_)(view)
#define STOW_DISPATCH_(operation, view, ...)                                          \
    STOW_SELECT_BY_TYPE_(view, stow_cursor_##operation##_, stow_view_##operation##_)( \
        STOW_SELECT_BY_TYPE_(view, stow_cursor_get_address_, stow_view_get_address_)((view).dims), __VA_ARGS__)

STOW_ALWAYS_INLINE_ const stow_view *stow_view_get_address_(const stow_view_dim *dims)
{
    return (const stow_view *)dims;
}

STOW_ALWAYS_INLINE_ const stow_cursor_ *stow_cursor_get_address_(const stow_cursor_dim_ *dims)
{
    return (const stow_cursor_ *)dims;
}

STOW_ALWAYS_INLINE_ const stow_view *stow_cursor_get_view_(const stow_cursor_dim_ *dims)
{
    return stow_cursor_get_address_(dims)->view;
}

/* These take values, because in a target region clang rejects a member of a call's result. */
STOW_ALWAYS_INLINE_ stow_view stow_view_get_value_(stow_view view)
{
    return view;
}

STOW_ALWAYS_INLINE_ stow_view stow_cursor_get_value_(stow_cursor_ cursor)
{
    return *cursor.view;
}
#endif

#endif
