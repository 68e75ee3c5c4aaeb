/*
 * The spaces under test. STOW_TEST_SPACES is a comma-separated list of names. A name that ends in "?" is skipped
 * if the space is unavailable, and a program with no tests left exits with 77. Any other space must be available.
 * The default is "host" and all of these:
 *
 *   test-child         a child of the host
 *   test-device        device memory that faults on host access, at odd addresses
 *   test-async-device  like test-device, with `synchronize` and `fill`
 *   test-host          custom host memory, with neither `copy` nor alignment
 *   test-pinned        pinned memory, with `synchronize`
 *   test-managed       managed memory, with `synchronize`
 */
#ifndef STOWAGE_TESTS_SPACES_H
#define STOWAGE_TESTS_SPACES_H

#include <stowage/stowage.h>

STOW_BEGIN_DECLS

/* Returns one of the spaces above, created on first use, or else stow_space_get(name). Never returns NULL. */
stow_space *get_test_space(const char *name);

/* Call this inside the test: a module that was loaded before Check forks is unavailable in the child. */
stow_space *get_space_under_test(int index);

/* Returns NULL if `index` is past the last space. */
const char *get_space_name_under_test(int index);

/* Probes the space in a child process, and prints the reason for a skip on stdout. */
int is_test_space_skipped(int index);

STOW_END_DECLS

#endif
