# Tests of the language and library bindings. Most are separate CMake projects, built against a relocated install.

include(../whole/package/Outside.cmake)
include(CheckLanguage)
check_language(CXX)

add_subdirectory(clients)
add_subdirectory(mpi)

if(TARGET stowage::cpp AND CMAKE_CXX_COMPILER)
    enable_language(CXX)
    stowage_add_outside_test(cpp cpp)
    stowage_show_to_linters(cpp SOURCES cpp/test.cpp LIBRARIES stowage::cpp)
else()
    stowage_skip_test(cpp "needs stowage::cpp and a C++ compiler")
endif()

if(TARGET stowage::fortran)
    stowage_add_outside_test(fortran fortran OPTIONS
        "-DSOURCE=${PROJECT_BINARY_DIR}/outside/moved prefix/${CMAKE_INSTALL_DATADIR}/stowage/stowage.f90")
    stowage_show_to_linters(fortran SOURCES fortran/glue.c)
else()
    stowage_skip_test(fortran "the Fortran module was not built")
endif()

if(TARGET stowage::fortran AND TARGET stowage::cpp AND CMAKE_CXX_COMPILER)
    set(example "${PROJECT_SOURCE_DIR}/tools/examples/mixed")
    stowage_add_outside_test(mixed "${example}" COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check_mixed_example.sh")
    stowage_show_to_linters(mixed SOURCES "${example}/main.c" "${example}/monitor.cpp")
else()
    stowage_skip_test(mixed "needs stowage::fortran, stowage::cpp and a C++ compiler")
endif()

pkg_check_modules(STOWAGE_TEST_PETSC QUIET IMPORTED_TARGET petsc mpi)
if(TARGET stowage::petsc AND STOWAGE_TEST_PETSC_FOUND)
    stowage_add_outside_test(petsc petsc)
    stowage_show_to_linters(petsc SOURCES petsc/test.c LIBRARIES stowage::petsc PkgConfig::STOWAGE_TEST_PETSC)
else()
    stowage_skip_test(petsc "needs stowage::petsc, and petsc and mpi from pkg-config")
endif()

find_path(STOWAGE_SUITESPARSE_INCLUDE_DIR SuiteSparse_config.h PATH_SUFFIXES suitesparse)
find_library(STOWAGE_SUITESPARSE_CONFIG_LIBRARY suitesparseconfig)
if(TARGET stowage::suitesparse AND STOWAGE_SUITESPARSE_INCLUDE_DIR AND STOWAGE_SUITESPARSE_CONFIG_LIBRARY)
    stowage_add_outside_test(suitesparse suitesparse OPTIONS
        "-DCONFIG_INCLUDE=${STOWAGE_SUITESPARSE_INCLUDE_DIR}" "-DCONFIG_LIBRARY=${STOWAGE_SUITESPARSE_CONFIG_LIBRARY}")
    stowage_show_to_linters(suitesparse SOURCES suitesparse/test.c LIBRARIES stowage::suitesparse)
    target_include_directories(lint-suitesparse SYSTEM PRIVATE "${STOWAGE_SUITESPARSE_INCLUDE_DIR}")
else()
    stowage_skip_test(suitesparse "needs stowage::suitesparse and SuiteSparse")
endif()
