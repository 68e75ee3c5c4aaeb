/* The parsing of settings from the environment. */
#include "support.h"

#include <stdio.h>

SCENARIO(leak_one_block)
{
    stow_alloc(stow_host(), "orphan", 8);
}

static const char *const boolean_values[][2] = {
    {"0", "1"},    {"off", "on"},        {"false", "true"},    {"no", "yes"},
    {"OFF", "On"}, {" False ", "\tYES"}, {"no\r", "true\r\n"}, {"0", ""},
};

TEST_EACH(boolean_setting_ignores_case_and_whitespace, boolean_values)
{
    assert_clean(RUN(leak_one_block, "", stow_labelf("STOWAGE_LEAKS=%s", boolean_values[row][0])));

    struct process_result run = RUN(leak_one_block, "", stow_labelf("STOWAGE_LEAKS=%s", boolean_values[row][1]));
    assert_contains(run.err, "orphan");
    assert_not_contains(run.err, "STOWAGE_LEAKS");
}

SCENARIO(trigger_misuse)
{
    stow_release(argument);
}

TEST(on_error_ignores_case_and_whitespace)
{
    assert_exit(RUN(trigger_misuse, "", "STOWAGE_ON_ERROR= Continue\r"), 0);
    assert_exit(RUN(trigger_misuse, "", "STOWAGE_ON_ERROR=ABORT"), ABORTED);
    assert_exit(RUN(trigger_misuse, "", "STOWAGE_ON_ERROR=carry on"), ABORTED);
}

TEST(exit_code_ignores_whitespace)
{
    assert_exit(RUN(leak_one_block, "", "STOWAGE_LEAK_EXIT_CODE= 255\r\n"), 255);
    assert_exit(RUN(leak_one_block, "", "STOWAGE_LEAK_EXIT_CODE=0"), 0);
}

/* Prints the largest allocation that the space `argument` allows, if that is under 16 GiB. */
SCENARIO(print_limit)
{
    static char anchor;
    stow_space_child(stow_host(), "mesh");
    get_test_space("test-device");
    capture_reports();

    size_t granted = 0;
    for (size_t step = 8192 * MIB; step > 0; step /= 2) {
        /* An adopted range is never accessed, so it need not be mapped. */
        void *unmapped = (void *)((uintptr_t)&anchor % 4096 + ((uintptr_t)1 << 40));
        if (stow_adopt(get_test_space(argument), "probe", unmapped, granted + step, NULL, NULL))
            continue;
        granted += step;
        stow_release(unmapped);
    }
    printf("%zu", granted);
}

static const char *const limits[][3] = {
    {"host=0", "host", "0"},
    {"host=1000", "host", "1000"},
    {"host=10B", "host", "10"},
    {"host=2K", "host", "2048"},
    {"host=2KiB", "host", "2048"},
    {"host=2KB", "host", "2000"},
    {"host=2kb", "host", "2000"},
    {"host=3m", "host", "3145728"},
    {"host=3MB", "host", "3000000"},
    {"host=4GiB", "host", "4294967296"},
    {"host=4gb", "host", "4000000000"},
    {"host=1.5G", "host", "1610612736"},
    {" HOST = 2 kib \r\n", "host", "2048"},
    {"cuda=60GiB, host=1K,", "host", "1024"},
    {"host=1K,test-device=2K", "test-device", "2048"},
    {"host/mesh=1K", "host/mesh", "1024"},
    {"host=1K", "host/mesh", "1024"},
    {"host/mesh=1K", "host", "17179869183"},
    {"host=1TiB", "host", "17179869183"},
};

TEST_EACH(limit_accepts_binary_and_decimal_units, limits)
{
    struct process_result run = RUN(print_limit, limits[row][1], stow_labelf("STOWAGE_LIMIT=%s", limits[row][0]));
    assert_clean(run);
    ck_assert_str_eq(run.out, limits[row][2]);
}

SCENARIO(list_settings)
{
    stow_release(stow_alloc(stow_host(), "grid", 8));
    stow_setting setting;
    memset(&setting, 0xff, sizeof setting);
    for (size_t i = 0; stow_setting_get(i, &setting); i++) {
        ck_assert(*setting.meaning);
        if (*argument || strcmp(setting.value, setting.default_value) != 0)
            printf("%s=%s;", setting.name, setting.value);
    }
}

static const char *const invalid_settings[][2] = {
    {"STOWAGE_LEAKS", "maybe"},
    {"STOWAGE_LEAKS", "2"},
    {"STOWAGE_POOL", "o ff"},
    {"STOWAGE_HUGE_PAGES", "%s%n"},
    {"STOWAGE_ON_ERROR", "cont"},
    {"STOWAGE_LEAK_EXIT_CODE", "256"},
    {"STOWAGE_LEAK_EXIT_CODE", "-1"},
    {"STOWAGE_LEAK_EXIT_CODE", "3x"},
    {"STOWAGE_LEAK_RANKS", "0;1"},
    {"STOWAGE_LEAK_RANKS", "8-"},
    {"STOWAGE_LEAK_RANKS", "11-8"},
    {"STOWAGE_CACHE", "lots"},
    {"STOWAGE_CACHE", "-1"},
    {"STOWAGE_CACHE", "4 gigs"},
    {"STOWAGE_CACHE", "1,5G"},
    {"STOWAGE_CACHE", "99999999999999999999"},
    {"STOWAGE_CACHE", "99999999999T"},
    {"STOWAGE_LIMIT", "4GiB"},
    {"STOWAGE_LIMIT", "host="},
    {"STOWAGE_LIMIT", "=1K"},
    {"STOWAGE_LIMIT", "host=1,cuda=much"},
};

TEST_EACH(invalid_value_warns_once_and_uses_default, invalid_settings)
{
    struct process_result run =
        RUN(list_settings, "", stow_labelf("%s=%s", invalid_settings[row][0], invalid_settings[row][1]));

    assert_exit(run, 0);
    assert_contains(run.err, invalid_settings[row][0]);
    assert_contains(run.err, invalid_settings[row][1]);
    ck_assert_uint_eq(count_occurrences(run.err, "\n"), 1);
    ck_assert_str_eq(run.out, "");
}

TEST(unknown_setting_warns_once)
{
    struct process_result run = RUN(list_settings, "", "STOWAGE_LEAK=off", "STOWAGE_LEAKSS=off", "STOWAGEX=1");

    assert_matches(run.err, "stowage: *STOWAGE_LEAK[!S]*\nstowage: *STOWAGE_LEAKSS*\n");
    ck_assert_uint_eq(count_occurrences(run.err, "\n"), 2);
    ck_assert_str_eq(run.out, "");
}

TEST(unsafe_or_huge_value_is_escaped_in_warning)
{
    static char setting[100000] = "STOWAGE_POOL=\033[2J\n";
    memset(setting + strlen(setting), 'x', sizeof setting - 100);
    struct process_result run = RUN(list_settings, "", setting, "STOWAGE_\033[2J=1");

    assert_exit(run, 0);
    assert_not_contains(run.err, "\033");
    ck_assert_uint_eq(count_occurrences(run.err, "\n"), 2);
}

TEST(setting_get_returns_effective_values)
{
    static const char *const names[] = {"LEAKS", "LEAK_EXIT_CODE", "LEAK_RANKS", "SUPPRESS", "ON_ERROR",
                                        "POOL",  "CACHE",          "HUGE_PAGES", "LIMIT"};
    const char *listed = RUN(list_settings, "all").out;
    for (size_t i = 0; i < COUNT(names); i++)
        assert_contains(listed, stow_labelf("STOWAGE_%s=", names[i]));

    ck_assert_str_eq(RUN(list_settings, "", "STOWAGE_CACHE=3MB").out, "STOWAGE_CACHE=3MB;");
    ck_assert_int_eq(stow_setting_get(SIZE_MAX, &(stow_setting){0}), 0);
}

SCENARIO(change_settings_late)
{
    stow_alloc(stow_host(), "orphan", 8);
    setenv("STOWAGE_LEAKS", "off", 1);
    /* Programs that set their process title overwrite the environment's strings. */
    char *patterns = getenv("STOWAGE_SUPPRESS");
    REQUIRE(patterns != NULL);
    patterns[0] = '*';
}

TEST(settings_are_read_once)
{
    assert_contains(RUN(change_settings_late, "", "STOWAGE_SUPPRESS=x").err, "orphan");
}

/* Releases 64 blocks of `argument` bytes, and prints the bytes that the space still reserves. */
SCENARIO(print_cache_size)
{
    struct mock *mock = create_mock("counted", (struct mock_options){.type = STOW_MEMORY_DEVICE});
    void *blocks[64];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(get_mock_space(mock), "scratch", strtoull(argument, NULL, 10));
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    printf("%zu in %zu calls", get_mock_allocated_bytes(mock), get_mock_call_count(mock, MOCK_ALLOCATE));
}

TEST(disabled_pool_calls_space_for_each_block)
{
    ck_assert_str_eq(RUN(print_cache_size, "0", "STOWAGE_POOL=off").out, "0 in 64 calls");
    ck_assert_str_eq(RUN(print_cache_size, "1000000", "STOWAGE_POOL=off").out, "0 in 64 calls");
}

static size_t measure_cached_bytes(const char *size, const char *setting)
{
    struct process_result run = RUN(print_cache_size, size, setting);
    assert_clean(run);
    return strtoull(run.out, NULL, 10);
}

TEST(cache_setting_bounds_released_large_blocks)
{
    ck_assert_uint_gt(measure_cached_bytes("1000000", "STOWAGE_CACHE=6M"), 4 * MIB);
    ck_assert_uint_le(measure_cached_bytes("1000000", "STOWAGE_CACHE=6M"), 6 * MIB);
    ck_assert_uint_eq(measure_cached_bytes("1000000", "STOWAGE_CACHE=0"), 0);
}

TEST(cache_setting_bounds_released_small_blocks)
{
    ck_assert_uint_le(measure_cached_bytes("200000", "STOWAGE_CACHE=6M"), 6 * MIB);
    ck_assert_uint_lt(measure_cached_bytes("200000", "STOWAGE_CACHE=6M"),
                      measure_cached_bytes("200000", "STOWAGE_CACHE=1G"));
    ck_assert_uint_eq(measure_cached_bytes("200000", "STOWAGE_CACHE=0"), 0);
}

/* Prints the kernel's VmFlags for the mapping that contains a block. "hg" means MADV_HUGEPAGE. */
SCENARIO(show_mapping_flags)
{
    size_t size = strtoull(argument, NULL, 10);
    char *block = stow_alloc(stow_host(), "grid", size);
    uintptr_t middle = (uintptr_t)block + size / 2;
    FILE *maps = fopen("/proc/self/smaps", "r");
    REQUIRE(maps != NULL);

    char line[1024];
    int inside = 0;
    while (fgets(line, sizeof line, maps)) {
        char *rest = NULL;
        uintptr_t start = strtoull(line, &rest, 16);
        if (*rest == '-')
            inside = start <= middle && middle < strtoull(rest + 1, NULL, 16);
        else if (inside && strncmp(line, "VmFlags", 7) == 0)
            fputs(line, stdout);
    }
    fclose(maps);
    stow_release(block);
}

#if HAVE_HUGE_PAGES
TEST(huge_pages_are_requested_only_for_large_host_blocks)
{
    assert_contains(RUN(show_mapping_flags, "40000000", "STOWAGE_HUGE_PAGES=on").out, " hg");
    assert_not_contains(RUN(show_mapping_flags, "1000", "STOWAGE_HUGE_PAGES=on").out, " hg");
    assert_not_contains(RUN(show_mapping_flags, "40000000", "STOWAGE_HUGE_PAGES=off").out, " hg");
}
#endif

SCENARIO(set_environment_before_first_call)
{
    setenv("STOWAGE_LEAK_EXIT_CODE", "7", 1);
    setenv("STOWAGE_DUMP_SIGNAL", "USR2", 1);
    stow_alloc(stow_host(), "orphan", 8);
    REQUIRE(signal(SIGUSR2, SIG_IGN) != SIG_DFL);
}

TEST(setenv_before_first_call_takes_effect)
{
    assert_exit(RUN(set_environment_before_first_call, ""), 7);
}
