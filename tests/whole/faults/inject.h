/*
 * Injects failures into the library's metadata allocations, mappings and space operations. The linker redirects
 * the first two kinds to inject.c: see CMakeLists.txt.
 */
#ifndef STOWAGE_TESTS_INJECT_H
#define STOWAGE_TESTS_INJECT_H

#include <stdbool.h>
#include <stddef.h>

/* Fails failure point number `failure_index`, counting from 1, and all later ones too if `is_persistent`. */
void start_fault_injection(long failure_index, bool is_persistent);

/* Returns whether any failure was injected. */
bool stop_fault_injection(void);

/* Counts a failure point, and returns whether it should fail. */
bool should_inject_fault(void);

/* The bytes that the host space has mapped. */
size_t get_host_mapped_bytes(void);

/* Counts the metadata allocations that are unreachable from static variables. Other threads must be idle. */
size_t count_leaked_metadata(void);

#endif
