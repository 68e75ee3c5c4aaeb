/* Kokkos's labelled host allocations, with C linkage for benchmark.h. */
#include <Kokkos_Core.hpp>

// NOLINTBEGIN(cert-err58-cpp,bugprone-throwing-static-initialization): an exception here should end the benchmark.
static const Kokkos::ScopeGuard runtime;
static const std::string label = "benchmark";
// NOLINTEND(cert-err58-cpp,bugprone-throwing-static-initialization)

extern "C" void *allocate_with_kokkos(size_t size)
{
    return Kokkos::kokkos_malloc<Kokkos::HostSpace>(label, size);
}

extern "C" void *reallocate_with_kokkos(void *ptr, size_t size)
{
    return Kokkos::kokkos_realloc<Kokkos::HostSpace>(ptr, size);
}

extern "C" void release_with_kokkos(void *ptr)
{
    Kokkos::kokkos_free<Kokkos::HostSpace>(ptr);
}
