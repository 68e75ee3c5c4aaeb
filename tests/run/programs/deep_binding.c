/* A plugin opened with RTLD_DEEPBIND exchanges blocks with its host, in its constructor too. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(PLUGIN)
extern void *host_buffer;

/* Deep binding must select this definition instead of the host's. */
const char *get_module_name(void)
{
    return "plugin";
}

[[gnu::constructor]] static void free_host_buffer(void)
{
    free(host_buffer);
    host_buffer = malloc(77); /* leak: free_host_buffer 1 77 */
    puts(get_module_name());
}

void *replace_buffer(void *old, size_t size)
{
    free(old);
    return memset(malloc(size), 1, size);
}
#elif defined(DEVICE_PLUGIN)
int hipMalloc(void **address, size_t size);

void *replace_buffer(void *old, size_t)
{
    static void *device_buffer;
    if (!device_buffer && hipMalloc(&device_buffer, 4096) != 0)
        abort();
    return old;
}
#elif defined(INTERPOSER)
/* A preloaded library that finds the next definition at each call. */
void *realloc(void *block, size_t size)
{
    return ((typeof(realloc) *)dlsym(RTLD_NEXT, "realloc"))(block, size);
}
#else
void *host_buffer;

const char *get_module_name(void)
{
    return "host";
}

static void *open_plugin(const char *path)
{
    if (getenv("USE_DLMOPEN"))
        return dlmopen(LM_ID_BASE, path, RTLD_LAZY | RTLD_DEEPBIND);
    typeof(dlopen) *open_library = getenv("USE_LIBC_HANDLE") ? dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlopen") : dlopen;
    return open_library(path, RTLD_LAZY | RTLD_DEEPBIND);
}

int main(int, char **arguments)
{
    void *buffers[100];
    host_buffer = malloc(5000);
    for (size_t i = 0; i < 100; i++)
        buffers[i] = malloc(100 + 40 * i);
    void *(*replace_buffer)(void *, size_t) = dlsym(open_plugin(arguments[1]), "replace_buffer");
    for (size_t i = 0; i < 100; i++)
        buffers[i] = replace_buffer(buffers[i], 116 + 40 * i);
    for (size_t i = 0; i < 100; i++)
        free(realloc(buffers[i], 9000));
}
#endif
