# A separate project, built against an installed Stowage:
#
#     cmake -S . -B build -DCMAKE_PREFIX_PATH=$HOME/stowage && cmake --build build && build/wave
cmake_minimum_required(VERSION 4.4)
project(wave LANGUAGES C Fortran)
find_package(stowage 0.1 REQUIRED)

add_executable(wave wave.f90)
target_compile_options(wave PRIVATE -g)
target_link_libraries(wave PRIVATE stowage::all stowage::fortran)
