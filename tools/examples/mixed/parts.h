/* The Fortran and C++ components. Each retains `temperature` from its start call to its finish call. */
#ifndef MIXED_PARTS_H
#define MIXED_PARTS_H

#include <stowage/stowage.h>

STOW_BEGIN_DECLS

void start_smoothing(double *temperature, int cells);
void smooth_field(void);
void finish_smoothing(void);

void start_monitor(const double *temperature);
double record_peak(void);
void finish_monitor(void);

STOW_END_DECLS

#endif
