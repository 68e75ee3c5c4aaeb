/* HIP's names for the functions and errors that the tests in tests/spaces/gpu use. */
#ifndef STOWAGE_TESTS_HIP_VENDOR_H
#define STOWAGE_TESTS_HIP_VENDOR_H

#include <hip/hip_runtime_api.h>

#define assert_hip(call) ck_assert_int_eq(call, hipSuccess)

#define FAMILY "hip"
#define VENDOR "HIP"

#define CALL_ALLOCATE "hipMalloc"
#define CALL_COPY "hipMemcpyAsync"
#define CALL_SYNCHRONIZE "hipDeviceSynchronize"
#define CALL_SYNCHRONIZE_STREAM "hipStreamSynchronize"
#define CALL_PIN "hipHostRegister"
#define CALL_CAPTURE_INFO "hipStreamGetCaptureInfo"
#define CONTEXT_QUERY_CALLS                                                                                           \
    "hipGetDevice", "hipSetDevice", "hipDevicePrimaryCtxGetState", "hipRuntimeGetVersion", "hipStreamGetCaptureInfo", \
        "hipThreadExchangeStreamCaptureMode"

#define ERROR_ASSERT hipErrorAssert
#define ERROR_ECC_UNCORRECTABLE hipErrorECCNotCorrectable
#define ERROR_ILLEGAL_ADDRESS hipErrorIllegalAddress
#define ERROR_INVALID_VALUE hipErrorInvalidValue
#define ERROR_NO_DEVICE hipErrorNoDevice
#define ERROR_OUT_OF_MEMORY hipErrorOutOfMemory
#define ERROR_UNKNOWN hipErrorUnknown

/* In the order of stow_advice. */
#define ADVICE_CODES                                                                          \
    hipMemAdviseSetReadMostly, hipMemAdviseUnsetReadMostly, hipMemAdviseSetPreferredLocation, \
        hipMemAdviseUnsetPreferredLocation, hipMemAdviseSetAccessedBy, hipMemAdviseUnsetAccessedBy

#endif
