/* Groups of threads. */
#ifndef STOWAGE_TESTS_TEAM_H
#define STOWAGE_TESTS_TEAM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

struct thread_group;

/* Calls `work` once on each of `count` new threads, with indices from 0, and joins them. */
void run_threads(int count, void (*work)(int thread));

/* Calls `step` repeatedly on each of `count` threads, with a state for generate_random(). Returns once all have
 * started. */
struct thread_group *start_looping_threads(int count, void (*step)(uint64_t *state));

/* Stops and joins the threads of start_looping_threads(). Each has called `step` at least once. */
void join_threads(struct thread_group *group);

#endif
