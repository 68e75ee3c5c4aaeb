/* Interns the call stacks of a file, locates the frame of a site, and applies --wrapper. */
#include "format/site.h"
#include "model/model.h"

/* Several times the maximum that the library writes. A longer stack is truncated. */
constexpr size_t MAX_FRAMES = 1024;
constexpr size_t MAX_ADDRESSES = 256;

constexpr size_t MAX_WRAPPERS = 64; /* The number of bits in `wrapper_mask`. */

/* A table item for a `stack` line. For a `frame` line, only `stack->calls` is set. */
struct stack_definition {
    UT_hash_handle hh;
    uint64_t id;
    const struct captured_stack *stack;
    size_t address_count;
    uint16_t *address_ends; /* For each return address, the index in `stack->calls` after its last frame. */
};

/* A table item: the frame that a `site_frame` key designated. */
struct recorded_site {
    UT_hash_handle hh;
    struct stack_site {
        const struct call_stack *stack;
        const char *site;
    } key;
    size_t frame_index;
};

struct arena shared_arena;

static struct recorded_site *recorded_sites;
static struct wrapper wrappers[MAX_WRAPPERS];
static size_t wrapper_count;
static uint64_t used_wrapper_mask;

void free_call_stacks(void)
{
    free_arena(&shared_arena);
    recorded_sites = NULL;
}

/* Returns an empty stack with capacity for MAX_FRAMES frames. Every call returns the same buffer. */
static struct call_stack *reset_stack_buffer(void)
{
    static struct call_stack *buffer;
    if (!buffer)
        buffer = allocate_zeroed(1, sizeof *buffer + MAX_FRAMES * sizeof(struct stack_frame *));
    buffer->length = 0;
    return buffer;
}

static void append_frame(struct call_stack *buffer, const struct stack_frame *frame)
{
    if (buffer->length < MAX_FRAMES)
        buffer->frames[buffer->length++] = frame;
}

static const struct call_stack *intern_call_stack(const struct call_stack *buffer)
{
    return intern_bytes(&shared_arena, buffer, sizeof *buffer + buffer->length * sizeof(struct stack_frame *));
}

static const char *get_string(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static const struct stack_definition *find_definition(const struct stack_definition *table, const json_t *id_value)
{
    uint64_t id = (uint64_t)json_integer_value(id_value);
    return json_is_integer(id_value) ? FIND_BY_KEY(table, id) : NULL;
}

/* Returns NULL if the `id` of `line` is missing or already defined. */
static struct stack_definition *add_definition(struct arena *arena, struct stack_definition **table, const json_t *line,
                                               const struct captured_stack *stack)
{
    const json_t *id_value = json_object_get(line, "id");
    if (!json_is_integer(id_value) || find_definition(*table, id_value))
        return NULL;
    uint64_t id = (uint64_t)json_integer_value(id_value);
    struct stack_definition *definition = GET_BY_KEY(arena, *table, id);
    definition->stack = intern_bytes(&shared_arena, stack, sizeof *stack);
    return definition;
}

/* `location` is an element of the `places` list of a `frame` line, or NULL if the address was not symbolized. */
static const struct stack_frame *intern_frame(const json_t *location, const char *address, bool is_in_executable)
{
    struct source_frame source = {.function = get_string(location, "function"),
                                  .symbol = get_string(location, "symbol"),
                                  .site = get_string(location, "site"),
                                  .is_internal = json_is_true(json_object_get(location, "plumbing"))};
    char *module = copy_string(address), *offset = strrchr(module, '+');
    if (offset)
        *offset = '\0';
    /* An offset into libc is of no use to the reader, and would split otherwise equal stacks. */
    const char *site = source.site ? source.site : source.is_internal ? module : address;

    struct stack_frame frame;
    memset(&frame, 0, sizeof frame); /* The padding is interned too. */
    frame.module = intern_string(&shared_arena, module);
    frame.function = intern_string(&shared_arena, source.function ? source.function : site);
    frame.site = intern_string(&shared_arena, site);
    frame.is_internal = source.is_internal;
    frame.is_in_executable = is_in_executable;
    frame.is_suppressed = json_is_true(json_object_get(location, "suppressed"));
    frame.is_wrapper = json_is_true(json_object_get(location, "wrapper"));
    for (size_t i = 0; i < wrapper_count; i++)
        if (match_wrappers(&(struct wrappers){&wrappers[i], 1}, &source, address))
            frame.wrapper_mask |= (uint64_t)1 << i;
    free(module);
    return intern_bytes(&shared_arena, &frame, sizeof frame);
}

void define_frame(struct stack_definitions *definitions, const json_t *line)
{
    const char *address = get_string(line, "address");
    const json_t *locations = json_object_get(line, "places");
    bool is_in_executable = json_is_true(json_object_get(line, "executable"));
    if (!address)
        return;
    struct call_stack *buffer = reset_stack_buffer();
    for (size_t i = 0; i < max_u64(min_u64(json_array_size(locations), MAX_FRAMES), 1); i++)
        append_frame(buffer, intern_frame(json_array_get(locations, i), address, is_in_executable));
    add_definition(definitions->arena, &definitions->frames, line,
                   &(struct captured_stack){.calls = intern_call_stack(buffer)});
}

/* A stack starts at the caller of the allocator, and `operator new` is part of the allocator. */
static bool is_operator_new(const struct stack_frame *frame)
{
    return frame->is_internal && strncmp(frame->function, "operator new", strlen("operator new")) == 0;
}

static enum capture_mode parse_capture_mode(const char *taken)
{
    if (taken && strcmp(taken, "sample") == 0)
        return CAPTURE_SAMPLED;
    return taken && strcmp(taken, "stem") == 0 ? CAPTURE_PREFIX_ONLY : CAPTURE_ALWAYS;
}

void define_stack(struct stack_definitions *definitions, const json_t *line)
{
    const json_t *frame_ids = json_object_get(line, "frames");
    if (!json_is_array(frame_ids))
        return;
    size_t address_count = min_u64(json_array_size(frame_ids), MAX_ADDRESSES);
    uint64_t prefix_length = (uint64_t)json_integer_value(json_object_get(line, "stem"));
    uint16_t *address_ends = allocate_in_arena(definitions->arena, address_count + 1, sizeof *address_ends);
    struct captured_stack stack = {};
    struct call_stack *buffer = reset_stack_buffer();
    for (size_t i = 0; i < address_count; i++) {
        const struct stack_definition *address = find_definition(definitions->frames, json_array_get(frame_ids, i));
        if (!address)
            return;
        const struct call_stack *inlined = address->stack->calls;
        for (size_t j = 0; j < inlined->length; j++)
            if (buffer->length > 0 || !is_operator_new(inlined->frames[j]))
                append_frame(buffer, inlined->frames[j]);
        address_ends[i] = (uint16_t)buffer->length;
        if (i + 1 == prefix_length)
            stack.prefix = intern_call_stack(buffer);
    }
    stack.calls = intern_call_stack(buffer);
    stack.mode = stack.prefix ? parse_capture_mode(get_string(line, "taken")) : CAPTURE_ALWAYS;
    stack.first_address_length = address_ends[0];
    struct stack_definition *definition = add_definition(definitions->arena, &definitions->stacks, line, &stack);
    if (definition) {
        definition->address_count = address_count;
        definition->address_ends = address_ends;
    }
}

const struct captured_stack *find_stack(const struct stack_definitions *definitions, uint64_t id)
{
    const struct stack_definition *definition = FIND_BY_KEY(definitions->stacks, id);
    return definition ? definition->stack : NULL;
}

/*
 * Returns the first index from `first` up to `end` whose frame is at `site`, or `end`. Compares base names, because
 * __FILE__ and the debug information may spell a directory differently.
 */
static size_t match_site(const struct call_stack *stack, size_t first, size_t end, const char *site)
{
    while (first < end && strcmp(basename(stack->frames[first]->site), basename(site)) != 0)
        first++;
    return first;
}

void set_site_frame(const struct stack_definitions *definitions, uint64_t id, const char *site, size_t address_index)
{
    const struct stack_definition *definition = FIND_BY_KEY(definitions->stacks, id);
    if (!site || address_index >= definition->address_count)
        return;
    const struct call_stack *stack = definition->stack->calls;
    size_t first = address_index > 0 ? definition->address_ends[address_index - 1] : 0;
    size_t end = definition->address_ends[address_index];

    /* Inlining gives one return address several frames. */
    size_t index = match_site(stack, first, end, site);
    for (size_t i = first; index == end && i < end; i++)
        if (!stack->frames[i]->is_internal && !stack->frames[i]->is_wrapper)
            index = i;
    struct stack_site key = {stack, intern_string(&shared_arena, site)};
    if (index < end)
        GET_BY_KEY(&shared_arena, recorded_sites, key)->frame_index = index;
}

size_t find_site_frame(const struct call_stack *stack, const struct name *name)
{
    struct stack_site key = {stack, name->site};
    const struct recorded_site *recorded = FIND_BY_KEY(recorded_sites, key);
    if (recorded)
        return recorded->frame_index;

    /* The file has no `site_frame`. In a module without line information, the label is the function of the site. */
    size_t index = name->site ? match_site(stack, 0, stack->length, name->site) : stack->length;
    for (size_t i = 0; index == stack->length && i < stack->length; i++)
        if (stack->frames[i]->function == name->label && strstr(stack->frames[i]->site, "+0x"))
            index = i;
    return index;
}

size_t count_common_frames(const struct call_stack *first, const struct call_stack *second)
{
    size_t count = 0, max_count = min_u64(first->length, second->length);
    while (count < max_count && first->frames[count] == second->frames[count])
        count++;
    return count;
}

void add_wrapper_pattern(const char *pattern)
{
    if (wrapper_count == MAX_WRAPPERS)
        exit(print_error("--wrapper can be given %zu times at most; it takes globs", MAX_WRAPPERS));
    wrappers[wrapper_count++].pattern = pattern;
}

size_t skip_wrappers(const struct call_stack *stack, size_t index)
{
    for (size_t first = index; index < stack->length; index++) {
        const struct stack_frame *frame = stack->frames[index];
        used_wrapper_mask |= frame->wrapper_mask;
        if (index + 1 == stack->length || !(frame->wrapper_mask || (frame->is_internal && index > first)))
            break;
    }
    return index;
}

struct name move_site_past_wrappers(struct name name, const struct call_stack *stack)
{
    if (wrapper_count == 0 || name.library)
        return name;
    size_t old_index = find_site_frame(stack, &name), new_index = skip_wrappers(stack, old_index);
    if (new_index == old_index)
        return name;
    if (name.label == stack->frames[old_index]->function)
        name.label = stack->frames[new_index]->function;
    else if (name.label && name.label == name.site)
        name.label = stack->frames[new_index]->site;
    name.site = stack->frames[new_index]->site;
    return name;
}

void warn_of_unused_wrappers(void)
{
    for (size_t i = 0; i < wrapper_count; i++)
        if (!(used_wrapper_mask >> i & 1))
            print_error("--wrapper had no effect: no block with a stack was allocated in \"%s\"", wrappers[i].pattern);
    used_wrapper_mask = UINT64_MAX;
}
