/* Classifies the address space into the kinds of root, and memory that must not be scanned. */
#include "scan/scan.h"

#include <elf.h>
#include <stowage/align.h>
#include <string.h>
#include <sys/auxv.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/interceptor.h"
#include "pool/pool.h"
#include "tag/tag.h"

constexpr size_t MAX_ELF_SEGMENTS = 64;
constexpr size_t CONTROL_BLOCK_SIZE = 2560;       /* An upper bound for glibc's struct pthread. */
constexpr size_t CONTROL_BLOCK_LINK_OFFSET = 704; /* Of its `list` member, on x86-64. */
constexpr size_t MIN_STACK_FIELD_OFFSET = KIB;    /* Its `stackblock` member is beyond this offset. */
constexpr size_t MAX_LISTED_THREADS = 65536;      /* A suspended thread may have left a list inconsistent. */

constexpr size_t MAX_NESTED_STACK_DEPTH = MIB;
constexpr size_t MIN_SIGNAL_FRAME_SIZE = 768;
constexpr size_t MAX_SIGNAL_FRAME_SIZE = 16 * KIB;
constexpr size_t MARKING_STACK_SIZE = 3 * KIB; /* The stack that marking uses below build_root_layout()'s caller. */

/* NULL unless the program links the AddressSanitizer runtime. */
__attribute__((weak, visibility("default"))) void __asan_get_shadow_mapping(size_t *scale, size_t *offset);

static const struct proc_mapping *get_mapping_by_index(const struct memory_reader *memory, size_t index)
{
    return index < memory->mappings.count ? get_array_item(&memory->mappings, index) : NULL;
}

void for_each_pool_chunk(void (*visit)(struct address_interval chunk, void *context), void *context)
{
    struct span_position position = {0};
    uintptr_t last_base = 0;
    for (const struct span *span; (span = find_next_span(&position));) {
        uintptr_t base = (uintptr_t)load_relaxed(&span->base);
        if (span->size_class == CLASS_ADOPTED || span->size_class == CLASS_RAW || base == last_base)
            continue;
        visit((struct address_interval){base, base + load_relaxed(&span->base_size)}, context);
        last_base = base;
    }
}

static void exclude_chunk(struct address_interval chunk, void *layout)
{
    add_address_interval(&((struct root_layout *)layout)->excluded, chunk.start, chunk.end);
}

static void exclude_metadata(uintptr_t start, size_t size, void *layout)
{
    exclude_chunk((struct address_interval){start, start + size}, layout);
}

static void exclude_raw_device_memory(struct root_layout *layout)
{
    struct span_position position = {0};
    for (const struct span *span; (span = find_next_span(&position));) {
        if (span->size_class == CLASS_RAW && !backend_is_host_accessible(&load_relaxed(&span->pool)->backend)) {
            add_address_interval(&layout->excluded, position.start, position.end);
            layout->unreadable_bytes += position.end - position.start;
        }
    }
}

static void exclude_asan_shadow(struct root_layout *layout)
{
    size_t scale, offset;
    if (!__asan_get_shadow_mapping)
        return;
    __asan_get_shadow_mapping(&scale, &offset);
    unsigned address_bits = 64 - (unsigned)__builtin_clzll(getauxval(AT_RANDOM));
    add_address_interval(&layout->excluded, offset, offset + ((uintptr_t)1 << (address_bits - scale)));
}

/*
 * Returns the list for the writable segment `data`. Stowage's own globals are excluded, unless its objects are linked
 * into the executable, where they cannot be distinguished from the program's.
 */
static struct array *select_segment_list(struct root_layout *layout, const struct proc_mapping *first_mapping,
                                         struct address_interval data)
{
    static char library_global;
    bool is_program = getauxval(AT_PHDR) - first_mapping->start < first_mapping->end - first_mapping->start;
    if (!is_program && (uintptr_t)&library_global - data.start < data.end - data.start)
        return &layout->excluded;
    if (first_mapping->role == ROLE_RUNTIME && !is_program)
        return &layout->roots[ROOTS_RUNTIME_GLOBALS];
    return &layout->roots[first_mapping->role == ROLE_LIBC ? ROOTS_LIBC_GLOBALS : ROOTS_GLOBALS];
}

/* Parses the ELF headers directly, because a suspended thread may hold the lock that dl_iterate_phdr() needs. */
static void add_module_segments(struct root_layout *layout, const struct memory_reader *memory,
                                const struct proc_mapping *first_mapping)
{
    Elf64_Ehdr header;
    if (!copy_process_memory(memory, &header, first_mapping->start, sizeof header) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_phentsize != sizeof(Elf64_Phdr))
        return;
    uintptr_t bias = first_mapping->start;
    for (size_t i = 0; i < min_size(header.e_phnum, MAX_ELF_SEGMENTS); i++) {
        Elf64_Phdr segment;
        if (!copy_process_memory(memory, &segment, first_mapping->start + header.e_phoff + i * sizeof segment,
                                 sizeof segment))
            return;
        if (segment.p_type == PT_LOAD && segment.p_offset == 0)
            bias = first_mapping->start - segment.p_vaddr;
        if (segment.p_type == PT_TLS)
            layout->thread_local_size += segment.p_memsz + segment.p_align;
        struct address_interval data = {bias + segment.p_vaddr, bias + segment.p_vaddr + segment.p_memsz};
        if (segment.p_type == PT_LOAD && (segment.p_flags & PF_W))
            add_address_interval(select_segment_list(layout, first_mapping, data), data.start, data.end);
    }
}

/* The dynamic loader maps a file as several segments. A program that only reads a library maps it once. */
static bool is_first_module_mapping(const struct proc_mapping *mapping, const struct proc_mapping *next)
{
    return mapping->kind == MAPPING_FILE && mapping->offset == 0 && mapping->readable && !mapping->shared && next &&
           next->inode == mapping->inode && (next->offset != 0 || next->writable);
}

/*
 * Returns the stack of the thread with `thread_pointer`, or an empty interval for the main thread. A control block is
 * at the top of its stack, and has the address and size of that stack in consecutive words.
 */
static struct address_interval find_thread_stack(struct memory_reader *memory, uintptr_t thread_pointer,
                                                 size_t thread_local_size)
{
    bool is_tls_below = processor_abi.is_tls_below_thread_pointer;
    uintptr_t control_block = is_tls_below ? thread_pointer : thread_pointer - CONTROL_BLOCK_SIZE;
    size_t max_size_above = 4 * CONTROL_BLOCK_SIZE + (is_tls_below ? 0 : thread_local_size);
    for (uintptr_t field = control_block + MIN_STACK_FIELD_OFFSET; field < control_block + CONTROL_BLOCK_SIZE;
         field += sizeof field) {
        uintptr_t start = read_word(memory, field), size = read_word(memory, field + sizeof field);
        if (start > 0 && start < control_block && size < start && size >= 4 * CONTROL_BLOCK_SIZE &&
            start + size - thread_pointer <= max_size_above)
            return (struct address_interval){start, thread_pointer};
    }
    return (struct address_interval){};
}

/*
 * Returns true if `frames` start on a fiber's or signal handler's stack that is a local variable, so that live frames
 * may be below them. A signal frame has a ucontext_t with small flags, no link, and the bounds of its own stack.
 */
static bool is_on_nested_stack(struct memory_reader *memory, uintptr_t stack_start, struct address_interval frames)
{
    uintptr_t return_address = get_fiber_return_address();
    uintptr_t end = min_size(frames.end, frames.start + MAX_NESTED_STACK_DEPTH);
    for (uintptr_t slot = stow_align_up(frames.start, sizeof slot); slot < end; slot += sizeof slot) {
        uintptr_t word = read_word(memory, slot), context = slot - offsetof(ucontext_t, uc_stack.ss_sp);
        if (word == return_address && return_address)
            return true;
        if (word < stack_start || word > frames.start)
            continue;
        uintptr_t stack_end = word + read_word(memory, context + offsetof(ucontext_t, uc_stack.ss_size));
        if (stack_end > slot + MIN_SIGNAL_FRAME_SIZE &&
            stack_end <= min_size(frames.end, slot + MAX_SIGNAL_FRAME_SIZE) && read_word(memory, context) < 8 &&
            read_word(memory, context + offsetof(ucontext_t, uc_link)) == 0)
            return true;
    }
    return false;
}

/* A thread is a runtime's if `frames` have a return address in a runtime, and none in the program or in OpenMP. */
static enum memory_owner find_thread_owner(struct memory_reader *memory, struct address_interval frames)
{
    enum memory_owner owner = MEMORY_OF_PROGRAM;
    for (uintptr_t slot = frames.end - sizeof slot; slot >= frames.start; slot -= sizeof slot) {
        const struct proc_mapping *code = find_proc_mapping(memory, read_word(memory, slot));
        if (code && code->executable && (code->role == ROLE_PROGRAM || code->role == ROLE_OPENMP))
            return MEMORY_OF_PROGRAM;
        if (code && code->executable && code->role == ROLE_RUNTIME)
            owner = MEMORY_OF_RUNTIME;
    }
    return owner;
}

/*
 * Adds the stack and TLS of `thread`, and sets its owner. A stack that the program allocated for a fiber is scanned as
 * part of the block or mapping that contains it. While the thread runs there, all of its own stack counts as live.
 */
static void add_thread_roots(struct root_layout *layout, struct memory_reader *memory, struct suspended_thread *thread)
{
    uintptr_t thread_pointer = thread->registers.thread_pointer;
    uintptr_t live_start =
        read_word(memory, thread_pointer + ((uintptr_t)&scanning_thread_stack - read_thread_pointer()));
    if (live_start)
        thread->registers.count = 0;
    else
        live_start = thread->registers.stack_pointer - processor_abi.red_zone_size;

    struct address_interval stack = find_thread_stack(memory, thread_pointer, layout->thread_local_size);
    const struct proc_mapping *main_stack = find_proc_mapping(memory, getauxval(AT_RANDOM));
    bool is_main = !stack.end && thread->tid == getpid() && main_stack;
    if (is_main)
        stack = (struct address_interval){main_stack->start, main_stack->end};
    struct address_interval frames = {live_start, stack.end};
    if (live_start < stack.start || live_start >= stack.end || is_on_nested_stack(memory, stack.start, frames))
        frames = stack;
    else if (!is_main && layout->roots[ROOTS_RUNTIME_GLOBALS].count > 0)
        thread->owner = find_thread_owner(memory, frames);
    bool is_runtime = thread->owner == MEMORY_OF_RUNTIME;
    add_address_interval(&layout->roots[is_runtime ? ROOTS_RUNTIME_STACKS : ROOTS_STACKS], frames.start, frames.end);
    add_address_interval(&layout->excluded, stack.start, frames.start);

    const struct proc_mapping *tls_mapping = find_proc_mapping(memory, thread_pointer);
    bool is_tls_below = processor_abi.is_tls_below_thread_pointer;
    size_t below = is_tls_below ? layout->thread_local_size : CONTROL_BLOCK_SIZE;
    size_t above = is_tls_below ? CONTROL_BLOCK_SIZE : layout->thread_local_size + 16;
    if (tls_mapping)
        add_address_interval(&layout->roots[is_runtime ? ROOTS_RUNTIME_STACKS : ROOTS_THREAD_LOCALS],
                             thread_pointer - min_size(below, thread_pointer - tls_mapping->start),
                             min_size(thread_pointer + above, tls_mapping->end));
}

static void add_all_thread_roots(struct root_layout *layout, struct memory_reader *memory,
                                 struct thread_suspension *suspension)
{
    suspension->caller.tid = suspension->caller_tid;
    suspension->caller.registers.thread_pointer = read_thread_pointer();
    add_thread_roots(layout, memory, &suspension->caller);
    for (size_t i = 0; i < suspension->threads.count; i++) {
        struct suspended_thread *thread = get_array_item(&suspension->threads, i);
        if (thread->state == THREAD_STOPPED)
            add_thread_roots(layout, memory, thread);
    }
}

static bool is_thread_live(const struct thread_suspension *suspension, uintptr_t thread_pointer)
{
    for (size_t i = 0; i < suspension->threads.count; i++) {
        const struct suspended_thread *thread = get_array_item(&suspension->threads, i);
        if (thread->state == THREAD_STOPPED && thread->registers.thread_pointer == thread_pointer)
            return true;
    }
    return thread_pointer == read_thread_pointer();
}

/*
 * glibc keeps the stacks of exited threads. Their frames are dead and must be excluded, but the control block at the
 * top still points to memory that libc owns. If `link` is the head of one of libc's lists of control blocks, visits
 * that list. A control block has pointers to itself in words 0 and 2.
 */
static void exclude_exited_thread_stacks(struct root_layout *layout, struct memory_reader *memory,
                                         const struct thread_suspension *suspension, uintptr_t link)
{
    for (size_t count = 0; count < MAX_LISTED_THREADS; count++, link = read_word(memory, link)) {
        uintptr_t block = link - CONTROL_BLOCK_LINK_OFFSET;
        if (block % CACHE_LINE != 0 || !find_proc_mapping(memory, block) || read_word(memory, block) != block ||
            read_word(memory, block + 2 * sizeof block) != block)
            return;
        if (!is_thread_live(suspension, block)) {
            struct address_interval stack = find_thread_stack(memory, block, layout->thread_local_size);
            add_address_interval(&layout->excluded, stack.start, stack.end);
        }
    }
}

static void classify_malloc_mapping(uintptr_t start, size_t size, void *layout)
{
    add_address_interval(&((struct root_layout *)layout)->classified, start, start + size);
}

bool build_root_layout(struct root_layout *layout, struct marker *marker, struct thread_suspension *suspension)
{
    struct memory_reader *memory = &marker->memory;
    layout->excluded = layout->classified = layout->chunk_runs = ARRAY_OF(struct address_interval);
    for (size_t set = 0; set < ROOT_SET_COUNT; set++)
        layout->roots[set] = ARRAY_OF(struct address_interval);
    /* Reserve first: growing `excluded` would modify the list of metadata mappings during the iteration. */
    size_t metadata_mapping_count = get_metadata_mapped_bytes() / (16 * KIB) + 2 * memory->mappings.count;
    if (!reserve_array(&layout->excluded, metadata_mapping_count + 4 * KIB))
        return false;
    for_each_metadata_mapping(exclude_metadata, layout);
    for_each_pool_chunk(exclude_chunk, layout);
    exclude_raw_device_memory(layout);
    exclude_asan_shadow(layout);
    /* On a fiber's stack, no other rule excludes the frames of this scan. */
    add_address_interval(&layout->excluded, (uintptr_t)__builtin_frame_address(0) - MARKING_STACK_SIZE,
                         scanning_thread_stack);

    const struct proc_mapping *mapping;
    for (size_t i = 0; (mapping = get_mapping_by_index(memory, i)); i++)
        if (is_first_module_mapping(mapping, get_mapping_by_index(memory, i + 1)))
            add_module_segments(layout, memory, mapping);
    add_all_thread_roots(layout, memory, suspension);
    FOR_EACH_INTERVAL (globals, &layout->roots[ROOTS_LIBC_GLOBALS])
        for (uintptr_t word = stow_align_up(globals->start, sizeof word); word < globals->end; word += sizeof word)
            exclude_exited_thread_stacks(layout, memory, suspension, read_word(memory, word));
    classify_malloc_heaps(layout, marker);
    for_each_allocator_mapping(classify_malloc_mapping, layout);

    bool has_failed = layout->chunk_runs.has_failed;
    for (size_t set = 0; set < ROOT_SET_COUNT; set++) {
        has_failed |= layout->roots[set].has_failed;
        FOR_EACH_INTERVAL (range, &layout->roots[set])
            add_address_interval(&layout->classified, range->start, range->end);
    }
    merge_address_intervals(&layout->excluded);
    merge_address_intervals(&layout->classified);
    return !has_failed && !layout->excluded.has_failed && !layout->classified.has_failed;
}

void free_root_layout(struct root_layout *layout)
{
    for (size_t set = 0; set < ROOT_SET_COUNT; set++)
        destroy_array(&layout->roots[set]);
    destroy_array(&layout->excluded);
    destroy_array(&layout->classified);
    destroy_array(&layout->chunk_runs);
}
