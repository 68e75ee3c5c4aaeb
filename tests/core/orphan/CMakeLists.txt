# The orphan scan in a program that links the library.

# The file name makes the mock a runtime.
add_library(orphans-mock-runtime SHARED mock_runtime.c)
set_target_properties(orphans-mock-runtime PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(orphans-mock-runtime PRIVATE Threads::Threads)

stowage_add_check(orphans SOURCES rules.c devices.c reports.c fixture.c)
stowage_add_check(orphans-threads SOURCES graphs.c safety.c blocking.c fixture.c)
stowage_add_check(orphans-roots SOURCES dead_memory.c owners.c fixture.c LIBRARIES orphans-mock-runtime)
