# The programs with known faults that tools/gpu/run checks on a GPU.

add_test(NAME gpu-bundle-script COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/../bundle.sh" "${PROJECT_SOURCE_DIR}")

include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")
if(NOT TARGET stowage-cuda OR NOT STOWAGE_NVCC_FOUND)
    return()
endif()
find_package(CUDAToolkit REQUIRED QUIET)

# add_cuda_case(NAME SOURCE [LIBRARY...]): builds SOURCE with nvcc, as the program case-NAME.
function(add_cuda_case name source)
    add_executable(case-${name})
    stowage_add_cuda_source(case-${name} ${source})
    target_link_libraries(case-${name} PRIVATE ${ARGN})
endfunction()

add_cuda_case(unconverted unconverted.cu CUDA::cuda_driver)
add_cuda_case(converted converted.cu stowage::stowage)
if(TARGET CUDA::cufft)
    add_cuda_case(cufft-plan cufft_plan.cu CUDA::cufft)
else()
    stowage_summary(cufft "not built: the toolkit has no cuFFT, which one GPU check needs")
endif()

add_executable(case-fill-device fill_device.c)
target_compile_options(case-fill-device PRIVATE -g)
target_link_libraries(case-fill-device PRIVATE CUDA::cuda_driver)

if(STOWAGE_OMP_FOUND)
    stowage_add_offload_executable(case-openmp-leak SOURCES openmp_leak.c)
    target_compile_options(case-openmp-leak PRIVATE -g)
endif()
