/* Helpers for the fuzz targets. They use none of the code under test. */
#ifndef STOWAGE_TESTS_FUZZ_PROPERTIES_H
#define STOWAGE_TESTS_FUZZ_PROPERTIES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "check_macro.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Stores the character at `text` in `*code`, and returns its length, or 0 for invalid UTF-8. */
size_t decode_reference_utf8(const char *text, uint32_t *code);

/* True for valid UTF-8 with no control characters except newlines, and no bidirectional or line separator characters.
 */
bool is_terminal_safe(const char *text);

size_t count_byte(const char *text, char byte);

/* Returns `text` with its case inverted and whitespace around it. The caller frees the result. */
char *swap_case_and_pad(const char *text);

/* Returns `text` without surrounding whitespace. The caller frees the result. */
char *strip_whitespace(const char *text);

#endif
