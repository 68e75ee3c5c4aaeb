cmake_minimum_required(VERSION 4.4)
project(user LANGUAGES C Fortran)
find_package(stowage 0.1 REQUIRED)
include(../../whole/package/Support.cmake)

add_executable(user test.f90 glue.c)
target_compile_options(user PRIVATE -g)
target_link_libraries(user PRIVATE stowage::fortran support)

add_executable(from-source "${SOURCE}" from_source.f90)
target_link_libraries(from-source PRIVATE stowage::stowage)
set_target_properties(from-source PROPERTIES Fortran_MODULE_DIRECTORY modules)
target_include_directories(from-source PRIVATE "${PROJECT_BINARY_DIR}/modules")
add_test(NAME module_compiles_from_installed_source COMMAND from-source)

file(STRINGS test.f90 cases REGEX "^ *case \\('")
list(TRANSFORM cases REPLACE ".*'(.*)'.*" "\\1")
foreach(case IN LISTS cases)
    add_test(NAME ${case} COMMAND user ${case})
    set_tests_properties(${case} PROPERTIES ENVIRONMENT STOWAGE_LEAK_EXIT_CODE=9)
endforeach()

add_test(NAME failure_without_stat_stops_program COMMAND sh -c [[! "$0" stop 2>err && grep 'stowage: .*"vast"' err]]
    $<TARGET_FILE:user>)
if(CMAKE_Fortran_COMPILER_ID STREQUAL "GNU")
    target_compile_options(from-source PRIVATE -fdefault-integer-8 -fcheck=bounds,pointer)
    add_test(NAME allocate_records_caller_site COMMAND sh -ec [[
        line=$(grep -n "'leaked'" "$1" | cut -d: -f1)
        report=$("$0" leak 2>&1 || true)
        offset=$(echo "$report" | grep -o 'user+0x[0-9a-f]*' | cut -d+ -f2)
        # Without the symbolizer module the report has only the offset.
        { echo "$report"; addr2line -e "$0" ${offset:-0}; } | grep -w "test.f90:$line"]]
        $<TARGET_FILE:user> "${PROJECT_SOURCE_DIR}/test.f90")
endif()
