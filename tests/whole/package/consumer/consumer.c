/* Copies a string to and from the space named on the command line, then lists the mapped Stowage libraries. */
#include <stowage/stowage.h>

#include <stdio.h>
#include <string.h>

static int check_round_trip(stow_space *space)
{
    const char sent[] = "there and back";
    char received[sizeof sent] = "";
    void *block = stow_alloc(space, "round trip", sizeof sent);

    return block && stow_copy(block, sent, sizeof sent) == STOW_OK &&
           stow_copy(received, block, sizeof sent) == STOW_OK && stow_release(block) == STOW_OK &&
           strcmp(sent, received) == 0;
}

int main(int argc, char **argv)
{
    stow_space *space = argc == 2 ? stow_space_get(argv[1]) : NULL;
    if (!space || !check_round_trip(space)) {
        printf("%s: %s\n", stow_status_name(stow_last_error()), stow_last_message());
        return 1;
    }
    printf("Stowage %s on %s\n", stow_version(), stow_space_name(space));

    FILE *maps = fopen("/proc/self/maps", "r");
    if (!maps)
        return 1;
    for (char line[8192]; fgets(line, sizeof line, maps);)
        if (strstr(line, "libstowage"))
            fputs(strchr(line, '/'), stdout);
    return fclose(maps);
}
