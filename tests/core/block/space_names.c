#include "support.h"

TEST(space_get_ignores_case_and_whitespace)
{
    stow_space *custom_space = get_mock_space(create_mock("HBM", (struct mock_options){.type = STOW_MEMORY_HOST}));
    stow_space *child = stow_space_child(stow_host(), "Mesh");

    ck_assert_str_eq(stow_space_name(stow_host()), "host");
    ck_assert_ptr_eq(stow_space_get("host"), stow_host());
    ck_assert_ptr_eq(stow_space_get(" \tHoSt\r\n"), stow_host());
    ck_assert_ptr_eq(stow_space_get("hbm "), custom_space);
    ck_assert_ptr_eq(stow_space_get("HOST/mesh"), child);
}

static const char *const unknown_names[] = {
    "",
    " ",
    "hots",
    "host:1",
    "ho st",
    "omp:",
    "omp:-1",
    "omp:x",
    "cuda:1x",
    "omp-pinned",
    "host/none",
    "%s%n",
    "omp:99999999999999999999",
    "../omp",
};

TEST_EACH(space_get_reports_unknown_name, unknown_names)
{
    assert_returns_null(stow_space_get(unknown_names[row]), STOW_ERR_INVALID);
    if (strlen(unknown_names[row]) > 1)
        assert_contains(stow_last_message(), unknown_names[row]);
}

TEST(space_get_rejects_null_or_huge_name)
{
    static char name[100000];
    memset(name, 'x', sizeof name - 1);
    assert_returns_null(stow_space_get(name), STOW_ERR_INVALID);
    assert_returns_null(stow_space_get(NULL), STOW_ERR_INVALID);
}

static const char *const absent_devices[] = {
    "omp:999",         "cuda:999",       "CUDA-Managed:999", "cuda-pinned:999",  "hip:999",
    "hip-managed:999", "hip-pinned:999", "sycl:999",         "sycl-managed:999", "sycl-pinned:999",
};

TEST_EACH(absent_device_is_unavailable_with_cause, absent_devices)
{
    assert_returns_null(stow_space_get(absent_devices[row]), STOW_ERR_UNAVAILABLE);
    assert_matches(stow_last_message(), "*999*: ?*");
}

static const char *const kinds[] = {"device", "managed", "pinned"};

TEST_EACH(memory_type_name_returns_matching_space_or_null, kinds)
{
    stow_space *space = stow_space_get(kinds[row]);
    if (space)
        ck_assert_str_eq(stow_memory_type_name(stow_space_type(space)), kinds[row]);
    else
        assert_status(stow_last_error(), STOW_ERR_UNAVAILABLE);
}

TEST(null_space_is_rejected_where_required)
{
    ck_assert_ptr_null(stow_space_name(NULL));
    ck_assert_int_eq(stow_space_type(NULL), STOW_MEMORY_NONE);
    ck_assert_uint_eq(stow_space_alignment(NULL), 0);
    assert_returns_null(stow_alloc(NULL, "grid", 8), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "grid");
    assert_returns_null(stow_calloc(NULL, "grid", 1, 8), STOW_ERR_INVALID);
    assert_returns_null(stow_aligned_alloc(NULL, "grid", 64, 8), STOW_ERR_INVALID);
    assert_returns_null(stow_space_allocate(NULL, 8), STOW_ERR_INVALID);
    assert_returns_null(stow_space_child(NULL, "mesh"), STOW_ERR_INVALID);
    assert_status(stow_space_set_limit(NULL, 8), STOW_ERR_INVALID);
    assert_status(stow_space_trim(NULL), STOW_ERR_INVALID);
}

TEST(child_name_includes_parent_and_child_is_created_once)
{
    char name[] = "mesh";
    stow_space *child = stow_space_child(stow_host(), name);
    name[0] = '?';

    ck_assert_str_eq(stow_space_name(child), "host/mesh");
    ck_assert_ptr_eq(stow_space_child(stow_host(), "mesh"), child);
    ck_assert_str_eq(stow_space_name(stow_space_child(child, "mesh")), "host/mesh/mesh");
}

#define LONGEST_NAME "123456789-123456789-123456789-123456789-123456789-123456789-123"

static const char *const invalid_names[] = {
    NULL, "", "a/b", "a,b", "a=b", "a\nb", "a\033[2Jb", "a\177b", (LONGEST_NAME "4"),
};

TEST_EACH(child_rejects_invalid_name, invalid_names)
{
    assert_returns_null(stow_space_child(stow_host(), invalid_names[row]), STOW_ERR_INVALID);
    assert_not_contains(stow_last_message(), "\033");
}

TEST(children_nest_15_levels)
{
    stow_space *space = stow_host();
    for (int generation = 0; generation < 15; generation++)
        space = stow_space_child(space, LONGEST_NAME);

    void *block = stow_alloc(space, "deep", 10);
    assert_live(stow_host(), 10, 1);
    ck_assert_ptr_eq(stow_space_get(stow_space_name(space)), space);
    assert_returns_null(stow_space_child(space, "more"), STOW_ERR_INVALID);
    stow_release(block);
}

TEST(thousand_children_have_separate_usage)
{
    static void *blocks[1000];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_space_child(stow_host(), stow_labelf("%zu", i)), "patch", i);
    assert_live(stow_host(), 499500, 1000);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        assert_live(stow_space_get(stow_labelf("host/%zu", i)), i, 1);
        stow_release(blocks[i]);
    }
}

TEST(memory_types_are_ordered_and_round_trip_as_strings)
{
    static const char *const names[] = {"none", "unregistered", "host", "pinned", "managed", "device"};
    stow_memory_type type = STOW_MEMORY_NONE;
    for (size_t i = 0; i < COUNT(names); i++) {
        ck_assert_str_eq(stow_memory_type_name((stow_memory_type)i), names[i]);
        assert_ok(stow_memory_type_parse(names[i], &type));
        ck_assert_uint_eq(type, i);
    }
    assert_ok(stow_memory_type_parse(" PinneD\r\n", &type));
    ck_assert_int_eq(type, STOW_MEMORY_PINNED);

    ck_assert_str_eq(stow_memory_type_name((stow_memory_type)6), "invalid");
    ck_assert_str_eq(stow_memory_type_name((stow_memory_type)-1), "invalid");
    assert_status(stow_memory_type_parse("pin", &type), STOW_ERR_INVALID);
    assert_status(stow_memory_type_parse(NULL, &type), STOW_ERR_INVALID);
    assert_status(stow_memory_type_parse("host", NULL), STOW_ERR_INVALID);
    ck_assert_int_eq(type, STOW_MEMORY_PINNED);
}

static const char *const invalid_runtime_names[] = {NULL, "", "host", "device", "sycl:0"};

TEST_EACH(space_of_queue_requires_runtime_name, invalid_runtime_names)
{
    assert_returns_null(stow_space_of_queue(invalid_runtime_names[row], "a queue", 0), STOW_ERR_INVALID);
}
