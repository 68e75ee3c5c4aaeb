/* The HIP calls that a program makes without Stowage. */
#include "program.h"

void set_device(int device)
{
    assert_hip(hipSetDevice(device));
}

void clear_current_device(void)
{
    set_device(0);
}

bool is_thread_on_device(int device)
{
    return sim_get_current_device() == (device == SIM_NO_LOCATION ? 0 : device);
}

bool reports_active_devices(void)
{
    int version;
    assert_hip(hipRuntimeGetVersion(&version));
    return version / 10000000 >= 6;
}

void *allocate_driver_memory(stow_memory_type type, size_t size)
{
    void *ptr = NULL;
    if (type == STOW_MEMORY_PINNED)
        assert_hip(hipHostMalloc(&ptr, size, hipHostMallocPortable));
    else if (type == STOW_MEMORY_MANAGED)
        assert_hip(hipMallocManaged(&ptr, stow_align_up(size, 4096), hipMemAttachGlobal));
    else
        assert_hip(hipMalloc(&ptr, size));
    return ptr;
}

void *create_driver_stream(enum stream_kind kind)
{
    hipStream_t stream;
    assert_hip(hipStreamCreateWithFlags(&stream, kind == BLOCKING ? hipStreamDefault : hipStreamNonBlocking));
    return stream;
}

void wait_for_stream(void *stream)
{
    assert_hip(hipStreamSynchronize(stream));
}

bool try_wait_for_stream(void *stream)
{
    return hipStreamSynchronize(stream) == hipSuccess;
}

void destroy_stream(void *stream)
{
    assert_hip(hipStreamDestroy(stream));
}
