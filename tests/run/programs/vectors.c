/* Creates two PETSc vectors in each step, and destroys only one. */
#include <petscvec.h>

static void leak_vector(Vec x)
{
    Vec copy;
    VecDuplicate(x, &copy); /* site: gather */
    VecCopy(x, copy);
}

static void use_temporary_vector(Vec x)
{
    Vec work;
    VecDuplicate(x, &work);
    VecDestroy(&work);
}

int main(int argc, char **argv)
{
    Vec x;
    PetscInitialize(&argc, &argv, NULL, NULL);
    VecCreateSeq(PETSC_COMM_SELF, 1000, &x);
    for (int step = 0; step < 200; step++) {
        use_temporary_vector(x);
        leak_vector(x);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    VecDestroy(&x);
    return PetscFinalize();
}
