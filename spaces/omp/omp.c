/*
 * The omp space: memory from omp_target_alloc.
 *
 * clang must link this module with its offload flags. Only then does it contain the constructor that initializes
 * libomptarget, without which omp_get_num_devices crashes.
 *
 * There is no `synchronize`, since OpenMP has no call that waits for a whole device.
 */
#include "spaces/module.h"

#include <dlfcn.h>
#include <link.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* The number of CPU devices in libomptarget. They are numbered after any GPUs. */
constexpr int CPU_DEVICE_COUNT = 4;

/* Returns libomp's parsed value of OMP_TARGET_OFFLOAD, for which omp.h has no query. 0 means "disabled". */
int __kmpc_get_target_offload(void);

/* `self` encodes the device number, so a space needs no allocation and is independent of the default device. */
static int get_device_number(const void *self)
{
    return (int)(intptr_t)self;
}

/*
 * The host's device number increases when a library with GPU code is loaded, so it cannot be cached. libomp's
 * omp_get_initial_device calls dlsym for libomptarget's version every time, so that function is cached instead.
 */
static int get_host_device_number(void)
{
    static int (*_Atomic cached_function)(void);
    int (*get_initial_device)(void) = cached_function;
    if (!get_initial_device) {
        Dl_info library;
        void *handle =
            dladdr((void *)omp_target_memcpy, &library) ? dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        get_initial_device = handle ? (int (*)(void))dlsym(handle, "omp_get_initial_device") : NULL;
        cached_function = get_initial_device = get_initial_device ? get_initial_device : omp_get_initial_device;
    }
    return get_initial_device();
}

static void *allocate_chunk(void *self, size_t size)
{
    return omp_target_alloc(size, get_device_number(self));
}

static void deallocate_chunk(void *self, void *ptr, size_t)
{
    omp_target_free(ptr, get_device_number(self));
}

static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction direction)
{
    int host = direction == STOW_WITHIN_SPACE ? 0 : get_host_device_number();
    int dst_device = direction == STOW_FROM_SPACE ? host : get_device_number(self);
    int src_device = direction == STOW_TO_SPACE ? host : get_device_number(self);

    return omp_target_memcpy(dst, src, size, 0, 0, dst_device, src_device) == 0 ? STOW_OK : STOW_ERR_BACKEND;
}

/* libomptarget treats the number after the last device as the host, and aborts on any higher number. */
static stow_status validate_device(int device, char *cause, size_t capacity)
{
    /* With offloading disabled, target regions run on the host. Name that cause rather than a missing device. */
    if (__kmpc_get_target_offload() == 0) {
        snprintf(cause, capacity, "OMP_TARGET_OFFLOAD disables the OpenMP devices");
        return STOW_ERR_UNAVAILABLE;
    }
    int count = omp_get_num_devices();
    if (count <= 0) {
        snprintf(cause, capacity, "the OpenMP runtime has no offload device");
        return STOW_ERR_UNAVAILABLE;
    }
    if (device < 0 || device >= count) {
        snprintf(cause, capacity, "there is no OpenMP device %d; the last is %d", device, count - 1);
        return STOW_ERR_UNAVAILABLE;
    }
    return STOW_OK;
}

static stow_status get_current_device(int *device, char *cause, size_t capacity)
{
    *device = omp_get_default_device();
    return validate_device(*device, cause, capacity);
}

static stow_status open_space(stow_memory_type type, int device, stow_space_ops *ops, void **self, char *cause,
                              size_t capacity)
{
    if (type != STOW_MEMORY_DEVICE) {
        snprintf(cause, capacity, "OpenMP offers device memory only");
        return STOW_ERR_UNAVAILABLE;
    }
    stow_status status = validate_device(device, cause, capacity);
    if (status != STOW_OK)
        return status;

    *self = (void *)(intptr_t)device;
    *ops = (stow_space_ops){
        .struct_size = sizeof *ops,
        .type = STOW_MEMORY_DEVICE,
        .allocate = allocate_chunk,
        .deallocate = deallocate_chunk,
        .copy = copy_bytes,
    };
    return STOW_OK;
}

/* Detection of a program that targets a GPU but gets a device on the CPU */

/* Error codes from cuda.h, which this module does not depend on. */
enum {
    CUDA_STUB_LIBRARY = 34,
    CUDA_NO_DEVICE = 100
};

#define FOREIGN_RUNTIME_ADVICE ", whose runtime is not the libomptarget behind this space; use cuda or hip"

static bool starts_with(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

/* Avoids memmem, because AddressSanitizer would report its reads of the redzones between a program's constants. */
[[gnu::no_sanitize_address]] static bool contains_string(const char *bytes, size_t size, const char *string)
{
    size_t length = strlen(string);
    for (size_t start = 0; start + length <= size; start++) {
        size_t match_length = 0;
        while (match_length < length && bytes[start + match_length] == string[match_length])
            match_length++;
        if (match_length == length)
            return true;
    }
    return false;
}

/* Returns whether the dynamic string table of `object` contains `name`. */
static bool has_symbol(const struct dl_phdr_info *object, const char *name)
{
    ElfW(Addr) string_table = 0;
    size_t size = 0;
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_DYNAMIC)
            continue;
        const ElfW(Dyn) *entry = (const void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag == DT_STRTAB)
                string_table = entry->d_un.d_ptr;
            else if (entry->d_tag == DT_STRSZ)
                size = entry->d_un.d_val;
        }
    }
    /* The dynamic loader relocates DT_STRTAB only if the dynamic section is writable. */
    if (string_table && string_table < object->dlpi_addr)
        string_table += object->dlpi_addr;
    return string_table && contains_string((const char *)string_table, size, name);
}

static bool has_string_constant(const struct dl_phdr_info *object, const char *string)
{
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R &&
            contains_string((const char *)(object->dlpi_addr + segment->p_vaddr), segment->p_filesz, string))
            return true;
    }
    return false;
}

/* If `object` belongs to a GPU program, returns why libomptarget does not offer the GPU. Otherwise returns NULL. */
static const char *get_gpu_code_diagnosis(const struct dl_phdr_info *object)
{
    const char *slash = strrchr(object->dlpi_name, '/');
    const char *name = slash ? slash + 1 : object->dlpi_name;
    if (starts_with(name, "libacchost") || starts_with(name, "libaccdevice"))
        return "the program offloads with NVHPC" FOREIGN_RUNTIME_ADVICE;
    if (starts_with(name, "libcrayacc"))
        return "the program offloads with Cray's compiler" FOREIGN_RUNTIME_ADVICE;
    /* These libraries contain the strings below without containing GPU code. */
    if (starts_with(name, "libgomp.") || starts_with(name, "libomp") || starts_with(name, "libstowage"))
        return NULL;
    if (starts_with(name, "libgomp-plugin-") || has_symbol(object, "GOMP_offload_register"))
        return "the program offloads with GCC" FOREIGN_RUNTIME_ADVICE;
    if (has_symbol(object, "__tgt_register_lib") &&
        (has_string_constant(object, "nvptx64-nvidia-cuda") || has_string_constant(object, "amdgcn-amd-amdhsa")))
        return "the program has GPU code that libomptarget has not accepted: it is for another GPU architecture, or "
               "from a CUDA version that this clang does not support";
    return NULL;
}

static int find_gpu_code(struct dl_phdr_info *object, size_t, void *diagnosis)
{
    return (*(const char **)diagnosis = get_gpu_code_diagnosis(object)) != NULL;
}

/* Returns the result of cuInit. Called only if the program has GPU code or requested "device". */
static int initialize_cuda(void *driver)
{
    int (*initialize)(unsigned) = driver ? (int (*)(unsigned))dlsym(driver, "cuInit") : NULL;
    int result = initialize ? initialize(0) : CUDA_NO_DEVICE;
    return result == CUDA_STUB_LIBRARY && access("/dev/nvidiactl", F_OK) != 0 ? CUDA_NO_DEVICE : result;
}

/* Returns whether the machine has a GPU that the program targets, and if so writes why OpenMP lacks it to `cause`. */
static bool diagnose_unused_gpu(bool is_generic_name, char *cause, size_t capacity)
{
    const char *diagnosis = NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    bool has_amd_gpu = access("/dev/kfd", F_OK) == 0;
    if (driver || has_amd_gpu)
        dl_iterate_phdr(find_gpu_code, &diagnosis);
    if (!diagnosis && !is_generic_name)
        return false;

    int result = initialize_cuda(driver);
    if (result == CUDA_NO_DEVICE && !has_amd_gpu)
        return false;
    if (result != 0 && result != CUDA_NO_DEVICE)
        snprintf(cause, capacity, "the CUDA driver failed to start, with error %d", result);
    else if (diagnosis)
        snprintf(cause, capacity, "%s", diagnosis);
    else
        snprintf(cause, capacity,
                 "the machine has a GPU, but the space %s is unavailable; asking for it by name "
                 "gives the cause",
                 result == 0 ? "cuda" : "hip");
    return true;
}

/* OpenMP has no query for a device's type. Only a CPU device allocates memory that the host can read. */
static bool is_host_readable(int device)
{
    char byte;
    struct iovec local = {&byte, 1}, remote = {omp_target_alloc(1, device), 1};
    bool is_readable = remote.iov_base && process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
    omp_target_free(remote.iov_base, device);
    return is_readable;
}

static bool is_cpu_fallback(int device, bool is_generic_name, char *cause, size_t capacity)
{
    /* If any GPU is available, the program selected the CPU device deliberately. */
    return OFFERS_CPU_DEVICES && device < CPU_DEVICE_COUNT && omp_get_num_devices() == CPU_DEVICE_COUNT &&
           diagnose_unused_gpu(is_generic_name, cause, capacity) && is_host_readable(device);
}

const struct space_module stow_module = {
    .version = MODULE_VERSION,
    .get_current_device = get_current_device,
    .open_space = open_space,
    .is_cpu_fallback = is_cpu_fallback,
};
