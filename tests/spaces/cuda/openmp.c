/* Copies a string to and from each space named in the arguments, and prints the space's name and the string. */
#include <stdio.h>
#include <stowage/stowage.h>

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        char result[7] = "";
        stow_space *space = stow_space_get(argv[i]);
        char *block = stow_alloc(space, "field", 3 << 20);
        if (!block || stow_copy(block + 100, "copied", sizeof result) != STOW_OK ||
            stow_copy(result, block + 100, sizeof result) != STOW_OK || stow_check(block) != STOW_OK) {
            puts(stow_last_message());
            return 1;
        }
        printf("%s %s\n", stow_space_name(space), result);
        stow_release(block);
    }
    return 0;
}
