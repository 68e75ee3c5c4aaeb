/* Sizes on both sides of the thresholds at which the pool changes its strategy. */
#ifndef STOWAGE_TESTS_SIZES_H
#define STOWAGE_TESTS_SIZES_H

#include "support.h"

static const size_t sizes[] = {
    0,
    1,
    7,
    24,
    25,
    64,
    215,
    216,
    257,
    800,
    4096,
    5000,
    64 * KIB - 40,
    64 * KIB,
    64 * KIB + 1,
    511 * KIB,
    512 * KIB,
    512 * KIB + 1,
    3 * MIB + 5,
};

#define HUGE_SIZE (24 * MIB + 3)

#endif
