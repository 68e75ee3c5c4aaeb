stowage_add_check(debug LABELS asan SOURCES
    fill.c history.c quarantine.c steps.c triggers.c)
stowage_add_check(debug-threads LABELS asan threads SOURCES threads.c)
stowage_test_spaces(every-space-debug SPACES host test-async-device test-pinned
    ENVIRONMENT STOWAGE_DEBUG=on STOWAGE_QUARANTINE=8MiB)

if(STOWAGE_SANITIZE)
    target_sources(test-debug PRIVATE unpoisoned.c)
    return()
endif()

stowage_add_check(protect SOURCES protect.c)
stowage_add_check(roots SOURCES roots.c)

if(TARGET stowage-omp)
    stowage_add_check(debug-omp SOURCES omp.c)
else()
    stowage_skip_test(debug-omp "${STOWAGE_OMP_REASON}")
endif()

# Runs one program, linked to the uninstrumented library, under each external tool.
add_executable(test-memory-errors programs/memory_errors.c)
target_link_libraries(test-memory-errors PRIVATE stowage::stowage)

function(stowage_add_tool_check tool path)
    stowage_add_check(${tool} SOURCES ${tool}.c)
    target_compile_definitions(test-${tool} PRIVATE
        TOOL="${path}" PROGRAM="$<TARGET_FILE:test-memory-errors>")
    add_dependencies(test-${tool} test-memory-errors ${ARGN})
endfunction()

include(CheckCSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -fsanitize=address)
set(CMAKE_REQUIRED_QUIET ON)
check_c_source_compiles("int main(void) { return 0; }" STOWAGE_HAVE_ASAN)
if(STOWAGE_HAVE_ASAN)
    add_executable(test-memory-errors-sanitized programs/memory_errors.c)
    target_compile_options(test-memory-errors-sanitized PRIVATE -fsanitize=address)
    target_link_options(test-memory-errors-sanitized PRIVATE -fsanitize=address)
    target_link_libraries(test-memory-errors-sanitized PRIVATE stowage::stowage)
    stowage_add_tool_check(sanitizer $<TARGET_FILE:test-memory-errors-sanitized> test-memory-errors-sanitized)
    target_compile_definitions(test-sanitizer PRIVATE $<$<TARGET_EXISTS:stowage-omp>:HAVE_OMP>)
else()
    stowage_skip_test(sanitizer "the compiler has no AddressSanitizer")
endif()

find_program(STOWAGE_VALGRIND valgrind)
if(STOWAGE_VALGRIND AND STOWAGE_VALGRIND_DIR)
    # Valgrind 3.19 cannot read the DWARF 5 that clang emits.
    target_compile_options(test-memory-errors PRIVATE -gdwarf-4)
    stowage_add_tool_check(valgrind "${STOWAGE_VALGRIND}")
else()
    stowage_skip_test(valgrind "it needs Valgrind and its headers")
endif()

find_program(STOWAGE_GDB_PROGRAM gdb)
if(STOWAGE_GDB_PROGRAM)
    stowage_add_tool_check(debugger "${STOWAGE_GDB_PROGRAM}")
else()
    stowage_skip_test(debugger "it needs gdb")
endif()
