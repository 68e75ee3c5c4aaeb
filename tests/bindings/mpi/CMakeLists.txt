find_program(STOWAGE_TEST_MPIEXEC NAMES mpiexec.openmpi orterun mpiexec)
pkg_check_modules(STOWAGE_TEST_OMPI QUIET IMPORTED_TARGET ompi-c)
if(NOT TARGET stowage::mpi OR NOT STOWAGE_TEST_MPIEXEC OR NOT STOWAGE_TEST_OMPI_FOUND
        OR NOT Python3_FOUND)
    stowage_skip_test(mpi "needs stowage::mpi, Open MPI and Python")
    return()
endif()

add_executable(mpi-job job.c)
target_link_libraries(mpi-job PRIVATE stowage::mpi PkgConfig::STOWAGE_TEST_OMPI)
stowage_warnings(mpi-job)
add_test(NAME mpi COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/test_job.py"
    "${STOWAGE_TEST_MPIEXEC}" $<TARGET_FILE:mpi-job> $<TARGET_FILE_DIR:stowage>
    "${PROJECT_SOURCE_DIR}/tools/bindings/mpi/stowage_mpi.f90")
