/* The kernels as OpenMP target regions. A view already holds a device address, so its elements need
 * no mapping. */
#define KERNEL static
#define FOR_EACH_POINT(...)                                                                    \
    STOW_FOR(STOW_PRAGMA(omp target teams distribute parallel for collapse(2) device(device)), \
             __VA_ARGS__)
#include "stencils.h"

const struct kernels omp_kernels = {
    "OpenMP target regions", "omp:", {diffuse_heat, interpolate_field, write_past_block, write_past_row}, NULL, false};
