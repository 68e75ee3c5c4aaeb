/* Leaks HIP memory. See leaks.c for the format of the "leak:" comments. */
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>

int main(void)
{
    void *ptr;
    __typeof__(hipMalloc) *looked_up_malloc = dlsym(dlopen("libamdhip64.so.7", RTLD_NOW), "hipMalloc");
    int failures = hipSetDevice(1) != 0;
    failures += hipMalloc(&ptr, 1000) != 0;           /* leak: main 1 1000 hip:1 */
    failures += hipMallocManaged(&ptr, 4096, 1) != 0; /* leak: main 1 4096 hip-managed:1 */
    failures += hipHostMalloc(&ptr, 3000, 1) != 0;    /* leak: main 1 3000 hip-pinned:1 */
    failures += looked_up_malloc(&ptr, 4000) != 0;    /* leak: main 1 4000 hip:1 */
    failures += hipMalloc(&ptr, 60000) || hipFree(ptr);
    failures += hipHostMalloc(&ptr, 100, 1) || hipHostFree(ptr);
    printf("%d %d\n", failures, hipMalloc(&ptr, (size_t)1 << 50));
}
