/* A library that does not use Stowage, and stops its worker thread before a fork, as OpenBLAS does. */
#include <pthread.h>
#include <semaphore.h>

static pthread_t worker;
static sem_t job_done, exit_requested;
static void (*job)(void), (*last_job)(void);

static void *run_worker(void *unused)
{
    job();
    sem_post(&job_done);
    sem_wait(&exit_requested);
    if (last_job)
        last_job();
    return unused;
}

static void stop_worker(void)
{
    if (!job)
        return;
    sem_post(&exit_requested);
    pthread_join(worker, NULL);
}

__attribute__((constructor)) static void initialize_library(void)
{
    sem_init(&job_done, 0, 0);
    sem_init(&exit_requested, 0, 0);
    pthread_atfork(stop_worker, NULL, NULL);
}

/* The worker calls `first_job` immediately, and `exit_job`, which may be NULL, when a fork stops it. */
void start_worker(void (*first_job)(void), void (*exit_job)(void))
{
    job = first_job;
    last_job = exit_job;
    pthread_create(&worker, NULL, run_worker, NULL);
    sem_wait(&job_done);
}
