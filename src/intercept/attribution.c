/* Attributes an intercepted call to a site in the program, or to a runtime. intercept.h describes the walk. */
#include "intercept/intercept.h"

constexpr unsigned MAX_WALK_DEPTH = 256;

/* The number of the program's frames that a site keeps where wrappers cannot be told from other functions. */
constexpr size_t UNCLASSIFIED_CALL_COUNT = 6;

/* The maximum number of frames between a space's `allocate` and the allocator that it calls. */
constexpr unsigned MAX_SPACE_OPERATION_DEPTH = 4;

constexpr unsigned STATE_BUCKET_BITS = 14;

enum walk_purpose : uint8_t {
    WALK_ALLOCATION,
    WALK_DEVICE_CALL,
    WALK_CALLBACK,
    WALK_FAULT,          /* Like WALK_CALLBACK, but starts inside Stowage. */
    WALK_SPACE_OPERATION /* Only determines whether Stowage is the caller. */
};

/*
 * The state of a walk. Frames outside the program are summarized, so recursion there adds no states. The struct has no
 * padding, because it is hashed and compared as bytes.
 */
struct attribution {
    const char *owner;        /* The runtime that keeps the block, as far as is known. */
    const char *last_library; /* The last library that the walk passed through. */
    enum walk_purpose purpose;
    bool is_owner_final;   /* `owner` stands, even if a function such as strdup() is the next frame. */
    bool has_left_libc;    /* A further frame in libc is one that called back or started a thread. */
    bool is_provisional;   /* `calls` are in a support library, whose caller may still be a runtime. */
    bool is_site_complete; /* With `is_provisional`: `calls` form a site, and only its owner is undecided. */
    bool is_runtime_starting;
    uint16_t call_count;
    struct module_call calls[MAX_SITE_ADDRESS_COUNT]; /* The program's frames, innermost first. */
};

struct walk_state {
    struct table_entry entry;
    struct attribution attribution;
    _Atomic(const struct site *) site; /* For a walk that cannot continue. NULL until it is needed. */
};

enum walk_action {
    WALK_CONTINUE,
    WALK_FOUND_SITE,
    WALK_UNTRACKED
};

table_bucket transition_buckets[1 << 16];
static table_bucket state_buckets[1 << STATE_BUCKET_BITS];
static _Atomic bool does_kokkos_report_views, has_startup_finished;

/* The rules of attribution */

static void add_program_call(struct attribution *attribution, const struct module *module, uintptr_t pc)
{
    for (size_t i = 0; i < attribution->call_count; i++)
        if (attribution->calls[i].module == module && attribution->calls[i].return_address == pc)
            return;
    if (attribution->call_count < MAX_SITE_ADDRESS_COUNT)
        attribution->call_count++;
    attribution->calls[attribution->call_count - 1] = (struct module_call){module, pc};
}

static void set_owner(struct attribution *attribution, const char *owner, bool is_final)
{
    memset(attribution->calls, 0, sizeof attribution->calls);
    attribution->call_count = 0;
    attribution->owner = owner;
    attribution->is_owner_final = is_final;
    attribution->is_provisional = attribution->is_site_complete = false;
}

static enum walk_action visit_libc_frame(struct attribution *attribution, struct function_range function)
{
    if (attribution->is_provisional) {
        /* Only the loader running a constructor decides the owner. A function such as pthread_once() does not. */
        if (!skip_prefix("ld-", function.library))
            return WALK_CONTINUE;
        set_owner(attribution, attribution->calls[0].module->name, true);
    }
    if (attribution->has_left_libc)
        return WALK_FOUND_SITE;
    if (!attribution->is_owner_final)
        set_owner(attribution, function.role == ROLE_FOR_CALLER ? NULL : function.library,
                  function.role == ROLE_INTERNAL);
    return WALK_CONTINUE;
}

/* A function that ends in a tail call leaves no frame, but the call instruction before `pc` still identifies it. */
static bool has_callee_role(const struct module *module, uintptr_t pc, enum code_role role)
{
    uintptr_t callee = find_imported_callee(module, pc);
    const struct module *library = callee ? find_classified_module(callee) : NULL;
    return library && find_function_role(library, callee).role == role;
}

static enum walk_action visit_program_frame(struct attribution *attribution, const struct module *module, uintptr_t pc,
                                            bool is_wrapper)
{
    const struct module_roles *roles = load_acquire(&module->roles);
    /* Packaged libraries count only during start-up, because each of their blocks would pay for the longer walk. */
    bool may_serve_runtime = roles->is_runtime_support || (roles->is_packaged && !load_relaxed(&has_startup_finished));
    if (attribution->is_provisional && has_callee_role(module, pc, ROLE_INTERNAL))
        set_owner(attribution, attribution->calls[0].module->name, true);
    if (attribution->is_site_complete || (attribution->owner && !has_callee_role(module, pc, ROLE_INTRINSIC)))
        return may_serve_runtime ? WALK_CONTINUE : WALK_FOUND_SITE;
    attribution->owner = NULL;
    attribution->is_provisional = may_serve_runtime && (attribution->is_provisional || attribution->call_count == 0);
    add_program_call(attribution, module, pc);
    if (is_wrapper || (roles->may_hide_wrappers && attribution->call_count < UNCLASSIFIED_CALL_COUNT))
        return WALK_CONTINUE;
    attribution->is_site_complete = attribution->is_provisional;
    return attribution->is_site_complete ? WALK_CONTINUE : WALK_FOUND_SITE;
}

static bool needs_only_program_frame(const struct attribution *attribution)
{
    return attribution->purpose == WALK_CALLBACK || attribution->purpose == WALK_FAULT;
}

static enum walk_action visit_library_frame(struct attribution *attribution, struct function_range function)
{
    /* The program's code may have been inlined into the templates that OpenMP runs. */
    if (function.role == ROLE_OPENMP && attribution->call_count > 0)
        return WALK_FOUND_SITE;
    attribution->last_library = function.library;
    attribution->is_runtime_starting |= function.role == ROLE_STARTUP;
    if (needs_only_program_frame(attribution) || function.role == ROLE_LIBRARY)
        return WALK_CONTINUE;
    if (function.role == ROLE_KOKKOS_VIEW)
        return load_relaxed(&does_kokkos_report_views) ? WALK_UNTRACKED : WALK_CONTINUE;
    /* If there is an owner already, a function such as MPI_Alloc_mem() was starting its runtime. */
    bool is_for_caller = function.role == ROLE_INTRINSIC || (function.role == ROLE_FOR_CALLER && !attribution->owner) ||
                         (function.role == ROLE_FOR_CALLER_ON_DEVICE && attribution->purpose == WALK_DEVICE_CALL);
    set_owner(attribution, is_for_caller ? NULL : function.library, true);
    return WALK_CONTINUE;
}

static enum walk_action visit_frame(struct attribution *attribution, const struct module *module, uintptr_t pc)
{
    if (!module)
        return WALK_FOUND_SITE;
    /* What a runtime allocates for itself stays that runtime's when Stowage is the caller. */
    if (module->role == ROLE_STOWAGE && attribution->purpose == WALK_ALLOCATION && attribution->owner &&
        attribution->has_left_libc)
        return WALK_FOUND_SITE;
    if (module->role == ROLE_STOWAGE)
        return attribution->purpose == WALK_FAULT ? WALK_CONTINUE : WALK_UNTRACKED;
    if (attribution->purpose == WALK_SPACE_OPERATION)
        return WALK_CONTINUE;
    struct function_range function = find_function_role(module, pc - 1);
    if (module->role == ROLE_LIBC)
        return needs_only_program_frame(attribution) ? WALK_CONTINUE : visit_libc_frame(attribution, function);
    if (!attribution->has_left_libc && attribution->owner && !attribution->is_owner_final &&
        has_callee_role(module, pc, ROLE_FOR_CALLER))
        attribution->owner = NULL;
    attribution->has_left_libc = true;
    if (function.role != ROLE_PROGRAM && function.role != ROLE_WRAPPER)
        return visit_library_frame(attribution, function);
    return visit_program_frame(attribution, module, pc,
                               function.role == ROLE_WRAPPER || is_wrapper_address(module, pc));
}

/* The cache of states and transitions */

static const struct site *intern_attributed_site(const struct attribution *attribution)
{
    if (attribution->call_count > 0)
        return intern_program_site(attribution->calls, attribution->call_count);
    const char *library = attribution->owner ? attribution->owner : attribution->last_library;
    return intern_runtime_site(library ? library : "unknown");
}

static const struct site *get_state_site(struct walk_state *state)
{
    const struct site *site = load_acquire(&state->site);
    if (!site)
        store_release(&state->site, site = intern_attributed_site(&state->attribution));
    return site;
}

static struct walk_state *intern_walk_state(const struct attribution *attribution)
{
    table_bucket *bucket =
        &state_buckets[hash_to_index(hash_bytes(attribution, sizeof *attribution), STATE_BUCKET_BITS)];
    FOR_EACH_IN_BUCKET (struct walk_state, state, bucket)
        if (memcmp((const char *)&state->attribution, attribution, sizeof *attribution) == 0)
            return state;
    struct walk_state *state = allocate_metadata(sizeof *state);
    if (state) {
        state->attribution = *attribution;
        insert_table_entry(bucket, &state->entry);
    }
    return state;
}

/*
 * The growth of a runtime is attributed to the program's call, so that call is always unwound. The exception is the
 * runtime's start-up, during which memory can rise for as long as a short program runs.
 */
static enum unwind_mode choose_unwind_mode(const struct attribution *attribution, const struct module *module)
{
    if (attribution->purpose == WALK_SPACE_OPERATION || attribution->purpose == WALK_FAULT)
        return UNWIND_NONE;
    enum unwind_mode mode = intercepted_process.unwind_mode;
    if (attribution->call_count > 0)
        return mode;
    if (attribution->is_runtime_starting || !module || module->role == ROLE_LIBC)
        return UNWIND_NONE;
    return mode == UNWIND_NONE ? UNWIND_NEAREST : mode;
}

/* May open files, and malloc() must not become a cancellation point. Never returns NULL. */
COLD static const struct transition *add_transition(const struct walk_state *source, uintptr_t pc)
{
    static const struct transition untracked;
    DISABLE_CANCELLATION();
    struct module *module = find_classified_module(pc - 1);
    /* Finding a module that was unloaded and loaded again revalidates its transitions. */
    const struct transition *existing = find_transition(source, pc);
    if (existing)
        return existing;

    struct attribution attribution = source ? source->attribution : (struct attribution){};
    enum walk_action action = visit_frame(&attribution, module, pc);
    struct walk_state *target = action == WALK_CONTINUE ? intern_walk_state(&attribution) : NULL;
    const struct site *site = action == WALK_FOUND_SITE ? intern_attributed_site(&attribution) : NULL;
    bool needs_watch = module && !module->is_permanent;
    struct transition *transition = NULL;
    if ((action != WALK_UNTRACKED && !target && !site) ||
        !(transition = allocate_metadata(sizeof *transition + needs_watch * sizeof(struct return_point_watch))))
        return &untracked;
    *transition = (struct transition){.point.pc = pc,
                                      .source = source,
                                      .target = target,
                                      .site = site,
                                      .unwind_mode = site ? choose_unwind_mode(&attribution, module) : UNWIND_NONE,
                                      .is_call_into_runtime = is_runtime_site(site)};
    if (target)
        transition->point.rule = find_unwind_rule(module->unwind_header, pc);
    if (needs_watch) {
        struct return_point_watch *watch = (struct return_point_watch *)(transition + 1);
        *watch = (struct return_point_watch){.points = &transition->point, .count = 1};
        watch_return_points(module, watch);
    }
    insert_table_entry(get_transition_bucket(source, pc), &transition->entry);
    return transition;
}

/* A runtime's block has a stack that starts at the runtime's outermost frame. Its inner frames are of no use. */
ALWAYS_INLINE const struct site *walk_to_site(const struct walk_state *state, entry_frame_t entry, unsigned max_depth,
                                              size_t size)
{
    struct unwind_cursor cursor = make_caller_cursor(entry), previous = cursor;
    for (unsigned depth = 0;; depth++) {
        const struct transition *transition = find_transition(state, cursor.pc);
        if (unlikely(!transition))
            transition = add_transition(state, cursor.pc);
        if (!transition->target && transition->unwind_mode == UNWIND_NONE)
            return transition->site;
        if (!transition->target) {
            bool is_runtime = transition->is_call_into_runtime;
            return capture_stack(&(struct stack_request){transition->site,
                                                         is_runtime ? previous : make_caller_cursor(entry),
                                                         is_runtime ? 1 : depth, transition->unwind_mode},
                                 size);
        }
        previous = cursor;
        if (unlikely(depth + 1 == max_depth || !unwind_step(&cursor, transition->point.rule)))
            return get_state_site(transition->target);
        state = transition->target;
    }
}

/* An allocation by a user-defined space is a chunk, whose blocks Stowage counts individually. */
static bool is_called_by_space(entry_frame_t entry)
{
    static const struct walk_state start = {.attribution.purpose = WALK_SPACE_OPERATION};
    return (get_intercept_mode() == MODE_SEPARATE_SPACE || intercepted_process.is_linked) &&
           !walk_to_site(&start, entry, MAX_SPACE_OPERATION_DEPTH, 0);
}

const struct site *find_allocation_site(entry_frame_t entry, size_t size)
{
    if (intercepted_thread.space_operation_depth > 0 && is_called_by_space(entry))
        return NULL;
    return walk_to_site(NULL, entry, MAX_WALK_DEPTH, size);
}

const struct site *find_device_call_site(entry_frame_t entry)
{
    static const struct walk_state start = {.attribution.purpose = WALK_DEVICE_CALL};
    return is_called_by_space(entry) ? NULL : walk_to_site(&start, entry, MAX_WALK_DEPTH, SIZE_MAX);
}

const struct site *find_callback_site(entry_frame_t entry)
{
    static const struct walk_state start = {.attribution.purpose = WALK_CALLBACK};
    return walk_to_site(&start, entry, MAX_WALK_DEPTH, SIZE_MAX);
}

const struct site *find_fault_site(entry_frame_t entry)
{
    static const struct walk_state start = {.attribution.purpose = WALK_FAULT};
    return walk_to_site(&start, entry, MAX_WALK_DEPTH, 0);
}

/* Call this after changing an input of the rules. Other threads may be reading the transitions, so none is freed. */
static void clear_transition_cache(void)
{
    for (size_t i = 0; i < COUNT_OF(transition_buckets); i++)
        if (load_relaxed(&transition_buckets[i]))
            store_relaxed(&transition_buckets[i], NULL);
}

void finish_startup_attribution(void)
{
    store_relaxed(&has_startup_finished, true);
    if (is_system_path(intercepted_process.executable))
        clear_transition_cache();
}

/* Since Kokkos 4, the back ends have already allocated from HostSpace when the tool is initialized. */
void attribute_views_to_kokkos(void)
{
    store_relaxed(&does_kokkos_report_views, true);
    clear_transition_cache();
}
