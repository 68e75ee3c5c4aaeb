# libFuzzer targets, under AddressSanitizer and UBSan. The suite makes short, seeded runs. For a longer one:
#
#     build-default/tests/whole/fuzz/test-fuzz-labels -max_total_time=200 -dict=tests/whole/fuzz/words.dict
#
# Give test-fuzz-recordings a corpus directory with copies of tests/command/fixtures/*.jsonl.

find_program(STOWAGE_FUZZ_COMPILER NAMES clang-22 clang)
if(STOWAGE_FUZZ_COMPILER)
    execute_process(COMMAND "${STOWAGE_FUZZ_COMPILER}" --print-resource-dir
        OUTPUT_VARIABLE resource_directory OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(GLOB fuzzer_runtime "${resource_directory}/lib/*/libclang_rt.fuzzer*")
    cmake_path(GET resource_directory FILENAME clang_version)
endif()
if(NOT fuzzer_runtime OR clang_version VERSION_LESS 22 OR NOT TARGET stowage-analysis)
    stowage_skip_test(fuzz "needs clang 22 with libFuzzer, and Jansson")
    return()
endif()

function(instrument_target target)
    set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${sanitizers} -O0 -g1)
    target_link_options(${target} PRIVATE ${sanitizers})
    stowage_use_clang(${target} "${STOWAGE_FUZZ_COMPILER}")
endfunction()

# add_instrumented_library(NAME ORIGINAL)
# Compiles the sources of the target ORIGINAL again, with instrumentation, as the static library NAME.
function(add_instrumented_library name original)
    get_target_property(source_directory ${original} SOURCE_DIR)
    get_target_property(sources ${original} SOURCES)
    list(TRANSFORM sources PREPEND "${source_directory}/" REGEX "^[^/$]")
    add_library(${name} STATIC ${sources})
    target_include_directories(${name} PUBLIC "$<TARGET_PROPERTY:${original},INCLUDE_DIRECTORIES>")
    target_compile_definitions(${name} PUBLIC "$<TARGET_PROPERTY:${original},COMPILE_DEFINITIONS>")
    target_link_libraries(${name} PUBLIC "$<TARGET_PROPERTY:${original},LINK_LIBRARIES>")
    # The linter must see each source only once.
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    instrument_target(${name})
endfunction()

add_instrumented_library(test-fuzz-library stowage)
add_instrumented_library(test-fuzz-analysis stowage-analysis)

add_library(test-fuzz-support STATIC properties.c ../faults/full_space.c)
target_include_directories(test-fuzz-support PUBLIC ../faults "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(test-fuzz-support PUBLIC _GNU_SOURCE)
target_link_libraries(test-fuzz-support PUBLIC PkgConfig::STOWAGE_JANSSON m)
instrument_target(test-fuzz-support)

# add_fuzzer(NAME RUN_COUNT MAX_INPUT_LENGTH LIBRARIES library... [SEEDS file...])
function(add_fuzzer name run_count max_input_length)
    cmake_parse_arguments(PARSE_ARGN arg "" "" "LIBRARIES;SEEDS")
    add_executable(test-fuzz-${name} ${name}.c)
    target_link_libraries(test-fuzz-${name} PRIVATE test-fuzz-support ${arg_LIBRARIES})
    instrument_target(test-fuzz-${name})
    if(arg_SEEDS)
        list(JOIN arg_SEEDS , seeds)
        set(seed_option "-seed_inputs=${seeds}")
    endif()
    add_test(NAME fuzz-${name} COMMAND test-fuzz-${name} -seed=1 -runs=${run_count} -max_len=${max_input_length}
        -len_control=0 -verbosity=0 -print_funcs=0 "-dict=${CMAKE_CURRENT_SOURCE_DIR}/words.dict" ${seed_option})
endfunction()

# Nothing refers to the library's constructor, so the linker would drop it.
set(whole_library "$<LINK_LIBRARY:WHOLE_ARCHIVE,test-fuzz-library>")
file(GLOB fixtures "${PROJECT_SOURCE_DIR}/tests/command/fixtures/*.jsonl")
add_fuzzer(settings 10000 300 LIBRARIES test-fuzz-library)
add_fuzzer(names 5000 100 LIBRARIES "${whole_library}")
add_fuzzer(labels 1500 1100 LIBRARIES "${whole_library}")
add_fuzzer(sites 5000 1200 LIBRARIES "${whole_library}")
add_fuzzer(recordings 1000 9000 LIBRARIES test-fuzz-analysis stowage::stowage SEEDS ${fixtures})
