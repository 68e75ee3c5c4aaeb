/* Known leaks. A comment "leak: LABEL COUNT BYTES [SPACE]" gives the expected report for its line. */
#include <alloca.h>
#include <dirent.h>
#include <locale.h>
#include <malloc.h>
#include <pthread.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static void *volatile sink;
static volatile size_t runtime_size = 100;
static const char *volatile eleven_characters = "ten letters";

NOINLINE static void *xmalloc(size_t size)
{
    void *data = malloc(size);
    if (!data)
        abort();
    return data;
}

__attribute__((always_inline)) static inline void *allocate_inline(size_t size)
{
    return memset(xmalloc(size), 1, size);
}

/* The frame size depends on `size`, so unwinding needs the frame pointer. */
NOINLINE static void *allocate_with_alloca(size_t size)
{
    sink = alloca(size * runtime_size);
    sink = xmalloc(size);
    return sink;
}

NOINLINE static void *allocate_realigned(size_t size)
{
    _Alignas(128) char aligned[128];
    sink = aligned;
    sink = alloca(runtime_size);
    sink = allocate_with_alloca(size);
    return sink;
}

NOINLINE static void *allocate_recursively(size_t size, int depth)
{
    sink = depth ? allocate_recursively(size, depth - 1) : xmalloc(size);
    return sink;
}

/* The next two have equal frames, so that two sites occur at the same stack depth. */
NOINLINE static void leak_from_left(void)
{
    sink = xmalloc(11); /* leak: leak_from_left 5 55 */
}

NOINLINE static void leak_from_right(void)
{
    sink = xmalloc(13); /* leak: leak_from_right 5 65 */
}

NOINLINE static void leak_through_wrappers(size_t i)
{
    sink = allocate_inline(20);                   /* leak: leak_through_wrappers 5 100 */
    sink = allocate_with_alloca(i + 1);           /* leak: leak_through_wrappers 5 15 */
    sink = allocate_realigned(2 * i + 2);         /* leak: leak_through_wrappers 5 30 */
    sink = allocate_recursively(7, (int)(9 * i)); /* leak: leak_through_wrappers 5 35 */
}

__attribute__((always_inline)) static inline void leak_inline(void)
{
    sink = malloc(17); /* leak: leak_inline 2 34 */
}

NOINLINE static void call_each_allocator(void)
{
    void *data = NULL;
    sink = calloc(3, 100);                  /* leak: call_each_allocator 1 300 */
    sink = malloc(0);                       /* leak: call_each_allocator 1 0 */
    sink = malloc(200 << 20);               /* leak: call_each_allocator 1 209715200 */
    sink = aligned_alloc(256, 512);         /* leak: call_each_allocator 1 512 */
    sink = memalign(8 << 20, 99);           /* leak: call_each_allocator 1 99 */
    sink = valloc(1000);                    /* leak: call_each_allocator 1 1000 */
    if (posix_memalign(&data, 64, 77) == 0) /* leak: call_each_allocator 1 77 */
        sink = data;
    sink = malloc(5);
    sink = realloc(sink, 5000);
    sink = realloc(sink, 50000); /* leak: call_each_allocator 1 50000 */
    sink = malloc(5);
    sink = reallocarray(sink, 10, 6); /* leak: call_each_allocator 1 60 */
    sink = malloc(123);
    free(sink);
}

NOINLINE static void format_and_leak(const char *format, ...)
{
    char *string;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&string, format, arguments) > 0) /* leak: format_and_leak 1 6 */
        sink = string;
    va_end(arguments);
}

/* An expected size of * accepts any value, because glibc chooses the size. */
NOINLINE static void leak_through_libc(void)
{
    char *line = NULL;
    size_t capacity;
    sink = strdup(eleven_characters);             /* leak: leak_through_libc 1 12 */
    sink = realpath("/", NULL);                   /* leak: leak_through_libc 1 * */
    sink = opendir("/");                          /* leak: leak_through_libc 1 * */
    FILE *file = fopen("/proc/self/status", "r"); /* leak: leak_through_libc 1 * */
    if (file && getline(&line, &capacity, file))  /* leak: leak_through_libc 1 * */
        sink = line;
    format_and_leak("%d", 12345);
}

NOINLINE static void fill_libc_caches(void)
{
    time_t now = time(NULL);
    setlocale(LC_ALL, "C.UTF-8");
    sink = localtime(&now);
    sink = getpwuid(getuid());
    puts("done");
}

static void *leak_in_thread(void *unused)
{
    sink = malloc(40); /* leak: leak_in_thread 1 40 */
    return unused;
}

static int leak_in_callback(const void *left, const void *right)
{
    sink = malloc(19); /* leak: leak_in_callback 1 19 */
    return left != right;
}

__attribute__((constructor)) static void leak_before_main(void)
{
    sink = malloc(23); /* leak: leak_before_main 1 23 */
}

static void *freed_late;

__attribute__((destructor)) static void free_after_main(void)
{
    free(freed_late);
}

int main(void)
{
    pthread_t thread;
    freed_late = malloc(1000);
    for (size_t i = 0; i < runtime_size / 20; i++) {
        leak_from_left();
        leak_from_right();
        leak_through_wrappers(i);
    }
    leak_inline();
    call_each_allocator();
    leak_inline();
    leak_through_libc();
    fill_libc_caches();
    qsort((int[]){1, 2}, 2, sizeof(int), leak_in_callback);
    return pthread_create(&thread, NULL, leak_in_thread, NULL) || pthread_join(thread, NULL);
}
