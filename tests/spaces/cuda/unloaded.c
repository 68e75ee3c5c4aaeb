/* A program that is not linked with the driver. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "support.h"

static bool is_driver_loaded(void)
{
    return dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL;
}

static void copy_host_pages(void)
{
    char *pages = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill_pattern(pages, MIB, 1);
    assert_filled(pages, MIB, 1);
    ck_assert_int_eq(stow_memory_type_of(pages), STOW_MEMORY_UNREGISTERED);
}

SCENARIO(copy_with_driver_on_library_path)
{
    copy_host_pages();
    ck_assert(!is_driver_loaded());
    ck_assert_ptr_nonnull(stow_space_get("cuda"));
    ck_assert(is_driver_loaded());
}

TEST(host_copy_does_not_load_driver)
{
    char setting[] = "LD_LIBRARY_PATH=" DRIVER;
    *strrchr(setting, '/') = '\0';
    assert_clean(RUN(copy_with_driver_on_library_path, "", setting));
}

TEST(driver_loaded_later_is_detected)
{
    copy_host_pages();
    void *driver = dlopen(DRIVER, RTLD_NOW), *context = NULL, *device_memory = NULL;
    int device = 0;
    ck_assert_ptr_nonnull(driver);
    ((int (*)(unsigned))dlsym(driver, "cuInit"))(0);
    ((int (*)(int *, int))dlsym(driver, "cuDeviceGet"))(&device, 0);
    ((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, device);
    ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
    ((int (*)(void **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&device_memory, 100);
    fill_pattern(device_memory, 100, 2);
    assert_filled(device_memory, 100, 2);
    ck_assert_int_eq(stow_memory_type_of(device_memory), STOW_MEMORY_DEVICE);
}

SCENARIO(request_cuda_space)
{
    assert_returns_null(stow_space_get("cuda"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "there is no CUDA driver: ");
    assert_contains(stow_last_message(), "libcuda.so.1");
    copy_host_pages();
}

/* An empty libcuda.so.1 makes dlopen fail even if this machine has a real driver. */
TEST(get_reports_driver_load_error)
{
    char directory[] = "/tmp/stowage-XXXXXX", file[64], setting[64];
    ck_assert_ptr_nonnull(mkdtemp(directory));
    snprintf(file, sizeof file, "%s/libcuda.so.1", directory);
    snprintf(setting, sizeof setting, "LD_LIBRARY_PATH=%s", directory);
    fclose(fopen(file, "w"));
    struct process_result result = RUN(request_cuda_space, "", setting);
    remove(file);
    remove(directory);
    assert_clean(result);
}
