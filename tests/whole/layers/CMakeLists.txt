if(Python3_FOUND)
    add_test(NAME layers COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/test_layers.py"
        "${PROJECT_SOURCE_DIR}/tools/build/check_layers.py" "${CMAKE_C_COMPILER}")
else()
    stowage_skip_test(layers "needs Python 3.10")
endif()
