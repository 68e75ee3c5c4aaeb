#include "lazy_space.h"

#include <pthread.h>

static constexpr size_t MAX_STREAMS = 64;

struct work {
    enum {
        COPY,
        WRITE,
        EXPECT,
        EXPECT_HEADER
    } kind;
    void *dst;
    const void *src;
    size_t size;
    int byte;
    struct work *next;
};

struct stream {
    struct work *first, *last;
    size_t submitted, completed;
};

struct fence {
    const struct stream *stream;
    size_t work_count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stream streams[MAX_STREAMS];
static size_t stream_count, max_bytes;
static struct lazy_space_stats stats;

static void execute_work(const struct work *work)
{
    const unsigned char *bytes = work->dst;
    if (work->kind == COPY) {
        memcpy(work->dst, work->src, work->size);
    } else if (work->kind == WRITE) {
        memset(work->dst, work->byte, work->size);
    } else if (work->kind == EXPECT) {
        REQUIRE(bytes[0] == work->byte && memcmp(bytes, bytes + 1, work->size - 1) == 0);
    } else {
        const stow_header *header = stow_header_of(work->dst);
        REQUIRE(header->size == work->size && strcmp(header->label, work->src) == 0);
    }
}

/* The caller must hold `lock`. */
static void run_stream(struct stream *stream, size_t remaining_count)
{
    for (; stream->submitted - stream->completed > remaining_count; stream->completed++) {
        struct work *work = stream->first;
        stream->first = work->next;
        execute_work(work);
        free(work);
    }
}

static void submit_work(struct stream *stream, struct work item)
{
    struct work *work = malloc(sizeof *work);
    REQUIRE(work != NULL);
    *work = item;
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->submitted++;
    stats.queued_copy_count += item.kind == COPY;
    pthread_mutex_unlock(&lock);
}

static void *allocate_chunk(void *self, size_t size)
{
    pthread_mutex_lock(&lock);
    bool has_capacity = size <= max_bytes - stats.allocated_bytes;
    stats.allocation_count += has_capacity;
    stats.allocated_bytes += has_capacity ? size : 0;
    pthread_mutex_unlock(&lock);
    return has_capacity ? malloc(size) : NULL;
}

static void free_chunk(void *self, void *ptr, size_t size)
{
    pthread_mutex_lock(&lock);
    stats.allocated_bytes -= size;
    stats.wait_count++;
    pthread_mutex_unlock(&lock);
    free(ptr);
}

/* Like cudaMemcpy with non-blocking streams, this copy is not ordered after any stream's work. */
static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction direction)
{
    pthread_mutex_lock(&lock);
    memcpy(dst, src, size);
    stats.wait_count++;
    pthread_mutex_unlock(&lock);
    return STOW_OK;
}

static stow_status synchronize_device(void *self)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < stream_count; i++)
        run_stream(&streams[i], 0);
    stats.synchronization_count++;
    stats.wait_count++;
    pthread_mutex_unlock(&lock);
    return STOW_OK;
}

static stow_status create_stream(void *self, void **native)
{
    pthread_mutex_lock(&lock);
    REQUIRE(stream_count < MAX_STREAMS);
    *native = &streams[stream_count++];
    pthread_mutex_unlock(&lock);
    return STOW_OK;
}

static void destroy_stream(void *self, void *native)
{
}

static stow_status enqueue_copy(void *self, void *native, void *dst, const void *src, size_t size,
                                stow_direction direction)
{
    submit_work(native, (struct work){.kind = COPY, .dst = dst, .src = src, .size = size});
    return STOW_OK;
}

static stow_status wait_for_stream(void *self, void *native)
{
    pthread_mutex_lock(&lock);
    run_stream(native, 0);
    stats.wait_count++;
    pthread_mutex_unlock(&lock);
    return STOW_OK;
}

static void *create_fence(void *self, void *native)
{
    struct fence *fence = malloc(sizeof *fence);
    REQUIRE(fence != NULL);
    pthread_mutex_lock(&lock);
    *fence = (struct fence){native, ((struct stream *)native)->submitted};
    stats.fence_count++;
    pthread_mutex_unlock(&lock);
    return fence;
}

static int is_fence_passed(void *self, void *native)
{
    const struct fence *fence = native;
    pthread_mutex_lock(&lock);
    bool is_passed = fence->stream->completed >= fence->work_count;
    pthread_mutex_unlock(&lock);
    return is_passed;
}

static void destroy_fence(void *self, void *fence)
{
    free(fence);
}

stow_space *create_lazy_space(int options, size_t capacity)
{
    bool has_fences = options & WITH_FENCES;
    const stow_space_ops ops = {.struct_size = sizeof ops,
                                .type = STOW_MEMORY_DEVICE,
                                .allocate = allocate_chunk,
                                .deallocate = free_chunk,
                                .copy = copy_bytes,
                                .synchronize = options & WITH_SYNCHRONIZE ? synchronize_device : NULL,
                                .queue_create = create_stream,
                                .queue_destroy = destroy_stream,
                                .queue_copy = enqueue_copy,
                                .queue_wait = wait_for_stream,
                                .fence_create = has_fences ? create_fence : NULL,
                                .fence_is_passed = has_fences ? is_fence_passed : NULL,
                                .fence_destroy = has_fences ? destroy_fence : NULL};
    max_bytes = capacity;
    return stow_space_create("late", &ops, NULL);
}

struct lazy_space_stats get_lazy_space_stats(void)
{
    pthread_mutex_lock(&lock);
    struct lazy_space_stats snapshot = stats;
    pthread_mutex_unlock(&lock);
    return snapshot;
}

void enqueue_write_kernel(stow_queue *queue, void *ptr, int byte, size_t size)
{
    submit_work(stow_queue_native(queue), (struct work){.kind = WRITE, .dst = ptr, .byte = byte, .size = size});
}

void enqueue_check_kernel(stow_queue *queue, const void *ptr, int byte, size_t size)
{
    submit_work(stow_queue_native(queue),
                (struct work){.kind = EXPECT, .dst = (void *)ptr, .byte = byte, .size = size});
}

void enqueue_header_check_kernel(stow_queue *queue, const void *ptr, const char *label, size_t size)
{
    submit_work(stow_queue_native(queue),
                (struct work){.kind = EXPECT_HEADER, .dst = (void *)ptr, .src = label, .size = size});
}

void advance_stream(stow_queue *queue, size_t remaining_count)
{
    pthread_mutex_lock(&lock);
    run_stream(stow_queue_native(queue), remaining_count);
    pthread_mutex_unlock(&lock);
}
