/* Tests src/tag directly, with a mock interceptor. Unlike the real one, the mock can run under a sanitizer. */
#include "support.h"
#include "team.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "tag/tag.h"

static const struct site mock_site = {.text = "tags+0x1",
                                      .addresses =
                                          &(struct code_address){.text = "tags+0x1", .file_id = "", .offset = 1},
                                      .address_count = 1,
                                      .without_stack = &mock_site,
                                      .kind = SITE_PROGRAM};

static bool return_true(void)
{
    return true;
}

static bool decline_fault(stow_status, const char *)
{
    return false;
}

static void ignore_space_operation(bool)
{
}

static void ignore_label(const void *, const char *)
{
}

static thread_local bool should_pause_in_symbolizer;
static sem_t paused_semaphore, resume_semaphore;

static void run_after_optional_pause(void (*function)(void *context), void *context)
{
    if (should_pause_in_symbolizer) {
        should_pause_in_symbolizer = false;
        sem_post(&paused_semaphore);
        sem_wait(&resume_semaphore);
    }
    function(context);
}

static const struct interceptor mock_interceptor = {
    .process = &(const struct intercepted_process){.is_linked = true},
    .should_record = return_true,
    .on_label_change = ignore_label,
    .label_mapping = ignore_label,
    .handle_fault = decline_fault,
    .on_space_operation = ignore_space_operation,
    .run_untracked = run_after_optional_pause,
};

const struct shim stowage_private_shim = {.interceptor = &mock_interceptor};

static _Atomic(char *) slots[64];

static char *allocate_tagged(size_t size)
{
    char *data = reuse_cached_block(size, stow_host(), &mock_site);
    if (!data)
        REQUIRE(track_tagged_block(data = malloc(get_tagged_allocation_size(size)), size, stow_host(), &mock_site));
    return data;
}

static void free_tagged(char *data)
{
    enum untrack_result result = data ? untrack_tagged_block(data, "free()") : UNTRACK_MUST_NOT_FREE;
    REQUIRE(result != UNTRACK_NOT_FOUND);
    if (result == UNTRACK_MUST_FREE)
        free(data);
}

static size_t generate_size(uint64_t *state)
{
    return generate_random(state) % (generate_random(state) % 8 ? 1100 : 100000);
}

static void replace_random_block(uint64_t *state)
{
    void *data = atomic_exchange(&slots[generate_random(state) % 64], allocate_tagged(generate_size(state)));
    if (data && generate_random(state) % 4 == 0)
        REQUIRE(reallocate_tagged_block(&data, generate_size(state), stow_host(), &mock_site, realloc));
    free_tagged(data);
}

static int add_size(const stow_record *block, void *sum)
{
    REQUIRE(strcmp(block->label, mock_site.text) == 0);
    *(size_t *)sum += block->size;
    return 0;
}

TEST(lookup_and_usage_are_consistent_during_concurrent_frees)
{
    struct thread_group *threads = start_looping_threads(3, replace_random_block);
    for (size_t i = 0; i < 100000; i++) {
        stow_record block;
        const char *ptr = atomic_load(&slots[i % 64]);
        if (stow_lookup(ptr, &block))
            ck_assert_uint_le((size_t)(ptr - (char *)block.data), block.size);
    }
    join_threads(threads);

    size_t sum = 0;
    stow_usage usage;
    stow_foreach(NULL, add_size, &sum);
    stow_space_usage(stow_host(), &usage);
    ck_assert_uint_gt(sum, 0);
    ck_assert_uint_eq(usage.live_bytes, sum);
    for (size_t i = 0; i < 64; i++)
        free_tagged(slots[i]);
    ck_assert_uint_eq(stow_print_records(NULL, NULL, 0), 0);
}

/* Replaces pthread_join(): ThreadSanitizer reports a finished thread that is joined only after its exit handler. */
static sem_t finished_semaphore;

/* If the recorder's thread symbolizes the site first, this thread does not pause, and only posts the semaphore. */
static void *end_step_with_pause(void *unused)
{
    free_tagged(allocate_tagged(1));
    should_pause_in_symbolizer = true;
    stow_step();
    sem_post(&paused_semaphore);
    sem_post(&finished_semaphore);
    return unused;
}

/* A stream's write function. libc flushes streams after every exit handler, and so after the recording has ended. */
static ssize_t resume_symbolizing_thread(void *, const char *, size_t size)
{
    free_tagged(allocate_tagged(100000));
    sem_post(&resume_semaphore);
    sem_wait(&finished_semaphore);
    return (ssize_t)size;
}

SCENARIO(exit_during_symbolization)
{
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = resume_symbolizing_thread});
    REQUIRE(stream && fputc('x', stream) != EOF);
    REQUIRE(sem_init(&paused_semaphore, 0, 0) == 0 && sem_init(&resume_semaphore, 0, 0) == 0);
    pthread_t thread;
    REQUIRE(sem_init(&finished_semaphore, 0, 0) == 0 && pthread_create(&thread, NULL, end_step_with_pause, NULL) == 0);
    REQUIRE(pthread_detach(thread) == 0 && sem_wait(&paused_semaphore) == 0);
}

TEST(symbolizing_thread_writes_nothing_after_recording_ends)
{
    struct process_result result = RUN(exit_during_symbolization, "", "STOWAGE_RECORD=/dev/stdout");
    assert_exit(result, 0);
    const char *end = strstr(result.out, "{\"type\":\"end\"");
    ck_assert_ptr_nonnull(end);
    ck_assert_str_eq(strchr(end, '\n'), "\n");
}

static int add_mapping_size(const stow_record *mapping, void *total_size)
{
    *(size_t *)total_size += mapping->size;
    return 0;
}

TEST(mapping_tree_matches_array_model_after_random_changes)
{
    constexpr size_t page_count = 512;
    constexpr size_t page_size = 4096;
    bool is_mapped[page_count] = {};
    size_t expected_size = 0;
    uint64_t state = 1;
    for (int i = 0; i < 20000; i++) {
        size_t first_page = generate_random(&state) % page_count, expected_page = first_page;
        while (expected_page < page_count && !is_mapped[expected_page])
            expected_page++;
        struct mapping_range range = {first_page * page_size, page_count * page_size};
        struct tracked_mapping *mapping = find_first_mapping(range);
        REQUIRE((mapping ? mapping->range.start : range.end) == expected_page * page_size);

        range.end = range.start + page_size;
        if (is_mapped[first_page]) {
            delete_tracked_mapping(mapping);
            expected_size -= page_size;
        } else {
            REQUIRE(!find_first_mapping(range) && insert_tracked_mapping(range, stow_host(), &mock_site, NULL));
            expected_size += page_size;
        }
        is_mapped[first_page] = !is_mapped[first_page];
    }

    size_t listed_size = 0;
    stow_usage usage;
    ck_assert(for_each_mapping(add_mapping_size, &listed_size));
    stow_space_usage(stow_host(), &usage);
    ck_assert_uint_eq(listed_size, expected_size);
    ck_assert_uint_eq(usage.live_bytes, expected_size);
}
