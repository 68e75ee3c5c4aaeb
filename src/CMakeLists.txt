find_path(STOWAGE_UTHASH_DIR uthash.h DOC "The directory that contains uthash.h and utlist.h")
if(NOT STOWAGE_UTHASH_DIR)
    message(FATAL_ERROR "Stowage needs uthash.h and utlist.h to build. Install uthash-dev (Debian, "
        "Ubuntu) or uthash-devel (Fedora, SUSE), or set STOWAGE_UTHASH_DIR to their directory.")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c "${PROJECT_SOURCE_DIR}/spaces/*.c")
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    list(FILTER sources EXCLUDE REGEX "/src/intercept/[^/]+$")
endif()
add_library(stowage SHARED ${sources})
file(GLOB headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/stowage/*.h")
file(GLOB cpp_headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/stowage/*.hpp")
target_sources(stowage PUBLIC
    FILE_SET HEADERS BASE_DIRS "${PROJECT_SOURCE_DIR}/include" FILES ${headers}
    FILE_SET cpp_headers TYPE HEADERS BASE_DIRS "${PROJECT_SOURCE_DIR}/include" FILES ${cpp_headers})
target_include_directories(stowage
    INTERFACE "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>" # For consumers whose CMake has no file sets.
    PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}")
target_include_directories(stowage SYSTEM PRIVATE "${STOWAGE_UTHASH_DIR}")
target_compile_definitions(stowage PRIVATE _GNU_SOURCE $<$<BOOL:${STOWAGE_ASSERTS}>:STOWAGE_ASSERTS>)
target_compile_options(stowage PRIVATE -fno-plt -fno-semantic-interposition -fstack-clash-protection)
if(STOWAGE_SANITIZE MATCHES "address")
    # The orphan search skips its own frames only on the real stack. AddressSanitizer's fake stack is a root.
    file(GLOB scan_sources CONFIGURE_DEPENDS scan/*.c)
    set_property(SOURCE ${scan_sources} PROPERTY COMPILE_OPTIONS
        $<IF:$<C_COMPILER_ID:GNU>,--param=asan-use-after-return=0,-fsanitize-address-use-after-return=never>)
endif()
# nodelete: exit handlers and thread destructors point into the library after a dlclose.
target_link_options(stowage PRIVATE LINKER:-z,nodelete LINKER:-z,now LINKER:-Bsymbolic-functions)
target_link_libraries(stowage PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# The file name is the soname, so an install never overwrites the library that older binaries load.
set_target_properties(stowage PROPERTIES C_VISIBILITY_PRESET hidden SOVERSION ${STOWAGE_SOVERSION}
    VERIFY_INTERFACE_HEADER_SETS ${BUILD_TESTING} INTERFACE_HEADER_SETS_TO_VERIFY HEADERS)
stowage_warnings(stowage)
stowage_install(stowage)
stowage_summary(host "built")

find_path(STOWAGE_VALGRIND_DIR valgrind/memcheck.h DOC "The directory that contains valgrind/memcheck.h")
if(STOWAGE_VALGRIND_DIR)
    target_include_directories(stowage SYSTEM PRIVATE "${STOWAGE_VALGRIND_DIR}")
    target_compile_definitions(stowage PRIVATE STOWAGE_HAVE_MEMCHECK)
    stowage_summary(valgrind "built")
else()
    stowage_summary(valgrind "not built: without valgrind/memcheck.h, Valgrind cannot check pooled blocks")
endif()
