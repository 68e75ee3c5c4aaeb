#include "support.h"

#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <sys/mman.h>

/* With `is_host_inaccessible`, `start` is in a PROT_NONE mapping and the data is at `bytes`. */
struct chunk {
    uintptr_t start;
    size_t size;
    char *bytes;
    struct mock *owner;
};

struct mock {
    struct mock_options options;
    stow_space *space;
    mock_hook *hook;
    void *context;
    struct mock *next;

    /* Guarded by `lock`. */
    size_t calls[MOCK_ANY + 1];
    size_t allocated_bytes;
    enum mock_op failing_op;
    size_t remaining_successes;
    size_t remaining_failures;
};

/* Guards the tree of chunks, the list of mocks and their counters. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *chunks;

/* LeakSanitizer does not scan Stowage's metadata, so this list keeps the mocks reachable. */
static struct mock *all_mocks;

static void check_contract(int condition, const char *message)
{
    if (condition)
        return;
    fprintf(stderr, "mock space: %s\n", message);
    abort();
}

/* Overlapping ranges compare equal, so a search for one byte finds the chunk that contains it. */
static int compare_chunks(const void *left, const void *right)
{
    const struct chunk *a = left;
    const struct chunk *b = right;
    return (a->start >= b->start + b->size) - (b->start >= a->start + a->size);
}

static struct chunk *find_chunk(const void *ptr)
{
    struct chunk key = {.start = (uintptr_t)ptr, .size = 1};
    pthread_mutex_lock(&lock);
    struct chunk **node = (struct chunk **)tfind(&key, &chunks, compare_chunks);
    struct chunk *chunk = node ? *node : NULL;
    pthread_mutex_unlock(&lock);
    return chunk;
}

static char *get_backing_bytes(const struct mock *mock, const void *ptr, size_t size)
{
    const struct chunk *chunk = find_chunk(ptr);
    check_contract(chunk && chunk->owner == mock, "the address is not in this space");
    size_t offset = (uintptr_t)ptr - chunk->start;
    check_contract(size <= chunk->size - offset, "the range extends past its chunk");
    return chunk->bytes + offset;
}

/* Counts a call of `op`, and returns whether it should succeed. */
static int begin_operation(struct mock *mock, enum mock_op op, const void *ptr, size_t size)
{
    check_contract(size > 0 || op == MOCK_SYNCHRONIZE, "called with a size of 0");
    if (mock->hook)
        mock->hook(op, ptr, size, mock->context);

    int succeeds = 1;
    pthread_mutex_lock(&lock);
    mock->calls[op]++;
    mock->calls[MOCK_ANY]++;
    if (op != MOCK_DEALLOCATE && (mock->failing_op == op || mock->failing_op == MOCK_ANY)) {
        if (mock->remaining_successes > 0) {
            mock->remaining_successes--;
        } else if (mock->remaining_failures > 0) {
            mock->remaining_failures--;
            succeeds = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return succeeds;
}

static int reserve_capacity(struct mock *mock, size_t size)
{
    pthread_mutex_lock(&lock);
    int fits = size <= mock->options.capacity - mock->allocated_bytes;
    if (fits)
        mock->allocated_bytes += size;
    pthread_mutex_unlock(&lock);
    return fits;
}

static void *allocate_chunk(void *self, size_t size)
{
    struct mock *mock = self;
    if (!begin_operation(mock, MOCK_ALLOCATE, NULL, size) || !reserve_capacity(mock, size))
        return NULL;

    size_t skew = mock->options.misalignment;
    struct chunk *chunk = malloc(sizeof *chunk);
    char *bytes = malloc(size + skew);
    char *address = mock->options.is_host_inaccessible
                        ? mmap(NULL, size + skew, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                        : bytes;
    check_contract(chunk && bytes && address != MAP_FAILED, "out of memory");
    /* Newly allocated device memory is not zeroed. */
    memset(bytes + skew, 0xcd, size < 16 * KIB ? size : 16 * KIB);
    *chunk = (struct chunk){(uintptr_t)(address + skew), size, bytes + skew, mock};

    pthread_mutex_lock(&lock);
    check_contract(tsearch(chunk, &chunks, compare_chunks) != NULL, "out of memory");
    pthread_mutex_unlock(&lock);
    return address + skew;
}

static void deallocate_chunk(void *self, void *ptr, size_t size)
{
    struct mock *mock = self;
    begin_operation(mock, MOCK_DEALLOCATE, ptr, size);
    struct chunk *chunk = find_chunk(ptr);
    check_contract(chunk && chunk->owner == mock, "the deallocated chunk is not in this space");
    check_contract(chunk->start == (uintptr_t)ptr && chunk->size == size,
                   "the deallocated range is not a complete chunk");

    pthread_mutex_lock(&lock);
    tdelete(chunk, &chunks, compare_chunks);
    mock->allocated_bytes -= size;
    pthread_mutex_unlock(&lock);

    size_t skew = mock->options.misalignment;
    if (mock->options.is_host_inaccessible)
        munmap((char *)ptr - skew, size + skew);
    free(chunk->bytes - skew);
    free(chunk);
}

static stow_status copy_bytes(void *self, void *dst, const void *src, size_t size, stow_direction dir)
{
    if (!begin_operation(self, MOCK_COPY, dir == STOW_FROM_SPACE ? src : dst, size))
        return STOW_ERR_BACKEND;
    char *to = dir == STOW_FROM_SPACE ? dst : get_backing_bytes(self, dst, size);
    const char *from = dir == STOW_TO_SPACE ? src : get_backing_bytes(self, src, size);
    check_contract((uintptr_t)to >= (uintptr_t)from + size || (uintptr_t)from >= (uintptr_t)to + size,
                   "the ranges of a copy overlap");
    memcpy(to, from, size);
    return STOW_OK;
}

static stow_status synchronize_space(void *self)
{
    return begin_operation(self, MOCK_SYNCHRONIZE, NULL, 0) ? STOW_OK : STOW_ERR_BACKEND;
}

static stow_status fill_bytes(void *self, void *dst, int byte, size_t size)
{
    if (!begin_operation(self, MOCK_FILL, dst, size))
        return STOW_ERR_BACKEND;
    memset(get_backing_bytes(self, dst, size), byte, size);
    return STOW_OK;
}

struct mock *create_mock(const char *name, struct mock_options options)
{
    options.is_host_inaccessible |= options.type == STOW_MEMORY_DEVICE;
    if (options.capacity == 0)
        options.capacity = 16384 * MIB;
    struct mock *mock = calloc(1, sizeof *mock);
    check_contract(mock != NULL, "out of memory");
    mock->options = options;

    pthread_mutex_lock(&lock);
    mock->next = all_mocks;
    all_mocks = mock;
    pthread_mutex_unlock(&lock);

    stow_space_ops ops = {
        .struct_size = sizeof ops,
        .type = options.type,
        .allocate = allocate_chunk,
        .deallocate = deallocate_chunk,
        .copy = options.lacks_copy ? NULL : copy_bytes,
        .synchronize = options.has_synchronize ? synchronize_space : NULL,
        .fill = options.has_fill ? fill_bytes : NULL,
    };
    mock->space = stow_space_create(name, &ops, mock);
    REQUIRE(mock->space != NULL);
    return mock;
}

stow_space *get_mock_space(const struct mock *mock)
{
    return mock->space;
}

static size_t read_counter(const size_t *counter)
{
    pthread_mutex_lock(&lock);
    size_t value = *counter;
    pthread_mutex_unlock(&lock);
    return value;
}

size_t get_mock_call_count(struct mock *mock, enum mock_op op)
{
    return read_counter(&mock->calls[op]);
}

size_t get_mock_allocated_bytes(struct mock *mock)
{
    return read_counter(&mock->allocated_bytes);
}

void inject_mock_failures(struct mock *mock, enum mock_op op, size_t success_count, size_t failure_count)
{
    pthread_mutex_lock(&lock);
    mock->failing_op = op;
    mock->remaining_successes = success_count;
    mock->remaining_failures = failure_count;
    pthread_mutex_unlock(&lock);
}

void set_mock_hook(struct mock *mock, mock_hook *hook, void *context)
{
    mock->hook = hook;
    mock->context = context;
}

void *get_host_address(const void *ptr)
{
    const struct chunk *chunk = find_chunk(ptr);
    return chunk ? chunk->bytes + ((uintptr_t)ptr - chunk->start) : (void *)ptr;
}
