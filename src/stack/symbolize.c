/* Calls the symbolizer module safely from inside a user's process. */
#include "stack/stack.h"

#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>

#include "base/interceptor.h"
#include "spaces/module.h"
#include "spaces/spaces.h"

/* libdw needs a few hundred KiB of stack, which a user's thread or a signal handler may lack. */
constexpr size_t MIN_FREE_STACK_SIZE = MIB;

struct query {
    const char *file_id;
    uint64_t offset;
    bool is_variable;
    const void *result;
};

struct temporary_stack {
    char memory[4 * MIB];
    ucontext_t callee, caller;
};

/* Also prevents recursion: the symbolizer calls malloc, which may be the program's own and call Stowage. */
static THREAD_LOCAL struct query *current_query;

static struct wrappers process_wrappers;

static const struct symbolizer *load_symbolizer(void)
{
    static _Atomic(const struct symbolizer *) loaded;
    static _Atomic bool is_missing;
    const struct symbolizer *symbolizer = load_acquire(&loaded);
    if (symbolizer || load_relaxed(&is_missing))
        return symbolizer;
    void *handle = loader_open_module("naming");
    symbolizer = handle ? dlsym(handle, "stowage_private_symbolizer") : NULL;
    if (!symbolizer)
        (void)dlerror();
    else if (symbolizer->version != MODULE_VERSION)
        symbolizer = NULL;
    store_release(&loaded, symbolizer);
    store_relaxed(&is_missing, !symbolizer);
    return symbolizer;
}

static void run_current_query(void)
{
    struct query *query = current_query;
    const struct symbolizer *symbolizer = load_symbolizer();
    if (symbolizer && query->is_variable)
        query->result = symbolizer->find_variable(query->file_id, query->offset);
    else if (symbolizer)
        query->result = symbolizer->find_source_frames(query->file_id, query->offset);
}

static bool has_enough_stack(void)
{
    /* Cached, because for the main thread glibc reads all of /proc/self/maps. */
    static THREAD_LOCAL void *stack_start;
    static THREAD_LOCAL size_t stack_size;
    pthread_attr_t attributes;
    if (stack_size == 0 && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &stack_start, &stack_size);
        pthread_attr_destroy(&attributes);
    }
    size_t free_size = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)stack_start;
    return free_size < stack_size && free_size >= MIN_FREE_STACK_SIZE;
}

/* Blocks signals during the switch, because a handler would overwrite the signal stack that this may be running on. */
static void run_query_on_large_stack(void *)
{
    if (has_enough_stack()) {
        run_current_query();
        return;
    }
    struct temporary_stack *stack = allocate_metadata(sizeof *stack);
    if (stack && getcontext(&stack->callee) == 0) {
        stack->callee.uc_stack = (stack_t){.ss_sp = stack->memory, .ss_size = sizeof stack->memory};
        stack->callee.uc_link = &stack->caller;
        sigfillset(&stack->callee.uc_sigmask);
        makecontext(&stack->callee, run_current_query, 0);
        swapcontext(&stack->caller, &stack->callee);
    }
    free_metadata(stack, sizeof *stack);
}

static bool can_run_query(void)
{
    return !current_query && !is_any_lock_held();
}

static const void *run_query(struct query query)
{
    PRESERVE_ERRNO();
    DISABLE_CANCELLATION();
    current_query = &query;
    set_leak_checker_disabled(true);
    if (get_interceptor())
        get_interceptor()->run_untracked(run_query_on_large_stack, NULL);
    else
        run_query_on_large_stack(NULL);
    set_leak_checker_disabled(false);
    current_query = NULL;
    return query.result;
}

const struct source_frames *symbolize_address(struct code_address *address)
{
    /* Caches a failure, so that a report on a million blocks does not repeat the query for each. */
    static const struct source_frames unavailable;
    const struct source_frames *frames = load_acquire(&address->source_frames);
    if (!frames && can_run_query()) {
        frames = run_query((struct query){.file_id = address->file_id, .offset = address->offset});
        store_release(&address->source_frames, frames ? frames : &unavailable);
    }
    return frames == &unavailable ? NULL : frames;
}

void symbolize_site(const struct site *site)
{
    if (!site)
        return;
    for (size_t i = 0; i < site->address_count; i++)
        symbolize_address(&site->addresses[i]);
    struct frame *frames[MAX_STACK_DEPTH];
    for (size_t i = get_stack_frames(site->stack, frames); i-- > 0;)
        symbolize_address(&frames[i]->address);
}

struct wrappers *get_wrappers(void)
{
    return &process_wrappers;
}

struct resolver get_resolver(bool is_deferred)
{
    return (struct resolver){is_deferred ? NULL : symbolize_address, process_wrappers, get_settings()->suppress};
}

struct resolved_site resolve_site_name(const struct site *site, const char *label)
{
    return resolve_site(site, label, &(struct resolver){.symbolize = symbolize_address, .wrappers = process_wrappers});
}

bool is_site_suppressed(const struct site *site, const char *label)
{
    struct resolver resolver = get_resolver(false);
    return resolver.suppressions.length > 0 && resolve_site(site, label, &resolver).is_suppressed;
}

bool get_variable_name(const void *address, char *name, size_t capacity)
{
    if (!can_run_query())
        return false;
    update_unloaded_modules();
    const struct module *module = find_module((uintptr_t)address);
    const char *variable =
        module ? run_query((struct query){module->file_id, (uintptr_t)address - module->bias, true, NULL}) : NULL;
    if (variable)
        (void)snprintf(name, capacity, "%s", variable);
    return variable != NULL;
}
