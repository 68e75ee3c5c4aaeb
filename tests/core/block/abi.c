/* Values that compiled programs and other languages' bindings depend on. */
#include "support.h"

#include <stdio.h>

TEST(status_codes_have_stable_numbers_and_names)
{
    static const char *const names[] = {
        "STOW_OK",          "STOW_ERR_NOMEM",  "STOW_ERR_OVERFLOW", "STOW_ERR_INVALID",  "STOW_ERR_UNAVAILABLE",
        "STOW_ERR_BACKEND", "STOW_ERR_IO",     "STOW_ERR_FOREIGN",  "STOW_ERR_INTERIOR", "STOW_ERR_RELEASED",
        "STOW_ERR_CORRUPT", "STOW_ERR_BOUNDS",
    };
    for (size_t i = 0; i < COUNT(names); i++)
        ck_assert_str_eq(stow_status_name((stow_status)i), names[i]);
    ck_assert_ptr_nonnull(stow_status_name((stow_status)-1));
    ck_assert_ptr_nonnull(stow_status_name((stow_status)1000));
}

TEST(library_version_matches_headers)
{
    ck_assert_str_eq(stow_version(),
                     stow_labelf("%d.%d.%d", STOW_VERSION_MAJOR, STOW_VERSION_MINOR, STOW_VERSION_PATCH));
}
