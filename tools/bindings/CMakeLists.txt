# Bindings for other languages and libraries.

# Defines and installs the interface target stowage::NAME, and the option that disables it. If the directory NAME
# exists, it contains the target's headers under stowage/.
function(add_header_only_binding name summary)
    string(TOUPPER "STOWAGE_${name}" option)
    option(${option} "Provide the target stowage::${name}" ON)
    if(NOT ${option})
        stowage_summary(${name} "not built: ${option} is off")
        return()
    endif()

    add_library(stowage-${name} INTERFACE)
    target_link_libraries(stowage-${name} INTERFACE stowage::stowage)
    if(IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/${name}")
        target_include_directories(stowage-${name} INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${name}>")
        install(DIRECTORY ${name}/stowage TYPE INCLUDE)
    endif()
    stowage_install(stowage-${name})
    stowage_summary(${name} "built: ${summary}")
endfunction()

add_header_only_binding(cpp "a header, for C++17")
if(TARGET stowage-cpp)
    target_compile_features(stowage-cpp INTERFACE cxx_std_17)
endif()

add_subdirectory(fortran)

add_header_only_binding(mpi "a header and a Fortran source, for the program's own MPI")
if(TARGET stowage-mpi)
    install(FILES mpi/stowage_mpi.f90 DESTINATION "${CMAKE_INSTALL_DATADIR}/stowage")
endif()

add_header_only_binding(petsc "a header, for the program's own PETSc")
add_header_only_binding(suitesparse "a header, for the program's own SuiteSparse")
