# Checks the exported symbols of each installed library against a list in this directory.

if(NOT Python3_FOUND)
    stowage_skip_test(abi "needs Python")
    return()
endif()

function(add_export_test name target list_name)
    if(NOT TARGET ${target})
        stowage_skip_test(abi.${name} "${target} is not built")
        return()
    endif()
    add_test(NAME abi.${name} COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_exports.py"
        "${CMAKE_NM}" $<TARGET_FILE:${target}> "${CMAKE_CURRENT_SOURCE_DIR}/${list_name}.txt")
endfunction()

add_export_test(stowage stowage stowage)
add_export_test(preload stowage-preload preload)
foreach(name omp cuda hip sycl)
    add_export_test(${name} stowage-${name} module)
endforeach()
