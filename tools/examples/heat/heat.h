/*
 * Heat conduction in a unit square whose edges are held at zero, by explicit finite differences on a mesh that is
 * refined during the run. Start reading at solver.c.
 */
#ifndef HEAT_H
#define HEAT_H

#ifdef HEAT_PLAIN_MALLOC
#include "plain.h"
#else
#include <stowage/stowage.h>
#include <stowage/view.h>
#endif

struct options {
    const char *space;
    int size;   /* The cells along an edge of the first mesh. */
    int levels; /* The number of meshes, each twice as fine as the previous one. */
    int steps;  /* The time steps on each mesh. */
    bool dump;

    /* The bugs to inject. */
    bool leak, overrun, bad_index;
    int grow_from; /* The first step that leaks, or -1. */
};

/* Returns the solution's maximum error, as a fraction of the peak temperature. */
double run_solver(stow_space *space, const struct options *options);

/* The upper bound of run_solver()'s result when the first mesh has `size` cells per edge. */
double get_error_bound(int size);

/* Views are plain values, so a task can be passed to a device unchanged. */
struct task {
    stow_view out, in;
    double rate;  /* The time step divided by the square of the spacing. */
    void *stream; /* For asynchronous kernels. */
};

/* The functions in stencils.h, in order. */
enum kernel {
    DIFFUSE,
    REFINE,
    OVERRUN,
    BAD_INDEX,
    KERNEL_COUNT
};

/* The kernels for one kind of space. */
struct kernels {
    const char *name;
    const char *space_prefix; /* They support the spaces whose names have this prefix. */
    void (*run[KERNEL_COUNT])(struct task task, int device);
    bool (*is_available)(int device); /* NULL if they are always available. */
    bool is_asynchronous;             /* If false, a kernel is complete when its function returns. */
};

extern const struct kernels host_kernels, omp_kernels, cuda_kernels;

/* Returns the kernels that can access the memory of `space`, or NULL if data must be staged through the host. */
const struct kernels *find_kernels(const stow_space *space);

/* Returns N for a space named "NAME:N", and otherwise 0. */
int get_device_index(const stow_space *space);

#endif
