/* Checks Stowage's lookup, retain and label functions on blocks from malloc. Requires `stowage run`. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <stowage/stowage.h>
#include <string.h>

#include "../../whole/faults/check_macro.h"

#define SLOT_COUNT 512

static int is_in_block(const char *ptr, const char *data, size_t size)
{
    stow_record record;
    return stow_lookup(ptr, &record) && record.data == data && record.size == size;
}

static void test_lookup_finds_every_size_by_any_address(void)
{
    uint64_t last_id = 0, step_count = 0;
    for (size_t size = 0; size < (size_t)3 << 30; size += size < 1100 ? 1 : size / 3) {
        stow_step();
        char *data = size % 3 ? malloc(size) : memalign(64 << size % 7, size);
        stow_record record;
        CHECK(stow_lookup(data, &record) && record.data == data && record.size == size);
        CHECK(record.refs == 1 && record.flags == STOW_RECORD_ADOPTED && record.id > last_id);
        CHECK(record.step == ++step_count);
        CHECK(strstr(stow_space_name(record.space), "malloc"));
        CHECK(is_in_block(data + size / 2, data, size));
        CHECK(size == 0 || is_in_block(data + size - 1, data, size));
        CHECK(!stow_lookup(data + size + (size == 0), NULL) && !stow_lookup(data - 1, NULL));
        last_id = record.id;
        uintptr_t address = (uintptr_t)data;
        free(data);
        CHECK(!stow_lookup((void *)address, NULL));
    }
    CHECK(!stow_lookup(NULL, NULL) && !stow_lookup((void *)UINTPTR_MAX, NULL));
}

static void test_malloc_block_supports_retain_and_relabel(size_t size)
{
    stow_record before, after;
    char *data = memset(malloc(size), 'x', size);
    CHECK(stow_lookup(data, &before));
    stow_step();
    CHECK(stow_retain(data) == data && stow_lookup(data + 1, &after));
    CHECK(after.refs == 2 && after.id == before.id && after.step == before.step);
    CHECK(stow_release(data) == STOW_OK && stow_relabel(data, "named") == STOW_OK);
    CHECK(malloc_usable_size(data) == size);
    data = realloc(data, 2 * size);
    CHECK(is_in_block(data, data, 2 * size) && data[size - 1] == 'x');
    CHECK(stow_lookup_retain(data + 1, &after) && after.refs == 2);
    free(data);
    CHECK(stow_release(after.data) == STOW_OK && !stow_lookup(after.data, NULL));
    stow_usage usage;
    CHECK(stow_label_usage(NULL, "named", &usage) == STOW_OK && usage.live_count == 0);
}

static _Atomic(char *) slots[SLOT_COUNT];
static atomic_int running_thread_count = 2;

static void *replace_blocks(void *seed)
{
    unsigned state = (unsigned)(uintptr_t)seed;
    for (int round = 0; round < 100; round++) {
        for (int i = 0; i < SLOT_COUNT; i++) {
            size_t size = 1 + 2 * ((size_t)rand_r(&state) % (i % 8 ? 500 : 100000));
            char *data = atomic_exchange(&slots[i], malloc(size));
            free(data && i % 3 == 0 ? realloc(data, size + 2) : data);
        }
        /* Frees every block, so that malloc_trim unmaps the memory behind the main thread's stale pointers. */
        for (int i = 0; i < SLOT_COUNT; i++)
            free(atomic_exchange(&slots[i], NULL));
        malloc_trim(0);
    }
    running_thread_count--;
    return NULL;
}

static void test_lookup_is_safe_during_concurrent_free(void)
{
    stow_usage before, after;
    stow_record record;
    pthread_t threads[2];
    char *probe = malloc(1);
    CHECK(stow_lookup(probe, &record));
    stow_space *malloc_space = record.space;
    stow_space_usage(malloc_space, &before);
    for (uintptr_t i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, replace_blocks, (void *)i);
    for (size_t i = 0; running_thread_count > 0; i++) {
        const char *ptr = slots[i % SLOT_COUNT];
        if (stow_lookup(ptr, &record))
            CHECK((size_t)(ptr - (char *)record.data) <= record.size && record.space == malloc_space);
        if (i % 100000 == 0)
            stow_print_records(NULL, NULL, 0);
    }
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    stow_space_usage(malloc_space, &after);
    /* The tolerance covers the blocks that libc keeps for each thread. */
    CHECK(after.live_count - before.live_count <= 4 && after.live_bytes - before.live_bytes < 4096);
    CHECK(stow_print_records(NULL, malloc_space, 0) <= after.live_count);
    free(probe);
}

int main(void)
{
    puts("began");
    test_lookup_finds_every_size_by_any_address();
    test_malloc_block_supports_retain_and_relabel(24);
    test_malloc_block_supports_retain_and_relabel(300000);
    test_lookup_is_safe_during_concurrent_free();
    puts("ended");
}
