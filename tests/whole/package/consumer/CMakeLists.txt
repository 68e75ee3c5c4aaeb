# A user's project. It fetches Stowage from REPOSITORY if that is set, and otherwise finds it.
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES C)
include(CTest)

if(REPOSITORY)
    include(FetchContent)
    FetchContent_Declare(stowage GIT_REPOSITORY "${REPOSITORY}" GIT_TAG main)
    FetchContent_MakeAvailable(stowage)
else()
    find_package(stowage 0.1 REQUIRED)
endif()
if(NOT BUILD_TESTING OR CMAKE_BUILD_TYPE)
    message(FATAL_ERROR "Stowage changed this project's settings")
endif()

add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE stowage::stowage)

if(TARGET stowage::all)
    add_executable(plain EXCLUDE_FROM_ALL plain.c)
    target_compile_options(plain PRIVATE -g)
    # libc comes first, so its malloc would be used if stowage::all depended on the link order.
    target_link_libraries(plain PRIVATE -Wl,--as-needed c stowage::all)
endif()
