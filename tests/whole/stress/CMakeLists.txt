# Makes random calls from eight threads, and compares the results with a model.

add_executable(test-stress main.c model.c operations.c ../faults/full_space.c)
target_include_directories(test-stress PRIVATE ../faults)
target_compile_definitions(test-stress PRIVATE _GNU_SOURCE)
target_link_libraries(test-stress PRIVATE stowage::stowage Threads::Threads)

if(STOWAGE_SANITIZE)
    set(operations 40000)
else()
    set(operations 400000)
endif()
math(EXPR half "${operations} / 2")
add_test(NAME stress COMMAND test-stress ${operations} 1)
add_test(NAME stress-debug COMMAND test-stress ${half} 2)
set_tests_properties(stress stress-debug PROPERTIES LABELS "asan;threads" TIMEOUT 300)
set_tests_properties(stress-debug PROPERTIES
    ENVIRONMENT "STOWAGE_DEBUG=on;STOWAGE_QUARANTINE=4MiB;STOWAGE_RECORD=stress-recording.jsonl")
