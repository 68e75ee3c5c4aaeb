# The shim that `stowage run` loads into a program, and that a program may link as stowage::all.

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    stowage_summary(all "not built: it needs x86-64")
    return()
endif()

add_library(stowage-preload MODULE shim.c sanitizer.c)
target_include_directories(stowage-preload PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_compile_definitions(stowage-preload PRIVATE _GNU_SOURCE)
target_link_libraries(stowage-preload PRIVATE stowage::stowage ${CMAKE_DL_LIBS})
# dlsym(RTLD_NEXT) must see a return address in the shim.
target_compile_options(stowage-preload PRIVATE -fno-optimize-sibling-calls)
# Otherwise the compiler may replace a loop with a call to libc.
set_source_files_properties(sanitizer.c PROPERTIES COMPILE_OPTIONS "-ffreestanding;-fno-sanitize=all")
target_link_options(stowage-preload PRIVATE LINKER:-z,now LINKER:-z,nodelete LINKER:-soname,libstowage_all.so.1)
# Link-time optimisation does not see the symbols that assembly defines and references.
set_target_properties(stowage-preload PROPERTIES
    C_VISIBILITY_PRESET hidden INTERPROCEDURAL_OPTIMIZATION FALSE
    OUTPUT_NAME stowage_all SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/lib>")
stowage_relocatable(stowage-preload "$ORIGIN")
stowage_warnings(stowage-preload)
install(TARGETS stowage-preload LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")

# -lstowage_all resolves to a linker script that names two files, built from anchor.c and stub.c.
set(lib "${stowage_BINARY_DIR}/lib")

add_library(stowage-all-stub MODULE stub.c)
target_link_options(stowage-all-stub PRIVATE LINKER:-soname,libstowage_all.so.1)
set_target_properties(stowage-all-stub PROPERTIES LIBRARY_OUTPUT_DIRECTORY "$<1:${lib}/stowage>")

add_library(stowage-all-start OBJECT anchor.c)
target_compile_options(stowage-all-start PRIVATE -fno-lto -g0)
set_target_properties(stowage-all-start PROPERTIES
    POSITION_INDEPENDENT_CODE TRUE INTERPROCEDURAL_OPTIMIZATION FALSE)
add_custom_command(OUTPUT "${lib}/stowage/all-start.o"
    COMMAND "${CMAKE_COMMAND}" -E copy $<TARGET_OBJECTS:stowage-all-start> "${lib}/stowage/all-start.o"
    DEPENDS stowage-all-start $<TARGET_OBJECTS:stowage-all-start> stowage-all-stub VERBATIM)
add_custom_target(stowage-all-parts ALL DEPENDS "${lib}/stowage/all-start.o")
add_dependencies(stowage-all-parts stowage-preload)
stowage_warnings(stowage-all-stub)
stowage_warnings(stowage-all-start)
configure_file(script.ld "${lib}/libstowage_all.so" COPYONLY)

# Before binutils 2.35, the linker searches for a script's files only in the -L directories.
add_library(stowage-all INTERFACE)
add_library(stowage::all ALIAS stowage-all)
set_target_properties(stowage-all PROPERTIES EXPORT_NAME all)
target_link_directories(stowage-all INTERFACE
    "$<BUILD_INTERFACE:${lib}>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_LIBDIR}>")
# A link option precedes every library, whereas CMake would place a target's libraries after the user's own.
target_link_options(stowage-all INTERFACE $<HOST_LINK:-lstowage_all>)
target_link_libraries(stowage-all INTERFACE stowage::stowage)
add_dependencies(stowage-all stowage-all-parts)

configure_file(stowage-all.pc.in stowage-all.pc @ONLY)
install(TARGETS stowage-all EXPORT stowage)
install(TARGETS stowage-all-stub LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}/stowage")
install(FILES "${lib}/stowage/all-start.o" DESTINATION "${CMAKE_INSTALL_LIBDIR}/stowage")
install(FILES "${lib}/libstowage_all.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/stowage-all.pc"
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
stowage_summary(all "built")
