# Tests of `stowage run` and stowage::all. A test whose program was not built is skipped.

if(NOT TARGET stowage-preload OR NOT TARGET stowage-symbols OR NOT Python3_FOUND)
    stowage_skip_test(run "needs the run command and Python 3.10")
    return()
endif()
add_custom_target(run-programs)
add_dependencies(run-programs stowage-command)

# stowage_run_program(NAME SOURCES ... [TYPE library type] [OPTIONS ...] [LINK ...])
# Builds NAME, or libNAME.so, in this directory, with -O2 -g unless OPTIONS overrides them.
function(stowage_run_program name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" TYPE "SOURCES;OPTIONS;LINK")
    list(TRANSFORM arg_SOURCES PREPEND programs/ REGEX "^[^/]")
    if(arg_TYPE)
        add_library(run-${name} ${arg_TYPE} ${arg_SOURCES})
    else()
        add_executable(run-${name} ${arg_SOURCES})
    endif()
    # Valgrind 3.19 cannot read clang's DWARF 5.
    target_compile_options(run-${name} PRIVATE -O2 -g
        $<$<COMPILE_LANG_AND_ID:C,Clang>:-gdwarf-4> $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-gdwarf-4>
        ${arg_OPTIONS})
    target_compile_definitions(run-${name} PRIVATE $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
    target_link_libraries(run-${name} PRIVATE ${arg_LINK})
    set_target_properties(run-${name} PROPERTIES OUTPUT_NAME ${name}
        INTERPROCEDURAL_OPTIMIZATION FALSE)
    add_dependencies(run-programs run-${name})
endfunction()

stowage_run_program(leaks SOURCES leaks.c LINK Threads::Threads)
stowage_run_program(leaks-O0 SOURCES leaks.c OPTIONS -O0 -fno-pie LINK Threads::Threads -no-pie)
stowage_run_program(leaks-hardened SOURCES leaks.c
    OPTIONS -O3 -fno-plt -fcf-protection -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2
    LINK Threads::Threads -Wl,-z,now)
stowage_run_program(scenarios SOURCES scenarios.c OPTIONS -fno-builtin
    LINK Threads::Threads ${CMAKE_DL_LIBS} m)
stowage_run_program(first TYPE MODULE SOURCES plugin.c OPTIONS -fno-builtin -DNAME=leak_in_first LINK m)
stowage_run_program(other TYPE MODULE SOURCES plugin.c OPTIONS -fno-builtin -DNAME=leak_in_other
    LINK m -Wl,-z,now)
stowage_run_program(tool-variable SOURCES tool_variable.c)
stowage_run_program(reducer TYPE SHARED SOURCES large_count.c OPTIONS -DLIBRARY)
stowage_run_program(large-count SOURCES large_count.c LINK run-reducer)
stowage_run_program(mca_pools TYPE SHARED SOURCES pools.c OPTIONS -DRUNTIME)
stowage_run_program(pools SOURCES pools.c LINK run-mca_pools)
stowage_run_program(pools-all SOURCES pools.c LINK stowage::all run-mca_pools)
stowage_run_program(mappings SOURCES mappings.c LINK Threads::Threads)
stowage_run_program(helper TYPE SHARED SOURCES support_library.c OPTIONS -DHELPER LINK Threads::Threads)
stowage_run_program(mca_mock TYPE SHARED SOURCES support_library.c OPTIONS -DRUNTIME LINK run-helper)
stowage_run_program(supported SOURCES support_library.c LINK run-mca_mock run-helper)
stowage_run_program(callers SOURCES callers.c OPTIONS -fno-builtin -fno-optimize-sibling-calls
    LINK Threads::Threads ${CMAKE_DL_LIBS})
stowage_run_program(worker-a TYPE MODULE SOURCES worker.c OPTIONS -DNAME=allocate_alpha -DFRAME_WORDS=2)
stowage_run_program(worker-b TYPE MODULE SOURCES worker.c OPTIONS -DNAME=allocate_beta -DFRAME_WORDS=12)
stowage_run_program(closed_stderr SOURCES closed_stderr.c LINK stowage::all)
stowage_run_program(linked SOURCES linked.c LINK stowage::stowage Threads::Threads)
stowage_run_program(orphans SOURCES orphans.c OPTIONS -O0 -fno-builtin LINK Threads::Threads)
stowage_run_program(break-memory SOURCES break_memory.c OPTIONS -O0 -fno-builtin)
stowage_run_program(thread-stacks SOURCES thread_stacks.c OPTIONS -fno-builtin LINK Threads::Threads)
stowage_run_program(many-sites SOURCES many_sites.c)
stowage_run_program(converted SOURCES converted.c LINK stowage::stowage)
stowage_run_program(block-lookup SOURCES block_lookup.c OPTIONS -fno-builtin LINK stowage::stowage Threads::Threads)
stowage_run_program(misuse SOURCES misuse.c OPTIONS -fno-builtin LINK Threads::Threads)
stowage_run_program(footprint SOURCES footprint.c OPTIONS -fno-builtin)
stowage_run_program(labels SOURCES labels.c OPTIONS -fno-builtin LINK stowage::stowage Threads::Threads)
stowage_run_program(labels-all SOURCES labels.c OPTIONS -fno-builtin LINK stowage::all Threads::Threads)
stowage_run_program(promotion SOURCES promotion.c OPTIONS -fno-builtin LINK stowage::all Threads::Threads)
stowage_run_program(reused-block SOURCES reused_block.c OPTIONS -fno-builtin)
stowage_run_program(small-stack SOURCES small_stack.c OPTIONS -fno-builtin)
stowage_run_program(small-stack-all SOURCES small_stack.c OPTIONS -fno-builtin LINK stowage::all)
stowage_run_program(native-frees SOURCES native_frees.c OPTIONS -fno-builtin -fPIC)

stowage_run_program(strict-mapper TYPE SHARED SOURCES strict_allocator.c OPTIONS -DMAPPER)
stowage_run_program(strict-allocator TYPE SHARED SOURCES strict_allocator.c OPTIONS -fno-builtin -DALLOCATOR
    LINK run-strict-mapper ${CMAKE_DL_LIBS})
stowage_run_program(strict SOURCES strict_allocator.c OPTIONS -fno-builtin -DPROGRAM LINK run-strict-allocator)
stowage_run_program(strict-all SOURCES strict_allocator.c OPTIONS -fno-builtin -DPROGRAM
    LINK stowage::all run-strict-allocator)
stowage_run_program(strict-static SOURCES strict_allocator.c OPTIONS -fno-builtin -DMAPPER -DALLOCATOR -DPROGRAM
    LINK ${CMAKE_DL_LIBS})

stowage_run_program(deep-plugin TYPE MODULE SOURCES deep_binding.c OPTIONS -fno-builtin -fno-inline -DPLUGIN)
stowage_run_program(deep-interposer TYPE MODULE SOURCES deep_binding.c
    OPTIONS -fno-builtin -DINTERPOSER LINK ${CMAKE_DL_LIBS})
stowage_run_program(deep-host SOURCES deep_binding.c OPTIONS -fno-builtin LINK -rdynamic ${CMAKE_DL_LIBS})
stowage_run_program(deep-host-all SOURCES deep_binding.c OPTIONS -fno-builtin
    LINK stowage::all -rdynamic ${CMAKE_DL_LIBS})

include(CheckLinkerFlag)
foreach(sanitizer address thread)
    check_linker_flag(C -fsanitize=${sanitizer} STOWAGE_LINKS_${sanitizer}_SANITIZER)
    if(STOWAGE_LINKS_${sanitizer}_SANITIZER)
        stowage_run_program(sanitized-${sanitizer} SOURCES sanitized.c
            OPTIONS -fsanitize=${sanitizer} LINK -fsanitize=${sanitizer})
    endif()
endforeach()

# All of this program's code is in libraries, so that the constructor of the last dependency runs before Stowage's.
set(core "${PROJECT_SOURCE_DIR}/tests/core/block/programs")
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
stowage_run_program(forking TYPE SHARED SOURCES ${core}/forker.c OPTIONS -DPLAIN LINK run-workers)
stowage_run_program(workers TYPE SHARED SOURCES ${core}/workers.c LINK Threads::Threads)
stowage_run_program(forker SOURCES ${CMAKE_CURRENT_BINARY_DIR}/empty.c LINK run-forking)
stowage_run_program(early TYPE SHARED SOURCES early_call.c OPTIONS -I${PROJECT_SOURCE_DIR}/include)
stowage_run_program(early-caller SOURCES ${CMAKE_CURRENT_BINARY_DIR}/empty.c
    LINK -Wl,--no-as-needed stowage::stowage run-early)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
    stowage_run_program(leaks++ SOURCES leaks.cpp OPTIONS -fsized-deallocation)
    stowage_run_program(leaks++-O0 SOURCES leaks.cpp OPTIONS -fsized-deallocation -O0)
    stowage_run_program(leaks++-all SOURCES leaks.cpp OPTIONS -fsized-deallocation LINK stowage::all)
    stowage_run_program(kokkos4 SOURCES kokkos4.cpp LINK ${CMAKE_DL_LIBS})
    stowage_run_program(kokkos4-all SOURCES kokkos4.cpp LINK stowage::all ${CMAKE_DL_LIBS})
    set(bare -std=c++17 -fno-builtin -fsized-deallocation -fno-exceptions)
    stowage_run_program(operators SOURCES operators.cpp OPTIONS ${bare} LINK ${CMAKE_DL_LIBS})
    stowage_run_program(new-plugin TYPE MODULE SOURCES new_plugin.cpp OPTIONS ${bare})
    find_library(STOWAGE_MIMALLOC_LIBRARY mimalloc)
    if(STOWAGE_MIMALLOC_LIBRARY)
        stowage_run_program(native-allocator SOURCES native_allocator.c LINK ${STOWAGE_MIMALLOC_LIBRARY})
        stowage_run_program(operators-mimalloc SOURCES operators.cpp OPTIONS ${bare}
            LINK -Wl,-z,now,--as-needed ${STOWAGE_MIMALLOC_LIBRARY} ${CMAKE_DL_LIBS})
        stowage_run_program(operators-late SOURCES operators.cpp OPTIONS ${bare}
            LINK -Wl,--no-as-needed,-lc ${STOWAGE_MIMALLOC_LIBRARY} ${CMAKE_DL_LIBS})
    endif()
    stowage_run_program(leaks++-split SOURCES leaks.cpp OPTIONS -fsized-deallocation -gsplit-dwarf)
    find_library(STOWAGE_KOKKOS_LIBRARY NAMES trilinos_kokkoscore kokkoscore)
    find_path(STOWAGE_KOKKOS_INCLUDE_DIR Kokkos_Core.hpp PATH_SUFFIXES trilinos)
    if(STOWAGE_KOKKOS_LIBRARY AND STOWAGE_KOKKOS_INCLUDE_DIR)
        stowage_run_program(views SOURCES views.cpp OPTIONS -O1 LINK ${STOWAGE_KOKKOS_LIBRARY})
        target_include_directories(run-views SYSTEM PRIVATE ${STOWAGE_KOKKOS_INCLUDE_DIR})
    endif()
endif()

if(STOWAGE_OMP_FOUND)
    stowage_run_program(offload SOURCES offload.c)
    stowage_use_offload(run-offload)
    stowage_run_program(mapped-orphans SOURCES mapped_orphans.c)
    stowage_use_offload(run-mapped-orphans)
    stowage_run_program(mapped SOURCES mapped.c LINK stowage::stowage)
    stowage_use_offload(run-mapped)
    stowage_run_program(mirrors SOURCES mirrors.c LINK stowage::stowage)
    stowage_use_offload(run-mirrors)
    stowage_run_program(mirrors-all SOURCES mirrors.c LINK stowage::all)
    stowage_use_offload(run-mirrors-all)
    stowage_run_program(leaks-clang SOURCES leaks.c)
    stowage_use_offload(run-leaks-clang)
endif()

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
    stowage_run_program(mpi SOURCES mpi.c LINK MPI::MPI_C)
    stowage_run_program(mpi-all SOURCES mpi.c LINK MPI::MPI_C stowage::all)
    stowage_run_program(handles SOURCES handles.c LINK MPI::MPI_C)
endif()

pkg_check_modules(STOWAGE_TEST_PETSC QUIET IMPORTED_TARGET petsc mpi)
if(STOWAGE_TEST_PETSC_FOUND)
    # The test substitutes a copy of PETSc through LD_LIBRARY_PATH, which overrides DT_RUNPATH but not DT_RPATH.
    stowage_run_program(vectors SOURCES vectors.c LINK PkgConfig::STOWAGE_TEST_PETSC -Wl,--enable-new-dtags)
endif()

# The simulated driver, with cuGetProcAddress added.
if(TARGET stowage-cuda)
    find_package(CUDAToolkit REQUIRED QUIET)
    set(sim "${CMAKE_CURRENT_SOURCE_DIR}/../spaces/sim")
    stowage_run_program(driver TYPE SHARED
        SOURCES get_proc_address.c ${sim}/capture.c ${sim}/cuda.c
            ${sim}/engine.c ${sim}/memory.c ${sim}/stream.c
        LINK Threads::Threads -Wl,-Bsymbolic-functions)
    set_target_properties(run-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
    target_include_directories(run-driver SYSTEM PUBLIC
        ${CUDAToolkit_INCLUDE_DIRS} "${STOWAGE_UTHASH_DIR}")
    set(driver run-driver ${CMAKE_DL_LIBS} -Wl,--disable-new-dtags)
    stowage_run_program(cudart TYPE SHARED SOURCES mock_cudart.c LINK ${driver})
    stowage_run_program(cuda-shared SOURCES cuda.c LINK run-cudart ${driver})
    stowage_run_program(cuda-static SOURCES cuda.c mock_cudart.c LINK ${driver})
    stowage_run_program(cuda-shared-all SOURCES cuda.c LINK run-cudart ${driver} stowage::all)
    stowage_run_program(cuda-static-all SOURCES cuda.c mock_cudart.c LINK stowage::all ${driver})
    stowage_run_program(cuda-late-all SOURCES cuda.c
        LINK run-cudart ${driver} -L${PROJECT_BINARY_DIR}/lib -lstowage_all stowage::stowage)
    add_dependencies(run-cuda-late-all stowage-all-parts)
    stowage_run_program(device-orphans SOURCES device_orphans.c LINK ${driver})
    stowage_run_program(ompt-runtime SOURCES ompt_runtime.c LINK ${driver})

    set(libraries "")
    foreach(name cusparse curand nvrtc cupti)
        if(TARGET CUDA::${name})
            # Link the file, because the imported target may also link the real driver.
            list(APPEND libraries ${CUDA_${name}_LIBRARY})
        endif()
    endforeach()
    if(libraries)
        stowage_run_program(gpu-libraries SOURCES tool_variable.c
            LINK -Wl,--no-as-needed ${libraries})
    endif()
endif()

if(TARGET stowage-hip)
    stowage_run_program(deep-hip TYPE MODULE SOURCES deep_binding.c OPTIONS -DDEVICE_PLUGIN LINK stowage-sim-hip7)
    stowage_run_program(hip SOURCES hip.c LINK stowage-sim-hip7 ${CMAKE_DL_LIBS})
endif()

include(Devices.cmake)

foreach(suite sites callers heap behaviour command real devices allocators owners orphans labels linking modules resolver
        transparency)
    add_test(NAME run.${suite} COMMAND Python3::Interpreter -B
        "${CMAKE_CURRENT_SOURCE_DIR}/test_${suite}.py" -v)
    set_tests_properties(run.${suite} PROPERTIES LABELS run SKIP_RETURN_CODE 77
        ENVIRONMENT "STOW_TEST_BUILD=${PROJECT_BINARY_DIR}")
endforeach()
stowage_add_check(intern SOURCES intern.c)
