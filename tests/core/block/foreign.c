/* Addresses that Stowage did not allocate. */
#include "support.h"

#include <sys/mman.h>

TEST(lookup_accepts_any_address)
{
    static const uintptr_t edges[] = {1, 4096, (uintptr_t)1 << 47, (uintptr_t)1 << 56, INTPTR_MAX, UINTPTR_MAX};
    char *block = stow_alloc(stow_host(), "grid", 100);
    stow_record record;

    ck_assert(!stow_lookup(NULL, &record) && !stow_lookup_retain(NULL, &record));
    ck_assert_int_eq(stow_memory_type_of(NULL), STOW_MEMORY_NONE);
    ck_assert_int_eq(stow_memory_type_of(&record), STOW_MEMORY_UNREGISTERED);
    for (size_t i = 0; i < COUNT(edges); i++) {
        ck_assert(!stow_lookup((void *)edges[i], &record));
        ck_assert_int_eq(stow_memory_type_of((void *)edges[i]), STOW_MEMORY_UNREGISTERED);
    }
    for (int bit = 7; bit < 64; bit++)
        ck_assert(!stow_lookup((void *)((uintptr_t)block ^ (uintptr_t)1 << bit), &record));
    assert_ok(stow_last_error());
    stow_release(block);
}

TEST(lookup_finds_only_block_bytes_in_chunk)
{
    stow_record record = get_record(stow_alloc(get_test_space("test-device"), "grid", 100));
    size_t found = 0;
    for (size_t i = 0; i < record.base_size + 8192; i++)
        found += (size_t)stow_lookup((void *)((uintptr_t)record.base - 4096 + i), NULL);
    ck_assert_uint_eq(found, 100);
    stow_release(record.data);
}

TEST(retain_release_and_free_accept_null)
{
    ck_assert_ptr_null(stow_retain(NULL));
    assert_ok(stow_release(NULL));
    stow_free(NULL);
    assert_ok(stow_last_error());
}

TEST(release_does_not_read_before_foreign_pointer)
{
    char *page = mmap(NULL, 64 * KIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    capture_reports();
    assert_status(stow_release(page + 256), STOW_ERR_FOREIGN);
}

TEST(forged_header_is_not_recognized)
{
    char *block = stow_alloc(stow_host(), "grid", 64);
    _Alignas(64) char forgery[256];
    memcpy(forgery + 32, stow_header_of(block), sizeof(stow_header) + 64 + 8);
    capture_reports();

    assert_status(stow_release(forgery + 64), STOW_ERR_FOREIGN);
    assert_ok(stow_release(block));
}

/* glibc reuses a freed address immediately, but a sanitizer does not. */
#if !UNDER_SANITIZER
TEST(free_passes_foreign_pointers_to_libc)
{
    uintptr_t addresses[100];
    size_t repeats = 0;
    for (size_t i = 0; i < COUNT(addresses); i++) {
        void *plain = malloc(100);
        addresses[i] = (uintptr_t)plain;
        stow_free(plain);
        repeats += i > 0 && addresses[i] == addresses[i - 1];
    }
    ck_assert_uint_gt(repeats, 0);
    assert_ok(stow_last_error());
}
#endif

TEST(copy_and_memset_work_on_untracked_host_memory)
{
    char text[] = "abcdef";
    assert_ok(stow_copy(text + 1, text, 4));
    assert_ok(stow_memset(text, '-', 1));
    ck_assert_str_eq(text, "-abcdf");
}

static void free_adopted(void *ptr, void *context)
{
    (void)context;
    free(ptr);
}

TEST(adjacent_adopted_ranges_are_distinguished)
{
    size_t count = 20000;
    char *arena = malloc(3 * count + 1);
    assert_ok(stow_adopt(stow_host(), "arena", arena, 3 * count + 1, free_adopted, NULL));
    for (size_t i = 0; i < count; i++)
        assert_ok(stow_adopt(stow_host(), "node", arena + 1 + 3 * i, 3, NULL, NULL));
    stow_release(arena);

    for (size_t i = 0; i < count; i++) {
        char *node = arena + 1 + 3 * (i * 7919 % count);
        REQUIRE(get_record(node + 2).data == node);
        assert_ok(stow_release(node));
    }
    assert_live(stow_host(), 0, 0);
}

TEST(adopt_rejects_enclosing_or_straddling_range)
{
    static char arena[300];
    assert_ok(stow_adopt(stow_host(), "middle", arena + 100, 100, NULL, NULL));

    assert_status(stow_adopt(stow_host(), "all", arena, 300, NULL, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "overlaps");
    assert_status(stow_adopt(stow_host(), "low", arena, 101, NULL, NULL), STOW_ERR_INVALID);
    assert_status(stow_adopt(stow_host(), "high", arena + 199, 2, NULL, NULL), STOW_ERR_INVALID);
    stow_release(arena + 100);
}

TEST(adopt_rejects_released_pool_memory)
{
    char *block = stow_alloc(stow_host(), "gone", 100);
    stow_release(block);
    capture_reports();

    ck_assert_int_ne(stow_adopt(stow_host(), "ghost", block + 8, 8, NULL, NULL), STOW_OK);
    assert_status(stow_memset(block, 0, 8), STOW_ERR_RELEASED);
    assert_live(stow_host(), 0, 0);
}
