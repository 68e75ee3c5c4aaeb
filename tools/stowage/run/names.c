/* Resolves code addresses to names with the symbolizer, and advises on modules and wrappers that gave no result. */
#include "run/run.h"
#include "symbolizer/symbolizer.h"

#define MAX_ADVISED_MODULES 3

/* The advice for each symbolized address that has no line number. */
struct address_advice {
    UT_hash_handle hh;
    const char *advice;
    char text[];
};

static struct address_advice *advice_table;
static struct resolver resolver;

static const char *find_advice(const char *address_text)
{
    struct address_advice *entry;
    HASH_FIND_STR(advice_table, address_text, entry);
    return entry ? entry->advice : NULL;
}

static const struct source_frames *symbolize_and_record_advice(struct code_address *address)
{
    const struct source_frames *frames = find_source_frames(address->file_id, address->offset);
    if (frames && frames->advice && !find_advice(address->text)) {
        struct address_advice *entry = allocate_zeroed(1, sizeof *entry + strlen(address->text) + 1);
        entry->advice = frames->advice;
        memcpy(entry->text, address->text, strlen(address->text) + 1);
        HASH_ADD_STR(advice_table, text, entry);
    }
    return frames;
}

const struct resolver *get_job_resolver(const struct job *job)
{
    resolver.symbolize = symbolize_and_record_advice;
    resolver.suppressions = make_slice(job->suppress);
    for (size_t i = resolver.wrappers.count; i < job->wrapper_count; i++)
        APPEND(resolver.wrappers.items, resolver.wrappers.count, ((struct wrapper){job->wrappers[i], false}));
    return &resolver;
}

bool parse_unresolved_site(json_t *json, struct parsed_site *parsed)
{
    json_t *addresses = json_object_get(json, "addresses");
    size_t count = json_array_size(addresses);
    if (count == 0 || count > MAX_SITE_ADDRESS_COUNT)
        return false;
    for (size_t i = 0; i < count; i++) {
        struct code_address *address = &parsed->addresses[i];
        json_int_t offset;
        if (json_unpack(json_array_get(addresses, i), "[ssIi]", &address->text, &address->file_id, &offset,
                        &parsed->frame_indices[i]) != 0)
            return false;
        address->offset = (uint64_t)offset;
    }
    parsed->site = (struct site){.text = parsed->addresses[count - 1].text,
                                 .addresses = parsed->addresses,
                                 .address_count = (uint8_t)count,
                                 .kind = (enum site_kind)json_integer_value(json_object_get(json, "kind"))};
    return true;
}

/* `placeholder` starts with its letter. A placeholder that the end of the message truncated prints as "?". */
static void print_placeholder(FILE *out, const struct job *job, const char *placeholder, size_t length)
{
    json_t *json = length > 0 ? json_loadb(placeholder + 1, length - 1, 0, NULL) : NULL;
    struct parsed_site parsed;
    if (parse_unresolved_site(json, &parsed)) {
        struct resolved_site name = resolve_site(&parsed.site, parsed.site.text, get_job_resolver(job));
        fputs(placeholder[0] == PLACEHOLDER_LABEL ? name.label : name.location, out);
    } else {
        putc('?', out);
    }
    json_decref(json);
}

char *symbolize_message(const struct job *job, const char *message)
{
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        exit_out_of_memory();
    for (bool is_placeholder = false; *message; is_placeholder = !is_placeholder) {
        size_t part_length = (size_t)(strchrnul(message, PLACEHOLDER_DELIMITER) - message);
        if (is_placeholder)
            print_placeholder(out, job, message, part_length);
        else
            fwrite(message, 1, part_length, out);
        message += part_length + (message[part_length] != '\0');
    }
    if (fclose(out) != 0)
        exit_out_of_memory();
    return text;
}

/* In `modules`, the label of a name is a module, and the site is the advice for that module. */
static void add_modules_without_lines(struct arena *arena, struct named_amount **modules, const struct row *rows)
{
    FOR_EACH (const struct row, row, rows) {
        const char *site = row->name.site;
        const char *advice = site && !row->name.library && row->live.count > 0 ? find_advice(site) : NULL;
        if (!advice)
            continue;
        char *module = format_string("%.*s", (int)(strrchr(site, '+') - site), site);
        struct name name = intern_name(arena, (struct name){.label = module, .site = advice});
        add_amount(&GET_BY_NAME(arena, *modules, name)->amount, row->live);
        free(module);
    }
}

static void print_debug_info_advice(FILE *out, const struct report *report)
{
    struct arena arena = {};
    struct named_amount *modules = NULL;
    add_modules_without_lines(&arena, &modules, report->rows);
    FOR_EACH (const struct peak, peak, report->peaks)
        add_modules_without_lines(&arena, &modules, peak->holders);
    sort_by_weight(&modules, get_named_bytes);
    size_t module_count = 0;
    bool is_line_open = false;
    FOR_EACH (const struct named_amount, module, modules) {
        const struct named_amount *next = ++module_count < MAX_ADVISED_MODULES ? module->hh.next : NULL;
        fputs(is_line_open ? ", " : "stowage: no debug information gives lines in ", out);
        print_escaped(out, module->name.label, "");
        is_line_open = next && next->name.site == module->name.site;
        if (!is_line_open)
            fprintf(out, ": %s\n", module->name.site);
        if (!next)
            break;
    }
    free_arena(&arena);
    if (get_module_missing_dwo()) {
        fputs("stowage: a .dwo file of ", out);
        print_escaped(out, get_module_missing_dwo(), "");
        fputs(" was not found, so inlined functions go by their callers' names\n", out);
    }
}

/* A wrapper around a call into a runtime is not part of any site. It appears only in the callers of a growing series.
 */
static void mark_wrappers_in_stack(const struct call_stack *stack)
{
    for (size_t i = 0; i < stack->length; i++) {
        const struct stack_frame *frame = stack->frames[i];
        if (frame->is_wrapper)
            match_wrappers(&resolver.wrappers, &(struct source_frame){.function = frame->function}, frame->site);
    }
}

void print_symbolizer_advice(FILE *out, const struct job *job, const struct report *report)
{
    get_job_resolver(job);
    print_debug_info_advice(out, report);
    FOR_EACH (const struct growing_series, series, report->trends[TREND_GROWING])
        FOR_EACH (const struct caller, caller, series->runtime ? series->callers.stacks : NULL)
            mark_wrappers_in_stack(caller->stack);
    for (size_t i = 0; i < job->wrapper_count; i++) {
        if (resolver.wrappers.items[i].has_matched)
            continue;
        fputs("stowage: --wrapper had no effect: no allocation was seen in \"", out);
        print_escaped(out, job->wrappers[i], "");
        fputs("\"\n", out);
    }
}
