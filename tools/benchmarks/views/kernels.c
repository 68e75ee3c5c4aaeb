/*
 * The same kernels with raw indexing, with plain STOW_AT and with STOW_FOR. This file is compiled three times: with
 * STOW_NO_BOUNDS_CHECK, with STOW_NO_CONTINUE, and with neither.
 */
#include "kernels.h"

#if defined(STOW_NO_BOUNDS_CHECK)
#define SQUARE_KERNEL run_square_unchecked
#elif defined(STOW_NO_CONTINUE)
#define ROWS_KERNEL run_rows_stopping
#define SPANS_KERNEL run_sparse_stopping
#else
#define SQUARE_KERNEL run_square_plain
#define ROWS_KERNEL run_rows_loop
#define SPANS_KERNEL run_sparse_loop
#endif

#define AT(view, ...) STOW_AT(double, view, __VA_ARGS__)
#define RAW2(i, j) in[(i) * n + (j)]
#define RAW3(i, j, k) in[((i) * n + (j)) * n + (k)]
#define VIEW(...) AT(in, __VA_ARGS__)
#define FIVE_POINTS(at) (at(i, j) + 0.25 * (at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1)))
#define SEVEN_POINTS(at)                                                                                              \
    (at(i, j, k) + 0.125 * (at(i - 1, j, k) + at(i + 1, j, k) + at(i, j - 1, k) + at(i, j + 1, k) + at(i, j, k - 1) + \
                            at(i, j, k + 1)))
#define RAW_WEIGHT(w) values[(((w) * n + i) * n + j) * n + k]
#define VIEW_WEIGHT(w) AT(values, w, i, j, k)
#define THREE_POINTS(at, weight, w, i, j) \
    (weight(w) * at(i, j, k - 1) + weight((w) + 1) * at(i, j, k) + weight((w) + 2) * at(i, j, k + 1))
#define NINE_POINTS(at, weight, w, i)                                                  \
    (THREE_POINTS(at, weight, w, i, j - 1) + THREE_POINTS(at, weight, (w) + 3, i, j) + \
     THREE_POINTS(at, weight, (w) + 6, i, j + 1))
#define TWENTY_SEVEN_POINTS(at, weight) \
    (NINE_POINTS(at, weight, 0, i - 1) + NINE_POINTS(at, weight, 9, i) + NINE_POINTS(at, weight, 18, i + 1))

#ifdef SQUARE_KERNEL
void SQUARE_KERNEL(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in;
    const int64_t n = problem->n;
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            AT(out, i, j) = FIVE_POINTS(VIEW);
}
#endif

#ifdef ROWS_KERNEL
void ROWS_KERNEL(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in, values = problem->values;
    const stow_view starts = problem->starts, columns = problem->columns;
    STOW_FOR((i, 0, problem->n), STOW_USE(double, out), STOW_REACH(int, starts, (i, 0, 1)), STOW_SPAN(double, values),
             STOW_SPAN(int, columns), STOW_SPAN(double, in), {
                 double sum = 0;
                 STOW_FOR((k, STOW_AT(int, starts, i), STOW_AT(int, starts, i + 1)), STOW_USE(double, values),
                          STOW_USE(int, columns), { sum += AT(values, k) * AT(in, STOW_AT(int, columns, k)); });
                 AT(out, i) = sum;
             });
}

void SPANS_KERNEL(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in, values = problem->values;
    const stow_view starts = problem->starts, columns = problem->columns;
    STOW_FOR((i, 0, problem->n), STOW_USE(double, out), STOW_REACH(int, starts, (i, 0, 1)), STOW_SPAN(double, values),
             STOW_SPAN(int, columns), STOW_SPAN(double, in), {
                 const int64_t end = STOW_AT(int, starts, i + 1);
                 double sum = 0;
                 for (int64_t k = STOW_AT(int, starts, i); k < end; k++)
                     sum += AT(values, k) * AT(in, STOW_AT(int, columns, k));
                 AT(out, i) = sum;
             });
}
#endif

#if !defined(STOW_NO_BOUNDS_CHECK) && !defined(STOW_NO_CONTINUE)
void run_sparse_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data, *values = problem->values.data;
    const int *starts = problem->starts.data, *columns = problem->columns.data;
    const int64_t n = problem->n;
    for (int64_t i = 0; i < n; i++) {
        const int64_t end = starts[i + 1];
        double sum = 0;
        for (int64_t k = starts[i]; k < end; k++)
            sum += values[k] * in[columns[k]];
        out[i] = sum;
    }
}

void run_square_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data;
    const int64_t n = problem->n;
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            out[i * n + j] = FIVE_POINTS(RAW2);
}

void run_square_loop(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in;
    const int64_t n = problem->n;
    STOW_FOR((i, 1, n - 1), (j, 1, n - 1), STOW_USE(double, out), STOW_HALO(double, in, 1),
             { AT(out, i, j) = FIVE_POINTS(VIEW); });
}

void run_square_threads_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data;
    const int64_t n = problem->n;
#pragma omp parallel for
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            out[i * n + j] = FIVE_POINTS(RAW2);
}

void run_square_threads_loop(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in;
    const int64_t n = problem->n;
    STOW_FOR(STOW_PRAGMA(omp parallel for), (i, 1, n - 1), (j, 1, n - 1), STOW_USE(double, out),
             STOW_HALO(double, in, 1), {
        AT(out, i, j) = FIVE_POINTS(VIEW); });
}

void run_cube_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data;
    const int64_t n = problem->n;
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            for (int64_t k = 1; k < n - 1; k++)
                out[(i * n + j) * n + k] = SEVEN_POINTS(RAW3);
}

void run_cube_loop(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in;
    const int64_t n = problem->n;
    STOW_FOR((i, 1, n - 1), (j, 1, n - 1), (k, 1, n - 1), STOW_USE(double, out), STOW_HALO(double, in, 1),
             { AT(out, i, j, k) = SEVEN_POINTS(VIEW); });
}

void run_cube_threads_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data;
    const int64_t n = problem->n;
#pragma omp parallel for
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            for (int64_t k = 1; k < n - 1; k++)
                out[(i * n + j) * n + k] = SEVEN_POINTS(RAW3);
}

void run_cube_threads_loop(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in;
    const int64_t n = problem->n;
    STOW_FOR(STOW_PRAGMA(omp parallel for), (i, 1, n - 1), (j, 1, n - 1), (k, 1, n - 1),
             STOW_USE(double, out), STOW_HALO(double, in, 1),
             {
        AT(out, i, j, k) = SEVEN_POINTS(VIEW); });
}

/* This loop body is large enough to exceed optimiser thresholds that the other kernels stay below. */
void run_wide_raw(const struct problem *problem)
{
    double *out = problem->out.data;
    const double *in = problem->in.data, *values = problem->values.data;
    const int64_t n = problem->n;
    for (int64_t i = 1; i < n - 1; i++)
        for (int64_t j = 1; j < n - 1; j++)
            for (int64_t k = 1; k < n - 1; k++)
                out[(i * n + j) * n + k] = TWENTY_SEVEN_POINTS(RAW3, RAW_WEIGHT);
}

void run_wide_loop(const struct problem *problem)
{
    const stow_view out = problem->out, in = problem->in, values = problem->values;
    const int64_t n = problem->n;
    STOW_FOR((i, 1, n - 1), (j, 1, n - 1), (k, 1, n - 1), STOW_USE(double, out), STOW_HALO(double, in, 1),
             STOW_REACH(double, values, (0, 26), i, j, k),
             { AT(out, i, j, k) = TWENTY_SEVEN_POINTS(VIEW, VIEW_WEIGHT); });
}
#endif
