cmake_minimum_required(VERSION 4.4)
project(user LANGUAGES C)
find_package(stowage 0.1 REQUIRED)
include(../../whole/package/Support.cmake)
pkg_check_modules(PETSC REQUIRED IMPORTED_TARGET petsc mpi)

add_executable(user test.c)
target_compile_options(user PRIVATE -Wall -Wextra -Werror)
target_link_libraries(user PRIVATE stowage::petsc PkgConfig::PETSC support)
add_test(NAME user COMMAND user)
# With Open MPI, run as a singleton without a daemon or network transport.
set_tests_properties(user PROPERTIES ENVIRONMENT
    "OMPI_MCA_ess_singleton_isolated=1;OMPI_MCA_pml=ob1;OMPI_MCA_btl=self;CK_DEFAULT_TIMEOUT=60")
