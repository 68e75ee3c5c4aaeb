/*
 * Usage: device-orphans MODE. Allocates device, managed and pinned memory on the simulated driver, whose table has the
 * address of every block. MODE is where the program stores the three addresses, or "lost".
 */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static CUdeviceptr global_slots[3];
static _Thread_local CUdeviceptr thread_slots[3];
static CUdeviceptr *volatile slots;
static CUcontext context;

static CUdeviceptr *select_slots(const char *mode)
{
    const int protection = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void *pinned;
    if (strcmp(mode, "heap") == 0)
        return calloc(1, sizeof global_slots);
    if (strcmp(mode, "mapping") == 0)
        return mmap(NULL, sizeof global_slots, protection, flags, -1, 0);
    if (strcmp(mode, "pinned") == 0)
        return cuMemHostAlloc(&pinned, sizeof global_slots, CU_MEMHOSTALLOC_PORTABLE) == CUDA_SUCCESS ? pinned : NULL;
    if (strstr(mode, "raw-mapping")) {
        /* The inaccessible pages keep the kernel from merging the mapping with another. */
        long start = syscall(SYS_mmap, NULL, 3 * 4096L, PROT_NONE, flags, -1L, 0L) + 4096;
        return syscall(SYS_mprotect, start, 4096L, protection) == 0 ? (CUdeviceptr *)start : NULL;
    }
    return strcmp(mode, "thread-local") == 0 ? thread_slots : global_slots;
}

int main(int, char **argv)
{
    CUdevice device;
    if (cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) ||
        cuCtxSetCurrent(context) || !(slots = select_slots(argv[1])) || cuMemAlloc(&slots[0], 1000) ||
        cuMemAllocManaged(&slots[1], 2000, 1) || cuMemHostAlloc((void **)&slots[2], 3000, CU_MEMHOSTALLOC_PORTABLE))
        return 3;
    if (strcmp(argv[1], "lost") == 0)
        explicit_bzero(slots, sizeof global_slots);
    if (strcmp(argv[1], "unreferenced-raw-mapping") == 0)
        slots = NULL;
}
