/* An OMPT tool that tracks OpenMP's device allocations, and associates each mirror with its host block. */
#include <pthread.h>
#include <stdio.h>

#include "intercept/intercept.h"

static constexpr size_t MAX_MIRROR_WARNINGS = 5;

struct mirror {
    const void *host, *device; /* The start addresses of the two blocks. `host` may be NULL. */
    const stow_space *space;
    const struct site *site;
    struct mirror *prev, *next; /* In a bucket of mirrors_by_host. */
    struct mirror *prev_by_device, *next_by_device;
};

/* Protects every mirror and both tables. */
static pthread_mutex_t mirror_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mirror *mirrors_by_device[1 << MIRROR_BUCKET_BITS];
_Atomic(struct mirror *) mirrors_by_host[1 << MIRROR_BUCKET_BITS];
_Atomic size_t mirror_count;

/* Returns false in a forked child, which may have inherited mirror_mutex locked. */
static bool lock_mirrors(void)
{
    return getpid() == intercepted_process.pid && pthread_mutex_lock(&mirror_mutex) == 0;
}

/* Requires mirror_mutex. */
static void insert_mirror(struct mirror *mirror)
{
    auto host_bucket = &mirrors_by_host[get_mirror_bucket(mirror->host)];
    struct mirror *head = load_relaxed(host_bucket);
    DL_APPEND(head, mirror);
    store_relaxed(host_bucket, head);
    DL_APPEND2(mirrors_by_device[get_mirror_bucket(mirror->device)], mirror, prev_by_device, next_by_device);
    add_relaxed(&mirror_count, 1);
}

/* Requires mirror_mutex. The device block stays tracked. */
static void delete_mirror(struct mirror *mirror)
{
    auto host_bucket = &mirrors_by_host[get_mirror_bucket(mirror->host)];
    struct mirror *head = load_relaxed(host_bucket);
    DL_DELETE(head, mirror);
    store_relaxed(host_bucket, head);
    DL_DELETE2(mirrors_by_device[get_mirror_bucket(mirror->device)], mirror, prev_by_device, next_by_device);
    sub_relaxed(&mirror_count, 1);
    free(mirror);
}

/* `host` is any address in the host block, or NULL. */
static void track_mirror(stow_space *space, const void *host, const void *device, size_t size, const struct site *site)
{
    stow_record block;
    /* The runtime packs a region's small private variables into a block of its own, which is not the program's. */
    bool has_block = stow_lookup(host, &block) && !is_runtime_site(get_record_site(&block));
    track_device_block(space, has_block ? get_explicit_label(&block) : get_mapping_label(host), device, size, site);
    struct mirror *mirror = host && space && device ? malloc(sizeof *mirror) : NULL;
    if (!mirror || !lock_mirrors()) {
        free(mirror);
        return;
    }
    *mirror = (struct mirror){.host = has_block ? block.data : NULL, .device = device, .space = space, .site = site};
    insert_mirror(mirror);
    pthread_mutex_unlock(&mirror_mutex);
    if (has_block)
        watch_block_release(block.data);
}

void for_each_mirror(void (*visit)(const void *host, const void *device, void *context), void *context)
{
    for (size_t i = 0; i < COUNT_OF(mirrors_by_device); i++)
        for (const struct mirror *mirror = mirrors_by_device[i]; mirror; mirror = mirror->next_by_device)
            visit(mirror->host, mirror->device, context);
}

static void untrack_mirror(const void *device)
{
    if (load_relaxed(&mirror_count) > 0 && lock_mirrors()) {
        struct mirror *mirror = mirrors_by_device[get_mirror_bucket(device)];
        while (mirror && mirror->device != device)
            mirror = mirror->next_by_device;
        if (mirror)
            delete_mirror(mirror);
        pthread_mutex_unlock(&mirror_mutex);
    }
    untrack_device_block("omp", device);
}

void relabel_mirrors(const void *data, const char *label)
{
    if (!may_have_mirror(data))
        return;
    struct reentrancy_guard guard = enter_started_interceptor();
    if (is_outermost(guard) && lock_mirrors()) {
        const struct mirror *mirror;
        DL_FOREACH (load_relaxed(&mirrors_by_host[get_mirror_bucket(data)]), mirror)
            if (mirror->host == data)
                stow_label(mirror->device, label);
        pthread_mutex_unlock(&mirror_mutex);
    }
    leave_interceptor(guard);
}

/* Deletes the mirrors of the host block at `data`, and copies the oldest to `*oldest`. Returns false if it has none. */
static bool detach_mirrors(const void *data, struct mirror *oldest)
{
    if (!lock_mirrors())
        return false;
    bool is_found = false;
    struct mirror *mirror, *next;
    DL_FOREACH_SAFE (load_relaxed(&mirrors_by_host[get_mirror_bucket(data)]), mirror, next) {
        if (mirror->host != data)
            continue;
        if (!is_found)
            *oldest = *mirror;
        is_found = true;
        delete_mirror(mirror);
    }
    pthread_mutex_unlock(&mirror_mutex);
    return is_found;
}

COLD static void warn_release_while_mapped(const stow_record *block, const struct mirror *mirror,
                                           struct location location)
{
    static _Atomic size_t warning_count;
    size_t previous_count = add_relaxed(&warning_count, 1);
    char *storage = previous_count <= MAX_MIRROR_WARNINGS ? allocate_metadata(WARNING_CAPACITY) : NULL;
    if (!storage)
        return;
    struct string_buffer text = begin_warning(storage);
    if (previous_count == MAX_MIRROR_WARNINGS) {
        append_format(&text, "warning: more blocks were released while they were still mapped");
    } else {
        append_format(&text, "warning: release of ");
        format_warning_block(&text, block);
        append_format(&text, ", which is still mapped to %.64s\n  mapped at ", stow_space_name(mirror->space));
        format_report_site(&text, mirror->site);
        append_format(&text, "\n  release called at ");
        format_report_location(&text, location);
    }
    send_warning(&text);
    free_metadata(storage, WARNING_CAPACITY);
}

void check_mirrors_on_release(const stow_record *block, const struct location *location)
{
    if (!may_have_mirror(block->data))
        return;
    struct mirror mirror;
    struct reentrancy_guard guard = enter_started_interceptor();
    if (is_outermost(guard) && detach_mirrors(block->data, &mirror))
        warn_release_while_mapped(block, &mirror, *location);
    leave_interceptor(guard);
}

COLD void check_mirrors_on_free(const void *data, entry_frame_t entry)
{
    struct mirror mirror;
    stow_record block;
    struct reentrancy_guard guard = enter_started_interceptor();
    if (is_outermost(guard) && detach_mirrors(data, &mirror) && stow_lookup(data, &block)) {
        const struct site *site = find_callback_site(entry);
        warn_release_while_mapped(&block, &mirror, site ? make_site_location(site) : (struct location){"free()", 0});
    }
    leave_interceptor(guard);
}

/* The tool. Its constants and types are those of OpenMP 5.1, chapter 4. */

enum {
    CALLBACK_TARGET_DATA_OP_EMI = 34,
    SCOPE_BEGIN = 1,
    SCOPE_END = 2,
    DATA_ALLOC = 1,
    DATA_DELETE = 4,
    DATA_ALLOC_ASYNC = 17,
    DATA_DELETE_ASYNC = 20
};

typedef void (*ompt_function)(void);
typedef ompt_function ompt_lookup_function(const char *name);

struct ompt_tool {
    int (*initialize)(ompt_lookup_function *lookup, int initial_device, void *tool_data);
    void (*finalize)(void *tool_data);
    uint64_t tool_data;
};

/* The thread stays inside while the runtime allocates, because a device's memory may itself come from malloc. */
static THREAD_LOCAL struct reentrancy_guard allocation_guard;
static THREAD_LOCAL unsigned allocation_depth;

static void end_device_allocation(int device, const void *host, void *ptr, size_t size, entry_frame_t entry)
{
    char space_name[32];
    (void)snprintf(space_name, sizeof space_name, "omp:%d", device);
    const struct site *site = should_count_call(allocation_guard) ? find_callback_site(entry) : NULL;
    if (site)
        track_mirror(get_intercepted_device_space(space_name), host, ptr, size, site);
    leave_interceptor(allocation_guard);
}

/* An ompt_callback_target_data_op_emi_t. */
static void on_data_operation(int scope, void *, void *, void *, int operation, void *source, int, void *destination,
                              int destination_device, size_t size, const void *)
{
    DECLARE_ENTRY_FRAME(entry);
    if (operation == DATA_ALLOC || operation == DATA_ALLOC_ASYNC) {
        if ((scope & SCOPE_BEGIN) && allocation_depth++ == 0)
            allocation_guard = enter_interceptor();
        if (!(scope & SCOPE_END) || allocation_depth == 0)
            return;
        if (--allocation_depth == 0)
            end_device_allocation(destination_device, source, destination, size, entry);
    } else if ((operation == DATA_DELETE || operation == DATA_DELETE_ASYNC) && (scope & SCOPE_BEGIN)) {
        /* LLVM passes the device address as `source`. */
        struct reentrancy_guard guard = enter_interceptor();
        untrack_mirror(destination ? destination : source);
        leave_interceptor(guard);
    }
}

static int initialize_ompt_tool(ompt_lookup_function *lookup, int, void *)
{
    auto set_callback = (int (*)(int, ompt_function))lookup("ompt_set_callback");
    store_relaxed(&device_block_lists.for_each_mirror, for_each_mirror);
    if (set_callback)
        set_callback(CALLBACK_TARGET_DATA_OP_EMI, (ompt_function)on_data_operation);
    return set_callback != NULL;
}

static void finalize_ompt_tool(void *)
{
}

/* A runtime accepts only one tool, so any tool that the user chose takes precedence. */
struct ompt_tool *start_ompt_tool(unsigned version, const char *runtime)
{
    static struct ompt_tool tool = {initialize_ompt_tool, finalize_ompt_tool, 0};
    ensure_interceptor_started();
    typeof(start_ompt_tool) *start_next_tool = call_real_dlsym(RTLD_NEXT, "ompt_start_tool");
    struct ompt_tool *user_tool = start_next_tool ? start_next_tool(version, runtime) : NULL;
    return user_tool || !is_tracking_enabled() || getenv("OMP_TOOL_LIBRARIES") ? user_tool : &tool;
}
