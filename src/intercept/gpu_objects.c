/*
 * The table of GPU objects. It is in metadata memory, which the orphan scan does not search for pointers. An object is
 * used without the lock, because a correct program does not destroy an object while another thread is using it.
 */
#include <pthread.h>
#include <stowage/align.h>

#include "intercept/intercept.h"

static constexpr unsigned OBJECT_BUCKET_BITS = 13;

static pthread_mutex_t object_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_object *object_buckets[1 << OBJECT_BUCKET_BITS];

#define FOR_EACH_GPU_OBJECT(object)                                   \
    for (size_t index = 0; index < COUNT_OF(object_buckets); index++) \
        for (const struct gpu_object *object = object_buckets[index]; object; (object) = (object)->next) /* NOLINT */

/* The scan calls the next two functions with the other threads suspended. */
static void for_each_gpu_alias(void (*visit)(uintptr_t start, uintptr_t end, const void *data, void *context),
                               void *context)
{
    FOR_EACH_GPU_OBJECT(object)
    {
        if (object->kind == OBJECT_HANDLE)
            visit(object->key, object->key + 1, (const void *)object->address, context);
        if (object->kind != OBJECT_MAPPING || !object->child)
            continue;
        visit(object->key, object->key + object->size, (const void *)object->child->address, context);
        /* A growable buffer has many mappings, and its owner stores only the start of their reservation. */
        if (object->address)
            visit(object->address, object->address + 1, (const void *)object->child->address, context);
    }
}

static void for_each_library_gpu_block(void (*visit)(const void *data, void *context), void *context)
{
    FOR_EACH_GPU_OBJECT(object)
    if (object->is_from_library)
        visit((const void *)object->address, context);
}

/* Returns NULL in a forked child, which may have inherited object_mutex locked, and cannot use its parent's objects. */
static struct gpu_object **lock_object_bucket(uintptr_t key)
{
    bool is_locked = get_fork_depth() == 0 && pthread_mutex_lock(&object_mutex) == 0;
    return is_locked ? &object_buckets[hash_to_index(key, OBJECT_BUCKET_BITS)] : NULL;
}

struct gpu_object *add_gpu_object(const struct gpu_object *object)
{
    struct gpu_object *copy = get_fork_depth() == 0 ? allocate_metadata(sizeof *copy) : NULL;
    if (!copy)
        return NULL;
    store_relaxed(&device_block_lists.for_each_alias, for_each_gpu_alias);
    store_relaxed(&device_block_lists.for_each_library_block, for_each_library_gpu_block);
    *copy = *object;
    struct gpu_object **bucket = lock_object_bucket(copy->key);
    copy->next = *bucket;
    /* The scan may suspend this thread at any instruction, and then walks the list. */
    atomic_signal_fence(memory_order_release);
    *bucket = copy;
    pthread_mutex_unlock(&object_mutex);
    return copy;
}

struct gpu_object *find_gpu_object(enum gpu_object_kind kind, uintptr_t key)
{
    struct gpu_object **bucket = lock_object_bucket(key), *object = bucket ? *bucket : NULL;
    while (object && (object->kind != kind || object->key != key))
        object = object->next;
    if (bucket)
        pthread_mutex_unlock(&object_mutex);
    return object;
}

void delete_gpu_object(struct gpu_object *object)
{
    struct gpu_object **bucket = object ? lock_object_bucket(object->key) : NULL, *node, *next;
    if (!bucket)
        return;
    LL_DELETE(*bucket, object);
    pthread_mutex_unlock(&object_mutex);
    LL_FOREACH_SAFE (object->kind == OBJECT_GRAPH ? object->child : NULL, node, next)
        free_metadata(node, sizeof *node);
    free_metadata(object, sizeof *object);
}

/*
 * The placeholder is readable, because the scan may search a block's contents. It is far from the other mappings, where
 * a stale pointer to an earlier mapping would keep it reachable.
 */
void track_gpu_handle(stow_space *space, struct gpu_object handle)
{
    constexpr uintptr_t AREA_START = 0x2a5000000000;
    constexpr uintptr_t AREA_SIZE = (uintptr_t)1 << 44;
    static _Atomic size_t next_offset;
    uintptr_t hint =
        AREA_START + add_relaxed(&next_offset, stow_align_up(handle.size, (size_t)getpagesize())) % AREA_SIZE;
    void *placeholder =
        NEXT(mmap)((void *)hint, handle.size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    handle.kind = OBJECT_HANDLE;
    handle.address = (uintptr_t)placeholder;
    handle.reference_count = 1;
    if (placeholder != MAP_FAILED && add_gpu_object(&handle))
        track_device_block(space, NULL, placeholder, handle.size, handle.site);
}

void retain_gpu_handle(struct gpu_object *handle)
{
    if (handle)
        add_relaxed(&handle->reference_count, 1);
}

void release_gpu_handle(struct gpu_object *handle)
{
    if (!handle || atomic_fetch_sub_explicit(&handle->reference_count, 1, memory_order_acq_rel) > 1)
        return;
    untrack_device_block("", (void *)handle->address);
    NEXT(munmap)((void *)handle->address, handle->size);
    delete_gpu_object(handle);
}

void add_gpu_mapping(enum gpu_vendor vendor, uintptr_t address, size_t size, struct gpu_object *handle)
{
    retain_gpu_handle(handle);
    uintptr_t reservation = handle ? get_pointer_attribute(vendor, ATTRIBUTE_RESERVATION_START, address, 0) : 0;
    add_gpu_object(&(struct gpu_object){
        .kind = OBJECT_MAPPING, .key = address, .address = reservation, .size = size, .child = handle});
}

/* One call may unmap several adjacent mappings. */
void remove_gpu_mappings(uintptr_t address, size_t size)
{
    uintptr_t end = address + size;
    for (struct gpu_object *mapping; address < end && (mapping = find_gpu_object(OBJECT_MAPPING, address));) {
        struct gpu_object *handle = mapping->child;
        address += mapping->size;
        delete_gpu_object(mapping);
        release_gpu_handle(handle);
    }
}

void append_graph_node(uintptr_t graph, const struct gpu_object *node)
{
    struct gpu_object *object = find_gpu_object(OBJECT_GRAPH, graph);
    object = object ? object : add_gpu_object(&(struct gpu_object){.kind = OBJECT_GRAPH, .key = graph});
    struct gpu_object *copy = object ? allocate_metadata(sizeof *copy) : NULL;
    if (copy) {
        *copy = *node;
        LL_APPEND(object->child, copy);
    }
}

void copy_graph_nodes(uintptr_t executable, uintptr_t graph)
{
    delete_gpu_object(find_gpu_object(OBJECT_GRAPH, executable));
    const struct gpu_object *source = find_gpu_object(OBJECT_GRAPH, graph), *node;
    LL_FOREACH (source ? source->child : NULL, node)
        append_graph_node(executable, node);
}
