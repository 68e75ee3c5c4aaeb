# Compiler flags, and the functions that define, install and summarize targets. The flags apply to this
# project's directories only, never to a parent project. The build tree has the layout of an install: bin/,
# lib/ and lib/stowage/.

set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Optimise unless a build type or CFLAGS sets the level.
if(NOT CMAKE_C_FLAGS MATCHES "(^| )-O")
    add_compile_options("$<$<CONFIG:>:-O2;-g>")
endif()

if(STOWAGE_SANITIZE)
    # Offload targets are not instrumented, because clang would link a second sanitizer runtime.
    set(flags -fsanitize=${STOWAGE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    set(flags "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:STOWAGE_OFFLOAD>>>:${flags}>")
    add_compile_options("${flags}")
    add_link_options("${flags}")
endif()

# stowage_warnings(TARGET)
# Enables the project's warnings on TARGET. STOWAGE_WERROR makes them errors.
function(stowage_warnings target)
    set(flags -Wall -Wextra -Wconversion)
    if(STOWAGE_WERROR)
        list(APPEND flags -Werror)
    endif()
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
endfunction()

# stowage_relocatable(TARGET [RPATH...])
# Uses the install rpath in the build tree too. CMake would otherwise pad the build rpath with empty entries,
# which the dynamic loader treats as the working directory.
function(stowage_relocatable target)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${ARGN})
    set_target_properties(${target} PROPERTIES
        BUILD_WITH_INSTALL_RPATH TRUE INSTALL_RPATH_USE_LINK_PATH TRUE)
endfunction()

# stowage_install(TARGET)
# Builds TARGET into bin/ or lib/, and installs it with a relative rpath. It is exported as stowage::NAME.
# NAME is the EXPORT_NAME property if that is set, and otherwise TARGET without a "stowage-" or "stowage_" prefix.
function(stowage_install target)
    get_target_property(name ${target} EXPORT_NAME)
    if(NOT name)
        string(REGEX REPLACE "^stowage[-_]" "" name ${target})
        set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
    endif()

    get_target_property(type ${target} TYPE)
    if(type STREQUAL "EXECUTABLE")
        add_executable(stowage::${name} ALIAS ${target})
        file(RELATIVE_PATH to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
        stowage_relocatable(${target} "$ORIGIN/${to_lib}" "$ORIGIN/../lib")
    else()
        add_library(stowage::${name} ALIAS ${target})
        stowage_relocatable(${target} "$ORIGIN")
    endif()

    set_target_properties(${target} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/bin>"
        LIBRARY_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/lib>"
        ARCHIVE_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/lib>")
    install(TARGETS ${target} EXPORT stowage FILE_SET HEADERS FILE_SET cpp_headers)
endfunction()

# stowage_add_module(FAMILY SOURCES...)
# Builds and installs lib/stowage/libstowage-FAMILY.so, as the target stowage-FAMILY. Its sources
# include "spaces/module.h". It does not link libstowage, but building libstowage builds it.
function(stowage_add_module family)
    set(target stowage-${family})
    add_library(${target} MODULE ${ARGN})
    target_include_directories(${target} PRIVATE
        "${stowage_SOURCE_DIR}/include" "${stowage_SOURCE_DIR}")
    target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
    target_link_options(${target} PRIVATE LINKER:-z,nodelete)
    set_target_properties(${target} PROPERTIES
        C_VISIBILITY_PRESET hidden
        CXX_VISIBILITY_PRESET hidden
        LIBRARY_OUTPUT_DIRECTORY "$<1:${stowage_BINARY_DIR}/lib/stowage>")
    stowage_relocatable(${target})
    stowage_warnings(${target})
    add_dependencies(stowage ${target})
    install(TARGETS ${target} LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}/stowage")
endfunction()

# stowage_summary(NAME TEXT)
# Adds a line to the summary that ends the configure step: "built", or "not built: " and the reason.
function(stowage_summary name text)
    string(LENGTH "${name}" length)
    set(padding " ")
    if(length LESS 12)
        math(EXPR length "13 - ${length}")
        string(REPEAT " " ${length} padding)
    endif()
    set_property(GLOBAL APPEND_STRING PROPERTY STOWAGE_SUMMARY "\n     ${name}${padding}${text}")
endfunction()

function(stowage_print_summary)
    get_property(lines GLOBAL PROPERTY STOWAGE_SUMMARY)
    message(STATUS "Stowage ${PROJECT_VERSION}${lines}")
endfunction()

# stowage_skip_test(NAME REASON)
# Adds a placeholder for a test that cannot run in this build, so that ctest reports it as skipped.
function(stowage_skip_test name reason)
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endfunction()
