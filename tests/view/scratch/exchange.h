/* A team kernel, shared by the OpenMP test in this directory and the CUDA test in tests/view/kernels. */
#ifndef STOWAGE_TESTS_EXCHANGE_H
#define STOWAGE_TESTS_EXCHANGE_H

#include <stowage/scratch.h>

enum {
    ROUNDS = 20
};

STOW_INLINE stow_view carve_slots(stow_scratch *scratch, int thread_count)
{
    STOW_CARVE(char, scratch, "flags", 3);
    return STOW_CARVE(int64_t, scratch, "slots", thread_count);
}

/* Passes numbers around a ring of threads, and stores each thread's final number in `results`. */
STOW_INLINE void exchange(stow_scratch scratch, stow_view results, int team)
{
    const int thread_index = stow_team_thread(), thread_count = stow_team_size();
    const stow_view slots = carve_slots(&scratch, thread_count);
    int64_t number = 1000 * team + thread_index;

    for (int round = 0; round < ROUNDS; round++) {
        STOW_AT(int64_t, slots, thread_index) = number;
        stow_team_barrier();
        number = STOW_AT(int64_t, slots, (thread_index + 1) % thread_count) + 1;
        stow_team_barrier();
    }
    STOW_AT(int64_t, results, team, thread_index) = number;
}

static inline int64_t expected_number(int team, int thread, int thread_count)
{
    return 1000 * team + (thread + ROUNDS) % thread_count + ROUNDS;
}

#endif
