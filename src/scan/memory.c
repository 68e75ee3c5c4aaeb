/* Reads the process's own memory, guided by /proc/PID/maps and pagemap, and device blocks through their spaces. */
#include "scan/scan.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "block/block.h"

/* /proc/self shows no mappings after the main thread has exited. */
#define THREAD_PROC_DIRECTORY "/proc/thread-self/"

/* Bits of a pagemap entry. See admin-guide/mm/pagemap in the kernel's documentation. */
constexpr uint64_t PAGEMAP_PRESENT = ((uint64_t)1 << 63);
constexpr uint64_t PAGEMAP_SWAPPED = ((uint64_t)1 << 62);
constexpr uint64_t PAGEMAP_FILE_BACKED = ((uint64_t)1 << 61);

enum page_state {
    PAGE_UNREADABLE, /* Unmapped, protected, or device memory. */
    PAGE_UNWRITTEN,  /* Zeros or unmodified file contents, which cannot contain pointers. */
    PAGE_RESIDENT,
    PAGE_SWAPPED /* Or a guard region from madvise(), which looks the same but faults on access. */
};

static bool has_name_prefix(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

/* Parses a number in `base` and the following `separator`, and advances `*string` past both. */
static bool parse_maps_number(const char **string, unsigned base, char separator, uint64_t *number)
{
    static const char digits[] = "0123456789abcdef";
    const char *next = *string;
    *number = 0;
    for (const char *digit; (digit = memchr(digits, *next, base)); next++)
        *number = *number * base + (uint64_t)(digit - digits);
    if (next == *string || (*next && *next != separator))
        return false;
    *string = next + (*next != '\0');
    return true;
}

static enum proc_mapping_kind get_mapping_kind(const char *name)
{
    /* The first matching prefix determines the kind. */
    static const struct {
        const char *start;
        enum proc_mapping_kind kind;
    } kinds[] = {{"[heap]", MAPPING_HEAP},     {"[stack]", MAPPING_STACK},
                 {"[anon", MAPPING_ANONYMOUS}, {"/dev/zero", MAPPING_ANONYMOUS},
                 {"/dev/shm/", MAPPING_FILE},  {"/dev/hugepages", MAPPING_FILE},
                 {"/dev/", MAPPING_DEVICE},    {"/sys/", MAPPING_DEVICE},
                 {"/proc/", MAPPING_DEVICE},   {"/dmabuf", MAPPING_DEVICE},
                 {"/[aio]", MAPPING_DEVICE},   {"/secretmem", MAPPING_DEVICE},
                 {"/", MAPPING_FILE}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (has_name_prefix(name, kinds[i].start))
            return kinds[i].kind;
    return *name ? MAPPING_DEVICE : MAPPING_ANONYMOUS;
}

static bool parse_maps_permissions(const char **string, struct proc_mapping *mapping)
{
    const char *letters = *string;
    if (strnlen(letters, 5) < 5 || letters[4] != ' ')
        return false;
    mapping->readable = letters[0] == 'r';
    mapping->writable = letters[1] == 'w';
    mapping->executable = letters[2] == 'x';
    mapping->shared = letters[3] == 's';
    *string += 5;
    return true;
}

/* `line` is null-terminated and has no newline. Returns false if it is malformed. */
static bool parse_maps_line(const char *line, struct proc_mapping *mapping)
{
    uint64_t device;
    if (!parse_maps_number(&line, 16, '-', &mapping->start) || !parse_maps_number(&line, 16, ' ', &mapping->end) ||
        !parse_maps_permissions(&line, mapping) || !parse_maps_number(&line, 16, ' ', &mapping->offset) ||
        !parse_maps_number(&line, 16, ':', &device) || !parse_maps_number(&line, 16, ' ', &device) ||
        !parse_maps_number(&line, 10, ' ', &mapping->inode))
        return false;
    const char *name = line + strspn(line, " "), *slash = strrchr(name, '/');
    mapping->kind = get_mapping_kind(name);
    mapping->role = slash ? get_module_role(slash + 1) : ROLE_PROGRAM;
    return mapping->start < mapping->end;
}

static void append_mapping(struct memory_reader *memory, const char *line)
{
    struct proc_mapping mapping, *slot;
    if (parse_maps_line(line, &mapping) && (slot = append_array_item(&memory->mappings)))
        *slot = mapping;
}

/* Assumes that every line is much shorter than the 16 KiB buffer. */
static bool read_maps_file(struct memory_reader *memory, int fd)
{
    char *buffer = (char *)memory->buffer;
    size_t length = 0;
    for (ssize_t read_size; (read_size = read(fd, buffer + length, 16 * KIB - length)) != 0;) {
        if (read_size < 0)
            return false;
        char *line = buffer, *end = buffer + length + read_size;
        for (char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = newline + 1) {
            *newline = '\0';
            append_mapping(memory, line);
        }
        length = (size_t)(end - line);
        memmove(buffer, line, length);
    }
    return length == 0 && memory->mappings.count > 0 && !memory->mappings.has_failed;
}

/* Rereads the file if `memory->mappings` grew, because growing it maps and unmaps memory during the read. */
static bool load_mappings(struct memory_reader *memory)
{
    bool listed;
    size_t capacity;
    do {
        capacity = memory->mappings.capacity;
        memory->mappings.count = 0;
        int fd = open(THREAD_PROC_DIRECTORY "maps", O_RDONLY | O_CLOEXEC);
        listed = fd >= 0 && read_maps_file(memory, fd);
        if (fd >= 0)
            close(fd);
    } while (listed && capacity != memory->mappings.capacity);
    return listed;
}

bool open_memory_reader(struct memory_reader *memory)
{
    memory->mappings = ARRAY_OF(struct proc_mapping);
    memory->page_bits = (unsigned)__builtin_ctz((unsigned)getpagesize());
    memory->pagemap_fd = -1;
    if (!reserve_array(&memory->mappings, 4096) || !load_mappings(memory))
        return false;
    memory->pagemap_fd = open(THREAD_PROC_DIRECTORY "pagemap", O_RDONLY | O_CLOEXEC);
    return true;
}

void close_memory_reader(struct memory_reader *memory)
{
    if (memory->pagemap_fd >= 0)
        close(memory->pagemap_fd);
    destroy_array(&memory->mappings);
}

const struct proc_mapping *find_proc_mapping(const struct memory_reader *memory, uintptr_t address)
{
    size_t upper_bound = find_upper_bound(&memory->mappings, address);
    const struct proc_mapping *mapping = upper_bound > 0 ? get_array_item(&memory->mappings, upper_bound - 1) : NULL;
    return mapping && address < mapping->end ? mapping : NULL;
}

/* The fallback for a process that changed its uid and cannot open pagemap. mincore() does not report swapped pages. */
static void classify_pages_by_mincore(uintptr_t start, size_t size, uint8_t *states, size_t pages)
{
    bool succeeded = mincore((void *)start, size, states) == 0;
    for (size_t i = 0; i < pages; i++)
        states[i] = !succeeded ? PAGE_UNREADABLE : states[i] & 1 ? PAGE_RESIDENT : PAGE_UNWRITTEN;
}

static void classify_pages(struct memory_reader *memory, const struct proc_mapping *mapping,
                           struct address_interval range, uint8_t *states)
{
    size_t pages = (range.end - range.start) >> memory->page_bits, size = pages * sizeof(uint64_t);
    off_t offset = (off_t)((range.start >> memory->page_bits) * sizeof(uint64_t));
    if (pread(memory->pagemap_fd, memory->pagemap_entries, size, offset) != (ssize_t)size) {
        classify_pages_by_mincore(range.start, range.end - range.start, states, pages);
        return;
    }
    for (size_t i = 0; i < pages; i++) {
        uint64_t entry = memory->pagemap_entries[i];
        if (mapping->kind == MAPPING_FILE && !mapping->shared && (entry & PAGEMAP_FILE_BACKED))
            entry = 0;
        states[i] = entry & PAGEMAP_PRESENT ? PAGE_RESIDENT : entry & PAGEMAP_SWAPPED ? PAGE_SWAPPED : PAGE_UNWRITTEN;
    }
}

NOINLINE static void load_page_window(struct memory_reader *memory, struct page_window *window, uintptr_t number)
{
    size_t width = (size_t)PAGES_PER_WINDOW << memory->page_bits;
    uintptr_t start = number * width, end = start + width;
    window->number = number + 1;
    memset(window->states, PAGE_UNREADABLE, sizeof window->states);
    size_t next = max_size(find_upper_bound(&memory->mappings, start), 1) - 1;
    for (; next < memory->mappings.count; next++) {
        const struct proc_mapping *mapping = get_array_item(&memory->mappings, next);
        struct address_interval part = {max_size(start, mapping->start), min_size(end, mapping->end)};
        if (mapping->start >= end)
            break;
        if (part.start < part.end && mapping->readable && mapping->kind != MAPPING_DEVICE)
            classify_pages(memory, mapping, part, window->states + ((part.start - start) >> memory->page_bits));
    }
}

static bool copy_through_kernel(void *to, uintptr_t from, size_t size)
{
    struct iovec local = {to, size}, remote = {(void *)from, size};
    return syscall(SYS_process_vm_readv, syscall(SYS_gettid), &local, 1, &remote, 1, 0) == (long)size;
}

/* Falls back to a direct read if a container's seccomp filter forbids process_vm_readv(). */
__attribute__((no_sanitize_address)) bool copy_process_memory(const struct memory_reader *memory, void *to,
                                                              uintptr_t from, size_t size)
{
    errno = 0;
    if (copy_through_kernel(to, from, size))
        return true;
    const struct proc_mapping *mapping = find_proc_mapping(memory, from);
    if (memory->are_threads_running || (errno != EPERM && errno != ENOSYS) || !mapping || !mapping->readable ||
        size > mapping->end - from)
        return false;
    for (size_t i = 0; i < size; i++)
        ((char *)to)[i] = ((const volatile char *)from)[i];
    return true;
}

bool copy_resident_memory(const struct memory_reader *memory, void *to, uintptr_t from, size_t size)
{
    unsigned char resident = 0;
    mincore((void *)(from >> memory->page_bits << memory->page_bits), 1, &resident);
    return (resident & 1) && copy_process_memory(memory, to, from, size);
}

struct memory_run read_memory_run(struct memory_reader *memory, struct address_interval range)
{
    uintptr_t page = range.start >> memory->page_bits, number = page / PAGES_PER_WINDOW;
    struct page_window *window = &memory->windows[number % PAGE_WINDOW_COUNT];
    if (unlikely(window->number != number + 1))
        load_page_window(memory, window, number);

    enum page_state state = window->states[page % PAGES_PER_WINDOW];
    size_t max_length = range.end - range.start;
    if (state >= PAGE_RESIDENT)
        max_length = min_size(max_length, MAX_READ_SIZE);
    do
        page++;
    while (page % PAGES_PER_WINDOW != 0 && (page << memory->page_bits) - range.start < max_length &&
           window->states[page % PAGES_PER_WINDOW] == state && state != PAGE_SWAPPED);

    struct memory_run run = {.size = min_size(max_length, (page << memory->page_bits) - range.start)};
    if (likely(state == PAGE_RESIDENT && !memory->are_threads_running))
        run.words = (const uintptr_t *)range.start;
    else if (state >= PAGE_RESIDENT && copy_process_memory(memory, memory->buffer, range.start, run.size))
        run.words = memory->buffer;
    else
        run.is_unreadable = state != PAGE_UNWRITTEN;
    return run;
}

TRACER_CODE uintptr_t read_word(struct memory_reader *memory, uintptr_t address)
{
    const uintptr_t *word = read_memory_run(memory, (struct address_interval){address, address + sizeof *word}).words;
    return word ? *word : 0;
}

/* Retains the block during the copy, so that another thread cannot free it. */
static bool retain_and_copy_block(struct found_block *found, void *to, uintptr_t from, size_t size)
{
    const struct backend *backend = &get_block_pool(found->block)->backend;
    struct failure ignored;
    if (!backend_is_available(backend, NULL) || !try_retain_record(get_block_record(found->block), &found->state))
        return false;
    bool copied = backend_copy(backend, to, (const void *)from, size, STOW_FROM_SPACE, &ignored);
    drop_block_reference(found, (struct location){"the search for orphans", 0});
    return copied;
}

struct memory_run read_device_run(const struct block_snapshot *block, struct address_interval range, uintptr_t *buffer)
{
    const struct memory_run unreadable = {.size = range.end - range.start, .is_unreadable = true};
    struct found_block found;
    if (!find_live_block((const void *)block->start, &found) || found.size != block->size ||
        (uintptr_t)found.data != block->start)
        return unreadable;
    size_t size = min_size(range.end - range.start, MAX_READ_SIZE);
    struct check_reference_counters *refs = get_check_reference_counters(found.block);
    add_release(&refs->acquired_count, 1);
    bool copied = retain_and_copy_block(&found, buffer, range.start, size);
    add_release(&refs->released_count, 1);
    return copied ? (struct memory_run){.size = size, .words = buffer} : unreadable;
}
