stowage_add_check(view-loop SOURCES behaviour.c compare.c grid.c no_continue.c)

if(STOWAGE_SANITIZE)
    return()
endif()

if(TARGET stowage::cpp)
    enable_language(CXX)
    add_executable(test-view-loop-capture capture.cpp)
    target_link_libraries(test-view-loop-capture PRIVATE stowage::cpp)
    add_test(NAME view-loop-capture COMMAND test-view-loop-capture)
else()
    stowage_skip_test(view-loop-capture "needs the C++ interface")
endif()

if(STOWAGE_OMP_FOUND)
    stowage_add_offload_executable(test-view-loop-openmp SOURCES openmp.c)
    add_test(NAME view-loop-openmp COMMAND test-view-loop-openmp)
    add_test(NAME view-loop-openmp-debug COMMAND test-view-loop-openmp)
    set_tests_properties(view-loop-openmp-debug PROPERTIES ENVIRONMENT STOWAGE_DEBUG=1)
else()
    stowage_skip_test(view-loop-openmp "${STOWAGE_OMP_REASON}")
endif()

find_program(STOWAGE_VALGRIND valgrind)
add_custom_target(view-instruction-programs ALL)
foreach(build gcc-O2 gcc-O3 clang-O2 clang-O3)
    if(TARGET bench-views-${build} AND STOWAGE_VALGRIND AND Python3_FOUND
            AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
        add_dependencies(view-instruction-programs bench-views-${build})
        add_test(NAME view-instructions-${build} COMMAND Python3::Interpreter
            "${CMAKE_CURRENT_SOURCE_DIR}/instructions.py"
            "${stowage_BINARY_DIR}/bench/bench-views-${build}")
    else()
        stowage_skip_test(view-instructions-${build} "needs x86-64, Valgrind, Python and the benchmarks")
    endif()
endforeach()
