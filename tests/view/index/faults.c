/* Reports for invalid indices, and the sink that receives an invalid access. */
#include "support.h"

#include <pthread.h>
#include <stowage/view.h>

SPACE_TEST(invalid_index_reports_label_indices_extents_and_site)
{
    double *u = STOW_NEW(space, "pressure", double, 12);
    const stow_view v = STOW_VIEW(double, u, 3, 4);

    capture_reports();
    const int line = (STOW_AT(double, v, 1, 4) = 1, __LINE__);
    const char *report = take_report(STOW_ERR_BOUNDS);

    assert_matches(report, "*bad index (1, 4) into a view of \"pressure\" (*, 96 bytes)*");
    assert_contains(report, "extents (3, 4)");
    assert_contains(report, "dimension 1 runs from 0 to 3");
    assert_contains(report, stow_labelf("%s:%d", __FILE__, line));
    assert_status(stow_last_error(), STOW_ERR_BOUNDS);
    assert_contains(stow_last_message(), "\"pressure\"");
    stow_release(u);
}

static const int64_t invalid_indices[][2] = {
    {-1, 0},
    {0, -1},
    {1, -1},
    {3, 0},
    {0, 4},
    {INT64_MIN, 0},
    {0, INT64_MAX},
    {INT64_C(1) << 32, 0},
    {INT64_C(1) << 62, 0},
};

TEST_EACH(invalid_index_does_not_access_block, invalid_indices)
{
    void *u = allocate_filled_block(stow_host(), "grid", 96, 1);
    const stow_view v = STOW_VIEW(double, u, 3, 4);

    capture_reports();
    STOW_AT(double, v, invalid_indices[row][0], invalid_indices[row][1]) = 7;
    take_report(STOW_ERR_BOUNDS);
    ck_assert(STOW_AT(double, v, invalid_indices[row][0], invalid_indices[row][1]) == 0);
    take_report(STOW_ERR_BOUNDS);
    assert_filled(u, 96, 1);
    assert_ok(stow_release(u));
}

TEST(indexing_checks_all_eight_dimensions)
{
    char stack_array[256];
    const stow_view v = STOW_VIEW(char, stack_array, 2, 2, 2, 2, 2, 2, 2, 2);

    capture_reports();
    for (int dim = 0; dim < 8; dim++) {
        int indices[8] = {0};

        indices[dim] = 2;
        STOW_AT(char, v, indices[0], indices[1], indices[2], indices[3], indices[4], indices[5], indices[6],
                indices[7]) = 1;
        assert_contains(take_report(STOW_ERR_BOUNDS), stow_labelf("dimension %d runs", dim));
    }
}

TEST(invalid_index_reports_lower_bounds)
{
    int stack_array[12];

    capture_reports();
    STOW_AT(int, STOW_REBASE(STOW_VIEW(int, stack_array, 3, 4), -2, 1), -3, 1) = 1;
    assert_matches(take_report(STOW_ERR_BOUNDS), "*(-3, 1)*dimension 0 runs from -2 to 0*lower bounds (-2, 1)*");
}

TEST(indexing_reports_rank_and_element_size_mismatch)
{
    double stack_array[12] = {0};
    const stow_view v = STOW_VIEW(double, stack_array, 3, 4);

    capture_reports();
    STOW_AT(double, v, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "1 given for a view of rank 2");
    STOW_AT(double, v, 0, 0, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "3 given for a view of rank 2");
    STOW_AT(float, v, 0, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "the element size is 8, but this type's is 4");
    assert_all_bytes(stack_array, sizeof stack_array, 0);
}

TEST(indexing_zeroed_view_reports_fault)
{
    const stow_view v = {0};

    capture_reports();
    STOW_AT(double, v, 0) = 1;
    assert_contains(take_report(STOW_ERR_BOUNDS), "never made");
}

static const char *capture_index_fault(stow_view view)
{
    capture_reports();
    STOW_AT(char, view, -1) = 1;
    return take_report(STOW_ERR_BOUNDS);
}

SPACE_TEST(report_uses_current_label)
{
    char *u = stow_alloc(space, "before", 8);
    const stow_view v = STOW_VIEW(char, u + 1, 7);

    stow_relabel(u, "after");
    assert_contains(capture_index_fault(v), "\"after\"");
    stow_release(u);
}

SPACE_TEST(report_keeps_label_after_block_is_reused)
{
    char *u = stow_alloc(space, "first block", 8);
    const stow_view v = STOW_VIEW(char, u, 8);

    stow_release(u);
    assert_matches(capture_index_fault(v), "*\"first block\"*released*");
    u = stow_alloc(space, "second block", 8);
    assert_matches(capture_index_fault(v), "*\"first block\"*released*");
    stow_release(u);
    stow_space_trim(space);
    assert_matches(capture_index_fault(v), "*\"first block\"*released*");
}

TEST(report_uses_last_label_of_released_block)
{
    char *u = stow_alloc(stow_host(), "before", 8);
    const stow_view v = STOW_VIEW(char, u, 8);

    stow_relabel(u, "after");
    stow_release(u);
    assert_matches(capture_index_fault(v), "*\"after\"*released*");
}

TEST(report_truncates_long_label_only_after_release)
{
    char label[301] = {0};
    char *u = stow_alloc(stow_host(), memset(label, 'x', 300), 8);
    const stow_view v = STOW_VIEW(char, u, 8);

    assert_contains(capture_index_fault(v), label);
    stow_release(u);
    u = stow_alloc(stow_host(), "another", 8);
    assert_contains(capture_index_fault(v), "xxx...\"");
    stow_release(u);
}

TEST(report_escapes_label)
{
    char *u = stow_alloc(stow_host(), "%s%n\033[2J", 8);
    const stow_view v = STOW_VIEW(char, u, 8);

    assert_contains(capture_index_fault(v), "%s%n");
    assert_not_contains(capture_index_fault(v), "\033");
    stow_release(u);
    assert_contains(capture_index_fault(v), "%s%n");
    assert_not_contains(capture_index_fault(v), "\033");
}

TEST(report_uses_literal_label_for_untracked_memory)
{
    char stack_array[8];
    stow_view v = STOW_VIEW(char, stack_array, 8);

    v.source.literal = "tile";
    assert_contains(capture_index_fault(v), "\"tile\"");
}

static void ignore_report(stow_status, const char *, void *)
{
}

TEST(fault_sink_fits_large_aligned_element)
{
    struct page {
        alignas(65536) char bytes[3 * 65536];
    };
    const stow_view zeroed_view = {0};

    stow_set_error_handler(ignore_report, NULL);
    char *small = &STOW_AT(char, zeroed_view, 0);
    struct page *page = &STOW_AT(struct page, zeroed_view, 0);

    ck_assert(stow_is_aligned(page, alignof(struct page)));
    memset(page, 1, sizeof *page);
    *small = 1;
    assert_all_bytes(&STOW_AT(struct page, zeroed_view, 0), sizeof *page, 0);
}

static pthread_barrier_t write_barrier;

static void *write_and_read_sink(void *id)
{
    const stow_view zeroed_view = {0};

    for (int i = 0; i < 50; i++) {
        void **sink = &STOW_AT(void *, zeroed_view, i);

        REQUIRE(*sink == NULL);
        *sink = id;
        pthread_barrier_wait(&write_barrier);
        REQUIRE(*sink == id);
    }
    return NULL;
}

TEST(fault_sink_is_thread_local)
{
    pthread_t threads[16];

    stow_set_error_handler(ignore_report, NULL);
    pthread_barrier_init(&write_barrier, NULL, COUNT(threads));
    for (size_t i = 0; i < COUNT(threads); i++) {
        ck_assert_int_eq(pthread_create(&threads[i], NULL, write_and_read_sink, &threads[i]), 0);
    }
    for (size_t i = 0; i < COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
    }
}

SCENARIO(write_invalid_index)
{
    double *u = STOW_NEW(stow_host(), "pressure", double, 12);

    STOW_AT(double, STOW_VIEW(double, u, 3, 4), -1, 0) = 1;
    stow_release(u);
}

TEST(invalid_index_aborts_and_reports_mpi_rank)
{
    const struct process_result result = RUN(write_invalid_index, "", "PMI_RANK=7");

    assert_exit(result, ABORTED);
    assert_matches(result.err, "stowage*rank 7*bad index (-1, 0) into a view of \"pressure\"*");
}

TEST(invalid_index_is_reported_once_in_continue_mode)
{
    const struct process_result result = RUN(write_invalid_index, "", "STOWAGE_ON_ERROR=continue");

    assert_exit(result, 0);
    ck_assert_uint_eq(count_occurrences(result.err, "bad index (-1, 0)"), 1);
}
