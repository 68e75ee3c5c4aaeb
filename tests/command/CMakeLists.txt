if(NOT Python3_FOUND OR NOT TARGET stowage-command)
    stowage_skip_test(command "needs the stowage command and Python 3.10")
    return()
endif()

include(../recorder/Harness.cmake)
stowage_add_harness_test(command.diff test_diff.py)
stowage_add_harness_test(command.files test_files.py)
stowage_add_harness_test(command.jobs test_jobs.py)
stowage_add_harness_test(command.shapes test_shapes.py)
stowage_add_harness_test(command.verdicts test_verdicts.py)
stowage_add_harness_test(command.each test_commands.py
    "STOW_TEST_MAN_PAGE=${PROJECT_BINARY_DIR}/tools/stowage/stowage.1")
stowage_add_harness_test(command.page test_page.py)
