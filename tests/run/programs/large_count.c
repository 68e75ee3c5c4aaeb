/* With LIBRARY defined, a mock MPI 4 library. Otherwise a program that calls it if there is an argument. */
int MPI_Allreduce(void);
int MPI_Allreduce_c(void);

#ifdef LIBRARY
int MPI_Allreduce(void)
{
    return 0;
}

int MPI_Allreduce_c(void)
{
    return 0;
}
#else
int main(int argc, char **argv)
{
    for (int step = 0; argc > 1 && argv[1] && step < 10; step++)
        if (MPI_Allreduce_c() || (step < 3 && MPI_Allreduce()))
            return 1;
}
#endif
