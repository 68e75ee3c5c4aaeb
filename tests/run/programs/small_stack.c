/* Runs the scenario argv[2] on a fiber whose stack has argv[1] bytes and a guard region below it. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

static ucontext_t scheduler, fiber;
static const char *scenario;
static void *volatile sink;

static void run_fiber(void)
{
    munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    free(realloc(sink = strdup(scenario), 100000));
    sink = malloc(100);
    if (strcmp(scenario, "exit") == 0)
        exit(0);
    if (strcmp(scenario, "fail") == 0 && malloc((size_t)1 << 60))
        abort();
    free(sink);
}

int main(int, char **arguments)
{
    size_t stack_size = strtoul(arguments[1], NULL, 10), guard_size = 1 << 16;
    scenario = arguments[2];
    char *memory = mmap(NULL, guard_size + stack_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, guard_size, PROT_NONE);
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = memory + guard_size, .ss_size = stack_size};
    fiber.uc_link = &scheduler;
    makecontext(&fiber, run_fiber, 0);
    swapcontext(&scheduler, &fiber);
}
