# The programs that tools/bench runs. Those marked OPTIONAL are built only by the target `benchmarks`.

add_custom_target(benchmarks)
set(output_directory "${stowage_BINARY_DIR}/bench")

add_library(bench-main OBJECT main.c)
target_compile_definitions(bench-main PUBLIC _GNU_SOURCE)
target_link_libraries(bench-main PUBLIC Threads::Threads)
stowage_warnings(bench-main)

add_library(bench-with-stowage INTERFACE)
target_compile_definitions(bench-with-stowage INTERFACE WITH_STOWAGE)
target_link_libraries(bench-with-stowage INTERFACE stowage::stowage)

add_library(bench-library SHARED library.c)
target_link_libraries(bench-library PRIVATE bench-with-stowage)
stowage_warnings(bench-library)

# add_benchmark(NAME SOURCES ... [DEFINITIONS ...] [INCLUDES ...] [LIBRARIES ...] [OPTIONAL])
# Adds the program bench/bench-NAME.
function(add_benchmark name)
    cmake_parse_arguments(PARSE_ARGN arg OPTIONAL "" "SOURCES;DEFINITIONS;INCLUDES;LIBRARIES")
    add_executable(bench-${name} ${arg_SOURCES})
    target_compile_definitions(bench-${name} PRIVATE ${arg_DEFINITIONS})
    target_include_directories(bench-${name} SYSTEM PRIVATE ${arg_INCLUDES})
    target_link_libraries(bench-${name} PRIVATE bench-main ${arg_LIBRARIES})
    set_target_properties(bench-${name} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "$<1:${output_directory}>" EXCLUDE_FROM_ALL ${arg_OPTIONAL})
    stowage_warnings(bench-${name})
    add_dependencies(benchmarks bench-${name})
endfunction()

add_benchmark(stowage SOURCES compared.c LIBRARIES bench-with-stowage)
add_benchmark(patterns SOURCES patterns.c LIBRARIES bench-with-stowage)
add_benchmark(features SOURCES features.c LIBRARIES bench-with-stowage bench-library)
add_benchmark(habits SOURCES habits.c LIBRARIES bench-with-stowage)
add_benchmark(habits-glibc SOURCES habits.c)
add_benchmark(glibc OPTIONAL SOURCES compared.c)
add_benchmark(unconverted OPTIONAL SOURCES unconverted.c)
target_compile_options(bench-unconverted PRIVATE -g)

foreach(peer mimalloc talloc)
    string(TOUPPER ${peer} upper)
    find_library(STOWAGE_${upper}_LIBRARY ${peer})
    find_path(STOWAGE_${upper}_INCLUDE_DIR ${peer}.h)
    if(STOWAGE_${upper}_LIBRARY AND STOWAGE_${upper}_INCLUDE_DIR)
        add_benchmark(${peer} OPTIONAL SOURCES compared.c DEFINITIONS WITH_${upper}
            INCLUDES ${STOWAGE_${upper}_INCLUDE_DIR} LIBRARIES ${STOWAGE_${upper}_LIBRARY})
    endif()
endforeach()

find_library(STOWAGE_KOKKOS_LIBRARY NAMES trilinos_kokkoscore kokkoscore)
find_path(STOWAGE_KOKKOS_INCLUDE_DIR Kokkos_Core.hpp PATH_SUFFIXES trilinos)
include(CheckLanguage)
check_language(CXX)
if(STOWAGE_KOKKOS_LIBRARY AND STOWAGE_KOKKOS_INCLUDE_DIR AND CMAKE_CXX_COMPILER)
    enable_language(CXX)
    add_benchmark(kokkos OPTIONAL SOURCES compared.c kokkos.cpp DEFINITIONS WITH_KOKKOS
        INCLUDES ${STOWAGE_KOKKOS_INCLUDE_DIR} LIBRARIES ${STOWAGE_KOKKOS_LIBRARY})
endif()

if(STOWAGE_OMP_FOUND)
    add_benchmark(omp OPTIONAL SOURCES compared.c DEFINITIONS WITH_OMP)
    stowage_use_offload(bench-omp)
endif()

# add_script(NAME COMMAND)
# Writes the shell script bench/NAME. In COMMAND, $directory is the script's directory.
function(add_script name command)
    file(GENERATE OUTPUT "${output_directory}/${name}" CONTENT "#!/bin/sh\ndirectory=\${0%/*}\n${command}\n"
        FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE)
endfunction()

# bench/under-TOOL runs bench-unconverted under TOOL.
set(program [["$directory/bench-unconverted" "$@" >/dev/null]])
add_script(under-glibc "exec ${program}")
if(TARGET stowage-preload)
    set(stowage_run [[exec "$directory/../bin/stowage" run]])
    add_script(under-stowage "${stowage_run} --wrapper xmalloc -- ${program}")
    # `bench/tracked NAME WORKLOAD [COUNT]` prints the result of bench-NAME under `stowage run`.
    add_script(tracked "${stowage_run} --quiet -- \"$directory/bench-$1\" $2 $3")
endif()
find_program(STOWAGE_HEAPTRACK heaptrack)
# If its viewer is installed, heaptrack opens it and blocks.
if(STOWAGE_HEAPTRACK AND NOT EXISTS "${STOWAGE_HEAPTRACK}_gui")
    add_script(under-heaptrack "exec \"${STOWAGE_HEAPTRACK}\" ${program}")
endif()
find_program(STOWAGE_VALGRIND valgrind)
if(STOWAGE_VALGRIND)
    add_script(under-valgrind "exec \"${STOWAGE_VALGRIND}\" --leak-check=full --undef-value-errors=no ${program}")
endif()
execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=liblsan.so
    OUTPUT_VARIABLE lsan OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(IS_ABSOLUTE "${lsan}")
    add_script(under-lsan "LD_PRELOAD=\"${lsan}\" exec ${program}")
endif()

# bench/bench-views-COMPILER-LEVEL. The cost of a bounds check depends on the optimiser, so both GCC and clang build
# the view kernels, at -O2 and -O3.
add_library(bench-problems OBJECT views/problems.c)
target_link_libraries(bench-problems PRIVATE stowage::stowage)
stowage_warnings(bench-problems)
file(GLOB headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/stowage/*.h")

# add_view_benchmark(NAME COMPILER FLAG... [LINK option...])
function(add_view_benchmark name)
    cmake_parse_arguments(PARSE_ARGN arg "" "" LINK)
    # Without aligned loops, a loop's address changes its time by up to 20%.
    set(compile ${arg_UNPARSED_ARGUMENTS} -falign-loops=64 -fopenmp "-I${PROJECT_SOURCE_DIR}/include")
    set(source "${CMAKE_CURRENT_SOURCE_DIR}/views/kernels.c")
    set(objects $<TARGET_OBJECTS:bench-problems> $<TARGET_OBJECTS:bench-main>)
    add_custom_command(OUTPUT "${output_directory}/${name}"
        COMMAND ${compile} -DSTOW_NO_CONTINUE -c "${source}" -o ${name}-stopping.o
        COMMAND ${compile} -DSTOW_NO_BOUNDS_CHECK -c "${source}" -o ${name}-unchecked.o
        COMMAND ${compile} "${source}" ${name}-stopping.o ${name}-unchecked.o ${objects} $<TARGET_LINKER_FILE:stowage>
            "-Wl,-rpath,$<TARGET_FILE_DIR:stowage>" ${arg_LINK} -o "${output_directory}/${name}"
        DEPENDS "${source}" views/kernels.h ${headers} bench-problems bench-main ${objects} VERBATIM)
    add_custom_target(${name} DEPENDS "${output_directory}/${name}")
    add_dependencies(${name} stowage)
    add_dependencies(benchmarks ${name})
endfunction()

if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    set(STOWAGE_BENCH_GCC "${CMAKE_C_COMPILER}")
endif()
find_program(STOWAGE_BENCH_GCC gcc)
foreach(level O2 O3)
    if(STOWAGE_BENCH_GCC)
        add_view_benchmark(bench-views-gcc-${level} "${STOWAGE_BENCH_GCC}" -${level})
    endif()
    if(STOWAGE_OMP_FOUND)
        add_view_benchmark(bench-views-clang-${level} "${STOWAGE_OMP_CLANG}" -${level} -gdwarf-4
            LINK "-Wl,-rpath,${STOWAGE_OMP_LIBDIR}")
    endif()
endforeach()

add_subdirectory(cuda)
