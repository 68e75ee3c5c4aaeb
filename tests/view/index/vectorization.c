/* Compile-only test: with STOW_NO_BOUNDS_CHECK, the compiler must report that it vectorized each loop. */
#define STOW_NO_BOUNDS_CHECK
#include <stowage/view.h>

#ifdef LOCAL_VIEWS
void add_with_local_views(double *out, const double *in, int nx, int ny)
{
    const stow_view a = STOW_VIEW(double, out, nx, ny);
    const stow_view b = STOW_VIEW(double, in, nx, ny);

    for (int i = 0; i < nx; i++) {
        for (int j = 1; j < ny; j++) {
            STOW_AT(double, a, i, j) = STOW_AT(double, b, i, j - 1) + STOW_AT(double, b, i, j);
        }
    }
}
#else
void add_with_parameter_views(stow_view a, stow_view b, int nx, int ny)
{
    for (int j = 0; j < ny; j++) {
        for (int i = 1; i < nx; i++) {
            STOW_AT(float, a, i, j) = STOW_AT(float, b, i - 1, j) + STOW_AT(float, b, i, j);
        }
    }
}
#endif
