# The omp space on the simulated driver: through LLVM's CUDA plugin, and where it must warn of memory on the CPU.

function(add_openmp_test case target)
    add_test(NAME omp-cuda-${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/openmp.sh" ${case}
        "$<TARGET_FILE_DIR:stowage-sim-cuda>" "$<TARGET_FILE:${target}>" ${ARGN})
    add_dependencies(${target} stowage-sim-cuda stowage-omp stowage-cuda)
endfunction()

# The program has a device image for `architecture` but no target region, so it needs no device runtime library.
function(add_gpu_openmp_test case architecture source)
    set(STOWAGE_OMP_FLAGS -fopenmp --offload-arch=${architecture} -nogpuinc -nogpulib -Wno-unknown-cuda-version
        "--cuda-path=${CUDAToolkit_BIN_DIR}/..")
    stowage_add_offload_executable(test-omp-cuda-${case} SOURCES ${source})
    add_openmp_test(${case} test-omp-cuda-${case} ${ARGN})
endfunction()

if(NOT TARGET stowage-omp)
    foreach(case host gcc plugin rejected run)
        stowage_skip_test(omp-cuda-${case} "the omp module is not built")
    endforeach()
    return()
endif()

add_executable(test-omp-cuda-host openmp.c)
target_link_libraries(test-omp-cuda-host PRIVATE stowage::stowage)
add_openmp_test(host test-omp-cuda-host)

# Defining the symbol with which GCC registers GPU code avoids the need for GCC's offload compiler.
add_executable(test-omp-cuda-gcc openmp.c)
target_link_libraries(test-omp-cuda-gcc PRIVATE stowage::stowage)
target_link_options(test-omp-cuda-gcc PRIVATE -rdynamic LINKER:--defsym=GOMP_offload_register_ver=main)
add_openmp_test(gcc test-omp-cuda-gcc)

# The simulated GPU is an sm_80.
if(EXISTS "${CUDAToolkit_BIN_DIR}/ptxas")
    add_gpu_openmp_test(plugin sm_80 openmp.c)
    add_gpu_openmp_test(rejected sm_90 openmp.c)
    add_gpu_openmp_test(run sm_80 ../cases/openmp_leak.c "${PROJECT_BINARY_DIR}/bin/stowage")
else()
    foreach(case plugin rejected run)
        stowage_skip_test(omp-cuda-${case} "the toolkit has no ptxas")
    endforeach()
endif()
