/** The effective values of the STOWAGE_ environment variables, which the library reads once. */
#ifndef STOWAGE_SETTINGS_H
#define STOWAGE_SETTINGS_H

#include <stowage/base.h>

STOW_BEGIN_DECLS

/** The library owns the strings, which are valid until exit. */
typedef struct stow_setting {
    const char *name;
    const char *value; /**< The user's value if it was valid, otherwise the default. */
    const char *default_value;
    const char *meaning;
} stow_setting;

/**
 * Writes the setting at the zero-based `index` to `out`. Returns 1, or 0 if `index` is out of range or `out` is NULL.
 */
STOW_API int stow_setting_get(size_t index, stow_setting *out);

STOW_END_DECLS

#endif
