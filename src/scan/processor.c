/* The code that depends on the processor architecture, except for restart.c. */
#include "scan/scan.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>

/* Issues the ptrace `request` for register set `set`. Returns the number of words transferred, or 0 on failure. */
[[maybe_unused]] TRACER_CODE static size_t transfer_register_set(long request, pid_t tid, long set, void *words,
                                                                 size_t size)
{
    struct iovec buffer = {words, size};
    return invoke_syscall(SYS_ptrace, request, tid, set, (long)&buffer) == 0 ? buffer.iov_len / sizeof(uintptr_t) : 0;
}

[[maybe_unused]] TRACER_CODE static void append_register_set(pid_t tid, long set, struct thread_registers *registers)
{
    registers->count += transfer_register_set(PTRACE_GETREGSET, tid, set, registers->words + registers->count,
                                              (COUNT_OF(registers->words) - registers->count) * sizeof(uintptr_t));
}

#if defined(__x86_64__)

#include <cpuid.h>
#include <ucontext.h>

const struct processor_abi processor_abi = {.is_supported = true,
                                            .red_zone_size = 128,
                                            .is_tls_below_thread_pointer = true,
                                            .saved_register_size = 6 * sizeof(void *)};

TRACER_CODE long invoke_syscall(long number, long a, long b, long c, long d)
{
    register long fourth __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(fourth) : "rcx", "r11", "memory");
    return number;
}

uintptr_t read_thread_pointer(void)
{
    uintptr_t pointer;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}

/* The storage is static, because a copy of the result on a stack would be mistaken for a fiber. */
uintptr_t get_fiber_return_address(void)
{
    static ucontext_t context;
    static uintptr_t stack[16];
    if (!context.uc_stack.ss_sp) {
        context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        makecontext(&context, NULL, 0);
    }
    return *(const uintptr_t *)context.uc_mcontext.gregs[REG_RSP];
}

TRACER_CODE bool read_stopped_thread_registers(pid_t tid, int, struct thread_registers *registers)
{
    struct user_regs_struct state;
    registers->count = 0;
    append_register_set(tid, NT_PRSTATUS, registers);
    if (!transfer_register_set(PTRACE_GETREGSET, tid, NT_PRSTATUS, &state, sizeof state))
        return false;
    registers->stack_pointer = state.rsp;
    registers->thread_pointer = state.fs_base;
    size_t general_count = registers->count;
    /* Vector registers are caller-saved, so during a system call they contain only stale values. */
    if ((long)state.orig_rax >= 0)
        return true;
    append_register_set(tid, NT_X86_XSTATE, registers);
    if (registers->count == general_count)
        append_register_set(tid, NT_PRFPREG, registers);
    return true;
}

static bool has_protection_keys(void)
{
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_OSPKE);
}

uint32_t disable_protection_keys(void)
{
    uint32_t previous_keys = 0, unused;
    if (has_protection_keys())
        __asm__ volatile("rdpkru" : "=a"(previous_keys), "=d"(unused) : "c"(0));
    if (previous_keys)
        __asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0) : "memory");
    return previous_keys;
}

void restore_protection_keys(uint32_t previous_keys)
{
    if (previous_keys)
        __asm__ volatile("wrpkru" : : "a"(previous_keys), "c"(0), "d"(0) : "memory");
}

#else

NOINLINE uintptr_t get_stack_pointer(void)
{
    return (uintptr_t)__builtin_frame_address(0);
}

uintptr_t get_fiber_return_address(void)
{
    return 0;
}

TRACER_CODE void restart_interrupted_syscall(pid_t)
{
}

uint32_t disable_protection_keys(void)
{
    return 0;
}

void restore_protection_keys(uint32_t)
{
}

#endif

#if defined(__aarch64__)

const struct processor_abi processor_abi = {.is_supported = true};

constexpr uint64_t INSTRUCTION_SIZE = 4;

TRACER_CODE long invoke_syscall(long number, long a, long b, long c, long d)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c,
                     x3 __asm__("x3") = d;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
}

uintptr_t read_thread_pointer(void)
{
    return (uintptr_t)__builtin_thread_pointer();
}

/* The system call's result overwrites its first argument in x0, but /proc/PID/syscall still has it: "22 0x3 0x...". */
TRACER_CODE static bool find_first_argument(int directory_fd, uint64_t *argument)
{
    char line[64];
    long fd = invoke_syscall(SYS_openat, directory_fd, (long)"syscall", O_RDONLY | O_CLOEXEC, 0);
    long length = invoke_syscall(SYS_read, fd, (long)line, sizeof line, 0), next = 0;
    invoke_syscall(SYS_close, fd, 0, 0, 0);
    if (length <= 0 || line[0] < '0' || line[0] > '9')
        return false;
    while (next < length && line[next++] != 'x')
        continue;
    for (*argument = 0; next < length && line[next] != ' '; next++)
        *argument = *argument << 4 | (uint64_t)(line[next] - (line[next] <= '9' ? '0' : 'a' - 10));
    return next < length;
}

TRACER_CODE bool read_stopped_thread_registers(pid_t tid, int directory_fd, struct thread_registers *registers)
{
    struct user_regs_struct state;
    uint64_t argument;
    if (!transfer_register_set(PTRACE_GETREGSET, tid, NT_PRSTATUS, &state, sizeof state) ||
        !transfer_register_set(PTRACE_GETREGSET, tid, NT_ARM_TLS, &registers->thread_pointer, sizeof(uintptr_t)))
        return false;
    /* The kernel restarts most interrupted system calls, but not epoll_wait, sigtimedwait and a few others. */
    if ((long)state.regs[0] == -EINTR && state.regs[8] != SYS_close && find_first_argument(directory_fd, &argument)) {
        state.regs[0] = argument;
        state.pc -= INSTRUCTION_SIZE;
        transfer_register_set(PTRACE_SETREGSET, tid, NT_PRSTATUS, &state, sizeof state);
    }
    registers->stack_pointer = state.sp;
    registers->count = 0;
    append_register_set(tid, NT_PRSTATUS, registers);
    append_register_set(tid, NT_PRFPREG, registers);
    return true;
}

#elif !defined(__x86_64__)

const struct processor_abi processor_abi = {.is_supported = false};

long invoke_syscall(long, long, long, long, long)
{
    return -ENOSYS;
}

uintptr_t read_thread_pointer(void)
{
    return 0;
}

bool read_stopped_thread_registers(pid_t, int, struct thread_registers *)
{
    return false;
}

#endif
