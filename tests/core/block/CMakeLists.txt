# The suite that every space must pass. A module's test directory runs it with stowage_test_spaces().
file(GLOB sources CONFIGURE_DEPENDS every_space/*.c)
add_executable(test-every-space ${sources})
target_link_libraries(test-every-space PRIVATE stowage-test-support)

if(STOWAGE_SANITIZE)
    # Without the pool, each of a simulated space's blocks has separate red zones.
    set(pooled host test-async-device test-pinned)
    set(unpooled test-host)
else()
    set(pooled "")
    set(unpooled host test-child test-device test-async-device test-host test-pinned test-managed)
endif()
stowage_test_spaces(every-space SPACES ${pooled} LABELS asan)
stowage_test_spaces(every-space-no-pool SPACES ${unpooled} ENVIRONMENT STOWAGE_POOL=off LABELS asan)
if(STOWAGE_SANITIZE MATCHES thread)
    stowage_add_check(every-space-threads SOURCES every_space/threads.c LABELS threads)
    set_tests_properties(every-space-threads PROPERTIES
        ENVIRONMENT STOW_TEST_SPACES=host,test-async-device,test-pinned)
endif()

stowage_add_check(core LABELS asan SOURCES
    abi.c align.c chunks.c edges.c
    failures.c foreign.c header.c labels.c leaks.c listings.c misuse.c settings.c
    space_names.c synchronize.c user_spaces.c)
stowage_add_check(concurrency LABELS asan threads SOURCES
    counters.c fork.c loader.c neighbours.c pool.c reentry.c run.c threads.c)
if(NOT STOWAGE_SANITIZE)
    stowage_add_check(waits SOURCES waits.c)
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
        stowage_add_check(interrupted SOURCES interrupted.c)
    else()
        stowage_skip_test(interrupted "single-stepping needs x86-64")
    endif()
endif()

if(EXISTS /sys/kernel/mm/transparent_hugepage/enabled)
    target_compile_definitions(test-core PRIVATE HAVE_HUGE_PAGES=1)
else()
    stowage_skip_test(huge-pages "this kernel has no transparent huge pages")
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
    stowage_skip_test(exit "there is no C++ compiler")
    stowage_skip_test(accelerator "there is no C++ compiler")
else()
    enable_language(CXX)
    add_library(test-bystander SHARED programs/bystander.c)
    add_executable(test-statics programs/statics.cpp)
    target_link_libraries(test-statics PRIVATE stowage::stowage test-bystander)
    add_library(test-plugin MODULE programs/plugin.c)
    target_link_libraries(test-plugin PRIVATE stowage::stowage)
    add_executable(test-loader programs/loader.c)
    target_link_libraries(test-loader PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
    # A library that is later in the link line is initialized first, so its fork handler runs last.
    add_library(test-workers SHARED programs/workers.c)
    target_link_libraries(test-workers PRIVATE Threads::Threads)
    add_executable(test-forker programs/forker.c)
    target_link_libraries(test-forker PRIVATE stowage::stowage test-workers)

    set(programs
        WORKERS_PROGRAM="$<TARGET_FILE:test-forker>"
        STATICS_PROGRAM="$<TARGET_FILE:test-statics>"
        LOADER_PROGRAM="$<TARGET_FILE:test-loader>"
        PLUGIN="$<TARGET_FILE:test-plugin>")
    stowage_add_check(exit LABELS asan SOURCES exit.c)
    target_compile_definitions(test-exit PRIVATE ${programs} HAVE_SYMBOLIZER=$<TARGET_EXISTS:stowage-naming>)
    add_dependencies(test-exit test-statics test-loader test-plugin test-forker)

    if(TARGET stowage-omp)
        stowage_add_check(accelerator SOURCES accelerator.c)
        target_compile_definitions(test-accelerator PRIVATE ${programs})
        add_dependencies(test-accelerator test-statics)
    else()
        stowage_skip_test(accelerator "${STOWAGE_OMP_REASON}")
    endif()
endif()

if(TARGET stowage-omp)
    stowage_test_spaces(every-space-omp SPACES omp:0 omp:1)
else()
    stowage_skip_test(every-space-omp "${STOWAGE_OMP_REASON}")
endif()

# LeakSanitizer is disabled, because the library does not use malloc and the search is slow. Poisoning is disabled,
# because these tests overflow blocks deliberately to exercise Stowage's guards.
get_directory_property(tests TESTS)
set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT
    ASAN_OPTIONS=detect_leaks=0:allow_user_poisoning=0)

# This test calls private functions, so it links the library's objects instead of the shared library.
stowage_add_check(tags LABELS threads SOURCES tags.c $<TARGET_OBJECTS:stowage> LIBRARIES ${CMAKE_DL_LIBS})
target_link_options(test-tags PRIVATE LINKER:--as-needed)
if(TARGET test-interrupted)
    target_sources(test-tags PRIVATE tags_interrupted.c)
endif()
target_include_directories(test-tags PRIVATE "$<TARGET_PROPERTY:stowage,INCLUDE_DIRECTORIES>")
target_compile_definitions(test-tags PRIVATE "$<TARGET_PROPERTY:stowage,COMPILE_DEFINITIONS>")
