# The library that every Check program links: see support.h.

add_library(stowage-test-support STATIC
    blocks.c main.c mock.c process.c reports.c spaces.c team.c test.c)
target_include_directories(stowage-test-support PUBLIC .)
target_compile_definitions(stowage-test-support PUBLIC _GNU_SOURCE)
if(STOWAGE_SANITIZE)
    target_compile_definitions(stowage-test-support PUBLIC STOW_TEST_SANITIZED)
endif()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_sources(stowage-test-support PRIVATE stepping.c)
endif()
target_link_libraries(stowage-test-support
    PUBLIC stowage::stowage PkgConfig::STOWAGE_TEST_CHECK Threads::Threads)
stowage_warnings(stowage-test-support)

# stowage_add_check(NAME SOURCES ... [LIBRARIES ...] [LABELS ...])
# Builds the Check program test-NAME, and runs it as the test NAME.
function(stowage_add_check name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;LABELS")
    add_executable(test-${name} ${arg_SOURCES})
    target_link_libraries(test-${name} PRIVATE stowage-test-support ${arg_LIBRARIES})
    add_test(NAME ${name} COMMAND test-${name})
    set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77)
endfunction()

# stowage_test_spaces(NAME SPACES space... [ENVIRONMENT VARIABLE=value...] [LABELS ...])
# Runs the suite that every space must pass on these spaces, as the test NAME. See spaces.h.
function(stowage_test_spaces name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SPACES;ENVIRONMENT;LABELS")
    list(JOIN arg_SPACES "," spaces)
    list(APPEND arg_ENVIRONMENT "STOW_TEST_SPACES=${spaces}")
    add_test(NAME ${name} COMMAND test-every-space)
    set_tests_properties(${name} PROPERTIES
        ENVIRONMENT "${arg_ENVIRONMENT}" LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77)
endfunction()
