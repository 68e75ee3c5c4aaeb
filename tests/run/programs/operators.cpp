// Leaks through each form of new, with "leak:" comments as in leaks.c. Uses nothing else from the C++ library.
#include <cstring>
#include <dlfcn.h>
#include <new>

struct alignas(256) Wide {
    char bytes[256];
};

static void *volatile sink;
static void (*volatile release)(void *) = operator delete;

int main(int argc, char **argv)
{
    const char *volatile text = "text";
    sink = new double[1000]();              // leak: main 1 8000
    sink = new int;                         // leak: main 1 4
    sink = new (std::nothrow_t{}) char[70]; // leak: main 1 70
    sink = strdup(text);                    // leak: main 1 5
    sink = new Wide[2];                     // leak: main 1 512
    for (std::size_t size = 1; size < 2000000; size = size * 3 / 2 + 1) {
        sink = operator new(size);
        operator delete(sink, size);
        sink = operator new(size);
        release(sink);
    }
    sink = new Wide;
    delete static_cast<Wide *>(sink);
    if (argc > 1)
        reinterpret_cast<void (*)()>(dlsym(dlopen(argv[1], RTLD_LAZY), "use_new"))();
}
