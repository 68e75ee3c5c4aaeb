/* Measures the resident memory and the mappings of the host pool. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support.h"
#include "team.h"

static int is_resident(const char *ptr)
{
    unsigned char state = 0;
    char *page = (char *)stow_align_down((uintptr_t)ptr, (size_t)getpagesize());
    return mincore(page, 1, &state) == 0 && (state & 1);
}

TEST(alloc_reuses_thread_cached_memory_for_other_sizes)
{
    static char *small[4096], *large[128];
    const size_t large_size = 256 << 10;
    size_t count = 0, reused = 0;
    for (size_t size = 8192; size <= 60000; size += size / 8)
        for (size_t total = 0; total < 512 << 10; total += size)
            small[count++] = memset(stow_alloc(stow_host(), "early", size), 7, size);
    for (size_t i = 0; i < count; i++)
        stow_release(small[i]);
    for (size_t i = 0; i < COUNT(large); i++)
        large[i] = stow_alloc(stow_host(), "late", large_size);

    for (size_t i = 0; i < count; i++)
        reused += stow_lookup(small[i], &(stow_record){});
    ck_assert_uint_ge(reused, count * 3 / 4);
    for (size_t i = 0; i < COUNT(large); i++)
        stow_release(large[i]);
}

TEST(trim_discards_free_pages_around_live_blocks)
{
    static char *blocks[16384];
    const size_t size = 4000, spacing = 512;
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = memset(stow_alloc(stow_host(), "mesh", size), 7, size);
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (i % spacing != 0)
            stow_release(blocks[i]);
    assert_ok(stow_space_trim(stow_host()));

    size_t resident = 0;
    for (size_t i = 0; i < COUNT(blocks); i++)
        resident += (size_t)is_resident(blocks[i]);
    ck_assert_uint_lt(resident, COUNT(blocks) / 10);
    for (size_t i = 0; i < COUNT(blocks); i += spacing) {
        ck_assert(blocks[i][0] == 7 && blocks[i][size - 1] == 7);
        assert_ok(stow_release(blocks[i]));
    }
}

static long count_page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

/* A copy would fault in every destination page, which is 32 faults even with huge pages. */
TEST(realloc_grows_unshared_large_block_without_copy)
{
    stow_release(stow_realloc(stow_alloc(stow_host(), "warm-up", MIB), 8 * MIB));
    char *block = memset(stow_alloc(stow_host(), "grid", 64 * MIB), 7, 64 * MIB);
    long faults = count_page_faults();
    block = stow_realloc(block, 128 * MIB);

    ck_assert_int_lt(count_page_faults() - faults, 24);
    ck_assert(block[0] == 7 && block[64 * MIB - 1] == 7);
    assert_ok(stow_release(block));
}

TEST(alloc_reuses_resident_pages_of_released_large_block)
{
    stow_release(memset(stow_alloc(stow_host(), "first", 64 * MIB), 7, 64 * MIB));
    char *block = stow_alloc(stow_host(), "second", 64 * MIB);
    ck_assert(is_resident(block + 32 * MIB));
    stow_release(block);
}

static size_t get_resident_bytes(void)
{
    size_t pages = 0;
    char line[256] = "";
    FILE *statm = fopen("/proc/self/statm", "r");
    REQUIRE(statm && fgets(line, sizeof line, statm) && fclose(statm) == 0);
    pages = strtoull(strchr(line, ' '), NULL, 10);
    return pages * (size_t)getpagesize();
}

static void *particles[300000];

static void allocate_labeled_particles(int)
{
    for (size_t i = 0; i < COUNT(particles); i++)
        particles[i] = stow_alloc(stow_host(), stow_labelf("particle %zu", i), 8);
}

static const int on_another_thread[] = {0, 1};

TEST_EACH(trim_frees_metadata_of_unused_labels, on_another_thread)
{
    /* Create this thread's heap first, or its first call would reuse the heap of the other thread. */
    stow_release(stow_alloc(stow_host(), "first", 8));
    size_t before = get_resident_bytes();
    if (on_another_thread[row])
        run_threads(1, allocate_labeled_particles);
    else
        allocate_labeled_particles(0);
    size_t max_resident_bytes = before + (get_resident_bytes() - before) / 6;
    for (size_t i = 0; i < COUNT(particles); i++)
        stow_release(particles[i]);
    /* A joined thread can still exist in the kernel for a short time. */
    for (int attempt = 0; attempt < 100 && get_resident_bytes() >= max_resident_bytes; attempt++) {
        usleep(20000);
        assert_ok(stow_space_trim(stow_host()));
    }
    ck_assert_uint_lt(get_resident_bytes(), max_resident_bytes);
}

static size_t count_mappings(void)
{
    size_t line_count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps != NULL);
    for (int byte; (byte = fgetc(maps)) != EOF;)
        line_count += byte == '\n';
    REQUIRE(fclose(maps) == 0);
    return line_count;
}

TEST(large_blocks_share_few_mappings)
{
    void *blocks[400];
    size_t before = count_mappings();
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = stow_alloc(stow_host(), "patch", 4 * MIB + 200 * KIB);
    ck_assert_uint_lt(count_mappings() - before, COUNT(blocks) / 10);
    for (size_t i = 0; i < COUNT(blocks); i++)
        assert_ok(stow_release(blocks[i]));
}

TEST(realloc_in_small_steps_rarely_remaps)
{
    void *block = stow_alloc(stow_host(), "history", MIB);
    stow_record record = {};
    size_t remaps = 0;
    for (size_t size = MIB; size < 256 * MIB; size += 64 * KIB) {
        size_t chunk_size = record.base_size;
        block = stow_realloc(block, size);
        REQUIRE(stow_lookup(block, &record));
        remaps += record.base_size != chunk_size;
    }
    ck_assert_uint_lt(remaps, 60);
    stow_release(block);
}

#define IDLE_THREADS 16

static pthread_barrier_t barrier;

static void cache_blocks_then_trim(int thread)
{
    for (size_t size = 64; size <= 64 * KIB; size += size / 4)
        stow_release(memset(stow_alloc(stow_host(), "work", size), 1, size));
    pthread_barrier_wait(&barrier);
    if (thread == 0)
        REQUIRE(stow_space_trim(stow_host()) == STOW_OK);
    stow_usage usage;
    pthread_barrier_wait(&barrier);
    REQUIRE(stow_space_usage(stow_host(), &usage) == STOW_OK && usage.reserved_bytes == 0);
}

TEST(trim_drains_caches_of_other_threads)
{
    pthread_barrier_init(&barrier, NULL, IDLE_THREADS);
    run_threads(IDLE_THREADS, cache_blocks_then_trim);
}

TEST(alloc_failure_reports_max_map_count)
{
    size_t page = (size_t)getpagesize(), max_splits = 1100000;
    stow_release(stow_alloc(stow_host(), "warm-up", 8));
    capture_reports();
    char *range = mmap(NULL, 2 * max_splits * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t split = 0;
    while (split < max_splits && mprotect(range + 2 * split * page, page, PROT_READ) == 0)
        split++;
    void *blocks[8] = {};
    for (size_t i = 0; i < COUNT(blocks) && get_report_count() == 0; i++)
        blocks[i] = stow_alloc(stow_host(), "grid", 64 * MIB);
    munmap(range, 2 * max_splits * page);
    for (size_t i = 0; i < COUNT(blocks); i++)
        stow_release(blocks[i]);
    /* On a system that allows millions of mappings, the loop does not reach the limit. */
    if (split < max_splits)
        assert_contains(take_report(STOW_ERR_NOMEM), "vm.max_map_count");
}
