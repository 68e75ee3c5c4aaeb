# OpenMP target code, which clang 22 with libomptarget compiles and links whichever compiler builds the rest. Sets:
#
#   STOWAGE_OMP_FOUND    whether such a clang was found
#   STOWAGE_OMP_REASON   the reason if not
#   STOWAGE_OMP_CLANG    the path of clang; set it in the cache to choose one
#   STOWAGE_OMP_FLAGS    the flags for compiling and linking target regions
#   STOWAGE_OMP_LIBDIR   the directory of libomptarget, which programs need as an rpath

set(STOWAGE_OMP_CLANG "" CACHE STRING "The clang for OpenMP offload; empty to search for one")
set(STOWAGE_OMP_FLAGS "" CACHE STRING "Flags for OpenMP offload; empty for devices on the CPU")
set(STOWAGE_OMP_FOUND FALSE)

function(stowage_find_offload)
    set(names "${STOWAGE_OMP_CLANG}")
    if(STOWAGE_OMP_CLANG STREQUAL "" AND CMAKE_C_COMPILER_ID STREQUAL "Clang")
        set(names "${CMAKE_C_COMPILER}")
    elseif(STOWAGE_OMP_CLANG STREQUAL "")
        set(names clang-22 clang)
    endif()
    find_program(stowage_clang NAMES ${names} NO_CACHE)
    if(NOT stowage_clang)
        string(STRIP "no clang found ${STOWAGE_OMP_CLANG}" STOWAGE_OMP_REASON)
        return(PROPAGATE STOWAGE_OMP_REASON)
    endif()

    separate_arguments(STOWAGE_OMP_FLAGS UNIX_COMMAND "${STOWAGE_OMP_FLAGS}")
    if(NOT STOWAGE_OMP_FLAGS)
        execute_process(COMMAND "${stowage_clang}" -dumpmachine
            OUTPUT_VARIABLE triple OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
        set(STOWAGE_OMP_FLAGS -fopenmp -fopenmp-targets=${triple})
    endif()

    set(probe_directory "${PROJECT_BINARY_DIR}/CMakeFiles/offload")
    file(WRITE "${probe_directory}/probe.c" [[
#if __clang_major__ < 22
#error clang 22 or later is required
#endif
#include <omp.h>
int main(void)
{
    int is_host = 1;
#pragma omp target map(from : is_host)
    is_host = omp_is_initial_device();
    return is_host;
}
]])
    execute_process(COMMAND "${stowage_clang}" ${STOWAGE_OMP_FLAGS} probe.c -o probe -Wl,--trace
        WORKING_DIRECTORY "${probe_directory}" RESULT_VARIABLE status OUTPUT_VARIABLE trace ERROR_VARIABLE errors)
    if(status OR NOT trace MATCHES "(/[^\n]*)/libomptarget\\.so")
        string(REGEX MATCH "[^\n]+" cause "${errors}\n${status}")
        set(STOWAGE_OMP_REASON "${stowage_clang} cannot link a target region (${cause})")
        return(PROPAGATE STOWAGE_OMP_REASON)
    endif()
    file(REAL_PATH "${CMAKE_MATCH_1}" STOWAGE_OMP_LIBDIR)
    set(STOWAGE_OMP_FOUND TRUE)
    set(STOWAGE_OMP_CLANG "${stowage_clang}")
    return(PROPAGATE STOWAGE_OMP_FOUND STOWAGE_OMP_CLANG STOWAGE_OMP_FLAGS STOWAGE_OMP_LIBDIR)
endfunction()

if(STOWAGE_OMP)
    stowage_find_offload()
else()
    set(STOWAGE_OMP_REASON "STOWAGE_OMP is off")
endif()

# stowage_use_clang(TARGET CLANG)
# Compiles and links TARGET with CLANG. CMake allows one compiler per language, so a launcher substitutes it.
function(stowage_use_clang target clang)
    foreach(language C CXX)
        set(user_flags "")
        if(NOT CMAKE_${language}_COMPILER_ID STREQUAL "Clang")
            string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
            string(JOIN " " user_flags ${CMAKE_${language}_FLAGS} ${CMAKE_${language}_FLAGS_${type}})
        endif()
        set(launcher sh "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/swap-compiler.sh"
            "${clang}" ${language} "drop: ${user_flags}")
        set_target_properties(${target} PROPERTIES
            ${language}_COMPILER_LAUNCHER "${launcher}" ${language}_LINKER_LAUNCHER "${launcher}")
    endforeach()
    set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION FALSE)
endfunction()

# stowage_use_offload(TARGET)
# Builds TARGET with STOWAGE_OMP_CLANG and STOWAGE_OMP_FLAGS. Requires STOWAGE_OMP_FOUND.
function(stowage_use_offload target)
    stowage_use_clang(${target} "${STOWAGE_OMP_CLANG}")
    set_target_properties(${target} PROPERTIES STOWAGE_OFFLOAD TRUE)
    set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH "${STOWAGE_OMP_LIBDIR}")
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${STOWAGE_OMP_LIBDIR}")
    # Valgrind 3.19 cannot read clang's DWARF 5.
    target_compile_options(${target} PRIVATE ${STOWAGE_OMP_FLAGS} -fdebug-default-version=4)
    target_link_options(${target} PRIVATE ${STOWAGE_OMP_FLAGS})
endfunction()

# stowage_add_offload_executable(NAME SOURCES ... [INCLUDES ...] [DEFINITIONS ...] [LIBRARIES ...])
# Adds the executable target NAME, which has target regions and links libstowage. Requires STOWAGE_OMP_FOUND.
function(stowage_add_offload_executable name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;INCLUDES;DEFINITIONS;LIBRARIES")
    add_executable(${name} ${arg_SOURCES})
    target_include_directories(${name} PRIVATE ${arg_INCLUDES})
    target_compile_definitions(${name} PRIVATE ${arg_DEFINITIONS})
    target_link_libraries(${name} PRIVATE stowage::stowage ${arg_LIBRARIES})
    stowage_use_offload(${name})
endfunction()
