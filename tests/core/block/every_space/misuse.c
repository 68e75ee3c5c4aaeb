/* With an error handler installed, a misuse returns its status and changes nothing. */
#include "sizes.h"

static void assert_every_call_fails(void *ptr, stow_status status)
{
    capture_reports();
    assert_status(stow_release(ptr), status);
    take_report(status);
    assert_returns_null(stow_retain(ptr), status);
    take_report(status);
    assert_returns_null(stow_realloc(ptr, 10), status);
    take_report(status);
    assert_returns_null(stow_realloc_in(stow_host(), "moved", ptr, 10), status);
    take_report(status);
    assert_status(stow_relabel(ptr, "other"), status);
    take_report(status);
    assert_status(stow_keep(ptr), status);
    take_report(status);
    assert_status(stow_check(ptr), status);
    take_report(status);
}

SPACE_TEST(interior_pointer_is_reported_with_block)
{
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (sizes[i] < 2)
            continue;
        char *block = stow_alloc(space, "grid", sizes[i]);
        assert_every_call_fails(block + 1, STOW_ERR_INTERIOR);
        stow_free(block + sizes[i] - 1);

        const char *report = take_report(STOW_ERR_INTERIOR);
        assert_contains(report, "\"grid\"");
        assert_contains(report, stow_space_name(space));
        ck_assert_uint_eq(get_record(block).refs, 1);
        assert_ok(stow_release(block));
    }
}

SPACE_TEST(double_release_is_reported_and_preserves_other_blocks)
{
    capture_reports();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *block = stow_alloc(space, "grid", sizes[i]);
        assert_ok(stow_release(block));

        /* Memory that was returned directly to the space is no longer tracked. */
        stow_status status = get_usage(space).reserved_bytes ? STOW_ERR_RELEASED : STOW_ERR_FOREIGN;
        assert_every_call_fails(block, status);
        assert_live(space, 0, 0);

        void *first = stow_alloc(space, "first", sizes[i]);
        void *second = stow_alloc(space, "second", sizes[i]);
        ck_assert_ptr_ne(first, second);
        stow_release(first);
        stow_release(second);
        assert_ok(stow_space_trim(space));
    }
}

SPACE_TEST(foreign_pointer_is_reported_without_dereference)
{
    char *raw = stow_space_allocate(space, 1000);
    assert_every_call_fails(raw, STOW_ERR_FOREIGN);
    assert_every_call_fails(raw + 256, STOW_ERR_FOREIGN);
    stow_space_deallocate(space, raw, 1000);
}

SPACE_TEST(free_reports_pointer_just_outside_block)
{
    char *block = stow_alloc(space, "grid", 100);
    capture_reports();

    stow_free(block + 100);
    stow_free(block - 8);
    ck_assert_uint_eq(get_report_count(), 2);
    assert_ok(stow_release(block));
}
