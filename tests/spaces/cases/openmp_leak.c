/*
 * An OpenMP program with GPU code, which links Stowage and uses it only on the host. It leaks blocks that are small
 * enough for libomptarget's memory manager, and prints the device count before and after.
 */
#include <omp.h>
#include <stdio.h>
#include <stowage/stowage.h>

int main(void)
{
    stow_release(stow_alloc(stow_host(), "scratch", 100));
    int initial_device_count = omp_get_num_devices(), failure_count = 0;
    for (int i = 0; i < 1000; i++)
        failure_count += !omp_target_alloc(8000, 0); /* LEAK */
    omp_target_free(omp_target_alloc(4000, 0), 0);
    printf("devices: %d, then %d\n", initial_device_count, omp_get_num_devices());
    return failure_count != 0;
}
