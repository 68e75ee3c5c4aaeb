/*
 * Executes a sanitized program again without the shim, and tells `stowage run` that it is untracked.
 *
 * AddressSanitizer refuses to start behind a preloaded library, and ThreadSanitizer crashes. They start from the
 * executable's .preinit_array, before any constructor, so this code runs earlier still: as an IFUNC resolver, while the
 * shim is being relocated. It cannot call libc, whose functions the sanitizer has replaced and not yet initialized.
 */
#include <elf.h>
#include <linux/limits.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "format/protocol.h"

/* Defined by each sanitizer that has an allocator. */
[[gnu::weak]] extern void __sanitizer_get_allocated_size(void);

/* Set by the dynamic loader to the initial stack: argc, then argv, the environment and the auxiliary vector. */
extern long *__libc_stack_end;

static long make_system_call(long number, long first, long second, long third)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
    return number;
}

/* Returns the part of `string` after `prefix`, or NULL if `string` does not start with `prefix`. */
static char *match_prefix(const char *prefix, char *string)
{
    while (*prefix)
        if (*prefix++ != *string++)
            return NULL;
    return string;
}

/* `destination` may overlap `source` at a lower address. Returns the address of the copy's terminator. */
static char *copy_string(char *destination, const char *source)
{
    while ((*destination = *source++))
        destination++;
    return destination;
}

/* Removes the first path of the shim from `list`, the value of LD_PRELOAD. Returns false if there is none. */
static bool remove_shim_from_list(char *list)
{
    for (char *cursor = list, *path = list; *cursor; cursor++) {
        const char *rest = match_prefix("/" PRELOAD_LIBRARY, cursor);
        if (rest && (!*rest || *rest == ':' || *rest == ' '))
            return copy_string(path, *rest ? rest + 1 : rest) != NULL;
        if (*cursor == ':' || *cursor == ' ')
            path = cursor + 1;
    }
    return false;
}

static void create_untracked_program_link(const char *run_directory, const char *executable)
{
    static char link[2 * PATH_MAX + sizeof FILE_UNTRACKED_PROGRAM];
    const char *last_slash = executable;
    for (const char *cursor = executable; *cursor; cursor++)
        last_slash = *cursor == '/' ? cursor : last_slash;
    /* Success also shows that `run_directory` is shorter than PATH_MAX. */
    if (make_system_call(SYS_access, (long)run_directory, W_OK, 0) != 0)
        return;
    copy_string(copy_string(copy_string(link, run_directory), last_slash), FILE_UNTRACKED_PROGRAM);
    make_system_call(SYS_symlink, (long)executable, (long)link, 0);
}

static void restart_without_shim(void)
{
    static char executable[PATH_MAX];
    char **arguments = (char **)(__libc_stack_end + 1), **environment = arguments + *__libc_stack_end + 1, **entry;
    char *preloaded = NULL, *run_directory = NULL, *value;
    for (entry = environment; *entry; entry++) {
        if ((value = match_prefix("LD_PRELOAD=", *entry)))
            preloaded = value;
        if ((value = match_prefix(ENV_RUN_DIRECTORY "=", *entry)))
            run_directory = value;
    }
    /* If the dynamic loader was run as a command, /proc/self/exe is not the program. */
    for (const Elf64_auxv_t *item = (const Elf64_auxv_t *)(entry + 1); item->a_type != AT_NULL; item++)
        if (item->a_type == AT_BASE && item->a_un.a_val == 0)
            return;
    if (!preloaded || !run_directory ||
        make_system_call(SYS_readlink, (long)"/proc/self/exe", (long)executable, sizeof executable - 1) <= 0 ||
        !remove_shim_from_list(preloaded))
        return;
    create_untracked_program_link(run_directory, executable);
    make_system_call(SYS_execve, (long)executable, (long)arguments, (long)environment);
}

[[gnu::used]] static void (*check_for_sanitizer(void))(void)
{
    if (__sanitizer_get_allocated_size)
        restart_without_shim();
    return NULL;
}

/* Never called: relocating `resolver_trigger` runs the resolver. Not static, because clang would then export it. */
[[gnu::ifunc("check_for_sanitizer"), gnu::visibility("hidden")]] void trigger_resolver(void);
[[gnu::used]] static void (*const resolver_trigger)(void) = trigger_resolver;
