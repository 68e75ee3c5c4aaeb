option(STOWAGE_GDB "Install the gdb commands, and keep the debug information that they need" ON)
if(NOT STOWAGE_GDB)
    stowage_summary(gdb "not built: STOWAGE_GDB is off")
    return()
endif()

# The script needs debug information in every build type. -g does not change the generated code.
target_compile_options(stowage PRIVATE -g)

# The script's path is $<TARGET_PROPERTY:stowage::gdb,INTERFACE_SOURCES>.
add_library(stowage-gdb INTERFACE)
target_sources(stowage-gdb INTERFACE
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/stowage-gdb.py>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_DATADIR}/stowage/stowage-gdb.py>")
stowage_install(stowage-gdb)
install(FILES stowage-gdb.py DESTINATION "${CMAKE_INSTALL_DATADIR}/stowage")
stowage_summary(gdb "built: a script")
