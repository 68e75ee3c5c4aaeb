/*
 * tools/coverage links this into every binary. gcov writes its counts from a destructor, so it would miss the leak
 * report, and any process that ends by _exit, abort or a guard page fault.
 */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

void __gcov_dump(void);
_Noreturn void __real__exit(int status);
_Noreturn void __real_abort(void);
sig_t __real_signal(int number, sig_t handler);

/* Skipped under a file size limit, which would truncate the counts. */
static void write_counts(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY)
        __gcov_dump();
}

#pragma GCC visibility push(hidden)

void __wrap___gcov_exit(void)
{
}

_Noreturn void __wrap__exit(int status)
{
    write_counts();
    __real__exit(status);
}

_Noreturn void __wrap_abort(void)
{
    write_counts();
    __real_abort();
}

/* Defined only in the library, and in programs that link its objects. */
extern const char current_step[] __attribute__((weak));

/* The library restores SIG_DFL just before it lets a fault terminate the process. */
sig_t __wrap_signal(int number, sig_t handler)
{
    if (current_step && number == SIGSEGV && handler == SIG_DFL)
        write_counts();
    return __real_signal(number, handler);
}

static void dump(int status, void *unused)
{
    write_counts();
}

/* Registered before the library's exit handler, so that it runs after that handler. */
__attribute__((constructor(101))) static void dump_last(void)
{
    if (current_step)
        on_exit(dump, NULL);
}
