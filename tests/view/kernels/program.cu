/* Usage: PROGRAM SCENARIO SPACE. CUDA kernels that gpu.c runs on a GPU and checks. */
#include "../scratch/exchange.h"

#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(condition)                                                                                    \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: failed: %s\n%s\n", __FILE__, __LINE__, #condition, stow_last_message()); \
            exit(99);                                                                                        \
        }                                                                                                    \
    } while (0)

enum {
    TEAM_COUNT = 40,
    THREAD_COUNT = 96,
    EXIT_CUDA_ERROR = 3
};

/* On a CUDA error, exits without running exit handlers, like a program that is unaware of Stowage's reports. */
static void finish_kernel()
{
    EXPECT(cudaGetLastError() == cudaSuccess);
    const cudaError_t error = cudaDeviceSynchronize();

    if (error != cudaSuccess) {
        fprintf(stderr, "the program saw %s\n", cudaGetErrorName(error));
        _exit(EXIT_CUDA_ERROR);
    }
}

struct header_copy {
    uint64_t size;
    uint32_t refs;
    int warp_size;
    char label[32];
};

static __global__ void read_header(const void *block, header_copy *out)
{
    out->size = stow_header_of(block)->size;
    out->refs = stow_header_of(block)->refs;
    out->warp_size = stow_warp_size() == warpSize ? stow_warp_size() : -1;
    for (int i = 0; (out->label[i] = stow_header_of(block)->label[i]) && i < 31; i++) {
    }
}

/* Blocks are reused under new labels, with no wait between an allocation and its kernel. */
static void run_header_reads(stow_space *space)
{
    header_copy *out = STOW_NEW(space, "seen", header_copy, 1), copy;

    for (size_t size = 1000; size < 1050; size++) {
        void *block = stow_alloc(space, stow_labelf("block of %zu", size), size);

        EXPECT(block && out);
        read_header<<<1, 1>>>(block, out);
        finish_kernel();
        EXPECT(stow_copy(&copy, out, sizeof copy) == STOW_OK);
        EXPECT(copy.size == size && copy.refs == 1 && copy.warp_size == 32);
        EXPECT(strcmp(copy.label, stow_labelf("block of %zu", size)) == 0);
        stow_release(block);
    }
    stow_release(out);
}

static __global__ void write_linear_indices(stow_view grid, int shift)
{
    const int i = static_cast<int>(blockIdx.x) - 1, j = static_cast<int>(threadIdx.x) - 1;

    STOW_AT(int, grid, i, j + shift) = (i + 1) * THREAD_COUNT + j + 1;
}

static __global__ void negate_odd_columns(stow_view grid)
{
    const stow_view odd = STOW_SUBVIEW(STOW_SLICE(grid, 0, 2), 0, 0, THREAD_COUNT / 2, 2);

    STOW_AT(int, odd, threadIdx.x) *= -1;
}

static stow_view make_grid_view(int *block)
{
    EXPECT(block);
    return STOW_REBASE(STOW_VIEW(int, block, TEAM_COUNT, THREAD_COUNT), -1, -1);
}

static stow_view allocate_grid(stow_space *space)
{
    return make_grid_view(STOW_NEW(space, "pressure", int, TEAM_COUNT *THREAD_COUNT));
}

static void run_indexing(stow_space *space)
{
    static int copy[TEAM_COUNT * THREAD_COUNT];
    const stow_view grid = allocate_grid(space);

    write_linear_indices<<<TEAM_COUNT, THREAD_COUNT>>>(grid, 0);
    negate_odd_columns<<<1, THREAD_COUNT / 2>>>(grid);
    finish_kernel();
    EXPECT(stow_copy(copy, stow_view_data(grid), sizeof copy) == STOW_OK);
    for (int k = 0; k < TEAM_COUNT * THREAD_COUNT; k++) {
        EXPECT(copy[k] == (k / THREAD_COUNT == 3 && k % 2 ? -k : k));
    }
    EXPECT(stow_space_type(space) == STOW_MEMORY_DEVICE || STOW_AT(int, grid, 0, -1) == THREAD_COUNT);
    EXPECT(stow_check(stow_view_data(grid)) == STOW_OK);
    stow_release(stow_view_data(grid));
}

/* The last thread of each block indexes out of bounds. */
static void run_bad_index(stow_space *space)
{
    write_linear_indices<<<TEAM_COUNT, THREAD_COUNT>>>(allocate_grid(space), 1);
    finish_kernel();
}

static void run_many_bad_indices(stow_space *space)
{
    write_linear_indices<<<20000, 256>>>(allocate_grid(space), 1000);
    finish_kernel();
}

static void continue_after_fault(stow_space *space)
{
    const stow_view grid = allocate_grid(space);
    int first;

    write_linear_indices<<<TEAM_COUNT, THREAD_COUNT>>>(grid, 1);
    EXPECT(cudaDeviceSynchronize() != cudaSuccess);
    EXPECT(stow_space_type(space) != STOW_MEMORY_DEVICE ||
           stow_copy(&first, stow_view_data(grid), sizeof first) == STOW_ERR_BACKEND);
}

static void run_bad_index_in_foreign_memory(stow_space *)
{
    int *block = nullptr;

    EXPECT(cudaMalloc(&block, TEAM_COUNT * THREAD_COUNT * sizeof(int)) == cudaSuccess);
    write_linear_indices<<<TEAM_COUNT, THREAD_COUNT>>>(make_grid_view(block), 1);
    finish_kernel();
}

/* The reset unmaps the mailbox, which the polling thread must tolerate. */
static void reset_after_indexing(stow_space *space)
{
    run_indexing(space);
    EXPECT(stow_space_trim(space) == STOW_OK && cudaDeviceReset() == cudaSuccess);
    usleep(200000);
}

static __global__ void exchange_in_static_scratch(stow_scratch plan, stow_view results)
{
    __shared__ int64_t memory[THREAD_COUNT + 1];

    exchange(stow_scratch_in(plan, memory, sizeof memory), results, static_cast<int>(blockIdx.x));
}

static __global__ void exchange_in_dynamic_scratch(stow_scratch plan, stow_view results)
{
    exchange(stow_scratch_dynamic(plan), results, static_cast<int>(blockIdx.x));
}

static void run_teams(stow_space *space, bool dynamic, size_t shortfall)
{
    static int64_t numbers[TEAM_COUNT][THREAD_COUNT];
    void *block = stow_calloc(space, "results", 1, sizeof numbers);
    const stow_view results = STOW_VIEW(int64_t, block, TEAM_COUNT, THREAD_COUNT);
    const dim3 threads(8, 4, THREAD_COUNT / 32);
    stow_scratch plan = stow_scratch_plan(space);

    carve_slots(&plan, THREAD_COUNT);
    if (dynamic) {
        exchange_in_dynamic_scratch<<<TEAM_COUNT, threads, stow_scratch_used(plan) - shortfall>>>(plan, results);
    } else {
        exchange_in_static_scratch<<<TEAM_COUNT, threads>>>(plan, results);
    }
    finish_kernel();
    EXPECT(stow_copy(numbers, block, sizeof numbers) == STOW_OK);
    for (int k = 0; k < TEAM_COUNT * THREAD_COUNT; k++) {
        EXPECT(numbers[k / THREAD_COUNT][k % THREAD_COUNT] ==
               expected_number(k / THREAD_COUNT, k % THREAD_COUNT, THREAD_COUNT));
    }
    stow_release(block);
}

static void run_scratch(stow_space *space)
{
    run_teams(space, false, 0);
    run_teams(space, true, 0);
}

static void run_scratch_overflow(stow_space *space)
{
    run_teams(space, true, 256);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(stow_space *space);
    } scenarios[] = {{"header", run_header_reads},
                     {"index", run_indexing},
                     {"bad_index", run_bad_index},
                     {"many_bad_indices", run_many_bad_indices},
                     {"continue", continue_after_fault},
                     {"foreign_memory", run_bad_index_in_foreign_memory},
                     {"reset", reset_after_indexing},
                     {"scratch", run_scratch},
                     {"scratch_overflow", run_scratch_overflow}};

    EXPECT(argc == 3 && stow_space_get(argv[2]));
    for (const auto &scenario : scenarios) {
        if (strcmp(scenario.name, argv[1]) == 0) {
            scenario.run(stow_space_get(argv[2]));
            return 0;
        }
    }
    return 2;
}
