#include "support.h"

#include <stdio.h>
#include <unistd.h>

enum {
    MAX_SPACES = 32
};

static const char default_list[] = "host,test-child,test-device,test-async-device,test-host,test-pinned,test-managed";

static struct {
    const char *name;
    struct mock_options options;
    stow_space *space;
} mocks[] = {
    {"test-device", {.type = STOW_MEMORY_DEVICE, .misalignment = 1}, NULL},
    {"test-async-device", {.type = STOW_MEMORY_DEVICE, .misalignment = 24, .has_synchronize = 1, .has_fill = 1}, NULL},
    {"test-host", {.type = STOW_MEMORY_HOST, .misalignment = 3, .lacks_copy = 1}, NULL},
    {"test-pinned", {.type = STOW_MEMORY_PINNED, .has_synchronize = 1}, NULL},
    {"test-managed", {.type = STOW_MEMORY_MANAGED, .has_synchronize = 1}, NULL},
};

/* Ends with a NULL name. */
static struct {
    const char *name;
    int optional;
} selected_spaces[MAX_SPACES + 1];

static void parse_space_list(void)
{
    static char *text;
    if (text)
        return;
    const char *value = getenv("STOW_TEST_SPACES");
    text = strdup(value && *value ? value : default_list);

    char *rest = NULL;
    int count = 0;
    for (char *name = strtok_r(text, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        if (count == MAX_SPACES) {
            fputs("STOW_TEST_SPACES names too many spaces\n", stderr);
            exit(EXIT_FAILURE);
        }
        char *mark = strchrnul(name, '?');
        selected_spaces[count].optional = *mark == '?';
        selected_spaces[count++].name = name;
        *mark = '\0';
    }
}

stow_space *get_test_space(const char *name)
{
    for (size_t i = 0; i < COUNT(mocks); i++) {
        if (strcmp(name, mocks[i].name) != 0)
            continue;
        if (!mocks[i].space)
            mocks[i].space = get_mock_space(create_mock(name, mocks[i].options));
        return mocks[i].space;
    }
    stow_space *space = strcmp(name, "test-child") == 0 ? stow_space_child(stow_host(), name) : stow_space_get(name);
    REQUIRE(space != NULL);
    return space;
}

stow_space *get_space_under_test(int index)
{
    return get_test_space(get_space_name_under_test(index));
}

const char *get_space_name_under_test(int index)
{
    parse_space_list();
    return selected_spaces[index].name;
}

int is_test_space_skipped(int index)
{
    const char *name = get_space_name_under_test(index);
    if (!selected_spaces[index].optional)
        return 0;
    fflush(stdout);
    pid_t child = fork();
    if (child != 0)
        return wait_for_child(child) == EXIT_FAILURE;
    if (stow_space_get(name) || stow_last_error() != STOW_ERR_UNAVAILABLE)
        _exit(EXIT_SUCCESS);
    dprintf(STDOUT_FILENO, "Skipped %s: %s\n", name, stow_last_message());
    _exit(EXIT_FAILURE);
}
