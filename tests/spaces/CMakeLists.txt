# Tests of the accelerator modules, on simulated drivers and, with the label gpu, on real ones.

# The tests that every CUDA-like module must pass. See gpu/program.h.
file(GLOB gpu_tests CONFIGURE_DEPENDS gpu/*.c)

stowage_add_check(backend SOURCES backend.c)

add_subdirectory(sim)
add_subdirectory(cuda)
add_subdirectory(hip)
if(NOT STOWAGE_SANITIZE)
    add_subdirectory(cases)
    add_subdirectory(sycl)
endif()
