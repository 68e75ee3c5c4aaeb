/* The host space: chunks from mmap, their huge-page policy, and residency sampling. */
#include "spaces/spaces.h"

#include <errno.h>
#include <stowage/align.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

constexpr size_t HUGE_PAGE_SIZE = 2 * MIB;
constexpr size_t CHUNK_ALIGNMENT = 64 * KIB;

/* The maximum distance of a large block's header from the start of its chunk, and of its guard from the end. */
constexpr size_t CHUNK_EDGE_SIZE = 192 * KIB;

constexpr size_t SAMPLE_PAGE_COUNT = 16;

/* Below this size, memset costs less than sampling residency. */
constexpr size_t MIN_SAMPLED_SIZE = 256 * KIB;

/* From this size, glibc's calloc always returns newly mapped pages. */
constexpr size_t GLIBC_MAX_MMAP_THRESHOLD = 32 * MIB;

bool host_allows_huge_pages(size_t size)
{
    return size >= HOST_MIN_HUGE_PAGE_CHUNK_SIZE && get_settings()->huge_pages;
}

/* A chunk whose `size` is a multiple of CHUNK_ALIGNMENT is aligned to it, so it shares no address map entry. */
static size_t get_chunk_alignment(size_t size)
{
    /* Huge-page alignment leaves a gap that prevents mappings from merging, so only large chunks get it. */
    if (size >= 32 * MIB && host_allows_huge_pages(size))
        return HUGE_PAGE_SIZE;
    return size % CHUNK_ALIGNMENT == 0 ? CHUNK_ALIGNMENT : 1;
}

static char *map_anonymous(size_t size, int protection)
{
    void *ptr = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return ptr == MAP_FAILED ? NULL : ptr;
}

/* Tries an unpadded mapping first, because adjacent mappings merge and vm.max_map_count is only 65,530. */
static char *map_aligned(size_t size, int protection)
{
    size_t alignment = get_chunk_alignment(size);
    char *mapping = map_anonymous(size, protection);
    if (!mapping || stow_is_aligned(mapping, alignment))
        return mapping;
    munmap(mapping, size);

    size = stow_align_up(size, (size_t)getpagesize());
    char *padded = map_anonymous(size + alignment, protection);
    if (!padded)
        return map_anonymous(size, protection);
    size_t head_size = alignment - (uintptr_t)padded % alignment;
    munmap(padded, head_size);
    if (head_size < alignment)
        munmap(padded + head_size + size, alignment - head_size);
    return padded + head_size;
}

static bool advise_pages(void *ptr, size_t size, int advice)
{
    int saved_errno = errno;
    bool succeeded = madvise(ptr, size, advice) == 0;
    errno = saved_errno;
    return succeeded;
}

void host_set_huge_pages(char *chunk, size_t size, enum huge_pages policy)
{
    advise_pages(chunk, size, policy == HUGE_PAGES_ALL ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    uintptr_t start = stow_align_up((uintptr_t)chunk + CHUNK_EDGE_SIZE, HUGE_PAGE_SIZE);
    uintptr_t end = stow_align_down((uintptr_t)chunk + size - CHUNK_EDGE_SIZE, HUGE_PAGE_SIZE);
    if (policy == HUGE_PAGES_INTERIOR && start < end)
        advise_pages((void *)start, end - start, MADV_HUGEPAGE);
}

/* Linux merges the parts of a split mapping again only if the mapping was written to before the split. */
void host_init_huge_pages(char *chunk, size_t size)
{
    host_set_huge_pages(chunk, size, HUGE_PAGES_NONE);
    *(volatile char *)chunk = 0;
    host_set_huge_pages(chunk, size, HUGE_PAGES_INTERIOR);
}

/* Returns whether 7/8 of the sampled pages are resident and, if `require_nonzero`, contain a nonzero byte. */
static bool is_mostly_used(const char *start, size_t size, bool require_nonzero)
{
    size_t page_size = (size_t)getpagesize(), interval = size / SAMPLE_PAGE_COUNT, unused_count = 0;
    int saved_errno = errno;
    for (size_t i = 0; i < SAMPLE_PAGE_COUNT && unused_count <= SAMPLE_PAGE_COUNT / 8; i++) {
        /* A pseudo-random offset in each `interval` avoids aliasing with the program's stride. */
        size_t offset = i * interval + mix_hash(1, i) % interval;
        char *sample = (char *)stow_align_down((uintptr_t)start + offset, page_size);
        unsigned char residency = 0;
        unused_count += mincore(sample, page_size, &residency) != 0 || !(residency & 1) ||
                        (require_nonzero && sample[0] == 0 && memcmp(sample, sample + 1, page_size - 1) == 0);
    }
    errno = saved_errno;
    return unused_count <= SAMPLE_PAGE_COUNT / 8;
}

bool host_is_resident(const char *start, size_t size)
{
    return is_mostly_used(start, size, false);
}

/* A large range must also be nonzero: otherwise each memset would keep pages that the program never uses resident. */
bool host_should_zero_by_memset(const char *start, size_t size)
{
    return size < MIN_SAMPLED_SIZE || is_mostly_used(start, size, size >= GLIBC_MAX_MMAP_THRESHOLD);
}

static void *allocate_chunk(void *, size_t size)
{
    return map_aligned(size, PROT_READ | PROT_WRITE);
}

static stow_status describe_mmap_failure(void *, char *cause, size_t capacity)
{
    describe_mapping_limit(cause, capacity);
    return STOW_ERR_NOMEM;
}

bool host_discard(void *ptr, size_t size)
{
    return advise_pages(ptr, size, MADV_DONTNEED);
}

/* The pool relies on discarded pages reading as zero. */
static void discard_pages(void *, void *ptr, size_t size)
{
    if (!host_discard(ptr, size))
        explicit_bzero(ptr, size);
}

static void deallocate_chunk(void *, void *ptr, size_t size)
{
    /* munmap fails if splitting the mapping would exceed vm.max_map_count. The pages can still be discarded. */
    if (munmap(ptr, size) != 0)
        host_discard(ptr, size);
}

/*
 * Reserves an aligned destination for mremap, or returns NULL to let the kernel choose. Only some kernels unmap the
 * destination when mremap fails, so the caller must leak it. Under RLIMIT_AS those leaks would exhaust the limit.
 */
static void *reserve_remap_target(size_t size)
{
    struct rlimit limit;
    bool is_unlimited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
    return is_unlimited ? map_aligned(size, PROT_NONE) : NULL;
}

static void *resize_chunk(void *, void *ptr, size_t old_size, size_t new_size)
{
    void *result = mremap(ptr, old_size, new_size, 0);
    if (result == MAP_FAILED && errno == ENOMEM) {
        void *target = reserve_remap_target(new_size);
        result = mremap(ptr, old_size, new_size, MREMAP_MAYMOVE | (target ? MREMAP_FIXED : 0), target);
    }
    return result == MAP_FAILED ? NULL : result;
}

void host_init_ops(stow_space_ops *ops)
{
    *ops = (stow_space_ops){.struct_size = sizeof *ops,
                            .type = STOW_MEMORY_HOST,
                            .allocate = allocate_chunk,
                            .deallocate = deallocate_chunk,
                            .explain = describe_mmap_failure,
                            .resize = resize_chunk,
                            .discard = discard_pages};
}
