/* Allocation and release under the debug settings, including the triggers. */
#include "debug/debug.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

/* All-ones bytes form a NaN in every floating-point width, and -1 in signed integers. */
#define UNINITIALIZED_FILL_BYTE 0xff

/* Padding after the guard, so that a checker detects an overflow before it reaches the next header. */
#define REDZONE_SIZE 56

static _Atomic bool has_protect_match, has_protect_failure, is_break_id_reached;
static _Atomic uint64_t allocation_count;

/* Counts an allocation for STOWAGE_FAIL_NTH. Returns false for the allocation that must fail. */
static bool check_fail_nth(struct failure *failure)
{
    uint64_t nth = get_settings()->fail_nth;
    return add_relaxed(&allocation_count, 1) + 1 != nth ||
           set_failure(failure, STOW_ERR_NOMEM, "it fails on purpose, for STOWAGE_FAIL_NTH=%" PRIu64, nth);
}

static bool try_allocate_guarded(const struct debug_request *debug_request, struct pool_allocation *allocation)
{
    const char *label = debug_request->label;
    if (debug_request->pool != &host_pool || !matches_any_pattern(get_settings()->protect, label))
        return false;
    store_relaxed(&has_protect_match, true);
    raise_event(&(struct event){.kind = EVENT_PROTECT, .action = "allocation"});
    if (allocate_guarded_block(&host_pool, debug_request->request, allocation))
        return true;
    if (!atomic_exchange_explicit(&has_protect_failure, true, memory_order_relaxed))
        print_warning("STOWAGE_PROTECT leaves \"%.200s\" unprotected, and perhaps later blocks: %d are "
                      "already protected, or the mapping failed",
                      label, MAX_GUARD_PAGES);
    return false;
}

static bool allocate_debug_memory(const struct debug_request *debug_request, struct thread_cache *cache,
                                  struct pool_allocation *allocation, struct failure *failure)
{
    struct pool_request padded = *debug_request->request;
    padded.size += debug_request->pool->has_checker ? REDZONE_SIZE : 0;
    return (host_pool.settings->protect.length > 0 && try_allocate_guarded(debug_request, allocation)) ||
           allocate_from_pool(get_slow_path_cache(cache), &padded, allocation, failure);
}

static bool fill_with_nan(block_t block, size_t size, struct failure *failure)
{
    const struct pool *pool = get_block_pool(block);
    char *data = get_block_data(block);
    if (!backend_fill(&pool->backend, data, UNINITIALIZED_FILL_BYTE, size, failure))
        return false;
    if (pool->has_checker)
        mark_memory_undefined(data, size);
    return true;
}

bool allocate_debug_block(const struct debug_request *debug_request, struct thread_cache *cache,
                          struct pool_allocation *allocation, struct failure *failure)
{
    if ((host_pool.settings->fail_nth && !check_fail_nth(failure)) ||
        !allocate_debug_memory(debug_request, cache, allocation, failure))
        return false;
    block_t block = allocation->block;
    const struct pool *pool = get_block_pool(block);
    size_t size = debug_request->request->size;
    if (pool->has_checker) {
        /* The program is allowed to read the header. */
        mark_memory_defined(get_block_data(block) - pool->prefix_size, pool->prefix_size);
        notify_checker_of_allocation(get_block_data(block), size, debug_request->needs_zeroing);
    }
    return write_guards(block, debug_request->label, size, failure) &&
           (!pool->settings->debug || debug_request->needs_zeroing || size == 0 || fill_with_nan(block, size, failure));
}

static void mark_block_inaccessible(block_t block, size_t size)
{
    const struct pool *pool = get_block_pool(block);
    if (!pool->has_checker)
        return;
    notify_checker_of_free(get_block_data(block), size);
    mark_memory_inaccessible(get_block_data(block) - pool->prefix_size, pool->prefix_size);
}

void notify_checker_of_release(block_t block)
{
    mark_block_inaccessible(block, get_record_size(get_block_record(block)));
}

void abandon_debug_block(block_t block, size_t size)
{
    mark_block_inaccessible(block, size);
    bypass_quarantine(NULL, block);
}

bool synchronize_for_debug_access(block_t block)
{
    struct pool *pool = get_block_pool(block);
    struct failure ignored;
    if (!pool->settings->debug || is_block_adopted(block))
        return false;
    return pool->needs_sync ? synchronize_pool(pool, &ignored)
                            : pool == &host_pool || backend_is_available(&pool->backend, NULL);
}

stow_status free_debug_block(block_t block, struct location site)
{
    const struct pool *pool = get_block_pool(block);
    const struct record *record = get_block_record(block);
    size_t size = get_record_size(record);
    bool fits = can_quarantine_block(block), has_guard_page = get_guard_page(block) != NULL;
    bool poisoned = fits && !has_guard_page && synchronize_for_debug_access(block) && write_poison(block, size);
    bool quarantined = poisoned || (fits && (has_guard_page || pool->has_checker));
    struct quarantined_block entry =
        quarantined ? make_quarantine_entry(block, site, poisoned) : (struct quarantined_block){};

    backend_annotate(&pool->backend, get_block_data(block), size, NULL);
    mark_block_inaccessible(block, size);
    delete_ref_sites(block);
    record_group_release(load_relaxed(&record->group), get_thread_heap(), size);
    if (!quarantined) {
        bypass_quarantine(NULL, block);
        return STOW_OK;
    }
    if (has_guard_page)
        protect_guarded_block(block);
    return add_to_quarantine(&entry, site);
}

void warn_if_protect_unused(void)
{
    if (get_settings()->protect.length > 0 && !load_relaxed(&has_protect_match))
        print_warning("STOWAGE_PROTECT had no effect: no host block had a matching label");
}

static bool has_debugger(void)
{
    char status[KIB];
    read_file_prefix("/proc/self/status", status, sizeof status);
    return strstr(status, "\nTracerPid:") && !strstr(status, "\nTracerPid:\t0\n");
}

/* Raises SIGTRAP only under a debugger. Without one it would terminate the process and add no information. */
COLD static void break_at_block(const stow_record *block)
{
    bool is_stopping = has_debugger();
    struct resolved_site name = resolve_site_name(get_record_site(block), block->label);
    store_relaxed(&is_break_id_reached, true);
    print_warning("STOWAGE_BREAK_ID=%" PRIu64 " is \"%.200s\" (%.200s, %zu bytes), allocated at %.400s, "
                  "step %" PRIu64 "; %s",
                  block->id, name.label, block->space->name, block->size, name.location, block->step,
                  is_stopping ? "stopping in the debugger" : "no debugger is attached, so the run goes on");
    if (is_stopping)
        (void)raise(SIGTRAP);
}

void check_break_id(block_t block)
{
    const struct record *record = get_block_record(block);
    uint64_t id = get_block_pool(block)->settings->break_id, state = load_relaxed(&record->state);
    stow_record description;
    if (id != 0 && get_record_id(record, state) == id && describe_live_block(block, state, &description))
        break_at_block(&description);
}

void warn_if_triggers_unused(void)
{
    const struct settings *settings = get_settings();
    uint64_t count = load_relaxed(&allocation_count);
    if (count < settings->fail_nth)
        print_warning("STOWAGE_FAIL_NTH=%" PRIu64 " had no effect: the run made %" PRIu64 " allocation%s",
                      settings->fail_nth, count, count == 1 ? "" : "s");
    if (settings->break_id != 0 && !load_relaxed(&is_break_id_reached))
        print_warning("STOWAGE_BREAK_ID=%" PRIu64 " had no effect: no block had that id", settings->break_id);
}
