/** Interning of labels and file names that are built at run time. */
#ifndef STOWAGE_INTERN_H
#define STOWAGE_INTERN_H

#include <stowage/error.h>

STOW_BEGIN_DECLS

/**
 * Returns a read-only copy of `text` that is valid until exit. Equal strings share one copy.
 *
 * A label or file name in writable memory is compared on every allocation, because it may have changed. An interned
 * string is identified by its address, like a literal. It is never freed, so intern a bounded number of strings.
 *
 * @return The copy, or NULL: STOW_ERR_NOMEM, or STOW_ERR_INVALID if `text` is NULL.
 */
STOW_API const char *stow_intern(const char *text);

STOW_END_DECLS

#endif
