/*
 * The programs in this directory have known faults. tools/gpu/run has their expected verdicts, and finds the line that
 * a report must name by its upper-case comment.
 */
#ifndef STOWAGE_TESTS_CASES_CHECK_H
#define STOWAGE_TESTS_CASES_CHECK_H

#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Exits with status 3 unless `call` returns 0, which is success in every CUDA library. */
#define CHECK(call)                                                                 \
    do {                                                                            \
        if (const int status_ = static_cast<int>(call)) {                           \
            fprintf(stderr, "line %d: %s returned %d\n", __LINE__, #call, status_); \
            exit(3);                                                                \
        }                                                                           \
    } while (0)

constexpr int STEP_COUNT = 200;

inline long long get_free_bytes()
{
    size_t free_bytes = 0, total_bytes = 0;
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
    return static_cast<long long>(free_bytes);
}

/* Calls fflush for `stowage run --step-on fflush`, and sleeps so that sampling by time also sees the step. */
inline void end_step()
{
    CHECK(cudaDeviceSynchronize());
    fflush(stdout);
    usleep(5000);
}

#endif
