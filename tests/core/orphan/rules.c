/* The rules that decide whether a pointer makes a block reachable. */
#include <sys/mman.h>
#include <unistd.h>

#include "fixture.h"

#define HEADER ((ptrdiff_t)sizeof(stow_header))

static void *volatile global;
static _Thread_local void *volatile per_thread;

static const struct {
    ptrdiff_t offset;
    size_t orphans;
} pointers[] = {{0, 0}, {37, 0}, {100, 0}, {101, 1}, {-1, 0}, {-HEADER, 0}, {-HEADER - 1, 1}};

TEST_EACH(scan_accepts_pointers_from_header_to_one_past_end, pointers)
{
    store_pointer(&global, allocate_hidden_block(stow_host(), "grid", 100), pointers[row].offset);

    ck_assert_uint_eq(count_orphans(), pointers[row].orphans);
    release_all_blocks();
}

static void *volatile *map_page(int sharing)
{
    return mmap(NULL, 4096, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
}

TEST(scan_reaches_block_from_each_root_kind)
{
    void *volatile local = NULL;
    void *volatile *roots[] = {&global, &per_thread, &local, malloc(8), map_page(MAP_PRIVATE), map_page(MAP_SHARED)};
    hidden_pointer block = allocate_hidden_block(stow_host(), "grid", 100);
    for (size_t i = 0; i < COUNT(roots); i++) {
        store_pointer(roots[i], block, 0);
        ck_assert_msg(count_orphans() == 0, "root %zu holds nothing", i);
        *roots[i] = NULL;
        ck_assert_msg(count_orphans() == 1, "root %zu still holds it", i);
    }
    free((void *)roots[3]);
    release_all_blocks();
}

TEST(scan_reports_unreachable_cycle)
{
    hidden_pointer a = allocate_hidden_block(stow_host(), "a", 16), b = allocate_hidden_block(stow_host(), "b", 16);
    link_blocks(a, 0, b, 0);
    link_blocks(b, 0, a, 0);
    link_blocks(b, 1, allocate_hidden_block(stow_host(), "leaf", 0), 0);

    ck_assert_uint_eq(count_orphans(), 3);
    store_pointer(&global, a, 0);
    ck_assert_uint_eq(count_orphans(), 0);
    release_all_blocks();
}

static const size_t holder_sizes[] = {64, 100000, 8 * MIB};

TEST_EACH(scan_ignores_pointers_in_released_block, holder_sizes)
{
    hidden_pointer holder = allocate_hidden_block(stow_host(), "holder", holder_sizes[row]);
    link_blocks(holder, holder_sizes[row] / 8 - 1, allocate_hidden_block(stow_host(), "cells", 24), 0);
    store_pointer(&global, holder, 0);
    ck_assert_uint_eq(count_orphans(), 0);

    stow_release(global);
    ck_assert_uint_eq(count_orphans(), 1);
    release_all_blocks();
}

TEST(scan_treats_kept_block_as_root)
{
    hidden_pointer table = allocate_hidden_block(stow_host(), "table", 8);
    link_blocks(table, 0, allocate_hidden_block(stow_host(), "row", 8), 0);
    stow_keep(decode_pointer(table));

    ck_assert_uint_eq(count_orphans(), 0);
    release_all_blocks();
}

static size_t count_resident_pages(void *start, size_t size)
{
    static unsigned char states[64 * MIB / 4096];
    size_t page = (size_t)getpagesize(), count = 0;
    REQUIRE(mincore((void *)stow_align_down((uintptr_t)start, page), size, states) == 0);
    for (size_t i = 0; i < size / page; i++)
        count += states[i] & 1;
    return count;
}

TEST(scan_skips_untouched_and_protected_pages)
{
    const size_t size = 64 * MIB;
    char *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *truncated = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0);
    char *guarded = memset(stow_aligned_alloc(stow_host(), "guarded", 64 * KIB, MIB), 1, MIB);
    global = stow_alloc(stow_host(), "sparse", size);
    per_thread = guarded;
    REQUIRE(truncated != MAP_FAILED && mprotect(guarded, 64 * KIB, PROT_NONE) == 0);
    allocate_hidden_block(stow_host(), "lost", 8);
    size_t before = count_resident_pages(global, size);

    assert_matches(capture_orphan_report(), "*\"lost\"*\n not searched: 64.0 KiB *");
    ck_assert_uint_eq(count_resident_pages(global, size), before);
    ck_assert_uint_eq(count_resident_pages(shared, size), 0);
    mprotect(guarded, 64 * KIB, PROT_READ | PROT_WRITE);
    release_all_blocks();
}
