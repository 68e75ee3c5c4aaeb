#include "support.h"
#include "team.h"

#include <stdio.h>

static void *allocate_host_block(const char *label)
{
    return stow_alloc(stow_host(), label, 8);
}

TEST(labels_and_sites_are_copied_from_caller_buffers)
{
    char label[16];
    char file[16];
    void *blocks[9];
    for (int i = 0; i < 9; i++) {
        snprintf(label, sizeof label, "level %d", i / 3);
        snprintf(file, sizeof file, "part%d.c", i % 3);
        blocks[i] = stow_alloc_at(stow_host(), label, 8, file, 7);
    }
    for (int i = 0; i < 9; i++) {
        ck_assert_str_eq(get_record(blocks[i]).label, stow_labelf("level %d", i / 3));
        ck_assert_str_eq(stow_header_of(blocks[i])->label, stow_labelf("level %d", i / 3));
        ck_assert_str_eq(get_record(blocks[i]).site, stow_labelf("part%d.c:7", i % 3));
        stow_release(blocks[i]);
    }
}

static const size_t label_lengths[] = {0, 1, 63, 64, 1023, 1024, 1025, 1026, 100000};

TEST_EACH(label_over_1024_bytes_is_truncated_with_ellipsis, label_lengths)
{
    size_t length = label_lengths[row];
    char *label = memset(calloc(length + 1, 1), 'x', length);
    void *blocks[] = {allocate_host_block(label), allocate_host_block(label),
                      allocate_host_block(stow_labelf("%s", label)), allocate_host_block("short")};
    stow_relabel(blocks[3], label);
    blocks[1] = stow_realloc(blocks[1], 5000);

    ck_assert_uint_eq(get_label_usage(NULL, label).live_count, COUNT(blocks));
    if (length > 1024)
        memcpy(label + 1021, "...", 4);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        ck_assert_str_eq(get_record(blocks[i]).label, label);
        stow_release(blocks[i]);
    }
    free(label);
}

TEST(label_may_contain_any_bytes)
{
    char label[256] = {0};
    for (int i = 0; i < 255; i++)
        label[i] = (char)(i + 1);
    void *block = allocate_host_block(label);

    ck_assert_mem_eq(get_record(block).label, label, sizeof label);
    stow_release(block);
}

TEST(null_label_defaults_to_site)
{
    void *unnamed = stow_alloc_at(stow_host(), NULL, 8, "mesh.c", 12);
    void *blank = stow_alloc_at(stow_host(), "", 8, "mesh.c", 12);

    ck_assert_str_eq(get_record(unnamed).label, "mesh.c:12");
    ck_assert_str_eq(get_record(blank).label, "");
    stow_release(unnamed);
    stow_release(blank);
}

#define CURRENT_SITE stow_labelf("%s:%d", __FILE__, __LINE__)

static void assert_site(void *block, const char *pattern)
{
    assert_matches(get_record(block).site, pattern);
    stow_release(block);
}

TEST(macros_record_caller_file_and_line)
{
    static char outside[8];
    stow_space *host = stow_host();
    assert_site(stow_alloc(host, "a", 8), CURRENT_SITE);
    assert_site(stow_calloc(host, "a", 1, 8), CURRENT_SITE);
    assert_site(stow_aligned_alloc(host, "a", 128, 8), CURRENT_SITE);
    assert_site(STOW_NEW(host, "a", int, 8), CURRENT_SITE);
    assert_site(stow_realloc(allocate_host_block("a"), 8), CURRENT_SITE);
    assert_site(stow_realloc_in(host, "a", NULL, 8), CURRENT_SITE);
    assert_site((stow_adopt(host, "a", outside, 8, NULL, NULL), outside), CURRENT_SITE);
}

TEST(functions_record_caller_module_and_offset)
{
    static char outside[8];
    const char *pattern = "*test-core+0x*";
    stow_space *host = stow_host();
    assert_site((stow_alloc)(host, "a", 8), pattern);
    assert_site((stow_calloc)(host, "a", 1, 8), pattern);
    assert_site((stow_aligned_alloc)(host, "a", 128, 8), pattern);
    assert_site((stow_array_alloc)(host, "a", 128, 1, 8), pattern);
    assert_site((stow_realloc)(allocate_host_block("a"), 8), pattern);
    assert_site((stow_realloc_in)(host, "a", NULL, 8), pattern);
    assert_site(((stow_adopt)(host, "a", outside, 8, NULL, NULL), outside), pattern);
    assert_site(stow_alloc_at(host, "a", 8, NULL, 0), pattern);

    void *first = (stow_alloc)(host, "a", 8);
    void *second = (stow_alloc)(host, "a", 8);
    ck_assert_str_ne(get_record(first).site, get_record(second).site);
    assert_ok((stow_release)((stow_retain)(first)));
    (stow_free)(first);
    (stow_free)(second);
}

TEST(site_with_line_0_is_file_name_only)
{
    assert_site(stow_alloc_at(stow_host(), "a", 8, "assemble()", 0), "assemble()");
}

TEST(truncated_site_preserves_line_number)
{
    static char file[100000];
    assert_site(stow_alloc_at(stow_host(), NULL, 8, memset(file, 'x', sizeof file - 1), 42), "*x*:42");
}

static void format_another_label(int thread)
{
    ck_assert_str_eq(stow_labelf("thread %d", thread), "thread 0");
}

TEST(formatted_label_is_valid_until_next_call_on_thread)
{
    const char *label = stow_labelf("level %d of %s", 3, "mesh");
    stow_release(allocate_host_block("other"));
    ck_assert_ptr_null(stow_space_get("unknown"));
    run_threads(1, format_another_label);

    ck_assert_str_eq(label, "level 3 of mesh");
    ck_assert_str_eq(stow_labelf("old %s", label), "old level 3 of mesh");
}

TEST(record_strings_stay_valid_while_other_labels_expire)
{
    void *block = stow_alloc_at(stow_host(), stow_labelf("survivor"), 8, "early.c", 1);
    stow_record record = get_record(block);
    for (int i = 0; i < 20000; i++)
        stow_release(stow_alloc_at(stow_host(), stow_labelf("passer %d", i), 8, "later.c", i));

    ck_assert_str_eq(record.label, "survivor");
    ck_assert_str_eq(record.site, "early.c:1");
    ck_assert_uint_eq(get_label_usage(NULL, "survivor").live_count, 1);
    assert_ok(stow_release(block));
}

static const char *const unsafe_labels[][2] = {
    {"%s%n%999999d", "\"%s%n%999999d\""},
    {"a\nstowage: forged", "\"a\\nstowage: forged\""},
    {"\033[2J\r\a\177", "\"\\x1b[2J\\r\\x07\\x7f\""},
    {"say \"hi\" \\n", "\"say \\\"hi\\\" \\\\n\""},
    {"\xc2\x9b[2J", "\"\\xc2\\x9b[2J\""},
    {"\xff\xc3", "\"\\xff\\xc3\""},
    {"Δp température", "\"Δp température\""},
};

TEST_EACH(unsafe_label_is_escaped_in_every_report, unsafe_labels)
{
    const char *escaped = unsafe_labels[row][1];
    char *block = allocate_host_block(unsafe_labels[row][0]);
    capture_reports();

    assert_contains(capture_record_listing(NULL, 0), escaped);
    assert_contains(capture_record_listing(NULL, 1), escaped);
    assert_contains(capture_leak_report(0), escaped);
    stow_release(block + 1);
    assert_contains(take_report(STOW_ERR_INTERIOR), escaped);
    assert_contains(stow_last_message(), escaped);
    stow_space_set_limit(stow_host(), 8);
    ck_assert_ptr_null(allocate_host_block(unsafe_labels[row][0]));
    ck_assert_uint_eq(count_occurrences(take_report(STOW_ERR_NOMEM), escaped), 2);
    stow_release(block);
}

TEST(unsafe_site_and_region_are_escaped_in_every_report)
{
    stow_region_push("\033[2J");
    char *block = stow_alloc_at(stow_host(), "a", 8, "\033[2J%n", 1);
    capture_reports();

    assert_not_contains(capture_record_listing(NULL, 1), "\033");
    assert_not_contains(capture_leak_report(0), "\033");
    stow_release_at(block + 1, "\033[2J%n", 2);
    assert_not_contains(take_report(STOW_ERR_INTERIOR), "\033");
    stow_release(block);
}

TEST(longest_escaped_label_does_not_truncate_report)
{
    char label[1025] = {0};
    char *block = stow_alloc_at(stow_host(), memset(label, 1, 1024), 8, "mesh.c", 1);
    capture_reports();

    stow_release_at(block + 1, "user.c", 2);
    const char *report = take_report(STOW_ERR_INTERIOR);
    assert_contains(report, "mesh.c:1");
    assert_contains(report, "user.c:2");
    assert_contains(capture_leak_report(0), "mesh.c:1");
    stow_release(block);
}

#define ASSERT_FORMATS_AS_PRINTF(...)                             \
    do {                                                          \
        char expected[512];                                       \
        snprintf(expected, sizeof expected, __VA_ARGS__);         \
        REQUIRE(strcmp(stow_labelf(__VA_ARGS__), expected) == 0); \
    } while (0)

TEST(formatted_label_matches_printf)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyzabcdefgh";
    uint64_t state = 1;
    for (int round = 0; round < 20000; round++) {
        uint64_t bits = generate_random(&state), number = bits >> bits % 64;
        const char *text = letters + bits % sizeof letters;
        number = round < 64 ? (uint64_t)1 << round : round % 2 ? number : 0 - number;
        ASSERT_FORMATS_AS_PRINTF("%s%ld", text, (long)number);
        ASSERT_FORMATS_AS_PRINTF("%zu %s.", (size_t)number, text);
        ASSERT_FORMATS_AS_PRINTF("%d/%u/%i/%zd", (int)number, (unsigned)number, round, (ssize_t)bits);
        ASSERT_FORMATS_AS_PRINTF("%d%% %03d %llx %.1f %s", round, round, 255ULL, 0.5, text);
    }
    ck_assert_str_eq(stow_labelf("%s!", stow_labelf("%d", 7)), "7!");
}
