/* A mock of a GPU runtime library, which keeps a copy of an address as a driver does. */
#ifndef STOWAGE_TESTS_ORPHAN_MOCK_RUNTIME_H
#define STOWAGE_TESTS_ORPHAN_MOCK_RUNTIME_H

enum runtime_storage {
    STORAGE_GLOBAL,
    STORAGE_HEAP,
    STORAGE_MAPPING,
    STORAGE_THREAD_STACK
};

/* Returns a word in the runtime's memory. */
[[gnu::visibility("default")]] void *volatile *allocate_runtime_word(enum runtime_storage storage);

/* Sets `*handle` to the runtime's context, through which its word in STORAGE_HEAP is reachable. */
[[gnu::visibility("default")]] void get_runtime_handle(void *volatile *handle);

#endif
