/* The output of stow_print_records() and stow_leaks_since(). */
#include "support.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* Passed to stow_keep() at the end, so that the tests need not release them. */
static void *blocks[4];

static void allocate_sample(void)
{
    blocks[0] = stow_alloc_at(stow_host(), "halo", 32, "halo.c", 41);
    blocks[1] = stow_alloc_at(stow_host(), "halo", 64, "halo.c", 52);
    blocks[2] = stow_retain(stow_alloc_at(stow_host(), "matrix", 1536 * KIB, "fem.c", 7));
    blocks[3] = stow_alloc_at(get_test_space("test-device"), "field", 4096, "gpu.c", 3);
}

static void keep_sample(void)
{
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_keep(blocks[i]);
}

TEST(summary_listing_totals_by_space_and_label)
{
    allocate_sample();
    keep_sample();
    assert_matches(capture_record_listing(NULL, 0), "stowage: live in all spaces\n"
                                                    "  1.5 MiB = 1572864 bytes in 1 block: \"matrix\" (host)\n"
                                                    "  4.0 KiB = 4096 bytes in 1 block: \"field\" (test-device)\n"
                                                    "  96 bytes in 2 blocks: \"halo\" (host)\n"
                                                    "  total: 1.5 MiB = 1577056 bytes in 4 blocks\n");
    assert_not_contains(capture_record_listing(stow_host(), 0), "field");
}

TEST(detailed_listing_shows_address_size_references_label_and_site)
{
    static const char *const lines[] = {
        "\"halo\" (host, 32 bytes), 1 reference, kept, allocated at halo.c:41",
        "\"halo\" (host, 64 bytes), 1 reference, kept, allocated at halo.c:52",
        "\"matrix\" (host, 1.5 MiB = 1572864 bytes), 2 references, kept, allocated at fem.c:7",
        "\"field\" (test-device, 4.0 KiB = 4096 bytes), 1 reference, kept, allocated at gpu.c:3",
    };
    allocate_sample();
    keep_sample();
    const char *text = capture_record_listing(NULL, 1);

    for (size_t i = 0; i < COUNT(blocks); i++)
        assert_contains(text, stow_labelf("\n  %p: %s, step 0\n", blocks[i], lines[i]));
    assert_matches(text, "*\n  total: 1.5 MiB = 1577056 bytes in 4 blocks\n");
}

TEST(listing_is_never_truncated)
{
    for (int i = 0; i < 5000; i++)
        stow_keep(stow_alloc(stow_host(), stow_labelf("patch %d", i), 8));
    ck_assert_uint_eq(count_occurrences(capture_record_listing(NULL, 1), "\"patch "), 5000);
    ck_assert_uint_eq(count_occurrences(capture_record_listing(NULL, 0), "\"patch "), 5000);
}

TEST(fd_and_stream_output_are_identical)
{
    int records = memfd_create("records", 0);
    int leaks = memfd_create("leaks", 0);
    allocate_sample();

    ck_assert_uint_eq(stow_print_records_fd(records, NULL, 1), 4);
    ck_assert_uint_eq(stow_leaks_since_fd(0, leaks), 4);
    char *written[] = {read_entire_file(records), read_entire_file(leaks)};
    ck_assert_str_eq(written[0], capture_record_listing(NULL, 1));
    ck_assert_str_eq(written[1], capture_leak_report(0));
    free(written[0]);
    free(written[1]);
    keep_sample();
}

static size_t print_listing(int variant, FILE *out)
{
    switch (variant) {
    case 0:
        return stow_print_records(out, NULL, 1);
    case 1:
        return stow_print_records_fd(fileno(out), NULL, 0);
    case 2:
        return stow_leaks_since(0, out);
    default:
        return stow_leaks_since_fd(0, fileno(out));
    }
}

static const int variants[] = {0, 1, 2, 3};

TEST_EACH(listing_to_full_disk_sets_error_and_returns_count, variants)
{
    FILE *full = fopen("/dev/full", "w");
    ck_assert_ptr_nonnull(full);
    allocate_sample();

    ck_assert_uint_eq(print_listing(variants[row], full), 4);
    assert_status(stow_last_error(), STOW_ERR_IO);
    fclose(full);
    keep_sample();
}
