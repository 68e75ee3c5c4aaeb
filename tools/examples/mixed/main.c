/* C allocates a field, Fortran smooths it and C++ monitors it. One report covers all three. */
#include <stdio.h>

#include "parts.h"

constexpr int CELLS = 101;
constexpr int STEPS = 4;

int main(void)
{
    double *temperature = stow_calloc(stow_host(), "temperature", CELLS, sizeof *temperature);
    if (!temperature)
        return 1;
    temperature[CELLS / 2] = 256;
    start_smoothing(temperature, CELLS);
    start_monitor(temperature);

    for (int step = 0; step < STEPS; step++) {
        smooth_field();
        printf("step %d: peak %g\n", step, record_peak());
        stow_step();
    }
    stow_print_records(stdout, NULL, 1);

    /* The order does not matter: the last release frees the field. */
    stow_release(temperature);
    finish_smoothing();
    finish_monitor();
    return 0;
}
