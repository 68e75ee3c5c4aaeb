# Third-party libraries that make all their allocations through Stowage.

find_path(STOWAGE_CHOLMOD_INCLUDE_DIR cholmod.h PATH_SUFFIXES suitesparse)
find_library(STOWAGE_CHOLMOD_LIBRARY cholmod)
find_library(STOWAGE_SUITESPARSE_CONFIG_LIBRARY suitesparseconfig)
if(NOT STOWAGE_CHOLMOD_INCLUDE_DIR OR NOT STOWAGE_CHOLMOD_LIBRARY
        OR NOT STOWAGE_SUITESPARSE_CONFIG_LIBRARY OR NOT TARGET stowage::suitesparse)
    stowage_skip_test(cholmod "needs CHOLMOD and stowage::suitesparse")
    return()
endif()

stowage_add_check(cholmod SOURCES cholmod.c
    LIBRARIES stowage::suitesparse
        ${STOWAGE_CHOLMOD_LIBRARY} ${STOWAGE_SUITESPARSE_CONFIG_LIBRARY} m)
target_include_directories(test-cholmod SYSTEM PRIVATE ${STOWAGE_CHOLMOD_INCLUDE_DIR})
