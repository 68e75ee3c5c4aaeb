/**
 * Status codes and error handling.
 *
 * A failure returns NULL or a status. A misuse is reported on stderr and aborts; with STOWAGE_ON_ERROR=continue it is
 * reported and returns its status. A failed call has no effect, with two exceptions: releasing a corrupt block still
 * releases it, and a copy, fill or conversion that fails in the space may have written part of its destination.
 */
#ifndef STOWAGE_ERROR_H
#define STOWAGE_ERROR_H

#include <stowage/base.h>

STOW_BEGIN_DECLS

typedef enum stow_status {
    STOW_OK = 0,

    /* Failures. */
    STOW_ERR_NOMEM = 1,       /**< The space is full, or a limit would be exceeded. */
    STOW_ERR_OVERFLOW = 2,    /**< A size or count is too large to represent. */
    STOW_ERR_INVALID = 3,     /**< An argument is invalid. */
    STOW_ERR_UNAVAILABLE = 4, /**< The space is unsupported in this process, or has shut down. */
    STOW_ERR_BACKEND = 5,     /**< The device runtime returned an error. */
    STOW_ERR_IO = 6,          /**< A file could not be written. */

    /* Misuse. */
    STOW_ERR_FOREIGN = 7,  /**< Stowage does not track the pointer. */
    STOW_ERR_INTERIOR = 8, /**< The pointer is inside a block, not at its start. */
    STOW_ERR_RELEASED = 9, /**< The block was already released. */
    STOW_ERR_CORRUPT = 10, /**< A header or guard was overwritten. */
    STOW_ERR_BOUNDS = 11   /**< An index, copy or view is out of bounds. */
} stow_status;

/** Returns the status of this thread's last failed call. A successful call does not reset it. */
STOW_API stow_status stow_last_error(void);

/** Returns the message of this thread's last failed call, or "". It is valid until this thread's next failure. */
STOW_API const char *stow_last_message(void);

/** Returns the name of `status` as a static string, such as "STOW_ERR_NOMEM". Never NULL. */
STOW_API const char *stow_status_name(stow_status status);

/**
 * Installs `handler` in place of the default misuse and out-of-memory reports and the abort. NULL restores the default.
 *
 * `handler` runs with no lock held, and may call Stowage. It runs on the failing thread, or on a library thread for a
 * fault in a GPU kernel. If it returns, the failing call returns `status`. It may also exit by longjmp or an exception.
 * After 64 calls that have not returned, each deeper on the stack than the last, it is assumed to be recursing and is
 * bypassed.
 */
STOW_API void stow_set_error_handler(void (*handler)(stow_status status, const char *message, void *context),
                                     void *context);

STOW_END_DECLS

#endif
