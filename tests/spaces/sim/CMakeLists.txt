# Simulated GPU drivers, for other directories' tests: see sim.h.


# stowage_add_sim(VENDOR LIBRARY SOVERSION SOURCES...)
# Builds a front end and the engine as the target stowage-sim-VENDOR, which is libLIBRARY.so.SOVERSION in
# a directory of its own. A program that links it is run on it; so is one with that directory in
# LD_LIBRARY_PATH.
function(stowage_add_sim vendor library soversion)
    set(target stowage-sim-${vendor})
    set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
    add_library(${target} SHARED ${ARGN}
        "${here}/capture.c" "${here}/engine.c" "${here}/memory.c" "${here}/objects.c" "${here}/stream.c")
    target_include_directories(${target} PUBLIC "${here}")
    target_include_directories(${target} SYSTEM PRIVATE "${STOWAGE_UTHASH_DIR}")
    target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
    target_link_libraries(${target} PRIVATE Threads::Threads)
    # DT_RPATH prevents LD_LIBRARY_PATH from substituting a real driver.
    target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions
        INTERFACE LINKER:--disable-new-dtags)
    set_target_properties(${target} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${soversion}
        LIBRARY_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/tests/spaces/sim/${vendor}>")
    stowage_warnings(${target})
endfunction()

if(TARGET stowage-cuda)
    find_package(CUDAToolkit REQUIRED QUIET)
    stowage_add_sim(cuda cuda 1 cuda.c cuda_plugin.c)
    target_include_directories(stowage-sim-cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
endif()

if(TARGET stowage-cuda AND EXISTS "${STOWAGE_NVTX_DIR}/nvtx3/nvToolsExtMem.h")
    add_library(stowage-sim-nvtx SHARED nvtx.c)
    target_include_directories(stowage-sim-nvtx SYSTEM PRIVATE
        "${STOWAGE_NVTX_DIR}" "${STOWAGE_UTHASH_DIR}")
    stowage_warnings(stowage-sim-nvtx)
endif()

if(TARGET stowage-hip)
    foreach(rocm 5 6 7)
        stowage_add_sim(hip${rocm} amdhip64 ${rocm} hip.c)
        set_target_properties(stowage-sim-hip${rocm} PROPERTIES EXCLUDE_FROM_ALL TRUE)
        target_compile_definitions(stowage-sim-hip${rocm} PRIVATE ROCM=${rocm})
        target_link_libraries(stowage-sim-hip${rocm} PUBLIC stowage-hip-headers)
    endforeach()
endif()
