/* Runs the tiled stencil in a space, and compares it with a plain loop. */
#include "tiles.h"

#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

/* Neither extent is a multiple of TILE. */
constexpr int ROWS = 100, COLUMNS = 75;

static double in[ROWS + 2][COLUMNS + 2], out[ROWS][COLUMNS];

static void require_success(bool succeeded, const char *cause)
{
    if (!succeeded) {
        (void)fprintf(stderr, "stowage-tiles: %s\n", cause ? cause : stow_last_message());
        exit(2);
    }
}

#ifdef TILES_OMP
static const char *launch_omp(struct job job, int device)
{
#pragma omp target teams distribute device(device) firstprivate(job)
    for (int tile_index = 0; tile_index < job.tiles; tile_index++) {
        /* `memory` is declared between `teams` and `parallel`, so each team has its own. */
        alignas(16) char memory[4096];
        const size_t size = job.scratch_bytes < sizeof memory ? job.scratch_bytes : sizeof memory;

#pragma omp parallel
        do_tile(&job, stow_scratch_in(job.plan, memory, size), tile_index);
    }
    return NULL;
}
#endif

static const char *launch_kernel(struct job job, const char *space)
{
    const char *colon = strchr(space, ':');
    const int device = colon ? (int)strtol(colon + 1, NULL, 10) : 0;

    (void)job, (void)device;
#ifdef TILES_OMP
    if (strncmp(space, "omp", 3) == 0) {
        return launch_omp(job, device);
    }
#endif
#ifdef TILES_CUDA
    if (strncmp(space, "cuda", 4) == 0) {
        return launch_cuda(job, device);
    }
#endif
    return "this build has no kernel for that space";
}

static void run_tiled(stow_space *space, size_t shortfall)
{
    double *u = stow_alloc(space, "input", sizeof in), *v = stow_alloc(space, "output", sizeof out);

    require_success(u && v && stow_copy(u, in, sizeof in) == STOW_OK, NULL);

    struct job job = {.out = STOW_VIEW(double, v, ROWS, COLUMNS),
                      .in = STOW_REBASE(STOW_VIEW(double, u, ROWS + 2, COLUMNS + 2), -1, -1),
                      .tiles_across = (COLUMNS + TILE - 1) / TILE,
                      .plan = stow_scratch_plan(space)};

    job.tiles = job.tiles_across * ((ROWS + TILE - 1) / TILE);
    carve_tile(&job.plan);
    job.scratch_bytes = stow_scratch_used(job.plan) - shortfall;
    printf("%d tiles on %s, with %zu bytes of scratch each\n", job.tiles, stow_space_name(space), job.scratch_bytes);

    const char *error = launch_kernel(job, stow_space_name(space));

    require_success(!error, error);
    require_success(stow_copy(out, v, sizeof out) == STOW_OK, NULL);
    stow_release(u);
    stow_release(v);
}

static int count_differences(void)
{
    int count = 0;

    for (int i = 1; i <= ROWS; i++) {
        for (int j = 1; j <= COLUMNS; j++) {
            count += out[i - 1][j - 1] != in[i - 1][j] + in[i + 1][j] + in[i][j - 1] + in[i][j + 1] - 4 * in[i][j];
        }
    }
    return count;
}

int main(int argc, char **argv)
{
    const bool is_undersized = argc == 3 && strcmp(argv[1], "--too-little") == 0;

    require_success(argc == 2 + is_undersized && argv[argc - 1][0] != '-',
                    "usage: stowage-tiles [--too-little] SPACE, where SPACE is such as omp or cuda");

    stow_space *space = stow_space_get(argv[argc - 1]);

    require_success(space != NULL, NULL);
    /* Integer values make the sums exact on every processor. */
    for (int i = 0; i < ROWS + 2; i++) {
        for (int j = 0; j < COLUMNS + 2; j++) {
            in[i][j] = (i * i * 31 + j * j * j * 17 + i * j) % 1009;
        }
    }
    run_tiled(space, is_undersized ? 1 : 0);

    const int differences = count_differences();

    printf("%d of %d points differ from the plain loop\n", differences, ROWS * COLUMNS);
    return differences == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
