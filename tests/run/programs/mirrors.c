/* Maps labelled host blocks to a device, and releases some of them while they are still mapped. */
#include <stdlib.h>
#include <stowage/stowage.h>

enum {
    N = 1 << 18
};

int main(void)
{
    double *p = stow_calloc(stow_host(), "pressure", N, sizeof *p);
    double *v = stow_calloc(stow_host(), "velocity", N, sizeof *v);
    double *halo = calloc(N, sizeof *halo), *flux = calloc(N, sizeof *flux);
    double *plain = calloc(8, sizeof *plain);
    stow_label(halo, "halo");
#pragma omp target enter data map(to : p[0 : N], v[0 : N]) /* leak: velocity 1 2097152 omp:0 */
#pragma omp target enter data map(to : halo[100 : 50])     /* leak: halo 1 400 omp:0 */
#pragma omp target enter data map(to : flux[0 : 10])       /* leak: flux 1 80 omp:0 */
#pragma omp target enter data map(to : plain[0 : 8])       /* leak: main 1 64 omp:0 */
#pragma omp target map(tofrom : flux[1000 : 10])
    flux[1000] = 1;
    stow_label(flux, "flux");
#pragma omp target exit data map(delete : p[0 : N])
    stow_release(p);
    stow_release(v); /* site: release */
    free(halo);      /* site: free */
    free(flux);
    free(plain);
}
