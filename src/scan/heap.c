/*
 * Finds the chunks in the heaps of glibc's malloc. A chunk starts with two words: the size of the previous chunk if
 * that one is free, and its own size with flags in the low bits. Its data overlaps the first word of the next chunk.
 */
#include "scan/scan.h"

#include <gnu/libc-version.h>
#include <stowage/align.h>
#include <string.h>

#include "tag/tag.h"

constexpr size_t CHUNK_HEADER_SIZE = 16;
constexpr size_t MIN_CHUNK_SIZE = 32;
constexpr uintptr_t PREVIOUS_IS_IN_USE = 1;
constexpr uintptr_t IS_MAPPED = 2;
constexpr uintptr_t CHUNK_FLAGS = 7;
constexpr size_t ARENA_HEAP_SIZE = 64 * MIB;

/* In struct malloc_state, the fast bins end at the pointer to the top chunk, and the other bins follow it. */
constexpr size_t LAST_BIN_OFFSET_FROM_TOP = 254 * sizeof(void *);
constexpr size_t FAST_BIN_COUNT = 10;
constexpr size_t THREAD_CACHE_BIN_COUNT = 64;
constexpr size_t MAX_FREE_LIST_LENGTH = 4 * MIB; /* A double free can make a list circular. */

/* So many consecutive chunks are malloc's even without a valid end, which a suspended thread may not have written. */
constexpr size_t MIN_CONCLUSIVE_CHUNK_COUNT = 64;

/* The chunk size of struct tcache_perthread_struct and the offset of its lists, in glibc 2.26, 2.30 and 2.42. */
static const struct {
    size_t chunk_size, lists_offset;
} thread_cache_layouts[] = {{0x250, 64}, {0x290, 128}, {0x300, 152}};

struct heap_walk {
    struct root_layout *layout;
    struct memory_reader *memory;
    const struct snapshot *snapshot;
    struct address_interval heap;
    uintptr_t top; /* The free chunk at the end of the arena. */
};

static bool has_glibc_version(const char *min_version)
{
    return strverscmp(gnu_get_libc_version(), min_version) >= 0;
}

static size_t read_chunk_size(struct memory_reader *memory, uintptr_t chunk)
{
    return read_word(memory, chunk + sizeof(size_t)) & ~CHUNK_FLAGS;
}

struct address_interval get_chunk_data(struct memory_reader *memory, uintptr_t chunk)
{
    return (struct address_interval){chunk + CHUNK_HEADER_SIZE,
                                     chunk + read_chunk_size(memory, chunk) + sizeof(size_t)};
}

/*
 * Excludes the chunks of `bin_count` singly linked lists, which look allocated. A link points `link_offset` bytes into
 * a chunk. Excludes nothing unless every chunk has the size of its bin, so `lists` may be any address.
 */
static void exclude_free_lists(const struct heap_walk *walk, uintptr_t lists, size_t bin_count, size_t link_offset)
{
    bool are_links_encoded = has_glibc_version("2.32");
    size_t previous_count = walk->layout->excluded.count;
    for (size_t bin = 0; bin < bin_count; bin++) {
        uintptr_t link = read_word(walk->memory, lists + bin * sizeof link);
        for (size_t length = 0; link && length < MAX_FREE_LIST_LENGTH; length++) {
            if (link % CHUNK_HEADER_SIZE != 0 ||
                read_chunk_size(walk->memory, link - link_offset) != MIN_CHUNK_SIZE + bin * CHUNK_HEADER_SIZE) {
                walk->layout->excluded.count = previous_count;
                return;
            }
            struct address_interval data = get_chunk_data(walk->memory, link - link_offset);
            add_address_interval(&walk->layout->excluded, data.start, data.end);
            link = read_word(walk->memory, data.start) ^ (are_links_encoded ? data.start >> 12 : 0);
        }
    }
}

static void exclude_free_chunks(const struct heap_walk *walk, struct address_interval chunks)
{
    for (uintptr_t chunk = chunks.start, size; chunk < chunks.end; chunk += size) {
        size = read_chunk_size(walk->memory, chunk);
        if (chunk == walk->top || (read_word(walk->memory, chunk + size) == size &&
                                   !(read_word(walk->memory, chunk + size + sizeof size) & PREVIOUS_IS_IN_USE)))
            add_address_interval(&walk->layout->excluded, chunk, chunk + size);
        for (size_t i = 0; i < COUNT_OF(thread_cache_layouts); i++)
            if (size - thread_cache_layouts[i].chunk_size < MIN_CHUNK_SIZE) /* A smaller remainder is not split off. */
                exclude_free_lists(walk, chunk + CHUNK_HEADER_SIZE + thread_cache_layouts[i].lists_offset,
                                   THREAD_CACHE_BIN_COUNT, CHUNK_HEADER_SIZE);
    }
}

/*
 * Returns the end of the consecutive chunks that begin at `start`, or `start` if that memory is not malloc's. The last
 * chunk is the top, or precedes the 16-byte fence posts that malloc writes before a gap at a page boundary.
 */
static uintptr_t find_chunk_run_end(const struct heap_walk *walk, uintptr_t start)
{
    /* The first word of a run is never written. After a damaged header, a run can resume at a tracked block. */
    if (are_all_malloc_blocks_tracked() && read_word(walk->memory, start) != 0 &&
        !find_snapshot_block_at(walk->snapshot, start + CHUNK_HEADER_SIZE))
        return start;
    uintptr_t chunk = start;
    for (size_t count = 0, size;; count++, chunk += size) {
        size = read_word(walk->memory, chunk + sizeof size) & ~(CHUNK_FLAGS ^ IS_MAPPED);
        if (size % CHUNK_HEADER_SIZE != 0 || size < MIN_CHUNK_SIZE || size > walk->heap.end - chunk) {
            bool is_fence_post = size == CHUNK_HEADER_SIZE && -chunk % (4 * KIB) <= 3 * CHUNK_HEADER_SIZE;
            return is_fence_post || count >= MIN_CONCLUSIVE_CHUNK_COUNT ? chunk : start;
        }
        if (chunk == walk->top)
            return chunk + size;
    }
}

/* A heap has other data between its runs of chunks: a header, or memory that the program obtained from sbrk(). */
static void classify_heap(struct heap_walk *walk, uintptr_t top_field)
{
    struct root_layout *layout = walk->layout;
    walk->top = read_word(walk->memory, top_field);
    for (uintptr_t start = walk->heap.start, end; start < walk->heap.end; start = end) {
        end = find_chunk_run_end(walk, start);
        if (end == start) {
            struct memory_run run = read_memory_run(walk->memory, (struct address_interval){start, walk->heap.end});
            end += run.words ? CHUNK_HEADER_SIZE : run.size;
        } else if (are_all_malloc_blocks_tracked()) {
            add_address_interval(&layout->classified, start, end);
        } else {
            add_address_interval(&layout->chunk_runs, start, end);
            exclude_free_chunks(walk, (struct address_interval){start, end});
        }
    }
    if (!are_all_malloc_blocks_tracked() && walk->top - walk->heap.start < walk->heap.end - walk->heap.start)
        exclude_free_lists(walk, top_field - FAST_BIN_COUNT * sizeof(void *), FAST_BIN_COUNT, 0);
}

/* Returns &main_arena.top, or 0. The arena's last bin is always empty, and so has two links to 16 bytes before it. */
static uintptr_t find_main_top_field(const struct heap_walk *walk)
{
    uintptr_t top_field = 0;
    FOR_EACH_INTERVAL (globals, &walk->layout->roots[ROOTS_LIBC_GLOBALS])
        for (uintptr_t bin = stow_align_up(globals->start, sizeof bin); bin < globals->end; bin += sizeof bin)
            if (read_word(walk->memory, bin) == bin - 16 && read_word(walk->memory, bin + sizeof bin) == bin - 16)
                top_field = bin - LAST_BIN_OFFSET_FROM_TOP;
    return top_field;
}

/* Each heap of another arena is aligned to ARENA_HEAP_SIZE, and starts with a header that gives its size. */
static void classify_arena_heaps(struct heap_walk *walk, const struct proc_mapping *mapping)
{
    struct {
        uintptr_t arena, previous, size, writable_size;
    } header;
    /* The kernel may merge a heap with the mapping below it, so test every aligned address. */
    for (uintptr_t start = stow_align_up(mapping->start, ARENA_HEAP_SIZE); start < mapping->end;
         start += ARENA_HEAP_SIZE) {
        if (!copy_resident_memory(walk->memory, &header, start, sizeof header) || header.arena <= ARENA_HEAP_SIZE ||
            header.arena % ARENA_HEAP_SIZE - 1 >= CACHE_LINE || header.size - 1 >= header.writable_size ||
            header.writable_size != min_size(mapping->end - start, ARENA_HEAP_SIZE))
            continue;
        walk->heap = (struct address_interval){start, start + header.size};
        if (are_all_malloc_blocks_tracked())
            add_address_interval(&walk->layout->classified, start, start + header.writable_size);
        else
            classify_heap(walk, header.arena + (has_glibc_version("2.43") ? 8 : 96)); /* 2.43 has no fast bins. */
    }
}

void classify_malloc_heaps(struct root_layout *layout, struct marker *marker)
{
    struct heap_walk walk = {.layout = layout, .memory = &marker->memory, .snapshot = marker->snapshot};
    struct address_interval brk_heap = {};
    for (size_t i = 0; i < marker->memory.mappings.count; i++) {
        const struct proc_mapping *mapping = get_array_item(&marker->memory.mappings, i);
        if (mapping->kind == MAPPING_HEAP)
            brk_heap = (struct address_interval){brk_heap.start ? brk_heap.start : mapping->start, mapping->end};
        else if (mapping->kind == MAPPING_ANONYMOUS && mapping->writable)
            classify_arena_heaps(&walk, mapping);
    }
    walk.heap = brk_heap;
    const struct array *blocks = &marker->snapshot->blocks;
    uintptr_t top_field = find_main_top_field(&walk);
    /* Another allocator that uses sbrk(), such as tcmalloc, is assumed to own all of that memory. */
    if (are_all_malloc_blocks_tracked() && !program_allocator.is_glibc &&
        find_upper_bound(blocks, brk_heap.end) > find_upper_bound(blocks, brk_heap.start))
        add_address_interval(&layout->classified, brk_heap.start, brk_heap.end);
    else if (top_field)
        classify_heap(&walk, top_field);
}
