/*
 * Mimics LLVM's OpenMP runtime on CUDA. It reports each block to the OMPT tool, and at exit returns the small ones to
 * the driver, even if the program leaked them. See leaks.c for the format of the "leak:" comments.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

#define BLOCK_COUNT 1000

typedef void callback_t(int scope, void *task, void *target, void *id, int operation, void *source, int source_device,
                        void *destination, int device, size_t size, void *code);
struct tool {
    int (*initialize)(void *look_up_entry_point, int initial_device, void *data);
};

static callback_t *callback;

static int set_callback(int event, callback_t *function)
{
    callback = function;
    return event;
}

static void *look_up_entry_point(const char *name)
{
    return name ? (void *)set_callback : NULL;
}

static void ignore_event(int scope, void *task, void *target, void *id, int operation, void *source, int source_device,
                         void *destination, int device, size_t size, void *code)
{
}

int main(void)
{
    static CUdeviceptr blocks[BLOCK_COUNT];
    struct tool *(*start_tool)(unsigned, const char *) = dlsym(RTLD_DEFAULT, "ompt_start_tool");
    CUcontext context;
    CUdevice device;
    int failures =
        cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context);
    callback = ignore_event;
    if (start_tool)
        start_tool(201611, "test")->initialize((void *)look_up_entry_point, 1, NULL);
    for (int i = 0; i < BLOCK_COUNT; i++) {
        callback(1, 0, 0, 0, 1, 0, 1, 0, 0, 8000, 0);
        failures += cuMemAlloc(&blocks[i], 8000) != 0;
        void *data = (void *)blocks[i];
        callback(2, 0, 0, 0, 1, 0, 1, data, 0, 8000, 0); /* leak: main 1000 8000000 omp:0 */
    }
    for (int i = 0; i < BLOCK_COUNT; i++)
        failures += cuMemFree(blocks[i]) != 0;
    return failures;
}
