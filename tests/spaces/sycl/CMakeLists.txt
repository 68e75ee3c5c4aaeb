# The sycl module, on the real runtime's default device.

if(NOT TARGET stowage-sycl)
    foreach(name every-space-sycl every-space-sycl-managed every-space-sycl-pinned sycl sycl-loading)
        stowage_skip_test(${name} "the sycl module is not built: see tools/test --sycl")
    endforeach()
    return()
endif()

enable_language(CXX)
# Separate tests run in parallel, which matters because each test case initializes the runtime.
foreach(space sycl sycl-managed sycl-pinned)
    stowage_test_spaces(every-space-${space} SPACES ${space})
endforeach()
stowage_add_check(sycl SOURCES queues.cpp LIBRARIES stowage-libsycl)
stowage_add_check(sycl-loading SOURCES loading.c)
if(TARGET stowage-command)
    target_compile_definitions(test-sycl-loading PRIVATE
        STOWAGE_COMMAND="$<TARGET_FILE:stowage-command>")
    add_dependencies(test-sycl-loading stowage-command)
endif()
add_executable(test-sycl-bare bare.c)
target_link_libraries(test-sycl-bare PRIVATE stowage::stowage)
target_compile_definitions(test-sycl-loading PRIVATE BARE_PROGRAM="$<TARGET_FILE:test-sycl-bare>")
add_dependencies(test-sycl-loading test-sycl-bare)
