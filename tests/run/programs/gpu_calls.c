/*
 * Usage: gpu-calls SCENARIO [lose]. Built for the simulated CUDA driver and, with -DHIP, for the simulated HIP runtime.
 * With "lose", a scenario overwrites the addresses and handles that it would otherwise keep in `held`.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu_api.h"
#include "sim.h"

constexpr size_t MIB = 1 << 20;
constexpr int STEP_COUNT = 100;

static gpu_pointer held[STEP_COUNT];

static void end_step(void)
{
    fflush(stdout);
    usleep(2000);
}

static gpu_stream create_stream(unsigned flags)
{
    gpu_stream stream;
    CHECK(gpu_create_stream(&stream, flags));
    return stream;
}

static void allocate_asynchronously(void)
{
    gpu_pool pool;
    select_device(1);
    gpu_stream other_stream = create_stream(0);
    CHECK(GPU(DeviceGetDefaultMemPool)(&pool, get_device(1)));
    select_device(0);
    CHECK(gpu_allocate_async(&held[0], 1000, other_stream));               /* site: stream */
    CHECK(gpu_allocate_from_pool(&held[1], 2000, pool, create_stream(0))); /* site: pool */
    CHECK(gpu_allocate_async(&held[2], 3000, NULL));
    CHECK(gpu_free_async(held[2], NULL));
}

static void fail_to_free(void)
{
    CHECK(gpu_allocate(&held[0], 1024)); /* site: unfreed */
    CHECK(gpu_allocate(&held[1], 2048));
    CHECK(gpu_allocate(&held[2], 4096));
    CHECK(gpu_free_host((void *)held[0]) == 0);
    CHECK(gpu_free_host((void *)held[1]) == 0);
    CHECK(gpu_free(held[1]));
    sim_shut_down();
    CHECK(gpu_free(held[2]) == 0);
}

static void use_virtual_memory(void)
{
    const gpu_memory_properties properties = {.type = 1, .location = {1, 1}};
    gpu_memory handles[4];
    gpu_pointer buffer;
    CHECK(GPU(MemCreate)(&handles[0], 2 * MIB, &properties, 0)); /* site: unmapped */
    CHECK(GPU(MemCreate)(&handles[1], 4 * MIB, &properties, 0)); /* site: mapped */
    CHECK(GPU(MemCreate)(&handles[2], 2 * MIB, &properties, 0));
    CHECK(GPU(MemAddressReserve)(&buffer, 8 * MIB, 0, 0, 0));
    const uintptr_t second_address = (uintptr_t)buffer + 2 * MIB, third_address = second_address + 2 * MIB;
    const gpu_pointer second = (gpu_pointer)second_address, third = (gpu_pointer)third_address;
    CHECK(GPU(MemMap)(buffer, 2 * MIB, 0, handles[0], 0));
    CHECK(GPU(MemMap)(second, 2 * MIB, 0, handles[2], 0));
    CHECK(GPU(MemMap)(third, 4 * MIB, 0, handles[1], 0));
    CHECK(GPU(MemRelease)(handles[1]));
    CHECK(GPU(MemRelease)(handles[2]));
    CHECK(GPU(MemRetainAllocationHandle)(&handles[3], (void *)buffer));
    CHECK(GPU(MemUnmap)(buffer, 4 * MIB));
    CHECK(GPU(MemRelease)(handles[3]));
    held[0] = (gpu_pointer)handles[0];
    held[1] = buffer;
}

static void create_arrays(void)
{
    gpu_array *arrays = (gpu_array *)held;
    gpu_mipmap *mipmaps = (gpu_mipmap *)held;
    gpu_shape plane = {.Width = 100, .Height = 10, .Format = 0x20, .NumChannels = 2};
    gpu_3d_shape box = {.Width = 8, .Height = 4, .Depth = 2, .Format = 2, .NumChannels = 1};
    size_t pitch;
    CHECK(GPU(ArrayCreate)(&arrays[0], &plane));            /* site: array */
    CHECK(GPU(Array3DCreate)(&arrays[1], &box));            /* site: volume */
    CHECK(GPU(MipmappedArrayCreate)(&mipmaps[2], &box, 9)); /* site: mipmap */
    CHECK(gpu_allocate_pitched(&held[3], &pitch, 100, 3));  /* site: pitched */
    CHECK(GPU(ArrayCreate)(&arrays[4], &plane) || GPU(ArrayDestroy)(arrays[4]));
    CHECK(GPU(MipmappedArrayCreate)(&mipmaps[4], &box, 1) || GPU(MipmappedArrayDestroy)(mipmaps[4]));
#ifdef HIP
    const hipChannelFormatDesc channels = {.x = 16, .y = 16};
    const hipExtent extent = {10, 5, 3};
    CHECK(hipMallocArray(&arrays[4], &channels, 7, 0, 0));                /* site: hip-array */
    CHECK(hipMalloc3DArray(&arrays[5], &channels, extent, 0));            /* site: hip-volume */
    CHECK(hipMallocMipmappedArray(&mipmaps[6], &channels, extent, 2, 0)); /* site: hip-mipmap */
    CHECK(hipMalloc3D((hipPitchedPtr *)&held[7], extent));                /* site: hip-3d */
    CHECK(hipMallocArray(&arrays[20], &channels, 7, 0, 0) || hipFreeArray(arrays[20]));
#endif
}

static gpu_executable instantiate_graph(void *graph)
{
    gpu_executable executable;
    CHECK(GPU(GraphInstantiateWithFlags)(&executable, graph, 0) || GPU(GraphDestroy)(graph));
    return executable;
}

static void launch_graphs(void)
{
    gpu_stream stream = create_stream(0);
    sim_begin_capture(stream);
    CHECK(gpu_allocate_async(&held[0], 1000, stream));
    instantiate_graph(sim_end_capture(stream));

    sim_begin_capture(stream);
    CHECK(gpu_allocate_async(&held[1], 2000, stream)); /* site: relaunched */
    CHECK(gpu_allocate_async(&held[2], 30000, stream) || gpu_free_async(held[2], stream));
    gpu_executable executable = instantiate_graph(sim_end_capture(stream));
    CHECK(GPU(GraphLaunch)(executable, stream) || gpu_free(held[1]));
    CHECK(GPU(GraphLaunch)(executable, stream) || GPU(GraphLaunch)(executable, stream));
    CHECK(GPU(GraphExecDestroy)(executable));

    /* A captured free has no effect unless its graph is launched. */
    sim_begin_capture(stream);
    CHECK(gpu_free_async(held[1], stream));
    instantiate_graph(sim_end_capture(stream));
#ifndef HIP
    CUgraph graphs[2];
    CUDA_MEM_ALLOC_NODE_PARAMS freed = {.bytesize = 4000}, leaked = {.poolProps.location = {1, 1}, .bytesize = 5000};
    CHECK(cuGraphCreate(&graphs[0], 0) || cuGraphCreate(&graphs[1], 0));
    executable = instantiate_graph(graphs[0]);
    CHECK(cuGraphAddMemAllocNode(NULL, graphs[1], NULL, 0, &freed));
    CHECK(cuGraphAddMemAllocNode(NULL, graphs[1], NULL, 0, &leaked)); /* site: node */
    CHECK(cuGraphAddMemFreeNode(NULL, graphs[1], NULL, 0, freed.dptr));
    CHECK(cuGraphExecUpdate(executable, graphs[1], NULL) || cuGraphLaunch(executable, stream));
#endif
}

static void fill_device(void)
{
    size_t free_bytes, total_bytes;
    CHECK(GPU(MemGetInfo)(&free_bytes, &total_bytes));
    int step = 0;
    for (; gpu_allocate(&held[0], total_bytes / 150) == 0; step++) /* site: filler */
        end_step();
    printf("full at step %d, last error %d\n", step, get_last_error());
}

/* Each block occupies 36 MiB, so a device of 16 GiB is full at step 455. */
static void leak_every_step(void)
{
    for (int step = 0; step < STEP_COUNT; step++) {
        CHECK(gpu_allocate(&held[step], 34 * MIB + 512));
        end_step();
    }
}

static void consume_untracked_memory(void)
{
    CHECK(gpu_allocate(&held[0], 64 * MIB));
    for (int step = 0; step < STEP_COUNT; step++) {
        sim_consume_memory(0, 4 * MIB);
        end_step();
    }
}

/* Another process on the device takes what leak_every_step() does. */
static void share_device(void)
{
    CHECK(gpu_allocate(&held[0], 64 * MIB));
    for (int step = 0; step < STEP_COUNT; step++) {
        sim_options.foreign_bytes += 36 * MIB;
        end_step();
    }
}

static void step_during_capture(void)
{
    CHECK(gpu_allocate(&held[0], 1024));
    gpu_stream stream = create_stream(0);
    sim_begin_capture(stream);
    for (int step = 0; step < 10; step++)
        end_step();
    CHECK(!sim_end_capture(stream));
    printf("device 1 is active: %d\n", sim_is_active(1));
}

static void write_last_byte(void *end)
{
    ((char *)sim_translate_address((char *)end - 1000))[999] = 0;
}

static void allocate_and_write(size_t size, size_t written_size, int freeing_device)
{
    gpu_pointer block, start;
    size_t reported_size;
    select_device(0);
    CHECK(gpu_allocate(&block, size)); /* site: guarded */
    CHECK(GPU(MemGetAddressRange)(&start, &reported_size, block));
    printf("%zu of %zu bytes\n", reported_size, sim_get_used_bytes(0));
    gpu_stream stream = create_stream(0);
    sim_launch_kernel(stream, write_last_byte, (char *)block + written_size);
    if (written_size == size)
        CHECK(GPU(StreamSynchronize)(stream));
    select_device(freeing_device);
    CHECK(gpu_free(block)); /* site: checked */
}

static void write_within_blocks(void)
{
    const size_t sizes[] = {1000, 1023, 1024, MIB - 1, MIB, MIB + 512, 2 * MIB - 1, 2 * MIB};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        allocate_and_write(sizes[i], sizes[i], (int)(i % 2));

    /* In relaxed mode, allocating and freeing must not invalidate a capture. */
    select_device(0);
    gpu_capture_mode mode = 2;
    CHECK(GPU(ThreadExchangeStreamCaptureMode)(&mode));
    for (unsigned flags = 0; flags <= 1; flags++) {
        gpu_stream stream = create_stream(flags);
        sim_begin_capture(stream);
        CHECK(gpu_allocate(&held[0], 1000) || gpu_free(held[0]) || !sim_end_capture(stream));
    }
}

static void overflow_blocks(void)
{
    allocate_and_write(4000, 4004, 1);
    sim_run_all_work();
}

/* Overwrites the copies of addresses and handles that a scenario has left on the stack. */
[[gnu::noinline]] static void clear_stack(void)
{
    char frames[64 << 10];
    explicit_bzero(frames, sizeof frames);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"async", allocate_asynchronously}, {"failed-free", fail_to_free},
                     {"virtual", use_virtual_memory},    {"arrays", create_arrays},
                     {"graphs", launch_graphs},          {"fill", fill_device},
                     {"leak", leak_every_step},          {"untracked", consume_untracked_memory},
                     {"shared", share_device},           {"capture", step_during_capture},
                     {"in-bounds", write_within_blocks}, {"overflow", overflow_blocks}};
    select_device(0);
    for (size_t i = 0; argc > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) != 0)
            continue;
        scenarios[i].run();
        if (argc > 2)
            explicit_bzero(held, sizeof held);
        clear_stack();
        return 0;
    }
    return 2;
}
