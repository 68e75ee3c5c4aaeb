/**
 * The private inline code behind <stowage/view.h>: fault delivery first, then indexing and derivation.
 *
 * Three rules keep a view's fields in registers during a loop:
 *   - Indices are passed as eight scalars and dimensions are expanded by macro, so nothing depends on unrolling.
 *   - The library receives only the address of a copy, so the caller's view does not escape.
 *   - Strides are computed inline, so the compiler knows which one is 1.
 */
#ifndef STOWAGE_VIEW_INLINE_H
#define STOWAGE_VIEW_INLINE_H

#include <stdio.h>
#include <stowage/view_abi.h>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef _OPENACC
#include <openacc.h>
#endif

/*
 * nvc++ compiles CUDA and parallel algorithms for host and device in one pass, without __CUDA_ARCH__. A fault would
 * call host code from the GPU, and stow_team_size() would always return 1.
 */
#if defined(__NVCOMPILER) && !defined(__NVCC__) && \
    (defined(__CUDACC__) || defined(_NVHPC_CUDA) || defined(_NVHPC_STDPAR_GPU) || defined(__NVCOMPILER_STDPAR_GPU))
#error "Stowage's views do not support nvc++ -cuda or -stdpar=gpu: compile this file with nvcc"
#endif

/* clang-format off */
#ifdef __cplusplus
#define STOW_NULL_ nullptr
#define STOW_ZERO_INIT_ {}
#else
#define STOW_NULL_ NULL
#define STOW_ZERO_INIT_ {0}
#endif
/* clang-format on */

/* Clang's CUDA and HIP modes define __NVPTX__ or __AMDGCN__ in the host pass too. */
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || \
    (defined(_OPENMP) && !defined(__CUDA__) && !defined(__HIP__) && (defined(__NVPTX__) || defined(__AMDGCN__)))
#define STOW_ON_GPU_
#define STOW_NO_UNROLL_ _Pragma("unroll 1")
#else
#define STOW_NO_UNROLL_
#endif

/* Defined in CUDA and HIP device code. __CUDA_ARCH__ alone is not enough: OpenMP offloading also defines it. */
#if (defined(__CUDACC__) && defined(__CUDA_ARCH__)) || defined(__HIP_DEVICE_COMPILE__)
#define STOW_IN_GPU_BLOCK_
#endif

/* Tests whether the caller is device code, either on a GPU or offloaded to the CPU. */
STOW_INLINE int stow_is_on_device_(void)
{
#ifdef STOW_ON_GPU_
    return 1;
#else
    int on_device = 0;
#ifdef _OPENMP
    on_device |= !omp_is_initial_device();
#endif
#ifdef _OPENACC
    on_device |= acc_on_device(acc_device_not_host);
#endif
    return on_device;
#endif
}

/*
 * Tests whether the caller runs where it cannot call the library. Clang and nvcc compile GPU code in a separate pass.
 * GCC and nvc++ preprocess once for host and device, so their code needs a run-time test.
 */
STOW_INLINE int stow_is_on_gpu_(void)
{
#if defined(__clang__) && !defined(STOW_ON_GPU_)
    return 0;
#else
    return stow_is_on_device_();
#endif
}

#if defined(STOW_IN_GPU_BLOCK_) && defined(__CUDA_ARCH__)
#define STOW_CYCLES_(previous) STOW_CAST(uint64_t, clock64())
#define STOW_FENCE_() __threadfence_system()
#if __CUDA_ARCH__ >= 600
#define STOW_COMPARE_AND_SWAP_(word, old, value) (atomicCAS_system(word, old, value) == (old))
#else
#define STOW_COMPARE_AND_SWAP_(word, old, value) (atomicCAS(word, old, value) == (old))
#endif
#else
/* These builtins have system scope on AMD GPUs. */
#define STOW_FENCE_() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define STOW_COMPARE_AND_SWAP_(word, old, value) __sync_bool_compare_and_swap(word, old, value)
#if defined(__HIP_DEVICE_COMPILE__)
/* The cycle counter of RDNA 3 has only 20 bits, so count sleeps of known duration instead. */
#define STOW_CYCLES_(previous) (__builtin_amdgcn_s_sleep(127), (previous) + UINT64_C(64) * 127)
#endif
#endif

#ifdef STOW_CYCLES_
/* The maximum time that a kernel waits for the host's report: several seconds at a GPU's clock rate. */
#define STOW_REPORT_TIMEOUT_CYCLES_ (UINT64_C(1) << 33)

/* Copies byte by byte, because a struct assignment would use about 100 of the kernel's registers. */
STOW_INLINE void stow_copy_bytes_(volatile void *destination, const void *source, size_t size)
{
    STOW_NO_UNROLL_
    for (size_t i = 0; i < size; i++)
        STOW_CAST(volatile char *, destination)[i] = STOW_CAST(const char *, source)[i];
}

/* Copies `string`, or its suffix if it exceeds `capacity`: the end of a path is the informative part. */
STOW_INLINE void stow_copy_string_suffix_(char *destination, size_t capacity, const char *string)
{
    size_t length = 0;

    while (string && string[length])
        length++;
    const size_t dropped_length = length < capacity ? 0 : length + 1 - capacity;

    if (dropped_length > 0) {
        stow_copy_bytes_(destination, "...", 3);
        stow_copy_bytes_(destination + 3, string + dropped_length + 3, capacity - 4);
    } else {
        stow_copy_bytes_(destination, string, length);
    }
}

/*
 * The first faulting thread writes `fault` to `mailbox`. Every faulting thread then waits for the host's report,
 * because a trap would kill the writer and let the program exit with an error. The wait loop follows the `if` instead
 * of being its `else`, which would deadlock on GPUs whose warps run in lockstep.
 */
STOW_INLINE void stow_view_post_(stow_view_mailbox *mailbox, const stow_view_fault *fault)
{
    volatile uint32_t *state = &mailbox->state;

    if (*state == STOW_MAILBOX_EMPTY &&
        STOW_COMPARE_AND_SWAP_(&mailbox->state, STOW_MAILBOX_EMPTY, STOW_MAILBOX_CLAIMED)) {
        stow_copy_bytes_(&mailbox->fault, fault, sizeof *fault);
        stow_copy_string_suffix_(mailbox->file, sizeof mailbox->file, fault->file);
        stow_copy_string_suffix_(mailbox->literal, sizeof mailbox->literal, fault->view.source.literal);
        STOW_FENCE_();
        *state = STOW_MAILBOX_FULL;
        STOW_FENCE_();
    }
    const uint64_t start_cycles = STOW_CYCLES_(0);

    for (uint64_t now = start_cycles;
         *state != STOW_MAILBOX_REPORTED && now - start_cycles < STOW_REPORT_TIMEOUT_CYCLES_;) {
        now = STOW_CYCLES_(now);
    }
}
#endif

#if defined(STOW_ON_GPU_) || defined(_OPENMP) || defined(_OPENACC)
/* Prints `fault` with printf, for code that cannot call the library. */
STOW_INLINE void stow_print_view_fault_(const stow_view_fault *fault)
{
    const stow_view *view = &fault->view;
    const char *string = view->source.literal ? view->source.literal : view->source.label;
    const char *description = fault->operation == STOW_VIEW_OP_AT      ? "bad index into a view of"
                              : fault->operation == STOW_VIEW_OP_CARVE ? "no room in scratch memory for"
                                                                       : "bad subview of";
    char label[sizeof view->source.label] = STOW_ZERO_INIT_;

    STOW_NO_UNROLL_
    for (size_t i = 0; i + 1 < sizeof label && string[i]; i++) {
        label[i] = string[i];
        if (string[i] < ' ' || string[i] > '~')
            label[i] = '?';
    }
    printf("stowage: %s \"%s\" at %s:%d\n", description, label, fault->file, fault->line);
    STOW_NO_UNROLL_
    for (int i = 0; i < fault->count; i++)
        printf("  given %lld\n", STOW_CAST(long long, fault->values[i]));
    STOW_NO_UNROLL_
    for (int i = 0; i < view->rank; i++) {
        printf("  dimension %d has extent %lld from %lld\n", i, STOW_CAST(long long, view->dims[i].extent),
               STOW_CAST(long long, view->dims[i].lower));
    }
}
#endif

#if defined(STOW_ON_GPU_)
STOW_INLINE __attribute__((noinline, noreturn)) void stow_report_fault_and_trap_(const stow_view_fault *fault)
{
#ifdef STOW_CYCLES_
    if (fault->view.source.mailbox) {
        stow_view_post_(fault->view.source.mailbox, fault);
    } else
#endif
    {
        stow_print_view_fault_(fault);
    }
#ifdef __NVCC__
    __trap();
    __builtin_unreachable();
#else
    __builtin_trap();
#endif
}
#elif defined(_OPENMP) || defined(_OPENACC)
/*
 * This code may be part of a device image, which must not reference library symbols. `source.report` is NULL only in a
 * zero-initialized view.
 */
STOW_INLINE void *stow_deliver_view_fault_(const stow_view_fault *fault)
{
    if (fault->view.source.report && !stow_is_on_gpu_())
        return fault->view.source.report(fault);
    stow_print_view_fault_(fault);
    (void)fflush(STOW_NULL_);
    __builtin_trap();
}
#else
STOW_INLINE void *stow_deliver_view_fault_(const stow_view_fault *fault)
{
    return fault->view.source.report ? fault->view.source.report(fault) : stow_view_report(fault);
}
#endif

#define STOW_UNUSED_ __attribute__((unused))
#define STOW_ALWAYS_INLINE_ STOW_INLINE __attribute__((always_inline))
#if defined(__CUDACC__) || defined(__HIPCC__)
#define STOW_MEMBER_ __host__ __device__ __attribute__((always_inline))
#else
#define STOW_MEMBER_ __attribute__((always_inline))
#endif
/*
 * A GPU call passes the entire view in registers, and a kernel always reserves its callees' registers, so the fault
 * path is inlined there. GCC warns about `inline` combined with `noinline`, and does not need the latter.
 */
#if defined(STOW_ON_GPU_)
#define STOW_COLD_ STOW_ALWAYS_INLINE_
#elif defined(__clang__)
#define STOW_COLD_ STOW_INLINE __attribute__((cold, noinline))
#else
#define STOW_COLD_ STOW_INLINE __attribute__((cold))
#endif
#define STOW_SIGNED_(value) STOW_CAST(int64_t, value)
#define STOW_UNSIGNED_(value) STOW_CAST(uint64_t, value)

/* The `|` rejects pointers and floating-point values, which the cast alone would accept. */
#define STOW_INDEX_(value) STOW_SIGNED_((value) | 0)

/* Expands one to eight integers to the arguments for STOW_LIST_PARAMETERS_: their count, then eight padded values. */
#define STOW_LIST_(...)                                                                              \
    STOW_COUNT_(__VA_ARGS__, STOW_RANK_IS_AT_MOST_8, STOW_RANK_IS_AT_MOST_8, STOW_RANK_IS_AT_MOST_8, \
                STOW_RANK_IS_AT_MOST_8, 8, 7, 6, 5, 4, 3, 2, 1, 0),                                  \
        STOW_CAST_INDICES_(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0)
#define STOW_COUNT_(a, b, c, d, e, f, g, h, i, j, k, l, count, ...) count
#define STOW_CAST_INDICES_(a, b, c, d, e, f, g, h, ...)                                                             \
    STOW_INDEX_(a), STOW_INDEX_(b), STOW_INDEX_(c), STOW_INDEX_(d), STOW_INDEX_(e), STOW_INDEX_(f), STOW_INDEX_(g), \
        STOW_INDEX_(h)
#define STOW_LIST_PARAMETERS_ \
    int count, int64_t n0, int64_t n1, int64_t n2, int64_t n3, int64_t n4, int64_t n5, int64_t n6, int64_t n7
#define STOW_LIST_ARGUMENTS_ count, n0, n1, n2, n3, n4, n5, n6, n7

/* Calls `step(..., count, dim, value)` for each of the eight values, and combines the results with operator `join`. */
#define STOW_FOLD_DIMS_(step, join, ...)                                                                       \
    (step(__VA_ARGS__, count, 0, n0) join step(__VA_ARGS__, count, 1, n1) join step(__VA_ARGS__, count, 2, n2) \
         join step(__VA_ARGS__, count, 3, n3) join step(__VA_ARGS__, count, 4, n4)                             \
             join step(__VA_ARGS__, count, 5, n5) join step(__VA_ARGS__, count, 6, n6)                         \
                 join step(__VA_ARGS__, count, 7, n7))

STOW_ALWAYS_INLINE_ int stow_view_has_dim_(const stow_view *view, int64_t dim)
{
    return dim >= 0 && dim < view->rank && dim < STOW_MAX_RANK;
}

/* An `index` below the lower bound wraps to a large value, so one unsigned comparison checks both bounds. */
STOW_ALWAYS_INLINE_ uint64_t stow_view_get_position_(const stow_view *view, int64_t dim, int64_t index)
{
    return STOW_UNSIGNED_(index) - STOW_UNSIGNED_(view->dims[dim].lower);
}

STOW_ALWAYS_INLINE_ int stow_view_is_in_bounds_(const stow_view *view, int count, int64_t dim, int64_t index)
{
    return dim >= count || stow_view_get_position_(view, dim, index) < STOW_UNSIGNED_(view->dims[dim].extent);
}

STOW_ALWAYS_INLINE_ int64_t stow_view_get_offset_(const stow_view *view, int count, int dim, int64_t index)
{
    return dim < count ? (index - view->dims[dim].lower) * view->dims[dim].stride : 0;
}

/* Clang specializes a loop for stride 1 only if the offset is scaled by pointer arithmetic, not by a product. */
STOW_ALWAYS_INLINE_ void *stow_get_element_address_(void *data, size_t element_size, int64_t offset)
{
    switch (element_size) {
    case 2:
        return STOW_CAST(char (*)[2], data) + offset;
    case 4:
        return STOW_CAST(char (*)[4], data) + offset;
    case 8:
        return STOW_CAST(char (*)[8], data) + offset;
    case 16:
        return STOW_CAST(char (*)[16], data) + offset;
    default:
        return STOW_CAST(char *, data) + offset * STOW_SIGNED_(element_size);
    }
}

STOW_ALWAYS_INLINE_ void *stow_view_index_unchecked_(const stow_view *view, size_t element_size, STOW_LIST_PARAMETERS_)
{
    return stow_get_element_address_(view->data, element_size, STOW_FOLD_DIMS_(stow_view_get_offset_, +, view));
}

/* Returns the bits of `view->watch` that apply to the caller. GPU code cannot act on STOW_VIEW_WATCHED. */
STOW_ALWAYS_INLINE_ uint32_t stow_view_get_watch_flags_(const stow_view *view)
{
#ifdef STOW_ON_GPU_
    return view->watch & STOW_VIEW_STALE;
#else
    return view->watch;
#endif
}

/* Tests whether the caller may access the memory of `view`, whose `watch` is nonzero. */
STOW_ALWAYS_INLINE_ int stow_view_is_usable_(const stow_view *view)
{
#ifndef STOW_ON_GPU_
    if (view->source.usable && !stow_is_on_gpu_())
        return view->source.usable(view->source.block, view->source.id, !stow_is_on_device_());
#endif
    return view->watch != STOW_VIEW_STALE;
}

/* The slow path. It handles every fault and, on a CPU, every access through a watched view. */
STOW_COLD_ void *stow_view_handle_fault_(stow_view view, int32_t operation, uint64_t element_size,
                                         STOW_LIST_PARAMETERS_, const char *file, int line)
{
#ifndef STOW_ON_GPU_
    if (view.watch && operation == STOW_VIEW_OP_AT && view.element_size == element_size && view.rank == count &&
        STOW_FOLD_DIMS_(stow_view_is_in_bounds_, &&, &view) && stow_view_is_usable_(&view)) {
        return stow_view_index_unchecked_(&view, element_size, STOW_LIST_ARGUMENTS_);
    }
#endif
    const stow_view_fault fault = {view, operation, count, {n0, n1, n2, n3, n4, n5, n6, n7}, element_size, file, line};
#if defined(STOW_ON_GPU_)
    stow_report_fault_and_trap_(&fault);
#elif defined(STOW_NO_CONTINUE)
    stow_deliver_view_fault_(&fault);
    __builtin_abort();
#else
    return stow_deliver_view_fault_(&fault);
#endif
}

/* Reports a failed derivation and returns an invalid view. An already invalid `view` is not reported again. */
STOW_ALWAYS_INLINE_ stow_view stow_view_reject_derivation_(stow_view view, int32_t operation, STOW_LIST_PARAMETERS_,
                                                           const char *file, int line)
{
    if (view.rank > 0)
        stow_view_handle_fault_(view, operation, view.element_size, STOW_LIST_ARGUMENTS_, file, line);
    view.rank = 0;
    return view;
}

/* Tests that `view` has rank `count` and the given `element_size`, and is not watched. */
STOW_ALWAYS_INLINE_ int stow_view_has_layout_(const stow_view *view, size_t element_size, int count)
{
    /* `rank` and `watch` are adjacent, so compilers load both as one word. */
    const uint64_t state = STOW_CAST(uint32_t, view->rank) | STOW_UNSIGNED_(stow_view_get_watch_flags_(view)) << 32;
    /* Equivalent expressions, each in the form for which that compiler emits the fewest instructions. */
#ifdef __clang__
    const uint64_t mismatch = (state - STOW_UNSIGNED_(count)) | (view->element_size - element_size);
#else
    const uint64_t mismatch = (view->element_size ^ element_size) | (state ^ STOW_UNSIGNED_(count));
#endif

    return mismatch == 0;
}

STOW_ALWAYS_INLINE_ void *stow_view_index_checked_(const stow_view *view, size_t element_size, STOW_LIST_PARAMETERS_,
                                                   const char *file, int line)
{
    if (__builtin_expect(stow_view_has_layout_(view, element_size, count) &&
                             STOW_FOLD_DIMS_(stow_view_is_in_bounds_, &&, view),
                         1)) {
        return stow_view_index_unchecked_(view, element_size, STOW_LIST_ARGUMENTS_);
    }
    return stow_view_handle_fault_(*view, STOW_VIEW_OP_AT, element_size, STOW_LIST_ARGUMENTS_, file, line);
}

/* Initializes dimension `dim` and returns the stride of the next. stow_view_bind() rejects a product that wraps. */
STOW_ALWAYS_INLINE_ uint64_t stow_view_init_dim_(stow_view *view, int dim, int64_t extent, uint64_t stride)
{
    if (dim >= view->rank)
        return stride;
    view->dims[dim].extent = extent;
    view->dims[dim].stride = STOW_SIGNED_(stride);
    return stride * STOW_UNSIGNED_(extent);
}

/* Returns a dense view whose `source` is not yet set. */
STOW_ALWAYS_INLINE_ stow_view stow_view_create_dense_(const void *ptr, size_t element_size, int column_major,
                                                      STOW_LIST_PARAMETERS_)
{
    stow_view view = STOW_ZERO_INIT_;
    uint64_t stride = 1;

    /* The type given to STOW_AT() determines whether the elements are const. */
#ifdef __cplusplus
    view.data = const_cast<void *>(ptr);
#else
    const union {
        const void *const_pointer;
        void *mutable_pointer;
    } data = {ptr};
    view.data = data.mutable_pointer;
#endif
    view.element_size = element_size;
    view.rank = count;
    stride = stow_view_init_dim_(&view, column_major ? 0 : 7, column_major ? n0 : n7, stride);
    stride = stow_view_init_dim_(&view, column_major ? 1 : 6, column_major ? n1 : n6, stride);
    stride = stow_view_init_dim_(&view, column_major ? 2 : 5, column_major ? n2 : n5, stride);
    stride = stow_view_init_dim_(&view, column_major ? 3 : 4, column_major ? n3 : n4, stride);
    stride = stow_view_init_dim_(&view, column_major ? 4 : 3, column_major ? n4 : n3, stride);
    stride = stow_view_init_dim_(&view, column_major ? 5 : 2, column_major ? n5 : n2, stride);
    stride = stow_view_init_dim_(&view, column_major ? 6 : 1, column_major ? n6 : n1, stride);
    stow_view_init_dim_(&view, column_major ? 7 : 0, column_major ? n7 : n0, stride);
    return view;
}

static inline __attribute__((always_inline)) stow_view stow_view_create_(const void *ptr, size_t element_size,
                                                                         int column_major, STOW_LIST_PARAMETERS_,
                                                                         const char *file, int line)
{
    stow_view view = stow_view_create_dense_(ptr, element_size, column_major, STOW_LIST_ARGUMENTS_);
    stow_view bound = view;

    stow_view_bind(&bound, file, line);
    view.rank = bound.rank;
    view.watch = bound.watch;
    view.source = bound.source;
    return view;
}

STOW_ALWAYS_INLINE_ int stow_view_is_valid_lower_bound_(const stow_view *view, int count, int dim, int64_t lower)
{
    return dim >= count || lower <= INT64_MAX - view->dims[dim].extent;
}

STOW_ALWAYS_INLINE_ stow_view stow_view_rebase_(stow_view view, STOW_LIST_PARAMETERS_, const char *file, int line)
{
    if (view.rank != count || !STOW_FOLD_DIMS_(stow_view_is_valid_lower_bound_, &&, &view))
        view = stow_view_reject_derivation_(view, STOW_VIEW_OP_REBASE, STOW_LIST_ARGUMENTS_, file, line);
    view.dims[0].lower = n0;
    view.dims[1].lower = n1;
    view.dims[2].lower = n2;
    view.dims[3].lower = n3;
    view.dims[4].lower = n4;
    view.dims[5].lower = n5;
    view.dims[6].lower = n6;
    view.dims[7].lower = n7;
    return view;
}

/* Tests that `count` indices, starting at `first` and `step` apart, are all within dimension `dim`. */
STOW_ALWAYS_INLINE_ int stow_view_has_index_range_(const stow_view *view, int64_t dim, int64_t first, int64_t count,
                                                   int64_t step)
{
    if (!stow_view_has_dim_(view, dim) || count < 0 || step == 0)
        return 0;
    const uint64_t position = stow_view_get_position_(view, dim, first);
    const uint64_t extent = STOW_UNSIGNED_(view->dims[dim].extent);
    const uint64_t max_steps =
        step > 0 ? (extent - 1 - position) / STOW_UNSIGNED_(step) : position / (0 - STOW_UNSIGNED_(step));

    return count == 0 || (position < extent && STOW_UNSIGNED_(count - 1) <= max_steps);
}

/* Advances `view->data` to `index` in dimension `dim`. An empty view may have NULL data. */
STOW_ALWAYS_INLINE_ void stow_view_advance_data_(stow_view *view, int64_t dim, int64_t index)
{
    const uint64_t element_offset = stow_view_get_position_(view, dim, index) * STOW_UNSIGNED_(view->dims[dim].stride);

    if (view->data)
        view->data = STOW_CAST(char *, view->data) + STOW_SIGNED_(element_offset * view->element_size);
}

STOW_ALWAYS_INLINE_ stow_view stow_view_create_subview_(stow_view view, int64_t dim, int64_t first, int64_t count,
                                                        int64_t step, const char *file, int line)
{
    if (!stow_view_has_index_range_(&view, dim, first, count, step)) {
        return stow_view_reject_derivation_(view, STOW_VIEW_OP_SUBVIEW, 4, dim, first, count, step, 0, 0, 0, 0, file,
                                            line);
    }
    if (count > 0)
        stow_view_advance_data_(&view, dim, first);
    view.dims[dim].lower = 0;
    view.dims[dim].extent = count;
    view.dims[dim].stride = STOW_SIGNED_(STOW_UNSIGNED_(view.dims[dim].stride) * STOW_UNSIGNED_(step));
    return view;
}

STOW_ALWAYS_INLINE_ stow_view stow_view_create_slice_(stow_view view, int64_t dim, int64_t index, const char *file,
                                                      int line)
{
    if (view.rank < 2 || !stow_view_has_index_range_(&view, dim, index, 1, 1))
        return stow_view_reject_derivation_(view, STOW_VIEW_OP_SLICE, 2, dim, index, 0, 0, 0, 0, 0, 0, file, line);
    stow_view_advance_data_(&view, dim, index);
    for (int64_t next_dim = dim + 1; next_dim < STOW_MAX_RANK; next_dim++)
        view.dims[next_dim - 1] = view.dims[next_dim];
    view.rank--;
    return view;
}

#endif
