/* The input is a space name. Lookup, creation and child creation must agree with an independent grammar. */
#include <regex.h>

#include "full_space.h"
#include "properties.h"

/* Spaces are never destroyed, and a lookup of an unknown name compares it with all of them. */
#define MAX_SPACES 200

static bool is_regex_match(regex_t *compiled, const char *pattern, const char *text)
{
    if (!compiled->re_nsub)
        CHECK(regcomp(compiled, pattern, REG_EXTENDED | REG_ICASE) == 0);
    return regexec(compiled, text, 0, NULL, 0) == 0;
}

static bool is_accelerator_name(const char *name)
{
    static regex_t compiled;
    const char *number = strchr(name, ':');
    return is_regex_match(&compiled,
                          "^(omp|device|managed|pinned|(cuda|hip|sycl)(-managed|-pinned)?)"
                          "([[:space:]]*:[[:space:]]*[0-9]+)?$",
                          name) &&
           (!number || strtoull(number + 1, NULL, 10) <= INT32_MAX);
}

static bool is_well_formed(const char *name)
{
    static regex_t compiled;
    return is_regex_match(&compiled, "^([^[:cntrl:]/,=]+)$", name) && strlen(name) <= 63;
}

static void check_last_error(stow_status status)
{
    CHECK(stow_last_error() == status);
    CHECK(is_terminal_safe(stow_last_message()) && !strchr(stow_last_message(), '\n'));
}

/* There are no modules in this program's directory, so every accelerator is unavailable. */
static stow_space *find_space(const char *input, const char *name)
{
    stow_space *space = stow_space_get(input);
    if (!space) {
        check_last_error(is_accelerator_name(name) ? STOW_ERR_UNAVAILABLE : STOW_ERR_INVALID);
        return NULL;
    }
    const char *full = stow_space_name(space);
    CHECK(!is_accelerator_name(name) && stow_space_get(full) == space);
    CHECK(strcasecmp(full, name) == 0 || strcasecmp(basename(full), name) == 0);
    return space;
}

static void create_spaces(const char *input, const char *variant, const char *name, stow_space *found)
{
    static size_t created;
    bool is_in_use = is_accelerator_name(name) || (found && !strchr(stow_space_name(found), '/'));
    if (is_well_formed(name) && !is_in_use && created++ >= MAX_SPACES)
        return;
    stow_space *space = create_full_space(input, STOW_MEMORY_HOST, 0);
    CHECK((space != NULL) == (is_well_formed(name) && !is_in_use));
    if (space)
        CHECK(strcmp(stow_space_name(space), name) == 0 && find_space(variant, name) == space);
    else
        check_last_error(STOW_ERR_INVALID);

    if (is_well_formed(name) && created++ >= MAX_SPACES)
        return;
    stow_space *child = stow_space_child(stow_host(), input);
    CHECK((child != NULL) == is_well_formed(name) && stow_space_child(stow_host(), variant) == child);
    if (child)
        CHECK(stow_space_get(stow_labelf("HOST/%s", name)) == child);
    else
        check_last_error(STOW_ERR_INVALID);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *input = strndup((const char *)data, size), *variant = swap_case_and_pad(input),
         *name = strip_whitespace(input);
    stow_space *found = find_space(input, name);
    CHECK(find_space(variant, name) == found);
    create_spaces(input, variant, name, found);

    stow_memory_type type;
    if (stow_memory_type_parse(variant, &type) == STOW_OK)
        CHECK(strcasecmp(stow_memory_type_name(type), name) == 0);
    else
        check_last_error(STOW_ERR_INVALID);
    free(input);
    free(variant);
    free(name);
    return 0;
}
