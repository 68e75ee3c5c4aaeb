/* `stowage spaces` and `stowage settings`: the library's view of this machine and its environment variables. */
#include <stowage/stowage.h>

#include "cli/cli.h"

constexpr int MAX_DEVICES = 1024;
constexpr size_t MAX_FAMILIES_PER_RUNTIME = 3;

static const char spaces_help[] = "Usage: stowage spaces\n"
                                  "\n"
                                  "Lists each space and device that is available here, and why the others are not.\n"
                                  "\n"
                                  "Example:\n"
                                  "  srun --gpus 1 stowage spaces\n";

static const char settings_help[] =
    "Usage: stowage settings\n"
    "\n"
    "Lists every STOWAGE_ variable with its effective value, and warns of invalid ones.\n"
    "\n"
    "Example:\n"
    "  STOWAGE_LIMIT=host=4GiB stowage settings\n";

static void reject_arguments(int argc, char **argv, const char *help)
{
    static const struct option options[] = {OPTION_HELP, {}};
    get_next_option(argc, argv, ":h", options, help);
    if (optind < argc)
        exit_with_usage_error(argv[0], "%s takes no arguments", argv[0]);
}

static void print_available_space(const stow_space *space)
{
    printf("%-16s ", stow_space_name(space));
    print_styled(stdout, STYLE_SUCCESS, "available");
    printf(", %s memory\n", stow_memory_type_name(stow_space_type(space)));
}

/* The reason comes from the stow_space_get() call that has just failed. */
static void print_unavailable_space(const char *name)
{
    static const char separator[] = " is unavailable: ";
    const char *message = stow_last_message(), *reason = strstr(message, separator);
    printf("%-16s ", name);
    print_styled(stdout, STYLE_WARNING, "unavailable");
    fputs(": ", stdout);
    print_escaped(stdout, reason ? reason + strlen(separator) : message, "");
    putchar('\n');
}

/*
 * Lists the spaces "`family`:N", and returns how many were listed. Continues past an unavailable one below
 * `known_device_count`, because a device may lack a kind of memory that a later device has.
 */
static int print_space_family(const char *family, int known_device_count)
{
    int device = 0;
    for (; device < MAX_DEVICES; device++) {
        char name[64];
        snprintf(name, sizeof name, "%s:%d", family, device);
        const stow_space *space = stow_space_get(name);
        if (space)
            print_available_space(space);
        else if (device < known_device_count)
            print_unavailable_space(name);
        else
            break;
    }
    if (device == 0)
        print_unavailable_space(family);
    return device;
}

int execute_spaces_command(int argc, char **argv)
{
    static const char *const families[][MAX_FAMILIES_PER_RUNTIME] = {{"omp"},
                                                                     {"cuda", "cuda-managed", "cuda-pinned"},
                                                                     {"hip", "hip-managed", "hip-pinned"},
                                                                     {"sycl", "sycl-managed", "sycl-pinned"}};
    reject_arguments(argc, argv, spaces_help);
    /* Load SYCL first: its drivers may need a newer libstdc++ than the one that the other runtimes would load. */
    stow_space_get("sycl");
    print_available_space(stow_host());
    for (size_t runtime = 0; runtime < sizeof families / sizeof *families; runtime++) {
        int device_count = 0;
        for (size_t i = 0; i < MAX_FAMILIES_PER_RUNTIME && families[runtime][i]; i++)
            device_count = print_space_family(families[runtime][i], device_count);
    }
    return 0;
}

int execute_settings_command(int argc, char **argv)
{
    reject_arguments(argc, argv, settings_help);
    stow_setting setting;
    for (size_t i = 0; stow_setting_get(i, &setting); i++) {
        print_styled(stdout, STYLE_BOLD, "%s", setting.name);
        putchar('=');
        print_escaped(stdout, setting.value, "");
        if (strcmp(setting.value, setting.default_value) != 0)
            printf("  (default: %s)", setting.default_value[0] ? setting.default_value : "none");
        printf("\n    %s\n", setting.meaning);
    }
    return 0;
}
