/* Declarations for the source files of the simulated libcuda.so.1. */
#ifndef STOWAGE_TESTS_SIM_CUDA_API_H
#define STOWAGE_TESTS_SIM_CUDA_API_H

#include <cuda.h>

#include "engine.h"

CUresult sim_to_cuda_result(int result);

/* Defines the API function `name`. Its calls are counted under the unversioned name. */
#define API(name, precondition, parameters, work)                                   \
    CUresult name parameters                                                        \
    {                                                                               \
        return sim_to_cuda_result(SIM_CALL(#name, SIM_NEEDS_##precondition, work)); \
    }

#endif
