if(NOT TARGET stowage-heat)
    stowage_skip_test(heat "STOWAGE_EXAMPLES is off")
    return()
endif()

set(heat "${PROJECT_SOURCE_DIR}/tools/examples/heat")

stowage_add_check(heat SOURCES heat.c ${heat}/solver.c ${heat}/kernels.c LIBRARIES m)
target_include_directories(test-heat PRIVATE ${heat})
target_compile_definitions(test-heat PRIVATE
    HEAT_PROGRAM="$<TARGET_FILE:stowage-heat>"
    HEAT_MALLOC_PROGRAM="$<TARGET_FILE:stowage-heat-malloc>")
add_dependencies(test-heat stowage-heat stowage-heat-malloc)
set_tests_properties(heat PROPERTIES ENVIRONMENT "STOW_TEST_SPACES=host,omp:1?")

if(TARGET stowage-cuda)
    stowage_add_check(heat-cuda-sim LIBRARIES m stowage-sim-cuda
        SOURCES streamed.c ${heat}/solver.c ${heat}/kernels.c)
    target_include_directories(test-heat-cuda-sim PRIVATE ${heat})
    target_compile_definitions(test-heat-cuda-sim PRIVATE HEAT_CUDA)
else()
    stowage_skip_test(heat-cuda-sim "the cuda module is not built")
endif()

if(STOWAGE_OMP_FOUND)
    stowage_add_check(tiles SOURCES tiles.c)
    target_compile_definitions(test-tiles PRIVATE TILES_PROGRAM="$<TARGET_FILE:stowage-tiles>")
    add_dependencies(test-tiles stowage-tiles)
else()
    stowage_skip_test(tiles "${STOWAGE_OMP_REASON}")
endif()

if(TARGET stowage::fortran AND TARGET stowage::all AND TARGET stowage-symbols)
    include(../package/Outside.cmake)
    stowage_add_outside_test(wave "${PROJECT_SOURCE_DIR}/tools/examples/wave" COMMAND
        "${CMAKE_CURRENT_SOURCE_DIR}/wave.sh" "$<TARGET_FILE:stowage-command>")
else()
    stowage_skip_test(wave "needs stowage::fortran, stowage::all and the naming module")
endif()
