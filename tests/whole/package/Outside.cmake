# Tests that are separate CMake projects, built against a relocated install.
include_guard(GLOBAL)

add_test(NAME outside.install COMMAND sh -ec
    [[rm -rf "$2"; "$0" --install "$1" --prefix "$2/first"; mv "$2/first" "$2/moved prefix"]]
    "${CMAKE_COMMAND}" "${PROJECT_BINARY_DIR}" "${PROJECT_BINARY_DIR}/outside")
set_tests_properties(outside.install PROPERTIES FIXTURES_SETUP outside LABELS package)

# stowage_add_outside_test(NAME DIRECTORY [OPTIONS -D...] [COMMAND ...])
# Builds the project in DIRECTORY, then runs COMMAND, or by default the project's tests. The project receives
# SUPPORT_INCLUDE and SUPPORT_LIBRARY for its Check programs: see Support.cmake.
function(stowage_add_outside_test name directory)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "OPTIONS;COMMAND")
    if(NOT arg_COMMAND)
        set(arg_COMMAND "${CMAKE_CTEST_COMMAND}" --output-on-failure --no-tests=error)
    endif()
    foreach(language C CXX Fortran)
        if(CMAKE_${language}_COMPILER)
            list(APPEND arg_OPTIONS "-DCMAKE_${language}_COMPILER=${CMAKE_${language}_COMPILER}")
        endif()
    endforeach()
    get_filename_component(directory "${directory}" ABSOLUTE)
    set(outside "${PROJECT_BINARY_DIR}/outside")
    add_test(NAME ${name} COMMAND "${CMAKE_CTEST_COMMAND}"
        --build-and-test "${directory}" "${outside}/${name}" --build-generator "${CMAKE_GENERATOR}"
        --build-noclean --build-options -Wno-unused-cli ${arg_OPTIONS}
            "-Dstowage_DIR=${outside}/moved prefix/${CMAKE_INSTALL_LIBDIR}/cmake/stowage"
            "-DSUPPORT_INCLUDE=${PROJECT_SOURCE_DIR}/tests/support"
            "-DSUPPORT_LIBRARY=$<TARGET_FILE:stowage-test-support>"
        --test-command ${arg_COMMAND})
    set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED outside LABELS package TIMEOUT 300)
endfunction()

# stowage_show_to_linters(NAME SOURCES ... [LIBRARIES ...])
# Adds the sources of such a project to compile_commands.json, in a target that is not built by default.
function(stowage_show_to_linters name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
    add_library(lint-${name} OBJECT EXCLUDE_FROM_ALL ${arg_SOURCES})
    target_link_libraries(lint-${name} PRIVATE stowage-test-support ${arg_LIBRARIES})
    stowage_warnings(lint-${name})
endfunction()
