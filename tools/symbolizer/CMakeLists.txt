# The symbolizer: a library that `stowage run` links, and a module that libstowage loads.

find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
    pkg_check_modules(STOWAGE_DW QUIET IMPORTED_TARGET GLOBAL libdw>=0.171 libelf)
endif()
find_library(STOWAGE_IBERTY_LIBRARY NAMES iberty_pic iberty)
find_path(STOWAGE_DEMANGLE_DIR demangle.h PATH_SUFFIXES libiberty)
if(NOT STOWAGE_DW_FOUND OR NOT STOWAGE_IBERTY_LIBRARY OR NOT STOWAGE_DEMANGLE_DIR)
    stowage_summary(naming "not built: it needs libdw-dev, libiberty-dev and pkg-config")
    return()
endif()

add_library(stowage-symbols STATIC elf.c dwarf.c)
target_include_directories(stowage-symbols PUBLIC .. "${PROJECT_SOURCE_DIR}/src")
target_include_directories(stowage-symbols SYSTEM PRIVATE
    "${STOWAGE_DEMANGLE_DIR}" "${STOWAGE_UTHASH_DIR}")
target_compile_definitions(stowage-symbols PUBLIC _GNU_SOURCE)
target_link_libraries(stowage-symbols PRIVATE PkgConfig::STOWAGE_DW "${STOWAGE_IBERTY_LIBRARY}")
set_target_properties(stowage-symbols PROPERTIES
    POSITION_INDEPENDENT_CODE TRUE C_VISIBILITY_PRESET hidden)
stowage_warnings(stowage-symbols)

stowage_add_module(naming module.c "${PROJECT_SOURCE_DIR}/src/format/role.c")
target_link_libraries(stowage-naming PRIVATE stowage-symbols -pthread)
target_link_options(stowage-naming PRIVATE LINKER:--exclude-libs,ALL)
stowage_summary(naming "built")
