/**
 * Bounds-checked arrays of rank 1 to 8.
 *
 *     stow_view v = STOW_VIEW(double, u, nx, ny);
 *     STOW_AT(double, v, i, j) = 0.0;
 *
 * A view is a value that can be copied, or passed to a target region or kernel. It owns no reference to its block and
 * needs no cleanup.
 *
 * Extents and indices may have any integer type and are converted to int64_t, so `i - 1` with an `unsigned i` of 0 is
 * index 4294967295. A floating-point index does not compile. Dimensions are numbered from 0. Each macro evaluates each
 * argument once.
 *
 * Every fault is a misuse, STOW_ERR_BOUNDS unless stated otherwise. If the run continues, a macro that creates or
 * derives a view returns an invalid view, which has rank 0 and rejects every index. A report gives the block's current
 * label or, once its record is reused, the label at the view's creation, truncated to 47 bytes.
 *
 * Offloading restrictions:
 *   - Directly inside a target region, clang may reject a member of a call's result. Take the address of the element
 *     first, and in C store a derived view in a variable before indexing it.
 *   - In a file compiled with OpenMP, indexing a zero-initialized view prints and traps, regardless of settings.
 *   - With GCC or nvc++ offloading, a fault on the device prints and traps.
 */
#ifndef STOWAGE_VIEW_H
#define STOWAGE_VIEW_H

#include <stowage/view_loop.h>

/**
 * Creates a row-major view of the T elements at `ptr` with the given extents. The last index is contiguous.
 *
 * `ptr` may be an interior pointer. It is a fault if the view exceeds the rest of the block, an extent is negative, the
 * size overflows, `ptr` is NULL and the view is not empty, or the block was released (STOW_ERR_RELEASED). The size of
 * untracked memory is not verified, but indices into it are still checked.
 *
 * Host only. It never accesses the data. The first view in a GPU space allocates a stow_view_mailbox.
 */
#define STOW_VIEW(T, ptr, ...) stow_view_create_(ptr, sizeof(T), 0, STOW_LIST_(__VA_ARGS__), __FILE__, __LINE__)

/** Like STOW_VIEW(), in column-major (Fortran) order: the first index is contiguous. */
#define STOW_VIEW_COLUMN_MAJOR(T, ptr, ...) \
    stow_view_create_(ptr, sizeof(T), 1, STOW_LIST_(__VA_ARGS__), __FILE__, __LINE__)

/**
 * Returns the element at the given indices, as an lvalue of type T.
 *
 * An out-of-range index, a wrong index count or a wrong sizeof(T) is reported, and never accesses the block. If the run
 * continues, the access is redirected to zeroed thread-local storage. On a GPU the kernel traps. In debug mode a valid
 * index is also reported if the block was released or reallocated, or if the host indexes device memory.
 *
 * Two macros, defined before this header, trade safety for speed. Files that differ in them can share views.
 *   - STOW_NO_CONTINUE aborts after a fault even if the handler returns, which makes STOW_SPAN() cheaper. The handler
 *     may still exit by longjmp or an exception.
 *   - STOW_NO_BOUNDS_CHECK removes index checks. Creating, deriving and carving views remain checked.
 */
#ifdef STOW_NO_BOUNDS_CHECK
#define STOW_AT(T, view, ...) \
    (STOW_CAST(__typeof__(T) *, STOW_DISPATCH_(index_unchecked, view, sizeof(T), STOW_LIST_(__VA_ARGS__)))[0])
#else
#define STOW_AT(T, view, ...)   \
    (STOW_CAST(__typeof__(T) *, \
               STOW_DISPATCH_(index_checked, view, sizeof(T), STOW_LIST_(__VA_ARGS__), __FILE__, __LINE__))[0])
#endif

/**
 * A loop nest that checks its views once, and then runs as fast as unchecked indexing.
 *
 *     STOW_FOR((i, 1, nx - 1), (j, 1, ny - 1), STOW_USE(double, out), STOW_HALO(double, in, 1), {
 *         STOW_AT(double, out, i, j) = STOW_AT(double, in, i - 1, j) + STOW_AT(double, in, i, j);
 *     });
 *
 * The arguments are, in order, with at most 32 ranges and views in total:
 *   - optionally STOW_PRAGMA() or STOW_GRID;
 *   - one to eight ranges `(index, first, end)`, outermost first. Each declares a const int64_t that iterates over
 *     [first, end). The bounds are evaluated once, and cannot use another range's index;
 *   - the views, each named by a variable: STOW_USE(), STOW_HALO(), STOW_REACH() or STOW_SPAN();
 *   - the body, in braces. It is compiled twice, so it cannot contain a label or static variable, and a directive must
 *     be written with _Pragma. `break`, `continue` and `return` behave as in plain loops.
 *
 * The view list affects only speed. An access outside the declared indices is checked individually, and faults are
 * reported as in plain loops. If a listed view is too small, is not contiguous in the innermost dimension, or is a span
 * with a nonzero lower bound, the loop runs a slower copy of the body that does not vectorize. Every access through a
 * listed view whose block was released or reallocated before the loop is STOW_ERR_RELEASED.
 */
#define STOW_FOR(...) STOW_FOR_(STOW_FORWARDS_, __VA_ARGS__)

/** STOW_FOR() for column-major views: the first range is the innermost loop. */
#define STOW_FOR_COLUMN_MAJOR(...) STOW_FOR_(STOW_BACKWARDS_, __VA_ARGS__)

/**
 * Applies a directive such as `omp parallel for` to the nest, after the views are checked. Any clause except
 * default(none) is allowed. A target region is waited for even with `nowait`. With `omp simd`, clang needs
 * -Wno-pass-failed.
 */
#define STOW_PRAGMA(...) STOW_LOOP_, STOW_DIRECTIVE_, (__VA_ARGS__)

/**
 * In a CUDA or HIP kernel, distributes the three innermost loops over the grid's x, y and z. A grid of any size covers
 * all iterations, but it must not have more dimensions than the nest.
 */
#define STOW_GRID STOW_GRID_LOOP_, STOW_EMPTY_, ()

/** Lists a view of T that the body indexes with the loop indices, in the order of their ranges. */
#define STOW_USE(T, view) STOW_HALO_(T, view, 0)

/** Like STOW_USE(), with offsets of up to the constant `width` in every dimension. */
#define STOW_HALO(T, view, width) STOW_HALO_(T, view, width)

/**
 * Lists a view of any rank, with the indices that the body uses in each dimension:
 *   - `i`: that loop index;
 *   - `(i, from, to)`: `i + from` to `i + to`, inclusive;
 *   - `(from, to)`: `from` to `to`, inclusive;
 *   - STOW_ANY: any index, at the cost of one comparison per access.
 * `from` and `to` must be integer constants.
 */
#define STOW_REACH(T, view, ...) STOW_REACH_(T, view, __VA_ARGS__)
#define STOW_ANY (0, 0, 0, 0, 0, 1)

/** Lists a rank-1 view whose indices come from data, as in a sparse matrix product. */
#define STOW_SPAN(T, view) STOW_REACH_(T, view, STOW_ANY)

/** In a C loop body, returns the listed `view` as a stow_view, for a call or for a task that outlives the loop. */
#define STOW_WHOLE(view) (*STOW_ADDRESS_(view))

/** Derives a view of the same elements with the given lower bounds, one per dimension. */
#define STOW_REBASE(view, ...) stow_view_rebase_(STOW_VIEW_VALUE_(view), STOW_LIST_(__VA_ARGS__), __FILE__, __LINE__)

/**
 * Derives a view of `count` indices of dimension `dim`: `first`, `first + step` and so on, renumbered from 0. `step`
 * may be negative but not 0. The other dimensions keep their bounds.
 */
#define STOW_SUBVIEW(view, dim, first, count, step)                                                             \
    stow_view_create_subview_(STOW_VIEW_VALUE_(view), STOW_INDEX_(dim), STOW_INDEX_(first), STOW_INDEX_(count), \
                              STOW_INDEX_(step), __FILE__, __LINE__)

/** Derives a view without dimension `dim`, which is fixed at `index`. `view` must have rank 2 or more. */
#define STOW_SLICE(view, dim, index) \
    stow_view_create_slice_(STOW_VIEW_VALUE_(view), STOW_INDEX_(dim), STOW_INDEX_(index), __FILE__, __LINE__)

/** Returns the number of dimensions of `view`, or 0 if it is invalid. */
STOW_ALWAYS_INLINE_ int stow_view_rank(stow_view view)
{
    return view.rank;
}

/** Returns the number of indices in dimension `dim`, or 0 if `view` has no such dimension. */
STOW_ALWAYS_INLINE_ int64_t stow_view_extent(stow_view view, int dim)
{
    return stow_view_has_dim_(&view, dim) ? view.dims[dim].extent : 0;
}

/** Returns the first index of dimension `dim`, or 0 if `view` has no such dimension. */
STOW_ALWAYS_INLINE_ int64_t stow_view_lower(stow_view view, int dim)
{
    return stow_view_has_dim_(&view, dim) ? view.dims[dim].lower : 0;
}

/** Returns the stride of dimension `dim` in elements, or 0 if `view` has no such dimension. */
STOW_ALWAYS_INLINE_ int64_t stow_view_stride(stow_view view, int dim)
{
    return stow_view_has_dim_(&view, dim) ? view.dims[dim].stride : 0;
}

/** Returns the address of the element at the lower bounds, or NULL if `view` is invalid. */
STOW_ALWAYS_INLINE_ void *stow_view_data(stow_view view)
{
    return view.rank > 0 ? view.data : STOW_NULL_;
}

/**
 * Returns `view`, marked stale if its block was released or reallocated, so that every access is reported. STOW_FOR()
 * does this on a CPU. For the arguments of a GPU kernel, call it on the host before the launch.
 */
STOW_ALWAYS_INLINE_ stow_view stow_view_verified(stow_view view)
{
    stow_view_mark_if_stale_(&view);
    return view;
}

/* These macros let the accessors accept a loop's cursors. In C++ a cursor converts implicitly. */
#ifndef __cplusplus
#define stow_view_rank(view) stow_view_rank(STOW_VIEW_VALUE_(view))
#define stow_view_extent(view, dim) stow_view_extent(STOW_VIEW_VALUE_(view), dim)
#define stow_view_lower(view, dim) stow_view_lower(STOW_VIEW_VALUE_(view), dim)
#define stow_view_stride(view, dim) stow_view_stride(STOW_VIEW_VALUE_(view), dim)
#define stow_view_data(view) stow_view_data(STOW_VIEW_VALUE_(view))
#endif

#endif
