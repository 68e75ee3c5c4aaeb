/* A blocking system call in another thread must give the same result with and without scans. */
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "fixture.h"

constexpr int TIMEOUT_MS = 150;
constexpr size_t MESSAGE_SIZE = 2 * MIB;
constexpr size_t DATAGRAM_SIZE = 16 * KIB;
constexpr unsigned DATAGRAM_COUNT = MESSAGE_SIZE / DATAGRAM_SIZE;

static const struct timespec timeout = {.tv_nsec = TIMEOUT_MS * 1000000};

/* The blocking call uses `sockets[0]`, and the scanning thread uses `sockets[1]`. */
static int sockets[2];
static atomic_bool is_done;
static char sent[MESSAGE_SIZE], received[MESSAGE_SIZE];

static struct {
    long (*function)(void);
    long result; /* The negated errno if the call fails. */
    double elapsed_ms;
} call;

static double get_time_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void *run_call(void *unused)
{
    double start_ms = get_time_ms();
    call.result = call.function();
    call.result = call.result < 0 ? -errno : call.result;
    call.elapsed_ms = get_time_ms() - start_ms;
    is_done = true;
    return unused;
}

static pthread_t start_call(long (*function)(void), int socket_type)
{
    pthread_t thread;
    call.function = function;
    REQUIRE(socketpair(AF_UNIX, socket_type, 0, sockets) == 0);
    REQUIRE(pthread_create(&thread, NULL, run_call, NULL) == 0);
    /* A thread that was created later could inherit the address in a register. */
    allocate_hidden_block(stow_host(), "lost", 8);
    return thread;
}

static void sleep_and_scan(void)
{
    usleep(2000);
    ck_assert_uint_eq(count_orphans(), 1);
}

static long call_nanosleep(void)
{
    return nanosleep(&timeout, NULL);
}

static long call_poll(void)
{
    return poll(NULL, 0, TIMEOUT_MS);
}

static long call_ppoll(void)
{
    return ppoll(NULL, 0, &timeout, NULL);
}

static long call_epoll_wait(void)
{
    return epoll_wait(epoll_create1(0), &(struct epoll_event){}, 1, TIMEOUT_MS);
}

static long call_epoll_pwait(void)
{
    return epoll_pwait(epoll_create1(0), &(struct epoll_event){}, 1, TIMEOUT_MS, &(sigset_t){});
}

static long call_sigtimedwait(void)
{
    return sigtimedwait(&(sigset_t){}, NULL, &timeout);
}

static long call_semtimedop(void)
{
    int id = semget(IPC_PRIVATE, 1, 0600);
    long result = semtimedop(id, &(struct sembuf){.sem_op = -1}, 1, &timeout);
    semctl(id, 0, IPC_RMID);
    return result;
}

static long call_io_getevents(void)
{
    aio_context_t context = 0;
    REQUIRE(syscall(SYS_io_setup, 1, &context) == 0);
    return syscall(SYS_io_getevents, context, 1L, 1L, &(struct io_event){}, &timeout);
}

static void set_socket_timeout(int option)
{
    struct timeval value = {.tv_usec = TIMEOUT_MS * 1000};
    REQUIRE(setsockopt(sockets[0], SOL_SOCKET, option, &value, sizeof value) == 0);
}

static long read_with_timeout(void)
{
    set_socket_timeout(SO_RCVTIMEO);
    return read(sockets[0], received, 1);
}

static long receive_part_with_timeout(void)
{
    set_socket_timeout(SO_RCVTIMEO);
    REQUIRE(write(sockets[1], sent, 3) == 3);
    return recv(sockets[0], received, 10, MSG_WAITALL);
}

static long write_with_timeout(void)
{
    set_socket_timeout(SO_SNDTIMEO);
    while (send(sockets[0], sent, MESSAGE_SIZE, MSG_DONTWAIT) > 0)
        continue;
    return write(sockets[0], sent, MESSAGE_SIZE);
}

/* Replaces `sockets` with a pseudoterminal in non-canonical mode. */
static void open_terminal(cc_t min_count, cc_t deciseconds)
{
    struct termios settings;
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    REQUIRE(grantpt(master) == 0 && unlockpt(master) == 0);
    REQUIRE(dup2(open(ptsname(master), O_RDWR | O_NOCTTY), sockets[0]) >= 0 && tcgetattr(sockets[0], &settings) == 0);
    cfmakeraw(&settings);
    settings.c_cc[VMIN] = min_count;
    settings.c_cc[VTIME] = deciseconds;
    REQUIRE(tcsetattr(sockets[0], TCSANOW, &settings) == 0 && dup2(master, sockets[1]) >= 0);
}

static long read_terminal_with_timeout(void)
{
    open_terminal(0, TIMEOUT_MS / 100 + 1);
    return read(sockets[0], received, 1);
}

static const struct {
    long (*function)(void);
    long expected;
} timed_calls[] = {{read_terminal_with_timeout, 0},
                   {call_nanosleep, 0},
                   {call_poll, 0},
                   {call_ppoll, 0},
                   {call_epoll_wait, 0},
                   {call_epoll_pwait, 0},
                   {call_sigtimedwait, -EAGAIN},
                   {call_semtimedop, -EAGAIN},
                   {call_io_getevents, 0},
                   {read_with_timeout, -EAGAIN},
                   {receive_part_with_timeout, 3},
                   {write_with_timeout, -EAGAIN}};

/* The scans continue until the call returns, so a timeout that restarts from the beginning never expires. */
TEST_EACH(timeout_expires_during_repeated_scans, timed_calls)
{
    pthread_t thread = start_call(timed_calls[row].function, SOCK_STREAM);
    for (double end_ms = get_time_ms() + 20 * TIMEOUT_MS; !is_done && get_time_ms() < end_ms;)
        sleep_and_scan();

    ck_assert(is_done);
    pthread_join(thread, NULL);
    ck_assert_int_eq(call.result, timed_calls[row].expected);
    /* The kernel counts a socket's timeout in ticks of up to 10 ms. */
    ck_assert_double_ge(call.elapsed_ms, TIMEOUT_MS - 10);
    release_all_blocks();
}

/* Returns three uneven parts of `buffer`, one of them empty. */
static struct iovec *split_buffer(char *buffer)
{
    static struct iovec parts[3];
    parts[0] = (struct iovec){buffer, MIB + 7};
    parts[2] = (struct iovec){buffer + MIB + 7, MESSAGE_SIZE - MIB - 7};
    return parts;
}

static struct mmsghdr *split_into_datagrams(char *buffer)
{
    static struct iovec parts[DATAGRAM_COUNT];
    static struct mmsghdr messages[DATAGRAM_COUNT];
    for (size_t i = 0; i < DATAGRAM_COUNT; i++) {
        parts[i] = (struct iovec){buffer + i * DATAGRAM_SIZE, DATAGRAM_SIZE};
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
    }
    return messages;
}

static long call_write(void)
{
    return write(sockets[0], sent, MESSAGE_SIZE);
}

static long call_send(void)
{
    return send(sockets[0], sent, MESSAGE_SIZE, 0);
}

static long call_writev(void)
{
    return writev(sockets[0], split_buffer(sent), 3);
}

static long call_pwritev2(void)
{
    return pwritev2(sockets[0], split_buffer(sent), 3, -1, 0);
}

static long call_sendmsg(void)
{
    return sendmsg(sockets[0], &(struct msghdr){.msg_iov = split_buffer(sent), .msg_iovlen = 3}, 0);
}

static long call_sendfile(void)
{
    int fd = memfd_create("message", 0);
    REQUIRE(pwrite(fd, sent, MESSAGE_SIZE, 0) == MESSAGE_SIZE);
    return sendfile(sockets[0], fd, NULL, MESSAGE_SIZE);
}

static long call_sendmmsg(void)
{
    return sendmmsg(sockets[0], split_into_datagrams(sent), DATAGRAM_COUNT, 0) * (long)DATAGRAM_SIZE;
}

static long call_recv(void)
{
    return recv(sockets[0], received, MESSAGE_SIZE, MSG_WAITALL);
}

static long call_recvmsg(void)
{
    return recvmsg(sockets[0], &(struct msghdr){.msg_iov = split_buffer(received), .msg_iovlen = 3}, MSG_WAITALL);
}

static long call_recvmmsg(void)
{
    return recvmmsg(sockets[0], split_into_datagrams(received), DATAGRAM_COUNT, 0, NULL) * (long)DATAGRAM_SIZE;
}

static const struct {
    long (*function)(void);
    int socket_type;
    bool is_receiver;
} transfers[] = {{call_write, SOCK_STREAM, false},   {call_send, SOCK_STREAM, false},
                 {call_writev, SOCK_STREAM, false},  {call_pwritev2, SOCK_STREAM, false},
                 {call_sendmsg, SOCK_STREAM, false}, {call_sendfile, SOCK_STREAM, false},
                 {call_sendmmsg, SOCK_DGRAM, false}, {call_recv, SOCK_STREAM, true},
                 {call_recvmsg, SOCK_STREAM, true},  {call_recvmmsg, SOCK_DGRAM, true}};

TEST_EACH(transfer_completes_during_repeated_scans, transfers)
{
    for (size_t i = 0; i < MESSAGE_SIZE; i++)
        sent[i] = (char)(i % 251);
    pthread_t thread = start_call(transfers[row].function, transfers[row].socket_type);
    for (size_t offset = 0, count = 0; offset < MESSAGE_SIZE; count++) {
        if (count % 8 == 0)
            sleep_and_scan();
        bool was_done = is_done;
        size_t size = MESSAGE_SIZE - offset < DATAGRAM_SIZE ? MESSAGE_SIZE - offset : DATAGRAM_SIZE;
        ssize_t result = transfers[row].is_receiver ? send(sockets[1], sent + offset, size, MSG_DONTWAIT)
                                                    : recv(sockets[1], received + offset, size, MSG_DONTWAIT);
        if (result < 0 && was_done)
            break;
        offset += result > 0 ? (size_t)result : 0;
    }

    pthread_join(thread, NULL);
    ck_assert_int_eq(call.result, MESSAGE_SIZE);
    ck_assert(memcmp(sent, received, MESSAGE_SIZE) == 0);
    release_all_blocks();
}

static atomic_bool is_ready;

static void set_low_water_mark(int byte_count)
{
    REQUIRE(setsockopt(sockets[0], SOL_SOCKET, SO_RCVLOWAT, &byte_count, sizeof byte_count) == 0);
    is_ready = true;
}

static long read_to_low_water_mark(void)
{
    set_low_water_mark(20);
    return read(sockets[0], received, MESSAGE_SIZE);
}

static long readv_to_low_water_mark(void)
{
    set_low_water_mark(20);
    return readv(sockets[0], split_buffer(received), 3);
}

static long read_terminal_minimum(void)
{
    open_terminal(20, 0);
    is_ready = true;
    return read(sockets[0], received, 50);
}

static long (*const minimum_reads[])(void) = {read_to_low_water_mark, readv_to_low_water_mark, read_terminal_minimum};

TEST_EACH(read_returns_at_minimum_count_during_repeated_scans, minimum_reads)
{
    pthread_t thread = start_call(minimum_reads[row], SOCK_STREAM);
    while (!is_ready)
        usleep(1000);
    for (int i = 0; i < 4; i++) {
        REQUIRE(write(sockets[1], "abcde", 5) == 5);
        sleep_and_scan();
    }

    pthread_join(thread, NULL);
    ck_assert_int_eq(call.result, 20);
    ck_assert_str_eq(received, "abcdeabcdeabcdeabcde");
    release_all_blocks();
}

/* Both calls return early if a signal is pending. They return the size of the first short read, if there is one. */
static long call_getrandom(void)
{
    long size = MESSAGE_SIZE;
    for (int i = 0; i < 20 && size == MESSAGE_SIZE; i++)
        size = syscall(SYS_getrandom, received, MESSAGE_SIZE, 0);
    return size;
}

static long read_random_device(void)
{
    long size = MESSAGE_SIZE;
    for (int i = 0, fd = open("/dev/urandom", O_RDONLY); i < 20 && size == MESSAGE_SIZE; i++)
        size = read(fd, received, MESSAGE_SIZE);
    return size;
}

static long (*const random_reads[])(void) = {call_getrandom, read_random_device};

TEST_EACH(random_read_completes_during_repeated_scans, random_reads)
{
    pthread_t thread = start_call(random_reads[row], SOCK_STREAM);
    while (!is_done)
        sleep_and_scan();

    pthread_join(thread, NULL);
    ck_assert_int_eq(call.result, MESSAGE_SIZE);
    release_all_blocks();
}

static long wait_for_socket(int timeout_ms)
{
    struct epoll_event event = {.events = EPOLLIN};
    int fd = epoll_create1(0);
    REQUIRE(epoll_ctl(fd, EPOLL_CTL_ADD, sockets[0], &event) == 0);
    return epoll_wait(fd, &event, 1, timeout_ms);
}

static long wait_without_timeout(void)
{
    return wait_for_socket(-1);
}

static long wait_with_long_timeout(void)
{
    return wait_for_socket(100000);
}

static long call_sigwaitinfo(void)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    return sigwaitinfo(&all, NULL);
}

static void ignore_signal(int)
{
}

static const struct {
    long (*function)(void);
    bool is_signalled;
    long expected;
} wakeups[] = {{wait_without_timeout, false, 1},
               {wait_with_long_timeout, false, 1},
               {wait_without_timeout, true, -EINTR},
               {wait_with_long_timeout, true, -EINTR},
               {call_sigwaitinfo, true, SIGUSR1}};

TEST_EACH(restarted_call_still_sees_event_or_signal, wakeups)
{
    signal(SIGUSR1, ignore_signal);
    pthread_t thread = start_call(wakeups[row].function, SOCK_STREAM);
    for (int i = 0; i < 5; i++)
        sleep_and_scan();
    ck_assert(!is_done);

    /* A signal that arrives before the call starts does not interrupt it, so the signal is repeated. */
    for (; wakeups[row].is_signalled && !is_done; usleep(1000))
        pthread_kill(thread, SIGUSR1);
    REQUIRE(write(sockets[1], "x", 1) == 1);
    pthread_join(thread, NULL);
    ck_assert_int_eq(call.result, wakeups[row].expected);
    release_all_blocks();
}

/* Cancellation unwinds the thread's stack, which starts in the code that the scan has redirected the call to. */
static void record_cleanup(void *)
{
    is_done = true;
}

static long wait_until_cancelled(void)
{
    pthread_cleanup_push(record_cleanup, NULL);
    wait_with_long_timeout();
    pthread_cleanup_pop(0);
    return 0;
}

TEST(restarted_call_can_be_cancelled)
{
    void *result;
    pthread_t thread = start_call(wait_until_cancelled, SOCK_STREAM);
    for (int i = 0; i < 5; i++)
        sleep_and_scan();

    pthread_cancel(thread);
    pthread_join(thread, &result);
    ck_assert_ptr_eq(result, PTHREAD_CANCELED);
    ck_assert(is_done);
    release_all_blocks();
}
