/* Calls Stowage through wrapper functions, and without its macros. Runs without `stowage run`. */
#include <pthread.h>
#include <stowage/stowage.h>
#include <string.h>

#define NOINLINE __attribute__((noinline))

static void *volatile sink;

static NOINLINE void *create_mesh(const char *label)
{
    return sink = stow_alloc(stow_host(), label, 100);
}

static NOINLINE void retain_mesh(void *mesh)
{
    sink = stow_retain(mesh);
}

static NOINLINE void refine_mesh(void)
{
    sink = create_mesh("mesh"); /* site: refine */
    sink = create_mesh("other");
}

static NOINLINE void leak_reference(void *mesh)
{
    retain_mesh(mesh); /* site: forgets */
    sink = NULL;
}

static void *release_twice(void *block)
{
    (stow_release)(block);
    (stow_release)(block); /* site: twice */
    return sink;
}

int main(int argc, char **argv)
{
    void *bare = (stow_alloc)(stow_host(), NULL, 7); /* site: bare */
    if (argc > 1 && strcmp(argv[1], "misuse") == 0) {
        pthread_t thread;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, 1 << 16);
        return pthread_create(&thread, &attributes, release_twice, bare) || pthread_join(thread, NULL);
    }
    for (int i = 0; i < 4; i++) {
        stow_region_push(i == 3 ? "output" : "solve");
        refine_mesh();
        stow_region_pop();
    }
    void *shared = create_mesh("mesh shared");
    leak_reference(shared);
    stow_release(shared);
    return stow_dump("dump.jsonl") != STOW_OK;
}
