/* Calls Stowage on the host, and leaves an array mapped to a device. Then allocates in the space argv[1], if given. */
#include <omp.h>
#include <stdio.h>
#include <stowage/stowage.h>

static double field[1 << 18];

int main(int argc, char **argv)
{
    stow_release(stow_alloc(stow_host(), "scratch", 100));
    printf("%d\n", omp_get_num_devices());
#pragma omp target enter data map(to : field) device(0) /* leak: main 1 2097152 omp:0 */
    printf("%d\n", omp_get_num_devices());
    if (argc == 1)
        return 0;

    double sent = 7, received = 0, *raw = omp_target_alloc(sizeof sent, 0);
    int failures = stow_copy(raw, &sent, sizeof sent) || stow_copy(&received, raw, sizeof sent);
    omp_target_free(raw, 0);
    stow_release(stow_alloc(stow_space_get(argv[1]), "work", 1000));
    stow_print_records(stderr, NULL, 0);
    stow_print_records(stderr, NULL, 1);
    printf("%d %g\n", failures, received);
}
