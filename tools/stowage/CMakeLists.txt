# Also built with sanitizers.

find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
    pkg_check_modules(STOWAGE_JANSSON QUIET IMPORTED_TARGET GLOBAL jansson>=2.11)
endif()
if(NOT STOWAGE_JANSSON_FOUND)
    stowage_summary(command "not built: it needs Jansson (libjansson-dev) and pkg-config")
    return()
endif()

# Reading, merging and reporting. It does not link libstowage.
# The rules for sizes, patterns and paths are the library's own files, so that the two agree.
file(GLOB sources CONFIGURE_DEPENDS analysis/*.c "${PROJECT_SOURCE_DIR}/src/format/*.c")
add_library(stowage-analysis STATIC ${sources})
target_include_directories(stowage-analysis PUBLIC
    . .. "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_include_directories(stowage-analysis SYSTEM PUBLIC "${STOWAGE_UTHASH_DIR}")
target_compile_definitions(stowage-analysis PUBLIC _GNU_SOURCE)
target_link_libraries(stowage-analysis PUBLIC PkgConfig::STOWAGE_JANSSON m)
stowage_warnings(stowage-analysis)

file(GLOB sources CONFIGURE_DEPENDS commands/*.c)
add_executable(stowage-command main.c ${sources})
set_target_properties(stowage-command PROPERTIES OUTPUT_NAME stowage)
target_link_libraries(stowage-command PRIVATE stowage-analysis stowage::stowage)
stowage_warnings(stowage-command)
stowage_install(stowage-command)
stowage_summary(command "built")

# Reads files into one variable, and configures again when one changes.
function(stowage_read_all variable)
    set(whole "")
    foreach(path IN LISTS ARGN)
        file(READ "${path}" text)
        string(APPEND whole "${text}")
    endforeach()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
    set(${variable} "${whole}" PARENT_SCOPE)
endfunction()

# A folder with a CMakeLists.txt adds its sources to stowage-command. An optional subcommand also
# defines STOWAGE_HAS_NAME there if it can be built. Its NAME.man then joins the man page.
stowage_add_parts(ALWAYS)

set(sections "")
get_target_property(definitions stowage-command COMPILE_DEFINITIONS)
foreach(definition IN LISTS definitions)
    if(definition MATCHES "^STOWAGE_HAS_([A-Z]+)")
        string(TOLOWER ${CMAKE_MATCH_1} name)
        file(GLOB section CONFIGURE_DEPENDS ${name}/*.man)
        list(APPEND sections ${section})
    endif()
endforeach()
stowage_read_all(OPTIONAL_COMMANDS ${sections})
configure_file(stowage.1.in stowage.1 @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/stowage.1" DESTINATION "${CMAKE_INSTALL_MANDIR}/man1")
