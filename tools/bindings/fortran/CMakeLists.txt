option(STOWAGE_FORTRAN "Build the Fortran module when a compiler is found" ON)
if(NOT STOWAGE_FORTRAN)
    stowage_summary(fortran "not built: STOWAGE_FORTRAN is off")
    return()
endif()

# generate_fortran_module(OUTPUT CALLER)
# Expands the templates into the single source file OUTPUT. CALLER is the Fortran expression for a call's site.
function(generate_fortran_module output CALLER)
    foreach(template stowage procedures each_kind each_rank each_type)
        set(path "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${template}.f90.in")
        set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
        file(READ "${path}" text_${template})
    endforeach()

    foreach(rank RANGE 1 7)
        string(APPEND UNPACK "            rank (${rank}); dst = reshape(buffer, shape(dst, long))\n")
        string(APPEND PACK "            rank (${rank}); buffer(:) = reshape(src, shape(buffer, long))\n")
    endforeach()

    foreach(TYPE "real(c_float)" "real(c_double)" "complex(c_float)" "complex(c_double)"
            "integer(c_int8_t)" "integer(c_int16_t)" "integer(c_int32_t)" "integer(c_int64_t)"
            "logical" "logical(c_bool)")
        string(REGEX REPLACE "\\(c|(_t)?\\)" "" NAME "${TYPE}")
        string(CONFIGURE "${text_each_type}" text @ONLY)
        string(APPEND SPECIFICS "${text}")
        string(APPEND specifics_of_copy "        module procedure copy_${NAME}\n")

        set(COLONS ":")
        set(LOWER "new_layout%lower(1):")
        foreach(RANK RANGE 1 7)
            if(RANK GREATER 1)
                string(APPEND COLONS ", :")
                string(APPEND LOWER ", &\n              new_layout%lower(${RANK}):")
            endif()
            string(CONFIGURE "${text_each_rank}" text @ONLY)
            string(APPEND SPECIFICS "${text}")
            string(APPEND specifics_of_deallocate "        module procedure deallocate_${NAME}_${RANK}\n")

            # The bit widths of `extents` and `lbounds`. A call without `lbounds` must match exactly one procedure.
            set(extent_bits 32 64 64)
            set(lower_bits 32 64 32)
            set(optionals ", optional" ", optional" " ")
            foreach(E L OPTIONAL IN ZIP_LISTS extent_bits lower_bits optionals)
                string(STRIP "${OPTIONAL}" OPTIONAL)
                string(CONFIGURE "${text_each_kind}" text @ONLY)
                string(APPEND SPECIFICS "${text}")
                foreach(call allocate reallocate)
                    string(APPEND specifics_of_${call} "        module procedure ${call}_${NAME}_${RANK}_${E}_${L}\n")
                endforeach()
            endforeach()
        endforeach()
    endforeach()

    foreach(call allocate reallocate deallocate copy)
        string(APPEND GENERICS "    interface stow_${call}\n${specifics_of_${call}}    end interface\n\n")
    endforeach()
    string(CONFIGURE "${text_procedures}" PROCEDURES @ONLY)
    file(CONFIGURE OUTPUT "${output}" CONTENT "${text_stowage}" @ONLY)
endfunction()

generate_fortran_module("${CMAKE_CURRENT_BINARY_DIR}/portable/stowage.f90" c_null_ptr)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/portable/stowage.f90"
    DESTINATION "${CMAKE_INSTALL_DATADIR}/stowage")

include(CheckLanguage)
check_language(Fortran)
if(NOT CMAKE_Fortran_COMPILER)
    stowage_summary(fortran "not built: no Fortran compiler found; its source is still installed")
    return()
endif()
enable_language(Fortran)

add_library(stowage_fortran SHARED)
if(CMAKE_Fortran_COMPILER_ID STREQUAL "GNU")
    set(source "${CMAKE_CURRENT_BINARY_DIR}/stowage.f90")
    generate_fortran_module("${source}" "c_caller()")
    target_sources(stowage_fortran PRIVATE "${source}" caller.c)
    # caller.c requires a stack frame for every public procedure. -O2 would merge some procedures, and take nearly
    # twice as long to compile.
    target_compile_options(stowage_fortran PRIVATE -fno-omit-frame-pointer -fno-lto
        "$<$<COMPILE_LANGUAGE:Fortran>:-O1;-g1;-fno-inline;-frecursive;-std=f2018;-Wall;-Wextra>"
        "$<$<AND:$<COMPILE_LANGUAGE:Fortran>,$<BOOL:${STOWAGE_WERROR}>>:-Werror>")
else()
    target_sources(stowage_fortran PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/portable/stowage.f90")
endif()

set(modules "${stowage_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${modules}")
target_include_directories(stowage_fortran INTERFACE "$<BUILD_INTERFACE:${modules}>")
target_link_libraries(stowage_fortran PUBLIC stowage::stowage)
set_target_properties(stowage_fortran PROPERTIES
    Fortran_MODULE_DIRECTORY "${modules}" Fortran_PREPROCESS OFF
    C_VISIBILITY_PRESET hidden SOVERSION ${STOWAGE_SOVERSION})
stowage_warnings(stowage_fortran)
stowage_install(stowage_fortran)
install(FILES "${modules}/stowage.mod" TYPE INCLUDE)
stowage_summary(fortran "built with ${CMAKE_Fortran_COMPILER}")
