/* Resolves a site to a label and a source location, applying wrappers and suppressions. */
#include "format/site.h"

#include <fnmatch.h>
#include <string.h>

/* Also compares literally, because a name such as "operator[]" is not meant as a glob. */
static bool matches_pattern(const char *pattern, const char *string, int flags)
{
    return string && (strcmp(pattern, string) == 0 || fnmatch(pattern, string, flags) == 0);
}

/* Returns "b<c::d>" for "a::b<c::d>", and NULL for a name without a scope. */
static const char *skip_outer_scope(const char *name)
{
    for (int depth = 0; *name; name++) {
        depth += (*name == '<') - (*name == '>');
        if (depth == 0 && name[0] == ':' && name[1] == ':')
            return name + 2;
    }
    return NULL;
}

void strip_template_arguments(const char *name, char *stripped, size_t capacity)
{
    size_t length = 0;
    for (int depth = 0; *name && length + 1 < capacity; name++) {
        if (depth == 0 && length >= 8 && strncmp(stripped + length - 8, "operator", 8) == 0)
            for (size_t count = strspn(name, "<>[]=- new"); count > 0 && length + 2 < capacity; count--)
                stripped[length++] = *name++;
        if (!*name)
            break;
        depth += *name == '<' || *name == '[';
        if (depth == 0)
            stripped[length++] = *name;
        depth -= depth > 0 && (*name == '>' || *name == ']');
    }
    stripped[length] = '\0';
}

static bool is_fortran_location(const char *location)
{
    return location && (fnmatch("*.f[0-9o]*:*", basename(location), FNM_CASEFOLD) == 0 ||
                        fnmatch("*.f:*", location, FNM_CASEFOLD) == 0);
}

/* `pattern` may omit C++ scopes and template arguments. Fortran names are case-insensitive. */
static bool matches_wrapper(const char *pattern, const struct source_frame *frame, const char *address_text)
{
    if (strstr(pattern, "+0x"))
        return matches_pattern(pattern, address_text, FNM_CASEFOLD);
    int flags = is_fortran_location(frame->site) ? FNM_CASEFOLD : 0;
    for (const char *name = frame->function; name; name = skip_outer_scope(name)) {
        char stripped[512];
        strip_template_arguments(name, stripped, sizeof stripped);
        if (matches_pattern(pattern, name, flags) || matches_pattern(pattern, stripped, flags))
            return true;
    }
    return matches_pattern(pattern, frame->symbol, 0);
}

bool match_wrappers(const struct wrappers *wrappers, const struct source_frame *frame, const char *address_text)
{
    bool has_match = false;
    for (size_t i = 0; i < wrappers->count; i++)
        if (matches_wrapper(wrappers->items[i].pattern, frame, address_text))
            has_match = wrappers->items[i].has_matched = true;
    return has_match;
}

bool is_wrapper_frame(const struct wrappers *wrappers, const struct source_frame *frame, const char *address_text)
{
    for (size_t i = 0; i < wrappers->count; i++)
        if (matches_wrapper(wrappers->items[i].pattern, frame, address_text))
            return true;
    return false;
}

/*
 * Selects the innermost function at `address` that is not a wrapper. If all are, selects the outermost and returns
 * false.
 */
static bool resolve_address(struct code_address *address, const struct wrappers *wrappers,
                            const struct resolver *resolver, struct resolved_site *result)
{
    const struct source_frames *frames = resolver->symbolize(address);
    result->label = result->location = address->text;
    result->advice = frames ? frames->advice : NULL;
    for (size_t i = 0; frames && i < frames->count; i++) {
        const struct source_frame *frame = &frames->items[i];
        result->location = frame->site ? frame->site : address->text;
        result->label = frame->function ? frame->function : result->location;
        if (!match_wrappers(wrappers, frame, address->text) && !frame->is_internal)
            return true;
    }
    return false;
}

static bool is_suppressed(const struct site *site, const char *own_label, const struct resolved_site *result,
                          const struct resolver *resolver)
{
    struct string_slice patterns = resolver->suppressions;
    /* A pattern meant for the function solver_init must not match every unresolved "solver+0x..." by its prefix. */
    if (site && site->kind == SITE_PROGRAM && !resolver->symbolize)
        return matches_suppression_patterns(patterns, own_label, NULL);
    return matches_suppression_patterns(patterns, result->label, result->location) ||
           (site && site->kind == SITE_RETURN_ADDRESS && matches_suppression_patterns(patterns, NULL, site->text));
}

struct resolved_site resolve_site(const struct site *site, const char *label, const struct resolver *resolver)
{
    const char *text = site ? site->text : NULL;
    struct resolved_site result = {.label = text, .location = text};
    if (site && resolver->symbolize) {
        const struct wrappers *wrappers = site->kind == SITE_PROGRAM ? &resolver->wrappers : &(struct wrappers){};
        for (size_t i = 0; i < site->address_count; i++) {
            result.address_index = i;
            if (resolve_address(&site->addresses[i], wrappers, resolver, &result))
                break;
        }
    }
    bool is_unlabelled = label && text && strcmp(label, text) == 0;
    if (!is_unlabelled)
        result.label = label;
    else if (site->kind != SITE_PROGRAM)
        result.label = result.location;
    result.is_suppressed =
        resolver->suppressions.length > 0 && is_suppressed(site, is_unlabelled ? NULL : label, &result, resolver);
    return result;
}
