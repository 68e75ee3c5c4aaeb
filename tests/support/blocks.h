/* Helpers that fill, verify and query blocks in any space. They are thread-safe, and cheap enough for loops. */
#ifndef STOWAGE_TESTS_BLOCKS_H
#define STOWAGE_TESTS_BLOCKS_H

#include <stowage/stowage.h>

STOW_BEGIN_DECLS

/* Writes bytes that depend on `seed` and the offset. A shorter pattern is a prefix of a longer one. */
void fill_pattern(void *ptr, size_t size, unsigned seed);

/* Allocates a block and calls fill_pattern() on it. */
void *allocate_filled_block(stow_space *space, const char *label, size_t size, unsigned seed);

#define assert_filled(ptr, size, seed) assert_filled_at(ptr, size, seed, __FILE__, __LINE__)
#define assert_all_bytes(ptr, size, byte) assert_all_bytes_at(ptr, size, byte, __FILE__, __LINE__)

/* Asserts that `space` has `bytes` live bytes in `count` blocks. */
#define assert_live(space, bytes, count) assert_live_at(space, bytes, count, __FILE__, __LINE__)

/* Each of these fails the test if the underlying Stowage call fails. */
stow_record get_record(const void *ptr);
stow_usage get_usage(const stow_space *space);
stow_usage get_label_usage(const stow_space *space, const char *label);

void assert_filled_at(const void *ptr, size_t size, unsigned seed, const char *file, int line);
void assert_all_bytes_at(const void *ptr, size_t size, int byte, const char *file, int line);
void assert_live_at(const stow_space *space, size_t bytes, size_t count, const char *file, int line);

STOW_END_DECLS

#endif
