#include "test.h"

#include <fnmatch.h>

/* Check rejects messages over 4 KiB. */
#define EXCERPT "%.1500s"

void assert_status_at(stow_status actual, stow_status expected, const char *call, const char *file, int line)
{
    if (actual != expected)
        _ck_assert_failed(file, line, call, "%s is %s, not %s; last error: " EXCERPT, call, stow_status_name(actual),
                          stow_status_name(expected), stow_last_message());
}

void assert_string_at(const char *text, const char *substring, enum string_assertion assertion, const char *file,
                      int line)
{
    static const char *const expectations[] = {"contain", "not contain", "match"};
    int is_satisfied = assertion == STRING_MATCHES
                           ? fnmatch(substring, text, FNM_NOESCAPE) == 0
                           : (strstr(text, substring) != NULL) == (assertion == STRING_CONTAINS);
    if (!is_satisfied)
        _ck_assert_failed(file, line, substring, "this text:\n" EXCERPT "\nshould %s:\n" EXCERPT, text,
                          expectations[assertion], substring);
}

size_t count_occurrences(const char *text, const char *substring)
{
    size_t count = 0;
    for (text = strstr(text, substring); text; text = strstr(text + strlen(substring), substring))
        count++;
    return count;
}

/* A 64-bit linear congruential generator. Its high bits, which are more random, are XORed into the low bits. */
uint64_t generate_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ (*state >> 32);
}
