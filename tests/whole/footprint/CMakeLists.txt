# Checks the measurements in docs/performance.md that are counts, not times.

stowage_add_check(footprint SOURCES device.c host.c spread.c waits.c)

# Each entry is a benchmark program, its workload, and the maximum allowed result.
set(entries
    "stowage overhead 104" "patterns overhead-from-1k 20" "patterns distinct-labels 16"
    "patterns messages 64" "patterns short-threads 32" "patterns phases 2"
    "patterns arrays-reallocated 1.5" "patterns arrays-replaced 1.5" "patterns many-blocks 16"
    "habits idle-threads 140" "habits untouched 26" "habits sparse-peak 26"
    "habits survivors-peak 245" "habits holes-mappings 5000")
foreach(entry IN LISTS entries)
    separate_arguments(entry)
    list(POP_FRONT entry program workload limit)
    if(TARGET bench-${program})
        add_test(NAME footprint-${workload} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-limit.sh" ${limit}
            $<TARGET_FILE:bench-${program}> ${workload})
    else()
        stowage_skip_test(footprint-${workload} "STOWAGE_EXAMPLES is off")
    endif()
endforeach()

find_program(STOWAGE_VALGRIND valgrind)
foreach(entry "stowage pair" "features pair-in-library" "features label-in-buffer")
    separate_arguments(entry)
    list(POP_FRONT entry program workload)
    if(TARGET bench-${program} AND STOWAGE_VALGRIND AND NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
        add_test(NAME instructions-${workload} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-limit.sh" 320
            "${CMAKE_CURRENT_SOURCE_DIR}/count-instructions.sh" $<TARGET_FILE:bench-${program}> ${workload})
    else()
        stowage_skip_test(instructions-${workload} "needs Valgrind, and optimised benchmarks")
    endif()
endforeach()
