#include "calls.h"

#include <stowage/scratch.h>
#include <stowage/view.h>
#include <string.h>
#include <sys/mman.h>

#define CALL_API(name, ...) (scenario.bypass_macros ? (name)(__VA_ARGS__) : name(__VA_ARGS__))

struct scenario scenario;
static size_t result_size, block_count;
static stow_space *result_space;

bool is_filled_with(const void *ptr, size_t size, int byte)
{
    unsigned char ends[2][64];
    CHECK(stow_copy(ends[0], ptr, 64) == STOW_OK);
    CHECK(stow_copy(ends[1], (const char *)ptr + size - 64, 64) == STOW_OK);
    return ends[0][0] == byte && memcmp(ends, (char *)ends + 1, sizeof ends - 1) == 0;
}

static stow_record get_record(const void *ptr)
{
    stow_record record;
    CHECK(stow_lookup(ptr, &record));
    return record;
}

static stow_status get_pointer_status(const void *result)
{
    CHECK(result || stow_last_error() != STOW_OK);
    return result ? STOW_OK : stow_last_error();
}

static stow_status store_result(void *block, size_t size)
{
    result_size = size;
    return get_pointer_status(scenario.result_block = block);
}

static void verify_allocated(void)
{
    stow_record record = get_record(scenario.result_block);
    CHECK(record.size == result_size && record.refs == 1 && record.space == scenario.space);
    CHECK(strcmp(record.label, "made") == 0);
}

static stow_status allocate_small(void)
{
    return store_result(CALL_API(stow_alloc, scenario.space, "made", 100), 100);
}
static stow_status allocate_large(void)
{
    return store_result(CALL_API(stow_array_alloc, scenario.space, "made", 8, LARGE, 8), 8 * LARGE);
}
static stow_status allocate_aligned(void)
{
    return store_result(CALL_API(stow_aligned_alloc, scenario.space, "made", 65536, 100), 100);
}
static stow_status allocate_zeroed(void)
{
    return store_result(CALL_API(stow_calloc, scenario.space, "made", 3, 100000), 300000);
}

static void verify_zeroed(void)
{
    verify_allocated();
    CHECK(is_filled_with(scenario.result_block, result_size, 0));
}

/* Leaves released blocks that the next allocation must synchronize before reusing. */
static void release_many(void)
{
    void *blocks[40];
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(scenario.space, "made", i ? 100 : 8 * LARGE);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    stow_step();
}

static void set_limit(void)
{
    CHECK(stow_space_set_limit(scenario.space, 100 * LARGE) == STOW_OK);
}

static stow_status store_reallocated(char **old, void *block, size_t size)
{
    *old = block ? NULL : *old;
    return store_result(block, size);
}

static stow_status grow_small(void)
{
    return store_reallocated(&scenario.small, CALL_API(stow_realloc, scenario.small, 3 * SMALL), 3 * SMALL);
}
static stow_status grow_large(void)
{
    return store_reallocated(&scenario.large, CALL_API(stow_realloc, scenario.large, 4 * LARGE), 4 * LARGE);
}
static stow_status move_to_space(void)
{
    return store_reallocated(&scenario.source,
                             CALL_API(stow_realloc_in, scenario.space, "made", scenario.source, SMALL), SMALL);
}

static void verify_reallocated(void)
{
    CHECK(get_record(scenario.result_block).size == result_size &&
          get_record(scenario.result_block).space == scenario.space);
    CHECK(is_filled_with(scenario.result_block, SMALL, PATTERN));
}

static stow_status retain_block(void)
{
    return get_pointer_status(scenario.extra_reference = CALL_API(stow_retain, scenario.small));
}
static void share_block(void)
{
    CHECK(retain_block() == STOW_OK);
}
static void verify_shared(void)
{
    CHECK(get_record(scenario.small).refs == 2);
}

static stow_status find_and_retain(void)
{
    CHECK(CALL_API(stow_lookup_retain, scenario.small + 1, NULL));
    scenario.extra_reference = scenario.small;
    return STOW_OK;
}

/* A release must succeed even when every allocation fails. */
static stow_status release_blocks(void)
{
    CHECK(CALL_API(stow_release, scenario.small) == STOW_OK);
    CALL_API(stow_free, scenario.large);
    CHECK(!stow_lookup(scenario.small, NULL) && !stow_lookup(scenario.large, NULL));
    scenario.small = scenario.large = NULL;
    return STOW_OK;
}

static stow_status adopt_range(char *start)
{
    stow_status status = CALL_API(stow_adopt, scenario.space, "made", start, 100, NULL, NULL);
    return status == STOW_OK ? store_result(start, 100) : status;
}

static stow_status adopt_outside(void)
{
    static char outside[100];
    return adopt_range(outside);
}

static stow_status adopt_inside(void)
{
    return adopt_range(scenario.large + 1000);
}
static stow_status relabel_block(void)
{
    return stow_relabel(scenario.small, "another label, and a longer one");
}
static void verify_relabelled(void)
{
    CHECK(strncmp(get_record(scenario.small).label, "another", 7) == 0);
}
static stow_status label_interior_pointer(void)
{
    stow_label(scenario.small + 1, "another label, and a longer one");
    bool is_relabelled = strncmp(get_record(scenario.small).label, "another", 7) == 0;
    return is_relabelled ? STOW_OK : stow_last_error();
}
static stow_status keep_block(void)
{
    return stow_keep(scenario.small);
}
static void verify_kept(void)
{
    CHECK(get_record(scenario.small).flags == STOW_RECORD_KEPT);
}
static stow_status check_block(void)
{
    return CALL_API(stow_check, scenario.small);
}
static stow_status check_all_blocks(void)
{
    return scenario.bypass_macros ? (stow_check_all)() : stow_check_all();
}

static stow_status trim_space(void)
{
    return stow_space_trim(scenario.space);
}
static stow_status copy_block(void)
{
    return CALL_API(stow_copy, scenario.target, scenario.source, SMALL);
}
static stow_status fill_block(void)
{
    return CALL_API(stow_memset, scenario.target, PATTERN, SMALL);
}
static void verify_copied(void)
{
    CHECK(is_filled_with(scenario.target, SMALL, PATTERN));
}
static stow_status convert_block(void)
{
    return stow_convert(scenario.target, STOW_U32, scenario.source, STOW_I32, SMALL / 4);
}
static stow_status copy_async(void)
{
    return stow_copy_async(scenario.queue, scenario.target, scenario.small, SMALL);
}
static stow_status copy_async_staged(void)
{
    return stow_copy_async(scenario.queue, scenario.target, scenario.source, SMALL);
}
static void start_copy(void)
{
    CHECK(copy_async() == STOW_OK);
}
static stow_status wait_for_queue(void)
{
    return stow_queue_wait(scenario.queue);
}

static void verify_async_copy(void)
{
    CHECK(wait_for_queue() == STOW_OK && get_record(scenario.target).refs == 1);
    verify_copied();
}

static stow_status allocate_async(void)
{
    return store_result(CALL_API(stow_alloc_async, scenario.queue, scenario.space, "made", 100), 100);
}
static stow_status fill_async(void)
{
    return CALL_API(stow_memset_async, scenario.queue, scenario.target, PATTERN, SMALL);
}
static void set_up_async_block(void)
{
    CHECK(allocate_async() == STOW_OK);
}

static stow_status release_async(void)
{
    stow_status status = CALL_API(stow_release_async, scenario.queue, scenario.result_block);
    scenario.result_block = status == STOW_OK ? NULL : scenario.result_block;
    return status;
}

static stow_status destroy_queue(void)
{
    stow_status status = stow_queue_destroy(scenario.queue);
    scenario.queue = status == STOW_OK ? NULL : scenario.queue;
    return status;
}

static void set_up_without_queue(void)
{
    CHECK(destroy_queue() == STOW_OK);
}

static stow_status create_queue(void)
{
    scenario.queue =
        scenario.bypass_macros ? stow_queue_wrap(scenario.space, &scenario) : stow_queue_create(scenario.space);
    return get_pointer_status(scenario.queue);
}

static void allocate_host_block(void)
{
    CHECK(store_result(stow_alloc(stow_host(), "made", 100), 100) == STOW_OK);
}

static stow_status pin_block(void)
{
    stow_status status = stow_pin(scenario.space, scenario.result_block, 100);
    scenario.pinned = status == STOW_OK ? scenario.result_block : NULL;
    return status;
}

static void verify_pinned(void)
{
    CHECK(get_record(scenario.result_block).refs == (scenario.pinned ? 2 : 1));
}

static void pin_host_block(void)
{
    allocate_host_block();
    CHECK(pin_block() == STOW_OK);
}

static stow_status unpin_block(void)
{
    stow_status status = stow_unpin(scenario.space, scenario.pinned);
    scenario.pinned = status == STOW_OK ? NULL : scenario.pinned;
    return status;
}

static stow_status apply_memory_hint(void)
{
    return scenario.bypass_macros ? stow_prefetch(scenario.queue, scenario.small, SMALL, scenario.space)
                                  : stow_advise(scenario.small, SMALL, STOW_ADVISE_PREFER, scenario.space);
}

static stow_status allocate_raw_bytes(void)
{
    void *raw = stow_space_allocate(scenario.space, 65536);
    stow_space_deallocate(scenario.space, raw, 65536);
    return get_pointer_status(raw);
}

static stow_status create_space(void)
{
    return get_pointer_status(result_space = create_full_space("new", STOW_MEMORY_DEVICE, 0));
}
static stow_status create_child(void)
{
    return get_pointer_status(result_space = stow_space_child(scenario.space, "new"));
}

static void verify_space(void)
{
    CHECK(stow_space_get("new") == result_space);
    CHECK(stow_release(stow_alloc(result_space, "made", 1)) == STOW_OK && stow_space_trim(result_space) == STOW_OK);
}

#ifdef SIMULATED_GPU
static stow_status load_space(void)
{
    return get_pointer_status(result_space = stow_space_get(SIMULATED_GPU));
}
static void load_gpu(void)
{
    CHECK(load_space() == STOW_OK);
}
#endif

static stow_status plan_scratch(void)
{
    CHECK(stow_scratch_plan(result_space ? result_space : scenario.space).planning_);
    return STOW_OK;
}

/* If the thread's state cannot be allocated, the label stays unformatted and the region is not pushed. */
static stow_status mark_step_and_region(void)
{
    CHECK(strncmp(stow_labelf("level %d", 1), "level ", 6) == 0);
    static uint64_t step;
    stow_set_step(step += 1000000);
    stow_step();
    stow_region_push("solve");
    stow_region_pop();
    return stow_last_error() == STOW_ERR_INVALID ? STOW_ERR_INVALID : STOW_OK;
}

static stow_status intern_string(void)
{
    const char *text = stow_intern("interned");
    CHECK(!text || strcmp(text, "interned") == 0);
    return get_pointer_status(text);
}

static stow_status index_out_of_bounds(void)
{
    stow_view view = STOW_VIEW(double, scenario.small, 10);
    CHECK(stow_view_rank(view) == 1 && STOW_AT(double, view, 10) == 0);
    CHECK(stow_last_error() == STOW_ERR_BOUNDS);
    return STOW_OK;
}

static int count_block(const stow_record *record, void *context)
{
    block_count++;
    return 0;
}

static stow_status run_queries(void)
{
    stow_usage usage;
    stow_setting setting;
    stow_memory_type type = stow_space_type(scenario.space);
    CHECK(stow_memory_type_parse(stow_memory_type_name(type), &type) == STOW_OK);
    CHECK(stow_memory_type_of(scenario.small) == type && stow_lookup(scenario.small, NULL));
    CHECK(stow_space_get(stow_space_name(scenario.space)) == scenario.space && stow_host());
    CHECK(stow_is_aligned(scenario.small, stow_space_alignment(scenario.space)));
    CHECK(stow_space_usage(NULL, &usage) == STOW_OK && usage.live_count == 4);
    CHECK(stow_label_usage(NULL, "small", &usage) == STOW_OK && usage.live_bytes == SMALL);
    CHECK(stow_foreach(NULL, count_block, NULL) == STOW_OK && block_count == 4);
    CHECK(stow_setting_get(0, &setting) && stow_mark_now() > 0 && *stow_version());
    CHECK(stow_status_name(stow_last_error()) && !*stow_last_message());
    CHECK(stow_space_headroom(scenario.space) > 0);
    stow_queue_native(scenario.queue);
    stow_set_error_handler(NULL, NULL);
    return stow_space_set_limit(scenario.space, SIZE_MAX);
}

/* With a valid queue, the call takes the same path as stow_space_get() for a GPU. */
static stow_status pass_null_sycl_queue(void)
{
    CHECK(!stow_space_of_queue("sycl", NULL, 0));
    CHECK(stow_last_error() == STOW_ERR_INVALID);
    return STOW_OK;
}

/* The scenario's blocks belong to the parent process, so they are not leaks in a trial. */
static void leak_shared_block(void)
{
    allocate_host_block();
    scenario.extra_reference = stow_retain(scenario.result_block);
}

/* Without memory, a report may omit details, but its totals must be correct. */
static stow_status print_listings(void)
{
    char text[4096] = "";
    size_t total_count = 0;
    int fd = memfd_create("listing", 0);
    FILE *out = fdopen(fd, "w");
    CHECK(out);
    for (int detail = 0; detail < 2; detail++)
        total_count +=
            scenario.bypass_macros ? stow_print_records_fd(fd, NULL, detail) : stow_print_records(out, NULL, detail);
    total_count += scenario.bypass_macros ? stow_leaks_since_fd(0, fd) : stow_leaks_since(0, out);
    CHECK(pread(fd, text, sizeof text - 1, 0) > 0 && fclose(out) == 0 && total_count == 11);
    CHECK(strstr(text, "= 618100 bytes in 5 blocks"));
    CHECK(strstr(text, "leaked 100 bytes in 1 block"));
    return STOW_OK;
}

/* Without memory, the search may give no result, but it must never report a reachable block as an orphan. */
static stow_status search_for_orphans(void)
{
    size_t count = scenario.bypass_macros ? stow_print_orphans_fd(-1) : stow_print_orphans(NULL);
    CHECK(count == 0 || count == SIZE_MAX);
    return STOW_OK;
}

static int reduce_single_rank(void *, stow_reduction, int64_t *, int)
{
    return 0;
}

static stow_status print_job_summary(void)
{
    char text[4096] = "";
    int fd = memfd_create("job", 0);
    FILE *out = fdopen(fd, "w");
    CHECK(out);
    CHECK((scenario.bypass_macros ? stow_print_ranks_fd(fd, 0, reduce_single_rank, NULL)
                                  : stow_print_ranks(out, 0, reduce_single_rank, NULL)) == 0);
    CHECK(pread(fd, text, sizeof text - 1, 0) > 0 && fclose(out) == 0);
    CHECK(strstr(text, "a job of 1 rank"));
    return STOW_OK;
}

/* The file must exist if and only if the call succeeded, and no temporary file may remain. */
static stow_status write_dump(void)
{
    char directory[] = "dump-XXXXXX", path[64];
    CHECK(mkdtemp(directory));
    snprintf(path, sizeof path, "%s/dump.jsonl", directory);
    stow_status status = stow_dump(path);
    CHECK((unlink(path) == 0) == (status == STOW_OK) && rmdir(directory) == 0);
    return status;
}

const struct call calls[] = {
    {" stow_alloc stow_alloc_at ", ON_EACH_SPACE, allocate_small, verify_allocated},
    {" stow_alloc (after releases) ", ON_EACH_SPACE, allocate_small, verify_allocated, release_many},
    {" stow_array_alloc stow_array_alloc_at ", ON_EACH_SPACE, allocate_large, verify_allocated},
    {" stow_array_alloc (after releases) ", ON_EACH_SPACE, allocate_large, verify_allocated, release_many},
    {" stow_aligned_alloc stow_aligned_alloc_at ", ON_EACH_SPACE, allocate_aligned, verify_allocated, set_limit},
    {" stow_calloc stow_calloc_at ", ON_EACH_SPACE, allocate_zeroed, verify_zeroed},
    {" stow_realloc stow_realloc_at ", ON_EACH_SPACE, grow_large, verify_reallocated, set_limit},
    {" stow_realloc (shared) ", ON_EACH_SPACE, grow_small, verify_reallocated, share_block},
    {" stow_realloc_in stow_realloc_in_at ", ON_EACH_SPACE, move_to_space, verify_reallocated},
    {" stow_retain stow_retain_at ", ON_ONE_SPACE, retain_block, verify_shared},
    {" stow_lookup_retain stow_lookup_retain_at ", ON_ONE_SPACE, find_and_retain, verify_shared},
    {" stow_release stow_release_at stow_free stow_free_at ", ON_EACH_SPACE, release_blocks},
    {" stow_adopt stow_adopt_at ", ON_ONE_SPACE, adopt_outside, verify_allocated, set_limit},
    {" stow_adopt (inside a block) ", ON_ONE_SPACE, adopt_inside, verify_allocated},
    {" stow_relabel ", ON_EACH_SPACE, relabel_block, verify_relabelled},
    {" stow_label ", ON_EACH_SPACE, label_interior_pointer, verify_relabelled},
    {" stow_keep ", ON_ONE_SPACE, keep_block, verify_kept},
    {" stow_check stow_check_at ", ON_EACH_SPACE, check_block, NULL, share_block},
    {" stow_check_all stow_check_all_at ", ON_ONE_SPACE, check_all_blocks, NULL, share_block},
    {" stow_space_trim ", ON_EACH_SPACE, trim_space, NULL, release_many},
    {" stow_copy stow_copy_at ", ON_EACH_SPACE, copy_block, verify_copied},
    {" stow_memset stow_memset_at ", ON_EACH_SPACE, fill_block, verify_copied},
    {" stow_convert ", ON_EACH_SPACE, convert_block, verify_copied},
    {" stow_queue_create stow_queue_wrap ", ON_ONE_SPACE, create_queue, NULL, set_up_without_queue},
    {" stow_copy_async ", ON_EACH_SPACE, copy_async, verify_async_copy},
    {" stow_copy_async (staged) ", ON_ONE_SPACE, copy_async_staged, verify_async_copy},
    {" stow_alloc_async stow_alloc_async_at ", ON_EACH_SPACE, allocate_async, verify_allocated},
    {" stow_release_async stow_release_async_at ", ON_EACH_SPACE, release_async, NULL, set_up_async_block},
    {" stow_memset_async stow_memset_async_at ", ON_EACH_SPACE, fill_async, verify_async_copy},
    {" stow_queue_wait ", ON_ONE_SPACE, wait_for_queue, verify_async_copy, start_copy},
    {" stow_queue_destroy ", ON_ONE_SPACE, destroy_queue, verify_copied, start_copy},
    {" stow_pin ", ON_ONE_SPACE, pin_block, verify_pinned, allocate_host_block},
    {" stow_unpin ", ON_ONE_SPACE, unpin_block, verify_pinned, pin_host_block},
    {" stow_prefetch stow_advise ", ON_EACH_SPACE, apply_memory_hint},
    {" stow_space_allocate stow_space_deallocate ", ON_EACH_SPACE, allocate_raw_bytes},
    {" stow_space_create ", ON_ONE_SPACE, create_space, verify_space},
    {" stow_space_child ", ON_ONE_SPACE, create_child, verify_space},
#ifdef SIMULATED_GPU
    {" stow_space_get (a GPU) ", ON_ONE_SPACE, load_space},
    {" stow_scratch_plan (a GPU) ", ON_ONE_SPACE, plan_scratch, NULL, load_gpu},
#endif
    {" stow_space_of_queue (rejected) ", ON_ONE_SPACE, pass_null_sycl_queue},
    {" stow_scratch_plan ", NO_FAILURE_POINTS, plan_scratch},
    {" stow_print_records stow_print_records_fd stow_leaks_since stow_leaks_since_fd ", ON_ONE_SPACE, print_listings,
     NULL, leak_shared_block},
    {" stow_print_orphans stow_print_orphans_fd ", ON_ONE_SPACE, search_for_orphans, NULL, allocate_host_block},
    {" stow_print_ranks stow_print_ranks_fd ", ON_ONE_SPACE, print_job_summary},
    {" stow_dump ", ON_ONE_SPACE, write_dump},
    {" stow_labelf stow_step stow_set_step stow_region_push stow_region_pop ", ON_ONE_SPACE, mark_step_and_region},
    {" stow_intern ", ON_ONE_SPACE, intern_string},
    {" stow_view_bind stow_view_report ", ON_ONE_SPACE, index_out_of_bounds},
    {" stow_host stow_space_get stow_space_name stow_space_type stow_space_alignment"
     " stow_space_usage stow_space_set_limit stow_label_usage stow_lookup stow_foreach"
     " stow_memory_type_of stow_memory_type_name stow_memory_type_parse stow_mark_now"
     " stow_setting_get stow_version stow_status_name stow_last_error stow_last_message"
     " stow_set_error_handler stow_queue_native stow_space_headroom ",
     NO_FAILURE_POINTS, run_queries},
    {0}};
