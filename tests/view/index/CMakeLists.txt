stowage_add_check(view SOURCES faults.c creation.c shapes.c unchecked.c)
stowage_add_check(view-threads SOURCES threads.c LABELS threads)

if(STOWAGE_SANITIZE)
    return()
endif()

if(STOWAGE_OMP_FOUND)
    stowage_add_offload_executable(test-view-target SOURCES target.c)
    add_test(NAME view-target COMMAND test-view-target)
else()
    stowage_skip_test(view-target "${STOWAGE_OMP_REASON}")
endif()

# Compile-only tests of the view headers. A test is skipped if its compiler is missing.
find_program(STOWAGE_VIEW_gcc gcc)
find_program(STOWAGE_VIEW_g++ g++)
set(STOWAGE_VIEW_clang "${STOWAGE_OMP_CLANG}")
find_program(STOWAGE_VIEW_nvcc nvcc PATHS /usr/local/cuda/bin)

# add_compile_test(NAME COMPILER SOURCE FLAGS ... [EXPECTED_OUTPUT regex])
function(add_compile_test name compiler source)
    cmake_parse_arguments(PARSE_ARGV 3 arg "" EXPECTED_OUTPUT FLAGS)
    if(NOT STOWAGE_VIEW_${compiler})
        stowage_skip_test(view-${name} "no ${compiler}")
        return()
    endif()
    add_test(NAME view-${name} COMMAND "${STOWAGE_VIEW_${compiler}}" ${arg_FLAGS}
        "-I${PROJECT_SOURCE_DIR}/include" -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o ${name}.o)
    if(arg_EXPECTED_OUTPUT)
        set_tests_properties(view-${name} PROPERTIES PASS_REGULAR_EXPRESSION "${arg_EXPECTED_OUTPUT}")
    endif()
endfunction()

set(strict -O2 -Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wshadow -Wcast-qual -Werror)
set(c -std=c11 ${strict})
set(cxx -x c++ -std=c++17 -Wold-style-cast ${strict})

add_compile_test(gcc-c11 gcc usage.c FLAGS ${c})
add_compile_test(gcc-c11-unchecked gcc usage.c FLAGS ${c} -DSTOW_NO_BOUNDS_CHECK)
add_compile_test(gcc-openmp gcc usage.c FLAGS ${c} -fopenmp)
add_compile_test(gcc-c++17 g++ usage.c FLAGS ${cxx})
add_compile_test(clang-c11 clang usage.c FLAGS ${c})
add_compile_test(clang-c++17 clang usage.c FLAGS ${cxx})
add_compile_test(nvcc nvcc usage.c FLAGS -x cu -std=c++17 -Werror all-warnings)

find_path(STOWAGE_VIEW_HIP_HEADERS hip/hip_runtime.h PATHS /opt/rocm/include)
if(STOWAGE_VIEW_HIP_HEADERS)
    set(STOWAGE_VIEW_hip "${STOWAGE_OMP_CLANG}")
endif()
# Compiling to assembly does not need the ROCm device library.
# Debian's HIP headers need __AMDGCN_WAVEFRONT_SIZE, which clang 22 does not predefine.
set(gpus gfx90a gfx1030 gfx1100)
set(wavefront_sizes 64 32 32)
foreach(gpu wavefront_size IN ZIP_LISTS gpus wavefront_sizes)
    add_compile_test(hip-${gpu} hip usage.c FLAGS -x hip -std=c++17 -O2 --offload-arch=${gpu}
        -D__AMDGCN_WAVEFRONT_SIZE=${wavefront_size}
        -nogpulib -nogpuinc --cuda-device-only -S -idirafter ${STOWAGE_VIEW_HIP_HEADERS}
        -D__HIP_PLATFORM_AMD__ -include __clang_hip_runtime_wrapper.h -include hip/hip_runtime.h)
endforeach()
if(STOWAGE_VIEW_hip)
    # The report timeout must not use RDNA 3's cycle counter, which wraps in a millisecond.
    set_tests_properties(view-hip-gfx1100 PROPERTIES FIXTURES_SETUP gfx1100)
    add_test(NAME view-hip-gfx1100-waits COMMAND "${CMAKE_COMMAND}" -E cat hip-gfx1100.o)
    set_tests_properties(view-hip-gfx1100-waits PROPERTIES FIXTURES_REQUIRED gfx1100
        PASS_REGULAR_EXPRESSION s_sleep FAIL_REGULAR_EXPRESSION SHADER_CYCLES)
endif()

foreach(gpu sm_80 gfx90a)
    add_compile_test(openmp-${gpu} clang usage.c FLAGS ${c} -fopenmp --offload-arch=${gpu}
        -nogpulib --offload-device-only -emit-llvm)
endforeach()

add_compile_test(rejects-float gcc usage.c FLAGS -DREJECTED_FLOAT EXPECTED_OUTPUT "error: invalid operands")
add_compile_test(rejects-pointer gcc usage.c FLAGS -DREJECTED_POINTER EXPECTED_OUTPUT "error: invalid operands")
add_compile_test(rejects-rank-9 gcc usage.c FLAGS -DREJECTED_RANK EXPECTED_OUTPUT "error: [^\n]*STOW_RANK_IS_AT_MOST_8")
add_compile_test(rejects-triangle gcc usage.c FLAGS -DREJECTED_TRIANGLE EXPECTED_OUTPUT "error: expected expression")
add_compile_test(rejects-variable-halo gcc usage.c FLAGS -DREJECTED_VARIABLE_HALO
    EXPECTED_OUTPUT "error: [^\n]*not constant")
add_compile_test(rejects-changed-index gcc usage.c FLAGS -DREJECTED_CHANGED_INDEX
    EXPECTED_OUTPUT "error: [^\n]*read-only")
# Simulates nvc++ by defining its macros, because CI does not have that compiler.
add_compile_test(rejects-nvhpc-cuda gcc usage.c FLAGS -E -D__NVCOMPILER -D_NVHPC_CUDA
    EXPECTED_OUTPUT "error: [^\n]*with nvcc")

set(vectorized_pattern "vectorization.c:[^\n]*(loop vectorized|vectorized loop)")
foreach(loop LOCAL_VIEWS PARAMETER_VIEWS)
    add_compile_test(gcc-vectorizes-${loop} gcc vectorization.c
        FLAGS -D${loop} -O3 -fopt-info-vec-optimized EXPECTED_OUTPUT "${vectorized_pattern}")
    add_compile_test(clang-vectorizes-${loop} clang vectorization.c
        FLAGS -D${loop} -O2 -Rpass=loop-vectorize EXPECTED_OUTPUT "${vectorized_pattern}")
endforeach()
