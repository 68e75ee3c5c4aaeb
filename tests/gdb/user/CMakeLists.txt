cmake_minimum_required(VERSION 4.4)
project(user LANGUAGES C)
find_package(stowage 0.1 REQUIRED)
include(../../whole/package/Support.cmake)

add_executable(subject subject.c)
target_compile_options(subject PRIVATE -g)
# Some tests replace the library through LD_LIBRARY_PATH, which overrides DT_RUNPATH but not DT_RPATH.
target_link_options(subject PRIVATE LINKER:--enable-new-dtags)
target_link_libraries(subject PRIVATE stowage::stowage support)
add_test(NAME commands COMMAND "${PYTHON}" -B "${PROJECT_SOURCE_DIR}/test_commands.py" "${GDB}"
    $<TARGET_PROPERTY:stowage::gdb,INTERFACE_SOURCES> $<TARGET_FILE:subject>
    $<TARGET_FILE:stowage::stowage>)
