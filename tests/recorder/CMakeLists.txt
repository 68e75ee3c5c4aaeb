if(NOT TARGET stowage-command)
    stowage_skip_test(longruns "needs the stowage command")
    return()
endif()

stowage_add_check(longruns.threads SOURCES threads.c LABELS threads)
target_compile_definitions(test-longruns.threads PRIVATE COMMAND="$<TARGET_FILE:stowage-command>")
add_dependencies(test-longruns.threads stowage-command)

if(NOT Python3_FOUND)
    stowage_skip_test(longruns "needs Python 3.10")
    return()
elseif(STOWAGE_SANITIZE)
    return()
endif()

foreach(name program families busy reachable)
    add_executable(longruns-${name} ${name}.c)
    target_compile_definitions(longruns-${name} PRIVATE _GNU_SOURCE)
    target_link_libraries(longruns-${name} PRIVATE stowage::stowage Threads::Threads m)
endforeach()

include(Harness.cmake)
stowage_add_harness_test(longruns.dump test_dump.py)
stowage_add_harness_test(longruns.busy test_busy.py STOW_TEST_PROGRAM=$<TARGET_FILE:longruns-busy>)
stowage_add_harness_test(longruns.limits test_limits.py)
stowage_add_harness_test(longruns.recorder test_recorder.py)
if(TARGET stowage::all)
    add_executable(longruns-reachable-all reachable.c)
    target_link_libraries(longruns-reachable-all PRIVATE stowage::all)
    set(program_all STOW_TEST_PROGRAM_ALL=$<TARGET_FILE:longruns-reachable-all>)
endif()
stowage_add_harness_test(longruns.exit-report test_exit_report.py
    STOW_TEST_PROGRAM=$<TARGET_FILE:longruns-reachable> ${program_all})
add_test(NAME longruns.growth COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/growth.py"
    $<TARGET_FILE:longruns-families> $<TARGET_FILE:stowage-command>)
add_test(NAME longruns.timed COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/timed.py"
    $<TARGET_FILE:stowage-command>)

find_program(STOWAGE_TEST_MPIEXEC NAMES mpiexec.openmpi orterun mpiexec)
pkg_check_modules(STOWAGE_TEST_OMPI QUIET IMPORTED_TARGET ompi-c)
if(STOWAGE_TEST_MPIEXEC AND STOWAGE_TEST_OMPI_FOUND)
    add_executable(longruns-job job.c)
    target_link_libraries(longruns-job PRIVATE stowage::stowage PkgConfig::STOWAGE_TEST_OMPI)
    stowage_add_harness_test(longruns.mpi test_mpi.py
        STOW_TEST_MPIEXEC=${STOWAGE_TEST_MPIEXEC} STOW_TEST_JOB=$<TARGET_FILE:longruns-job>)
else()
    stowage_skip_test(longruns.mpi "needs Open MPI")
endif()
