/* A simulated libnvidia-ml.so.1, which reports the memory of this process on the simulated CUDA driver. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sim.h"

enum {
    NVML_ERROR_NOT_FOUND = 6,
    NVML_ERROR_INSUFFICIENT_SIZE = 7
};

/* nvmlProcessInfo_v1_t */
struct process_info {
    unsigned pid;
    unsigned long long used_bytes;
};

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device);
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, struct process_info *processes);

static int ordinals[SIM_DEVICE_COUNT] = {0, 1};

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device)
{
    if (strcmp(bus_id, "0000:00:00.0") != 0 && strcmp(bus_id, "0000:01:00.0") != 0)
        return NVML_ERROR_NOT_FOUND;
    *device = &ordinals[bus_id[6] - '0'];
    return 0;
}

/* The environment variable SIM_PID_NAMESPACE simulates a container, in which getpid() is not the reported pid. */
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, struct process_info *processes)
{
    unsigned capacity = *count, pid = (unsigned)getpid();
    *count = 2;
    if (capacity < *count)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    processes[0] = (struct process_info){pid + 1, sim_options.foreign_bytes};
    processes[1] =
        (struct process_info){getenv("SIM_PID_NAMESPACE") ? pid + 2 : pid, sim_get_used_bytes(*(int *)device)};
    return 0;
}
