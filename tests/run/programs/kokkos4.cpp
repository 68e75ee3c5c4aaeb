// Mimics the symbols and the start-up order of Kokkos 4 and 5. A back end allocates an instance that it never frees,
// and scratch memory from HostSpace, before the tool is loaded.
#include <cstdint>
#include <cstdlib>
#include <dlfcn.h>

#define NOINLINE __attribute__((noinline))

static void *volatile sink;

struct SpaceHandle {
    char name[64];
};

using DataCallback = void (*)(SpaceHandle, const char *label, const void *data, std::uint64_t size);
static DataCallback on_allocate, on_deallocate;

namespace Kokkos
{
class InitializationSettings
{
};
void initialize(const InitializationSettings &settings);

struct HostSpace {
    static constexpr std::size_t HEADER_SIZE = 128;
    char *impl_allocate(const char *label, std::size_t size) const;
    void impl_deallocate(const char *label, char *data, std::size_t size) const;
};

NOINLINE char *HostSpace::impl_allocate(const char *label, std::size_t size) const
{
    char *data = new char[HEADER_SIZE + size];
    if (on_allocate)
        on_allocate({"Host"}, label, data, size);
    sink = data;
    return data;
}

NOINLINE void HostSpace::impl_deallocate(const char *label, char *data, std::size_t size) const
{
    if (on_deallocate)
        on_deallocate({"Host"}, label, data, size);
    delete[] data;
}

static char *scratch;

struct Serial {
    NOINLINE static void impl_initialize(const InitializationSettings &)
    {
        sink = new char[100];
        scratch = HostSpace().impl_allocate("scratch", 1000);
    }
};
} // namespace Kokkos

namespace
{
NOINLINE void initialize_internal(const Kokkos::InitializationSettings &settings)
{
    sink = new char[200];
    Kokkos::Serial::impl_initialize(settings);
    const char *path = std::getenv("KOKKOS_TOOLS_LIBS");
    if (void *tool = path ? dlopen(path, RTLD_NOW | RTLD_GLOBAL) : nullptr) {
        on_allocate = reinterpret_cast<DataCallback>(dlsym(tool, "kokkosp_allocate_data"));
        on_deallocate = reinterpret_cast<DataCallback>(dlsym(tool, "kokkosp_deallocate_data"));
        using InitCallback = void (*)(int, std::uint64_t, std::uint32_t, void *);
        reinterpret_cast<InitCallback>(dlsym(tool, "kokkosp_init_library"))(0, 20211015, 0, nullptr);
    }
}
} // namespace

NOINLINE void Kokkos::initialize(const InitializationSettings &settings)
{
    initialize_internal(settings);
}

int main()
{
    Kokkos::initialize(Kokkos::InitializationSettings());
    Kokkos::HostSpace space;
    space.impl_deallocate("pressure", space.impl_allocate("pressure", 80000), 80000);
    space.impl_allocate("temperature", 8000); // leak: temperature 1 8000
    space.impl_deallocate("scratch", Kokkos::scratch, 1000);
    sink = new char[300]; // leak: main 1 300
}
