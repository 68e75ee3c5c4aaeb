/* The statuses and messages that follow a driver failure. */
#include <unistd.h>

#include "program.h"

TEST(get_without_device_reports_driver_error)
{
    sim_options.device_count = 0;
    assert_returns_null(stow_space_get(FAMILY), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), ERROR_NAME(ERROR_NO_DEVICE));
}

TEST(get_with_invalid_number_reports_last_device)
{
    assert_returns_null(stow_space_get(FAMILY "-pinned:2"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "there is no " VENDOR " device 2; the last is 1");
}

TEST(get_managed_fails_without_device_support)
{
    sim_options.lacks_managed = true;
    assert_returns_null(stow_space_get(FAMILY "-managed"), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "no managed memory");
    ck_assert_ptr_nonnull(stow_space_get(FAMILY));
}

TEST(forked_child_cannot_use_device_but_can_release)
{
    stow_space *space = get_test_space(FAMILY);
    stow_queue *queue = stow_queue_create(space);
    char *block = stow_alloc(space, "grid", 100), *buffer = stow_alloc(stow_host(), "buffer", 100);
    assert_ok(stow_pin(space, buffer, 100));
    assert_ok(stow_copy_async(queue, block, buffer, 100));
    size_t initial_count = sim_get_call_count(NULL);
    pid_t child = fork();
    if (child == 0) {
        bool is_rejected = !stow_space_get(FAMILY) && strstr(stow_last_message(), "forked") &&
                           !stow_alloc(space, "grid", 100) &&
                           stow_copy_async(queue, block, buffer, 100) == STOW_ERR_UNAVAILABLE &&
                           stow_queue_wait(queue) == STOW_ERR_UNAVAILABLE;
        bool is_cleaned_up = !stow_queue_destroy(queue) && !stow_unpin(space, buffer) && !stow_release(block) &&
                             !stow_lookup(block, NULL);
        _exit(is_rejected && is_cleaned_up && sim_get_call_count(NULL) == initial_count ? 0 : 1);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    assert_ok(stow_queue_destroy(queue));
    assert_ok(stow_unpin(space, buffer));
    stow_release(block);
    stow_release(buffer);
}

TEST(alloc_frees_cache_before_reporting_out_of_memory)
{
    sim_options.capacity = 64 * MIB;
    stow_space *space = get_test_space(FAMILY);
    stow_release(stow_alloc(space, "old", 30 * MIB));
    void *block = stow_alloc(space, "mesh", 50 * MIB);
    ck_assert_ptr_nonnull(block);

    capture_reports();
    assert_returns_null(stow_alloc(space, "flux", 20 * MIB), STOW_ERR_NOMEM);
    const char *report = take_report(STOW_ERR_NOMEM);
    assert_contains(report, "\"flux\"");
    assert_contains(report, "mesh");
    stow_release(block);
}

TEST(headroom_is_minimum_of_device_and_limit)
{
    sim_options.capacity = 256 * MIB;
    stow_space *space = get_test_space(FAMILY);
    void *block = stow_alloc(space, "mesh", 100 * MIB);
    ck_assert_uint_le(stow_space_headroom(space), 156 * MIB);
    ck_assert_uint_ge(stow_space_headroom(space), 140 * MIB);
    stow_space_set_limit(space, 120 * MIB);
    ck_assert_uint_eq(stow_space_headroom(space), 20 * MIB);
    stow_release(block);
}

TEST(alloc_reports_other_driver_errors_as_backend_errors)
{
    stow_space *space = get_test_space(FAMILY);
    sim_inject_failure(CALL_ALLOCATE, 0, 1, ERROR_ECC_UNCORRECTABLE);
    assert_returns_null(stow_alloc(space, "grid", 100), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), VENDOR " device 0: " ERROR_NAME(ERROR_ECC_UNCORRECTABLE));
    sim_inject_failure(CALL_ALLOCATE, 0, 1, 12345);
    assert_returns_null(stow_alloc(space, "grid", 100), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), "error 12345");
}

static bool is_success_or_injected_error(stow_status status)
{
    return status == STOW_OK || (strstr(stow_last_message(), ERROR_NAME(ERROR_UNKNOWN)) &&
                                 (status == STOW_ERR_BACKEND || status == STOW_ERR_UNAVAILABLE));
}

static bool run_with_injected_failure(const char *name)
{
    char host_buffer[100] = {7};
    stow_space *space = stow_space_get(name);
    stow_queue *queue = space ? stow_queue_create(space) : NULL;
    char *block = queue ? stow_calloc(space, "grid", 1, 100) : NULL;
    bool is_correct = block || is_success_or_injected_error(stow_last_error());
    if (block) {
        is_correct = is_success_or_injected_error(stow_copy_async(queue, block, host_buffer, 100));
        is_correct &= is_success_or_injected_error(stow_queue_wait(queue));
        is_correct &= is_success_or_injected_error(stow_copy(host_buffer, block, 100));
        is_correct &= !stow_release(block);
        is_correct &= is_success_or_injected_error(stow_space_trim(space));
    }
    if (stow_queue_destroy(queue) != STOW_OK)
        is_correct &= !stow_queue_destroy(queue);
    return is_correct && stow_leaks_since(0, NULL) == 0;
}

/* Each run is a new process, so that the calls which open the space fail too. */
TEST_EACH(operations_survive_failure_of_any_driver_call, space_names)
{
    enum {
        FAILURE_HANDLED,
        INCORRECT,
        NO_FAILURE_INJECTED
    };
    int status = FAILURE_HANDLED;
    size_t call_index = 0;
    for (; status == FAILURE_HANDLED; call_index++) {
        pid_t child = fork();
        if (child == 0) {
            sim_inject_failure(NULL, call_index, 1, ERROR_UNKNOWN);
            bool is_correct = run_with_injected_failure(space_names[row]);
            _exit(!is_correct                             ? INCORRECT
                  : sim_get_call_count(NULL) > call_index ? FAILURE_HANDLED
                                                          : NO_FAILURE_INJECTED);
        }
        status = wait_for_child(child);
    }
    ck_assert_msg(status == NO_FAILURE_INJECTED, "status %d when call %zu failed", status, call_index);
    ck_assert_uint_gt(call_index, 40);
}

SCENARIO(fault_in_kernel)
{
    char host_buffer[100];
    stow_space *space = get_test_space(FAMILY ":1");
    void *block = stow_alloc(space, "pressure", 100), *other = stow_alloc(space, "flux", 100);
    sim_set_sticky_error(1, ERROR_ILLEGAL_ADDRESS);
    assert_status(stow_copy(host_buffer, block, 100), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), VENDOR " device 1: " ERROR_NAME(ERROR_ILLEGAL_ADDRESS));
    assert_contains(stow_last_message(), "earlier kernel");
    assert_returns_null(stow_alloc(space, "more", 100), STOW_ERR_BACKEND);
    assert_ok(stow_release(other));
    ck_assert(is_thread_on_device(SIM_NO_LOCATION));
}

TEST(leak_report_prints_after_sticky_error)
{
    struct process_result result = RUN(fault_in_kernel, "");
    assert_exit(result, 0);
    assert_contains(result.err, "\"pressure\"");
    assert_not_contains(result.err, "flux");
}

static struct {
    void *block;
    stow_queue *queue;
} exit_state;

static void clean_up_at_exit(void)
{
    if (stow_queue_destroy(exit_state.queue) != STOW_OK || stow_release(exit_state.block) != STOW_OK)
        _exit(1);
    stow_space_trim(stow_space_get(FAMILY ":0"));
}

SCENARIO(shut_down_driver_before_cleanup)
{
    static char host_buffer[100];
    atexit(clean_up_at_exit);
    exit_state.block = stow_alloc(get_test_space(FAMILY), "grid", 100);
    exit_state.queue = stow_queue_create(get_test_space(FAMILY));
    assert_ok(stow_copy_async(exit_state.queue, exit_state.block, host_buffer, 100));
    if (*argument) {
        sim_shut_down();
        assert_returns_null(stow_alloc(get_test_space(FAMILY ":0"), "more", 100), STOW_ERR_UNAVAILABLE);
        clean_up_at_exit();
        memset(&exit_state, 0, sizeof exit_state);
    }
}

static void save_block_at_exit(void)
{
    char saved[100];
    printf("%s", stow_status_name(stow_copy(saved, exit_state.block, sizeof saved)));
    stow_release(exit_state.block);
}

SCENARIO(copy_block_in_exit_handler)
{
    exit_state.block = stow_calloc(get_test_space(FAMILY), "grid", 1, 100);
    atexit(save_block_at_exit);
    get_test_space(FAMILY "-pinned");
    get_test_space(FAMILY "-managed");
}

TEST(exit_handler_can_use_device_after_later_spaces_open)
{
    struct process_result result = RUN(copy_block_in_exit_handler, "");
    assert_clean(result);
    ck_assert_str_eq(result.out, "STOW_OK");
}

TEST(cleanup_after_driver_shutdown_prints_nothing)
{
    assert_clean(RUN(shut_down_driver_before_cleanup, ""));
    assert_clean(RUN(shut_down_driver_before_cleanup, "before exit"));
}
