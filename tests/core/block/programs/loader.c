/*
 * Usage: loader PLUGIN FUNCTION [KEEP_OPEN]
 * Loads PLUGIN, calls FUNCTION and closes PLUGIN, three times, each on a thread that exits after dlclose.
 * Prints "unloaded" if the plugin is no longer loaded.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static void *use_plugin(void *arguments)
{
    char **argv = (char **)arguments;
    void *plugin = dlopen(argv[1], RTLD_NOW);
    int (*function)(void) = plugin ? (int (*)(void))dlsym(plugin, argv[2]) : NULL;
    if (!function || !function()) {
        fprintf(stderr, "%s\n", function ? "the plugin failed" : dlerror());
        exit(EXIT_FAILURE);
    }
    if (!argv[3])
        dlclose(plugin);
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return EXIT_FAILURE;
    for (int round = 0; round < 3; round++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, use_plugin, (void *)argv) != 0)
            return EXIT_FAILURE;
        pthread_join(thread, NULL);
    }
    if (!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD))
        fputs("unloaded", stdout);
    return EXIT_SUCCESS;
}
