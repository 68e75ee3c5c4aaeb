/* Thread heaps, and the context that a new block records: its id, step and region. */
#include "accounting/accounting.h"

#include <inttypes.h>
#include <stowage/leaks.h>
#include <stowage/run.h>

#define ID_BATCH_SIZE 16384

THREAD_LOCAL struct thread_heap *current_heap;

/* Protected by LOCK_IDS. */
static struct thread_heap *heaps;
static uint64_t next_free_id = 1;

static _Atomic uint64_t first_id_after_fork;

/* Flushes the counters and block caches of an exiting thread. */
static void flush_heap_at_exit(void *state)
{
    struct thread_heap *heap = state;
    for (stow_space *space = NULL; (space = get_next_space(space));) {
        struct thread_space_state entry = {&heap->host_counter, &heap->host_cache};
        if (space != &host_space)
            entry = find_thread_space_state(heap, space);
        flush_thread_counter(&space->counter, entry.counter);
        if (entry.cache)
            flush_exiting_thread_cache(entry.cache);
    }
}

static struct thread_heap *create_thread_heap(unsigned number)
{
    struct thread_heap *heap = allocate_metadata(sizeof *heap);
    if (!heap)
        return NULL;
    heap->number = number;
    init_thread_cache(&heap->host_cache, &host_pool, number);
    attach_thread_counter(&host_space.counter, &heap->host_counter);
    acquire_lock(LOCK_IDS);
    LL_PREPEND(heaps, heap);
    release_lock(LOCK_IDS);
    return heap;
}

COLD struct thread_heap *attach_thread_heap(void)
{
    init_spaces();
    struct thread_local_state *thread = get_thread_state();
    if (thread && !thread->heap)
        thread->heap = create_thread_heap(thread->number);
    struct thread_heap *heap = thread ? thread->heap : NULL;
    if (!heap)
        return NULL;
    thread->at_exit = flush_heap_at_exit;
    heap->region_depth = 0;
    heap->region_hash = 0;
    heap->region[0] = '\0';
    current_heap = heap;
    raise_event(&(struct event){.kind = EVENT_START, .action = "start"});
    return heap;
}

static struct thread_space_state *get_or_create_space_state(struct thread_heap *heap, const stow_space *space)
{
    return get_or_extend_array(&heap->spaces, space->index, sizeof(struct thread_space_state));
}

struct thread_counter *get_thread_counter(struct thread_heap *heap, stow_space *space)
{
    if (!heap || space == &host_space)
        return heap ? &heap->host_counter : NULL;
    struct thread_counter *local = find_thread_counter(heap, space);
    if (likely(local))
        return local;
    struct thread_counter *parent = space->parent ? get_thread_counter(heap, space->parent) : NULL;
    struct thread_space_state *entry = parent || !space->parent ? get_or_create_space_state(heap, space) : NULL;
    if (!entry || !(entry->counter = allocate_metadata(sizeof *local)))
        return NULL;
    entry->counter->parent = parent;
    attach_thread_counter(&space->counter, entry->counter);
    return entry->counter;
}

struct thread_cache *get_thread_cache(struct thread_heap *heap, const stow_space *space)
{
    if (!heap || space->root == &host_space)
        return heap ? &heap->host_cache : NULL;
    struct thread_space_state *entry = get_or_create_space_state(heap, space->root);
    if (entry && !entry->cache && (entry->cache = allocate_metadata(sizeof *entry->cache)))
        init_thread_cache(entry->cache, space->pool, heap->number);
    return entry ? entry->cache : NULL;
}

uint64_t allocate_block_id(struct thread_heap *heap)
{
    if (unlikely(!has_available_id(heap))) {
        acquire_lock(LOCK_IDS);
        heap->next_id = next_free_id;
        next_free_id += ID_BATCH_SIZE;
        store_relaxed(&heap->id_limit, next_free_id);
        release_lock(LOCK_IDS);
    }
    return heap->next_id++;
}

uint64_t end_id_batch(struct thread_heap *heap)
{
    acquire_lock(LOCK_IDS);
    store_relaxed(&heap->id_limit, 0);
    uint64_t bound = next_free_id;
    release_lock(LOCK_IDS);
    return bound;
}

/* Ends every thread's id batch, so that earlier blocks have ids below the mark and later blocks do not. */
stow_mark stow_mark_now(void)
{
    struct thread_heap *heap;
    acquire_lock(LOCK_IDS);
    LL_FOREACH (heaps, heap)
        store_relaxed(&heap->id_limit, 0);
    stow_mark mark = next_free_id;
    release_lock(LOCK_IDS);
    return mark;
}

uint64_t get_first_id_after_fork(void)
{
    return load_relaxed(&first_id_after_fork);
}

void reset_heaps_in_child(void)
{
    store_relaxed(&first_id_after_fork, stow_mark_now());
}

/* The largest integer that every JSON reader represents exactly. */
#define MAX_STEP ((uint64_t)1 << 53)

_Atomic uint64_t current_step, elapsed_steps, longest_jump_from, longest_jump_to;
_Atomic bool step_was_set;

void stow_step(void)
{
    raise_event(&(struct event){.kind = EVENT_STEP, .action = "step", .site = CALLER_LOCATION});
    add_relaxed(&current_step, 1);
    add_relaxed(&elapsed_steps, 1);
    notify_pools_of_step();
}

void stow_set_step(uint64_t step)
{
    uint64_t now = load_relaxed(&current_step);
    do {
        if (step < now || step > MAX_STEP) {
            set_last_error(STOW_ERR_INVALID, "stow_set_step cannot go from step %" PRIu64 " %s %" PRIu64, now,
                           step < now ? "back to" : "past 2^53, to", step);
            return;
        }
    } while (!compare_exchange_acq_rel(&current_step, &now, step));
    store_relaxed(&step_was_set, true);
    if (step - now > load_relaxed(&longest_jump_to) - load_relaxed(&longest_jump_from)) {
        store_relaxed(&longest_jump_from, now);
        store_relaxed(&longest_jump_to, step);
    }
}

/* Truncates `heap->region` after the innermost open region that has a name, and updates `region_hash`. */
static void truncate_region_path(struct thread_heap *heap)
{
    size_t length = heap->region_ends[min_size(heap->region_depth, MAX_REGION_DEPTH)];
    heap->region[length] = '\0';
    heap->region_hash = length ? hash_bytes(heap->region, length) | 1 : 0;
}

void stow_region_push(const char *name)
{
    struct thread_heap *heap = get_thread_heap();
    if (!heap || ++heap->region_depth > MAX_REGION_DEPTH)
        return;
    size_t end = heap->region_ends[heap->region_depth - 1], start = end ? end + 1 : 0;
    size_t length = name ? strnlen(name, sizeof heap->region) : 0;
    if (length > 0 && start + length < sizeof heap->region) {
        heap->region[end] = '/';
        memcpy(heap->region + start, name, length);
        end = start + length;
    }
    heap->region_ends[heap->region_depth] = (uint16_t)end;
    truncate_region_path(heap);
}

void stow_region_pop(void)
{
    struct thread_heap *heap = get_thread_heap();
    if (!heap || heap->region_depth == 0) {
        set_last_error(STOW_ERR_INVALID, "stow_region_pop with no region open on this thread");
        return;
    }
    heap->region_depth--;
    truncate_region_path(heap);
}
