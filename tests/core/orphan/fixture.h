/* Helpers that keep block addresses encoded, so that a test can orphan a block and still access it later. */
#ifndef STOWAGE_TESTS_ORPHAN_FIXTURE_H
#define STOWAGE_TESTS_ORPHAN_FIXTURE_H

#include "support.h"

#define NOINLINE __attribute__((noinline))

/* The bitwise complement of an address, which a scan does not recognize as a pointer. */
typedef uintptr_t hidden_pointer;

hidden_pointer allocate_hidden_block(stow_space *space, const char *label, size_t size);
char *decode_pointer(hidden_pointer block);

/* These store the address of a block plus `offset`: in the host variable `slot`, or in word `word` of block `from`. */
void store_pointer(void *volatile *slot, hidden_pointer block, ptrdiff_t offset);
void link_blocks(hidden_pointer from, size_t word, hidden_pointer to, ptrdiff_t offset);

void release_all_blocks(void);

/* Zeroes the stack below the caller's frame, to remove stale pointers. */
void clear_dead_stack(void);

/* These return the result of stow_print_orphans(), and its output. The string is valid until the next call. */
size_t count_orphans(void);
const char *capture_orphan_report(void);

/*
 * Creates a simulated device whose addresses fault on the host. It stores its bytes scrambled, because the scan would
 * otherwise treat the backing memory as a root.
 */
stow_space *create_opaque_device(stow_memory_type type);
extern _Atomic size_t opaque_bytes_read;
extern _Atomic int opaque_copy_fails;

#endif
