/* Suspending the other threads, or failing to suspend them, must not change the program's behaviour. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"

#define NOBODY 65534

static atomic_int has_started, is_done;
static atomic_int sent_count, received_count, sigchld_count, fork_count;

static void count_signal(int number)
{
    ++*(number == SIGCHLD ? &sigchld_count : &received_count);
}

static void count_fork(void)
{
    fork_count++;
}

static void *raise_signals_until_done(void *unused)
{
    for (; !is_done; sent_count++)
        REQUIRE(raise(SIGUSR2) == 0);
    return unused;
}

TEST(scan_preserves_signals_and_does_not_fork)
{
    pthread_t thread;
    signal(SIGUSR2, count_signal);
    signal(SIGCHLD, count_signal);
    pthread_atfork(count_fork, NULL, NULL);
    REQUIRE(pthread_create(&thread, NULL, raise_signals_until_done, NULL) == 0);
    allocate_hidden_block(stow_host(), "lost", 8);

    for (int i = 0; i < 40; i++)
        ck_assert_uint_eq(count_orphans(), 1);
    is_done = 1;
    pthread_join(thread, NULL);
    ck_assert_int_eq(received_count, sent_count);
    ck_assert_int_eq(sigchld_count + fork_count, 0);
    ck_assert_int_eq(waitpid(-1, NULL, __WALL | WNOHANG), -1);
    release_all_blocks();
}

static void *exit_thread_immediately(void *unused)
{
    return unused;
}

static void *start_threads(void *unused)
{
    for (pthread_t thread; !is_done; pthread_join(thread, NULL))
        REQUIRE(pthread_create(&thread, NULL, exit_thread_immediately, NULL) == 0);
    return unused;
}

static void *scan_repeatedly(void *unused)
{
    for (int i = 0; i < 100; i++)
        REQUIRE(count_orphans() == 1);
    return unused;
}

TEST(concurrent_scans_each_find_orphan_during_thread_creation)
{
    pthread_t starter, scanner;
    allocate_hidden_block(stow_host(), "lost", 8);
    clear_dead_stack();
    REQUIRE(pthread_create(&starter, NULL, start_threads, NULL) == 0);
    REQUIRE(pthread_create(&scanner, NULL, scan_repeatedly, NULL) == 0);

    scan_repeatedly(NULL);
    pthread_join(scanner, NULL);
    ck_assert_uint_eq(count_orphans(), 1);
    is_done = 1;
    pthread_join(starter, NULL);
    release_all_blocks();
}

/* Without Stowage's fork handlers, the child would count the block that it inherited as its own leak. */
static void fork_and_count_leaks(int, void *)
{
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit((int)stow_leaks_since(0, NULL));
    _exit(waitpid(child, &status, 0) == child ? WEXITSTATUS(status) : SCENARIO_FAILED);
}

static bool should_fork_at_exit;

/* A handler that a destructor registers runs after the destructors of all libraries. */
[[gnu::destructor]] static void register_late_exit_handler(void)
{
    if (should_fork_at_exit)
        on_exit(fork_and_count_leaks, NULL);
}

SCENARIO(fork_after_destructors)
{
    allocate_hidden_block(stow_host(), "inherited", 8);
    should_fork_at_exit = true;
}

/* If exit unregistered the handlers while another thread was in fork(), that thread would never release its locks. */
TEST(fork_handlers_stay_registered_during_exit)
{
    assert_exit(RUN(fork_after_destructors, ""), 0);
}

static void *hold_block_on_stack(void *unused)
{
    void *volatile held = stow_alloc(stow_host(), "held", 8);
    for (has_started = 1; held;)
        pause();
    return unused;
}

static void forbid_ptrace(void)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 1, 0),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}) == 0);
}

/*
 * Returns in a forked child. The parent traces all of the child's threads, as a debugger does, and exits with its
 * status.
 */
static void fork_traced_child(void)
{
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && raise(SIGSTOP) == 0);
        return;
    }
    int status;
    for (pid_t tid; (tid = waitpid(-1, &status, __WALL)) != child || WIFSTOPPED(status);) {
        ptrace(PTRACE_SETOPTIONS, tid, 0, PTRACE_O_TRACECLONE);
        ptrace(PTRACE_CONT, tid, 0, 0);
    }
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : SCENARIO_FAILED);
}

SCENARIO(scan_in_environment)
{
    pthread_t thread;
    if (strstr(argument, "traced"))
        fork_traced_child();
    if (strstr(argument, "filtered"))
        forbid_ptrace();
    if (strstr(argument, "user") && getuid() == 0)
        REQUIRE(setuid(NOBODY) == 0);
    REQUIRE(prctl(PR_SET_DUMPABLE, strstr(argument, "private") ? 0 : 1) == 0);
    if (!strstr(argument, "alone"))
        for (pthread_create(&thread, NULL, hold_block_on_stack, NULL); !has_started;)
            usleep(1000);
    allocate_hidden_block(stow_host(), "lost", 8);
    printf("%zd", (ssize_t)count_orphans());
    clear_dead_stack();
}

static const struct {
    const char *environment, *count, *expected_stderr;
} environments[] = {
    {"user", "1", "*\"lost\"*\"held\"*held by stack\n"},
    {"private user", "-1", "*\n orphans not judged: *ptrace is not allowed\n"},
    {"filtered", "-1", "*\n orphans not judged: *ptrace is not allowed\n"},
    {"traced", "-1", "*\n orphans not judged: *under a debugger\n"},
    {"private user alone", "1", "*\n all orphaned:\n*"},
    {"filtered alone", "1", "*\n all orphaned:\n*"},
    {"traced alone", "1", "*\n all orphaned:\n*"},
};

TEST_EACH(scan_reports_suspension_failure_and_program_continues, environments)
{
    struct process_result run = RUN(scan_in_environment, environments[row].environment);

    assert_exit(run, 0);
    ck_assert_str_eq(run.out, environments[row].count);
    assert_matches(run.err, environments[row].expected_stderr);
}
