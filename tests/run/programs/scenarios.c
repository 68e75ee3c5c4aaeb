/* Small scenarios, selected by the first argument. Each must behave the same with and without `stowage run`. */
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <locale.h>
#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <regex.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#define PRINT_RESULT(expression) (errno = EDOM, print_result(#expression, (long)(expression)))

static void *volatile sink;
static volatile size_t zero, huge = (size_t)1 << 46, max_size = SIZE_MAX, odd_alignment = 48;
static char **arguments;

void *__libc_malloc(size_t size);

static void print_result(const char *expression, long value)
{
    printf("%s: %ld, errno %d\n", expression, value, errno);
}

static int check_alignment_and_free(size_t alignment, void *ptr)
{
    int aligned = ptr && (uintptr_t)ptr % alignment == 0;
    free(ptr);
    return aligned;
}

static int is_zeroed_after_use(size_t size)
{
    free(sink = memset(malloc(size), 1, size));
    char *data = sink = calloc(1, size);
    int zeroed = !data[0] && !memcmp(data, data + 1, size - 1);
    free(data);
    return zeroed;
}

static int is_preserved_by_realloc(void *first)
{
    unsigned char *data = first;
    size_t size = 1;
    for (data[0] = 0; size < 3 << 20; size += size / 3 + 1) {
        unsigned char *grown = realloc(data, size + size / 3 + 1);
        data = grown;
        for (size_t i = size; i < size + size / 3 + 1; i++)
            data[i] = (unsigned char)i;
    }
    while (size > 0 && data[size - 1] == (unsigned char)(size - 1))
        size--;
    free(data);
    return size == 0;
}

static void print_semantics(void)
{
    void *data = NULL;
    PRINT_RESULT((sink = malloc(zero)) != NULL);
    PRINT_RESULT((sink = realloc(sink, zero)) == NULL);
    PRINT_RESULT((free(sink = malloc(5 << 20)), 0));
    PRINT_RESULT((sink = malloc(huge)) == NULL);
    PRINT_RESULT((sink = malloc(max_size)) == NULL);
    PRINT_RESULT((sink = calloc(max_size / 2, 4)) == NULL);
    PRINT_RESULT((sink = pvalloc(max_size)) == NULL);
    for (size_t size = 10; size < 1000000; size *= 100) {
        char *kept = sink = strcpy(malloc(size), "intact");
        PRINT_RESULT(realloc(sink, huge) == NULL && realloc(sink, max_size) == NULL);
        PRINT_RESULT(strcmp(kept, "intact"));
        PRINT_RESULT(malloc_usable_size(kept) >= size);
        free(memset(kept, 1, malloc_usable_size(kept)));
        PRINT_RESULT(is_zeroed_after_use(size));
    }
    PRINT_RESULT(malloc_usable_size(NULL));
    for (size_t alignment = 1; alignment <= 64 << 20; alignment *= 4)
        PRINT_RESULT(check_alignment_and_free(alignment, memalign(alignment, 10)));
    PRINT_RESULT(check_alignment_and_free(64, memalign(odd_alignment, 10)));
    PRINT_RESULT(check_alignment_and_free(16, aligned_alloc(odd_alignment, 96)));
    PRINT_RESULT(check_alignment_and_free(4096, pvalloc(1)));
    PRINT_RESULT(posix_memalign(&data, odd_alignment, 8));
    PRINT_RESULT(posix_memalign(&data, 4, 8));
    PRINT_RESULT(posix_memalign(&data, 64, huge) == ENOMEM && !data);
    PRINT_RESULT(is_preserved_by_realloc(malloc(1)));
    PRINT_RESULT(is_preserved_by_realloc(memalign(4 << 20, 1)));
    PRINT_RESULT(is_preserved_by_realloc(__libc_malloc(1)));
    PRINT_RESULT(malloc_usable_size(sink = __libc_malloc(100)));
    free(sink);
}

static pthread_key_t key;
static _Atomic(void *) shared[64];

static void on_thread_exit(void *data)
{
    free(data);
    free(sink = strdup(arguments[0]));
}

static void *replace_blocks(void *seed)
{
    pthread_setspecific(key, malloc(10));
    for (unsigned i = 0, state = (unsigned)(uintptr_t)seed; i < 5000; i++) {
        void *data = malloc((size_t)rand_r(&state) % 3000);
        data = __atomic_exchange_n((void **)&shared[rand_r(&state) % 64], data, __ATOMIC_ACQ_REL);
        free(i % 4 ? data : realloc(data, 2000));
    }
    return NULL;
}

static void fork_and_allocate(void)
{
    void *inherited = malloc(2000);
    pid_t child = fork();
    if (child == 0) {
        free(realloc(inherited, 5000));
        sink = malloc(777);
        exit(7);
    }
    int status;
    waitpid(child, &status, 0);
    printf("child %d\n", WEXITSTATUS(status));
    fflush(stdout);
    free(inherited);
}

/* Allocates on threads with stacks of PTHREAD_STACK_MIN bytes, while the main thread forks. */
static void run_threads(void)
{
    pthread_t threads[4];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, (size_t)PTHREAD_STACK_MIN);
    pthread_key_create(&key, on_thread_exit);
    for (uintptr_t round = 0; round < 10; round++) {
        for (uintptr_t i = 0; i < 4; i++)
            pthread_create(&threads[i], &attributes, replace_blocks, (void *)(4 * round + i));
        fork_and_allocate();
        for (int i = 0; i < 4; i++)
            pthread_join(threads[i], NULL);
    }
    for (int i = 0; i < 64; i++)
        free(shared[i]);
}

static void overflow_by_one(size_t size)
{
    char *volatile string = malloc(size); /* site: overrun */
    string[size] = '\0';
    free(size > 1000 ? realloc(string, 2 * size) : string);
}

static void overflow_repeatedly(void)
{
    overflow_by_one(2001);
    for (int i = 0; i < 500000; i++)
        overflow_by_one(100);
    puts("survived");
}

static void *fail_and_overflow(void *unused)
{
    PRINT_RESULT((sink = malloc(huge)) == NULL);
    overflow_by_one(100);
    return unused;
}

static void fault_on_small_stack(void)
{
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, (size_t)PTHREAD_STACK_MIN);
    pthread_create(&thread, &attributes, fail_and_overflow, NULL);
    pthread_join(thread, NULL);
}

static void free_twice(void)
{
    sink = malloc(33); /* site: twice */
    free(sink);
    free(sink); /* site: second_free */
    sink = NULL;
}

static void leak_block(void)
{
    sink = malloc(4321); /* site: leaks */
}

static void spawn_and_exec(void)
{
    pid_t child;
    char *command[] = {arguments[0], "leak_block", NULL};
    if (posix_spawn(&child, command[0], NULL, NULL, command, environ) == 0)
        waitpid(child, NULL, 0);
    if ((child = vfork()) == 0) { /* NOLINT: vfork is under test. */
        execv("/nowhere", command);
        _exit(1);
    }
    waitpid(child, NULL, 0);
    sink = malloc(55);
    execv(command[0], command);
}

static void terminate_process(void)
{
    struct sigaction action;
    sigaction(SIGSEGV, NULL, &action);
    printf("default: %d %d\n", action.sa_handler == SIG_DFL, signal(SIGSEGV, SIG_DFL) == SIG_DFL);
    fflush(stdout);
    usleep(100000);
    leak_block();
    if (strcmp(arguments[2], "fault") == 0)
        *(volatile int *)zero = 1;
    if (strcmp(arguments[2], "abort") == 0)
        abort();
    if (strcmp(arguments[2], "raise") == 0)
        raise(SIGTERM);
    if (strcmp(arguments[2], "kill") == 0)
        kill(getpid(), SIGKILL);
    if (strcmp(arguments[2], "quick_exit") == 0)
        quick_exit(0);
    _exit(0);
}

static void on_signal(int number)
{
    _Exit(number);
}

static void wait_for_signal(void)
{
    signal(SIGUSR1, on_signal);
    leak_block();
    printf("%d\n", getpid());
    fflush(stdout);
    sleep(20);
}

/* Loads each plugin after closing the previous one, so that they get the same addresses. */
static void run_plugins(void)
{
    for (char **path = arguments + 2; *path; path++) {
        void *plugin = dlopen(*path, RTLD_NOW);
        if (!plugin)
            abort();
        ((void (*)(void))dlsym(plugin, "run_plugin"))();
        dlclose(plugin);
    }
    printf("%d %d\n", dlsym(RTLD_NEXT, "malloc") == dlsym(RTLD_DEFAULT, "malloc"),
           dlsym(RTLD_DEFAULT, "cudaMalloc") == NULL);
}

static void check_dlerror(void)
{
    printf("at first: %d\n", dlerror() == NULL);
    sink = dlopen("/nowhere/libplugin.so", RTLD_NOW);
    signal(SIGUSR1, SIG_IGN);
    free(sink = memalign(4 << 20, 1));
    free(sink = aligned_alloc(odd_alignment, 96));
    printf("then: %d\n", dlerror() != NULL);
}

static void call_libc_by_handle(void)
{
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    void *(*resize)(void *, size_t) = (void *(*)(void *, size_t))dlsym(libc, "realloc");
    ((void (*)(void *))dlsym(libc, "free"))(resize(strdup(arguments[0]), 5000));
    sink = ((void *(*)(size_t))dlsym(libc, "malloc"))(17);
}

/* Calls the libc function argv[2] and frees its result. Each needs its own process, because they share caches. */
static void fill_libc_cache(void)
{
    glob_t paths;
    wordexp_t words;
    regex_t pattern;
    char *string;
    setlocale(LC_ALL, "C.UTF-8");
    if (strcmp(arguments[2], "glob") == 0 && glob("~root", GLOB_TILDE, NULL, &paths) == 0)
        globfree(&paths);
    if (strcmp(arguments[2], "wordexp") == 0 && wordexp("~root", &words, 0) == 0)
        wordfree(&words);
    if (strcmp(arguments[2], "regcomp") == 0 && regcomp(&pattern, "\xc3\xa9[a-z]", REG_ICASE) == 0)
        regfree(&pattern);
    if (strcmp(arguments[2], "asprintf") == 0 && asprintf(&string, "%ls", L"wide") > 0)
        free(string);
}

static void grow_each_step(void)
{
    volatile double sum = 0;
    for (int step = 0; step < 1000; step++) {
        void *scratch = sink = malloc(10000 + (size_t)step % 7 * 5000);
        if (step >= 300)
            sink = malloc(48); /* site: grows */
        free(scratch);
        sum += hypot(step, sum / 1000);
    }
    printf("%.17g\n", sum);
}

static void grow_and_exit(void)
{
    grow_each_step();
    _exit(0);
}

__attribute__((always_inline)) static inline void *allocate_field(void)
{
    return malloc(100000);
}

#define REPEAT_8(item) item, item, item, item, item, item, item, item

/* The 64 small blocks have distinct call stacks and one label. Their total exceeds the largest single block. */
static void hold_many_blocks(void)
{
    void *blocks[] = {malloc(5000000), REPEAT_8(REPEAT_8(allocate_field())), malloc(1000000)};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++)
        free(blocks[i]);
}

int main(int argc, char **argv)
{
#define SCENARIO(name) \
    {                  \
        #name, name    \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {SCENARIO(print_semantics),     SCENARIO(run_threads),         SCENARIO(overflow_repeatedly),
                     SCENARIO(free_twice),          SCENARIO(leak_block),          SCENARIO(spawn_and_exec),
                     SCENARIO(terminate_process),   SCENARIO(wait_for_signal),     SCENARIO(run_plugins),
                     SCENARIO(grow_each_step),      SCENARIO(hold_many_blocks),    SCENARIO(fill_libc_cache),
                     SCENARIO(grow_and_exit),       SCENARIO(call_libc_by_handle), SCENARIO(check_dlerror),
                     SCENARIO(fault_on_small_stack)};
    arguments = argv;
    for (size_t i = 0; argc > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            return 0;
        }
    }
    /* An unknown name fails, so that a misspelt scenario cannot pass a test. */
    return argc > 1 && strcmp(argv[1], "nothing") == 0 ? 0 : 64;
}
