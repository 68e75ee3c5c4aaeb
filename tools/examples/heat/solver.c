/* The solver. It is the same for every memory space. */
#include "heat.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The temperature at the corners of `cells` by `cells` square cells. */
struct field {
    double *data;
    int cells;
};

struct solver {
    const struct options *options;
    stow_space *space;
    stow_queue *queue;             /* A stream on a GPU. A time step never waits for it. */
    const struct kernels *kernels; /* NULL if the space has none. */
    struct field field;
    int step;
    double time;

    /* A probe that is sampled after every step. `readings` is in `space`, and `reading_times` on the host. */
    double probe_x, probe_y;
    double *readings;
    double *reading_times;
};

constexpr double PI = 3.14159265358979323846;

/* get_error_bound() holds up to this time. */
constexpr double MAX_SIMULATED_TIME = 0.02;

static double get_peak_temperature(double time)
{
    return exp(-5 * PI * PI * time);
}

/* The analytic solution: one decaying sine mode. It is asymmetric in `x` and `y`, to expose swapped indices. */
static double get_exact_temperature(double x, double y, double time)
{
    return get_peak_temperature(time) * sin(PI * x) * sin(2 * PI * y);
}

static double get_relative_error(double temperature, double x, double y, double time)
{
    return isfinite(temperature) ? fabs(temperature - get_exact_temperature(x, y, time)) / get_peak_temperature(time)
                                 : HUGE_VAL;
}

/* With spacing h on the first mesh, interpolation adds at most 8.3 h^2 of error, and the stencil 4.9 h^2. */
double get_error_bound(int size)
{
    return 14.0 / size / size;
}

static void require_success(bool succeeded)
{
    if (!succeeded) {
        (void)fprintf(stderr, "stowage-heat: stopping: %s\n", stow_last_message());
        exit(EXIT_FAILURE);
    }
}

static size_t get_field_bytes(struct field field)
{
    return ((size_t)field.cells + 1) * ((size_t)field.cells + 1) * sizeof(double);
}

static stow_view get_field_view(struct field field)
{
    return STOW_VIEW(double, field.data, field.cells + 1, field.cells + 1);
}

/* The field is zeroed, which is the temperature of the edges. */
static struct field allocate_field(stow_space *space, const char *label, int cells)
{
    const size_t points = ((size_t)cells + 1) * ((size_t)cells + 1);
    const struct field field = {stow_calloc(space, label, points, sizeof(double)), cells};

    require_success(field.data != NULL);
    return field;
}

/* Allocates in stream order, so the block may still be in use by earlier work in `solver->queue`. */
static struct field allocate_field_async(const struct solver *solver, int cells)
{
    struct field field = {.cells = cells};

    field.data = stow_alloc_async(solver->queue, solver->space, "temperature", get_field_bytes(field));
    require_success(field.data && stow_memset_async(solver->queue, field.data, 0, get_field_bytes(field)) == STOW_OK);
    return field;
}

static struct field copy_to_host(struct field field, const char *label)
{
    const struct field copy = allocate_field(stow_host(), label, field.cells);

    require_success(stow_copy(copy.data, field.data, get_field_bytes(field)) == STOW_OK);
    return copy;
}

/* Runs `kernel` in the solver's space or, if that space has no kernels, on a host copy of the data. */
static void run_kernel(const struct solver *solver, enum kernel kernel, struct field out, struct field in, double rate)
{
    if (!solver->kernels || !solver->kernels->is_asynchronous) {
        require_success(stow_queue_wait(solver->queue) == STOW_OK);
    }
    if (solver->kernels) {
        const struct task task = {get_field_view(out), get_field_view(in), rate, stow_queue_native(solver->queue)};

        solver->kernels->run[kernel](task, get_device_index(solver->space));
        return;
    }
    const struct field host_out = copy_to_host(out, "staged temperature");
    const struct field host_in = copy_to_host(in, "staged temperature");

    host_kernels.run[kernel]((struct task){get_field_view(host_out), get_field_view(host_in), rate, NULL}, 0);
    require_success(stow_copy(out.data, host_out.data, get_field_bytes(out)) == STOW_OK);
    stow_release(host_out.data);
    stow_release(host_in.data);
}

/* Fills the first mesh on the host, and moves it to the solver's space. */
static void initialize_solver(struct solver *solver)
{
    const int cells = solver->options->size;
    struct field field = allocate_field(stow_host(), "temperature", cells);
    const stow_view view = get_field_view(field);

    for (int i = 1; i < cells; i++) {
        for (int j = 1; j < cells; j++) {
            STOW_AT(double, view, i, j) = get_exact_temperature((double)i / cells, (double)j / cells, 0);
        }
    }
    field.data = stow_realloc_in(solver->space, NULL, field.data, get_field_bytes(field));
    solver->field = field;

    /* The probe is on a point of the first mesh, and therefore of every mesh. */
    solver->probe_x = floor(cells / 2.0) / cells;
    solver->probe_y = floor(cells / 4.0) / cells;
    solver->readings = STOW_NEW(solver->space, "probe readings", double, 0);
    solver->reading_times = STOW_NEW(stow_host(), "probe times", double, 0);
    require_success(field.data && solver->readings && solver->reading_times);
}

/* Adds capacity for one more level's readings. Each array keeps its contents, label and space. */
static void extend_readings(struct solver *solver)
{
    const size_t bytes = ((size_t)solver->step + (size_t)solver->options->steps) * sizeof(double);

    solver->readings = stow_realloc(solver->readings, bytes);
    solver->reading_times = stow_realloc(solver->reading_times, bytes);
    require_success(solver->readings && solver->reading_times);
}

/* stow_copy_async() accepts interior pointers, in any space. */
static void read_probe(struct solver *solver)
{
    const struct field field = solver->field;
    const long i = lround(solver->probe_x * field.cells);
    const long j = lround(solver->probe_y * field.cells);

    require_success(stow_copy_async(solver->queue, solver->readings + solver->step,
                                    field.data + i * (field.cells + 1) + j, sizeof(double)) == STOW_OK);
    solver->reading_times[solver->step] = solver->time;
}

static void take_step(struct solver *solver)
{
    const struct options *options = solver->options;
    const double spacing = 1.0 / solver->field.cells;
    const double max_stable_dt = 0.2 * spacing * spacing;
    const double dt = fmin(max_stable_dt, MAX_SIMULATED_TIME / options->levels / options->steps);

    /* The queue reuses its released blocks immediately, so allocating in every step is cheap. */
    const struct field next = allocate_field_async(solver, solver->field.cells);

    run_kernel(solver, DIFFUSE, next, solver->field, dt / (spacing * spacing));
    stow_release_async(solver->queue, solver->field.data);
    solver->field = next;
    solver->time += dt;
    read_probe(solver);

    if (options->grow_from >= 0 && solver->step >= options->grow_from) {
        require_success(STOW_NEW(solver->space, "edge flux", double, 4) != NULL);
    }
    solver->step++;
    stow_step();
}

static void refine_mesh(struct solver *solver)
{
    const struct field coarse = solver->field;

    stow_region_push("refine");
    stow_relabel(coarse.data, "coarse temperature");
    solver->field = allocate_field_async(solver, 2 * coarse.cells);
    run_kernel(solver, REFINE, solver->field, coarse, 0);

    if (solver->options->dump && coarse.cells == solver->options->size) {
        stow_print_records(stdout, NULL, 1);
    }
    if (!solver->options->leak) {
        stow_release_async(solver->queue, coarse.data);
    }
    stow_region_pop();
}

static void inject_invalid_writes(const struct solver *solver)
{
    if (solver->options->bad_index) {
        run_kernel(solver, BAD_INDEX, solver->field, solver->field, 0);
    }
    if (solver->options->overrun) {
        run_kernel(solver, OVERRUN, solver->field, solver->field, 0);
    }
}

static void solve_level(struct solver *solver, int level)
{
    stow_region_push(stow_labelf("level %d", level));
    if (level > 0) {
        refine_mesh(solver);
    }
    extend_readings(solver);
    for (int step = 0; step < solver->options->steps; step++) {
        take_step(solver);
    }
    if (level == 0) {
        inject_invalid_writes(solver);
    }
    require_success(stow_queue_wait(solver->queue) == STOW_OK);
    /* A release checks the guard only of a host block. stow_check_all() also checks device blocks. */
    require_success(stow_check_all() == STOW_OK);
    stow_region_pop();
}

static double compute_field_error(const struct solver *solver)
{
    const struct field field = copy_to_host(solver->field, "result");
    const stow_view view = get_field_view(field);
    double max_error = 0;

    for (int i = 0; i <= field.cells; i++) {
        for (int j = 0; j <= field.cells; j++) {
            max_error = fmax(max_error, get_relative_error(STOW_AT(double, view, i, j), (double)i / field.cells,
                                                           (double)j / field.cells, solver->time));
        }
    }
    stow_release(field.data);
    return max_error;
}

static double compute_probe_error(struct solver *solver)
{
    double max_error = 0;

    solver->readings = stow_realloc_in(stow_host(), NULL, solver->readings, (size_t)solver->step * sizeof(double));
    require_success(solver->readings != NULL);
    for (int step = 0; step < solver->step; step++) {
        max_error = fmax(max_error, get_relative_error(solver->readings[step], solver->probe_x, solver->probe_y,
                                                       solver->reading_times[step]));
    }
    return max_error;
}

double run_solver(stow_space *space, const struct options *options)
{
    struct solver solver = {.options = options, .space = space, .kernels = find_kernels(space)};
    double error = 0;

    solver.queue = stow_queue_create(space);
    require_success(solver.queue != NULL);
    initialize_solver(&solver);
    for (int level = 0; level < options->levels; level++) {
        solve_level(&solver, level);

        const double level_error = compute_field_error(&solver);

        printf("level %d: %d x %d cells, step %d, time %.5f, error %.2e\n", level, solver.field.cells,
               solver.field.cells, solver.step, solver.time, level_error);
        error = fmax(error, level_error);
    }
    error = fmax(error, compute_probe_error(&solver));

    stow_release(solver.field.data);
    stow_release(solver.readings);
    stow_release(solver.reading_times);
    require_success(stow_queue_destroy(solver.queue) == STOW_OK);
    return error;
}
