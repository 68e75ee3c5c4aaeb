# The programs and the test of test_gpu_calls.py, which run on the simulated drivers.

if(TARGET stowage-cuda)
    target_sources(run-driver PRIVATE ../spaces/sim/objects.c)
    stowage_run_program(cuda-calls SOURCES gpu_calls.c OPTIONS -O0 LINK stowage-sim-cuda)
    stowage_run_program(nvidia-ml TYPE SHARED SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/../spaces/sim/nvml.c
        LINK stowage-sim-cuda)
    set_target_properties(run-nvidia-ml PROPERTIES SOVERSION 1
        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/nvml")
endif()
if(TARGET stowage-cuda AND CMAKE_CXX_COMPILER)
    stowage_run_program(cufft TYPE SHARED SOURCES gpu_libraries.cpp OPTIONS -DLIBRARY LINK stowage-sim-cuda)
    stowage_run_program(gomp.mock TYPE SHARED SOURCES gpu_libraries.cpp OPTIONS -DLIBRARY -DOPENACC
        LINK stowage-sim-cuda)
    stowage_run_program(library-calls SOURCES gpu_libraries.cpp OPTIONS -O0
        LINK run-cufft run-gomp.mock stowage-sim-cuda)
endif()
if(TARGET stowage-hip)
    stowage_run_program(hip-calls SOURCES gpu_calls.c OPTIONS -O0 -DHIP LINK stowage-sim-hip7)
    stowage_run_program(hip6-calls SOURCES gpu_calls.c OPTIONS -O0 -DHIP LINK stowage-sim-hip6)
endif()

add_test(NAME run.gpu_calls COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/test_gpu_calls.py" -v)
set_tests_properties(run.gpu_calls PROPERTIES LABELS run SKIP_RETURN_CODE 77
    ENVIRONMENT "STOW_TEST_BUILD=${PROJECT_BINARY_DIR}")
