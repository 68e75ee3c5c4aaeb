/*
 * Usage: case-unconverted MODE
 *
 * A CUDA solver that does not use Stowage. MODE selects what each of its 200 steps does with device memory:
 *
 *   clean       Frees its field.
 *   reachable   Keeps its field in a global array.
 *   stale       Frees its field. Step 150 then uses the field after its address is reused, which is undetectable.
 *   device, async, managed, pinned, virtual, array
 *               Leaks an allocation of that kind.
 *   reset       Leaks as "device" does, and calls cudaDeviceReset before exit.
 *   handle      Unmaps a virtual allocation, but leaks its handle.
 *   graph       Leaks the allocation node of a graph's last launch.
 *   overflow    Frees its field. In step 150 a kernel writes 8 bytes past the end.
 *   offsets     Writes 4 bytes past the end of a 4,000-byte block, within the driver's 512-byte rounding.
 */
#include <cuda.h>
#include <string.h>

#include "check.h"

/* A field is 800 bytes short of 2 MiB, so the driver's rounding hides a small overflow. */
constexpr size_t MAPPING_SIZE = 2 << 20, FIELD_SIZE = MAPPING_SIZE - 800, CELL_COUNT = FIELD_SIZE / sizeof(double);

static const char *mode;
double *cached_fields[STEP_COUNT];

static bool is_mode(const char *name)
{
    return strcmp(mode, name) == 0;
}

static __global__ void relax_field(double *field, size_t cell_count)
{
    const size_t index = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
    if (index < cell_count)
        field[index] = field[index] * 0.5 + 1;
}

static void launch_relaxation(double *field, size_t cell_count, cudaStream_t stream = nullptr)
{
    relax_field<<<CELL_COUNT / 256 + 1, 256, 0, stream>>>(field, cell_count);
    CHECK(cudaGetLastError());
}

static double *map_field()
{
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, MAPPING_SIZE, 0, 0, 0));
    CHECK(cuMemCreate(&handle, MAPPING_SIZE, &properties, 0)); /* VIRTUAL */ /* HANDLE */
    CHECK(cuMemMap(address, MAPPING_SIZE, 0, handle, 0));
    CHECK(cuMemSetAccess(address, MAPPING_SIZE, &access, 1));
    return reinterpret_cast<double *>(address);
}

/* cuMemRelease only cancels cuMemRetainAllocationHandle, so the reference from cuMemCreate remains. */
static void unmap_field(double *field)
{
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemRetainAllocationHandle(&handle, field));
    CHECK(cuMemUnmap(reinterpret_cast<CUdeviceptr>(field), MAPPING_SIZE));
    CHECK(cuMemAddressFree(reinterpret_cast<CUdeviceptr>(field), MAPPING_SIZE));
    CHECK(cuMemRelease(handle));
}

/* AutoFreeOnLaunch frees the previous launch's allocation. Nothing frees the last one, even cudaGraphExecDestroy. */
static void run_graph()
{
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    double *field;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&field, FIELD_SIZE, stream)); /* GRAPH */
    launch_relaxation(field, CELL_COUNT, stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, cudaGraphInstantiateFlagAutoFreeOnLaunch));
    for (int launch = 0; launch < 3; launch++)
        CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaStreamDestroy(stream));
}

/* Writes `bin_count` + 1 offsets, of which the last is the total. */
static __global__ void write_offsets(int *offsets, int bin_count)
{
    const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
    if (index <= bin_count)
        offsets[index] = 8 * index;
}

static void sort_particles()
{
    constexpr int BIN_COUNT = 1000;
    int *offsets;
    CHECK(cudaMalloc(&offsets, BIN_COUNT * sizeof(int))); /* OFFSETS */
    write_offsets<<<BIN_COUNT / 256 + 1, 256>>>(offsets, BIN_COUNT);
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaFree(offsets));
}

static void create_texture_array()
{
    const cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    cudaArray_t array;
    CHECK(cudaMallocArray(&array, &format, 1024, 512)); /* ARRAY */
}

__attribute__((noinline)) static void advance_field(int step)
{
    double *field = nullptr;
    if (is_mode("async"))
        CHECK(cudaMallocAsync(&field, FIELD_SIZE, nullptr)); /* ASYNC */
    else if (is_mode("managed"))
        CHECK(cudaMallocManaged(&field, FIELD_SIZE)); /* MANAGED */
    else if (is_mode("pinned"))
        CHECK(cudaMallocHost(&field, FIELD_SIZE)); /* PINNED */
    else if (is_mode("virtual") || is_mode("handle"))
        field = map_field();
    else
        CHECK(cudaMalloc(&field, FIELD_SIZE)); /* DEVICE */
    launch_relaxation(field, CELL_COUNT + (is_mode("overflow") && step == 150));
    CHECK(cudaDeviceSynchronize());

    if (is_mode("reachable"))
        cached_fields[step] = field;
    else if (is_mode("handle"))
        unmap_field(field);
    else if (is_mode("clean") || is_mode("overflow") || is_mode("stale"))
        CHECK(cudaFree(field));
    if (is_mode("stale") && step == 150) {
        double *other_field;
        CHECK(cudaMalloc(&other_field, FIELD_SIZE));
        launch_relaxation(field, CELL_COUNT);
        CHECK(cudaFree(other_field));
    }
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    mode = argv[1];
    launch_relaxation(nullptr, 0); /* Loads the kernels, which must not count as lost. */
    const long long initial_free_bytes = get_free_bytes();
    for (int step = 0; step < STEP_COUNT; step++) {
        if (is_mode("graph"))
            run_graph();
        else if (is_mode("offsets"))
            sort_particles();
        else if (is_mode("array"))
            create_texture_array();
        else
            advance_field(step);
        end_step();
    }
    printf("device bytes lost: %lld\n", initial_free_bytes - get_free_bytes());
    if (is_mode("reset"))
        CHECK(cudaDeviceReset());
}
