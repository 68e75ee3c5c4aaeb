find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
    pkg_check_modules(STOWAGE_TEST_CHECK QUIET IMPORTED_TARGET GLOBAL check)
endif()
if(NOT STOWAGE_TEST_CHECK_FOUND)
    stowage_summary(tests "not built: they need Check and pkg-config")
    return()
endif()

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)

# With Ninja, the target test_prep/NAME builds what the test NAME needs.
set(CMAKE_TEST_BUILD_DEPENDS ON)

foreach(directory support core/block core/debug core/transfer recorder spaces view whole/stress)
    add_subdirectory(${directory})
endforeach()

# These tests measure memory or instructions, replace malloc, or build other projects.
if(NOT STOWAGE_SANITIZE)
    foreach(directory bindings command compatibility core/orphan gdb run whole/abi whole/docs whole/examples
            whole/faults whole/footprint whole/fuzz whole/layers whole/package)
        add_subdirectory(${directory})
    endforeach()
endif()
stowage_summary(tests "built")
