# A separate project, built against an installed Stowage:
#
#     cmake -S . -B build -DCMAKE_PREFIX_PATH=$HOME/stowage && cmake --build build && build/mixed
cmake_minimum_required(VERSION 4.4)
project(mixed LANGUAGES C CXX Fortran)
find_package(stowage 0.1 REQUIRED)

set(CMAKE_C_STANDARD 23)
add_executable(mixed main.c monitor.cpp smooth.f90)
target_compile_options(mixed PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
target_link_libraries(mixed PRIVATE stowage::stowage stowage::cpp stowage::fortran)
