/* Forks while the thread of workers.c is running. With PLAIN, that thread also calls malloc just before it exits. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void start_worker(void (*first_job)(void), void (*exit_job)(void));

#ifdef PLAIN
static void run_job(void)
{
    void *volatile block = malloc(1 << 20);
    free(block);
}

#define LAST_JOB run_job
#else
#include <stowage/stowage.h>

static void run_job(void)
{
    stow_release(stow_alloc(stow_host(), "work", 64));
}

#define LAST_JOB NULL
#endif

int main(void)
{
    int status = 1;
    alarm(60);
    start_worker(run_job, LAST_JOB);
    if (fork() == 0)
        _exit(0);
    wait(&status);
    return status;
}
