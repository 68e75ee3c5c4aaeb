# CUDA kernels, for examples and tests. nvcc is called directly, since CMake's own CUDA language
# stops the build when the toolkit does not support the host compiler, and cannot share a program with
# the offloading clang. Sets:
#
#   STOWAGE_NVCC_FOUND    whether a working nvcc was found
#   STOWAGE_NVCC_REASON   the reason if not

set(STOWAGE_NVCC_FLAGS "" CACHE STRING "Flags for nvcc; empty for sm_75 and every later GPU")
find_program(STOWAGE_NVCC nvcc
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH ENV CUDA_HOME
    PATHS /usr/local/cuda PATH_SUFFIXES bin DOC "nvcc, for the examples and tests with kernels")

function(stowage_probe_nvcc)
    separate_arguments(flags UNIX_COMMAND "${STOWAGE_NVCC_FLAGS}")
    if(NOT flags)
        set(flags "-gencode=arch=compute_75,code=[compute_75,sm_75,sm_80,sm_90]")
    endif()
    # Without exceptions and thread-safe statics, the objects need no C++ library.
    list(APPEND flags -std=c++17 -O2 -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics)
    set_property(GLOBAL PROPERTY STOWAGE_NVCC_COMMAND "${STOWAGE_NVCC}" ${flags})

    # The static runtime loads the driver on first use, so a program starts on any node.
    file(REAL_PATH "${STOWAGE_NVCC}" nvcc)
    get_filename_component(bin "${nvcc}" DIRECTORY)
    find_library(STOWAGE_CUDART_STATIC cudart_static HINTS "${bin}/../lib64" "${bin}/../lib")
    set(libraries "${STOWAGE_CUDART_STATIC}" -ldl -lrt -lpthread)
    set_property(GLOBAL PROPERTY STOWAGE_NVCC_LIBRARIES ${libraries})

    set(probe_directory "${PROJECT_BINARY_DIR}/CMakeFiles/nvcc")
    if(STOWAGE_NVCC_VERIFIED STREQUAL "${STOWAGE_NVCC};${flags}")
        return()
    endif()
    file(WRITE "${probe_directory}/probe.cu" "__global__ void k() {}\nint main() { k<<<1, 1>>>(); }\n")
    execute_process(COMMAND "${STOWAGE_NVCC}" ${flags} -c probe.cu
        WORKING_DIRECTORY "${probe_directory}" RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
    if(NOT status)
        execute_process(COMMAND "${CMAKE_C_COMPILER}" probe.o ${libraries} -o probe
            WORKING_DIRECTORY "${probe_directory}" RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
    endif()
    if(status)
        string(REGEX MATCH "[^\n]+" cause "${errors}\n${status}")
        set_property(GLOBAL PROPERTY STOWAGE_NVCC_REASON
            "${STOWAGE_NVCC} cannot build a kernel (${cause})")
    else()
        set(STOWAGE_NVCC_VERIFIED "${STOWAGE_NVCC};${flags}" CACHE INTERNAL "")
    endif()
endfunction()

# Each directory that needs nvcc includes this file. Only the first inclusion runs the probe.
get_property(is_probed GLOBAL PROPERTY STOWAGE_NVCC_REASON SET)
if(NOT is_probed)
    set_property(GLOBAL PROPERTY STOWAGE_NVCC_REASON "")
    if(DEFINED STOWAGE_CUDA AND NOT STOWAGE_CUDA)
        set_property(GLOBAL PROPERTY STOWAGE_NVCC_REASON "STOWAGE_CUDA is off")
    elseif(NOT STOWAGE_NVCC)
        set_property(GLOBAL PROPERTY STOWAGE_NVCC_REASON "no nvcc found")
    else()
        stowage_probe_nvcc()
    endif()
endif()
get_property(STOWAGE_NVCC_REASON GLOBAL PROPERTY STOWAGE_NVCC_REASON)
string(COMPARE EQUAL "${STOWAGE_NVCC_REASON}" "" STOWAGE_NVCC_FOUND)

# stowage_add_cuda_source(TARGET SOURCE)
# Compiles the .cu file SOURCE into TARGET, and links the CUDA runtime. Requires STOWAGE_NVCC_FOUND.
function(stowage_add_cuda_source target source)
    get_property(command GLOBAL PROPERTY STOWAGE_NVCC_COMMAND)
    get_property(libraries GLOBAL PROPERTY STOWAGE_NVCC_LIBRARIES)
    get_filename_component(name "${source}" NAME)
    set(object "${CMAKE_CURRENT_BINARY_DIR}/${target}-${name}.o")
    if(STOWAGE_WERROR)
        list(APPEND command -Werror=all-warnings)
    endif()
    add_custom_command(OUTPUT "${object}"
        COMMAND ${command} "-I${stowage_SOURCE_DIR}/include" -MD -MF "${object}.d"
            "-Xcompiler=-fmacro-prefix-map=${CMAKE_CURRENT_SOURCE_DIR}/="
            -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
        DEPENDS "${source}" DEPFILE "${object}.d"
        COMMENT "Building CUDA object for ${source}" VERBATIM)
    target_sources(${target} PRIVATE "${object}")
    target_link_libraries(${target} PRIVATE ${libraries})
    set_target_properties(${target} PROPERTIES LINKER_LANGUAGE C)
endfunction()
