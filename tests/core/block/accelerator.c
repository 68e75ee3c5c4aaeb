/* The lifecycle of a module's spaces, on the OpenMP devices. */
#include "support.h"
#include "team.h"

#include <stdio.h>
#include <unistd.h>

TEST(device_name_spellings_resolve_to_one_space)
{
    stow_space *second = get_test_space("omp:1");

    ck_assert_str_eq(stow_space_name(second), "omp:1");
    ck_assert_int_eq(stow_space_type(second), STOW_MEMORY_DEVICE);
    ck_assert_ptr_eq(stow_space_get(" OMP:1\r\n"), second);
    ck_assert_ptr_eq(stow_space_get("omp"), stow_space_get("omp:0"));
    ck_assert_ptr_ne(stow_space_get("omp"), second);
    ck_assert_int_eq(stow_space_type(stow_space_get("device")), STOW_MEMORY_DEVICE);
}

SCENARIO(print_default_device_name)
{
    fputs(stow_space_name(get_test_space("omp")), stdout);
}

TEST(name_without_index_selects_default_device)
{
    ck_assert_str_eq(RUN(print_default_device_name, "", "OMP_DEFAULT_DEVICE=1").out, "omp:1");
}

static stow_space *spaces[4];

static void open_device(int thread)
{
    spaces[thread] = stow_space_get("omp:1");
}

TEST(concurrent_module_loads_return_one_space)
{
    run_threads(COUNT(spaces), open_device);
    for (size_t i = 0; i < COUNT(spaces); i++)
        ck_assert_ptr_eq(spaces[i], get_test_space("omp:1"));
}

TEST(realloc_in_moves_block_between_devices)
{
    void *block = allocate_filled_block(get_test_space("omp:0"), "grid", 3 * MIB, 1);
    block = stow_realloc_in(get_test_space("omp:1"), NULL, block, 3 * MIB);

    assert_filled(block, 3 * MIB, 1);
    assert_live(get_test_space("omp:0"), 0, 0);
    assert_live(get_test_space("omp:1"), 3 * MIB, 1);
    stow_release(block);
}

SCENARIO(fill_two_devices)
{
    capture_reports();
    for (int device = 0; device < 2; device++) {
        stow_space *space = get_test_space(stow_labelf("omp:%d", device));
        size_t size = 0;
        for (void *block; (block = stow_alloc(space, "grid", KIB)); size++)
            stow_keep(block);
        printf("%zu ", size);
    }
}

TEST(limit_without_index_applies_to_each_device)
{
    ck_assert_str_eq(RUN(fill_two_devices, "", "STOWAGE_LIMIT=omp=4K").out, "4 4 ");
    ck_assert_str_eq(RUN(fill_two_devices, "", "STOWAGE_LIMIT=omp:1=2K,omp=4K").out, "4 2 ");
}

SCENARIO(fork_with_device_block)
{
    stow_space *space = get_test_space("omp:0");
    void *block = allocate_filled_block(space, "grid", 100, 1);
    stow_release(stow_alloc(space, "cached", 100));
    pid_t child = fork();
    if (child == 0) {
        assert_returns_null(stow_space_get("omp:0"), STOW_ERR_UNAVAILABLE);
        assert_returns_null(stow_space_get("omp:1"), STOW_ERR_UNAVAILABLE);
        assert_returns_null(stow_alloc(space, "cached", 100), STOW_ERR_UNAVAILABLE);
        assert_contains(stow_last_message(), "fork");
        assert_status(stow_memset(block, 0, 100), STOW_ERR_UNAVAILABLE);
        ck_assert_str_eq(get_record(block).label, "grid");
        assert_ok(stow_check_all());
        assert_ok(stow_release(block));
        assert_ok(stow_release(allocate_filled_block(stow_host(), "host", 100, 1)));
        _exit(0);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    assert_filled(block, 100, 1);
    stow_release(block);
}

TEST(accelerators_are_unavailable_in_forked_child)
{
    assert_clean(RUN(fork_with_device_block, ""));
}

static stow_space *late_space;
static void *late_block;

static void use_device_at_exit(void)
{
    printf("%s ", stow_status_name(stow_memset(late_block, 0, 8)));
    printf("%s ", stow_alloc(late_space, "late", 8) ? "a block" : stow_status_name(stow_last_error()));
    printf("%s", stow_status_name(stow_release(late_block)));
    stow_space_trim(late_space);
}

SCENARIO(use_device_after_runtime_shutdown)
{
    atexit(use_device_at_exit);
    late_space = get_test_space("omp:0");
    late_block = stow_alloc(late_space, "grid", MIB);
}

TEST(only_release_succeeds_after_runtime_shutdown)
{
    const char *expected = "STOW_ERR_UNAVAILABLE STOW_ERR_UNAVAILABLE STOW_OK";
    struct process_result run = RUN(use_device_after_runtime_shutdown, "");
    assert_clean(run);
    ck_assert_str_eq(run.out, expected);

    run = RUN(use_device_after_runtime_shutdown, "", "STOWAGE_POOL=off");
    assert_clean(run);
    ck_assert_str_eq(run.out, expected);
}

TEST(destructors_can_release_device_blocks_and_leaks_are_reported)
{
    assert_clean(run_program(LIST(STATICS_PROGRAM, "omp:1"), LIST("STOWAGE_POOL=off")));

    struct process_result run = run_program(LIST(STATICS_PROGRAM, "omp:1", "orphan"), NULL);
    assert_exit(run, 0);
    assert_contains(run.err, "omp:1");
    assert_contains(run.err, "\"orphan\"");
}
