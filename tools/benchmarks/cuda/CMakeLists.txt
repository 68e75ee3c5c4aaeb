# The benchmark that tools/gpu-check runs.

include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")
if(STOWAGE_NVCC_FOUND)
    add_executable(bench-cuda)
    stowage_add_cuda_source(bench-cuda bench.cu)
    target_link_libraries(bench-cuda PRIVATE stowage::stowage)
endif()
