/*
 * Continues a system call that a ptrace stop has interrupted. The kernel restarts most calls itself. Others fail with
 * EINTR, would restart with their full timeout, or return a short count. The tracer redirects such a thread to
 * restart_trampoline, which repeats the call for the remaining time or data and returns the combined result.
 */
#include "scan/scan.h"

#ifdef __x86_64__

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <termios.h>

/* The kernel's ERESTARTSYS and ERESTARTNOHAND. The second gives EINTR if any signal handler runs before the restart. */
constexpr long RESTART = 512;
constexpr long RESTART_UNLESS_HANDLED = 514;

/* Missing from the headers of glibc 2.28. */
constexpr short SYSCALL_IO_PGETEVENTS = 333;
constexpr short SYSCALL_IO_URING_ENTER = 426;
constexpr short SYSCALL_EPOLL_PWAIT2 = 441;
constexpr uint64_t IO_URING_HAS_RELATIVE_TIMEOUT = 0x08;
constexpr uint64_t IO_URING_TIMEOUT_FLAGS = 0x68;
constexpr uint64_t IO_URING_TIMEOUT_OFFSET = 16;

constexpr uint64_t NS_PER_SECOND = 1000000000;
constexpr uint64_t NS_PER_MS = 1000000;
constexpr uint64_t MEMORY_DEVICE_MAJOR = 1; /* /dev/zero, /dev/urandom and others. */

enum timeout_kind : uint8_t {
    TIMEOUT_MILLISECONDS,
    TIMEOUT_TIMESPEC,
    TIMEOUT_IO_URING,
    TIMEOUT_RECEIVE_OPTION = SO_RCVTIMEO,
    TIMEOUT_SEND_OPTION = SO_SNDTIMEO
};

/* How a call describes its data, if it blocks until it has transferred all of it. */
enum transfer_kind : uint8_t {
    TRANSFER_NONE,
    TRANSFER_ARRAY,  /* A pointer and a count. */
    TRANSFER_VECTOR, /* An array of struct iovec, and its length. */
    TRANSFER_MESSAGE /* A struct msghdr. */
};

/* Each index is that of an argument. A `flags_index` of 0 means that the call has no MSG_ flags. */
static const struct blocking_call {
    short number;
    enum timeout_kind timeout;
    uint8_t timeout_index;
    enum transfer_kind transfer;
    uint8_t pointer_index, count_index, item_size, flags_index;
} blocking_calls[] = {{SYS_epoll_wait, TIMEOUT_MILLISECONDS, .timeout_index = 3},
                      {SYS_epoll_pwait, TIMEOUT_MILLISECONDS, .timeout_index = 3},
                      {SYSCALL_EPOLL_PWAIT2, TIMEOUT_TIMESPEC, .timeout_index = 3},
                      {SYS_rt_sigtimedwait, TIMEOUT_TIMESPEC, .timeout_index = 2},
                      {SYS_semtimedop, TIMEOUT_TIMESPEC, .timeout_index = 3},
                      {SYSCALL_IO_URING_ENTER, TIMEOUT_IO_URING, .timeout_index = 4},
                      {SYS_accept, .timeout = TIMEOUT_RECEIVE_OPTION},
                      {SYS_accept4, .timeout = TIMEOUT_RECEIVE_OPTION},
                      {SYS_connect, .timeout = TIMEOUT_SEND_OPTION},
                      {SYS_io_getevents, TIMEOUT_TIMESPEC, 4, TRANSFER_ARRAY, 3, 1, 32, 0},
                      {SYSCALL_IO_PGETEVENTS, TIMEOUT_TIMESPEC, 4, TRANSFER_ARRAY, 3, 1, 32, 0},
                      {SYS_getrandom, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_ARRAY, 0, 1, 1, 0},
                      {SYS_read, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_ARRAY, 1, 2, 1, 0},
                      {SYS_readv, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_VECTOR, 1, 2, 0, 0},
                      {SYS_recvfrom, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_ARRAY, 1, 2, 1, 3},
                      {SYS_recvmsg, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_MESSAGE, 1, 0, 0, 2},
                      {SYS_recvmmsg, TIMEOUT_RECEIVE_OPTION, 0, TRANSFER_ARRAY, 1, 2, sizeof(struct mmsghdr), 3},
                      {SYS_write, TIMEOUT_SEND_OPTION, 0, TRANSFER_ARRAY, 1, 2, 1, 0},
                      {SYS_writev, TIMEOUT_SEND_OPTION, 0, TRANSFER_VECTOR, 1, 2, 0, 0},
                      {SYS_pwritev2, TIMEOUT_SEND_OPTION, 0, TRANSFER_VECTOR, 1, 2, 0, 0},
                      {SYS_sendto, TIMEOUT_SEND_OPTION, 0, TRANSFER_ARRAY, 1, 2, 1, 3},
                      {SYS_sendmsg, TIMEOUT_SEND_OPTION, 0, TRANSFER_MESSAGE, 1, 0, 0, 2},
                      {SYS_sendmmsg, TIMEOUT_SEND_OPTION, 0, TRANSFER_ARRAY, 1, 2, sizeof(struct mmsghdr), 3},
                      {SYS_sendfile, TIMEOUT_SEND_OPTION, 0, TRANSFER_ARRAY, 0, 3, 0, 0}};

/* Stored below the red zone of a redirected thread, at the address in %rbp. A copy of its iovecs may be below that. */
struct restart_frame {
    uint64_t rbp, rip, arguments[5]; /* The registers of the original call. */
    uint64_t transferred_count;
    uint64_t deadline_ns; /* 0 if the call has no timeout. */
    struct timespec timeout;
    struct msghdr message;
};
static_assert(sizeof(struct restart_frame) + 128 == 272, "restart_trampoline has this size and the offsets");

/* The address after the trampoline's `syscall`. The kernel restarts a call by moving back over that instruction. */
__attribute__((visibility("hidden"))) void restart_trampoline(void);
__asm__(".pushsection .text\n"
        ".cfi_startproc\n"
        ".cfi_def_cfa %rbp, 272\n"
        ".cfi_offset %rbp, -272\n"
        ".cfi_offset %rip, -264\n"
        "    nop\n" /* An unwinder may look one byte back. */
        "    syscall\n"
        "restart_trampoline:\n"
        "    mov 56(%rbp), %rcx\n"
        "    jrcxz 1f\n"
        "    add %rax, %rcx\n"
        "    test %rax, %rax\n"
        "    cmovs 56(%rbp), %rcx\n" /* After a partial transfer, an error is not reported. */
        "    mov %rcx, %rax\n"
        "1:  mov 8(%rbp), %rcx\n"
        "    mov 16(%rbp), %rdi\n"
        "    mov 24(%rbp), %rsi\n"
        "    mov 32(%rbp), %rdx\n"
        "    mov 40(%rbp), %r10\n"
        "    mov 48(%rbp), %r8\n"
        "    lea 272(%rbp), %r11\n"
        "    mov (%rbp), %rbp\n"
        ".cfi_def_cfa %r11, 0\n"
        ".cfi_restore %rbp\n"
        ".cfi_register %rip, %rcx\n"
        "    mov %r11, %rsp\n"
        "    jmp *%rcx\n"
        ".cfi_endproc\n"
        ".popsection\n");

struct interrupted_call {
    pid_t tid;
    const struct blocking_call *type;
    struct user_regs_struct registers;
    unsigned long long *arguments[5]; /* Point into `registers`. */
    uintptr_t frame_address;
    struct restart_frame frame;
};

/* Both access the thread's memory through ptrace, so that a bad address cannot crash the tracer. */
TRACER_CODE static uint64_t peek_word(const struct interrupted_call *call, uintptr_t address)
{
    uint64_t word = 0;
    invoke_syscall(SYS_ptrace, PTRACE_PEEKDATA, call->tid, (long)address, (long)&word);
    return word;
}

TRACER_CODE static bool poke_word(const struct interrupted_call *call, uintptr_t address, uint64_t word)
{
    return invoke_syscall(SYS_ptrace, PTRACE_POKEDATA, call->tid, (long)address, (long)word) == 0;
}

/* Reads an int or a struct timeval. The result is zero if the first argument of `call` is not a socket. */
TRACER_CODE static struct timeval get_socket_option(const struct interrupted_call *call, long option)
{
    struct timeval value = {0, 0};
    socklen_t size = sizeof value;
    long result = SYS_getsockopt;
    register socklen_t *fifth __asm__("r8") = &size;
    register struct timeval *fourth __asm__("r10") = &value;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(call->frame.arguments[0]), "S"(SOL_SOCKET), "d"(option), "r"(fourth), "r"(fifth)
                     : "rcx", "r11", "memory");
    return value;
}

/* Returns VMIN or VTIME if `call` reads a terminal in non-canonical mode and the other of the two is 0. Otherwise 0. */
TRACER_CODE static uint64_t get_terminal_setting(const struct interrupted_call *call, size_t index)
{
    struct termios terminal;
    if (call->type->number != SYS_read ||
        invoke_syscall(SYS_ioctl, (long)call->frame.arguments[0], TCGETS, (long)&terminal, 0) != 0)
        return 0;
    return (terminal.c_lflag & ICANON) || terminal.c_cc[VMIN + VTIME - index] ? 0 : terminal.c_cc[index];
}

/* Returns the count that `call` would have transferred before it returned. UINT64_MAX stands for all of its data. */
TRACER_CODE static uint64_t get_minimum_count(const struct interrupted_call *call)
{
    const struct blocking_call *type = call->type;
    const uint64_t *arguments = call->frame.arguments, flags = type->flags_index ? arguments[type->flags_index] : 0;
    if (type->transfer == TRANSFER_NONE || type->number == SYS_getrandom || type->timeout == TIMEOUT_TIMESPEC)
        return type->transfer == TRANSFER_NONE ? 0 : UINT64_MAX;
    if ((flags & (MSG_DONTWAIT | MSG_PEEK | MSG_OOB | MSG_WAITFORONE | MSG_ERRQUEUE)) ||
        (invoke_syscall(SYS_fcntl, (long)arguments[0], F_GETFL, 0, 0) & O_NONBLOCK))
        return 0;
    bool is_stream = get_socket_option(call, SO_TYPE).tv_sec == SOCK_STREAM;
    struct stat file;
    switch (type->number) {
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg:
        if (is_stream)
            return flags & MSG_WAITALL ? UINT64_MAX : (uint64_t)get_socket_option(call, SO_RCVLOWAT).tv_sec;
        if (invoke_syscall(SYS_fstat, (long)arguments[0], (long)&file, 0, 0) != 0 || !S_ISCHR(file.st_mode))
            return 0;
        return file.st_rdev >> 8 == MEMORY_DEVICE_MAJOR ? UINT64_MAX : get_terminal_setting(call, VMIN);
    case SYS_recvmmsg:
        /* The kernel has stored the interruption as the socket's pending error. Reading the error clears it. */
        get_socket_option(call, SO_ERROR);
        return UINT64_MAX;
    case SYS_sendmmsg:
        return is_stream ? 0 : UINT64_MAX; /* On a stream, the last message may be incomplete. */
    case SYS_sendfile:
        return is_stream ? UINT64_MAX : 0;
    default:
        return type->number != SYS_pwritev2 || (arguments[3] == UINT64_MAX && !call->registers.r9) ? UINT64_MAX : 0;
    }
}

/* Sets the arguments of `call` to the data that is left. Returns false if there is none, or if the stack is full. */
TRACER_CODE static bool skip_transferred_data(struct interrupted_call *call)
{
    const struct blocking_call *type = call->type;
    uint64_t pointer = call->frame.arguments[type->pointer_index], count = call->frame.arguments[type->count_index];
    uint64_t skipped = call->frame.transferred_count, remaining = 0, limit = get_minimum_count(call);
    if (limit <= skipped)
        return false;
    if (type->transfer == TRANSFER_ARRAY) {
        *call->arguments[type->pointer_index] = pointer + skipped * type->item_size;
        *call->arguments[type->count_index] = (count < limit ? count : limit) - skipped;
        /* io_getevents has a minimum count, followed by a maximum count. */
        if (type->timeout == TIMEOUT_TIMESPEC)
            *call->arguments[2] = call->frame.arguments[2] - skipped;
        return skipped < count;
    }
    if (type->transfer == TRANSFER_MESSAGE) {
        count = peek_word(call, pointer + offsetof(struct msghdr, msg_iovlen));
        pointer = peek_word(call, pointer + offsetof(struct msghdr, msg_iov));
    }
    uintptr_t copy = call->registers.rsp = call->frame_address - count * sizeof(struct iovec);
    for (size_t offset = 0; offset < count * sizeof(struct iovec); offset += sizeof(struct iovec)) {
        uint64_t length = peek_word(call, pointer + offset + 8);
        length = length < limit ? length : limit;
        limit -= length;
        uint64_t done = skipped < length ? skipped : length;
        if (!poke_word(call, copy + offset, peek_word(call, pointer + offset) + done) ||
            !poke_word(call, copy + offset + 8, length - done))
            return false;
        skipped -= done;
        remaining += length - done;
    }
    /* The address and the control data of a message were transferred with its first bytes. */
    call->frame.message = (struct msghdr){.msg_iov = (struct iovec *)copy, .msg_iovlen = count};
    *call->arguments[type->pointer_index] =
        type->transfer == TRANSFER_MESSAGE ? call->frame_address + offsetof(struct restart_frame, message) : copy;
    return remaining > 0;
}

/* Returns the timeout of the original call, or 0 if it has none or if it exceeds a century. */
TRACER_CODE static uint64_t read_timeout_ns(const struct interrupted_call *call)
{
    enum timeout_kind kind = call->type->timeout;
    uint64_t argument = call->frame.arguments[call->type->timeout_index];
    if (kind == TIMEOUT_MILLISECONDS)
        return (int)argument > 0 ? (uint32_t)argument * NS_PER_MS : 0;
    if (kind >= TIMEOUT_RECEIVE_OPTION) {
        struct timeval option = get_socket_option(call, kind);
        option.tv_usec += (long)get_terminal_setting(call, VTIME) * 100000;
        return option.tv_sec < UINT32_MAX ? (uint64_t)(option.tv_sec * 1000000 + option.tv_usec) * 1000 : 0;
    }
    if (kind == TIMEOUT_IO_URING)
        argument = (call->frame.arguments[3] & IO_URING_TIMEOUT_FLAGS) == IO_URING_HAS_RELATIVE_TIMEOUT
                       ? peek_word(call, argument + IO_URING_TIMEOUT_OFFSET)
                       : 0;
    uint64_t seconds = peek_word(call, argument);
    return seconds < UINT32_MAX ? seconds * NS_PER_SECOND + peek_word(call, argument + 8) : 0;
}

TRACER_CODE static long get_timeout_result(const struct interrupted_call *call)
{
    if (call->type->timeout == TIMEOUT_IO_URING)
        return -ETIME;
    if (call->type->number == SYS_connect && get_socket_option(call, SO_DOMAIN).tv_sec != AF_UNIX)
        return -EINPROGRESS;
    return get_terminal_setting(call, VTIME) ? 0 : -EAGAIN;
}

/*
 * The kernel does not tell how long a call has waited, so the deadline counts from the call's first interruption. A
 * timeout that is not an argument cannot be shortened, and expires at the first interruption after the deadline.
 */
TRACER_CODE static void apply_deadline(struct interrupted_call *call, bool has_progressed)
{
    struct restart_frame *frame = &call->frame;
    enum timeout_kind kind = call->type->timeout;
    uint64_t now = read_monotonic_clock_ns(), timeout = read_timeout_ns(call);
    if (timeout == 0)
        return;
    if (frame->deadline_ns == 0 || (has_progressed && kind >= TIMEOUT_RECEIVE_OPTION))
        frame->deadline_ns = now + timeout;
    timeout = frame->deadline_ns > now ? frame->deadline_ns - now : 0;
    frame->timeout = (struct timespec){(long)(timeout / NS_PER_SECOND), (long)(timeout % NS_PER_SECOND)};
    if (kind == TIMEOUT_MILLISECONDS)
        *call->arguments[call->type->timeout_index] = (timeout + NS_PER_MS - 1) / NS_PER_MS;
    else if (kind == TIMEOUT_TIMESPEC)
        *call->arguments[call->type->timeout_index] = call->frame_address + offsetof(struct restart_frame, timeout);
    else if (timeout == 0)
        call->registers.rax = (uint64_t)get_timeout_result(call);
}

/* Fills in `call->frame`, from the thread's stack if an earlier scan has already redirected the call. */
TRACER_CODE static void load_restart_frame(struct interrupted_call *call)
{
    struct user_regs_struct *registers = &call->registers;
    if (registers->rip == (uintptr_t)restart_trampoline) {
        call->frame_address = registers->rbp;
        for (size_t offset = 0; offset < sizeof call->frame; offset += 8)
            invoke_syscall(SYS_ptrace, PTRACE_PEEKDATA, call->tid, (long)(registers->rbp + offset),
                           (long)((char *)&call->frame + offset));
        return;
    }
    call->frame_address = registers->rsp - processor_abi.red_zone_size - sizeof call->frame;
    call->frame.rbp = registers->rbp;
    call->frame.rip = registers->rip;
    call->frame.transferred_count = call->frame.deadline_ns = 0;
    for (size_t i = 0; i < COUNT_OF(call->arguments); i++)
        call->frame.arguments[i] = *call->arguments[i];
    registers->rip = (uintptr_t)restart_trampoline;
    registers->rsp = registers->rbp = call->frame_address;
}

TRACER_CODE static bool store_restart_frame(const struct interrupted_call *call)
{
    for (size_t offset = 0; offset < sizeof call->frame; offset += 8) {
        uint64_t word;
        __builtin_memcpy(&word, (const char *)&call->frame + offset, 8);
        if (!poke_word(call, call->frame_address + offset, word))
            return false;
    }
    return true;
}

/* `result` is what the interrupted call returned. Returns false if the call needs no redirection. */
TRACER_CODE static bool redirect_to_trampoline(struct interrupted_call *call, long result)
{
    load_restart_frame(call);
    call->frame.transferred_count += result > 0 ? (uint64_t)result : 0;
    if (result > 0 && !skip_transferred_data(call))
        return false;
    call->registers.rax = (uint64_t)(result == -RESTART ? result : -RESTART_UNLESS_HANDLED);
    apply_deadline(call, result > 0);
    return (result > 0 || call->frame.deadline_ns) && store_restart_frame(call);
}

TRACER_CODE void restart_interrupted_syscall(pid_t tid)
{
    struct interrupted_call call;
    struct user_regs_struct *registers = &call.registers;
    if (invoke_syscall(SYS_ptrace, PTRACE_GETREGS, tid, 0, (long)registers) != 0 || (long)registers->orig_rax < 0)
        return;
    long result = (long)registers->rax, number = (long)registers->orig_rax;
    bool is_interrupted = (result == -EINTR && number != SYS_close) || result == -RESTART_UNLESS_HANDLED;
    call.tid = tid;
    call.arguments[0] = &registers->rdi, call.arguments[1] = &registers->rsi, call.arguments[2] = &registers->rdx;
    call.arguments[3] = &registers->r10, call.arguments[4] = &registers->r8;
    for (call.type = blocking_calls; call.type < blocking_calls + COUNT_OF(blocking_calls); call.type++) {
        if (call.type->number == number && (is_interrupted || result == -RESTART || result > 0) &&
            redirect_to_trampoline(&call, result)) {
            invoke_syscall(SYS_ptrace, PTRACE_SETREGS, tid, 0, (long)registers);
            return;
        }
    }
    if (is_interrupted)
        invoke_syscall(SYS_ptrace, PTRACE_POKEUSER, tid, offsetof(struct user, regs.rax), -RESTART_UNLESS_HANDLED);
}

#endif
