/* Races between threads that share a queue, forced by pausing threads inside the fence operations. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "support.h"

/* A simulated in-order stream. A fence handle is the number of copies submitted before it. */
static atomic_intptr_t submitted, completed;

struct breakpoint {
    sem_t reached, resume;
};

static struct breakpoint create_breakpoint, query_breakpoint;
static _Thread_local struct breakpoint *thread_breakpoint;
static stow_queue *queue;
static char *field, host_buffer[64];

static void wait_at_breakpoint(struct breakpoint *breakpoint)
{
    if (thread_breakpoint != breakpoint)
        return;
    thread_breakpoint = NULL;
    sem_post(&breakpoint->reached);
    sem_wait(&breakpoint->resume);
}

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

static stow_status create_stream(void *self, void **native)
{
    *native = &submitted;
    return STOW_OK;
}

static void ignore_handle(void *self, void *handle)
{
}

static stow_status enqueue_copy(void *self, void *native, void *dst, const void *src, size_t size,
                                stow_direction direction)
{
    submitted++;
    return STOW_OK;
}

static stow_status wait_for_stream(void *self, void *native)
{
    completed = submitted;
    return STOW_OK;
}

static void *create_fence(void *self, void *native)
{
    intptr_t submitted_count = submitted;
    wait_at_breakpoint(&create_breakpoint);
    return (void *)submitted_count;
}

static int is_fence_passed(void *self, void *fence)
{
    int passed = (intptr_t)fence <= completed;
    wait_at_breakpoint(&query_breakpoint);
    return passed;
}

static void *enqueue_host_copy(void *breakpoint)
{
    thread_breakpoint = breakpoint;
    REQUIRE(stow_copy_async(queue, field, host_buffer, sizeof host_buffer) == STOW_OK);
    return NULL;
}

static pthread_t run_thread_to_breakpoint(struct breakpoint *breakpoint)
{
    pthread_t thread;
    sem_init(&breakpoint->reached, 0, 0);
    sem_init(&breakpoint->resume, 0, 0);
    REQUIRE(pthread_create(&thread, NULL, enqueue_host_copy, breakpoint) == 0);
    sem_wait(&breakpoint->reached);
    return thread;
}

static void resume_and_join_thread(struct breakpoint *breakpoint, pthread_t thread)
{
    sem_post(&breakpoint->resume);
    pthread_join(thread, NULL);
}

TEST(fence_does_not_complete_later_copy_from_another_thread)
{
    const stow_space_ops ops = {.struct_size = sizeof ops,
                                .type = STOW_MEMORY_DEVICE,
                                .allocate = allocate_chunk,
                                .deallocate = free_chunk,
                                .copy = copy_bytes,
                                .queue_create = create_stream,
                                .queue_destroy = ignore_handle,
                                .queue_copy = enqueue_copy,
                                .queue_wait = wait_for_stream,
                                .fence_create = create_fence,
                                .fence_is_passed = is_fence_passed,
                                .fence_destroy = ignore_handle};
    stow_space *space = stow_space_create("paused", &ops, NULL);
    queue = stow_queue_create(space);
    field = stow_alloc(space, "field", sizeof host_buffer);

    pthread_t create_thread = run_thread_to_breakpoint(&create_breakpoint);
    char *source = stow_alloc(stow_host(), "source", sizeof host_buffer);
    assert_ok(stow_copy_async(queue, field, source, sizeof host_buffer));
    stow_release(source);
    resume_and_join_thread(&create_breakpoint, create_thread);

    /* Complete only the first copy. While `query_thread` queries one fence, this thread queries the next. */
    completed = 1;
    pthread_t query_thread = run_thread_to_breakpoint(&query_breakpoint);
    enqueue_host_copy(NULL);
    resume_and_join_thread(&query_breakpoint, query_thread);
    ck_assert(stow_lookup(source, NULL));

    assert_ok(stow_queue_destroy(queue));
    ck_assert(!stow_lookup(source, NULL));
    stow_release(field);
}
