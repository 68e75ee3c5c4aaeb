/* CHOLMOD factorizes and solves a Poisson problem, with all its allocations routed through Stowage. */
#include "support.h"

#include <cholmod.h>
#include <math.h>
#include <stdio.h>
#include <stowage/suitesparse.h>

enum {
    GRID_SIZE = 100,
    UNKNOWN_COUNT = GRID_SIZE * GRID_SIZE
};

static stow_space *space;
static cholmod_common common;

/* Routes CHOLMOD's later allocations to the child space called `name`. */
static void enter_phase(const char *name)
{
    assert_ok(stow_route_suitesparse(stow_space_child(space, name)));
}

static void start_cholmod(int method)
{
    space = stow_space_child(stow_host(), "cholmod");
    cholmod_start(&common);
    common.supernodal = method;
    common.print = 0;
}

static void add_entry(cholmod_triplet *entries, int row, int column, double value)
{
    if (entries->nnz == entries->nzmax)
        REQUIRE(cholmod_reallocate_triplet(2 * entries->nzmax, entries, &common));
    ((int *)entries->i)[entries->nnz] = row;
    ((int *)entries->j)[entries->nnz] = column;
    ((double *)entries->x)[entries->nnz++] = value;
}

/* Builds the upper triangle of the five-point Laplacian, in arrays that grow by reallocation. */
static cholmod_sparse *build_laplacian(void)
{
    enter_phase("matrix");
    cholmod_triplet *entries = cholmod_allocate_triplet(UNKNOWN_COUNT, UNKNOWN_COUNT, 1, 1, CHOLMOD_REAL, &common);
    for (int node = 0; node < UNKNOWN_COUNT; node++) {
        add_entry(entries, node, node, 4);
        if (node % GRID_SIZE > 0)
            add_entry(entries, node - 1, node, -1);
        if (node >= GRID_SIZE)
            add_entry(entries, node - GRID_SIZE, node, -1);
    }
    cholmod_sparse *matrix = cholmod_triplet_to_sparse(entries, 0, &common);
    cholmod_free_triplet(&entries, &common);
    return matrix;
}

/* Returns NULL if an allocation fails. */
static cholmod_factor *factorize_matrix(cholmod_sparse *matrix)
{
    enter_phase("factor");
    cholmod_factor *factor = cholmod_analyze(matrix, &common);
    if (factor && (!cholmod_factorize(matrix, factor, &common) || common.status < CHOLMOD_OK))
        cholmod_free_factor(&factor, &common);
    return factor;
}

/* Applies the stencil to `u` directly, so that a corrupted matrix cannot validate its own solution. */
static double compute_max_residual(const double *u)
{
    double max_residual = 0;
    for (int node = 0; node < UNKNOWN_COUNT; node++) {
        double sum = 4 * u[node];
        sum -= node % GRID_SIZE > 0 ? u[node - 1] : 0;
        sum -= node % GRID_SIZE < GRID_SIZE - 1 ? u[node + 1] : 0;
        sum -= node >= GRID_SIZE ? u[node - GRID_SIZE] : 0;
        sum -= node < UNKNOWN_COUNT - GRID_SIZE ? u[node + GRID_SIZE] : 0;
        REQUIRE(isfinite(sum));
        max_residual = fmax(max_residual, fabs(sum - 1));
    }
    return max_residual;
}

static void assert_solves(cholmod_factor *factor)
{
    enter_phase("vectors");
    cholmod_dense *load = cholmod_ones(UNKNOWN_COUNT, 1, CHOLMOD_REAL, &common);
    cholmod_dense *solution = cholmod_solve(CHOLMOD_A, factor, load, &common);
    ck_assert_double_lt(compute_max_residual(solution->x), 1e-9);
    cholmod_free_dense(&load, &common);
    cholmod_free_dense(&solution, &common);
}

static const int methods[] = {CHOLMOD_SIMPLICIAL, CHOLMOD_SUPERNODAL};

TEST_EACH(solve_is_accurate_and_leaks_nothing, methods)
{
    start_cholmod(methods[row]);
    cholmod_sparse *matrix = build_laplacian();
    cholmod_factor *factor = factorize_matrix(matrix);
    assert_solves(factor);

    ck_assert_str_eq(stow_space_name(get_record(matrix->x).space), "host/cholmod/matrix");
    ck_assert_str_eq(stow_space_name(get_record(factor->x).space), "host/cholmod/factor");
    assert_live(space, common.memory_inuse, common.malloc_count);
    assert_ok(stow_check_all());

    cholmod_free_factor(&factor, &common);
    cholmod_free_sparse(&matrix, &common);
    cholmod_finish(&common);
    assert_live(NULL, 0, 0);
}

TEST(space_limit_causes_recoverable_out_of_memory)
{
    start_cholmod(CHOLMOD_SUPERNODAL);
    cholmod_sparse *matrix = build_laplacian();
    capture_reports();

    stow_space_set_limit(space, 2 * MIB);
    ck_assert_ptr_null(factorize_matrix(matrix));
    ck_assert_int_eq(common.status, CHOLMOD_OUT_OF_MEMORY);
    ck_assert_uint_gt(get_report_count(), 0);

    stow_space_set_limit(space, SIZE_MAX);
    cholmod_factor *factor = factorize_matrix(matrix);
    assert_solves(factor);
    cholmod_free_factor(&factor, &common);
    cholmod_free_sparse(&matrix, &common);
    cholmod_finish(&common);
}

/* Prints CHOLMOD's count of the bytes that are still allocated. */
SCENARIO(leak_factor)
{
    start_cholmod(CHOLMOD_SUPERNODAL);
    cholmod_sparse *matrix = build_laplacian();
    assert_solves(factorize_matrix(matrix));
    cholmod_free_sparse(&matrix, &common);
    cholmod_finish(&common);
    printf("%zu", common.memory_inuse);
}

TEST(leak_report_matches_cholmod_byte_count)
{
    struct process_result result = RUN(leak_factor, "", "STOWAGE_LEAK_EXIT_CODE=9");

    assert_exit(result, 9);
    assert_contains(result.err, "host/cholmod/factor");
    assert_not_contains(result.err, "host/cholmod/matrix");
    assert_not_contains(result.err, "host/cholmod/vectors");
    ck_assert_uint_gt(strtoull(result.out, NULL, 10), MIB);
    assert_contains(result.err, result.out);
}
