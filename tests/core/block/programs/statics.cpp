// Releases blocks from each kind of destructor. Usage: statics SPACE [LABEL_TO_LEAK]
#include <cstdio>
#include <stowage/stowage.h>

extern "C" void set_unload_callback(void (*function)());

namespace
{

class Owner
{
  public:
    explicit Owner(const char *name) noexcept : name(name)
    {
    }
    Owner(const Owner &) = delete;
    Owner &operator=(const Owner &) = delete;
    ~Owner()
    {
        if (block && stow_release(block) == STOW_OK)
            std::printf("%s ", name);
    }
    void allocate(stow_space *space)
    {
        block = STOW_NEW(space, name, double, 100);
    }

  private:
    const char *name;
    double *block = nullptr;
};

// Constructed before Stowage is first called, so destroyed after the exit handlers that the first call registers.
Owner global("static");
thread_local Owner per_thread("thread-local");
Owner *library_owner;

} // namespace

int main(int argc, char **argv)
{
    stow_space *space = stow_space_get(argc > 1 ? argv[1] : "host");
    global.allocate(space);
    per_thread.allocate(space);
    library_owner = new Owner("library");
    library_owner->allocate(space);
    set_unload_callback([] { delete library_owner; });
    if (argc > 2)
        stow_alloc(space, argv[2], 8);
    return 0;
}
