/* The table of spaces: creation, and lookup by name. */
#include "accounting/accounting.h"

#include "base/interceptor.h"

#define MAX_SPACE_NAME_LENGTH 63
#define SPACE_PATH_CAPACITY ((MAX_SPACE_NAME_LENGTH + 1) * (MAX_SPACE_DEPTH + 1))

struct pool host_pool;
stow_space host_space = {
    .name = "host", .root = &host_space, .pool = &host_pool, .alignment = HOST_ALIGNMENT, .type = STOW_MEMORY_HOST};

/* Keyed by lowercase name. The host space is not in the table, because inserting it could fail. */
static stow_space *spaces;

struct root_storage {
    struct pool pool;
    struct arena arenas[DEVICE_ARENA_COUNT];
};

/* Returns true if `name` is the full name of `space` or, for a child space, its last component. */
static bool has_space_name(const stow_space *space, struct string_slice name)
{
    return !space->is_interceptor_space &&
           (is_slice_equal(name, space->name) || (space->parent && is_slice_equal(name, basename(space->name))));
}

/* Returns true if a device name such as "cuda" or "device" includes `space`. */
static bool matches_device_name(const stow_space *space, struct string_slice name)
{
    struct device requested, actual;
    return device_parse_name(name, &requested) && device_parse_name(make_slice(space->name), &actual) &&
           requested.type == actual.type && (!requested.runtime || requested.runtime == actual.runtime) &&
           (requested.number == CURRENT_DEVICE || requested.number == actual.number);
}

static size_t get_configured_limit(const stow_space *space)
{
    struct string_slice limits = get_settings()->limits, name;
    size_t limit = SIZE_MAX, bytes;
    bool has_exact_match = false;
    while (pop_space_limit(&limits, &name, &bytes)) {
        if (has_space_name(space, name) || (!has_exact_match && matches_device_name(space, name)))
            limit = bytes;
        has_exact_match |= has_space_name(space, name);
    }
    return limit;
}

static void init_host_space(void)
{
    init_host_pool(&host_pool, HOST_PREFIX_SIZE);
    store_relaxed(&host_space.counter.limit, get_configured_limit(&host_space));
}

void init_spaces(void)
{
    static _Atomic bool is_initialized;
    run_once(&is_initialized, LOCK_HOST, init_host_space);
}

static void copy_lowercase(char *copy, struct string_slice name)
{
    for (size_t i = 0; i < name.length; i++)
        copy[i] = to_ascii_lower(name.start[i]);
}

static stow_space *find_space_locked(struct string_slice name)
{
    ASSERT_LOCKED(LOCK_SPACES);
    char key[SPACE_PATH_CAPACITY];
    stow_space *space;
    if (name.length > sizeof key)
        return NULL;
    copy_lowercase(key, name);
    HASH_FIND(hh, spaces, key, (unsigned)name.length, space);
    return is_slice_equal(name, host_space.name) ? &host_space : space;
}

static stow_space *find_space_by_full_name(struct string_slice name)
{
    acquire_lock(LOCK_SPACES);
    stow_space *space = find_space_locked(name);
    release_lock(LOCK_SPACES);
    return space;
}

stow_space *get_next_space(const stow_space *space)
{
    if (!space)
        return &host_space;
    acquire_lock(LOCK_SPACES);
    stow_space *next = space == &host_space ? spaces : space->hh.next;
    release_lock(LOCK_SPACES);
    return next;
}

/* If `backend` has only a memory type and no operations, `space` stays unopened. */
static void set_space_backend(stow_space *space, const struct backend *backend)
{
    struct root_storage *storage = (struct root_storage *)(space + 1);
    init_pool(&storage->pool, backend, DEVICE_PREFIX_SIZE, storage->arenas);
    store_release(&space->is_unopened, !backend->ops.allocate);
}

static void init_root_space(stow_space *space, struct root_storage *storage, const struct backend *backend)
{
    set_space_backend(space, backend);
    space->root = space;
    space->pool = &storage->pool;
    space->alignment = DEVICE_ALIGNMENT;
    space->type = backend->ops.type;
}

static void init_child_space(stow_space *space, stow_space *parent)
{
    space->root = parent->root;
    space->pool = parent->pool;
    space->alignment = parent->alignment;
    space->type = parent->type;
}

/* One allocation holds the space, its pool if it is a root, its name and its hash key. */
static stow_space *add_space_locked(struct string_slice name, stow_space *parent, const struct backend *backend)
{
    ASSERT_LOCKED(LOCK_SPACES);
    size_t header_size = sizeof(stow_space) + (parent ? 0 : sizeof(struct root_storage));
    size_t size = header_size + 2 * (name.length + 1);
    stow_space *space = allocate_metadata(size);
    if (!space)
        return NULL;
    char *name_copy = (char *)space + header_size, *key = name_copy + name.length + 1;
    space->name = memcpy(name_copy, name.start, name.length);
    space->is_interceptor_space = get_interceptor() && skip_prefix(INTERCEPTED_SPACE_PREFIX, space->name);
    space->name += space->is_interceptor_space ? strlen(INTERCEPTED_SPACE_PREFIX) : 0;
    copy_lowercase(key, name);
    HASH_ADD_KEYPTR(hh, spaces, key, (unsigned)name.length, space);
    if (!IS_IN_HASH_TABLE(space)) {
        free_metadata(space, size);
        return NULL;
    }
    space->index = HASH_COUNT(spaces);
    space->parent = parent;
    if (parent)
        init_child_space(space, parent);
    else
        init_root_space(space, (struct root_storage *)(space + 1), backend);
    store_relaxed(&space->counter.limit, get_configured_limit(space));
    return space;
}

static stow_space *find_or_add_space(struct string_slice name, stow_space *parent, const struct backend *backend,
                                     bool *existed, struct failure *failure)
{
    init_spaces();
    acquire_lock(LOCK_SPACES);
    stow_space *space = find_space_locked(name);
    *existed = space != NULL;
    if (!space)
        space = add_space_locked(name, parent, backend);
    else if (load_relaxed(&space->is_unopened) && backend && backend->runtime)
        set_space_backend(space, backend);
    release_lock(LOCK_SPACES);
    if (!space)
        set_metadata_failure(failure);
    return space;
}

stow_space *get_device_space(struct device device, struct failure *failure)
{
    char name[DEVICE_NAME_CAPACITY];
    struct backend backend;
    bool existed;
    if (!device_resolve(&device, failure))
        return NULL;
    device_format_name(device, name);
    stow_space *space = find_space_by_full_name(make_slice(name));
    if (space && !load_acquire(&space->is_unopened))
        return space;
    if (!device_open(device, &backend, failure))
        return NULL;
    return find_or_add_space(make_slice(name), NULL, &backend, &existed, failure);
}

bool ensure_space_open(const stow_space *space, struct failure *failure)
{
    struct device device;
    return likely(!load_acquire(&space->root->is_unopened)) ||
           (device_parse_name(make_slice(space->root->name), &device) && get_device_space(device, failure));
}

stow_space *find_existing_space(const char *name)
{
    return find_space_by_full_name(make_slice(name));
}

stow_space *get_unopened_device_space(const char *name)
{
    struct device device;
    struct failure failure;
    bool existed;
    if (!device_parse_name(make_slice(name), &device))
        return NULL;
    return find_or_add_space(make_slice(name), NULL, &(struct backend){.ops.type = device.type}, &existed, &failure);
}

static stow_space *find_first_available_space(struct device device, struct string_slice name)
{
    char buffer[2 * KIB];
    struct string_buffer causes = make_string_buffer(buffer, sizeof buffer);
    while ((device.runtime = runtime_get_next(device.runtime, device.type))) {
        struct failure failure;
        stow_space *space = get_device_space(device, &failure);
        if (space)
            return space;
        append_format(&causes, "%s", causes.length ? "; " : "");
        append_bytes(&causes, failure.cause, strlen(failure.cause));
    }
    set_last_error(STOW_ERR_UNAVAILABLE, "no %.*s space is available: %s", (int)name.length, name.start, buffer);
    return NULL;
}

static stow_space *get_device_space_or_fail(struct device device, struct string_slice name)
{
    if (!device.runtime)
        return find_first_available_space(device, name);
    struct failure failure;
    stow_space *space = get_device_space(device, &failure);
    if (!space)
        set_last_error(failure.status, "%.*s is unavailable: %s", (int)name.length, name.start, failure.cause);
    return space;
}

/* Returns the number of spaces that match `name`, and sets `*found` to one of them. */
static size_t count_spaces_with_name(struct string_slice name, stow_space **found)
{
    size_t count = 0;
    for (stow_space *space = NULL; (space = get_next_space(space));) {
        if (has_space_name(space, name)) {
            *found = space;
            count++;
        }
    }
    return count;
}

bool is_valid_space_name(struct string_slice name)
{
    struct device device;
    stow_space *space;
    return device_parse_name(name, &device) || count_spaces_with_name(name, &space) > 0;
}

stow_space *stow_host(void)
{
    return &host_space;
}

stow_space *stow_space_get(const char *name)
{
    struct string_slice slice = make_slice(name ? name : "");
    struct device device;
    if (device_parse_name(slice, &device))
        return get_device_space_or_fail(device, slice);
    stow_space *space = find_space_by_full_name(slice);
    size_t count = space ? 1 : count_spaces_with_name(slice, &space);
    int shown_length = (int)min_size(slice.length, 200);
    if (count == 1)
        return space;
    if (count > 1)
        set_last_error(STOW_ERR_INVALID, "several spaces have a child \"%.*s\": use a full name, such as \"%s\"",
                       shown_length, slice.start, space->name);
    else
        set_last_error(STOW_ERR_INVALID,
                       "unknown space \"%.*s\": try host, device, managed, pinned, omp, cuda, hip or sycl, "
                       "with :N for a device's number",
                       shown_length, slice.start);
    return NULL;
}

stow_space *stow_space_of_queue(const char *name, const void *queue, int abi)
{
    struct string_slice slice = make_slice(name ? name : "");
    struct failure failure;
    struct device device;
    stow_space *space = NULL;
    if (!queue)
        set_failure(&failure, STOW_ERR_INVALID, "the queue is NULL");
    else if (!device_parse_name(slice, &device) || !device.runtime || device.number != CURRENT_DEVICE)
        set_failure(&failure, STOW_ERR_INVALID, "it must be one runtime's device, managed or pinned memory");
    else if (device_resolve_from_queue(&device, queue, abi, &failure))
        space = get_device_space(device, &failure);
    if (!space)
        set_last_error(failure.status, "cannot create a space from a queue: %s", failure.cause);
    return space;
}

static bool validate_space_name(struct string_slice name, struct failure *failure)
{
    if (name.length == 0 || name.length > MAX_SPACE_NAME_LENGTH)
        return set_failure(failure, STOW_ERR_INVALID, "the name must have 1 to %d bytes", MAX_SPACE_NAME_LENGTH);
    for (size_t i = 0; i < name.length; i++)
        if ((unsigned char)name.start[i] < ' ' || strchr("/,=\x7f", name.start[i]))
            return set_failure(failure, STOW_ERR_INVALID,
                               "the name must not contain a control character, '/', ',' or '='");
    return true;
}

static stow_space *report_creation_failure(struct string_slice name, const struct failure *failure)
{
    set_last_error(failure->status, "cannot create space \"%.*s\": %s", (int)min_size(name.length, 200), name.start,
                   failure->cause);
    return NULL;
}

stow_space *stow_space_create(const char *name, const stow_space_ops *ops, void *self)
{
    struct string_slice slice = make_slice(name ? name : "");
    struct failure failure;
    struct backend backend;
    struct device device;
    if (!validate_space_name(slice, &failure) || !backend_init(&backend, ops, self, &failure))
        return report_creation_failure(slice, &failure);
    bool is_duplicate = device_parse_name(slice, &device);
    stow_space *space = is_duplicate ? NULL : find_or_add_space(slice, NULL, &backend, &is_duplicate, &failure);
    if (is_duplicate)
        set_failure(&failure, STOW_ERR_INVALID, "the name is already in use");
    return space && !is_duplicate ? space : report_creation_failure(slice, &failure);
}

static bool validate_parent(const stow_space *parent, struct failure *failure)
{
    if (!parent)
        return set_failure(failure, STOW_ERR_INVALID, "the parent is NULL");
    int depth = 0;
    for (; parent; parent = parent->parent)
        depth++;
    return depth <= MAX_SPACE_DEPTH ||
           set_failure(failure, STOW_ERR_INVALID, "child spaces can nest at most %d levels deep", MAX_SPACE_DEPTH);
}

stow_space *stow_space_child(stow_space *parent, const char *name)
{
    struct string_slice slice = make_slice(name ? name : "");
    struct failure failure;
    char path[SPACE_PATH_CAPACITY];
    bool existed;
    if (!validate_space_name(slice, &failure) || !validate_parent(parent, &failure))
        return report_creation_failure(slice, &failure);
    (void)snprintf(path, sizeof path, "%s/%.*s", parent->name, (int)slice.length, slice.start);
    stow_space *space = find_or_add_space(make_slice(path), parent, NULL, &existed, &failure);
    return space ? space : report_creation_failure(slice, &failure);
}

const char *stow_space_name(const stow_space *space)
{
    return space ? space->name : NULL;
}

stow_memory_type stow_space_type(const stow_space *space)
{
    return space ? space->type : STOW_MEMORY_NONE;
}

size_t stow_space_alignment(const stow_space *space)
{
    return space ? space->alignment : 0;
}
