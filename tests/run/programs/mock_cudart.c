/*
 * A mock of cudart, which cannot run on the simulated driver. Like cudart, it opens the driver with dlopen and looks
 * functions up with cuGetProcAddress.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

static void *volatile state;

/* `version` is the CUDA version that introduced `name`, which is what cudart 13.0 passes. */
static void *find_driver_function(const char *name, int version)
{
    void *function = NULL, *driver = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(cuGetProcAddress) *get_proc_address = dlsym(driver, "cuGetProcAddress_v2");
    if (!get_proc_address || get_proc_address(name, &function, version, 0, NULL) != CUDA_SUCCESS)
        abort();
    return function;
}

__attribute__((noinline)) int cudaMalloc(void **result, size_t size)
{
    if (!state)
        state = malloc(64);
    volatile int status = ((int (*)(void **, size_t))find_driver_function("cuMemAlloc", 3020))(result, size);
    return status;
}

int cudaFree(void *ptr)
{
    return ((int (*)(void *))find_driver_function("cuMemFree", 3020))(ptr);
}

int cudaFreeHost(void *ptr)
{
    return ((int (*)(void *))find_driver_function("cuMemFreeHost", 2000))(ptr);
}
