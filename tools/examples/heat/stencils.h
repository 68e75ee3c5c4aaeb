/*
 * The kernels, for the host and for devices. Before including this file, define KERNEL as a kernel's qualifiers
 * and FOR_EACH_POINT as the variant of STOW_FOR to use.
 */
#ifndef HEAT_STENCILS_H
#define HEAT_STENCILS_H

#include "heat.h"

/* One time step for the interior points. The edges stay at zero. */
KERNEL void diffuse_heat(struct task task, [[maybe_unused]] int device)
{
    const stow_view out = task.out, in = task.in;
    const int64_t edge = stow_view_extent(out, 0) - 1;
    const double rate = task.rate;

    FOR_EACH_POINT((i, 1, edge), (j, 1, edge), STOW_USE(double, out), STOW_HALO(double, in, 1), {
        const double centre = STOW_AT(double, in, i, j);
        const double neighbour_sum = STOW_AT(double, in, i - 1, j) + STOW_AT(double, in, i + 1, j) +
                                     STOW_AT(double, in, i, j - 1) + STOW_AT(double, in, i, j + 1);

        STOW_AT(double, out, i, j) = centre + rate * (neighbour_sum - 4 * centre);
    });
}

/* Interpolates to a mesh twice as fine. A fine point lies on a coarse one, or midway between two or four. The
 * coarse indices are not constant offsets from `i` and `j`, so each access is checked. */
KERNEL void interpolate_field(struct task task, [[maybe_unused]] int device)
{
    const stow_view out = task.out, in = task.in;
    const int64_t edge = stow_view_extent(out, 0) - 1;

    FOR_EACH_POINT((i, 1, edge), (j, 1, edge), STOW_USE(double, out), {
        const int64_t left = i / 2;
        const int64_t right = (i + 1) / 2;
        const int64_t below = j / 2;
        const int64_t above = (j + 1) / 2;

        STOW_AT(double, out, i, j) = (STOW_AT(double, in, left, below) + STOW_AT(double, in, left, above) +
                                      STOW_AT(double, in, right, below) + STOW_AT(double, in, right, above)) /
                                     4;
    });
}

/* Writes past the end through a raw pointer. Only the block's guard detects this. */
KERNEL void write_past_block(struct task task, [[maybe_unused]] int device)
{
    const stow_view out = task.out;
    const int64_t edge = stow_view_extent(out, 0);

    FOR_EACH_POINT((i, edge, edge + 1), (j, 0, 1), {
        double *data = (double *)stow_view_data(out);

        data[i * edge + j] = 1.0;
    });
}

/* Writes past the end of a row. The address is inside the block, so only a view detects this. */
KERNEL void write_past_row(struct task task, [[maybe_unused]] int device)
{
    const stow_view out = task.out;
    const int64_t edge = stow_view_extent(out, 1);

    FOR_EACH_POINT((i, 1, 2), (j, edge, edge + 1), STOW_USE(double, out), { STOW_AT(double, out, i, j) = 1.0; });
}

#endif
