/* A custom space that implements `resize` and `discard`. */
#include "support.h"

#include <errno.h>
#include <sys/mman.h>

static struct {
    size_t allocated_bytes, resize_count, discarded_bytes;
    int should_fail_resize;
} state;

static void *map_chunk(void *self, size_t size)
{
    void *chunk = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(chunk != MAP_FAILED);
    state.allocated_bytes += size;
    return chunk;
}

static void unmap_chunk(void *self, void *ptr, size_t size)
{
    REQUIRE(munmap(ptr, size) == 0);
    state.allocated_bytes -= size;
    errno = EBADF;
}

static void *move_chunk(void *self, void *ptr, size_t old_size, size_t new_size)
{
    state.resize_count++;
    if (state.should_fail_resize)
        return NULL;
    void *moved = memcpy(map_chunk(self, new_size), ptr, old_size < new_size ? old_size : new_size);
    unmap_chunk(self, ptr, old_size);
    return moved;
}

/* Discarded memory has unspecified contents. */
static void discard_range(void *self, void *ptr, size_t size)
{
    REQUIRE(stow_is_aligned(ptr, 64 * KIB) && size > 0 && size % (64 * KIB) == 0);
    memset(ptr, 0xdd, size);
    state.discarded_bytes += size;
}

static stow_space *create_resizable_space(void)
{
    stow_space_ops ops = {.struct_size = sizeof ops,
                          .type = STOW_MEMORY_HOST,
                          .allocate = map_chunk,
                          .deallocate = unmap_chunk,
                          .resize = move_chunk,
                          .discard = discard_range};
    return stow_space_create("elastic", &ops, NULL);
}

TEST(realloc_of_large_block_uses_resize)
{
    static const size_t sizes[] = {3 * MIB, 9 * MIB, 700 * KIB};
    stow_space *space = create_resizable_space();
    char *block = allocate_filled_block(space, "grid", MIB, 1);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        block = stow_realloc(block, sizes[i]);
        assert_filled(block, 700 * KIB, 1);
        assert_ok(stow_check(block));
        ck_assert_ptr_eq(get_record(block + sizes[i] - 1).data, block);
        ck_assert_uint_eq(state.resize_count, i + 1);
        ck_assert_uint_eq(get_usage(space).reserved_bytes, state.allocated_bytes);
        ck_assert_uint_eq(get_record(block).base_size, state.allocated_bytes);
    }
    stow_release(block);
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(state.allocated_bytes, 0);
}

/* A chunk that `resize` moves is only page-aligned. */
TEST(realloc_of_overaligned_block_copies)
{
    char *block = stow_aligned_alloc(create_resizable_space(), "grid", 64 * KIB, 20 * MIB);
    for (size_t size = 30 * MIB; size < 80 * MIB; size += size / 2) {
        block = stow_realloc(block, size);
        ck_assert(block && stow_is_aligned(block, 64 * KIB));
    }
    ck_assert_uint_eq(state.resize_count, 0);
    stow_release(block);
}

TEST(realloc_copies_when_resize_fails)
{
    state.should_fail_resize = 1;
    char *block = stow_realloc(allocate_filled_block(create_resizable_space(), "grid", MIB, 1), 3 * MIB);
    ck_assert_uint_eq(state.resize_count, 1);
    assert_filled(block, MIB, 1);
    assert_status(stow_last_error(), STOW_OK);
    stow_release(block);
}

TEST(realloc_of_shared_block_does_not_resize)
{
    char *old = stow_retain(allocate_filled_block(create_resizable_space(), "grid", MIB, 1));
    char *grown = stow_realloc(old, 3 * MIB);
    ck_assert_uint_eq(state.resize_count, 0);
    assert_filled(old, MIB, 1);
    stow_release(old);
    stow_release(grown);
}

TEST(trim_discards_unused_ranges_once_and_preserves_live_blocks)
{
    static char *blocks[2000];
    stow_space *space = create_resizable_space();
    for (unsigned i = 0; i < COUNT(blocks); i++)
        blocks[i] = allocate_filled_block(space, "cell", 2000, i);
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (i % 200 != 0)
            stow_release(blocks[i]);

    assert_ok(stow_space_trim(space));
    size_t discarded_bytes = state.discarded_bytes;
    ck_assert_uint_gt(discarded_bytes, 2 * MIB);
    assert_ok(stow_space_trim(space));
    ck_assert_uint_eq(state.discarded_bytes, discarded_bytes);

    for (unsigned i = 0; i < COUNT(blocks); i++)
        if (i % 200 != 0)
            blocks[i] = allocate_filled_block(space, "cell", 2000, i);
    for (unsigned i = 0; i < COUNT(blocks); i++) {
        assert_filled(blocks[i], 2000, i);
        REQUIRE(stow_release(blocks[i]) == STOW_OK);
    }
}

TEST(release_of_chunk_preserves_errno)
{
    stow_space *space = create_resizable_space();
    void *block = stow_alloc(space, "more than the cache keeps", 300 * MIB);
    errno = EDOM;
    stow_release(block);
    int errno_after_release = errno;
    ck_assert_uint_eq(state.allocated_bytes, 0);
    ck_assert_int_eq(errno_after_release, EDOM);
}
