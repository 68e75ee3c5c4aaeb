/* The command line of every benchmark program, and the measurements that benchmark.h declares. */
#include <pthread.h>
#include <stdio.h>
#include <time.h>

#include "benchmark.h"

constexpr size_t MAX_WORKLOADS = 32;

static struct workload {
    const char *name;
    double (*run)(size_t count);
    size_t default_count;
} workloads[MAX_WORKLOADS];
static size_t workload_count;

void exit_with_error(const char *message)
{
    fprintf(stderr, "benchmark failed: %s\n", message);
    exit(1);
}

void *require_pointer(void *ptr)
{
    if (!ptr)
        exit_with_error("a call returned NULL");
    return ptr;
}

void register_workload(const char *name, double (*run)(size_t count), size_t default_count)
{
    if (workload_count == MAX_WORKLOADS)
        exit_with_error("the program has more than MAX_WORKLOADS workloads");
    workloads[workload_count++] = (struct workload){name, run, default_count};
}

static double read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

double get_cpu_nanoseconds(void)
{
    return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

double get_wall_nanoseconds(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

double get_mean_cpu_nanoseconds(double start_nanoseconds, size_t count)
{
    return (get_cpu_nanoseconds() - start_nanoseconds) / (double)count;
}

static double read_status_mebibytes(const char *key)
{
    FILE *status = require_pointer(fopen("/proc/self/status", "r"));
    double kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, key, strlen(key)) == 0)
            kibibytes = strtod(line + strlen(key), NULL);
    fclose(status);
    return kibibytes / 1024;
}

double get_rss_mebibytes(void)
{
    return read_status_mebibytes("RssAnon:");
}

double get_peak_rss_mebibytes(void)
{
    return read_status_mebibytes("VmHWM:");
}

static void (*thread_function)(size_t thread_index);

static void *start_thread(void *thread_index)
{
    thread_function((size_t)thread_index);
    return NULL;
}

void run_threads(size_t thread_count, void (*function)(size_t thread_index))
{
    pthread_t threads[thread_count];
    thread_function = function;
    for (size_t i = 0; i < thread_count; i++)
        if (pthread_create(&threads[i], NULL, start_thread, (void *)i) != 0)
            exit_with_error("cannot create a thread");
    for (size_t i = 0; i < thread_count; i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
    for (size_t i = 0; argc > 1 && i < workload_count; i++) {
        if (strcmp(workloads[i].name, argv[1]) == 0) {
            printf("%.4f\n", workloads[i].run(argc > 2 ? strtoul(argv[2], NULL, 10) : workloads[i].default_count));
            return 0;
        }
    }
    fprintf(stderr, "Usage: %s WORKLOAD [COUNT]\nWorkloads:", argv[0]);
    for (size_t i = 0; i < workload_count; i++)
        fprintf(stderr, " %s", workloads[i].name);
    fputs("\n", stderr);
    return 2;
}
