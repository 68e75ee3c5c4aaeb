# Views and scratch memory, on the host and in kernels.
foreach(directory index kernels loop scratch)
    add_subdirectory(${directory})
endforeach()
