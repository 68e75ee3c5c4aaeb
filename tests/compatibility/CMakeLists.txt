# Each method test_NAME of test_programs.py is the test compatibility.NAME, so that every missing program counts as one
# skipped test.

if(NOT TARGET stowage-preload OR NOT TARGET stowage-symbols OR NOT Python3_FOUND)
    stowage_skip_test(compatibility "needs the run command and Python 3.10")
    return()
endif()

set(script "${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
file(STRINGS "${script}" names REGEX "^    def test_")
list(TRANSFORM names REPLACE "^    def test_([a-z0-9_]+).*" "\\1")
foreach(name IN LISTS names)
    add_test(NAME compatibility.${name} COMMAND Python3::Interpreter -B "${script}" -v Programs.test_${name})
    set_tests_properties(compatibility.${name} PROPERTIES LABELS compatibility SKIP_RETURN_CODE 77
        ENVIRONMENT "STOW_TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/run")
endforeach()
