# The cuda module, on the simulated driver and, with the label gpu, on a real one.

if(NOT TARGET stowage-cuda)
    foreach(name every-space-cuda-sim cuda-sim cuda-nvtx every-space-cuda cudart)
        stowage_skip_test(${name} "the cuda module is not built")
    endforeach()
    return()
endif()

set(simulated "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stowage-sim-cuda>")
stowage_test_spaces(every-space-cuda-sim SPACES cuda:1 cuda-managed cuda-pinned
    ENVIRONMENT "${simulated}" LABELS asan)
stowage_test_spaces(every-space-cuda SPACES cuda? cuda-managed? cuda-pinned? LABELS gpu)

stowage_add_check(cuda-sim LIBRARIES stowage-sim-cuda LABELS asan threads
    SOURCES ${gpu_tests} driver.c vendor.c)
target_include_directories(test-cuda-sim PRIVATE . ../gpu)

stowage_add_check(cuda-unloaded SOURCES unloaded.c LIBRARIES ${CMAKE_DL_LIBS})
target_compile_definitions(test-cuda-unloaded PRIVATE DRIVER="$<TARGET_FILE:stowage-sim-cuda>")
add_dependencies(test-cuda-unloaded stowage-sim-cuda)

if(EXISTS "${STOWAGE_NVTX_DIR}/nvtx3/nvToolsExtMem.h")
    set(attached "NVTX_INJECTION64_PATH=$<TARGET_FILE:stowage-sim-nvtx>")
    stowage_add_check(cuda-nvtx SOURCES nvtx.c LIBRARIES stowage-sim-cuda stowage-sim-nvtx)
    set_tests_properties(cuda-nvtx PROPERTIES ENVIRONMENT "${attached}")
    stowage_test_spaces(every-space-cuda-nvtx SPACES cuda ENVIRONMENT "${simulated}" "${attached}")
else()
    stowage_skip_test(cuda-nvtx "the toolkit has no nvToolsExtMem.h")
endif()

if(STOWAGE_SANITIZE)
    return()
endif()
include(Openmp.cmake)
include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")
if(STOWAGE_NVCC_FOUND)
    add_executable(test-cudart)
    stowage_add_cuda_source(test-cudart cudart.cu)
    target_link_libraries(test-cudart PRIVATE stowage::stowage)
    add_test(NAME cudart COMMAND test-cudart)
    set_tests_properties(cudart PROPERTIES SKIP_RETURN_CODE 77)
else()
    stowage_skip_test(cudart "${STOWAGE_NVCC_REASON}")
endif()
set_tests_properties(cudart PROPERTIES LABELS gpu)
