/* A tiled five-point stencil. CUDA blocks and OpenMP teams both run this source. */
#ifndef TILES_H
#define TILES_H

#include <stowage/scratch.h>

STOW_BEGIN_DECLS

enum {
    TILE = 16
};

struct job {
    stow_view out; /* rows by columns */
    stow_view in;  /* like `out`, plus ghost cells at index -1 and past the end */
    int tiles_across, tiles;
    stow_scratch plan;
    size_t scratch_bytes; /* per team */
};

/* Defines the scratch layout. The host calls it on a plan to compute the size. */
STOW_INLINE stow_view carve_tile(stow_scratch *scratch)
{
    return STOW_REBASE(STOW_CARVE(double, scratch, "tile", TILE + 2, TILE + 2), -1, -1);
}

STOW_INLINE double apply_stencil(stow_view u, int64_t i, int64_t j)
{
    return STOW_AT(double, u, i - 1, j) + STOW_AT(double, u, i + 1, j) + STOW_AT(double, u, i, j - 1) +
           STOW_AT(double, u, i, j + 1) - 4 * STOW_AT(double, u, i, j);
}

/* Every thread of a team calls this. The team may have any size. */
STOW_INLINE void do_tile(const struct job *job, stow_scratch scratch, int tile_index)
{
    const stow_view tile = carve_tile(&scratch);
    const int64_t top = tile_index / job->tiles_across * TILE, rows = stow_view_extent(job->out, 0);
    const int64_t left = tile_index % job->tiles_across * TILE, columns = stow_view_extent(job->out, 1);

    for (int k = stow_team_thread(); k < (TILE + 2) * (TILE + 2); k += stow_team_size()) {
        const int i = k / (TILE + 2) - 1, j = k % (TILE + 2) - 1;

        if (top + i <= rows && left + j <= columns) {
            STOW_AT(double, tile, i, j) = STOW_AT(double, job->in, top + i, left + j);
        }
    }
    stow_team_barrier();
    for (int k = stow_team_thread(); k < TILE * TILE; k += stow_team_size()) {
        const int i = k / TILE, j = k % TILE;

        if (top + i < rows && left + j < columns) {
            STOW_AT(double, job->out, top + i, left + j) = apply_stencil(tile, i, j);
        }
    }
}

/* Computes every tile and waits. Returns NULL, or an error message. */
const char *launch_cuda(struct job job, int device);

STOW_END_DECLS

#endif
