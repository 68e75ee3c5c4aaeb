/**
 * Labelled, aligned, bounds-checked arrays in memory that a team shares. A team is a CUDA or HIP block, the threads of
 * an OpenMP parallel region, or otherwise the calling thread alone.
 *
 *     stow_scratch plan = stow_scratch_plan(space);                        // on the host
 *     stow_scratch scratch = stow_scratch_in(plan, memory, sizeof memory); // in the kernel
 *     stow_view tile = STOW_CARVE(double, &scratch, "tile", 18, 18);
 *
 * A stow_scratch is a bump allocator, and each thread updates its own copy. Threads that carve the same arrays in the
 * same order get the same addresses without synchronization. Arrays are never released.
 */
#ifndef STOWAGE_SCRATCH_H
#define STOWAGE_SCRATCH_H

#include <stowage/space.h>
#include <stowage/view.h>

STOW_BEGIN_DECLS

/** A value that can be passed to a kernel. Its members are private. */
typedef struct stow_scratch {
    void *(*report_)(const stow_view_fault *fault);
    stow_view_mailbox *mailbox_;
    char *memory_;
    uint64_t capacity_;
    uint64_t used_;
    uint64_t planning_;
} stow_scratch;

/**
 * Returns a plan: a stow_scratch without memory, for kernels that run on the device of `space`, or on the host if
 * `space` is NULL. Carving from a plan only counts bytes, and returns views of rank 0. Host only; it cannot fail.
 */
STOW_API stow_scratch stow_scratch_plan(const stow_space *space);

STOW_END_DECLS

/* Sizes saturate at this value, so no product overflows and kernels need no division. */
#define STOW_SCRATCH_LIMIT_ (UINT64_C(1) << 31)
/* The alignment that a plan assumes for the scratch memory. */
#define STOW_SCRATCH_ALIGNMENT_ 16

STOW_ALWAYS_INLINE_ uint64_t stow_get_min_(uint64_t value, uint64_t limit)
{
    return value < limit ? value : limit;
}

/** Returns the bytes carved so far, with padding. A plan's result suffices in any memory aligned to 16 bytes. */
STOW_ALWAYS_INLINE_ size_t stow_scratch_used(stow_scratch scratch)
{
    return scratch.used_;
}

/**
 * Returns an empty stow_scratch over the `size` bytes at `memory`, which the team shares and the caller owns: a
 * `__shared__` array, or an array in an OpenMP teams region, which on a CPU may have variable length. Less than 2 GiB
 * is used. Faults are routed as for `plan`.
 */
STOW_ALWAYS_INLINE_ stow_scratch stow_scratch_in(stow_scratch plan, void *memory, size_t size)
{
    plan.memory_ = STOW_CAST(char *, memory);
    plan.capacity_ = memory ? stow_get_min_(size, STOW_SCRATCH_LIMIT_ - 1) : 0;
    plan.used_ = 0;
    plan.planning_ = 0;
    return plan;
}

#if defined(__CUDACC__) || defined(__HIPCC__)
/** Like stow_scratch_in(), over the dynamic shared memory of the current kernel launch. */
static inline __device__ stow_scratch stow_scratch_dynamic(stow_scratch plan)
{
    extern __shared__ __attribute__((aligned(STOW_SCRATCH_ALIGNMENT_))) char stow_dynamic_[];
    uint32_t size = 0;

#if defined(__CUDA_ARCH__)
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
#elif defined(__HIP_DEVICE_COMPILE__)
    /* Word 7 of an HSA dispatch packet is the sum of the static and dynamic shared memory sizes. */
    size = ((const uint32_t *)__builtin_amdgcn_dispatch_ptr())[7] - __builtin_amdgcn_groupstaticsize();
#endif
    return stow_scratch_in(plan, stow_dynamic_, size);
}
#endif

/**
 * Allocates the next array from `*scratch`, and returns a row-major view that is aligned for T and uninitialized.
 * `label` is not copied, so it must outlive the view, as a string literal does.
 *
 * An array that does not fit, or a negative extent, is reported as STOW_ERR_BOUNDS with `label`. If the run continues,
 * the view has rank 0 and uses no memory.
 */
#define STOW_CARVE(T, scratch, label, ...) \
    stow_scratch_carve_(scratch, label, sizeof(T), STOW_ALIGNOF(T), STOW_LIST_(__VA_ARGS__), __FILE__, __LINE__)

/** Returns the number of threads in the team, over all its dimensions. */
STOW_INLINE int stow_team_size(void)
{
#if defined(STOW_IN_GPU_BLOCK_)
    return STOW_CAST(int, (blockDim.x * blockDim.y * blockDim.z));
#elif defined(_OPENMP)
    return omp_get_num_threads();
#else
    return 1;
#endif
}

/** Returns the caller's zero-based index in its team. The threads of a warp have consecutive indices. */
STOW_INLINE int stow_team_thread(void)
{
#if defined(STOW_IN_GPU_BLOCK_)
    return STOW_CAST(int, threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z));
#elif defined(_OPENMP)
    return omp_get_thread_num();
#else
    return 0;
#endif
}

/** Waits for every thread of the team and makes their writes visible. Every thread must call it. */
STOW_INLINE void stow_team_barrier(void)
{
#if defined(STOW_IN_GPU_BLOCK_)
    __syncthreads();
#elif defined(_OPENMP)
#pragma omp barrier
#endif
}

/*
 * For compilers without a separate device pass. Of these, only GCC offloads to AMD GPUs, always with 64 lanes, and it
 * selects the variant when it compiles for each target.
 */
#if defined(_OPENMP) && __GNUC__ >= 10 && !defined(__clang__) && !defined(__NVCOMPILER) && !defined(__NVCC__)
static inline int stow_get_gcn_warp_size_(void)
{
    return 64;
}

#pragma omp declare variant(stow_get_gcn_warp_size_) match(device = {arch("gcn")})
#endif
STOW_INLINE int stow_get_offload_warp_size_(void)
{
    return 32;
}

/** Returns the warp or wavefront size where the caller runs: 32 on NVIDIA GPUs, 32 or 64 on AMD GPUs, 1 on a CPU. */
STOW_INLINE int stow_warp_size(void)
{
#if defined(STOW_ON_GPU_) && defined(__AMDGCN__)
    return STOW_CAST(int, __builtin_amdgcn_wavefrontsize());
#elif defined(STOW_ON_GPU_)
    return 32;
#else
    return stow_is_on_gpu_() ? stow_get_offload_warp_size_() : 1;
#endif
}

/* Returns the offset of the next array. A plan adds the worst-case padding for any 16-byte-aligned memory. */
STOW_ALWAYS_INLINE_ uint64_t stow_scratch_get_next_offset_(const stow_scratch *scratch, uint64_t alignment)
{
    const uint64_t end = STOW_UINTPTR_(scratch->memory_) + scratch->used_;
    const uint64_t known_alignment = scratch->planning_ ? stow_get_min_(alignment, STOW_SCRATCH_ALIGNMENT_) : alignment;

    return scratch->used_ + ((0 - end) & (known_alignment - 1)) + (alignment - known_alignment);
}

STOW_ALWAYS_INLINE_ uint64_t stow_scratch_multiply_size_(uint64_t bytes, int is_present, int64_t extent)
{
    const uint64_t factor = is_present ? STOW_UNSIGNED_(extent) : 1;

    return stow_get_min_(bytes, STOW_SCRATCH_LIMIT_) * stow_get_min_(factor, STOW_SCRATCH_LIMIT_);
}

STOW_ALWAYS_INLINE_ uint64_t stow_scratch_get_array_size_(uint64_t bytes, STOW_LIST_PARAMETERS_)
{
    bytes = stow_scratch_multiply_size_(stow_scratch_multiply_size_(bytes, count > 0, n0), count > 1, n1);
    bytes = stow_scratch_multiply_size_(stow_scratch_multiply_size_(bytes, count > 2, n2), count > 3, n3);
    bytes = stow_scratch_multiply_size_(stow_scratch_multiply_size_(bytes, count > 4, n4), count > 5, n5);
    bytes = stow_scratch_multiply_size_(stow_scratch_multiply_size_(bytes, count > 6, n6), count > 7, n7);
    return (n0 | n1 | n2 | n3 | n4 | n5 | n6 | n7) < 0 ? STOW_SCRATCH_LIMIT_ : bytes;
}

STOW_ALWAYS_INLINE_ stow_view stow_scratch_carve_(stow_scratch *scratch, const char *label, size_t element_size,
                                                  size_t alignment, STOW_LIST_PARAMETERS_, const char *file, int line)
{
    const uint64_t start = stow_scratch_get_next_offset_(scratch, alignment);
    const uint64_t end = start + stow_scratch_get_array_size_(element_size, STOW_LIST_ARGUMENTS_);
    stow_view view = stow_view_create_dense_(STOW_NULL_, element_size, 0, STOW_LIST_ARGUMENTS_);

    view.source.report = scratch->report_;
    view.source.mailbox = scratch->mailbox_;
    view.source.literal = label ? label : "unlabelled";
    if (end > scratch->capacity_) {
        return stow_view_reject_derivation_(view, STOW_VIEW_OP_CARVE, 2, STOW_SIGNED_(start),
                                            STOW_SIGNED_(scratch->capacity_), 0, 0, 0, 0, 0, 0, file, line);
    }
    scratch->used_ = end;
    if (scratch->planning_)
        view.rank = 0;
    else
        view.data = scratch->memory_ + start;
    return view;
}

#endif
