/* An assertion for programs that run without Check, and for their children and threads. */
#ifndef STOWAGE_TESTS_CHECK_MACRO_H
#define STOWAGE_TESTS_CHECK_MACRO_H

#include <stdio.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define CHECK(condition)                                                                                     \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            dprintf(STDERR_FILENO, "%s:%d: '%s' is false; last error: %s\n", __FILE__, __LINE__, #condition, \
                    stow_last_message());                                                                    \
            abort();                                                                                         \
        }                                                                                                    \
    } while (0)

#endif
