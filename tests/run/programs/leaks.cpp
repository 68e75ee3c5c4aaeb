// Known leaks in C++, with "leak:" comments as in leaks.c. Also exercises the semantics of new and delete.
#include <cstdint>
#include <iostream>
#include <map>
#include <new>
#include <string>
#include <vector>

static void *volatile sink;
static volatile std::size_t impossible_size = std::size_t{1} << 60;

// A lambda in a wrapper's namespace is a wrapper too, though its mangled name has another prefix.
namespace Kokkos
{
__attribute__((noinline)) inline void allocate_in_lambda()
{
    []() __attribute__((noinline)) { sink = new char[56]; }();
    sink = sink; // Prevents a tail call.
}
} // namespace Kokkos

namespace mesh
{
template <typename T> __attribute__((noinline)) T *make_array(std::size_t count)
{
    T *data = new T[count];
    data[0] = T();
    return data;
}

struct alignas(256) Tile {
    char bytes[256];
};

struct Grid {
    __attribute__((noinline)) static void refine()
    {
        sink = new double[10];            /* leak: mesh::Grid::refine 1 80 */
        sink = new (std::nothrow) int;    /* leak: mesh::Grid::refine 1 4 */
        sink = new Tile[2];               /* leak: mesh::Grid::refine 1 512 */
        sink = make_array<float>(6);      /* leak: mesh::Grid::refine 1 24 */
        Kokkos::allocate_in_lambda();     /* leak: mesh::Grid::refine 1 56 */
        auto *v = new std::vector<long>;  /* leak: mesh::Grid::refine 1 24 */
        v->resize(1000);                  /* leak: mesh::Grid::refine 1 8000 */
        auto *s = new std::string;        /* leak: mesh::Grid::refine 1 32 */
        s->reserve(99);                   /* leak: mesh::Grid::refine 1 100 */
        auto *m = new std::map<int, int>; /* leak: mesh::Grid::refine 1 48 */
        for (int i = 0; i < 3; i++)
            (*m)[i] = i; /* leak: mesh::Grid::refine 3 120 */
        sink = v, sink = s, sink = m;
    }
};
} // namespace mesh

static void *escape_pointer(void *ptr)
{
    sink = ptr;
    return sink;
}

static void call_each_delete()
{
    const std::align_val_t alignment{512};
    operator delete(escape_pointer(operator new(8)));
    operator delete(escape_pointer(operator new(8)), 8);
    operator delete(escape_pointer(operator new(8, std::nothrow)), std::nothrow);
    operator delete(escape_pointer(operator new(8, alignment)), alignment);
    operator delete(escape_pointer(operator new(8, alignment)), 8, alignment);
    operator delete(escape_pointer(operator new(8, alignment, std::nothrow)), alignment, std::nothrow);
    operator delete[](escape_pointer(operator new[](8)));
    operator delete[](escape_pointer(operator new[](8)), 8);
    operator delete[](escape_pointer(operator new[](8, std::nothrow)), std::nothrow);
    operator delete[](escape_pointer(operator new[](8, alignment)), alignment);
    operator delete[](escape_pointer(operator new[](8, alignment)), 8, alignment);
    operator delete[](escape_pointer(operator new[](8, alignment, std::nothrow)), alignment, std::nothrow);
    std::cout << reinterpret_cast<std::uintptr_t>(sink) % 512 << '\n';
}

static void fail_allocations()
{
    static int call_count;
    std::set_new_handler([] {
        if (++call_count == 3)
            std::set_new_handler(nullptr);
    });
    try {
        sink = operator new(impossible_size);
    } catch (const std::bad_alloc &) {
        std::cout << "bad_alloc after " << call_count << " calls\n";
    }
    std::cout << (operator new(impossible_size, std::nothrow) == nullptr) << '\n';
}

int main(int argc, char **)
{
    std::ios::sync_with_stdio(argc > 1);
    mesh::Grid::refine();
    call_each_delete();
    if (argc == 1)
        fail_allocations();
}
