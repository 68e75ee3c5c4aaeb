cmake_minimum_required(VERSION 4.4)

file(STRINGS include/stowage/base.h version REGEX "^#define STOW_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(stowage VERSION ${version} LANGUAGES C
    DESCRIPTION "Labelled, counted allocations on the host and on accelerators")

if((CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_VERSION VERSION_LESS 16)
        OR (CMAKE_C_COMPILER_ID STREQUAL "Clang" AND CMAKE_C_COMPILER_VERSION VERSION_LESS 22))
    message(FATAL_ERROR "Stowage needs GCC 16 or clang 22, but ${CMAKE_C_COMPILER} is version "
        "${CMAKE_C_COMPILER_VERSION}. Set CC and CXX, and configure again with --fresh.")
endif()

# Increment this when a public struct's layout changes, so that old binaries fail to load.
set(STOWAGE_SOVERSION 1)

option(STOWAGE_OMP "Build the omp space when a clang that supports OpenMP offload is found" ON)
option(STOWAGE_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(STOWAGE_WERROR "Treat warnings as errors" OFF)
option(STOWAGE_ASSERTS "Check the library's internal invariants at run time, which is slower" OFF)
set(STOWAGE_SANITIZE "" CACHE STRING "Sanitizers, such as thread or address,undefined")
if(PROJECT_IS_TOP_LEVEL)
    option(BUILD_TESTING "Build the tests" ON)
else()
    set(BUILD_TESTING OFF) # Directory scope only: the parent project keeps its value.
endif()

find_package(Threads REQUIRED)
include(GNUInstallDirs)
include(tools/build/Targets.cmake)
include(tools/build/Offload.cmake)

add_subdirectory(src)
add_subdirectory(spaces)
if(NOT STOWAGE_SANITIZE)
    add_subdirectory(tools/bindings)
    add_subdirectory(tools/gdb)
    add_subdirectory(tools/symbolizer)
    add_subdirectory(tools/preload)
    if(STOWAGE_EXAMPLES)
        add_subdirectory(tools/benchmarks)
        add_subdirectory(tools/examples)
    endif()
endif()
add_subdirectory(tools/stowage)
if(BUILD_TESTING)
    enable_testing()
    add_subdirectory(tests)
endif()

include(tools/build/Package.cmake)
stowage_print_summary()
