/* The driver calls that cudart would make for a program. */
#include "program.h"

void set_device(int device)
{
    CUdevice handle;
    CUcontext context;
    assert_cuda(cuInit(0));
    assert_cuda(cuDeviceGet(&handle, device));
    assert_cuda(cuDevicePrimaryCtxRetain(&context, handle));
    assert_cuda(cuCtxSetCurrent(context));
}

void *allocate_driver_memory(stow_memory_type type, size_t size)
{
    CUdeviceptr address = 0;
    void *pinned = NULL;
    if (type == STOW_MEMORY_PINNED)
        assert_cuda(cuMemHostAlloc(&pinned, size, CU_MEMHOSTALLOC_PORTABLE));
    else if (type == STOW_MEMORY_MANAGED)
        assert_cuda(cuMemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL));
    else
        assert_cuda(cuMemAlloc(&address, size));
    return pinned ? pinned : (void *)address;
}

void *create_driver_stream(enum stream_kind kind)
{
    CUstream stream;
    assert_cuda(cuStreamCreate(&stream, kind == BLOCKING ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING));
    return stream;
}

void wait_for_stream(void *stream)
{
    assert_cuda(cuStreamSynchronize(stream));
}

bool try_wait_for_stream(void *stream)
{
    return cuStreamSynchronize(stream) == CUDA_SUCCESS;
}

void destroy_stream(void *stream)
{
    assert_cuda(cuStreamDestroy(stream));
}

void clear_current_device(void)
{
    assert_cuda(cuCtxSetCurrent(NULL));
}

bool is_thread_on_device(int device)
{
    return sim_get_current_device() == device && sim_get_context_depth() == (device != SIM_NO_LOCATION);
}

bool reports_active_devices(void)
{
    return true;
}
