# Fails every allocation, mapping and space operation in turn. The programs are linked from the
# library's object files, with the calls between them redirected through inject.c.

add_library(test-inject OBJECT inject.c)
target_include_directories(test-inject
    PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_definitions(test-inject PUBLIC _GNU_SOURCE)
target_link_libraries(test-inject PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
foreach(name allocate_metadata grow_metadata copy_to_metadata_string allocate_metadata_pages
        allocate_typed_metadata free_metadata free_typed_metadata mmap munmap mremap mprotect)
    target_link_options(test-inject INTERFACE LINKER:--wrap=${name})
endforeach()

add_custom_command(OUTPUT exports.txt DEPENDS stowage
    COMMAND ${CMAKE_NM} -D --defined-only $<TARGET_FILE:stowage> > exports.txt)
add_executable(test-faults sweep.c calls.c full_space.c exports.txt
    $<TARGET_OBJECTS:stowage>)
target_compile_definitions(test-faults PRIVATE EXPORTS="${CMAKE_CURRENT_BINARY_DIR}/exports.txt")
add_executable(test-faults-life life.c $<TARGET_OBJECTS:stowage>)
target_link_libraries(test-faults PRIVATE test-inject)
target_link_libraries(test-faults-life PRIVATE test-inject)

add_test(NAME faults COMMAND test-faults)
add_test(NAME faults-debug COMMAND test-faults)
add_test(NAME faults-life COMMAND test-faults-life)
set_tests_properties(faults-debug PROPERTIES ENVIRONMENT "STOWAGE_DEBUG=on;STOWAGE_QUARANTINE=1MiB")

if(TARGET stowage-cuda)
    # Modules are loaded from the library's directory, which here is the program's.
    file(CREATE_LINK "${PROJECT_BINARY_DIR}/lib/stowage" "${CMAKE_CURRENT_BINARY_DIR}/stowage"
        SYMBOLIC)
    target_compile_definitions(test-faults PRIVATE SIMULATED_GPU="cuda:0")
    add_dependencies(test-faults stowage-sim-cuda)
    set_property(TEST faults faults-debug APPEND PROPERTY
        ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stowage-sim-cuda>")
endif()
