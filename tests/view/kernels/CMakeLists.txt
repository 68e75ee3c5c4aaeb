# Views in kernels: simulated on host threads and, with the label gpu, on a real GPU.

if(STOWAGE_SANITIZE MATCHES thread)
    stowage_skip_test(mailbox-sim "ThreadSanitizer does not understand a GPU's fences")
elseif(TARGET stowage-cuda)
    stowage_add_check(mailbox-sim SOURCES mailbox.c LIBRARIES stowage-sim-cuda LABELS asan)
else()
    stowage_skip_test(mailbox-sim "the cuda module is not built")
endif()

if(STOWAGE_SANITIZE)
    return()
endif()

include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")

if(NOT STOWAGE_NVCC_FOUND)
    stowage_skip_test(kernels "${STOWAGE_NVCC_REASON}")
    set_tests_properties(kernels PROPERTIES LABELS gpu)
    return()
endif()

add_executable(kernels-program)
stowage_add_cuda_source(kernels-program program.cu)
target_link_libraries(kernels-program PRIVATE stowage::stowage)

stowage_add_check(kernels SOURCES gpu.c LABELS gpu)
set_tests_properties(kernels PROPERTIES
    ENVIRONMENT "STOW_TEST_SPACES=cuda?,cuda-managed?,cuda-pinned?"
    ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}:${PROJECT_BINARY_DIR}/bin")
add_dependencies(test-kernels kernels-program)
if(TARGET stowage-heat)
    target_compile_definitions(test-kernels PRIVATE HAVE_EXAMPLES)
    add_dependencies(test-kernels stowage-heat stowage-tiles)
endif()
