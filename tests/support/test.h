/*
 * Self-registering tests. Each runs in a separate process, and fails if it leaks a block. Check's environment
 * variables apply: CK_RUN_CASE selects the tests of one file or space, and CK_VERBOSITY=verbose lists the tests.
 */
#ifndef STOWAGE_TESTS_TEST_H
#define STOWAGE_TESTS_TEST_H

#include <check.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

STOW_BEGIN_DECLS

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Sanitizers replace malloc, and their shadow memory adds to the RSS. */
#ifdef STOW_TEST_SANITIZED
#define UNDER_SANITIZER 1
#else
#define UNDER_SANITIZER 0
#endif

enum test_kind {
    TEST_KIND_PLAIN,
    TEST_KIND_SPACE,
    TEST_KIND_SCENARIO
};

void register_test(const TTest *test, enum test_kind kind, size_t iteration_count);
const char *get_scenario_argument(void);

#define TEST_DEFINE(name, kind, iteration_count, parameters, arguments) \
    static void name##_body parameters;                                 \
    START_TEST(name)                                                    \
    {                                                                   \
        name##_body arguments;                                          \
    }                                                                   \
    END_TEST                                                            \
    __attribute__((constructor)) static void name##_register(void)      \
    {                                                                   \
        register_test(name, kind, iteration_count);                     \
    }                                                                   \
    static void name##_body parameters

/* Runs once. */
#define TEST(name) TEST_DEFINE(name, TEST_KIND_PLAIN, 1, (void), ())

/* Runs once for each element of `table`, with its index in `row`. */
#define TEST_EACH(name, table) TEST_DEFINE(name, TEST_KIND_PLAIN, COUNT(table), (int row), (_i))

/* Runs once for each `space` under test: see spaces.h. */
#define SPACE_TEST(name) TEST_DEFINE(name, TEST_KIND_SPACE, 1, (stow_space * space), (get_space_under_test(_i)))

/*
 * Defines the body of a new process: see RUN() in process.h. The body may use assertions, and receives the string
 * `argument`. To run a scenario manually: PROGRAM --scenario NAME ARGUMENT.
 */
#define SCENARIO(name) \
    TEST_DEFINE(name, TEST_KIND_SCENARIO, 1, (const char *argument __attribute__((unused))), (get_scenario_argument()))

/* The exit status of a scenario whose assertion failed. */
#define SCENARIO_FAILED 99

/* Like ck_assert(), which writes to a file on success, but with no cost on success. For loops and threads. */
#define REQUIRE(condition)                                                                  \
    do {                                                                                    \
        if (!(condition))                                                                   \
            ck_abort_msg("'%s' is false; last error: %s", #condition, stow_last_message()); \
    } while (0)

#define assert_status(actual, expected) assert_status_at(actual, expected, #actual, __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, STOW_OK)

/* Asserts that `call` returns NULL and sets the last error to `expected`. */
#define assert_returns_null(call, expected)         \
    do {                                            \
        ck_assert_ptr_null(call);                   \
        assert_status(stow_last_error(), expected); \
    } while (0)

#define assert_contains(text, substring) assert_string_at(text, substring, STRING_CONTAINS, __FILE__, __LINE__)
#define assert_not_contains(text, substring) assert_string_at(text, substring, STRING_NOT_CONTAINS, __FILE__, __LINE__)

/* Matches all of `text` against the fnmatch() pattern `glob`, in which a backslash is a literal character. */
#define assert_matches(text, glob) assert_string_at(text, glob, STRING_MATCHES, __FILE__, __LINE__)

enum string_assertion {
    STRING_CONTAINS,
    STRING_NOT_CONTAINS,
    STRING_MATCHES
};

void assert_status_at(stow_status actual, stow_status expected, const char *call, const char *file, int line);
void assert_string_at(const char *text, const char *substring, enum string_assertion assertion, const char *file,
                      int line);
size_t count_occurrences(const char *text, const char *substring);

/* Returns the next pseudo-random number of the sequence that the initial `*state` determines. */
uint64_t generate_random(uint64_t *state);

STOW_END_DECLS

#endif
