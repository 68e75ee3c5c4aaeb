/* The allocator for the library's own data: slabs for small objects, and a dedicated mapping for each large one. */
#include "base/base.h"

#include <stowage/align.h>
#include <sys/mman.h>
#include <unistd.h>

#define REGION_SIZE MIB
#define METADATA_SLAB_SIZE (64 * KIB)
#define MAX_SLAB_OBJECT_SIZE (16 * KIB)

/* Keeps a table that repeatedly fills and empties from faulting its pages in on every cycle. */
#define MAX_RESIDENT_EMPTY_SLABS 32

#define INITIAL_MAPPING_CAPACITY 64

struct free_object {
    struct free_object *next;
};

/*
 * The header of a slab of equally sized objects. Slabs are aligned to their size, so an object's address gives its
 * slab.
 */
struct metadata_slab {
    alignas(CACHE_LINE) struct metadata_slab *next;
    struct metadata_slab *prev;
    struct free_object *free_list;
    size_t bump_offset; /* Offset of the first byte that has never been allocated. */
    size_t used_count;
};

/* The unused part of the current region. Slabs are taken from its start, and pages from its end. */
static char *region_start, *region_end;

static struct metadata_slab *partial_slabs_by_size[MAX_SLAB_OBJECT_SIZE / CACHE_LINE + 1];
static struct empty_metadata_slabs shared_empty_slabs;

/* All metadata mappings, oldest first. LOCK_METADATA covers both this list and the mmap() and munmap() calls. */
static struct metadata_mapping {
    void *start;
    size_t size;
} initial_mappings[INITIAL_MAPPING_CAPACITY], *mappings = initial_mappings;
static size_t mapping_count, mapping_capacity = INITIAL_MAPPING_CAPACITY;
static _Atomic size_t mapped_bytes;

static void *map_anonymous(size_t size)
{
    PRESERVE_ERRNO();
    void *ptr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return ptr == MAP_FAILED ? NULL : ptr;
}

static bool grow_mapping_list(void)
{
    size_t size = mapping_capacity * sizeof *mappings;
    struct metadata_mapping *grown = map_anonymous(4 * size);
    if (!grown)
        return false;
    memcpy(grown, mappings, size);
    if (mappings != initial_mappings)
        munmap(mappings, size);
    mappings = grown;
    mapping_capacity *= 4;
    return true;
}

static void *map_and_register(size_t size)
{
    ASSERT_LOCKED(LOCK_METADATA);
    if (mapping_count == mapping_capacity && !grow_mapping_list())
        return NULL;
    void *ptr = map_anonymous(size);
    if (ptr) {
        mappings[mapping_count++] = (struct metadata_mapping){ptr, size};
        add_single_writer(&mapped_bytes, size);
    }
    return ptr;
}

static void *map_large_object(size_t size)
{
    acquire_lock(LOCK_METADATA);
    void *ptr = map_and_register(size);
    release_lock(LOCK_METADATA);
    return ptr;
}

/* Searches backward, because the mapping is nearly always one of the most recent. */
static void unmap_large_object(void *ptr, size_t size)
{
    acquire_lock(LOCK_METADATA);
    size_t index = --mapping_count;
    while (index > 0 && mappings[index].start != ptr)
        index--;
    ASSERT(mappings[index].start == ptr);
    memmove(&mappings[index], &mappings[index + 1], (mapping_count - index) * sizeof *mappings);
    add_single_writer(&mapped_bytes, -size);
    munmap(ptr, size);
    release_lock(LOCK_METADATA);
}

size_t get_metadata_mapped_bytes(void)
{
    return load_relaxed(&mapped_bytes);
}

void for_each_metadata_mapping(void (*visit)(uintptr_t start, size_t size, void *context), void *context)
{
    ASSERT_LOCKED(LOCK_METADATA);
    visit((uintptr_t)mappings, mapping_capacity * sizeof *mappings, context);
    for (size_t i = 0; i < mapping_count; i++)
        visit((uintptr_t)mappings[i].start, mappings[i].size, context);
}

static bool reserve_region_bytes(size_t size)
{
    if ((uintptr_t)region_end - (uintptr_t)region_start >= size)
        return true;
    char *region = map_and_register(REGION_SIZE);
    if (!region)
        return false;
    region_start = region + stow_align_offset(region, METADATA_SLAB_SIZE);
    region_end = region + REGION_SIZE;
    return true;
}

static struct metadata_slab *take_empty_slab(struct empty_metadata_slabs *empty_slabs)
{
    struct metadata_slab **list = empty_slabs->resident ? &empty_slabs->resident : &empty_slabs->discarded,
                         *slab = *list;
    if (slab) {
        empty_slabs->resident_count -= list == &empty_slabs->resident;
        *list = slab->next;
    } else if (reserve_region_bytes(METADATA_SLAB_SIZE)) {
        slab = (struct metadata_slab *)region_start;
        region_start += METADATA_SLAB_SIZE;
    }
    if (slab)
        *slab = (struct metadata_slab){.bump_offset = sizeof *slab};
    return slab;
}

static void put_empty_slab(struct empty_metadata_slabs *empty_slabs, struct metadata_slab *slab)
{
    if (empty_slabs->resident_count < MAX_RESIDENT_EMPTY_SLABS) {
        empty_slabs->resident_count++;
        LL_PREPEND(empty_slabs->resident, slab);
        return;
    }
    size_t page_size = min_size((size_t)getpagesize(), METADATA_SLAB_SIZE);
    discard_metadata_pages((char *)slab + page_size, METADATA_SLAB_SIZE - page_size);
    LL_PREPEND(empty_slabs->discarded, slab);
}

static bool is_slab_full(const struct metadata_slab *slab, size_t size)
{
    return !slab->free_list && slab->bump_offset + size > METADATA_SLAB_SIZE;
}

static void *take_from_slab(struct metadata_slab *slab, size_t size)
{
    void *object = slab->free_list ? (void *)slab->free_list : (char *)slab + slab->bump_offset;
    if (slab->free_list)
        slab->free_list = slab->free_list->next;
    else
        slab->bump_offset += size;
    slab->used_count++;
    return object;
}

static void *allocate_object(struct metadata_slab **partial_slabs, struct empty_metadata_slabs *empty_slabs,
                             size_t size)
{
    acquire_lock(LOCK_METADATA);
    struct metadata_slab *slab = *partial_slabs;
    if (!slab && (slab = take_empty_slab(empty_slabs)))
        DL_PREPEND(*partial_slabs, slab);
    void *object = slab ? take_from_slab(slab, size) : NULL;
    if (slab && is_slab_full(slab, size))
        DL_DELETE(*partial_slabs, slab);
    release_lock(LOCK_METADATA);
    return object;
}

static void deallocate_object(struct metadata_slab **partial_slabs, struct empty_metadata_slabs *empty_slabs,
                              void *object, size_t size)
{
    struct metadata_slab *slab = (struct metadata_slab *)((char *)object - (uintptr_t)object % METADATA_SLAB_SIZE);
    struct free_object *node = object;
    acquire_lock(LOCK_METADATA);
    if (is_slab_full(slab, size))
        DL_APPEND(*partial_slabs, slab);
    LL_PREPEND(slab->free_list, node);
    if (--slab->used_count == 0) {
        DL_DELETE(*partial_slabs, slab);
        put_empty_slab(empty_slabs, slab);
    }
    release_lock(LOCK_METADATA);
}

static size_t round_object_size(size_t size)
{
    return stow_align_up(max_size(size, 1), size <= 2 * KIB ? CACHE_LINE : 2 * KIB);
}

void *allocate_metadata(size_t size)
{
    if (size > MAX_SLAB_OBJECT_SIZE)
        return map_large_object(size);
    size_t object_size = round_object_size(size);
    void *object = allocate_object(&partial_slabs_by_size[object_size / CACHE_LINE], &shared_empty_slabs, object_size);
    return object ? memset(object, 0, size) : NULL;
}

void free_metadata(void *ptr, size_t size)
{
    if (ptr && size > MAX_SLAB_OBJECT_SIZE)
        unmap_large_object(ptr, size);
    else if (ptr)
        deallocate_object(&partial_slabs_by_size[round_object_size(size) / CACHE_LINE], &shared_empty_slabs, ptr,
                          round_object_size(size));
}

void *allocate_typed_metadata(struct metadata_heap *heap)
{
    return allocate_object(&heap->partial_slabs, &heap->empty_slabs, heap->object_size);
}

void free_typed_metadata(struct metadata_heap *heap, void *object)
{
    deallocate_object(&heap->partial_slabs, &heap->empty_slabs, object, heap->object_size);
}

void *grow_metadata(void *ptr, size_t size, size_t used_size, size_t new_size)
{
    void *grown = allocate_metadata(new_size);
    if (grown && ptr) {
        memcpy(grown, ptr, used_size);
        free_metadata(ptr, size);
    }
    return grown;
}

char *copy_to_metadata_string(const char *string, size_t length)
{
    char *copy = allocate_metadata(length + 1);
    return copy ? memcpy(copy, string, length) : NULL;
}

void *allocate_metadata_pages(size_t size)
{
    size = stow_align_up(size, (size_t)getpagesize());
    if (size > REGION_SIZE / 4)
        return map_large_object(size);
    acquire_lock(LOCK_METADATA);
    void *pages = reserve_region_bytes(size) ? region_end -= size : NULL;
    release_lock(LOCK_METADATA);
    return pages;
}

void discard_metadata_pages(void *pages, size_t size)
{
    PRESERVE_ERRNO();
    madvise(pages, size, MADV_DONTNEED);
}
