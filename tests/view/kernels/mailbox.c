/*
 * A simulation. Host threads replace a kernel's threads, and run the same code with which a GPU fills a mailbox. The
 * library reads the mailbox through the cuda module and the simulated driver.
 */
#include <stdint.h>

static uint64_t get_cycle_count(void);
#define STOW_CYCLES_(initial_count) get_cycle_count()

#include "sim.h"
#include "support.h"

#include <cuda.h>
#include <dirent.h>
#include <pthread.h>
#include <stowage/scratch.h>
#include <time.h>
#include <unistd.h>

#define CONTINUE "STOWAGE_ON_ERROR=continue"

/* If set, the cycle count jumps by the kernel's report timeout, as if the host had been suspended. */
static _Thread_local int should_time_out;

static uint64_t get_cycle_count(void)
{
    static _Thread_local uint64_t now;

    if (!should_time_out)
        usleep(1000);
    return now += should_time_out ? STOW_REPORT_TIMEOUT_CYCLES_ : 1000000;
}

/* Returns an address that faults on the host, like that of a kernel's string literal. */
static char *allocate_device_string(void)
{
    char *string = stow_space_allocate(stow_space_get("cuda"), 16);

    REQUIRE(string);
    return string;
}

static void *post_and_trap(const stow_view_fault *fault)
{
    stow_view_post_(fault->view.source.mailbox, fault);
    sim_set_sticky_error(0, CUDA_ERROR_LAUNCH_FAILED);
    static _Thread_local double discarded_element;
    return &discarded_element;
}

static stow_view make_kernel_view(stow_view view)
{
    REQUIRE(view.source.mailbox);
    view.source.report = post_and_trap;
    return view;
}

static stow_view allocate_grid(const char *space)
{
    double *u = STOW_NEW(stow_space_get(space), "pressure", double, 12);

    REQUIRE(u);
    stow_keep(u);
    return STOW_VIEW(double, u, 3, 4);
}

static size_t count_threads(void)
{
    DIR *tasks = opendir("/proc/self/task");
    size_t count = 0;

    for (const struct dirent *entry; (entry = readdir(tasks));)
        count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

static const char *const gpu_spaces[] = {"cuda", "cuda:1", "cuda-managed", "cuda-pinned"};

TEST_EACH(fault_is_fully_reported_before_trap, gpu_spaces)
{
    const stow_view grid = make_kernel_view(allocate_grid(gpu_spaces[row]));

    capture_reports();
    const int line = (STOW_AT(double, grid, 1, 4) = 1, __LINE__);
    const char *report = take_report(STOW_ERR_BOUNDS);

    assert_matches(report, "*bad index (1, 4) into a view of \"pressure\" (cuda*, 96 bytes)*"
                           "extents (3, 4)*allocated at*");
    assert_contains(report, stow_labelf("used at %s:%d", __FILE__, line));
}

static void *index_out_of_bounds(void *grid)
{
    const int64_t thread_id = gettid();

    STOW_AT(double, *(const stow_view *)grid, thread_id, -thread_id) = 1;
    REQUIRE(get_report_count() == 1);
    return NULL;
}

TEST(first_fault_is_reported_before_any_thread_traps)
{
    stow_view grid = make_kernel_view(allocate_grid("cuda"));
    pthread_t threads[32];

    capture_reports();
    for (size_t i = 0; i < COUNT(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, index_out_of_bounds, &grid), 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);

    const char *report = take_report(STOW_ERR_BOUNDS);
    const long thread_id = strtol(strchr(report, '(') + 1, NULL, 10);

    assert_contains(report, stow_labelf("(%ld, -%ld)", thread_id, thread_id));
}

TEST(report_dereferences_no_device_pointer)
{
    const stow_view grid = allocate_grid("cuda");
    stow_view_mailbox *mailbox = grid.source.mailbox;

    capture_reports();
    mailbox->fault = (stow_view_fault){.view = grid, .count = 1, .file = allocate_device_string(), .line = 7};
    mailbox->fault.view.source.literal = allocate_device_string();
    memset(mailbox->file, 'f', sizeof mailbox->file);
    memset(mailbox->literal, 'l', sizeof mailbox->literal);
    __atomic_store_n(&mailbox->state, STOW_MAILBOX_FULL, __ATOMIC_RELEASE);
    stow_view_post_(mailbox, NULL);
    assert_contains(take_report(STOW_ERR_BOUNDS), "fff:7");
}

TEST(scratch_fault_reports_label_and_path_suffix)
{
    char path[400] = {0};
    stow_scratch plan = stow_scratch_plan(stow_space_get("cuda"));

    memset(path, '/', 300);
    strcat(path, "solver.cu");
    plan.report_ = post_and_trap;
    stow_scratch scratch = stow_scratch_in(plan, path, 8);

    capture_reports();
    stow_scratch_carve_(&scratch, "tile", 8, 1, STOW_LIST_(2), path, 41);
    assert_matches(take_report(STOW_ERR_BOUNDS), "*memory for \"tile\"*at ...//*/solver.cu:41");
}

TEST(host_fault_in_managed_view_bypasses_mailbox)
{
    const stow_view grid = allocate_grid("cuda-managed");

    capture_reports();
    for (int i = 0; i < 2; i++) {
        STOW_AT(double, grid, 3, 0) = 1;
        take_report(STOW_ERR_BOUNDS);
    }
    ck_assert_uint_eq(grid.source.mailbox->state, STOW_MAILBOX_EMPTY);
}

TEST(raw_memory_and_child_spaces_share_mailbox)
{
    const stow_view grid = allocate_grid("cuda");

    stow_space_child(stow_space_get("cuda"), "mesh");
    ck_assert_ptr_nonnull(grid.source.mailbox);
    ck_assert_ptr_eq(STOW_VIEW(char, allocate_device_string(), 16).source.mailbox, grid.source.mailbox);
    ck_assert_ptr_eq(allocate_grid("mesh").source.mailbox, grid.source.mailbox);
    ck_assert_ptr_ne(allocate_grid("cuda:1").source.mailbox, grid.source.mailbox);
}

TEST(polling_thread_starts_with_first_gpu_view)
{
    stow_usage usage;

    stow_release(stow_alloc(stow_space_get("cuda"), "no view", 8));
    ck_assert_ptr_null(allocate_grid("host").source.mailbox);
    const size_t initial_count = count_threads();

    allocate_grid("cuda");
    const size_t final_count = count_threads();

    allocate_grid("cuda:1");
    ck_assert(UNDER_SANITIZER || (initial_count == 1 && final_count == 2));
    ck_assert_uint_eq(count_threads(), final_count);
    assert_ok(stow_space_usage(stow_space_get("cuda-pinned"), &usage));
    ck_assert_uint_eq(usage.live_count, 0);
}

TEST(view_is_created_if_mailbox_allocation_fails)
{
    sim_inject_failure("cuMemHostAlloc", 0, 1, CUDA_ERROR_OUT_OF_MEMORY);
    const stow_view first = allocate_grid("cuda");

    ck_assert_int_eq(stow_view_rank(first), 2);
    ck_assert_ptr_null(first.source.mailbox);
    assert_ok(stow_last_error());
    ck_assert_ptr_nonnull(allocate_grid("cuda").source.mailbox);
}

SCENARIO(fault_and_terminate)
{
    const stow_view grid = make_kernel_view(allocate_grid("cuda"));
    double value;

    should_time_out = strcmp(argument, "exit immediately") == 0;
    STOW_AT(double, grid, 1, 4) = 1;
    if (strcmp(argument, "abort") == 0)
        abort();
    if (strcmp(argument, "reset") == 0) {
        sim_reset_device(0);
        _exit(1);
    }
    if (strcmp(argument, "continue") == 0)
        assert_status(stow_copy(&value, stow_view_data(grid), sizeof value), STOW_ERR_BACKEND);
    exit(1);
}

static const struct {
    const char *ending, *setting;
    int status;
} endings[] = {
    {"exit", NULL, ABORTED},
    {"exit", CONTINUE, 1},
    {"continue", CONTINUE, 1},
    {"abort", CONTINUE, ABORTED},
    {"exit immediately", NULL, ABORTED},
    {"exit immediately", CONTINUE, 1},
    {"reset", CONTINUE, 1},
};

TEST_EACH(fault_is_reported_once_for_every_termination, endings)
{
    const struct process_result result = RUN(fault_and_terminate, endings[row].ending, endings[row].setting);

    assert_exit(result, endings[row].status);
    ck_assert_uint_eq(count_occurrences(result.err, "bad index (1, 4) into a view of \"pressure\""), 1);
}

static void reset_or_exit(stow_status status, const char *message, void *action)
{
    (void)message;
    if (strcmp(action, "exit") == 0)
        exit((int)status);
    sim_reset_device(0);
}

SCENARIO(fault_with_handler)
{
    const stow_view grid = make_kernel_view(allocate_grid("cuda"));

    stow_set_error_handler(reset_or_exit, (void *)argument);
    should_time_out = 1;
    STOW_AT(double, grid, 1, 4) = 1;
    usleep(strcmp(argument, "exit") == 0 ? 60000000 : 200000);
}

TEST(handler_may_exit_or_reset_device)
{
    assert_exit(RUN(fault_with_handler, "exit"), STOW_ERR_BOUNDS);
    assert_clean(RUN(fault_with_handler, "reset"));
}

SCENARIO(reset_with_mailbox)
{
    allocate_grid("cuda");
    sim_reset_device(0);
    usleep(200000);
}

TEST(unmapped_mailbox_is_not_accessed)
{
    assert_clean(RUN(reset_with_mailbox, ""));
}

SCENARIO(fault_then_fork)
{
    const stow_view grid = make_kernel_view(allocate_grid("cuda"));

    /* A first report ensures that the polling thread has started: until then it may hold an AddressSanitizer lock. */
    STOW_AT(double, make_kernel_view(allocate_grid("cuda:1")), 9, 9) = 1;
    should_time_out = 1;
    STOW_AT(double, grid, 1, 4) = 1;
    const pid_t child = fork();

    if (child == 0)
        exit(STOW_VIEW(double, stow_view_data(grid), 12).source.mailbox ? 1 : 0);
    ck_assert_int_eq(wait_for_child(child), 0);
}

TEST(forked_child_does_not_repeat_report)
{
    const struct process_result result = RUN(fault_then_fork, "", CONTINUE);

    assert_exit(result, 0);
    ck_assert_uint_eq(count_occurrences(result.err, "bad index (1, 4)"), 1);
}
