# The hip module, on the simulated driver and, with the label gpu, on a real one.

if(NOT TARGET stowage-hip)
    foreach(name every-space-hip-sim hip-sim hip-real every-space-hip)
        stowage_skip_test(${name} "the hip module is not built")
    endforeach()
    return()
endif()

# The CUDA tests already run the shared code under sanitizers, so one ROCm version is enough there.
if(STOWAGE_SANITIZE)
    set(versions 7)
else()
    set(versions 5 6 7)
    stowage_test_spaces(every-space-hip-sim SPACES hip:1 hip-managed hip-pinned
        ENVIRONMENT "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stowage-sim-hip7>")
    stowage_test_spaces(every-space-hip SPACES hip? hip-managed? hip-pinned? LABELS gpu)
endif()

add_library(test-hip-objects OBJECT ${gpu_tests} runtime.c vendor.c)
target_include_directories(test-hip-objects PRIVATE . ../gpu ../sim)
target_compile_definitions(test-hip-objects PRIVATE
    NEWEST_RUNTIME_DIR="$<TARGET_FILE_DIR:stowage-sim-hip7>")
target_link_libraries(test-hip-objects PRIVATE stowage-test-support stowage-hip-headers)
foreach(rocm IN LISTS versions)
    stowage_add_check(hip${rocm}-sim SOURCES $<TARGET_OBJECTS:test-hip-objects>
        LIBRARIES stowage-sim-hip${rocm} LABELS asan)
endforeach()

if(STOWAGE_SANITIZE)
    return()
endif()
find_library(STOWAGE_HIP_LIBRARY amdhip64 HINTS "${STOWAGE_HIP_DIR}/../lib")
if(STOWAGE_HIP_LIBRARY)
    get_filename_component(directory "${STOWAGE_HIP_LIBRARY}" DIRECTORY)
    stowage_add_check(hip-real SOURCES real.c)
    target_compile_definitions(test-hip-real PRIVATE RUNTIME_DIR="${directory}")
else()
    stowage_skip_test(hip-real "there is no libamdhip64")
endif()
