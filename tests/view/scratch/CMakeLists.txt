stowage_add_check(scratch SOURCES carving.c)

if(STOWAGE_SANITIZE)
    return()
endif()
if(NOT STOWAGE_OMP_FOUND)
    stowage_skip_test(scratch-teams "${STOWAGE_OMP_REASON}")
    return()
endif()

stowage_add_offload_executable(test-scratch-teams SOURCES teams.c)
add_test(NAME scratch-teams COMMAND test-scratch-teams)
# By default libomp limits the total thread count of all teams to the core count.
set_tests_properties(scratch-teams PROPERTIES
    ENVIRONMENT "KMP_TEAMS_THREAD_LIMIT=64;OMP_NUM_THREADS=7")
