/*
 * Reports pooled blocks to NVIDIA's tools through NVTX, in the domain "Stowage". Nsight Systems shows each block's
 * lifetime as a range with its label and size. For compute-sanitizer, each chunk is a heap in which only live blocks
 * and their headers are accessible.
 *
 * A chunk is registered as a heap when its first block is allocated, so memory from stow_space_allocate never is.
 * Neither is pinned memory, since NVIDIA documents heaps only for device and managed memory.
 */
#include "spaces/gpu/gpu.h"

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

/* The size of a block's header plus the longest label before it. Kernels may read both. */
constexpr size_t PREFIX_SIZE = 248;

/* An address range: a chunk, a block with its prefix, or a range with temporary access from grant_access(). */
struct extent {
    const char *start;
    size_t size;
    void *heap; /* For a chunk; valid if `is_heap`. */
    bool is_heap;
    bool is_in_heap;              /* For a block. */
    nvtxRangeId_t lifetime_range; /* For a block. */
};

static nvtxDomainHandle_t domain;

/* Protects `chunks` and `regions`, and orders the NVTX calls consistently with them. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *chunks, *regions;

/* CUDA 12 toolkits lack the memory extension. */
#if __has_include(<nvtx3/nvToolsExtMem.h>)
#include <nvtx3/nvToolsExtMem.h>

#define VERSIONED(type) .extCompatID = NVTX_EXT_COMPATID_MEM, .structSize = sizeof(type)

static void *register_heap(const struct extent *chunk)
{
    nvtxMemVirtualRangeDesc_t range = {.size = chunk->size, .ptr = chunk->start};
    return nvtxMemHeapRegister(
        domain, &(nvtxMemHeapDesc_t){VERSIONED(nvtxMemHeapDesc_t), .usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR,
                                     .type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS, .typeSpecificDescSize = sizeof range,
                                     .typeSpecificDesc = &range});
}

static void unregister_heap(void *heap)
{
    nvtxMemHeapUnregister(domain, heap);
}

static void register_region(void *heap, const void *ptr, size_t size)
{
    nvtxMemVirtualRangeDesc_t range = {.size = size, .ptr = ptr};
    nvtxMemRegionsRegister(domain, &(nvtxMemRegionsRegisterBatch_t){
                                       VERSIONED(nvtxMemRegionsRegisterBatch_t),
                                       .regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS, .heap = heap, .regionCount = 1,
                                       .regionDescElementSize = sizeof range, .regionDescElements = &range});
}

static void unregister_region(const void *ptr)
{
    nvtxMemRegionRef_t region = {.pointer = ptr};
    nvtxMemRegionsUnregister(domain, &(nvtxMemRegionsUnregisterBatch_t){VERSIONED(nvtxMemRegionsUnregisterBatch_t),
                                                                        .refType = NVTX_MEM_REGION_REF_TYPE_POINTER,
                                                                        .refCount = 1, .refElementSize = sizeof region,
                                                                        .refElements = &region});
}

static void name_region(const void *ptr, const char *label)
{
    nvtxMemRegionNameDesc_t name = {.regionRefType = NVTX_MEM_REGION_REF_TYPE_POINTER,
                                    .nameType = NVTX_MESSAGE_TYPE_ASCII,
                                    .region.pointer = ptr,
                                    .name.ascii = label};
    nvtxMemRegionsName(domain, &(nvtxMemRegionsNameBatch_t){VERSIONED(nvtxMemRegionsNameBatch_t), .regionCount = 1,
                                                            .regionElementSize = sizeof name, .regionElements = &name});
}
#else
#define register_heap(chunk) NULL
#define unregister_heap(heap) ((void)0)
#define register_region(heap, ptr, size) ((void)0)
#define unregister_region(ptr) ((void)0)
#define name_region(ptr, label) ((void)(ptr))
#endif

/* Overlapping extents compare equal. */
static int compare_extents(const void *left, const void *right)
{
    const struct extent *a = left, *b = right;
    if ((uintptr_t)a->start + a->size <= (uintptr_t)b->start)
        return -1;
    return (uintptr_t)b->start + b->size <= (uintptr_t)a->start;
}

static struct extent *find_extent(void *const *tree, const void *ptr, size_t size)
{
    struct extent **node = tfind(&(struct extent){.start = ptr, .size = size}, tree, compare_extents);
    return node ? *node : NULL;
}

/* Returns NULL if allocation fails or the range overlaps an extent in `tree`. The tool is then not notified. */
static struct extent *insert_extent(void **tree, const void *ptr, size_t size)
{
    struct extent *extent = malloc(sizeof *extent);
    if (!extent)
        return NULL;
    *extent = (struct extent){.start = ptr, .size = size};
    struct extent **node = tsearch(extent, tree, compare_extents);
    if (node && *node == extent)
        return extent;
    free(extent);
    return NULL;
}

static void remove_extent(void **tree, struct extent *extent)
{
    tdelete(extent, tree, compare_extents);
    free(extent);
}

static void on_chunk_allocated(const void *ptr, size_t size)
{
    pthread_mutex_lock(&mutex);
    insert_extent(&chunks, ptr, size);
    pthread_mutex_unlock(&mutex);
}

static void on_chunk_freed(const void *ptr)
{
    pthread_mutex_lock(&mutex);
    struct extent *chunk = find_extent(&chunks, ptr, 1);
    if (chunk && chunk->is_heap)
        unregister_heap(chunk->heap);
    if (chunk)
        remove_extent(&chunks, chunk);
    pthread_mutex_unlock(&mutex);
}

static struct extent *begin_block(const struct gpu_space *space, const char *data, size_t size)
{
    struct extent *chunk = find_extent(&chunks, data, 1);
    struct extent *block = chunk ? insert_extent(&regions, data - PREFIX_SIZE, PREFIX_SIZE + size) : NULL;
    if (!block || space->type == STOW_MEMORY_PINNED)
        return block;
    if (!chunk->is_heap)
        chunk->heap = register_heap(chunk);
    chunk->is_heap = block->is_in_heap = true;
    register_region(chunk->heap, block->start, PREFIX_SIZE);
    if (size > 0)
        register_region(chunk->heap, data, size);
    return block;
}

static void name_block(struct extent *block, const char *data, size_t size, const char *label)
{
    if (block->is_in_heap && size > 0)
        name_region(data, label);
    block->lifetime_range =
        nvtxDomainRangeStartEx(domain, &(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                                                .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                                                .payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64,
                                                                .payload.ullValue = size,
                                                                .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                                                .message.ascii = label});
}

static void end_block(struct extent *block)
{
    if (block->is_in_heap && block->size > PREFIX_SIZE)
        unregister_region(block->start + PREFIX_SIZE);
    if (block->is_in_heap)
        unregister_region(block->start);
    remove_extent(&regions, block);
}

static void annotate_block(void *self, const void *data, size_t size, const char *label)
{
    pthread_mutex_lock(&mutex);
    struct extent *block = find_extent(&regions, (const char *)data - 1, 1);
    if (block)
        nvtxDomainRangeEnd(domain, block->lifetime_range);
    else if (label)
        block = begin_block(self, data, size);
    if (block && label)
        name_block(block, data, size, label);
    else if (block)
        end_block(block);
    pthread_mutex_unlock(&mutex);
}

static bool grant_access(const void *ptr, size_t size)
{
    pthread_mutex_lock(&mutex);
    const struct extent *chunk = find_extent(&chunks, ptr, 1);
    bool is_granted = chunk && chunk->is_heap && insert_extent(&regions, ptr, size);
    if (is_granted)
        register_region(chunk->heap, ptr, size);
    pthread_mutex_unlock(&mutex);
    return is_granted;
}

static void revoke_access(const void *ptr)
{
    pthread_mutex_lock(&mutex);
    unregister_region(ptr);
    remove_extent(&regions, find_extent(&regions, ptr, 1));
    pthread_mutex_unlock(&mutex);
}

/* `domain` stays NULL if no tool is attached. */
static void create_domain(void)
{
    domain = nvtxDomainCreateA("Stowage");
}

/* compute-sanitizer requires a context to exist before this call. */
const struct gpu_tool *driver_get_tool(void)
{
    static const struct gpu_tool tool = {on_chunk_allocated, on_chunk_freed, annotate_block, grant_access,
                                         revoke_access};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    return domain ? &tool : NULL;
}
