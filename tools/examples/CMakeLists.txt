include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")

set(solver heat/main.c heat/solver.c heat/kernels.c)

# Sites in reports then read "heat/solver.c:50", wherever the source is.
add_compile_options("-fmacro-prefix-map=${CMAKE_CURRENT_SOURCE_DIR}/=")

if(STOWAGE_OMP_FOUND)
    stowage_add_offload_executable(stowage-heat
        SOURCES ${solver} heat/kernels_omp.c DEFINITIONS HEAT_OMP)
else()
    add_executable(stowage-heat ${solver})
endif()
target_link_libraries(stowage-heat PRIVATE stowage::stowage m)
stowage_warnings(stowage-heat)
stowage_install(stowage-heat)

# For `stowage run`, which reads source locations from debug information.
add_executable(stowage-swarm swarm/swarm.c)
target_compile_options(stowage-swarm PRIVATE -g -O1 "-fdebug-prefix-map=${CMAKE_CURRENT_SOURCE_DIR}/swarm/=")
stowage_warnings(stowage-swarm)

add_executable(stowage-tiles tiles/main.c)
target_link_libraries(stowage-tiles PRIVATE stowage::stowage)
stowage_warnings(stowage-tiles)
set_target_properties(stowage-swarm stowage-tiles PROPERTIES RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>")
if(STOWAGE_OMP_FOUND)
    target_compile_definitions(stowage-tiles PRIVATE TILES_OMP)
    stowage_use_offload(stowage-tiles)
endif()

if(STOWAGE_NVCC_FOUND)
    stowage_add_cuda_source(stowage-heat heat/kernels_cuda.cu)
    target_compile_definitions(stowage-heat PRIVATE HEAT_CUDA)
    stowage_add_cuda_source(stowage-tiles tiles/launch_cuda.cu)
    target_compile_definitions(stowage-tiles PRIVATE TILES_CUDA)
    stowage_summary(kernels "the examples' CUDA kernels are built with ${STOWAGE_NVCC}")
else()
    stowage_summary(kernels "the examples' CUDA kernels are not built: ${STOWAGE_NVCC_REASON}")
endif()

# Baselines, built by the same compiler: one with malloc and raw indexing, and one without bounds checks.
add_executable(stowage-heat-malloc ${solver})
target_compile_definitions(stowage-heat-malloc PRIVATE HEAT_PLAIN_MALLOC)
add_executable(stowage-heat-unchecked ${solver})
target_compile_definitions(stowage-heat-unchecked PRIVATE STOW_NO_BOUNDS_CHECK)
target_link_libraries(stowage-heat-unchecked PRIVATE stowage::stowage)
foreach(target stowage-heat-malloc stowage-heat-unchecked)
    target_link_libraries(${target} PRIVATE m)
    stowage_warnings(${target})
    if(STOWAGE_OMP_FOUND)
        stowage_use_offload(${target})
    endif()
endforeach()
