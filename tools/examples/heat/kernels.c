/* The host's kernels, and the choice of kernels for a space. */
#define KERNEL static
#define FOR_EACH_POINT STOW_FOR
#include "stencils.h"

#include <stdlib.h>
#include <string.h>

const struct kernels host_kernels = {
    "host loops", "host", {diffuse_heat, interpolate_field, write_past_block, write_past_row}, NULL, false};

static const struct kernels *const available_kernels[] = {
    &host_kernels,
#ifdef HEAT_OMP
    &omp_kernels,
#endif
#ifdef HEAT_CUDA
    &cuda_kernels,
#endif
    NULL,
};

const struct kernels *find_kernels(const stow_space *space)
{
    for (const struct kernels *const *entry = available_kernels; *entry; entry++) {
        const struct kernels *kernels = *entry;

        if (strncmp(stow_space_name(space), kernels->space_prefix, strlen(kernels->space_prefix)) == 0 &&
            (!kernels->is_available || kernels->is_available(get_device_index(space)))) {
            return kernels;
        }
    }
    return stow_space_type(space) == STOW_MEMORY_DEVICE ? NULL : &host_kernels;
}

int get_device_index(const stow_space *space)
{
    const char *colon = strchr(stow_space_name(space), ':');

    return colon ? (int)strtol(colon + 1, NULL, 10) : 0;
}
