cmake_minimum_required(VERSION 4.4)
project(user LANGUAGES CXX)
find_package(stowage 0.1 REQUIRED)
include(../../whole/package/Support.cmake)

set(CMAKE_CXX_STANDARD 11) # Linking stowage::cpp must raise this to 17.
add_executable(user test.cpp)
target_compile_options(user PRIVATE -Wall -Wextra -Werror)
target_link_libraries(user PRIVATE stowage::cpp support)
add_test(NAME user COMMAND user)
