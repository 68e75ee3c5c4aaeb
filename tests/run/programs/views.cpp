// A Kokkos program with a view that is never destroyed.
#include <Kokkos_Core.hpp>
#include <cstdio>

using Field = Kokkos::View<double *, Kokkos::HostSpace>;

int main(int argc, char **argv)
{
    Kokkos::initialize(argc, argv);
    {
        Field scratch("scratch", 500000);
        auto *kept = new Field("temperature", 100000); /* site: view */
        (*kept)(7) = scratch(7) + 2;
        std::printf("%g\n", (*kept)(7));
    }
    Kokkos::finalize();
}
