/*
 * Usage: bench-cuda [--probe]
 *
 * Compares Stowage with cudaMalloc, cudaMallocAsync, cudaMemcpy and raw indexing on the current device. The variants
 * run in alternating rounds, and each reported time is the median round. A row ends with "met" or "MISSED" for its
 * target. `--probe` only prints the GPU's name. The exit status is 77 if there is no GPU.
 */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <stowage/view.h>
#include <string.h>
#include <time.h>

namespace
{

constexpr size_t MIB = size_t{1} << 20;
constexpr int ROUND_COUNT = 15, EXIT_NO_GPU = 77;

/* The maximum ratio of two times that counts as equal speed. */
constexpr double PARITY_RATIO = 1.1;

/* A time step allocates and releases this many temporaries, one at a time. */
constexpr int TEMPORARY_COUNT = 12;
constexpr size_t TEMPORARY_SIZE = 3 * MIB / 2;

stow_space *device_space;

void exit_with_error(const char *cause)
{
    fprintf(stderr, "bench-cuda: %s\n", cause);
    exit(EXIT_FAILURE);
}

void check_status(cudaError_t error)
{
    if (error != cudaSuccess)
        exit_with_error(cudaGetErrorString(error));
}

void check_status(stow_status status)
{
    if (status != STOW_OK)
        exit_with_error(stow_last_message());
}

template <typename T> T *check_pointer(T *ptr)
{
    if (!ptr)
        exit_with_error(stow_last_message());
    return ptr;
}

double get_microseconds()
{
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * static_cast<double>(now.tv_sec) + 1e-3 * static_cast<double>(now.tv_nsec);
}

struct timings {
    double rounds[ROUND_COUNT + 1]; /* `rounds[0]` is the warm-up, which the median excludes. */
    int round_count = 0;

    template <typename Operation> void measure_round(int repeat_count, Operation operation)
    {
        const double start = get_microseconds();
        for (int i = 0; i < repeat_count; i++)
            operation();
        check_status(cudaGetLastError());
        check_status(cudaDeviceSynchronize());
        rounds[round_count++] = (get_microseconds() - start) / repeat_count;
    }

    double compute_median()
    {
        qsort(rounds + 1, ROUND_COUNT, sizeof *rounds, [](const void *left, const void *right) {
            const double a = *static_cast<const double *>(left), b = *static_cast<const double *>(right);
            return (a > b) - (a < b);
        });
        return rounds[1 + ROUND_COUNT / 2];
    }
};

void print_heading(const char *title, const char *baseline_name)
{
    printf("\n%-52s %10s %16s %8s %8s\n", title, "Stowage", baseline_name, "ratio", "target");
}

void print_row(const char *name, double value, double baseline, double max_ratio)
{
    printf("%-52s %10.3f %16.3f %8.3f %8.2f  %s\n", name, value, baseline, value / baseline, max_ratio,
           value <= max_ratio * baseline ? "met" : "MISSED");
}

/* Times `operation` and `baseline` in alternating rounds, and prints a row in microseconds per call. */
template <typename Operation, typename Baseline>
void compare_times(const char *name, double max_ratio, int repeat_count, Operation operation, Baseline baseline)
{
    timings operation_times, baseline_times;
    for (int round = 0; round <= ROUND_COUNT; round++) {
        operation_times.measure_round(repeat_count, operation);
        baseline_times.measure_round(repeat_count, baseline);
    }
    print_row(name, operation_times.compute_median(), baseline_times.compute_median(), max_ratio);
}

/* Allocators */

stow_queue *queue;
cudaStream_t stream; /* The native stream of `queue`. */

struct stowage_plain {
    static void *allocate(const char *label, size_t size)
    {
        return check_pointer(stow_alloc(device_space, label, size));
    }
    static void release(void *ptr)
    {
        check_status(stow_release(ptr));
    }
};

struct stowage_async {
    static void *allocate(const char *label, size_t size)
    {
        return check_pointer(stow_alloc_async(queue, device_space, label, size));
    }
    static void release(void *ptr)
    {
        check_status(stow_release_async(queue, ptr));
    }
};

struct cuda_plain {
    static void *allocate(const char *, size_t size)
    {
        void *ptr;
        check_status(cudaMalloc(&ptr, size));
        return ptr;
    }
    static void release(void *ptr)
    {
        check_status(cudaFree(ptr));
    }
};

struct cuda_async {
    static void *allocate(const char *, size_t size)
    {
        void *ptr;
        check_status(cudaMallocAsync(&ptr, size, stream));
        return ptr;
    }
    static void release(void *ptr)
    {
        check_status(cudaFreeAsync(ptr, stream));
    }
};

template <typename Allocator, typename Baseline> void compare_pairs(double max_ratio, int repeat_count)
{
    const struct {
        const char *name;
        size_t size;
    } rows[] = {{"256 bytes", 256}, {"1 MiB", MIB}, {"64 MiB", 64 * MIB}};
    for (const auto &row : rows)
        compare_times(
            row.name, max_ratio, repeat_count, [&] { Allocator::release(Allocator::allocate("field", row.size)); },
            [&] { Baseline::release(Baseline::allocate("field", row.size)); });
}

/* Returns a size from 256 bytes to 4 MiB. Each power of two is equally likely. */
size_t get_random_size(unsigned *seed)
{
    const size_t min_size = size_t{256} << rand_r(seed) % 14;
    return min_size + static_cast<size_t>(rand_r(seed)) % min_size;
}

/* Each allocator has a separate `seed` with the same initial value, so both get the same sizes. */
template <typename Allocator> void run_varying_pair()
{
    static unsigned seed = 1;
    Allocator::release(Allocator::allocate("particles", get_random_size(&seed)));
}

/* Runs for about 20 microseconds, so the host stays ahead of the stream unless an allocator synchronizes. */
__global__ void write_after_delay(char *temporary)
{
    for (const long long start = clock64(); clock64() - start < 30000;)
        continue;
    temporary[threadIdx.x] = 1;
}

template <typename Allocator, bool launches_kernels> void run_step()
{
    static const char *const labels[TEMPORARY_COUNT] = {"t0", "t1", "t2", "t3", "t4",  "t5",
                                                        "t6", "t7", "t8", "t9", "t10", "t11"};
    for (const char *label : labels) {
        void *temporary = Allocator::allocate(label, TEMPORARY_SIZE);
        if (launches_kernels)
            write_after_delay<<<1, 256, 0, stream>>>(static_cast<char *>(temporary));
        Allocator::release(temporary);
    }
    stow_step();
}

template <typename Allocator> cudaGraphExec_t capture_step()
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    check_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    run_step<Allocator, true>();
    check_status(cudaStreamEndCapture(stream, &graph));
    check_status(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    check_status(cudaGraphDestroy(graph));
    return executable;
}

/* By default CUDA's pool frees its memory at each synchronization, which would make it an unfairly slow baseline. */
bool configure_default_pool()
{
    int is_supported = 0;
    check_status(cudaDeviceGetAttribute(&is_supported, cudaDevAttrMemoryPoolsSupported, 0));
    if (!is_supported)
        return false;
    cudaMemPool_t pool;
    uint64_t threshold = UINT64_MAX;
    check_status(cudaDeviceGetDefaultMemPool(&pool, 0));
    check_status(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    return true;
}

void benchmark_stream_order()
{
    constexpr double REPEATED_RATIO = 0.5;
    constexpr int PAIR_COUNT = 5000, STEP_COUNT = 20;
    print_heading("Allocate and release in stream order (us)", "cudaMallocAsync");
    compare_pairs<stowage_async, cuda_async>(REPEATED_RATIO, PAIR_COUNT);
    compare_times("A step of 12 temporaries of 1.5 MiB", REPEATED_RATIO, PAIR_COUNT / TEMPORARY_COUNT,
                  run_step<stowage_async, false>, run_step<cuda_async, false>);
    compare_times("Varying sizes, 256 bytes to 4 MiB", PARITY_RATIO, PAIR_COUNT, run_varying_pair<stowage_async>,
                  run_varying_pair<cuda_async>);
    compare_times("The step with a kernel on each temporary", PARITY_RATIO, STEP_COUNT, run_step<stowage_async, true>,
                  run_step<cuda_async, true>);

    const cudaGraphExec_t stowage_graph = capture_step<stowage_async>(), cuda_graph = capture_step<cuda_async>();
    compare_times(
        "The step with kernels, as a graph", PARITY_RATIO, STEP_COUNT,
        [&] { check_status(cudaGraphLaunch(stowage_graph, stream)); },
        [&] { check_status(cudaGraphLaunch(cuda_graph, stream)); });
    check_status(cudaGraphExecDestroy(stowage_graph));
    check_status(cudaGraphExecDestroy(cuda_graph));
}

void benchmark_allocation()
{
    queue = check_pointer(stow_queue_create(device_space));
    stream = static_cast<cudaStream_t>(stow_queue_native(queue));
    print_heading("Allocate and release (us)", "cudaMalloc");
    compare_pairs<stowage_plain, cuda_plain>(1.0 / 20, 500);
    compare_times("A step of 12 kernels with temporaries of 1.5 MiB", 1, 20, run_step<stowage_plain, true>,
                  run_step<cuda_plain, true>);
    if (configure_default_pool())
        benchmark_stream_order();
    else
        puts("\nSkipped: stream order and graphs, since this device has no cudaMallocAsync.");
    check_status(stow_queue_destroy(queue));
}

/* The pool's use of the driver */

int driver_allocation_count, synchronization_count;

/* Creates a space on the same device, with the same kind of pool, that counts its calls to the driver. */
stow_space *create_counting_space()
{
    stow_space_ops ops = {};
    ops.struct_size = sizeof ops;
    ops.type = STOW_MEMORY_DEVICE;
    ops.allocate = [](void *, size_t size) {
        void *ptr = nullptr;
        driver_allocation_count++;
        if (cudaMalloc(&ptr, size) != cudaSuccess)
            cudaGetLastError();
        return ptr;
    };
    ops.deallocate = [](void *, void *ptr, size_t) { check_status(cudaFree(ptr)); };
    ops.copy = [](void *, void *dst, const void *src, size_t size, stow_direction) {
        check_status(cudaMemcpy(dst, src, size, cudaMemcpyDefault));
        check_status(cudaStreamSynchronize(nullptr));
        return STOW_OK;
    };
    ops.synchronize = [](void *) {
        synchronization_count++;
        check_status(cudaDeviceSynchronize());
        return STOW_OK;
    };
    return check_pointer(stow_space_create("counting", &ops, nullptr));
}

void measure_synchronizations(stow_space *space)
{
    constexpr int WARM_UP_STEP_COUNT = 5, STEP_COUNT = 50;
    for (int step = -WARM_UP_STEP_COUNT; step < STEP_COUNT; step++) {
        if (step == 0)
            synchronization_count = 0;
        for (int i = 0; i < TEMPORARY_COUNT; i++)
            check_status(
                stow_release(check_pointer(stow_alloc(space, stow_labelf("temporary %d", i), TEMPORARY_SIZE))));
        stow_step();
    }
    print_row("Device synchronizations / steps of 12 temporaries", synchronization_count, STEP_COUNT, 2);
}

void measure_driver_allocations(stow_space *space)
{
    constexpr int BLOCK_COUNT = 400;
    unsigned seed = 1;
    driver_allocation_count = 0;
    for (int i = 0; i < BLOCK_COUNT; i++) {
        const size_t size = 100 * MIB + static_cast<size_t>(rand_r(&seed)) % (300 * MIB);
        check_status(stow_release(check_pointer(stow_alloc(space, "particles", size))));
        stow_step();
    }
    print_row("Driver allocations / blocks of 100 to 400 MiB", driver_allocation_count, BLOCK_COUNT, 0.05);
}

/* The peak use of device memory since construction. It is device-wide, so other processes on the GPU distort it. */
struct memory_peak {
    size_t initial_free_bytes = get_free_bytes(), min_free_bytes = initial_free_bytes;

    static size_t get_free_bytes()
    {
        size_t free_bytes, total_bytes;
        check_status(cudaMemGetInfo(&free_bytes, &total_bytes));
        return free_bytes;
    }

    double sample_mebibytes()
    {
        const size_t free_bytes = get_free_bytes();
        min_free_bytes = free_bytes < min_free_bytes ? free_bytes : min_free_bytes;
        return static_cast<double>(initial_free_bytes - min_free_bytes) / MIB;
    }
};

double get_live_mebibytes()
{
    stow_usage usage;
    check_status(stow_space_usage(device_space, &usage));
    return static_cast<double>(usage.live_bytes) / MIB;
}

template <size_t COUNT> void release_and_trim(void *(&blocks)[COUNT])
{
    for (void *block : blocks)
        check_status(stow_release(block));
    check_status(stow_space_trim(device_space));
}

void measure_power_of_two_sizes()
{
    void *blocks[300];
    memory_peak peak;
    for (int i = 0; i < 300; i++)
        blocks[i] = stowage_plain::allocate("tile", MIB << i % 3);
    print_row("Device MiB / live, blocks of 1, 2 and 4 MiB", peak.sample_mebibytes(), get_live_mebibytes(), 1.2);
    release_and_trim(blocks);
}

void measure_growing_arrays()
{
    constexpr size_t INITIAL_SIZE = 200000;
    void *blocks[200];
    memory_peak peak;
    for (void *&block : blocks)
        block = stowage_plain::allocate("particles", INITIAL_SIZE);
    for (size_t step = 1; step <= 10; step++) {
        for (void *&block : blocks) {
            block = check_pointer(stow_realloc(block, INITIAL_SIZE + step * INITIAL_SIZE / 20));
            peak.sample_mebibytes();
        }
        stow_step();
    }
    print_row("Peak device MiB / live, 200 arrays grow by half", peak.sample_mebibytes(), get_live_mebibytes(), 1.5);
    release_and_trim(blocks);
}

/* Four blocks of up to 4 MiB are live at a time. The target is 4 times that peak plus 64 MiB. */
void measure_varying_sizes()
{
    constexpr double MAX_LIVE_MEBIBYTES = 16;
    void *blocks[4] = {};
    unsigned seed = 1;
    memory_peak peak;
    for (int step = 0; step < 500; step++) {
        for (void *&block : blocks) {
            check_status(stow_release(block));
            block = stowage_plain::allocate("particles", 1 + static_cast<size_t>(rand_r(&seed)) % (4 * MIB));
            peak.sample_mebibytes();
        }
        stow_step();
    }
    print_row("Peak device MiB / live, varying sizes to 4 MiB", peak.sample_mebibytes(), MAX_LIVE_MEBIBYTES,
              4 + 64 / MAX_LIVE_MEBIBYTES);
    release_and_trim(blocks);
}

void benchmark_pool()
{
    stow_space *counting_space = create_counting_space();
    check_status(stow_space_trim(device_space));
    print_heading("The pool, with stow_alloc and stow_release", "divisor");
    measure_synchronizations(counting_space);
    measure_driver_allocations(counting_space);
    check_status(stow_space_trim(counting_space));
    measure_power_of_two_sizes();
    measure_growing_arrays();
    measure_varying_sizes();
}

/* Copies */

constexpr size_t COPY_SIZE = 64 * MIB;

/* cudaMemcpy may return before the copy completes, so the baseline adds the synchronization that stow_copy includes. */
void compare_copies(const char *name, void *dst, const void *src)
{
    compare_times(
        name, 1.03, 10, [&] { check_status(stow_copy(dst, src, COPY_SIZE)); },
        [&] {
            check_status(cudaMemcpy(dst, src, COPY_SIZE, cudaMemcpyDefault));
            check_status(cudaStreamSynchronize(nullptr));
        });
}

void benchmark_copies()
{
    void *blocks[] = {check_pointer(stow_calloc(stow_host(), "pageable", 1, COPY_SIZE)),
                      check_pointer(stow_calloc(stow_space_get("cuda-pinned"), "pinned", 1, COPY_SIZE)),
                      check_pointer(stow_calloc(device_space, "source", 1, COPY_SIZE)),
                      check_pointer(stow_calloc(device_space, "destination", 1, COPY_SIZE))};
    const auto [host, pinned, device, second_device] = blocks;
    memset(host, 1, COPY_SIZE);
    print_heading("Copy 64 MiB (us)", "cudaMemcpy");
    compare_copies("Host to device", device, host);
    compare_copies("Device to host", host, device);
    compare_copies("Pinned to device", device, pinned);
    compare_copies("Device to pinned", pinned, device);
    compare_copies("Device to device", second_device, device);
    release_and_trim(blocks);
}

/* Bounds-checked kernels */

/* Both grids have 2^24 points, which is 128 MiB and exceeds the L2 cache. */
constexpr int SQUARE_EDGE = 4096, CUBE_EDGE = 256;
constexpr size_t POINT_COUNT = size_t{SQUARE_EDGE} * SQUARE_EDGE;

#define STENCIL_2D(AT, grid) (AT(grid, i - 1, j) + AT(grid, i + 1, j) + AT(grid, i, j - 1) + AT(grid, i, j + 1))
#define STENCIL_3D(AT, grid)                                                                         \
    (AT(grid, i - 1, j, k) + AT(grid, i + 1, j, k) + AT(grid, i, j - 1, k) + AT(grid, i, j + 1, k) + \
     AT(grid, i, j, k - 1) + AT(grid, i, j, k + 1))
#define RAW_2D(data, i, j) data[(i) * edge + (j)]
#define RAW_3D(data, i, j, k) data[((i) * edge + (j)) * edge + (k)]
#define CHECKED(view, ...) STOW_AT(double, view, __VA_ARGS__)
#define INTERIOR_INDEX(axis) (1 + static_cast<ptrdiff_t>(blockIdx.axis * blockDim.axis + threadIdx.axis))

__global__ void smooth_square_raw(double *output, const double *input, ptrdiff_t edge)
{
    const ptrdiff_t i = INTERIOR_INDEX(y), j = INTERIOR_INDEX(x);
    if (i < edge - 1 && j < edge - 1)
        RAW_2D(output, i, j) = STENCIL_2D(RAW_2D, input) / 4;
}

__global__ void smooth_square_indexed(stow_view output, stow_view input, ptrdiff_t edge)
{
    const ptrdiff_t i = INTERIOR_INDEX(y), j = INTERIOR_INDEX(x);
    if (i < edge - 1 && j < edge - 1)
        CHECKED(output, i, j) = STENCIL_2D(CHECKED, input) / 4;
}

__global__ void smooth_square_loop(stow_view output, stow_view input, ptrdiff_t edge)
{
    STOW_FOR(STOW_GRID, (i, 1, edge - 1), (j, 1, edge - 1), STOW_USE(double, output), STOW_HALO(double, input, 1),
             { CHECKED(output, i, j) = STENCIL_2D(CHECKED, input) / 4; });
}

__global__ void smooth_cube_raw(double *output, const double *input, ptrdiff_t edge)
{
    const ptrdiff_t i = INTERIOR_INDEX(z), j = INTERIOR_INDEX(y), k = INTERIOR_INDEX(x);
    if (i < edge - 1 && j < edge - 1 && k < edge - 1)
        RAW_3D(output, i, j, k) = STENCIL_3D(RAW_3D, input) * 0.125;
}

__global__ void smooth_cube_indexed(stow_view output, stow_view input, ptrdiff_t edge)
{
    const ptrdiff_t i = INTERIOR_INDEX(z), j = INTERIOR_INDEX(y), k = INTERIOR_INDEX(x);
    if (i < edge - 1 && j < edge - 1 && k < edge - 1)
        CHECKED(output, i, j, k) = STENCIL_3D(CHECKED, input) * 0.125;
}

__global__ void smooth_cube_loop(stow_view output, stow_view input, ptrdiff_t edge)
{
    STOW_FOR(STOW_GRID, (i, 1, edge - 1), (j, 1, edge - 1), (k, 1, edge - 1), STOW_USE(double, output),
             STOW_HALO(double, input, 1), { CHECKED(output, i, j, k) = STENCIL_3D(CHECKED, input) * 0.125; });
}

using raw_kernel = void (*)(double *output, const double *input, ptrdiff_t edge);
using checked_kernel = void (*)(stow_view output, stow_view input, ptrdiff_t edge);

/* Launches one thread per point. */
void compare_kernels(const char *name, checked_kernel checked, raw_kernel raw, stow_view output, stow_view input)
{
    const unsigned edge = static_cast<unsigned>(stow_view_extent(input, 0));
    const dim3 block(32, 8), grid(edge / block.x, edge / block.y, edge == CUBE_EDGE ? edge : 1);
    double *output_data = static_cast<double *>(stow_view_data(output));
    const double *input_data = static_cast<double *>(stow_view_data(input));
    compare_times(
        name, PARITY_RATIO, 20, [&] { checked<<<grid, block>>>(output, input, edge); },
        [&] { raw<<<grid, block>>>(output_data, input_data, edge); });
}

void benchmark_kernels()
{
    void *blocks[2];
    stow_view squares[2], cubes[2];
    for (int i = 0; i < 2; i++) {
        blocks[i] = check_pointer(stow_calloc(device_space, "grid", POINT_COUNT, sizeof(double)));
        squares[i] = STOW_VIEW(double, blocks[i], SQUARE_EDGE, SQUARE_EDGE);
        cubes[i] = STOW_VIEW(double, blocks[i], CUBE_EDGE, CUBE_EDGE, CUBE_EDGE);
    }
    print_heading("Bounds-checked stencil on 2^24 doubles (us)", "raw indexing");
    compare_kernels("2-D, STOW_AT", smooth_square_indexed, smooth_square_raw, squares[0], squares[1]);
    compare_kernels("2-D, STOW_FOR(STOW_GRID)", smooth_square_loop, smooth_square_raw, squares[0], squares[1]);
    compare_kernels("3-D, STOW_AT", smooth_cube_indexed, smooth_cube_raw, cubes[0], cubes[1]);
    compare_kernels("3-D, STOW_FOR(STOW_GRID)", smooth_cube_loop, smooth_cube_raw, cubes[0], cubes[1]);
    release_and_trim(blocks);
}

} // namespace

int main(int argc, char **argv)
{
    const bool is_probe = argc == 2 && strcmp(argv[1], "--probe") == 0;
    if (argc != 1 && !is_probe)
        exit_with_error("usage: bench-cuda [--probe]");
    cudaDeviceProp properties;
    const cudaError_t error = cudaGetDeviceProperties(&properties, 0);
    if (error != cudaSuccess) {
        printf("CUDA found no usable GPU: %s.\n", cudaGetErrorString(error));
        return EXIT_NO_GPU;
    }
    int version = 0;
    check_status(cudaDriverGetVersion(&version));
    printf("%s (sm_%d%d), with the driver of CUDA %d.%d\n", properties.name, properties.major, properties.minor,
           version / 1000, version % 1000 / 10);
    if (is_probe)
        return EXIT_SUCCESS;
    device_space = check_pointer(stow_space_get("cuda"));
    benchmark_allocation();
    benchmark_pool();
    benchmark_copies();
    benchmark_kernels();
    return EXIT_SUCCESS;
}
