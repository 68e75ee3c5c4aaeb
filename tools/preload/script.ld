/* A linker script. The library itself is libstowage_all.so.1. */
INPUT(stowage/all-start.o stowage/libstowage-all-stub.so)
