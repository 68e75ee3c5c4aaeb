/* Queues, pinning and peer copies in a user-defined space, through the optional members of stow_space_ops. */
#include <pthread.h>
#include <stdatomic.h>

#include "support.h"

static atomic_size_t queued_copy_count, wait_count, peer_copy_count, pinned_bytes;

static void *allocate_chunk(void *self, size_t size)
{
    return malloc(size);
}

static void free_chunk(void *self, void *ptr, size_t size)
{
    free(ptr);
}

static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction direction)
{
    memcpy(dst, src, size);
    return STOW_OK;
}

/* Two spaces are peers if their names have the same first character. */
static int is_peer(void *self, void *other)
{
    return *(char *)self == *(char *)other;
}

static stow_status copy_from_peer(void *self, void *dst, void *other, const void *src, size_t size)
{
    peer_copy_count++;
    return copy_bytes(self, dst, src, size, STOW_WITHIN_SPACE);
}

static stow_status create_stream(void *self, void **queue)
{
    *queue = malloc(1);
    return STOW_OK;
}

static void destroy_stream(void *self, void *queue)
{
    free(queue);
}

static stow_status enqueue_copy(void *self, void *queue, void *dst, const void *src, size_t size,
                                stow_direction direction)
{
    queued_copy_count++;
    return copy_bytes(self, dst, src, size, direction);
}

static stow_status wait_for_stream(void *self, void *queue)
{
    wait_count++;
    return STOW_OK;
}

/* A fence passes on its third query. */
static void *create_fence(void *self, void *queue)
{
    return calloc(1, 1);
}

static int is_fence_passed(void *self, void *fence)
{
    return ++*(char *)fence == 3;
}

static stow_status pin_range(void *self, void *ptr, size_t size)
{
    pinned_bytes += size;
    return STOW_OK;
}

static stow_status unpin_range(void *self, void *ptr, size_t size)
{
    pinned_bytes -= size;
    return STOW_OK;
}

static const stow_space_ops default_ops = {.struct_size = sizeof default_ops,
                                           .type = STOW_MEMORY_DEVICE,
                                           .allocate = allocate_chunk,
                                           .deallocate = free_chunk,
                                           .copy = copy_bytes,
                                           .is_peer = is_peer,
                                           .copy_from_peer = copy_from_peer,
                                           .queue_create = create_stream,
                                           .queue_destroy = destroy_stream,
                                           .queue_copy = enqueue_copy,
                                           .queue_wait = wait_for_stream,
                                           .pin = pin_range,
                                           .unpin = unpin_range};

static stow_space *create_space(char *name)
{
    return stow_space_create(name, &default_ops, name);
}

TEST(space_create_rejects_incomplete_operation_group)
{
    stow_space_ops ops = default_ops;
    ops.queue_wait = NULL;
    assert_returns_null(stow_space_create("half", &ops, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "queue_wait go together");
}

TEST(copy_is_direct_only_between_peers)
{
    stow_space *source_space = create_space("a0");
    void *src = allocate_filled_block(source_space, "source", 100, 1);
    void *peer_block = stow_alloc(create_space("a1"), "near", 100),
         *non_peer_block = stow_alloc(create_space("b0"), "far", 100);
    assert_ok(stow_copy(peer_block, src, 100));
    assert_ok(stow_copy(non_peer_block, peer_block, 100));
    assert_filled(non_peer_block, 100, 1);
    ck_assert_uint_eq(peer_copy_count, 1);

    stow_queue *queue = stow_queue_create(source_space);
    assert_ok(stow_copy_async(queue, peer_block, src, 100));
    ck_assert(queued_copy_count == 1 && wait_count == 0 && get_record(peer_block).refs == 2);
    assert_ok(stow_copy_async(queue, non_peer_block, peer_block, 100));
    ck_assert(queued_copy_count == 1 && wait_count == 1 && get_record(peer_block).refs == 1);
    assert_ok(stow_queue_destroy(queue));
    stow_release(src);
    stow_release(peer_block);
    stow_release(non_peer_block);
}

TEST(pin_and_unpin_accept_ranges_in_any_order)
{
    enum {
        RANGE_COUNT = 1000,
        RANGE_SIZE = 8
    };
    static char memory[RANGE_COUNT][RANGE_SIZE];
    stow_space *space = create_space("a");
    for (size_t i = 0; i < RANGE_COUNT; i++)
        assert_ok(stow_pin(space, memory[i * 7 % RANGE_COUNT], RANGE_SIZE));
    ck_assert_uint_eq(pinned_bytes, sizeof memory);
    assert_status(stow_unpin(stow_host(), memory[0]), STOW_ERR_INVALID);
    for (size_t i = 0; i < RANGE_COUNT; i++) {
        char *range = memory[i * 13 % RANGE_COUNT];
        REQUIRE(stow_memory_type_of(range + RANGE_SIZE - 1) == STOW_MEMORY_PINNED);
        assert_ok(stow_unpin(space, range));
        REQUIRE(stow_memory_type_of(range) == STOW_MEMORY_UNREGISTERED);
    }
    ck_assert_uint_eq(pinned_bytes, 0);
}

TEST(queue_and_pin_calls_reject_null_arguments)
{
    char byte = 0;
    assert_returns_null(stow_queue_create(NULL), STOW_ERR_INVALID);
    assert_returns_null(stow_queue_wrap(NULL, &byte), STOW_ERR_INVALID);
    assert_status(stow_copy_async(NULL, &byte, &byte, 1), STOW_ERR_INVALID);
    assert_status(stow_queue_wait(NULL), STOW_ERR_INVALID);
    assert_ok(stow_queue_destroy(NULL));
    assert_status(stow_pin(NULL, &byte, 1), STOW_ERR_INVALID);
    assert_status(stow_pin(stow_host(), NULL, 1), STOW_ERR_INVALID);
    assert_status(stow_unpin(NULL, &byte), STOW_ERR_INVALID);
}

static void *enqueue_halo_copies(void *queue)
{
    char host_buffer[16] = {0};
    for (int i = 0; i < 3000; i++) {
        void *halo = stow_alloc(stow_space_get("fenced"), "halo", sizeof host_buffer);
        REQUIRE(stow_copy_async(queue, halo, host_buffer, sizeof host_buffer) == STOW_OK);
        stow_release(halo);
        if (i % 100 == 0)
            REQUIRE(stow_queue_wait(queue) == STOW_OK);
    }
    return NULL;
}

TEST(shared_queue_releases_blocks_of_all_threads)
{
    stow_space_ops ops = default_ops;
    ops.fence_create = create_fence;
    ops.fence_is_passed = is_fence_passed;
    ops.fence_destroy = destroy_stream;
    stow_queue *queue = stow_queue_create(stow_space_create("fenced", &ops, "f"));
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, enqueue_halo_copies, queue) == 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    assert_ok(stow_queue_wait(queue));
    assert_live(NULL, 0, 0);
    assert_ok(stow_queue_destroy(queue));
}
