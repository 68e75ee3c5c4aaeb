/*
 * Tests Stowage with the CUDA runtime on a real GPU. With the argument "overflow", a kernel instead writes past a
 * pooled block, for compute-sanitizer to detect. With "shared", this is the second process of the IPC test.
 */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

#define EXPECT(condition)                                                                               \
    do {                                                                                                \
        if (!(condition)) {                                                                             \
            fprintf(stderr, "line %d: '%s' is false; %s\n", __LINE__, #condition, stow_last_message()); \
            exit(EXIT_FAILURE);                                                                         \
        }                                                                                               \
    } while (0)

enum {
    COUNT = 1000,
    SIZE = COUNT * sizeof(int),
    EXIT_SKIPPED = 77
};

/* The delay makes a copy that does not wait for this kernel read the old values. */
static __global__ void fill_after_delay(int *values, int count, int value)
{
    for (long long start = clock64(); clock64() - start < 20000000;)
        continue;
    for (int i = 0; i < count; i++)
        values[i] = value;
}

static bool is_filled_with(const void *values, int value)
{
    int host_buffer[COUNT];
    EXPECT(stow_copy(host_buffer, values, SIZE) == STOW_OK);
    return host_buffer[0] == value && memcmp(host_buffer, host_buffer + 1, SIZE - sizeof(int)) == 0;
}

/* Must run first, before any space is opened. */
static void test_foreign_memory_is_identified()
{
    int *foreign[3];
    const stow_memory_type types[] = {STOW_MEMORY_DEVICE, STOW_MEMORY_MANAGED, STOW_MEMORY_PINNED};
    EXPECT(!cudaMalloc(&foreign[0], SIZE) && !cudaMallocManaged(&foreign[1], SIZE) &&
           !cudaMallocHost(&foreign[2], SIZE));
    for (int i = 0; i < 3; i++) {
        EXPECT(stow_memory_type_of(foreign[i] + 1) == types[i]);
        fill_after_delay<<<1, 1>>>(foreign[i], COUNT, 7);
        EXPECT(is_filled_with(foreign[i], 7));
        EXPECT(stow_memset(foreign[i], 0, SIZE) == STOW_OK && is_filled_with(foreign[i], 0));
    }
    EXPECT(!cudaFree(foreign[0]) && !cudaFree(foreign[1]) && !cudaFreeHost(foreign[2]));
}

static void test_copies_follow_kernels(stow_space *space)
{
    int *block = STOW_NEW(space, "ordered", int, COUNT);
    fill_after_delay<<<1, 1>>>(block, COUNT, 1);
    EXPECT(is_filled_with(block, 1));
    fill_after_delay<<<1, 1>>>(block, COUNT, 2);
    block = static_cast<int *>(stow_realloc(block, 2 * SIZE));
    EXPECT(is_filled_with(block, 2) && stow_check(block) == STOW_OK);
    stow_release(block);
}

static void test_wrapped_stream_orders_copies(stow_space *space)
{
    cudaStream_t stream;
    EXPECT(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stow_queue *queue = stow_queue_wrap(space, stream);
    int *block = STOW_NEW(space, "streamed", int, COUNT);
    int *buffer = STOW_NEW(stow_host(), "buffer", int, COUNT);
    EXPECT(stow_pin(space, buffer, SIZE) == STOW_OK);
    EXPECT(stow_prefetch(queue, block, SIZE, space) == STOW_OK);
    fill_after_delay<<<1, 1, 0, stream>>>(block, COUNT, 3);
    EXPECT(stow_copy_async(queue, buffer, block, SIZE) == STOW_OK);
    stow_release(block);
    EXPECT(stow_queue_destroy(queue) == STOW_OK && is_filled_with(buffer, 3));
    EXPECT(stow_unpin(space, buffer) == STOW_OK && !cudaStreamDestroy(stream));
    stow_release(buffer);
}

static __global__ void add_values(int *sums, const int *values)
{
    for (int i = 0; i < COUNT; i++)
        sums[i] += values[i];
}

/* Adds `value` to `sums` through a temporary block that a delayed kernel fills. Returns the temporary's address. */
static int *add_through_temporary(stow_queue *queue, stow_space *space, int *sums, int value)
{
    cudaStream_t stream = static_cast<cudaStream_t>(stow_queue_native(queue));
    int *temporary = static_cast<int *>(stow_alloc_async(queue, space, "temporary", SIZE));
    EXPECT(temporary);
    fill_after_delay<<<1, 1, 0, stream>>>(temporary, COUNT, value);
    add_values<<<1, 1, 0, stream>>>(sums, temporary);
    EXPECT(stow_release_async(queue, temporary) == STOW_OK);
    return temporary;
}

static void test_temporary_is_reused_only_in_its_stream(stow_space *space)
{
    stow_queue *queue = stow_queue_create(space), *other = stow_queue_create(space);
    int *sums = static_cast<int *>(stow_alloc_async(queue, space, "sums", SIZE));
    int *other_sums = static_cast<int *>(stow_alloc_async(other, space, "sums", SIZE));
    EXPECT(stow_memset_async(queue, sums, 0, SIZE) == STOW_OK);
    EXPECT(stow_memset_async(other, other_sums, 0, SIZE) == STOW_OK);
    int *first = add_through_temporary(queue, space, sums, 1);
    for (int step = 0; step < 10; step++)
        EXPECT(add_through_temporary(queue, space, sums, 1) == first);
    for (int step = 0; step < 10; step++)
        add_through_temporary(other, space, other_sums, 100);
    EXPECT(stow_queue_destroy(queue) == STOW_OK && stow_queue_destroy(other) == STOW_OK);
    EXPECT(is_filled_with(sums, 11) && is_filled_with(other_sums, 1000) && stow_check_all() == STOW_OK);
    stow_release(sums);
    stow_release(other_sums);
}

static void test_graph_keeps_temporaries(stow_space *space)
{
    stow_queue *queue = stow_queue_create(space);
    cudaStream_t stream = static_cast<cudaStream_t>(stow_queue_native(queue));
    int *sums = static_cast<int *>(stow_calloc(space, "sums", 1, SIZE));
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    EXPECT(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    int *captured = add_through_temporary(queue, space, sums, 1);
    EXPECT(add_through_temporary(queue, space, sums, 2) == captured);
    /* Outside a capture, this many releases would make the pool synchronize the device. */
    for (int i = 0; i < 2000; i++) {
        void *block = stow_alloc(space, "beside the capture", SIZE);
        EXPECT(block && stow_release(block) == STOW_OK);
    }
    EXPECT(!cudaStreamEndCapture(stream, &graph));
    EXPECT(!cudaGraphInstantiateWithFlags(&executable, graph, 0));
    for (int launch = 0; launch < 3; launch++) {
        EXPECT(!cudaGraphLaunch(executable, stream));
        EXPECT(add_through_temporary(queue, space, sums, 10) != captured);
    }
    EXPECT(stow_queue_destroy(queue) == STOW_OK && is_filled_with(sums, 39));
    EXPECT(!cudaGraphExecDestroy(executable) && !cudaGraphDestroy(graph));
    stow_release(sums);
}

struct shared_block {
    cudaIpcMemHandle_t handle;
    size_t offset;
};

/* Runs in the second process, which reads the IPC handle from stdin. */
static int fill_shared_block()
{
    shared_block shared;
    void *base;
    EXPECT(fread(&shared, sizeof shared, 1, stdin) == 1);
    EXPECT(!cudaIpcOpenMemHandle(&base, shared.handle, cudaIpcMemLazyEnablePeerAccess));
    fill_after_delay<<<1, 1>>>(reinterpret_cast<int *>(static_cast<char *>(base) + shared.offset), COUNT, 5);
    EXPECT(!cudaDeviceSynchronize() && !cudaIpcCloseMemHandle(base));
    return EXIT_SUCCESS;
}

static void test_ipc_accesses_block_by_offset()
{
    char *block = static_cast<char *>(stow_alloc(stow_space_get("cuda"), "shared", SIZE));
    stow_record record;
    cudaIpcMemHandle_t handle;
    stow_lookup(block, &record);
    size_t offset = static_cast<size_t>(block - static_cast<char *>(record.base));
    cudaError_t error = cudaIpcGetMemHandle(&handle, record.base);
    if (error == cudaErrorNotSupported) {
        puts("IPC was not tested, since this device has none.");
        cudaGetLastError();
    } else {
        const shared_block shared = {handle, offset};
        /* The shell's parent is this process. */
        FILE *other = popen("/proc/$PPID/exe shared", "w");
        EXPECT(!error && other && fwrite(&shared, sizeof shared, 1, other) == 1);
        EXPECT(pclose(other) == 0 && is_filled_with(block, 5) && stow_check(block) == STOW_OK);
    }
    stow_release(block);
}

static void test_copy_between_devices()
{
    int current;
    EXPECT(!cudaSetDevice(1));
    int *local = STOW_NEW(stow_space_get("cuda"), "near", int, COUNT);
    int *remote = STOW_NEW(stow_space_get("cuda:0"), "far", int, COUNT);
    fill_after_delay<<<1, 1>>>(local, COUNT, 4);
    EXPECT(stow_copy(remote, local, SIZE) == STOW_OK && is_filled_with(remote, 4));
    EXPECT(!cudaGetDevice(&current) && current == 1);
    stow_release(local);
    stow_release(remote);
}

int main(int argc, char **argv)
{
    int device_count = 0;
    cudaError_t error = cudaGetDeviceCount(&device_count);
    if (error != cudaSuccess) {
        printf("Skipped: no GPU (%s)\n", cudaGetErrorString(error));
        return EXIT_SKIPPED;
    }
    if (argc == 2 && strcmp(argv[1], "overflow") == 0) {
        int *block = STOW_NEW(stow_space_get("cuda"), "overflow", int, COUNT);
        fill_after_delay<<<1, 1>>>(block, COUNT + 1, 0);
        cudaDeviceSynchronize();
        return stow_keep(block);
    }
    if (argc == 2 && strcmp(argv[1], "shared") == 0)
        return fill_shared_block();
    test_foreign_memory_is_identified();
    const char *const names[] = {"cuda", "cuda-managed", "cuda-pinned"};
    for (const char *name : names) {
        EXPECT(stow_space_get(name));
        test_copies_follow_kernels(stow_space_get(name));
        test_wrapped_stream_orders_copies(stow_space_get(name));
        test_temporary_is_reused_only_in_its_stream(stow_space_get(name));
        test_graph_keeps_temporaries(stow_space_get(name));
    }
    test_ipc_accesses_block_by_offset();
    if (device_count > 1)
        test_copy_between_devices();
    else
        puts("Copies between devices were not tested, since there is only one.");
    EXPECT(!cudaGetLastError());
    return EXIT_SUCCESS;
}
