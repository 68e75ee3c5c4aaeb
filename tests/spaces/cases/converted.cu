/*
 * Usage: case-converted MODE SPACE
 *
 * A CUDA solver that allocates with Stowage. MODE selects what happens to each step's block:
 *
 *   clean      It is released.
 *   lost       Its pointer is discarded.
 *   table      Its only pointer is stored in a table in SPACE.
 *   overflow   It is released, but in step 50 a kernel writes one element past its end.
 */
#include <stdio.h>
#include <stowage/stowage.h>
#include <string.h>

constexpr size_t CELL_COUNT = 100000;
constexpr int STEP_COUNT = 100;

static const char *mode;
double **row_table;

static __global__ void fill_field(double *field, size_t cell_count)
{
    const size_t index = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
    if (index < cell_count)
        field[index] = static_cast<double>(index);
}

static bool is_mode(const char *name)
{
    return strcmp(mode, name) == 0;
}

__attribute__((noinline)) static void advance_step(stow_space *space, int step)
{
    double *flux = STOW_NEW(space, "flux", double, CELL_COUNT), last_value;
    fill_field<<<CELL_COUNT / 256 + 2, 256>>>(flux, CELL_COUNT + (is_mode("overflow") && step == 50));
    stow_copy(&last_value, flux + CELL_COUNT - 1, sizeof last_value);
    if (is_mode("table"))
        stow_copy(row_table + step, &flux, sizeof flux);
    else if (!is_mode("lost"))
        stow_release(flux);
}

int main(int argc, char **argv)
{
    stow_space *space = argc == 3 ? stow_space_get(argv[2]) : nullptr;
    if (!space)
        return 2;
    mode = argv[1];
    if (is_mode("table"))
        row_table = STOW_NEW(space, "row table", double *, STEP_COUNT);
    for (int step = 0; step < STEP_COUNT; step++) {
        advance_step(space, step);
        stow_step();
    }
    printf("orphans before exit: %zu\n", stow_print_orphans(nullptr));
}
