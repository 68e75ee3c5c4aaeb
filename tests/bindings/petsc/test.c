/* Tests <stowage/petsc.h> against an installed PETSc. */
#include <petscksp.h>
#include <stowage/petsc.h>

#include "support.h"

#define CALL(call) ck_assert_int_eq(call, 0)

enum {
    UNKNOWN_COUNT = 200
};

static PetscErrorCode initialize_routed_petsc(stow_space **result)
{
    stow_space *space = stow_space_child(stow_host(), "petsc");
    PetscCall(stow_route_petsc(space));
    PetscCall(PetscInitialize(NULL, NULL, NULL, NULL));
    *result = space;
    return 0;
}

static stow_space *start_petsc(void)
{
    stow_space *space = NULL;
    CALL(initialize_routed_petsc(&space));
    return space;
}

static Mat build_laplacian(void)
{
    Mat matrix;
    CALL(MatCreateSeqAIJ(PETSC_COMM_SELF, UNKNOWN_COUNT, UNKNOWN_COUNT, 3, NULL, &matrix));
    for (PetscInt row = 0; row < UNKNOWN_COUNT; row++)
        for (PetscInt column = PetscMax(row - 1, 0); column < PetscMin(row + 2, UNKNOWN_COUNT); column++)
            CALL(MatSetValue(matrix, row, column, row == column ? 2 : -1, INSERT_VALUES));
    CALL(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    CALL(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
    return matrix;
}

/* Solves -u'' = 1 by conjugate gradients. Returns whether the solution vector was a Stowage block. */
static int solve_poisson(PetscScalar answer[UNKNOWN_COUNT])
{
    Mat matrix = build_laplacian();
    Vec load, solution;
    KSP solver;
    PC preconditioner;
    const PetscScalar *values;
    CALL(MatCreateVecs(matrix, &solution, &load));
    CALL(VecSet(load, 1));
    CALL(KSPCreate(PETSC_COMM_SELF, &solver));
    CALL(KSPSetOperators(solver, matrix, matrix));
    CALL(KSPSetType(solver, KSPCG));
    CALL(KSPGetPC(solver, &preconditioner));
    CALL(PCSetType(preconditioner, PCJACOBI));
    CALL(KSPSetTolerances(solver, 1e-12, 0, PETSC_DEFAULT, 1000));
    CALL(KSPSolve(solver, load, solution));

    CALL(VecGetArrayRead(solution, &values));
    memcpy(answer, values, UNKNOWN_COUNT * sizeof *answer);
    int is_tracked = stow_lookup(values, NULL);
    CALL(VecRestoreArrayRead(solution, &values));
    assert_ok(stow_check_all());
    CALL(KSPDestroy(&solver));
    CALL(VecDestroy(&load));
    CALL(VecDestroy(&solution));
    CALL(MatDestroy(&matrix));
    return is_tracked;
}

TEST(routing_after_initialize_preserves_solution)
{
    PetscScalar unrouted[UNKNOWN_COUNT], routed[UNKNOWN_COUNT];
    CALL(PetscOptionsSetValue(NULL, "-malloc_debug", "0"));
    CALL(PetscInitialize(NULL, NULL, NULL, NULL));
    ck_assert(!solve_poisson(unrouted));
    CALL(stow_route_petsc(stow_host()));
    ck_assert(solve_poisson(routed));
    CALL(PetscFinalize());

    for (int i = 0; i < UNKNOWN_COUNT; i++) {
        ck_assert_double_eq_tol(routed[i], (i + 1) * (UNKNOWN_COUNT - i) / 2.0, 1e-7);
        ck_assert_double_eq_tol(routed[i], unrouted[i], 1e-9);
    }
    assert_live(NULL, 0, 0);
}

SCENARIO(solve_with_optional_leak)
{
    PetscScalar answer[UNKNOWN_COUNT];
    Vec leaked_vec;
    start_petsc();
    ck_assert(solve_poisson(answer));
    if (*argument)
        CALL(VecCreateSeq(PETSC_COMM_SELF, 12000, &leaked_vec));
    CALL(PetscFinalize());
}

TEST(solve_leaks_nothing)
{
    assert_clean(RUN(solve_with_optional_leak, "", "STOWAGE_LEAK_EXIT_CODE=9"));
}

TEST(leaked_vec_reports_petsc_function_and_line)
{
    struct process_result result = RUN(solve_with_optional_leak, "a Vec", "STOWAGE_LEAK_EXIT_CODE=9");
    assert_exit(result, 9);
    assert_contains(result.err, "96000 bytes");
    assert_contains(result.err, "\"VecCreate_Seq\"");
    assert_matches(result.err, "*/vec/*.c:[1-9]*");
}

TEST(hooks_match_default_petsc_allocator)
{
    char *unrouted_block, *block, *grown_block = NULL;
    CALL(PetscMalloc(100, &unrouted_block));
    memset(unrouted_block, 5, 100);
    stow_space *space = start_petsc();

    CALL(PetscRealloc(5000, &unrouted_block));
    assert_all_bytes(unrouted_block, 100, 5);
    ck_assert_ptr_eq(get_record(unrouted_block).space, space);
    CALL(PetscRealloc(9000, &unrouted_block));
    assert_all_bytes(unrouted_block, 100, 5);
    memset(unrouted_block, 5, 9000);
    CALL(PetscRealloc(0, &unrouted_block));
    ck_assert_ptr_null(unrouted_block);

    CALL(PetscCalloc1(9000, &block));
    assert_all_bytes(block, 9000, 0);
    ck_assert(stow_is_aligned(block, PETSC_MEMALIGN));
    ck_assert_str_eq(get_record(block).label, __func__);
    CALL(PetscFree(block));
    CALL(PetscMalloc(0, &block));
    ck_assert_ptr_null(block);
    CALL(PetscRealloc(10, &grown_block));
    ck_assert_uint_eq(get_record(grown_block).size, 10);

    CALL(PetscPushErrorHandler(PetscReturnErrorHandler, NULL));
    capture_reports();
    stow_space_set_limit(space, get_usage(space).live_bytes);
    ck_assert_int_eq(PetscMalloc(1000, &block), PETSC_ERR_MEM);
    ck_assert_int_eq(PetscRealloc(1000, &grown_block), PETSC_ERR_MEM);
    ck_assert_uint_eq(get_record(grown_block).size, 10);
    stow_space_set_limit(space, SIZE_MAX);

    struct mock *gpu = create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    ck_assert_int_eq(stow_route_petsc(get_mock_space(gpu)), PETSC_ERR_ARG_WRONG);
    ck_assert_int_eq(stow_route_petsc(NULL), PETSC_ERR_ARG_WRONG);
    CALL(PetscPopErrorHandler());
    CALL(PetscFree(grown_block));
    CALL(PetscFinalize());
}
