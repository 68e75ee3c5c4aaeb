/* Usage: footprint WORKLOAD SIZE COUNT. Prints the result of the function WORKLOAD, usually an RSS in MiB. */
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static size_t size, count;
static void *volatile sink;

static double read_status_mib(const char *key)
{
    char line[256];
    double kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, key, strlen(key)) == 0)
            kib = strtod(line + strlen(key), NULL);
    (void)fclose(status);
    return kib / 1024;
}

static double measure_small_nodes(void)
{
    for (size_t i = 0; i < count; i++) {
        void **node = malloc(size);
        *node = sink;
        sink = node;
    }
    return read_status_mib("VmHWM:");
}

/* A small live block after each array keeps glibc from shrinking the heap, except through malloc_trim. */
static double measure_after_trim(void)
{
    void **arrays = malloc(count * sizeof *arrays);
    for (size_t i = 0; i < count; i++) {
        arrays[i] = memset(malloc(size), 1, size);
        sink = malloc(11);
    }
    for (size_t i = 0; i < count; i++)
        free(arrays[i]);
    free((void *)arrays);
    malloc_trim(0);
    return read_status_mib("VmRSS:");
}

static double measure_untouched(void)
{
    for (size_t i = 0; i < count; i++)
        sink = calloc(1, size);
    return read_status_mib("VmRSS:");
}

/* Returns the maximum number of `count` equal arrays that start in one cache set, over the sizes near `size`. */
static double count_cache_collisions(void)
{
    unsigned max_count = 0;
    for (size_t bytes = size - 64; bytes <= size + 64; bytes += 8) {
        unsigned count_by_set[64] = {0};
        for (size_t i = 0; i < count; i++) {
            unsigned set_count = ++count_by_set[(uintptr_t)(sink = malloc(bytes)) / 64 % 64];
            max_count = set_count > max_count ? set_count : max_count;
        }
    }
    return max_count;
}

int main(int argc, char **argv)
{
#define WORKLOAD(name) \
    {                  \
        #name, name    \
    }
    static const struct {
        const char *name;
        double (*measure)(void);
    } workloads[] = {
        WORKLOAD(measure_small_nodes),
        WORKLOAD(measure_after_trim),
        WORKLOAD(measure_untouched),
        WORKLOAD(count_cache_collisions)
    };
    if (argc != 4)
        return 2;
    size = strtoul(argv[2], NULL, 10);
    count = strtoul(argv[3], NULL, 10);
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++)
        if (strcmp(argv[1], workloads[i].name) == 0)
            printf("%.2f\n", workloads[i].measure());
}
