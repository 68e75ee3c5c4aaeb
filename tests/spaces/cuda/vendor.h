/* CUDA's names for the functions and errors that the tests in tests/spaces/gpu use. */
#ifndef STOWAGE_TESTS_CUDA_VENDOR_H
#define STOWAGE_TESTS_CUDA_VENDOR_H

#include <cuda.h>

#define assert_cuda(call) ck_assert_int_eq(call, CUDA_SUCCESS)

#define FAMILY "cuda"
#define VENDOR "CUDA"

#define CALL_ALLOCATE "cuMemAlloc"
#define CALL_COPY "cuMemcpyAsync"
#define CALL_SYNCHRONIZE "cuCtxSynchronize"
#define CALL_SYNCHRONIZE_STREAM "cuStreamSynchronize"
#define CALL_PIN "cuMemHostRegister"
#define CALL_CAPTURE_INFO "cuStreamGetCaptureInfo"
#define CONTEXT_QUERY_CALLS                                                                \
    "cuCtxGetCurrent", "cuCtxGetId", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuDeviceGet", \
        "cuDevicePrimaryCtxGetState", "cuStreamGetCaptureInfo", "cuThreadExchangeStreamCaptureMode"

#define ERROR_ASSERT CUDA_ERROR_ASSERT
#define ERROR_ECC_UNCORRECTABLE CUDA_ERROR_ECC_UNCORRECTABLE
#define ERROR_ILLEGAL_ADDRESS CUDA_ERROR_ILLEGAL_ADDRESS
#define ERROR_INVALID_VALUE CUDA_ERROR_INVALID_VALUE
#define ERROR_NO_DEVICE CUDA_ERROR_NO_DEVICE
#define ERROR_OUT_OF_MEMORY CUDA_ERROR_OUT_OF_MEMORY
#define ERROR_UNKNOWN CUDA_ERROR_UNKNOWN

/* In the order of stow_advice. */
#define ADVICE_CODES                                                                                      \
    CU_MEM_ADVISE_SET_READ_MOSTLY, CU_MEM_ADVISE_UNSET_READ_MOSTLY, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, \
        CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, CU_MEM_ADVISE_SET_ACCESSED_BY, CU_MEM_ADVISE_UNSET_ACCESSED_BY

#endif
