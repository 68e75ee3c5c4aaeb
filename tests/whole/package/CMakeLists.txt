# This target gives the linters compile commands for the consumer's sources.
add_library(package-consumer OBJECT consumer/consumer.c consumer/plain.c)
target_link_libraries(package-consumer PRIVATE stowage::stowage)
add_dependencies(package-consumer stowage_verify_interface_header_sets)

include("${PROJECT_SOURCE_DIR}/tools/build/Nvcc.cmake")
cmake_path(GET CMAKE_COMMAND PARENT_PATH cmake_directory)
set(launcher "${CMAKE_COMMAND}" -E env --modify "PATH=path_list_prepend:${cmake_directory}"
    "CC=${CMAKE_C_COMPILER}" "CMAKE_GENERATOR=${CMAKE_GENERATOR}" "STOW_TEST_BUILD=${PROJECT_BINARY_DIR}"
    "STOW_TEST_LIBDIR=${CMAKE_INSTALL_LIBDIR}" "STOW_TEST_VERSION=${PROJECT_VERSION}"
    "STOW_TEST_CLANG=$<$<BOOL:${STOWAGE_OMP_FOUND}>:${STOWAGE_OMP_CLANG}>"
    "STOW_TEST_NVCC=$<$<BOOL:${STOWAGE_NVCC_FOUND}>:${STOWAGE_NVCC}>")
discover_tests(COMMAND ${launcher} bash "${CMAKE_CURRENT_SOURCE_DIR}/package.sh"
    DISCOVERY_ARGS --list DISCOVERY_MATCH "^test_(.+)$" TEST_NAME "package.\\1" TEST_ARGS "test_\\1"
    TEST_PROPERTIES LABELS package SKIP_RETURN_CODE 77 TIMEOUT 300)
