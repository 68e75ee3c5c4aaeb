find_program(STOWAGE_GDB_PROGRAM gdb)
if(NOT TARGET stowage::gdb OR NOT STOWAGE_GDB_PROGRAM OR NOT Python3_FOUND)
    stowage_skip_test(gdb "needs stowage::gdb, gdb and Python 3.10")
    return()
endif()

include(../whole/package/Outside.cmake)
stowage_add_outside_test(gdb user
    OPTIONS "-DPYTHON=${Python3_EXECUTABLE}" "-DGDB=${STOWAGE_GDB_PROGRAM}")
stowage_show_to_linters(gdb SOURCES user/subject.c)
