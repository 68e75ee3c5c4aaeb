#include <stowage/intern.h>

#include "support.h"

TEST(intern_returns_one_persistent_copy_for_equal_strings)
{
    char buffer[] = "halo";
    const char *copy = stow_intern(buffer);
    buffer[0] = 'H';
    ck_assert_str_eq(copy, "halo");
    ck_assert_ptr_eq(stow_intern("halo"), copy);
    ck_assert_str_eq(stow_intern(buffer), "Halo");
    ck_assert_str_eq(stow_intern(""), "");
}

TEST(intern_preserves_many_and_long_strings)
{
    static char string[300000];
    const char *first = stow_intern("label 0");
    for (int i = 0; i < 20000; i++)
        stow_intern(stow_labelf("label %d", i));
    memset(string, 'x', sizeof string - 1);
    ck_assert(strcmp(stow_intern(string), string) == 0);
    ck_assert_ptr_eq(stow_intern("label 0"), first);
}

TEST(interned_string_is_valid_as_label_and_file)
{
    const char *string = stow_intern("solver+0x10");
    for (int i = 0; i < 3; i++) {
        stow_record record;
        void *data = stow_alloc_at(stow_host(), string, 8, string, 0);
        ck_assert(stow_lookup(data, &record));
        ck_assert_str_eq(record.label, string);
        ck_assert_str_eq(record.site, string);
        stow_release(data);
    }
}

TEST(intern_rejects_null)
{
    ck_assert_ptr_null(stow_intern(NULL));
    ck_assert_int_eq(stow_last_error(), STOW_ERR_INVALID);
}
